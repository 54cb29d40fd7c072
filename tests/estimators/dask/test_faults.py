"""Test distributed fits under lost workers, cancellation and invalid input."""

import gc
import os
import signal
import warnings

import dask.array
import numpy as np
import pytest
from distributed import Client
from sklearn.base import clone
from support.dask_cluster import start_cluster
from support.dask_data import make_numeric_regression, make_sorted_classification, save_to_bytes, to_dask
from support.worker_faults import PanicError, PanickingRidge, WorkerKillingRidge

from boscage import BaggingRegressor, GradientBoostingClassifier, GradientBoostingRegressor, RandomForestRegressor
from boscage.distributed import coordinator

FIXED_PARAMS = {"n_estimators": 8, "learning_rate": 0.3, "early_stopping": False, "random_state": 0}


def count_binned_matrices():
    """Count the live binned matrices in this process, which the threaded workers share."""
    from boscage.training.binned_matrix import BinnedMatrix

    gc.collect()
    return sum(type(instance) is BinnedMatrix for instance in gc.get_objects())


def test_boosting_result_is_unchanged_by_killed_workers(multiprocess_client, tmp_path):
    frame, labels = make_sorted_classification()
    model = GradientBoostingClassifier(random_state=0, learning_rate=0.4, n_folds=2, subsample=0.8)
    expected_iterations = []
    iterations = []
    pids = multiprocess_client.run(os.getpid).values()
    expected = save_to_bytes(clone(model).fit(frame, labels, callbacks=[expected_iterations.append]), tmp_path)

    def kill_worker(iteration):
        iterations.append(iteration)
        if iteration.number == 3:  # once in the search and once in the refit, so each of the first two workers dies
            os.kill(sorted(pids)[iteration.is_refit], signal.SIGKILL)

    model.fit(to_dask(frame, 600, 1200, 1800), to_dask(labels, 600, 1200, 1800), callbacks=[kill_worker])
    assert save_to_bytes(model, tmp_path) == expected
    assert iterations == expected_iterations


def test_members_are_refitted_after_worker_is_killed(multiprocess_client, tmp_path):
    multiprocess_client.wait_for_workers(2)
    X, y = make_numeric_regression(300)
    X = np.nan_to_num(X)
    model = BaggingRegressor(WorkerKillingRidge(tmp_path / "trigger"), 4, random_state=0, n_jobs=1)
    expected = clone(model).fit(X, y).predict(X)
    (tmp_path / "trigger").touch()
    assert np.array_equal(model.fit(to_dask(X, 100), to_dask(y, 100)).predict(X), expected)
    assert not (tmp_path / "trigger").exists()


@pytest.mark.parametrize(("is_picklable", "error_class"), [(True, PanicError), (False, Exception)])
def test_base_exception_on_worker_ends_fit(client, is_picklable, error_class):
    X, y = make_numeric_regression(100)
    with pytest.raises(error_class, match="out of bounds"):
        BaggingRegressor(PanickingRidge(is_picklable), 2).fit(to_dask(X, 50), y)


@pytest.mark.parametrize("segment_interval_seconds", [0, 1000])
def test_callback_stop_survives_worker_loss(client, monkeypatch, segment_interval_seconds):
    monkeypatch.setattr(
        "boscage.estimators.boosting.checkpoint_writer._SECONDS_BETWEEN_SEGMENTS", segment_interval_seconds
    )
    poll_rank = coordinator._poll_rank
    dropped_results = []

    def drop_first_result(*arguments):
        call = poll_rank(*arguments)
        if not dropped_results and call and call[0] == "finish":
            dropped_results.append(True)
            raise coordinator.WorkerLostError
        return call

    monkeypatch.setattr(coordinator, "_poll_rank", drop_first_result)
    X, y = make_numeric_regression(300)
    model = GradientBoostingRegressor(**FIXED_PARAMS).fit(
        to_dask(X, 100), y, callbacks=[lambda iteration: iteration.number == 3]
    )
    assert dropped_results
    assert model.n_estimators_ == 3


def test_fit_resumes_after_only_worker_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "_WORKER_RESTART_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("boscage.distributed.partitions._NO_WORKER_WARNING_DELAY_SECONDS", 0.1)
    X, y = make_numeric_regression(300)
    model = GradientBoostingRegressor(**FIXED_PARAMS)
    with start_cluster(n_workers=1, processes=False, protocol="tcp://") as cluster, Client(cluster):

        def retire_worker(iteration):
            if iteration.number == 3:
                cluster.scale(0)
                cluster.sync(cluster._correct_state)

        def add_worker_on_warning(message, *_):
            if "has no worker" in str(message):
                cluster.scale(1)

        with warnings.catch_warnings():
            warnings.showwarning = add_worker_on_warning
            model.fit(to_dask(X, 100), y, callbacks=[retire_worker])
    assert save_to_bytes(model, tmp_path) == save_to_bytes(clone(model).fit(X, y), tmp_path)


def raise_keyboard_interrupt(iteration):
    if iteration.number == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, ValueError])
def test_cancelled_or_failed_fit_frees_worker_memory(client, wait_until, error_class):
    X, y = make_numeric_regression()
    model = GradientBoostingRegressor(**FIXED_PARAMS)
    initial_count = count_binned_matrices()
    y[2500] = np.nan if error_class is ValueError else 0
    with pytest.raises(error_class, match="NaN" if error_class is ValueError else None) as exception_info:
        model.fit(to_dask(X, 1000, 2000), to_dask(y, 1000, 2000), callbacks=[raise_keyboard_interrupt])
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()))
    wait_until(lambda: count_binned_matrices() <= initial_count)
    assert exception_info.traceback
    assert not hasattr(model, "trees_")


def test_interrupted_cluster_fit_resumes_locally_from_checkpoint(client, tmp_path, monkeypatch):
    monkeypatch.setattr("boscage.estimators.boosting.checkpoint_writer._SECONDS_BETWEEN_SEGMENTS", 0)
    X, y = make_numeric_regression()
    model = GradientBoostingRegressor(**FIXED_PARAMS, subsample=0.7)
    iterations = []
    with pytest.raises(KeyboardInterrupt):
        model.fit(
            to_dask(X, 1000), to_dask(y, 1000), callbacks=[raise_keyboard_interrupt], checkpoint=tmp_path / "checkpoint"
        )
    model.fit(X, y, callbacks=[iterations.append], checkpoint=tmp_path / "checkpoint")
    assert iterations[0].number == 3
    assert save_to_bytes(model, tmp_path) == save_to_bytes(clone(model).fit(X, y), tmp_path)


@pytest.mark.parametrize("estimator_class", [GradientBoostingRegressor, RandomForestRegressor])
def test_invalid_input_raises_descriptive_error(client, estimator_class):
    X, y = make_numeric_regression(100)
    frame, _ = make_sorted_classification(100)
    with pytest.raises(ValueError, match="requires y"):
        estimator_class().fit(to_dask(X, 50), None)
    with pytest.raises(ValueError, match="0 rows"):
        estimator_class().fit(to_dask(X[:0]), to_dask(y[:0]))
    with pytest.raises(ValueError, match=r"must be 2-dimensional; got X\.ndim=1"):
        estimator_class().fit(to_dask(y, 50), to_dask(y, 50))
    with pytest.raises(ValueError, match=r"A partition of X has .* rows, but that of y has"):
        estimator_class().fit(to_dask(frame, 50), to_dask(frame["size"], 40))
    with pytest.raises(ValueError, match="max_depth"):
        estimator_class(max_depth=0).fit(to_dask(X, 50), to_dask(y, 50))


def test_missing_client_is_reported_without_computing_input(monkeypatch):
    def raise_no_client():
        raise ValueError

    monkeypatch.setattr("boscage.estimators.dask.fit.get_client", raise_no_client)
    with pytest.raises(ValueError, match=r"no distributed\.Client is active"):
        GradientBoostingRegressor().fit(dask.array.zeros((10**12, 3), chunks=(10**11, 3)), np.zeros(3))
