"""The layout of the features for histogram construction, and of their channels in a node's histogram.

Histograms are built one *feature group* at a time. A dense group is up to eight features whose bins form one 64-bit
word per row, and whose accumulators fit the L1 cache together. Eight consecutive dense groups are a *band*, whose words
share a cache line. A sparse group is any number of sparse features (see `sparse_row_index`), and each of its channels
spans all of them.
"""

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import store_unchecked
from boscage.jit.structs import Ints, Ints2D, Struct, allocate_aligned_zeros
from boscage.parallel.thread_pool import ThreadPool
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.gbdt.cpu.sparse_row_index import (
    SparseRowIndex,
    build_sparse_row_index,
    get_empty_sparse_row_index,
)
from boscage.training.threshold_scan import CHANNEL_STRIDE
from boscage.utils.offsets import ceil_divide, compute_offsets

FEATURES_PER_GROUP = 8
GROUPS_PER_BAND = 8
FEATURE_WORDS = 2 * CHANNEL_STRIDE  # not a power of two, or the same bin of every feature would map to one cache set
GROUP_WORDS = FEATURES_PER_GROUP * FEATURE_WORDS
GATHER_ROWS = 1024
GATHER_WORDS = GATHER_ROWS + 8
_PADDING_ROWS = 4  # the gather loop may read a few words past the last row


class FeatureGroups(Struct):
    """A dense feature's *position* is its index in `dense_features`."""

    bins: BinnedMatrix
    sparse_index: SparseRowIndex
    channel_count: int
    dense_group_count: int  # dense groups come first
    histogram_offsets: Ints  # each group's range in a node's histogram
    position_offsets: Ints  # each dense group's range of positions
    dense_features: Ints
    channel_strides: Ints  # by position: the length of each of the feature's channels
    feature_offsets: Ints  # by position: the start of its channels in a node's histogram
    row_major_bins: Ints  # see `get_word_layout`
    accumulators: Ints2D  # by thread; zero between uses
    gather_buffers: Ints2D  # by thread

    @property
    def group_count(self) -> int:
        return len(self.histogram_offsets) - 1


def create_feature_groups(
    bins: BinnedMatrix, channel_count: int, min_leaf_rows: int, pool: ThreadPool
) -> FeatureGroups:
    if bins.is_sparse.any():
        sparse_index = build_sparse_row_index(bins, min_leaf_rows, pool.thread_count)
    else:
        sparse_index = get_empty_sparse_row_index()
    sparse_group_count, sparse_accumulators = sparse_index.segment_masks.shape
    dense_features = np.flatnonzero(bins.bin_mapper.is_non_constant & ~bins.is_sparse)
    dense_group_count = ceil_divide(len(dense_features), FEATURES_PER_GROUP)
    position_offsets = np.arange(dense_group_count + 1) * len(dense_features) // max(dense_group_count, 1)
    channel_strides = (bins.bin_mapper.bin_counts[dense_features] + 3) // 4 * 4  # channels are read four bins at a time
    feature_offsets = compute_offsets(channel_strides * channel_count)
    sparse_ends = feature_offsets[-1] + channel_count * sparse_accumulators * np.arange(1, sparse_group_count + 1)
    accumulator_words = max(min(dense_group_count, GROUPS_PER_BAND) * GROUP_WORDS, 2 * sparse_accumulators)
    groups = FeatureGroups(
        bins=bins,
        sparse_index=sparse_index,
        channel_count=channel_count,
        dense_group_count=dense_group_count,
        histogram_offsets=np.concatenate([feature_offsets[position_offsets], sparse_ends]),
        position_offsets=position_offsets,
        dense_features=dense_features,
        channel_strides=channel_strides,
        feature_offsets=feature_offsets,
        row_major_bins=allocate_aligned_zeros((bins.n_rows + _PADDING_ROWS) * dense_group_count, np.int64),
        accumulators=allocate_aligned_zeros((pool.thread_count, accumulator_words), np.int64),
        gather_buffers=allocate_aligned_zeros((pool.thread_count, (2 + GROUPS_PER_BAND) * GATHER_WORDS), np.int64),
    )
    pool.run(_transpose_bins, groups, ceil_divide(bins.n_rows, GATHER_ROWS))
    return groups


@inline
def get_word_layout(groups: FeatureGroups, group: int) -> tuple[int, int]:
    """Return the index of a dense group's first word in `row_major_bins`, and the stride from row to row.

    Each band is a separate row-major matrix.
    """
    band_start = group & -GROUPS_PER_BAND
    first_word = band_start * (groups.bins.n_rows + _PADDING_ROWS) + group - band_start
    return first_word, min(groups.dense_group_count - band_start, GROUPS_PER_BAND)


@task
def _transpose_bins(groups: FeatureGroups, index: int, thread: int) -> None:
    bins = groups.bins
    words = groups.gather_buffers[thread]
    start = index * GATHER_ROWS
    row_count = min(GATHER_ROWS, bins.n_rows - start)
    for group in range(groups.dense_group_count):
        for row in range(row_count):
            words[row] = 0
        for position in range(groups.position_offsets[group], groups.position_offsets[group + 1]):
            column = bins.dense_columns[bins.dense_column_indices[groups.dense_features[position]], start:]
            shift = 8 * (position - groups.position_offsets[group])
            for row in range(row_count):
                words[row] |= np.int64(column[row]) << shift
        first_word, row_stride = get_word_layout(groups, group)
        for row in range(row_count):
            store_unchecked(groups.row_major_bins, first_word + (start + row) * row_stride, words[row])
