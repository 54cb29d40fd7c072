"""Class and sample weights in ensembles of fully grown trees, where they take effect through the row samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.utils.class_weight import compute_sample_weight

from boscage import BaggingClassifier, ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor
from boscage.training.cart.bootstrap import create_bootstrap_sampler, create_class_weight_sampler

PARAMS = {"n_estimators": 41, "random_state": 0, "n_jobs": 1}


def make_imbalanced_data(intercept):
    """Return 1,500 training rows and their labels, and test rows of the rare class."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(40_000, 5))
    y = (intercept + 1.5 * X[:, 0] + rng.logistic(size=len(X)) > 0).astype(int)
    return X[:1500], y[:1500], X[1500:][y[1500:] == 1]


@pytest.mark.parametrize("intercept", [-3, -5])
@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize("class_weight", ["balanced", "balanced_subsample", {1: 50}])
def test_class_weight_moves_recall_toward_heavier_class(forest_class, class_weight, intercept):
    X, y, X_rare = make_imbalanced_data(intercept)
    lowered, unweighted, raised = (
        forest_class(class_weight=weight, **PARAMS).fit(X, y).predict(X_rare).mean()
        for weight in ({0: 20}, None, class_weight)
    )
    assert lowered < unweighted < raised


@pytest.mark.parametrize("ensemble_class", [RandomForestClassifier, BaggingClassifier])
@pytest.mark.parametrize("groups", [None, np.arange(1500)])
def test_balanced_sample_weight_raises_recall(ensemble_class, groups):
    X, y, X_rare = make_imbalanced_data(-3)
    model = ensemble_class(**PARAMS)
    unweighted = model.fit(X, y, groups=groups).predict(X_rare).mean()
    assert (
        model.fit(X, y, compute_sample_weight("balanced", y), groups=groups).predict(X_rare).mean() > 1.5 * unweighted
    )


def test_oversampling_raises_recall():
    X, y, X_rare = make_imbalanced_data(-3)
    rows = np.arange(len(y)).repeat(1 + 8 * y)
    model = RandomForestClassifier(**PARAMS)
    assert model.fit(X[rows], y[rows]).predict(X_rare).mean() > 1.5 * model.fit(X, y).predict(X_rare).mean()


def test_rows_of_negligible_weight_do_not_affect_predictions():
    X = np.random.default_rng(0).random((400, 2))
    is_corrupt = np.arange(400) % 2 == 0
    model = RandomForestRegressor(**PARAMS).fit(X, 100.0 * is_corrupt, np.where(is_corrupt, 1e-9, 1))
    assert not model.predict(X).any()


def test_heavily_weighted_rows_have_out_of_bag_predictions():
    X, y, _ = make_imbalanced_data(-5)
    model = RandomForestClassifier(class_weight="balanced", oob_score=True, random_state=0).fit(X, y)
    assert np.isfinite(model.oob_decision_function_).all()


@pytest.mark.parametrize("sampling", ["rows", "groups", "without replacement"])
def test_expected_weight_in_sample_is_proportional_to_row_weight(sampling):
    weights = np.array([0, 1, 1, 2, 3, 0, 5, 8, 2, 60.0])
    if sampling == "without replacement":
        sampler, draw_weights = create_class_weight_sampler(0, weights, None)
    else:
        groups = np.arange(10, dtype=np.int32) // 2 if sampling == "groups" else None
        sampler, draw_weights = create_bootstrap_sampler(0, 10, weights, None, groups, None)
    mean_weights = np.mean([sampler.compute_row_counts(index) for index in range(20_000)], axis=0) * draw_weights
    assert_allclose(mean_weights / mean_weights.sum(), weights / weights.sum(), rtol=0.1)
