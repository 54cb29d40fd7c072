"""The negative gradient and the hessian of each built-in loss, for one row. Every backend compiles these functions.

A pointwise loss has the signature `(target, score, parameter)`, with its output's entry of `kernel_parameters`. The
functions are branch-free, so that LLVM vectorises loops over them.
"""

from boscage.jit.decorators import inline
from boscage.jit.simd import select_max, select_min
from boscage.numerics.elementary import approximate_exp


@inline
def differentiate_squared_error(target: float, score: float, _: float) -> tuple[float, float]:
    return target - score, 1.0


@inline
def differentiate_pinball_loss(target: float, score: float, quantile: float) -> tuple[float, float]:
    return quantile * (target > score) + (quantile - 1) * (target < score), 1.0


@inline
def differentiate_huber_loss(target: float, score: float, delta: float) -> tuple[float, float]:
    return select_max(select_min(target - score, delta), -delta), 1.0


@inline
def differentiate_tweedie_loss(target: float, score: float, power: float) -> tuple[float, float]:
    observed = target * approximate_exp((1 - power) * score)
    expected = approximate_exp((2 - power) * score)
    return observed - expected, (power - 1) * observed + (2 - power) * expected


@inline
def differentiate_logistic_loss(class_index: int, score: float, _: float) -> tuple[float, float]:
    sign = 2 * class_index - 1
    true_class_odds = approximate_exp(sign * score)
    error_probability = 1 / (1 + true_class_odds)
    return sign * error_probability, error_probability * (error_probability * true_class_odds)


@inline
def differentiate_softmax_loss(is_true_class: bool, probability: float, n_classes: int) -> tuple[float, float]:
    """Differentiate with respect to one class's score, given its `probability`."""
    hessian_factor = n_classes / (n_classes - 1)  # Friedman's correction, because all classes step at once
    return is_true_class - probability, hessian_factor * probability * (1 - probability)
