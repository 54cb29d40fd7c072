"""Classification objectives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.structs import Floats
from boscage.metrics.base import Metric
from boscage.metrics.losses import LogLoss
from boscage.numerics.fixed_point import compute_exact_bincount
from boscage.objectives.base import Objective
from boscage.objectives.custom import CustomObjective
from boscage.objectives.derivatives import differentiate_logistic_loss, differentiate_softmax_loss
from boscage.objectives.gradient_kernels import compute_logistic_gradients, compute_softmax_gradients
from boscage.objectives.links import SOFTMAX_LINK

_ABSENT_CLASS_PRIOR = 2.0**-52  # for a class whose total weight is 0


def create_classification_objective(loss: str | Callable[..., Any], n_classes: int) -> Objective:
    if callable(loss):
        return CustomObjective(loss, n_classes)
    return LogisticObjective() if n_classes == 2 else SoftmaxObjective(n_classes)


class SoftmaxObjective(Objective):
    """The log loss of three or more classes, with one output for each."""

    link = SOFTMAX_LINK
    gradient_kernel = compute_softmax_gradients
    row_derivatives = differentiate_softmax_loss
    has_vanishing_hessian = True

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.n_outputs = n_classes

    def fit_intercept(self, labels: LabelData) -> Floats:
        return _compute_log_priors(labels, self.n_classes)

    def create_default_metric(self) -> Metric:
        return LogLoss()


class LogisticObjective(Objective):
    """The log loss of two classes. The single output is the log-odds of class 1."""

    link = SOFTMAX_LINK
    gradient_kernel = compute_logistic_gradients
    row_derivatives = differentiate_logistic_loss
    has_vanishing_hessian = True
    n_classes = 2

    def fit_intercept(self, labels: LabelData) -> Floats:
        return np.diff(_compute_log_priors(labels, 2))

    def create_default_metric(self) -> Metric:
        return LogLoss()


def _compute_log_priors(labels: LabelData, n_classes: int) -> Floats:
    class_weights = compute_exact_bincount(labels.y, labels.weights, n_classes)
    return np.log(np.where(class_weights > 0, class_weights / class_weights.sum(), _ABSENT_CLASS_PRIOR))
