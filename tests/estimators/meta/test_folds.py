"""Test fold construction and out-of-fold predictions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_predict
from sklearn.svm import SVC

from boscage.estimators.meta.cross_fit import CrossFitSpec, predict_out_of_fold
from boscage.estimators.meta.folds import MemberDataset, make_folds

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 3))
Y = X[:, 0] + RNG.normal(size=90)
CLASSES = np.digitize(Y, [-0.5, 0.5])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("has_groups", [False, True])
def test_default_folds_test_each_row_once_and_train_on_every_class_with_two_units(seed, has_groups):
    rng = np.random.default_rng(seed)
    groups = np.r_[0, 1, rng.integers(0, 12, 88)] if has_groups else None
    classes = np.r_[2, 2, rng.integers(0, 2, 88)]
    folds = make_folds(None, X, classes, True, groups, seed)
    assert len(folds) == 5
    assert_array_equal(np.sort(np.concatenate([fold.test for fold in folds])), np.arange(90))
    for train, test in folds:
        assert set(classes[train]) == {0, 1, 2}
        assert not has_groups or not set(groups[train]) & set(groups[test])


def test_integer_cv_is_stratified():
    counts = [np.bincount(CLASSES[fold.test]) for fold in make_folds(4, X, CLASSES, True)]
    assert np.ptp(counts, axis=0).max() <= 1


def test_time_series_fold_excludes_later_rows_and_tested_groups():
    groups = np.arange(90) // 4
    for train, test in make_folds(TimeSeriesSplit(4), X, Y, False, groups):
        assert_array_equal(train, np.flatnonzero(groups < groups[test[0]]))


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "cv must be"),
        ("five", None, "cv must be"),
        ([], None, "no fold"),
        ([([0, 1], [1, 2])], None, "rows that it tests"),
        ([([0, 1], [90])], None, "row indices from 0 to 89"),
        ([([], [1])], None, "no rows to train"),
        (KFold(3), np.arange(90) % 7, "both sides"),
        (3, np.zeros(90), "only 1 group"),
    ],
)
def test_invalid_cv_is_rejected(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        make_folds(cv, X, Y, False, groups)


def test_out_of_fold_predictions_match_sklearn():
    cv = KFold(4, shuffle=True, random_state=0)
    weights = np.linspace(0.1, 2, 90)
    folds = make_folds(cv, X, CLASSES, True)
    result = predict_out_of_fold(
        CrossFitSpec("linear", LogisticRegression(), MemberDataset(X, CLASSES, 3, weights), folds)
    )
    expected = cross_val_predict(
        LogisticRegression(), X, CLASSES, cv=cv, method="predict_proba", params={"sample_weight": weights}
    )
    assert_allclose(result, expected)


def test_precomputed_kernel_is_sliced_by_rows_and_columns():
    folds = make_folds(3, X, CLASSES, True)
    results = [
        predict_out_of_fold(
            CrossFitSpec("svm", SVC(kernel=kernel), MemberDataset(X_input, CLASSES, 3), folds, "decision_function")
        )
        for kernel, X_input in (("precomputed", X @ X.T), ("linear", X))
    ]
    assert_allclose(*results, atol=1e-6)


def test_out_of_fold_prediction_is_mean_over_test_folds_or_nan():
    folds = make_folds([(range(10, 50), [0, 1]), (range(50, 90), [1, 2])], X, Y, False)
    predictions = predict_out_of_fold(CrossFitSpec("ridge", Ridge(), MemberDataset(X, Y), folds))
    first, second = (Ridge().fit(X[fold.train], Y[fold.train]).predict(X[:3]) for fold in folds)
    assert_allclose(predictions[:3], [first[0], (first[1] + second[1]) / 2, second[2]])
    assert np.isnan(predictions[3:]).all()


def test_class_absent_from_training_fold_gets_zero_probability():
    classes = np.repeat([0, 2, 1], 30)
    folds = make_folds(TimeSeriesSplit(2), X, classes, True)
    predictions = predict_out_of_fold(CrossFitSpec("linear", LogisticRegression(), MemberDataset(X, classes, 3), folds))
    assert_array_equal(predictions[30:60], [[1, 0, 0]] * 30)
    assert_array_equal(predictions[60:] > 0, [[True, False, True]] * 30)
