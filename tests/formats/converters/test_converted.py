"""The behaviour that converted models of all libraries share, and the handling of damaged source files."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.inspection import partial_dependence, permutation_importance
from support.onnx_runner import assert_onnx_matches_model
from support.threshold_rows import (
    EDGE_CASE_CODES,
    EDGE_CASE_VALUES,
    assert_close,
    bin_by_quantile,
    make_categorical_frame,
    make_numeric_matrix,
    sample_near_thresholds,
)
from threadpoolctl import threadpool_limits

import boscage
from boscage import convert

lightgbm = pytest.importorskip("lightgbm")
xgboost = pytest.importorskip("xgboost")

LIGHTGBM_PARAMS = {"n_estimators": 4, "num_leaves": 12, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}
XGBOOST_PARAMS = {"n_estimators": 4, "max_depth": 4, "n_jobs": 1, "enable_categorical": True}
CATEGORICAL_FIT_PARAMS = {"categorical_feature": [3]}
MATRIX_MODEL_FACTORIES = {
    "zero as missing": lambda X, y: lightgbm.LGBMClassifier(**LIGHTGBM_PARAMS, zero_as_missing=True, sigmoid=3).fit(
        X, y > 2, **CATEGORICAL_FIT_PARAMS
    ),
    "one-vs-all": lambda X, y: lightgbm.LGBMClassifier(**LIGHTGBM_PARAMS, objective="ova").fit(
        X, bin_by_quantile(y, 3)
    ),
    "square root": lambda X, y: lightgbm.LGBMRegressor(**LIGHTGBM_PARAMS, reg_sqrt=True).fit(X, y - 2),
    "softplus": lambda X, y: lightgbm.LGBMRegressor(**LIGHTGBM_PARAMS, objective="xentlambda").fit(X, y > 2),
    "missing sentinel": lambda X, y: xgboost.XGBRegressor(**XGBOOST_PARAMS, missing=3, feature_types=[*"qqqc"]).fit(
        np.nan_to_num(X, nan=3), y
    ),
    "hinge": lambda X, y: xgboost.XGBClassifier(**XGBOOST_PARAMS, objective="binary:hinge").fit(X, y > 2),
    "multilabel": lambda X, y: xgboost.XGBClassifier(**XGBOOST_PARAMS).fit(X, y[:, None] > [1, 2, 3]),
    "forest": lambda X, y: RandomForestClassifier(5, random_state=0).fit(X, bin_by_quantile(y, 3)),
}
FRAME_MODEL_FACTORIES = {
    "lightgbm": lambda X, y: lightgbm.LGBMRegressor(**LIGHTGBM_PARAMS, objective="poisson").fit(X, np.abs(y)),
    "xgboost": lambda X, y: xgboost.XGBClassifier(**XGBOOST_PARAMS).fit(X, bin_by_quantile(y, 3)),
    "histogram": lambda X, y: HistGradientBoostingClassifier(max_iter=4).fit(X, y > 3),
}


def assert_save_and_export_match(converted, X, path):
    converted.save(path)
    for restored in boscage.load(path), pickle.loads(pickle.dumps(converted)):
        assert restored.predict(X).tolist() == converted.predict(X).tolist()
        assert restored.shap_values(X[:9]).tolist() == converted.shap_values(X[:9]).tolist()
    assert_onnx_matches_model(converted, X)


@pytest.mark.parametrize("name", MATRIX_MODEL_FACTORIES)
def test_matrix_model_keeps_input_rules_when_saved_or_exported(name, tmp_path):
    converted = convert(MATRIX_MODEL_FACTORIES[name](*make_numeric_matrix()))
    X = sample_near_thresholds(
        np.split(converted.trees_.cuts, converted.trees_.cut_starts[1:-1]), [*EDGE_CASE_VALUES, 3, np.inf]
    )
    X[:, 3] = np.resize(EDGE_CASE_CODES, len(X))
    assert_save_and_export_match(converted, X.astype(np.float32), tmp_path / "model")


@pytest.mark.parametrize("name", FRAME_MODEL_FACTORIES)
def test_frame_model_keeps_input_rules_when_saved_or_exported(name, tmp_path):
    with threadpool_limits(1):
        converted = convert(FRAME_MODEL_FACTORIES[name](*make_categorical_frame()), like=make_categorical_frame()[0])
    X = make_categorical_frame(seed=1)[0]
    X["shop"] = X["shop"].cat.rename_categories({"a": "new"})
    X["zone"] = X["zone"].cat.rename_categories({10: 1})
    assert_save_and_export_match(converted, X, tmp_path / "model")


def test_sklearn_inspection_works_and_fit_raises():
    X, y = make_numeric_matrix()
    model = lightgbm.LGBMRegressor(**LIGHTGBM_PARAMS).fit(X, y)
    converted = convert(model)
    assert_close(
        *(partial_dependence(estimator, X, [0], grid_resolution=5)["average"] for estimator in (converted, model))
    )
    assert_close(
        *(
            permutation_importance(estimator, X, y, n_repeats=1, random_state=0).importances
            for estimator in (converted, model)
        )
    )
    with pytest.raises(TypeError, match="cannot be fitted"):
        converted.fit(X, y)


@pytest.mark.parametrize(
    "get_corrupt_attributes",
    [
        lambda model: {"link_": "cube"},
        lambda model: {"n_averaged_": 0},
        lambda model: {"baseline_": np.zeros(2)},
        lambda model: {"classes_": np.arange(3)},
        lambda model: {"recoding_": replace(model.recoding_, has_missing_range=np.ones(9, bool))},
        lambda model: {"recoding_": replace(model.recoding_, has_raw_codes=np.zeros(4, bool))},
        lambda model: {"recoding_": replace(model.recoding_, code_maps={0: np.array([7])})},
        lambda model: {"recoding_": replace(model.recoding_, code_bounds={0: np.zeros(2)})},
    ],
)
def test_inconsistent_state_is_rejected_on_load(get_corrupt_attributes, tmp_path):
    converted = convert(MATRIX_MODEL_FACTORIES["zero as missing"](*make_numeric_matrix()))
    vars(converted).update(get_corrupt_attributes(converted))
    converted.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError):
        boscage.load(tmp_path / "model")


@pytest.fixture(scope="module")
def source_files():
    """The bytes of a LightGBM text file, and of XGBoost JSON and UBJSON files."""
    booster = FRAME_MODEL_FACTORIES["xgboost"](*make_categorical_frame()).get_booster()
    return {
        "text": FRAME_MODEL_FACTORIES["lightgbm"](*make_categorical_frame()).booster_.model_to_string().encode(),
        **{file_format: bytes(booster.save_raw(file_format)) for file_format in ("json", "ubj")},
    }


def convert_bytes(content, directory):
    (directory / "model").write_bytes(content)
    return convert(directory / "model")


def test_files_are_converted_without_importing_their_libraries(source_files, tmp_path):
    for name, content in source_files.items():
        (tmp_path / name).write_bytes(content)
    script = (
        "import sys, boscage; sys.modules.update(lightgbm=None, xgboost=None); [*map(boscage.convert, sys.argv[1:])]"
    )
    subprocess.run([sys.executable, "-c", script, *(tmp_path / name for name in source_files)], check=True)


@pytest.mark.parametrize("file_format", ["text", "json"])
def test_crlf_and_byte_order_mark_are_ignored(source_files, file_format, tmp_path):
    content = (
        json.dumps(json.loads(source_files[file_format]), indent=1).encode()
        if file_format == "json"
        else source_files[file_format]
    )
    edited = convert_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), tmp_path)
    X = make_categorical_frame()[0]
    assert edited.shap_values(X).tolist() == convert_bytes(source_files[file_format], tmp_path).shap_values(X).tolist()


@pytest.mark.parametrize("file_format", ["text", "json", "ubj"])
def test_truncated_file_is_rejected(source_files, file_format, tmp_path):
    for length in np.linspace(0, len(source_files[file_format]) - 5, 40).astype(int):
        with pytest.raises(ValueError, match=r"is damaged|is not a model"):
            convert_bytes(source_files[file_format][:length], tmp_path)


@pytest.mark.parametrize(
    ("file_format", "pattern", "replacement"),
    [
        ("text", rb"left_child=\S+", b"left_child=0"),
        ("text", rb"left_child=\S+", b"left_child=-99"),
        ("text", rb"right_child=\S+", b"right_child=99"),
        ("text", rb"right_child=(\S+) \S+", rb"right_child=\1 \1"),
        ("text", rb"split_feature=\d", b"split_feature=-1"),
        ("text", rb"leaf_value=\S+", b"leaf_value=inf"),
        ("text", rb"leaf_value=\S+ ", b"leaf_value="),
        ("text", rb"cat_boundaries=0", b"cat_boundaries=9"),
        ("text", rb"max_feature_idx=4", b"max_feature_idx=99999999999"),
        ("text", rb"num_tree_per_iteration=1", b"num_tree_per_iteration=99999999999"),
        ("text", rb"(?s)Tree=0.*?Tree=1", b"Tree=1"),
        ("text", rb"objective=poisson", b"objective=novel"),
        ("json", rb'"left_children":\[1', b'"left_children":[0'),
        ("json", rb'"split_indices":\[\d', b'"split_indices":[5'),
        ("json", rb'"tree_info":\[0', b'"tree_info":[4294967296'),
        ("json", rb'"categories":\[\d', b'"categories":[1e99'),
        ("json", rb'"categories_nodes":\[\d+', b'"categories_nodes":[-1'),
        ("json", rb'"num_class":"3"', b'"num_class":"99999999999"'),
        ("json", rb'"base_score":"\[[^,]+', b'"base_score":"[NaN'),
        ("json", rb'"attributes":', b'"attributes":' + b"[" * 99999),
        ("ubj", rb"(?s)feature_names\[#L.{8}", b"feature_names[#L\x7f\xff\xff\xff\xff\xff\xff\xff"),
        ("ubj", rb"(?s)\[\$d#L.{8}", b"[$d#L\x7f\xff\xff\xff\xff\xff\xff\xff"),
        ("ubj", rb"attributes", b"attributes" + b"[" * 99999),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_corrupt_file_is_rejected(source_files, file_format, pattern, replacement, tmp_path):
    with pytest.raises(ValueError, match=r"is damaged|Cannot convert"):
        convert_bytes(re.sub(pattern, replacement, source_files[file_format], count=1), tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({}), "pickle"),
        (b"binf\0\0", "old binary"),
        (b'{"tree_info": []}', "dump_model"),
        (b"a,b", "not a model"),
    ],
)
def test_unsupported_file_format_is_named_in_the_error(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        convert_bytes(content, tmp_path)


def test_cached_trees_are_not_pickled():
    X, y = make_numeric_matrix()
    model = convert(MATRIX_MODEL_FACTORIES["zero as missing"](X, y))
    initial_size = len(pickle.dumps(model))
    expected = model.shap_values(X)
    assert len(pickle.dumps(model)) < 1.1 * initial_size
    assert_close(pickle.loads(pickle.dumps(model)).shap_values(X), expected)
