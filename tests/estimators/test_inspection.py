"""Test scikit-learn's inspection tools and the shap package's plots on Boscage's models."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
import shap
from sklearn.base import clone, is_classifier
from sklearn.inspection import PartialDependenceDisplay, partial_dependence, permutation_importance
from support.mixed_type_data import REGRESSION_TARGET, TARGETS, X, get_fitted_model

matplotlib.use("agg")

MODEL_NAMES = [
    "binary booster",
    "booster of numbers",
    "binary forest",
    "tree of numbers",
    "binary AdaBoost",
    "binary bagging",
]
TABLES = {
    "pandas": X,
    "nullable": X.convert_dtypes().astype({"plan": "category"})[X.columns[::-1]],
    "polars": pl.from_pandas(X).cast({pl.Datetime: pl.Datetime("us")}),  # as an array, nanoseconds would be integers
    "objects": X.to_numpy(),
}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def compute_mean_prediction(model, rows):
    return (model.predict_proba(rows)[:, 1] if is_classifier(model) else model.predict(rows)).mean()


def get_target(model):
    return TARGETS["two"] if is_classifier(model) else REGRESSION_TARGET


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_sklearn_inspection_accepts_arrays(name):
    rows = np.column_stack([X.visits, X.spend, np.zeros((len(X), 2))])
    model = clone(get_fitted_model(name)).fit(rows, get_target(get_fitted_model(name)))
    result = partial_dependence(model, rows, [0])
    expected = [
        compute_mean_prediction(model, np.column_stack([np.full(len(X), value), rows[:, 1:]])) for value in range(9)
    ]
    np.testing.assert_allclose(result.average[0], expected)
    importances = permutation_importance(model, rows, get_target(model), n_repeats=1, random_state=0).importances_mean
    assert importances[1] > importances[2] == 0


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_partial_dependence_accepts_frame_for_column_without_missing_values(name):
    model = get_fitted_model(name)
    towns = ["town 1", "town 2"]
    rows = X[X.town.isin(towns)]
    result = partial_dependence(model, rows, ["town"], categorical_features=["town"])
    np.testing.assert_allclose(
        result.average[0], [compute_mean_prediction(model, rows.assign(town=town)) for town in towns]
    )


@pytest.mark.parametrize("table_name", ["pandas", "polars", "objects"])
@pytest.mark.parametrize("name", MODEL_NAMES[:3])
def test_permutation_importance_accepts_frames(name, table_name):
    model = get_fitted_model(name)
    result = permutation_importance(model, TABLES[table_name], get_target(model), n_repeats=1, random_state=0)
    assert result.importances_mean[0] > 0.05


@pytest.mark.parametrize("table_name", TABLES)
@pytest.mark.parametrize("column", ["spend", "plan", "joined", "visits"])
def test_dependence_arguments_give_mean_prediction_at_each_grid_point(table_name, column):
    model = get_fitted_model("binary booster")
    result = partial_dependence(model, **model.dependence_arguments(TABLES[table_name], column, grid_resolution=4))
    (grid,) = result.grid_values
    non_missing = X[column].dropna()
    expected_bounds = ["free", "team"] if column == "plan" else non_missing.quantile([0.05, 0.95]).tolist()
    assert [grid[0], grid[-1]] == (pytest.approx(expected_bounds) if column == "spend" else expected_bounds)
    np.testing.assert_allclose(
        result.average[0], [compute_mean_prediction(model, X.assign(**{column: value})) for value in grid]
    )


@pytest.mark.parametrize("table_name", ["pandas", "polars"])
def test_dependence_arguments_are_accepted_by_display(table_name):
    model = get_fitted_model("booster of numbers")
    features = ["spend", "plan", "joined", "visits", ("spend", "visits")]
    display = PartialDependenceDisplay.from_estimator(
        model, **model.dependence_arguments(TABLES[table_name], features, 3)
    )
    assert [axes.get_xlabel() for axes in display.axes_.flat if axes] == [*features[:4], "spend"]
    assert [result.average.shape for result in display.pd_results] == [(1, 3)] * 4 + [(1, 3, 3)]
    assert all(np.ptp(result.average) > 0 for result in display.pd_results[:2])


@pytest.mark.filterwarnings("ignore")
def test_shap_package_plots_shap_values():
    model = get_fitted_model("binary booster")
    X_display = X.astype({"joined": str})
    values = model.shap_values(X)
    shap.summary_plot(values, X, show=False)
    ranked_columns = X.columns[np.abs(values).mean(axis=0).argsort()]
    assert [label.get_text() for label in plt.gcf().axes[0].get_yticklabels()] == list(ranked_columns)

    plt.figure()
    explanation = shap.Explanation(
        values[0], model.expected_value_, X_display.iloc[0].to_numpy(), feature_names=list(X)
    )
    labels = [
        label.get_text() for label in shap.plots.waterfall(explanation, show=False).figure.axes[0].get_yticklabels()
    ]
    assert f"{X.town[0]} = town" in labels

    force_plot = shap.force_plot(model.expected_value_, values[0], X_display.iloc[0])
    assert force_plot.data["outValue"] == pytest.approx(model.decision_function(X[:1])[0])
    assert X.town[0] in force_plot.html()
