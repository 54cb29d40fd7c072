"""Compare gradient boosting with CatBoost, both with their default parameters.

A dataset with fewer than 40,000 rows is split three times. CatBoost is slow, so it is timed on the first split only,
and its mean loss over all splits is read from reference.json in the data directory.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from datasets import DATA_OPTION_HELP, create_estimator, load_parquet_split, read_manifest
from measuring import compute_loss, print_header, print_row, time_call
from scipy.stats import gmean
from sklearn.metrics import mean_poisson_deviance

import boscage

MIN_ROWS_FOR_SINGLE_SPLIT = 40_000
LOSS_RATIO_BOUNDS = (0.8, 1.25)


def read_reference_results(data_directory):
    """Return the recorded `loss` and `seconds` of the baseline libraries, by dataset name and library."""
    return json.loads((data_directory / "reference.json").read_text())


def get_split_count(entry):
    return 3 if entry["rows"] < MIN_ROWS_FOR_SINGLE_SPLIT else 1


def get_loss_parameters(entry):
    return {"loss": "poisson"} if entry.get("notes", "").startswith("Count target") else {}


def compute_mean_loss_ratio(ratios):
    """Return the geometric mean of the clipped `ratios`, so that a dataset with a loss near 0 cannot dominate it."""
    return gmean(np.clip(ratios, *LOSS_RATIO_BOUNDS))


def fit_and_evaluate(model, split):
    """Fit `model`, and return its loss on the test rows and the fit time in seconds."""
    seconds, _ = time_call(model.fit, split.X, split.y)
    if getattr(model, "loss", None) == "poisson":
        return mean_poisson_deviance(split.y_test, model.predict(split.X_test)), seconds
    return compute_loss(model, split.X_test, split.y_test), seconds


def time_catboost_fit(split, entry):
    """Return the time in seconds of one CatBoost fit with default parameters."""
    import catboost

    categorical_columns = split.X.select_dtypes("category").columns.tolist()
    X = split.X.astype(dict.fromkeys(categorical_columns, object))
    X = X.fillna(dict.fromkeys(categorical_columns, "(missing)"))
    parameters = {"loss_function": "Poisson"} if get_loss_parameters(entry) else {}
    model = create_estimator(catboost, "CatBoost", split, verbose=0, allow_writing_files=False, **parameters)
    seconds, _ = time_call(model.fit, X, split.y, cat_features=categorical_columns)
    return seconds


def evaluate_dataset(data_directory, entry):
    """Return the shape label, Boscage's mean loss, and the fit times of Boscage and CatBoost on the first split."""
    losses = []
    for seed in reversed(range(get_split_count(entry))):  # ends with seed 0, the split that is timed
        split = load_parquet_split(data_directory, entry, seed)
        model = create_estimator(boscage, "GradientBoosting", split, random_state=0, **get_loss_parameters(entry))
        loss, seconds = fit_and_evaluate(model, split)
        losses.append(loss)
    return split.shape_label, np.mean(losses), seconds, time_catboost_fit(split, entry)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_OPTION_HELP)
    data_directory = parser.parse_args().data
    reference_results = read_reference_results(data_directory)
    for n_classes in 2, 3:  # compile the kernels before timing
        boscage.GradientBoostingClassifier().fit(np.arange(5000)[:, None], np.arange(5000) % n_classes)
    loss_ratios = []
    time_ratios = []
    print_header("Table", "Shape", "Loss", "/ CatBoost's", "Boscage, s", "CatBoost, s", "Time ratio")
    for entry in read_manifest(data_directory):
        shape_label, loss, boscage_seconds, catboost_seconds = evaluate_dataset(data_directory, entry)
        loss_ratios.append(loss / reference_results[entry["name"]]["catboost"]["loss"])
        time_ratios.append(boscage_seconds / catboost_seconds)
        print_row(
            entry["name"],
            shape_label,
            f"{loss:.5g}",
            f"{loss_ratios[-1]:.3f}",
            f"{boscage_seconds:.3g}",
            f"{catboost_seconds:.3g}",
            f"{time_ratios[-1]:.3f}",
        )
    mean_loss_ratio = compute_mean_loss_ratio(loss_ratios)
    print_row("**Geometric mean**", "", "", f"**{mean_loss_ratio:.3f}**", "", "", f"**{gmean(time_ratios):.3f}**")


if __name__ == "__main__":
    main()
