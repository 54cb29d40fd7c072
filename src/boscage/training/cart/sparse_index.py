"""Index a sparse binned matrix by feature and by row, so that a node reads few cache lines of it.

An *entry* is a value outside its feature's default bin, packed into one int64: from high bits to low, the feature, a
*code* and the row. The code is `DEFAULT_BIN_CODE` plus the bin's signed distance from the default bin. Where bins have
no order relative to the default bin, as for categories and missing values, it is `UNORDERED_CODE` plus the bin.
"""

import numpy as np

from boscage.jit.structs import Indices, Ints, Struct
from boscage.training.binned_matrix import BinnedMatrix
from boscage.utils.offsets import compute_offsets

DEFAULT_BIN_CODE = 256
UNORDERED_CODE = 512
CODE_BITS = 10


class SparseBinIndex(Struct):
    """The entries of all non-constant features."""

    row_bits: int
    entries: Ints  # ascending, so sorted by feature, code and row
    feature_offsets: Ints  # into `entries`
    row_entry_indices: Indices  # indices into `entries`, sorted by row
    row_offsets: Ints  # into `row_entry_indices`


def build_sparse_index(matrix: BinnedMatrix) -> SparseBinIndex:
    """Index the entries of the sparse features, and the non-default values of the dense ones."""
    bin_mapper = matrix.bin_mapper
    entry_counts = np.diff(matrix.entry_offsets)
    n_features = len(entry_counts)
    row_bits = matrix.n_rows.bit_length()

    dense_features = np.flatnonzero(bin_mapper.is_non_constant & ~matrix.is_sparse)
    dense_columns = matrix.dense_columns[matrix.dense_column_indices[dense_features]]
    dense_indices, dense_rows = (dense_columns != matrix.default_bins[dense_features, None]).nonzero()
    bins = np.concatenate([matrix.entry_bins, dense_columns[dense_indices, dense_rows]])
    features = np.concatenate([np.arange(n_features).repeat(entry_counts), dense_features[dense_indices]])
    feature_offsets = compute_offsets(np.bincount(features, minlength=n_features))

    missing_bins = bin_mapper.bin_counts - 1
    is_unordered = bin_mapper.categorical | (matrix.default_bins == missing_bins)
    code_offsets = np.where(is_unordered, UNORDERED_CODE, DEFAULT_BIN_CODE - matrix.default_bins)
    is_missing = bins == missing_bins.astype(np.uint8)[features]
    codes = np.where(is_missing, UNORDERED_CODE, code_offsets.astype(np.int16)[features]) + bins

    # `entries` and `row_keys` are the largest arrays of a fit, so both are built in place.
    entries = features
    entries <<= CODE_BITS
    entries |= codes
    entries <<= row_bits
    entries |= np.concatenate([matrix.entry_rows, dense_rows.astype(np.uint32)])
    entries.sort()

    row_keys = entries & (2**row_bits - 1)  # the row in the high 32 bits, and the entry's index in the low 32
    row_keys <<= 32
    row_keys |= np.arange(len(row_keys), dtype=np.uint32)
    row_keys.sort()
    return SparseBinIndex(
        row_bits=row_bits,
        entries=entries,
        feature_offsets=feature_offsets,
        row_offsets=row_keys.searchsorted(np.arange(matrix.n_rows + 1) << 32),
        row_entry_indices=row_keys.astype(np.uint32),
    )
