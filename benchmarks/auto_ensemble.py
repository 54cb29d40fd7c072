"""Compare the automatic ensemble with the default booster and CatBoost, or measure how closely it meets `time_limit`.

A dataset with fewer than 40,000 rows is split three times, or once with --quick. CatBoost's loss on those splits is
read from reference.json in the data directory. So is its fit time, unless --time-catboost times the first split.
"""

import argparse
from pathlib import Path

import numpy as np
from boosting_defaults import (
    compute_mean_loss_ratio,
    fit_and_evaluate,
    get_loss_parameters,
    get_split_count,
    read_reference_results,
    time_catboost_fit,
)
from datasets import create_estimator, load_parquet_split, make_synthetic_split, read_manifest
from measuring import compute_loss, print_header, print_row, time_call
from scipy.stats import gmean

import boscage

# Each case is (n_rows, n_classes, time_limit in seconds).
TIME_LIMIT_CASES = [(5_000, 2, 3), (100_000, 2, 10), (100_000, 10, 10), (2_000_000, 0, 10)]


def evaluate_dataset(data_directory, entry, n_splits):
    """Return the shape label, the ensemble's mean loss and mean fit time, and the default booster's mean loss."""
    parameters = {"random_state": 0} | get_loss_parameters(entry)
    results = []
    for seed in range(n_splits):
        split = load_parquet_split(data_directory, entry, seed)
        ensemble = create_estimator(boscage, "AutoEnsemble", split, **parameters, verbose=False)
        booster = create_estimator(boscage, "GradientBoosting", split, **parameters)
        ensemble_loss, ensemble_seconds = fit_and_evaluate(ensemble, split)
        booster_loss, _ = fit_and_evaluate(booster, split)
        results.append((ensemble_loss, ensemble_seconds, booster_loss))
    return split.shape_label, *np.mean(results, axis=0)


def benchmark_accuracy(options):
    reference_results = read_reference_results(options.data)
    booster_ratios = []
    catboost_ratios = []
    time_ratios = []
    print_header("Table", "Shape", "Loss", "/ the booster's", "/ CatBoost's", "Boscage, s", "CatBoost, s", "Time ratio")
    for entry in read_manifest(options.data):
        if options.only and entry["name"] not in options.only:
            continue
        n_splits = 1 if options.quick else get_split_count(entry)
        shape_label, loss, seconds, booster_loss = evaluate_dataset(options.data, entry, n_splits)
        catboost_result = reference_results[entry["name"]]["catboost"]
        if options.time_catboost:
            catboost_seconds = time_catboost_fit(load_parquet_split(options.data, entry), entry)
        else:
            catboost_seconds = catboost_result["seconds"]
        booster_ratios.append(loss / booster_loss)
        catboost_ratios.append(loss / catboost_result["loss"])
        time_ratios.append(seconds / catboost_seconds)
        print_row(
            entry["name"],
            shape_label,
            f"{loss:.5g}",
            f"{booster_ratios[-1]:.3f}",
            f"{catboost_ratios[-1]:.3f}",
            f"{seconds:.3g}",
            f"{catboost_seconds:.3g}",
            f"{time_ratios[-1]:.3f}",
        )
    mean_loss_ratios = (f"**{compute_mean_loss_ratio(ratios):.3f}**" for ratios in (booster_ratios, catboost_ratios))
    print_row("**Geometric mean**", "", "", *mean_loss_ratios, "", "", f"**{gmean(time_ratios):.3f}**")


def benchmark_time_limits():
    print_header("Shape", "Limit, s", "Taken, s", "Members tried", "Loss")
    for n_rows, n_classes, time_limit in TIME_LIMIT_CASES:
        split = make_synthetic_split(n_rows, n_classes=n_classes)
        model = create_estimator(boscage, "AutoEnsemble", split, time_limit=time_limit, verbose=False)
        seconds, _ = time_call(model.fit, split.X, split.y)
        evaluated_count = (model.leaderboard_["folds"] > 0).sum()
        loss = compute_loss(model, split.X_test, split.y_test)
        print_row(split.shape_label, time_limit, f"{seconds:.3g}", evaluated_count, f"{loss:.4g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of Parquet files; without it, time limits are measured")
    parser.add_argument("--only", nargs="*", help="dataset names")
    parser.add_argument("--quick", action="store_true", help="one split, which CatBoost's recorded loss does not match")
    parser.add_argument("--time-catboost", action="store_true")
    options = parser.parse_args()
    for n_classes in 2, 3:  # compile the kernels before timing
        split = make_synthetic_split(200, 15, n_classes, n_test_rows=1)
        boscage.AutoEnsembleClassifier(cv=2, verbose=False).fit(split.X, split.y)
    if options.data:
        benchmark_accuracy(options)
    else:
        benchmark_time_limits()


if __name__ == "__main__":
    main()
