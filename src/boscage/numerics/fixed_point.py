"""Order-independent sums of row statistics in fixed-point arithmetic, and the layout of those sums.

Statistics are integers, so a sum is identical in any order and on any number of threads or machines. A set of rows has
these sums, in this order: the row count, the hessian, and one negative gradient for each output. A leaf's value is the
negative gradient divided by the hessian. Forests store the weight as the hessian, and the weighted target as the
negative gradient.

A feature's histogram has one channel for each sum. A channel is cumulative: its entry `b` covers bins 0 to `b`.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from boscage.jit.decorators import inline, kernel
from boscage.jit.simd import Vector, bitcast_to_float64, bitcast_to_int64
from boscage.jit.structs import Floats
from boscage.parallel.collective import allreduce_max, allreduce_sum, allreduce_value

COUNT, HESSIAN, NEG_GRADIENT = range(3)

# Adding this to a float of magnitude below 2^51 leaves the nearest integer in the low bits of the mantissa.
ROUNDING_BIAS = 1.5 * 2.0**52
_MAX_BITS_PER_ROW = 50  # This keeps every value within the range of `ROUNDING_BIAS`.
_MAX_SUM_BITS = 62
_MAX_SCALE_EXPONENT = 1000
_FLOAT64_PRECISION = 53

_BITS_OF_TWO_POW_52 = 0x4330000000000000
_BITS_OF_TWO_POW_84 = 0x4530000000000000
_INT32_SIGN_BIT = 0x80000000
_HIGH_HALF_BIAS = 2.0**84 + 2.0**63 + 2.0**52


def compute_bits_per_row(row_count: int) -> int:
    """Return the number of bits that each value may use if the sum of `row_count` values must fit in an int64."""
    return min(_MAX_BITS_PER_ROW, _MAX_SUM_BITS - row_count.bit_length())


def compute_fixed_point_scale(max_magnitude: float, bit_count: int) -> float:
    """Return the power of two that scales `max_magnitude` to just below `2**bit_count`. Such scaling is exact."""
    return math.ldexp(1.0, min(bit_count - math.frexp(max_magnitude)[1], _MAX_SCALE_EXPONENT))


@inline
def round_to_int64(value: float) -> int:
    """Round a `value` of magnitude below 2^51 to an integer. Unlike `round`, this vectorizes on every processor."""
    return bitcast_to_int64(value + ROUNDING_BIAS) - bitcast_to_int64(ROUNDING_BIAS)


@inline
def convert_to_float64(integers: Vector) -> Vector:
    """Convert a vector of int64 to float64, for which there is no instruction before AVX-512.

    Each 32-bit half is placed in the mantissa of a constant. The constants are then subtracted and the halves added.
    """
    high_half = bitcast_to_float64(((integers >> 32) & 0xFFFFFFFF) ^ (_BITS_OF_TWO_POW_84 | _INT32_SIGN_BIT))
    return (high_half - _HIGH_HALF_BIAS) + bitcast_to_float64((integers & 0xFFFFFFFF) | _BITS_OF_TWO_POW_52)


def compute_exact_sum(values: Floats) -> float:
    """Return the sum of `values` over all workers, independent of their order."""
    return _compute_sum_and_count(values)[0]


def compute_exact_mean(values: Floats, weights: Floats | None) -> float:
    """Return the weighted mean of `values` over all workers, independent of their order."""
    if weights is not None:
        return compute_exact_sum(values * weights) / compute_exact_sum(weights)
    total, count = _compute_sum_and_count(values)
    return total / count


def compute_exact_bincount(codes: NDArray[np.integer], weights: Floats | None, code_count: int = 0) -> Floats:
    """Return `np.bincount` over all workers, independent of the row order. A `code_count` of 0 is inferred.

    A second pass adds the rounding residuals of the first, because all weights of one code may be tiny.
    """
    code_count = code_count or int(allreduce_max(codes.max(initial=0))) + 1
    if weights is None:
        return allreduce_sum(np.bincount(codes, minlength=code_count)).astype(np.float64)
    rounded_weights = round_for_exact_sum(weights)
    residuals = round_for_exact_sum(weights - rounded_weights)
    local_sums = np.array([np.bincount(codes, terms, code_count) for terms in (rounded_weights, residuals)])
    return allreduce_sum(local_sums).sum(axis=0)


def round_for_exact_sum(values: Floats, rounding: Callable[[Floats], Floats] = np.rint) -> Floats:
    """Round `values` to the finest grid on which any sum of all workers' values is exact in float64."""
    max_magnitude, count = _compute_magnitude_and_count(values)
    scale = compute_fixed_point_scale(max_magnitude, _FLOAT64_PRECISION - count.bit_length())
    return rounding(values * scale) / scale


def _compute_sum_and_count(values: Floats) -> tuple[float, int]:
    """Return the sum and the number of all workers' values. The sum is infinity if any value is not finite."""
    max_magnitude, count = _compute_magnitude_and_count(values)
    if not math.isfinite(max_magnitude):
        return math.inf, count
    scale = compute_fixed_point_scale(max_magnitude, compute_bits_per_row(count))
    return allreduce_sum(_sum_fixed_point(np.ascontiguousarray(values), scale)) / scale, count


def _compute_magnitude_and_count(values: Floats) -> tuple[float, int]:
    """Return the largest absolute value and the number of values over all workers."""
    local_result = float(np.abs(values).max(initial=0)), len(values)
    return allreduce_value(local_result, lambda left, right: (float(np.maximum(left[0], right[0])), left[1] + right[1]))


@kernel
def _sum_fixed_point(values: Floats, scale: float) -> int:
    total = 0
    for index in range(len(values)):
        total += round_to_int64(values[index] * scale)
    return total
