"""Find the best split of one node on one feature, including its missing values and categories.

A *split* is an int64 array with the layout below. For numeric and categorical features alike, it holds the bins that go
left as a 256-bit set. Bins for which the node's rows give no evidence are *unseen*: they go to the heavier child.

Categories are sorted by their value, since Fisher (1958) showed that the best partition is a threshold in that order.
Categories with too few rows for a leaf are *infrequent*: they are merged with the overflow bin into one entry.
"""

from typing import Any

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import call_function_pointer, get_struct_address, load_unchecked, store_unchecked
from boscage.jit.simd import (
    bitcast_to_int64,
    broadcast_scalar,
    count_true_lanes,
    load_vector,
    select_value,
    store_vector,
)
from boscage.jit.structs import Ints, allocate_aligned_zeros
from boscage.numerics.algorithms import find_lower_bound
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.training.bin_mapper import BinMapper
from boscage.training.split_gain import TIE_BREAK_MASK, SplitParams, pack_gain_key
from boscage.training.threshold_scan import CHANNEL_STRIDE, SplitSearchState

# The word offsets of a split's fields.
GAIN_KEY = 0
FEATURE = 1
THRESHOLD_BIN = 2  # the last non-missing bin that goes left, for a numeric feature
MONOTONE_DIRECTION = 3
LEFT_BINS = 4  # a bin set
UNSEEN_BINS = 8  # a bin set
LEFT_SUMS = 12  # one word per channel

BIN_SET_WORDS = 4
NO_FEATURE = -1

# The orderings in which a numeric feature is scanned. In the first, 0, missing values come last and so go right.
_MISSING_LEFT = 1
_MISSING_ALONE = 2

INFREQUENT_CATEGORIES = 256  # the entry index that stands for all infrequent categories
_ENTRY_MASK = 511  # the low bits of a category's sort key, which hold its entry index
_MAX_KEY_MAGNITUDE = 2**31 - 1024
PADDING_KEY = 2**31 - 1  # greater than every sort key


def create_split_search_state(split_params: SplitParams, channel_count: int, bin_mapper: BinMapper) -> SplitSearchState:
    """Allocate one thread's workspace for histograms of up to `channel_count` channels."""
    return SplitSearchState(
        split_params=split_params,
        channel_count=channel_count,
        sort_task_address=sort_categories.address if bin_mapper.categorical.any() else 0,
        entry_bins=np.arange(CHANNEL_STRIDE),
        left_missing_sums=allocate_aligned_zeros(channel_count + 8, np.int64),
        category_sums=np.empty(channel_count * CHANNEL_STRIDE, np.int64),
        sorted_prefix_sums=np.zeros(channel_count * CHANNEL_STRIDE, np.int64),
        sorted_entries=np.zeros(CHANNEL_STRIDE, np.int64),
        category_keys=np.zeros(CHANNEL_STRIDE + 8, np.int32),
    )


@inline
def reset_split(split: Ints, min_gain: float) -> None:
    """Clear `split`, so that only a gain above `min_gain` replaces it. A negative `min_gain` admits a gain of 0."""
    split[GAIN_KEY] = pack_gain_key(min_gain, TIE_BREAK_MASK) if min_gain >= 0 else 0
    split[FEATURE] = NO_FEATURE


@inline
def has_bin(split: Ints, bin_set: int, bin: int) -> int:
    """Return 1 if `bin` is in the set at word offset `bin_set` of `split`, otherwise 0."""
    return (load_unchecked(split, bin_set + (bin >> 6)) >> (bin & 63)) & 1


@inline
def _set_bin(split: Ints, bin_set: int, bin: int, is_member: int) -> None:
    word = bin_set + (bin >> 6)
    store_unchecked(split, word, (load_unchecked(split, word) & ~(1 << (bin & 63))) | (is_member << (bin & 63)))


@inline
def update_best_split(
    split: Ints,
    search: SplitSearchState,
    bin_mapper: BinMapper,
    feature: int,
    prefix_sums: Ints,
    tie_break_index: int,
    find_threshold: Any,
    context: Any,
) -> None:
    """Replace `split` if `feature`, whose histogram is `prefix_sums`, has a better one.

    Among equal gains the lowest `tie_break_index` wins. The entries are scanned in several orderings. For a numeric
    feature the missing values come last and then first; for a monotone one they are also split off alone, without the
    constraint, since they have no order to preserve. Categories are sorted by the value of each output in turn.

    `find_threshold(context, prefix_sums, entry_count, stride, direction, l2)` scans one ordering, as
    `threshold_scan.find_best_threshold` does.
    """
    split_params = search.split_params
    is_categorical = bin_mapper.categorical[feature]
    missing_count = _get_entry_sum(search, prefix_sums, COUNT, search.entry_count - 1)
    ordering_count = 2 + abs(split_params.monotone_constraints[feature]) if missing_count > 0 else 1
    if is_categorical:
        _compute_category_sums(search, prefix_sums)
        ordering_count = min(search.channel_count - NEG_GRADIENT, search.max_category_sorts)

    for ordering in range(ordering_count):
        for channel in range(search.channel_count):
            missing_goes_left = ordering == _MISSING_LEFT and not is_categorical
            missing_sum = (
                _get_entry_sum(search, prefix_sums, channel, search.entry_count - 1) if missing_goes_left else 0
            )
            store_unchecked(search.left_missing_sums, channel, missing_sum)
        ordered_sums = prefix_sums
        entry_count = search.entry_count
        stride = search.stride
        l2 = split_params.l2
        if is_categorical:
            overflow_bin = bin_mapper.bin_counts[feature] - 2
            call_function_pointer(
                search.sort_task_address, get_struct_address(search), overflow_bin, NEG_GRADIENT + ordering
            )
            if not search.sorted_count:
                return
            ordered_sums = search.sorted_prefix_sums
            entry_count = search.sorted_count
            stride = CHANNEL_STRIDE
            l2 = split_params.l2 + split_params.category_smoothing
        elif ordering == _MISSING_ALONE:
            for channel in range(search.channel_count):
                last_two_sums = load_vector(prefix_sums, channel * stride + entry_count - 2, 2)
                store_vector(search.sorted_prefix_sums, channel * CHANNEL_STRIDE, last_two_sums)
            ordered_sums = search.sorted_prefix_sums
            entry_count = 2
            stride = CHANNEL_STRIDE

        direction = split_params.monotone_constraints[feature] * (ordering < _MISSING_ALONE)
        gain, entry = find_threshold(context, ordered_sums, entry_count, stride, direction, l2)
        if is_categorical:
            gain -= search.category_gain_cost * (entry_count - 2)
        gain_key = pack_gain_key(gain, TIE_BREAK_MASK - tie_break_index)
        if entry < 0 or gain_key <= split[GAIN_KEY]:
            continue

        split[GAIN_KEY] = gain_key
        split[FEATURE] = feature
        split[MONOTONE_DIRECTION] = direction
        for channel in range(search.channel_count):
            left_sum = load_unchecked(ordered_sums, channel * stride + entry)
            store_unchecked(split, LEFT_SUMS + channel, left_sum + load_unchecked(search.left_missing_sums, channel))
        missing_bin = bin_mapper.bin_counts[feature] - 1
        if is_categorical:
            _record_categorical_split(split, search, entry, entry_count)
        else:
            last_left_entry = entry if ordering < _MISSING_ALONE else search.entry_count - 2
            _record_numeric_split(split, search, prefix_sums, last_left_entry, missing_bin)
            _set_bin(split, LEFT_BINS, missing_bin, int(ordering == _MISSING_LEFT))
        _set_bin(split, UNSEEN_BINS, missing_bin, int(missing_count == 0))


@inline
def _get_entry_sum(search: SplitSearchState, prefix_sums: Ints, channel: int, entry: int) -> int:
    """Return the non-cumulative sum of `channel` in `entry`."""
    offset = channel * search.stride + entry
    return load_unchecked(prefix_sums, offset) - (load_unchecked(prefix_sums, offset - 1) if entry else 0)


@inline
def _record_numeric_split(
    split: Ints, search: SplitSearchState, prefix_sums: Ints, last_left_entry: int, missing_bin: int
) -> None:
    """Set the threshold and the bin sets of a numeric split.

    The threshold lies halfway through the empty bins between the two sides, as it would in a tree on exact values.
    """
    left_count = load_unchecked(prefix_sums, last_left_entry)  # `COUNT` is the first channel
    first_right_entry = find_lower_bound(prefix_sums, search.entry_count - 1, left_count + 1)
    threshold_bin = missing_bin - 1
    if first_right_entry < search.entry_count - 1:
        threshold_bin = (search.entry_bins[last_left_entry] + search.entry_bins[first_right_entry] - 1) >> 1
    split[THRESHOLD_BIN] = threshold_bin
    for word in range(BIN_SET_WORDS):
        bit_count = threshold_bin + 1 - 64 * word
        store_unchecked(split, LEFT_BINS + word, select_value(bit_count >= 64, -1, (1 << (max(bit_count, 0) & 63)) - 1))
        store_unchecked(split, UNSEEN_BINS + word, 0)


@inline
def _record_categorical_split(split: Ints, search: SplitSearchState, last_left_rank: int, sorted_count: int) -> None:
    """Set the bin sets of a split that sends `search.sorted_entries[: last_left_rank + 1]` left.

    A category that is absent from the node goes with the infrequent categories, or is unseen if there are none. With
    `min_leaf_rows == 1` no category is infrequent, so it goes to the side with more categories, if the sides differ.
    """
    infrequent_rank = sorted_count
    for rank in range(sorted_count):
        infrequent_rank = rank if search.sorted_entries[rank] == INFREQUENT_CATEGORIES else infrequent_rank
    has_no_infrequent = infrequent_rank == sorted_count
    follows_majority = has_no_infrequent and search.split_params.min_leaf_rows == 1
    left_majority = 2 * (last_left_rank + 1) - sorted_count if follows_majority else 0

    # Initialise every bin as absent; a word of -1 has all bits set.
    store_vector(split, LEFT_BINS, broadcast_scalar(-int(infrequent_rank <= last_left_rank or left_majority > 0), 4))
    store_vector(split, UNSEEN_BINS, broadcast_scalar(-int(has_no_infrequent and left_majority == 0), 4))
    for rank in range(sorted_count):
        if rank != infrequent_rank:
            bin = search.entry_bins[search.sorted_entries[rank]]
            _set_bin(split, LEFT_BINS, bin, int(rank <= last_left_rank))
            _set_bin(split, UNSEEN_BINS, bin, 0)


@inline
def _compute_category_sums(search: SplitSearchState, prefix_sums: Ints) -> None:
    """Fill `search.category_sums` with each channel's non-cumulative entries, followed by their total."""
    for channel in range(search.channel_count):
        cumulative = prefix_sums[channel * search.stride :]
        out = search.category_sums[channel * CHANNEL_STRIDE :]
        for entry in range(1, search.entry_count):
            store_unchecked(out, entry, load_unchecked(cumulative, entry) - load_unchecked(cumulative, entry - 1))
        store_unchecked(out, 0, load_unchecked(cumulative, 0))
        store_unchecked(out, search.entry_count, load_unchecked(cumulative, search.entry_count - 1))


@task
def sort_categories(search: SplitSearchState, overflow_bin: int, gradient_channel: int) -> None:
    """Sort `search.category_sums` by the value of `gradient_channel`, into `sorted_entries` and `sorted_prefix_sums`.

    `search.sorted_count` is set to 0 if there are fewer than two entries to split. This is a task, called by address,
    so that it is compiled only for tables that have categorical features.
    """
    sums = search.category_sums
    keys = search.category_keys
    entries = search.sorted_entries
    missing_entry = search.entry_count - 1
    total_entry = missing_entry + 1
    hessians = sums[HESSIAN * CHANNEL_STRIDE :]
    gradients = sums[gradient_channel * CHANNEL_STRIDE :]
    node_value = load_unchecked(gradients, total_entry) / load_unchecked(hessians, total_entry)

    sorted_count = 0
    infrequent_hessian = 0
    infrequent_gradient = 0
    for entry in range(search.entry_count):
        row_count = load_unchecked(sums, COUNT * CHANNEL_STRIDE + entry)
        is_infrequent = (entry != missing_entry) & (
            (row_count < search.split_params.min_leaf_rows) | (load_unchecked(search.entry_bins, entry) == overflow_bin)
        )
        infrequent_hessian += select_value(is_infrequent, load_unchecked(hessians, entry), 0)
        infrequent_gradient += select_value(is_infrequent, load_unchecked(gradients, entry), 0)
        store_unchecked(entries, sorted_count, entry)
        sorted_count += (row_count > 0) & ~is_infrequent
    search.sorted_count = 0
    if sorted_count + (infrequent_hessian > 0) < 2:
        return

    smoothing = search.split_params.category_smoothing
    for index in range(sorted_count):
        entry = load_unchecked(entries, index)
        value_key = compute_category_key(
            load_unchecked(gradients, entry), load_unchecked(hessians, entry), node_value, smoothing
        )
        store_unchecked(keys, index, value_key | entry)
    if infrequent_hessian:
        value_key = compute_category_key(infrequent_gradient, infrequent_hessian, node_value, smoothing)
        store_unchecked(keys, sorted_count, value_key | INFREQUENT_CATEGORIES)
        sorted_count += 1

    # Ranking each key by counting the smaller ones has no branch to mispredict, and beats a comparison sort on so few.
    store_vector(keys, sorted_count, broadcast_scalar(np.int32(PADDING_KEY), 8))
    for index in range(sorted_count):
        key = load_unchecked(keys, index)
        smaller_count = 0
        for start in range(0, sorted_count, 8):
            smaller_count += count_true_lanes(load_vector(keys, start, 8) < key)
        store_unchecked(entries, smaller_count, key & _ENTRY_MASK)

    for channel in range(search.channel_count):
        channel_sums = sums[channel * CHANNEL_STRIDE :]
        out = search.sorted_prefix_sums[channel * CHANNEL_STRIDE :]
        frequent_sum = 0
        infrequent_rank = sorted_count
        for rank in range(sorted_count):
            entry = load_unchecked(entries, rank)
            if entry == INFREQUENT_CATEGORIES:
                infrequent_rank = rank
            else:
                frequent_sum += load_unchecked(channel_sums, entry)
            store_unchecked(out, rank, frequent_sum)
        for rank in range(infrequent_rank, sorted_count):
            infrequent_sum = load_unchecked(channel_sums, total_entry) - frequent_sum
            store_unchecked(out, rank, load_unchecked(out, rank) + infrequent_sum)
    search.sorted_count = sorted_count


@inline
def compute_category_key(neg_gradient: int, hessian: int, node_value: float, smoothing: float) -> int:
    """Return an int32 that orders as the category's smoothed value does, and is 0 in the bits of `_ENTRY_MASK`."""
    value = (neg_gradient - hessian * node_value) / (hessian + smoothing)
    # Convert to a float format with 24 mantissa bits and a 7-bit exponent of bias 64.
    rebiased_bits = (bitcast_to_int64(abs(value)) >> 28) - ((1023 - 64) << 24)
    magnitude = min(max(rebiased_bits, 0), _MAX_KEY_MAGNITUDE) & ~_ENTRY_MASK
    return select_value(value < 0, -magnitude, magnitude)
