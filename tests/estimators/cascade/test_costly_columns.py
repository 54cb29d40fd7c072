"""Tests of columns that a cascade fetches only for the rows that reach a stage."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from support.cascade_data import generate_claim_frame, get_column_array, make_small_booster, make_small_cascade

import boscage
from boscage import Stage

X, Y = generate_claim_frame()
X_CHEAP = X.drop(columns="bureau")


def fetch_bureau(rows):
    return X.loc[rows.index, ["bureau"]]


def make_fetching_cascade(fetch=fetch_bureau, **parameters):
    stages = [
        ("cheap", make_small_booster()),
        Stage("full", make_small_booster(), costly_columns=["bureau"], fetch=fetch),
        ("end", make_small_booster()),
    ]
    return make_small_cascade(stages=stages, max_miss_rate=0.2, **parameters)


@pytest.fixture
def model():
    return make_fetching_cascade().fit(X, Y)


def assert_passed_rows_go_to_review(decisions, expected):
    """Assert that the first stage decides as in `expected`, and that all other rows go to review without a score."""
    stops_early = expected["stage"] == "cheap"
    assert 0 < stops_early.mean() < 1
    assert decisions[stops_early].equals(expected[stops_early])
    passed = decisions[~stops_early]
    assert set(zip(passed["decision"], passed["stage"], strict=True)) == {("review", "full")}
    assert passed["score"].isna().all()


def test_costly_columns_are_fetched_once_for_the_passed_rows(model):
    requested_indices = []

    def fetch_and_record(rows):
        requested_indices.append(rows.index.tolist())
        return {"bureau": fetch_bureau(rows)["bureau"].to_list()}

    expected = model.attach(fetch={"full": fetch_and_record}).decide(X)
    assert not requested_indices
    assert model.decide(X_CHEAP).equals(expected)
    assert requested_indices == [X.index[expected["stage"] != "cheap"].tolist()]
    assert [estimator.n_features_in_ for estimator in model.estimators_] == [3, 4, 4]


def test_fit_and_recalibrate_fetch_absent_columns(model):
    assert clone(model).fit(X_CHEAP, Y).summary() == model.summary()
    model.fit(X[:1500], Y[:1500])
    expected = model.recalibrate(X[1500:], Y[1500:]).summary()
    assert model.recalibrate(X_CHEAP[1500:], Y[1500:]).summary() == expected


def test_fetch_may_return_a_frame_of_another_library(model):
    polars_frame = pl.from_pandas(X).with_columns(age=np.arange(3000))  # "age" is the row's lookup key
    for fetch in (
        lambda rows: polars_frame[rows["age"]],
        lambda rows: polars_frame[rows["age"]].to_pandas(),
    ):
        polars_model = make_fetching_cascade(fetch).fit(polars_frame, Y)
        assert polars_model.decide(polars_frame.drop("bureau")).equals(polars_model.decide(polars_frame))
    model.attach(fetch={"full": lambda rows: pl.from_pandas(fetch_bureau(rows))})
    assert model.decide(X_CHEAP).equals(model.decide(X))


@pytest.mark.parametrize(
    ("fetch", "message"),
    [
        (lambda rows: 1 / 0, "ZeroDivisionError"),
        (lambda rows: None, "must return a data frame"),
        (lambda rows: fetch_bureau(rows)[1:], "rows for"),
        (lambda rows: fetch_bureau(rows)[::-1], "different order"),
        (lambda rows: rows, "must return the columns"),
        (lambda rows: fetch_bureau(rows).assign(bureau="down"), "text"),
    ],
)
def test_failed_fetch_sends_rows_to_review_in_decide_and_raises_in_recalibrate(model, fetch, message):
    model.attach(fetch={"full": fetch})
    with pytest.warns(UserWarning, match=message):
        assert_passed_rows_go_to_review(model.decide(X_CHEAP), model.decide(X))
    with pytest.raises((ValueError, ZeroDivisionError)):
        model.recalibrate(X_CHEAP, Y)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_row_with_only_missing_fetched_values_goes_to_review(model, frame_class):
    def fetch_even_rows(rows):
        return frame_class({"bureau": np.where(rows.index % 2, np.nan, fetch_bureau(rows)["bureau"])})

    decisions = model.attach(fetch={"full": fetch_even_rows}).decide(X_CHEAP)
    expected = model.decide(X)
    is_odd = X.index % 2 == 1
    assert_passed_rows_go_to_review(decisions[is_odd], expected[is_odd])
    assert decisions[~is_odd].equals(expected[~is_odd])


def test_loaded_cascade_clears_no_additional_rows_until_its_functions_are_attached(tmp_path):
    def label_all_negative(rows):
        return np.zeros(len(rows), int)

    model = make_fetching_cascade(reviewer=label_all_negative).fit(X, Y)
    expected = model.decide(X)
    model.save(tmp_path / "model")
    loaded = boscage.load(tmp_path / "model")
    assert loaded.decide(X).equals(expected)
    with pytest.warns(UserWarning, match=r"attach\(fetch="):
        assert_passed_rows_go_to_review(loaded.decide(X_CHEAP), expected)
    with pytest.warns(UserWarning, match=r"attach\(reviewer="):
        assert_array_equal(loaded.predict(X), get_column_array(expected, "decision") != "clear")
    with pytest.raises(ValueError, match="full"):
        loaded.attach(fetch={"ful": fetch_bureau})
    assert loaded.attach(fetch={"full": fetch_bureau}, reviewer=label_all_negative).decide(X_CHEAP).equals(expected)
    assert not loaded.predict(X_CHEAP).any()


def test_earlier_stage_cannot_read_a_costly_column():
    stages = [
        Stage("cheap", make_small_booster(), columns=["bureau"]),
        Stage("full", make_small_booster(), costly_columns=["bureau"]),
    ]
    with pytest.raises(ValueError, match="'cheap' uses 'bureau'"):
        make_small_cascade(stages=stages).fit(X, Y)
