"""The sparse features (see `binned_matrix`) in row-major form: for each row, the accumulators that it adds to.

Every threshold of a feature has the default bin on one side. The other side, its *non-default side*, is a prefix of the
bins below the default bin or a suffix of those above it. So a feature has accumulators only for its other bins, in two
*segments*: upward from the lowest bin, and downward from the highest. The prefix sum within a segment is then the
non-default side of one threshold:

    bin            0  1  2  [3]  4  5        the default bin is 3
    accumulator    0  1  2       4  3

The features are distributed round-robin over feature groups, within which their accumulators are contiguous.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import scipy.sparse

from boscage.jit.structs import Bools, Indices, Indices2D, Ints, Ints2D, Struct
from boscage.parallel.collective import allreduce_max, allreduce_sum
from boscage.training.binned_matrix import BinnedMatrix
from boscage.utils.offsets import ceil_divide, compute_offsets, round_up

_MIN_ACCUMULATORS_PER_GROUP = 1024  # fewer are not worth a thread


class SparseRowIndex(Struct):
    group_offsets: Ints  # each group's range in the next four arrays
    features: Ints
    first_accumulators: Ints
    top_bins: Ints  # the highest bin that holds a row, which is also the feature's number of accumulators
    is_screenable: Bools  # numeric without missing values, so that the non-default sides describe all its splits
    accumulator_features: Indices2D  # by group and accumulator: an index into `features`
    segment_masks: Ints2D  # by group and accumulator: 0 where a segment starts, otherwise -1
    row_offsets: Ints2D  # by group: each row's range in `row_accumulators`
    row_accumulators: Indices


@cache
def get_empty_sparse_row_index() -> SparseRowIndex:
    return SparseRowIndex(
        group_offsets=np.empty(0, np.int64),
        features=np.empty(0, np.int64),
        first_accumulators=np.empty(0, np.int64),
        top_bins=np.empty(0, np.int64),
        is_screenable=np.empty(0, bool),
        accumulator_features=np.empty((0, 0), np.uint32),
        segment_masks=np.empty((0, 0), np.int64),
        row_offsets=np.empty((0, 0), np.int64),
        row_accumulators=np.empty(0, np.uint32),
    )


def build_sparse_row_index(bins: BinnedMatrix, min_leaf_rows: int, thread_count: int) -> SparseRowIndex:
    """Index the sparse features that have enough entries to be split."""
    mapper = bins.bin_mapper
    entry_counts = allreduce_sum(np.diff(bins.entry_offsets))
    has_missing = _find_features_with_missing_values(bins)
    top_bins = np.where(has_missing, mapper.bin_counts - 1, mapper.bin_counts - 2)
    is_screenable = ~(has_missing | mapper.categorical)

    features = np.flatnonzero(bins.is_sparse & mapper.is_non_constant & (entry_counts >= min_leaf_rows))
    # Screenable features come last, the most frequent first: those tend to set a gain that rules out the rest quickly.
    features = features[np.lexsort((-entry_counts[features], is_screenable[features]))]
    max_groups = ceil_divide(int(top_bins[features].sum()), _MIN_ACCUMULATORS_PER_GROUP)
    group_count = min(int(allreduce_max(thread_count)), max_groups)
    groups = [features[group::group_count] for group in range(group_count)]
    features = np.concatenate([features[:0], *groups])
    group_offsets = compute_offsets(np.array([len(group) for group in groups], np.int64))

    max_accumulators = max((int(top_bins[group].sum()) for group in groups), default=0)
    padded_length = round_up(max_accumulators + 4, 4)  # a vector load may start at any accumulator
    first_accumulators = np.zeros(len(top_bins), np.int64)
    accumulator_features = np.zeros((group_count, padded_length), np.uint32)
    segment_masks = np.zeros((group_count, padded_length), np.int64)
    for group, (start, stop) in enumerate(pairwise(group_offsets)):
        members = features[start:stop]
        ends = top_bins[members].cumsum()
        first_accumulators[members] = ends - top_bins[members]
        accumulator_features[group, : ends[-1]] = np.arange(start, stop).repeat(top_bins[members])
        segment_masks[group, : ends[-1]] = -1
        segment_masks[group, first_accumulators[members]] = 0
        segment_masks[group, first_accumulators[members] + bins.default_bins[members]] = 0
    row_offsets, row_accumulators = _transpose_entries(bins, groups, first_accumulators, top_bins)
    return SparseRowIndex(
        group_offsets=group_offsets,
        features=features,
        first_accumulators=first_accumulators[features],
        top_bins=top_bins[features],
        is_screenable=is_screenable[features],
        accumulator_features=accumulator_features,
        segment_masks=segment_masks,
        row_offsets=row_offsets,
        row_accumulators=row_accumulators,
    )


def _find_features_with_missing_values(bins: BinnedMatrix) -> Bools:
    missing_bins = bins.bin_mapper.bin_counts - 1
    entry_missing_bins = missing_bins.astype(np.uint8).repeat(np.diff(bins.entry_offsets))
    missing_entries = np.flatnonzero(bins.entry_bins == entry_missing_bins)
    entry_features = bins.entry_offsets.searchsorted(missing_entries, "right") - 1
    missing_counts = allreduce_sum(np.bincount(entry_features, minlength=len(missing_bins)))
    return (missing_counts > 0) | (bins.default_bins == missing_bins)


def _transpose_entries(
    bins: BinnedMatrix, groups: list[Ints], first_accumulators: Ints, top_bins: Ints
) -> tuple[Ints2D, Indices]:
    """Return `row_offsets` and `row_accumulators`. SciPy's conversion from CSC to CSR is a counting sort."""
    row_offsets = np.empty((len(groups), bins.n_rows + 1), np.int64)
    row_accumulators = [np.empty(0, np.uint32)]
    for group, features in enumerate(groups):
        entries = bins.entry_bins, bins.entry_rows.view(np.int32), bins.entry_offsets
        columns = scipy.sparse.csc_array(entries, (bins.n_rows, len(top_bins)))[:, features]
        default_bin, top_bin, first_accumulator = (
            by_feature[features].astype(np.uint32).repeat(np.diff(columns.indptr))
            for by_feature in (bins.default_bins, top_bins, first_accumulators)
        )
        reflected = default_bin + top_bin - columns.data
        columns.data = first_accumulator + np.where(columns.data < default_bin, columns.data, reflected)
        rows = columns.tocsr()
        row_offsets[group] = rows.indptr + np.int64(sum(map(len, row_accumulators)))
        row_accumulators.append(rows.data)
    return row_offsets, np.concatenate(row_accumulators)
