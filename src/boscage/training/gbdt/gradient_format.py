"""The fixed-point format of gradients, hessians and weights, which every backend must use to grow the same trees."""

import math
from typing import NamedTuple

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.decorators import inline
from boscage.jit.simd import select_max, select_value
from boscage.jit.structs import Floats, Ints
from boscage.numerics.fixed_point import compute_bits_per_row, compute_fixed_point_scale, round_to_int64
from boscage.parallel.collective import allreduce_max, allreduce_min, allreduce_sum

_MIN_COUNT_BITS, _MAX_COUNT_BITS = 6, 16
_LIGHTEST_ROW_BITS = 16  # the precision that the hessian of the row with the smallest weight should keep
_SQUARED_GRADIENT_BITS = 22  # gradients are cut to this before squaring, so that the sum of squares fits in int64


class GradientScales(NamedTuple):
    """The powers of two by which one iteration's gradients and hessians were multiplied before rounding to integers."""

    gradient: float
    hessian: float

    @property
    def value_unit(self) -> float:
        """The leaf value that corresponds to a ratio of 1 between the fixed-point sums."""
        return self.hessian / self.gradient

    @property
    def gain_unit(self) -> float:
        """The gain that corresponds to a fixed-point gain of 1."""
        return self.hessian / self.gradient / self.gradient


class GradientFormat(NamedTuple):
    """The bits of one row's values. The hessian shares a word with a row counter of `count_bits` bits."""

    gradient_bits: int
    hessian_bits: int
    count_bits: int

    def compute_scales(self, max_gradient: float, max_hessian: float) -> GradientScales:
        """Return the largest scales at which these absolute values fit."""
        if not math.isfinite(max_gradient + max_hessian):
            raise ValueError(
                f"The loss's gradient overflowed: the largest is {max_gradient:g}, with hessian {max_hessian:g}. "
                "Reduce learning_rate, or rescale y and sample_weight."
            )
        return GradientScales(
            compute_fixed_point_scale(max_gradient, self.gradient_bits),
            compute_fixed_point_scale(max_hessian, self.hessian_bits),
        )

    def estimate_noise_gains(self, pairs: Ints) -> Floats:
        """Return each output's expected fixed-point gain from a random split.

        `pairs` holds the gradient pairs of a sample of rows, with shape (n_outputs, rows, 2).
        """
        shift = self.gradient_bits - _SQUARED_GRADIENT_BITS
        gradients = pairs[:, :, 1] >> shift
        hessians = pairs[:, :, 0] >> self.count_bits
        square_sums, hessian_sums = allreduce_sum(np.array([np.vecdot(gradients, gradients), hessians.sum(axis=1)]))
        return square_sums * 4.0**shift / np.maximum(hessian_sums, 1)


def choose_gradient_format(labels: LabelData) -> GradientFormat:
    """Give the hessian more bits if the weights span a wide range, at the cost of flushing histograms more often."""
    row_count = allreduce_sum(labels.n_rows)
    min_weight, max_weight = get_weight_range(labels.weights)
    weight_bits = math.ceil(math.log2(max_weight) - math.log2(min_weight))
    count_bits = min(row_count.bit_length(), _MAX_COUNT_BITS, (63 - weight_bits - _LIGHTEST_ROW_BITS) // 2)
    count_bits = max(_MIN_COUNT_BITS, count_bits)
    row_bits = compute_bits_per_row(row_count)
    return GradientFormat(row_bits, min(row_bits, 63 - 2 * count_bits), count_bits)


def get_weight_range(weights: Floats | None) -> tuple[float, float]:
    """Return the smallest and the largest positive weight of all workers."""
    if weights is None:
        return 1.0, 1.0
    return float(allreduce_min(weights.min(initial=np.inf, where=weights > 0))), float(allreduce_max(weights.max()))


def quantize_weights(weights: Floats | None) -> tuple[float, Ints]:
    """Return a unit, and each weight as an integer multiple of it. The array is empty if that is 0 or 1 for all."""
    min_weight, max_weight = get_weight_range(weights)
    if weights is None or min_weight == max_weight:
        return max_weight, np.empty(0, np.int64)
    unit = 1 / compute_fixed_point_scale(max_weight, compute_bits_per_row(allreduce_sum(len(weights))))
    return unit, np.ceil(weights / unit).astype(np.int64)  # round up, so that a positive weight never becomes 0


@inline
def weight_derivatives(
    neg_gradient: float, hessian: float, weight: float, is_sampled: bool, min_hessian_ratio: float
) -> tuple[float, float]:
    """Return one row's weighted negative gradient and hessian, which are 0 unless it `is_sampled`."""
    neg_gradient = select_value(is_sampled, neg_gradient * weight, 0.0)
    return neg_gradient, select_value(
        is_sampled, select_max(abs(neg_gradient) * min_hessian_ratio, hessian * weight), 0.0
    )


@inline
def quantize_derivatives(
    neg_gradient: float, hessian: float, is_sampled: bool, gradient_scale: float, hessian_scale: float
) -> tuple[int, int]:
    """Return the results of `weight_derivatives` in fixed point. The hessian of a sampled row is at least 1."""
    fixed_hessian = round_to_int64(select_max(hessian * hessian_scale, 1.0 * is_sampled))
    return round_to_int64(neg_gradient * gradient_scale), fixed_hessian
