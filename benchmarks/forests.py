"""Compare random forests, extra trees and AdaBoost with scikit-learn and oneDAL, with equal parameters."""

import pickle
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import sklearn.ensemble
import sklearnex.ensemble
from datasets import create_estimator, load_fashion_mnist, make_synthetic_split, select_datasets
from measuring import measure_min_times, print_header, print_row

import boscage

DATASETS = {
    "binary_2k": partial(make_synthetic_split, 2_000),
    "binary_100k": partial(make_synthetic_split, 100_000, n_test_rows=100_000),
    "regression_30k": partial(make_synthetic_split, 30_000, n_classes=0),
    "classes_30k": partial(make_synthetic_split, 30_000, n_classes=20),
    "fashion_20k": partial(load_fashion_mnist, 20_000),
}
BASELINE_LIBRARIES = {"scikit-learn": sklearn.ensemble, "oneDAL": sklearnex.ensemble}


def create_models(family, split):
    """Return an unfitted model of `family` from each library that implements it, by library name."""
    libraries = {"Boscage": boscage} | BASELINE_LIBRARIES
    if family == "AdaBoost":
        del libraries["oneDAL"]
        parameters = {"n_estimators": 20, "random_state": 0}
    else:
        parameters = {"n_estimators": 30, "n_jobs": 2, "random_state": 0, "min_samples_leaf": 1}
        parameters["max_features"] = "sqrt" if split.is_classification else 1.0
    return {name: create_estimator(library, family, split, **parameters) for name, library in libraries.items()}


def to_numeric_array(table):
    """Return `table` as float32, with ordinal codes for categorical columns, which the baselines do not support."""
    if not isinstance(table, np.ndarray):
        table = table.apply(lambda column: column.cat.codes if column.dtype == "category" else column).fillna(0)
    return np.ascontiguousarray(table, np.float32)


def format_speedups(times):
    """Format Boscage's time in seconds, then its speed-up over each baseline library."""
    speedups = [f"{times[name] / times['Boscage']:.1f}x" if name in times else "-" for name in BASELINE_LIBRARIES]
    return [f"{times['Boscage']:.3g}", *speedups]


def benchmark_prediction(models, X):
    for rows, repeats in (X, 5), (X[:1], 200):
        calls = {library: partial(model.predict_proba, rows) for library, model in models.items()}
        times, _ = measure_min_times(calls, repeats)
        print_row("", f"{len(rows):,} new", "RandomForest predict", *format_speedups(times), "")


def benchmark_model_size(models):
    """Print the sizes of Boscage's model file and pickle, as fractions of the size of scikit-learn's pickle."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "forest"
        models["Boscage"].save(path)
        file_size = path.stat().st_size
    pickle_size = len(pickle.dumps(models["Boscage"]))
    baseline_size = len(pickle.dumps(models["scikit-learn"]))
    ratios = f"{file_size / baseline_size:.2f} saved, {pickle_size / baseline_size:.2f} in memory"
    print_row("", "", "RandomForest size", "", f"{ratios}, of {baseline_size / 1e6:.0f} MB", "", "")


def main():
    print_header("Table", "Shape", "Job", "Boscage, s", "scikit-learn", "oneDAL", "Accuracy or R² of each")
    for name, split in select_datasets(__doc__, DATASETS):
        X, X_test = to_numeric_array(split.X), to_numeric_array(split.X_test)
        for family in "RandomForest", "ExtraTrees", "AdaBoost":
            create_models(family, split)["Boscage"].set_params(n_estimators=1).fit(X, split.y)  # compile before timing
            models = create_models(family, split)
            fit_calls = {library: partial(model.fit, X, split.y) for library, model in models.items()}
            times, _ = measure_min_times(fit_calls, budget_seconds=2)
            scores = ", ".join(f"{model.score(X_test, split.y_test):.3f}" for model in models.values())
            print_row(name, split.shape_label, f"{family} fit", *format_speedups(times), scores)
            if family == "RandomForest" and name == "binary_100k":
                benchmark_prediction(models, X_test)
                benchmark_model_size(models)


if __name__ == "__main__":
    main()
