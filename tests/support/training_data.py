"""Seeded datasets and small boosters without early stopping, for the training and estimator tests."""

import hashlib

import numpy as np
import pandas as pd
import scipy.sparse

import boscage
from boscage import GradientBoostingClassifier, GradientBoostingRegressor

SMALL_BOOSTER_PARAMS = {
    "n_estimators": 10,
    "learning_rate": 0.3,
    "early_stopping": False,
    "random_state": 0,
    "n_jobs": 1,
}

# The defaults without early stopping. Passing them explicitly prevents `early_stopping=True` from changing them.
FIXED_DEFAULT_PARAMS = {
    "max_leaf_nodes": 31,
    "colsample_bynode": 1.0,
    "rows_per_threshold": None,
    "path_smoothing": 0.0,
    "derive_features": False,
    "reg_lambda": 1.0,
    "min_samples_leaf": 2,
}


def make_boosting_regressor(**parameters):
    return GradientBoostingRegressor(**SMALL_BOOSTER_PARAMS | parameters)


def make_boosting_classifier(**parameters):
    return GradientBoostingClassifier(**SMALL_BOOSTER_PARAMS | parameters)


def make_numeric_data(n_rows=600, n_columns=4, seed=0):
    """Return standard normal columns and a noisy target that depends on the first three."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    return X, 2 * X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 0] * X[:, 2] + rng.normal(0, 0.5, n_rows)


def make_mixed_data(n_rows=600, seed=0):
    """Return a frame with numeric columns, missing values and a text column with rare categories, and its target."""
    X, y = make_numeric_data(n_rows, seed=seed)
    rng = np.random.default_rng([seed, 1])
    towns = rng.geometric(0.15, n_rows)
    frame = pd.DataFrame(np.where(rng.random(X.shape) < [0, 0.2, 0.01, 0], np.nan, X), columns=list("abcd"))
    frame["town"] = [f"t{town}" if town != 4 else None for town in towns]
    return frame, y + 2 * np.sin(7.0 * towns)


def bin_into_classes(y, n_classes):
    """Return `n_classes` equally frequent class labels that increase with `y`."""
    return y.argsort().argsort() * n_classes // len(y)


def predict_proba_or_values(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def compute_model_digests(n_rows, n_jobs):
    """Fit models that together run every training kernel, and return a digest of each one's outputs."""
    frame, y = make_mixed_data(n_rows)
    rng = np.random.default_rng(0)
    weights = 10 ** rng.uniform(-6, 6, n_rows) * (rng.random(n_rows) < 0.9)
    X_wide = np.column_stack([make_numeric_data(n_rows)[0], rng.integers(0, 9, (n_rows, 70))])
    densities = np.where(np.arange(X_wide.shape[1]) < 2, 1, 0.05)
    X_sparse = scipy.sparse.csr_array(X_wide * (rng.random(X_wide.shape) < densities))
    sampling_params = {"subsample": 0.7, "colsample_bytree": 0.9, "colsample_bylevel": 0.9, "colsample_bynode": 0.7}
    constraint_params = {"monotonic_cst": {"a": 1}, "interaction_cst": "pairwise", "reg_alpha": 0.1}
    boosting_cases = [
        (make_boosting_regressor(max_leaf_nodes=300, min_samples_leaf=2), frame, y, None),
        (make_boosting_regressor(**sampling_params), X_wide, y, weights),
        (make_boosting_regressor(), X_sparse, y, None),
        (make_boosting_regressor(loss="huber", **constraint_params), frame, y, weights),
        (make_boosting_regressor(loss="quantile", quantile=[0.2, 0.8], subsample=0.8), frame, y, None),
        (make_boosting_regressor(loss="tweedie", line_search=True), frame, np.maximum(y, 0), None),
        (make_boosting_regressor(loss=lambda y, scores: scores - y), frame, y, None),
        (make_boosting_classifier(max_leaf_nodes=100, **sampling_params), frame, y > 0, None),
        (make_boosting_classifier(), frame, bin_into_classes(y, 3), weights),
    ]
    digests = []
    for model, X, targets, sample_weight in boosting_cases:
        model.set_params(n_estimators=3, n_jobs=n_jobs)
        model.fit(X, targets, sample_weight, eval_set=(X[:100], targets[:100]))
        digests.append(compute_digest([*_collect_outputs(model, X), model.validation_loss_]))
    cart_cases = [
        (boscage.RandomForestClassifier(3, class_weight="balanced_subsample"), frame, y > 0, None),
        (
            boscage.RandomForestClassifier(3, max_split_samples=500, voting="hard"),
            X_wide,
            bin_into_classes(y, 12),
            None,
        ),
        (
            boscage.RandomForestClassifier(3, criterion="entropy", ccp_alpha=1e-3),
            frame,
            bin_into_classes(y, 3),
            weights,
        ),
        (boscage.RandomForestRegressor(3, max_leaf_nodes=50, monotonic_cst={"a": 1}), frame, y, None),
        (boscage.ExtraTreesClassifier(3, colsample_bytree=0.5, max_depth=12), X_sparse, bin_into_classes(y, 5), None),
        (boscage.ExtraTreesRegressor(3), frame, y, None),
        (boscage.DecisionTreeRegressor(criterion="poisson", max_depth=8), frame, np.c_[y**2, y > 0], weights),
        (boscage.AdaBoostClassifier(n_estimators=3), frame, bin_into_classes(y, 3), None),
        (boscage.AdaBoostRegressor(n_estimators=3), frame, y, weights),
    ]
    for model, X, targets, sample_weight in cart_cases:
        model.set_params(random_state=0, n_jobs=n_jobs).fit(X, targets, sample_weight)
        digests.append(compute_digest(_collect_outputs(model, X)))
    return digests


def _collect_outputs(model, X):
    return predict_proba_or_values(model, X), predict_proba_or_values(model, X[:1]), model.feature_importances_


def compute_digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]
