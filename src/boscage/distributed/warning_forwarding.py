"""Record the warnings of a task on a worker, and replay them in the process that submitted it."""

import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

from boscage.utils.warnings import warn_caller

RecordedWarnings = list[tuple[str, type[Warning]]]  # messages and categories

_recorded_warnings: ContextVar[RecordedWarnings | None] = ContextVar("recorded_warnings", default=None)


def call_and_record_warnings(function: Callable[..., Any], *arguments: Any) -> tuple[Any, RecordedWarnings]:
    """Return `function(*arguments)` and the warnings that it issued, which are not shown here.

    `warnings.catch_warnings` is not thread-safe and would capture the warnings of the worker's other tasks. So this
    installs a permanent `showwarning` hook, which passes through every warning from outside the calling context.
    """
    if getattr(warnings.showwarning, "func", None) is not _record_or_show_warning:
        warnings.showwarning = partial(_record_or_show_warning, warnings.showwarning)
    # This filter changes no action, but adding it makes Python forget which warnings it showed for earlier tasks.
    warnings.simplefilter("default", append=True)
    recorded_warnings: RecordedWarnings = []
    token = _recorded_warnings.set(recorded_warnings)
    try:
        return function(*arguments), recorded_warnings
    finally:
        _recorded_warnings.reset(token)


def replay_warnings(recorded_warnings: Iterable[tuple[str, type[Warning]]]) -> None:
    """Issue each distinct warning once."""
    for message, category in dict.fromkeys(recorded_warnings):
        warn_caller(message, category)


def _record_or_show_warning(
    show_warning: Callable[..., None], message: Any, category: type[Warning], *arguments: Any, **keywords: Any
) -> None:
    recorded_warnings = _recorded_warnings.get()
    if recorded_warnings is None:
        show_warning(message, category, *arguments, **keywords)
    else:
        recorded_warnings.append((str(message), category))
