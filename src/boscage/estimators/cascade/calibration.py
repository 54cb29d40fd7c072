"""Select a cascade's thresholds on rows that no stage was trained on, and measure their effect.

A *miss* is a cleared positive, and a *false alarm* is a flagged negative. The *review load* is the fraction of the rows
that are neither cleared nor flagged. A bound is computed from *independent rows*: all rows of a class or, with groups,
one random row of that class from each group.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from boscage.data.splitting import RowSplitter
from boscage.estimators.cascade.score_keys import UNSCORED_KEY, convert_keys_to_scores, convert_scores_to_keys
from boscage.estimators.cascade.summary import CascadeSummary, Curve, StageSummary
from boscage.estimators.cascade.threshold_path import ThresholdPath, route_rows
from boscage.jit.structs import Bools, Floats, Int32s, Ints
from boscage.metrics.binomial import (
    compute_binomial_upper_bound,
    compute_max_errors,
    estimate_proportion,
    validate_trial_count,
)

DEFAULT_MISS_RATE = 0.05
_SUFFICIENT_EXPECTED_MISSES = 30  # beyond this, more positives barely tighten a bound
_CURVE_POINT_COUNT = 80


@dataclass(frozen=True)
class CalibrationTarget:
    """The requirement that the thresholds must meet. Exactly one of the first three fields is set."""

    max_miss_rate: float | None = None
    review_budget: float | None = None
    thresholds: Floats | None = None  # on the probability of the negative class, for each stage
    confidence: float = 0.95
    max_false_alarm_rate: float | None = None

    @property
    def parameter_name(self) -> str:
        """The name of the cascade's parameter that determines which rows are cleared."""
        if self.max_miss_rate is not None:
            return "max_miss_rate"
        return "review_budget" if self.review_budget is not None else "thresholds"

    @property
    def sufficient_positive_count(self) -> float:
        return _SUFFICIENT_EXPECTED_MISSES / (self.max_miss_rate or DEFAULT_MISS_RATE)

    def compute_threshold_keys(self) -> Ints:
        """Convert the fixed `thresholds` to keys of the positive class's probability."""
        assert self.thresholds is not None
        return convert_scores_to_keys(1 - self.thresholds)


class StageThresholds(NamedTuple):
    clear_below: Ints  # a key for each stage
    flag_above: int  # a key of the last stage; `UNSCORED_KEY` flags no row


@dataclass(frozen=True)
class CalibrationSet:
    """The score keys and labels of the calibration rows. It has no sample weights, which would invalidate the bound."""

    keys: Ints  # shape (rows, stages)
    is_positive: Bools
    groups: Int32s | None = None
    seed: int = 0

    def select_independent_rows(self, is_eligible: Bools) -> Ints:
        """Return the indices of all eligible rows or, with groups, of one random eligible row of each group."""
        rows = np.flatnonzero(is_eligible)
        if self.groups is None or not len(rows):
            return rows
        shuffled_rows = rows[RowSplitter(np.zeros(len(rows), np.int32), self.seed).compute_positions().argsort()]
        return shuffled_rows[np.unique(self.groups[shuffled_rows], return_index=True)[1]]

    def select_reference_keys(self) -> Ints:
        """Return the keys of the negatives that are independent of every positive, and so may determine the path."""
        if self.groups is None:
            return self.keys[~self.is_positive]
        return self.keys[np.bincount(self.groups, self.is_positive)[self.groups] == 0]

    def split_for_review_budget(self) -> tuple[Bools, Bools]:
        """Return masks of the rows that set a review budget's thresholds, and of those that then bound the miss rate.

        Without groups, all rows do both. With groups, each task gets half of the groups, because the other rows of a
        group carry information about its positive.
        """
        if self.groups is None:
            all_rows = np.ones(len(self.keys), bool)
            return all_rows, all_rows
        splitter = RowSplitter(self.is_positive.astype(np.int32), self.seed + 1, self.groups)
        is_budget_row = (splitter.compute_unit_positions() < 0.5)[splitter.row_units]
        return is_budget_row, ~is_budget_row


def format_unit_name(class_name: str, has_groups: bool) -> str:
    """Return the name of the independent units for an error message. `class_name` is "positives" or "negatives"."""
    return f"groups with {class_name}" if has_groups else class_name


def select_thresholds(
    calibration_set: CalibrationSet, path: ThresholdPath, target: CalibrationTarget
) -> tuple[StageThresholds, Ints]:
    """Return the thresholds that meet `target`, and the indices of the positives that bound their miss rate."""
    keys, is_positive = calibration_set.keys, calibration_set.is_positive
    flag_above = _select_flag_threshold(calibration_set, keys[:, -1], target)
    if target.max_miss_rate is not None:
        positive_rows = calibration_set.select_independent_rows(is_positive)
        unit_name = format_unit_name("positives", calibration_set.groups is not None)
        validate_trial_count(len(positive_rows), target.max_miss_rate, target.confidence, "max_miss_rate", unit_name)
        max_misses = compute_max_errors(len(positive_rows), target.max_miss_rate, target.confidence)
        sorted_rows = positive_rows[np.argsort(path.compute_positions(keys[positive_rows]))]
        clear_below = path.compute_thresholds(keys[sorted_rows[max_misses]])
    elif target.review_budget is not None:
        is_budget_row, is_bound_row = calibration_set.split_for_review_budget()
        positive_rows = calibration_set.select_independent_rows(is_positive & is_bound_row)
        clear_below = _select_budget_thresholds(keys[is_budget_row], path, target.review_budget, flag_above)
    else:
        positive_rows = calibration_set.select_independent_rows(is_positive)
        clear_below = target.compute_threshold_keys()
    if not len(positive_rows):
        raise ValueError("The calibration rows contain no positive, so the miss rate cannot be measured. Add data.")
    return StageThresholds(clear_below, flag_above), positive_rows


def _select_budget_thresholds(keys: Ints, path: ThresholdPath, review_budget: float, flag_above: int) -> Ints:
    """Return the earliest thresholds on `path` that send at most the fraction `review_budget` of `keys` to review."""
    unflagged_keys = keys[~_is_flagged(keys[:, -1], flag_above)]
    max_review_count = int(review_budget * len(keys) + 1e-9)  # the product may round to just below an integer
    min_cleared_count = len(unflagged_keys) - max_review_count
    if min_cleared_count <= 0:
        return path.breakpoints[0]
    last_cleared_row = np.argsort(path.compute_positions(unflagged_keys))[min_cleared_count - 1]
    thresholds = path.compute_thresholds(unflagged_keys[last_cleared_row], clears_row=True)
    _, is_cleared = route_rows(unflagged_keys, thresholds)
    review_count = np.count_nonzero(~is_cleared)
    if review_count > max_review_count:
        raise ValueError(
            f"review_budget={review_budget:g} cannot be met: {review_count / len(keys):.2%} of the rows get no score, "
            "and so always go to review. Increase review_budget, or use stages that can score these rows."
        )
    return thresholds


def _select_flag_threshold(calibration_set: CalibrationSet, stage_keys: Ints, target: CalibrationTarget) -> int:
    """Return the key above which one stage may flag rows within `max_false_alarm_rate`.

    This is the order statistic of the miss rate bound, taken from the top among the negatives. It ignores clearing,
    which can only remove false alarms.
    """
    rate = target.max_false_alarm_rate
    if rate is None:
        return UNSCORED_KEY
    is_eligible = ~calibration_set.is_positive
    if target.review_budget is not None:  # flagging shifts a budget's thresholds, so it must use the budget's rows
        is_eligible &= calibration_set.split_for_review_budget()[0]
    negative_keys = stage_keys[calibration_set.select_independent_rows(is_eligible)]
    unit_name = format_unit_name("negatives", calibration_set.groups is not None)
    validate_trial_count(len(negative_keys), rate, target.confidence, "max_false_alarm_rate", unit_name)
    descending_keys = np.sort(np.where(negative_keys == UNSCORED_KEY, 0, negative_keys))[::-1]
    return int(descending_keys[compute_max_errors(len(negative_keys), rate, target.confidence)])


def calibrate_thresholds(
    calibration_set: CalibrationSet,
    path: ThresholdPath,
    target: CalibrationTarget,
    stage_costs: dict[str, float | None],
    pos_label: Any,
) -> tuple[StageThresholds, CascadeSummary]:
    """Select the thresholds and summarize their effect. `stage_costs` maps each stage's name to its cost, in order."""
    thresholds, positive_rows = select_thresholds(calibration_set, path, target)
    keys, groups = calibration_set.keys, calibration_set.groups
    confidence = target.confidence
    stage_indices, is_cleared = route_rows(keys, thresholds.clear_below)
    exceeds_flag_threshold = _is_flagged(keys[:, -1], thresholds.flag_above)
    is_flagged = exceeds_flag_threshold & ~is_cleared
    is_unscored = (keys[:, -1] == UNSCORED_KEY) & ~is_cleared
    n_positives = len(positive_rows)
    n_missed = int(is_cleared[positive_rows].sum())

    # The curve's miss counts are log-spaced, and include the calibrated one.
    calibrated_miss_count = min(n_missed, n_positives - 1)
    log_spaced_counts = np.geomspace(1, n_positives, _CURVE_POINT_COUNT).round() - 1
    miss_counts = np.unique(np.append(log_spaced_counts, calibrated_miss_count)).astype(np.int64)
    calibrated_point = np.searchsorted(miss_counts, calibrated_miss_count)
    single_stage_loads = []
    for stage_keys in keys.T:
        is_flagged_by_stage = _is_flagged(stage_keys, _select_flag_threshold(calibration_set, stage_keys, target))
        single_stage_loads.append(_compute_review_loads(stage_keys, is_flagged_by_stage, positive_rows, miss_counts))
    best_stage_index = int(np.argmin([loads[calibrated_point] for loads in single_stage_loads]))

    stages = []
    score_thresholds = convert_keys_to_scores(thresholds.clear_below)
    for stage_index, (name, cost) in enumerate(stage_costs.items()):
        stops_here = stage_indices == stage_index
        n_reached = int(np.count_nonzero(stage_indices >= stage_index))
        n_cleared = int(np.count_nonzero(stops_here & is_cleared))
        n_flagged = int(np.count_nonzero(stops_here & is_flagged))
        n_unscored = int(np.count_nonzero(stops_here & is_unscored))
        stages.append(
            StageSummary(
                name=name,
                threshold=float(score_thresholds[stage_index]),
                cost=cost,
                n_reached=n_reached,
                n_cleared=n_cleared,
                n_flagged=n_flagged,
                n_unscored=n_unscored,
                n_passed=n_reached - n_cleared - n_flagged - n_unscored,
                n_missed=int(np.count_nonzero(stops_here & is_cleared & calibration_set.is_positive)),
                pass_rate=1 - n_cleared / n_reached if n_reached else None,
                load_alone=single_stage_loads[stage_index][calibrated_point],
            )
        )
    curve = Curve(
        miss_rate=(miss_counts / n_positives).tolist(),
        miss_rate_bound=[compute_binomial_upper_bound(count, n_positives, confidence) for count in miss_counts],
        review_load=_compute_review_loads(
            path.compute_positions(keys), exceeds_flag_threshold, positive_rows, miss_counts
        ),
        load_alone=single_stage_loads[best_stage_index],
    )
    is_flagging_enabled = target.max_false_alarm_rate is not None
    total_cost = sum((stage.cost or 0) * stage.n_reached for stage in stages)
    return thresholds, CascadeSummary(
        goal=target.parameter_name,
        pos_label=pos_label,
        confidence=confidence,
        miss_rate_bound=target.max_miss_rate or compute_binomial_upper_bound(n_missed, n_positives, confidence),
        miss_rate=n_missed / n_positives,
        n_rows=len(keys),
        n_positives=n_positives,
        n_missed=n_missed,
        by_groups=groups is not None,
        review_load=estimate_proportion(~is_cleared & ~is_flagged, groups, confidence),
        flag_threshold=float(convert_keys_to_scores([thresholds.flag_above])[0]) if is_flagging_enabled else None,
        false_alarm_bound=target.max_false_alarm_rate,
        flagged=estimate_proportion(is_flagged, groups, confidence) if is_flagging_enabled else None,
        cost_per_row=total_cost / len(keys) if any(stage_costs.values()) else None,
        stages=stages,
        best_single=stages[best_stage_index].name,
        best_single_load=stages[best_stage_index].load_alone,
        curve=curve,
    )


def _is_flagged(stage_keys: Ints, flag_above: int) -> Bools:
    return (stage_keys > flag_above) & (stage_keys != UNSCORED_KEY)


def _compute_review_loads(positions: Ints, is_flagged: Bools, positive_rows: Ints, miss_counts: Ints) -> list[float]:
    """Return, for each k in `miss_counts`, the review load if all rows before the (k+1)-th positive are cleared."""
    unflagged_positions = np.sort(positions[~is_flagged])
    cleared_counts = np.searchsorted(unflagged_positions, np.sort(positions[positive_rows])[miss_counts])
    return ((len(unflagged_positions) - cleared_counts) / len(positions)).tolist()
