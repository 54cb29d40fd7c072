"""The seed corpus of `fuzzer.py`: valid files, each with an input for the model that it contains."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from formats import test_samples
from formats.converters import test_sample
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeRegressor

import boscage

FRAME = test_samples.make_frame(np.arange(200), shop_count=50)
CODED_FRAME = test_sample.make_coded_frame(np.arange(200))
MATRIX = np.where(np.arange(600).reshape(200, 3) % 13, np.random.default_rng(0).normal(size=(200, 3)), 0)
TARGET = MATRIX[:, 0] + MATRIX[:, 1] ** 2 + np.arange(200) % 5
LABELS = np.digitize(TARGET, [2, 4])


class SeedInput(NamedTuple):
    path: Path
    X: Any
    load: Callable[[Path], Any] = boscage.load


def generate_model_file_inputs(output_directory):
    """Yield the frozen sample files, and newly fitted models for the features that the samples lack."""
    for name, sample in test_samples.SAMPLES.items():
        yield SeedInput(test_samples.get_sample_path(name), sample.make_features(np.arange(20)))
    yield SeedInput(test_samples.get_sample_path("converted-classifier"), CODED_FRAME[:20])
    tree = boscage.DecisionTreeClassifier(max_depth=3)
    stump = boscage.DecisionTreeRegressor(max_depth=1)
    linear = LogisticRegression()
    booster = boscage.GradientBoostingClassifier(n_estimators=3, early_stopping=False)
    training_cases = {
        "tree": (tree, FRAME, np.c_[LABELS, TARGET > 3]),
        "forest": (
            boscage.ExtraTreesClassifier(6, bootstrap=True, oob_score=True, oob_importance=True),
            MATRIX,
            LABELS,
        ),
        "boosting": (booster, MATRIX, LABELS),
        "adaboost": (boscage.AdaBoostRegressor(n_estimators=4), MATRIX, TARGET),
        "adaboost-of-boosters": (boscage.AdaBoostClassifier(booster, n_estimators=2), MATRIX, LABELS),
        "bagged-boosters": (boscage.BaggingClassifier(booster, 2, max_features=2, oob_score=True), MATRIX, LABELS),
        "bagged-regressors": (boscage.BaggingRegressor(stump, 4, max_features=2), MATRIX, np.c_[TARGET, -TARGET]),
        "bagged-foreign": (boscage.BaggingRegressor(DecisionTreeRegressor(max_depth=2), 1), MATRIX, TARGET),
        "voting": (boscage.VotingClassifier([("tree", tree), ("linear", linear)], voting="soft"), MATRIX, LABELS),
        "stacking": (boscage.StackingRegressor([("stump", stump), ("again", stump)], cv=2), MATRIX, TARGET),
        "greedy": (boscage.StackingClassifier([("tree", tree), ("booster", booster)], "greedy", cv=2), MATRIX, LABELS),
    }
    for name, (model, X, y) in training_cases.items():
        path = output_directory / f"{name}.boscage"
        model.set_params(random_state=0, n_jobs=1).fit(X, y).save(path)
        yield SeedInput(path, X[:20])
    forest = RandomForestClassifier(4, max_depth=3, random_state=0).fit(MATRIX, LABELS)
    path = output_directory / "converted-forest.boscage"
    boscage.convert(forest).save(path)
    yield SeedInput(path, MATRIX[:20])
    yield SeedInput(output_directory / "boosting.boscage", MATRIX[:20], _load_and_warm_start)
    path = output_directory / "checkpoint.boscage"
    with suppress(KeyboardInterrupt):
        _fit_with_checkpoint(path, _interrupt_refit)
    yield SeedInput(path, MATRIX[:20], _fit_with_checkpoint)


def _load_and_warm_start(path):
    model = boscage.load(path)
    is_booster = isinstance(model, boscage.GradientBoostingClassifier)
    return model.set_params(warm_start=True, n_estimators=5).fit(MATRIX, LABELS) if is_booster else model


def _fit_with_checkpoint(path, *callbacks):
    model = boscage.GradientBoostingRegressor(n_estimators=5, early_stopping=True, refit=True, random_state=0, n_jobs=1)
    return model.fit(MATRIX, TARGET, checkpoint=path, callbacks=list(callbacks))


def _interrupt_refit(progress):
    if progress.is_refit and progress.number == 2:
        raise KeyboardInterrupt


def generate_converter_inputs(output_directory):
    """Yield models of LightGBM and XGBoost in each of their file formats."""
    import lightgbm
    import xgboost

    for name, X, class_suffix, y in (
        ("coded", CODED_FRAME, "Regressor", TARGET),
        ("matrix", MATRIX, "Classifier", LABELS),
    ):
        lightgbm_model = getattr(lightgbm, f"LGBM{class_suffix}")(
            n_estimators=2, num_leaves=5, min_data_per_group=5, verbose=-1, n_jobs=1
        )
        xgboost_model = getattr(xgboost, f"XGB{class_suffix}")(
            n_estimators=2, max_depth=2, enable_categorical=True, n_jobs=1
        )
        lightgbm_model.fit(X, y)
        xgboost_model.fit(X, y)
        for source, suffixes in (lightgbm_model.booster_, [".txt"]), (xgboost_model, [".json", ".ubj"]):
            for suffix in suffixes:
                path = output_directory / f"{name}{suffix}"
                source.save_model(path)
                yield SeedInput(path, X[:20], boscage.convert)
