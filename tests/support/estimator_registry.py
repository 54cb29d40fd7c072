"""A small instance of every estimator. Adding one to `ALL_ESTIMATORS` includes it in all cross-estimator tests.

Each key of `ALL_ESTIMATORS` is a space-separated list of tags, by which `parametrize_estimators` selects. The tag
"early_stopping" marks a booster that tunes itself on held-out rows, and "numeric" a model that accepts no text columns.
"""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from support.training_data import make_boosting_classifier, make_boosting_regressor

import boscage
from boscage import DecisionTreeClassifier, DecisionTreeRegressor

_SOURCE_MODEL_PARAMS = {"n_estimators": 20, "learning_rate": 0.3, "n_jobs": 1}


class ConversionAdapter(BaseEstimator):
    """An estimator whose `fit` trains `source`, a model of another library, and returns the converted model."""

    def __init__(self, source):
        self.source = source

    def fit(self, X, y, sample_weight=None, **fit_parameters):
        if isinstance(X, pd.DataFrame):
            text_columns = [name for name, dtype in X.dtypes.items() if dtype.kind == "O"]
            X = X.astype(dict.fromkeys(text_columns, object)).astype(dict.fromkeys(text_columns, "category"))
        X = X.toarray() if scipy.sparse.issparse(X) else X
        return boscage.convert(clone(self.source).fit(X, y, sample_weight=sample_weight, **fit_parameters))

    def __sklearn_tags__(self):
        return self.source.__sklearn_tags__()


def _create_members(tree_class):
    return [("shallow", tree_class(max_depth=2)), ("deep", tree_class(max_depth=4))]


ALL_ESTIMATORS = {
    "tree classifier": DecisionTreeClassifier(criterion="entropy"),
    "tree regressor": DecisionTreeRegressor(),
    "tree regressor poisson": DecisionTreeRegressor(criterion="poisson"),
    "forest classifier": boscage.RandomForestClassifier(8),
    "forest regressor": boscage.RandomForestRegressor(8),
    "extra classifier": boscage.ExtraTreesClassifier(8),
    "extra regressor": boscage.ExtraTreesRegressor(8),
    "bagging classifier": boscage.BaggingClassifier(DecisionTreeClassifier(), 4),
    "bagging regressor": boscage.BaggingRegressor(DecisionTreeRegressor(), 4),
    "adaboost classifier": boscage.AdaBoostClassifier(DecisionTreeClassifier(max_depth=3), n_estimators=8),
    "adaboost regressor": boscage.AdaBoostRegressor(DecisionTreeRegressor(max_depth=3), n_estimators=8),
    "boosting classifier": make_boosting_classifier(n_estimators=20),
    **{
        f"boosting regressor {loss}": make_boosting_regressor(n_estimators=20, loss=loss)
        for loss in ("squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie")
    },
    "boosting classifier early_stopping": boscage.GradientBoostingClassifier(learning_rate=0.5),
    "boosting regressor early_stopping": boscage.GradientBoostingRegressor(learning_rate=0.5),
    "voting classifier": boscage.VotingClassifier(_create_members(DecisionTreeClassifier), voting="soft"),
    "voting regressor": boscage.VotingRegressor(_create_members(DecisionTreeRegressor)),
    "stacking classifier": boscage.StackingClassifier(_create_members(DecisionTreeClassifier), cv=2),
    "stacking regressor": boscage.StackingRegressor(_create_members(DecisionTreeRegressor), cv=2),
    "auto classifier": boscage.AutoEnsembleClassifier(cv=2),
    "auto regressor": boscage.AutoEnsembleRegressor(cv=2),
    "cascade classifier": boscage.CascadeClassifier(
        _create_members(DecisionTreeClassifier), max_miss_rate=0.3, confidence=0.6
    ),
    "converted classifier lightgbm": ConversionAdapter(lightgbm.LGBMClassifier(**_SOURCE_MODEL_PARAMS, verbose=-1)),
    "converted regressor xgboost": ConversionAdapter(
        xgboost.XGBRegressor(**_SOURCE_MODEL_PARAMS, enable_categorical=True)
    ),
    "converted classifier sklearn": ConversionAdapter(HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3)),
    "converted regressor sklearn numeric": ConversionAdapter(RandomForestRegressor(4)),
}


def parametrize_estimators(*included_tags, **excluded_tags):
    """Parametrize a test's `model` fixture with the estimators that have an included tag and no excluded tag.

    Without `included_tags`, all estimators are included. The value of each keyword in `excluded_tags` documents why the
    test does not apply to estimators with that tag.
    """
    assert {*included_tags, *excluded_tags} <= {tag for name in ALL_ESTIMATORS for tag in name.split()}
    names = [name for name in ALL_ESTIMATORS if not included_tags or set(included_tags) & set(name.split())]
    names = [name for name in names if not excluded_tags.keys() & set(name.split())]
    models = [clone_with_parameters(ALL_ESTIMATORS[name]) for name in names]
    return pytest.mark.parametrize("model", models, ids=names, indirect=True)


def clone_with_parameters(model, **parameters):
    """Clone `model`, and set each of `parameters` on it and on every nested estimator that has that parameter.

    `random_state` defaults to 0 and `n_jobs` to 1.
    """
    parameters = {"random_state": 0, "n_jobs": 1} | parameters
    names = {key: key.rpartition("__")[2] for key in model.get_params()}
    return clone(model).set_params(**{key: parameters[name] for key, name in names.items() if name in parameters})


def make_target(model, y):
    """Map a numeric or boolean `y` monotonically to the classes 0 and 1, or for a regressor to positive values."""
    if y.dtype == bool:
        return y.astype(int) if is_classifier(model) else y.astype(int) + 1
    return (y > np.median(y)).astype(int) if is_classifier(model) else np.exp(y / 4)


def fit_clone(model, X, y, **parameters):
    """Fit a clone of `model` with `parameters` on the target that `make_target` derives from `y`."""
    return clone_with_parameters(model, **parameters).fit(X, make_target(model, y))


def predict_scores(model, X):
    """Return the output of `predict_proba`, `decision_function` or `predict`, whichever `model` has first."""
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(model, name))
    return getattr(model, method)(X)
