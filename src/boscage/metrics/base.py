"""Define the interface and the registry of metrics.

Predictions have shape (n_rows,), or (n_rows, n_columns) for class probabilities or several quantiles. Raw scores have
shape (n_outputs, n_rows).
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from boscage.data.labels import LabelData
from boscage.jit.structs import Floats, Floats2D
from boscage.numerics.fixed_point import compute_exact_mean
from boscage.parallel.collective import allgather_values

METRICS: dict[str, type["Metric"]] = {}  # by name


class Statistic(NamedTuple):
    """A metric of fixed predictions as a function of the row weights, which resampling can recompute cheaply."""

    compute: Callable[[Floats], Any]
    trial_count: int = 0  # the sample size of a proportion; 0 for a loss
    is_skill_score: bool = False  # if so, `compute` returns a loss relative to the baseline's, which is 1 - metric


class Metric:
    """A number that rates predictions. A subclass implements `create_statistic`, and registers by passing `name`."""

    name: ClassVar[str]
    greater_is_better: ClassVar[bool] = False
    is_classification: ClassVar[bool] = False  # if so, y holds class indices and predictions are probabilities

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            METRICS[name] = cls

    def create_statistic(self, labels: LabelData, predictions: NDArray[Any]) -> Statistic:
        raise NotImplementedError(f"{type(self).__name__} is not defined on predictions.")

    def evaluate_predictions(self, labels: LabelData, predictions: NDArray[Any]) -> float:
        """Return the metric of `predictions` over the rows of all workers."""
        shards = allgather_values((labels.y, labels.get_weights(), predictions))
        y, weights, predictions = map(np.concatenate, zip(*shards, strict=True))
        statistic = self.create_statistic(LabelData(y, weights), predictions)
        return float(1 - statistic.compute(weights) if statistic.is_skill_score else statistic.compute(weights))

    def evaluate_scores(self, labels: LabelData, scores: Floats2D) -> float:
        """Return the metric of raw `scores` over the rows of all workers."""
        return self.evaluate_predictions(labels, self._convert_scores(scores))

    def _convert_scores(self, scores: Floats2D) -> Floats:
        """Return the predictions under the softmax link for classification, and otherwise under the identity link."""
        if self.is_classification:
            return softmax(np.vstack([np.zeros_like(scores), scores]) if len(scores) == 1 else scores, axis=0).T
        return scores[0] if len(scores) == 1 else scores.T


class PointwiseMetric(Metric):
    """The weighted mean of a loss that depends on one row at a time. A subclass implements `compute_losses`."""

    homogeneity_degree: float  # scaling y and the predictions by c scales a regression loss by c ** degree

    def compute_losses(self, y: NDArray[Any], predictions: NDArray[Any]) -> Floats:
        """Return the unweighted loss of each row. Predictions of shape (n_rows,) may have extra leading axes."""
        raise NotImplementedError(f"{type(self).__name__} is not defined on predictions.")

    def compute_score_losses(self, labels: LabelData, scores: Floats2D) -> Floats:
        """Return the unweighted loss of each row, given raw `scores`."""
        return self.compute_losses(labels.y, self._convert_scores(scores))

    def create_statistic(self, labels: LabelData, predictions: NDArray[Any]) -> Statistic:
        return Statistic(create_weighted_mean(self.compute_losses(labels.y, predictions)))

    def evaluate_scores(self, labels: LabelData, scores: Floats2D) -> float:
        return compute_exact_mean(self.compute_score_losses(labels, scores), labels.weights)


def create_weighted_mean(row_values: NDArray[Any]) -> Callable[[Floats], Any]:
    return lambda weights: (weights * row_values).sum() / weights.sum()
