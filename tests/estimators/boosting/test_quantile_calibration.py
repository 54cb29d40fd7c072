"""Test that a booster's quantiles cover their share of new rows."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1

from boscage import GradientBoostingRegressor


@pytest.mark.parametrize("has_eval_set", [False, True])
def test_band_has_its_nominal_coverage_on_new_rows(has_eval_set):
    X, y = make_friedman1(8000, noise=0.5, random_state=0)
    model = GradientBoostingRegressor(loss="quantile", quantile=[0.95, 0.05], random_state=0)
    model.fit(X[:3000], y[:3000], eval_set=(X[3000:4000], y[3000:4000]) if has_eval_set else None)
    upper, lower = model.predict(X[4000:]).T
    assert np.mean((lower <= y[4000:]) & (y[4000:] <= upper)) == pytest.approx(0.91, abs=0.04)
