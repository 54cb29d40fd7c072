"""Test that settings take effect or are rejected."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from boscage import GradientBoostingRegressor


@pytest.mark.parametrize("has_eval_set", [False, True])
def test_n_iter_no_change_is_rejected_without_early_stopping(has_eval_set):
    X = np.arange(40.0)[:, None]
    model = GradientBoostingRegressor(early_stopping=False, n_iter_no_change=5)
    with pytest.raises(ValueError, match="n_iter_no_change=5 has no effect"):
        model.fit(X, X[:, 0], eval_set=(X, X[:, 0]) if has_eval_set else None)


def test_warm_start_with_automatic_n_estimators_adds_as_many_rounds_again():
    old, new = np.linspace(0, 1, 200)[:, None], np.linspace(0, 3, 200)[:, None]
    model = GradientBoostingRegressor(warm_start=True, learning_rate=0.5).fit(old, old[:, 0])
    assert model.n_estimators_ == 30
    assert model.fit(new, new[:, 0]).n_estimators_ == 60
    assert model.score(new, new[:, 0]) > 0.99


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler(), RobustScaler()])
@pytest.mark.parametrize(("mean", "deviation"), [(100, 10), (-5, 1), (0, 1000)])
def test_eval_set_that_skipped_the_scaler_never_gives_a_constant_model(scaler, mean, deviation):
    X = np.random.default_rng(0).normal(mean, deviation, size=(900, 3))
    y = X[:, 0] - X[:, 1]
    pipeline = make_pipeline(scaler, GradientBoostingRegressor(random_state=0))
    try:
        pipeline.fit(X[:600], y[:600], gradientboostingregressor__eval_set=(X[600:], y[600:]))
    except ValueError as error:
        assert "not on the scale of X" in str(error)  # noqa: PT017
    else:
        assert mean == 0  # the signs survive the missing transformation
        assert pipeline.score(X[600:], y[600:]) > 0.5


def test_eval_set_beyond_a_trend_or_without_signal_is_accepted():
    rng = np.random.default_rng(0)
    X = np.arange(500.0)[:, None]
    model = GradientBoostingRegressor(random_state=0).fit(X[:400], X[:400, 0], eval_set=(X[400:], X[400:, 0]))
    assert model.score(X[:400], X[:400, 0]) > 0.9
    y = rng.normal(size=500)
    for X in rng.normal(size=(500, 3)), np.linspace(0.01, 0.05, 500)[:, None], np.arange(500)[:, None] / 399:
        assert model.fit(X[:400], y[:400], eval_set=(X[400:], y[400:])).predict(X).std() < 0.3
