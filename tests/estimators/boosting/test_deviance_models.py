"""Test the totals and the scores of Poisson, gamma and Tweedie boosters."""

import numpy as np
import pytest
from sklearn.metrics import mean_tweedie_deviance

from boscage import GradientBoostingRegressor
from boscage.evaluation import evaluate

LOSSES = [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)]


def make_claims(loss, row_count=2000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    counts = (loss == "gamma") + rng.poisson(np.exp(-2 + 0.7 * X[:, 0]))
    return X, counts * rng.gamma(1, 1000, row_count)


@pytest.mark.parametrize("loss", dict(LOSSES))
def test_weighted_predictions_with_exposure_add_up_to_the_targets(loss):
    X, y = make_claims(loss)
    weights, exposure = np.random.default_rng(1).uniform(0.5, 2, (2, len(y)))
    model = GradientBoostingRegressor(loss=loss, random_state=0).fit(X, y, weights, exposure=exposure)
    assert weights @ model.predict(X, exposure=exposure) == pytest.approx(weights @ y, rel=1e-6)


@pytest.mark.parametrize(("loss", "power"), LOSSES)
def test_evaluation_reports_the_deviance_of_the_loss(loss, power):
    X, y = make_claims(loss)
    model = GradientBoostingRegressor(loss=loss, n_estimators=5).fit(X[:1000], y[:1000])
    X, y = X[1000:], y[1000:]
    score = evaluate(model, X, y).scores["deviance"]
    assert score.value == pytest.approx(mean_tweedie_deviance(y, model.predict(X), power=power))
    assert score.baseline == pytest.approx(mean_tweedie_deviance(y, np.full(len(y), y.mean()), power=power))
