"""The modules of the package form no import cycle, including imports in functions and under `TYPE_CHECKING`."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import boscage

PACKAGE_DIRECTORY = Path(boscage.__file__).parent
PATHS_BY_MODULE = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}

# `model.report()` and the notebook card are methods of every estimator, and import the report package when called.
LAZY_REPORT_IMPORTS = {"boscage.estimators.base": {"boscage.report.page", "boscage.report.card"}}

# The import graph cannot contain a module that is named by a string, so each file that imports one needs a reason.
DYNAMIC_IMPORT_REASONS = {
    "__init__.py": "imports each public name on first use, and repeats those imports under TYPE_CHECKING",
    "cli/lazy_imports.py": "imports only other libraries",
    "estimators/warmup.py": "imports every module so that its kernels are registered, and uses none of their names",
    "formats/serialization.py": "imports the module that registers a class that a model file names, as pickle does",
}


def find_imported_modules(path):
    """Return the modules that the import statements in the file `path` name, at any depth."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            qualified_names = (f"{node.module}.{alias.name}" for alias in node.names)
            modules.update(name if name in PATHS_BY_MODULE else node.module for name in qualified_names)
    return modules


def test_import_graph_is_acyclic():
    imports_by_module = {
        module: find_imported_modules(path) - LAZY_REPORT_IMPORTS.get(module, set())
        for module, path in PATHS_BY_MODULE.items()
    }
    TopologicalSorter(imports_by_module).prepare()  # raises a CycleError that lists the modules of one cycle


def test_only_listed_files_import_modules_by_name():
    actual_paths = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in PATHS_BY_MODULE.values()
        if any(call in path.read_text(encoding="utf-8") for call in ("import_module(", "__import__("))
    }
    assert actual_paths == DYNAMIC_IMPORT_REASONS.keys()
