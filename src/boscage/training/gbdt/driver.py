"""The expansion queue of best-first tree growth, like XGBoost's `Driver`. It never reads a row.

A backend grows a tree with this loop:

    initialize_root(driver, ...)
    find the best split of the root
    while not push_splits(driver, first new node):
        pop_batch(driver, ...)
        partition the rows of `nodes.pending_nodes`, and find the best splits of their children

The tree always commits the split with the largest gain. A batch holds the node that must be expanded next and,
speculatively, others that are likely to be committed later. So the batch size affects speed, but never the tree.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import disable_unrolling
from boscage.jit.structs import Ints, Struct
from boscage.numerics.algorithms import pop_heap, push_heap
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.numerics.rng import derive_seed
from boscage.training.gbdt.node_table import NONE, ROOT, NodeTable, create_node_table, set_child_bounds
from boscage.training.split_finder import FEATURE, GAIN_KEY, LEFT_SUMS, NO_FEATURE
from boscage.training.split_gain import TIE_BREAK_MASK, SplitParams, compute_leaf_value

_MAX_BATCH_ROWS = 2**12  # enough to keep the threads busy, so that further speculation gains nothing
_REMAINING_LEAVES_PER_SPECULATION = 10
_PRIORITY_MARGIN = 2**50  # as a difference of gain keys: a gain that is about one sixth smaller


class BestFirstDriver(Struct):
    nodes: NodeTable
    split_params: SplitParams
    max_leaves: int
    max_depth: int
    has_costly_batches: bool  # a network or device round trip each; a batch then holds every likely node
    last_committed_priority: int = 0
    previous_tree_min_priority: int = 0
    # Max-heaps of gain keys, with an index in the tie-breaking bits. Element 0 is the size.
    leaf_queue: Ints  # committed leaves that have a split; the one committed first wins a tie
    speculation_queue: Ints  # all nodes that have a split, by priority; expanded ones are skipped when popped


def create_driver(
    split_params: SplitParams, channel_count: int, max_leaves: int, max_depth: int, has_costly_batches: bool
) -> BestFirstDriver:
    node_capacity = 4 * max_leaves  # at most as many nodes are discarded as are committed
    return BestFirstDriver(
        nodes=create_node_table(node_capacity, channel_count),
        split_params=split_params,
        max_leaves=max_leaves,
        max_depth=max_depth,
        has_costly_batches=has_costly_batches,
        leaf_queue=np.empty(max_leaves + 1, np.int64),
        speculation_queue=np.empty(node_capacity + 1, np.int64),
    )


@inline
def initialize_root(driver: BestFirstDriver, root_sums: Ints, seed: int) -> None:
    """Start a new tree whose only node is the root."""
    nodes = driver.nodes
    for channel in range(nodes.sums.shape[1]):
        disable_unrolling()
        nodes.sums[ROOT, channel] = root_sums[channel]
    nodes.size = 1
    nodes.committed_count = 0
    nodes.parent[ROOT] = NONE
    nodes.left[ROOT] = NONE
    nodes.depth[ROOT] = 0
    nodes.seed[ROOT] = seed
    nodes.lower_bound[ROOT], nodes.upper_bound[ROOT] = -np.inf, np.inf
    driver.leaf_queue[0] = 0
    driver.speculation_queue[0] = 0
    driver.previous_tree_min_priority = driver.last_committed_priority


@inline
def needs_split_search(driver: BestFirstDriver, node: int) -> bool:
    """Return whether a new node could be split. The children of the tree's last split cannot."""
    nodes = driver.nodes
    completes_tree = nodes.committed_count == 2 * driver.max_leaves - 3
    has_enough_rows = nodes.sums[node, COUNT] >= 2 * driver.split_params.min_leaf_rows
    return has_enough_rows and nodes.depth[node] < driver.max_depth and not completes_tree


@inline
def push_splits(driver: BestFirstDriver, first_node: int) -> bool:
    """Queue the splits of the nodes from `first_node` on, and commit splits until the best one is not yet expanded.

    Return whether the tree is complete.
    """
    nodes = driver.nodes
    for node in range(first_node, nodes.size):
        if nodes.splits[node, FEATURE] != NO_FEATURE:
            gain_key = nodes.splits[node, GAIN_KEY] & ~TIE_BREAK_MASK
            nodes.priority[node] = gain_key if node == ROOT else min(gain_key, nodes.priority[nodes.parent[node]])
            push_heap(driver.speculation_queue, nodes.priority[node] | node)
    if not nodes.committed_count:
        _commit_node(driver, ROOT)
    while driver.leaf_queue[0] and nodes.committed_count < 2 * driver.max_leaves - 1:
        node = _get_best_leaf(driver)
        if nodes.left[node] == NONE:
            return False
        pop_heap(driver.leaf_queue)
        nodes.is_split[node] = True
        driver.last_committed_priority = nodes.priority[node]
        for side in range(2):
            _commit_node(driver, nodes.left[node] + side)
    return True


@inline
def pop_batch(driver: BestFirstDriver, max_batch_size: int) -> None:
    """Expand the best leaf and some likely successors, and list them in `nodes.pending_nodes`."""
    nodes = driver.nodes
    if driver.has_costly_batches:  # as many as leave room in the table for the expansions that are certain
        limit = (len(nodes.parent) - nodes.size) // 2 - (driver.max_leaves - 1 - nodes.committed_count // 2)
    else:  # speculation is wasted if better splits reach the leaf limit first
        limit = (driver.max_leaves - 1 - nodes.size // 2) // _REMAINING_LEAVES_PER_SPECULATION
    limit = min(limit, max_batch_size)
    node = _get_best_leaf(driver)
    row_count = 0
    nodes.pending_count = 0
    while True:
        if nodes.left[node] == NONE:
            row_count += nodes.sums[node, COUNT]
            if nodes.pending_count and (
                _is_unlikely_to_commit(driver, node) if driver.has_costly_batches else row_count > _MAX_BATCH_ROWS
            ):
                push_heap(driver.speculation_queue, nodes.priority[node] | node)
                return
            _expand_node(driver, node)
        if not driver.speculation_queue[0] or nodes.pending_count >= limit:
            return
        node = pop_heap(driver.speculation_queue) & TIE_BREAK_MASK


@inline
def _get_best_leaf(driver: BestFirstDriver) -> int:
    return driver.nodes.committed_nodes[TIE_BREAK_MASK - (driver.leaf_queue[1] & TIE_BREAK_MASK)]


@inline
def _commit_node(driver: BestFirstDriver, node: int) -> None:
    nodes = driver.nodes
    if nodes.splits[node, FEATURE] != NO_FEATURE:
        gain_key = nodes.splits[node, GAIN_KEY] & ~TIE_BREAK_MASK
        push_heap(driver.leaf_queue, gain_key | (TIE_BREAK_MASK - nodes.committed_count))
    nodes.committed_nodes[nodes.committed_count] = node
    nodes.committed_count += 1
    nodes.is_split[node] = False
    nodes.weight[node] = 0


@inline
def _is_unlikely_to_commit(driver: BestFirstDriver, node: int) -> bool:
    """Return whether better splits will reach the leaf limit first, for certain or judging by the previous tree."""
    nodes = driver.nodes
    reference_priority = min(driver.previous_tree_min_priority, nodes.priority[nodes.pending_nodes[0]])
    if nodes.priority[node] < reference_priority - _PRIORITY_MARGIN:
        return True
    better_count = 0
    for other in range(nodes.size):
        disable_unrolling()
        better_count += nodes.left[other] != NONE and nodes.priority[other] >= nodes.priority[node]
    return better_count >= driver.max_leaves - 1


@inline
def _expand_node(driver: BestFirstDriver, node: int) -> None:
    """Append the two children of `node` to the table, and `node` to the batch."""
    nodes = driver.nodes
    params = driver.split_params
    split = nodes.splits[node]
    left = nodes.size
    nodes.left[node] = left
    nodes.size = left + 2
    for channel in range(nodes.sums.shape[1]):
        disable_unrolling()
        nodes.sums[left, channel] = split[LEFT_SUMS + channel]
        nodes.sums[left + 1, channel] = nodes.sums[node, channel] - split[LEFT_SUMS + channel]
    for side in range(2):
        child = left + side
        nodes.parent[child] = node
        nodes.left[child] = NONE
        nodes.depth[child] = nodes.depth[node] + 1
        nodes.seed[child] = derive_seed(nodes.seed[node], side)
        neg_gradient = float(nodes.sums[child, NEG_GRADIENT])
        hessian = float(nodes.sums[child, HESSIAN])
        nodes.values[child] = compute_leaf_value(
            neg_gradient, hessian, params.l1, params.l2, nodes.lower_bound[node], nodes.upper_bound[node]
        )
    set_child_bounds(nodes, node)
    nodes.pending_nodes[nodes.pending_count] = node
    nodes.pending_count += 1
