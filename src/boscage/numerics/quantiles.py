"""Selection of a weighted quantile, and rearrangement of predicted quantiles that cross."""

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.structs import Floats, Floats2D


def rearrange_quantiles(predictions: Floats2D, quantiles: Floats) -> Floats2D:
    """Sort each row of `predictions` into the order of `quantiles`, which has one probability for each column.

    This never increases the pinball loss (Chernozhukov et al., 2010).
    """
    return np.sort(predictions, axis=1)[:, quantiles.argsort().argsort()]


@kernel
def select_quantile(values: Floats, weights: Floats, quantile: float) -> float:
    """Return the smallest value at which the cumulative weight reaches the fraction `quantile` of the total.

    If the cumulative weight equals that fraction exactly, return the midpoint between this value and the next, as for
    the conventional median. Quickselect takes linear time, and reorders both arrays.
    """
    target_weight = 0.0
    for weight in weights:
        target_weight += weight
    target_weight *= quantile
    start, stop = 0, len(values)
    weight_before = 0.0
    next_value = np.inf
    while True:
        first, middle, last = values[start], values[(start + stop) >> 1], values[stop - 1]
        pivot = max(min(first, middle), min(max(first, middle), last))  # The median of three.
        equal_start, weight_below = _partition_values(values, weights, start, stop, pivot)
        if weight_before + weight_below >= target_weight and equal_start > start:
            stop = equal_start
            next_value = pivot
            continue
        equal_stop, weight_equal = _partition_values(values, weights, equal_start, stop, np.nextafter(pivot, np.inf))
        weight_before += weight_below + weight_equal
        if weight_before < target_weight and equal_start < equal_stop < stop:
            start = equal_stop
            continue
        for index in range(equal_stop, stop):
            next_value = min(next_value, values[index])
        return pivot / 2 + next_value / 2 if weight_before == target_weight and next_value < np.inf else pivot


@inline
def _partition_values(values: Floats, weights: Floats, start: int, stop: int, pivot: float) -> tuple[int, float]:
    """Move the values below `pivot` to the front of `[start:stop]` without branching.

    Return the index at which they end, and their total weight.
    """
    boundary = start
    total_weight = 0.0
    for index in range(start, stop):
        value, weight = values[index], weights[index]
        values[index], weights[index] = values[boundary], weights[boundary]
        values[boundary], weights[boundary] = value, weight
        total_weight += weight * (value < pivot)
        boundary += value < pivot
    return boundary, total_weight
