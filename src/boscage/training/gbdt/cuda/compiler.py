"""Compile Python functions for the device, with the floating-point results that they have on the CPU.

Device code may call the scalar `@inline` functions of the CPU's kernels. They are compiled again from their source, in
which the CPU's intrinsics are replaced by the equivalents below.

NVVM fuses a multiplication and an addition into one instruction that rounds once instead of twice, and `cuda.jit` has
no option against that. So every `a * b` becomes a call that, for floats, uses a multiplication that is never fused.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
from numba import cuda
from numba.cuda import libdevice, types
from numba.cuda.extending import overload

from boscage.jit import intrinsics, simd

Function = TypeVar("Function", bound=Callable[..., Any])

_device_functions: dict[int, Any] = {}  # by the `id` of a CPU function or intrinsic, or of the device function itself


def device_kernel(function: Callable[..., None]) -> Any:
    """Return `function` as a kernel that the host can launch."""
    return cuda.jit(_translate_function(function))


def device_function(function: Function) -> Function:
    """Return `function` as one that device code can call."""
    compiled = cuda.jit(_translate_function(function), device=True)
    _device_functions[id(compiled)] = compiled
    return cast(Function, compiled)


def _multiply_unfused(first: Any, second: Any) -> Any:
    return first * second


@overload(_multiply_unfused)
def _select_multiplication(first: Any, second: Any) -> Any:
    def multiply_floats(first: Any, second: Any) -> Any:
        return libdevice.dmul_rn(np.float64(first), np.float64(second))

    has_float = isinstance(first, types.Float) or isinstance(second, types.Float)
    return multiply_floats if has_float else _multiply_unfused


class _MultiplicationRewriter(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Mult):
            return node
        call = ast.Call(ast.Name(_multiply_unfused.__name__, ast.Load()), [node.left, node.right], [])
        return ast.copy_location(call, node)


def _translate_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of `function` without decorators, whose multiplications are unfused and whose callees are ours."""
    module = ast.parse(textwrap.dedent(inspect.getsource(function)))
    cast(ast.FunctionDef, module.body[0]).decorator_list = []
    ast.increment_lineno(module, function.__code__.co_firstlineno - 1)
    module = ast.fix_missing_locations(_MultiplicationRewriter().visit(module))
    references = inspect.getclosurevars(function)
    namespace = function.__globals__ | {_multiply_unfused.__name__: _multiply_unfused}
    for name, value in {**references.globals, **references.nonlocals}.items():
        namespace[name] = _translate_reference(value)
    exec(compile(module, function.__code__.co_filename, "exec"), namespace)
    return namespace[function.__name__]


def _translate_reference(value: Any) -> Any:
    if id(value) in _device_functions:
        return _device_functions[id(value)]
    return _compile_cpu_function(value.py_func) if hasattr(value, "py_func") else value


_compile_cpu_function = cache(device_function)


def _replace_intrinsic(intrinsic: Any) -> Callable[[Any], None]:
    def register_replacement(function: Any) -> None:
        _device_functions[id(intrinsic)] = device_function(function)

    return register_replacement


@_replace_intrinsic(intrinsics.load_unchecked)
def _load_element(array: Any, index: int) -> Any:
    return array[index]


@_replace_intrinsic(simd.select_value)
def _select_value(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


@_replace_intrinsic(simd.select_max)
def _select_max(first: Any, second: Any) -> Any:
    return first if first > second else second


@_replace_intrinsic(simd.select_min)
def _select_min(first: Any, second: Any) -> Any:
    return first if first < second else second


@_replace_intrinsic(simd.bitcast_to_int64)
def _bitcast_to_int64(value: float) -> Any:
    return np.float64(value).view(np.int64)


@_replace_intrinsic(simd.bitcast_to_float64)
def _bitcast_to_float64(bits: int) -> Any:
    return np.int64(bits).view(np.float64)
