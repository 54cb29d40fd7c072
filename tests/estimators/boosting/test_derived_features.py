"""Derived features add information, and lose none."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import boscage
from boscage.data.schema import Schema
from boscage.estimators.boosting.calendar_features import compute_calendar_features, compute_training_calendar_features

DAY = 86400
DAY_OF_MONTH, DAY_OF_YEAR = 2, 3


def fit_booster(X, y, **parameters):
    return boscage.GradientBoostingRegressor(random_state=0, n_jobs=1, **parameters).fit(X, y)


def find_constant_features(days, y):
    features = compute_training_calendar_features(days * DAY, None, y[None], np.ones(len(y)))
    return set(np.flatnonzero(np.ptp(features, axis=0) == 0))


@pytest.mark.parametrize("category_count", [60, 200])
def test_encoded_column_keeps_its_interactions(category_count):
    rng = np.random.default_rng(0)
    codes = rng.integers(category_count, size=8000)
    X = pd.DataFrame({"shop": pd.Categorical(codes), "x": rng.normal(size=8000)})
    y = np.where(codes % 2, 1, -1) * X["x"] + rng.normal(0, 0.3, 8000)
    assert fit_booster(X[:6000], y[:6000]).score(X[6000:], y[6000:]) > 0.8


@pytest.mark.parametrize("day_count", [200, 365, 500, 730, 1461])
@pytest.mark.parametrize("compute_trend", [lambda t: t, lambda t: np.exp(3 * t) / 20], ids=["linear", "exponential"])
def test_day_of_year_is_not_a_proxy_for_a_trend(day_count, compute_trend):
    rng = np.random.default_rng(0)
    days = 19_000 + rng.uniform(0, day_count, 3000)
    y = compute_trend((days - 19_000) / day_count) + rng.normal(0, 0.05, 3000)
    assert DAY_OF_YEAR in find_constant_features(days, y)


@pytest.mark.parametrize("day_count", [365, 500, 1100])
@pytest.mark.parametrize("yearly_growth", [0, 0.5])
def test_recurring_patterns_keep_their_features(day_count, yearly_growth):
    rng = np.random.default_rng(0)
    days = 19_000 + rng.uniform(0, day_count, 3000)
    y = np.cos(days * 2 * np.pi / 365) + (days % 7 < 2) + (days % 1 < 0.3) + yearly_growth * days / 365
    days[:10] = 2_900_000  # a placeholder for "never"
    assert find_constant_features(days, y) <= {DAY_OF_MONTH}


@pytest.mark.parametrize("estimator", [boscage.GradientBoostingRegressor(), boscage.AutoEnsembleRegressor(cv=2)])
def test_forecast_continues_at_the_last_level(estimator):
    rng = np.random.default_rng(0)
    days = rng.integers(730, size=600)
    X = pd.DataFrame({"day": pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D")})
    estimator.set_params(random_state=0, n_jobs=1).fit(X, days + rng.normal(0, 10, 600))
    assert_allclose(estimator.predict(pd.DataFrame({"day": pd.date_range("2024-01-01", periods=9)})), 730, atol=35)


@pytest.mark.parametrize("time_zone", ["Europe/London", "Australia/Lord_Howe", "America/Sao_Paulo", "-03:30"])
def test_calendar_features_are_local(time_zone):
    times = pd.date_range("2017-01-01", "2020-01-01", freq="30min", tz="UTC")
    times = times.append(times - pd.Timedelta(1, "s")).tz_convert(time_zone)
    expected = [
        3600 * times.hour + 60 * times.minute + times.second,
        times.day_of_week,
        times.day - 1,
        times.day_of_year - 1,
    ]
    actual = compute_calendar_features(times.as_unit("s").asi8.astype(float), time_zone)
    assert_array_equal(actual.T, expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X,
        lambda X: X.astype(object),
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: X.assign(at=X["at"].dt.tz_convert("dateutil/Asia/Tokyo")),
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
)
def test_schema_records_the_time_zone(convert):
    X = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=3, tz="Asia/Tokyo")})
    assert Schema.infer_and_encode(convert(X))[0].columns[0].time_zone == "Asia/Tokyo"


@pytest.mark.parametrize(
    ("zones", "expected"),
    [
        ([dt.timezone(dt.timedelta(hours=-3.5))] * 2, "-03:30"),
        ([dt.UTC, dt.UTC], None),
        ([ZoneInfo("Asia/Tokyo"), ZoneInfo("Europe/Paris")], None),
    ],
)
def test_time_zone_of_objects_must_be_common(zones, expected):
    X = [[dt.datetime(2024, 1, 1 + day, tzinfo=zone)] for day, zone in enumerate(zones)]
    assert Schema.infer_and_encode(X)[0].columns[0].time_zone == expected


def test_local_hours_survive_a_clock_change_in_every_interface(tmp_path):
    def make_data(start, stop):
        times = pd.date_range(start, stop, freq="h", tz="Europe/Paris")
        return pd.DataFrame({"at": times}), 1.0 * (times.hour == 9)

    model = fit_booster(*make_data("2024-01-01", "2024-03-01"))
    X, y = make_data("2024-04-01", "2024-04-04")
    expected = model.predict(X)
    assert_allclose(expected, y, atol=0.3)

    model.save(tmp_path / "model")
    assert_array_equal(boscage.load(tmp_path / "model").predict(X), expected)
    assert_array_equal(model.predict(X.assign(at=X["at"].dt.tz_convert("UTC"))), expected)
    assert model.predict({"at": X["at"][9]}) == expected[9]
    session = pytest.importorskip("onnxruntime").InferenceSession(boscage.to_onnx(model).SerializeToString())
    seconds = X["at"].array.as_unit("s").asi8.astype(float)
    assert_allclose(session.run(None, {"at": seconds[:, None]})[0], expected, atol=1e-6)
