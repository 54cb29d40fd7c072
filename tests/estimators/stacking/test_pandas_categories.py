"""Test that foreign members receive pandas categoricals in prediction if they received them in `fit`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import boscage

LIGHTGBM_TYPES = ["lightgbm.basic.Booster", "lightgbm.sklearn.LGBMClassifier", "collections.OrderedDict"]


@pytest.mark.parametrize(
    ("ensemble_class", "parameters"),
    [(boscage.VotingClassifier, {"voting": "soft"}), (boscage.StackingClassifier, {"cv": 2})],
)
def test_mixed_ensemble_restores_pandas_categories_for_foreign_member(ensemble_class, parameters, tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    rng = np.random.default_rng(0)
    columns = {
        "town": rng.choice(["a", "b", "c"], 300).tolist(),
        "code": rng.choice([10, 20, 30], 300).tolist(),
        "amount": rng.normal(size=300).tolist(),
    }
    X = pd.DataFrame(columns).astype({"town": "category", "code": "category"})
    y = (X["town"] == "b") | (X["code"] == 20)
    members = [
        ("foreign", lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)),
        ("native", boscage.DecisionTreeClassifier(max_depth=2)),
    ]
    model = ensemble_class(members, n_jobs=1, **parameters).fit(X, y)
    model.save(tmp_path / "model")

    X_untyped = pl.DataFrame(columns)  # plain strings and integers, as read from a file or from JSON
    for estimator in model, boscage.load(tmp_path / "model", LIGHTGBM_TYPES):
        assert_array_equal(estimator.transform(X_untyped), model.transform(X))
        assert_array_equal(estimator.predict_proba(X_untyped), model.predict_proba(X))
