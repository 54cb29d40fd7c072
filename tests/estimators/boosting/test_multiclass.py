"""Test multiclass boosting: trees with vector leaves, and per-class trees that grow in parallel."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone
from sklearn.metrics import log_loss
from support.training_data import bin_into_classes, make_boosting_classifier, make_mixed_data, make_numeric_data

from boscage import GradientBoostingClassifier, load
from boscage.estimators.meta.cross_fit import CrossFitSpec

ONE_OUTPUT_PER_TREE = "one_output_per_tree"
MULTI_OUTPUT_TREE = "multi_output_tree"


def make_blobs(n_rows, n_classes):
    """Return five features and balanced labels. Each class is a Gaussian cluster."""
    rng = np.random.default_rng(0)
    y = rng.permutation(n_rows) % n_classes
    centers = 2 * rng.normal(size=(n_classes, 5))
    return centers[y] + rng.normal(size=(n_rows, 5)), y


@pytest.mark.parametrize("convert_input", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("l1", "l2"), [(0, 1), (0.5, 3)])
def test_vector_leaves_take_one_newton_step_per_class(convert_input, l1, l2):
    n_rows = 900
    n_classes = 7
    rng = np.random.default_rng(1)
    X, y = make_blobs(n_rows, n_classes)
    X = convert_input(np.column_stack([X, np.eye(40)[y + rng.integers(0, 30, n_rows)]]))
    weights = rng.integers(0, 4, n_rows)
    model = make_boosting_classifier(
        n_estimators=3, learning_rate=0.1, reg_alpha=l1, reg_lambda=l2, multi_strategy=MULTI_OUTPUT_TREE
    )
    model.fit(X, y, weights)
    assert model.trees_.n_trees == model.n_estimators_ == 3

    staged_scores = [np.tile(model.baseline_, (n_rows, 1)), *model.staged_decision_function(X)]
    for scores, next_scores in pairwise(staged_scores):
        steps = next_scores - scores
        _, leaf_indices = np.unique(steps.round(9), axis=0, return_inverse=True)
        same_leaf_weights = (leaf_indices[:, None] == leaf_indices) * weights
        probabilities = softmax(scores, axis=1)
        neg_gradients = same_leaf_weights @ (np.eye(n_classes)[y] - probabilities)
        hessians = same_leaf_weights @ (n_classes / (n_classes - 1) * probabilities * (1 - probabilities))
        assert leaf_indices.max() > 9
        assert_allclose(steps, 0.1 * (neg_gradients - neg_gradients.clip(-l1, l1)) / (hessians + l2), atol=1e-7)


def test_many_classes_default_to_vector_leaves_with_lower_loss():
    X, y = make_blobs(1800, 20)
    model, per_class_model = (
        GradientBoostingClassifier(random_state=0, multi_strategy=strategy).fit(
            X[:900], y[:900], eval_set=(X[900:], y[900:])
        )
        for strategy in ("auto", ONE_OUTPUT_PER_TREE)
    )
    assert model.trees_.n_trees == model.n_estimators_
    assert per_class_model.trees_.n_trees == 20 * per_class_model.n_estimators_
    assert log_loss(y[900:], model.predict_proba(X[900:])) < per_class_model.validation_loss_.min()


@pytest.mark.parametrize("parameters", [{"n_estimators": 5}, {"early_stopping": False}, {"line_search": True}])
def test_fixed_iteration_count_or_line_search_defaults_to_one_tree_per_class(parameters):
    model = GradientBoostingClassifier(learning_rate=1.0, **parameters)
    model.fit(*make_blobs(90, 10), callbacks=[lambda _: True])
    assert model.trees_.leaf_size == 1


def test_cross_fit_folds_inherit_the_tuned_multi_strategy():
    X, y = make_blobs(200, 10)
    model = GradientBoostingClassifier(random_state=0).fit(X, y, callbacks=[lambda state: state.number == 4])
    fold_parameters = CrossFitSpec("", model, None).with_tuned_iterations(model).fold_parameters
    fold_model = clone(model).set_params(**fold_parameters).fit(X, y)
    assert fold_model.trees_.leaf_size == 10


def test_vector_leaf_model_is_invariant_to_threads_warm_start_and_saving(tmp_path):
    frame, y = make_mixed_data(5000)
    y = bin_into_classes(y, 5)
    shared = {"subsample": 0.8, "path_smoothing": 8.0, "early_stopping": "auto", "multi_strategy": MULTI_OUTPUT_TREE}
    expected = make_boosting_classifier(**shared).fit(frame, y).predict_proba(frame)
    model = make_boosting_classifier(n_estimators=4, n_jobs=2, warm_start=True, **shared).fit(frame, y)
    model.set_params(n_estimators=10, multi_strategy="auto").fit(frame, y).save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict_proba(frame), expected)
    with pytest.raises(ValueError, match="cannot change multi_strategy"):
        model.set_params(multi_strategy=ONE_OUTPUT_PER_TREE).fit(frame, y)


def test_parallel_class_trees_equal_sequential_class_trees(monkeypatch, tmp_path):
    monkeypatch.setattr("boscage.parallel.thread_pool.count_usable_cores", lambda: 3)
    monkeypatch.setattr("boscage.parallel.thread_pool.AdaptiveThreadLimit.record_cpu_utilization", lambda *_: None)
    frame, y = make_mixed_data(3000)
    weights = np.random.default_rng(0).lognormal(size=3000)
    for n_jobs in 1, 3:
        model = make_boosting_classifier(n_estimators=2, subsample=0.8, colsample_bytree=0.8, n_jobs=n_jobs)
        model.fit(frame, bin_into_classes(y, 50), weights)
        model.set_params(n_jobs=None).save(tmp_path / str(n_jobs))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


def test_vector_leaf_shap_values_sum_to_the_scores():
    X, y = make_numeric_data()
    model = make_boosting_classifier(multi_strategy=MULTI_OUTPUT_TREE).fit(pd.DataFrame(X), bin_into_classes(y, 4))
    assert_allclose(model.shap_values(X).sum(axis=1) + model.expected_value_, model.decision_function(X), atol=1e-6)


def test_line_search_rejects_vector_leaves():
    with pytest.raises(ValueError, match="line_search needs multi_strategy"):
        make_boosting_classifier(line_search=True, multi_strategy=MULTI_OUTPUT_TREE).fit(*make_blobs(60, 3))
