"""Converted XGBoost models, compared with XGBoost's predictions."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.onnx_runner import run_onnx_model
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

from boscage import convert, to_onnx
from boscage.formats.converters import input_transform

xgboost = pytest.importorskip("xgboost")
SMALL_MODEL_PARAMS = {"n_estimators": 6, "max_depth": 4, "n_jobs": 1}
FLOAT32_TOLERANCE = 2e-6  # XGBoost sums the leaf values in float32


def make_regressor(**parameters):
    return xgboost.XGBRegressor(**SMALL_MODEL_PARAMS | parameters)


def make_classifier(**parameters):
    return xgboost.XGBClassifier(**SMALL_MODEL_PARAMS | parameters)


def assert_matches_xgboost(model, X, converted=None):
    assert_same_predictions(converted or convert(model), model, X, FLOAT32_TOLERANCE)


def make_boundary_rows(model):
    nodes = model.get_booster().trees_to_dataframe().dropna(subset="Split")
    thresholds_by_column = [nodes["Split"][nodes["Feature"] == f"f{column}"] for column in range(4)]
    return sample_near_thresholds(
        thresholds_by_column, [*EDGE_CASE_VALUES, np.inf, -np.inf, 1e300, 1e-60, 0.1, 0.1 + 1e-9, 0.1 + 1e-8]
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"tree_method": "exact", "gamma": 10},
        {"grow_policy": "lossguide", "max_leaves": 9, "tree_method": "approx"},
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.5},
        {"missing": 0},
        {"missing": 0.1},
        {"feature_types": [*"qqqc"], "enable_categorical": True},
        {"feature_types": [*"qqqc"], "enable_categorical": True, "max_cat_to_onehot": 20, "missing": 3},
    ],
)
def test_predictions_match_on_boundary_values_missing_values_and_invalid_codes(parameters, monkeypatch):
    monkeypatch.setattr(input_transform, "_MAX_CHUNK_ELEMENTS", 5000)
    X, y = make_numeric_matrix()
    model = make_regressor(**parameters).fit(np.nan_to_num(X, nan=parameters.get("missing", np.nan)), y)
    converted = convert(model)
    X_test = make_boundary_rows(model)
    if "feature_types" in parameters:
        X_test[:, 3] = np.resize(EDGE_CASE_CODES, len(X_test))
    sparse = scipy.sparse.csr_matrix(make_numeric_matrix(2000, seed=1)[0])
    sparse.data[::5] = 0  # a stored zero is a value, and an absent entry is missing
    for rows in X_test, X_test.clip(-1e38, 1e38).astype(np.float32), sparse:
        assert_matches_xgboost(model, rows, converted)
        assert converted.predict(rows[:1]) == converted.predict(rows)[0]
    assert_matches_xgboost(model, scipy.sparse.csr_matrix(X_test), converted)
    assert [converted.predict(row[None])[0] for row in X_test[:50]] == converted.predict(X_test[:50]).tolist()
    for rows in X_test.clip(-1e30, 1e30), sparse:
        dmatrix = xgboost.DMatrix(rows, missing=model.missing, nthread=1)
        assert_close(
            compute_contributions(converted, rows)[:, 0], model.get_booster().predict(dmatrix, pred_contribs=True), 1e-5
        )


@pytest.mark.parametrize(
    "objective",
    [
        *("reg:squaredlogerror", "reg:logistic", "reg:pseudohubererror", "reg:absoluteerror", "reg:gamma"),
        *("reg:tweedie", "count:poisson", "survival:cox", "survival:aft", "binary:logitraw", "rank:pairwise"),
    ],
)
def test_link_and_base_score_match_for_each_objective(objective):
    X, y = make_numeric_matrix()
    y = 1 / (1 + np.exp(-y))
    rows = xgboost.DMatrix(X, y, label_lower_bound=y, label_upper_bound=y, nthread=1)
    booster = xgboost.train({"objective": objective, "nthread": 1}, rows, 3)
    assert_close(convert(booster).predict(X), booster.predict(rows), FLOAT32_TOLERANCE)


@pytest.mark.parametrize(
    ("n_classes", "parameters"),
    [
        *((2, {"objective": f"binary:{name}"}) for name in ("logistic", "logitraw", "hinge")),
        (2, {"base_score": 1e-9}),
        (3, {}),
        (3, {"objective": "multi:softmax", "num_parallel_tree": 2}),
        (3, {"multi_strategy": "multi_output_tree"}),
    ],
)
def test_classifier_scores_match(n_classes, parameters):
    X, y = make_numeric_matrix()
    model = make_classifier(**parameters).fit(
        X, bin_by_quantile(np.minimum(y, 2), 2) if n_classes == 2 else np.digitize(y, [0, 1])
    )
    converted = convert(model)
    margins = model.predict(X, output_margin=True)
    assert_matches_xgboost(model, X, converted)
    assert_close(converted.decision_function(X), margins, FLOAT32_TOLERANCE)
    assert_close(compute_contributions(converted, X).sum(axis=2).squeeze(), margins, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_each_target_has_a_separate_base_score(strategy):
    X, y = make_numeric_matrix()
    targets = np.column_stack([y, 9 - X[:, 0]])
    assert_matches_xgboost(make_regressor(multi_strategy=strategy).fit(X, targets), X)
    model = make_classifier(multi_strategy=strategy).fit(X, targets > [2, 9.5])
    probabilities = np.column_stack(
        [target_probabilities[:, 1] for target_probabilities in convert(model).predict_proba(X)]
    )
    assert_close(probabilities, model.predict_proba(X), FLOAT32_TOLERANCE)
    assert convert(model).predict(X).tolist() == model.predict(X).tolist()


def test_quantile_and_forest_models_are_converted():
    X, y = make_numeric_matrix()
    quantiles = make_regressor(objective="reg:quantileerror", quantile_alpha=[0.5, 0.51]).fit(X, y)
    assert (np.diff(quantiles.predict(X, output_margin=True)) < 0).any()
    assert_matches_xgboost(quantiles, X)
    assert_matches_xgboost(xgboost.XGBRFClassifier(**SMALL_MODEL_PARAMS).fit(X, bin_by_quantile(y, 3)), X)


@pytest.mark.parametrize("version", [[3, 3, 0], [3, 4, 0]])
def test_quantiles_are_sorted_only_for_files_from_version_3_4(version, tmp_path):
    X, y = make_numeric_matrix()
    model = make_regressor(objective="reg:quantileerror", quantile_alpha=[0.5, 0.51]).fit(X, y)
    (tmp_path / "model.json").write_text(
        json.dumps(json.loads(model.get_booster().save_raw("json")) | {"version": version})
    )
    converted = convert(tmp_path / "model.json")
    margins = model.predict(X, output_margin=True)
    expected = np.sort(margins) if version[1] == 4 else margins
    assert_close(converted.predict(X), expected, FLOAT32_TOLERANCE)
    assert_close(run_onnx_model(to_onnx(converted), X.astype(np.float32))[0], expected, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_estimator_stops_at_best_iteration_and_booster_does_not(name, tmp_path):
    X, y = make_numeric_matrix()
    X_validation, y_validation = make_numeric_matrix(seed=1)
    model = make_classifier(n_estimators=99, learning_rate=1.5, early_stopping_rounds=3, num_parallel_tree=2)
    model.fit(X, bin_by_quantile(y, 3), eval_set=[(X_validation, bin_by_quantile(y_validation, 3))], verbose=False)
    booster = model.get_booster()
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    for source_model, expected in (model, model.predict_proba(X)), (booster, booster.inplace_predict(X)):
        source_model.save_model(tmp_path / name)
        for source in source_model, tmp_path / name, str(tmp_path / name):
            assert_close(convert(source).predict_proba(X), expected, FLOAT32_TOLERANCE)


def test_missing_parameter_applies_to_a_file(tmp_path):
    X, y = make_numeric_matrix()
    X = np.nan_to_num(X, nan=-999)
    model = make_regressor(missing=-999).fit(X, y)
    model.save_model(tmp_path / "model.json")
    assert_matches_xgboost(model, X, convert(tmp_path / "model.json", missing=-999))


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_pandas_categories_are_matched_by_value(name, tmp_path):
    model = make_regressor(enable_categorical=True).fit(*make_categorical_frame())
    model.save_model(tmp_path / name)
    converted = convert(tmp_path / name)
    X = make_categorical_frame(seed=1)[0]
    assert_close(
        converted.predict(X.astype({"shop": object, "zone": int}).iloc[:, ::-1]), model.predict(X), FLOAT32_TOLERANCE
    )
    codes = replace_categories_with_codes(X).to_numpy(float).copy()
    codes[:, 1] = np.resize(EDGE_CASE_CODES, len(X))
    assert_matches_xgboost(model, codes, converted)
    codes[:, 1] = 99
    assert_close(converted.predict(X.assign(shop="new")), model.predict(codes), FLOAT32_TOLERANCE)


def test_missing_sentinel_applies_to_category_codes_of_a_frame():
    X, y = make_categorical_frame()
    X = X.dropna()
    assert_matches_xgboost(make_regressor(enable_categorical=True, missing=0).fit(X, y[X.index]), X)


def test_non_ascii_categories_require_like():
    X, y = make_categorical_frame()
    X["shop"] = X["shop"].cat.rename_categories(lambda category: f"{category}üß")
    model = make_regressor(enable_categorical=True).fit(X, y)
    with pytest.raises(ValueError, match=r"'shop'.*like="):
        convert(model)
    codes = replace_categories_with_codes(X).astype(float)
    expected = model.predict(codes.replace({"shop": {-1: np.nan}}).to_numpy())
    assert_close(convert(model, like=X).predict(X), expected, FLOAT32_TOLERANCE)


def test_file_without_stored_categories_requires_like(tmp_path):
    X, y = make_categorical_frame()
    model = make_regressor(enable_categorical=True).fit(X, y)
    document = json.loads(model.get_booster().save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["cats"]
    (tmp_path / "old.json").write_text(json.dumps(document))
    assert_matches_xgboost(model, X, convert(tmp_path / "old.json", like=X))
    with pytest.raises(ValueError, match="like="):
        convert(tmp_path / "old.json")


def test_linear_booster_is_named_in_the_error():
    with pytest.raises(ValueError, match="gblinear"):
        convert(
            xgboost.XGBRegressor(booster="gblinear", n_estimators=1, n_jobs=1).fit(pd.DataFrame({"a": [1, 2]}), [1, 2])
        )


def test_top_reasons_reports_absent_entry_as_missing():
    X = scipy.sparse.csr_array(([0.0, 2.0] * 20, [0] * 40, np.arange(61).clip(0, 40)), shape=(60, 1))
    model = convert(xgboost.XGBRegressor(n_estimators=2, n_jobs=1).fit(X, [1, 3] * 20 + [9] * 20))
    assert [row[0].value for row in model.top_reasons(X)] == [0, 2] * 20 + [None] * 20
