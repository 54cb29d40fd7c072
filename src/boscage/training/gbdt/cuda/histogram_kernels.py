"""Device kernels that partition the rows of a batch's parents, and build the histograms of the new nodes.

The work is divided into *tiles* of rows. `tile_stops` holds the cumulative tile count of the parents or entries.
Integer addition commutes, so neither the order of the atomics nor that of a node's rows affects any sum.
"""

import numpy as np
from numba import cuda

from boscage.jit.structs import Bools, Bytes2D, Int32s2D, Ints, Ints2D
from boscage.numerics.algorithms import find_lower_bound
from boscage.numerics.fixed_point import COUNT, HESSIAN
from boscage.training.gbdt.cuda.compiler import device_function, device_kernel
from boscage.training.gbdt.cuda.layout import (
    BIN_COUNT,
    BUILD_METHOD,
    COUNT_BITS,
    ENTRY_COUNT,
    FEATURES_PER_WORD,
    FIRST_PAIR,
    FROM_ROWS,
    HISTOGRAM_OFFSET,
    HISTOGRAM_TILE_ROWS,
    LEFT_CURSOR,
    LEFT_ROW_COUNT,
    PARENT_ROW_COUNT,
    PARENT_ROW_START,
    PARTITION_TILE_ROWS,
    POOL_INDEX,
    ROW_BUFFER,
    ROW_COUNT,
    ROW_START,
    SPLIT_BINS,
    SPLIT_POSITION,
)
from boscage.training.gbdt.node_table import NONE
from boscage.training.split_finder import has_bin

_BINS_PER_FEATURE = 256
_ACCUMULATOR_COUNT = FEATURES_PER_WORD * _BINS_PER_FEATURE
_SHARED_HALF_WORDS = 4 * _ACCUMULATOR_COUNT  # the low and the high half of each word of a gradient pair


@device_function
def _locate_tile(tile_stops: Ints, owner_count: int, tile: int) -> tuple[int, int]:
    """Return the parent or entry that `tile` belongs to, and the tile's index within it."""
    owner = find_lower_bound(tile_stops, owner_count, tile + 1)
    return owner, tile - (tile_stops[owner - 1] if owner else 0)


@device_kernel
def partition_rows(
    header: Ints, tile_stops: Ints, entries: Ints2D, bins: Bytes2D, is_sampled: Bools, row_indices: Int32s2D
) -> None:
    """Copy each parent's rows to its children's buffer. A tile reserves its output with one atomic for each side."""
    tile_rows = cuda.shared.array(PARTITION_TILE_ROWS, np.int32)
    destinations = cuda.shared.array(PARTITION_TILE_ROWS, np.int32)  # twice the index within the side, plus the side
    side_counts = cuda.shared.array(2, np.int32)
    side_starts = cuda.shared.array(2, np.int64)
    thread = cuda.threadIdx.x
    parent_count = header[ENTRY_COUNT] >> 1
    for tile in range(cuda.blockIdx.x, tile_stops[parent_count - 1], cuda.gridDim.x):
        parent, tile_index = _locate_tile(tile_stops, parent_count, tile)
        entry = entries[2 * parent]
        buffer = entry[ROW_BUFFER]
        position = entry[SPLIT_POSITION]
        start = entry[PARENT_ROW_START] + tile_index * PARTITION_TILE_ROWS
        row_count = min(PARTITION_TILE_ROWS, entry[PARENT_ROW_COUNT] - tile_index * PARTITION_TILE_ROWS)
        for side in range(thread, 2, cuda.blockDim.x):
            side_counts[side] = 0
        cuda.syncthreads()
        for index in range(thread, row_count, cuda.blockDim.x):
            row = start + index if position == NONE else np.int64(row_indices[1 - buffer, start + index])
            goes_left = (
                is_sampled[row] if position == NONE else has_bin(entry, SPLIT_BINS, int(bins[row, position])) > 0
            )
            tile_rows[index] = row
            if goes_left:  # with a constant address, the compiler combines a warp's atomics into one
                destinations[index] = 2 * cuda.atomic.add(side_counts, 0, 1)
            else:
                destinations[index] = 2 * cuda.atomic.add(side_counts, 1, 1) + 1
        cuda.syncthreads()
        for side in range(thread, 2, cuda.blockDim.x):
            reserved = cuda.atomic.add(entry, LEFT_CURSOR + side, side_counts[side])
            side_starts[side] = entry[PARENT_ROW_START] + side * entry[LEFT_ROW_COUNT] + reserved
        cuda.syncthreads()
        for index in range(thread, row_count, cuda.blockDim.x):
            row_indices[buffer, side_starts[destinations[index] & 1] + (destinations[index] >> 1)] = tile_rows[index]


@device_kernel
def clear_histograms(header: Ints, entries: Ints2D, histograms: Ints2D) -> None:
    """Zero the histograms that are about to be built from rows. `histograms` has one flat row for each pool index."""
    word_count = histograms.shape[1]
    blocks_per_entry = max(1, cuda.gridDim.x // header[ENTRY_COUNT])
    for work in range(cuda.blockIdx.x, header[ENTRY_COUNT] * blocks_per_entry, cuda.gridDim.x):
        entry = entries[work // blocks_per_entry]
        if entry[BUILD_METHOD] == FROM_ROWS:
            first_word = (work % blocks_per_entry) * cuda.blockDim.x + cuda.threadIdx.x
            for word in range(first_word, word_count, blocks_per_entry * cuda.blockDim.x):
                histograms[entry[POOL_INDEX], word] = 0


@device_function
def _add_word(half_words: Ints, index: int, value: int) -> None:
    """Add 64 bits as two 32-bit atomics with a carry, since shared memory has no native 64-bit addition."""
    low = np.uint32(value & 0xFFFFFFFF)
    carry = (np.int64(cuda.atomic.add(half_words, index, low)) + np.int64(low)) >> 32
    cuda.atomic.add(half_words, index + _ACCUMULATOR_COUNT, np.uint32(((value >> 32) + carry) & 0xFFFFFFFF))


@device_function
def _read_word(half_words: Ints, index: int) -> int:
    return (np.int64(half_words[index + _ACCUMULATOR_COUNT]) << 32) | np.int64(half_words[index])  # type: ignore[return-value]


@device_kernel
def build_histograms(
    header: Ints,
    tile_stops: Ints,
    entries: Ints2D,
    features: Ints2D,
    bin_words: Ints2D,
    pairs: Ints,
    row_indices: Int32s2D,
    histograms: Ints,
) -> None:
    """Accumulate one tile, one word of features and one gradient pair in shared memory, and add that to the pool."""
    half_words = cuda.shared.array(_SHARED_HALF_WORDS, np.uint32)
    thread = cuda.threadIdx.x
    entry_count = header[ENTRY_COUNT]
    count_bits = header[COUNT_BITS]
    word_count = bin_words.shape[1]
    pair_count = histograms.shape[1] >> 1
    # Consecutive blocks read the same rows, which therefore come from the L2 cache.
    for work in range(cuda.blockIdx.x, tile_stops[entry_count - 1] * word_count * pair_count, cuda.gridDim.x):
        word_index = work % word_count
        pair_index = work // word_count % pair_count
        owner, tile_index = _locate_tile(tile_stops, entry_count, work // (word_count * pair_count))
        entry = entries[owner]
        first_position = word_index * FEATURES_PER_WORD
        feature_count = min(FEATURES_PER_WORD, len(features) - first_position)
        start = entry[ROW_START] + tile_index * header[HISTOGRAM_TILE_ROWS]
        stop = min(start + header[HISTOGRAM_TILE_ROWS], entry[ROW_START] + entry[ROW_COUNT])
        node_rows = row_indices[entry[ROW_BUFFER]]
        row_pairs = pairs[header[FIRST_PAIR] + pair_index]

        for index in range(thread, _SHARED_HALF_WORDS, cuda.blockDim.x):
            half_words[index] = 0
        cuda.syncthreads()
        for index in range(start + thread, stop, cuda.blockDim.x):
            row = node_rows[index]
            word = bin_words[row, word_index]
            first, second = row_pairs[row, 0], row_pairs[row, 1]
            for step in range(FEATURES_PER_WORD):
                byte = (step + thread) & 7  # threads start at different features, so a frequent bin is less contended
                if byte < feature_count:
                    accumulator = byte * _BINS_PER_FEATURE + ((word >> (8 * byte)) & 255)
                    _add_word(half_words, accumulator, first)
                    _add_word(half_words, accumulator + 2 * _ACCUMULATOR_COUNT, second)
        cuda.syncthreads()

        histogram = histograms[entry[POOL_INDEX]]
        for accumulator in range(thread, feature_count * _BINS_PER_FEATURE, cuda.blockDim.x):
            feature, bin = features[first_position + (accumulator >> 8)], accumulator & 255
            if bin >= feature[BIN_COUNT]:
                continue
            first = _read_word(half_words, accumulator)
            second = _read_word(half_words, accumulator + 2 * _ACCUMULATOR_COUNT)
            if first or second:
                column = feature[HISTOGRAM_OFFSET] + bin
                if pair_index == 0:
                    cuda.atomic.add(histogram, (COUNT, column), first & ((1 << count_bits) - 1))
                    first >>= count_bits
                cuda.atomic.add(histogram, (HESSIAN + 2 * pair_index, column), first)
                cuda.atomic.add(histogram, (HESSIAN + 2 * pair_index + 1, column), second)
        cuda.syncthreads()
