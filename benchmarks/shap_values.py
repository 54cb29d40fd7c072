"""Compare SHAP values with LightGBM's and XGBoost's for boosters, and the shap package's for scikit-learn's forest.

Each library explains its own model, trained with the same parameters. "Error" is the maximum absolute difference
between a row's raw prediction and the sum of its SHAP values and the expected value. LightGBM's model is also
converted, and "Gap" is the maximum absolute difference between Boscage's and LightGBM's values for it. On the sparse
dataset, that difference is LightGBM's rounding error on paths with about 60 distinct columns.
"""

from functools import partial

import numpy as np
import scipy.sparse
import shap
import xgboost
from boosting_fit import create_boosters
from datasets import TrainTestSplit, make_synthetic_split, select_datasets
from measuring import measure_min_times, print_header, print_row
from sklearn import ensemble

import boscage

BASELINES = "LightGBM", "XGBoost", "shap"
EXPLAINER_NAMES = "Boscage", "Converted", *BASELINES


def make_sparse_split():
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_matrix(scipy.sparse.random_array((4_100, 1_000), density=0.02, rng=rng))
    coefficients = rng.normal(size=1_000) * (rng.random(1_000) < 0.1)
    y = (X @ coefficients > 0).astype(int)
    return TrainTestSplit(X[:4_000], X[4_000:], y[:4_000], y[4_000:], is_classification=True)


BOOSTER_DATASETS = {
    "binary": partial(make_synthetic_split, 100_000, n_test_rows=2_000),
    "classes": partial(make_synthetic_split, 10_000, n_classes=10, n_test_rows=200),
    "wide": partial(make_synthetic_split, 5_000, 300, n_test_rows=2_000),
    "sparse": make_sparse_split,
}
FOREST_DATASETS = {
    "forest": partial(make_synthetic_split, 20_000, n_test_rows=64),
    "forest_classes": partial(make_synthetic_split, 10_000, n_classes=10, n_test_rows=64),
}


def fit_boosters(split):
    """Return Boscage's fitted booster, and the functions that compute the other models' SHAP values, by name."""
    models = {library: model.fit(split.X, split.y) for library, model in create_boosters(split).items()}
    booster = models["XGBoost"].get_booster()
    return models["Boscage"], {
        "Converted": boscage.convert(models["LightGBM"]).shap_values,
        "LightGBM": partial(models["LightGBM"].predict, pred_contrib=True),
        "XGBoost": lambda rows: booster.predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True),
    }


def fit_forests(split):
    """Return Boscage's fitted forest, and the function that computes the SHAP values of scikit-learn's, by name."""
    parameters = {"n_estimators": 30, "max_features": "sqrt", "min_samples_leaf": 1, "n_jobs": 2}
    explainer = shap.TreeExplainer(ensemble.RandomForestClassifier(**parameters).fit(split.X, split.y))
    model = boscage.RandomForestClassifier(**parameters).fit(split.X, split.y)
    return model, {"shap": partial(explainer.shap_values, check_additivity=False)}


def format_conversion_error(shap_values):
    """Format the maximum absolute difference between the converted model's SHAP values and LightGBM's, if present."""
    if "Converted" not in shap_values:
        return ""
    actual = np.atleast_3d(shap_values["Converted"])  # (n_rows, n_columns, n_outputs)
    expected = shap_values["LightGBM"]
    if scipy.sparse.issparse(expected):
        expected = expected.toarray()
    # LightGBM concatenates the outputs, and ends each with its expected value.
    expected = expected.reshape(len(actual), actual.shape[2], -1)[:, :, :-1].mT
    return f"{np.abs(actual - expected).max():.0e}"


def main():
    datasets = select_datasets(__doc__, BOOSTER_DATASETS | FOREST_DATASETS)
    print_header("Table", "Shape", "Rows", *(f"{name}, ms" for name in EXPLAINER_NAMES), "Speed-up", "Error", "Gap")
    for dataset_name, split in datasets:
        if dataset_name in FOREST_DATASETS:
            model, other_explainers = fit_forests(split)
            predict_raw = model.predict_proba
        else:
            model, other_explainers = fit_boosters(split)
            predict_raw = getattr(model, "decision_function", model.predict)
        explainers = {"Boscage": model.shap_values} | other_explainers
        for rows in split.X_test[:2_000], split.X_test[:1]:
            error = np.abs(model.shap_values(rows).sum(axis=1) + model.expected_value_ - predict_raw(rows)).max()
            calls = {name: partial(explainer, rows) for name, explainer in explainers.items()}
            times, shap_values = measure_min_times(calls, repeats=20, budget_seconds=1.0)
            baseline_seconds = min(times.get(name, np.inf) for name in BASELINES)
            print_row(
                dataset_name,
                split.shape_label,
                f"{rows.shape[0]:,}",
                *(f"{1000 * times[name]:,.4g}" if name in times else "" for name in EXPLAINER_NAMES),
                f"{baseline_seconds / times['Boscage']:.1f}x",
                f"{error:.0e}",
                format_conversion_error(shap_values),
            )


if __name__ == "__main__":
    main()
