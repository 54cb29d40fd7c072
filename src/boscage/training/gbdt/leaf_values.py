"""From a grown tree to a stored one: node weights, Newton steps, path smoothing and shrinkage."""

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.structs import Floats, Ints
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.training.gbdt.node_table import ROOT, NodeTable, set_child_bounds
from boscage.training.split_gain import SplitParams, compute_leaf_value
from boscage.training.tree_buffer import NO_PARENT, NOT_ONE_HOT, TreeBuffer, start_tree, write_leaf, write_split


@inline
def compute_node_values(
    nodes: NodeTable,
    params: SplitParams,
    value_unit: float,
    path_smoothing: float,
    has_leaf_weights: bool,
    has_leaf_values: bool,
) -> None:
    """Set the weight and the value of each committed node, from the leaves up, and then smooth the values.

    Without `has_leaf_weights` a node's weight is its row count. Without `has_leaf_values` its value is its Newton step;
    with it, the value of an internal node is the weighted mean of its children's.
    """
    for index in range(nodes.committed_count - 1, -1, -1):
        node = nodes.committed_nodes[index]
        left = nodes.left[node]
        if not has_leaf_weights:
            nodes.weight[node] = nodes.sums[node, COUNT]
        elif nodes.is_split[node]:
            nodes.weight[node] = nodes.weight[left] + nodes.weight[left + 1]
        if not has_leaf_values:
            neg_gradient = float(nodes.sums[node, NEG_GRADIENT])
            hessian = float(nodes.sums[node, HESSIAN])
            nodes.values[node] = value_unit * compute_leaf_value(
                neg_gradient, hessian, params.l1, params.l2, nodes.lower_bound[node], nodes.upper_bound[node]
            )
        elif nodes.is_split[node]:
            left_fraction = nodes.weight[left] / nodes.weight[node]
            nodes.values[node] = left_fraction * nodes.values[left] + (1 - left_fraction) * nodes.values[left + 1]
    if path_smoothing or (has_leaf_values and params.has_monotone_constraints):
        _smooth_and_bound_values(nodes, path_smoothing)


@inline
def smooth_value(value: float, parent_value: float, row_count: int, path_smoothing: float) -> float:
    """Return `value`, shrunk toward `parent_value` as if that were the value of `path_smoothing` more rows."""
    return value + (parent_value - value) * path_smoothing / (path_smoothing + row_count)


@inline
def _smooth_and_bound_values(nodes: NodeTable, path_smoothing: float) -> None:
    """Apply path smoothing from the root down, and recompute the monotone bounds, which the new values invalidate."""
    for node in nodes.committed_nodes[: nodes.committed_count]:
        value = min(max(nodes.values[node], nodes.lower_bound[node]), nodes.upper_bound[node])
        nodes.values[node] = value
        if nodes.is_split[node]:
            for child in range(nodes.left[node], nodes.left[node] + 2):
                nodes.values[child] = smooth_value(nodes.values[child], value, nodes.sums[child, COUNT], path_smoothing)
            set_child_bounds(nodes, node)


@inline
def write_tree(nodes: NodeTable, buffer: TreeBuffer, output: int, shrinkage: float) -> None:
    """Multiply the leaf values by `shrinkage`, and append the tree to `buffer`.

    All its splits become pending, for the rows outside the sample, which have yet to be partitioned.
    """
    start_tree(buffer, output)
    nodes.child_offset[ROOT] = NO_PARENT
    nodes.pending_count = 0
    for node in nodes.committed_nodes[: nodes.committed_count]:
        left = nodes.left[node]
        offset = nodes.child_offset[node]
        if nodes.is_split[node]:
            offsets = write_split(buffer, offset, nodes.splits[node], nodes.weight[left] >= nodes.weight[left + 1])
            nodes.child_offset[left], nodes.child_offset[left + 1] = offsets
            nodes.pending_nodes[nodes.pending_count] = node
            nodes.pending_count += 1
        else:
            nodes.values[node] *= shrinkage
            buffer.values[write_leaf(buffer, offset, nodes.weight[node], NOT_ONE_HOT), 0] = nodes.values[node]


@kernel
def set_renewed_values(nodes: NodeTable, params: SplitParams, leaves: Ints, locations: Floats) -> None:
    """Set each leaf's value to its location, shrunk by the factor by which the penalties shrink its Newton step."""
    for index in range(len(locations)):
        node = leaves[index]
        neg_gradient = float(nodes.sums[node, NEG_GRADIENT])
        hessian = float(nodes.sums[node, HESSIAN])
        penalized_step = compute_leaf_value(neg_gradient, hessian, params.l1, params.l2, -np.inf, np.inf)
        factor = penalized_step / (neg_gradient / hessian) if neg_gradient else params.l1 == 0
        nodes.values[node] = locations[index] * factor
