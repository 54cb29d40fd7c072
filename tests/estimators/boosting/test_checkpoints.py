"""Test writing a checkpoint during a fit, and resuming from it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from boscage import GradientBoostingClassifier, GradientBoostingRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame({"shop": RNG.integers(60, size=600).astype(str), "size": RNG.normal(size=600)})
Y = np.round(X["shop"].astype(int) % 3 + X["size"] + RNG.normal(size=600)).to_numpy()


def make_interrupting_callback(number, is_refit=False):
    """Return a callback that raises `KeyboardInterrupt` after iteration `number` of one stage."""

    def raise_interrupt(state):
        if (state.number, state.is_refit) == (number, is_refit):
            raise KeyboardInterrupt

    return raise_interrupt


def save_and_read_bytes(model, directory):
    model.save(directory / "model")
    return (directory / "model").read_bytes()


def get_iteration_ids(states):
    return [(state.number, state.is_refit) for state in states]


@pytest.mark.parametrize(
    ("model", "y", "fit_arguments"),
    [
        (GradientBoostingRegressor(subsample=0.7), Y, {}),
        (GradientBoostingClassifier(), np.clip(Y, 0, 2), {}),
        (GradientBoostingRegressor(loss="absolute_error", line_search=True, n_estimators=30), Y, {}),
        (GradientBoostingRegressor(loss="huber"), Y, {"eval_set": (X[:99], Y[:99] + 1)}),
        (GradientBoostingRegressor(loss=lambda y, scores: scores - y, refit=False), Y, {}),
    ],
)
def test_resumed_fit_equals_uninterrupted_fit_and_repeats_no_iteration(tmp_path, model, y, fit_arguments):
    model = clone(model).set_params(random_state=3)
    expected_states = []
    reference = clone(model).fit(X, y, **fit_arguments, callbacks=[expected_states.append])

    path = tmp_path / "checkpoint"
    states = []
    for last_state in expected_states[1], expected_states[4], expected_states[-2]:
        callbacks = [states.append, make_interrupting_callback(last_state.number, last_state.is_refit)]
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y, **fit_arguments, checkpoint=path, callbacks=callbacks)
    model.fit(X, y, **fit_arguments, checkpoint=path, callbacks=[states.append])

    assert get_iteration_ids(states) == get_iteration_ids(expected_states)
    assert np.array_equal(model.predict(X), reference.predict(X))
    if not callable(model.loss):
        assert save_and_read_bytes(model, tmp_path) == save_and_read_bytes(reference, tmp_path)


def test_fit_without_random_state_resumes_with_the_checkpoint_seed(tmp_path):
    path = tmp_path / "checkpoint"
    model = GradientBoostingRegressor(n_estimators=20)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, checkpoint=path, callbacks=[make_interrupting_callback(7)])
    model.fit(X, Y, checkpoint=path)
    reference = clone(model).set_params(random_state=model.seed_).fit(X, Y)
    assert np.array_equal(model.predict(X), reference.predict(X))


def test_checkpoint_is_written_during_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("boscage.estimators.boosting.checkpoint_writer._SECONDS_BETWEEN_SEGMENTS", 0)
    path = tmp_path / "checkpoint"
    exists_by_iteration = []
    model = GradientBoostingRegressor(n_estimators=3)
    model.fit(X, Y, checkpoint=path, callbacks=[lambda _: exists_by_iteration.append(path.exists())])
    assert exists_by_iteration == [False, True, True]  # an iteration is recorded after its callbacks have run


@pytest.mark.parametrize(
    ("changed_parameters", "changed_arguments"),
    [
        ({"max_depth": 2}, {}),
        ({"random_state": 1}, {}),
        ({"loss": "huber"}, {}),
        ({}, {"y": Y[::-1]}),
        ({}, {"X": X.assign(size=X["size"].to_numpy()[::-1])}),
        ({}, {"sample_weight": np.arange(600) % 2 + 1}),
    ],
)
def test_checkpoint_of_a_different_fit_is_rejected_and_preserved(tmp_path, changed_parameters, changed_arguments):
    path = tmp_path / "checkpoint"
    model = GradientBoostingRegressor(n_estimators=5, random_state=0).fit(X, Y, checkpoint=path)
    original_bytes = path.read_bytes()
    fit_arguments = {"X": X, "y": Y} | changed_arguments
    with pytest.raises(ValueError, match="is of other rows, other settings"):
        model.set_params(**changed_parameters).fit(**fit_arguments, checkpoint=path)
    assert path.read_bytes() == original_bytes


def test_checkpoint_does_not_overwrite_a_model_file(tmp_path):
    model = GradientBoostingRegressor(n_estimators=2).fit(X, Y)
    original_bytes = save_and_read_bytes(model, tmp_path)
    with pytest.raises(ValueError, match="is a model, not a checkpoint"):
        model.fit(X, Y, checkpoint=tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == original_bytes
