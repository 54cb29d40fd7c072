"""Converted scikit-learn models, compared with scikit-learn's predictions."""

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from support.onnx_runner import run_onnx_model
from support.threshold_rows import (
    EDGE_CASE_VALUES,
    assert_close,
    assert_same_predictions,
    bin_by_quantile,
    compute_contributions,
    make_categorical_frame,
    make_numeric_matrix,
    sample_near_thresholds,
)
from threadpoolctl import threadpool_limits

from boscage import convert, to_onnx
from boscage.formats.converters.intermediate import widen_float32_thresholds

FOREST_MODELS = [
    tree.DecisionTreeClassifier(),
    tree.ExtraTreeRegressor(),
    ensemble.RandomForestClassifier(4, class_weight="balanced"),
    ensemble.RandomForestRegressor(4),
    ensemble.ExtraTreesClassifier(4, min_samples_leaf=3),
    ensemble.ExtraTreesRegressor(4, max_leaf_nodes=30),
]
BOOSTING_MODELS = [
    ensemble.GradientBoostingClassifier(n_estimators=5, subsample=0.7),
    ensemble.GradientBoostingClassifier(n_estimators=5, init="zero"),
    ensemble.GradientBoostingClassifier(n_estimators=5, loss="exponential"),
    ensemble.GradientBoostingRegressor(n_estimators=5, loss="huber"),
    ensemble.GradientBoostingRegressor(n_estimators=99, learning_rate=1, n_iter_no_change=2),
]
HISTOGRAM_BOOSTING_MODELS = [
    ensemble.HistGradientBoostingClassifier(max_iter=5),
    ensemble.HistGradientBoostingRegressor(max_iter=5, loss="quantile", quantile=0.3),
    ensemble.HistGradientBoostingRegressor(max_iter=5, loss="gamma"),
]


@pytest.fixture(autouse=True)
def limit_to_one_thread():
    with threadpool_limits(1):
        yield


def fit_clone(model, X, y, n_classes=3, **parameters):
    target = np.array([*"qpr"])[bin_by_quantile(y, n_classes)] if is_classifier(model) else np.abs(y)
    return clone(model).set_params(random_state=0, **parameters).fit(X, target)


def make_boundary_rows(model, extra_values):
    members = [member.tree_ for member in np.ravel(np.array(getattr(model, "estimators_", [model]), object))]
    thresholds_by_column = [
        np.concatenate([member.threshold[member.feature == column] for member in members]) for column in range(4)
    ]
    return sample_near_thresholds(thresholds_by_column, extra_values)


def test_widened_threshold_is_the_largest_float64_that_rounds_to_at_most_the_threshold():
    rng = np.random.default_rng(0)
    float32_max = float(np.finfo(np.float32).max)
    exact = rng.integers(0, 2**32, 9999).astype(np.uint32).view(np.float32)
    exact = exact[np.isfinite(exact)].astype(np.float64)
    thresholds = np.concatenate(
        [exact, exact * (1 + 1e-9), [0, 1e-50, -1e-50, float32_max, -float32_max, 1e39, -1e39, -np.inf]]
    )
    widened = widen_float32_thresholds(thresholds)
    with np.errstate(over="ignore"):
        assert (widened.astype(np.float32) <= thresholds).all()
        assert (np.nextafter(widened, np.inf).astype(np.float32) > thresholds).all()


@pytest.mark.parametrize("model", FOREST_MODELS, ids=lambda model: type(model).__name__)
def test_forest_predictions_match_on_boundary_values(model):
    model = fit_clone(model, *make_numeric_matrix())
    converted = convert(model)
    X = make_boundary_rows(model, EDGE_CASE_VALUES)
    for rows in X, X.astype(np.float32), scipy.sparse.csr_matrix(np.nan_to_num(X)):
        assert_same_predictions(converted, model, rows)
    raw_predictions = getattr(model, "predict_proba", model.predict)(X[:99])
    assert_close(compute_contributions(converted, X[:99]).sum(axis=2).squeeze(), raw_predictions, 1e-9)
    assert not hasattr(converted, "decision_function")


@pytest.mark.parametrize("model", BOOSTING_MODELS, ids=lambda model: type(model).__name__)
def test_boosting_predictions_match_on_boundary_values(model):
    X, y = make_numeric_matrix()
    model = fit_clone(model, np.nan_to_num(X), y, 2 if model.loss == "exponential" or model.init else 3)
    converted = convert(model)
    X = make_boundary_rows(model, [0.0])
    assert_same_predictions(converted, model, X)
    raw_predictions = getattr(model, "decision_function", model.predict)(X)
    assert_close(compute_contributions(converted, X).sum(axis=2).squeeze(), raw_predictions, 1e-9)
    assert_close(converted.feature_importances_, model.feature_importances_, 0.05)


@pytest.mark.parametrize("model", HISTOGRAM_BOOSTING_MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(("categorical", "n_classes"), [(None, 2), ([3], 3)])
def test_histogram_boosting_predictions_match_on_boundary_values(model, categorical, n_classes):
    X, y = make_numeric_matrix()
    model = fit_clone(model, X, y, n_classes, categorical_features=categorical)
    thresholds = np.concatenate([predictor.nodes["num_threshold"] for predictor in np.ravel(model._predictors)])
    X = sample_near_thresholds([thresholds] * 4, [*EDGE_CASE_VALUES, np.inf, -np.inf])
    X[:, 3] = np.resize([*range(-1, 14), 0.5, np.nan], len(X))
    assert_same_predictions(convert(model), model, X)


requires_sklearn_1_10 = pytest.mark.skipif(
    not hasattr(FOREST_MODELS[0], "categorical_features"), reason="needs scikit-learn 1.10"
)
parametrize_categorical_models = pytest.mark.parametrize(
    "model",
    [
        HISTOGRAM_BOOSTING_MODELS[0],
        *(pytest.param(FOREST_MODELS[index], marks=requires_sklearn_1_10) for index in (0, 3)),
    ],
    ids=lambda model: type(model).__name__,
)


@requires_sklearn_1_10
def test_hashed_categorical_splits_are_rejected():
    with pytest.raises(ValueError, match="extra trees on categorical_features"):
        convert(fit_clone(FOREST_MODELS[5], *make_categorical_frame(), categorical_features="from_dtype"))


@parametrize_categorical_models
def test_unseen_category_is_treated_as_missing(model):
    model = fit_clone(model, *make_categorical_frame(), 2, categorical_features="from_dtype")
    X = make_categorical_frame(seed=1)[0]
    X["shop"] = X["shop"].cat.rename_categories({"a": "new"})
    X["zone"] = X["zone"].cat.rename_categories({10: 1})
    assert_same_predictions(convert(model), model, X)


@parametrize_categorical_models
def test_polars_null_is_treated_as_its_learned_category(model):
    def to_polars(X):
        return pl.DataFrame({"x": X["unit price"].to_numpy(), "shop": pl.from_pandas(X["shop"])})

    X, y = make_categorical_frame()
    X_test = make_categorical_frame(seed=1)[0]
    model = fit_clone(model, to_polars(X), y, 2, categorical_features="from_dtype")
    X_test["shop"] = X_test["shop"].cat.rename_categories({"a": "new"})
    assert_same_predictions(convert(model), model, to_polars(X_test))


@pytest.mark.parametrize("model", [*BOOSTING_MODELS[1:3], HISTOGRAM_BOOSTING_MODELS[0]], ids=lambda model: model.loss)
def test_zero_score_gives_the_same_label_as_the_source(model):
    X = np.zeros((40, 1), np.float32)
    model = clone(model).fit(X, [*"ab"] * 20)
    assert not model.decision_function(X).any()
    assert_same_predictions(convert(model), model, X)
    assert run_onnx_model(to_onnx(convert(model)), X)[0].tolist() == model.predict(X).tolist()


def test_unknown_private_format_is_rejected_with_the_sklearn_version():
    model = fit_clone(HISTOGRAM_BOOSTING_MODELS[1], *make_numeric_matrix())
    del model._baseline_prediction
    with pytest.raises(ValueError, match=r"scikit-learn \d.* private format"):
        convert(model)


def test_multi_target_forest_is_converted():
    X, y = make_numeric_matrix()
    targets = np.column_stack([bin_by_quantile(y, 3), 5 * (X[:, 0] > 0)])
    model = clone(FOREST_MODELS[3]).fit(X, targets)
    assert_same_predictions(convert(model), model, X + 0.1)
    model = clone(FOREST_MODELS[2]).fit(X, targets)
    assert_close(np.hstack(convert(model).predict_proba(X + 0.1)), np.hstack(model.predict_proba(X + 0.1)))
    assert convert(model).predict(X + 0.1).tolist() == model.predict(X + 0.1).tolist()


def test_shap_values_match_the_shap_package():
    shap = pytest.importorskip("shap")
    X, y = make_numeric_matrix()
    X = np.nan_to_num(X)
    model = fit_clone(FOREST_MODELS[2], X, y, 2, max_depth=5)
    assert_close(convert(model).shap_values(X[:50]), shap.TreeExplainer(model).shap_values(X[:50]), 1e-6)


def test_unsupported_model_is_named_in_the_error():
    X = np.arange(8.0)[:, None]
    y = np.arange(8.0)
    with pytest.raises(ValueError, match=r"init=Ridge\(\)"):
        convert(ensemble.GradientBoostingRegressor(n_estimators=1, init=Ridge()).fit(X, y))
    with pytest.raises(TypeError, match="AdaBoostRegressor from sklearn"):
        convert(ensemble.AdaBoostRegressor(n_estimators=1).fit(X, y))
    with pytest.raises(NotFittedError):
        convert(ensemble.RandomForestRegressor())
    with pytest.raises(ValueError, match="only to XGBoost"):
        convert(tree.DecisionTreeRegressor().fit(X, y), missing=0)
