"""The CPU backend for trees with vector leaves (see `vector_leaves`)."""

import numpy as np

from boscage.jit.decorators import task
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.structs import Indices, Ints, Ints2D, Struct
from boscage.numerics.fixed_point import COUNT
from boscage.parallel.collective import allreduce_sum
from boscage.training.gbdt.cpu.backend import CpuBackend
from boscage.training.gbdt.cpu.gradients import GradientQuantizer
from boscage.training.gbdt.cpu.tree_finalizer import finalize_tree
from boscage.training.gbdt.vector_leaves import (
    VectorLeaves,
    compute_output_values,
    compute_sketch_scales,
    create_vector_leaves,
    draw_output_order,
    get_sketch_term,
    shift_sketch_hessian,
)
from boscage.utils.offsets import ceil_divide

_ROWS_PER_TASK = 512


class _SketchArgs(Struct):
    quantizer: GradientQuantizer
    output_order: Ints  # see `draw_output_order`
    shift: int  # see `compute_sketch_scales`
    gradient_pairs: Ints2D  # the result: (hessian and count, dimension 0) and (dimension 1, dimension 2)


class _VectorLeafArgs(Struct):
    quantizer: GradientQuantizer
    leaves: VectorLeaves
    leaf_positions: Indices  # by row


class CpuSketchBackend(CpuBackend):
    def add_trees(self) -> None:
        scales, shift = compute_sketch_scales(self._scales, len(self._scores))
        self._sketch_gradients(shift)
        self._prepare_split_search(scales)
        self._grow_tree(0)
        self._finalize_vector_leaves()

    def _sketch_gradients(self, shift: int) -> None:
        """Compute the sketch, and make it the grower's gradients."""
        quantizer = self._quantizer
        grower = self._growers[0]
        output_order = draw_output_order(grower.seed, len(self._scores))
        pairs = np.empty((2, quantizer.gradient_pairs.shape[1]), np.int64)
        args = _SketchArgs(quantizer=quantizer, output_order=output_order, shift=shift, gradient_pairs=pairs)
        self._pool.run(_sketch_rows, args, ceil_divide(self._labels.n_rows, _ROWS_PER_TASK))
        channels = pairs[0, 0::2] >> quantizer.count_bits, pairs[0, 1::2], pairs[1, 0::2], pairs[1, 1::2]
        channel_sums = allreduce_sum(np.array([channel.sum() for channel in channels]))
        grower.root_sums = np.array([[quantizer.sums[0, COUNT], *channel_sums]])
        grower.batch.builder.gradient_pairs = pairs

    def _finalize_vector_leaves(self) -> None:
        partition = self._growers[0].partition
        nodes = partition.nodes
        n_outputs, n_rows = self._scores.shape
        # Finalising the tree with each node's position as its value leaves each row's leaf position as its score.
        leaves = create_vector_leaves(nodes, n_outputs, self._params, self._scales)
        partition.scores = np.zeros((1, n_rows))
        self._finalizer.has_leaf_values = True
        self._finalizer.shrinkage = 1.0
        self._finalizer.path_smoothing = 0.0
        self._pool.run(finalize_tree, self._finalizer, 1)

        leaf_positions = partition.scores[0].astype(np.uint32)
        args = _VectorLeafArgs(quantizer=self._quantizer, leaves=leaves, leaf_positions=leaf_positions)
        self._pool.run(_sum_gradients_by_leaf, args, n_outputs)
        leaves.sums = np.array(allreduce_sum(leaves.sums))
        self._pool.run(_add_leaf_values, args, n_outputs)
        leaves.write_values(nodes, self._buffer)


@task
def _sketch_rows(args: _SketchArgs, index: int, thread: int) -> None:
    start = 2 * index * _ROWS_PER_TASK
    shift = args.shift
    count_bits = args.quantizer.count_bits
    first_pairs, second_pairs = args.gradient_pairs[0, start:], args.gradient_pairs[1, start:]
    word_count = min(2 * _ROWS_PER_TASK, len(first_pairs))
    for word in range(word_count):
        first_pairs[word] = second_pairs[word] = 0
    for rank in range(len(args.output_order)):
        pairs = args.quantizer.gradient_pairs[args.output_order[rank], start:]
        dimension, sign = get_sketch_term(rank)
        out = second_pairs[dimension - 1 :] if dimension else first_pairs[1:]
        for word in range(0, word_count, 2):
            hessian = load_unchecked(pairs, word) >> count_bits
            store_unchecked(first_pairs, word, load_unchecked(first_pairs, word) + hessian)
            store_unchecked(out, word, load_unchecked(out, word) + sign * (load_unchecked(pairs, word + 1) >> shift))
    for word in range(0, word_count, 2):
        first_pairs[word] = (shift_sketch_hessian(first_pairs[word], shift) << count_bits) | 1


@task
def _sum_gradients_by_leaf(args: _VectorLeafArgs, output: int, thread: int) -> None:
    pairs = args.quantizer.gradient_pairs[output]
    sums = args.leaves.sums[output]
    count_bits = args.quantizer.count_bits
    for row in range(len(pairs) >> 1):
        word = 2 * np.int64(load_unchecked(args.leaf_positions, row))
        store_unchecked(sums, word, load_unchecked(sums, word) + (load_unchecked(pairs, 2 * row) >> count_bits))
        store_unchecked(sums, word + 1, load_unchecked(sums, word + 1) + load_unchecked(pairs, 2 * row + 1))


@task
def _add_leaf_values(args: _VectorLeafArgs, output: int, thread: int) -> None:
    """Compute one output's node values, and add those of the leaves to the scores."""
    compute_output_values(args.leaves, output)
    values = args.leaves.values[output]
    scores = args.quantizer.kernel_args.scores[output]
    for row in range(len(scores)):
        value = load_unchecked(values, load_unchecked(args.leaf_positions, row))
        store_unchecked(scores, row, load_unchecked(scores, row) + value)
