"""Compute 95% confidence intervals with a block jackknife.

The groups, or single rows, are assigned to blocks at random, and each block is left out in turn.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from boscage.data.labels import LabelData
from boscage.metrics.base import Metric

_MAX_BLOCKS = 30
_UPPER_PROBABILITY = 0.975
_NORMAL_QUANTILE = 1.959964  # at _UPPER_PROBABILITY
_MAX_LOG_MARGIN = 20
_ZERO_TOLERANCE = 1e-12


class Score(NamedTuple):
    """A metric's value, confidence interval and baseline value. The bounds are NaN if there are too few rows."""

    value: float
    low: float
    high: float
    baseline: float


def compute_jackknife_scores(
    metrics: dict[str, tuple[Metric, Any]], labels: LabelData, predictions: NDArray[Any], group_ids: NDArray[np.integer]
) -> dict[str, Score]:
    """Return the finite scores of `metrics`, which are (metric, baseline predictions) pairs. Group IDs count from 0."""
    statistics = [metric.create_statistic(labels, predictions) for metric, _ in metrics.values()]
    weights = labels.get_weights()
    n_groups = int(group_ids.max()) + 1
    n_blocks = min(n_groups, _MAX_BLOCKS)
    block_ids = (np.random.default_rng(0).permutation(n_groups) % n_blocks)[group_ids]
    scores = {}
    with np.errstate(all="ignore"):
        replicates = np.empty((n_blocks, len(metrics)))
        for block_id in range(n_blocks):
            replicate_weights = weights * (block_ids != block_id)
            replicates[block_id] = [statistic.compute(replicate_weights) for statistic in statistics]
        margins = stdtrit(n_blocks - 1, _UPPER_PROBABILITY) * np.sqrt((n_blocks - 1) * replicates.var(axis=0))
        for (name, (metric, baseline)), statistic, margin in zip(metrics.items(), statistics, margins, strict=True):
            value = float(statistic.compute(weights))
            if not math.isfinite(value):
                continue
            low, high = _compute_interval(value, float(margin), min(statistic.trial_count, n_groups))
            if statistic.is_skill_score:
                scores[name] = Score(1 - value, 1 - high, 1 - low, 0.0)
            else:
                baseline_value = metric.create_statistic(labels, baseline).compute(weights)
                scores[name] = Score(value, low, high, float(baseline_value))
    return scores


def _compute_interval(value: float, margin: float, trial_count: int) -> tuple[float, float]:
    """Convert a symmetric `margin` of error into an interval that stays within the metric's range.

    A loss, for which `trial_count` is 0, gets an interval that is symmetric on the log scale. A proportion gets the
    Wilson interval at the effective sample size that `margin` implies, or at `trial_count` if `margin` is 0.
    """
    if math.isnan(margin):
        return math.nan, math.nan
    if not trial_count:
        factor = math.exp(min(margin / value, _MAX_LOG_MARGIN)) if value else 1.0
        return value / factor, value * factor
    variance = max(value * (1 - value), 0.0)
    # This is z**2 / n in Wilson's formula.
    shrinkage = margin**2 / variance if min(margin, variance) > _ZERO_TOLERANCE else _NORMAL_QUANTILE**2 / trial_count
    center = value + shrinkage / 2
    half_width = math.sqrt(shrinkage * variance + shrinkage**2 / 4)
    low = (center - half_width) / (1 + shrinkage)
    high = (center + half_width) / (1 + shrinkage)
    return max(0.0, min(value, low)), min(1.0, max(value, high))
