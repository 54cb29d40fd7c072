"""Unit tests of the automatic ensemble's feature crosses, kernel learner, elimination and budgets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from boscage.data.schema import EncodedTable, Schema
from boscage.estimators.auto.budget import plan_folds, plan_refit
from boscage.estimators.auto.candidate import FitContext, FitRequest, sample_row_indices
from boscage.estimators.auto.dense_learners import LinearLearner
from boscage.estimators.auto.feature_crosses import (
    RATIO,
    FeatureCrosses,
    find_categorical_crosses,
    find_numeric_crosses,
)
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.auto.validation_results import FoldResult, ValidationResults
from boscage.estimators.meta.folds import MemberDataset, make_folds
from boscage.metrics.losses import SquaredError

SQUARED_ERROR = SelectionMetric({"loss": "squared_error"}, SquaredError())


def make_dataset(X, y, n_classes=0):
    return MemberDataset(EncodedTable(*Schema.infer_and_encode(X)), np.asarray(y), n_classes)


def make_refit_context(X, y):
    return FitContext.from_datasets(make_dataset(X, y), None, SQUARED_ERROR, seed=0)


def test_true_ratio_is_the_best_numeric_cross():
    X = np.exp(np.random.default_rng(0).normal(size=(2000, 5)))
    y = np.log(X[:, 3] / X[:, 1]).round() % 2
    best_cross = find_numeric_crosses(make_refit_context(X, y), core_count=1)[0]
    assert set(best_cross.columns) == {1, 3}
    assert best_cross.operation == RATIO


def test_true_interaction_is_the_best_categorical_cross_with_one_category_per_combination():
    rng = np.random.default_rng(0)
    codes = rng.integers(20, size=(8000, 4))
    y = rng.normal(size=(20, 20))[codes[:, 0], codes[:, 2]]
    context = make_refit_context(pd.DataFrame(codes).astype({0: str}), y)
    best_cross = find_categorical_crosses(context, core_count=1)[0]
    assert best_cross.columns == [0, 2]
    table = FeatureCrosses(np.arange(0), [], [best_cross]).transform_table(context.train_data.X.table)
    assert_array_equal(pd.factorize(table.get_column(0))[0], pd.factorize(codes @ [20, 0, 1, 0])[0])


def test_random_target_yields_no_categorical_cross():
    rng = np.random.default_rng(0)
    context = make_refit_context(rng.integers(20, size=(4000, 4)), rng.normal(size=4000))
    assert not find_categorical_crosses(context, core_count=1)


def test_kernel_model_matches_scikit_learn_nystroem_ridge():
    X = np.random.default_rng(0).normal(size=(200, 3))
    y = np.sin(X[:, 0]) * X[:, 1]
    context = make_refit_context(X, y)
    request = FitRequest("kernel", core_count=1, is_past_deadline=lambda: False, tuned_value=np.log(0.1))
    network = LinearLearner(landmark_count=30)(context, request).model
    nystroem = Nystroem(gamma=1, n_components=30).fit(network.landmarks)
    features = nystroem.transform(network.encoder.transform(context.train_data.X.table, np.float64))
    expected = Ridge(0.1).fit(features, y).predict(features)
    assert_allclose(network.predict_encoded(context.train_data.X, core_count=1), expected, atol=1e-3)


def test_only_redundant_candidate_is_eliminated_and_its_score_stays_comparable():
    rng = np.random.default_rng(0)
    fold_targets = rng.normal(size=(2, 4000))
    noise = rng.normal(size=(2, 4000))
    errors = {"boosting": noise[0], "independent": 2 * noise[1], "correlated": 2 * noise[0]}
    validation = ValidationResults(SQUARED_ERROR.loss, list(errors))
    for fold_index, error_scale in enumerate([1, 3]):
        validation.add_fold(MemberDataset(None, fold_targets[fold_index]))
        for name in validation.active_candidates:
            predictions = fold_targets[fold_index] + error_scale * errors[name]
            validation.fold_results.setdefault(name, {})[fold_index] = FoldResult(None, predictions, 0, 0, 0)
        validation.eliminate_candidates()
    scores, weights, _ = validation.select_weights()
    assert weights == pytest.approx({"boosting": 0.8, "independent": 0.2}, abs=0.03)  # inverse-variance weights
    assert scores["correlated"] == pytest.approx(4 * scores["boosting"])


def test_row_sample_contains_every_class():
    y = np.r_[np.zeros(997, int), 1, 2, 3]
    rows = sample_row_indices(np.arange(1000), make_dataset(y[:, None], y, n_classes=4), row_count=10, seed=0)
    assert len(rows) <= 13
    assert set(y[rows]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("positive_period", "use_all_folds", "expected_fold_count"), [(2, False, 1), (2, True, 5), (1000, False, 5)]
)
def test_large_table_uses_one_fold_unless_a_class_is_rare_or_cv_is_set(
    positive_period, use_all_folds, expected_fold_count
):
    y = (np.arange(120_000) % positive_period == 0).astype(int)
    data = make_dataset(y[:, None], y, n_classes=2)
    folds = plan_folds(make_folds(None, None, y, True), data, SQUARED_ERROR, use_all_folds, np.inf, seed=0)
    assert len(folds) == expected_fold_count


def test_fold_size_grows_with_the_time_budget():
    y = np.arange(120_000.0)
    data = make_dataset(y[:, None], y)
    folds = make_folds(None, None, y, False)
    row_counts = [len(plan_folds(folds, data, SQUARED_ERROR, False, seconds, 0)[0].train) for seconds in (1, 4, np.inf)]
    assert row_counts[0] < row_counts[1] < row_counts[2] == 96_000


def test_shrinking_budget_coarsens_then_subsamples_then_skips_the_refit():
    plans = {budget: plan_refit(1000, 100, budget, large_fold_model_count=0) for budget in (np.inf, 30, 5, 1)}
    assert plans[np.inf] == (1000, False)
    assert plans[30] == (1000, True)
    assert 100 < plans[5][0] < 1000
    assert plans[1][0] == 0
