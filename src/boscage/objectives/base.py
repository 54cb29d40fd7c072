"""The interface between a loss function and gradient boosting.

A raw score is the sum of the intercept, the row's offset and the trees, before the inverse link. During training,
scores, gradients and hessians have shape (n_outputs, n_rows).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.decorators import TaskFunction
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.metrics.base import Metric
from boscage.numerics.fixed_point import compute_exact_bincount
from boscage.objectives.links import IDENTITY_LINK, Link
from boscage.parallel.collective import allreduce_max

_MAX_ENCODED_CLASSES = 16


class LeafRenewal(NamedTuple):
    """Replace each leaf's Newton step by a location of its residuals, like LightGBM's `RenewTreeOutput`."""

    quantile: float
    huber_delta: float = 0.0  # if positive, the location is the Huber estimate instead of the quantile


class Objective(ABC):
    """A loss that boosting minimises. One instance serves one `fit`.

    A subclass implements `fit_intercept` and `create_default_metric`, and provides gradients in one of two ways:
    `compute_gradients`, in NumPy on all rows, or, for a pointwise loss, a compiled `row_derivatives` with the
    CPU's `gradient_kernel` for it. Gradients may differ from the metric's by a constant factor.

    Rows of weight 0, which include the current validation fold, must not affect the gradients of other rows.
    """

    link: Link = IDENTITY_LINK
    gradient_kernel: ClassVar[TaskFunction | None] = None  # for the CPU; see `gradient_kernels`
    row_derivatives: ClassVar[Any] = None  # the function of `derivatives` that it applies, for other backends
    has_vanishing_hessian: ClassVar[bool] = False  # if so, the booster limits the Newton step

    n_outputs = 1
    n_classes = 0  # 0 unless y holds class indices
    min_leaf_rows = 1  # a lower bound on the automatic `min_samples_leaf`
    typical_hessian = 1.0  # the unit of the automatic penalties; `fit_intercept` may set it from the scale of y
    kernel_parameters: Floats = np.zeros(1)  # by output; passed to `row_derivatives`

    def validate_labels(self, labels: LabelData) -> None:  # noqa: B027
        """Raise `ValueError` if `labels.y` is outside the domain of the loss."""

    @abstractmethod
    def fit_intercept(self, labels: LabelData) -> Floats:
        """Return the constant score of each output that minimises the loss when added to `labels.offsets`.

        This is called once, before any other method but `validate_labels`, and may initialise state from `labels`.
        """

    def compute_calibration_shift(self, labels: LabelData, predict_scores: Callable[[], Floats2D]) -> Floats:
        """Like `compute_intercept_correction`, but by output, and from the held-out rows of the validation stage."""
        return np.zeros(self.n_outputs)

    def compute_intercept_correction(self, labels: LabelData, predict_scores: Callable[[], Floats2D]) -> float:
        """Return what to add to the intercept after a fit. `predict_scores` returns the raw scores, without offsets."""
        return 0.0

    @abstractmethod
    def create_default_metric(self) -> Metric:
        """Return the metric for early stopping. This is called after `fit_intercept`."""

    def begin_iteration(self, labels: LabelData, get_scores: Callable[[Ints], Floats2D]) -> None:  # noqa: B027
        """Update state that depends on the current raw scores, which `get_scores(row_indices)` returns."""

    def compute_gradients(self, labels: LabelData, scores: Floats2D) -> tuple[Floats2D, Floats2D]:
        """Return the unweighted gradients and hessians. This is called only if `gradient_kernel` is None."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_gradients or gradient_kernel.")

    def compute_checked_gradients(self, labels: LabelData, scores: Floats2D) -> tuple[Floats2D, Floats2D]:
        """Call `compute_gradients` on read-only scores, and return its results in the form that kernels read."""
        scores = scores.view()
        scores.flags.writeable = False
        gradients, hessians = (
            np.array(np.broadcast_to(values, scores.shape), np.float64, order="C")
            for values in self.compute_gradients(labels, scores)
        )
        if hessians.min() < 0 or not allreduce_max(hessians.any()):
            raise ValueError(
                f"The loss function's hessian must be positive; got {hessians.min():g}. "
                "If the loss is not convex, return the gradient alone."
            )
        return gradients, hessians

    def get_leaf_renewal(self, output: int) -> LeafRenewal | None:
        """Return how to set the leaf values of the trees of `output`, or None for Newton steps in all outputs."""
        return None

    def get_encoding_targets(self, labels: LabelData) -> tuple[Floats2D, Floats]:
        """Return the values that target encoding averages, of shape (n_statistics, n_rows), and their weights."""
        if not self.n_classes:
            return (labels.y - labels.get_offsets())[None], labels.get_weights()
        class_weights = compute_exact_bincount(labels.y, labels.weights)
        classes = np.argsort(-class_weights, kind="stable")[:_MAX_ENCODED_CLASSES]
        if len(classes) == 2:  # one indicator determines the other
            classes = classes[1:]
        return (labels.y == classes[:, None]).astype(np.float64), labels.get_weights()
