"""Grow one CART tree on one thread.

A node is processed as soon as it is created: its targets are gathered, its best split is found, and it is either
written as a leaf or pushed onto the heap of *pending* nodes. The heap is ordered best first if the number of leaves is
limited. Otherwise it is ordered depth first with the smaller child first, so that it stays short.

Each node that has not been written yet occupies a *slot*: a row of `int_fields`, `float_fields` and `splits`.
"""

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import atomic_load, call_function_pointer, get_struct_address
from boscage.jit.structs import Floats, Floats2D, Indices, Int32s, Ints, Ints2D, Struct
from boscage.numerics.algorithms import pop_heap, push_heap
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT
from boscage.numerics.rng import derive_seed, draw_integer
from boscage.training.cart.criteria import SQUARED_ERROR
from boscage.training.cart.feature_permutation import shuffle_features
from boscage.training.cart.node_statistics import (
    NodeStatistics,
    draw_leaf_sample,
    gather_node_targets,
    get_target_origin,
    write_node_as_leaf,
)
from boscage.training.cart.splitter import NodeSplitter, find_split
from boscage.training.partition import partition_rows
from boscage.training.split_finder import FEATURE, GAIN_KEY, LEFT_SUMS, MONOTONE_DIRECTION, NO_FEATURE
from boscage.training.split_gain import TIE_BREAK_MASK, compute_child_bounds, pack_gain_key, unpack_gain
from boscage.training.threshold_scan import CHANNEL_STRIDE
from boscage.training.tree_buffer import NO_PARENT, SPLIT_FIELD_COUNT, TreeBuffer, start_tree, write_split

# The columns of `int_fields` and of `float_fields`.
INT_FIELD_COUNT = 7
_START, _STOP, _DEPTH, _SEED, _PARENT_CHILD_OFFSET, _UNPRUNED_NODE, _LEFT_IS_HEAVIER = range(INT_FIELD_COUNT)
FLOAT_FIELD_COUNT = 4
_LOWER_BOUND, _UPPER_BOUND, _LEFT_VALUE, _RIGHT_VALUE = range(FLOAT_FIELD_COUNT)

# Counters for `derive_seed`. A node's children use 0 and 1.
_FEATURE_SHUFFLE_COUNTER = -1
_SPLIT_SEARCH_COUNTER = -2
_ROW_SAMPLE_COUNTER = -3

_NO_SLOT = -1
_GAIN_TOLERANCE = 1e-6  # about the relative rounding error of a gain key


class CartGrower(Struct):
    """The stopping rules and one thread's workspace for growing a tree."""

    splitter: NodeSplitter
    statistics: NodeStatistics
    tree_buffer: TreeBuffer
    search_task_address: int  # `search_node` is a separate task, so that two processes can compile in parallel
    max_depth: int
    max_leaves: int  # 0 means no limit
    min_split_rows: int
    min_impurity_decrease: float
    max_search_rows: int
    impurity_unit: float = 1.0  # converts a gain in the targets' units to an impurity decrease
    cancel_flag: Ints  # one word, which another thread sets to stop the growth
    row_indices: Indices  # the tree's rows, partitioned by node
    row_scratch: Indices
    pending_heap: Ints  # priorities, with a slot in the bits of `TIE_BREAK_MASK`
    free_slots: Ints  # a stack whose first word is its size
    int_fields: Ints2D  # by slot
    float_fields: Floats2D  # by slot
    splits: Ints2D  # by slot
    # A pruned tree is grown twice. The second time, `_UNPRUNED_NODE` is a node's index in the first tree.
    is_pruning: bool = False
    unpruned_splits: Int32s  # the first tree's `TreeBuffer.splits`
    subtree_net_gains: Floats  # by split of the first tree
    # Optional outputs, each filled unless it is empty:
    row_leaf_indices: Int32s
    leaf_samples: Floats  # by leaf: the target of one random row


@task
def grow_tree(grower: CartGrower, n_rows: int, seed: int) -> None:
    """Grow a tree on `grower.row_indices[:n_rows]`, and append it to `grower.tree_buffer`."""
    pending_heap = grower.pending_heap
    free_slots = grower.free_slots
    shuffle_features(grower.splitter.permutation, derive_seed(seed, _FEATURE_SHUFFLE_COUNTER))
    pending_heap[0] = 0
    free_slots[0] = len(grower.int_fields)
    for slot in range(len(grower.int_fields)):
        free_slots[1 + slot] = slot
    start_tree(grower.tree_buffer, 0)
    new_slots = _allocate_node(grower, (0, n_rows, 0, seed, NO_PARENT, 0), -np.inf, np.inf), _NO_SLOT
    n_leaves = 1
    while not atomic_load(grower.cancel_flag, 0):
        for index in range(2):
            slot = new_slots[index]
            if slot == _NO_SLOT:
                continue
            if _process_node(grower, slot, n_leaves == grower.max_leaves):
                gain_priority = grower.splits[slot, GAIN_KEY] & ~TIE_BREAK_MASK
                recency_priority = (2 * n_leaves + index) * (TIE_BREAK_MASK + 1)
                push_heap(pending_heap, (gain_priority if grower.max_leaves else recency_priority) | slot)
            else:
                _release_slot(grower, slot)
        if not pending_heap[0]:
            return
        slot = pop_heap(pending_heap) & TIE_BREAK_MASK
        if n_leaves == grower.max_leaves:
            new_slots = slot, _NO_SLOT  # process it again, as a leaf
        else:
            new_slots = _split_node(grower, slot)
            n_leaves += 1


@inline
def _allocate_node(grower: CartGrower, int_fields: tuple[int, ...], lower_bound: float, upper_bound: float) -> int:
    """Store a node, with `int_fields` from `_START` to `_UNPRUNED_NODE`, in a free slot, and return the slot."""
    slot = grower.free_slots[grower.free_slots[0]]
    grower.free_slots[0] -= 1
    for field in range(len(int_fields)):
        grower.int_fields[slot, field] = int_fields[field]
    grower.float_fields[slot, _LOWER_BOUND] = lower_bound
    grower.float_fields[slot, _UPPER_BOUND] = upper_bound
    return slot


@inline
def _release_slot(grower: CartGrower, slot: int) -> None:
    grower.free_slots[0] += 1
    grower.free_slots[grower.free_slots[0]] = slot


@inline
def _split_node(grower: CartGrower, slot: int) -> tuple[int, int]:
    """Write the node's split and partition its rows. Return the slots of the larger child and of the smaller one."""
    node = grower.int_fields[slot]
    float_fields = grower.float_fields[slot]
    split = grower.splits[slot]
    splitter = grower.splitter
    start, stop = node[_START], node[_STOP]
    child_offsets = write_split(grower.tree_buffer, node[_PARENT_CHILD_OFFSET], split, node[_LEFT_IS_HEAVIER] > 0)
    middle = start + partition_rows(
        splitter.binned_matrix, split, grower.row_indices[start:stop], grower.row_scratch, splitter.histogram.row_bins
    )
    bounds = compute_child_bounds(
        split[MONOTONE_DIRECTION],
        float_fields[_LEFT_VALUE],
        float_fields[_RIGHT_VALUE],
        float_fields[_LOWER_BOUND],
        float_fields[_UPPER_BOUND],
    )
    row_offsets = start, middle, stop
    left_slot = right_slot = _NO_SLOT
    for side in range(2):  # a loop, so that its body is compiled once
        unpruned_node = 0
        if grower.is_pruning:
            child_field = child_offsets[side] & (SPLIT_FIELD_COUNT - 1)
            unpruned_node = grower.unpruned_splits[SPLIT_FIELD_COUNT * node[_UNPRUNED_NODE] + child_field]
        seed = derive_seed(node[_SEED], side)
        child = row_offsets[side], row_offsets[side + 1], node[_DEPTH] + 1, seed, child_offsets[side], unpruned_node
        left_slot = right_slot
        right_slot = _allocate_node(grower, child, bounds[2 * side], bounds[2 * side + 1])
    _release_slot(grower, slot)
    return (left_slot, right_slot) if middle - start >= stop - middle else (right_slot, left_slot)


@inline
def _process_node(grower: CartGrower, slot: int, must_be_leaf: bool) -> bool:
    """Find the node's split and return True, or write the node as a leaf and return False."""
    node = grower.int_fields[slot]
    statistics = grower.statistics
    tree_buffer = grower.tree_buffer
    rows = grower.row_indices[node[_START] : node[_STOP]]
    is_pruned = grower.is_pruning and (node[_UNPRUNED_NODE] < 0 or grower.subtree_net_gains[node[_UNPRUNED_NODE]] <= 0)
    may_split = (
        len(rows) >= grower.min_split_rows and node[_DEPTH] < grower.max_depth and not (must_be_leaf or is_pruned)
    )
    # Search a sample of a large node first. A sample without a split is inconclusive, so then search all the rows.
    skips_sample = len(rows) <= grower.max_search_rows or not may_split
    for uses_all_rows in range(skips_sample, 2):
        if not uses_all_rows:
            _sample_search_rows(grower, rows, node[_SEED])
        search_rows = rows if uses_all_rows else grower.row_scratch[: grower.max_search_rows]
        if gather_node_targets(statistics, search_rows) and may_split:
            call_function_pointer(grower.search_task_address, get_struct_address(grower), slot, uses_all_rows)
            if grower.splits[slot, FEATURE] != NO_FEATURE and _normalize_split(grower, slot):
                return True

    if len(grower.row_leaf_indices):
        for row in rows:
            grower.row_leaf_indices[row] = tree_buffer.n_leaves
    if len(grower.leaf_samples):
        grower.leaf_samples[tree_buffer.n_leaves] = draw_leaf_sample(statistics, node[_SEED])
    lower_bound, upper_bound = grower.float_fields[slot, _LOWER_BOUND], grower.float_fields[slot, _UPPER_BOUND]
    write_node_as_leaf(statistics, tree_buffer, node[_PARENT_CHILD_OFFSET], lower_bound, upper_bound)
    return False


@task
def search_node(grower: CartGrower, slot: int, uses_all_rows: int) -> None:
    """Find the best split of the node in `slot`, on all its rows or on the sample in `grower.row_scratch`."""
    node = grower.int_fields[slot]
    float_fields = grower.float_fields[slot]
    if uses_all_rows:
        rows = grower.row_indices[node[_START] : node[_STOP]]
    else:
        rows = grower.row_scratch[: grower.max_search_rows]
    seed = derive_seed(node[_SEED], _SPLIT_SEARCH_COUNTER)
    find_split(grower.splitter, grower.splits[slot], rows, seed, float_fields[_LOWER_BOUND], float_fields[_UPPER_BOUND])


@inline
def _sample_search_rows(grower: CartGrower, rows: Indices, node_seed: int) -> None:
    """Write one random row from each of `max_search_rows` equal strata of `rows` to `grower.row_scratch`."""
    sample_size = grower.max_search_rows
    for index in range(sample_size):
        start = index * len(rows) // sample_size
        stop = (index + 1) * len(rows) // sample_size
        offset = draw_integer(derive_seed(node_seed, _ROW_SAMPLE_COUNTER), index, stop - start)
        grower.row_scratch[index] = rows[start + offset]


@inline
def _normalize_split(grower: CartGrower, slot: int) -> bool:
    """Convert the split's gain and child values from the node's fixed-point scale to units that all nodes share.

    Return whether the impurity decrease reaches `min_impurity_decrease`.
    """
    split = grower.splits[slot]
    float_fields = grower.float_fields[slot]
    statistics = grower.statistics
    criterion = grower.splitter.criterion
    totals = grower.splitter.histogram.prefix_sums[criterion.search.entry_count - 1 :]
    total_weight = totals[HESSIAN * CHANNEL_STRIDE]
    left_weight = split[LEFT_SUMS + HESSIAN]
    left_sum = split[LEFT_SUMS + NEG_GRADIENT]
    origin = get_target_origin(statistics, 0)
    scale = statistics.target_scale
    grower.int_fields[slot, _LEFT_IS_HEAVIER] = left_weight >= total_weight - left_weight
    for field, child_sum, child_weight in (
        (_LEFT_VALUE, left_sum, left_weight),
        (_RIGHT_VALUE, totals[NEG_GRADIENT * CHANNEL_STRIDE] - left_sum, total_weight - left_weight),
    ):
        child_value = origin + child_sum / child_weight / scale
        float_fields[field] = min(max(child_value, float_fields[_LOWER_BOUND]), float_fields[_UPPER_BOUND])

    rows_per_sampled_row = (grower.int_fields[slot, _STOP] - grower.int_fields[slot, _START]) / statistics.n_rows
    impurity_decrease = unpack_gain(split[GAIN_KEY]) * rows_per_sampled_row * grower.impurity_unit / scale
    if criterion.impurity == SQUARED_ERROR:  # an implicit class gains as much as the explicit one
        impurity_decrease *= (2 if criterion.has_implicit_class else 1) / scale
    split[GAIN_KEY] = pack_gain_key(impurity_decrease, 0)
    return impurity_decrease >= grower.min_impurity_decrease * (1 - _GAIN_TOLERANCE)
