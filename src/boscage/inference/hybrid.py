"""Prediction for large trees and many rows: bitsliced evaluation of the top of each tree, followed by traversal.

top subtree   The splits of a tree that the most training weight reaches. In a deep forest, they are more than half of a
              row's path.
entry node    The node of the full tree at a leaf of the top subtree. It is stored as that leaf's value, and traversal
              starts there.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from boscage.data.table import Table
from boscage.inference.bitsliced import BitslicedState
from boscage.inference.bitsliced_masks import BLOCK_ROWS
from boscage.inference.bitsliced_plan import BitslicedPlan
from boscage.inference.traversal import TraversalState
from boscage.inference.traversal_plan import NO_LEAF_INDICES, TraversalPlan
from boscage.jit.decorators import kernel
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import select_value
from boscage.jit.structs import Floats, Floats2D, Int32s, Ints
from boscage.trees.kernel_view import SPLIT_LEFT, SPLIT_SIZE, TreeArrays, get_tree_arrays
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import compute_offsets, compute_segment_ids

# Limits on the leaf codes that are retained between the two stages.
_MAX_RETAINED_CODES = 2**21
_MAX_RETAINED_BLOCKS = 40
# Leaf weights are clipped to this range, because those from a file may be zero, negative, infinite or NaN.
_MIN_LEAF_WEIGHT = 1e-37
_MAX_LEAF_WEIGHT = 1e37

HybridWorkspace = tuple[BitslicedState, TraversalState]


class HybridPlan:
    """A bitsliced plan of the top subtrees, and the traversal plan that continues from their entry nodes."""

    block_rows = BLOCK_ROWS

    def __init__(self, trees: TreeEnsemble, traversal_plan: TraversalPlan, top_splits: Ints) -> None:
        self.columns = traversal_plan.columns
        self._traversal_plan = traversal_plan
        self._bitsliced_plan = BitslicedPlan(_extract_top_subtrees(trees, top_splits))
        self._entry_nodes = self._bitsliced_plan.get_leaf_values().astype(np.int32)
        self._block_count = min(_MAX_RETAINED_CODES // (trees.n_trees * BLOCK_ROWS) + 1, _MAX_RETAINED_BLOCKS)

    def create_workspace(self, leaf_indices: Int32s = NO_LEAF_INDICES) -> HybridWorkspace:
        """Allocate one thread's states. The traversal state reads the leaf codes that the bitsliced state retains."""
        bitsliced_state = self._bitsliced_plan.create_workspace(retained_block_count=self._block_count)
        traversal_state = self._traversal_plan.create_workspace(leaf_indices)
        traversal_state.entry_codes = bitsliced_state.codes.reshape(len(self._entry_nodes), -1)
        traversal_state.entry_nodes = self._entry_nodes
        return bitsliced_state, traversal_state

    def run(self, workspace: HybridWorkspace, table: Table, out: Floats2D, start_row: int, stop_row: int) -> None:
        bitsliced_state, traversal_state = workspace
        batch_rows = self._block_count * BLOCK_ROWS
        for start in range(start_row, stop_row, batch_rows):
            stop = min(start + batch_rows, stop_row)
            self._bitsliced_plan.run(bitsliced_state, table, out, start, stop)
            self._traversal_plan.run(traversal_state, table, out[start - start_row :], start, stop)


def _extract_top_subtrees(trees: TreeEnsemble, top_splits: Ints) -> TreeEnsemble:
    """Return an ensemble of the splits with the ascending indices `top_splits`, whose leaf values are entry nodes."""
    split_offsets = np.searchsorted(top_splits, trees.split_starts)
    tree_ids = compute_segment_ids(split_offsets)
    splits = trees.splits[top_splits]
    children = splits.view(np.int32).reshape(-1, SPLIT_SIZE)[:, SPLIT_LEFT:]
    global_children = np.where(children < 0, -1, children + trees.split_starts[tree_ids, None])
    child_ranks = np.searchsorted(top_splits, global_children)
    is_entry_node = np.append(top_splits, -2)[child_ranks] != global_children  # The sentinel equals no child.

    # A top subtree without splits has one entry node: the root, or the tree's only leaf.
    leaf_tree_ids = compute_segment_ids(compute_offsets(np.diff(split_offsets) + 1))
    entry_nodes = np.where(np.diff(trees.split_starts) > 0, 0, ~0)[leaf_tree_ids]
    entry_nodes[np.diff(split_offsets)[leaf_tree_ids] > 0] = children[is_entry_node]
    # Traversal numbers splits and leaves across all trees.
    entry_nodes += np.where(entry_nodes < 0, -trees.leaf_offsets[leaf_tree_ids], trees.split_starts[leaf_tree_ids])

    entry_node_ranks = compute_offsets(is_entry_node.ravel())
    leaves = entry_node_ranks[:-1].reshape(-1, 2) - entry_node_ranks[2 * split_offsets[tree_ids], None]
    children[...] = np.where(is_entry_node, ~leaves, child_ranks - split_offsets[tree_ids, None])
    return replace(
        trees,
        n_outputs=1,
        split_starts=split_offsets,
        splits=splits,
        missing_left=trees.missing_left[top_splits],
        log_gains=trees.log_gains[top_splits],
        leaf_weights=np.zeros(len(entry_nodes), np.float32),
        values=entry_nodes[:, None].astype(np.float64),
        value_rows=np.empty(0, np.int32),
        first_outputs=np.zeros(trees.n_trees, np.int32),
    )


def compute_weight_fractions(trees: TreeEnsemble) -> Floats:
    """Return the fraction of its tree's training weight that reached each split."""
    weight_fractions = np.empty(len(trees.splits))
    leaf_weights = np.fmin(np.fmax(trees.leaf_weights, _MIN_LEAF_WEIGHT), _MAX_LEAF_WEIGHT)
    _fill_weight_fractions(get_tree_arrays(trees), leaf_weights.astype(np.float64), weight_fractions)
    return weight_fractions


def select_top_splits(trees: TreeEnsemble, weight_fractions: Floats, max_leaves: int) -> Ints:
    """Return the indices of the splits of top subtrees with at most `max_leaves` leaves each.

    No split has more weight than its parent, so the splits above any cutoff form a subtree that contains the root.
    """
    top_splits = []
    for start, stop in pairwise(trees.split_starts.tolist()):
        fractions = weight_fractions[start:stop]
        cutoff = np.partition(fractions, -max_leaves)[-max_leaves] if len(fractions) >= max_leaves else -1
        top_splits.append(start + np.flatnonzero(fractions > cutoff))
    return np.concatenate(top_splits)


@kernel
def _fill_weight_fractions(trees: TreeArrays, leaf_weights: Floats, out: Floats) -> None:
    """Sum the weights from the leaves upward into `out`, and divide them by the weight of the root."""
    for tree in range(len(trees.first_outputs)):
        root, stop = load_unchecked(trees.split_starts, tree), load_unchecked(trees.split_starts, tree + 1)
        weight = 0.0
        for split in range(stop - 1, root - 1, -1):
            weight = 0.0
            for field in range(SPLIT_LEFT, SPLIT_SIZE):
                child = load_unchecked(trees.splits, SPLIT_SIZE * split + field)
                split_weight = load_unchecked(out, root + max(child, 0))
                leaf_weight = load_unchecked(leaf_weights, root + tree + max(~child, 0))
                weight += select_value(child >= 0, split_weight, leaf_weight)
            store_unchecked(out, split, weight)
        for split in range(root, stop):  # The last `weight` is that of the root.
            store_unchecked(out, split, load_unchecked(out, split) / weight)
