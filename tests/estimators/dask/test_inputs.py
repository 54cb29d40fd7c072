"""Test realistic Dask collections, and the ways in which scikit-learn calls an estimator."""

import pickle

import dask
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support.dask_data import make_numeric_regression, make_sorted_classification, save_to_bytes, to_dask

import boscage

SMALL_MODEL_PARAMS = {"n_estimators": 3, "random_state": 0}


@pytest.fixture(scope="module")
def parquet_data(tmp_path_factory):
    """Return a pandas frame and its Dask copy in Parquet files, so wide that Dask merges partitions of a selection."""
    frame, labels = make_sorted_classification(600)
    frame = frame.assign(label=labels, **{f"unused{index}": np.sin(np.arange(600) * index) for index in range(1, 30)})
    directory = tmp_path_factory.mktemp("parquet")
    for index in range(6):
        frame[100 * index :][:100].to_parquet(directory / f"part.{index}.parquet")
    return frame, dask.dataframe.read_parquet(directory)


@pytest.mark.parametrize("container", ["frame", "memory", "array", "coarser"])
def test_y_in_any_container_aligns_with_filtered_parquet_rows(client, tmp_path, parquet_data, container):
    frame, dask_frame = (rows[rows["size"] > -1] for rows in parquet_data)
    y = {
        "frame": dask_frame["label"],
        "memory": frame["label"].tolist(),
        "array": to_dask(frame["label"].to_numpy(object), 50),
        "coarser": dask_frame["label"].repartition(npartitions=2),
    }[container]
    model = boscage.GradientBoostingClassifier(**SMALL_MODEL_PARAMS)
    columns = ["shop", "size"]
    expected = save_to_bytes(clone(model).fit(frame[columns], frame["label"]), tmp_path)
    assert save_to_bytes(model.fit(X=dask_frame[columns], y=y), tmp_path) == expected


def test_predictions_keep_parquet_partitions(client, parquet_data):
    frame, dask_frame = parquet_data
    columns = ["shop", "size"]
    model = boscage.GradientBoostingRegressor(loss="poisson", **SMALL_MODEL_PARAMS).fit(
        frame[columns], frame["unused1"] ** 2
    )
    exposures = 2 + frame["unused2"]
    expected = model.predict(frame[columns], exposure=exposures)
    assert model.predict(dask_frame[columns]).numblocks == (dask_frame.npartitions,)
    for exposure in exposures, 2 + dask_frame["unused2"]:
        lazy_prediction = model.predict(dask_frame[columns], exposure=exposure)
        assert np.array_equal(
            dask_frame.assign(prediction=lazy_prediction)[["size", "prediction"]].compute()["prediction"], expected
        )


def test_shuffled_and_persisted_frames_stay_aligned_and_reusable(client, parquet_data):
    dask_frame = parquet_data[1][["shop", "size"]].shuffle("shop")
    for X in dask_frame, dask_frame.persist():
        for _ in range(2):
            model = boscage.GradientBoostingClassifier(**SMALL_MODEL_PARAMS).fit(X, X["size"] > 0)
            assert model.score(X, X["size"] > 0) > 0.9


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize("class_prefix", ["GradientBoosting", "RandomForest"])
def test_nullable_dtypes_and_unknown_categories_match_local_fit(client, tmp_path, backend, class_prefix):
    frame, labels = make_sorted_classification(600)
    frame = frame.assign(
        integer=frame["sparse"].mul(9).round(),
        flag=(frame["size"] > 0).where(frame.index > 150),
        shop=frame["shop"][150:],
    ).convert_dtypes(dtype_backend=backend)
    dask_frame = to_dask(frame, 100, 200, 300, 300, 400, 500).astype({"shop": "category", "kind": "category"})
    model = getattr(boscage, f"{class_prefix}Classifier")(**SMALL_MODEL_PARAMS)
    local_model = clone(model).fit(frame, labels)
    model.fit(dask_frame, to_dask(labels, 100, 200, 300, 300, 400, 500).astype("category"))
    assert save_to_bytes(model, tmp_path) == save_to_bytes(local_model, tmp_path)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(dask_frame).compute(), local_model.predict(frame))


def test_partitions_with_different_category_dtypes_are_concatenated(client, tmp_path):
    frame, labels = make_sorted_classification(300)
    frame.loc[:99, "kind"] = None
    partitions = [
        frame[index : index + 100].assign(kind=pd.Categorical(list(frame["kind"][index:][:100])))
        for index in (0, 100, 200)
    ]
    dask_frame = dask.dataframe.from_delayed(
        list(map(dask.delayed, partitions)), meta=partitions[1][:0], verify_meta=False
    )
    model = boscage.RandomForestClassifier(**SMALL_MODEL_PARAMS)
    assert save_to_bytes(clone(model).fit(dask_frame, labels), tmp_path) == save_to_bytes(
        model.fit(frame, labels), tmp_path
    )


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA])
def test_missing_label_is_rejected(client, missing_value):
    frame, labels = make_sorted_classification(300)
    with pytest.raises(ValueError, match="a missing value"):
        boscage.GradientBoostingClassifier(**SMALL_MODEL_PARAMS).fit(
            to_dask(frame, 100, 200), [*labels[:-1], missing_value]
        )


def test_eval_set_on_single_worker_matches_local_fit(client, tmp_path):
    frame, labels = make_sorted_classification(600)
    eval_set = make_sorted_classification(100, seed=1)
    model = boscage.GradientBoostingClassifier(**SMALL_MODEL_PARAMS)
    expected = save_to_bytes(clone(model).fit(frame, labels, eval_set=eval_set), tmp_path)
    assert save_to_bytes(model.fit(to_dask(frame, 200, 400), labels, eval_set=eval_set), tmp_path) == expected


def test_warnings_of_ranks_and_jobs_propagate_to_caller_on_every_fit(client):
    X, y = make_numeric_regression(300)
    X = to_dask(np.nan_to_num(X), 100, 200)
    for _ in range(2):
        with pytest.warns(DataConversionWarning, match="column-vector") as recorded_warnings:
            boscage.GradientBoostingRegressor(**SMALL_MODEL_PARAMS).fit(X, to_dask(y[:, None], 100, 200))
        assert [warning.filename for warning in recorded_warnings] == [__file__]
    with pytest.warns(ConvergenceWarning) as recorded_warnings:
        boscage.BaggingClassifier(LogisticRegression(max_iter=1), **SMALL_MODEL_PARAMS).fit(X, y > 0)
    assert {warning.filename for warning in recorded_warnings} == {__file__}


def test_workers_follow_client_metadata_routing_config(client):
    X, y = make_numeric_regression(300)
    X = np.nan_to_num(X)
    weights = np.linspace(0.1, 9, 300)
    with sklearn.config_context(enable_metadata_routing=True):
        member = make_pipeline(*(step.set_fit_request(sample_weight=True) for step in (StandardScaler(), Ridge(50))))
        model = boscage.VotingRegressor([("ridge", member)])
        expected = clone(model).fit(X, y, sample_weight=weights).predict(X)
        assert np.array_equal(model.fit(to_dask(X, 100), y, sample_weight=weights).predict(X), expected)


@pytest.mark.parametrize("class_suffix", ["Classifier", "Regressor"])
def test_pipeline_fit_and_score_match_local(client, class_suffix):
    frame, labels = make_sorted_classification(600)
    y = labels if class_suffix == "Classifier" else 1e6 + frame["size"]
    weights = np.arange(600) // 100
    model = make_pipeline(
        FunctionTransformer(), getattr(boscage, f"GradientBoosting{class_suffix}")(**SMALL_MODEL_PARAMS)
    )
    expected = clone(model).fit(frame, y).score(frame, y, sample_weight=weights)
    X = to_dask(frame, 0, 100, 100, 350, 600)
    y = to_dask(y, 100, 100, 200, 300, 400, 600)
    assert model.fit(X, y).score(X, y, sample_weight=weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    "model", [boscage.RandomForestRegressor(**SMALL_MODEL_PARAMS), boscage.BaggingRegressor(**SMALL_MODEL_PARAMS)]
)
def test_multi_output_prediction_shape_and_score_match_local(client, model):
    X, y = make_numeric_regression(300)
    X = np.nan_to_num(X)
    y = np.column_stack([y, y**2])
    lazy_prediction = model.fit(to_dask(X, 100), to_dask(y, 100)).predict(to_dask(X, 100, 100))
    assert lazy_prediction.shape == y.shape
    assert np.allclose(lazy_prediction.compute(), model.predict(X))
    assert model.score(to_dask(X, 100), y) == pytest.approx(model.score(X, y))
