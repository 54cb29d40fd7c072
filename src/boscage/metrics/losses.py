"""Define the pointwise losses. Only those whose inverse link would lose precision have a second form on raw scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from boscage.data.labels import LabelData
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.base import PointwiseMetric

_MIN_PROBABILITY = np.finfo(np.float64).eps
_MIN_MEAN = 1e-100


class SquaredError(PointwiseMetric, name="squared_error"):
    homogeneity_degree = 2

    def compute_losses(self, y: Floats, predictions: Floats) -> Floats:
        return np.square(y - predictions)


class AbsoluteError(PointwiseMetric, name="absolute_error"):
    homogeneity_degree = 1

    def compute_losses(self, y: Floats, predictions: Floats) -> Floats:
        return np.abs(y - predictions)


@dataclass
class PinballLoss(PointwiseMetric, name="pinball_loss"):
    """The mean over `quantiles`, with one output for each."""

    quantiles: Floats
    homogeneity_degree = 1

    def compute_losses(self, y: Floats, predictions: Floats) -> Floats:
        is_multi_output = len(self.quantiles) > 1
        residuals = (y[:, None] if is_multi_output else y) - predictions
        losses = residuals * (self.quantiles - (residuals < 0))
        return losses.mean(axis=1) if is_multi_output else losses


@dataclass
class HuberLoss(PointwiseMetric, name="huber"):
    """Quadratic for residuals up to `delta`, and linear beyond."""

    delta: float
    homogeneity_degree = 2  # if `delta` is scaled too

    def compute_losses(self, y: Floats, predictions: Floats) -> Floats:
        magnitudes = np.abs(y - predictions)
        clipped = np.minimum(magnitudes, self.delta)
        return clipped * (magnitudes - clipped / 2)


class TweedieDeviance(PointwiseMetric, name="tweedie"):
    """The deviance for a variance `power` from 1 (Poisson) to 2 (gamma). A raw score is the log of the mean."""

    def __init__(self, power: float) -> None:
        self.power = power
        self.homogeneity_degree = 2 - power

    def compute_losses(self, y: Floats, predictions: Floats) -> Floats:
        means = np.maximum(predictions, _MIN_MEAN)
        if self.power == 1:
            return 2 * (xlogy(y, y) - y - y * np.log(means) + means)
        if self.power == 2:
            return 2 * (np.log(means / y) + y / means - 1)
        low, high = 1 - self.power, 2 - self.power  # the two exponents of the mean
        return 2 * (y**high / (low * high) + means**low * (means / high - y / low))

    def compute_score_losses(self, labels: LabelData, scores: Floats2D) -> Floats:
        y = labels.y
        power = self.power
        log_means = scores[0]
        if power == 1:
            return 2 * (xlogy(y, y) - y * (log_means + 1) + np.exp(log_means))
        if power == 2:
            return 2 * (log_means - np.log(y) + y * np.exp(-log_means) - 1)
        observed = y * np.exp((1 - power) * log_means)
        expected = np.exp((2 - power) * log_means)
        return 2 * ((y ** (2 - power) / (2 - power) - observed) / (1 - power) + expected / (2 - power))


class LogLoss(PointwiseMetric, name="log_loss"):
    """Cross-entropy. Raw scores are one log-odds for two classes, or one softmax input for each class."""

    is_classification = True

    def compute_losses(self, y: NDArray[Any], predictions: Floats2D) -> Floats:
        return self.compute_true_class_losses(np.minimum(predictions[np.arange(len(y)), y], 1, dtype=np.float64))

    def compute_true_class_losses(self, true_class_probabilities: Floats) -> Floats:
        return 0.0 - np.log(np.maximum(true_class_probabilities, _MIN_PROBABILITY))  # negation would give -0.0

    def compute_score_losses(self, labels: LabelData, scores: Floats2D) -> Floats:
        if len(scores) == 1:
            negative_margins = (1 - 2 * labels.y) * scores[0]
            return np.maximum(negative_margins, 0) + np.log1p(np.exp(-np.abs(negative_margins)))
        shifted = scores - scores.max(axis=0)  # SciPy's logsumexp takes five times as long
        return np.log(np.exp(shifted).sum(axis=0)) - shifted[labels.y, np.arange(labels.n_rows)]


class BrierScore(PointwiseMetric, name="brier"):
    """The squared distance from the one-hot target. For two classes it is halved, as in scikit-learn."""

    is_classification = True

    def compute_losses(self, y: NDArray[Any], predictions: Floats2D) -> Floats:
        n_classes = predictions.shape[1]
        return np.square(predictions - (y[:, None] == np.arange(n_classes))).sum(axis=1) / (2 if n_classes == 2 else 1)


class ZeroOneLoss(PointwiseMetric, name="zero_one"):
    is_classification = True

    def compute_losses(self, y: NDArray[Any], predictions: Floats2D) -> Floats:
        return (predictions.argmax(axis=1) != y).astype(np.float64)
