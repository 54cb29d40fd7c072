"""Compare the fit time and test loss of gradient boosting with LightGBM and XGBoost, with equivalent parameters."""

from functools import partial

import lightgbm
import xgboost
from datasets import create_estimator, load_fashion_mnist, make_synthetic_split, select_datasets
from measuring import compute_loss, measure_min_times, print_header, print_row

import boscage

DATASETS = {
    "binary_5k": partial(make_synthetic_split, 5_000),
    "binary_100k": partial(make_synthetic_split, 100_000),
    "binary_500k": partial(make_synthetic_split, 500_000),
    "binary_1m": partial(make_synthetic_split, 1_000_000),
    "regression_1m": partial(make_synthetic_split, 1_000_000, n_classes=0),
    "classes_50k": partial(make_synthetic_split, 50_000, n_classes=5),
    "wide_5k": partial(make_synthetic_split, 5_000, 300),
    "wide_50k": partial(make_synthetic_split, 50_000, 300),
    "fashion_5k": partial(load_fashion_mnist, 5_000),
}


def create_boosters(split, n_jobs=2):
    """Return an unfitted booster from each library: 100 iterations of 63 leaves, with 255 bins."""
    common_parameters = {"n_estimators": 100, "learning_rate": 0.1, "n_jobs": n_jobs}
    boscage_parameters = {
        "max_leaf_nodes": 63,
        "max_depth": None,
        "min_samples_leaf": 20,
        "max_bins": 255,
        "subsample": 1.0,
        "early_stopping": False,
    }
    lightgbm_parameters = {"num_leaves": 63, "min_child_samples": 20, "max_bin": 255, "verbose": -1}
    xgboost_parameters = {
        "max_leaves": 63,
        "max_depth": 0,
        "grow_policy": "lossguide",
        "max_bin": 255,
        "enable_categorical": True,
    }
    return {
        "Boscage": create_estimator(boscage, "GradientBoosting", split, **common_parameters, **boscage_parameters),
        "LightGBM": create_estimator(lightgbm, "LGBM", split, **common_parameters, **lightgbm_parameters),
        "XGBoost": create_estimator(xgboost, "XGB", split, **common_parameters, **xgboost_parameters),
    }


def main():
    datasets = select_datasets(__doc__, DATASETS)
    print_header(
        "Table", "Shape", "Boscage, s", "LightGBM, s", "XGBoost, s", "Speed-up", "Loss", "/ LightGBM's", "/ XGBoost's"
    )
    for name, split in datasets:
        create_boosters(split)["Boscage"].set_params(n_estimators=1).fit(split.X, split.y)  # compile before timing
        models = create_boosters(split)
        fit_calls = {library: partial(model.fit, split.X, split.y) for library, model in models.items()}
        times, _ = measure_min_times(fit_calls, repeats=5)
        loss, *baseline_losses = (compute_loss(model, split.X_test, split.y_test) for model in models.values())
        speedup = min(times["LightGBM"], times["XGBoost"]) / times["Boscage"]
        print_row(
            name,
            split.shape_label,
            *(f"{seconds:.3g}" for seconds in times.values()),
            f"{speedup:.1f}x",
            f"{loss:.4g}",
            *(f"{loss / baseline_loss:.3f}" for baseline_loss in baseline_losses),
        )


if __name__ == "__main__":
    main()
