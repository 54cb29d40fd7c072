"""Converted LightGBM models, compared with LightGBM's predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from support.threshold_rows import (
    EDGE_CASE_CODES,
    EDGE_CASE_VALUES,
    assert_close,
    assert_same_predictions,
    bin_by_quantile,
    compute_contributions,
    make_categorical_frame,
    make_numeric_matrix,
    replace_categories_with_codes,
    sample_near_thresholds,
)

from boscage import convert, load

lightgbm = pytest.importorskip("lightgbm")
SMALL_MODEL_PARAMS = {"n_estimators": 6, "num_leaves": 12, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}


def make_regressor(**parameters):
    return lightgbm.LGBMRegressor(**SMALL_MODEL_PARAMS | parameters)


def make_classifier(**parameters):
    return lightgbm.LGBMClassifier(**SMALL_MODEL_PARAMS | parameters)


def make_boundary_rows(model):
    nodes = model.booster_.trees_to_dataframe().query("decision_type == '<='")
    thresholds_by_column = [
        nodes["threshold"][nodes["split_feature"] == name].astype(float) for name in model.feature_name_
    ]
    return sample_near_thresholds(thresholds_by_column, [*EDGE_CASE_VALUES, np.inf, -np.inf])


@pytest.mark.parametrize(
    "parameters", [{}, {"zero_as_missing": True}, {"use_missing": False}, {"boosting_type": "dart"}]
)
@pytest.mark.parametrize("categorical", [[], [3]])
def test_predictions_match_on_boundary_values_missing_values_and_invalid_codes(parameters, categorical):
    model = make_regressor(**parameters).fit(*make_numeric_matrix(), categorical_feature=categorical)
    converted = convert(model)
    X = make_boundary_rows(model)
    if categorical:
        X[:, 3] = np.resize(EDGE_CASE_CODES, len(X))
    for rows in X, X.astype(np.float32), X[:1], scipy.sparse.csr_matrix(make_numeric_matrix(seed=1)[0]):
        assert_close(converted.predict(rows), model.booster_.predict(rows))
    assert [converted.predict(row[None])[0] for row in X[:50]] == converted.predict(X[:50]).tolist()
    assert_close(compute_contributions(converted, X)[:, 0], model.booster_.predict(X, pred_contrib=True), 1e-9)


@pytest.mark.parametrize(
    "parameters",
    [
        *({"objective": name} for name in ("l1", "huber", "fair", "quantile", "mape", "poisson", "gamma", "tweedie")),
        *({"objective": name} for name in ("cross_entropy", "cross_entropy_lambda", "binary")),
        {"reg_sqrt": True},
        {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1, "objective": "poisson"},
        {"objective": lambda y, scores: (scores - y, np.ones(len(y)))},
        {"min_child_samples": 1000},
    ],
)
def test_predictions_match_for_each_objective(parameters):
    X, y = make_numeric_matrix()
    if "reg_sqrt" in parameters:
        y = y - 2
    elif parameters.get("objective") == "binary":
        y = y > 2
    else:
        y = 1 / (1 + np.exp(-y))
    model = make_regressor(**parameters).fit(X, y)
    assert_same_predictions(convert(model), model, X)


@pytest.mark.parametrize(
    ("n_classes", "parameters"),
    [(2, {}), (2, {"sigmoid": 0.7}), (3, {}), (3, {"objective": "multiclassova", "sigmoid": 2})],
)
def test_classifier_labels_scores_and_contributions_match(n_classes, parameters):
    X, y = make_numeric_matrix()
    model = make_classifier(**parameters).fit(X, np.array([*"qpr"])[bin_by_quantile(y, n_classes)])
    converted = convert(model)
    assert_same_predictions(converted, model, X)
    assert_close(converted.decision_function(X), model.predict(X, raw_score=True))
    assert_close(compute_contributions(converted, X).reshape(len(X), -1), model.predict(X, pred_contrib=True), 1e-9)
    assert_close(convert(model.booster_).predict_proba(X), model.predict_proba(X))


def test_ranker_scores_match():
    X, y = make_numeric_matrix()
    model = lightgbm.LGBMRanker(**SMALL_MODEL_PARAMS).fit(X, bin_by_quantile(y, 4), group=[20] * 30)
    assert_same_predictions(convert(model), model, X)


def test_column_with_more_than_255_thresholds_is_converted():
    X = np.random.default_rng(0).normal(size=(3000, 1))
    model = make_regressor(max_bin=2000, num_leaves=300, min_child_samples=2, n_estimators=10).fit(
        X, np.sin(99 * X[:, 0])
    )
    assert len(convert(model).trees_.cuts) > 500
    assert_same_predictions(convert(model), model, make_boundary_rows(model))


def test_integer_array_is_rounded_to_float32():
    X = 2**26 + 16 * np.arange(200)[:, None]
    model = make_regressor(min_child_samples=1, min_data_in_bin=1).fit(X, np.arange(200) % 7)
    converted = convert(model)
    X = 2**26 + np.arange(3200)[:, None]
    for rows in X, X.tolist():
        assert_same_predictions(converted, model, rows)
        assert [converted.predict(rows[index : index + 1])[0] for index in range(len(X))] == model.predict(X).tolist()


def test_best_iteration_is_used():
    X, y = make_numeric_matrix()
    validation_set = lightgbm.Dataset(*make_numeric_matrix(seed=1))
    parameters = {"learning_rate": 0.9, "num_threads": 1, "verbose": -1, "early_stopping_round": 3}
    booster = lightgbm.train(
        parameters, lightgbm.Dataset(X, y), valid_sets=[validation_set], keep_training_booster=True
    )
    assert booster.best_iteration < booster.num_trees()
    assert_close(convert(booster).predict(X), booster.predict(X))


@pytest.mark.parametrize("categorical", ["auto", ["shop", "grade", "zone"]])
def test_pandas_categories_are_recovered_from_a_file(categorical, tmp_path):
    model = make_regressor(num_leaves=30).fit(*make_categorical_frame(), categorical_feature=categorical)
    model.booster_.save_model(tmp_path / "model.txt")
    converted = convert(tmp_path / "model.txt")
    X = make_categorical_frame(seed=1)[0]
    codes = replace_categories_with_codes(X).to_numpy(float)
    assert_close(converted.predict(codes[codes[:, 1] >= 0]), model.predict(X)[codes[:, 1] >= 0])
    for name, new_categories in {"shop": {"a": "new"}, "grade": {"mid": "new"}, "zone": {10: 1}}.items():
        X[name] = X[name].cat.rename_categories(new_categories).cat.as_unordered()
        X[name] = X[name].cat.reorder_categories(X[name].cat.categories[::-1])
    for rows in X, X.iloc[:, ::-1], X.astype({"shop": object, "zone": int}), pl.from_pandas(X.astype({"zone": int})):
        assert_close(converted.predict(rows), model.predict(X))
    assert_close(compute_contributions(converted, X)[:, 0], model.predict(X, pred_contrib=True), 1e-9)
    for row in X[:1], X.iloc[0].to_dict():
        assert_close(converted.predict(row), model.predict(X[:1]))
    assert "new" in {reason.value for row in converted.top_reasons(X) for reason in row}


@pytest.mark.parametrize("parameters", [{}, {"zero_as_missing": True}])
def test_pandas_categoricals_are_distinguished_from_declared_and_unused_columns(parameters):
    X, y = make_categorical_frame()
    X = X.assign(constant=1.0, flag=pd.Categorical(X["unit price"] > 0), one=pd.Categorical(["x"] * len(X)))
    model = make_regressor(**parameters).fit(X, y, categorical_feature=["shop", "count", "zone", "flag", "one"])
    assert_same_predictions(convert(model), model, X)


@pytest.mark.parametrize("parameters", [{}, {"zero_as_missing": True}])
def test_predictions_match_for_any_number_in_an_ordered_categorical_column(parameters, tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.choice([-1, 0, 1, 2, 4, 7, 8], 900)  # non-consecutive, so that some thresholds are not half-integers
    X = pd.DataFrame({"x": rng.normal(size=900), "grade": pd.Categorical.from_codes(codes, [*"jihgfedcba"], True)})
    model = make_regressor(num_leaves=30, **parameters).fit(X, X["x"] + 5 * np.sin(3 * codes))
    convert(model).save(tmp_path / "model.boscage")
    converted = load(tmp_path / "model.boscage")
    rows = make_boundary_rows(model)
    rows[::2, 1] = np.resize([*EDGE_CASE_CODES, *np.arange(-1, 11, 0.25)], len(rows) // 2)
    for typed_rows in rows, rows.astype(np.float32):
        assert_close(converted.predict(typed_rows), model.booster_.predict(typed_rows))
    assert_close(compute_contributions(converted, rows)[:, 0], model.booster_.predict(rows, pred_contrib=True), 1e-9)
    assert {reason.value for reason in converted.top_reasons([[0.25, -3]])[0]} == {0.25, -3}


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_every_array_type_is_read_as_codes(tmp_path):
    X, y = make_categorical_frame()
    model = make_regressor().fit(X, y)
    codes = replace_categories_with_codes(X).to_numpy(float)
    codes[X["shop"].isna(), 1] = np.nan
    np.save(tmp_path / "rows.npy", codes)
    masked = np.ma.masked_array(np.nan_to_num(codes), np.isnan(codes))
    for rows in np.load(tmp_path / "rows.npy", "r"), np.matrix(codes), masked, tuple(map(tuple, codes)), list(codes):
        assert_close(convert(model).predict(rows), model.predict(X))
        assert_close(convert(model).predict(rows[:1]), model.predict(X[:1]))


def test_ambiguous_categorical_columns_require_like():
    X, y = make_categorical_frame()
    X.insert(3, "stars", X["count"] % 3)  # the same range as the adjacent ordered column
    model = make_regressor().fit(X, y)
    with pytest.raises(ValueError, match="like="):
        convert(model)
    converted = convert(model, like=X.assign(y=y))
    assert converted.feature_names_in_.tolist() == X.columns.tolist()
    assert_same_predictions(converted, model, X)


def test_renamed_column_is_rejected():
    X, y = make_categorical_frame()
    with pytest.raises(ValueError, match="- cost"):
        convert(make_regressor().fit(X, y)).predict(X.rename(columns={"count": "cost"}))


def test_unnamed_categorical_columns_are_matched_by_position():
    X, y = make_categorical_frame()
    X = pd.DataFrame(dict(enumerate(X[name] for name in X)))
    model = make_regressor().fit(X, y)
    assert_same_predictions(convert(model), model, X)


@pytest.mark.parametrize("parameter", ["linear_tree", "pred_early_stop"])
def test_unsupported_parameter_is_named_in_the_error(parameter):
    with pytest.raises(ValueError, match=parameter):
        convert(make_regressor(**{parameter: True}).fit(*make_numeric_matrix()))
