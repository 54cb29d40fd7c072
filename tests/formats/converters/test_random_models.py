"""Conversion, saving and loading of models with random hyperparameters, fitted on random data."""

from random import Random

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble
from support.threshold_rows import (
    EDGE_CASE_VALUES,
    assert_same_predictions,
    bin_by_quantile,
    make_numeric_matrix,
    sample_near_thresholds,
)

import boscage

PARAMETER_GRIDS = {
    (lightgbm, "LGBM"): {
        "n_estimators": [1, 7],
        "num_leaves": [2, 9, 200],
        "max_bin": [3, 255, 1000],
        "min_child_samples": [1, 20],
        "boosting_type": ["gbdt", "dart"],
        "zero_as_missing": [False, True],
        "use_missing": [True, True, False],
        "extra_trees": [False, True],
        "n_jobs": [1],
        "verbose": [-1],
    },
    (xgboost, "XGB"): {
        "n_estimators": [1, 7],
        "max_depth": [1, 4, 12],
        "tree_method": ["hist", "exact", "approx"],
        "num_parallel_tree": [1, 3],
        "gamma": [0, 3],
        "n_jobs": [1],
    },
    (ensemble, "HistGradientBoosting"): {"max_iter": [1, 7], "max_bins": [2, 255], "min_samples_leaf": [1, 20]},
    (ensemble, "RandomForest"): {"n_estimators": [1, 7], "max_leaf_nodes": [2, 30, None], "ccp_alpha": [0, 0.01]},
    (ensemble, "ExtraTrees"): {"n_estimators": [1, 7], "max_depth": [1, None], "max_features": [1, None]},
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("library", "class_prefix"), PARAMETER_GRIDS, ids=[class_prefix for _, class_prefix in PARAMETER_GRIDS]
)
def test_converted_model_matches_source_before_and_after_saving(library, class_prefix, seed, tmp_path):
    rng = Random(f"{class_prefix} {seed}")
    parameters = {name: rng.choice(values) for name, values in PARAMETER_GRIDS[library, class_prefix].items()}
    X, y = make_numeric_matrix(rng.choice([12, 300]), seed)
    X *= [rng.choice([1, 1, 1e-20, 1e20]) for _ in X.T]
    n_classes = rng.choice([0, 0, 2, 4])
    source = getattr(library, class_prefix + ("Classifier" if n_classes else "Regressor"))(
        **parameters, random_state=seed
    )
    converted = boscage.convert(source.fit(X, bin_by_quantile(y, n_classes) if n_classes else y))
    converted.save(tmp_path / "model")
    thresholds_by_column = np.split(converted.trees_.cuts, converted.trees_.cut_starts[1:-1])
    rows = np.vstack([X, sample_near_thresholds(thresholds_by_column, EDGE_CASE_VALUES, n_rows=600)])
    for model in converted, boscage.load(tmp_path / "model"):
        assert_same_predictions(model, source, rows, 1e-5 if library is xgboost else 1e-12)
