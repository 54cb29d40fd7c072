import numpy as np
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import boscage
from boscage.diagnostics import bias_variance

RNG = np.random.default_rng(0)
X, X_TEST = RNG.uniform(-2, 2, (2, 400, 4))
SIGNAL, TEST_SIGNAL = (2 * np.sin(rows[:, 0] * 2) + rows[:, 1] for rows in (X, X_TEST))
Y = SIGNAL + RNG.normal(size=400)


@pytest.mark.parametrize("suffix", ["Regressor", "Classifier"])
def test_bagging_reduces_only_variance_and_boosting_reduces_bias(suffix):
    tree_class = getattr(boscage, f"DecisionTree{suffix}")
    forest_class = getattr(boscage, f"RandomForest{suffix}")
    booster_class = getattr(boscage, f"GradientBoosting{suffix}")
    models = {
        "tree": tree_class(),
        "bagged trees": forest_class(25, max_features=None),
        "stump": tree_class(max_depth=1),
        "bagged stumps": forest_class(25, max_features=None, max_depth=1),
        "boosted stumps": booster_class(n_estimators=100, learning_rate=0.3, max_depth=1, early_stopping=False),
    }
    y, y_test = (Y, TEST_SIGNAL) if suffix == "Regressor" else (Y > 0, TEST_SIGNAL > 0)
    table = bias_variance(models, X, y, X_TEST, y_test, n_rounds=12, n_jobs=1)
    bias, variance = (dict(zip(models, table[column], strict=True)) for column in ("bias", "variance"))
    assert variance["bagged trees"] < 0.7 * variance["tree"]
    assert abs(bias["bagged trees"] - bias["tree"]) < 0.3 * (variance["tree"] - variance["bagged trees"])
    assert bias["bagged stumps"] > 0.8 * bias["stump"]
    assert bias["boosted stumps"] < 0.4 * bias["stump"]


def test_mean_predictor_matches_analytic_bias_and_variance():
    row = bias_variance(DummyRegressor(), X, Y, X_TEST, TEST_SIGNAL, n_rounds=300, n_jobs=1).row(0, named=True)
    assert row["variance"] == pytest.approx(Y.var() / 400, rel=0.2)
    assert row["bias"] == pytest.approx(np.mean((TEST_SIGNAL - Y.mean()) ** 2), rel=0.01)
    assert row["error"] == pytest.approx(row["bias"] + row["variance"])


def test_exact_model_has_zero_error():
    row = bias_variance(LinearRegression(), X, X[:, 0], n_rounds=3).row(0, named=True)
    assert (row["model"], row["error"]) == ("LinearRegression", pytest.approx(0, abs=1e-20))


@pytest.mark.parametrize(("loss", "expected"), [("zero_one", (0.38, 0.2, 0.3)), ("brier", (0.38, 0.17, 0.21))])
def test_random_classifier_matches_analytic_decomposition(loss, expected):
    y = np.repeat(["a", "b"], [280, 120])
    y_test = np.repeat(["a", "b"], [320, 80])
    table = bias_variance(DummyClassifier(strategy="stratified"), X, y, X_TEST, y_test, loss=loss, n_rounds=60)
    assert table.select("error", "bias", "variance").row(0) == pytest.approx(expected, abs=0.015)


def test_list_of_pipelines_accepts_text_input():
    counts = np.arange(40) % 4
    models = [("words", make_pipeline(CountVectorizer(), LinearRegression())), ("mean", DummyRegressor())]
    table = bias_variance(models, ["good " * count + "film" for count in counts], counts, n_rounds=3)
    assert table["model"].to_list() == ["words", "mean"]
    assert table["error"][0] < 1e-20 < 0.5 < table["error"][1]


def test_holdout_split_keeps_groups_disjoint():
    groups = np.arange(300) // 10
    y = np.random.default_rng(0).normal(size=30)[groups]
    model = boscage.DecisionTreeRegressor()
    features = groups[:, None]
    errors = [
        bias_variance(model, features, y, groups=split_groups, n_rounds=5)["error"][0]
        for split_groups in (None, groups)
    ]
    assert errors[1] > 10 * errors[0]
