"""Quantiles and Huber locations of many segments at once, from sums alone.

The values may be on other workers or on a GPU, so these searches see them only through functions that return sums by
segment.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.simd import select_max, select_min
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.numerics.fixed_point import round_to_int64

RADIX_BITS = 8
RADIX = 1 << RADIX_BITS
HIGHEST_DIGIT_SHIFT = 64 - RADIX_BITS
_MAGNITUDE_MASK = 2**63 - 1
_HUBER_SUM_BITS = 50
_MAX_SCALE_EXPONENT = 1000
_MAX_HUBER_ITERATIONS = 30
_HUBER_TOLERANCE = 1e-10


class RadixSource(Protocol):
    def count_digits(self, selected_keys: Ints, shift: int) -> Floats2D:
        """Sum weights by segment and digit at `shift`, over values whose higher digits match their segment's key."""

    def find_next_values(self, values: Floats) -> Floats:
        """Return each segment's smallest value above its entry of `values`, or infinity."""


def convert_sort_keys(bits: Any) -> Any:
    """Convert the bits of floats to integers that sort in the same order. The function is its own inverse."""
    return bits ^ ((bits >> 63) & _MAGNITUDE_MASK)


def extract_digits(keys: Any, shift: int) -> Any:
    """Return the digit of sort keys at `shift`. The highest digit is signed, so it is biased by half the radix."""
    return ((keys >> shift) + (RADIX // 2 if shift == HIGHEST_DIGIT_SHIFT else 0)) & (RADIX - 1)


def select_quantiles_by_radix(source: RadixSource, segment_count: int, quantile: float) -> tuple[Floats, Floats]:
    """Return each segment's `quantile`, as `select_quantile` defines it, and its total weight."""
    segments = np.arange(segment_count)
    selected_keys = np.zeros(segment_count, np.int64)
    weights_before = np.zeros(segment_count)
    for shift in range(HIGHEST_DIGIT_SHIFT, -1, -RADIX_BITS):
        histograms = source.count_digits(selected_keys, shift)
        if shift == HIGHEST_DIGIT_SHIFT:
            total_weights = histograms.sum(axis=1, dtype=float)
            target_weights = total_weights * quantile
        cumulative_weights = weights_before[:, None] + histograms.cumsum(axis=1)
        digits = (cumulative_weights < target_weights[:, None]).sum(axis=1)
        weights_before = cumulative_weights[segments, digits] - histograms[segments, digits]
        selected_keys += (digits - extract_digits(0, shift)) << shift

    values = np.where(target_weights > 0, convert_sort_keys(selected_keys).view(float), 0.0)
    next_values = source.find_next_values(values)
    is_midpoint = (cumulative_weights[segments, digits] == target_weights) & (next_values < np.inf)
    return np.where(is_midpoint, values / 2 + next_values / 2, values) + 0.0, total_weights


@inline
def differentiate_huber_term(value: float, weight: float, location: float, delta: float) -> tuple[int, int]:
    """Return one value's negative gradient, in units of `delta`, and its hessian. `weight` is in fixed point."""
    residual = (value - location) / delta
    clipped_residual = select_max(select_min(residual, 1.0), -1.0)
    return round_to_int64(weight * clipped_residual), round_to_int64(weight * (abs(residual) <= 1))


def solve_huber_locations(
    sum_derivatives: Callable[[Floats, Floats], Floats2D], medians: Floats, total_weights: Floats, delta: float
) -> Floats:
    """Return the Huber M-estimate of each segment.

    `sum_derivatives(locations, scales)` returns the sums of `differentiate_huber_term` by segment, with each segment's
    weights multiplied by its scale. Newton's method starts from the median, which is within `delta` of the solution. A
    step that would leave the current bracket is replaced by bisection.
    """
    locations = medians
    lower_bounds = locations - delta
    upper_bounds = locations + delta
    # The scales are powers of two, so integer weights stay exact.
    scales = np.ldexp(1.0, np.minimum(_HUBER_SUM_BITS - np.frexp(total_weights)[1], _MAX_SCALE_EXPONENT))
    for _ in range(_MAX_HUBER_ITERATIONS):
        neg_gradients, hessians = sum_derivatives(locations, scales).T
        is_unconverged = np.abs(neg_gradients) > _HUBER_TOLERANCE * hessians
        if not is_unconverged.any():
            break
        lower_bounds = np.where(neg_gradients > 0, locations, lower_bounds)
        upper_bounds = np.where(neg_gradients > 0, upper_bounds, locations)
        steps = np.divide(neg_gradients, hessians, out=np.full(len(hessians), np.inf), where=hessians > 0)
        newton_locations = locations + delta * steps
        is_in_bracket = (lower_bounds < newton_locations) & (newton_locations < upper_bounds)
        midpoints = lower_bounds / 2 + upper_bounds / 2
        locations = np.where(is_unconverged, np.where(is_in_bracket, newton_locations, midpoints), locations)
    return locations
