"""Measure how a fitted ensemble's members differ, what each contributes, and how the error falls as they are added.

`model` is a fitted ensemble, or a dict or list of fitted models, which are weighted equally. `X` should be held-out
rows. Members are combined with the ensemble's weights. A stacking ensemble has none, so greedy selection on `X` and `y`
chooses them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from boscage.diagnostics.ensemble_view import EnsembleView, create_ensemble_view, get_classes, unwrap_model
from boscage.diagnostics.ground_truth import GroundTruth
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.offset_arguments import copy_with_zero_offset
from boscage.jit.structs import Floats, Floats2D

_SIGNIFICANT_DECIMALS = 12  # later decimals of a sum of probabilities are rounding error


def diversity(model: Any, X: Any, y: Any, sample_weight: Any = None) -> pl.DataFrame:
    """Return one row per pair of members, with the columns `first`, `second`, `error_correlation` and `disagreement`.

    An error is a residual or, for classifiers, the probability assigned to the wrong classes. The correlation is null
    if a member's error is constant. `disagreement` is the fraction of rows with different predicted labels or, for
    regressors, the root mean squared difference of the predictions.
    """
    view = create_ensemble_view(model, X)
    ground_truth = GroundTruth.from_data(X, y, view.classes, sample_weight)
    row_weights = np.ones(len(ground_truth.targets)) if ground_truth.weights is None else ground_truth.weights
    row_weights = row_weights / row_weights.sum()
    errors = np.empty((len(view.member_names), len(row_weights)))
    labels = np.zeros(errors.shape, np.min_scalar_type(ground_truth.n_classes))
    for index, predictions in enumerate(view.iterate_member_predictions()):
        errors[index] = ground_truth.compute_residuals(predictions)
        if ground_truth.n_classes:
            labels[index] = predictions.argmax(axis=1)
    if ground_truth.n_classes:
        disagreements = _compute_label_disagreements(labels, row_weights)
    else:
        disagreements = _compute_rms_distances(errors, row_weights)

    errors -= errors[:, row_weights.argmax(), None].copy()  # a constant error becomes exactly 0
    errors -= (errors @ row_weights)[:, None]
    covariances = (errors * row_weights) @ errors.T
    standard_deviations = np.sqrt(np.diag(covariances))
    standard_deviations[standard_deviations == 0] = np.nan
    correlations = np.clip(covariances / standard_deviations / standard_deviations[:, None], -1, 1)
    pair_indices = np.triu_indices(len(errors), 1)
    names = pl.Series(view.member_names)
    return pl.DataFrame(
        {
            "first": names.gather(pair_indices[0]),
            "second": names.gather(pair_indices[1]),
            "error_correlation": correlations[pair_indices],
            "disagreement": disagreements[pair_indices],
        },
        nan_to_null=True,
    )


def contributions(model: Any, X: Any, y: Any, sample_weight: Any = None, *, loss: str | None = None) -> pl.DataFrame:
    """Return one row per `member`: its `weight`, its loss `alone`, the ensemble's loss `without` it, and `adds`.

    `adds` is `without` minus the loss of the full ensemble, so it is negative for a member that increases the loss.
    `loss` defaults to "brier" for classifiers and "squared_error" for regressors.
    """
    view = create_ensemble_view(model, X)
    ground_truth = GroundTruth.from_data(X, y, view.classes, sample_weight)
    loss = ground_truth.resolve_loss(loss, "brier")
    member_losses = []
    ablation_losses: list[float | None] = []
    if view.weights is None:
        member_predictions = list(view.iterate_member_predictions())
        weights = ground_truth.select_member_weights(member_predictions, loss)
        ensemble_loss = ground_truth.compute_loss(np.average(member_predictions, axis=0, weights=weights), loss)
        for index, predictions in enumerate(member_predictions):
            member_losses.append(ground_truth.compute_loss(predictions, loss))
            remaining = member_predictions[:index] + member_predictions[index + 1 :]
            if remaining:
                ablated = _average_with_greedy_weights(remaining, ground_truth, loss)
                ablation_losses.append(ground_truth.compute_loss(ablated, loss))
            else:
                ablation_losses.append(None)
    else:
        weights = view.weights / view.weights.sum()
        ensemble_predictions = sum(map(np.multiply, weights, view.iterate_member_predictions()), np.zeros(()))
        ensemble_loss = ground_truth.compute_loss(_round_probabilities(ensemble_predictions), loss)
        # Predict a second time, because the predictions of all trees of a forest may not fit in memory.
        for weight, predictions in zip(weights, view.iterate_member_predictions(), strict=True):
            member_losses.append(ground_truth.compute_loss(predictions, loss))
            if weight < 1:
                ablated = _round_probabilities((ensemble_predictions - weight * predictions) / (1 - weight))
                ablation_losses.append(ground_truth.compute_loss(ablated, loss))
            else:
                ablation_losses.append(None)
    table = pl.DataFrame(
        {
            "member": view.member_names,
            "loss": loss,
            "weight": weights,
            "alone": member_losses,
            "without": pl.Series(ablation_losses, dtype=pl.Float64),
        }
    )
    return table.with_columns(adds=pl.col("without") - ensemble_loss)


def error_by_members(model: Any, X: Any, y: Any, sample_weight: Any = None, *, loss: str | None = None) -> pl.DataFrame:
    """Return the `error` of the first `n_members` members, or boosting rounds, for every value of `n_members`.

    `loss` defaults to "zero_one" for classifiers and "squared_error" for regressors.
    """
    estimator, estimator_input = unwrap_model(model, X)
    has_staged_predictions = get_capabilities(estimator).has_staged_predictions
    view = None if has_staged_predictions else create_ensemble_view(estimator, estimator_input)
    classes = view.classes if view else get_classes(estimator)
    ground_truth = GroundTruth.from_data(X, y, classes, sample_weight)
    loss = ground_truth.resolve_loss(loss, "zero_one")
    if view:
        stages = _iterate_staged_predictions(view, ground_truth, loss)
    elif len(classes):
        stages = estimator.staged_predict_proba(estimator_input)
    else:
        stages = copy_with_zero_offset(estimator).staged_predict(estimator_input)
    errors = [None if predictions is None else ground_truth.compute_loss(predictions, loss) for predictions in stages]
    return pl.DataFrame(
        {"n_members": range(1, len(errors) + 1), "loss": loss, "error": pl.Series(errors, dtype=pl.Float64)}
    )


def _iterate_staged_predictions(view: EnsembleView, ground_truth: GroundTruth, loss: str) -> Iterator[Floats | None]:
    """Yield the predictions of each prefix of the members, or None for a prefix whose total weight is 0."""
    if view.weights is None:
        member_predictions = list(view.iterate_member_predictions())
        for member_count in range(1, len(member_predictions) + 1):
            yield _average_with_greedy_weights(member_predictions[:member_count], ground_truth, loss)
        return
    weighted_sum = np.zeros(())
    for weight, cumulative_weight, predictions in zip(
        view.weights, view.weights.cumsum(), view.iterate_member_predictions(), strict=True
    ):
        weighted_sum = weighted_sum + weight * predictions
        yield weighted_sum / cumulative_weight if cumulative_weight else None


def _average_with_greedy_weights(member_predictions: list[Floats], ground_truth: GroundTruth, loss: str) -> Floats:
    return np.average(member_predictions, axis=0, weights=ground_truth.select_member_weights(member_predictions, loss))


def _round_probabilities(predictions: Floats) -> Floats:
    """Round class probabilities, so that rounding error cannot break a tie. Regression predictions are unchanged."""
    return predictions.round(_SIGNIFICANT_DECIMALS) if predictions.ndim == 2 else predictions


def _compute_label_disagreements(labels: NDArray[Any], row_weights: Floats) -> Floats2D:
    """Return the weighted fraction of rows on which each pair of members differs. `labels` is (n_members, n_rows)."""
    agreements = np.zeros((len(labels), len(labels)))
    for label in np.unique(labels):
        row_mask = (labels == label).any(axis=0)
        indicators = (labels[:, row_mask] == label).astype(np.float64)
        agreements += (indicators * row_weights[row_mask]) @ indicators.T
    return np.maximum(1 - agreements, 0).round(_SIGNIFICANT_DECIMALS)


def _compute_rms_distances(errors: Floats2D, row_weights: Floats) -> Floats2D:
    """Return the root mean squared difference of each pair of members. `errors` is (n_members, n_rows)."""
    centered = errors - errors.mean(axis=0)  # the common component would cause catastrophic cancellation
    gram_matrix = (centered * row_weights) @ centered.T
    squared_norms = np.diag(gram_matrix)
    return np.sqrt(np.maximum(squared_norms + squared_norms[:, None] - 2 * gram_matrix, 0))
