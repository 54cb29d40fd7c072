"""Device kernels that sample rows, and compute, quantise and sketch their gradients.

They read and write a *control table*. Row 0 has the layout below. Row 1 + i has the sums of output i by channel, and
then its `KERNEL_PARAMETER`.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from boscage.jit.simd import bitcast_to_float64, bitcast_to_int64, select_max
from boscage.jit.structs import Bools, Floats, Floats2D, Ints, Ints2D
from boscage.numerics.elementary import approximate_exp
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.numerics.rng import draw_bernoulli
from boscage.objectives.derivatives import differentiate_softmax_loss
from boscage.training.gbdt.cuda.compiler import device_function, device_kernel
from boscage.training.gbdt.cuda.layout import MAX_BLOCK_THREADS, MAX_CHANNELS
from boscage.training.gbdt.cuda.reduction import add_block_sum, update_block_maximum
from boscage.training.gbdt.gradient_format import quantize_derivatives, weight_derivatives
from boscage.training.gbdt.vector_leaves import get_sketch_term, shift_sketch_hessian

(
    MAX_GRADIENT,  # written by the device, like the next
    MAX_HESSIAN,
    GRADIENT_SCALE,
    HESSIAN_SCALE,
    MIN_HESSIAN_RATIO,
    PAIR_COUNT_BITS,
    HAS_WEIGHTS,
    SAMPLE_SEED,
    SAMPLE_FRACTION,
) = range(CONTROL_WORDS := 9)
KERNEL_PARAMETER = NEG_GRADIENT + 1

# The control array of `sketch_gradients`: the sums by channel, and then these.
SKETCH_SHIFT, SKETCH_COUNT_BITS, SKETCH_OUTPUT_ORDER = range(MAX_CHANNELS, MAX_CHANNELS + 3)


@device_kernel
def draw_row_sample(control: Ints2D, weights: Floats, is_sampled: Bools) -> None:
    fraction = bitcast_to_float64(control[0, SAMPLE_FRACTION])
    for row in range(cuda.grid(1), len(is_sampled), cuda.gridsize(1)):
        has_weight = not control[0, HAS_WEIGHTS] or weights[row] > 0
        is_sampled[row] = has_weight and draw_bernoulli(control[0, SAMPLE_SEED], row, fraction)


@device_kernel
def compute_softmax_normalizers(scores: Floats2D, normalizers: Floats2D) -> None:
    """Write each row's largest score, and the reciprocal of its sum of shifted exponentials."""
    for row in range(cuda.grid(1), normalizers.shape[1], cuda.gridsize(1)):
        max_score = -np.inf
        for output in range(len(scores)):
            max_score = select_max(max_score, scores[output, row]) + 0.0
        total = 0.0
        for output in range(len(scores)):
            total += approximate_exp(scores[output, row] - max_score)
        normalizers[0, row] = max_score
        normalizers[1, row] = 1 / total


@device_function
def _differentiate_softmax_row(
    target: int, scores: Floats2D, normalizers: Floats2D, parameter: float, output: int, row: int
) -> tuple[float, float]:
    probability = approximate_exp(scores[output, row] - normalizers[0, row]) * normalizers[1, row]
    return differentiate_softmax_loss(target == output, probability, len(scores))


@cache
def create_gradient_kernel(row_derivatives: Any) -> Any:
    """Return the kernel that fills the gradient pairs and the control table for `Objective.row_derivatives`."""

    @device_function
    def differentiate_pointwise_row(
        target: Any, scores: Floats2D, normalizers: Floats2D, parameter: float, output: int, row: int
    ) -> tuple[float, float]:
        return row_derivatives(target, scores[output, row], parameter)

    is_softmax = row_derivatives is differentiate_softmax_loss
    differentiate_row = _differentiate_softmax_row if is_softmax else differentiate_pointwise_row

    @device_kernel
    def compute_gradient_pairs(
        control: Ints2D,
        targets: NDArray[Any],
        weights: Floats,
        is_sampled: Bools,
        scores: Floats2D,
        normalizers: Floats2D,
        pairs: Ints,
    ) -> None:
        scratch = cuda.shared.array(MAX_BLOCK_THREADS, np.int64)
        gradient_scale = bitcast_to_float64(control[0, GRADIENT_SCALE])
        hessian_scale = bitcast_to_float64(control[0, HESSIAN_SCALE])
        min_hessian_ratio = bitcast_to_float64(control[0, MIN_HESSIAN_RATIO])
        count_bits = control[0, PAIR_COUNT_BITS]
        has_weights = control[0, HAS_WEIGHTS]
        max_gradient = max_hessian = 0
        for output in range(len(scores)):
            parameter = bitcast_to_float64(control[1 + output, KERNEL_PARAMETER])
            count = hessian_sum = gradient_sum = 0
            for row in range(cuda.grid(1), len(targets), cuda.gridsize(1)):
                is_used = is_sampled[row]
                weight = weights[row] if has_weights else 1.0
                neg_gradient, hessian = differentiate_row(targets[row], scores, normalizers, parameter, output, row)
                neg_gradient, hessian = weight_derivatives(neg_gradient, hessian, weight, is_used, min_hessian_ratio)
                max_gradient = max(max_gradient, bitcast_to_int64(abs(neg_gradient)))
                max_hessian = max(max_hessian, bitcast_to_int64(abs(hessian)))
                fixed_gradient, fixed_hessian = quantize_derivatives(
                    neg_gradient, hessian, is_used, gradient_scale, hessian_scale
                )
                pairs[output, row, 0] = (fixed_hessian << count_bits) | 1
                pairs[output, row, 1] = fixed_gradient
                count += is_used
                hessian_sum += fixed_hessian
                gradient_sum += fixed_gradient
            add_block_sum(scratch, count, control[1 + output], COUNT)
            add_block_sum(scratch, hessian_sum, control[1 + output], HESSIAN)
            add_block_sum(scratch, gradient_sum, control[1 + output], NEG_GRADIENT)
        update_block_maximum(scratch, max_gradient, control[0], MAX_GRADIENT)
        update_block_maximum(scratch, max_hessian, control[0], MAX_HESSIAN)

    return compute_gradient_pairs


@device_kernel
def sketch_gradients(control: Ints, pairs: Ints, sketch_pairs: Ints) -> None:
    """Project the outputs' gradient pairs on the two pairs of a sketch (see `vector_leaves`), and sum those."""
    scratch = cuda.shared.array(MAX_BLOCK_THREADS, np.int64)
    shift = control[SKETCH_SHIFT]
    count_bits = control[SKETCH_COUNT_BITS]
    hessian_sum = first_sum = second_sum = third_sum = 0
    for row in range(cuda.grid(1), pairs.shape[1], cuda.gridsize(1)):
        hessian = first = second = third = 0
        for rank in range(len(pairs)):
            output = control[SKETCH_OUTPUT_ORDER + rank]
            dimension, sign = get_sketch_term(rank)
            term = sign * (pairs[output, row, 1] >> shift)
            hessian += pairs[output, row, 0] >> count_bits
            first += term if dimension == 0 else 0
            second += term if dimension == 1 else 0
            third += term if dimension == 2 else 0
        hessian = shift_sketch_hessian(hessian, shift)
        sketch_pairs[0, row, 0], sketch_pairs[0, row, 1] = (hessian << count_bits) | 1, first
        sketch_pairs[1, row, 0], sketch_pairs[1, row, 1] = second, third
        hessian_sum += hessian
        first_sum += first
        second_sum += second
        third_sum += third
    add_block_sum(scratch, hessian_sum, control, HESSIAN)
    add_block_sum(scratch, first_sum, control, NEG_GRADIENT)
    add_block_sum(scratch, second_sum, control, NEG_GRADIENT + 1)
    add_block_sum(scratch, third_sum, control, NEG_GRADIENT + 2)
