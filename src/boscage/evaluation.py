"""Score a fitted model on labelled rows, with a 95% confidence interval and a baseline for each metric.

The *baseline* is the best constant prediction: the class frequencies, mean, median or quantile of these rows. For a
cascade it sends every row to review.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import count_rows
from boscage.data.labels import LabelData
from boscage.data.targets import encode_groups, encode_known_labels, validate_numeric_target, validate_sample_weight
from boscage.estimators.boosting.training_data import read_offsets
from boscage.estimators.capabilities import PredictionTask, get_capabilities
from boscage.estimators.offset_arguments import select_offset_arguments
from boscage.jit.structs import Floats
from boscage.metrics.aggregate import AveragePrecision, DecisionRate, R2Score, RocAuc, RootMeanSquaredError
from boscage.metrics.base import METRICS, Metric
from boscage.metrics.intervals import Score as Score
from boscage.metrics.intervals import compute_jackknife_scores
from boscage.metrics.losses import AbsoluteError, PinballLoss, TweedieDeviance
from boscage.objectives.links import LOG_LINK

METRIC_DISPLAY_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "deviance": "mean deviance",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "R2",
    "pinball_loss": "pinball loss",
    "miss_rate": "miss rate",
    "review_load": "review load",
    "false_alarm_rate": "false alarm rate",
}

_POSITIVE_LABELS = ("1", "1.0", "true", "y", "yes", "positive")
_MIN_WARNING_OVERLAP = 0.1
_MIN_FULL_OVERLAP = 0.9


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of a model, with the targets, predictions and row weights from which they were computed."""

    scores: dict[str, Score]  # keyed like METRIC_DISPLAY_NAMES; a metric that is undefined on these rows is absent
    targets: NDArray[Any]  # regression targets, or indices into `classes_`
    predictions: NDArray[Any]  # regression predictions, class probabilities, or a cascade's decisions
    weights: Floats
    positive_class_index: int | None  # a cascade's `pos_label_`, or for two classes `select_positive_class`
    training_row_fraction: float | None  # an estimate; None if it was not requested or is not available
    stage_names: NDArray[Any] | None = None  # the name of the stage that made each of a cascade's decisions

    @property
    def n_rows(self) -> int:
        return len(self.targets)

    @property
    def caution(self) -> str | None:
        """A warning for the user if the model was trained on these rows, or else None."""
        overlap = self.training_row_fraction or 0
        if overlap < _MIN_WARNING_OVERLAP:
            return None
        if overlap >= _MIN_FULL_OVERLAP:
            finding = "These are the training rows"
        else:
            finding = f"About {overlap:.0%} of these are training rows"
        return f"{finding}, so the scores are better than new rows will get."


def evaluate(
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    offset: Any = None,
    exposure: Any = None,
    may_be_training_rows: bool = True,
) -> Evaluation:
    """Score a single-target Boscage model. The intervals treat rows with the same value of `groups` as dependent.

    `offset` and `exposure` are required if the model was fitted with them.
    """
    n_rows = count_rows(X)
    if not n_rows:
        raise ValueError("X has no rows to score.")
    weights = validate_sample_weight(sample_weight, n_rows)
    weights = np.ones(n_rows) if weights is None else weights
    capabilities = get_capabilities(model)
    if capabilities.target_count > 1:
        raise ValueError("The model predicts several targets, and only one can be scored.")
    classes = capabilities.classes
    offset_arguments = select_offset_arguments(capabilities.offset_arguments, offset, exposure)
    if offset_arguments and not capabilities.accepts_offsets:
        raise ValueError(f"{type(model).__name__} takes no {' or '.join(offset_arguments)}.")

    targets: NDArray[Any]
    positive_index = None
    stage_names = None
    if capabilities.task is PredictionTask.REGRESSION:
        targets = validate_numeric_target(y, n_rows)
        predictions = model.predict(X, **offset_arguments)
        metrics = _select_regression_metrics(targets, predictions, weights, capabilities.quantiles)
        power = capabilities.variance_power
        if power is not None and (targets > 0 if power == 2 else targets >= 0).all():
            offsets = read_offsets(offset, exposure, n_rows, LOG_LINK)
            exposures = np.ones(n_rows) if offsets is None else np.exp(offsets)
            constant_rate = (weights @ targets) / (weights @ exposures)
            metrics = {"deviance": (TweedieDeviance(power), constant_rate * exposures)} | metrics
    elif capabilities.task is PredictionTask.SCREENING:
        targets = encode_known_labels(y, classes, n_rows)
        positive_index = classes.tolist().index(model.pos_label_)
        decisions = model.decide(X)
        predictions = np.asarray(decisions["decision"])
        stage_names = np.asarray(decisions["stage"])
        rates = {"miss_rate": DecisionRate("clear", positive_index), "review_load": DecisionRate("review")}
        if model.summary().flagged is not None:
            rates["false_alarm_rate"] = DecisionRate("flag", 1 - positive_index)
        metrics = {name: (rate, np.array("review")) for name, rate in rates.items()}
    else:
        targets = encode_known_labels(y, classes, n_rows)
        has_probabilities = capabilities.has_probabilities
        if has_probabilities:
            predictions = model.predict_proba(X)
        else:
            predictions = np.eye(len(classes))[encode_known_labels(model.predict(X), classes, n_rows)]
        class_frequencies = np.bincount(targets, weights, len(classes)) / weights.sum()
        if len(classes) == 2:
            positive_index = select_positive_class(classes, class_frequencies)
        selected = [METRICS[name]() for name in ("accuracy", "balanced_accuracy")]
        if has_probabilities:
            selected.append(METRICS["log_loss"]())
        if has_probabilities and positive_index is not None:
            selected += [RocAuc(positive_index), AveragePrecision(positive_index)]
        baseline = np.broadcast_to(class_frequencies, predictions.shape)
        metrics = {metric.name: (metric, baseline) for metric in selected}

    group_ids = np.arange(n_rows) if groups is None else encode_groups(groups, n_rows)
    is_single_output = capabilities.task is PredictionTask.REGRESSION and predictions.size == n_rows
    scored_predictions = predictions.ravel() if is_single_output else predictions
    scores = compute_jackknife_scores(metrics, LabelData(targets, weights), scored_predictions, group_ids)
    overlap = estimate_training_row_fraction(model, X) if may_be_training_rows else None
    return Evaluation(scores, targets, predictions, weights, positive_index, overlap, stage_names)


def _select_regression_metrics(
    targets: Floats, predictions: Floats, weights: Floats, quantiles: Floats | None
) -> dict[str, tuple[Metric, Any]]:
    """Return each metric with its baseline, the best constant prediction."""
    constants = np.quantile(targets, 0.5 if quantiles is None else quantiles, weights=weights, method="inverted_cdf")
    if quantiles is not None:
        return {"pinball_loss": (PinballLoss(quantiles), constants)}
    if predictions.size != len(targets):
        raise ValueError("The model predicts several targets, and only one can be scored.")
    mean = np.average(targets, weights=weights)
    return {"rmse": (RootMeanSquaredError(), mean), "mae": (AbsoluteError(), constants), "r2": (R2Score(), mean)}


def select_positive_class(classes: NDArray[Any], class_weights: Floats) -> int:
    """Return the index of the one of two `classes` with a label such as 1 or "yes", or else that of the rarer one."""
    is_first_positive, is_second_positive = (str(label).lower() in _POSITIVE_LABELS for label in classes)
    if is_first_positive != is_second_positive:
        return int(is_second_positive)
    return int(class_weights[1] <= class_weights[0])


def estimate_training_row_fraction(model: Any, X: Any) -> float | None:
    """Estimate the fraction of `X` that `model` was trained on. Return None if unknown, as for a converted model."""
    fingerprint = model.schema_.provenance.fingerprint
    if fingerprint is None:
        return None
    try:
        return fingerprint.estimate_overlap(model.schema_.encode(X))
    except ValueError:  # members from other libraries may accept input that the schema rejects
        return None
