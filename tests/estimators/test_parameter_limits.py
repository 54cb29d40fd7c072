"""Test random combinations of extreme parameter values on edge-case tables, targets and weights.

Each fit must raise `ValueError`, or give a model whose predictions contain no NaN and are unchanged by saving and
loading. `run.py bounds` runs this module with bounds checking enabled.
"""

from random import Random

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.base import is_classifier
from support.estimator_registry import clone_with_parameters, parametrize_estimators, predict_scores

import boscage

N_FITS = 12
TINY = 5e-324  # the smallest positive float64
HUGE = 1.79e308  # close to the largest finite float64
LARGE_INTEGERS = [2**31 - 1, 2**31, 2**63 - 1, 10**30]
FRACTIONS = [TINY, 0.01, 1 - 1e-16, 1.0]
PENALTIES = [0.0, TINY, 1e30, HUGE]
EXTREME_PARAMETER_VALUES = {
    "n_estimators": [1],
    "max_bins": [2, 3, 255],
    "max_depth": [1, None, *LARGE_INTEGERS],
    "max_leaf_nodes": [2, 257, None, *LARGE_INTEGERS],
    "min_samples_leaf": [1, 1, 1, TINY, 0.5, *LARGE_INTEGERS],
    "min_samples_split": [2, TINY, 1.0, *LARGE_INTEGERS],
    "min_weight_fraction_leaf": [TINY, 0.5],
    "max_features": [1, *FRACTIONS, *LARGE_INTEGERS],
    "max_split_samples": [1, 2, 16, *LARGE_INTEGERS],
    "n_thresholds": [2, 256, *LARGE_INTEGERS],
    "max_samples": [1, *FRACTIONS],
    "splitter": ["random"],
    "class_weight": ["balanced", {0: TINY, 1: 1e20}, {0: 0}],
    "monotonic_cst": [{0: 1}, {0: -1}],
    "interaction_cst": [[], [[]], [[0]], "no_interactions"],
    "learning_rate": [TINY, 1e30, HUGE],
    "rows_per_threshold": [TINY, 1.0, HUGE],
    "validation_fraction": FRACTIONS,
    "n_folds": [1, 100],
    "n_iter_no_change": [1, *LARGE_INTEGERS],
    "quantile": FRACTIONS,
    "power": [1.0, 1 + 1e-15, 2.0],
    "random_state": [2**63 - 1],
    **dict.fromkeys(["subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"], FRACTIONS),
    **dict.fromkeys(["reg_alpha", "reg_lambda", "path_smoothing", "min_impurity_decrease", "ccp_alpha"], PENALTIES),
    **dict.fromkeys(["line_search", "early_stopping", "derive_features", "bootstrap", "balanced_sampling"], (True,)),
    **dict.fromkeys(["oob_score", "oob_importance", "bootstrap_features"], (True,)),
}


def generate_edge_case_table(rng, n_rows):
    """Return a dense, sparse or mixed-type table with extreme, constant and sparse columns. Column 0 is numeric."""
    extreme_values = np.array([-np.inf, -HUGE, -TINY, -0.0, 0, TINY, 1, HUGE, np.inf, np.nan])
    columns = [rng.normal(size=n_rows), rng.choice(extreme_values, n_rows), np.full(n_rows, np.nan), np.zeros(n_rows)]
    sparse_shape = n_rows, rng.choice([0, 4, 61, 600])
    nonzero_values = (1.0, rng.choice(extreme_values, sparse_shape), rng.normal(size=sparse_shape))[rng.integers(3)]
    sparse_columns = np.where(rng.random(sparse_shape) < rng.choice([0.003, 0.03]), nonzero_values, 0)
    matrix = np.column_stack([*rng.permutation(columns), sparse_columns])
    if rng.random() < 0.6:
        return scipy.sparse.csr_array(matrix) if rng.random() < 0.5 else matrix[:, : rng.choice([1, 9, 999])]
    categories = rng.integers(rng.choice([1, 2, 65, 256, 10**6]), size=n_rows).astype(str)
    return pd.DataFrame(matrix).assign(**{"9999": categories})


def generate_edge_case_target(rng, n_rows, is_classification):
    """Return labels of up to 70 classes, or positive values of extreme spread or magnitude."""
    if is_classification:
        return np.arange(n_rows) % rng.choice([2, 2, 3, 5, 9, 33, 70])
    return np.exp(rng.normal(size=n_rows) * rng.choice([0, 1, 30])).clip(max=1e30) * rng.choice([1, 1, 1e-290, 1e69])


def generate_edge_case_weights(rng, n_rows):
    """Return None, or weights that are tiny, span hundreds of orders of magnitude, or are zero except in one row."""
    options = (
        None,
        None,
        np.full(n_rows, rng.choice([TINY, 1e-250])),
        10 ** rng.uniform(-300, 26, n_rows),
        np.where(np.arange(n_rows) == 0, 1e30, 0.0),
    )
    return options[rng.integers(len(options))]


def generate_cases(model, seeds):
    """Yield (parameters, X, y, sample_weight) for each seed, with up to three parameters set to extreme values."""
    names = sorted({key.rpartition("__")[2] for key in model.get_params()} & EXTREME_PARAMETER_VALUES.keys())
    for seed in seeds:
        random = Random(f"{seed} {type(model).__name__} {getattr(model, 'loss', '')}")
        rng = np.random.default_rng(random.getrandbits(32))
        n_rows = random.choice([2, 5, 33, 257, 700])
        selected_names = random.sample(names, random.randint(0, 3))
        parameters = {name: random.choice(EXTREME_PARAMETER_VALUES[name]) for name in selected_names}
        X = generate_edge_case_table(rng, n_rows)
        y = generate_edge_case_target(rng, n_rows, is_classifier(model))
        default_parameters = {"n_estimators": 4, "min_samples_leaf": 1, "n_jobs": random.choice([1, 1, 2])}
        yield default_parameters | parameters, X, y, generate_edge_case_weights(rng, n_rows)


# The other estimators only delegate to these.
@parametrize_estimators("tree", "forest", "extra", "bagging", "adaboost", "boosting")
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_extreme_fit_raises_value_error_or_round_trips_through_model_file(model, tmp_path):
    n_fitted = 0
    for parameters, X, y, weights in generate_cases(model, range(N_FITS)):
        try:
            fitted_model = clone_with_parameters(model, **parameters).fit(X, y, weights)
        except ValueError:
            continue
        fitted_model.save(tmp_path / "model")
        expected = predict_scores(fitted_model, X)
        assert not np.isnan(expected).any(), parameters
        assert_array_equal(predict_scores(boscage.load(tmp_path / "model"), X), expected)
        n_fitted += 1
    assert n_fitted >= N_FITS // 4
