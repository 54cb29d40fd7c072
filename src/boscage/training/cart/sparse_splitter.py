"""Rank a node's candidate features by an upper bound on their gain, without visiting every row for each feature.

A large node scans each candidate's entries for those in its rows. A small node marks the entries of its rows in a
bitmap, and reads them back in sorted order. Both are bound by memory latency, so both collect many addresses first.
"""

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import count_trailing_zeros, load_unchecked, prefetch_element, store_unchecked
from boscage.jit.structs import Ints, Ints2D, Struct
from boscage.numerics.algorithms import push_heap
from boscage.training.cart.feature_permutation import (
    compute_draw_index,
    compute_inverse_stride,
    compute_last_draw_index,
    draw_feature,
)
from boscage.training.cart.gain_bound import (
    UNBOUNDED_GAIN,
    GainBoundState,
    compute_gain_upper_bound,
    compute_node_totals,
    create_gain_bound_state,
    is_non_constant,
)
from boscage.training.cart.sparse_index import CODE_BITS, SparseBinIndex
from boscage.training.cart.splitter import NodeSplitter
from boscage.training.split_gain import TIE_BREAK_MASK, pack_gain_key

# The costs of marking one entry in the bitmap and of drawing one feature, relative to scanning one entry.
_MARK_COST = 16
_DRAW_COST = 24

_FEATURES_PER_BATCH = 256
_PREFETCH_DISTANCE = 6  # in features
_DRAW_INDEX, _ENTRY_START, _ENTRY_STOP = range(3)  # the columns of `drawn_features`
_NO_DRAW_INDEX = TIE_BREAK_MASK


class SparseCandidateRanker(Struct):
    """One thread's workspace for filling `NodeSplitter.candidate_heap`."""

    splitter: NodeSplitter
    sparse_index: SparseBinIndex
    bound_state: GainBoundState
    epoch: int = 1  # grows by the size of each node, so that `row_epochs` is never cleared
    row_epochs: Ints  # by row: `epoch` plus its index in the node, or less than `epoch` for a row outside the node
    node_entries: Ints  # see `gain_bound`
    drawn_features: Ints2D  # a batch of candidates
    max_marked_entries: int  # a node with more entries is scanned by feature
    entry_bitmap: Ints  # one bit per entry
    word_bitmap: Ints  # one bit per word of `entry_bitmap`


def attach_candidate_ranker(
    splitter: NodeSplitter, sparse_index: SparseBinIndex, channel_count: int
) -> SparseCandidateRanker:
    """Create a ranker and make `splitter` use it. `splitter` holds only its address, so the caller must keep it."""
    n_rows = splitter.binned_matrix.n_rows
    entry_count = len(sparse_index.entries)
    permutation = splitter.permutation
    scan_cost = permutation.features_per_node * (_DRAW_COST + entry_count / len(permutation.features))
    max_marked_entries = int(scan_cost / _MARK_COST)
    ranker = SparseCandidateRanker(
        splitter=splitter,
        sparse_index=sparse_index,
        bound_state=create_gain_bound_state(splitter, sparse_index.row_bits, channel_count),
        row_epochs=np.zeros(n_rows, np.int64),
        node_entries=np.empty(max(n_rows, max_marked_entries) + 1, np.int64),
        drawn_features=np.zeros((_FEATURES_PER_BATCH + _PREFETCH_DISTANCE, 3), np.int64),
        max_marked_entries=max_marked_entries,
        entry_bitmap=np.zeros(1 + entry_count // 64, np.int64),
        word_bitmap=np.zeros(1 + entry_count // 64**2, np.int64),
    )
    splitter.node_rows = np.empty(n_rows, np.uint32)
    splitter.candidate_heap = np.empty(permutation.features_per_tree + 1, np.int64)
    splitter.ranking_task_address = rank_candidates.address
    splitter.ranker_address = ranker.address
    return ranker


@task
def rank_candidates(ranker: SparseCandidateRanker, n_rows: int, node_seed: int) -> None:
    """Fill `splitter.candidate_heap` for the node whose rows are `splitter.node_rows[:n_rows]`."""
    rows = ranker.splitter.node_rows
    row_offsets = ranker.sparse_index.row_offsets
    epoch = ranker.epoch
    entry_count = 0
    for index in range(n_rows):
        row = load_unchecked(rows, index)
        store_unchecked(ranker.row_epochs, row, epoch + index)
        entry_count += load_unchecked(row_offsets, row + 1) - load_unchecked(row_offsets, row)
    compute_node_totals(ranker.bound_state)
    ranker.splitter.candidate_heap[0] = 0
    if entry_count > ranker.max_marked_entries:
        _rank_by_feature_scan(ranker, node_seed)
    else:
        _rank_gathered_entries(ranker, ranker.node_entries[: _gather_node_entries(ranker, n_rows)], node_seed)
    ranker.epoch += n_rows


@inline
def _rank_by_feature_scan(ranker: SparseCandidateRanker, node_seed: int) -> None:
    """Draw the candidates in batches, and filter all entries of each by `row_epochs`."""
    sparse_index = ranker.sparse_index
    permutation = ranker.splitter.permutation
    drawn_features = ranker.drawn_features
    node_entries = ranker.node_entries
    epoch = ranker.epoch
    row_mask = (1 << sparse_index.row_bits) - 1
    tried_count = 0
    found_non_constant = False
    while tried_count < (permutation.features_per_node if found_non_constant else permutation.features_per_tree):
        batch_size = min(max(permutation.features_per_node - tried_count, 1), _FEATURES_PER_BATCH)
        for batch_index in range(batch_size):
            feature = draw_feature(permutation)
            drawn_features[batch_index, _DRAW_INDEX] = permutation.draw_index
            drawn_features[batch_index, _ENTRY_START] = load_unchecked(sparse_index.feature_offsets, feature)
            drawn_features[batch_index, _ENTRY_STOP] = load_unchecked(sparse_index.feature_offsets, feature + 1)
        for batch_index in range(batch_size):
            prefetch_start = drawn_features[batch_index + _PREFETCH_DISTANCE, _ENTRY_START]
            prefetch_stop = drawn_features[batch_index + _PREFETCH_DISTANCE, _ENTRY_STOP]
            for offset in range(0, 32, 8):  # four cache lines
                prefetch_element(sparse_index.entries, min(prefetch_start + offset, prefetch_stop))
            start, stop = drawn_features[batch_index, _ENTRY_START], drawn_features[batch_index, _ENTRY_STOP]
            count = 0
            for entry in sparse_index.entries[start:stop]:
                index = load_unchecked(ranker.row_epochs, entry & row_mask) - epoch
                if index >= 0:  # rarely true in most nodes, so a branch is cheapest
                    store_unchecked(node_entries, count, (entry & ~row_mask) | index)
                    count += 1
            if is_non_constant(ranker.bound_state, node_entries[:count]):
                found_non_constant = True
                bound = compute_gain_upper_bound(ranker.bound_state, node_entries[:count], node_seed)
                _push_candidate(ranker, drawn_features[batch_index, _DRAW_INDEX], bound)
        tried_count += batch_size


@inline
def _gather_node_entries(ranker: SparseCandidateRanker, n_rows: int) -> int:
    """Write the node entries of all features to `ranker.node_entries` in sorted order, and return their number."""
    sparse_index = ranker.sparse_index
    entry_bitmap = ranker.entry_bitmap
    word_bitmap = ranker.word_bitmap
    node_entries = ranker.node_entries
    for row in ranker.splitter.node_rows[:n_rows]:
        start, stop = sparse_index.row_offsets[row], sparse_index.row_offsets[row + 1]
        for entry_index in sparse_index.row_entry_indices[start:stop]:
            _set_bit(entry_bitmap, entry_index)
            _set_bit(word_bitmap, entry_index >> 6)

    count = 0
    for summary_word in range(len(word_bitmap)):
        while load_unchecked(word_bitmap, summary_word):
            word = _pop_lowest_bit(word_bitmap, summary_word)
            while load_unchecked(entry_bitmap, word):
                entry_index = _pop_lowest_bit(entry_bitmap, word)
                prefetch_element(sparse_index.entries, entry_index)
                store_unchecked(node_entries, count, entry_index)
                count += 1

    epoch = ranker.epoch
    row_mask = (1 << sparse_index.row_bits) - 1
    for position in range(count):
        entry = load_unchecked(sparse_index.entries, load_unchecked(node_entries, position))
        prefetch_element(ranker.splitter.permutation.feature_positions, entry >> (sparse_index.row_bits + CODE_BITS))
        index = load_unchecked(ranker.row_epochs, entry & row_mask) - epoch
        store_unchecked(node_entries, position, (entry & ~row_mask) | index)
    return count


@inline
def _rank_gathered_entries(ranker: SparseCandidateRanker, node_entries: Ints, node_seed: int) -> None:
    """Rank those features of `node_entries` that the node would draw, by computing each one's draw index."""
    permutation = ranker.splitter.permutation
    feature_shift = ranker.sparse_index.row_bits + CODE_BITS
    inverse_stride = compute_inverse_stride(permutation)
    last_draw_index = compute_last_draw_index(permutation, inverse_stride)
    first_non_constant = _NO_DRAW_INDEX  # the lowest draw index of a feature that is not constant in the node
    start = 0
    for stop in range(1, len(node_entries) + 1):
        feature = load_unchecked(node_entries, start) >> feature_shift
        if stop < len(node_entries) and (load_unchecked(node_entries, stop) >> feature_shift) == feature:
            continue
        position = load_unchecked(permutation.feature_positions, feature)
        feature_entries = node_entries[start:stop]
        start = stop
        if position < permutation.features_per_tree and is_non_constant(ranker.bound_state, feature_entries):
            draw_index = compute_draw_index(permutation, position, inverse_stride)
            first_non_constant = min(first_non_constant, draw_index)
            if draw_index <= last_draw_index:
                bound = compute_gain_upper_bound(ranker.bound_state, feature_entries, node_seed)
                _push_candidate(ranker, draw_index, bound)
    if last_draw_index < first_non_constant < _NO_DRAW_INDEX:  # all the regular candidates are constant
        _push_candidate(ranker, first_non_constant, UNBOUNDED_GAIN)


@inline
def _set_bit(bitmap: Ints, bit: int) -> None:
    store_unchecked(bitmap, bit >> 6, load_unchecked(bitmap, bit >> 6) | (1 << (bit & 63)))


@inline
def _pop_lowest_bit(bitmap: Ints, word: int) -> int:
    """Clear the lowest set bit of `bitmap[word]`, and return its index in the bitmap."""
    bits = load_unchecked(bitmap, word)
    store_unchecked(bitmap, word, bits & (bits - 1))
    return 64 * word + count_trailing_zeros(bits)


@inline
def _push_candidate(ranker: SparseCandidateRanker, draw_index: int, gain_bound: float) -> None:
    if gain_bound >= 0:
        push_heap(ranker.splitter.candidate_heap, pack_gain_key(gain_bound, TIE_BREAK_MASK - draw_index))
