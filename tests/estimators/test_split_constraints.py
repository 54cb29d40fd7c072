"""Test that the estimators' internal splits respect copied rows and time order."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import lfilter
from sklearn.linear_model import Ridge

from boscage import (
    AutoEnsembleRegressor,
    BaggingRegressor,
    CascadeClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestRegressor,
    StackingRegressor,
    VotingRegressor,
)

OPTIONS = {"random_state": 0, "n_jobs": 1}


@pytest.fixture
def copied_noise():
    """Return 300 rows, each listed three times, whose target is noise of variance 1."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcd")).assign(shop=rng.choice(150, 300).astype(str))
    rows = rng.permutation(np.tile(np.arange(300), 3))
    return X.iloc[rows], rng.normal(size=300)[rows]


@pytest.fixture
def series():
    """Return rows sorted by date, whose target can be interpolated but not forecast."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=600), "date": pd.date_range("2024-01-01", periods=600, freq="h")})
    return X, lfilter([1], [1, -0.95], rng.normal(size=600))


def create_stack():
    members = [("forest", RandomForestRegressor(n_estimators=50)), ("booster", GradientBoostingRegressor())]
    return StackingRegressor(members, **OPTIONS)


def test_booster_does_not_validate_on_copies(copied_noise):
    losses = GradientBoostingRegressor(**OPTIONS).fit(*copied_noise).validation_loss_
    assert losses.min() > 0.95 * losses[0]


@pytest.mark.parametrize("estimator_class", [RandomForestRegressor, BaggingRegressor])
def test_out_of_bag_rows_have_no_copies_in_the_bag(copied_noise, estimator_class):
    assert estimator_class(n_estimators=40, oob_score=True, **OPTIONS).fit(*copied_noise).oob_score_ < 0.1


def test_stack_does_not_predict_a_row_from_its_copies(copied_noise):
    X, y = copied_noise
    for predictions in create_stack().fit(X, y).oof_predictions_.values():
        assert np.corrcoef(predictions, y)[0, 1] < 0.2


def test_auto_ensemble_does_not_validate_on_copies(copied_noise):
    X, y = copied_noise
    assert AutoEnsembleRegressor(cv=2, **OPTIONS).fit(X, y).score(X, y) < 0.5


def test_cascade_counts_copies_once():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    y = X[:, 0] + rng.normal(size=600) > 0
    cascade = CascadeClassifier(**OPTIONS).fit(X.repeat(3, axis=0), y.repeat(3))
    assert cascade.summary().n_positives <= y.sum() / 2
    new_X = rng.normal(size=(400, 4))
    new_y = new_X[:, 0] + rng.normal(size=400) > 0
    assert cascade.recalibrate(new_X.repeat(2, axis=0), new_y.repeat(2)).summary().n_positives == new_y.sum()


@pytest.mark.parametrize("step", [1, -1])
def test_sorted_date_column_is_the_default_times(series, step):
    X, y = (values[::step] for values in series)
    inferred = GradientBoostingRegressor(**OPTIONS).fit(X, y)
    explicit = GradientBoostingRegressor(**OPTIONS).fit(X, y, times=X["date"])
    shuffled = GradientBoostingRegressor(**OPTIONS).fit(X, y, times=False)
    assert [model.time_column_ for model in (inferred, explicit, shuffled)] == ["date", None, None]
    assert_array_equal(inferred.predict(X), explicit.predict(X))
    assert shuffled.validation_loss_.min() < 0.4 * inferred.validation_loss_.min()


def test_order_is_not_inferred_from_unsorted_or_tied_dates_or_with_groups(series):
    X, y = series
    model = GradientBoostingClassifier(n_estimators=3, early_stopping=True, **OPTIONS)
    assert model.fit(X.sample(frac=1, random_state=0), y > 0).time_column_ is None
    assert model.fit(X.assign(date=X["date"].dt.floor("10D")), y > 0).time_column_ is None
    assert model.fit(X, y > 0, groups=np.arange(600) % 20).time_column_ is None


@pytest.mark.parametrize("times", [np.zeros(600), np.arange(600) // 300, np.arange(600) // 20])
@pytest.mark.parametrize("groups", [None, np.arange(600) % 20])
def test_booster_accepts_tied_times_and_panels(series, times, groups):
    assert len(GradientBoostingRegressor(**OPTIONS).fit(*series, times=times, groups=groups).validation_loss_) > 1


def test_times_without_a_split_are_rejected(series):
    with pytest.raises(ValueError, match="times only affect"):
        GradientBoostingRegressor(early_stopping=False).fit(*series, times=np.arange(600))


def test_stack_predicts_each_row_from_earlier_rows(series):
    X, y = series
    stack = create_stack().fit(X, y)
    assert stack.time_column_ == "date"
    for predictions in stack.oof_predictions_.values():
        assert_array_equal(np.isnan(predictions), np.arange(600) < 100)
    stack.fit(X, y, times=False)
    assert stack.time_column_ is None
    assert stack.named_estimators_["booster"].time_column_ is None
    assert not np.isnan(stack.oof_predictions_["forest"]).any()


def test_vote_passes_times_to_the_members_that_use_them(series):
    X, y = series[0][["x"]], series[1]
    booster = GradientBoostingRegressor(**OPTIONS)
    vote = VotingRegressor([("booster", booster), ("ridge", Ridge())]).fit(X, y, times=np.arange(600))
    assert_array_equal(vote.estimators_[0].validation_loss_, booster.fit(X, y, times=np.arange(600)).validation_loss_)


def test_auto_ensemble_validates_on_later_rows(series):
    X, y = series
    ordered = AutoEnsembleRegressor(cv=2, **OPTIONS).fit(X, y)
    shuffled = AutoEnsembleRegressor(cv=2, **OPTIONS).fit(X, y, times=False)
    assert (ordered.time_column_, shuffled.time_column_) == ("date", None)
    assert shuffled.validation_loss_ < 0.6 * ordered.validation_loss_


def test_refit_learns_the_values_and_categories_of_the_eval_set():
    rng = np.random.default_rng(0)
    shops = np.r_[rng.integers(0, 60, 900), rng.integers(50, 61, 300)]
    X = pd.DataFrame({"day": np.arange(1200), "shop": shops.astype(str)})
    y = np.arange(1200) / 100 + 8 * (shops % 10 == 0)
    eval_set = X[900:][["shop", "day"]], y[900:], np.full(300, 2.0)
    model = GradientBoostingRegressor(refit=True, **OPTIONS).fit(X[:900], y[:900], eval_set=eval_set)
    predictions = model.predict(pd.DataFrame({"day": 1199, "shop": ["55", "60"]}))
    assert predictions == pytest.approx([12, 20], abs=2)


def test_stopped_refit_keeps_the_validated_model(series):
    X, y = series[0], series[0]["x"]
    model = GradientBoostingRegressor(learning_rate=0.1, **OPTIONS)
    arguments = {"X": X[:400], "y": y[:400], "eval_set": (X[400:], y[400:])}
    expected = model.fit(**arguments).predict(X)
    model.set_params(refit=True).fit(**arguments, callbacks=[lambda state: state.is_refit])
    assert_array_equal(model.predict(X), expected)
