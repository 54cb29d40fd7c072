"""Test that the prediction paths for single rows, row chunks and merged trees match ordinary batch prediction."""

import datetime as dt
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.base import is_classifier

import boscage
from boscage.data import indexing
from boscage.data.schema import Schema
from boscage.estimators.boosting.feature_engineering import DerivedFeatures
from boscage.objectives.links import compute_softmax

ENSEMBLE_PARAMS = {"n_estimators": 6, "random_state": 0, "n_jobs": 1}
BOOSTER_PARAMS = ENSEMBLE_PARAMS | {"learning_rate": 0.3, "early_stopping": False}
MODEL_FACTORIES = {
    "booster": lambda: boscage.GradientBoostingClassifier(**BOOSTER_PARAMS, derive_features=True),
    "quantiles": lambda: boscage.GradientBoostingRegressor(**BOOSTER_PARAMS, loss="quantile", quantile=[0.9, 0.1]),
    "poisson": lambda: boscage.GradientBoostingRegressor(**BOOSTER_PARAMS, loss="poisson", derive_features=True),
    "forest": lambda: boscage.RandomForestClassifier(**ENSEMBLE_PARAMS),
    "extra trees": lambda: boscage.ExtraTreesRegressor(**ENSEMBLE_PARAMS),
    "SAMME": lambda: boscage.AdaBoostClassifier(**ENSEMBLE_PARAMS),
    "AdaBoost.R2": lambda: boscage.AdaBoostRegressor(**ENSEMBLE_PARAMS),
    "bagged trees": lambda: boscage.BaggingClassifier(**ENSEMBLE_PARAMS, max_features=0.8, bootstrap_features=True),
    "bagged forests": lambda: boscage.BaggingRegressor(
        boscage.RandomForestRegressor(n_estimators=2), **ENSEMBLE_PARAMS
    ),
}
VALUES_OF_ALL_TYPES = [
    *(None, np.nan, pd.NA, pd.NaT, "a", "z", b"a", np.str_("b"), "1", 1, 2.0, 2.5, True, np.float32(0.1), np.inf),
    *(2**53 + 1, Decimal("0.1"), dt.date(2020, 2, 29), pd.Timestamp(1_600_000_000_123_456_789, tz="Asia/Tokyo")),
    *(np.datetime64("2020-01-01T01"), dt.timedelta(hours=1.5), dt.time(3, 4), [1], 1j),
]


def make_frame_data(n_rows, seed=0):
    """Return a mixed-type frame with missing values, and a target. `seed=1` has categories that `seed=0` lacks."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows).astype(np.float32),
            "count": pd.array(rng.integers(9, size=n_rows), "Int64"),
            "is new": rng.random(n_rows) < 0.5,
            "shop": rng.integers(60 + seed, size=n_rows).astype(str),
            "colour": pd.Categorical(rng.choice(["red", "green", "blue", "grey"][: 3 + seed], n_rows)),
            "seen": pd.to_datetime(rng.integers(16 * 10**17, 17 * 10**17, n_rows)),
        }
    )
    conditions = frame["size"] > 0, frame["shop"].str[0] < "3", frame["seen"].dt.day_of_week > 3
    y = sum(condition.astype(int) for condition in conditions)
    for name in "size", "count", "shop", "colour", "seen":
        frame[name] = frame[name].mask(rng.random(n_rows) < 0.1)
    return frame, y.to_numpy()


@cache
def get_fitted_model(name):
    return MODEL_FACTORIES[name]().fit(*make_frame_data(600))


def get_predict_methods(model):
    return [model.predict, model.predict_proba] if is_classifier(model) else [model.predict]


@pytest.fixture
def small_chunks(monkeypatch):
    """Make prediction process its input in chunks of about 700 rows."""
    monkeypatch.setattr(indexing, "_MAX_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(indexing, "_MIN_CHUNK_ROWS", 700)


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_single_row_in_any_container_is_bit_identical_to_batch(name):
    frame, _ = make_frame_data(600, seed=1)
    polars_frame = pl.from_pandas(frame)
    arrow_table = pa.Table.from_pandas(frame)
    for predict in get_predict_methods(get_fitted_model(name)):
        expected = predict(frame)
        for index in range(12):
            row = frame.iloc[index : index + 1]
            record = frame.iloc[index].to_dict()
            for single_row in (
                row,
                row.iloc[:, ::-1],
                polars_frame[index],
                arrow_table.slice(index, 1),
                row.to_numpy(),
                [list(record.values())],
                record,
                dict(reversed(record.items())),
            ):
                assert_array_equal(predict(single_row), expected[index : index + 1], strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64, np.uint8, bool, ">f8"])
def test_single_numeric_row_is_bit_identical_to_batch(dtype):
    rng = np.random.default_rng(0)
    X = np.asfortranarray(rng.exponential(size=(300, 4)).round(1).astype(dtype))
    model = MODEL_FACTORIES["booster"]().fit(X, X[:, 0] * 1.0 + rng.random(300) > 1.5)
    expected = model.predict_proba(X)
    for index in range(10):
        row = X[index : index + 1]
        for single_row in row, dict(reversed(list(enumerate(X[index])))), row.tolist():
            assert_array_equal(model.predict_proba(single_row), expected[index : index + 1])


@pytest.mark.parametrize("parameters", [{}, {"zero_as_missing": True}, {"sigmoid": 2.0}])
def test_converted_model_matches_source_for_single_rows_and_chunks(parameters, small_chunks):
    frame, y = make_frame_data(1500)
    frame = frame[["size", "is new", "colour"]].assign(size=frame["size"].round())
    source = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=6, n_jobs=1, verbose=-1, **parameters)
    model = boscage.convert(source.fit(frame, y > 1))
    expected = source.predict_proba(frame)
    X_encoded = frame.assign(colour=frame["colour"].cat.codes).to_numpy(np.float64)
    assert_allclose(model.predict_proba(frame), expected, rtol=1e-12)
    for index in range(30):
        for single_row in frame.iloc[index : index + 1], frame.iloc[index].to_dict(), X_encoded[index : index + 1]:
            assert_allclose(model.predict_proba(single_row), expected[index : index + 1], rtol=1e-12)


@pytest.mark.parametrize(
    "column",
    [[0.5], [True], [None], ["a", "b"], pd.Categorical([1, 2, 2**53 + 1]), [dt.date(2020, 1, 1)], [dt.timedelta(1)]],
)
def test_single_row_fast_path_matches_table_encoding_for_every_value_type(column):
    schema, _ = Schema.infer_and_encode(pd.DataFrame({"x": column}))
    fast_path_count = 0
    for value in VALUES_OF_ALL_TYPES:
        encoded_row = schema.encode_row({"x": value})
        if encoded_row is None:  # the fast path does not handle this value
            continue
        fast_path_count += 1
        if schema.columns[0].kind != "empty":
            assert_array_equal(encoded_row, schema.encode({"x": value}).get_column(0))
    assert 4 < fast_path_count < len(VALUES_OF_ALL_TYPES)


def test_invalid_single_row_raises_same_error_as_batch():
    model = get_fitted_model("booster")
    record = make_frame_data(1)[0].iloc[0].to_dict()
    with pytest.raises(ValueError, match="yet now missing:\n- shop"):
        model.predict({name: value for name, value in record.items() if name != "shop"})
    with pytest.raises(ValueError, match="unseen at fit time:\n- Shop"):
        model.predict({name.replace("shop", "Shop"): value for name, value in record.items()})
    with pytest.raises(TypeError, match="Column 'size' holds text such as 'big'"):
        model.predict(record | {"size": "big"})
    with pytest.raises(TypeError, match="Column 'shop' holds numbers, but held text"):
        model.predict(record | {"shop": 7})
    with pytest.raises(TypeError, match="Column 'size' holds values of type list"):
        model.predict(record | {"size": [1, 2]})
    array_model = MODEL_FACTORIES["forest"]().fit(np.eye(2), [0, 1])
    with pytest.raises(ValueError, match="fitted on columns without names"):
        array_model.predict({"a": 1, "b": 0})
    with pytest.raises(ValueError, match="X has 1 features"):
        array_model.predict(np.zeros((1, 1)))


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_chunked_frame_prediction_is_bit_identical(name, request):
    frame = make_frame_data(1500, seed=1)[0].set_axis(np.arange(1500.0)[::-1])
    methods = get_predict_methods(get_fitted_model(name))
    unchunked_predictions = [predict(frame) for predict in methods]
    request.getfixturevalue("small_chunks")
    for predict, expected in zip(methods, unchunked_predictions, strict=True):
        for table in frame, pl.from_pandas(frame), pa.Table.from_pandas(frame, preserve_index=False):
            assert_array_equal(predict(table), expected, strict=True)


def test_chunked_sparse_prediction_matches_dense_and_validates_indptr(small_chunks):
    X = scipy.sparse.random_array((1500, 5), density=0.4, format="csr", dtype=np.float32, rng=0)
    model = MODEL_FACTORIES["poisson"]().fit(X, X.sum(axis=1))
    assert_array_equal(model.predict(X), model.predict(X.toarray().tolist()))
    for invalid_offset in -5, 10**8:
        X.indptr[500] = invalid_offset
        with pytest.raises(ValueError, match="damaged"):
            model.predict(X)


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_temporary_memory_is_independent_of_row_count(name, small_chunks, monkeypatch):
    # Disable inference plans: a plan is allocated only once, but that could happen in any of the measured calls.
    monkeypatch.setattr("boscage.inference.engine_selection._MIN_PLAN_COST", np.inf)
    frame, _ = make_frame_data(22_400)
    model = pickle.loads(pickle.dumps(get_fitted_model(name)))
    temporary_bytes = []
    for rows in frame.iloc[:2800], frame.iloc[:2800], frame:  # the first call is a warm-up
        tracemalloc.start()
        predictions = model.predict(rows)
        temporary_bytes.append(tracemalloc.get_traced_memory()[1] - predictions.nbytes)
        tracemalloc.stop()
    assert temporary_bytes[2] - temporary_bytes[1] < 4 * len(frame)


def test_single_row_prediction_is_thread_safe():
    model = get_fitted_model("booster")
    frame, _ = make_frame_data(400)
    with ThreadPoolExecutor(8) as executor:
        predictions = list(executor.map(model.predict_proba, frame.to_dict("records")))
    assert_array_equal(np.vstack(predictions), model.predict_proba(frame))


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_merged_bagging_trees_match_mean_of_current_members(voting):
    X = np.random.default_rng(0).normal(size=(1200, 5))
    y = np.where(np.arange(1200) < 15, 1, 2 * (X[:, 0] > 0))  # class 1 is absent from most members' samples
    base_estimator = boscage.DecisionTreeClassifier(max_depth=3)
    model = boscage.BaggingClassifier(
        base_estimator, **ENSEMBLE_PARAMS, max_samples=40, bootstrap_features=True, voting=voting
    ).fit(X, y)
    initial_pickle_size = len(pickle.dumps(model))
    model.predict(X)
    assert len(pickle.dumps(model)) < 1.02 * initial_pickle_size
    assert {len(member.classes_) for member in model.estimators_} == {2, 3}
    for _ in range(2):
        vote_sums = np.zeros((1200, 3))
        for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
            votes = member.predict_proba(X[:, columns])
            if voting == "hard":
                votes = np.eye(votes.shape[1])[votes.argmax(axis=1)]
            vote_sums[:, member.classes_] += votes
        assert_array_equal(model.predict_proba(X), vote_sums / len(model.estimators_))
        del model.estimators_[0], model.estimators_features_[0]


def test_calendar_features_match_pandas_for_narrow_and_wide_date_ranges():
    for span_seconds in 10**7, 10**10:
        timestamps = pd.to_datetime(np.random.default_rng(0).integers(-span_seconds, span_seconds, 500) // 2, unit="s")
        _, table = Schema.infer_and_encode(timestamps.to_frame())
        features = DerivedFeatures({}, [0]).append_to(table).gather_values(None, slice(1, None))
        seconds_of_day = (timestamps - timestamps.normalize()).total_seconds()
        expected = [seconds_of_day, timestamps.day_of_week, timestamps.day - 1, timestamps.day_of_year - 1]
        assert_array_equal(features, expected)


def test_softmax_underflows_gradually_and_propagates_nan():
    scores = -np.linspace(0, 800, 20_001)
    expected = np.exp(scores) / (1 + np.exp(scores))
    assert_allclose(compute_softmax(scores[:, None])[:, 1], expected, rtol=1e-15, atol=5e-324)
    assert np.isnan(compute_softmax(np.array([[np.nan]]))).all()


def test_softmax_keeps_relative_precision_in_both_tails():
    scores = np.random.default_rng(0).normal(size=(300, 3)) * np.logspace(-20, 2.3, 300)[:, None]
    assert_allclose(compute_softmax(scores), softmax(scores, axis=1), rtol=1e-14)
    assert_allclose(compute_softmax(scores[:, :1].copy()), expit(scores[:, :1] * [-1, 1]), rtol=1e-14)
    assert_array_equal(compute_softmax(np.array([[-1e300], [0], [1e300]])), [[1, 0], [0.5, 0.5], [0, 1]])
