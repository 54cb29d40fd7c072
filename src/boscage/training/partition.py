"""Partition a node's row indices by a split, stably and without data-dependent branches."""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import load_vector, pack_mask_bits, permute_lanes, store_vector
from boscage.jit.structs import Bytes, Indices, Ints
from boscage.training.binned_matrix import BinnedMatrix, gather_bins
from boscage.training.split_finder import FEATURE, LEFT_BINS, THRESHOLD_BIN, has_bin

# For each 8-bit mask: the number of set bits, and the permutation that moves the selected lanes to the front.
_MASK_BITS = (np.arange(256)[:, None] >> np.arange(8)) & 1
_POPCOUNTS = _MASK_BITS.sum(axis=1).astype(np.uint8)
_COMPRESS_LANES = np.argsort(-_MASK_BITS, axis=1, kind="stable").astype(np.uint32)


@inline
def partition_rows(matrix: BinnedMatrix, split: Ints, rows: Indices, row_scratch: Indices, row_keys: Bytes) -> int:
    """Move the `rows` that go left to the front, and return their number. Both sides keep their order.

    `row_scratch` and `row_keys` are overwritten.
    """
    right_start, right_length = _compute_row_keys(matrix, split, rows, row_keys)
    left_count = 0
    vectorized_count = len(rows) & ~7  # rounded down to a multiple of 8
    # Writing every row to both sides costs less than an unpredictable branch.
    for index in range(0, vectorized_count, 8):
        row_vector = load_vector(rows, index, 8)
        left_mask = pack_mask_bits(load_vector(row_keys, index, 8) - right_start >= right_length)
        store_vector(rows, left_count, permute_lanes(row_vector, load_vector(_COMPRESS_LANES, 8 * left_mask, 8)))
        right_rows = permute_lanes(row_vector, load_vector(_COMPRESS_LANES, 8 * (left_mask ^ 0xFF), 8))
        store_vector(row_scratch, index - left_count, right_rows)
        left_count += load_unchecked(_POPCOUNTS, left_mask)
    for index in range(vectorized_count, len(rows)):
        row = load_unchecked(rows, index)
        store_unchecked(rows, left_count, row)
        store_unchecked(row_scratch, index - left_count, row)
        left_count += ((load_unchecked(row_keys, index) - right_start) & 0xFF) >= right_length
    for index in range(len(rows) - left_count):
        store_unchecked(rows, left_count + index, load_unchecked(row_scratch, index))
    return left_count


@inline
def _compute_row_keys(matrix: BinnedMatrix, split: Ints, rows: Indices, row_keys: Bytes) -> tuple[int, int]:
    """Write one byte per row to `row_keys`. Return the start and the length of the range of keys that go right."""
    feature = split[FEATURE]
    gather_bins(matrix, feature, rows, row_keys)
    if matrix.bin_mapper.categorical[feature]:
        for index in range(len(rows)):
            row_keys[index] = has_bin(split, LEFT_BINS, int(load_unchecked(row_keys, index)))
        return 0, 1
    missing_bin = matrix.bin_mapper.bin_counts[feature] - 1
    return split[THRESHOLD_BIN] + 1, missing_bin - split[THRESHOLD_BIN] - has_bin(split, LEFT_BINS, missing_bin)
