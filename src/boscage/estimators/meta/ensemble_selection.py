"""Select ensemble weights greedily (Caruana et al., 2004) to minimize a pointwise metric.

Each round adds to a multiset the member, possibly one that it already contains, that minimizes the loss of the mean
prediction. A member's weight is its relative frequency in the best multiset. The first multiset is the best member
alone, so the result is never worse than that member on the selection rows. It has few parameters and rarely overfits.

Predictions have shape (rows,) for regression and (rows, classes) for probabilities, whose targets are class indices. A
row with a NaN prediction, such as one that no fold tests, is ignored.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from boscage.estimators.base import check_condition
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.base import METRICS, PointwiseMetric
from boscage.metrics.losses import LogLoss
from boscage.objectives.regression import create_regression_objective

# The objectives whose default metric requires neither a parameter nor a fit.
REGRESSION_LOSSES = ("squared_error", "absolute_error", "poisson", "gamma", "tweedie")

_MIN_UNSCALED_MAGNITUDE = 1e-30
_CHUNK_ELEMENTS = 2**15  # fits in the CPU cache
_MIN_CHUNK_ROWS = 256
_MIN_RELATIVE_GAIN = 1e-12  # a smaller loss reduction is rounding error
_EXTRA_ROUNDS_WITHOUT_GAIN = 15
# The multiplier of the gain's variance. It exceeds 1 because the weights were selected on the same rows, and because
# averaging helps the weaker models of a fold more than it helps the full fits.
_SHRINKAGE_FACTOR = 3


def create_loss_metric(loss: str) -> PointwiseMetric:
    """Return the metric for one of `REGRESSION_LOSSES`, or else the one that is registered under the name `loss`."""
    metric = create_regression_objective(loss).create_default_metric() if loss in REGRESSION_LOSSES else METRICS[loss]()
    return cast(PointwiseMetric, metric)


def compute_target_scale(targets: NDArray[Any], min_unscaled_magnitude: float = _MIN_UNSCALED_MAGNITUDE) -> float:
    """Return a power of two by which to divide `targets` so that their squares do not underflow.

    The result is 1 unless the largest magnitude is positive and below `min_unscaled_magnitude`.
    """
    max_magnitude = float(np.abs(targets).max())
    return math.ldexp(0.5, math.frexp(max_magnitude)[1]) if 0 < max_magnitude < min_unscaled_magnitude else 1.0


def compute_mean_loss(
    predictions: Floats, targets: NDArray[Any], metric: PointwiseMetric, weights: Floats | None = None
) -> float:
    """Return the weighted mean loss of one model's `predictions`."""
    return float(SelectionScorer([predictions], targets, metric, weights).compute_member_losses()[0])


def select_greedy_weights(
    predictions: Sequence[Floats],
    targets: NDArray[Any],
    metric: PointwiseMetric,
    weights: Floats | None = None,
    n_rounds: int = 100,
) -> Floats:
    """Return a weight for each member's `predictions`. They sum to 1, and an unselected member gets exactly 0."""
    scorer = SelectionScorer(predictions, targets, metric, weights)
    prediction_sum = np.zeros(len(scorer.targets))
    selected: list[int] = []
    best_loss = np.inf
    best_size = 1
    for size in range(1, n_rounds + 1):
        losses = scorer.compute_candidate_losses(prediction_sum, size)
        selected.append(int(losses.argmin()))
        prediction_sum += scorer.member_predictions[selected[-1]]
        if losses.min() < best_loss * (1 - _MIN_RELATIVE_GAIN):
            best_loss = losses.min()
            best_size = size
        # The limit grows with `best_size`, because a member with a small optimal weight only enters a large multiset.
        elif size >= 2 * best_size + _EXTRA_ROUNDS_WITHOUT_GAIN:
            break
    return np.bincount(selected[:best_size], minlength=len(predictions)) / best_size


def shrink_toward_best(
    ensemble_weights: Floats,
    predictions: Sequence[Floats],
    targets: NDArray[Any],
    metric: PointwiseMetric,
    weights: Floats,
    n_members: int,
) -> Floats:
    """Shrink `ensemble_weights` toward the best of the first `n_members` members.

    The retained fraction is `gain**2 / (gain**2 + _SHRINKAGE_FACTOR * variance)`, where `gain` is the ensemble's mean
    loss reduction over that member and `variance` is the squared standard error of `gain`. It is 0 if `gain <= 0`.
    """
    scorer = SelectionScorer(predictions, targets, metric, weights)
    best_member = scorer.compute_member_losses()[:n_members].argmin()
    ensemble_predictions = np.einsum("i,ij->j", ensemble_weights, scorer.member_predictions)
    best_losses = scorer.compute_row_losses(scorer.member_predictions[best_member])
    row_gains = best_losses - scorer.compute_row_losses(ensemble_predictions)
    row_gains /= np.abs(row_gains).max() or 1
    gain = (row_gains * scorer.normalized_weights).sum()
    retained_fraction = 0
    if gain > 0:
        variance = np.square((row_gains - gain) * scorer.normalized_weights).sum()
        retained_fraction = gain**2 / (gain**2 + _SHRINKAGE_FACTOR * variance)
    is_best_member = np.arange(len(ensemble_weights)) == best_member
    return retained_fraction * ensemble_weights + (1 - retained_fraction) * is_best_member


class SelectionScorer:
    """Evaluates mean predictions on the rows that have a positive weight and a prediction from every member.

    `normalized_weights` holds row weights that sum to 1. `member_predictions` has shape (members, rows). For the log
    loss, it holds only the true class's probability, so the cost does not depend on the number of classes.
    """

    def __init__(
        self, predictions: Sequence[Floats], targets: NDArray[Any], metric: PointwiseMetric, weights: Floats | None
    ) -> None:
        self.metric = metric
        rows = np.arange(len(targets))
        member_predictions = np.array(
            [output if output.ndim == 1 else output[rows, targets] for output in predictions], np.float64
        )
        weights = np.ones(len(targets)) if weights is None else weights
        is_scored = (weights > 0) & ~np.isnan(member_predictions).any(axis=0)
        check_condition(is_scored.any(), "No row with a positive weight has a prediction from every member.")
        self.member_predictions: Floats2D = member_predictions.compress(is_scored, axis=1)
        self.targets = targets[is_scored]
        self.normalized_weights = weights[is_scored] / weights[is_scored].sum()

    def compute_row_losses(self, predictions: Floats, rows: slice = slice(None)) -> Floats:
        """Return the losses of `predictions` for `rows`, which are in the form of `member_predictions`."""
        if isinstance(self.metric, LogLoss):
            return self.metric.compute_true_class_losses(predictions)
        return self.metric.compute_losses(self.targets[rows], predictions)

    def compute_member_losses(self) -> Floats:
        """Return the mean loss of each member alone."""
        return self.compute_candidate_losses(np.zeros(len(self.targets)), 1)

    def compute_candidate_losses(self, prediction_sum: Floats, size: int) -> Floats:
        """Return, for each member, the mean loss of `(prediction_sum + its predictions) / size`."""
        n_members = len(self.member_predictions)
        chunk_rows = max(_CHUNK_ELEMENTS // n_members, _MIN_CHUNK_ROWS)
        losses = np.zeros(n_members)
        for start in range(0, len(prediction_sum), chunk_rows):
            rows = slice(start, start + chunk_rows)
            means = self.member_predictions[:, rows] + prediction_sum[rows]
            means /= size
            # Use einsum, because the rounding of a BLAS matrix product depends on the number of threads.
            losses += np.einsum("ij,j->i", self.compute_row_losses(means, rows), self.normalized_weights[rows])
        return losses
