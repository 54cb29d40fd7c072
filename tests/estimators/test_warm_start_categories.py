"""Test that a warm start learns new categories, and that the earlier trees predict as before."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import boscage

# The new categories sort before, between and after the old ones, so every old code changes.
MEANS = {"b": 0.0, "d": 10.0, "f": 20.0, "a": -50.0, "c": 80.0, "g": 40.0}
QUERY = pd.DataFrame({"x": 0.0, "shop": [*MEANS, "unseen", None]})


def make_data(categories, seed):
    rng = np.random.default_rng(seed)
    shop = pd.Series(rng.choice(list(categories), 600))
    return pd.DataFrame({"x": rng.normal(size=600), "shop": shop}), shop.map(MEANS) + rng.normal(size=600)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_booster_learns_new_categories_and_keeps_earlier_predictions(is_reloaded, tmp_path):
    model = boscage.GradientBoostingRegressor(n_estimators=30, warm_start=True, random_state=0)
    expected = model.fit(*make_data("bdf", 0)).predict(QUERY)
    if is_reloaded:
        model.save(tmp_path / "model")
        model = boscage.load(tmp_path / "model")
    model.set_params(n_estimators=80).fit(*make_data(MEANS, 1)).save(tmp_path / "model")
    assert_allclose(list(model.staged_predict(QUERY))[29], expected, atol=1e-9)
    assert_allclose(boscage.load(tmp_path / "model").predict(QUERY)[:6], list(MEANS.values()), atol=3)


def test_forest_averages_earlier_trees_with_trees_that_know_the_new_categories():
    model = boscage.RandomForestRegressor(n_estimators=20, max_features=None, warm_start=True, random_state=0)
    earlier = model.fit(*make_data("bdf", 0)).predict(QUERY)
    combined = model.set_params(n_estimators=40).fit(*make_data(MEANS, 1)).predict(QUERY)
    assert_allclose((2 * combined - earlier)[:6], list(MEANS.values()), atol=3)


def test_failed_warm_start_keeps_the_categories_and_predictions():
    model = boscage.GradientBoostingRegressor(n_estimators=5, warm_start=True).fit(*make_data("bdf", 0))
    expected = model.predict(QUERY)
    with pytest.raises(ValueError, match="n_estimators above 5"):
        model.fit(*make_data(MEANS, 1))
    assert_allclose(model.predict(QUERY), expected)


@pytest.mark.parametrize("max_features", [1.0, 2])
@pytest.mark.parametrize(
    "member", [boscage.DecisionTreeRegressor(max_depth=2), boscage.GradientBoostingRegressor(n_estimators=3)]
)
def test_bagging_continues_from_a_file_that_omitted_categories(member, max_features, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"code": rng.integers(60, size=900).astype(str), "x": rng.normal(size=900), "z": 0.0})
    model = boscage.BaggingRegressor(member, n_estimators=3, max_features=max_features, random_state=0)
    model.fit(X, 1.0 * (X.x > 0)).save(tmp_path / "model")
    loaded = boscage.load(tmp_path / "model")
    for each in model, loaded:
        each.set_params(warm_start=True, n_estimators=8).fit(X, 5.0 * (X.code == "1"))
    loaded.save(tmp_path / "model")
    assert_allclose(boscage.load(tmp_path / "model").predict(X), model.predict(X), atol=1e-12)
