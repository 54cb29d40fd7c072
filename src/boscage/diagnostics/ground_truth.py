"""Hold the targets and row weights against which diagnostics score predictions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import count_rows, infer_passthrough_schema
from boscage.data.labels import LabelData
from boscage.data.targets import encode_known_labels, validate_numeric_target, validate_sample_weight
from boscage.estimators.meta.ensemble_selection import (
    REGRESSION_LOSSES,
    compute_mean_loss,
    create_loss_metric,
    select_greedy_weights,
)
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.losses import SquaredError
from boscage.objectives.regression import create_regression_objective

_NON_SELECTABLE_LOSSES = ("zero_one", "brier")  # ensemble selection keeps only the true class's probability
_CLASSIFICATION_LOSSES = (*_NON_SELECTABLE_LOSSES, "log_loss")


@dataclass(frozen=True)
class GroundTruth:
    """Validated targets and row weights.

    For classification, `targets` are class indices and predictions are probabilities of shape (n_rows, n_classes). For
    regression, `n_classes` is 0 and predictions have shape (n_rows,).
    """

    targets: NDArray[Any]
    n_classes: int
    weights: Floats | None

    @classmethod
    def from_data(cls, X: Any, y: Any, classes: NDArray[Any], sample_weight: Any = None) -> Self:
        n_rows = count_rows(infer_passthrough_schema(X)[1])
        targets = encode_known_labels(y, classes, n_rows) if len(classes) else validate_numeric_target(y, n_rows)
        return cls(targets, len(classes), validate_sample_weight(sample_weight, n_rows))

    def resolve_loss(self, loss: str | None, classification_default: str) -> str:
        """Return `loss`, or the task's default for None, after checking that it applies to the targets."""
        supported_losses = _CLASSIFICATION_LOSSES if self.n_classes else REGRESSION_LOSSES
        if loss is None:
            return classification_default if self.n_classes else "squared_error"
        if loss not in supported_losses:
            raise ValueError(f"loss must be one of {', '.join(supported_losses)}; got {loss!r}.")
        if not self.n_classes:
            create_regression_objective(loss).validate_labels(LabelData(self.targets))
        return loss

    def compute_mean(self, row_values: NDArray[Any]) -> float:
        return float(np.average(row_values, weights=self.weights))

    def compute_residuals(self, predictions: Floats) -> Floats:
        """Return each prediction minus its target or, for classification, the probability of the wrong classes."""
        if not self.n_classes:
            return predictions - self.targets
        return 1 - predictions[np.arange(len(self.targets)), self.targets]

    def compute_loss(self, predictions: Floats, loss: str) -> float:
        """Return the weighted mean `loss` of `predictions`."""
        metric = create_loss_metric(loss)
        if loss in _NON_SELECTABLE_LOSSES:
            return self.compute_mean(metric.compute_losses(self.targets, predictions))
        return compute_mean_loss(predictions, self.targets, metric, self.weights)

    def select_member_weights(self, member_predictions: list[Floats], loss: str) -> Floats:
        """Select weights greedily. The zero-one loss is piecewise constant, so the Brier score is its surrogate."""
        if loss not in _NON_SELECTABLE_LOSSES:
            return select_greedy_weights(member_predictions, self.targets, create_loss_metric(loss), self.weights)
        indicators = encode_one_hot(self.targets, self.n_classes).ravel()
        weights = None if self.weights is None else self.weights.repeat(self.n_classes)
        flat_predictions = [predictions.ravel() for predictions in member_predictions]
        return select_greedy_weights(flat_predictions, indicators, SquaredError(), weights)


def encode_one_hot(class_indices: NDArray[Any], n_classes: int) -> Floats2D:
    return (class_indices[:, None] == np.arange(n_classes)).astype(np.float64)
