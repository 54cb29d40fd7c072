"""Test every estimator in `ALL_ESTIMATORS` for the defects that users of other ensemble libraries have reported.

Where a test does not apply to some estimators, its `parametrize_estimators` decorator gives the reason.
"""

import json
import os
import re
import threading

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from support.estimator_registry import (
    ALL_ESTIMATORS,
    ConversionAdapter,
    clone_with_parameters,
    fit_clone,
    make_target,
    parametrize_estimators,
    predict_scores,
)
from support.processes import run_python_subprocess
from support.training_data import FIXED_DEFAULT_PARAMS, bin_into_classes, make_mixed_data, make_numeric_data

import boscage
from boscage.parallel import thread_pool

TRAINED_BY_SOURCE = "The source library trains it, and the converter tests check it against that library's behavior."
NO_TEXT_SUPPORT = "The source library does not accept text columns."
REJECTS_SPECIAL_NAMES = "The source library rejects special characters in column names."
SPLITS_DUPLICATE_ROWS = "Cross-validation puts the copies of a row in different folds."


def assert_fits_exactly(model, X, is_positive):
    """Assert that `model`, fitted on the two-valued target derived from `is_positive`, reproduces it within 0.05."""
    y = make_target(model, is_positive)
    assert_allclose(model.fit(X, y).predict(X).astype(float), y, atol=0.05)


def test_registry_contains_every_public_estimator():
    class_names = {type(model).__name__ for model in ALL_ESTIMATORS.values()}
    class_names |= {"ConvertedClassifier", "ConvertedRegressor"}  # returned by `ConversionAdapter.fit`
    assert {name for name in boscage.__all__ if name.endswith(("Classifier", "Regressor"))} <= class_names


@parametrize_estimators(numeric=NO_TEXT_SUPPORT)
def test_predictions_are_independent_of_declared_categories_and_their_order(model):
    frame, y = make_mixed_data(300)
    model = fit_clone(model, frame.astype({"town": "category"}), y)
    subset = frame[frame["town"].isin(["t2", "t3", "t5"])]
    redeclared = subset.astype({"town": pd.CategoricalDtype(["t5", "t3", "new", "t2"])})
    assert_allclose(predict_scores(model, redeclared), predict_scores(model, frame)[subset.index], rtol=1e-6)


@parametrize_estimators(converted=TRAINED_BY_SOURCE)
@pytest.mark.parametrize("min_samples_leaf", [1, 5])
def test_unseen_category_is_treated_as_infrequent(model, min_samples_leaf):
    frame = pd.DataFrame({"town": ["big"] * 300 + ["small"] * 100 + [f"rare {index}" for index in range(60)]})
    y = make_target(model, np.arange(460) >= 400)
    model = clone_with_parameters(model, min_samples_leaf=min_samples_leaf).fit(frame, y)
    predictions = model.predict(pd.DataFrame({"town": ["unseen", "rare 7", "big"]}))
    assert_allclose(predictions.astype(float), y[[-1, -1, 0]], atol=0.05)


@parametrize_estimators()
def test_columns_are_matched_by_name(model):
    X, y = make_numeric_data(100)
    frame = pd.DataFrame(X, columns=["age", "size", "price", "rooms"])
    model = fit_clone(model, frame, y)
    assert_array_equal(predict_scores(model, frame.iloc[:, ::-1]), predict_scores(model, frame))
    for invalid_frame in frame.rename(columns={"price": "cost"}), frame.drop(columns="price"):
        with pytest.raises(ValueError, match="price"):
            model.predict(invalid_frame)


@parametrize_estimators(lightgbm=REJECTS_SPECIAL_NAMES, xgboost=REJECTS_SPECIAL_NAMES)
def test_column_names_with_special_characters_round_trip_through_model_file(model, tmp_path):
    X, y = make_numeric_data(100, 6)
    names = ["w[kg]", "a,b", 'x:"y"', "größe", "a b", "a_b"]
    model = fit_clone(model, pd.DataFrame(X, columns=names), y)
    model.save(tmp_path / "model")
    loaded_model = boscage.load(tmp_path / "model")
    assert loaded_model.feature_names_in_.tolist() == names
    assert_array_equal(predict_scores(loaded_model, pd.DataFrame(X, columns=names)), predict_scores(model, X))


@parametrize_estimators(numeric=NO_TEXT_SUPPORT)
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (["a", "b", None, np.nan, pd.NA], object),
        (["a", "b", "a", None, None], "string"),
        ([-1, 0, 1, None, None], "Int64"),
        ([True, False, True, None, None], "boolean"),
    ],
    ids=["objects", "strings", "integers", "booleans"],
)
def test_missingness_is_learned_for_every_missing_value_marker(model, values, dtype):
    frame = pd.DataFrame({"x": pd.Series(values * 50, dtype=dtype)})
    assert_fits_exactly(model, frame, frame["x"].isna().to_numpy())


@parametrize_estimators(xgboost="XGBoost treats an absent entry as missing, and so does the converted model.")
def test_absent_sparse_entry_equals_zero(model):
    X, y = make_numeric_data(200, 20)
    X[np.abs(X) < np.where(np.arange(20) < 2, 0.5, 1.7)] = 0
    X_explicit_zeros = scipy.sparse.csr_array(np.ones(X.shape))
    X_explicit_zeros.data[:] = X.ravel()
    tables = X, scipy.sparse.csr_array(X), X_explicit_zeros
    fitted_models = [fit_clone(model, table, y) for table in tables]
    predictions = [predict_scores(fitted_model, table) for fitted_model in fitted_models for table in tables]
    assert_array_equal(predictions, predictions[:1] * 9)


@parametrize_estimators(converted=TRAINED_BY_SOURCE)
def test_fit_rejects_non_finite_targets_and_non_finite_or_negative_weights(model):
    X, _ = make_numeric_data(100)
    y = make_target(model, np.arange(100) % 2 > 0).astype(float)
    for invalid_value in np.nan, np.inf:
        with pytest.raises(ValueError, match=r"\by\b"):
            clone_with_parameters(model).fit(X, np.r_[y[1:], invalid_value])
    for invalid_value in np.nan, np.inf, -1:
        with pytest.raises(ValueError, match="sample_weight"):
            clone_with_parameters(model).fit(X, y, np.r_[np.ones(99), invalid_value])


@parametrize_estimators(
    converted=TRAINED_BY_SOURCE, auto="Its linear models and networks have no splits. The next test covers them."
)
@pytest.mark.parametrize("values", [(0, 5), (0, -5), (5, 0), ("a", "b"), ("b", "a")], ids=str)
def test_missing_value_unseen_in_training_goes_to_larger_child(model, values):
    model = fit_clone(model, pd.DataFrame({"x": np.repeat(values, [60, 140])}), np.arange(200) < 60)
    missing_scores, larger_child_scores = predict_scores(model, pd.DataFrame({"x": [None, values[1]]}))
    assert_allclose(missing_scores, larger_child_scores)


@parametrize_estimators("auto")
def test_missing_value_unseen_in_training_is_not_imputed_as_zero(model):
    predictions = []
    for values in [0, 5], [-5, 0]:
        fitted_model = fit_clone(model, np.repeat(values, [60, 140])[:, None], np.arange(200) < 60)
        predictions.append(predict_scores(fitted_model, [[np.nan]]))
    assert_allclose(*predictions, rtol=1e-4)


@parametrize_estimators(converted=TRAINED_BY_SOURCE)
@pytest.mark.parametrize("pair", [(0, 3e-9), (2**24, 2**24 + 1), (1.7e308, 1.79e308), (-1.79e308, np.inf)], ids=str)
def test_nearly_equal_or_extreme_values_are_separated(model, pair):
    assert_fits_exactly(model, np.repeat(pair, 50)[:, None], np.arange(100) >= 50)


@parametrize_estimators("regressor", converted=TRAINED_BY_SOURCE)
def test_predictions_scale_with_target(model):
    frame, y = make_mixed_data(300)
    y = make_target(model, y)
    expected = clone_with_parameters(model).fit(frame, y).predict(frame)
    for scale in 2.0**-40, 2.0**40:
        assert_allclose(clone_with_parameters(model).fit(frame, y * scale).predict(frame) / scale, expected, rtol=1e-6)


def test_full_portfolio_leaderboard_is_invariant_to_target_scale():
    frame, y = make_mixed_data(150)
    leaderboard, scaled_leaderboard = (
        clone_with_parameters(ALL_ESTIMATORS["auto regressor"]).fit(frame, np.exp(y / 4) * scale).leaderboard_
        for scale in (1, 2.0**40)
    )
    assert leaderboard["member", "weight"].equals(scaled_leaderboard["member", "weight"])
    assert_array_equal(leaderboard["score"] * 2.0**80, scaled_leaderboard["score"])


@parametrize_estimators(numeric=NO_TEXT_SUPPORT)
def test_seeded_predictions_are_bit_identical_for_any_thread_count(model, monkeypatch):
    """`test_processes.py` checks this for the training kernels, on data large enough to occupy every thread."""
    monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: 8)
    X, y = make_mixed_data(300)
    X_large = pd.concat([X] * 10)
    predictions = []
    for n_jobs in 1, 2, 3, 7:
        fitted_model = fit_clone(model, X, y, n_jobs=1 if isinstance(model, ConversionAdapter) else n_jobs)
        predictions.append(predict_scores(fitted_model.set_params(n_jobs=n_jobs), X_large))
    assert_array_equal(predictions, predictions[:1] * 4)


# No other estimator has a best iteration.
@parametrize_estimators(
    "boosting", "lightgbm", "xgboost", early_stopping="With an `eval_set`, it is the same as the other boosters."
)
@pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
def test_best_iteration_is_used_before_and_after_saving(model, tmp_path):
    X, y = make_numeric_data()
    y = make_target(model, y + np.random.default_rng(1).normal(0, 2, len(y)))
    train_set = X[:400], y[:400]
    eval_set = X[400:], y[400:]
    if isinstance(model, ConversionAdapter):
        source = clone_with_parameters(model.source, n_estimators=200).set_params(early_stopping_rounds=5)
        stopped_model = boscage.convert(source.fit(*train_set, eval_set=[eval_set]))
        best_iteration = source.best_iteration_ if isinstance(source, lightgbm.LGBMModel) else source.best_iteration + 1
    else:
        model = clone_with_parameters(model, **FIXED_DEFAULT_PARAMS, early_stopping="auto")
        stopped_model = clone_with_parameters(model, n_estimators=200, early_stopping=True)
        stopped_model.fit(*train_set, eval_set=eval_set)
        best_iteration = stopped_model.validation_loss_.argmin()
        assert best_iteration < len(stopped_model.validation_loss_) - 1
    stopped_model.save(tmp_path / "model")
    expected = predict_scores(clone_with_parameters(model, n_estimators=best_iteration).fit(*train_set), X)
    assert_array_equal(predict_scores(stopped_model, X), expected)
    assert_array_equal(predict_scores(boscage.load(tmp_path / "model"), X), expected)


@parametrize_estimators(converted=TRAINED_BY_SOURCE)
def test_zero_weight_rows_have_no_effect(model):
    n_rows = 400 if isinstance(model, boscage.CascadeClassifier) else 40  # a cascade needs positives for calibration
    X, _ = make_numeric_data(n_rows)
    has_weight = np.arange(n_rows) < n_rows // 10
    weights = has_weight.astype(float)
    y = make_target(model, np.arange(n_rows) % 4 % 3 > 0)
    y_corrupted = np.where(has_weight, y, True if is_classifier(model) else 1e6)
    model = clone_with_parameters(model, min_samples_leaf=1)
    rows = np.flatnonzero(has_weight)
    if getattr(model, "n_estimators", None) == "auto":
        # The holdout is drawn from all rows, so the reference is padded to `n_rows` with other zero-weight rows.
        rows = np.resize(rows, n_rows)
        y = y_corrupted if is_classifier(model) else y
    reference_model = clone_with_parameters(model).fit(X[rows], y[: len(rows)], weights[: len(rows)])
    model.fit(X, y_corrupted, weights)
    assert_allclose(predict_scores(model, X), predict_scores(reference_model, X), rtol=1e-9)


@parametrize_estimators(
    converted=TRAINED_BY_SOURCE,
    early_stopping="It holds out rows for early stopping.",
    extra="It draws its thresholds from random rows.",
    stacking=SPLITS_DUPLICATE_ROWS,
    auto=SPLITS_DUPLICATE_ROWS,
    cascade="It holds out rows, and its calibration ignores weights.",
)
def test_integer_weights_are_equivalent_to_repeated_rows(model):
    frame, y = make_mixed_data(400)
    if isinstance(model, boscage.RandomForestClassifier | boscage.RandomForestRegressor):
        frame = frame.drop(columns="town")  # its noise estimate for a category counts a row once, whatever its weight
    y = make_target(model, y)
    weights = np.random.default_rng(0).integers(0, 4, 400)
    rows = np.arange(400).repeat(weights)
    model = clone_with_parameters(model, min_samples_leaf=1, bootstrap=False)
    expected = predict_scores(clone_with_parameters(model).fit(frame.iloc[rows], y[rows]), frame)
    assert_allclose(predict_scores(model.fit(frame, y, weights), frame), expected, atol=1e-6)


# No other estimator samples rows by class.
@parametrize_estimators("forest", "extra", regressor="It has no classes to balance.")
def test_balanced_sampling_has_unbiased_oob_score_on_random_labels(model):
    X, _ = make_numeric_data(2000)
    y = np.random.default_rng(1).random(2000) < 0.1
    model = clone_with_parameters(
        model, n_estimators=30, bootstrap=True, balanced_sampling=True, oob_score=balanced_accuracy_score
    )
    assert model.fit(X, y).oob_score_ == pytest.approx(0.5, abs=0.05)


@parametrize_estimators("classifier")
@pytest.mark.parametrize("labels", [[-5, 3, 40], ["a", "b", "c"], [False, True]], ids=str)
def test_predictions_are_independent_of_label_encoding(model, labels):
    labels = np.array(labels[:2] if isinstance(model, boscage.CascadeClassifier) else labels)
    X, y = make_numeric_data(150)
    class_indices = bin_into_classes(y, len(labels))
    label_model = clone_with_parameters(model, pos_label=labels[1]).fit(X, labels[class_indices])
    index_model = clone_with_parameters(model).fit(X, class_indices)
    assert_array_equal(predict_scores(label_model, X), predict_scores(index_model, X))
    assert_array_equal(label_model.predict(X), labels[index_model.predict(X)], strict=True)


# No other estimator computes meta-features from user-supplied members.
@parametrize_estimators("stacking")
def test_meta_features_are_out_of_fold_and_in_row_order(model):
    X, _ = make_numeric_data(200)
    y_random = np.random.default_rng(1).integers(0, 2, 200)
    member = KNeighborsClassifier(1) if is_classifier(model) else KNeighborsRegressor(1)
    cv = KFold(4, shuffle=True, random_state=0)
    expected = np.empty(200)
    for train_rows, test_rows in cv.split(X):
        expected[test_rows] = member.fit(X[train_rows], y_random[train_rows]).predict(X[test_rows])
    model.set_params(estimators=[("neighbor", member)], cv=cv).fit(X, y_random)
    assert_array_equal(model.oof_predictions_["neighbor"].reshape(200, -1)[:, -1], expected)
    assert np.mean(expected == y_random) < 0.7


# No other estimator has a `cv` parameter.
@parametrize_estimators("stacking", "auto")
@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), GroupKFold(3), 3], ids=["time series", "grouped", "integer"])
def test_cross_validation_does_not_leak_across_time_or_groups(model, cv):
    """Each group of 10 consecutive rows has one random label, so only leakage across folds gives a low error."""
    groups = np.arange(600) // 10
    X = groups[:, None]
    y_random = np.random.default_rng(1).permutation(60)[groups] % 2
    model = clone_with_parameters(model, cv=cv, max_depth=None)
    model.fit(X, y_random, groups=None if isinstance(cv, TimeSeriesSplit) else groups)
    if hasattr(model, "oof_predictions_"):
        error = np.nanmean((model.oof_predictions_["deep"].reshape(600, -1)[:, -1] - y_random) ** 2)
    else:  # rescale a log loss so that a constant prediction of 0.5 gives 0.25, as with the squared error
        error = model.validation_loss_ * (0.25 / np.log(2) if is_classifier(model) else 1)
    assert error > 0.2


# No other estimator computes weights with an exponential.
@parametrize_estimators("adaboost")
@pytest.mark.parametrize("learning_rate", [5, 1000])
def test_large_learning_rate_gives_finite_predictions(model, learning_rate):
    X, y = make_numeric_data(300)
    model = clone_with_parameters(model, n_estimators=100, learning_rate=learning_rate).fit(X, bin_into_classes(y, 5))
    assert np.isfinite(predict_scores(model, X)).all()
    if is_classifier(model):
        assert_allclose(model.predict_proba(X).sum(axis=1), 1)
        assert_array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))


@parametrize_estimators(
    converted=TRAINED_BY_SOURCE,
    auto="It has no `monotonic_cst` parameter.",
    cascade="Its score comes from whichever stage decides the row.",
)
def test_monotonic_constraint_holds_for_every_loss(model):
    X, y = make_numeric_data()
    model = fit_clone(model, X, y, monotonic_cst=[0, 1, 0, 0], min_samples_leaf=3)
    grid = X[:30].repeat(50, axis=0)
    grid[:, 1] = np.tile(np.linspace(-3, 3, 50), 30)
    increments = np.diff(predict_scores(model, grid).reshape(30, 50, -1)[..., -1])
    assert increments.min() > -1e-12
    assert increments.max() > 0


@parametrize_estimators()
def test_cpu_quota_of_one_core_limits_threads_on_eight_cores(model, monkeypatch):
    """Under CPU contention a `ThreadPool` deactivates threads instead, which `test_processes.py` covers."""
    initial_thread_count = threading.active_count()
    thread_counts = []  # the number of live threads before each `Thread.start`
    original_start = threading.Thread.start

    def record_thread_start(thread):
        thread_counts.append(threading.active_count())
        original_start(thread)

    monkeypatch.setattr(threading.Thread, "start", record_thread_start)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib applies it like a container's CPU quota
    monkeypatch.setattr(thread_pool, "_get_cached_core_count", thread_pool._get_cached_core_count.__wrapped__)
    monkeypatch.setattr(
        "boscage.parallel.parallel_for.start_new_thread", lambda *_: pytest.fail("Prediction started a thread.")
    )
    is_auto = isinstance(model, boscage.AutoEnsembleClassifier | boscage.AutoEnsembleRegressor)
    X, y = make_numeric_data(100 if is_auto else 2_000, 40)
    n_jobs = 1 if isinstance(model, ConversionAdapter) else None
    model = fit_clone(model, X, y, n_jobs=n_jobs, max_depth=4, n_estimators=4)
    if isinstance(model, boscage.ConvertedClassifier | boscage.ConvertedRegressor):
        thread_counts.clear()  # ignore the source library's threads
    predict_scores(model.set_params(n_jobs=None), np.tile(X, (10, 1)))
    # An automatic ensemble runs in one extra thread, while the calling thread waits for SIGINT or the deadline.
    assert max(thread_counts, default=0) <= initial_thread_count + (1 if is_auto else 0)


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    """Run `support.read_only_process`. Return its reports, the child's first, and its home and working directory."""
    home_directory = tmp_path_factory.mktemp("home")
    lines = run_python_subprocess(["-m", "support.read_only_process"], home_directory, HOME=str(home_directory))
    return [json.loads(line) for line in lines], home_directory


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ALL_ESTIMATORS)
def test_forked_child_predictions_match_parent(name, read_only_run):
    (child_report, parent_report), _ = read_only_run
    assert child_report["digests"][name] == parent_report["digests"][name]


def test_estimators_work_on_read_only_file_system_and_write_only_kernel_cache(read_only_run):
    reports, home_directory = read_only_run
    assert reports[-1]["digests"].keys() == ALL_ESTIMATORS.keys()
    rejected_paths = [path for report in reports for path in report["rejected_paths"]]
    assert [path for path in rejected_paths if not re.search("kernels|boscage$", path)] == []
    assert list(home_directory.iterdir()) == []
