"""Test the overlapped scheduling of single-threaded members and tree fits."""

import sys
import threading

import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import boscage
from boscage.estimators.meta.executor import fit_overlapped, is_single_threaded


@pytest.mark.parametrize("core_count", [2, 3, 7])
def test_serial_and_tree_jobs_overlap_within_core_budget(core_count):
    lock = threading.Lock()
    overlap_observed = threading.Event()
    last_tree_job_started = threading.Event()
    running_jobs = {}
    used_core_counts = []
    switch_interval = sys.getswitchinterval()

    def run_job(job_index, job_core_count):
        assert sys.getswitchinterval() == switch_interval
        with lock:
            running_jobs[job_index] = job_core_count
            used_core_counts.append(sum(running_jobs.values()))
            if 0 in running_jobs and len(running_jobs) > 1:
                overlap_observed.set()
        assert overlap_observed.wait(30)
        if job_index == 7:
            last_tree_job_started.set()
        assert job_index != 1 or last_tree_job_started.wait(30)
        with lock:
            del running_jobs[job_index]
        return -job_index

    results = sorted(fit_overlapped(run_job, range(2), [range(2, 7), range(7, 8)], core_count))
    assert results == [(job_index, -job_index) for job_index in range(8)]
    assert 1 < max(used_core_counts) <= core_count
    assert sys.getswitchinterval() == switch_interval


@pytest.mark.parametrize("failing_index", [0, 1])
def test_exception_in_either_job_group_propagates(failing_index):
    barrier = threading.Barrier(2, timeout=30)

    def run_job(job_index, job_core_count):
        barrier.wait()
        return 1 / (job_index - failing_index)

    with pytest.raises(ZeroDivisionError):
        list(fit_overlapped(run_job, range(1), [range(1, 2)], 2))


def test_multithreaded_members_are_not_classified_as_single_threaded():
    assert is_single_threaded(make_pipeline(StandardScaler(), RandomForestRegressor()))
    for member in HistGradientBoostingRegressor(), RandomForestRegressor(n_jobs=-1), boscage.RandomForestRegressor():
        assert not is_single_threaded(make_pipeline(StandardScaler(), member))
    assert not is_single_threaded(GridSearchCV(Ridge(), {}, n_jobs=2))
