"""One tree per iteration for all outputs, with a vector in each leaf.

The tree is grown on a sketch of the gradients, after SketchBoost (Iosipoi and Vakhrushev, 2022). The outputs are
assigned at random to a few sketch dimensions, half of them negated, and their hessians are summed. In expectation a
split then has the same gain as on all gradients, at the cost of a few. Each leaf takes every output's own Newton step.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.structs import Floats2D, Ints, Ints2D, Struct
from boscage.numerics.fixed_point import COUNT
from boscage.numerics.rng import derive_seed, hash_row_indices
from boscage.training.gbdt.gradient_format import GradientScales
from boscage.training.gbdt.leaf_values import smooth_value
from boscage.training.gbdt.node_table import NodeTable
from boscage.training.gbdt.params import SKETCH_DIMENSIONS, SKETCH_STREAM, BoosterParams
from boscage.training.split_gain import compute_leaf_value
from boscage.training.tree_buffer import TreeBuffer


def draw_output_order(seed: int, n_outputs: int) -> Ints:
    """Return the random permutation of the outputs for the iteration with `seed`. See `get_sketch_term`."""
    return hash_row_indices(derive_seed(seed, SKETCH_STREAM), n_outputs, np.empty(0, np.int64)).argsort()


def compute_sketch_scales(scales: GradientScales, n_outputs: int) -> tuple[GradientScales, int]:
    """Return the scales of the sketch, and the number of low bits that it drops so that sums over the outputs fit."""
    shift = n_outputs.bit_length()
    return GradientScales(scales.gradient / 2**shift, scales.hessian / 2**shift), shift


@inline
def get_sketch_term(rank: int) -> tuple[int, int]:
    """Return the dimension and the sign of the output at index `rank` of the permutation."""
    return rank % SKETCH_DIMENSIONS, 1 - 2 * ((rank // SKETCH_DIMENSIONS) & 1)


@inline
def shift_sketch_hessian(hessian: int, shift: int) -> int:
    return -(-hessian >> shift)  # round up, so that a positive hessian never becomes 0


class VectorLeaves(Struct):
    """The values of one tree's nodes. A node's *position* is its index in `committed_nodes`."""

    l1: float
    l2: float
    path_smoothing: float
    value_unit: float  # includes the learning rate
    parent_positions: Ints  # by position; the root is its own parent
    row_counts: Ints  # by position
    sums: Ints2D  # by output: a hessian and a negative gradient for each position; the backend fills the leaves'
    values: Floats2D  # by output and position

    def write_values(self, nodes: NodeTable, buffer: TreeBuffer) -> None:
        """Replace the leaf values of the last tree in `buffer`, which is that of `nodes`."""
        is_leaf = nodes.is_split[nodes.committed_nodes[: nodes.committed_count]] == 0
        leaf_values = self.values[:, is_leaf].T
        buffer.values[buffer.n_values - len(leaf_values) : buffer.n_values] = leaf_values


def create_vector_leaves(
    nodes: NodeTable, n_outputs: int, params: BoosterParams, scales: GradientScales
) -> VectorLeaves:
    """Allocate the values of a grown tree, and set `nodes.values` to each node's position."""
    committed = nodes.committed_nodes[: nodes.committed_count]
    nodes.values[committed] = np.arange(len(committed))
    return VectorLeaves(
        l1=params.reg_alpha * scales.gradient,
        l2=params.reg_lambda * scales.hessian,
        path_smoothing=params.path_smoothing,
        value_unit=params.learning_rate * scales.hessian / scales.gradient,
        parent_positions=nodes.values[nodes.parent[committed].clip(0)].astype(np.int64),
        row_counts=nodes.sums[committed, COUNT],
        sums=np.zeros((n_outputs, 2 * len(committed)), np.int64),
        values=np.empty((n_outputs, len(committed))),
    )


@inline
def compute_output_values(leaves: VectorLeaves, output: int) -> None:
    """Sum one output's gradients from the leaves up, and compute its smoothed Newton steps from the root down."""
    sums = leaves.sums[output]
    values = leaves.values[output]
    for position in range(len(values) - 1, 0, -1):
        parent = leaves.parent_positions[position]
        sums[2 * parent] += sums[2 * position]
        sums[2 * parent + 1] += sums[2 * position + 1]
    for position in range(len(values)):
        hessian, neg_gradient = float(sums[2 * position]), float(sums[2 * position + 1])
        step = compute_leaf_value(neg_gradient, hessian, leaves.l1, leaves.l2, -np.inf, np.inf)
        values[position] = leaves.value_unit * step
        parent_value = values[leaves.parent_positions[position]]
        values[position] = smooth_value(
            values[position], parent_value, leaves.row_counts[position], leaves.path_smoothing
        )
