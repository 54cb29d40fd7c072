"""Machine operations that Numba lacks, and hints that control how LLVM compiles loops, as portable LLVM IR.

An `index` counts elements from the start of a C-contiguous array of any shape, and must not be negative.
"""

import ctypes
import platform
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from boscage.jit.numba_internals import (
    declare_function,
    emit_array,
    emit_array_data_and_size,
    emit_load,
    emit_raise,
    emit_store,
    get_memory_type,
    is_bounds_check_enabled,
)

I32 = ir.IntType(32)
I64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()

# The operands of `llvm.prefetch`: a read, into every level of the data cache.
_PREFETCH_FOR_READ = I32(0)
_PREFETCH_MAX_LOCALITY = I32(3)
_PREFETCH_DATA_CACHE = I32(1)

_SLEEP_SYMBOL = "boscage_sleep"
if sys.platform == "win32":
    _sleep_function = ctypes.windll.kernel32.Sleep
    _MICROSECONDS_PER_SLEEP_UNIT = 1000
else:
    _sleep_function = ctypes.CDLL(None).usleep
    _MICROSECONDS_PER_SLEEP_UNIT = 1
binding.add_symbol(_SLEEP_SYMBOL, ctypes.cast(_sleep_function, ctypes.c_void_p).value)


def emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int = 1) -> Any:
    """Emit a pointer to `array[index]`. Under NUMBA_BOUNDSCHECK=1, check that `count` elements from there exist."""
    data, size = emit_array_data_and_size(context, builder, array_type, array)
    if is_bounds_check_enabled() and count:
        is_before_start = builder.icmp_signed("<", index, I64(0))
        is_past_end = builder.icmp_signed(">", builder.add(index, I64(count)), size)
        with builder.if_then(builder.or_(is_before_start, is_past_end), likely=False):
            emit_raise(context, builder, IndexError, "index is out of bounds")
    return builder.gep(data, [index])


@intrinsic
def load_unchecked(_: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` without the wraparound test for a negative `index`, which slows inner loops."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(context, builder, array.dtype, emit_element_pointer(context, builder, array, *args))

    return array.dtype(array, types.int64), emit_code


@intrinsic
def store_unchecked(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set `array[index] = value` without the wraparound test for a negative `index`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(context, builder, array.dtype, args[2], emit_element_pointer(context, builder, array, *args[:2]))

    return types.void(array, types.int64, array.dtype), emit_code


@intrinsic
def load_from_address(_: Any, address: Any, dtype: Any) -> Any:
    """Load a value of the NumPy scalar type `dtype` from `address`, which may be unaligned."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], get_memory_type(context, dtype.dtype).as_pointer()), align=1)

    return dtype.dtype(types.int64, dtype), emit_code


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, I32, I32, I32])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [BYTE_POINTER], function_type)
    builder.call(prefetch, [pointer, _PREFETCH_FOR_READ, _PREFETCH_MAX_LOCALITY, _PREFETCH_DATA_CACHE])


@intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]`. `index` may be out of bounds."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = emit_element_pointer(context, builder, array, args[0], args[1], count=0)
        _emit_prefetch(builder, builder.bitcast(pointer, BYTE_POINTER))

    return types.void(array, types.int64), emit_code


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Prefetch the cache line that contains `address`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(args[0], BYTE_POINTER))

    return types.void(types.int64), emit_code


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Atomically add `amount` to the int64 element `array[index]`, and return its previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", emit_element_pointer(context, builder, array, *args[:2]), args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), emit_code


@intrinsic
def atomic_swap(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Atomically replace the int64 element `array[index]` with `value`, and return its previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("xchg", emit_element_pointer(context, builder, array, *args[:2]), args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), emit_code


@intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Any:
    """Load the int64 element `array[index]` with acquire ordering."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(emit_element_pointer(context, builder, array, *args), "acquire", align=8)

    return types.int64(array, types.int64), emit_code


@intrinsic
def get_struct_address(_: Any, struct: Any) -> Any:
    """Return the address of a `Struct` as an int64."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64)

    return types.int64(struct), emit_code


@intrinsic
def call_function_pointer(_: Any, task_address: Any, state_address: Any, index: Any, thread: Any) -> Any:
    """Call the task at `task_address` with the struct at `state_address`, `index` and `thread`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, I64, I64])
        state_pointer = builder.inttoptr(args[1], BYTE_POINTER)
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), [state_pointer, *args[2:]])

    return types.void(types.int64, types.int64, types.int64, types.int64), emit_code


@intrinsic
def emit_spin_hint(_: Any) -> Any:
    """Tell the processor that the caller is in a spin-wait loop: PAUSE on x86-64, and nothing elsewhere."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() in ("x86_64", "AMD64"):
            function_type = ir.FunctionType(ir.VoidType(), [])
            builder.call(declare_function(builder, function_type, "llvm.x86.sse2.pause"), [])

    return types.void(), emit_code


@intrinsic
def sleep_microseconds(_: Any, microseconds: Any) -> Any:
    """Suspend the calling thread. On Windows, `microseconds` is rounded down to milliseconds."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [I32])
        sleep = declare_function(builder, function_type, _SLEEP_SYMBOL)
        builder.call(sleep, [builder.udiv(args[0], I32(_MICROSECONDS_PER_SLEEP_UNIT))])

    return types.void(types.int32), emit_code


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    """Return the population count of an int64."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of an integer, or its width in bits if it is 0."""
    if not isinstance(bits, types.Integer):
        return None
    is_zero_undefined = ir.IntType(1)(0)
    return bits(bits), lambda context, builder, _, args: builder.cttz(args[0], is_zero_undefined)


@intrinsic
def disable_unrolling(_: Any) -> Any:
    """Prevent unrolling and vectorization of the enclosing loops, where they would cost registers or compile time.

    LLVM does not transform a loop that contains inline assembly. The assembly is empty, so it suits any processor.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), emit_code


@intrinsic
def offset_pointer(_: Any, array: Any, offset: Any) -> Any:
    """Return the view `array[offset:]` of a contiguous 1-D array, with its data pointer in a separate register.

    Empty inline assembly hides the origin of the pointer. LLVM would otherwise add `offset` again to every index.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, size = emit_array_data_and_size(context, builder, array, args[0])
        data = builder.gep(data, [args[1]])
        data = builder.asm(ir.FunctionType(data.type, [data.type]), "", "=r,0", [data], side_effect=False)
        return emit_array(context, builder, array, data, [builder.sub(size, args[1])])

    return array(array, types.int64), emit_code
