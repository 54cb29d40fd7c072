"""Turn out-of-fold predictions into each candidate's score and weight, and eliminate candidates that cannot help."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boscage.estimators.auto.member import MemberPart
from boscage.estimators.auto.portfolio import BASELINE_CANDIDATE
from boscage.estimators.meta.ensemble_selection import (
    SelectionScorer,
    compute_mean_loss,
    select_greedy_weights,
    shrink_toward_best,
)
from boscage.estimators.meta.folds import MemberDataset
from boscage.jit.structs import Floats
from boscage.metrics.base import PointwiseMetric

_SELECTION_ROUNDS = 25
_MIN_WEIGHT = 0.03  # a smaller weight does not justify a refit and its prediction time
_TRIAL_WEIGHT = 0.15
_MIN_RELATIVE_GAIN = 0.001


class FoldResult(NamedTuple):
    """The result of one candidate on one fold."""

    fold_model: MemberPart | None  # None if it is not kept
    test_predictions: Floats
    tuned_value: float
    train_row_count: int
    seconds: float


class EnsembleWeights(NamedTuple):
    scores: dict[str, float]  # the validation loss of each candidate that completed a fold
    weights: dict[str, float]  # for each active candidate that completed a fold
    loss: float  # the validation loss of the weighted ensemble


@dataclass(eq=False)
class ValidationResults:
    """The fold results so far. The active candidates are compared on the folds that all of them have completed."""

    metric: PointwiseMetric
    active_candidates: list[str]
    fold_results: dict[str, dict[int, FoldResult]] = field(default_factory=dict)  # by candidate, then by fold index
    _test_sets: list[tuple[NDArray[Any], Floats]] = field(default_factory=list)  # each fold's targets and weights

    def add_fold(self, test_data: MemberDataset) -> None:
        sample_weight = np.ones(len(test_data.targets)) if test_data.weights is None else test_data.weights
        self._test_sets.append((test_data.targets, sample_weight))

    def get_fold_results(self, name: str) -> list[FoldResult]:
        """Return the results of candidate `name` in fold order."""
        return [result for _, result in sorted(self.fold_results.get(name, {}).items())]

    def select_weights(self) -> EnsembleWeights:
        """Select weights greedily, shrink them toward the baseline, and set those below `_MIN_WEIGHT` to 0."""
        names, fold_indices = self._get_comparable_results()
        predictions = [self._concatenate_predictions(name, fold_indices) for name in names]
        targets, sample_weight = self._concatenate_test_sets(fold_indices)
        if len(names) > 1:
            weights = select_greedy_weights(predictions, targets, self.metric, sample_weight, _SELECTION_ROUNDS)
        else:
            weights = np.ones(1)
        if names[0] == BASELINE_CANDIDATE:
            weights = shrink_toward_best(weights, predictions, targets, self.metric, sample_weight, n_members=1)
        weights[weights < _MIN_WEIGHT] = 0
        weights /= weights.sum()

        scores = {name: self._compute_loss(name, fold_indices) for name in names}
        reference = names[0]
        for name in self.fold_results.keys() - names:
            # An eliminated candidate's folds may be easier or harder than the rest, so rescale by the reference's loss.
            completed_folds = sorted(self.fold_results[name].keys() & fold_indices)
            partial_loss = self._compute_loss(name, completed_folds)
            reference_partial_loss = self._compute_loss(reference, completed_folds)
            if reference_partial_loss:
                scores[name] = partial_loss * (scores[reference] / reference_partial_loss)
            else:
                scores[name] = partial_loss + scores[reference]
        ensemble_predictions = np.einsum("i,i...->...", weights, predictions)
        loss = compute_mean_loss(ensemble_predictions, targets, self.metric, sample_weight)
        return EnsembleWeights(scores, dict(zip(names, weights.tolist(), strict=True)), loss)

    def eliminate_candidates(self, keep_baseline: bool = True) -> None:
        """Deactivate the candidates that are unlikely to improve the greedily weighted ensemble.

        A candidate stays active if its weight exceeds `_TRIAL_WEIGHT / 2`, or if mixing it in at `_TRIAL_WEIGHT` gives
        a relative loss reduction that, plus one standard error, exceeds `_MIN_RELATIVE_GAIN`.
        """
        names, fold_indices = self._get_comparable_results()
        predictions = [self._concatenate_predictions(name, fold_indices) for name in names]
        targets, sample_weight = self._concatenate_test_sets(fold_indices)
        weights = select_greedy_weights(predictions, targets, self.metric, sample_weight, _SELECTION_ROUNDS)
        scorer = SelectionScorer(predictions, targets, self.metric, sample_weight)
        row_weights = scorer.normalized_weights

        ensemble_predictions = np.einsum("i,ij->j", weights, scorer.member_predictions)
        trial_predictions = ensemble_predictions + _TRIAL_WEIGHT * (scorer.member_predictions - ensemble_predictions)
        row_losses = scorer.compute_row_losses(ensemble_predictions)
        row_gains = row_losses - scorer.compute_row_losses(trial_predictions)
        row_gains /= (row_losses * row_weights).sum() or 1
        mean_gains = (row_gains * row_weights).sum(axis=1)
        standard_errors = np.sqrt(np.square((row_gains - mean_gains[:, None]) * row_weights).sum(axis=1))

        is_retained = (mean_gains + standard_errors > _MIN_RELATIVE_GAIN) | (weights > _TRIAL_WEIGHT / 2)
        retained_names = {names[index] for index in np.flatnonzero(is_retained)}
        if keep_baseline:
            retained_names.add(BASELINE_CANDIDATE)
        self.active_candidates = [name for name in self.active_candidates if name in retained_names]

    def _get_comparable_results(self) -> tuple[list[str], list[int]]:
        """Return the active candidates that have results, baseline first, and the folds that they all completed."""
        names = [name for name in self.active_candidates if name in self.fold_results]
        names.sort(key=lambda name: name != BASELINE_CANDIDATE)
        return names, sorted(set.intersection(*(set(self.fold_results[name]) for name in names)))

    def _concatenate_predictions(self, name: str, fold_indices: list[int]) -> Floats:
        return np.concatenate([self.fold_results[name][index].test_predictions for index in fold_indices])

    def _concatenate_test_sets(self, fold_indices: list[int]) -> tuple[NDArray[Any], Floats]:
        targets, sample_weights = zip(*(self._test_sets[index] for index in fold_indices), strict=True)
        return np.concatenate(targets), np.concatenate(sample_weights)

    def _compute_loss(self, name: str, fold_indices: list[int]) -> float:
        predictions = self._concatenate_predictions(name, fold_indices)
        targets, sample_weight = self._concatenate_test_sets(fold_indices)
        return compute_mean_loss(predictions, targets, self.metric, sample_weight)
