"""Warnings that are attributed to the user's code."""

import inspect
import traceback
import warnings


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Emit a warning that is attributed to the innermost stack frame outside Boscage."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    stack_level = next((depth for depth, name in enumerate(modules, 1) if not name.startswith("boscage.")), 1)
    warnings.warn(message, category, stacklevel=stack_level)
