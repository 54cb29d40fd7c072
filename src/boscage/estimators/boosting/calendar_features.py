"""Compute the calendar features of a date column, and find those that would be a proxy for a trend.

Within one cycle, such as one year, the position in the cycle increases with the date. A tree can therefore fit a trend
with the day of the year, and then predicts last January's level for next January.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boscage.data.time_zones import to_local_time
from boscage.jit.structs import Bools, Floats, Floats2D, Ints
from boscage.numerics.row_sampling import sample_rows
from boscage.parallel.collective import allgather_values, get_global_row_indices, is_distributed

_SECONDS_PER_DAY = 86400
_MAX_TIMESTAMP_SECONDS = 1e15

_TREND_SAMPLE_ROWS = 2**14
_OUTLIER_IQR_FACTOR = 3  # dates further than this from the quartiles, such as 9999-12-31, do not count as history
_MAX_PROXY_CYCLES = 50  # with more cycles, the position in a cycle explains a negligible fraction of a trend
_MIN_SEASONAL_RATIO = 2  # of the seasonal variance to that of the trend. A single step in the target gives 1.
_MIN_TREND_SIGNIFICANCE = 3  # the variance of the trend, as a multiple of the variance of the mean target


class _Cycle(NamedTuple):
    days: float
    phase_count: int  # the intervals into which the trend test divides a cycle


_CYCLES = (_Cycle(1, 24), _Cycle(7, 7), _Cycle(365.25 / 12, 10), _Cycle(365.25, 12))  # by calendar feature
CALENDAR_FEATURE_COUNT = len(_CYCLES)


def compute_calendar_features(timestamps: Floats, time_zone: str | None) -> Floats2D:
    """Return the second of the day, and the day of the week, month and year, for seconds since 1970.

    The result has shape (n_rows, `CALENDAR_FEATURE_COUNT`), and is local to `time_zone`.
    """
    is_valid = np.abs(timestamps) < _MAX_TIMESTAMP_SECONDS
    float_days, seconds = np.divmod(to_local_time(np.where(is_valid, timestamps, 0.0), time_zone), _SECONDS_PER_DAY)
    days = float_days.astype(np.int64)
    if len(days) > 1 and np.ptp(days) + 1 < len(days):  # calendar arithmetic is slow, so do it once for each day
        first_day = days.min()
        day_features = _compute_day_features(np.arange(first_day, days.max() + 1)).take(days - first_day, axis=1)
    else:
        day_features = _compute_day_features(days)
    return np.where(is_valid, np.vstack([seconds, day_features]), np.nan).T


def compute_training_calendar_features(
    timestamps: Floats, time_zone: str | None, targets: Floats2D, weights: Floats
) -> Floats2D:
    """Return `compute_calendar_features`, with each proxy for a trend set to a constant, so that no model uses it.

    `targets` has shape (n_statistics, n_rows). This is a collective operation.
    """
    features = compute_calendar_features(timestamps, time_zone)
    features[:, _find_trend_proxies(timestamps, time_zone, targets, weights)] = 0
    return features


def _compute_day_features(days: Ints) -> NDArray[np.int64]:
    dates = days.view("datetime64[D]")
    day_of_week = (days + 3) % 7  # day 0 was a Thursday
    day_of_month = (dates - dates.astype("datetime64[M]")).view(np.int64)
    day_of_year = (dates - dates.astype("datetime64[Y]")).view(np.int64)
    return np.array([day_of_week, day_of_month, day_of_year])


def _find_trend_proxies(timestamps: Floats, time_zone: str | None, targets: Floats2D, weights: Floats) -> Bools:
    """Return a mask of the calendar features that are proxies for a trend, judging by a sample of the rows."""
    rows = sample_rows(len(timestamps), weights * (np.abs(timestamps) < _MAX_TIMESTAMP_SECONDS), _TREND_SAMPLE_ROWS)
    sample = np.vstack([timestamps[rows], weights[rows], targets[:, rows]])
    if is_distributed():
        order = np.concatenate(allgather_values(get_global_row_indices()[rows])).argsort()
        sample = np.hstack(allgather_values(sample))[:, order]
    if not sample.size:
        return np.ones(CALENDAR_FEATURE_COUNT, bool)
    lower_quartile, upper_quartile = np.quantile(sample[0], [0.25, 0.75])
    margin = _OUTLIER_IQR_FACTOR * (upper_quartile - lower_quartile) or np.inf
    is_inlier = (lower_quartile - margin <= sample[0]) & (sample[0] <= upper_quartile + margin)
    sample = np.ascontiguousarray(sample[:, is_inlier])
    days = to_local_time(sample[0], time_zone) / _SECONDS_PER_DAY
    return np.array([_is_trend_proxy(cycle, days - days.min(), sample[2:], sample[1]) for cycle in _CYCLES])


def _is_trend_proxy(cycle: _Cycle, elapsed_days: Floats, targets: Floats2D, weights: Floats) -> bool:
    """Return whether the position in `cycle` would mostly represent a trend of `targets`, not a recurring pattern.

    The growth per cycle is the mean difference between equal phases of consecutive cycles, in which a recurring pattern
    cancels. The pattern is what remains of the mean of each phase without that growth.
    """
    phase_count = cycle.phase_count
    intervals = (elapsed_days * (phase_count / cycle.days)).astype(np.int64)
    last_interval = int(intervals.max())
    if last_interval < phase_count - 1:  # less than one cycle, in which the feature adds nothing to the date
        return True
    cycle_count = max(last_interval // phase_count + 1, 2)
    if cycle_count > _MAX_PROXY_CYCLES:
        return False

    weights = weights / weights.sum()
    targets = targets - (targets * weights).sum(axis=1, keepdims=True)
    interval_weights = np.bincount(intervals, weights, cycle_count * phase_count)
    sums = np.array([np.bincount(intervals, values * weights, len(interval_weights)) for values in targets])
    if last_interval < phase_count:  # exactly one cycle: assume that the next one starts at the level at which it ends
        interval_weights[phase_count] = interval_weights[last_interval]
        sums[:, phase_count] = sums[:, last_interval]
    is_observed = interval_weights > 0
    means = sums / np.where(is_observed, interval_weights, 1)
    pair_weights = np.minimum(interval_weights[phase_count:], interval_weights[:-phase_count])
    if not pair_weights.any():  # no phase recurs
        return True
    growth = np.average(means[:, phase_count:] - means[:, :-phase_count], axis=1, weights=pair_weights)

    detrended_sums = sums - np.outer(growth, interval_weights * np.arange(len(interval_weights)) / phase_count)
    phase_weights = interval_weights.reshape(cycle_count, phase_count).sum(axis=0)
    phases = np.flatnonzero(phase_weights)
    pattern = detrended_sums.reshape(-1, cycle_count, phase_count).sum(axis=1)[:, phases] / phase_weights[phases]
    trend_variance = _sum_variances(np.outer(growth, phases / phase_count), phase_weights[phases])
    noise_variance = _sum_variances(targets, weights) * np.square(weights).sum()
    return (
        trend_variance > _MIN_TREND_SIGNIFICANCE * noise_variance
        and _sum_variances(pattern, phase_weights[phases]) < _MIN_SEASONAL_RATIO * trend_variance
    )


def _sum_variances(values: Floats2D, weights: Floats) -> float:
    """Return the sum of the weighted variances of the rows of `values`."""
    deviations = values - np.average(values, axis=1, weights=weights, keepdims=True)
    return float(np.average(np.square(deviations), axis=1, weights=weights).sum())
