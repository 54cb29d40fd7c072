"""A data frame with every column type, and a model of each type of tree ensemble fitted on it."""

from functools import cache

import numpy as np
import pandas as pd

from boscage import (
    AdaBoostClassifier,
    BaggingClassifier,
    BaggingRegressor,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)


def make_customer_data(n_rows=400):
    """Return a frame with float, integer, text and datetime columns and missing values, and a numeric target."""
    rng = np.random.default_rng(0)
    towns = rng.integers(60, size=n_rows)
    days = rng.integers(900, size=n_rows)
    X = pd.DataFrame(
        {
            "spend": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows).round(3)),
            "plan": rng.choice(np.array(["free", "pro", "team", None]), n_rows),
            "town": [f"town {number}" for number in towns],
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "visits": rng.integers(9, size=n_rows),
        }
    )
    score = X.spend.fillna(2) + 2 * (X.plan == "pro") * (X.visits > 3) + 2 * (towns % 2) + 2 * (days % 7 < 2)
    return X, score.to_numpy() + rng.normal(size=n_rows) / 4


X, REGRESSION_TARGET = make_customer_data()
TARGETS = {
    "number": REGRESSION_TARGET,
    "count": np.exp(REGRESSION_TARGET / 3).round(),
    "numbers": np.column_stack([REGRESSION_TARGET, X.visits]),
    "two": np.where(REGRESSION_TARGET > 2, "stays", "leaves"),
    "three": np.digitize(REGRESSION_TARGET, [1, 3]) * 10,
    "rare": np.append([0, 1], 2 + (REGRESSION_TARGET[2:] > 2)),
    "labels": np.column_stack([REGRESSION_TARGET > 2, X.visits % 3]),
}
SMALL_ENSEMBLE_PARAMS = {"n_estimators": 5}
BOOSTER_PARAMS = {"n_estimators": 8, "max_leaf_nodes": 8, "derive_features": True}


def predict_margins(model, X):
    return model.decision_function(X)


def predict_probabilities(model, X):
    return model.predict_proba(X)


def predict_concatenated_probabilities(model, X):
    return np.hstack(model.predict_proba(X))


def predict_values(model, X):
    return model.predict(X)


def predict_log_values(model, X):
    return np.log(model.predict(X))


# Each case is (estimator, key of `TARGETS`, function that returns the raw predictions to which the SHAP values sum).
MODEL_CASES = {
    "binary booster": (GradientBoostingClassifier(**BOOSTER_PARAMS), "two", predict_margins),
    "default booster": (GradientBoostingClassifier(), "two", predict_margins),
    "booster of classes": (GradientBoostingClassifier(**BOOSTER_PARAMS), "three", predict_margins),
    "booster of numbers": (GradientBoostingRegressor(**BOOSTER_PARAMS), "number", predict_values),
    "booster of counts": (
        GradientBoostingRegressor(loss="poisson", **SMALL_ENSEMBLE_PARAMS),
        "count",
        predict_log_values,
    ),
    "booster of quantiles": (
        GradientBoostingRegressor(loss="quantile", quantile=[0.9, 0.1], **SMALL_ENSEMBLE_PARAMS),
        "number",
        predict_values,
    ),
    "tree": (DecisionTreeClassifier(), "three", predict_probabilities),
    "tree of numbers": (DecisionTreeRegressor(), "number", predict_values),
    "binary forest": (RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS), "two", predict_probabilities),
    "voting forest": (
        RandomForestClassifier(voting="hard", min_samples_leaf=9, **SMALL_ENSEMBLE_PARAMS),
        "three",
        predict_probabilities,
    ),
    "forest of two numbers": (RandomForestRegressor(**SMALL_ENSEMBLE_PARAMS), "numbers", predict_values),
    "extra trees of labels": (
        ExtraTreesClassifier(**SMALL_ENSEMBLE_PARAMS),
        "labels",
        predict_concatenated_probabilities,
    ),
    "extra trees of numbers": (ExtraTreesRegressor(**SMALL_ENSEMBLE_PARAMS), "number", predict_values),
    "binary AdaBoost": (AdaBoostClassifier(), "two", predict_margins),
    "AdaBoost of classes": (
        AdaBoostClassifier(DecisionTreeClassifier(max_depth=3), **SMALL_ENSEMBLE_PARAMS),
        "three",
        predict_margins,
    ),
    "binary bagging": (BaggingClassifier(max_features=4, bootstrap_features=True), "two", predict_probabilities),
    "bagging of rare classes": (BaggingClassifier(max_samples=100), "rare", predict_probabilities),
    "bagging of single classes": (BaggingClassifier(max_samples=2), "two", predict_probabilities),
    "bagged votes": (
        BaggingClassifier(DecisionTreeClassifier(max_depth=3), voting="hard"),
        "three",
        predict_probabilities,
    ),
    "bagged boosters": (
        BaggingRegressor(GradientBoostingRegressor(**BOOSTER_PARAMS), 3, max_features=4),
        "number",
        predict_values,
    ),
    "bagging of two numbers": (BaggingRegressor(), "numbers", predict_values),
}


@cache
def get_fitted_model(name):
    """Return the estimator of `MODEL_CASES[name]`, fitted once and shared by all tests."""
    model, target_name, _ = MODEL_CASES[name]
    return model.set_params(random_state=0).fit(X, TARGETS[target_name])
