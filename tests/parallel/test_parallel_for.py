"""Test the ordering, error handling and cancellation of `map_in_parallel`."""

import signal
import threading
import time
from contextvars import ContextVar

import pytest

from boscage.parallel import parallel_for
from boscage.parallel.parallel_for import map_in_parallel

TIMEOUT_SECONDS = 30

in_both_modes = pytest.mark.parametrize("caller_participates", [False, True])


@in_both_modes
@pytest.mark.parametrize(("item_count", "thread_count"), [(0, 2), (1, 4), (20, 1), (20, 3)])
def test_results_are_ordered_and_thread_count_is_respected(caller_participates, item_count, thread_count):
    thread_ids = set()

    def compute_square(item):
        thread_ids.add(threading.get_ident())
        time.sleep(0.002 * (-item % 3))
        return item**2

    results = map_in_parallel(compute_square, range(item_count), thread_count, caller_participates=caller_participates)
    assert list(results) == [item**2 for item in range(item_count)]
    assert len(thread_ids) <= thread_count
    assert caller_participates or threading.get_ident() not in thread_ids


@in_both_modes
def test_earliest_failing_item_raises_and_later_items_do_not_start(caller_participates):
    second_has_failed = threading.Event()
    started_items = []

    def raise_error(item):
        started_items.append(item)
        if item == 0:
            assert second_has_failed.wait(TIMEOUT_SECONDS)
            time.sleep(0.02)
        second_has_failed.set()
        raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 0"):
        list(map_in_parallel(raise_error, range(10), 2, caller_participates=caller_participates))
    assert sorted(started_items) == [0, 1]


@pytest.mark.parametrize("cause", ["close", "interrupt"])
def test_running_item_is_cancelled_and_awaited(cause):
    is_running = threading.Event()
    is_cancelled = threading.Event()
    finished_items = []

    def wait_for_cancellation(item):
        if item:
            is_running.set()
            assert is_cancelled.wait(TIMEOUT_SECONDS)
            time.sleep(0.02)
        finished_items.append(item)

    results = map_in_parallel(
        wait_for_cancellation, range(10), 1, caller_participates=False, cancel_running=is_cancelled.set
    )
    next(results)
    assert is_running.wait(TIMEOUT_SECONDS)
    if cause == "close":
        results.close()
    elif hasattr(signal, "pthread_kill"):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
            next(results)
    else:
        with pytest.raises(KeyboardInterrupt):
            results.throw(KeyboardInterrupt)
    assert finished_items == [0, 1]


def test_new_threads_do_not_inherit_context_variables():
    variable = ContextVar("variable", default="default")
    variable.set("caller")
    assert list(map_in_parallel(lambda _: variable.get(), range(2), 2, caller_participates=False)) == ["default"] * 2


@in_both_modes
def test_caller_runs_all_items_if_no_thread_can_start(monkeypatch, caller_participates):
    def raise_error(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(parallel_for, "start_new_thread", raise_error)
    monkeypatch.setattr(threading.Thread, "start", raise_error)
    assert list(map_in_parallel(abs, [-1, -2, -3], 2, caller_participates=caller_participates)) == [1, 2, 3]
