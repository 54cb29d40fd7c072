"""Test greedy ensemble selection against scikit-learn's metrics and a general optimizer."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn import metrics

from boscage.estimators.meta.ensemble_selection import compute_mean_loss, create_loss_metric, select_greedy_weights
from boscage.metrics.losses import LogLoss, PinballLoss, SquaredError

REFERENCE_METRICS = {
    "log_loss": metrics.log_loss,
    "squared_error": metrics.mean_squared_error,
    "absolute_error": metrics.mean_absolute_error,
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
    "tweedie": partial(metrics.mean_tweedie_deviance, power=1.5),
    "quantile": partial(metrics.mean_pinball_loss, alpha=0.8),
}


def make_member_predictions(loss, n_rows=500):
    """Return the predictions of three members with increasing noise, and the targets."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(n_rows, 4))
    noisy_scores = [scores + rng.normal(0, noise_std, scores.shape) for noise_std in (0.5, 0.6, 0.9)]
    if loss == "log_loss":
        return [softmax(member_scores, axis=1) for member_scores in noisy_scores], (
            scores + rng.gumbel(size=scores.shape)
        ).argmax(axis=1)
    return [np.exp(member_scores[:, 0]) for member_scores in noisy_scores], np.exp(scores[:, 0])


@pytest.mark.parametrize("loss", REFERENCE_METRICS)
def test_greedy_weights_are_near_optimal(loss):
    members, y = make_member_predictions(loss)
    weights = np.linspace(0, 2, 500)
    metric = PinballLoss(np.array([0.8])) if loss == "quantile" else create_loss_metric(loss)

    def compute_reference_loss(ensemble_weights):
        return REFERENCE_METRICS[loss](y, np.average(members, axis=0, weights=ensemble_weights), sample_weight=weights)

    assert_allclose(compute_mean_loss(members[0], y, metric, weights), compute_reference_loss([1, 0, 0]))
    optimum = minimize(
        lambda logits: compute_reference_loss(softmax([0, *logits])), np.zeros(2), method="Nelder-Mead", tol=1e-2
    )
    assert compute_reference_loss(select_greedy_weights(members, y, metric, weights)) <= optimum.fun * 1.001


def test_exact_member_gets_all_weight():
    members, y = make_member_predictions("squared_error")
    assert_array_equal(select_greedy_weights([*members, y], y, SquaredError()), [0, 0, 0, 1])


def test_rows_with_nan_predictions_are_ignored():
    members, y = make_member_predictions("log_loss", 40_000)
    expected = select_greedy_weights([predictions[100:] for predictions in members], y[100:], LogLoss())
    members[1][:100] = np.nan
    assert_array_equal(select_greedy_weights(members, y, LogLoss()), expected)
