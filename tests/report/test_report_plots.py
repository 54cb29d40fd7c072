"""Tests of the plots and their statistics, mostly on models whose expected results are known in closed form."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.inspection import partial_dependence
from sklearn.linear_model import LinearRegression, LogisticRegression

import boscage
from boscage import plots
from boscage.diagnostics import importances
from boscage.diagnostics.model_adapter import EvaluationSet
from boscage.diagnostics.permutation import replace_columns

ROW_COUNT = 6000
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, 3))
TARGETS = X @ [2, 0, -1]
LABELS = TARGETS + RNG.logistic(size=ROW_COUNT) > 0
WEIGHTS = RNG.integers(0, 4, ROW_COUNT)


class FunctionRegressor(RegressorMixin, BaseEstimator):
    """A fitted regressor that predicts with the function `predict`."""

    def __init__(self, predict):
        self.predict = predict
        self.is_fitted_ = True

    def fit(self, X, y):
        return self


@pytest.fixture
def ax():
    return Figure().subplots()


def test_linear_model_importance_is_twice_squared_coefficient():
    table = importances(LinearRegression().fit(X, TARGETS), X, TARGETS, WEIGHTS)
    assert table["column"].to_list() == ["x0", "x2", "x1"]
    assert (np.abs(table["importance"].to_numpy() - [8, 2, 0]) <= 4 * table["error"].to_numpy() + 1e-9).all()
    assert table["error"].max() < 0.4


def test_importances_find_interacting_pair_among_thousand_columns():
    X_wide = np.random.default_rng(1).normal(size=(150, 1000))
    model = FunctionRegressor(lambda rows: rows[:, 17] * rows[:, 900])
    assert set(importances(model, X_wide, model.predict(X_wide))["position"][:2]) == {17, 900}


@pytest.mark.parametrize("class_name", ["GradientBoostingRegressor", "BaggingRegressor"])
def test_permuting_encoded_columns_matches_permuting_frame(class_name):
    frame = pl.DataFrame(X[:300]).with_columns(sign=pl.Series(np.where(X[:300, 0] > 0, "up", "down")))
    model = getattr(boscage, class_name)(n_estimators=5).fit(frame, TARGETS[:300])
    expected = importances(FunctionRegressor(model.predict), frame, TARGETS[:300])
    assert importances(model, frame, TARGETS[:300]).equals(expected)


def test_row_sample_keeps_rare_class_and_preserves_class_weights():
    y = np.arange(ROW_COUNT) < 30
    sample = EvaluationSet.from_model(LogisticRegression().fit(X, y), X, y).sample_rows(600)
    assert sample.targets.sum() == 30
    assert len(sample.targets) < 600
    assert sample.class_weights == pytest.approx([5970, 30], rel=0.15)


@pytest.mark.parametrize(
    "create_table",
    [
        np.array,
        scipy.sparse.csr_array,
        lambda array: pd.DataFrame(array, index=[5] * len(array)),
        lambda array: pl.DataFrame(dict(zip(["^a.*$", "*", "ab"], array.T, strict=True))),
        lambda array: pa.table(list(array.T), names=["a", "b", "c"]),
    ],
    ids=["array", "sparse", "pandas", "polars", "arrow"],
)
def test_replace_columns_changes_only_selected_columns_of_copy(create_table):
    def to_dense(table):
        return table.toarray() if scipy.sparse.issparse(table) else np.asarray(table)

    original = create_table(X[:4].copy())
    result = replace_columns(original, create_table(X[4:8]), np.array([0, 2]))
    assert np.array_equal(to_dense(result), np.where([True, False, True], X[4:8], X[:4]))
    assert np.array_equal(to_dense(original), X[:4])


def test_effect_matches_sklearn_partial_dependence(ax):
    model = LogisticRegression().fit(X, LABELS)
    grid, mean_predictions = plots.plot_effect(model, X[:300], 2, WEIGHTS[:300], ax).lines[0].get_data()
    expected = partial_dependence(model, X[:300], [2], sample_weight=WEIGHTS[:300], custom_values={2: grid})
    assert mean_predictions == pytest.approx(expected["average"][0])


def test_effect_shows_categories_missing_values_and_dates_unencoded():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(90), "D")
    frame = pd.DataFrame({"kind": ["a", "b", None] * 30, "day": days, "wait": days - days[0], "code": [7, 9] * 45})
    y = np.tile([1.0, 5.0, 9.0], 30)
    model = boscage.DecisionTreeRegressor(categorical_features=["code"]).fit(frame, y)
    axes = {name: plots.plot_effect(model, frame.iloc[:, ::-1], name, ax=Figure().subplots()) for name in frame}
    assert [label.get_text() for label in axes["kind"].get_xticklabels()] == ["a", "b", "(missing)"]
    assert axes["kind"].lines[0].get_ydata() == pytest.approx([1, 5, 9])
    assert [label.get_text() for label in axes["code"].get_xticklabels()] == ["7", "9"]
    assert set(axes["day"].lines[0].get_xdata()) <= set(days)
    assert axes["wait"].get_xlabel() == "wait (days)"


def test_ranking_curve_areas_match_sklearn_for_each_present_class():
    y = np.digitize(TARGETS + RNG.normal(size=ROW_COUNT), [-1, 0, 1])
    model = LogisticRegression().fit(X, y)
    row_mask = y != 1
    X_test = X[row_mask]
    y_test = y[row_mask]
    weights = WEIGHTS[row_mask]
    probabilities = model.predict_proba(X_test)
    for plot_curve, compute_score in (
        (plots.plot_roc, metrics.roc_auc_score),
        (plots.plot_precision_recall, metrics.average_precision_score),
    ):
        legend = plot_curve(model, X_test, y_test, weights, Figure().subplots()).get_legend()
        for class_index, label in zip([0, 2, 3], legend.get_texts(), strict=True):
            expected_score = compute_score(y_test == class_index, probabilities[:, class_index], sample_weight=weights)
            assert label.get_text().endswith(f"{expected_score:.3f})")


def test_calibration_intervals_cover_predictions_unless_weights_are_biased():
    model = LogisticRegression().fit(X, LABELS)
    for weights, is_calibrated in (WEIGHTS, True), (1 + 4 * LABELS, False):
        ax = plots.plot_calibration(model, X, LABELS, weights, Figure().subplots())
        is_covered = [
            lower_bound <= prediction <= upper_bound
            for (prediction, lower_bound), (_, upper_bound) in ax.collections[0].get_segments()
        ]
        assert (np.mean(is_covered) >= 0.8) == is_calibrated


def test_residuals_are_targets_minus_predictions(ax):
    assert plots.plot_residuals(FunctionRegressor(lambda rows: rows[:, 0]), X[:50], X[:50, 0] + 2, ax=ax) is ax
    assert np.allclose(ax.collections[0].get_offsets(), np.column_stack([X[:50, 0], np.full(50, 2)]))


def test_learning_curve_ends_at_final_model_error(ax):
    model = boscage.GradientBoostingRegressor(loss="quantile", quantile=0.8, n_estimators=7).fit(X, TARGETS)
    errors = plots.plot_learning_curve(model, X[:200], TARGETS[:200], ax=ax).lines[0].get_ydata()
    assert len(errors) == 7
    assert errors[-1] == pytest.approx(metrics.mean_pinball_loss(TARGETS[:200], model.predict(X[:200]), alpha=0.8))
    with pytest.raises(ValueError, match="recorded no curve"):
        plots.plot_learning_curve(model)


def test_plots_reject_wrong_model_type_and_single_class():
    classifier = LogisticRegression().fit(X, LABELS)
    with pytest.raises(ValueError, match="needs a classifier"):
        plots.plot_roc(LinearRegression().fit(X, TARGETS), X, TARGETS)
    with pytest.raises(ValueError, match="needs a regressor"):
        plots.plot_residuals(classifier, X, LABELS)
    with pytest.raises(ValueError, match="only one class"):
        plots.plot_precision_recall(classifier, X[LABELS], LABELS[LABELS])
