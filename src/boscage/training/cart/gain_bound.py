"""Compute an upper bound on a sparse feature's gain in a node, from its entries in the node's rows alone.

A *node entry* is an entry of `SparseBinIndex` whose row has been replaced by that row's index in the node. Every
threshold has the default bin on one side, so the other side is a prefix or a suffix of the sorted node entries. The
bound equals the gain unless the bins are unordered, or a constraint or a random threshold lowers the gain.
"""

import math

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import select_max, select_min, select_value
from boscage.jit.structs import Floats, Ints, Struct
from boscage.numerics.fixed_point import NEG_GRADIENT
from boscage.training.cart.criteria import SQUARED_ERROR
from boscage.training.cart.fast_gain import RANDOM_THRESHOLD, draw_threshold_row
from boscage.training.cart.sparse_index import CODE_BITS, DEFAULT_BIN_CODE, UNORDERED_CODE
from boscage.training.cart.splitter import NodeSplitter, derive_feature_seed
from boscage.training.split_gain import pack_gain_key, unpack_gain

UNBOUNDED_GAIN = 1e300
_CODE_MASK = 2**CODE_BITS - 1


class GainBoundState(Struct):
    """The target sums of the current node, and one thread's workspace for bounding gains."""

    splitter: NodeSplitter
    row_bits: int
    channel_totals: Floats  # by channel: the node's sum of weighted targets
    total_sum: float = 0.0  # of `channel_totals`
    total_squares: float = 0.0  # the sum of their squares
    side_sums: Floats  # by channel: the sum on the side without the default bin; zero between uses


def create_gain_bound_state(splitter: NodeSplitter, row_bits: int, channel_count: int) -> GainBoundState:
    return GainBoundState(
        splitter=splitter, row_bits=row_bits, channel_totals=np.empty(channel_count), side_sums=np.zeros(channel_count)
    )


@inline
def compute_node_totals(state: GainBoundState) -> None:
    """Sum the weighted targets of a new node. Call after `quantize_node_targets`."""
    statistics = state.splitter.statistics
    channel_totals = state.channel_totals
    for target in range(len(statistics.values)):
        total = 0
        for weighted_target in statistics.weighted_targets[target, : statistics.n_rows]:
            total += weighted_target
        channel_totals[NEG_GRADIENT + target] = total
    for class_index in statistics.present_classes[: statistics.present_count]:
        channel_totals[statistics.class_channels[class_index]] = statistics.class_totals[class_index]
    state.total_sum = state.total_squares = 0.0
    for channel in range(NEG_GRADIENT, state.splitter.criterion.search.channel_count):
        state.total_sum += channel_totals[channel]
        state.total_squares += channel_totals[channel] ** 2


@inline
def is_non_constant(state: GainBoundState, node_entries: Ints) -> bool:
    """Return whether the feature with these sorted `node_entries` occupies more than one bin in the node."""
    count = len(node_entries)
    return count > 0 and (
        count < state.splitter.statistics.n_rows or ((node_entries[0] ^ node_entries[-1]) >> state.row_bits) != 0
    )


@inline
def compute_gain_upper_bound(state: GainBoundState, node_entries: Ints, node_seed: int) -> float:
    """Return the bound for a feature that is not constant in the node. It is negative if no threshold is allowed."""
    splitter = state.splitter
    row_bits = state.row_bits
    count = len(node_entries)
    last_feature_and_code = load_unchecked(node_entries, count - 1) >> row_bits
    if (last_feature_and_code & _CODE_MASK) >= UNORDERED_CODE:
        return UNBOUNDED_GAIN
    below_count = 0
    while (
        below_count < count
        and ((load_unchecked(node_entries, below_count) >> row_bits) & _CODE_MASK) < DEFAULT_BIN_CODE
    ):
        below_count += 1

    # If the row drawn for a random threshold is in the default bin, the threshold is known to lie just above that bin.
    splits_above_default = splitter.evaluator.strategy == RANDOM_THRESHOLD and below_count < count
    if splits_above_default:
        feature_seed = derive_feature_seed(node_seed, last_feature_and_code >> CODE_BITS)
        drawn_row = draw_threshold_row(feature_seed, 0, splitter.statistics.n_rows)
        for entry in node_entries:
            splits_above_default &= (entry & ((1 << row_bits) - 1)) != drawn_row

    # Sweep the entries above the default bin downward, then those below it upward, skipping an empty side.
    bound = -1.0
    for is_below in range(below_count == count, 1 + (below_count > 0)):
        start, step, length = (0, 1, below_count) if is_below else (count - 1, -1, count - below_count)
        best_gain, last_gain = _sweep_entries(state, node_entries, start, step, length)
        if splits_above_default and not is_below and last_gain >= 0:
            return last_gain
        bound = max(bound, best_gain)
    return bound


@inline
def _sweep_entries(
    state: GainBoundState, node_entries: Ints, start: int, step: int, length: int
) -> tuple[float, float]:
    """Move `length` entries to one side in turn. Return the best gain and the last, each negative if not allowed.

    The gains of `criteria` are expanded into sums over the channels, so that an entry changes one term of each sum.
    """
    statistics = state.splitter.statistics
    criterion = state.splitter.criterion
    side_sums = state.side_sums
    total_weight = float(statistics.total_weight)
    total_sum = state.total_sum
    row_bits = state.row_bits
    row_mask = (1 << row_bits) - 1
    n_rows = statistics.n_rows
    min_leaf_rows = criterion.search.split_params.min_leaf_rows
    min_leaf_weight = criterion.min_leaf_weight
    is_squared_error = criterion.impurity == SQUARED_ERROR
    stride = statistics.weighted_targets.shape[1]
    # The squared error of one channel needs no sums by channel.
    is_single_channel = is_squared_error and criterion.search.channel_count == NEG_GRADIENT + 1
    n_targets = 0 if is_single_channel else len(statistics.weighted_targets)

    best_gain = gain = -1.0
    channel_terms = cross_products = side_sum = 0.0
    integer_side_weight = 0
    for moved_count in range(1, length + 1):
        entry = load_unchecked(node_entries, start + step * (moved_count - 1))
        index = entry & row_mask
        integer_side_weight += load_unchecked(statistics.node_weights, index)
        side_weight = float(integer_side_weight)
        other_weight = float(statistics.total_weight - integer_side_weight)
        if not n_targets:
            side_sum += load_unchecked(statistics.weighted_targets, index)
            gain = (side_sum * total_weight - side_weight * total_sum) ** 2 / (side_weight * other_weight)
        else:
            for target in range(n_targets):
                channel = load_unchecked(statistics.target_channels, target * stride + index)
                weighted_target = load_unchecked(statistics.weighted_targets, target * stride + index)
                previous_sum = load_unchecked(side_sums, channel)
                channel_total = load_unchecked(state.channel_totals, channel)
                side_sum += weighted_target
                store_unchecked(side_sums, channel, previous_sum + weighted_target)
                if is_squared_error:
                    channel_terms += (2 * previous_sum + weighted_target) * weighted_target
                    cross_products += channel_total * weighted_target
                else:
                    new_term = _compute_max_log_likelihood(previous_sum + weighted_target, channel_total)
                    channel_terms += new_term - _compute_max_log_likelihood(previous_sum, channel_total)
            if is_squared_error:
                side_terms = (channel_terms * total_weight - 2 * cross_products * side_weight) * total_weight
                gain = (side_terms + state.total_squares * side_weight * side_weight) / (side_weight * other_weight)
            elif criterion.has_implicit_class:
                implicit_term = _compute_max_log_likelihood(side_weight - side_sum, total_weight - total_sum)
                gain = channel_terms + implicit_term - _compute_max_log_likelihood(side_weight, total_weight)
            else:
                gain = channel_terms - _compute_log_likelihood(side_sum, total_sum, side_weight / total_weight)

        is_last = moved_count == length
        next_entry = load_unchecked(node_entries, start + step * (moved_count - is_last))  # or this one, if it is last
        is_allowed = is_last | (((entry ^ next_entry) >> row_bits) != 0)
        has_min_rows = select_min(moved_count, n_rows - moved_count) >= min_leaf_rows
        is_allowed &= has_min_rows & (select_min(side_weight, other_weight) >= min_leaf_weight)
        gain = select_value(is_allowed, abs(gain), -1.0)
        best_gain = select_max(gain, best_gain)

    for target in range(n_targets):
        for entry in node_entries:
            channel = load_unchecked(statistics.target_channels, target * stride + (entry & row_mask))
            store_unchecked(side_sums, channel, 0.0)
    if is_squared_error:
        return _normalize_gain(state, best_gain), _normalize_gain(state, gain)
    return best_gain, gain


@inline
def _normalize_gain(state: GainBoundState, score: float) -> float:
    """Divide `score` by the node's weight, rounding where the split search does, so that a gain ties with its bound."""
    is_rounded = score >= 0 and not state.splitter.criterion.search.split_params.has_monotone_constraints
    return (unpack_gain(pack_gain_key(score, 0)) if is_rounded else score) / state.splitter.statistics.total_weight


@inline
def _compute_max_log_likelihood(successes: float, trials: float) -> float:
    """Return the Bernoulli log-likelihood at its maximum, the probability `successes / trials`."""
    return _compute_log_likelihood(successes, trials, successes / trials) if 0 < successes < trials else 0.0


@inline
def _compute_log_likelihood(successes: float, trials: float, probability: float) -> float:
    """Return the Bernoulli log-likelihood that a side with this `probability` receives `successes` out of `trials`."""
    return successes * math.log(probability) + (trials - successes) * math.log1p(-probability)
