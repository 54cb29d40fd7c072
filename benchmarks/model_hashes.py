"""Check that a change leaves fitted models and their outputs identical, bit for bit.

    python benchmarks/model_hashes.py record FILE [PATTERN...]
    python benchmarks/model_hashes.py compare FILE [PATTERN...]

Each case is a seeded fit named `family/variant`. A PATTERN is a glob such as "boosting/loss-*", or a family name.
`record` with patterns updates those cases in FILE and keeps the others. `compare` exits with status 1 on a difference.

Hashes are comparable only on one machine with one set of dependency versions. The script uses only the public API and
the documented model file format, so that it runs unchanged before and after a refactoring.
"""

import argparse
import hashlib
import io
import json
import math
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import boscage

BATCH_SIZES = (1, 50, 20_000)  # the inference engine is selected by the number of rows predicted so far
EVALUATION_ROW_COUNT = 200
SHAP_ROW_COUNT = 20
# Constructor parameters are inputs, "seconds" is a wall time, and "_fingerprints" depends on module paths.
EXCLUDED_STATE_KEYS = ("parameters", "seconds", "_fingerprints")
PREDICTION_METHODS = ("predict", "predict_proba", "decision_function", "transform", "decide")
RESULT_ATTRIBUTES = (
    *("feature_importances_", "expected_value_", "weights_", "thresholds_", "estimators_samples_"),
    *("oob_score_", "oob_error_curve_", "oob_importances_", "oob_decision_function_", "oob_prediction_"),
)


@dataclass(frozen=True)
class Dataset:
    X: Any
    y: np.ndarray
    sample_weight: np.ndarray
    groups: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class Case:
    """`target` is a class count, "real", "positive", "count", "multi-real" or "multi-label".

    `fit_arguments` names the optional arguments of `fit` to pass. `fit_model(estimator, dataset)` replaces that call.
    """

    estimator: Any
    target: int | str
    layout: str = "numeric"
    row_count: int = 600
    fit_arguments: tuple[str, ...] = ()
    fit_model: Callable[[Any, Dataset], Any] | None = None
    batch_sizes: tuple[int, ...] = BATCH_SIZES


@cache
def generate_features(layout: str, row_count: int, seed: int) -> tuple[Any, np.ndarray]:
    """Return X and three latent signals per row, from which the targets are derived."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 8))
    X[:, 5], X[:, 6] = X[:, 5].round(), X[:, 6] > 0.5
    if layout in ("sparse", "wide-sparse"):
        X *= rng.random(X.shape) < 0.4
    signals = np.column_stack([X[:, 0] + X[:, 1] * X[:, 2], np.sin(2 * X[:, 3]) + X[:, 6], X[:, 4] - X[:, 5] / 2])
    if layout in ("sparse", "wide-sparse"):
        shape = row_count, 40 if layout == "sparse" else 1500
        entry_count = 4 * row_count
        coordinates = tuple(rng.integers(size, size=entry_count) for size in shape)
        noise = scipy.sparse.csr_matrix((rng.random(entry_count), coordinates), shape)
        return scipy.sparse.hstack([scipy.sparse.csr_matrix(X), noise], "csr"), signals
    if layout == "float32":
        return np.asfortranarray(X, np.float32), signals
    if layout != "numeric":
        X[:, :4][rng.random((row_count, 4)) < 0.1] = np.nan
    if layout in ("numeric", "missing"):
        return X, signals
    frame = pd.DataFrame(X).add_prefix("x")
    for name, level_count in {"color": 5, "shop": 400 if layout == "high-cardinality" else 20}.items():
        codes = (level_count * rng.random(row_count) ** 2).astype(int)
        signals += np.sin(np.outer(codes, [1.0, 2.0, 3.0]))
        codes[rng.random(row_count) < 0.03] = -1
        frame[name] = pd.Categorical.from_codes(codes, [f"{name}{code}" for code in range(level_count)])
    if layout == "mixed":
        dates = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(20_000, size=row_count), "h"))
        signals[:, 0] += 2 * (dates.dt.day_of_week >= 5).to_numpy()
        frame["date"], frame["color"] = dates.where(rng.random(row_count) > 0.05), frame["color"].astype(object)
    return frame, signals


@cache
def generate_dataset(layout: str, target: int | str, row_count: int, seed: int) -> Dataset:
    X, signals = generate_features(layout, row_count, seed)
    rng = np.random.default_rng([seed, 1])
    signals = signals + rng.normal(0, 0.5, signals.shape)
    y = signals.sum(axis=1)
    match target:
        case int(class_count):
            y = y.argsort().argsort() * class_count // row_count
        case "positive":
            y = np.exp(y / 2)
        case "count":
            y = rng.poisson(np.exp(y / 3))
        case "multi-real":
            y = signals
        case "multi-label":
            y = (signals > 0).astype(int)
    weights = rng.uniform(0.2, 3, row_count) * (rng.random(row_count) > 0.05)
    return Dataset(X, y, weights, rng.integers(row_count // 4 + 1, size=row_count), rng.normal(0, 0.3, row_count))


def compute_pseudo_huber_derivatives(y, predictions):
    scale = np.sqrt(1 + (predictions - y) ** 2)
    return (predictions - y) / scale, 1 / scale


def compute_squared_error_gradient(y, predictions):
    return predictions - y


def compute_logistic_derivatives(y, scores):
    probabilities = 1 / (1 + np.exp(-scores))
    return probabilities - y, probabilities * (1 - probabilities)


def fit_with_warm_start(estimator, dataset):
    estimator.set_params(warm_start=True).fit(dataset.X, dataset.y)
    if hasattr(estimator, "n_estimators"):
        estimator.set_params(n_estimators=2 * estimator.n_estimators)
    return estimator.fit(dataset.X, dataset.y)


def fit_and_convert(estimator, dataset):
    like = dataset.X if isinstance(dataset.X, pd.DataFrame) else None
    return boscage.convert(estimator.fit(dataset.X, dataset.y), like=like)


def make_case(family, target, layout="numeric", row_count=600, fit_arguments=(), fit_model=None, **parameters):
    """Build a case for the classifier or regressor of `family`, whichever matches `target`."""
    suffix = "Classifier" if isinstance(target, int) or target == "multi-label" else "Regressor"
    estimator = getattr(boscage, family + suffix)(**parameters)
    defaults = {"random_state": 0, "n_jobs": 1}
    estimator.set_params(**{name: value for name, value in defaults.items() if name not in parameters})
    return Case(estimator, target, layout, row_count, fit_arguments, fit_model)


def build_boosting_cases() -> dict[str, Case]:
    automatic = partial(make_case, "GradientBoosting")
    fixed = partial(automatic, n_estimators=15)
    plain = partial(fixed, learning_rate=0.2, early_stopping=False)
    stopping = partial(automatic, n_estimators=60, learning_rate=0.3, early_stopping=True, n_iter_no_change=4)
    cases = {
        "loss-quantile-levels": fixed("real", loss="quantile", quantile=[0.1, 0.5, 0.9]),
        "loss-tweedie-power": fixed("count", loss="tweedie", power=1.2),
        "loss-custom": fixed("real", loss=compute_pseudo_huber_derivatives),
        "loss-custom-gradient": fixed("real", loss=compute_squared_error_gradient),
        "loss-custom-classifier": fixed(2, loss=compute_logistic_derivatives),
        "weights": fixed(2, fit_arguments=("sample_weight",)),
        "class-weight": fixed(5, class_weight="balanced"),
        "offset": fixed("real", fit_arguments=("offset",)),
        "exposure": fixed("count", fit_arguments=("exposure",), loss="poisson"),
        "no-derived-features": fixed(2, "high-cardinality", 3000, derive_features=False),
        "categorical-features": plain("real", categorical_features=[6]),
        "classes-5": fixed(5, "mixed"),
        "classes-30": fixed(30, row_count=1500, n_estimators=3),
        "multi-output-tree": fixed(5, "mixed", multi_strategy="multi_output_tree"),
        "multi-output-tree-sparse": fixed(5, "sparse", multi_strategy="multi_output_tree"),
        "subsample": plain("real", subsample=0.6),
        "colsample": plain(2, colsample_bytree=0.8, colsample_bylevel=0.8, colsample_bynode=0.6),
        "random-thresholds": plain(2, rows_per_threshold=20.0),
        "regularization": plain("real", reg_alpha=0.5, reg_lambda=3.0, path_smoothing=10.0),
        "max-depth": plain("real", max_depth=4, max_leaf_nodes=None, min_samples_leaf=3),
        "max-bins-16": plain(2, "missing", max_bins=16),
        "line-search": plain(2, line_search=True),
        "monotone": fixed("real", "missing", monotonic_cst={0: 1, 5: -1}),
        "interaction": fixed(2, interaction_cst=[[0, 1, 2], [3, 4]]),
        "interaction-pairwise": fixed("real", interaction_cst="pairwise"),
        "stopping-holdout": stopping(2, validation_fraction=0.2, n_folds=1, refit=False),
        "stopping-groups": stopping("real", fit_arguments=("groups", "sample_weight")),
        "stopping-eval-set": stopping(5, "mixed", fit_arguments=("eval_set",)),
        "stopping-folds": stopping("real", "mixed", validation_fraction=0.2, n_folds=3, refit=True),
        "stopping-refit": stopping(2, "high-cardinality", n_folds=2, refit=True),
        "warm-start": plain("real", "mixed", fit_model=fit_with_warm_start, subsample=0.8),
        "default-200": automatic(2, "mixed", 200),
        "default-200-quantiles": automatic("real", row_count=200, loss="quantile", quantile=[0.2, 0.8]),
        "default-3000": automatic("real", "mixed", 3000),
        "default-30000": automatic(2, "missing", 30_000, n_jobs=2),
        "default-classes-30": automatic(30, row_count=600),
    }
    for loss in "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie":
        target = {"poisson": "count", "gamma": "positive", "tweedie": "count"}.get(loss, "real")
        cases[f"loss-{loss}"] = fixed(target, loss=loss)
        cases[f"loss-{loss}-weights"] = stopping(target, "missing", fit_arguments=("sample_weight",), loss=loss)
    for layout in "numeric", "float32", "missing", "categorical", "high-cardinality", "mixed", "sparse", "wide-sparse":
        cases[f"{layout}-automatic"] = fixed(2, layout, 2000)
        cases[f"{layout}-plain"] = plain("real", layout, 2000)
    for n_jobs in 1, 2:
        cases[f"jobs-{n_jobs}"] = plain(2, "mixed", 30_000, subsample=0.8, n_jobs=n_jobs)
        cases[f"jobs-{n_jobs}-sparse"] = plain("real", "sparse", 30_000, n_estimators=5, n_jobs=n_jobs)
    return {f"boosting/{variant}": case for variant, case in cases.items()}


def build_tree_cases() -> dict[str, Case]:
    tree = partial(make_case, "DecisionTree")
    forest = partial(make_case, "RandomForest", n_estimators=10)
    extra_trees = partial(make_case, "ExtraTrees", n_estimators=10)
    cases = {
        "tree/random-splitter": tree(5, splitter="random", max_features=3),
        "forest/oob-classifier": forest(5, "mixed", n_estimators=30, oob_score=True, oob_importance=True),
        "forest/oob-regressor": forest("real", n_estimators=30, oob_score=True, oob_importance=True),
        "forest/groups": forest("real", fit_arguments=("groups",), n_estimators=30, oob_score=True),
        "forest/automatic-size": forest(2, row_count=200, n_estimators="auto"),
        "forest/sampling": forest("real", max_samples=0.5, colsample_bytree=0.7),
        "forest/balanced-sampling": forest(5, balanced_sampling=True, voting="hard"),
        "forest/balanced-subsample": forest(5, class_weight="balanced_subsample"),
        "forest/warm-start": forest(2, fit_model=fit_with_warm_start),
        "forest/jobs-1": forest("real", "missing", 10_000, n_jobs=1),
        "forest/jobs-2": forest("real", "missing", 10_000, n_jobs=2),
        "forest/deep-classifier": forest(2, "categorical", 10_000, n_estimators=30),
        "extra-trees/thresholds": extra_trees("real", n_thresholds=3, bootstrap=True),
    }
    for family, make in {"tree": tree, "forest": forest, "extra-trees": extra_trees}.items():
        variants = {
            "gini": make(2, "missing"),
            "entropy": make(5, "mixed", criterion="entropy"),
            "squared-error": make("real", "high-cardinality", 2000),
            "poisson": make("count", criterion="poisson", min_samples_leaf=3),
            "classes-30": make(30, "categorical", min_samples_leaf=3),
            "weights": make(2, fit_arguments=("sample_weight",), min_weight_fraction_leaf=0.01),
            "pruning": make("real", ccp_alpha=0.02, min_impurity_decrease=0.002),
            "best-first": make(5, max_leaf_nodes=20, max_depth=6),
            "split-samples": make(2, row_count=3000, max_split_samples=200),
            "monotone": make("real", monotonic_cst={0: 1, 5: -1}),
            "sparse": make(2, "sparse"),
            "wide-sparse": make("real", "wide-sparse", 300),
            "multi-real": make("multi-real"),
            "multi-label": make("multi-label"),
        }
        cases |= {f"{family}/{variant}": case for variant, case in variants.items()}
    return cases


def build_ensemble_cases() -> dict[str, Case]:
    classifiers = [
        ("booster", boscage.GradientBoostingClassifier(n_estimators=10)),
        ("forest", boscage.RandomForestClassifier(n_estimators=50, max_depth=4)),
        ("tree", boscage.DecisionTreeClassifier(max_depth=3)),
    ]
    regressors = [
        ("booster", boscage.GradientBoostingRegressor(n_estimators=10)),
        ("forest", boscage.ExtraTreesRegressor(n_estimators=10, max_depth=4)),
    ]
    linear = "linear", make_pipeline(StandardScaler(), LogisticRegression())
    adaboost = partial(make_case, "AdaBoost", n_estimators=10)
    bagging = partial(make_case, "Bagging", n_estimators=5)
    voting, stacking = partial(make_case, "Voting"), partial(make_case, "Stacking", cv=3)
    weighted_groups = "sample_weight", "groups"
    cases = {
        "adaboost/binary": adaboost(2, "mixed"),
        "adaboost/classes-5": adaboost(5, estimator=boscage.DecisionTreeClassifier(max_depth=3), learning_rate=0.5),
        "adaboost/sparse-weights": adaboost(2, "sparse", fit_arguments=("sample_weight",)),
        "adaboost/foreign": adaboost("real", estimator=Ridge(), n_estimators=3),
        **{f"adaboost/loss-{loss}": adaboost("real", loss=loss) for loss in ("linear", "square", "exponential")},
        "bagging/classifier": bagging(5, "mixed", n_estimators=20, oob_score=True),
        "bagging/regressor": bagging("real", fit_arguments=weighted_groups, n_estimators=20, oob_score=True),
        "bagging/patches": bagging(2, "sparse", max_samples=0.5, max_features=0.5, bootstrap=False, voting="hard"),
        "bagging/boosters": bagging(2, estimator=classifiers[0][1], bootstrap_features=True, n_jobs=2),
        "bagging/foreign": bagging(2, estimator=LogisticRegression(), n_estimators=3),
        "bagging/warm-start": bagging("real", fit_model=fit_with_warm_start),
        "voting/hard": voting(5, "mixed", estimators=classifiers),
        "voting/soft": voting(2, estimators=[*classifiers, linear], voting="soft", weights=[3, 2, 1, 1]),
        "voting/regressor": voting("real", fit_arguments=("sample_weight",), estimators=regressors, n_jobs=2),
        "stacking/binary": stacking(2, estimators=[*classifiers, linear]),
        "stacking/classes-5": stacking(5, "mixed", estimators=classifiers, passthrough=True),
        "stacking/greedy": stacking(2, estimators=classifiers, final_estimator="greedy", use_oob=False, n_jobs=2),
        "stacking/labels": stacking(2, estimators=classifiers, stack_method="predict"),
        "stacking/regressor": stacking("real", fit_arguments=weighted_groups, estimators=regressors),
        "stacking/poisson": stacking("count", estimators=regressors, loss="poisson"),
        "stacking/foreign": stacking("real", estimators=regressors, final_estimator=Ridge(), cv="in_sample"),
        "stacking/warm-start": stacking("real", estimators=regressors, fit_model=fit_with_warm_start),
    }
    automatic = partial(make_case, "AutoEnsemble", row_count=200, cv=2)
    automatic_cases = {
        "auto/binary": automatic(2, "mixed"),
        "auto/classes-3": automatic(3, fit_arguments=weighted_groups),
        "auto/skewed-regressor": automatic("positive", "categorical"),
        "auto/quantile": automatic("real", loss="quantile", quantile=0.8),
        "auto/wide-sparse": automatic(2, "wide-sparse"),
    }
    cases |= {name: replace(case, batch_sizes=(1, 50, 2000)) for name, case in automatic_cases.items()}

    cascade = partial(make_case, "Cascade", 2, row_count=1500, stages=classifiers[::-1])
    stages = [boscage.Stage("cheap", classifiers[2][1], columns=["x0", "x4"], cost=1.0)]
    stages += [boscage.Stage("costly", classifiers[0][1], cost=20.0)]
    return cases | {
        "cascade/default": cascade(stages=None),
        "cascade/costs": cascade(layout="mixed", stages=stages, max_miss_rate=0.1, max_false_alarm_rate=0.1),
        "cascade/review-budget": cascade(review_budget=0.4, fit_arguments=("groups",)),
        "cascade/thresholds": cascade(thresholds=0.8),
        "cascade/train-on-passed": cascade(train_on="passed", fit_arguments=("sample_weight",)),
    }


def build_conversion_cases() -> dict[str, Case]:
    import lightgbm
    import xgboost
    from sklearn import ensemble

    common = {"n_estimators": 8, "random_state": 0}
    lightgbm_parameters = common | {"n_jobs": 1, "verbose": -1, "deterministic": True, "force_col_wise": True}
    xgboost_parameters = common | {"n_jobs": 1, "enable_categorical": True}
    sources = {
        "lightgbm-classifier": (lightgbm.LGBMClassifier(**lightgbm_parameters), 5, "categorical"),
        "lightgbm-poisson": (lightgbm.LGBMRegressor(objective="poisson", **lightgbm_parameters), "count", "missing"),
        "xgboost-classifier": (xgboost.XGBClassifier(**xgboost_parameters), 2, "categorical"),
        "xgboost-sparse": (xgboost.XGBRegressor(**xgboost_parameters), "real", "sparse"),
        "sklearn-forest": (ensemble.RandomForestClassifier(**common), 5, "missing"),
        "sklearn-boosting": (ensemble.GradientBoostingRegressor(**common), "real", "numeric"),
        "sklearn-histogram": (ensemble.HistGradientBoostingClassifier(max_iter=8, random_state=0), 2, "categorical"),
    }
    return {f"converted/{variant}": Case(*source, fit_model=fit_and_convert) for variant, source in sources.items()}


def fit_case(case: Case) -> Any:
    estimator, dataset = clone(case.estimator), generate_dataset(case.layout, case.target, case.row_count, seed=0)
    if case.fit_model:
        return case.fit_model(estimator, dataset)
    validation = generate_dataset(case.layout, case.target, EVALUATION_ROW_COUNT, seed=1)
    arguments = vars(dataset) | {"exposure": np.exp(dataset.offset), "eval_set": (validation.X, validation.y)}
    return estimator.fit(dataset.X, dataset.y, **{name: arguments[name] for name in case.fit_arguments})


def compute_hash(value: Any) -> str:
    """Return the SHA-256 of JSON-like data, in which arrays contribute their dtype, shape and bytes."""

    def encode_value(item: Any) -> Any:
        if isinstance(item, pd.DataFrame) or hasattr(item, "to_arrow"):
            return {name: item[name].to_numpy() for name in item.columns}
        array = item.toarray() if scipy.sparse.issparse(item) else np.asarray(item)
        if array.dtype.kind in "OT":
            return repr(array.tolist())
        return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]

    return hashlib.sha256(json.dumps(value, default=encode_value).encode()).hexdigest()


def read_stored_state(path: Path) -> dict[str, Any]:
    """Return a model file's top-level state entries, with each array reference replaced by its array."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("boscage.json"))
        names = [name for name in archive.namelist() if name.startswith("arrays/")]
        arrays = {int(Path(name).stem): np.load(io.BytesIO(archive.read(name))) for name in names}
        packed = io.BytesIO(archive.read("packed.bin") if "packed" in manifest else b"")
    for index, dtype, shape in manifest.get("packed", []):
        content = packed.read(np.dtype(dtype).itemsize * math.prod(shape))
        arrays[index] = np.frombuffer(content, dtype).reshape(shape)

    def resolve_node(node: Any) -> Any:
        match node:
            case list():
                return [resolve_node(item) for item in node]
            case {"array": index} | {"scalar": index}:
                return arrays[index]
            case {"foreign": [index, nested_models]}:
                return [arrays[index], resolve_node(nested_models)]
            case {"dict": pairs}:
                return {str(key): resolve_node(item) for key, item in pairs if key not in EXCLUDED_STATE_KEYS}
            case dict():
                return {tag: resolve_node(item) for tag, item in node.items()}
        return node

    class_name, state = resolve_node(manifest["content"]["model"])
    return {"class": class_name, "origin": manifest.get("origin"), **state.pop("fitted"), **state}


def compute_outputs(model: Any, case: Case) -> dict[str, Any]:
    outputs = {name: getattr(model, name) for name in RESULT_ATTRIBUTES if hasattr(model, name)}
    for batch_size in case.batch_sizes:
        X, _ = generate_features(case.layout, batch_size, seed=2)
        for method in PREDICTION_METHODS:
            if hasattr(model, method):
                outputs[f"{method}[{batch_size}]"] = getattr(model, method)(X)
    test = generate_dataset(case.layout, case.target, EVALUATION_ROW_COUNT, seed=3)
    is_single_target = test.y.ndim == 1
    if hasattr(model, "predict_quantiles") and is_single_target:
        outputs["predict_quantiles"] = model.predict_quantiles(test.X, [0.1, 0.5, 0.9])
        if model.bootstrap:
            outputs["predict_interval"] = model.predict_interval(test.X)
    if hasattr(model, "staged_predict") and model.get_params()["n_estimators"] != "auto":
        outputs["staged_predict"] = list(model.staged_predict(test.X[:SHAP_ROW_COUNT]))
    if hasattr(model, "apply"):
        outputs["apply"] = model.apply(test.X)
    if "expected_value_" in outputs:
        outputs["shap_values"] = model.shap_values(test.X[:SHAP_ROW_COUNT])
    if hasattr(model, "leaderboard_"):
        outputs["leaderboard_"] = {name: model.leaderboard_[name].to_list() for name in ("member", "score", "weight")}
    if is_single_target:
        scores = boscage.evaluation.evaluate(model, test.X, test.y).scores
        outputs["evaluate"] = {name: list(score) for name, score in scores.items()}
    return outputs


def compute_case_hashes(case: Case, model_path: Path) -> dict[str, str]:
    model = fit_case(case)
    model.save(model_path)
    values = {f"state:{key}": value for key, value in read_stored_state(model_path).items()}
    values |= {f"output:{key}": value for key, value in compute_outputs(model, case).items()}
    X, _ = generate_features(case.layout, EVALUATION_ROW_COUNT, seed=3)
    loaded = boscage.load(model_path)
    values["output:after-load"] = getattr(loaded, "predict_proba", loaded.predict)(X)
    return {key: compute_hash(value) for key, value in values.items()}


def matches_patterns(name: str, patterns: list[str]) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}/") for pattern in patterns)


def find_differences(expected: dict[str, str] | None, actual: dict[str, str] | None) -> list[str]:
    if expected is None or actual is None:
        return ["case is not recorded" if expected is None else "recorded case is not defined"]
    return [key for key in expected | actual if expected.get(key) != actual.get(key)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("patterns", nargs="*", metavar="PATTERN")
    arguments = parser.parse_args()
    is_recording, patterns = arguments.command == "record", arguments.patterns
    if not is_recording and not arguments.file.exists():
        parser.error(f"FILE {arguments.file} does not exist; create it with the record command")
    recorded = json.loads(arguments.file.read_text()) if arguments.file.exists() else {}
    cases = build_boosting_cases() | build_tree_cases() | build_ensemble_cases() | build_conversion_cases()
    for pattern in patterns:
        if not any(matches_patterns(name, [pattern]) for name in cases):
            parser.error(f"PATTERN {pattern!r} matches no case")

    hashes, failure_count = {}, 0
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        for name in [name for name in cases | recorded if matches_patterns(name, patterns)]:
            try:
                if name in cases:
                    hashes[name] = compute_case_hashes(cases[name], Path(directory, "model.boscage"))
                differences = [] if is_recording else find_differences(recorded.get(name), hashes.get(name))
            except Exception as error:  # report the remaining cases too
                differences = [f"raised {type(error).__name__}: {error}"]
            if differences:
                failure_count += 1
                print(f"{name}: {', '.join(differences)}", flush=True)
    if is_recording:
        arguments.file.write_text(json.dumps(recorded | hashes if patterns else hashes, indent=1) + "\n")
    print(f"{len(hashes)} cases hashed, {failure_count} {'failed' if is_recording else 'differ'}")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
