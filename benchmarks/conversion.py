"""Measure the maximum error of converted models and ONNX exports, and the speed-up over the source models."""

from functools import partial

import lightgbm
import numpy as np
import onnxruntime
import xgboost
from datasets import create_estimator, make_synthetic_split, select_datasets
from measuring import get_predict_method, measure_min_times, print_header, print_row
from sklearn import ensemble

import boscage
from boscage.parallel.thread_pool import resolve_thread_count

DATASETS = {"binary": partial(make_synthetic_split, 20_000, n_test_rows=100_000)}
SINGLE_ROW_CALL_COUNT = 50
ONNX_ROW_COUNT = 10_000
SLOW_MODEL_ROW_COUNT = 5000


def iterate_source_models(split):
    """Yield (name, unfitted model, training row limit or None): 100 trees, of 63 leaves where that is configurable.

    scikit-learn's models are included only for arrays, and its slow ones train on `SLOW_MODEL_ROW_COUNT` rows.
    """
    n_jobs = resolve_thread_count(None)
    yield "LightGBM", create_estimator(lightgbm, "LGBM", split, num_leaves=63, n_jobs=n_jobs, verbose=-1), None
    parameters = {"max_leaves": 63, "max_depth": 0, "grow_policy": "lossguide", "enable_categorical": True}
    yield "XGBoost", create_estimator(xgboost, "XGB", split, **parameters, learning_rate=0.1, n_jobs=n_jobs), None
    if isinstance(split.X, np.ndarray):
        for family, parameters, max_rows in (
            ("HistGradientBoosting", {"max_leaf_nodes": 63, "early_stopping": False}, None),
            ("GradientBoosting", {"max_features": "sqrt"}, SLOW_MODEL_ROW_COUNT),
            ("RandomForest", {"max_features": "sqrt", "n_jobs": n_jobs}, SLOW_MODEL_ROW_COUNT),
        ):
            yield family, create_estimator(ensemble, family, split, **parameters), max_rows


def predict_with_onnx(model, X):
    """Export `model` to ONNX, and return the graph's last output for `X`: the probabilities or the predicted values."""
    session = onnxruntime.InferenceSession(boscage.to_onnx(model).SerializeToString())
    if isinstance(X, np.ndarray):
        return session.run(None, {"X": X})[-1]
    inputs = {
        graph_input.name: column.astype(object if graph_input.type == "tensor(string)" else float).to_numpy()[:, None]
        for graph_input, (_, column) in zip(session.get_inputs(), X.items(), strict=True)
    }
    return session.run(None, inputs)[-1]


def format_relative_error(actual, expected):
    """Format the maximum absolute error as a fraction of the largest expected magnitude."""
    return f"{np.abs(actual - expected).max() / np.abs(expected).max():.0e}"


def compare_prediction_times(models, X, n_calls):
    """Return the converted model's formatted milliseconds per call and speed-up, and each model's predictions."""

    def predict_repeatedly(predict):
        for _ in range(n_calls):
            predictions = predict(X)
        return predictions

    calls = {name: partial(predict_repeatedly, get_predict_method(model)) for name, model in models.items()}
    times, predictions = measure_min_times(calls, repeats=5, budget_seconds=1.5)
    return [f"{1000 * times['converted'] / n_calls:.3g}", f"{times['source'] / times['converted']:.1f}x"], predictions


def main():
    datasets = select_datasets(__doc__, DATASETS)
    print_header("Table", "Source", "Error", "Error in ONNX", "All rows, ms", "Source", "One row, ms", "Source")
    for name, split in datasets:
        X_onnx = split.X_test[:ONNX_ROW_COUNT]
        for source_name, source, max_rows in iterate_source_models(split):
            converted = boscage.convert(source.fit(split.X[:max_rows], split.y[:max_rows]))
            get_predict_method(converted)(split.X_test)  # load the kernels before timing
            models = {"source": source, "converted": converted}
            batch_timings, predictions = compare_prediction_times(models, split.X_test, 1)
            single_row_timings, _ = compare_prediction_times(models, split.X_test[:1], SINGLE_ROW_CALL_COUNT)
            expected = predictions["source"]
            conversion_error = format_relative_error(predictions["converted"], expected)
            onnx_error = format_relative_error(predict_with_onnx(converted, X_onnx), expected[:ONNX_ROW_COUNT])
            print_row(name, source_name, conversion_error, onnx_error, *batch_timings, *single_row_timings)
        booster = create_estimator(boscage, "GradientBoosting", split, random_state=0).fit(split.X, split.y)
        onnx_error = format_relative_error(predict_with_onnx(booster, X_onnx), get_predict_method(booster)(X_onnx))
        print_row(name, "Boscage's defaults", "", onnx_error, "", "", "", "")


if __name__ == "__main__":
    main()
