"""Create each estimator family and its baselines, configured to do equal work on two threads.

Each factory takes a `TrainTestSplit` and returns unfitted models by library name.
"""

from functools import partial

import catboost
import lightgbm
import numpy as np
import polars as pl
import sklearnex.ensemble
import xgboost
from datasets import create_estimator
from scipy import sparse
from sklearn import ensemble, linear_model, neural_network, preprocessing, tree
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline

import boscage
from everything.synthetic_data import get_categorical_columns

SEEDED_PARAMS = {"random_state": 0}
THREADED_PARAMS = SEEDED_PARAMS | {"n_jobs": 2}
MAX_SKLEARN_CATEGORIES = 255  # the limit per column of scikit-learn's HistGradientBoosting estimators


def add_ordinal_encoder(model, split):
    """Prepend an ordinal encoder if `split` has categorical columns, which scikit-learn's trees do not support."""
    categorical_columns = get_categorical_columns(split)
    if not categorical_columns:
        return model
    encoder = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    return make_pipeline(make_column_transformer((encoder, categorical_columns), remainder="passthrough"), model)


def add_pandas_conversion(model, split):
    """Prepend a conversion from Polars for categorical columns, which the baseline boosters accept only in pandas."""
    if get_categorical_columns(split) and isinstance(split.X, pl.DataFrame):
        return make_pipeline(preprocessing.FunctionTransformer(pl.DataFrame.to_pandas), model)
    return model


def create_sklearn_pair(split, family, sklearn_module=ensemble, **parameters):
    """Create the estimator of `family` from Boscage and from scikit-learn, with equal parameters."""
    return {
        "Boscage": create_estimator(boscage, family, split, **parameters),
        "scikit-learn": add_ordinal_encoder(create_estimator(sklearn_module, family, split, **parameters), split),
    }


def create_decision_trees(split):
    return create_sklearn_pair(split, "DecisionTree", tree, min_samples_leaf=1, **SEEDED_PARAMS)


def create_forests(split, family="RandomForest"):
    max_features = "sqrt" if split.is_classification else 1.0
    parameters = {"n_estimators": 20, "min_samples_leaf": 1, "max_features": max_features, **THREADED_PARAMS}
    models = create_sklearn_pair(split, family, **parameters)
    if not sparse.issparse(split.X):  # oneDAL falls back to scikit-learn for sparse input
        models["oneDAL"] = add_ordinal_encoder(create_estimator(sklearnex.ensemble, family, split, **parameters), split)
    return models


def create_boosters(split, n_leaves=31):
    """Create boosters of 100 iterations, or of 10 for wide or many-class data, on which the baselines are slow."""
    is_expensive = split.X.shape[1] >= 5000 or (split.is_classification and split.y.max() > 10)
    n_iterations = 10 if is_expensive else 100
    categorical_columns = get_categorical_columns(split)
    common_params = {"n_estimators": n_iterations, "learning_rate": 0.1, **THREADED_PARAMS}
    sklearn_params = {"max_leaf_nodes": n_leaves, "min_samples_leaf": 20, "early_stopping": False}
    xgboost_params = {"max_leaves": n_leaves, "max_depth": 0, "grow_policy": "lossguide", "enable_categorical": True}
    catboost_params = {
        "iterations": n_iterations,
        "learning_rate": 0.1,
        "depth": round(np.log2(n_leaves)),
        "cat_features": categorical_columns,
        "thread_count": 2,
        "verbose": False,
        "allow_writing_files": False,
    }
    baselines = {
        "LightGBM": create_estimator(lightgbm, "LGBM", split, num_leaves=n_leaves, verbose=-1, **common_params),
        "XGBoost": create_estimator(xgboost, "XGB", split, **xgboost_params, **common_params),
        "CatBoost": create_estimator(catboost, "CatBoost", split, **catboost_params),
    }
    has_low_cardinality = all(len(set(split.X[name])) <= MAX_SKLEARN_CATEGORIES for name in categorical_columns)
    if has_low_cardinality and not sparse.issparse(split.X):
        baselines["scikit-learn"] = create_estimator(
            ensemble, "HistGradientBoosting", split, max_iter=n_iterations, **sklearn_params
        )
    model = create_estimator(boscage, "GradientBoosting", split, **sklearn_params, **common_params)
    return {"Boscage": model} | {name: add_pandas_conversion(baseline, split) for name, baseline in baselines.items()}


def create_two_member_ensembles(split, family, **parameters):
    """Create voting or stacking ensembles of a forest and a booster.

    The baseline fits its members sequentially, each on both threads, so it starts no processes.
    """
    forests = create_forests(split)
    boosters = create_boosters(split)
    members = [("forest", forests["Boscage"]), ("booster", boosters["Boscage"])]
    baseline_members = [("forest", forests["scikit-learn"]), ("booster", boosters["LightGBM"])]
    return {
        "Boscage": create_estimator(boscage, family, split, members, **parameters),
        "scikit-learn, LightGBM": create_estimator(ensemble, family, split, baseline_members, **parameters),
    }


def create_voting_ensembles(split):
    parameters = {"voting": "soft"} if split.is_classification else {}
    return create_two_member_ensembles(split, "Voting", **parameters)


def create_auto_ensembles(split):
    """Create the automatic ensemble and its baseline, a five-fold stack of fewer members of the same types."""
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", max_categories=30, sparse_output=False)
    scaler = preprocessing.StandardScaler(with_mean=not sparse.issparse(split.X))
    preprocessor = make_column_transformer((encoder, get_categorical_columns(split)), remainder=scaler)
    linear = linear_model.LogisticRegression() if split.is_classification else linear_model.Ridge()
    network = create_estimator(neural_network, "MLP", split, early_stopping=True, **SEEDED_PARAMS)
    forest = create_estimator(ensemble, "RandomForest", split, max_features="sqrt", **THREADED_PARAMS)
    extra_trees = create_estimator(ensemble, "ExtraTrees", split, **THREADED_PARAMS)
    members = {
        "linear": make_pipeline(preprocessor, linear),
        "network": make_pipeline(preprocessor, network),
        "forest": add_ordinal_encoder(forest, split),
        "extra_trees": add_ordinal_encoder(extra_trees, split),
    }
    for n_leaves in 16, 63:
        booster = create_estimator(
            lightgbm, "LGBM", split, num_leaves=n_leaves, n_estimators=300, learning_rate=0.04, verbose=-1
        )
        members[f"booster_{n_leaves}"] = add_pandas_conversion(booster, split)
    return {
        "Boscage": create_estimator(boscage, "AutoEnsemble", split),
        "scikit-learn, LightGBM": create_estimator(ensemble, "Stacking", split, list(members.items())),
    }


class BaselineCascade(ClassifierMixin, BaseEstimator):
    """A cascade built from scikit-learn's tools.

    The thresholds of the early stages come from out-of-fold scores, and that of the last stage from held-out rows.
    """

    def __init__(self, stages, miss_rate):
        self.stages = stages
        self.miss_rate = miss_rate

    def fit(self, X, y):
        X, X_held_out, y, y_held_out = train_test_split(X, y, stratify=y, **SEEDED_PARAMS)
        self.models_ = [clone(stage).fit(X, y) for stage in self.stages]
        positive_scores = [
            cross_val_predict(stage, X, y, cv=3, method="predict_proba")[y == 1, 1] for stage in self.stages
        ]
        positive_scores[-1] = self.models_[-1].predict_proba(X_held_out)[y_held_out == 1, 1]
        self.thresholds_ = [np.quantile(scores, self.miss_rate / len(self.stages)) for scores in positive_scores]
        return self

    def predict(self, X):
        is_passed = np.ones(X.shape[0], bool)
        for model, threshold in zip(self.models_, self.thresholds_, strict=True):
            rows = X.filter(is_passed) if isinstance(X, pl.DataFrame) else X[is_passed]
            is_passed[is_passed] = model.predict_proba(rows)[:, 1] >= threshold
        return is_passed.astype(int)


def create_cascades(split):
    """Create two-stage cascades, or return an empty dict unless the target is binary."""
    if not split.is_classification or split.y.max() > 1:
        return {}
    small_boosters = create_boosters(split, n_leaves=4)
    full_boosters = create_boosters(split)
    stages = [("small", small_boosters["Boscage"]), ("full", full_boosters["Boscage"])]
    baseline_stages = [small_boosters["LightGBM"], full_boosters["LightGBM"]]
    return {
        "Boscage": boscage.CascadeClassifier(stages, max_miss_rate=0.1, confidence=0.9, random_state=0),
        "scikit-learn, LightGBM": BaselineCascade(baseline_stages, miss_rate=0.1),
    }


MODEL_FACTORIES = {
    "DecisionTree": create_decision_trees,
    "RandomForest": create_forests,
    "ExtraTrees": partial(create_forests, family="ExtraTrees"),
    "Bagging": partial(create_sklearn_pair, family="Bagging", n_estimators=4, **THREADED_PARAMS),
    "AdaBoost": partial(create_sklearn_pair, family="AdaBoost", n_estimators=20, **SEEDED_PARAMS),
    "GradientBoosting": create_boosters,
    "Voting": create_voting_ensembles,
    "Stacking": partial(create_two_member_ensembles, family="Stacking", cv=3),
    "AutoEnsemble": create_auto_ensembles,
    "Cascade": create_cascades,
}
