"""Saving and loading scikit-learn objects as skops payloads."""

import io
import json
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier as SklearnGradientBoostingClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from support.model_files import Container, read_manifest_and_arrays, to_npy_bytes, write_raw_model_file

import boscage
from boscage.formats.model_file import ModelFileError, UntrustedTypesError, save

X = np.random.default_rng(0).normal(size=(60, 3))
y = (X[:, 0] + X[:, 1] > 0).astype(int)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.boscage"


def save_and_load(value, path, **options):
    save(Container(value), path)
    return boscage.load(path, **options).content


def double_values(X):
    return 2 * X


def rewrite_payload(path, edit_entries=None, compression=zipfile.ZIP_STORED):
    """Apply `edit_entries` to the ZIP entries of the file's only skops payload, and recompute the checksum."""
    manifest, arrays = read_manifest_and_arrays(path)
    payload = zipfile.ZipFile(io.BytesIO(arrays[0].tobytes()))
    entries = {name: payload.read(name) for name in payload.namelist()}
    if edit_entries:
        edit_entries(entries)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    write_raw_model_file(path, manifest, [to_npy_bytes(np.frombuffer(content.getvalue(), np.uint8))])


@pytest.mark.parametrize(
    "model",
    [
        *(LogisticRegression(), GaussianNB(), LinearSVC(), SGDClassifier(), RandomForestClassifier(3)),
        *(DecisionTreeClassifier(), DecisionTreeClassifier(max_leaf_nodes=4), DecisionTreeClassifier(ccp_alpha=1)),
        make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()),
        CalibratedClassifierCV(GaussianNB(), cv=KFold(2)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_allowlisted_estimator_loads_without_trusted(model, path):
    assert repr(save_and_load(model, path)) == repr(model)
    fitted = clone(model).fit(X, y)
    assert_array_equal(save_and_load(fitted, path).predict(X), fitted.predict(X))


def test_pandas_index_of_columns_round_trips(path):
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(X[:, 1] > 0, "up", "down")})
    transformer = make_column_transformer((OneHotEncoder(), frame.columns[1:]), remainder="passthrough")
    model = make_pipeline(transformer, LogisticRegression()).fit(frame, y)
    assert_array_equal(save_and_load(model, path).predict_proba(frame), model.predict_proba(frame))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (SVC(), "sklearn.svm._classes.SVC"),
        (KNeighborsClassifier(), "sklearn.neighbors._classification.KNeighborsClassifier"),
        (SklearnGradientBoostingClassifier(n_estimators=2), "sklearn.ensemble._gb.GradientBoostingClassifier"),
        (make_pipeline(FunctionTransformer(double_values), GaussianNB()), f"{__name__}.double_values"),
    ],
)
def test_unlisted_type_loads_only_if_trusted(model, name, path):
    fitted = clone(model).fit(X, y)
    save(Container([clone(model).fit(X, y), fitted]), path)
    with pytest.raises(UntrustedTypesError, match=rf"trusted=\[.*{name}") as exception_info:
        boscage.load(path, trusted=[LogisticRegression])
    assert_array_equal(boscage.load(path, trusted=exception_info.value.names).content[1].predict(X), fitted.predict(X))


def test_trusted_accepts_classes_and_must_be_a_list(path):
    assert isinstance(save_and_load(SVC(), path, trusted=[SVC]), SVC)
    for trusted in True, "sklearn.svm._classes.SVC":
        with pytest.raises(TypeError, match="must be a list"):
            boscage.load(path, trusted=trusted)


def test_untrusted_type_is_never_imported(path):
    def replace_module_name(entries):
        entries["schema.json"] = json.dumps(json.loads(entries["schema.json"]) | {"__module__": "tabnanny"})

    save(Container(GaussianNB()), path)
    rewrite_payload(path, replace_module_name)
    with pytest.raises(UntrustedTypesError, match=r"tabnanny\.GaussianNB"):
        boscage.load(path)
    assert "tabnanny" not in sys.modules


def test_compressed_payload_is_rejected(path):
    save(Container(GaussianNB()), path)
    rewrite_payload(path, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelFileError, match="compressed"):
        boscage.load(path)


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 10**6), ("left_child", 0), ("right_child", -1), ("feature", 3), ("feature", -2)]
)
def test_out_of_range_index_in_sklearn_tree_is_rejected(field, value, path):
    def corrupt_entries(entries):
        for name in entries.keys() - {"schema.json"}:
            array = np.load(io.BytesIO(entries[name]))
            if array.dtype.names:  # the node records of a tree
                array[field][0] = value
                entries[name] = to_npy_bytes(array)

    save(Container(make_pipeline(RandomForestClassifier(2, random_state=0)).fit(X, y)), path)
    rewrite_payload(path, corrupt_entries)
    with pytest.raises(ModelFileError, match="index out of range"):
        boscage.load(path)


@pytest.mark.parametrize(
    ("key", "value", "message"), [("max_depth", 0, "out of range"), ("n_features_in_", 0, "out of range")]
)
def test_understated_size_of_sklearn_tree_is_rejected(key, value, message, path):
    def replace_value(node):
        return node | {key: node[key] | {"content": str(value)}} if key in node else node

    def corrupt_entries(entries):
        entries["schema.json"] = json.dumps(json.loads(entries["schema.json"], object_hook=replace_value))

    save(Container(DecisionTreeClassifier().fit(X, y)), path)
    rewrite_payload(path, corrupt_entries)
    with pytest.raises(ModelFileError, match=message):
        boscage.load(path)


def test_zero_dimensional_node_array_is_rejected_before_the_tree_is_built(path):
    def corrupt_entries(entries):
        for name in entries.keys() - {"schema.json"}:
            array = np.load(io.BytesIO(entries[name]))
            if array.dtype.names:  # the node records of a tree
                entries[name] = to_npy_bytes(array[0, ...])

    save(Container(DecisionTreeClassifier().fit(X, y)), path)
    rewrite_payload(path, corrupt_entries)
    with pytest.raises(ModelFileError, match="must be a 1-D array"):
        boscage.load(path)


def test_boscage_model_inside_pipeline_round_trips(path):
    model = make_pipeline(StandardScaler(), boscage.GradientBoostingClassifier(n_estimators=3, min_samples_leaf=2))
    assert repr(save_and_load(model, path)) == repr(model)
    assert_array_equal(save_and_load(model.fit(X, y), path).predict_proba(X), model.predict_proba(X))
    assert b'"trees"' in np.load(path)["boscage.json"]


def test_equal_foreign_models_give_equal_bytes(path):
    model = make_pipeline(StandardScaler(), RandomForestClassifier(2, random_state=0))
    save(Container(model.fit(X, y)), path)
    expected = path.read_bytes()
    save(Container(clone(model).fit(X, y)), path)
    assert path.read_bytes() == expected


def test_lambda_is_rejected_on_save(path):
    with pytest.raises(TypeError, match=r"Cannot save Container\['content'\].*lambda"):
        save(Container(FunctionTransformer(lambda X: X)), path)
    assert not path.exists()


def test_only_foreign_members_require_skops(path, monkeypatch):
    save(Container(GaussianNB()), path)
    monkeypatch.setitem(sys.modules, "skops", None)
    for action in lambda: boscage.load(path), lambda: save(Container(GaussianNB()), path):
        with pytest.raises(ImportError, match=r"\[skops\] extra"):
            action()
    assert save_and_load(boscage.GradientBoostingRegressor(max_depth=2), path).max_depth == 2
