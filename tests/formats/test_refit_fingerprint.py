"""Test that a booster that was refitted with its evaluation set recognizes its training rows after saving."""

import numpy as np
import pandas as pd

import boscage
from boscage.evaluation import evaluate


def test_training_rows_are_recognized_after_categories_are_pruned(tmp_path):
    x = np.random.default_rng(0).normal(size=400)
    X = pd.DataFrame({"x": x, "address": [f"person {index}" for index in range(len(x))]})
    model = boscage.GradientBoostingRegressor(n_estimators=5, refit=True, random_state=0)
    model.fit(X[:300], x[:300], eval_set=(X[300:], x[300:])).save(tmp_path / "model")
    assert evaluate(boscage.load(tmp_path / "model"), X, x).training_row_fraction == 1
