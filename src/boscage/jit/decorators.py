"""The decorators that compile a function.

kernel                 is called from Python or from other compiled code.
inline                 is called only from compiled code, and LLVM inlines it.
inline_before_typing   is inlined by Numba before type inference. It compiles more slowly, but can return an array view.
task                   is one work item of a parallel job, `(state, index, thread) -> None`. A `ThreadPool` calls it
                       through a function pointer.

Compiled code releases the GIL and runs without Numba's reference counting, whose atomic counters all threads would
contend for. It therefore cannot allocate: the caller passes in all memory.
"""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

from numba import njit, types

from boscage.jit.cache import KernelCache
from boscage.jit.numba_internals import compile_callback, create_inline_dispatcher, create_kernel_dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])

_registered_names: dict[str, list[str]] = {}  # The module-level kernels and tasks, by module name.


def kernel(function: Function) -> Function:
    """Compile `function` on first use for each signature, and cache the machine code on disk."""
    _register_function(function)
    cache = KernelCache(function)
    dispatcher = create_kernel_dispatcher(function, cache)
    dispatcher.function, dispatcher.cache = function, cache  # as for a task
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """Compile `function` to LLVM IR that is inlined into each compiled caller."""
    return cast(Function, create_inline_dispatcher(function))


def inline_before_typing(function: Function) -> Function:
    """Inline `function` into each compiled caller before Numba infers types."""
    return cast(Function, njit(function, inline="always"))


class TaskFunction:
    """A C callback that is compiled, or loaded from the cache, on the first access to `address`."""

    def __init__(self, function: Callable[[Any, int, int], None]) -> None:
        _register_function(function)
        self.function = function
        self.cache = KernelCache(function)
        # The list keeps the machine code alive, including both copies if two threads compile at the same time.
        self._callbacks: list[Any] = []

    @property
    def signature(self) -> Any:
        """The Numba signature. The annotation of the first parameter gives the `Struct` subclass of the state."""
        state_class = next(iter(inspect.get_annotations(self.function).values()))
        return types.void(state_class._numba_type_, types.int64, types.int64)

    @cached_property
    def address(self) -> int:
        callback = compile_callback(self.function, self.signature, self.cache)
        self._callbacks.append(callback)
        return callback.address


task = TaskFunction


def get_registered_names(module_name: str) -> list[str]:
    """Return the `module:function` names of the module-level kernels and tasks that an imported module defines."""
    return [f"{module_name}:{name}" for name in _registered_names.get(module_name, [])]


def _register_function(function: Callable[..., Any]) -> None:
    if function.__qualname__.isidentifier():  # Another process cannot import a nested function or a lambda by name.
        _registered_names.setdefault(function.__module__, []).append(function.__name__)
