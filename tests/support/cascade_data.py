"""Synthetic data and small estimators for the cascade's tests."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin

from boscage import CascadeClassifier, GradientBoostingClassifier


class ColumnScoreClassifier(ClassifierMixin, BaseEstimator):
    """Predicts one column of X as the second class's probability, so the true miss rate of a threshold is known."""

    def __init__(self, column=0):
        self.column = column

    def fit(self, X=None, y=(0, 1)):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        scores = np.asarray(X)[:, self.column].astype(float)
        return np.column_stack([1 - scores, scores])


def make_column_stages(n_stages=2):
    """Return fitted stages, of which stage i predicts column i."""
    return [(f"stage {column}", ColumnScoreClassifier(column).fit()) for column in range(n_stages)]


def generate_scores(n_positives, n_negatives, rng, n_stages=2):
    """Return X and y. X has `n_stages` increasingly accurate scores of one latent variable, then uniform noise."""
    y = np.repeat([1, 0], [n_positives, n_negatives])
    latent = 2.5 * y + rng.normal(size=len(y))
    scores = [
        expit(latent + noise_scale * rng.normal(size=len(y)) - 3) for noise_scale in np.linspace(0.7, 0, n_stages)
    ]
    return np.column_stack([*scores, rng.random(len(y))]), y


def generate_claim_frame(n_rows=3000, seed=0):
    """Return a pandas frame with missing values, text and a shuffled index, and imbalanced binary labels."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "amount": np.where(rng.random(n_rows) < 0.05, np.nan, rng.normal(size=n_rows)),
            "age": rng.integers(18, 80, n_rows),
            "town": rng.choice(np.array(["a", "b", "c", None]), n_rows),
            "bureau": rng.normal(size=n_rows),
        },
        index=rng.permutation(n_rows) + 1000,
    )
    log_odds = 2 * frame["amount"].fillna(1) + 1.5 * (frame["town"] == "a") + 1.5 * frame["bureau"] - 4.5
    return frame, (rng.random(n_rows) < expit(log_odds.to_numpy())).astype(int)


def make_small_booster(n_estimators=10):
    return GradientBoostingClassifier(n_estimators=n_estimators, max_leaf_nodes=6, early_stopping=False)


def make_small_cascade(**parameters):
    defaults = {"stages": [("a", make_small_booster(4)), ("b", make_small_booster())], "random_state": 0}
    return CascadeClassifier(**(defaults | parameters))


def get_column_array(frame, name):
    """Return a column of a pandas or Polars frame as an array."""
    return np.asarray(frame[name].to_list())
