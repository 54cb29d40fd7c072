"""Run Python callables on threads that last for one call. Compiled tasks use `thread_pool` instead."""

from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

from boscage.parallel.thread_pool import resolve_thread_count
from boscage.utils.offsets import ceil_divide

Item = TypeVar("Item")
Result = TypeVar("Result")

# Costs are estimates in processor cycles.
_MIN_COST_PER_THREAD = 1_000_000  # Below this cost, starting a thread takes longer than the time that it saves.
_MAX_CHUNK_COST = 100_000_000  # This bounds the latency of Ctrl-C, which is handled between chunks.


def map_in_parallel(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    *,
    caller_participates: bool,
    cancel_running: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed on at most `thread_count` threads.

    With `caller_participates`, the calling thread is one of them, and never waits for another to start, which on a busy
    machine can take longer than all the items. It handles Ctrl-C only between items, so they must be short. Otherwise
    it only waits, and handles Ctrl-C at once. New threads inherit neither context variables nor thread-local settings.

    The exception of the earliest item that fails is raised. After an exception, Ctrl-C or `close()`, no further item
    starts, `cancel_running` is called to make the running ones return early, and those are awaited.
    """
    pending = deque(enumerate(items))
    item_count = len(pending)
    completed: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()

    def run_next_item(deferred_errors: type[BaseException]) -> bool:
        try:
            index, item = pending.popleft()
        except IndexError:
            return False
        try:
            completed.put((index, function(item), None))
        except deferred_errors as error:
            pending.clear()  # Every earlier item has already started.
            completed.put((index, None, error))
        return True

    def run_worker(busy_lock: Lock) -> None:
        with busy_lock:
            while run_next_item(BaseException):
                pass

    busy_locks = [Lock() for _ in range(min(thread_count, item_count) - int(caller_participates))]
    threads = []
    outcomes: dict[int, tuple[Any, BaseException | None]] = {}
    try:
        try:
            for busy_lock in busy_locks:
                if caller_participates:
                    start_new_thread(run_worker, (busy_lock,))  # `Thread.start` blocks until the thread runs.
                else:
                    thread = Thread(target=run_worker, args=(busy_lock,))
                    thread.start()
                    threads.append(thread)
        except RuntimeError:  # The operating system cannot start another thread.
            caller_participates = True
        for index in range(item_count):
            while index not in outcomes:
                if caller_participates and completed.empty():
                    run_next_item(Exception)
                completed_index, result, error = completed.get()
                outcomes[completed_index] = result, error
            result, error = outcomes.pop(index)
            if error is not None:
                raise error
            yield result
    except BaseException:
        pending.clear()
        if cancel_running:
            cancel_running()
        for busy_lock in busy_locks:
            with busy_lock:
                pass
        raise
    finally:
        for thread in threads:
            thread.join()


def run_row_chunks(
    process_rows: Callable[[int, int], None],
    row_count: int,
    row_cost: int,
    block_rows: int,
    max_chunk_rows: int,
    n_jobs: int | None,
) -> None:
    """Call `process_rows(start, stop)` on chunks that cover `range(row_count)`, using up to `n_jobs` threads.

    Chunks start at multiples of `block_rows`, and exceed `max_chunk_rows` by at most one block. They shrink toward the
    end, so that the threads finish at about the same time.
    """
    useful_thread_count = min(row_count * row_cost // _MIN_COST_PER_THREAD, ceil_divide(row_count, block_rows))
    if useful_thread_count <= 1 and row_count <= max_chunk_rows:
        process_rows(0, row_count)
        return
    thread_count = min(resolve_thread_count(n_jobs), max(useful_thread_count, 1))
    min_chunk_rows = _MIN_COST_PER_THREAD // (2 * row_cost) if thread_count > 1 else row_count
    max_chunk_rows = min(max_chunk_rows, _MAX_CHUNK_COST // row_cost)
    chunks = []
    start = 0
    while start < row_count:
        chunk_rows = min(max((row_count - start) // (2 * thread_count), min_chunk_rows), max_chunk_rows)
        stop = min(start + (chunk_rows // block_rows + 1) * block_rows, row_count)
        chunks.append((start, stop))
        start = stop
    list(map_in_parallel(lambda chunk: process_rows(*chunk), chunks, thread_count, caller_participates=True))
