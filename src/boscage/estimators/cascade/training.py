"""Run a cascade's fit up to calibration: hold out the calibration rows, fit the stages and build the threshold path.

Rows are held out in *units*. A unit is a group, a row with its copies, or else a row, and it is positive if any of its
rows is. The split depends on labels, groups and times, and on X only through its copies and its time order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boscage.data.splitting import RowSplitter
from boscage.estimators.cascade.calibration import CalibrationSet, CalibrationTarget, format_unit_name
from boscage.estimators.cascade.inference import StageRouter
from boscage.estimators.cascade.parameters import estimate_miss_rate, resolve_stage_costs
from boscage.estimators.cascade.score_keys import convert_scores_to_keys
from boscage.estimators.cascade.stage import Stage, convert_output_to_scores
from boscage.estimators.cascade.stage_inputs import StageBatch
from boscage.estimators.cascade.threshold_path import (
    ThresholdPath,
    build_path_from_folds,
    build_path_from_negatives,
    compute_rank_keys,
)
from boscage.estimators.meta.cross_fit import CrossFitSpec, run_cross_fit
from boscage.estimators.meta.folds import Fold, MemberDataset, make_folds
from boscage.estimators.meta.members import clone_with_encoded_class_weight, clone_with_seed, index_fit_parameter
from boscage.estimators.meta.outputs import select_response_method
from boscage.jit.structs import Bools, Ints
from boscage.metrics.binomial import compute_max_errors, compute_min_trials, validate_trial_count

_MIN_TRAINING_POSITIVES = 10
_FOLD_COUNT = 3
_MIN_REFERENCE_NEGATIVES = 200
# With train_on="passed":
_FILTERED_POSITIVE_FRACTION = 0.01  # a stage may withhold this fraction of the positives from later stages
_MIN_PASSED_NEGATIVE_FRACTION = 0.05


def split_calibration_rows(
    data: MemberDataset,
    positive_index: int,
    target: CalibrationTarget,
    calibration_fraction: float | None,
    seed: int,
) -> tuple[Ints, Ints]:
    """Return the indices of the training rows and of the calibration rows. A row of weight 0 is in neither.

    If `calibration_fraction` is None, the number of positive units determines how many are held out.
    """
    row_count = len(data.targets)
    rows = np.arange(row_count) if data.weights is None else np.flatnonzero(data.weights)
    is_positive = data.targets[rows] == positive_index
    groups, times = (index_fit_parameter(values, rows, row_count) for values in (data.split_groups, data.times))
    splitter = RowSplitter(is_positive.astype(np.int32), seed, groups, times)
    is_positive_unit = np.bincount(splitter.row_units, is_positive) > 0
    unit_positions = splitter.compute_unit_positions()
    positive_count = int(is_positive_unit.sum())
    unit_name = format_unit_name("positives", data.groups is not None)
    if data.copy_groups is not None:
        unit_name = f"distinct {unit_name}"

    if calibration_fraction is None:
        calibration_count = _choose_calibration_positive_count(positive_count, target)
        boundary = np.sort(unit_positions[is_positive_unit])[calibration_count - 1] if calibration_count else -np.inf
        explanation = f" (of {positive_count:,} in y, because the stages need {_MIN_TRAINING_POSITIVES} for training)"
    else:
        boundary = calibration_fraction + 1e-12
        explanation = f" (of {positive_count:,} in y, at calibration_fraction={calibration_fraction:g})"
    is_held_out_unit = unit_positions <= boundary
    if target.max_miss_rate is not None:
        trial_count = int(np.count_nonzero(is_held_out_unit & is_positive_unit))
        validate_trial_count(
            trial_count, target.max_miss_rate, target.confidence, "max_miss_rate", unit_name, explanation
        )
    is_held_out = is_held_out_unit[splitter.row_units]
    if not (is_held_out.any() and len(np.unique(is_positive[~is_held_out])) == 2):
        # scikit-learn's estimator checks match "1 sample".
        raise ValueError(
            f"With {positive_count:,} {unit_name} in {len(rows):,} samples, the calibration split leaves the "
            "training or calibration rows without both classes. Add data, or change calibration_fraction."
        )
    return rows[~is_held_out], rows[is_held_out]


def drop_copies(batch: StageBatch, data: MemberDataset) -> tuple[StageBatch, MemberDataset]:
    """Return the calibration rows without the copies of earlier rows, which are no further evidence for a bound."""
    if data.copy_groups is None:
        return batch, data
    rows = np.sort(np.unique(2 * data.copy_groups.astype(np.int64) + data.targets, return_index=True)[1])
    return batch.select_rows(rows), data.select_rows(rows)


def _choose_calibration_positive_count(positive_count: int, target: CalibrationTarget) -> int:
    """Return half of few positives and a fifth of many, because both training and calibration benefit from them."""
    count = int(min(positive_count / 2, max(positive_count / 5, target.sufficient_positive_count)))
    if target.max_miss_rate is None:
        return count
    # The allowed number of misses is a step function: at a rate of 5% and 95% confidence, it is 0 from 59 to 92
    # positives. Hold out the smallest count of the step, and leave the rest for training.
    max_misses = max(compute_max_errors(count, target.max_miss_rate, target.confidence), 0)
    min_count = compute_min_trials(target.max_miss_rate, target.confidence, max_misses)
    return max(min(min_count, positive_count - _MIN_TRAINING_POSITIVES), 0)


class UncalibratedCascade(NamedTuple):
    estimators: list[Any]
    calibration_set: CalibrationSet
    threshold_path: ThresholdPath


def score_prefit_stages(
    stages: Sequence[Stage],
    batch: StageBatch,
    data: MemberDataset,
    positive_index: int,
    target: CalibrationTarget,
    seed: int,
) -> UncalibratedCascade:
    """Score all rows as calibration rows with stages that are already fitted, and build the path from the negatives."""
    estimators = [stage.estimator for stage in stages]
    keys = StageRouter(stages, estimators, positive_index, seed).compute_keys(batch, reject_training_rows=True)
    calibration_set = CalibrationSet(keys, data.targets == positive_index, data.groups, seed)
    path = build_path_from_negatives(calibration_set.select_reference_keys(), estimate_miss_rate(target))
    return UncalibratedCascade(estimators, calibration_set, path)


@dataclass(frozen=True)
class StageTrainer:
    """The training rows, and the settings with which the stages are fitted on them."""

    batch: StageBatch
    data: MemberDataset  # `data.X` is unused, because each stage selects its columns from `batch`
    positive_index: int
    target: CalibrationTarget
    trains_on_passed: bool
    n_jobs: int | None
    seed: int

    def fit(
        self,
        stages: Sequence[Stage],
        classes: NDArray[Any],
        calibration_batch: StageBatch,
        calibration_data: MemberDataset,
    ) -> UncalibratedCascade:
        """Fit the stages, score `calibration_batch`, whose labels are in `calibration_data`, and build the path."""
        folds = self._create_folds() if len(stages) > 1 else []
        estimators, rank_keys = self._fit_stages(stages, classes, folds)
        router = StageRouter(stages, estimators, self.positive_index, self.seed)
        calibration_set = CalibrationSet(
            router.compute_keys(calibration_batch),
            calibration_data.targets == self.positive_index,
            calibration_data.groups,
            self.seed,
        )
        is_positive = self.data.targets == self.positive_index
        reference_keys = calibration_set.select_reference_keys()
        if folds and calibration_set.groups is not None and len(reference_keys) < _MIN_REFERENCE_NEGATIVES:
            # Nearly every calibration group has a positive, so use the training negatives instead.
            reference_keys = router.compute_keys(self.batch)[~is_positive]
        if folds:
            tested_rows = np.sort(np.concatenate([fold.test for fold in folds]))
            rank_keys = rank_keys[tested_rows]
            is_positive = is_positive[tested_rows]
        miss_rate = estimate_miss_rate(self.target, rank_keys[:, -1], is_positive)
        path = build_path_from_folds(rank_keys, is_positive, reference_keys, resolve_stage_costs(stages), miss_rate)
        return UncalibratedCascade(estimators, calibration_set, path)

    def _create_folds(self) -> list[Fold]:
        """Return as few folds as test enough units of each class for the path; all of them with `trains_on_passed`."""
        data = self.data
        folds = make_folds(_FOLD_COUNT, None, data.targets, True, data.split_groups, self.seed)
        if self.trains_on_passed:
            return folds
        unit_indices = np.arange(len(data.targets)) if data.split_groups is None else data.split_groups
        minority_count = min(np.count_nonzero(np.bincount(unit_indices[data.targets == code])) for code in (0, 1))
        return folds[: math.ceil(len(folds) * self.target.sufficient_positive_count / minority_count)]

    def _fit_stages(self, stages: Sequence[Stage], classes: NDArray[Any], folds: list[Fold]) -> tuple[list[Any], Ints]:
        """Return the fitted estimators, and out-of-fold rank keys of shape (rows, stages); 0 for an untested row."""
        estimators = []
        rank_keys = np.zeros((self.batch.n_rows, len(stages)), np.int64)
        row_hashes = self.batch.compute_hashes(self.seed)
        is_passed = np.ones(self.batch.n_rows, bool)
        for stage_index, stage in enumerate(stages):
            base_estimator = clone_with_encoded_class_weight(stage.estimator, classes)
            method = select_response_method(base_estimator)
            spec = CrossFitSpec(
                stage.name,
                clone_with_seed(base_estimator, self.seed + len(stages) - stage_index, keep_existing_seeds=True),
                replace(self.data, X=self.batch.select_stage_input(stage_index)),
                # Rows that were filtered out are not trained on, but are still scored.
                [Fold(train_rows[is_passed[train_rows]], test_rows) for train_rows, test_rows in folds],
                method,
                allows_nan=True,
                train_rows=None if is_passed.all() else np.flatnonzero(is_passed),
            )
            if folds:
                spec = spec.with_coarser_steps()
            estimator, out_of_fold_output = run_cross_fit([spec], self.n_jobs)[stage.name]
            estimators.append(estimator)
            if out_of_fold_output is None:
                continue
            scores = convert_output_to_scores(out_of_fold_output, method, self.positive_index)
            keys = convert_scores_to_keys(scores) | row_hashes
            for _, test_rows in folds:
                is_negative = self.data.targets[test_rows] != self.positive_index
                rank_keys[test_rows, stage_index] = compute_rank_keys(keys[test_rows], is_negative)
            if self.trains_on_passed and stage_index + 1 < len(stages):
                is_passed &= self._select_passed_rows(stage_index, keys, is_passed)
        return estimators, rank_keys

    def _select_passed_rows(self, stage_index: int, keys: Ints, has_reached: Bools) -> Bools:
        """Return a mask of the rows that a stage passes on to the training of the next.

        `keys` are out of fold, because a stage fits its training rows so well that it would pass almost no negative.
        However accurate the stage is, the next one keeps the hardest negatives and at least half of the positives.
        """
        is_positive = self.data.targets == self.positive_index
        is_negative = ~is_positive

        def compute_key_quantile(row_mask: Bools, quantile: float) -> int:
            return int(np.quantile(keys[row_mask & has_reached], quantile, method="lower"))

        if self.target.thresholds is None:
            threshold = compute_key_quantile(is_positive, _FILTERED_POSITIVE_FRACTION)
        else:
            threshold = min(self.target.compute_threshold_keys()[stage_index], compute_key_quantile(is_positive, 0.5))
        min_negatives = max(
            _MIN_PASSED_NEGATIVE_FRACTION * np.count_nonzero(is_negative), np.count_nonzero(is_positive)
        )
        max_filtered_fraction = max(1 - min_negatives / (has_reached & is_negative).sum(), 0)
        return keys >= min(threshold, compute_key_quantile(is_negative, max_filtered_fraction))
