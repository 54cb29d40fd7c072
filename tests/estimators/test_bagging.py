"""Test `BaggingClassifier` and `BaggingRegressor`."""

import os
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info

import boscage
from boscage.cli import main
from boscage.estimators.bagging.estimators import BaggingClassifier, BaggingRegressor
from boscage.estimators.forests.decision_tree import DecisionTreeRegressor
from boscage.estimators.meta import executor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
Y = X[:, 0] + X[:, 1] ** 2 + RNG.normal(size=120) / 4
LABELS = np.digitize(Y, [0.3, 1.5])
COLUMN_NAMES = ["w[kg]", "a,b", "^größe$", "a b"]
FRAME_CONSTRUCTORS = [pd.DataFrame, pl.DataFrame, pa.table]
BASE_ESTIMATORS = [None, Ridge(), KNeighborsRegressor(3)]


class Spy(RegressorMixin, BaseEstimator):
    """Records the input, the core budget, the thread limit and the process of its fit."""

    def __init__(self, n_jobs=None):
        self.n_jobs = n_jobs

    def fit(self, X, y, tag=None):
        self.X_ = X
        self.tag_ = tag
        self.core_count_ = self.n_jobs
        self.process_id_ = os.getpid()
        self.thread_count_ = max(pool["num_threads"] for pool in threadpool_info())
        return self

    def predict(self, X):
        assert type(X) is type(self.X_)
        return np.zeros(len(X))


class FailingClassifier(ClassifierMixin, BaseEstimator):
    """Raises an exception in `fit`."""

    def fit(self, X, y):
        raise ZeroDivisionError("injected failure")

    def predict(self, X):
        raise NotImplementedError


def make_column_dict(X, names=COLUMN_NAMES):
    return dict(zip(names, X.T, strict=True))


@parametrize_with_checks(
    [
        BaggingClassifier(),
        BaggingRegressor(),
        # Seeded, because one check requires some member to draw its single invalid row.
        BaggingClassifier(GaussianNB(), random_state=0),
        BaggingRegressor(Ridge(), random_state=0),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{layout}_data": "rows are drawn at random"
        for layout in ("dense", "sparse")
    },
)
def test_bagging_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("bootstrap", [False, True])
def test_prediction_is_mean_of_models_fitted_on_reported_samples(bootstrap):
    weights = RNG.integers(0, 4, len(X))
    draw_weights = np.full(len(X), weights[weights > 0].mean()) if bootstrap else weights
    model = BaggingRegressor(Ridge(), 5, max_samples=50, max_features=0.75, bootstrap=bootstrap, random_state=0)
    model.set_params(bootstrap_features=bootstrap).fit(X, Y, weights)
    expected = []
    for rows, columns in zip(model.estimators_samples_, model.estimators_features_, strict=True):
        assert (len(rows), len(columns), len(set(rows)) < 50) == (50, 3, bootstrap)
        expected.append(Ridge().fit(X[rows][:, columns], Y[rows], draw_weights[rows]).predict(X[:, columns]))
    assert_allclose(model.predict(X), np.mean(expected, axis=0))


@pytest.mark.parametrize("max_features", [1.0, 3])
def test_each_tree_matches_sklearn_on_its_sample_with_or_without_shared_bins(max_features):
    weights = np.random.default_rng(1).uniform(0.2, 2, len(X))  # below the limit, so the draws alone apply them
    model = BaggingRegressor(DecisionTreeRegressor(max_depth=2), 3, max_features=max_features, random_state=0)
    model.fit(X, Y, weights)
    assert len({member.random_state for member in model.estimators_}) == 3
    for member, rows, columns in zip(
        model.estimators_, model.estimators_samples_, model.estimators_features_, strict=True
    ):
        X_sample = X[rows][:, columns]
        reference = sklearn.tree.DecisionTreeRegressor(max_depth=2).fit(X_sample, Y[rows])
        assert_allclose(member.predict(X_sample), reference.predict(X_sample))


def test_bagging_reduces_error_of_deep_trees():
    X_test = RNG.normal(size=(2000, 4))
    tree_error, bagging_error = (
        np.mean((model.fit(X, Y).predict(X_test) - X_test[:, 0] - X_test[:, 1] ** 2) ** 2)
        for model in (DecisionTreeRegressor(random_state=0), BaggingRegressor(n_estimators=30, random_state=0))
    )
    assert bagging_error < 0.85 * tree_error


def test_soft_voting_averages_probabilities_and_hard_voting_counts_votes():
    model = BaggingClassifier(LogisticRegression(), 7, max_samples=30, random_state=0).fit(X, LABELS)
    assert_allclose(model.predict_proba(X), np.mean([member.predict_proba(X) for member in model.estimators_], axis=0))
    votes = np.mean([np.eye(3)[member.predict(X)] for member in model.estimators_], axis=0)
    assert_allclose(model.set_params(voting="hard").predict_proba(X), votes)
    assert_array_equal(model.predict(X), votes.argmax(axis=1))


def test_out_of_bag_estimates_exclude_in_bag_members():
    weights = RNG.uniform(1, 5, len(X))
    with pytest.warns(UserWarning, match="rows were in every member's sample"):
        model = BaggingRegressor(Ridge(), 3, oob_score=True, random_state=0).fit(X, Y + 100, weights)
    outputs = np.ma.array([member.predict(X) for member in model.estimators_])
    for member_index, rows in enumerate(model.estimators_samples_):
        outputs[member_index, rows] = np.ma.masked
    expected = outputs.mean(axis=0).filled(np.nan)
    assert_allclose(model.oob_prediction_, expected)
    is_scored = ~np.isnan(expected)
    y_true = Y[is_scored] + 100
    weights = weights[is_scored]
    variance = np.cov(y_true, aweights=weights, ddof=0)
    assert model.oob_score_ == pytest.approx(
        1 - np.average((y_true - expected[is_scored]) ** 2, weights=weights) / variance
    )


@pytest.mark.parametrize("member", [None, KNeighborsClassifier(1)])
def test_group_sampling_prevents_duplicates_from_inflating_oob_score(member):
    groups = np.arange(len(X)).repeat(3)
    random_labels = np.random.default_rng(1).integers(2, size=len(X))[groups]
    model = BaggingClassifier(member, 30, oob_score=True, random_state=0)
    assert model.fit(X[groups], random_labels).oob_score_ < 0.7  # the copies are detected
    assert model.fit(X[groups], random_labels, groups=groups).oob_score_ == pytest.approx(0.5, abs=0.15)
    for rows in model.estimators_samples_:
        assert not np.ptp(np.bincount(rows, minlength=len(groups)).reshape(-1, 3), axis=1).any()


@pytest.mark.parametrize("has_groups", [False, True])
def test_duplicates_do_not_leak_across_member_cv_folds(has_groups):
    groups = np.arange(len(X)).repeat(3 if has_groups else 1)
    random_labels = np.random.default_rng(1).integers(2, size=len(X))[groups]
    folds = GroupKFold(3) if has_groups else KFold(3, shuffle=True, random_state=0)
    model = BaggingClassifier(GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1]}, cv=folds), 4, random_state=0)
    model.fit(X[groups], random_labels, groups=groups if has_groups else None)
    assert np.mean([member.best_score_ for member in model.estimators_]) < 0.62


@pytest.mark.parametrize("member", [None, LogisticRegression(), LinearSVC()])
def test_outputs_are_aligned_for_members_with_missing_classes(member, tmp_path):
    codes = np.repeat([0, 1, 2], 40)
    X_separable = np.eye(3)[codes] * 10
    model = BaggingClassifier(member, 40, max_samples=3, random_state=0).fit(X_separable, codes)
    assert {len(set(codes[rows])) for rows in model.estimators_samples_} == {1, 2, 3}
    assert_allclose(model.predict_proba(X_separable).sum(axis=1), 1)
    assert_array_equal(model.predict(X_separable), codes)
    if member is not None:
        assert_array_equal(model.decision_function(X_separable).argmax(axis=1), codes)
    model.save(tmp_path / "model")
    assert_array_equal(boscage.load(tmp_path / "model").predict_proba(X_separable), model.predict_proba(X_separable))


@pytest.mark.parametrize("classes", [[1, 2, 3], [-5, 3, 40], ["a", "b", "c"]])
def test_predictions_and_class_weight_are_invariant_to_label_encoding(classes):
    def fit_with_classes(classes):
        member = LogisticRegression(class_weight={classes[1]: 9})
        return BaggingClassifier(member, 3, random_state=0).fit(X, np.array(classes)[LABELS])

    model = fit_with_classes(classes)
    reference = fit_with_classes([0, 1, 2])
    assert_array_equal(model.predict_proba(X), reference.predict_proba(X))
    assert_array_equal(model.predict(X), np.array(classes)[reference.predict(X)], strict=True)


@pytest.mark.parametrize("member", [*BASE_ESTIMATORS, make_pipeline(StandardScaler(), Ridge())])
def test_zero_weight_is_equivalent_to_removing_row(member):
    has_weight = np.arange(len(X)) % 4 == 0
    model = BaggingRegressor(member, 3, max_samples=0.8, random_state=0)
    weighted = model.fit(X, np.where(has_weight, Y, 1e6), has_weight * 1.0).predict(X)
    assert_allclose(weighted, model.fit(X[has_weight], Y[has_weight]).predict(X))


@pytest.mark.parametrize("member", [DummyRegressor(), KNeighborsRegressor(60)])
def test_small_weights_apply_with_or_without_member_weight_support(member):
    y_binary = np.arange(len(X)) % 2
    model = BaggingRegressor(member, 30, max_samples=0.5, random_state=0).fit(X, y_binary, (1 + 2 * y_binary) * 1e-6)
    assert model.predict(X[:1]) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("make_frame", FRAME_CONSTRUCTORS)
@pytest.mark.parametrize("member", BASE_ESTIMATORS)
def test_columns_are_matched_by_name(make_frame, member):
    model = BaggingRegressor(member, 3, bootstrap_features=True, random_state=0)
    expected = model.fit(X, Y).predict(X)
    model.fit(make_frame(make_column_dict(X)), Y)
    assert_allclose(model.predict(make_frame(make_column_dict(X[:, ::-1], COLUMN_NAMES[::-1]))), expected)
    with pytest.raises(ValueError, match="now missing:\n- a b"):
        model.predict(make_frame(make_column_dict(X, [*COLUMN_NAMES[:3], "a_b"])))


@pytest.mark.parametrize("make_frame", FRAME_CONSTRUCTORS)
def test_frames_and_fit_parameters_are_indexed_by_sampled_rows(make_frame):
    frame = make_frame(make_column_dict(X))
    model = BaggingRegressor(Spy(), 2, max_features=2).fit(frame, Y, tag=np.arange(len(X)))
    assert all(len(model.predict(make_other(make_column_dict(X)))) == len(X) for make_other in FRAME_CONSTRUCTORS)
    for spy, rows, columns in zip(
        model.estimators_, model.estimators_samples_, model.estimators_features_, strict=True
    ):
        assert type(spy.X_) is type(frame)
        assert_array_equal(spy.tag_, rows)
        assert_array_equal([np.asarray(spy.X_[COLUMN_NAMES[column]]) for column in columns], X[rows][:, columns].T)


def test_metadata_is_routed_under_its_alias():
    with sklearn.config_context(enable_metadata_routing=True):
        model = BaggingRegressor(Spy().set_fit_request(tag="row"), 1).fit(X, Y, row=np.arange(len(X)))
        assert_array_equal(model.estimators_[0].tag_, model.estimators_samples_[0])


@pytest.mark.parametrize(
    "member", [None, make_pipeline(make_column_transformer((OneHotEncoder(), ["town"])), LogisticRegression())]
)
def test_text_and_missing_values_are_fitted_and_serialized(member, tmp_path):
    frame = pd.DataFrame({"x": X[:, 3], "town": np.array(["007", None, "7"], object)[LABELS]})
    model = BaggingClassifier(member, 20, oob_score=True, random_state=0).fit(frame, LABELS)
    assert model.oob_score_ == 1
    model.save(tmp_path / "model")
    frame.to_csv(tmp_path / "input.csv", index=False)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["predict", str(tmp_path / "model"), str(tmp_path / "input.csv"), "-o", str(tmp_path / "scored.csv")])
    assert_array_equal(pd.read_csv(tmp_path / "scored.csv")["prediction"], LABELS)
    for restored in boscage.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(restored.predict_proba(frame[["town", "x"]]), model.predict_proba(frame))
        assert_array_equal(restored.estimators_samples_, model.estimators_samples_)
        assert_array_equal(restored.oob_decision_function_, model.oob_decision_function_)
        assert repr(restored) == repr(model)


def test_pipeline_member_accepts_list_of_documents():
    texts = [f"word{label} filler" for label in LABELS]
    model = BaggingClassifier(make_pipeline(CountVectorizer(), MultinomialNB()), 3, random_state=0)
    assert_array_equal(model.fit(texts, LABELS).predict(texts), LABELS)


def test_precomputed_kernel_matches_linear_kernel():
    expected = BaggingClassifier(SVC(kernel="linear"), 3, random_state=0).fit(X, LABELS).decision_function(X[:9])
    model = BaggingClassifier(SVC(kernel="precomputed"), 3, random_state=0).fit(X @ X.T, LABELS)
    assert_allclose(model.decision_function(X[:9] @ X.T), expected, atol=1e-6)


@pytest.mark.parametrize("member", [None, KNeighborsRegressor(3)])
def test_sparse_input_matches_dense(member):
    dense = np.where(X > -0.8, X, 0)
    model = BaggingRegressor(member, 3, max_features=3, random_state=0)
    expected = model.fit(dense, Y).predict(dense[:9] + 0.01)
    assert_allclose(model.fit(scipy.sparse.coo_array(dense), Y).predict(dense[:9] + 0.01), expected)


def test_multi_output_matches_single_output():
    Y_multi = np.column_stack([Y, X[:, 2]])
    model = BaggingRegressor(LinearRegression(), 25, oob_score=True, random_state=0)
    multi_output_predictions = model.fit(X, Y_multi).oob_prediction_
    assert_allclose(multi_output_predictions[:, 0], model.fit(X, Y).oob_prediction_)


def test_monotonic_constraint_is_remapped_to_sampled_columns():
    model = BaggingRegressor(DecisionTreeRegressor(monotonic_cst=[0, 1, 0, 0]), max_features=2, random_state=0)
    X_grid = np.outer(np.linspace(-3, 3, 50), [0, 1, 0, 0])
    assert np.diff(model.fit(X, Y).predict(X_grid)).min() >= 0


@pytest.mark.parametrize("member", BASE_ESTIMATORS)
def test_warm_start_matches_single_fit(member):
    reference = BaggingRegressor(member, 25, max_features=3, oob_score=True, random_state=0).fit(X, Y)
    model = BaggingRegressor(member, 4, max_features=3, warm_start=True, random_state=0).fit(X, Y)
    first_member = model.estimators_[0]
    model.set_params(n_estimators=25, oob_score=True).fit(X, Y)
    assert model.estimators_[0] is first_member
    assert_array_equal(model.oob_prediction_, reference.oob_prediction_)
    assert_array_equal(model.estimators_samples_, reference.estimators_samples_)
    with pytest.raises(ValueError, match="same rows as before"):
        model.set_params(n_estimators=26).fit(X[::-1], Y[::-1])
    with pytest.raises(ValueError, match="at least 25"):
        model.set_params(n_estimators=3).fit(X, Y)


@pytest.mark.parametrize("member", [None, LinearSVC(dual=True, tol=0.1)])
def test_predictions_are_bit_identical_for_any_n_jobs(member, monkeypatch):
    monkeypatch.setattr("boscage.parallel.thread_pool.count_usable_cores", lambda: 7 if member is None else 2)
    X_large = np.tile(X, (20, 1))
    method = "predict_proba" if member is None else "decision_function"
    models = [BaggingClassifier(member, 3, n_jobs=n_jobs, random_state=0).fit(X, LABELS) for n_jobs in (1, 2, 3, 7)]
    for model in models[1:]:
        assert_array_equal(getattr(model, method)(X_large), getattr(models[0], method)(X_large))


def test_members_share_one_core_budget(monkeypatch):
    monkeypatch.setattr(executor, "resolve_thread_count", lambda n_jobs: 4)
    initial_pools = threadpool_info()
    with joblib.parallel_config(backend="threading"):
        for n_members, cores_per_member in (1, 4), (2, 2), (5, 1):
            model = BaggingRegressor(Spy(n_jobs=-1), n_members, n_jobs=4).fit(X, Y)
            assert {
                (spy.core_count_, spy.thread_count_ <= cores_per_member, spy.n_jobs) for spy in model.estimators_
            } == {(cores_per_member, True, 1)}
    assert threadpool_info() == initial_pools


def test_short_fit_starts_no_processes():
    assert {spy.process_id_ for spy in BaggingRegressor(Spy(), 3).fit(X, Y).estimators_} == {os.getpid()}


def test_member_error_names_member_and_leaves_model_unchanged():
    model = BaggingClassifier(LogisticRegression(), 2).fit(X, LABELS)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match=r"Member 0 \(LogisticRegression\) failed to predict: .*NaN"):
        model.predict(X * np.nan)
    with pytest.raises(ZeroDivisionError, match=r"Member 0 \(FailingClassifier\) failed to fit: injected failure"):
        model.set_params(estimator=FailingClassifier()).fit(X[:, :2], LABELS > 0)
    assert_array_equal(model.predict_proba(X), expected)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"estimator": LogisticRegression}, {}, "an estimator with fit and predict"),
        ({"estimator": Ridge()}, {}, "is a regressor"),
        ({"estimator": boscage.DecisionTreeClassifier(max_depth=0)}, {}, "Member 0 .* max_depth"),
        ({"voting": "invalid"}, {}, "'soft' or 'hard'"),
        ({"max_features": 5}, {}, "max_features must be <= n_features"),
        ({"max_samples": 121, "bootstrap": False}, {}, "the 120 rows"),
        ({"oob_score": True, "bootstrap": False}, {}, "rows that are left out"),
        ({"oob_score": True}, {"groups": np.zeros(120)}, "No row was left out"),
        ({}, {"sample_weight": -np.ones(120)}, "negative"),
        ({"estimator": KNeighborsClassifier(), "bootstrap": False}, {"sample_weight": LABELS + 1}, "takes no sample_w"),
    ],
)
def test_invalid_parameter_is_rejected(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        BaggingClassifier(**parameters).fit(X, LABELS, **arguments)


def test_file_omits_column_lists_of_members_that_use_all_columns(tmp_path):
    X_wide = scipy.sparse.hstack([scipy.sparse.csr_array(X), scipy.sparse.csr_array((len(X), 20_000))])
    BaggingRegressor(n_estimators=5).fit(X_wide, Y).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 5 * 8 * 20_000
    assert_array_equal(boscage.load(tmp_path / "model").estimators_features_, [np.arange(20_004)] * 5)


def test_file_with_out_of_range_member_column_is_rejected(tmp_path):
    model = BaggingRegressor(n_estimators=2).fit(X, Y)
    model.estimators_features_[1] += 1
    model.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError, match="column is out of range"):
        boscage.load(tmp_path / "model")
