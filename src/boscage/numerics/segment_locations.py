"""Location estimates that minimize the pinball or Huber loss in each segment of weighted values.

A segment is, for example, the residuals of one leaf. In a distributed fit, each worker holds a part of every segment.
The weights are positive and rounded by `round_weights_for_exact_sum`, so the results do not depend on the sharding.
"""

import numpy as np

from boscage.jit.decorators import task
from boscage.jit.structs import Floats, Floats2D, Ints, Struct
from boscage.numerics.fixed_point import round_for_exact_sum
from boscage.numerics.location_search import (
    HIGHEST_DIGIT_SHIFT,
    RADIX,
    RADIX_BITS,
    convert_sort_keys,
    differentiate_huber_term,
    extract_digits,
    select_quantiles_by_radix,
    solve_huber_locations,
)
from boscage.numerics.quantiles import select_quantile
from boscage.parallel.collective import allreduce_min, allreduce_sum, is_distributed
from boscage.parallel.thread_pool import ThreadPool
from boscage.utils.offsets import compute_segment_ids

_EMPTY_FLOATS = np.empty(0)


class SegmentedValues(Struct):
    """Weighted values that `offsets` divides into segments. Computing locations reorders each segment in place."""

    values: Floats
    weights: Floats
    offsets: Ints

    # The arguments and results of the tasks. The arrays are indexed by segment.
    quantile: float = 0.5
    huber_delta: float = 0.0
    locations: Floats = _EMPTY_FLOATS
    total_weights: Floats = _EMPTY_FLOATS
    scales: Floats = _EMPTY_FLOATS  # The fixed-point scales of the weights.
    huber_sums: Floats2D = _EMPTY_FLOATS[None]  # The negative gradient, in units of `huber_delta`, and the hessian.

    def compute_quantiles(self, quantile: float, pool: ThreadPool) -> Floats:
        """Return the weighted `quantile` of each segment, as `select_quantile` defines it."""
        segment_count = len(self.offsets) - 1
        if is_distributed():
            source = _DistributedRadixSource(self)
            locations, self.total_weights = select_quantiles_by_radix(source, segment_count, quantile)
            return locations
        self.quantile = quantile
        self.locations = np.zeros(segment_count)
        self.total_weights = np.zeros(segment_count)
        pool.run(_select_segment_quantile, self, segment_count)
        return self.locations + 0.0  # Adding zero converts -0.0 to 0.0.

    def compute_huber_locations(self, huber_delta: float, pool: ThreadPool) -> Floats:
        """Return the Huber M-estimate of each segment."""

        def sum_derivatives(locations: Floats, scales: Floats) -> Floats2D:
            self.locations, self.scales = locations, scales
            self.huber_sums = np.empty((len(locations), 2))
            pool.run(_sum_huber_derivatives, self, len(locations))
            return allreduce_sum(self.huber_sums)

        medians = self.compute_quantiles(0.5, pool)
        if not huber_delta:
            return medians
        self.huber_delta = huber_delta
        return solve_huber_locations(sum_derivatives, medians, self.total_weights, huber_delta)


class _DistributedRadixSource:
    """The `RadixSource` of all workers' values. It discards the values that no longer match, after each digit."""

    def __init__(self, segments: SegmentedValues) -> None:
        self._values = segments.values[: segments.offsets[-1]]
        self._segment_ids = compute_segment_ids(segments.offsets)
        keys = convert_sort_keys((self._values + 0.0).view(np.int64))
        self._candidates = keys, segments.weights[: len(keys)], self._segment_ids

    def count_digits(self, selected_keys: Ints, shift: int) -> Floats2D:
        keys, weights, segment_ids = self._candidates
        if shift < HIGHEST_DIGIT_SHIFT:
            is_match = (keys ^ selected_keys[segment_ids]) >> (shift + RADIX_BITS) == 0
            keys, weights, segment_ids = self._candidates = keys[is_match], weights[is_match], segment_ids[is_match]
        histograms = np.bincount(RADIX * segment_ids + extract_digits(keys, shift), weights, RADIX * len(selected_keys))
        return allreduce_sum(histograms.astype(np.float64, copy=False)).reshape(-1, RADIX)

    def find_next_values(self, values: Floats) -> Floats:
        next_values = np.full(len(values), np.inf)
        larger_values = np.where(self._values > values[self._segment_ids], self._values, np.inf)
        np.minimum.at(next_values, self._segment_ids, larger_values)
        return allreduce_min(next_values)


def create_single_segment(values: Floats, weights: Floats | None) -> SegmentedValues:
    """Return one segment that holds a copy of the values with positive weight."""
    weights = np.ones(len(values)) if weights is None else round_weights_for_exact_sum(weights)
    has_weight = weights > 0
    offsets = np.array([0, has_weight.sum()])
    return SegmentedValues(values=values[has_weight], weights=weights[has_weight], offsets=offsets)


def round_weights_for_exact_sum(weights: Floats) -> Floats:
    """Apply `round_for_exact_sum`, rounding up so that no positive weight becomes zero."""
    return round_for_exact_sum(weights, np.ceil)


@task
def _select_segment_quantile(state: SegmentedValues, segment: int, thread: int) -> None:
    """Write the total weight and the quantile of one segment. Both stay 0 if it has no weight."""
    values = state.values[state.offsets[segment] : state.offsets[segment + 1]]
    weights = state.weights[state.offsets[segment] :]
    total_weight = 0.0
    for index in range(len(values)):
        total_weight += weights[index]
    if total_weight:
        state.locations[segment] = select_quantile(values, weights[: len(values)], state.quantile)
        state.total_weights[segment] = total_weight


@task
def _sum_huber_derivatives(state: SegmentedValues, segment: int, thread: int) -> None:
    """Write one segment's row of `huber_sums`, evaluated at its current location."""
    values = state.values[state.offsets[segment] : state.offsets[segment + 1]]
    weights = state.weights[state.offsets[segment] :]
    location = state.locations[segment]
    huber_delta = state.huber_delta
    scale = state.scales[segment]
    neg_gradient = 0
    hessian = 0
    for index in range(len(values)):
        terms = differentiate_huber_term(values[index], weights[index] * scale, location, huber_delta)
        neg_gradient += terms[0]
        hessian += terms[1]
    state.huber_sums[segment, 0] = neg_gradient
    state.huber_sums[segment, 1] = hessian
