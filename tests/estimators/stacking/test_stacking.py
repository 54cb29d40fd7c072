"""Test `StackingClassifier` and `StackingRegressor`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import ensemble, metrics
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RepeatedKFold, TimeSeriesSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from support.training_data import bin_into_classes, make_mixed_data, make_numeric_data

import boscage
from boscage import StackingClassifier, StackingRegressor
from boscage.estimators.meta.folds import make_folds

X, Y = make_numeric_data(200)
X_ROW_INDICES = np.arange(200.0)[:, None]
FOLDS = KFold(3, shuffle=True, random_state=0)
CLASSIFIERS = [("linear", LogisticRegression()), ("dropped", "drop"), ("bayes", GaussianNB())]


class Spy(RegressorMixin, BaseEstimator):
    """Predicts the mean target, and records the arguments of each call."""

    calls = []  # noqa: RUF012

    def __init__(self, name=""):
        self.name = name

    def fit(self, X, y, sample_weight=None, groups=None, extra=None):
        self.calls.append(
            {"name": self.name, "X": X, "y": y, "weights": sample_weight, "groups": groups, "extra": extra}
        )
        self.mean_ = np.mean(y)
        return self

    def predict(self, X):
        self.calls.append({"name": f"{self.name} predicts", "X": X})
        return np.full(len(X), self.mean_)


@pytest.fixture
def get_calls():
    """Clear the recorded calls, and return a function that selects those with a fit_arguments name."""
    Spy.calls.clear()
    return lambda name: [call for call in Spy.calls if call["name"] == name]


def make_labels(n_classes):
    return np.array(["b", "a", "c"])[bin_into_classes(Y, n_classes)]


def make_native_members(class_suffix):
    booster = getattr(boscage, f"GradientBoosting{class_suffix}")(
        n_estimators=15, early_stopping=False, learning_rate=0.3
    )
    return [("forest", getattr(boscage, f"RandomForest{class_suffix}")(50, max_depth=5)), ("booster", booster)]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(("method", "passthrough"), [("auto", False), ("auto", True), ("predict", False)])
def test_stacking_classifier_matches_sklearn(n_classes, method, passthrough):
    members = [*CLASSIFIERS, ("margins", RidgeClassifier())]
    model, reference = (
        library.StackingClassifier(
            members, LogisticRegression(), cv=FOLDS, stack_method=method, passthrough=passthrough
        ).fit(X, make_labels(n_classes), sample_weight=np.linspace(0.5, 2, 200))
        for library in (boscage, ensemble)
    )
    for name in "transform", "predict_proba", "decision_function":
        assert_allclose(getattr(model, name)(X), getattr(reference, name)(X), atol=1e-8)
    assert_array_equal(model.predict(X), reference.predict(X), strict=True)
    assert_array_equal(model.get_feature_names_out(), reference.get_feature_names_out())
    assert model.stack_method_ == reference.stack_method_


def test_chunked_prediction_matches_sklearn_in_row_order():
    rows = np.random.default_rng(0).normal(size=(40_000, X.shape[1]))
    models = [
        library.StackingClassifier(CLASSIFIERS, LogisticRegression(), cv=FOLDS) for library in (boscage, ensemble)
    ]
    assert_allclose(*(model.fit(X, make_labels(3)).predict_proba(rows) for model in models), atol=1e-8)
    assert_array_equal(*(model.predict(rows) for model in models))


def test_stacking_regressor_matches_sklearn_with_sparse_input_and_predict_params():
    members = [("ridge", Ridge()), ("knn", KNeighborsRegressor())]
    X_sparse = scipy.sparse.csr_array(X)
    models = [
        library.StackingRegressor(members, BayesianRidge(), cv=FOLDS).fit(X, Y) for library in (boscage, ensemble)
    ]
    assert_allclose(*(model.predict(X, return_std=True) for model in models))
    models = [model.set_params(final_estimator=Ridge(), passthrough=True).fit(X_sparse, Y) for model in models]
    assert_allclose(*(model.predict(X_sparse) for model in models))


@pytest.mark.parametrize("cv", [None, FOLDS, "in_sample"])
def test_memorizing_member_is_accurate_only_in_sample(cv):
    noise = np.random.default_rng(0).integers(0, 2, 200)
    model = StackingClassifier([("knn", KNeighborsClassifier(1))], cv=cv).fit(X, noise)
    accuracy = np.mean(model.oof_predictions_["knn"].argmax(axis=1) == noise)
    assert accuracy == 1 if cv == "in_sample" else accuracy < 0.6


@pytest.mark.parametrize("method", ["auto", "predict"])
def test_prefit_members_are_not_refitted_and_keep_their_labels(method):
    y = make_labels(3)
    member = GaussianNB().fit(X[y != "a"], y[y != "a"])
    model = StackingClassifier([("bayes", member)], cv="prefit", stack_method=method).fit(X, y)
    assert model.estimators_ == [member]
    outputs = model.transform(X)
    codes = outputs.argmax(axis=1) if method == "auto" else outputs[:, 0].astype(int)
    assert_array_equal(model.classes_[codes], member.predict(X))
    with pytest.raises(sklearn.exceptions.NotFittedError, match="'bayes'"):
        clone(model).fit(X, y)


@pytest.mark.parametrize("cv", [3, GroupKFold(3), TimeSeriesSplit(3)])
def test_weights_and_groups_are_passed_to_folds_members_and_meta_model(cv, get_calls):
    rows = np.arange(200)
    model = StackingRegressor([("spy", Spy("member")), ("ridge", Ridge())], Spy("meta_model"), cv=cv, n_jobs=1)
    model.fit(X_ROW_INDICES, rows, rows + 1, groups=rows // 7, spy__extra=-rows)
    assert (len(get_calls("member")), len(get_calls("meta_model"))) == (4, 1)
    for call in get_calls("member") + get_calls("meta_model"):
        assert_array_equal([call["weights"], call["groups"]], [call["y"] + 1, call["y"] // 7])
    for fit_call, predict_call in zip(get_calls("member")[1:], get_calls("member predicts"), strict=True):
        assert_array_equal(fit_call["extra"], -fit_call["y"])
        assert not set(fit_call["groups"]) & set(predict_call["X"][:, 0] // 7)
        assert not isinstance(cv, TimeSeriesSplit) or fit_call["y"].max() < predict_call["X"].min()
    assert_array_equal(get_calls("meta_model")[0]["y"], rows[50:] if isinstance(cv, TimeSeriesSplit) else rows)


def test_metadata_is_routed_as_requested(get_calls):
    with sklearn.config_context(enable_metadata_routing=True):
        requesting = Spy("requesting").set_fit_request(extra="other", sample_weight=True, groups=True)
        declining = Spy("declining").set_fit_request(sample_weight=False, groups=False)
        stack = StackingRegressor([("a", requesting), ("b", declining)], cv=2, n_jobs=1)
        search = GridSearchCV(stack, {"cv": [2]}, cv=GroupKFold(2), scoring=lambda model, X, y: 0)
        search.fit(
            X_ROW_INDICES,
            X_ROW_INDICES[:, 0],
            other=-X_ROW_INDICES[:, 0],
            sample_weight=1 + X_ROW_INDICES[:, 0],
            groups=X_ROW_INDICES[:, 0] // 10,
        )
    assert len(get_calls("requesting")) == len(get_calls("declining")) == 9
    for requesting_call, declining_call in zip(get_calls("requesting"), get_calls("declining"), strict=True):
        assert_array_equal(
            [requesting_call["extra"], requesting_call["weights"]], [-requesting_call["y"], requesting_call["y"] + 1]
        )
        assert declining_call["extra"] is declining_call["weights"] is declining_call["groups"] is None


@pytest.mark.parametrize(
    ("parameters", "is_out_of_bag"),
    [({}, True), ({"use_oob": False}, False), ({"cv": FOLDS}, False), ({"cv": FOLDS, "use_oob": True}, True)],
)
def test_forest_uses_out_of_bag_predictions_unless_cv_is_a_splitter(parameters, is_out_of_bag):
    forest = boscage.RandomForestRegressor(50, max_depth=3, random_state=0)
    groups = None if "cv" in parameters else np.arange(200) // 2
    model = StackingRegressor([("forest", forest)], **parameters).fit(X, Y, groups=groups)
    expected = clone(forest).set_params(oob_score=True).fit(X, Y, groups=groups).oob_prediction_
    assert np.array_equal(model.oof_predictions_["forest"], expected) == is_out_of_bag


def test_forest_with_incomplete_out_of_bag_predictions_falls_back_to_folds():
    forest = boscage.RandomForestRegressor(50, max_depth=2, max_samples=4.0, random_state=0)
    results = [StackingRegressor([("forest", forest)], use_oob=use_oob).fit(X, Y) for use_oob in ("auto", False)]
    assert_array_equal(*(model.oof_predictions_["forest"] for model in results))


@pytest.mark.parametrize(("parameters", "n_trees"), [({}, 19), ({"use_oob": False}, 50), ({"cv": FOLDS}, 50)])
def test_forest_without_bootstrap_grows_out_of_bag_fraction_of_trees_per_fold(parameters, n_trees):
    forest = boscage.ExtraTreesRegressor(50, max_depth=3, random_state=0)
    model = StackingRegressor([("extra", forest)], **{"cv": 2} | parameters).fit(X, Y)
    assert_array_equal(model.transform(X)[:, 0], clone(forest).fit(X, Y).predict(X))
    expected = cross_val_predict(forest.set_params(n_estimators=n_trees), X, Y, cv=make_folds(model.cv, X, Y, False))
    assert_array_equal(model.oof_predictions_["extra"], expected)


def test_default_booster_tunes_iterations_once_unless_folds_are_explicit():
    booster = boscage.GradientBoostingRegressor(max_depth=2, derive_features=False, random_state=0, n_jobs=1)
    standalone = clone(booster).fit(X, Y)
    folds = make_folds(2, X, Y, False)
    tuned_once, tuned_per_fold = (
        StackingRegressor([("booster", booster)], cv=cv, n_jobs=1).fit(X, Y) for cv in (2, folds)
    )
    assert_array_equal(tuned_once.transform(X)[:, 0], standalone.predict(X))
    assert_array_equal(tuned_per_fold.oof_predictions_["booster"], cross_val_predict(booster, X, Y, cv=folds))
    errors = [
        metrics.mean_squared_error(Y, model.oof_predictions_["booster"]) for model in (tuned_once, tuned_per_fold)
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.15)


def test_warm_start_refits_only_changed_members_and_matches_cold_fit(get_calls):
    first = make_pipeline(FunctionTransformer(lambda X: X), Spy("first"))
    model = StackingRegressor([("first", first)], cv=2, n_jobs=1).fit(X, Y)
    model.set_params(warm_start=True, estimators=[("ridge", Ridge()), ("first", first), ("second", Spy("second"))])
    model.fit(X.copy(), Y).set_params(final_estimator=Ridge(), passthrough=True).fit(X, Y)
    assert (len(get_calls("first")), len(get_calls("second"))) == (3, 3)
    model.set_params(ridge__alpha=50, second__name="third").fit(X, Y)
    assert (len(get_calls("first")), len(get_calls("third"))) == (3, 3)
    assert_array_equal(model.predict(X), clone(model).fit(X, Y).predict(X))


@pytest.mark.parametrize(
    "overrides",
    [
        {"X": X[::-1]},
        {"y": -Y},
        {"sample_weight": X_ROW_INDICES[:, 0]},
        {"groups": X_ROW_INDICES[:, 0] // 9},
        {"cv": 3},
    ],
    ids=set,
)
def test_warm_start_refits_after_data_or_folds_change(overrides):
    model = StackingRegressor([("ridge", Ridge())], warm_start=True).fit(X, Y)
    fit_arguments = {"X": X, "y": Y} | overrides
    model.set_params(cv=fit_arguments.pop("cv", None))
    assert_array_equal(
        model.fit(**fit_arguments).oof_predictions_["ridge"],
        clone(model).fit(**fit_arguments).oof_predictions_["ridge"],
    )


def test_greedy_stack_skips_zero_weight_member_in_prediction(get_calls):
    members = [("spy", Spy("unused")), ("exact", LinearRegression())]
    model = StackingRegressor(members, "greedy", n_jobs=1).fit(X, X[:, 0])
    Spy.calls.clear()
    assert_allclose(model.predict(X), X[:, 0], atol=1e-9)
    assert model.weights_.tolist() == [0, 1]
    assert not get_calls("unused predicts")


def test_greedy_probabilities_are_weighted_mean_of_members():
    model = StackingClassifier([*CLASSIFIERS, ("knn", KNeighborsClassifier())], "greedy").fit(X, make_labels(3))
    expected = np.average([member.predict_proba(X) for member in model.estimators_], axis=0, weights=model.weights_)
    assert_allclose(model.predict_proba(X), expected)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_default_blender_combines_member_mean_and_softmax_of_clipped_log_probabilities(n_classes):
    members = [*CLASSIFIERS, ("tree", boscage.DecisionTreeClassifier(max_depth=4, random_state=0))]
    model = StackingClassifier(members).fit(X, make_labels(n_classes))
    rows = np.tile(3 * X, (50, 1))
    blender = model.final_estimator_
    probabilities = np.array([member.predict_proba(rows) for member in model.estimators_])
    log_probabilities = np.log(np.maximum(probabilities, blender._probability_clips[:, None, None]))
    linear_probabilities = softmax(
        np.tensordot(blender.coef_, log_probabilities, 1) + blender._linear_parameters[3:], axis=1
    )
    assert blender.pool_weight_ > 0
    assert_allclose(
        model.predict_proba(rows),
        np.tensordot(blender.weights_, probabilities, 1) + blender.pool_weight_ * linear_probabilities,
    )


@pytest.mark.parametrize("final_estimator", [None, "greedy"])
def test_poisson_blend_is_positive_when_member_prediction_is_negative(final_estimator):
    counts = np.random.default_rng(0).poisson(np.maximum(4 + X[:, 0], 0))
    model = StackingRegressor([("ridge", Ridge())], final_estimator, loss="poisson").fit(X, counts)
    assert model.transform(9 * X).min() < 0 < model.predict(9 * X).min()


def test_empty_input_gives_empty_predictions():
    model = StackingClassifier(make_native_members("Classifier")[1:], cv=2).fit(X, make_labels(3))
    assert (model.predict(X[:0]).shape, model.predict_proba(X[:0]).shape) == ((0,), (0, 3))


def test_loss_selects_between_mean_and_median_members():
    y = np.exp(2 * X[:, 0])
    members = [("mean", DummyRegressor()), ("median", DummyRegressor(strategy="median"))]
    for best_index, loss in enumerate(["poisson", "absolute_error"]):
        assert StackingRegressor(members, "greedy", loss=loss).fit(X, y).weights_.argmax() == best_index


@pytest.mark.parametrize("n_classes", [0, 2, 5])
@pytest.mark.parametrize("is_linear", [False, True])
def test_stack_loss_is_within_half_percent_of_best_member(n_classes, is_linear):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(6000, 5))
    scores = 1.5 * rows if is_linear else rows + 2 * np.sin(2 * rows[:, ::-1])
    y = (scores + rng.gumbel(size=rows.shape))[:, :n_classes].argmax(axis=1) if n_classes else rng.normal(scores[:, 0])
    if n_classes:
        model = StackingClassifier(
            [*make_native_members("Classifier"), CLASSIFIERS[0], ("knn", KNeighborsClassifier(1))]
        )
    else:
        model = StackingRegressor(
            [*make_native_members("Regressor"), ("linear", Ridge()), ("knn", KNeighborsRegressor(1))]
        )
    model.set_params(random_state=0, n_jobs=1).fit(rows[:1500], y[:1500])
    losses = [
        metrics.log_loss(y[1500:], estimator.predict_proba(rows[1500:]))
        if n_classes
        else metrics.mean_squared_error(y[1500:], estimator.predict(rows[1500:]))
        for estimator in [model, *model.estimators_]
    ]
    assert losses[0] <= min(losses[1:]) * (1.005 if is_linear else 1)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("member", "method"), [(RidgeClassifier(), "auto"), (LogisticRegression(), "predict"), (Ridge(), "auto")]
)
def test_default_blender_converts_margins_labels_and_regression_outputs_to_probabilities(member, method, n_classes):
    y = bin_into_classes(X[:, 0] + X[:, 1] / 2, n_classes)
    model = StackingClassifier([("only", member)], stack_method=method).fit(X[:, :1], y)
    assert metrics.log_loss(y, model.predict_proba(X[:, :1])) < 0.8 * np.log(n_classes)


@pytest.mark.parametrize(
    ("convert_frame", "final_estimator"),
    [(pd.DataFrame, None), (pl.from_pandas, boscage.RandomForestClassifier(10)), (pa.Table.from_pandas, None)],
)
def test_passthrough_supports_text_and_missing_values(convert_frame, final_estimator, tmp_path):
    frame, _ = make_mixed_data(300)
    y = frame["town"].isin(["t1", "t2"]) | frame["town"].isna()
    model = StackingClassifier([("dummy", DummyClassifier())], final_estimator, cv=2, passthrough=True).fit(
        convert_frame(frame), y
    )
    model.save(tmp_path / "model")
    assert boscage.load(tmp_path / "model").score(frame.iloc[:, ::-1], y) > 0.98
    assert type(model.transform(frame)) is type(convert_frame(frame))
    assert model.get_feature_names_out().tolist() == ["stackingclassifier_dummy", *frame]


@pytest.mark.parametrize(
    "cv", [TimeSeriesSplit(2), RepeatedKFold(n_splits=2, n_repeats=1), [(np.arange(150), np.arange(150, 200))]]
)
def test_stack_with_any_cv_round_trips_through_file(cv, tmp_path):
    model = StackingRegressor([("ridge", Ridge())], cv=cv).fit(X, Y)
    model.save(tmp_path / "model")
    assert_array_equal(boscage.load(tmp_path / "model").predict(X), model.predict(X))


def test_nested_stacks_with_foreign_members_round_trip_through_file(tmp_path):
    frame, y = make_mixed_data(300)
    town_encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["town"]))
    inner = StackingRegressor(
        [("linear", make_pipeline(town_encoder, Ridge())), make_native_members("Regressor")[1]], "greedy", cv=2
    )
    final_estimator = StackingRegressor([("inner", boscage.DecisionTreeRegressor(max_depth=4))], passthrough=True, cv=2)
    model = StackingRegressor(
        [("inner", inner), make_native_members("Regressor")[0]],
        final_estimator,
        cv=TimeSeriesSplit(2),
        passthrough=True,
    )
    model.fit(frame, y).save(tmp_path / "model")
    loaded = boscage.load(tmp_path / "model")
    assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert_array_equal(loaded.oof_predictions_["inner"], model.oof_predictions_["inner"])


def test_passthrough_supports_two_groups():
    model = StackingRegressor([("dummy", DummyRegressor())], passthrough=True)
    assert model.fit(X, X[:, 0], groups=np.arange(200) % 2).score(X, X[:, 0]) > 0.8


def test_warm_start_reuses_members_loaded_from_file(tmp_path):
    frame, y = make_mixed_data(300)
    StackingRegressor(make_native_members("Regressor"), cv=2).fit(frame, y).save(tmp_path / "model")
    loaded = boscage.load(tmp_path / "model")
    members = loaded.estimators_
    assert loaded.set_params(warm_start=True, final_estimator="greedy").fit(frame, y).estimators_ == members


def test_member_error_names_member_and_leaves_model_unchanged():
    model = StackingClassifier(CLASSIFIERS).fit(X, make_labels(2))
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match=r"Member 'linear' \(LogisticRegression\) failed to fit"):
        model.fit(np.where(X > 2, np.nan, X), make_labels(3))
    assert_array_equal(model.predict_proba(X), expected)
    with pytest.raises(ValueError, match=r"Member 'linear' .* failed to predict"):
        model.predict(X * np.nan)


def test_singleton_class_keeps_probability_column():
    y = np.r_[["rare"], make_labels(2)[1:]]
    probabilities = StackingClassifier(make_native_members("Classifier") + CLASSIFIERS[:1]).fit(X, y).predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.shape == (200, 3)


def test_predictions_are_invariant_to_target_scale_and_n_jobs(monkeypatch):
    monkeypatch.setattr("boscage.parallel.thread_pool.count_usable_cores", lambda: 8)
    frame, y = make_mixed_data(300)
    linear = make_pipeline(make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["town"])), Ridge())
    model = StackingRegressor([*make_native_members("Regressor"), ("linear", linear)], cv=3, n_jobs=1, random_state=0)
    expected = model.fit(frame, y).predict(frame)
    for n_jobs, scale in (2, 1), (3, 2.0**-40), (7, 2.0**40):
        assert_array_equal(model.set_params(n_jobs=n_jobs).fit(frame, y * scale).predict(frame) / scale, expected)


@pytest.mark.parametrize("final_estimator", [None, "greedy"])
def test_blender_handles_targets_whose_squares_underflow(final_estimator):
    model = StackingRegressor([("mean", DummyRegressor()), ("knn", KNeighborsRegressor())], final_estimator)
    assert_allclose(clone(model).fit(X, Y * 2.0**-700).predict(X) * 2.0**700, model.fit(X, Y).predict(X))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"cv": "loo"}, "cv must be"),
        ({"final_estimator": Ridge()}, "should be a classifier"),
        ({"final_estimator": "greedy", "passthrough": True}, "requires passthrough=False"),
        ({"stack_method": "decision_function"}, "'bayes' does not implement"),
        ({"use_oob": True}, "requires a member that is a Boscage forest"),
    ],
)
def test_invalid_parameter_is_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        StackingClassifier(CLASSIFIERS, **parameters).fit(X, make_labels(2))
