"""Define the metrics that are not the mean of a pointwise loss."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.labels import LabelData
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.base import Metric, Statistic, create_weighted_mean
from boscage.metrics.losses import SquaredError


class RootMeanSquaredError(Metric, name="rmse"):
    def create_statistic(self, labels: LabelData, predictions: Floats) -> Statistic:
        squared_error = SquaredError().create_statistic(labels, predictions)
        return Statistic(lambda weights: np.sqrt(squared_error.compute(weights)))


class R2Score(Metric, name="r2"):
    """The coefficient of determination. It is NaN if y is constant."""

    greater_is_better = True

    def create_statistic(self, labels: LabelData, predictions: Floats) -> Statistic:
        if not np.ptp(labels.y[labels.get_weights() > 0]):
            return Statistic(lambda weights: math.nan)
        squared_error = SquaredError().create_statistic(labels, predictions)
        deviations = labels.y - np.average(labels.y, weights=labels.weights)  # centering prevents cancellation
        first_moment, second_moment = map(create_weighted_mean, (deviations, deviations**2))
        return Statistic(
            lambda weights: squared_error.compute(weights) / (second_moment(weights) - first_moment(weights) ** 2),
            is_skill_score=True,
        )


class Accuracy(Metric, name="accuracy"):
    greater_is_better = True
    is_classification = True

    def create_statistic(self, labels: LabelData, predictions: Floats2D) -> Statistic:
        return Statistic(create_weighted_mean(predictions.argmax(axis=1) == labels.y), labels.n_rows)


class BalancedAccuracy(Accuracy, name="balanced_accuracy"):
    """The mean recall of the classes that have a positive weight."""

    def create_statistic(self, labels: LabelData, predictions: Floats2D) -> Statistic:
        is_correct = predictions.argmax(axis=1) == labels.y

        def compute_mean_recall(weights: Floats) -> Any:
            totals = np.bincount(labels.y, weights)
            recalls = np.bincount(labels.y, weights * is_correct) / np.where(totals, totals, 1)
            return recalls.sum() / np.count_nonzero(totals)

        return Statistic(compute_mean_recall, _count_rarest_class(labels))


@dataclass
class BinaryRankingMetric(Metric):
    """A function of the order of the probabilities of class `positive_index`."""

    positive_index: int = 1
    greater_is_better = True
    is_classification = True

    def create_statistic(self, labels: LabelData, predictions: Floats2D) -> Statistic:
        # The thresholds are the positives' distinct probabilities, in descending order. Each has four bins: the
        # negatives and the positives above it, then those tied with it.
        is_positive = labels.y == self.positive_index
        keys = np.fmin(-predictions[:, self.positive_index], np.inf)  # NaN ranks last
        thresholds = np.unique(keys[is_positive])
        ranks = thresholds.searchsorted(keys)
        bin_indices = 4 * ranks + 2 * (np.append(thresholds, np.nan)[ranks] == keys) + is_positive

        def compute_area(weights: Floats) -> Any:
            negatives, positives = np.bincount(bin_indices, weights, 4 * len(thresholds) + 2).reshape(-1, 2).T
            return self._integrate(positives[1::2], negatives[1::2], negatives.cumsum()[1::2], negatives.sum())

        return Statistic(compute_area, _count_rarest_class(labels))

    def _integrate(self, positives: NDArray[Any], tied: NDArray[Any], above: NDArray[Any], total: float) -> Any:
        """Return the metric from the weights by threshold. `tied`, `above` (inclusive) and `total` count negatives."""
        raise NotImplementedError


class RocAuc(BinaryRankingMetric, name="roc_auc"):
    def _integrate(self, positives: NDArray[Any], tied: NDArray[Any], above: NDArray[Any], total: float) -> Any:
        return (positives * (total - above + tied / 2)).sum() / (positives.sum() * total)


class AveragePrecision(BinaryRankingMetric, name="average_precision"):
    def _integrate(self, positives: NDArray[Any], tied: NDArray[Any], above: NDArray[Any], total: float) -> Any:
        true_positives = positives.cumsum()
        selected = true_positives + above
        precision_sum = (positives * true_positives / np.where(selected, selected, 1)).sum()
        return precision_sum / positives.sum() if total else math.nan


@dataclass
class DecisionRate(Metric, name="decision_rate"):
    """The fraction of the rows of class `class_index`, or of all rows, on which a cascade predicts `decision`."""

    decision: str
    class_index: int | None = None

    def create_statistic(self, labels: LabelData, predictions: NDArray[Any]) -> Statistic:
        is_trial = np.ones(labels.n_rows, bool) if self.class_index is None else labels.y == self.class_index
        is_event = (predictions == self.decision) & is_trial
        trial_count = max(int(is_trial.sum()), 1)
        return Statistic(lambda weights: (weights * is_event).sum() / (weights * is_trial).sum(), trial_count)


def _count_rarest_class(labels: LabelData) -> int:
    counts = np.bincount(labels.y)
    return int(counts[counts > 0].min())
