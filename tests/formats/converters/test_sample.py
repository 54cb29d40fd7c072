"""A converted model saved by an earlier release must predict as LightGBM did. Running this file adds the sample."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import boscage

SAMPLE_PATH = Path(__file__).parents[1] / "samples" / "converted-classifier.1.boscage"
TEST_ROWS = np.arange(288, 312)


def make_coded_frame(rows):
    shops = pd.Categorical.from_codes(rows % 5, [*"ecabd"])
    return pd.DataFrame({"shop": shops, "floor": rows % 7 + rows // 300 / 2, "net size": rows * 37 % 11 - 5.0})


def test_converted_sample_matches_recorded_source_predictions():
    X = make_coded_frame(TEST_ROWS)
    model = boscage.load(SAMPLE_PATH)
    expected = json.loads(SAMPLE_PATH.with_suffix(".json").read_text())["predict_proba"]
    assert (model.recoding_.has_missing_range | model.recoding_.has_raw_codes).tolist() == [False, True, True]
    for rows in X, X.assign(shop=X["shop"].cat.codes).to_numpy():
        assert_allclose(model.predict_proba(rows), expected, rtol=1e-10)


def write_sample(path):
    from lightgbm import LGBMClassifier

    X = make_coded_frame(np.arange(300))
    y = X["shop"].isin([*"ad"]).astype(int) + X["floor"] % 2 + ((X["net size"] > 3) | (X["net size"] == 0)) > 1
    source = LGBMClassifier(
        n_estimators=4, num_leaves=8, zero_as_missing=True, sigmoid=2, min_data_per_group=5, n_jobs=1
    )
    boscage.convert(source.fit(X, y, categorical_feature=["shop", "floor"])).save(path)
    probabilities = source.predict_proba(make_coded_frame(TEST_ROWS))
    path.with_suffix(".json").write_text(json.dumps({"predict_proba": probabilities.tolist()}) + "\n")


if __name__ == "__main__":
    if not SAMPLE_PATH.exists():
        write_sample(SAMPLE_PATH)
