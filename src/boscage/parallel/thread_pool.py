"""A fork-join thread pool with work stealing, which runs compiled tasks without the GIL.

The calling thread divides the tasks of a job into one contiguous range for each thread, so that a thread accesses the
same data in consecutive jobs. Each thread claims tasks from its atomic counter, and then from those of the other
threads. The calling thread never waits for a worker thread that has not claimed a task.

Worker threads exist only inside a `with` block, so a forked process or a concurrent caller shares no state with them.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from numbers import Integral

import joblib
import numpy as np

from boscage.jit.decorators import TaskFunction, inline, kernel
from boscage.jit.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_swap,
    call_function_pointer,
    emit_spin_hint,
    get_struct_address,
    sleep_microseconds,
)
from boscage.jit.precompile import compile_kernel
from boscage.jit.structs import Ints, Struct, allocate_aligned_zeros
from boscage.parallel.collective import get_compute_seconds

_WINDOW_SECONDS = 0.06 if sys.platform == "win32" else 0.01  # Windows measures CPU time in ticks of 16 ms.
_MIN_CPU_UTILIZATION = 0.8
_MAX_BACKOFF_WINDOWS = 64
_BACKOFF_GROWTH = 3
_BACKOFF_DECAY = 0.7

# `ThreadPool.control_block` has one cache line for each thread, with these words. A last line counts the tasks that
# the worker threads have completed.
_REMAINING_TASKS, _STOP_INDEX, _TASK_ADDRESS, _STATE_ADDRESS, _SHUTDOWN = range(5)
_WORDS_PER_LINE = 8

_SPINS_BEFORE_SLEEP = 8000  # About 150 microseconds.
_SHORT_SLEEP_COUNT = 30
_SHORT_SLEEP_MICROSECONDS = 50
_LONG_SLEEP_MICROSECONDS = 1000


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the container's quota allow this process to use."""
    return _get_cached_core_count(os.getpid(), int(time.monotonic()))


@lru_cache(maxsize=1)
def _get_cached_core_count(process_id: int, current_second: int) -> int:
    """Cache the core count for up to a second, because reading the quota takes longer than a small prediction."""
    return int(joblib.cpu_count())


def resolve_thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count between 1 and the number of usable cores.

    None and negative values also respect NUMBA_NUM_THREADS, which joblib sets in its worker processes.
    """
    if n_jobs is None:
        limit = os.environ.get("NUMBA_NUM_THREADS", "")
        return min(count_usable_cores(), max(1, int(limit))) if limit.isdecimal() else count_usable_cores()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or a non-zero integer; got {n_jobs!r}.")
    if n_jobs > 0:
        return min(int(n_jobs), count_usable_cores())
    return max(1, resolve_thread_count(None) + 1 + int(n_jobs))


class AdaptiveThreadLimit:
    """A thread count that decreases while the machine is oversubscribed.

    A thread that is preempted during a task delays all others for a time slice, which is longer than most jobs. The
    calling thread then either sleeps or is itself waiting for a core, so its CPU time falls behind wall time. That
    lowers the count. Threads are added back after a backoff period, which grows with each reduction.
    """

    def __init__(self, max_thread_count: int) -> None:
        self._max_thread_count = max_thread_count
        self._thread_count = max_thread_count
        self._backoff_windows = 1.0
        self._next_increase_time = 0.0
        self._window_start_time = get_compute_seconds()
        self._window_start_cpu_time = time.thread_time()

    def update_thread_count(self) -> int:
        """Return the number of threads for the next job, adjusting it once in each measurement window."""
        now = get_compute_seconds()
        elapsed_seconds = now - self._window_start_time
        if elapsed_seconds >= _WINDOW_SECONDS:
            cpu_time = time.thread_time()
            self.record_cpu_utilization(now, (cpu_time - self._window_start_cpu_time) / elapsed_seconds)
            self._window_start_time = now
            self._window_start_cpu_time = cpu_time
        return self._thread_count

    def record_cpu_utilization(self, now: float, utilization: float) -> None:
        """Adjust the thread count to `utilization`, the calling thread's CPU time per second of the last window."""
        if utilization < _MIN_CPU_UTILIZATION and self._thread_count > 1:
            self._thread_count -= max(1, self._thread_count // 4)
            self._next_increase_time = now + self._backoff_windows * _WINDOW_SECONDS
            self._backoff_windows = min(_BACKOFF_GROWTH * self._backoff_windows, _MAX_BACKOFF_WINDOWS)
        elif self._thread_count == self._max_thread_count:
            self._backoff_windows = max(_BACKOFF_DECAY * self._backoff_windows, 1.0)
        elif now >= self._next_increase_time:
            self._thread_count += 1


class ThreadPool(Struct):
    """The shared state of a pool. Thread 0 is the calling thread."""

    thread_count: int
    active_thread_count: int  # The number of threads that are assigned tasks.
    control_block: Ints

    @cached_property
    def _thread_limit(self) -> AdaptiveThreadLimit:
        return AdaptiveThreadLimit(self.thread_count)

    def run(self, task: TaskFunction, state: Struct, task_count: int) -> None:
        """Call `task(state, index, thread)` for each index in `range(task_count)`, with `thread < thread_count`."""
        self.active_thread_count = self._thread_limit.update_thread_count()
        _dispatch_tasks(self, task.address, state.address, task_count)


def create_serial_pool() -> ThreadPool:
    """Return a pool that runs every task on the calling thread."""
    return _allocate_pool(1)


@contextmanager
def create_thread_pool(thread_count: int) -> Iterator[ThreadPool]:
    """Yield a pool of the calling thread and `thread_count - 1` worker threads, which are joined on exit."""
    pool = _allocate_pool(thread_count)
    workers = [
        threading.Thread(target=_run_worker_loop, args=(pool, thread), daemon=True) for thread in range(1, thread_count)
    ]
    if workers:
        compile_kernel(_run_worker_loop)
    try:
        for worker in workers:
            worker.start()
        yield pool
    finally:
        pool.control_block[_SHUTDOWN::_WORDS_PER_LINE] = 1
        for worker in workers:
            if worker.is_alive():
                worker.join()


def _allocate_pool(thread_count: int) -> ThreadPool:
    control_block = allocate_aligned_zeros(_WORDS_PER_LINE * (thread_count + 1), np.int64)
    return ThreadPool(thread_count=thread_count, active_thread_count=thread_count, control_block=control_block)


@inline
def run_tasks(pool: ThreadPool, task_address: int, state: Struct, task_count: int) -> None:
    """Run a job from compiled code, like `ThreadPool.run`."""
    _dispatch_tasks(pool, task_address, get_struct_address(state), task_count)


@kernel
def _dispatch_tasks(pool: ThreadPool, task_address: int, state_address: int, task_count: int) -> None:
    """Publish a range of tasks to each active thread, run tasks as thread 0, and wait until all are complete."""
    if task_count == 1 or pool.active_thread_count == 1:
        for index in range(task_count):
            call_function_pointer(task_address, state_address, index, 0)
        return
    control_block = pool.control_block
    completed_index = _WORDS_PER_LINE * pool.thread_count
    control_block[completed_index] = 0
    for thread in range(pool.active_thread_count - 1, -1, -1):
        start = task_count * thread // pool.active_thread_count
        stop = task_count * (thread + 1) // pool.active_thread_count
        line = _WORDS_PER_LINE * thread
        control_block[line + _STOP_INDEX] = stop
        control_block[line + _TASK_ADDRESS] = task_address
        control_block[line + _STATE_ADDRESS] = state_address
        atomic_swap(control_block, line + _REMAINING_TASKS, stop - start)
    worker_task_count = task_count - _drain_task_queues(pool, 0)
    spin_count = 0
    while atomic_load(control_block, completed_index) < worker_task_count:
        spin_count = _spin_or_sleep(spin_count)


@kernel
def _run_worker_loop(pool: ThreadPool, thread: int) -> None:
    """Run the tasks of each job that is published to `thread`, until the pool shuts down."""
    control_block = pool.control_block
    spin_count = 0
    while not atomic_load(control_block, _WORDS_PER_LINE * thread + _SHUTDOWN):
        if atomic_load(control_block, _WORDS_PER_LINE * thread + _REMAINING_TASKS) > 0:
            atomic_add(control_block, _WORDS_PER_LINE * pool.thread_count, _drain_task_queues(pool, thread))
            spin_count = 0
        spin_count = _spin_or_sleep(spin_count)


@inline
def _drain_task_queues(pool: ThreadPool, thread: int) -> int:
    """Run the tasks of `thread`, then steal those of the other threads, and return the number of tasks run."""
    control_block = pool.control_block
    completed_count = 0
    for offset in range(pool.thread_count):
        line = _WORDS_PER_LINE * ((thread + offset) % pool.thread_count)
        while atomic_load(control_block, line + _REMAINING_TASKS) > 0:
            remaining_count = atomic_add(control_block, line + _REMAINING_TASKS, -1)
            # The job cannot change until the claimed task is reported complete, so only now is it safe to read.
            if remaining_count > 0:
                call_function_pointer(
                    control_block[line + _TASK_ADDRESS],
                    control_block[line + _STATE_ADDRESS],
                    control_block[line + _STOP_INDEX] - remaining_count,
                    thread,
                )
                completed_count += 1
    return completed_count


@inline
def _spin_or_sleep(spin_count: int) -> int:
    """Wait for one iteration of a polling loop, backing off from spinning to sleeping, and return `spin_count + 1`."""
    if spin_count < _SPINS_BEFORE_SLEEP:
        emit_spin_hint()
    else:
        is_short_sleep = spin_count < _SPINS_BEFORE_SLEEP + _SHORT_SLEEP_COUNT
        sleep_microseconds(_SHORT_SLEEP_MICROSECONDS if is_short_sleep else _LONG_SLEEP_MICROSECONDS)
    return spin_count + 1


@inline
def acquire_spin_lock(locks: Ints, index: int) -> None:
    spin_count = 0
    while atomic_swap(locks, index, 1):
        spin_count = _spin_or_sleep(spin_count)


@inline
def release_spin_lock(locks: Ints, index: int) -> None:
    atomic_swap(locks, index, 0)
