"""SIMD vectors as values in compiled code. LLVM selects the instructions, so the code runs on any processor.

    gains = load_vector(sums, 8, 4) * 0.5    # four lanes from sums[8:12]; a scalar operand is broadcast
    store_vector(out, 0, select_value(gains > 0, gains, 0))

Lanes keep their type: bytes are added as bytes, and wrap around. The `select_*` and `bitcast_*` functions also accept
scalars, so one function can serve both. Scalar and vector results round identically, because fast math is never used.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import I32, I64, count_set_bits, emit_element_pointer
from boscage.jit.numba_internals import (
    declare_function,
    emit_cast,
    get_register_type,
    has_cpu_feature,
    register_operator_typing,
    unify_scalar_types,
)

Vector = Any

_COMPARISON_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class VectorType(types.Type):
    """The Numba type of a vector of `lane_count` values of the scalar type `dtype`."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that represents a `VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane_type = get_register_type(manager, vector_type.dtype)
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.lane_count))


def _get_scalar_type(numba_type: Any) -> Any:
    return numba_type.dtype if isinstance(numba_type, VectorType) else types.unliteral(numba_type)


def _replace_scalar_type(numba_type: Any, dtype: Any) -> Any:
    return VectorType(dtype, numba_type.lane_count) if isinstance(numba_type, VectorType) else dtype


def _find_common_type(first_type: Any, second_type: Any, context: Any) -> Any:
    """Return the type of the first vector operand, or the unified type of two scalars."""
    for numba_type in first_type, second_type:
        if isinstance(numba_type, VectorType):
            return numba_type
    return unify_scalar_types(context, _get_scalar_type(first_type), _get_scalar_type(second_type))


def _emit_conversion(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Cast a scalar `value` to `target_type`, broadcasting it if that is a vector type. A vector is left unchanged."""
    if isinstance(source_type, VectorType):
        return value
    value = emit_cast(context, builder, value, source_type, _get_scalar_type(target_type))
    if not isinstance(target_type, VectorType):
        return value
    vector = builder.insert_element(ir.Constant(context.get_value_type(target_type), None), value, I32(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, target_type.lane_count), None))


def _emit_comparison(builder: Any, symbol: str, dtype: Any, first: Any, second: Any) -> Any:
    """Emit `first <symbol> second`. As in NumPy, only `!=` is true if an operand is NaN."""
    if isinstance(dtype, types.Float):
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, first, second)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, first, second)


def _create_binary_emitter(emit_instruction: Any) -> Any:
    """Return a code generator that converts two operands to their common type.

    It then calls `emit_instruction(builder, dtype, first, second)`.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        common_type = _find_common_type(signature.args[0], signature.args[1], context)
        operands = [
            _emit_conversion(context, builder, value, value_type, common_type)
            for value, value_type in zip(args, signature.args, strict=True)
        ]
        return emit_instruction(builder, _get_scalar_type(common_type), *operands)

    return emit_code


def _define_operator(function: Any, emit_instruction: Any, result_dtype: Any = None) -> None:
    """Implement the binary operator `function` for two vectors, and for a vector and a scalar in either order."""

    def resolve_signature(operand_types: Any) -> Any:
        for operand_type in operand_types:
            if isinstance(operand_type, VectorType):
                return _replace_scalar_type(operand_type, result_dtype or operand_type.dtype)(*operand_types)
        return None

    register_operator_typing(function, resolve_signature)
    for operand_classes in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *operand_classes)(_create_binary_emitter(emit_instruction))


def _define_arithmetic(name: str, float_opcode: str = "", signed_opcode: str = "", unsigned_opcode: str = "") -> None:
    """Implement `operator.<name>` and its in-place form. `unsigned_opcode` defaults to `signed_opcode`."""

    def emit_instruction(builder: Any, dtype: Any, first: Any, second: Any) -> Any:
        if isinstance(dtype, types.Float):
            opcode = float_opcode
        elif getattr(dtype, "signed", True):
            opcode = signed_opcode
        else:
            opcode = unsigned_opcode or signed_opcode
        return getattr(builder, opcode)(first, second)

    _define_operator(getattr(operator, name), emit_instruction)
    _define_operator(getattr(operator, "i" + name.rstrip("_")), emit_instruction)


def _define_comparison(name: str, symbol: str) -> None:
    def emit_instruction(builder: Any, dtype: Any, first: Any, second: Any) -> Any:
        return _emit_comparison(builder, symbol, dtype, first, second)

    _define_operator(getattr(operator, name), emit_instruction, types.boolean)


def _create_select_intrinsic(symbol: str) -> Any:
    """Return an intrinsic that computes `first if first <symbol> second else second` in each lane."""

    def emit_instruction(builder: Any, dtype: Any, first: Any, second: Any) -> Any:
        return builder.select(_emit_comparison(builder, symbol, dtype, first, second), first, second)

    def select_operand(typing_context: Any, first: Any, second: Any) -> Any:
        result_type = _find_common_type(first, second, typing_context)
        return result_type(first, second), _create_binary_emitter(emit_instruction)

    return intrinsic(select_operand)


def _create_bitcast_intrinsic(dtype: Any) -> Any:
    """Return an intrinsic that reinterprets the bits of a 64-bit scalar, or of each lane, as `dtype`."""

    def bitcast_value(_: Any, value: Any) -> Any:
        result_type = _replace_scalar_type(value, dtype)

        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(result_type))

        return result_type(value), emit_code

    return intrinsic(bitcast_value)


_define_arithmetic("add", float_opcode="fadd", signed_opcode="add")
_define_arithmetic("sub", float_opcode="fsub", signed_opcode="sub")
_define_arithmetic("mul", float_opcode="fmul", signed_opcode="mul")
_define_arithmetic("truediv", float_opcode="fdiv")
_define_arithmetic("and_", signed_opcode="and_")
_define_arithmetic("or_", signed_opcode="or_")
_define_arithmetic("xor", signed_opcode="xor")
_define_arithmetic("lshift", signed_opcode="shl")
_define_arithmetic("rshift", signed_opcode="ashr", unsigned_opcode="lshr")
for _name, _symbol in _COMPARISON_SYMBOLS.items():
    _define_comparison(_name, _symbol)

# Both return the second operand if either operand is NaN.
select_max = _create_select_intrinsic(">")
select_min = _create_select_intrinsic("<")

bitcast_to_int64 = _create_bitcast_intrinsic(types.int64)
bitcast_to_float64 = _create_bitcast_intrinsic(types.float64)


@intrinsic
def select_value(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false` without a branch. A vector `condition` selects in each lane."""
    result_type = _find_common_type(if_true, if_false, typing_context)
    if isinstance(condition, VectorType):
        result_type = _replace_scalar_type(condition, _get_scalar_type(result_type))

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [_emit_conversion(context, builder, args[i], signature.args[i], result_type) for i in (1, 2)]
        result = builder.select(args[0], *operands)
        # Without this metadata, LLVM may turn the select back into a branch.
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return result_type(condition, if_true, if_false), emit_code


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, value: Any, lane_count: Any) -> Any:
    """Return a vector with `value` in every lane. `lane_count` must be a compile-time constant."""
    vector_type = VectorType(_get_scalar_type(value), lane_count.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_conversion(context, builder, args[0], value, vector_type)

    return vector_type(value, lane_count), emit_code


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load `array[index : index + lane_count]`, aligned or not. `lane_count` must be a compile-time constant."""
    vector_type = VectorType(array.dtype, lane_count.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_element_pointer(context, builder, array, args[0], args[1], vector_type.lane_count)
        return builder.load(builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer()), align=1)

    return vector_type(array, types.int64, lane_count), emit_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store the lanes of `vector` from `array[index]` on, aligned or not. The two must have the same dtype."""
    if vector.dtype != array.dtype:
        return None

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = emit_element_pointer(context, builder, array, args[0], args[1], vector.lane_count)
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)

    return types.void(array, types.int64, vector), emit_code


@intrinsic(prefer_literal=True)
def shuffle_lanes(_: Any, first: Any, second: Any, pattern: Any) -> Any:
    """Select lanes from the concatenation of `first` and `second`. `pattern` is a constant such as "0 2 4 6"."""
    lanes = [int(lane) for lane in pattern.literal_value.split()]

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        second_vector = _emit_conversion(context, builder, args[1], second, first)
        return builder.shuffle_vector(args[0], second_vector, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))

    return VectorType(first.dtype, len(lanes))(first, second, pattern), emit_code


@intrinsic
def permute_lanes(_: Any, vector: Any, indices: Any) -> Any:
    """Return the vector whose lane `i` is `vector[indices[i]]`. Every index must be in range."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32x8 = ir.VectorType(I32, 8)
        if args[0].type == args[1].type == int32x8 and has_cpu_feature(context, "avx2"):
            # LLVM rarely derives VPERMD from the generic code below.
            function_type = ir.FunctionType(int32x8, [int32x8, int32x8])
            permute = declare_function(builder, function_type, "llvm.x86.avx2.permd")
            return builder.call(permute, args)
        result = args[0]
        for lane in map(I32, range(vector.lane_count)):
            value = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, value, lane)
        return result

    return vector(vector, indices), emit_code


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return lane `index` of `vector`."""
    return vector.dtype(vector, types.int64), lambda context, builder, _, args: builder.extract_element(*args)


@intrinsic
def pack_mask_bits(_: Any, mask: Any) -> Any:
    """Pack a boolean vector of up to 64 lanes into an integer, with lane 0 in the lowest bit."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lane_count)), I64)

    return types.int64(mask), emit_code


@inline
def count_true_lanes(mask: Vector) -> int:
    return count_set_bits(pack_mask_bits(mask))
