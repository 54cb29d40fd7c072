"""Measure how often a cascade's miss rate exceeds the bound, its review load against baselines, and its latency."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from datasets import DATA_OPTION_HELP, load_parquet_split, make_synthetic_split, read_manifest
from lightgbm import LGBMClassifier
from mapie.risk_control import BinaryClassificationController
from measuring import measure_min_times, print_header, print_row
from scipy.stats import sem

from boscage import CascadeClassifier, GradientBoostingClassifier, RandomForestClassifier
from boscage.estimators.cascade.calibration import CalibrationTarget
from boscage.estimators.cascade.training import split_calibration_rows
from boscage.estimators.meta.folds import MemberDataset

DATASET_NAMES = ["mammography", "creditcard_fraud", "cover_anomaly", "vehicle_claim_fraud"]
MAX_MISS_RATE = 0.05
CONFIDENCE = 0.95
LARGE_DATASET_ROWS = 100_000


def create_cascade(stages, seed, **parameters):
    return CascadeClassifier(stages, MAX_MISS_RATE, CONFIDENCE, seed, **parameters)


def select_manifest_entries(options):
    entries = read_manifest(options.data) if options.data else []
    return [entry for entry in entries if entry["name"] in options.only]


def benchmark_bound(options):
    """Print the fraction of calibrations whose true miss rate exceeds `MAX_MISS_RATE`.

    The calibration rows are drawn from a fixed population, so the true miss rate of each calibration is known exactly.
    """
    split = make_synthetic_split(6000, n_classes=5)
    rng = np.random.default_rng(0)
    y = split.y == 4
    y_population = split.y_test == 4
    X_positive = split.X_test[y_population]
    small_forests = [("few", RandomForestClassifier(3)), ("more", RandomForestClassifier(10))]
    cases = [("default stages", None, 1), ("tied scores", small_forests, 1), ("groups of 5", None, 5)]
    print_header("Case", "Calibrations", "Bound exceeded", "Standard error", "Mean miss rate", "Mean review load")
    for case_name, stages, group_size in cases:
        model = create_cascade(stages, seed=0).fit(split.X, y)
        miss_rates = []
        review_loads = []
        for _ in range(options.draws):
            rows = rng.integers(len(y_population), size=1000).repeat(group_size)
            groups = np.arange(len(rows)) // group_size if group_size > 1 else None
            model.recalibrate(split.X_test[rows], y_population[rows], groups=groups)
            miss_rates.append(1 - model.predict(X_positive).mean())
            review_loads.append(model.summary().review_load.value)
        violation_rate = np.mean(np.array(miss_rates) > MAX_MISS_RATE)
        standard_error = np.sqrt(CONFIDENCE * (1 - CONFIDENCE) / len(miss_rates))
        fractions = violation_rate, standard_error, np.mean(miss_rates), np.mean(review_loads)
        print_row(case_name, len(miss_rates), *(f"{fraction:.1%}" for fraction in fractions))


def predict_with_mapie(split, seed):
    """Return 1 for each test row that LightGBM, with a threshold calibrated by MAPIE, sends to review, otherwise 0.

    MAPIE gets its most favorable configuration: a fine threshold grid over the observed scores, and fixed-sequence
    testing, which needs no multiple-testing correction.
    """
    target = CalibrationTarget(MAX_MISS_RATE, confidence=CONFIDENCE)
    train_rows, calibration_rows = split_calibration_rows(MemberDataset(None, split.y), 1, None, target, None, seed)
    X_calibration, y_calibration = split.X.iloc[calibration_rows], split.y[calibration_rows]
    # With its default parameters, LightGBM diverges when positives are rare.
    model = LGBMClassifier(n_estimators=200, learning_rate=0.05, reg_lambda=1, n_jobs=1, verbose=-1)
    model.fit(split.X.iloc[train_rows], split.y[train_rows])
    scores = model.predict_proba(X_calibration)[y_calibration == 0, 1]
    thresholds = np.unique(np.r_[0, np.quantile(scores, np.linspace(0, 1, 400)), np.linspace(scores.max(), 1, 100)])
    controller = BinaryClassificationController(
        model.predict_proba,
        "recall",
        1 - MAX_MISS_RATE,
        CONFIDENCE,
        list_predict_params=thresholds,
        fwer_method="fixed_sequence",
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        controller.calibrate(X_calibration, y_calibration)
    return np.ones(len(split.y_test)) if controller.best_predict_param is None else controller.predict(split.X_test)


def benchmark_review_load(options):
    """Print each method's review load and miss rate. All methods use the same training and calibration rows."""
    method_names = ["Cascade", "Last stage alone", "LightGBM and MAPIE"]
    if options.passed:
        method_names.append('train_on="passed"')
    titles = [f"{name}: load (missed)" for name in method_names]
    print_header("Table", "Splits", *titles, "Load less MAPIE's, ± standard error", "Cleared by the first stage")
    for entry in select_manifest_entries(options):
        n_splits = options.splits if entry["rows"] < LARGE_DATASET_ROWS else max(options.splits // 10, 2)
        results = []  # (review load, miss rate) by split and method
        first_stage_clear_rates = []
        for seed in range(n_splits):
            split = load_parquet_split(options.data, entry, seed)
            cascade = create_cascade(None, seed).fit(split.X, split.y)
            single_stage = create_cascade([("full", GradientBoostingClassifier())], seed).fit(split.X, split.y)
            predictions = [model.predict(split.X_test) for model in (cascade, single_stage)]
            predictions.append(predict_with_mapie(split, seed))
            if options.passed:
                trained_on_passed = create_cascade(None, seed, train_on="passed").fit(split.X, split.y)
                predictions.append(trained_on_passed.predict(split.X_test))
            results.append([(flags.mean(), 1 - flags[split.y_test == 1].mean()) for flags in predictions])
            first_stage_clear_rates.append(1 - cascade.summary().stages[0].pass_rate)
        load_differences = [cascade_result[0] - mapie_result[0] for cascade_result, _, mapie_result, *_ in results]
        print_row(
            entry["name"],
            len(results),
            *(f"{review_load:.1%} ({miss_rate:.1%})" for review_load, miss_rate in np.mean(results, axis=0)),
            f"{100 * np.mean(load_differences):+.1f} ± {100 * sem(load_differences):.1f}",
            f"{np.mean(first_stage_clear_rates):.0%}",
        )


def benchmark_speed(options):
    """Print the time of `decide` against that of the last stage's `predict_proba` on all test rows."""
    print_header("Table", "Rows", "decide", "Last stage's predict_proba", "Ratio", "Review load", "Missed")
    for entry in select_manifest_entries(options):
        split = load_parquet_split(options.data, entry)
        cascade = CascadeClassifier(random_state=0).fit(split.X, split.y)
        calls = {
            "cascade": partial(cascade.decide, split.X_test),
            "last stage": partial(cascade.estimators_[-1].predict_proba, split.X_test),
        }
        times, results = measure_min_times(calls, repeats=15)
        is_cleared = (results["cascade"]["decision"] == "clear").to_numpy()
        print_row(
            entry["name"],
            f"{len(split.X_test):,}",
            *(f"{1000 * seconds:.1f} ms" for seconds in times.values()),
            f"{times['cascade'] / times['last stage']:.2f}",
            f"{1 - is_cleared.mean():.1%}",
            f"{is_cleared[split.y_test == 1].mean():.1%}",
        )


def main():
    benchmarks = {"bound": benchmark_bound, "load": benchmark_review_load, "speed": benchmark_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--data", type=Path, help=DATA_OPTION_HELP)
    parser.add_argument("--only", nargs="*", default=DATASET_NAMES, help="dataset names")
    parser.add_argument("--splits", type=int, default=20, help="splits per dataset; a tenth as many for a large one")
    parser.add_argument("--draws", type=int, default=1000, help="simulated calibrations per case")
    parser.add_argument("--passed", action="store_true", help='also measure train_on="passed"')
    options = parser.parse_args()
    for name in options.parts:
        benchmarks[name](options)
        print()


if __name__ == "__main__":
    main()
