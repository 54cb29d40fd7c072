"""ONNX export, checked by comparing the outputs of ONNX Runtime with Boscage's predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from support.onnx_runner import assert_onnx_matches_model, run_onnx_model

import boscage
from boscage import to_onnx

BOOSTER_PARAMS = {"n_estimators": 12, "max_leaf_nodes": 8, "derive_features": True}
MODELS = [
    boscage.GradientBoostingClassifier(**BOOSTER_PARAMS),
    boscage.GradientBoostingRegressor(**BOOSTER_PARAMS),
    boscage.GradientBoostingRegressor(**BOOSTER_PARAMS, loss="poisson"),
    boscage.GradientBoostingRegressor(**BOOSTER_PARAMS, loss="quantile", quantile=[0.55, 0.45, 0.5]),
    boscage.GradientBoostingRegressor(**BOOSTER_PARAMS, loss="quantile", quantile=[0.5]),
    boscage.DecisionTreeClassifier(),
    boscage.RandomForestClassifier(5),
    boscage.RandomForestClassifier(5, voting="hard"),
    boscage.ExtraTreesRegressor(5),
    boscage.AdaBoostClassifier(n_estimators=20),
    boscage.AdaBoostRegressor(n_estimators=10),
    boscage.AdaBoostClassifier(boscage.RandomForestClassifier(2, max_depth=2), n_estimators=3),
    boscage.AdaBoostRegressor(boscage.RandomForestRegressor(2, max_depth=2), n_estimators=3),
    boscage.BaggingClassifier(n_estimators=3, bootstrap_features=True),
    boscage.BaggingClassifier(n_estimators=5, max_samples=3, voting="hard"),
    boscage.BaggingClassifier(boscage.GradientBoostingClassifier(n_estimators=2), n_estimators=8, max_samples=3),
    boscage.BaggingClassifier(boscage.GradientBoostingClassifier(n_estimators=2), n_estimators=3, max_samples=1),
    boscage.BaggingRegressor(boscage.GradientBoostingRegressor(**BOOSTER_PARAMS), n_estimators=2, max_features=0.7),
    boscage.GradientBoostingClassifier(**BOOSTER_PARAMS, multi_strategy="multi_output_tree"),
]


def make_mixed_frame(n_rows, seed, n_extra_categories=0):
    """Return a frame with every column type and 8% missing values."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "größe [m]": rng.normal(size=n_rows),
            "shop": rng.choice([f"s{index}" for index in range(60 + n_extra_categories)], n_rows),
            "label": pd.Categorical(rng.choice([*"abcdefghé", *"xyz"[:n_extra_categories]], n_rows)),
            "code": pd.Categorical(rng.choice([-3, 0.5, 7, 2**40, 2**40 + 1, *range(n_extra_categories)], n_rows)),
            "is new": pd.array(rng.random(n_rows) < 0.5, "boolean"),
            "when": pd.to_datetime(rng.uniform(-4e9, 5e9, n_rows).round(), unit="s"),
            "wait": pd.to_timedelta(rng.integers(0, 9999, n_rows), unit="s"),
            "blank": np.nan,
        }
    )
    return table.mask(rng.random(table.shape) < 0.08)


def make_target(X, model, n_classes=3):
    """Return a target for `model` that depends on every categorical column and calendar feature of `X`."""
    effects = np.random.default_rng(0).normal(size=100)
    y = sum(effects[pd.factorize(X[name])[0]] for name in ("shop", "label", "code", "is new"))
    dates = X["when"].dt
    y += X["größe [m]"].fillna(2) + 2 * (dates.day_of_week > 4) + 2 * (dates.day > 15) + 2 * (dates.day_of_year < 90)
    y += 2 * (dates.hour > 11)
    return np.array([*"pqr"])[pd.qcut(y, n_classes, labels=False)] if is_classifier(model) else np.abs(y.to_numpy())


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_export_matches_model_with_missing_values_and_unseen_categories(model):
    X = make_mixed_frame(600, 0)
    model = clone(model).set_params(random_state=0).fit(X, make_target(X, model))
    assert_onnx_matches_model(model, make_mixed_frame(500, 1, n_extra_categories=3))


def test_every_derived_feature_is_exported():
    X = make_mixed_frame(3000, 0)
    model = boscage.GradientBoostingClassifier(**BOOSTER_PARAMS | {"max_leaf_nodes": 63}, random_state=0)
    model.fit(X, make_target(X, model, n_classes=2))
    assert (model.trees_.sum_gains_by_feature()[X.shape[1] :] > 0).all()
    X_test = make_mixed_frame(4000, 1, n_extra_categories=3)
    midnights = pd.date_range("1895-01-01", periods=2000, freq="41D").as_unit("ms")
    X_test["when"] = midnights.append(midnights - pd.Timedelta(milliseconds=500))
    assert_onnx_matches_model(model, X_test)


@pytest.mark.parametrize(
    "model", [MODELS[0], MODELS[8], MODELS[10], MODELS[13]], ids=lambda model: type(model).__name__
)
def test_export_matches_model_on_float32_values_near_thresholds(model):
    rng = np.random.default_rng(0)
    X = 1 + rng.normal(size=(500, 3)) * [1e-7, 1, 1e30]
    y = ((X[:, 0] > 1) ^ (X[:, 1] > 1)) | (X[:, 2] > 1e30)
    model = clone(model).set_params(random_state=0).fit(X, y)
    thresholds = getattr(model, "estimators_", [model])[0].trees_.cuts.astype(np.float32)
    values = np.concatenate(
        [thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf), [np.inf, -np.inf, np.nan]]
    )
    assert_onnx_matches_model(model, rng.choice(values, (5000, 3)).astype(np.float32))


def test_array_with_category_codes_is_exported_as_one_matrix_input():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 300, 3000), rng.normal(size=3000)])
    y = rng.normal(size=300)[X[:, 0].astype(int)] + X[:, 1]
    X[:400, 0] = rng.choice([-1, 0.5, 300, np.nan, np.inf], 400)
    for model in boscage.RandomForestRegressor(3), boscage.GradientBoostingRegressor(**BOOSTER_PARAMS):
        model.set_params(categorical_features=[0], random_state=0).fit(X[400:], y[400:])
        (graph_input,) = to_onnx(model).graph.input
        assert graph_input.type.tensor_type.shape.dim[1].dim_value == 2
        assert_onnx_matches_model(model, X.astype(np.float32))


@pytest.mark.parametrize("model", [boscage.RandomForestClassifier(3), boscage.RandomForestRegressor(3)])
def test_multi_target_model_is_exported(model):
    X = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    assert_onnx_matches_model(
        model.fit(X, np.column_stack([X[:, 0] > 0, np.digitize(X[:, 1], [-1, 1]) * 5])), X + 0.125
    )


@pytest.mark.parametrize("labels", [[False, True], [-5, 40], [1.0, 2.0], np.array(["né", "b"], object)])
def test_label_dtype_is_preserved(labels):
    X = np.arange(8, dtype=np.float32)[:, None]
    y = np.asarray(labels).repeat(4)
    predicted_labels, _ = run_onnx_model(to_onnx(boscage.DecisionTreeClassifier().fit(X, y)), X)
    assert predicted_labels.dtype == y.dtype
    assert predicted_labels.tolist() == y.tolist()


@pytest.mark.parametrize("X", [np.zeros((5, 2), np.float32), pd.DataFrame({"a": ["x"] * 5})])
def test_model_without_splits_is_exported(X):
    assert_onnx_matches_model(boscage.GradientBoostingRegressor(n_estimators=2).fit(X, np.arange(5.0)), X)


def test_category_named_like_a_missing_value_is_not_missing():
    X = pd.DataFrame({"a": ["None", "", "b", None] * 3})
    exported = to_onnx(boscage.DecisionTreeRegressor().fit(X, [1, 2, 3, 4] * 3))
    assert run_onnx_model(exported, pd.DataFrame({"a": ["None", "", "b", "nan"]}))[0].tolist() == [1, 2, 3, 4]


def test_inputs_parameter_overrides_the_default_layout():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32), columns=["x0", "x1"])
    named, unnamed = (boscage.DecisionTreeRegressor().fit(table, X["x0"]) for table in (X, X.to_numpy()))
    assert_allclose(run_onnx_model(to_onnx(named, inputs="matrix"), X.to_numpy())[0], named.predict(X), rtol=1e-6)
    assert_allclose(run_onnx_model(to_onnx(unnamed, inputs="columns"), X)[0], named.predict(X), rtol=1e-6)


def test_unsupported_model_or_column_is_named_in_the_error():
    X = make_mixed_frame(30, 0)
    y = np.arange(30.0)
    with pytest.raises(TypeError, match="Ridge"):
        to_onnx(Ridge())
    with pytest.raises(TypeError, match="BaggingRegressor of Ridge"):
        to_onnx(boscage.BaggingRegressor(Ridge()).fit(y[:, None], y))
    with pytest.raises(NotFittedError):
        to_onnx(boscage.RandomForestRegressor())
    with pytest.raises(ValueError, match="'shop' holds text"):
        to_onnx(boscage.DecisionTreeRegressor().fit(X, y), inputs="matrix")
    with pytest.raises(ValueError, match="column 'id'"):
        to_onnx(boscage.DecisionTreeRegressor().fit(pd.DataFrame({"id": pd.Categorical([1, 2**60 + 1])}), [0, 1]))
