"""Import scikit-learn without `scipy.stats` and pandas, which it imports eagerly but most commands never use.

This places entries in `sys.modules` for the duration of one import, so only the command does it, never the library, and
only while no other thread imports. It is justified by the CPU time of `boscage predict` on 200 rows: the placeholder
for `scipy.stats` saves 34%, that for pandas 18%, and both together 42%.
"""

import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any


class _LazyModule(ModuleType):
    """A placeholder that satisfies an `import` statement and imports the real module on first attribute access."""

    def __getattr__(self, name: str) -> Any:
        _remove_placeholder(self.__name__, self)
        return getattr(import_module(self.__name__), name)


def import_scikit_learn() -> None:
    """Import `sklearn.base` with placeholders or, if that fails, with a plain import.

    scikit-learn imports `scipy.stats` and pandas later if it needs them.
    """
    # A release of scikit-learn that needs the real modules could fail in any way. The plain import raises again if the
    # placeholders were not the cause.
    with suppress(Exception):
        _import_with_placeholders()
        return
    import_module("sklearn.base")
    _rebind_submodules()


def _import_with_placeholders() -> None:
    # None in sys.modules makes an import raise ImportError, which scikit-learn takes to mean that pandas is absent.
    placeholders: dict[str, Any] = {"scipy.stats": _LazyModule("scipy.stats"), "pandas": None}
    for name, placeholder in placeholders.items():
        sys.modules.setdefault(name, placeholder)
    try:
        import_module("sklearn.base")
    finally:
        for name, placeholder in placeholders.items():
            _remove_placeholder(name, placeholder)


def _remove_placeholder(name: str, placeholder: ModuleType | None) -> None:
    if sys.modules.get(name) is placeholder:
        sys.modules.pop(name, None)


def _rebind_submodules() -> None:
    """Make each imported submodule of scikit-learn an attribute of its package.

    A failed import discards the unfinished packages but keeps their finished submodules, which Python does not bind to
    the packages that a second import creates.
    """
    for name, module in list(sys.modules.items()):
        package_name, _, attribute = name.rpartition(".")
        if name.startswith("sklearn.") and package_name in sys.modules:
            vars(sys.modules[package_name]).setdefault(attribute, module)
