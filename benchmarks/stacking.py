"""Compare stacking with scikit-learn and mlxtend, and each stack with its best member.

    python benchmarks/stacking.py [--data DIRECTORY] [--only NAME ...] [--parts speed overhead loss]

speed     a forest, extra trees, a booster and a linear model, from Boscage or from scikit-learn and LightGBM
overhead  the same fast scikit-learn members and folds in each library's stack, on synthetic data
loss      the test loss of Boscage's stack divided by its best member's; a small dataset is cross-validated (4 folds)
"""

import argparse
import sys
import warnings
from dataclasses import replace
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
from datasets import TrainTestSplit, create_estimator, make_synthetic_split, select_datasets
from measuring import compute_loss, measure_min_times, print_header, print_row
from mlxtend.classifier import StackingCVClassifier
from sklearn import ensemble
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import boscage

SYNTHETIC_DATASETS = {
    "binary": partial(make_synthetic_split, 10_000),
    "large": partial(make_synthetic_split, 40_000),
    "classes": partial(make_synthetic_split, 5_000, n_classes=5),
    "regression": partial(make_synthetic_split, 5_000, n_classes=0),
}
TIMED_DATASETS = (
    *SYNTHETIC_DATASETS,
    "mammography",
    "magic_telescope",
    "splice",
    "ames_housing",
    "vehicle_claim_fraud",
)
PARTS = ["speed", "overhead", "loss"]
MAX_TRAINING_ROWS = 15_000
MAX_CROSS_VALIDATED_ROWS = 12_000


def add_preprocessing(model, split, categorical_encoder, numeric_transformer="passthrough"):
    """Return a pipeline that transforms a data frame's columns for `model`, or `model` itself for array input."""
    if not hasattr(split.X, "columns"):
        return model
    categorical_columns = make_column_selector(dtype_include="category")
    transformer = make_column_transformer((categorical_encoder, categorical_columns), remainder=numeric_transformer)
    return make_pipeline(transformer, model)


def create_linear_model(split):
    encoder = OneHotEncoder(handle_unknown="ignore", max_categories=30, sparse_output=False)
    model = LogisticRegression() if split.is_classification else Ridge()
    return add_preprocessing(model, split, encoder, make_pipeline(SimpleImputer(), StandardScaler()))


def create_boscage_stack(split, **booster_parameters):
    members = [
        ("forest", create_estimator(boscage, "RandomForest", split, random_state=0)),
        ("extra", create_estimator(boscage, "ExtraTrees", split, random_state=0)),
        ("booster", create_estimator(boscage, "GradientBoosting", split, random_state=0, **booster_parameters)),
        ("linear", create_linear_model(split)),
    ]
    return create_estimator(boscage, "Stacking", split, members, random_state=0)


def create_baseline_stack(split):
    """Return scikit-learn's stack. It fits its members sequentially, each on all cores, so it starts no processes."""
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    members = []
    for family in "RandomForest", "ExtraTrees":
        forest = create_estimator(ensemble, family, split, n_jobs=-1, random_state=0)
        members.append((family, add_preprocessing(forest, split, encoder)))
    members.append(("booster", create_estimator(lightgbm, "LGBM", split, verbose=-1)))
    members.append(("linear", create_linear_model(split)))
    return create_estimator(ensemble, "Stacking", split, members)


def benchmark_speed(datasets):
    """Print the fit time and test loss of the baseline stack and of two Boscage stacks.

    The booster of the "plain" stack has LightGBM's 100 iterations of 31 leaves. The default booster tunes these itself.
    """
    time_titles = "Theirs s", "Plain booster s", "Faster", "Default booster s", "Faster"
    print_header("Table", "Size", *time_titles, "Their loss", "Plain", "Default")
    for dataset_name, split in datasets:
        stacks = {
            "baseline": create_baseline_stack(split),
            "plain": create_boscage_stack(split, learning_rate=0.1, early_stopping=False),
            "default": create_boscage_stack(split),
        }
        # Compile on the full dataset, because some kernels run only for large row counts.
        create_boscage_stack(split, n_estimators=20).set_params(cv=2).fit(split.X, split.y)
        fit_calls = {name: partial(stack.fit, split.X, split.y) for name, stack in stacks.items()}
        times, _ = measure_min_times(fit_calls, repeats=2, budget_seconds=2.0)
        timings = [f"{times['baseline']:.2f}"]
        for name in "plain", "default":
            timings += [f"{times[name]:.2f}", f"{times['baseline'] / times[name]:.1f}x"]
        losses = (f"{compute_loss(stack, split.X_test, split.y_test):.4f}" for stack in stacks.values())
        print_row(dataset_name, split.shape_label, *timings, *losses)


def benchmark_overhead():
    """Print the fit and prediction times of each library's stack with identical members and folds."""
    members = [("bayes", GaussianNB()), ("lda", LinearDiscriminantAnalysis()), ("linear", LogisticRegression())]
    cv = StratifiedKFold(5)
    stacks = {
        "Boscage": boscage.StackingClassifier(members, LogisticRegression(), cv=cv),
        "Boscage's meta-model": boscage.StackingClassifier(members, cv=cv),
        "scikit-learn": ensemble.StackingClassifier(members, LogisticRegression(), cv=cv),
        "mlxtend": StackingCVClassifier([model for _, model in members], LogisticRegression(), use_probas=True, cv=cv),
    }
    print_header("Size", "Step", *stacks)
    for n_rows, n_classes in (500, 2), (50_000, 2), (20_000, 10):
        split = make_synthetic_split(n_rows, 15, n_classes)
        for label, method_name, arguments, repeats in (
            ("fit, ms", "fit", (split.X, split.y), 5),
            ("predict 50,000, ms", "predict_proba", (split.X_test,), 5),
            ("predict 1, ms", "predict_proba", (split.X_test[:1],), 50),
        ):
            calls = {name: partial(getattr(stack, method_name), *arguments) for name, stack in stacks.items()}
            times, _ = measure_min_times(calls, repeats, budget_seconds=1.0)
            print_row(split.shape_label, label, *(f"{1000 * seconds:.2f}" for seconds in times.values()))
        losses = (f"{compute_loss(stack, split.X_test, split.y_test):.4f}" for stack in stacks.values())
        print_row(split.shape_label, "loss", *losses)


def create_evaluation_splits(split):
    """Return four cross-validation splits of a small dataset, or one split of a large one.

    A single small test set is too noisy to resolve a loss difference of 0.5%.
    """
    if len(split.y) + len(split.y_test) > MAX_CROSS_VALIDATED_ROWS:
        return [replace(split, X=split.X[:MAX_TRAINING_ROWS], y=split.y[:MAX_TRAINING_ROWS])]
    X, y = pd.concat([split.X, split.X_test]), np.r_[split.y, split.y_test]
    cv = StratifiedKFold(4) if split.is_classification else KFold(4)
    return [
        TrainTestSplit(X.iloc[train], X.iloc[test], y[train], y[test], split.is_classification)
        for train, test in cv.split(X, y)
    ]


def compute_stack_losses(split):
    """Return the test loss of each member, of the stack, and of the stack with `final_estimator="greedy"`, by name."""
    compute_test_loss = partial(compute_loss, X=split.X_test, y=split.y_test)
    stack = create_boscage_stack(split).fit(split.X, split.y)
    losses = {name: compute_test_loss(member) for name, member in stack.named_estimators_.items()}
    losses["stack"] = compute_test_loss(stack)
    stack.set_params(final_estimator="greedy", warm_start=True).fit(split.X, split.y)
    losses["greedy"] = compute_test_loss(stack)
    return losses


def benchmark_loss(datasets):
    print_header("Table", "Size", "Best member", "Its loss", "Stack / best", "Greedy / best")
    for name, split in datasets:
        splits = create_evaluation_splits(split)
        losses = pd.DataFrame(map(compute_stack_losses, splits)).mean()
        best_member = losses.drop(["stack", "greedy"]).idxmin()
        ratios = (f"{ratio:.3f}" for ratio in losses[["stack", "greedy"]] / losses[best_member])
        print_row(name, splits[0].shape_label, best_member, f"{losses[best_member]:.4f}", *ratios)


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options, remaining_arguments = parser.parse_known_args()
    sys.argv[1:] = remaining_arguments  # parsed by `select_datasets`
    datasets = list(select_datasets(__doc__, SYNTHETIC_DATASETS))
    warnings.simplefilter("ignore")
    if "speed" in options.parts:
        benchmark_speed((name, split) for name, split in datasets if name in TIMED_DATASETS or "--only" in sys.argv)
    if "overhead" in options.parts:
        print()
        benchmark_overhead()
    if "loss" in options.parts:
        print()
        benchmark_loss(datasets)


if __name__ == "__main__":
    main()
