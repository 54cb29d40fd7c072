"""Test early stopping, staged predictions, warm starts, callbacks and progress output."""

import io

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from support.training_data import (
    FIXED_DEFAULT_PARAMS,
    bin_into_classes,
    make_boosting_classifier,
    make_boosting_regressor,
    make_mixed_data,
    make_numeric_data,
    predict_proba_or_values,
)

import boscage

X, Y = make_numeric_data()
X_EVAL, Y_EVAL = make_numeric_data(300, seed=1)
EVAL_SET = (X_EVAL, Y_EVAL)
EARLY_STOPPING_PARAMS = {"early_stopping": True, "n_estimators": 300, "n_iter_no_change": 5, **FIXED_DEFAULT_PARAMS}


@pytest.mark.parametrize("loss", ["squared_error", "huber", lambda y, scores: scores - y])
def test_early_stopping_runs_n_iter_no_change_past_the_best_iteration_and_keeps_it(loss):
    model = make_boosting_regressor(loss=loss, **EARLY_STOPPING_PARAMS).fit(X, Y, eval_set=EVAL_SET)
    best_iteration = model.validation_loss_.argmin()
    iteration_count = len(model.validation_loss_) - 1
    assert 0 < best_iteration == model.n_estimators_ == iteration_count - model.n_iter_no_change
    reference = make_boosting_regressor(loss=loss, n_estimators=best_iteration, **FIXED_DEFAULT_PARAMS).fit(X, Y)
    assert_array_equal(model.predict(X), reference.predict(X))


@pytest.mark.parametrize("loss", ["squared_error", lambda y, scores: scores - y])
def test_larger_tol_stops_earlier(loss):
    zero_tol, large_tol = (
        make_boosting_regressor(loss=loss, tol=tol, **EARLY_STOPPING_PARAMS).fit(X, Y, eval_set=EVAL_SET)
        for tol in (0, 0.1)
    )
    assert 0 < large_tol.n_estimators_ < zero_tol.n_estimators_


def test_model_with_zero_iterations_supports_predict_save_and_warm_start(tmp_path):
    make_boosting_regressor(**EARLY_STOPPING_PARAMS).fit(X, Y, eval_set=(X, -Y)).save(tmp_path / "model")
    model = boscage.load(tmp_path / "model")
    assert model.n_estimators_ == 0
    assert_allclose(model.predict(X), Y.mean())
    model.set_params(**make_boosting_regressor(warm_start=True).get_params())
    assert_allclose(model.fit(X, Y).predict(X), make_boosting_regressor().fit(X, Y).predict(X))


@pytest.mark.parametrize("convert_input", [np.asarray, scipy.sparse.csr_array])
def test_eval_set_does_not_affect_the_trees(convert_input):
    model = make_boosting_regressor(subsample=0.5).fit(X, Y, eval_set=(convert_input(9 * X_EVAL), 1e6 * Y_EVAL))
    reference = make_boosting_regressor(subsample=0.5).fit(X, Y)
    assert_array_equal(model.predict(X), reference.predict(X))


@pytest.mark.parametrize("make_model", [make_boosting_regressor, make_boosting_classifier])
def test_early_stopping_on_a_validation_split_fits_signal_but_not_noise(make_model):
    noise = np.random.default_rng(0).integers(0, 2, len(X))
    states = []
    noise_model = make_model(**EARLY_STOPPING_PARAMS).fit(X, noise, callbacks=[states.append])
    assert max(state.number for state in states) < 50
    assert predict_proba_or_values(noise_model, X).std() < 0.25
    signal_model = make_model(**EARLY_STOPPING_PARAMS).fit(X, (Y > 0).astype(int))
    assert signal_model.score(X_EVAL, (Y_EVAL > 0).astype(int)) > 0.5


def test_groups_keep_similar_rows_out_of_the_validation_split():
    groups = np.arange(300).repeat(5)
    X_repeated = X[groups] + 1e-6 * np.random.default_rng(1).normal(size=(len(groups), 1))
    noise = np.random.default_rng(0).normal(size=300)[groups]
    without_groups = make_boosting_regressor(**EARLY_STOPPING_PARAMS).fit(X_repeated, noise)
    with_groups = make_boosting_regressor(**EARLY_STOPPING_PARAMS).fit(X_repeated, noise, groups=groups)
    assert without_groups.score(X_repeated, noise) > 0.9
    assert with_groups.score(X_repeated, noise) < 0.5


@pytest.mark.parametrize("n_groups", [2, 3, 4])
def test_early_stopping_supports_few_groups(n_groups):
    model = make_boosting_regressor(**EARLY_STOPPING_PARAMS).fit(X, Y, groups=np.arange(len(X)) % n_groups)
    assert model.score(X_EVAL, Y_EVAL) > 0.7


def test_early_stopping_rejects_a_single_group():
    with pytest.raises(ValueError, match="group"):
        make_boosting_regressor(**EARLY_STOPPING_PARAMS).fit(X, Y, groups=np.zeros(len(X)))


@pytest.mark.parametrize("seed", range(4))
def test_early_stopping_supports_four_rows_with_positive_weight(seed):
    model = make_boosting_regressor(random_state=seed, **EARLY_STOPPING_PARAMS)
    has_weight = np.arange(40) < 4
    assert_allclose(model.fit(X[:40], np.where(has_weight, 1, 1e6), has_weight.astype(float)).predict(X), 1)
    assert_allclose(model.fit(X[:4], np.ones(4)).predict(X), 1)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_staged_predictions_equal_models_with_fewer_iterations(n_classes):
    frame, y = make_mixed_data()
    labels = np.array(["a", "b", "c"])[bin_into_classes(y, n_classes)]
    models = [make_boosting_classifier(n_estimators=count, subsample=0.8).fit(frame, labels) for count in (1, 2, 3)]
    assert_array_equal(list(models[-1].staged_predict(frame)), [model.predict(frame) for model in models])
    for method in "predict_proba", "decision_function":
        staged_outputs = list(getattr(models[-1], f"staged_{method}")(frame))
        assert_allclose(staged_outputs, [getattr(model, method)(frame) for model in models], atol=1e-12)


@pytest.mark.parametrize(
    ("make_model", "parameters"),
    [
        (make_boosting_classifier, {"subsample": 0.6, "colsample_bynode": 0.5}),
        (make_boosting_regressor, {"loss": "huber", "subsample": 0.6}),
        (make_boosting_regressor, {"loss": "quantile", "quantile": [0.3, 0.7]}),
        (make_boosting_regressor, {"loss": "poisson", "line_search": True}),
    ],
)
def test_warm_starts_of_a_loaded_model_equal_a_single_fit(make_model, parameters, tmp_path):
    frame, y = make_mixed_data()
    y = bin_into_classes(y, 3) if make_model is make_boosting_classifier else np.exp(y / 4)
    make_model(n_estimators=3, warm_start=True, **parameters).fit(frame, y).save(tmp_path / "model")
    model = boscage.load(tmp_path / "model")
    for n_estimators in 4, 10:
        model.set_params(n_estimators=n_estimators).fit(frame, y)
    reference = make_model(n_estimators=10, **parameters).fit(frame, y)
    assert_array_equal(predict_proba_or_values(model, frame), predict_proba_or_values(reference, frame))


def test_warm_start_on_new_rows_keeps_existing_trees_and_fits_the_new_rows():
    new_frame, new_y = make_mixed_data(seed=1)
    model = make_boosting_regressor(n_estimators=10, warm_start=True).fit(*make_mixed_data())
    initial_predictions = model.predict(new_frame)
    model.set_params(n_estimators=30).fit(new_frame, -new_y)
    assert_allclose(list(model.staged_predict(new_frame))[9], initial_predictions, atol=1e-12)
    assert model.score(new_frame, -new_y) > 0.8


@pytest.mark.parametrize(
    "changed_parameters", [{"n_estimators": 5}, {"loss": "poisson"}, {"loss": "quantile", "quantile": [0.5]}]
)
def test_warm_start_rejects_fewer_iterations_or_a_different_link_or_output_shape(changed_parameters):
    model = make_boosting_regressor(warm_start=True).fit(X, Y**2)
    with pytest.raises(ValueError, match="warm start"):
        model.set_params(**changed_parameters).fit(X, Y**2)


def test_callbacks_receive_every_iteration_and_can_stop_the_fit():
    states = []
    callbacks = [lambda state: np.equal(state.number, 4), states.append]  # the first returns a NumPy boolean
    model = make_boosting_regressor().fit(X, Y, eval_set=EVAL_SET, callbacks=callbacks)
    assert [(state.number, state.most) for state in states] == [(1, 10), (2, 10), (3, 10), (4, 10)]
    assert [state.validation_loss for state in states] == model.validation_loss_[1:].tolist()
    assert_array_equal(model.predict(X), make_boosting_regressor(n_estimators=4).fit(X, Y).predict(X))


def test_callback_returning_a_nonzero_integer_does_not_stop_the_fit():
    model = make_boosting_regressor().fit(X, Y, callbacks=[lambda state: io.StringIO().write(str(state))])
    assert model.n_estimators_ == 10


def test_progress_is_written_to_stderr_only_if_verbose(capsys):
    make_boosting_regressor().fit(X, Y)
    assert capsys.readouterr() == ("", "")
    make_boosting_regressor(verbose=True).fit(X, Y)
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert "10/10" in stderr
