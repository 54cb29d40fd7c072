"""Test the validation stage, the refit and derived features in combination with other parameters and arguments."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import boscage
from boscage import BaggingRegressor, GradientBoostingClassifier, GradientBoostingRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = 2 * X[:, 0] + RNG.normal(0, 0.5, 300)
SHOP_IDS = np.arange(300) % 50
# "shop" is target-encoded, and "date" gains calendar features.
FRAME = pd.DataFrame({"shop": SHOP_IDS.astype(str), "date": pd.date_range("2020-01-01", periods=300), "x": X[:, 0]})
SALES = np.exp(0.5 * X[:, 0] + 0.5 * np.sin(SHOP_IDS) + RNG.normal(0, 0.1, 300))


def make_default_regressor(**parameters):
    return GradientBoostingRegressor(random_state=0, n_jobs=1, **parameters)


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "tweedie", lambda y, scores: scores - y])
def test_refit_inherits_only_the_iteration_count_from_validation(loss):
    model = make_default_regressor(loss=loss, learning_rate=0.3).fit(FRAME, SALES)
    reference = make_default_regressor(loss=loss, learning_rate=0.3, n_estimators=model.n_estimators_).fit(FRAME, SALES)
    assert model.settings_["refit"]
    assert not reference.settings_["early_stopping"]
    assert_array_equal(model.predict(FRAME), reference.predict(FRAME))


@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
def test_targets_with_zero_weight_do_not_affect_the_model(loss):
    weights = (np.arange(300) % 7 > 0).astype(float)
    model = make_default_regressor(loss=loss, learning_rate=0.3)
    with_outliers = model.fit(FRAME, np.where(weights, SALES, 1e30), weights).predict(FRAME)
    assert_allclose(with_outliers, model.fit(FRAME, SALES, weights).predict(FRAME))


def test_target_encoding_averages_rates_per_unit_of_exposure():
    exposure = 1.0 + SHOP_IDS
    model = make_default_regressor(loss="poisson").fit(FRAME, 3 * exposure, exposure=exposure)
    assert_allclose(model.derived_.target_encodings[0][:, 1], 0, atol=1e-12)
    assert_allclose(model.predict(FRAME), 3)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile", "gamma"])
def test_constant_target_gives_a_valid_model_with_zero_iterations(loss, tmp_path):
    model = make_default_regressor(loss=loss).fit(FRAME, np.ones(300))
    model.save(tmp_path / "model")
    for instance in model, boscage.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert instance.n_estimators_ == 0
        assert instance.settings_ == model.settings_
        assert_allclose(instance.predict(FRAME), 1)
        assert instance.feature_importances_.tolist() == [0, 0, 0]


def test_bagged_boosters_derive_features_from_their_sampled_columns():
    ensemble = BaggingRegressor(
        make_default_regressor(learning_rate=0.3), n_estimators=3, max_features=2, random_state=0, n_jobs=1
    )
    assert ensemble.fit(FRAME, SALES).score(FRAME, SALES) > 0.4
    numeric_column = FRAME.columns.get_loc("x")
    for member, columns in zip(ensemble.estimators_, ensemble.estimators_features_, strict=True):
        assert set(columns[member.derived_.source_columns]) == set(columns) - {numeric_column}


def test_callback_that_stops_validation_skips_the_refit():
    states = []
    model = make_default_regressor().fit(X, Y, callbacks=[states.append, lambda state: state.number == 5])
    assert len(states) == model.n_estimators_ == 5
    assert not model.settings_["refit"]


def test_callbacks_receive_validation_and_refit_iterations():
    states = []
    model = make_default_regressor().fit(X, Y, callbacks=[states.append])
    assert [state.number for state in states if state.is_refit] == list(range(1, model.n_estimators_ + 1))
    assert [state.validation_loss for state in states if not state.is_refit] == model.validation_loss_[1:].tolist()


def test_stopping_the_refit_keeps_the_stage_with_the_larger_cumulative_learning_rate():
    stopped_early = make_default_regressor().fit(X, Y, callbacks=[lambda state: state.is_refit])
    assert stopped_early.n_estimators_ == stopped_early.validation_loss_.argmin() > 1
    stopped_late = make_default_regressor().fit(
        X, Y, callbacks=[lambda state: state.is_refit and state.number == state.most - 1]
    )
    assert stopped_late.n_estimators_ == stopped_late.settings_["n_estimators"] - 1


def test_callback_outside_a_list_is_rejected():
    with pytest.raises(ValueError, match="list of functions"):
        make_default_regressor().fit(X, Y, callbacks=print)


@pytest.mark.parametrize("n_folds", [5, 7])
def test_auto_validation_fraction_adapts_to_n_folds(n_folds):
    settings = make_default_regressor(n_folds=n_folds, learning_rate=0.3).fit(X, Y).settings_
    assert (settings["n_folds"], settings["validation_fraction"]) == (n_folds, 1 / n_folds)


def test_n_iter_no_change_enables_early_stopping_with_explicit_n_estimators():
    model = make_default_regressor(n_estimators=200, n_iter_no_change=3).fit(X, Y)
    assert len(model.validation_loss_) - 1 == model.validation_loss_.argmin() + 3


def test_eval_set_does_not_cause_underfitting_with_few_iterations():
    eval_set = (X[200:], Y[200:])
    model = make_default_regressor(n_estimators=15).fit(X[:200], Y[:200], eval_set=eval_set)
    reference = make_default_regressor(n_estimators=15).fit(X[:200], Y[:200])
    assert model.score(*eval_set) > reference.score(*eval_set) - 0.02


def test_warm_start_keeps_settings_and_respects_disabled_early_stopping():
    model = make_default_regressor(warm_start=True, early_stopping=False, n_estimators=5).fit(X, Y)
    initial_settings = model.settings_
    model.set_params(n_estimators=80).fit(X, Y, eval_set=(X, -Y))
    assert model.n_estimators_ == 80
    assert model.settings_ == initial_settings | {"n_estimators": 80}


def test_numpy_false_disables_the_refit():
    assert make_default_regressor(refit=np.False_, n_estimators=2).fit(X, Y).n_estimators_ == 2


def test_exception_in_the_refit_leaves_the_model_unchanged():
    def raise_in_refit(state):
        if state.is_refit:
            raise ZeroDivisionError

    model = GradientBoostingClassifier(n_jobs=1, random_state=0, learning_rate=0.3).fit(X, Y > 0)
    original_bytes = pickle.dumps(model)
    with pytest.raises(ZeroDivisionError):
        model.fit(FRAME, np.where(Y > 0, "a", "b"), callbacks=[raise_in_refit])
    assert pickle.dumps(model) == original_bytes
