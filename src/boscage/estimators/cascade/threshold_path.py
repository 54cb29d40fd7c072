"""Build and search the threshold path: a nested family of thresholds, fixed before any calibration positive is seen.

`keys` holds score keys in shape (rows, stages). A stage clears a row whose key is strictly below its threshold. The
path is a staircase through its `breakpoints`, which are threshold vectors that start at 0 and never decrease. Between
two breakpoints, the stages raise their thresholds one after another, and each such move is a *segment*. A row's
*position* is the last point of the path at which it is not cleared: a segment, and the row's key for the stage that
moves in that segment. Positions are integers, so the thresholds at a row's position clear exactly the rows at earlier
positions.

The shape of the path determines how the stages divide the work, but does not affect the miss rate bound. The bound
requires only that no calibration positive influences the path. The *reference negatives*, calibration negatives that
are independent of those positives, may influence it.

A row's *rank* is the fraction of the negatives that a model scores lower, encoded as a key. Unlike scores, ranks are
comparable between the fold models and the final model. The path is therefore planned in ranks, and the reference
negatives convert it to the final model's keys.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from boscage.estimators.cascade.score_keys import (
    CLEAR_ALL_KEY,
    UNSCORED_KEY,
    convert_keys_to_scores,
    convert_scores_to_keys,
)
from boscage.jit.structs import Bools, Floats, Ints

_BREAKPOINT_MISS_RATES = np.geomspace(1e-4, 1, 120)
_MISS_WEIGHT_GRID = (0.0, 0.05, 0.25, 1.0)
_EARLY_STAGES_MISS_WEIGHT = 0.25  # the default for all earlier stages together; the last stage has 1
_STAGE_COST_WEIGHT = 0.02  # the review load that is equivalent to running every stage on every row
# Penalties for allocations that give the earlier stages more of the misses than the default does, and for the rest.
_EARLIER_ALLOCATION_PENALTY = 0.5
_LATER_ALLOCATION_PENALTY = 0.05
# By default, an earlier stage gets no misses if it clears negatives barely faster than positives.
_MIN_AUC = 0.6
_MIN_LIFT = 4

MissWeights = tuple[float, ...]  # each stage's relative allocation of the misses


@dataclass(frozen=True, eq=False)
class ThresholdPath:
    breakpoints: Ints  # shape (breakpoints, stages)

    def compute_positions(self, keys: Ints) -> Ints:
        """Return integers that order the rows by position, with equal values for equal positions."""
        segments, segment_keys = self._locate_rows(keys)
        return segments * len(keys) + np.unique(segment_keys, return_inverse=True)[1]

    def compute_thresholds(self, row_keys: Ints, clears_row: bool = False) -> Ints:
        """Return the thresholds at one row's position or, with `clears_row`, immediately after it."""
        (segment,), (key,) = self._locate_rows(row_keys[None])
        breakpoint_index, stage_index = divmod(segment, len(row_keys))
        if breakpoint_index == len(self.breakpoints):  # no point of the path clears this row
            return self.breakpoints[-1]
        return np.r_[
            self.breakpoints[breakpoint_index, :stage_index],
            key + 1 if clears_row else key,
            self.breakpoints[breakpoint_index - 1, stage_index + 1 :],
        ]

    def _locate_rows(self, keys: Ints) -> tuple[Ints, Ints]:
        """Return the segment in which each row is first cleared, and its key for the stage that moves there."""
        n_stages = keys.shape[1]
        clearing_breakpoints = np.transpose(
            [np.searchsorted(self.breakpoints[:, stage], keys[:, stage], "right") for stage in range(n_stages)]
        )
        rows = np.arange(len(keys))
        stage_indices = clearing_breakpoints.argmin(axis=1)
        breakpoint_indices = clearing_breakpoints[rows, stage_indices]
        segment_keys = np.where(breakpoint_indices < len(self.breakpoints), keys[rows, stage_indices], UNSCORED_KEY)
        return breakpoint_indices * n_stages + stage_indices, segment_keys


def route_rows(keys: Ints, thresholds: Ints) -> tuple[Ints, Bools]:
    """Return the index of the stage at which each row stops, and whether that stage clears it."""
    is_cleared = keys < thresholds
    is_stopped = is_cleared | (keys == UNSCORED_KEY)
    is_stopped[:, -1] = True
    stage_indices = is_stopped.argmax(axis=1)
    return stage_indices, is_cleared[np.arange(len(keys)), stage_indices]


def compute_rank_keys(keys: Ints, is_negative: Bools) -> Ints:
    """Return each row's rank among the negatives, as a key. `keys` holds one stage's keys."""
    ranks = np.searchsorted(np.sort(keys[is_negative]), keys) / max(int(is_negative.sum()), 1)
    return np.where(keys == UNSCORED_KEY, UNSCORED_KEY, convert_scores_to_keys(ranks))


def build_path_from_folds(
    rank_keys: Ints, is_positive: Bools, reference_keys: Ints, stage_costs: Floats, miss_rate: float
) -> ThresholdPath:
    """Build a path from out-of-fold ranks, and convert it to keys with the reference negatives' `reference_keys`.

    One pass of coordinate descent allocates the misses among the stages. It minimizes the review load near `miss_rate`
    and, with a much smaller weight, the cost of running the stages.
    """
    n_stages = len(stage_costs)
    if n_stages == 1 or not len(reference_keys):
        return _create_last_stage_path(n_stages)
    positive_ranks = rank_keys[is_positive]
    positive_count = len(positive_ranks)

    def compute_breakpoint_ranks(miss_weights: MissWeights) -> list[Floats]:
        miss_rates = np.outer(miss_weights, _BREAKPOINT_MISS_RATES) / max(miss_weights)
        return [
            _interpolate_rank_thresholds(convert_keys_to_scores(stage_ranks), stage_miss_rates)
            for stage_ranks, stage_miss_rates in zip(positive_ranks.T, miss_rates, strict=True)
        ]

    @cache
    def estimate_cost(miss_weights: MissWeights) -> float:
        stage_ranks = compute_breakpoint_ranks(miss_weights)
        path = _create_path(
            [np.where(ranks < 1, convert_scores_to_keys(ranks), CLEAR_ALL_KEY) for ranks in stage_ranks]
        )
        sorted_positives = positive_ranks[np.argsort(path.compute_positions(positive_ranks))]
        total_cost = 0.0
        for rate in np.linspace(0.3, 1, 5) * miss_rate:  # the calibrated miss rate falls somewhere below the bound
            thresholds = path.compute_thresholds(sorted_positives[int(rate * positive_count)])
            stage_indices, is_cleared = route_rows(rank_keys, thresholds)
            review_load = 1 - is_cleared.mean()
            cost_per_row = stage_costs.cumsum()[stage_indices].mean()
            total_cost += review_load + _STAGE_COST_WEIGHT * cost_per_row / stage_costs.sum()
        return total_cost

    stage_aucs = convert_keys_to_scores(positive_ranks).mean(axis=0)
    early_weights = np.where(stage_aucs[:-1] > _MIN_AUC, _EARLY_STAGES_MISS_WEIGHT / (n_stages - 1), 0.0)
    default_weights = (*early_weights.tolist(), 1.0)

    def estimate_penalized_cost(miss_weights: MissWeights) -> float:
        """Penalize departures from the default weights, because the cost is estimated from few misses.

        Allocating too much to an early stage raises the review load, whereas allocating too little costs only time.
        """
        if miss_weights == default_weights:
            penalty = 0.0
        elif miss_weights[-1] / sum(miss_weights) < 1 / sum(default_weights):
            penalty = _EARLIER_ALLOCATION_PENALTY
        else:
            penalty = _LATER_ALLOCATION_PENALTY
        return estimate_cost(miss_weights) * (1 + penalty / math.sqrt(miss_rate * positive_count))

    best_weights = default_weights
    for stage in range(n_stages):
        alternatives = [(*best_weights[:stage], weight, *best_weights[stage + 1 :]) for weight in _MISS_WEIGHT_GRID]
        best_weights = min([best_weights, *filter(any, alternatives)], key=estimate_penalized_cost)
    sorted_reference_keys = np.sort(reference_keys, axis=0).T
    return _create_path(
        [
            _convert_ranks_to_thresholds(sorted_keys, ranks)
            for sorted_keys, ranks in zip(sorted_reference_keys, compute_breakpoint_ranks(best_weights), strict=True)
        ]
    )


def build_path_from_negatives(reference_keys: Ints, miss_rate: float) -> ThresholdPath:
    """Build a path for prefit stages, which have no out-of-fold ranks, from the reference negatives alone.

    At each breakpoint, the negatives that the last stage does not clear are a proxy for the positives: an earlier stage
    may clear only a small fraction of them.
    """
    negative_count, n_stages = reference_keys.shape
    if n_stages == 1 or not negative_count:
        return _create_last_stage_path(n_stages)
    hardest_first = reference_keys[np.argsort(reference_keys[:, -1])[::-1]]
    sorted_reference_keys = np.sort(reference_keys, axis=0).T
    passed_counts = np.unique(np.ceil(_BREAKPOINT_MISS_RATES * negative_count).astype(np.int64))[::-1]
    early_miss_rate = np.array([miss_rate * _EARLY_STAGES_MISS_WEIGHT / (n_stages - 1)])
    stage_thresholds = []
    for stage in range(n_stages - 1):
        sorted_keys = sorted_reference_keys[stage]
        ranks = np.searchsorted(sorted_keys, hardest_first[:, stage]) / negative_count
        breakpoint_ranks = np.concatenate(
            [_interpolate_rank_thresholds(ranks[:count], early_miss_rate) for count in (*passed_counts, 1)]
        )
        breakpoint_ranks = np.where(breakpoint_ranks > _MIN_LIFT * early_miss_rate, breakpoint_ranks, 0.0)
        stage_thresholds.append(_convert_ranks_to_thresholds(sorted_keys, breakpoint_ranks))
    stage_thresholds.append(np.append(hardest_first[passed_counts - 1, -1], CLEAR_ALL_KEY))
    return _create_path(stage_thresholds)


def _interpolate_rank_thresholds(positive_ranks: Floats, miss_rates: Floats) -> Floats:
    """Return the ranks below which the fractions `miss_rates` of new positives are expected to lie.

    Between two of `positive_ranks`, and below the lowest, the misses are assumed to grow linearly with the rank.
    """
    cumulative_fractions = np.linspace(0, 1, len(positive_ranks) + 2)
    return np.interp(miss_rates, cumulative_fractions, np.r_[0, np.sort(positive_ranks), 1])


def _convert_ranks_to_thresholds(sorted_reference_keys: Ints, ranks: Floats) -> Ints:
    """Return the reference negatives' key at each rank. Rank 0 clears no row, and rank 1 clears every scored row."""
    indices = (ranks * len(sorted_reference_keys)).astype(np.int64)
    return np.where(ranks > 0, np.append(sorted_reference_keys, CLEAR_ALL_KEY)[indices], 0)


def _create_last_stage_path(n_stages: int) -> ThresholdPath:
    """Return the path on which only the last stage clears rows."""
    return _create_path([np.array([CLEAR_ALL_KEY if stage == n_stages - 1 else 0]) for stage in range(n_stages)])


def _create_path(stage_thresholds: list[Ints]) -> ThresholdPath:
    """Return the path from 0 through each stage's thresholds, made non-decreasing and capped at `CLEAR_ALL_KEY`."""
    breakpoints = np.vstack([np.zeros(len(stage_thresholds), np.int64), np.transpose(stage_thresholds)])
    return ThresholdPath(np.maximum.accumulate(np.minimum(breakpoints, CLEAR_ALL_KEY)))
