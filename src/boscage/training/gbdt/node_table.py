"""The tree that is being grown, as arrays by node, in terms of bins and fixed-point sums."""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.structs import Floats, Ints, Ints2D, Struct
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT
from boscage.training.split_finder import LEFT_SUMS, MONOTONE_DIRECTION
from boscage.training.split_gain import compute_child_bounds

ROOT = 0
NONE = -1
_MIN_RELATIVE_GAIN = 2.0**-46  # a gain below this fraction of the unsplit node's is rounding error


class NodeTable(Struct):
    """A node is *expanded* once it has children, and *committed* once it belongs to the final tree.

    Children of a speculative expansion may never be committed.
    """

    size: int = 0
    committed_count: int = 0
    committed_nodes: Ints  # parents before children
    pending_count: int = 0
    pending_nodes: Ints  # expanded nodes whose rows the backend has yet to partition
    is_split: Ints  # whether a committed node's children are committed
    parent: Ints
    left: Ints  # `NONE` until the node is expanded; the right child is `left + 1`
    depth: Ints
    seed: Ints  # a hash of the path from the root, so that it does not depend on the order of expansion
    priority: Ints  # the smallest gain key on the path from the root; splits are committed in descending priority
    lower_bound: Floats  # of the node's value, from monotone constraints
    upper_bound: Floats
    sums: Ints2D  # by node and channel, over the rows of all workers
    splits: Ints2D  # the best split of each node; see `split_finder`
    weight: Ints  # fixed-point sample weight; set when the tree is finalised
    values: Floats  # in fixed-point units during growth, and in units of the score afterwards
    child_offset: Ints  # where in the `TreeBuffer` the node's parent refers to it


def create_node_table(capacity: int, channel_count: int) -> NodeTable:
    return NodeTable(
        committed_nodes=np.empty(capacity, np.int64),
        pending_nodes=np.empty(capacity, np.int64),
        is_split=np.empty(capacity, np.int64),
        parent=np.empty(capacity, np.int64),
        left=np.empty(capacity, np.int64),
        depth=np.empty(capacity, np.int64),
        seed=np.empty(capacity, np.int64),
        priority=np.empty(capacity, np.int64),
        lower_bound=np.empty(capacity),
        upper_bound=np.empty(capacity),
        sums=np.empty((capacity, channel_count), np.int64),
        splits=np.empty((capacity, LEFT_SUMS + channel_count), np.int64),
        weight=np.empty(capacity, np.int64),
        values=np.empty(capacity),
        child_offset=np.empty(capacity, np.int64),
    )


@inline
def compute_min_gain(nodes: NodeTable, node: int) -> float:
    """Return the gain that a split of `node` must exceed."""
    return _MIN_RELATIVE_GAIN * float(nodes.sums[node, NEG_GRADIENT]) ** 2 / nodes.sums[node, HESSIAN]


@inline
def get_threshold_seed(node_seed: int, feature: int) -> int:
    """Return the seed of a node's random thresholds on `feature`."""
    return node_seed + feature + 2


@inline
def set_child_bounds(nodes: NodeTable, node: int) -> None:
    """Derive the value bounds of the children of `node` from its own bounds and the children's values."""
    left = nodes.left[node]
    right = left + 1
    direction = nodes.splits[node, MONOTONE_DIRECTION]
    bounds = compute_child_bounds(
        direction, nodes.values[left], nodes.values[right], nodes.lower_bound[node], nodes.upper_bound[node]
    )
    nodes.lower_bound[left], nodes.upper_bound[left], nodes.lower_bound[right], nodes.upper_bound[right] = bounds
