"""Choose thresholds that divide sorted values into bins of about equal weight, and finer bins in both tails."""

from typing import NamedTuple

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.structs import Bools, Floats, Ints

# For a range of features: whether each is non-constant, the number of thresholds of each, and all the thresholds.
BinThresholds = tuple[Bools, Ints, Floats]

_MIN_ADAPTIVE_BINS = 3
# The fraction of the bins that a tail gets for each factor of e in the rank of a value. With 255 bins, each bin of a
# tail holds about 1.5 times as many values as the next one outward, and a tail has at most 15 bins.
_TAIL_BIN_FRACTION = 0.01


class BinLimit(NamedTuple):
    """The maximum number of bins of a feature, excluding the bin for missing values.

    With `has_adaptive_bin_count`, a feature gets at most `3 + max(2 * max_bins * f, sqrt(n))` bins, where f is the
    fraction of its weight outside its mode and n is its number of distinct values. Otherwise a bag-of-words table would
    have nearly one bin per stored entry.
    """

    max_bins: int
    has_adaptive_bin_count: bool = False


def compute_bin_thresholds(values: Floats, weights: Floats, offsets: Ints, limit: BinLimit) -> BinThresholds:
    """Return the thresholds of the features whose sorted values are the segments `offsets` of `values`.

    `values` and `weights` are overwritten.
    """
    is_partly_missing = np.isnan(values[offsets[:-1]]) != np.isnan(values[offsets[1:] - 1])
    threshold_counts = np.empty(len(offsets) - 1, np.int64)
    _compute_segment_thresholds(values, weights, offsets, *limit, threshold_counts)
    return is_partly_missing | (threshold_counts > 1), threshold_counts, values[: threshold_counts.sum()].copy()


@kernel
def _compute_segment_thresholds(
    values: Floats, weights: Floats, offsets: Ints, max_bins: int, has_adaptive_bin_count: bool, threshold_counts: Ints
) -> None:
    """Write the thresholds of all segments to the front of `values`, and their numbers to `threshold_counts`."""
    output_offset = 0
    for segment in range(len(threshold_counts)):
        segment_values = values[offsets[segment] : offsets[segment + 1]]
        segment_weights = weights[offsets[segment] : offsets[segment + 1]]
        distinct_count = _merge_duplicates(segment_values, segment_weights)
        bin_budget = max_bins
        if has_adaptive_bin_count:
            bin_budget = min(max_bins, _compute_bin_budget(segment_weights[:distinct_count], max_bins))
        _raise_tail_weights(segment_weights[:distinct_count], bin_budget)
        threshold_counts[segment] = _select_thresholds(
            segment_values[:distinct_count], segment_weights[:distinct_count], bin_budget, values[output_offset:]
        )
        output_offset += threshold_counts[segment]


@inline
def _compute_bin_budget(weights: Floats, max_bins: int) -> int:
    """Return the adaptive bin count (see `BinLimit`) of a feature whose distinct values have these `weights`."""
    total_weight = 0.0
    mode_weight = 0.0
    for weight in weights:
        total_weight += weight
        mode_weight = max(mode_weight, weight)
    non_mode_fraction = 1 - mode_weight / total_weight if total_weight else 0.0
    return _MIN_ADAPTIVE_BINS + int(max(2 * max_bins * non_mode_fraction, len(weights) ** 0.5))


@inline
def _merge_duplicates(values: Floats, weights: Floats) -> int:
    """Deduplicate the sorted `values` in place, summing their `weights` and dropping NaN. Return the new length."""
    last = -1
    for index in range(len(values)):
        value = values[index]
        if np.isnan(value):  # NaN is sorted last
            break
        if last >= 0 and value == values[last]:
            weights[last] += weights[index]
        else:
            last += 1
            values[last] = value
            weights[last] = weights[index]
    return last + 1


@inline
def _raise_tail_weights(weights: Floats, max_bins: int) -> None:
    """Raise the `weights` of the lowest and highest distinct values in place, so that bins shrink toward both ends.

    With bins of equal weight, the last bin of a long-tailed feature would span most of its range. The minimum weight is
    inversely proportional to a value's rank from the nearer end, so it is unaffected by the magnitude of outliers.
    """
    if len(weights) <= max_bins:
        return
    _, light_weight, light_bins = _find_heavy_cutoff(weights, max_bins)
    extreme_weight = _TAIL_BIN_FRACTION * max_bins * light_weight / light_bins
    for index in range(len(weights)):
        rank = min(index + 1, len(weights) - index)
        if weights[index] * rank < extreme_weight:
            weights[index] = extreme_weight / rank


@inline
def _select_thresholds(values: Floats, weights: Floats, max_bins: int, thresholds: Floats) -> int:
    """Write at most `max_bins` thresholds for the distinct `values`, and return their number.

    A *heavy* value, one with enough weight to fill a bin, gets a dedicated bin. The *light* values are divided evenly
    among the remaining bins.
    """
    heavy_cutoff, light_weight, light_bins = _find_heavy_cutoff(weights, max_bins)
    threshold_count = 0
    bin_weight = 0.0
    max_reserved_bins = light_bins // 2
    remaining_light_runs = 0  # runs of consecutive light values that have not started yet
    for index in range(len(values) - 1):
        remaining_light_runs += weights[index] >= heavy_cutoff > weights[index + 1]
    for index in range(len(values) - 1):
        weight = weights[index]
        next_weight = weights[index + 1]
        if weight < heavy_cutoff:
            bin_weight += weight
            if next_weight >= heavy_cutoff:
                is_full = light_bins > min(remaining_light_runs, 1)
            else:  # each later run of light values also needs a bin
                has_free_bin = light_bins > 1 + min(remaining_light_runs, max_reserved_bins)
                is_full = has_free_bin and (bin_weight + next_weight / 2) * light_bins >= light_weight
            if not is_full:
                continue
            light_bins -= 1
        else:
            remaining_light_runs -= next_weight < heavy_cutoff
        light_weight -= bin_weight
        bin_weight = 0.0
        midpoint = values[index] / 2 + values[index + 1] / 2  # halved first, so that the sum cannot overflow
        thresholds[threshold_count] = midpoint if values[index] <= midpoint < values[index + 1] else values[index]
        threshold_count += 1
    thresholds[threshold_count] = np.inf
    return threshold_count + 1


@inline
def _find_heavy_cutoff(weights: Floats, max_bins: int) -> tuple[float, float, int]:
    """Return the minimum weight of a heavy value, and the total weight and number of bins left for the light values.

    The cutoff is lowered to the mean weight of a light bin until no further value becomes heavy.
    """
    if len(weights) <= max_bins:
        return 0.0, 0.0, 0
    heavy_cutoff = np.inf
    previous = np.inf, 0.0, max_bins + 1
    while True:
        light_weight = 0.0
        light_bins = max_bins
        for weight in weights:
            light_weight += weight if weight < heavy_cutoff else 0.0
            light_bins -= weight >= heavy_cutoff
        if not 0 < light_bins < previous[2]:
            return previous
        previous = heavy_cutoff, light_weight, light_bins
        heavy_cutoff = light_weight / light_bins
