"""A model file holds only the categories that its model uses, and predicts as the model did."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import Pipeline

import boscage
from boscage.cli.unseen_categories import UnseenCategoryCounts
from boscage.data.schema import EncodedTable, Schema
from boscage.estimators.auto.feature_crosses import CategoricalCross, FeatureCrosses
from boscage.formats.category_pruning import _MISSING_MARKERS, _create_code_map, prune_categories
from boscage.io.type_inference import DEFAULT_MISSING_MARKERS

TREE = boscage.DecisionTreeClassifier(max_depth=3, min_samples_leaf=10)
BOOSTER = boscage.GradientBoostingClassifier(n_estimators=10)
ESTIMATORS = {
    "booster": boscage.GradientBoostingClassifier(),
    "tree": TREE,
    "forest": boscage.RandomForestClassifier(5, min_samples_leaf=5),
    "adaboost": boscage.AdaBoostClassifier(TREE, n_estimators=3),
    "bagging": boscage.BaggingClassifier(BOOSTER, n_estimators=3, max_features=3, bootstrap=False),
    "bagged_pipeline": boscage.BaggingClassifier(Pipeline([("tree", TREE)]), n_estimators=2, bootstrap=False),
    "stack": boscage.StackingClassifier([("tree", TREE), ("booster", BOOSTER)], passthrough=True, cv=2),
    "cascade": boscage.CascadeClassifier(
        [boscage.Stage("tree", TREE), boscage.Stage("booster", BOOSTER)], max_miss_rate=0.2, max_false_alarm_rate=0.2
    ),
    "auto": boscage.AutoEnsembleClassifier(cv=2),
}


def make_data(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    shops = rng.geometric(0.04, row_count)
    X = pd.DataFrame(
        {
            "email": [f"user{seed}.{row}@example.invalid" for row in range(row_count)],
            "shop": [None if shop == 7 else f"shop{shop}" for shop in shops],
            "color": rng.choice(["red", "green", "blue"], row_count),
            "x": rng.normal(size=row_count),
        }
    )
    return X, 2 * (shops % 2) + X["x"] + (X["color"] == "red") > 1.3


def save_and_load(model, tmp_path):
    model.save(tmp_path / "model")
    return boscage.load(tmp_path / "model")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_file_omits_unused_categories_and_keeps_predictions(name, tmp_path):
    X, y = make_data()
    model = clone(ESTIMATORS[name]).set_params(random_state=0, n_jobs=1).fit(X, y)
    rows = pd.concat([X, make_data(seed=1)[0]], ignore_index=True)
    method = "predict" if name == "cascade" else "predict_proba"
    expected = getattr(model, method)(rows)
    loaded = save_and_load(model, tmp_path)
    content = (tmp_path / "model").read_bytes()

    assert b"@example.invalid" not in content
    assert_array_equal(getattr(loaded, method)(rows), expected)
    assert_array_equal(getattr(model, method)(rows), expected)
    assert len(model.schema_.columns[0].categories) == len(X)
    if name != "bagged_pipeline":  # skops files contain object ids
        loaded.save(tmp_path / "resaved")
        assert (tmp_path / "resaved").read_bytes() == content


def test_file_has_no_statistic_of_a_category_with_few_rows(tmp_path):
    row_counts = np.tile(np.arange(1, 9), 40)
    codes = np.arange(len(row_counts)).repeat(row_counts)
    X = pd.DataFrame({"person": pd.Categorical(codes)})
    y = np.random.default_rng(0).normal(size=len(row_counts))[codes]
    loaded = save_and_load(boscage.GradientBoostingRegressor(random_state=0, n_jobs=1).fit(X, y), tmp_path)

    assert loaded.schema_.columns[0].categories == tuple(np.flatnonzero(row_counts >= 5))
    assert loaded.derived_.target_encodings[0].shape == (160 + 2, 2)


def test_loaded_model_recognizes_its_training_rows(tmp_path):
    X, y = make_data()
    schema = save_and_load(clone(BOOSTER).fit(X, y), tmp_path).schema_
    assert schema.provenance.fingerprint.estimate_overlap(schema.encode(X)) == 1
    assert schema.provenance.fingerprint.estimate_overlap(schema.encode(make_data(seed=1)[0])) == 0


def test_unseen_categories_are_counted_only_in_complete_columns(tmp_path):
    X, y = make_data()
    schema = save_and_load(clone(BOOSTER).fit(X, y), tmp_path).schema_
    X.loc[0, "color"] = "rde"
    assert UnseenCategoryCounts.from_frame(pl.from_pandas(X), schema).examples == {"color": "rde"}


def test_categorical_cross_is_unchanged_by_pruning():
    X = pd.DataFrame({"a": [f"a{row:02}" for row in range(20)] + [None], "b": np.arange(21.0) % 2})
    schema, table = Schema.infer_and_encode(X)
    cross = CategoricalCross([0, 1], [np.arange(20.0), np.arange(2.0)], np.array([3 * 4 + 1, 8 * 4, 21 * 4]))
    crosses = FeatureCrosses(np.array([1]), [], [cross])
    is_used = np.zeros(22, bool)
    is_used[dict(crosses._find_used_codes(schema))[schema.columns[0]]] = True
    code_map = _create_code_map(schema.columns[0].categories, is_used[:20])
    pruned = EncodedTable(*Schema.infer_and_encode(X[X["a"].isin(code_map.categories)]))

    assert code_map.categories == ("a03", "a08")
    actual = crosses._replace_codes({0: code_map}).transform_table(pruned.schema.encode(X))
    assert_array_equal(actual.get_column(1), crosses.transform_table(table).get_column(1))


def test_category_that_resembles_a_missing_marker_remains():
    assert {marker.lower() for marker in DEFAULT_MISSING_MARKERS} <= _MISSING_MARKERS
    X = pd.DataFrame({"country": ["NA", "DE"] * 10, "x": range(20)})
    model = boscage.DecisionTreeClassifier().fit(X, X["x"] >= 10)
    assert prune_categories(model).schema_.columns[0].categories == ("NA",)


def test_onnx_graph_omits_unused_categories():
    pytest.importorskip("onnx")
    model = clone(BOOSTER).fit(*make_data())
    assert b"@example.invalid" not in boscage.to_onnx(model).SerializeToString()
