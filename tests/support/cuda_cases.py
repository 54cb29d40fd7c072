"""Boosting fits that must give the same bits on a CUDA device as on the CPU. Each takes the row count and a device."""

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.testing import assert_array_equal

from boscage import GradientBoostingClassifier, GradientBoostingRegressor

CONVENTIONAL = {"early_stopping": False, "learning_rate": 0.3, "min_samples_leaf": 3}


def make_frame(n_rows):
    """Return numeric columns with and without missing values, a categorical column, and a target that uses all."""
    rng = np.random.default_rng(0)
    value_count = max(6, n_rows // 50)
    numbers = rng.integers(0, value_count, (2, n_rows)) / value_count
    is_missing = rng.random((2, n_rows)) < 0.2
    codes = np.minimum(rng.geometric(max(0.06, 20 / n_rows), n_rows), 40)
    y = 2 * numbers[0] + np.where(is_missing[0], 1.5, numbers[1]) + np.sin(2.0 * codes) + rng.normal(0, 0.3, n_rows)
    frame = pd.DataFrame(
        {
            "complete": numbers[0],
            "constant": 1.0,
            "incomplete": np.where(is_missing[0], np.nan, numbers[1]),
            "category": pd.Series(codes.astype(str)).mask(is_missing[1]),
        }
    )
    return frame, y


def bin_into_classes(y, n_classes):
    return np.argsort(np.argsort(y)) * n_classes // len(y)


def fit_conventional_regressor(n_rows, **parameters):
    return GradientBoostingRegressor(**CONVENTIONAL | parameters).fit(*make_frame(n_rows))


def fit_default_classifier(n_rows, **parameters):
    """Cover random thresholds, column sampling, smoothing, validation folds and the refit."""
    X, y = make_frame(n_rows)
    return GradientBoostingClassifier(n_iter_no_change=2, n_folds=2, **parameters).fit(X, bin_into_classes(y, 2))


def fit_constrained_regressor(n_rows, **parameters):
    X, y = make_frame(n_rows)
    constraints = {"monotonic_cst": {"incomplete": -1, "complete": 1}, "interaction_cst": "pairwise", "reg_alpha": 0.5}
    return GradientBoostingRegressor(**CONVENTIONAL | constraints | parameters).fit(X, y)


def fit_weighted_tweedie(n_rows, **parameters):
    X, y = make_frame(n_rows)
    rng = np.random.default_rng(1)
    weights = rng.choice([0, 0.01, 1, 1e6], n_rows)
    model = GradientBoostingRegressor(
        loss="tweedie", early_stopping=False, subsample=0.7, colsample_bylevel=0.7, **parameters
    )
    exposure = rng.uniform(0.5, 2, n_rows)
    eval_arguments = {"eval_set": (X[:20], np.exp(y[:20] / 2)), "eval_exposure": exposure[:20]}
    return model.fit(X, np.exp(y / 2), weights, exposure=exposure, **eval_arguments)


def fit_quantiles(n_rows, **parameters):
    """Cover renewed leaves of two outputs, with tied residuals and a monotone constraint."""
    X, y = make_frame(n_rows)
    loss = {"loss": "quantile", "quantile": [0.2, 0.5], "monotonic_cst": {"complete": 1}}
    return GradientBoostingRegressor(**CONVENTIONAL | loss | parameters).fit(X, np.round(y, 1))


def fit_weighted_huber(n_rows, **parameters):
    X, y = make_frame(n_rows)
    model = GradientBoostingRegressor(loss="huber", subsample=0.8, **parameters)
    return model.fit(X, y, np.random.default_rng(1).uniform(0.5, 2, n_rows))


def fit_softmax(n_rows, **parameters):
    X, y = make_frame(n_rows)
    return GradientBoostingClassifier(max_depth=2, **parameters).fit(X, bin_into_classes(y, 3))


def fit_vector_leaves(n_rows, **parameters):
    X, y = make_frame(n_rows)
    model = GradientBoostingClassifier(multi_strategy="multi_output_tree", subsample=0.8, **parameters)
    return model.fit(X, bin_into_classes(y, 5), np.random.default_rng(1).uniform(0.5, 2, n_rows))


def fit_sparse_regressor(n_rows, **parameters):
    """Cover features that the CPU stores as sparse, in several words of bins."""
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_array(np.eye(20)[rng.integers(0, 20, n_rows)])
    return GradientBoostingRegressor(**CONVENTIONAL | parameters).fit(X, X @ rng.normal(size=20))


CASES = {name.removeprefix("fit_"): case for name, case in globals().items() if name.startswith("fit_")}


def assert_same_model_on_cuda(name, n_rows, **parameters):
    actual, expected = (CASES[name](n_rows, device=device, random_state=0, **parameters) for device in ("cuda", "cpu"))
    assert expected.trees_.splits.size
    for field, expected_array in expected.trees_.__getstate__().items():
        assert_array_equal(getattr(actual.trees_, field), expected_array, err_msg=field)
    assert_array_equal(actual.validation_loss_, expected.validation_loss_)
    assert actual.settings_ == expected.settings_
