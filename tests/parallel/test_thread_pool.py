"""Tests of the thread pool and of `n_jobs` resolution."""

import threading

import numpy as np
import pytest

from boscage.jit.decorators import task
from boscage.jit.intrinsics import atomic_add
from boscage.jit.structs import Ints, Struct
from boscage.parallel import thread_pool
from boscage.parallel.thread_pool import acquire_spin_lock, create_thread_pool, release_spin_lock, resolve_thread_count


class CallCounts(Struct):
    by_task: Ints
    by_thread: Ints
    locks: Ints
    total: int = 0


@task
def record_call(counts: CallCounts, index: int, thread: int) -> None:
    atomic_add(counts.by_task, index, 1)
    counts.by_thread[thread] += 1
    acquire_spin_lock(counts.locks, 0)
    counts.total += index
    release_spin_lock(counts.locks, 0)


@pytest.mark.parametrize("thread_count", range(1, 8))
def test_pool_runs_each_task_exactly_once(thread_count):
    with create_thread_pool(thread_count) as pool:
        for task_count in [0, 1, 2, 7, 20_000] * 10:
            by_task = np.zeros(task_count + 9, np.int64)
            by_thread = np.zeros(thread_count + 9, np.int64)
            counts = CallCounts(by_task=by_task, by_thread=by_thread, locks=np.zeros(1, np.int64))
            pool.run(record_call, counts, task_count)
            assert by_task.tolist() == [1] * task_count + [0] * 9
            assert by_thread[:thread_count].sum() == task_count
            assert counts.total == sum(range(task_count))


def test_worker_threads_are_joined_after_keyboard_interrupt():
    initial_threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), create_thread_pool(3):
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= initial_threads


@pytest.mark.parametrize(
    ("n_jobs", "limit", "expected"),
    [(None, "", 8), (None, "3", 3), (None, "99", 8), (5, "3", 5), (99, "", 8), (-1, "", 8), (-2, "3", 2), (-99, "", 1)],
)
def test_thread_count_respects_core_count_and_numba_num_threads(monkeypatch, n_jobs, limit, expected):
    monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: 8)
    monkeypatch.setenv("NUMBA_NUM_THREADS", limit)
    assert resolve_thread_count(n_jobs) == expected


@pytest.mark.parametrize("n_jobs", [0, 1.5, "2"])
def test_invalid_n_jobs_raises_value_error(n_jobs):
    with pytest.raises(ValueError, match="n_jobs"):
        resolve_thread_count(n_jobs)
