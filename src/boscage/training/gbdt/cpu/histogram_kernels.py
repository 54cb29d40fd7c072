"""The inner loops of histogram construction.

`accumulate_*` adds the gradient pairs of a block of rows to a thread's packed accumulators. `flush_*` unpacks those
into cumulative channels (see `histogram_format`) and clears them.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked, prefetch_address, prefetch_element, store_unchecked
from boscage.jit.simd import Vector, broadcast_scalar, load_vector, store_vector
from boscage.jit.structs import Indices, Ints
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT
from boscage.training.gbdt.cpu.feature_groups import (
    FEATURE_WORDS,
    FEATURES_PER_GROUP,
    GATHER_ROWS,
    GATHER_WORDS,
    GROUP_WORDS,
    GROUPS_PER_BAND,
    FeatureGroups,
    get_word_layout,
)
from boscage.training.histogram_format import (
    FULL_SEGMENT_MASKS,
    drain_four_accumulators,
    flush_single_output_accumulators,
)

# The first group, the stop group, and a feature mask with one byte per dense group and one bit per feature.
GroupRange = tuple[int, int, int]
# The index of the gradient pair in the accumulators, `count_bits`, and whether to add to the histogram or overwrite it.
FlushMode = tuple[int, int, bool]
# The rows to prefetch, and the address and row stride in bytes of the array to prefetch them from.
_PrefetchTarget = tuple[Indices, np.int64, int]


@inline
def accumulate_dense(
    groups: FeatureGroups, group_range: GroupRange, pairs: Ints, rows: Indices, next_rows: Indices, thread: int
) -> None:
    """Accumulate `rows` for some groups of one band. The loop is compute-bound, so it also prefetches `next_rows`."""
    first_group, stop_group, feature_mask = group_range
    gathered = groups.gather_buffers[thread]
    first_word, row_stride = get_word_layout(groups, first_group)
    bin_words = groups.row_major_bins[first_word:]
    _gather_rows(bin_words, row_stride, stop_group - first_group, pairs, rows, gathered)
    for index in range(stop_group - first_group):
        shifts = feature_count = 0
        for byte in range(FEATURES_PER_GROUP):
            is_used = (feature_mask >> (8 * index + byte)) & 1
            shifts |= (8 * byte * is_used) << (8 * feature_count)
            feature_count += is_used
        # Each group prefetches for half of the next block: even groups its bins, and odd groups its gradient pairs.
        address = np.int64(pairs.ctypes.data if index & 1 else bin_words.ctypes.data)
        byte_stride = 16 if index & 1 else 8 * row_stride
        half_start = GATHER_ROWS // 2 if index & 2 else 0
        prefetch = next_rows[half_start:], address, byte_stride
        words = gathered[(2 + index) * GATHER_WORDS :][: len(rows) + (len(rows) & 1)]  # an even number of rows
        accumulators = groups.accumulators[thread, index * GROUP_WORDS :]
        _accumulate_group(accumulators, gathered, words, shifts, prefetch, feature_count)


@inline
def _gather_rows(bin_words: Ints, row_stride: int, group_count: int, pairs: Ints, rows: Indices, out: Ints) -> None:
    """Copy the rows' gradient pairs, and each group's words, to contiguous arrays, against memory stalls."""
    store_vector(out, 2 * len(rows), broadcast_scalar(0, 2))  # a zero pair pads an odd number of rows
    # Copying a few words too many is cheaper than an inner loop of variable length.
    if group_count == 1:
        _copy_rows(bin_words, row_stride, pairs, rows, out, 1)
    elif group_count == 2:
        _copy_rows(bin_words, row_stride, pairs, rows, out, 2)
    elif group_count <= 4:
        _copy_rows(bin_words, row_stride, pairs, rows, out, 4)
    else:
        _copy_rows(bin_words, row_stride, pairs, rows, out, GROUPS_PER_BAND)


@inline
def _copy_rows(bin_words: Ints, row_stride: int, pairs: Ints, rows: Indices, out: Ints, word_count: int) -> None:
    for index in range(len(rows)):
        row = np.int64(load_unchecked(rows, index))
        store_vector(out, 2 * index, load_vector(pairs, 2 * row, 2))
        for word in range(word_count):
            store_unchecked(out, (2 + word) * GATHER_WORDS + index, load_unchecked(bin_words, row * row_stride + word))


@inline
def _accumulate_group(
    accumulators: Ints, pairs: Ints, words: Ints, shifts: int, prefetch: _PrefetchTarget, feature_count: int
) -> None:
    """Dispatch on `feature_count`. A constant lets LLVM unroll the hottest loop, which makes it 1.5 times as fast."""
    if feature_count == 8:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 8)
    elif feature_count == 7:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 7)
    elif feature_count == 6:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 6)
    elif feature_count == 5:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 5)
    elif feature_count == 4:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 4)
    elif feature_count == 3:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 3)
    elif feature_count == 2:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 2)
    elif feature_count == 1:
        _accumulate_rows(accumulators, pairs, words, shifts, prefetch, 1)


@inline
def _accumulate_rows(
    accumulators: Ints, pairs: Ints, words: Ints, shifts: int, prefetch: _PrefetchTarget, feature_count: int
) -> None:
    """The histogram kernel. Byte j of `shifts` is the bit offset of the j-th used feature's bin in a row's word."""
    next_rows, address, byte_stride = prefetch
    for step in range(len(words) >> 1):  # two rows and one prefetch per step
        prefetch_address(address + byte_stride * np.int64(load_unchecked(next_rows, step)))
        for parity in range(2):
            row = 2 * step + parity
            word = load_unchecked(words, row)
            pair = load_vector(pairs, 2 * row, 2)
            for slot in range(feature_count):
                _add_pair(accumulators, slot, word, (shifts >> (8 * slot)) & 63, pair)


@inline
def _add_pair(accumulators: Ints, slot: int, word: int, shift: int, pair: Vector) -> None:
    # Shifting by one bit less yields 2 * bin without a multiplication, but slot 0 may have a shift of 0.
    doubled_bin = (word >> ((shift - 1) & 63)) & 510 if slot else 2 * ((word >> shift) & 255)
    offset = slot * FEATURE_WORDS + doubled_bin
    store_vector(accumulators, offset, load_vector(accumulators, offset, 2) + pair)


@inline
def accumulate_sparse(
    groups: FeatureGroups, group_range: GroupRange, pairs: Ints, rows: Indices, next_rows: Indices, thread: int
) -> None:
    """Accumulate `rows` for one sparse group."""
    accumulators = groups.accumulators[thread]
    row_accumulators = groups.sparse_index.row_accumulators
    row_offsets = groups.sparse_index.row_offsets[group_range[0] - groups.dense_group_count]
    for index in range(len(rows)):
        row = np.int64(load_unchecked(rows, index))
        later_row = np.int64(load_unchecked(rows, min(index + 4, len(rows) - 1)))
        prefetch_element(row_accumulators, load_unchecked(row_offsets, later_row))
        pair = load_vector(pairs, 2 * row, 2)
        for entry in range(load_unchecked(row_offsets, row), load_unchecked(row_offsets, row + 1)):
            offset = 2 * np.int64(load_unchecked(row_accumulators, entry))
            store_vector(accumulators, offset, load_vector(accumulators, offset, 2) + pair)


@inline
def flush_dense(groups: FeatureGroups, group_range: GroupRange, mode: FlushMode, histogram: Ints, thread: int) -> None:
    """Flush the accumulators of some dense groups into `histogram`, which starts at the first of those groups."""
    first_group, stop_group, feature_mask = group_range
    _, count_bits, is_adding = mode
    channel_count = groups.channel_count
    for index in range(stop_group - first_group):
        accumulators = groups.accumulators[thread, index * GROUP_WORDS :]
        first_position = groups.position_offsets[first_group + index]
        for byte in range(FEATURES_PER_GROUP):
            if not (feature_mask >> (8 * index + byte)) & 1:
                continue
            stride = groups.channel_strides[first_position + byte]
            channels = histogram[
                groups.feature_offsets[first_position + byte] - groups.histogram_offsets[first_group] :
            ]
            if channel_count == NEG_GRADIENT + 1 and not is_adding:
                flush_single_output_accumulators(accumulators, channels, stride, stride, count_bits)
            else:
                running = broadcast_scalar(0, 2)
                for bin in range(0, stride, 4):
                    running, firsts, seconds = drain_four_accumulators(accumulators, bin, running, FULL_SEGMENT_MASKS)
                    _unpack_pairs(firsts, seconds, mode, channels, bin, stride, channel_count)
            accumulators = accumulators[FEATURE_WORDS:]


@inline
def flush_sparse(groups: FeatureGroups, group_range: GroupRange, mode: FlushMode, histogram: Ints, thread: int) -> None:
    """Flush the accumulators of one sparse group into `histogram`, as sums of non-default sides."""
    accumulators = groups.accumulators[thread]
    masks = groups.sparse_index.segment_masks[group_range[0] - groups.dense_group_count]
    running = broadcast_scalar(0, 2)
    channel_count = groups.channel_count
    for index in range(0, len(masks), 4):
        four_masks = (
            load_unchecked(masks, index),
            load_unchecked(masks, index + 1),
            load_unchecked(masks, index + 2),
            load_unchecked(masks, index + 3),
        )
        running, firsts, seconds = drain_four_accumulators(accumulators, index, running, four_masks)
        _unpack_pairs(firsts, seconds, mode, histogram, index, len(masks), channel_count)


@inline
def _unpack_pairs(
    firsts: Vector, seconds: Vector, mode: FlushMode, channels: Ints, bin: int, stride: int, channel_count: int
) -> None:
    """Write the first and second words of four consecutive gradient pairs to their channels."""
    pair_index, count_bits, is_adding = mode
    if pair_index == 0:
        _write_sums(channels, bin, firsts & ((1 << count_bits) - 1), is_adding)
    first_channel = HESSIAN + 2 * pair_index
    _write_sums(channels, first_channel * stride + bin, firsts >> (count_bits if pair_index == 0 else 0), is_adding)
    if first_channel + 1 < channel_count:
        _write_sums(channels, (first_channel + 1) * stride + bin, seconds, is_adding)


@inline
def _write_sums(channels: Ints, index: int, sums: Vector, is_adding: bool) -> None:
    store_vector(channels, index, sums + load_vector(channels, index, 4) if is_adding else sums)
