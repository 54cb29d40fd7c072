"""Test that predictions on Dask collections are lazy and match in-memory predictions."""

import dask
import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from support.dask_data import make_numeric_regression, make_sorted_classification, to_dask

import boscage

SMALL_MODEL_PARAMS = {"n_estimators": 4, "random_state": 0}


@pytest.fixture(autouse=True)
def _use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_lazy_and_equal(method, table, *arguments, **row_arguments):
    lazy_prediction = method(to_dask(table, 90, 90, 200), *arguments, **row_arguments)
    expected = method(table, *arguments, **row_arguments)
    assert isinstance(lazy_prediction, dask.array.Array)
    assert (lazy_prediction.numblocks[0], lazy_prediction.shape[1:], lazy_prediction.dtype) == (
        4,
        expected.shape[1:],
        expected.dtype,
    )
    assert np.array_equal(lazy_prediction.compute(), expected)


@pytest.mark.parametrize("class_prefix", ["GradientBoosting", "RandomForest", "Bagging"])
@pytest.mark.parametrize("method", ["predict", "predict_proba", "shap_values"])
def test_frame_is_predicted_per_partition(class_prefix, method):
    frame, labels = make_sorted_classification(300)
    model = getattr(boscage, f"{class_prefix}Classifier")(**SMALL_MODEL_PARAMS).fit(frame, labels)
    assert_lazy_and_equal(getattr(model, method), frame)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_foreign_members_never_receive_empty_input(method):
    X, y = make_numeric_regression(300)
    X = np.nan_to_num(X)
    model = boscage.BaggingClassifier(LogisticRegression(), **SMALL_MODEL_PARAMS).fit(X, y > 0)
    assert_lazy_and_equal(getattr(model, method), X)


def test_extra_arguments_are_passed_to_each_partition():
    X, y = make_numeric_regression(300)
    assert_lazy_and_equal(
        boscage.RandomForestRegressor(**SMALL_MODEL_PARAMS).fit(X, y).predict_quantiles, X, [0.1, 0.5]
    )
    poisson_model = boscage.GradientBoostingRegressor(loss="poisson", **SMALL_MODEL_PARAMS).fit(X, y**2)
    assert_lazy_and_equal(poisson_model.predict, X, exposure=np.linspace(1, 3, 300))


def test_cascade_decides_lazily_and_keeps_index():
    frame, labels = make_sorted_classification(600)
    frame.index = frame.index + 1000
    stages = [(name, boscage.GradientBoostingClassifier(**SMALL_MODEL_PARAMS)) for name in ("first", "second")]
    cascade = boscage.CascadeClassifier(stages, max_miss_rate=0.2, random_state=0).fit(frame, labels != "low")
    lazy_prediction = cascade.decide(to_dask(frame, 90, 90, 200))
    assert isinstance(lazy_prediction, dask.dataframe.DataFrame)
    pd.testing.assert_frame_equal(lazy_prediction.compute(), cascade.decide(frame), check_dtype=False)


def test_prediction_is_lazy_and_unaffected_by_later_fit():
    X, y = make_numeric_regression(300)
    model = boscage.GradientBoostingRegressor(**SMALL_MODEL_PARAMS).fit(X, y)
    expected = model.predict(X)
    reads = []

    def record_read(block):
        reads.append(1)
        return block

    lazy_prediction = model.predict(to_dask(X, 100).map_blocks(record_read, meta=X[:0]))
    model.fit(X, -y)
    assert not reads
    assert np.array_equal(lazy_prediction.compute(), expected)
    with pytest.raises(ValueError, match="X has 5 features"):
        model.predict(to_dask(X[:, :5], 100))
