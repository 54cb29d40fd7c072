"""Compilation of kernels before their first call, with signatures taken from their annotations."""

import gc
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from threading import Thread
from typing import Any, Union, get_args, get_origin, get_type_hints

from boscage.jit.cache import find_writable_directory
from boscage.jit.decorators import TaskFunction
from boscage.jit.numba_internals import compile_signature
from boscage.jit.structs import get_numba_type


def compile_kernels(names: list[str]) -> None:
    """Compile, or load from the cache, the kernels and tasks with these `module:function` names."""
    for function in map(resolve_name, names):
        if isinstance(function, TaskFunction):
            function.address  # noqa: B018
        else:
            compile_kernel(function)


@cache
def compile_kernel(dispatcher: Any) -> None:
    """Compile, or load from the cache, every signature that the annotations of a kernel describe."""
    for signature in _infer_signatures(dispatcher.py_func):
        compile_signature(dispatcher, signature)


@cache
def compile_in_subprocess(*functions: Any) -> None:
    """Start a subprocess that compiles tasks and kernels for later use, since Numba's compiler uses only one core.

    Nothing is started if all the tasks are cached. If the subprocess fails, this process compiles each on first use.
    """
    tasks = [function for function in functions if isinstance(function, TaskFunction)]
    is_cached = all(task.cache.has_entry(task.signature) for task in tasks)
    can_run_python = sys.executable and not hasattr(sys, "frozen")
    if not is_cached and can_run_python and find_writable_directory():
        names = [f"{compiled.function.__module__}:{compiled.function.__name__}" for compiled in functions]
        compiler_thread = Thread(target=_run_compiler_process, args=names, daemon=True)
        compiler_thread.start()
        for compiled in functions:
            compiled.cache.compiler_thread = compiler_thread


def _run_compiler_process(*names: str) -> None:
    """Run this module as a script, with the module search path of the current process."""
    command = [sys.executable, "-P", "-m", __name__, *names]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with suppress(OSError):
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)


def _infer_signatures(function: Any) -> list[tuple[Any, ...]]:
    """Return the Numba signatures that the annotations of `function` describe.

    Signature `i` takes alternative `i` of every union. A function with an array parameter of unspecified dtype has no
    signature, so it is compiled when it is called.
    """
    hints = get_type_hints(function, include_extras=True)
    parameter_hints = [
        get_args(hint) if get_origin(hint) is Union else (hint,) for name, hint in hints.items() if name != "return"
    ]
    signatures = [
        tuple(get_numba_type(alternatives[index % len(alternatives)]) for alternatives in parameter_hints)
        for index in range(max(map(len, parameter_hints)))
    ]
    return [signature for signature in signatures if None not in signature]


if __name__ == "__main__":
    gc.disable()  # This short-lived process would spend a tenth of its time on garbage collection.
    compile_kernels(sys.argv[1:])
