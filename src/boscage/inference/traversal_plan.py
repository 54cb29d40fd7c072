"""Preparation of trees for prediction by traversal. `traversal` defines the terms."""

import numpy as np

from boscage.data.table import Table
from boscage.inference.traversal import (
    MAX_CURSORS,
    NODE_SIZE,
    PackedNodes,
    TraversalState,
    pack_nodes,
    traverse_dense,
    traverse_sparse,
)
from boscage.jit.structs import Floats2D, Int32s, Ints, Ints2D
from boscage.trees.kernel_view import TreeArrays, call_table_kernel, get_tree_arrays
from boscage.trees.model import TreeEnsemble

NO_LEAF_INDICES = np.empty(0, np.int32)
_NO_ENTRY_CODES = np.empty((0, 0), np.uint8)
_NO_ENTRY_NODES = np.empty((0, 0), np.int32)
_NO_SET_BITMAPS = np.empty((0, 0), np.int64)

_MAX_BUFFERED_VALUES = 2**18
_SPLITS_PER_GROUP = 2**17
_MIN_BITMAP_BUDGET_BYTES = 2**22
_MAX_SMALL_LEAF_SIZE = 8  # Up to this size, adding all values of a leaf is as fast as testing whether it is one-hot.


class TraversalPlan:
    """The read-only arrays of the traversal engine for one ensemble."""

    def __init__(self, trees: TreeEnsemble) -> None:
        is_tested = np.zeros(trees.n_features, np.bool_)
        is_tested[trees.splits["feature"]] = True
        (self.columns,) = is_tested.nonzero()
        self.block_rows = min(_MAX_BUFFERED_VALUES // (len(self.columns) + 1) + 1, MAX_CURSORS)
        # Trees are traversed in groups whose nodes stay in the cache from block to block. A group must also be large
        # enough to amortize reading each block's values again.
        cache_resident_trees = _SPLITS_PER_GROUP * trees.n_trees // (len(trees.splits) + 1)
        self._group_size = max(cache_resident_trees, len(self.columns) // 4, 1)
        self._trees = get_tree_arrays(trees)
        self._nodes: PackedNodes | None = None  # They are built on first use, because the bitsliced engine needs none.

    def create_workspace(self, leaf_indices: Int32s = NO_LEAF_INDICES, max_rows: int = MAX_CURSORS) -> TraversalState:
        """Allocate one thread's state, for blocks of up to `max_rows` rows."""
        if self._nodes is None:
            self._nodes = _build_packed_nodes(self._trees, self.columns)
        block_rows = min(self.block_rows, max_rows)
        column_stride = block_rows + block_rows // 32  # This must match `traversal._compute_column_stride`.
        cursors = np.empty(2 * MAX_CURSORS, np.int64)
        return TraversalState(
            nodes=self._nodes,
            start_tree=0,
            stop_tree=len(self._trees.first_outputs),
            block_rows=block_rows,
            values=np.empty((len(self.columns) + 1) * column_stride),
            is_zeroed=False,
            cursors=cursors,
            cursor_halves=cursors.view(np.int32),
            leaf_indices=leaf_indices,
            entry_codes=_NO_ENTRY_CODES,
            entry_nodes=_NO_ENTRY_NODES,
        )

    def run(self, state: TraversalState, table: Table, out: Floats2D, start_row: int, stop_row: int) -> None:
        """Traverse the rows `[start_row:stop_row]`, one group of trees at a time if they span several blocks."""
        tree_count = len(self._trees.first_outputs)
        group_size = self._group_size if stop_row - start_row > self.block_rows else tree_count + 1
        for start_tree in range(0, tree_count, group_size):
            state.start_tree = start_tree
            state.stop_tree = min(start_tree + group_size, tree_count)
            call_table_kernel(table, traverse_dense, traverse_sparse, state, out, start_row, stop_row)


def _build_packed_nodes(trees: TreeArrays, columns: Ints) -> PackedNodes:
    buffer_columns = np.zeros(len(trees.categorical), np.int32)
    buffer_columns[columns] = np.arange(1, len(columns) + 1)
    split_count = len(trees.missing_left)
    node_memory = np.empty(NODE_SIZE // 2 * split_count)
    nodes = PackedNodes(
        trees=trees,
        buffer_columns=buffer_columns,
        columns=columns,
        int32_view=node_memory.view(np.int32),
        float64_view=node_memory,
        set_bitmaps=_allocate_set_bitmaps(len(trees.set_starts) - 1, trees.set_codes),
        one_hot_row_count=_count_one_hot_rows(trees.values),
    )
    pack_nodes(nodes)
    return nodes


def _allocate_set_bitmaps(set_count: int, codes: Int32s) -> Ints2D:
    """Return zeroed bitmaps that cover all `codes`, unless that would take much more memory than `codes` does."""
    if not set_count:
        return _NO_SET_BITMAPS
    max_words = max(codes.nbytes, _MIN_BITMAP_BUDGET_BYTES) // (8 * set_count)
    return np.zeros((set_count + 1, min(int(codes.max(initial=0)) // 64, max_words) + 1), np.int64)


def _count_one_hot_rows(values: Floats2D) -> int:
    """Return the leaf size if `values` starts with an identity matrix that is worth a special case, and otherwise 0.

    The pure leaves of a forest refer to those rows, one for each class.
    """
    leaf_size = values.shape[1]
    if not _MAX_SMALL_LEAF_SIZE < leaf_size <= len(values):
        return 0
    is_identity = (values.diagonal() == 1).all() and np.count_nonzero(values[:leaf_size]) == leaf_size
    return leaf_size if is_identity else 0
