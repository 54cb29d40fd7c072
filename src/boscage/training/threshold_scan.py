"""Scan one cumulative histogram for its best threshold, four thresholds at a time: the inner loop of split search.

`prefix_sums` is the histogram: one channel of `entry_count` cumulative entries for each sum, `stride` words apart. A
threshold is identified by the last entry to its left.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked
from boscage.jit.simd import (
    Vector,
    bitcast_to_float64,
    bitcast_to_int64,
    broadcast_scalar,
    extract_lane,
    load_vector,
    select_max,
    select_value,
    shuffle_lanes,
)
from boscage.jit.structs import Int32s, Ints, Struct
from boscage.numerics.algorithms import find_lower_bound
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT, convert_to_float64
from boscage.numerics.rng import draw_integer
from boscage.training.split_gain import (
    TIE_BREAK_MASK,
    SplitParams,
    compute_constrained_gain,
    compute_leaf_gain,
    compute_leaf_value,
    compute_squared_deviation,
    compute_threshold_score,
    convert_score_to_gain,
    pack_gain_key,
    unpack_gain,
)

CHANNEL_STRIDE = 260  # the longest channel, plus room for a vector that starts at its end

_MAX_RANDOM_THRESHOLDS = 16  # more would cost as much as a full scan, and gain as much
_LANE_INDICES = np.arange(4)


class SplitSearchState(Struct):
    """One thread's workspace for split search, and the layout of the histogram that it is searching.

    That histogram has `entry_count` entries per channel, and `stride` words from one channel to the next. `entry_bins`
    maps each entry to its bin, so that a small node can omit its empty bins. The last entry holds missing values.
    """

    split_params: SplitParams
    channel_count: int
    lower_bound: float = -np.inf  # the bounds on the node's value
    upper_bound: float = np.inf
    category_gain_cost: float = 0.0  # the expected gain on pure noise from sorting one more category
    seed: int = 0  # for random thresholds
    entry_count: int = 0
    stride: int = 0
    sort_task_address: int  # of `split_finder.sort_categories`, or 0 if no feature is categorical
    max_category_sorts: int = 2**31  # each sort orders the categories by a different gradient channel
    sorted_count: int = 0  # the length of `sorted_entries`
    entry_bins: Ints
    left_missing_sums: Ints  # by channel: the sums that go left at every threshold
    category_sums: Ints  # by channel: the non-cumulative entries, followed by their total
    sorted_prefix_sums: Ints
    sorted_entries: Ints
    category_keys: Int32s


@inline
def find_best_threshold(
    search: SplitSearchState, prefix_sums: Ints, entry_count: int, stride: int, direction: int, l2: float
) -> tuple[float, int]:
    """Return the gain of the best threshold and the last entry to its left, or -1 as the entry if none is allowed."""
    start, stop = find_allowed_range(search, prefix_sums, entry_count, stride, COUNT, search.split_params.min_leaf_rows)
    hessian = load_unchecked(prefix_sums, HESSIAN * stride + entry_count - 1)
    threshold_count = count_thresholds(hessian, search.split_params.hessian_per_threshold, stop - start)
    is_random = threshold_count < stop - start

    best_gain, best_entry = 0.0, -1
    for draw in range(threshold_count if is_random else start < stop):  # otherwise one scan, unless the range is empty
        scan_start, scan_stop = start, stop
        if is_random:
            scan_start = start + draw_threshold(search.seed, draw, threshold_count, stop - start)
            scan_stop = scan_start + 1
        gain, entry = scan_thresholds(search, prefix_sums, entry_count, stride, scan_start, scan_stop, direction, l2)
        if entry >= 0 and (best_entry < 0 or gain > best_gain):
            best_gain, best_entry = gain, entry
    return best_gain, best_entry


@inline
def count_thresholds(hessian: int, hessian_per_threshold: float, allowed_count: int) -> int:
    """Return how many thresholds a node evaluates. If that is below `allowed_count`, they are drawn at random."""
    if hessian < _MAX_RANDOM_THRESHOLDS * hessian_per_threshold:
        return min(1 + int(hessian / hessian_per_threshold), allowed_count)
    return allowed_count


@inline
def draw_threshold(seed: int, stratum: int, stratum_count: int, allowed_count: int) -> int:
    """Return a random index from one of `stratum_count` equal parts of `range(allowed_count)`."""
    return (stratum * allowed_count + draw_integer(seed, stratum, allowed_count)) // stratum_count


@inline
def find_allowed_range(
    search: SplitSearchState, prefix_sums: Ints, entry_count: int, stride: int, channel: int, min_sum: int
) -> tuple[int, int]:
    """Return the start and stop of the thresholds that leave at least `min_sum` of `channel` on each side."""
    sums = prefix_sums[channel * stride :]
    missing_sum = load_unchecked(search.left_missing_sums, channel)
    start = find_lower_bound(sums, entry_count - 1, min_sum - missing_sum)
    total = load_unchecked(sums, entry_count - 1)
    return start, find_lower_bound(sums, entry_count - 1, total - min_sum - missing_sum + 1)


@inline
def scan_thresholds(
    search: SplitSearchState,
    prefix_sums: Ints,
    entry_count: int,
    stride: int,
    start: int,
    stop: int,
    direction: int,
    l2: float,
) -> tuple[float, int]:
    """Return the gain and the entry of the best threshold in `range(start, stop)`, or -1 as the entry."""
    if search.split_params.has_monotone_constraints or search.split_params.l1 > 0:
        return _scan_constrained(search, prefix_sums, entry_count, stride, start, stop, direction, l2)
    return _scan_unconstrained(search, prefix_sums, entry_count, stride, start, stop, l2)


@inline
def _scan_unconstrained(
    search: SplitSearchState, prefix_sums: Ints, entry_count: int, stride: int, start: int, stop: int, l2: float
) -> tuple[float, int]:
    """Scan any number of outputs, without an L1 penalty or bounds on the leaf values."""
    channel_count = search.channel_count
    missing_sums = search.left_missing_sums
    hessian = float(load_unchecked(prefix_sums, HESSIAN * stride + entry_count - 1))
    gradient = float(load_unchecked(prefix_sums, NEG_GRADIENT * stride + entry_count - 1))
    total_hessian = hessian + 2 * l2
    hessian_offset = load_unchecked(missing_sums, HESSIAN) + l2
    gradient_offset = float(load_unchecked(missing_sums, NEG_GRADIENT))
    best_keys = broadcast_scalar(0.0, 4)
    tie_breakers = create_tie_breakers(start)
    if channel_count == NEG_GRADIENT + 1:  # the common case of one output needs no inner loop
        for entry in range(start, stop, 4):
            left_hessian = convert_to_float64(load_vector(prefix_sums, HESSIAN * stride + entry, 4)) + hessian_offset
            left_gradient = (
                convert_to_float64(load_vector(prefix_sums, NEG_GRADIENT * stride + entry, 4)) + gradient_offset
            )
            squared_deviations = compute_squared_deviation(left_gradient, left_hessian, gradient, total_hessian)
            scores = compute_threshold_score(squared_deviations, left_hessian, total_hessian)
            best_keys = update_best_keys(best_keys, scores, tie_breakers, tie_breakers > TIE_BREAK_MASK - stop)
            tie_breakers -= 4
    else:
        for entry in range(start, stop, 4):
            left_hessian = convert_to_float64(load_vector(prefix_sums, HESSIAN * stride + entry, 4)) + hessian_offset
            squared_deviations = broadcast_scalar(0.0, 4)
            for channel in range(NEG_GRADIENT, channel_count):
                left_gradient = convert_to_float64(
                    load_vector(prefix_sums, channel * stride + entry, 4) + load_unchecked(missing_sums, channel)
                )
                channel_total = float(load_unchecked(prefix_sums, channel * stride + entry_count - 1))
                squared_deviations += compute_squared_deviation(
                    left_gradient, left_hessian, channel_total, total_hessian
                )
            scores = compute_threshold_score(squared_deviations, left_hessian, total_hessian)
            best_keys = update_best_keys(best_keys, scores, tie_breakers, tie_breakers > TIE_BREAK_MASK - stop)
            tie_breakers -= 4
    best_score, entry = reduce_best_lane(best_keys)
    squared_gradient = 0.0
    for channel in range(NEG_GRADIENT, channel_count):
        squared_gradient += float(load_unchecked(prefix_sums, channel * stride + entry_count - 1)) ** 2
    return convert_score_to_gain(best_score, squared_gradient, total_hessian, hessian + search.split_params.l2), entry


@inline
def _scan_constrained(
    search: SplitSearchState,
    prefix_sums: Ints,
    entry_count: int,
    stride: int,
    start: int,
    stop: int,
    direction: int,
    l2: float,
) -> tuple[float, int]:
    """Scan one output whose leaf values have an L1 penalty, bounds or a monotone `direction`."""
    l1 = search.split_params.l1
    lower_bound, upper_bound = search.lower_bound, search.upper_bound
    missing_sums = search.left_missing_sums
    hessian = float(prefix_sums[HESSIAN * stride + entry_count - 1])
    gradient = float(prefix_sums[NEG_GRADIENT * stride + entry_count - 1])
    parent_l2 = search.split_params.l2
    parent_value = compute_leaf_value(gradient, hessian, l1, parent_l2, lower_bound, upper_bound)
    parent_gain = compute_leaf_gain(parent_value, gradient, hessian, l1, parent_l2)
    best_keys = broadcast_scalar(0.0, 4)
    tie_breakers = create_tie_breakers(start)
    for entry in range(start, stop, 4):
        left_hessian = convert_to_float64(load_vector(prefix_sums, HESSIAN * stride + entry, 4) + missing_sums[HESSIAN])
        left_gradient = convert_to_float64(
            load_vector(prefix_sums, NEG_GRADIENT * stride + entry, 4) + missing_sums[NEG_GRADIENT]
        )
        child_gains, is_ordered = compute_constrained_gain(
            left_gradient, left_hessian, gradient, hessian, l1, l2, (lower_bound, upper_bound), direction
        )
        is_allowed = is_ordered & (tie_breakers > TIE_BREAK_MASK - stop)
        best_keys = update_best_keys(best_keys, child_gains - parent_gain, tie_breakers, is_allowed)
        tie_breakers -= 4
    return reduce_best_lane(best_keys)


@inline
def create_tie_breakers(start: int) -> Vector:
    """Return `TIE_BREAK_MASK - entry` for the four entries from `start`, so that the first of equal gains wins."""
    return TIE_BREAK_MASK - start - load_vector(_LANE_INDICES, 0, 4)


@inline
def update_best_keys(best_keys: Vector, gains: Vector, tie_breakers: Vector, is_allowed: Vector) -> Vector:
    """Return the lane-wise maximum of `best_keys` and the gain keys of the allowed lanes, both bitcast to float64."""
    return select_max(select_value(is_allowed, bitcast_to_float64(pack_gain_key(gains, tie_breakers)), 0.0), best_keys)


@inline
def reduce_best_lane(best_keys: Vector) -> tuple[float, int]:
    """Return the gain and the entry of the largest of the four keys, or -1 as the entry if all are 0."""
    best_keys = select_max(best_keys, shuffle_lanes(best_keys, best_keys, "2 3 0 1"))
    gain_key = bitcast_to_int64(max(extract_lane(best_keys, 0), extract_lane(best_keys, 1)))
    entry = TIE_BREAK_MASK - (gain_key & TIE_BREAK_MASK) if gain_key else -1
    return unpack_gain(gain_key), entry
