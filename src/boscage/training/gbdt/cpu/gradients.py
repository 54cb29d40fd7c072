"""Weighting and quantising one iteration's gradients and hessians, like LightGBM's `GradientDiscretizer`.

The fixed-point scales follow the iteration's largest gradient and hessian, so that no target or weight overflows or
underflows. The previous iteration's scales are tried first, and the pass is repeated only if they have changed.
"""

from functools import reduce

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.decorators import task
from boscage.jit.intrinsics import call_function_pointer, get_struct_address, store_unchecked
from boscage.jit.simd import bitcast_to_int64
from boscage.jit.structs import Bools, Floats, Floats2D, Ints, Ints2D, Struct, allocate_aligned_zeros
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.objectives.base import Objective
from boscage.objectives.gradient_kernels import BLOCK_ROWS, GradientKernelArgs, copy_precomputed_gradients
from boscage.parallel.collective import allreduce_value, is_distributed
from boscage.parallel.thread_pool import ThreadPool
from boscage.training.gbdt.gradient_format import (
    GradientFormat,
    GradientScales,
    quantize_derivatives,
    weight_derivatives,
)
from boscage.utils.offsets import ceil_divide

_BLOCKS_PER_TASK = 8  # counted over all outputs
# A thread's totals: the bits of the largest gradient and hessian, and then three sums for each output.
_MAX_GRADIENT, _MAX_HESSIAN, _FIRST_SUM = 0, 1, 2


class GradientQuantizer(Struct):
    pool: ThreadPool
    kernel_args: GradientKernelArgs
    gradient_kernel: int  # the address of a task
    weights: Floats  # empty if there are none
    is_sampled: Bools  # empty if all rows are; an unsampled row's gradient and hessian are 0
    unit_weights: Floats  # one block, in place of empty `weights`
    all_sampled: Bools  # one block, in place of an empty `is_sampled`
    min_hessian_ratio: float  # see `compute_min_hessian_ratio`
    count_bits: int
    gradient_scale: float = 1.0
    hessian_scale: float = 1.0
    rows_per_task: int
    thread_totals: Ints2D  # row 0 also receives the totals of all threads and workers
    maxima: Floats  # a view of row 0
    sums: Ints2D  # a view of row 0: by output and channel, over the sampled rows
    gradient_pairs: Ints2D  # by output: two words per row; see `histogram_format`

    def quantize_gradients(self, gradient_format: GradientFormat) -> GradientScales:
        """Fill `gradient_pairs` and `sums` from the current scores, and return their scales."""
        totals = self.thread_totals
        task_count = ceil_divide(self.gradient_pairs.shape[1], 2 * self.rows_per_task)
        while True:
            totals.fill(0)
            self.pool.run(_quantize_rows, self, task_count)
            if len(totals) > 1 or is_distributed():
                totals[0] = allreduce_value(reduce(_merge_totals, totals.copy()), _merge_totals)
            scales = gradient_format.compute_scales(*self.maxima.tolist())
            if scales == (self.gradient_scale, self.hessian_scale):
                return scales
            self.gradient_scale, self.hessian_scale = scales


def _merge_totals(first: Ints, second: Ints) -> Ints:
    maxima = np.maximum(first[:_FIRST_SUM], second[:_FIRST_SUM])
    return np.concatenate([maxima, first[_FIRST_SUM:] + second[_FIRST_SUM:]])


def create_gradient_quantizer(
    objective: Objective,
    labels: LabelData,
    scores: Floats2D,
    count_bits: int,
    min_hessian_ratio: float,
    pool: ThreadPool,
) -> GradientQuantizer:
    """Create a quantiser for the labelled rows, which are the first rows of `scores`."""
    n_outputs = len(scores)
    rows_per_task = BLOCK_ROWS * max(1, _BLOCKS_PER_TASK // n_outputs)
    thread_count = pool.thread_count if labels.n_rows > rows_per_task else 1
    totals = allocate_aligned_zeros((thread_count, 8 + 8 * n_outputs), np.int64)  # separate cache lines
    return GradientQuantizer(
        pool=pool,
        kernel_args=GradientKernelArgs(
            n_rows=labels.n_rows,
            targets=np.empty(0) if objective.n_classes else labels.y,
            class_indices=labels.y if objective.n_classes else np.empty(0, np.int32),
            scores=scores,
            parameters=objective.kernel_parameters,
            precomputed_gradients=np.empty((0, 0)),
            precomputed_hessians=np.empty((0, 0)),
            neg_gradients=allocate_aligned_zeros((pool.thread_count, n_outputs * BLOCK_ROWS), np.float64),
            hessians=allocate_aligned_zeros((pool.thread_count, (n_outputs + 1) * BLOCK_ROWS), np.float64),
        ),
        gradient_kernel=(objective.gradient_kernel or copy_precomputed_gradients).address,
        weights=np.empty(0) if labels.weights is None else labels.weights,
        is_sampled=np.empty(0, bool),
        unit_weights=np.ones(BLOCK_ROWS),
        all_sampled=np.ones(BLOCK_ROWS, bool),
        min_hessian_ratio=min_hessian_ratio,
        count_bits=count_bits,
        rows_per_task=rows_per_task,
        thread_totals=totals,
        maxima=totals[0, :_FIRST_SUM].view(np.float64),
        sums=totals[0, _FIRST_SUM : _FIRST_SUM + 3 * n_outputs].reshape(-1, 3),
        gradient_pairs=allocate_aligned_zeros((n_outputs, 2 * labels.n_rows), np.int64),
    )


@task
def _quantize_rows(quantizer: GradientQuantizer, index: int, thread: int) -> None:
    args = quantizer.kernel_args
    n_rows = args.n_rows
    gradient_scale, hessian_scale = quantizer.gradient_scale, quantizer.hessian_scale
    min_hessian_ratio = quantizer.min_hessian_ratio
    count_bits = quantizer.count_bits
    totals = quantizer.thread_totals[thread]
    max_gradient, max_hessian = totals[_MAX_GRADIENT], totals[_MAX_HESSIAN]
    first_row = index * quantizer.rows_per_task
    for start in range(first_row, min(n_rows, first_row + quantizer.rows_per_task), BLOCK_ROWS):
        call_function_pointer(quantizer.gradient_kernel, get_struct_address(args), start, thread)
        weights = quantizer.weights[start:] if len(quantizer.weights) else quantizer.unit_weights
        sample_mask = quantizer.is_sampled[start:] if len(quantizer.is_sampled) else quantizer.all_sampled
        for output in range(len(quantizer.gradient_pairs)):
            neg_gradients = args.neg_gradients[thread, output * BLOCK_ROWS :]
            hessians = args.hessians[thread, output * BLOCK_ROWS :]
            pairs = quantizer.gradient_pairs[output, 2 * start :]
            count = hessian_sum = gradient_sum = 0
            for row in range(min(BLOCK_ROWS, n_rows - start)):
                is_sampled = sample_mask[row]
                neg_gradient, hessian = weight_derivatives(
                    neg_gradients[row], hessians[row], weights[row], is_sampled, min_hessian_ratio
                )
                # Compared as bit patterns, NaN is larger than any number, so it is never lost.
                max_gradient = max(max_gradient, bitcast_to_int64(abs(neg_gradient)))
                max_hessian = max(max_hessian, bitcast_to_int64(abs(hessian)))
                fixed_gradient, fixed_hessian = quantize_derivatives(
                    neg_gradient, hessian, is_sampled, gradient_scale, hessian_scale
                )
                store_unchecked(pairs, 2 * row, (fixed_hessian << count_bits) | 1)
                store_unchecked(pairs, 2 * row + 1, fixed_gradient)
                count += is_sampled
                hessian_sum += fixed_hessian
                gradient_sum += fixed_gradient
            sums = totals[_FIRST_SUM + 3 * output :]
            sums[COUNT] += count
            sums[HESSIAN] += hessian_sum
            sums[NEG_GRADIENT] += gradient_sum
    totals[_MAX_GRADIENT], totals[_MAX_HESSIAN] = max_gradient, max_hessian
