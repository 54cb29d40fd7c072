"""Test SHAP values and top reasons through the estimators' public methods."""

import pickle
import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from support.mixed_type_data import MODEL_CASES, REGRESSION_TARGET, SMALL_ENSEMBLE_PARAMS, X, get_fitted_model
from support.reference_shap import compute_reference_shap

import boscage
from boscage import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BaggingClassifier,
    BaggingRegressor,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
)
from boscage.data import indexing
from boscage.estimators import explain


@pytest.mark.parametrize("name", MODEL_CASES)
def test_shap_values_sum_to_raw_prediction(name):
    model = get_fitted_model(name)
    values = model.shap_values(X)
    raw_predictions = MODEL_CASES[name][2](model, X)
    assert values.shape == (*X.shape, *raw_predictions.shape[1:])
    assert np.shape(model.expected_value_) == raw_predictions.shape[1:]
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, raw_predictions, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", ["binary booster", "booster of classes"])
def test_derived_features_are_attributed_to_their_source_column(name):
    model = get_fitted_model(name)
    rows = X[:6]
    assert set(model.derived_.source_columns) == {2, 3}
    features = model.derived_.append_to(model.schema_.encode(rows)).gather_values(None, slice(None)).T
    expected, _ = compute_reference_shap(model.trees_, features, [*range(5), *model.derived_.source_columns])
    np.testing.assert_allclose(np.atleast_3d(model.shap_values(rows)), expected, rtol=0, atol=1e-13)


def test_bagging_attributes_values_to_sampled_columns():
    model = get_fitted_model("binary bagging")
    rows = X[:6]
    encoded = model.schema_.encode(rows).gather_values(None, slice(None)).T
    expected = np.zeros((6, 5, 2))
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        expected[:, : columns.max() + 1] += compute_reference_shap(member.trees_, encoded[:, columns], columns)[0] / 10
    np.testing.assert_allclose(model.shap_values(rows), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    "model", [DecisionTreeRegressor(max_depth=4), GradientBoostingRegressor(**SMALL_ENSEMBLE_PARAMS)]
)
@pytest.mark.parametrize("weight_scale", [1, 1e-25, 1e25])
def test_expected_value_is_weighted_mean_prediction(model, weight_scale):
    weights = np.random.default_rng(0).integers(5, size=len(X)) * weight_scale
    model.fit(X[["spend", "plan"]], REGRESSION_TARGET, weights)
    expected = np.average(model.predict(X[["spend", "plan"]]), weights=weights)
    assert model.expected_value_ == pytest.approx(expected, rel=1e-6)


def test_underflowing_weights_are_rejected():
    model = DecisionTreeRegressor(max_depth=2).fit(X, REGRESSION_TARGET, np.full(len(X), 1e-60))
    with pytest.raises(ValueError, match="larger weights"):
        model.shap_values(X)


@pytest.mark.parametrize("name", ["default booster", "binary forest", "binary AdaBoost", "bagged boosters"])
def test_explanations_follow_column_order_and_are_invariant_to_serialization_and_chunking(name, tmp_path, monkeypatch):
    model = get_fitted_model(name)
    expected = model.shap_values(X)
    reasons = model.top_reasons(X)
    labels = model.predict(X) if is_classifier(model) else None
    model.save(tmp_path / "model.boscage")
    monkeypatch.setattr(explain, "_MAX_BATCH_ROWS", 70)
    monkeypatch.setattr(indexing, "_MAX_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(indexing, "_MIN_CHUNK_ROWS", 150)
    for restored in boscage.load(tmp_path / "model.boscage"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(restored.shap_values(X[X.columns[::-1]]), expected[:, ::-1])
        assert restored.top_reasons(pl.from_pandas(X)) == restored.top_reasons(X, toward=labels) == reasons
    assert model.shap_values(X[:0]).shape == (0, *expected.shape[1:])
    assert model.top_reasons(X[:0]) == []


@pytest.mark.parametrize("name", ["default booster", "binary forest"])
def test_shap_values_follow_rotated_columns_in_every_container(name):
    model = get_fitted_model(name)
    order = np.roll(np.arange(X.shape[1]), 1)  # unlike a reversal, a rotation differs from its inverse
    expected = model.shap_values(X)[:, order]
    rotated = X.iloc[:, order]
    for frame in rotated, pl.from_pandas(rotated), pl.from_pandas(rotated).to_arrow():
        np.testing.assert_array_equal(model.shap_values(frame), expected)
    np.testing.assert_array_equal(model.shap_values(rotated.iloc[0].to_dict()), expected[:1])


def test_shap_values_follow_columns_whose_names_lightgbm_stores_with_underscores():
    lightgbm = pytest.importorskip("lightgbm")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a b", "c d", "e"])
    model = boscage.convert(lightgbm.LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1).fit(frame, frame["a b"]))
    np.testing.assert_array_equal(model.shap_values(frame.iloc[:, [2, 0, 1]]), model.shap_values(frame)[:, [2, 0, 1]])


def test_shap_values_are_updated_after_warm_start():
    model = GradientBoostingRegressor(n_estimators=2, warm_start=True).fit(X, REGRESSION_TARGET)
    model.shap_values(X)
    values = model.set_params(n_estimators=5).fit(X, REGRESSION_TARGET).shap_values(X)
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, model.predict(X))


def test_top_reasons_does_not_densify_sparse_input():
    rng = np.random.default_rng(0)
    X_narrow = np.where(rng.random((2000, 4)) < 0.5, rng.integers(1, 9, (2000, 4)), 0.0)
    X_wide = scipy.sparse.hstack([scipy.sparse.csr_array((2000, 20_000)), X_narrow], "csr")
    model = GradientBoostingRegressor(**SMALL_ENSEMBLE_PARAMS).fit(X_wide, X_narrow[:, 0] * X_narrow[:, 1])
    expected = model.top_reasons(X_wide[:20].toarray())
    tracemalloc.start()
    reasons = model.top_reasons(X_wide)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reasons[:20] == expected
    assert peak_bytes < 10e6  # a dense copy would take 320 MB


@pytest.mark.parametrize("name", ["binary booster", "booster of classes", "binary forest", "booster of numbers"])
def test_top_reasons_are_largest_shap_values_toward_predicted_class(name):
    model = get_fitted_model(name)
    values = model.shap_values(X)
    if is_classifier(model):
        values = values if values.ndim == 3 else np.dstack([-values, values])
        for label, class_values in zip(model.classes_, values[7].T, strict=True):
            assert model.top_reasons(X[7:8], 1, toward=label)[0][0].contribution == max(class_values, key=abs)
        values = values[np.arange(len(X)), :, model.classes_.searchsorted(model.predict(X))]
    inputs = X.astype(object).where(X.notna(), None).to_numpy()
    for reasons, row_shap_values, row_inputs in zip(model.top_reasons(X, 9), values, inputs, strict=True):
        ranked = sorted(zip(X.columns, row_inputs, row_shap_values, strict=True), key=lambda reason: -abs(reason[2]))
        assert reasons == [reason for reason in ranked if reason[2]]


@pytest.mark.parametrize(
    "value", ["never seen", True, 2**40 + 1, 0.1, datetime(2024, 2, 29, 12, 30), timedelta(hours=36), None]
)
def test_reason_preserves_input_value_and_type(value):
    other_value = {str: "a", bool: False, datetime: datetime(2020, 1, 1), timedelta: timedelta(0)}.get(type(value), -1)
    dtypes = {"x": pl.Float32} if value == 0.1 else {}
    X_train = pl.DataFrame(
        {"x": [other_value, "b" if isinstance(value, str) else value], "z": 0}, schema_overrides=dtypes
    )
    model = DecisionTreeRegressor().fit(X_train, [0, 1])
    ((reason,),) = model.top_reasons(pl.DataFrame({"z": [0], "x": [value]}, schema_overrides=dtypes))
    assert (reason.column, reason.value, type(reason.value)) == ("x", value, type(value))
    assert model.top_reasons({"z": 0, "x": value}) == [[reason]]


def test_model_without_splits_has_no_reasons():
    model = DecisionTreeRegressor().fit(X, np.full(len(X), 3.0))
    assert (model.top_reasons(X[:2]), model.expected_value_, model.shap_values(X).any()) == ([[], []], 3, False)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("binary booster", {"count": 0}, "count must be"),
        ("binary booster", {"toward": "returns"}, "'returns', which is not in classes_"),
        ("binary booster", {"toward": ["stays"] * 2}, "one for each of the 400 rows"),
        ("forest of two numbers", {}, "an output from 0 to 1"),
    ],
)
def test_invalid_top_reasons_argument_is_rejected(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        get_fitted_model(name).top_reasons(X, **arguments)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (AdaBoostRegressor(), "median"),
        (AdaBoostClassifier(LogisticRegression(), **SMALL_ENSEMBLE_PARAMS), "not Boscage's"),
        (BaggingClassifier(LogisticRegression(), 2), "not Boscage's"),
        (BaggingClassifier(GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS), 2), "transform"),
        (BaggingClassifier(RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS), 2, voting="hard"), "transform"),
        (BaggingRegressor(GradientBoostingRegressor(loss="poisson", **SMALL_ENSEMBLE_PARAMS), 2), "transform"),
    ],
)
def test_non_additive_model_raises_with_reason(model, reason):
    rows = X[["visits"]].to_numpy()
    with pytest.raises(NotFittedError):
        model.shap_values(rows)
    model.fit(rows, rows[:, 0] > 3)
    assert not hasattr(model, "expected_value_")
    with pytest.raises(ValueError, match=reason):
        model.shap_values(rows)
