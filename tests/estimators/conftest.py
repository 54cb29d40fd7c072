"""Fixtures for the tests that run on every registered estimator."""

import pytest
from sklearn.base import clone

from boscage.estimators.auto.candidate import Candidate
from boscage.estimators.auto.dense_learners import LinearLearner, MlpLearner
from boscage.estimators.auto.tree_learners import BoostingLearner

SMALL_PORTFOLIO = {
    "linear": Candidate(LinearLearner()),
    "boosting": Candidate(
        BoostingLearner(
            {"n_estimators": 12, "learning_rate": 0.5}, max_numeric_crosses=2, uses_categorical_crosses=True
        )
    ),
    "network": Candidate(MlpLearner(hidden_layer_sizes=(8,), max_iterations=2), keeps_fold_models=True),
}


@pytest.fixture
def model(request, monkeypatch):
    """Return a clone of the parametrized estimator. For speed, an automatic ensemble uses `SMALL_PORTFOLIO`."""
    monkeypatch.setattr("boscage.estimators.auto.estimators.build_portfolio", lambda *_: SMALL_PORTFOLIO)
    return clone(request.param)
