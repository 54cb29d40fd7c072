"""Compute a numeric feature's squared-error gain directly, where building a histogram would cost more.

One random threshold needs only the sums of its left side. The best threshold among many classes needs only the sum of
the squared class weights, in which each row changes one term. A node's features are evaluated in one of these ways, and
only the best goes on to the general split search, as a histogram of two entries. A feature to which neither applies,
such as one with missing values in the node, goes to the general search directly.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import count_set_bits, disable_unrolling, load_unchecked, store_unchecked
from boscage.jit.simd import (
    broadcast_scalar,
    count_true_lanes,
    extract_lane,
    load_vector,
    pack_mask_bits,
    select_max,
    select_value,
    shuffle_lanes,
    store_vector,
)
from boscage.jit.structs import Bytes, Ints, Struct, allocate_aligned_zeros
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.numerics.rng import draw_integer
from boscage.training.cart.criteria import SQUARED_ERROR, SplitCriterion
from boscage.training.cart.histogram import BIN_CAPACITY, SMALL_NODE_ROWS, FeatureHistogram, sort_small_node
from boscage.training.cart.node_statistics import NodeStatistics
from boscage.training.threshold_scan import CHANNEL_STRIDE, SplitSearchState

_DISABLED, RANDOM_THRESHOLD, _CLASS_SWEEP = range(3)  # the strategies
_MAX_THRESHOLD_DRAWS = 6
_SWEEP_OVERHEAD_BINS = 16  # in the cost model that chooses between a class sweep and a histogram
_MIN_GAIN_RATIO = 1 + 2.0**-23  # as in `split_gain.pack_gain_key`, gains that differ only by rounding error tie


class FastGainEvaluator(Struct):
    """One thread's workspace, and the best feature evaluated so far in the current node."""

    histogram: FeatureHistogram
    statistics: NodeStatistics
    criterion: SplitCriterion
    strategy: int = _DISABLED  # for the current node
    # The best feature so far, unless `best_gain` is negative:
    best_gain: float = -1.0
    best_feature: int = 0
    best_draw_index: int = 0
    best_threshold_bin: int = 0
    best_row_bins: Bytes
    # Workspace:
    side_sums: Ints  # for each channel, the sum of a threshold's right side and then of its left side
    bin_offsets: Ints  # for the counting sort


def create_fast_gain_evaluator(
    histogram: FeatureHistogram, statistics: NodeStatistics, criterion: SplitCriterion, channel_count: int
) -> FastGainEvaluator:
    return FastGainEvaluator(
        histogram=histogram,
        statistics=statistics,
        criterion=criterion,
        best_row_bins=np.empty_like(histogram.row_bins),
        side_sums=allocate_aligned_zeros(2 * channel_count + 8, np.int64),
        bin_offsets=allocate_aligned_zeros(BIN_CAPACITY + 8, np.int64),
    )


@inline
def reset_evaluator(evaluator: FastGainEvaluator) -> None:
    """Clear the best feature and select the strategy for a new node. Call after `quantize_node_targets`."""
    statistics = evaluator.statistics
    criterion = evaluator.criterion
    is_multiclass = len(statistics.classes) == 1 and statistics.present_count > 2
    evaluator.best_gain = -1.0
    evaluator.strategy = _DISABLED
    if (
        criterion.impurity != SQUARED_ERROR
        or criterion.min_leaf_weight
        or criterion.search.split_params.has_monotone_constraints
    ):
        return
    if criterion.n_thresholds == 1 and (criterion.search.channel_count == NEG_GRADIENT + 1 or is_multiclass):
        evaluator.strategy = RANDOM_THRESHOLD
    elif criterion.n_thresholds == 0 and is_multiclass:
        evaluator.strategy = _CLASS_SWEEP


@inline
def draw_threshold_row(seed: int, draw: int, n_rows: int) -> int:
    """Draw a row's index in the node. A random threshold lies just above the first drawn row below the highest bin."""
    return draw_integer(seed, draw, n_rows)


@inline
def evaluate_feature(evaluator: FastGainEvaluator, feature: int, draw_index: int, missing_bin: int) -> bool:
    """Evaluate the feature whose bins are in `histogram.row_bins`. Return False if it needs the general search."""
    row_bins = evaluator.histogram.row_bins
    n_rows = evaluator.statistics.n_rows
    is_random = evaluator.strategy == RANDOM_THRESHOLD
    is_sweep = (
        evaluator.strategy == _CLASS_SWEEP
        and 2 * n_rows < (missing_bin - _SWEEP_OVERHEAD_BINS) * evaluator.statistics.present_count
    )
    if not (is_random or is_sweep) or _count_rows_above(row_bins, n_rows, missing_bin - 1):
        return False

    gain, threshold_bin = _sweep_classes(evaluator, missing_bin) if is_sweep else (-1.0, 0)
    for draw in range(_MAX_THRESHOLD_DRAWS if is_random else 0):
        threshold_bin = int(np.int64(row_bins[draw_threshold_row(evaluator.criterion.seed, draw, n_rows)]))
        right_count = _count_rows_above(row_bins, n_rows, threshold_bin)
        if right_count:
            channel_count = _compute_side_sums(evaluator, row_bins, threshold_bin, right_count)
            gain = _compute_side_gain(evaluator, channel_count)
            break
    if gain >= 0 and gain > evaluator.best_gain * _MIN_GAIN_RATIO:
        evaluator.best_gain = gain
        evaluator.best_feature = feature
        evaluator.best_draw_index = draw_index
        evaluator.best_threshold_bin = threshold_bin
        for start in range(0, n_rows, 32):
            disable_unrolling()
            store_vector(evaluator.best_row_bins, start, load_vector(row_bins, start, 32))
    return gain >= 0


@inline
def build_best_histogram(evaluator: FastGainEvaluator, search: SplitSearchState, missing_bin: int) -> None:
    """Write the best threshold as a histogram of two entries, plus the empty entry for missing values.

    It is what `build_histogram` would give if every row lay in the occupied bin next to the threshold on its side.
    """
    prefix_sums = evaluator.histogram.prefix_sums
    side_sums = evaluator.side_sums
    threshold_bin = evaluator.best_threshold_bin
    right_count = _count_rows_above(evaluator.best_row_bins, evaluator.statistics.n_rows, threshold_bin)
    channel_count = _compute_side_sums(evaluator, evaluator.best_row_bins, threshold_bin, right_count)
    for channel in range(channel_count):
        store_unchecked(prefix_sums, channel * CHANNEL_STRIDE, load_unchecked(side_sums, 2 * channel + 1))
        total = load_unchecked(side_sums, 2 * channel) + load_unchecked(side_sums, 2 * channel + 1)
        store_vector(prefix_sums, channel * CHANNEL_STRIDE + 1, broadcast_scalar(total, 2))
    empty_bins = np.uint8(255)  # between the two sides
    for index in range(evaluator.statistics.n_rows):  # in uint8, the left rows wrap around to above all right rows
        empty_bins = min(empty_bins, np.uint8(load_unchecked(evaluator.best_row_bins, index) - threshold_bin - 1))
    search.entry_bins[0] = threshold_bin
    search.entry_bins[1] = threshold_bin + 1 + empty_bins
    search.entry_bins[2] = missing_bin
    search.entry_count = 3
    search.stride = CHANNEL_STRIDE


@inline
def _count_rows_above(row_bins: Bytes, n_rows: int, threshold_bin: int) -> int:
    count = 0
    last_start = (n_rows - 1) & ~31  # of the last vector, which may be partial
    for start in range(0, last_start, 32):
        disable_unrolling()
        count += count_true_lanes(load_vector(row_bins, start, 32) > threshold_bin)
    last_mask = pack_mask_bits(load_vector(row_bins, last_start, 32) > threshold_bin)
    return count + count_set_bits(last_mask & ((1 << (n_rows - last_start)) - 1))


@inline
def _compute_side_sums(evaluator: FastGainEvaluator, row_bins: Bytes, threshold_bin: int, right_count: int) -> int:
    """Fill `evaluator.side_sums` for a split after `threshold_bin`, and return the number of channels."""
    statistics = evaluator.statistics
    side_sums = evaluator.side_sums
    channel_count = evaluator.criterion.search.channel_count
    n_rows = statistics.n_rows
    if channel_count == NEG_GRADIENT + 1:
        weight_lanes = target_lanes = broadcast_scalar(0, 4)
        for index in range(0, n_rows, 4):
            disable_unrolling()
            goes_left = load_vector(row_bins, index, 4) <= threshold_bin
            weight_lanes += select_value(goes_left, load_vector(statistics.node_weights, index, 4), 0)
            target_lanes += select_value(goes_left, load_vector(statistics.weighted_targets, index, 4), 0)
        # Reduce both vectors at once, to the pair (weight, weighted target).
        even_lanes = shuffle_lanes(weight_lanes, target_lanes, "0 4 2 6")
        partial_sums = even_lanes + shuffle_lanes(weight_lanes, target_lanes, "1 5 3 7")
        left_sums = shuffle_lanes(partial_sums, partial_sums, "0 1") + shuffle_lanes(partial_sums, partial_sums, "2 3")
        left_weight = extract_lane(left_sums, 0)
        left_target = extract_lane(left_sums, 1)
        side_sums[2 * NEG_GRADIENT] = statistics.first_target_sum - left_target
        side_sums[2 * NEG_GRADIENT + 1] = left_target
    else:
        for word in range(0, 2 * channel_count, 8):
            store_vector(side_sums, word, broadcast_scalar(0, 8))
        for index in range(n_rows):
            side = np.int64(load_unchecked(row_bins, index) <= threshold_bin)
            word = 2 * load_unchecked(statistics.target_channels, index) + side
            weight = load_unchecked(statistics.node_weights, index)
            store_unchecked(side_sums, word, load_unchecked(side_sums, word) + weight)
        left_weight = 0
        for channel in range(NEG_GRADIENT, channel_count):
            left_weight += load_unchecked(side_sums, 2 * channel + 1)
    side_sums[2 * COUNT] = right_count
    side_sums[2 * COUNT + 1] = n_rows - right_count
    side_sums[2 * HESSIAN] = statistics.total_weight - left_weight
    side_sums[2 * HESSIAN + 1] = left_weight
    return channel_count


@inline
def _compute_side_gain(evaluator: FastGainEvaluator, channel_count: int) -> float:
    """Return a value proportional to the `threshold_scan` gain of `side_sums`, or -1 if a side has too few rows."""
    side_sums = evaluator.side_sums
    right_weight = float(side_sums[2 * HESSIAN])
    left_weight = float(side_sums[2 * HESSIAN + 1])
    squared_deviations = 0.0
    for channel in range(NEG_GRADIENT, channel_count):
        right_sum = load_unchecked(side_sums, 2 * channel)
        left_sum = load_unchecked(side_sums, 2 * channel + 1)
        squared_deviations += (left_sum * right_weight - right_sum * left_weight) ** 2
    smaller_count = min(side_sums[2 * COUNT], side_sums[2 * COUNT + 1])
    is_allowed = smaller_count >= evaluator.criterion.search.split_params.min_leaf_rows
    return squared_deviations / (left_weight * right_weight) if is_allowed else -1.0


@inline
def _sweep_classes(evaluator: FastGainEvaluator, n_bins: int) -> tuple[float, int]:
    """Move the rows left in order of bin, and return the best threshold's gain and last left bin.

    With class weights l out of t on the left, and total weights L out of T, the numerator Σ(lT - tL)² of
    `threshold_scan` is expanded to T²Σl² - 2TLΣlt + L²Σt², so that each row changes one term of each sum.
    """
    statistics = evaluator.statistics
    row_bins = evaluator.histogram.row_bins
    row_order = evaluator.histogram.row_order
    class_sums = evaluator.side_sums  # here: each class's total weight, then its weight on the left
    _sort_rows_by_bin(evaluator, n_bins)
    total_weight = float(statistics.total_weight)
    n_rows = statistics.n_rows
    total_squares = 0.0
    for index in range(statistics.present_count):
        class_total = load_unchecked(statistics.class_totals, load_unchecked(statistics.present_classes, index))
        class_sums[2 * (NEG_GRADIENT + index)] = class_total
        class_sums[2 * (NEG_GRADIENT + index) + 1] = 0
        total_squares += float(class_total) ** 2

    left_squares = cross_products = left_weight = 0.0
    best_gain, threshold_bin = -1.0, 0
    min_leaf_rows = evaluator.criterion.search.split_params.min_leaf_rows
    for rank in range(n_rows - min_leaf_rows):
        index = load_unchecked(row_order, rank)
        word = 2 * load_unchecked(statistics.target_channels, index)
        weight = load_unchecked(statistics.node_weights, index)
        bin = load_unchecked(row_bins, index)
        previous_sum = load_unchecked(class_sums, word + 1)
        store_unchecked(class_sums, word + 1, previous_sum + weight)
        left_squares += float(2 * previous_sum + weight) * weight
        cross_products += float(load_unchecked(class_sums, word)) * weight
        left_weight += weight
        left_terms = (left_squares * total_weight - 2 * cross_products * left_weight) * total_weight
        squared_deviations = left_terms + total_squares * left_weight * left_weight
        gain = abs(squared_deviations) / (left_weight * select_max(total_weight - left_weight, 1.0))
        is_last_of_bin = bin != load_unchecked(row_bins, load_unchecked(row_order, rank + 1))
        if (gain > best_gain * _MIN_GAIN_RATIO) & is_last_of_bin & (rank + 1 >= min_leaf_rows):
            best_gain, threshold_bin = gain, int(np.int64(bin))
    return best_gain, threshold_bin


@inline
def _sort_rows_by_bin(evaluator: FastGainEvaluator, n_bins: int) -> None:
    """Fill `histogram.row_order` by a stable counting sort of `histogram.row_bins`."""
    histogram = evaluator.histogram
    n_rows = evaluator.statistics.n_rows
    bin_offsets = evaluator.bin_offsets
    if n_rows <= SMALL_NODE_ROWS:
        sort_small_node(histogram, n_rows)
        return
    for bin in range(0, n_bins, 8):
        store_vector(bin_offsets, bin, broadcast_scalar(0, 8))
    for bin in histogram.row_bins[:n_rows]:
        store_unchecked(bin_offsets, bin, load_unchecked(bin_offsets, bin) + 1)
    offset = 0
    for bin in range(n_bins):
        row_count = bin_offsets[bin]
        bin_offsets[bin] = offset
        offset += row_count
    for index in range(n_rows):
        rank = load_unchecked(bin_offsets, load_unchecked(histogram.row_bins, index))
        store_unchecked(histogram.row_order, rank, index)
        store_unchecked(bin_offsets, load_unchecked(histogram.row_bins, index), rank + 1)
