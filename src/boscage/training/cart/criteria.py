"""Scan a cumulative histogram by a CART impurity criterion, at every threshold or at a few random ones.

In this package the `HESSIAN` channel holds row weights, and the channels from `NEG_GRADIENT` hold weighted targets.
"""

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked
from boscage.jit.simd import Vector, bitcast_to_float64, bitcast_to_int64, broadcast_scalar, load_vector, select_max
from boscage.jit.structs import Ints, Struct
from boscage.numerics.algorithms import find_lower_bound
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT, convert_to_float64
from boscage.numerics.rng import draw_integer
from boscage.training.split_gain import TIE_BREAK_MASK, compute_leaf_value
from boscage.training.threshold_scan import (
    SplitSearchState,
    create_tie_breakers,
    find_allowed_range,
    reduce_best_lane,
    scan_thresholds,
    update_best_keys,
)

SQUARED_ERROR, ENTROPY, POISSON = range(3)  # Gini impurity is the squared error of one-hot classes

# The float64 bit patterns of 1, sqrt(1/2) and 2**52.
_ONE_BITS = 0x3FF0000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_TWO_POW_52_BITS = 0x4330000000000000
_EXPONENT_MASK = 0x7FF
_EXPONENT_BIAS = 1023
_LOG_TWO = 0.6931471805599453


class SplitCriterion(Struct):
    """The impurity measure, and the thresholds at which it is evaluated."""

    search: SplitSearchState
    impurity: int  # `SQUARED_ERROR`, `ENTROPY` or `POISSON`
    n_thresholds: int  # random thresholds to try per feature, or 0 for all
    min_leaf_weight: int = 0  # in fixed point
    # Whether the node has two classes but one target channel. The other class is the rest of the weight.
    has_implicit_class: bool = False
    seed: int = 0  # for the random thresholds of the current feature


@inline
def find_best_cart_threshold(
    criterion: SplitCriterion, prefix_sums: Ints, entry_count: int, stride: int, direction: int, l2: float
) -> tuple[float, int]:
    """Return the gain of the best threshold and the last entry to its left, or -1 as the entry if none is allowed."""
    search = criterion.search
    start, stop = find_allowed_range(search, prefix_sums, entry_count, stride, COUNT, search.split_params.min_leaf_rows)
    if criterion.min_leaf_weight:
        weight_start, weight_stop = find_allowed_range(
            search, prefix_sums, entry_count, stride, HESSIAN, criterion.min_leaf_weight
        )
        start = max(start, weight_start)
        stop = min(stop, weight_stop)

    best_gain, best_entry = 0.0, -1
    for draw in range(max(criterion.n_thresholds, 1) if start < stop else 0):
        scan_start, scan_stop = start, stop
        if criterion.n_thresholds:  # split just above the value of a random row
            skipped_rows = load_unchecked(prefix_sums, start - 1) if start else 0
            allowed_rows = load_unchecked(prefix_sums, stop - 1) - skipped_rows
            row_rank = skipped_rows + draw_integer(criterion.seed, draw, allowed_rows)
            scan_start = find_lower_bound(prefix_sums, entry_count, row_rank + 1)
            scan_stop = scan_start + 1
        if criterion.impurity == SQUARED_ERROR:
            gain, entry = scan_thresholds(
                search, prefix_sums, entry_count, stride, scan_start, scan_stop, direction, l2
            )
        else:
            gain, entry = _scan_log_likelihood(
                criterion, prefix_sums, entry_count, stride, scan_start, scan_stop, direction
            )
        if entry >= 0 and (best_entry < 0 or gain > best_gain):
            best_gain, best_entry = gain, entry
    return best_gain, best_entry


@inline
def _scan_log_likelihood(
    criterion: SplitCriterion, prefix_sums: Ints, entry_count: int, stride: int, start: int, stop: int, direction: int
) -> tuple[float, int]:
    """Scan the thresholds in `range(start, stop)` by entropy or Poisson deviance.

    Both decrease by the sum, over targets and children, of the child's target sum · log(child's mean / parent's mean).
    """
    search = criterion.search
    total_weight = load_unchecked(prefix_sums, HESSIAN * stride + entry_count - 1)
    best_keys = broadcast_scalar(0.0, 4)
    tie_breakers = create_tie_breakers(start)
    for entry in range(start, stop, 4):
        missing_weight = load_unchecked(search.left_missing_sums, HESSIAN)
        integer_left_weight = load_vector(prefix_sums, HESSIAN * stride + entry, 4) + missing_weight
        left_weight = convert_to_float64(integer_left_weight)
        right_weight = convert_to_float64(total_weight - integer_left_weight)
        gains = broadcast_scalar(0.0, 4)
        is_allowed = tie_breakers > TIE_BREAK_MASK - stop
        for target in range(search.channel_count - NEG_GRADIENT + criterion.has_implicit_class):
            channel = min(NEG_GRADIENT + target, search.channel_count - 1)
            total_sum = load_unchecked(prefix_sums, channel * stride + entry_count - 1)
            missing_sum = load_unchecked(search.left_missing_sums, channel)
            integer_left_sum = load_vector(prefix_sums, channel * stride + entry, 4) + missing_sum
            if channel < NEG_GRADIENT + target:  # the implicit class
                total_sum = total_weight - total_sum
                integer_left_sum = integer_left_weight - integer_left_sum
            left_sum = convert_to_float64(integer_left_sum)
            right_sum = convert_to_float64(total_sum - integer_left_sum)
            inverse_mean = total_weight / max(total_sum, 1)
            gains += left_sum * _approximate_log(select_max(left_sum, 1.0) * inverse_mean / left_weight)
            gains += right_sum * _approximate_log(select_max(right_sum, 1.0) * inverse_mean / right_weight)
            if criterion.impurity == POISSON and total_sum:  # a rate of 0 gives a positive count zero likelihood
                is_allowed = is_allowed & (left_sum > 0.0) & (right_sum > 0.0)
            if direction and target == 0:
                lower_bound, upper_bound = search.lower_bound, search.upper_bound
                left_value = compute_leaf_value(left_sum, left_weight, 0.0, 0.0, lower_bound, upper_bound)
                right_value = compute_leaf_value(right_sum, right_weight, 0.0, 0.0, lower_bound, upper_bound)
                is_allowed = is_allowed & ((right_value - left_value) * direction > 0.0)
        best_keys = update_best_keys(best_keys, gains, tie_breakers, is_allowed)
        tie_breakers -= 4
    return reduce_best_lane(best_keys)


@inline
def _approximate_log(x: Vector) -> Vector:
    """Return the natural logarithm of a positive `x`, to 11 digits.

    Write x = 2**exponent · mantissa with the mantissa near 1. Then log(mantissa) = 2 atanh(t), where
    t = (mantissa - 1) / (mantissa + 1), which is summed as a Taylor series.
    """
    exponent_bits = (bitcast_to_int64(x) + (_ONE_BITS - _SQRT_HALF_BITS)) & (_EXPONENT_MASK << 52)
    mantissa = bitcast_to_float64(bitcast_to_int64(x) - exponent_bits + _ONE_BITS)
    biased_exponent = (exponent_bits >> 52) & _EXPONENT_MASK
    exponent = bitcast_to_float64(biased_exponent | _TWO_POW_52_BITS) - (2.0**52 + _EXPONENT_BIAS)
    t = (mantissa - 1.0) / (mantissa + 1.0)
    t2 = t * t
    series = 2.0 + t2 * (2 / 3 + t2 * (2 / 5 + t2 * (2 / 7 + t2 * (2 / 9 + t2 * (2 / 11 + t2 * (2 / 13))))))
    return exponent * _LOG_TWO + t * series
