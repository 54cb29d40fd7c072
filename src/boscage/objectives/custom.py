"""The objective for a callable `loss`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.base import Metric, PointwiseMetric
from boscage.numerics.algorithms import find_root
from boscage.numerics.fixed_point import compute_exact_mean
from boscage.objectives.base import Objective
from boscage.objectives.links import IDENTITY_LINK, SOFTMAX_LINK


class CustomObjective(Objective):
    """Wraps a user's `function(y, scores)`, which returns the gradient, or the gradient and the hessian."""

    def __init__(self, function: Callable[[Floats, Floats], Any], n_classes: int = 0) -> None:
        self.function = function
        self.n_classes = n_classes
        self.n_outputs = n_classes if n_classes > 2 else 1
        self.link = SOFTMAX_LINK if n_classes else IDENTITY_LINK

    def fit_intercept(self, labels: LabelData) -> Floats:
        if self.n_outputs > 1:
            return np.zeros(self.n_outputs)
        offsets = labels.get_offsets()[None]

        def compute_mean_gradient(intercept: float) -> float:
            gradients, _ = self.compute_gradients(labels, offsets + intercept)
            return compute_exact_mean(gradients[0], labels.weights)

        return np.array([find_root(compute_mean_gradient)])

    def create_default_metric(self) -> Metric:
        return IntegratedGradientLoss(self)

    def compute_gradients(self, labels: LabelData, scores: Floats2D) -> tuple[Floats2D, Floats2D]:
        """Call the function on copies of its arguments, and validate and transpose its result."""
        user_scores = scores[0] if self.n_outputs == 1 else scores.T
        result = self.function(labels.y.copy(), user_scores.copy())
        gradients, hessians = result if isinstance(result, tuple) else (result, 1.0)
        if np.shape(gradients) != user_scores.shape or np.shape(hessians) not in ((), user_scores.shape):
            raise ValueError(
                f"The loss function must return a gradient, or (gradient, hessian), of shape {user_scores.shape}; "
                f"got shapes {np.shape(gradients)} and {np.shape(hessians)}."
            )
        derivatives = np.empty((2, self.n_outputs, labels.n_rows))
        derivatives[0] = np.transpose(gradients)
        derivatives[1] = np.transpose(hessians)
        if not np.isfinite(derivatives).all():
            raise ValueError("The loss function returned NaN or infinity.")
        return derivatives[0], derivatives[1]


class IntegratedGradientLoss(PointwiseMetric):
    """The change in a custom loss since the first call, by the trapezoid rule on its gradient.

    A custom loss provides no values, only derivatives. Every call must pass the same rows.
    """

    def __init__(self, objective: CustomObjective) -> None:
        self._objective = objective
        self._previous: tuple[Floats2D, Floats2D, Floats] | None = None

    def compute_score_losses(self, labels: LabelData, scores: Floats2D) -> Floats:
        gradients, _ = self._objective.compute_gradients(labels, scores)
        losses = np.zeros(labels.n_rows)
        if self._previous is not None:
            previous_scores, previous_gradients, previous_losses = self._previous
            losses = previous_losses + ((scores - previous_scores) * (gradients + previous_gradients) / 2).sum(axis=0)
        self._previous = scores.copy(), gradients, losses
        return losses
