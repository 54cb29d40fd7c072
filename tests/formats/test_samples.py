"""Model files written by earlier releases must load, predict as recorded, and keep their stored keys when saved again.

Never rewrite a sample. Running this file adds the missing ones, in the current format.
"""

import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline

import boscage
from boscage import cli
from boscage.formats import model_file, serialization

SAMPLE_DIRECTORY = Path(__file__).with_name("samples")
TRAINING_ROWS = np.arange(600)
TEST_ROWS = np.arange(590, 614)
CHECKPOINT_NAME = "boosting-checkpoint"
# These samples predate the current encoder, which stores schemas and column lists more compactly and has more keys.
# Each has a frozen copy, NAME-resaved, that holds the keys which saving it must produce.
RESAVED_NAMES = (
    "auto-classifier",
    "bagged-trees",
    "boosting-classifier",
    "cascade",
    "converted-classifier",
    "stacking-classifier",
)


def make_frame(rows, shop_count=57):
    """Use arithmetic, since NumPy's random streams may change between its releases.

    Training uses `shop_count=50`, so the default yields unseen categories.
    """
    return pd.DataFrame(
        {
            "shop": [None if row % 23 == 0 else f"s{row * 7 % shop_count}" for row in rows],
            "when": pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rows * 29, "h")).where(rows % 19 > 0),
            "size": np.where(rows % 17 > 0, rows * 37 % 101 / 50 - 1, np.nan),
        }
    )


def make_zoned_frame(rows):
    """Return dates on both sides of clock changes, and a column of identifiers that no tree uses."""
    frame = make_frame(rows, shop_count=50)
    return frame.assign(
        when=frame["when"].dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin"), id=list(map("id{}".format, rows))
    )


def make_matrix(rows):
    return rows[:, None] * np.array([37, 53, 11]) % np.array([101, 89, 31]) / np.array([50, 44, 15]) - 1


def make_sparse_matrix(rows):
    """Return enough columns for the automatic ensemble to select `AutoSparseInputs`."""
    columns = rows[:, None] * np.array([1, 7, 13]) % np.array([20, 200, 300]) + np.array([0, 20, 220])
    return scipy.sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), 3 * np.arange(len(rows) + 1)), (len(rows), 520)
    )


def make_all_kinds_frame(rows):
    """Return a column of each of the six schema kinds, with both text and numeric categories."""
    return make_frame(rows, shop_count=5).assign(
        weight=make_matrix(rows)[:, 1],
        floor=pd.Categorical(rows % 4),
        is_open=rows % 3 > 0,
        duration=pd.to_timedelta(rows % 11, "m"),
        note=None,
    )[["size", "weight", "shop", "when", "floor", "is_open", "duration", "note"]]


def make_frame_training_data():
    X = make_frame(TRAINING_ROWS, shop_count=50)
    rng = np.random.default_rng(0)
    effects = rng.normal(size=51)[pd.factorize(X["shop"])[0]]
    return X, effects + 2 * (X["when"].dt.day_of_week >= 5) + X["size"].fillna(1) + rng.normal(0, 0.2, len(X))


def make_target(rows):
    """Return a positive, skewed target for `make_matrix` and `make_all_kinds_frame`."""
    first, second, third = make_matrix(rows).T
    return np.exp(first + 2 * second * third + rows % 7 / 20)


def make_labels(y):
    return np.where(y > np.median(y), "high", "low")


class Sample(NamedTuple):
    """`write_file(path)` creates the model file, and `make_features(rows)` returns its input."""

    write_file: Callable[[Path], Any]
    make_features: Callable[[np.ndarray], Any] = make_frame


def define_sample(estimator, make_features=make_frame, y=None, **fit_arguments):
    """Fit on the first `len(y)` training rows, or with `y=None` on all of them and a default target."""

    def write_file(path):
        if y is not None:
            X, target = make_features(TRAINING_ROWS[: len(y)]), y
        else:
            X, target = make_features(TRAINING_ROWS), make_target(TRAINING_ROWS)
            if make_features is make_frame:
                X, target = make_frame_training_data()
            target = make_labels(target) if is_classifier(estimator) else target
        clone(estimator).set_params(random_state=0, n_jobs=1).fit(X, target, **fit_arguments).save(path)

    return Sample(write_file, make_features)


def define_converted_sample(library, class_name, y, **parameters):
    def write_file(path):
        source = getattr(pytest.importorskip(library), class_name)(n_estimators=2, max_depth=2, **parameters)
        boscage.convert(source.fit(make_matrix(TRAINING_ROWS), y)).save(path)

    return Sample(write_file, make_matrix)


def write_sorted_link_sample(path):
    """Set `link_` directly, since `convert` selects "sorted" only for models of XGBoost 3.4 or later."""
    source = pytest.importorskip("xgboost").XGBRegressor(
        n_estimators=2, max_depth=2, objective="reg:quantileerror", quantile_alpha=[0.2, 0.8]
    )
    model = boscage.convert(source.fit(make_matrix(TRAINING_ROWS), make_target(TRAINING_ROWS)))
    model.link_ = "sorted"
    model.save(path)


def write_command_line_sample(path):
    """Run `boscage fit`, which stores `roles`, `habits` and `held_out` in the origin."""
    X, y = make_frame_training_data()
    frame = X.assign(label=make_labels(y), id=TRAINING_ROWS, weight=1 + TRAINING_ROWS % 3, customer=TRAINING_ROWS // 4)
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "training.csv")
        frame.to_csv(csv_path, sep=";", decimal=",", na_rep="?", date_format="%d/%m/%Y %H:%M", index=False)
        options = "--target label --id id --weight weight --group customer --missing ? --model tree --set max_depth=3"
        command = [sys.executable, "-m", "boscage", "fit", csv_path, "--output", path, "--jobs", "1", *options.split()]
        subprocess.run(command, check=True)


def fit_with_checkpoint(path):
    model = boscage.GradientBoostingRegressor(
        n_estimators=4, max_leaf_nodes=4, early_stopping=True, n_folds=2, refit=True, random_state=0, n_jobs=1
    )
    return model.fit(make_matrix(TRAINING_ROWS), make_target(TRAINING_ROWS), checkpoint=path)


TARGET = make_target(TRAINING_ROWS)
TREE_CLASSIFIER, STUMP_CLASSIFIER = (boscage.DecisionTreeClassifier(max_depth=depth) for depth in (3, 1))
TREE_REGRESSOR, STUMP_REGRESSOR = (boscage.DecisionTreeRegressor(max_depth=depth) for depth in (3, 1))
SMALL_BOOSTER = boscage.GradientBoostingClassifier(n_estimators=2, max_leaf_nodes=3)

# The sample "converted-classifier" is defined in converters/test_sample.py.
SAMPLES = {
    "auto-classifier": define_sample(boscage.AutoEnsembleClassifier(cv=2)),
    "auto-regressor": define_sample(
        boscage.AutoEnsembleRegressor(cv=2),
        make_matrix,
        np.exp(make_matrix(TRAINING_ROWS[:40])[:, 0] + TRAINING_ROWS[:40] ** 2 % 7 / 7 * 2),
    ),
    "auto-sparse": define_sample(
        boscage.AutoEnsembleRegressor(cv=2),
        make_sparse_matrix,
        make_sparse_matrix(TRAINING_ROWS[:100]) @ np.sin(np.arange(520)),
    ),
    "boosting-classifier": define_sample(
        boscage.GradientBoostingClassifier(n_estimators=6, max_leaf_nodes=8, early_stopping=True)
    ),
    "boosting-zoned-pruned": define_sample(
        boscage.GradientBoostingRegressor(n_estimators=4, max_leaf_nodes=5),
        make_zoned_frame,
        3.0 * (make_zoned_frame(TRAINING_ROWS)["when"].dt.hour < 9) + TRAINING_ROWS * 7 % 50 % 3,
    ),
    "boosting-quantiles": define_sample(
        boscage.GradientBoostingRegressor(
            loss="quantile", quantile=[0.9, 0.1], n_estimators=4, max_leaf_nodes=5, derive_features=False
        )
    ),
    "boosting-column-kinds": define_sample(
        boscage.GradientBoostingRegressor(
            loss="gamma",
            n_estimators=3,
            max_leaf_nodes=5,
            categorical_features=np.array(["floor"], np.dtypes.StringDType()),
        ),
        make_all_kinds_frame,
    ),
    "forest-regressor": define_sample(boscage.RandomForestRegressor(n_estimators=4, max_leaf_nodes=8)),
    "forest-out-of-bag": define_sample(
        boscage.RandomForestClassifier(12, max_leaf_nodes=3, oob_score=True, oob_importance=True),
        make_matrix,
        make_labels(TARGET[:40]),
    ),
    "extra-trees-classifier": define_sample(boscage.ExtraTreesClassifier(3, max_leaf_nodes=5), make_matrix),
    "extra-trees-out-of-bag": define_sample(
        boscage.ExtraTreesRegressor(12, max_leaf_nodes=3, bootstrap=True, oob_score=True), make_matrix, TARGET[:40]
    ),
    "adaboost-classifier": define_sample(boscage.AdaBoostClassifier(n_estimators=5)),
    "adaboost-regressor": define_sample(boscage.AdaBoostRegressor(n_estimators=3), make_matrix),
    "adaboost-boosters": define_sample(boscage.AdaBoostClassifier(SMALL_BOOSTER, n_estimators=2), make_matrix),
    "bagged-trees": define_sample(boscage.BaggingClassifier(TREE_CLASSIFIER, n_estimators=2)),
    "bagging-out-of-bag": define_sample(
        boscage.BaggingRegressor(STUMP_REGRESSOR, n_estimators=8, max_features=2, oob_score=True),
        make_matrix,
        TARGET[:20],
        groups=TRAINING_ROWS[:20] // 2,
        sample_weight=1 + TRAINING_ROWS[:20] % 3,
    ),
    "bagging-one-class": define_sample(  # LogisticRegression rejects a bootstrap sample with a single class
        boscage.BaggingClassifier(LogisticRegression(), n_estimators=3, max_samples=4),
        make_matrix,
        TRAINING_ROWS[:20] % 4 == 0,
    ),
    "bagging-declared-category": define_sample(
        boscage.BaggingClassifier(Pipeline([("tree", TREE_CLASSIFIER)]), n_estimators=1), make_all_kinds_frame
    ),
    "cascade": define_sample(
        boscage.CascadeClassifier(  # stumps give tied scores, so the decisions depend on the tie-breaking hash
            [boscage.Stage(name, STUMP_CLASSIFIER, columns=[name]) for name in ("when", "size")],
            max_miss_rate=0.2,
            max_false_alarm_rate=0.1,
            pos_label="high",
        )
    ),
    "voting-regressor": define_sample(
        boscage.VotingRegressor([("tree", TREE_REGRESSOR), ("stump", STUMP_REGRESSOR)], weights=[2, 1])
    ),
    "voting-nested": define_sample(
        boscage.VotingClassifier(
            [("pipeline", Pipeline([("tree", TREE_CLASSIFIER)])), ("stump", STUMP_CLASSIFIER)], voting="soft"
        ),
        make_all_kinds_frame,
    ),
    "stacking-classifier": define_sample(
        boscage.StackingClassifier([("tree", TREE_CLASSIFIER), ("stump", STUMP_CLASSIFIER)], passthrough=True)
    ),
    "stacking-regressor": define_sample(
        boscage.StackingRegressor(
            [("tree", TREE_REGRESSOR), ("stump", STUMP_REGRESSOR)],
            "greedy",
            cv=[(TRAINING_ROWS[:20], TRAINING_ROWS[20:40]), (TRAINING_ROWS[20:40], TRAINING_ROWS[:20])],
        ),
        make_matrix,
        TARGET[:40],
    ),
    "stacking-scores": define_sample(
        boscage.StackingClassifier([("booster", SMALL_BOOSTER)], stack_method="decision_function", cv=2),
        make_matrix,
        make_labels(TARGET[:100]),
    ),
    "stacking-labels": define_sample(
        boscage.StackingClassifier([("tree", TREE_CLASSIFIER)], stack_method="predict", cv=2),
        make_matrix,
        make_labels(TARGET[:40]),
    ),
    "command-line": Sample(write_command_line_sample),
    "converted-identity": define_converted_sample("sklearn.ensemble", "RandomForestRegressor", TARGET, random_state=0),
    "converted-log": define_converted_sample("xgboost", "XGBRegressor", TARGET, objective="reg:gamma"),
    "converted-softmax": define_converted_sample("xgboost", "XGBClassifier", np.digitize(TARGET, [1, 2])),
    "converted-step": define_converted_sample("xgboost", "XGBRegressor", TARGET > 1, objective="binary:hinge"),
    "converted-sorted": Sample(write_sorted_link_sample, make_matrix),
    "converted-sqrt": define_converted_sample("lightgbm", "LGBMRegressor", TARGET, reg_sqrt=True),
    "converted-softplus": define_converted_sample(
        "lightgbm", "LGBMRegressor", TARGET / TARGET.max(), objective="cross_entropy_lambda"
    ),
}
SAMPLE_PATHS = sorted(SAMPLE_DIRECTORY.glob("*.boscage"))


def get_sample_path(name):
    """Return the path of the sample, in the format that was current when it was added."""
    new_path = SAMPLE_DIRECTORY / f"{name}.{model_file.FORMAT_VERSION}.boscage"
    return next(SAMPLE_DIRECTORY.glob(f"{name}.*.boscage"), new_path)


def compute_predictions(model, X):
    predictions = {"predict": model.predict(X)}
    if hasattr(model, "predict_proba"):
        predictions["predict_proba"] = model.predict_proba(X)
    if hasattr(model, "predict_quantiles"):
        predictions["predict_quantiles"] = model.predict_quantiles(X, [0.25, 0.75])
    if hasattr(model, "decide"):
        predictions |= {name: column.to_numpy() for name, column in model.decide(X).items()}
    return predictions


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("boscage.json"))


def iterate_key_paths(node, prefix=()):
    """Yield the path of every tag, dictionary key, class name and string value in a manifest node."""
    yield prefix
    match node:
        case {"model": [str(class_name), content]}:
            yield from iterate_key_paths(content, (*prefix, "model", class_name))
        case {"unfitted": [str(class_name), parameters]}:
            yield from iterate_key_paths(parameters, (*prefix, "unfitted", class_name))
        case {"dict": pairs}:
            for key, value in pairs:
                yield from iterate_key_paths(value, (*prefix, "dict", str(key)))
        case dict() | list():
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                yield from iterate_key_paths(value, (*prefix, key))
        case str():
            yield (*prefix, node)


def read_key_paths(path):
    """Skip the index of `packed.bin`, which the earliest samples lack."""
    return {key_path for key_path in iterate_key_paths(read_manifest(path)) if key_path[:1] != ("packed",)}


def read_class_names(path):
    """Return the names stored with fitted state, and `CascadeStage`, which is only ever stored as parameters."""
    key_paths = read_key_paths(path)
    return {keys[-1] for keys in key_paths if keys[-2:-1] == ("model",) or keys[-2:] == ("unfitted", "CascadeStage")}


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_sample_predicts_as_recorded(name, is_resaved, tmp_path):
    path = get_sample_path(name)
    model = boscage.load(path)
    if is_resaved:
        model.save(tmp_path / "resaved")
        model = boscage.load(tmp_path / "resaved")
    actual = compute_predictions(model, SAMPLES[name].make_features(TEST_ROWS))
    for method, expected in json.loads(path.with_suffix(".json").read_text()).items():
        if isinstance(expected[0], str):
            assert actual[method].tolist() == expected
        else:
            # AutoNetwork computes in float32, whose rounding depends on the BLAS implementation.
            tolerance = 1e-5 if name in ("auto-regressor", "auto-sparse") else 1e-10
            assert_allclose(actual[method], expected, rtol=tolerance, atol=tolerance / 100)


@pytest.mark.parametrize("path", SAMPLE_PATHS, ids=lambda path: path.stem)
def test_saving_a_loaded_sample_writes_the_same_keys(path, tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "prune_categories", lambda model: model)  # format 1 has unused categories
    output_path = tmp_path / path.name
    model_file.save(boscage.load(path), output_path)
    name = path.name.split(".")[0]
    expected_path = get_sample_path(f"{name}-resaved") if name in RESAVED_NAMES else path
    actual = read_key_paths(output_path)
    expected = read_key_paths(expected_path)
    assert actual == expected, "\n".join("/".join(map(str, key_path)) for key_path in actual ^ expected)


def test_every_registered_class_name_occurs_in_a_sample():
    assert set(serialization._MODULES_BY_STORED_NAME) == set().union(*map(read_class_names, SAMPLE_PATHS))


def test_samples_cover_every_format_version():
    assert {read_manifest(path)["version"] for path in SAMPLE_PATHS} == set(range(1, model_file.FORMAT_VERSION + 1))


def test_samples_cover_packed_and_separate_arrays():
    assert {"packed" in read_manifest(path) for path in SAMPLE_PATHS} == {True, False}


def test_boosting_sample_splits_on_both_kinds_of_derived_feature():
    model = boscage.load(get_sample_path("boosting-classifier"))
    assert set(model.derived_.source_columns[model.trees_.sum_gains_by_feature()[3:] > 0]) == {0, 1}


def test_nested_sample_restores_the_model_inside_the_foreign_member():
    path = get_sample_path("voting-nested")
    assert b'"boscage.formats.foreign"' in path.read_bytes()
    pipeline = boscage.load(path).named_estimators_["pipeline"]
    assert isinstance(pipeline, Pipeline)
    assert isinstance(pipeline["tree"], boscage.DecisionTreeClassifier)


def test_checkpoint_sample_is_rejected_as_a_model(capsys):
    path = get_sample_path(CHECKPOINT_NAME)
    assert read_manifest(path)["content"]["model"][0] == "BoostingCheckpoint"
    assert not hasattr(boscage.load(path), "predict")
    with pytest.raises(SystemExit):
        cli.main(["inspect", str(path)])
    assert "is a checkpoint" in " ".join(capsys.readouterr().err.split())


def add_missing_samples():
    for name, sample in SAMPLES.items():
        path = get_sample_path(name)
        if not path.exists():
            sample.write_file(path)
            predictions = compute_predictions(boscage.load(path), sample.make_features(TEST_ROWS))
            recorded = {method: values.tolist() for method, values in predictions.items()}
            path.with_suffix(".json").write_text(json.dumps(recorded) + "\n")
    path = get_sample_path(CHECKPOINT_NAME)
    if not path.exists():
        fit_with_checkpoint(path)
    for name in RESAVED_NAMES:
        path = get_sample_path(f"{name}-resaved")
        if not path.exists():
            boscage.load(get_sample_path(name)).save(path)


if __name__ == "__main__":
    add_missing_samples()
