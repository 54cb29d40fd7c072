"""Regression objectives. To add a loss, write one class with the decorator `register_objective`."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.metrics.base import Metric
from boscage.metrics.losses import AbsoluteError, HuberLoss, PinballLoss, SquaredError, TweedieDeviance
from boscage.numerics.fixed_point import compute_exact_mean
from boscage.numerics.row_sampling import sample_rows
from boscage.numerics.segment_locations import create_single_segment
from boscage.objectives.base import LeafRenewal, Objective
from boscage.objectives.custom import CustomObjective
from boscage.objectives.derivatives import (
    differentiate_huber_loss,
    differentiate_pinball_loss,
    differentiate_squared_error,
    differentiate_tweedie_loss,
)
from boscage.objectives.gradient_kernels import (
    compute_huber_gradients,
    compute_pinball_gradients,
    compute_squared_error_gradients,
    compute_tweedie_gradients,
)
from boscage.objectives.links import LOG_LINK
from boscage.parallel.collective import allreduce_sum
from boscage.parallel.thread_pool import create_serial_pool

ObjectiveClass = TypeVar("ObjectiveClass", bound=type[Objective])

_MIN_ROBUST_LEAF_ROWS = 20  # in a smaller leaf, a few outliers are the majority
_HUBER_SAMPLE_ROWS = 2**13

REGRESSION_OBJECTIVES: dict[str, type[Objective]] = {}  # by the value of the parameter `loss`


def register_objective(name: str) -> Callable[[ObjectiveClass], ObjectiveClass]:
    """Make the class available as `loss=name`. Its constructor receives the estimator's parameters that it names."""

    def register_class(cls: ObjectiveClass) -> ObjectiveClass:
        REGRESSION_OBJECTIVES[name] = cls
        return cls

    return register_class


def create_regression_objective(loss: str | Callable[..., Any], **parameters: Any) -> Objective:
    """Create the objective for `loss`. Each of `parameters` must be None unless that objective accepts it."""
    parameters = {name: value for name, value in parameters.items() if value is not None}
    for name, value in parameters.items():
        losses = [key for key, cls in REGRESSION_OBJECTIVES.items() if name in inspect.signature(cls).parameters]
        if loss not in losses:
            choices = " or ".join(map(repr, losses))
            raise ValueError(f"{name}={value!r} applies only to loss={choices}; got loss={loss!r}.")
    return CustomObjective(loss) if callable(loss) else REGRESSION_OBJECTIVES[loss](**parameters)


@register_objective("squared_error")
class SquaredErrorObjective(Objective):
    gradient_kernel = compute_squared_error_gradients
    row_derivatives = differentiate_squared_error

    def fit_intercept(self, labels: LabelData) -> Floats:
        return np.array([compute_exact_mean(labels.y - labels.get_offsets(), labels.weights)])

    def create_default_metric(self) -> Metric:
        return SquaredError()


@register_objective("quantile")
class QuantileObjective(Objective):
    """The pinball loss, with one output for each quantile."""

    gradient_kernel = compute_pinball_gradients
    row_derivatives = differentiate_pinball_loss

    def __init__(self, quantile: float | Sequence[float] = 0.5) -> None:
        quantiles = np.array(quantile, np.float64, ndmin=1)
        self.kernel_parameters = quantiles
        self.n_outputs = len(quantiles)
        tail_probability = max(min(quantiles.min(), 1 - quantiles.max()), 1e-10)
        # A leaf should have two rows beyond the most extreme quantile.
        self.min_leaf_rows = max(_MIN_ROBUST_LEAF_ROWS, round(2 / tail_probability))

    def fit_intercept(self, labels: LabelData) -> Floats:
        residuals = create_single_segment(labels.y - labels.get_offsets(), labels.weights)
        pool = create_serial_pool()
        return np.concatenate([residuals.compute_quantiles(quantile, pool) for quantile in self.kernel_parameters])

    def compute_calibration_shift(self, labels: LabelData, predict_scores: Callable[[], Floats2D]) -> Floats:
        """Return each quantile of the held-out residuals. Trees overfit, which moves a quantile toward the median."""
        pool = create_serial_pool()
        residuals = labels.y - labels.get_offsets() - predict_scores()
        return np.array(
            [
                0.0
                if quantile == 0.5
                else create_single_segment(values, labels.weights).compute_quantiles(quantile, pool)[0]
                for quantile, values in zip(self.kernel_parameters, np.ascontiguousarray(residuals), strict=True)
            ]
        )

    def create_default_metric(self) -> Metric:
        return PinballLoss(self.kernel_parameters)

    def get_leaf_renewal(self, output: int) -> LeafRenewal:
        return LeafRenewal(self.kernel_parameters[output])


@register_objective("absolute_error")
class AbsoluteErrorObjective(QuantileObjective):
    def __init__(self) -> None:
        super().__init__(0.5)

    def create_default_metric(self) -> Metric:
        return AbsoluteError()


@register_objective("huber")
class HuberObjective(Objective):
    """The Huber loss. Each iteration sets its threshold, delta, to `quantile` of the absolute residuals."""

    gradient_kernel = compute_huber_gradients
    row_derivatives = differentiate_huber_loss
    min_leaf_rows = _MIN_ROBUST_LEAF_ROWS

    def __init__(self, quantile: float = 0.9) -> None:
        self.quantile = quantile
        self.kernel_parameters = np.zeros(1)  # the current delta

    def fit_intercept(self, labels: LabelData) -> Floats:
        self._sample_rows = sample_rows(labels.n_rows, labels.weights, _HUBER_SAMPLE_ROWS)
        residuals = labels.y - labels.get_offsets()
        segment = create_single_segment(residuals, labels.weights)
        median = segment.compute_quantiles(0.5, create_serial_pool())
        self._initial_delta = self._compute_delta(residuals - median, labels.weights)
        return segment.compute_huber_locations(self._initial_delta, create_serial_pool())

    def create_default_metric(self) -> Metric:
        return HuberLoss(self._initial_delta)  # a fixed delta keeps the iterations comparable

    def begin_iteration(self, labels: LabelData, get_scores: Callable[[Ints], Floats2D]) -> None:
        sample = labels.select_rows(self._sample_rows)
        self.kernel_parameters[0] = self._compute_delta(sample.y - get_scores(self._sample_rows)[0], sample.weights)

    def get_leaf_renewal(self, output: int) -> LeafRenewal:
        return LeafRenewal(0.5, huber_delta=self.kernel_parameters[0])

    def _compute_delta(self, residuals: Floats, weights: Floats | None) -> float:
        # Zero residuals are excluded: if they were the majority, delta would be 0 and training would stop.
        weights = (residuals != 0) * (1.0 if weights is None else weights)
        segment = create_single_segment(np.abs(residuals), weights)
        return float(segment.compute_quantiles(self.quantile, create_serial_pool())[0])


@register_objective("tweedie")
class TweedieObjective(Objective):
    """The Tweedie deviance with a variance `power` in [1, 2]."""

    link = LOG_LINK
    gradient_kernel = compute_tweedie_gradients
    row_derivatives = differentiate_tweedie_loss
    has_vanishing_hessian = True
    _loss_name = "tweedie"

    def __init__(self, power: float = 1.5) -> None:
        self.power = power
        self.kernel_parameters = np.array([power], np.float64)

    def validate_labels(self, labels: LabelData) -> None:
        minimum = labels.y.min(initial=np.inf)
        if self.power == 2 and minimum <= 0:
            raise ValueError(f"The gamma loss needs y above 0, but row {labels.y.argmin()} has {minimum:g}.")
        if minimum < 0:
            raise ValueError(
                f"The {self._loss_name} loss needs y of 0 or more, but row {labels.y.argmin()} has {minimum:g}."
            )

    def fit_intercept(self, labels: LabelData) -> Floats:
        offsets = labels.get_offsets()
        observed = compute_exact_mean(labels.y * np.exp((1 - self.power) * offsets), labels.weights)
        if observed == 0:
            raise ValueError("y is 0 in every training row, which a loss with a log link cannot fit.")
        expected = compute_exact_mean(np.exp((2 - self.power) * offsets), labels.weights)
        self.typical_hessian = expected * (observed / expected) ** (2 - self.power)
        return np.log([observed / expected])

    def compute_intercept_correction(self, labels: LabelData, predict_scores: Callable[[], Floats2D]) -> float:
        """Return the shift that makes the predictions add up to the targets. Boosting on skewed targets falls short."""
        with np.errstate(over="ignore"):
            predictions = np.exp(predict_scores()[0] + labels.get_offsets())
        if allreduce_sum(int(not np.isfinite(predictions).all())):
            return 0.0
        expected = compute_exact_mean(predictions, labels.weights)
        return math.log(compute_exact_mean(labels.y, labels.weights) / expected) if expected else 0.0

    def create_default_metric(self) -> Metric:
        return TweedieDeviance(self.power)

    def get_encoding_targets(self, labels: LabelData) -> tuple[Floats2D, Floats]:
        """Return the rates per unit of exposure, weighted by exposure."""
        exposures = np.exp(labels.get_offsets())
        return (labels.y / exposures)[None], labels.get_weights() * exposures


@register_objective("poisson")
class PoissonObjective(TweedieObjective):
    _loss_name = "poisson"

    def __init__(self) -> None:
        super().__init__(power=1)


@register_objective("gamma")
class GammaObjective(TweedieObjective):
    def __init__(self) -> None:
        super().__init__(power=2)
