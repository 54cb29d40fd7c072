"""The worker side of a distributed fit: allreduce between ranks, calls to the client, and jobs on other workers.

A *rank* is one long-running Dask task of the fit, on its own worker. Allreduce uses recursive doubling over Dask's RPC
connections: for each bit in turn, a rank exchanges its value with the rank whose index differs in that bit. Ranks
beyond the largest power of two send their value to a partner first, and receive the result last.

The client polls rank 0 for its calls. Every blocking wait ends when the task is cancelled, which is how a fit is
stopped and its memory freed.
"""

import asyncio
import copy
import operator
import pickle
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker, get_worker, secede

from boscage.distributed.dask_internals import (
    FutureCancelledError,
    add_rpc_handlers,
    get_task_state,
    get_worker_client,
    get_worker_thread_count,
    is_task_active,
    mark_for_serialization,
    start_worker_rpc,
)
from boscage.distributed.partitions import PartitionData
from boscage.distributed.warning_forwarding import call_and_record_warnings, replay_warnings
from boscage.parallel.collective import current_communicator
from boscage.parallel.worker_context import current_worker_context

ClientCall = tuple[str, tuple[Any, ...]]  # the name of a service of the client, and its arguments

MAX_RESTARTS = 3  # after consecutive worker losses with no progress between them
FINISH_SERVICE = "finish"  # the last call of a fit, with its result and its warnings
POLL_OPERATION = "boscage_poll"  # the RPC from the client to rank 0

_MESSAGE_OPERATION = "boscage_message"  # the RPC between ranks
_POLL_TIMEOUT_SECONDS = 0.2
_RETRY_DELAY_SECONDS = 0.02  # while the task that a request addresses has not started

_communicators_by_task_key: dict[str, "DaskCommunicator"] = {}


class WorkerLostError(Exception):
    """The worker of another rank is unreachable, or the fit was cancelled."""


class RankConfig(NamedTuple):
    """The arguments of one rank's task."""

    rank: int
    endpoints: list[tuple[str, str]]  # by rank: the worker's address and the task's key
    row_ranges: list[range] | None  # global indices of this rank's rows; None unless the fit is data-parallel
    pickled_function: bytes  # pickled, so that the scheduler need not import the modules that it uses


@dataclass
class _Payload:
    """A wrapper that Dask pickles as one object, sending its arrays without a copy. Dask would traverse a list."""

    value: Any


class DaskCommunicator:
    """One rank's implementation of the protocols in `parallel.collective` and `parallel.worker_context`.

    It must be created on the thread that runs the rank's task.
    """

    def __init__(self, config: RankConfig) -> None:
        self._config = config
        self._worker = get_worker()
        self.task_key = self._worker.get_current_task()
        self._task_state = get_task_state(self._worker, self.task_key)
        self.inboxes = [queue.Queue[Any]() for _ in config.endpoints]  # by the sender's rank
        self.client_calls = queue.Queue[ClientCall | None]()
        self.client_responses = queue.Queue[Any]()
        row_ranges = config.row_ranges or [range(0)]
        self.global_row_indices = np.concatenate(
            [np.arange(row_range.start, row_range.stop) for row_range in row_ranges]
        )
        self.wait_seconds = 0.0
        self.allreduce_count = 0
        self.allreduce_bytes = 0

    def allreduce(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """Allreduce `value` with `merge`. The lower rank's operand comes first, so all ranks get identical results."""
        start_time = time.perf_counter()
        self._raise_if_cancelled()
        self.allreduce_count += 1
        self.allreduce_bytes += getattr(value, "nbytes", 0)
        rank = self._config.rank
        rank_count = len(self._config.endpoints)
        step_count = rank_count.bit_length() - 1
        paired_count = 1 << step_count  # the largest power of two that is at most rank_count
        if rank >= paired_count:
            self._send_value(rank - paired_count, value)
            value = self._receive_value(rank - paired_count)
        else:
            extra_rank = rank + paired_count
            if extra_rank < rank_count:
                value = merge(value, self._receive_value(extra_rank))
            for step in range(step_count):
                partner_rank = rank ^ (1 << step)
                self._send_value(partner_rank, value)
                partner_value = self._receive_value(partner_rank)
                value = merge(value, partner_value) if rank < partner_rank else merge(partner_value, value)
            if extra_rank < rank_count:
                self._send_value(extra_rank, value)
        self.wait_seconds += time.perf_counter() - start_time
        return value

    def call_client(self, service: str, *arguments: Any) -> Any:
        """On rank 0, run `service` in the client and return its result. On other ranks, return None."""
        if self._config.rank != 0:
            return None
        self.client_calls.put((service, arguments))
        return self._wait_for_item(self.client_responses)

    def count_threads(self) -> int:
        """Return the total thread count of all workers."""
        return sum(get_worker_client(self._worker).nthreads().values())

    def map_on_workers(self, job: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Yield `job(item)` for each item, in order, with the items assigned round-robin to the workers' threads.

        Dask cannot recompute scattered data, so after a worker loss `job` and the remaining items are submitted again.
        """
        client = get_worker_client(self._worker)
        completed_count = 0
        loss_count = 0
        while completed_count < len(items):
            addresses = [address for address, thread_count in client.nthreads().items() for _ in range(thread_count)]
            futures = []
            try:
                futures += client.scatter([_Payload(job)], broadcast=True, hash=False)
                for index, item in enumerate(items[completed_count:]):
                    address = addresses[index % len(addresses)]
                    futures.append(
                        client.submit(_run_job, futures[0], item, workers=address, allow_other_workers=True, pure=False)
                    )
                for future in futures[1:]:
                    result, recorded_warnings = self._wait_for_result(future)
                    replay_warnings(recorded_warnings)
                    yield result
                    completed_count += 1
                    loss_count = 0
            except (FutureCancelledError, ConnectionError):
                loss_count += 1
                if loss_count > MAX_RESTARTS:
                    raise
            finally:
                client.cancel(futures)

    def close(self) -> None:
        """Unregister this rank and wake a pending poll of the client."""
        _communicators_by_task_key.pop(self.task_key, None)
        self.client_calls.put(None)

    def _send_value(self, destination_rank: int, value: Any) -> None:
        """Block until `destination_rank` has `value` in its inbox. The caller may then modify `value`."""
        address, task_key = self._config.endpoints[destination_rank]
        if address.startswith("inproc:"):  # this transport passes objects by reference
            value = copy.deepcopy(value)
        payload = mark_for_serialization(_Payload(value))
        message = {"task_key": task_key, "sender_rank": self._config.rank, "payload": payload}
        while True:
            future = start_worker_rpc(self._worker, address, _MESSAGE_OPERATION, **message)
            try:
                is_delivered = self._wait_for_result(future)
            except OSError as error:
                raise WorkerLostError(f"The worker at {address} is unreachable: {error}") from None
            finally:
                future.cancel()
            if is_delivered:
                return
            self._raise_if_cancelled()
            time.sleep(_RETRY_DELAY_SECONDS)

    def _receive_value(self, sender_rank: int) -> Any:
        return self._wait_for_item(self.inboxes[sender_rank])

    def _wait_for_item(self, items: queue.Queue[Any]) -> Any:
        """Return the next of `items`, checking for cancellation every `_POLL_TIMEOUT_SECONDS`."""
        while True:
            with suppress(queue.Empty):
                return items.get(timeout=_POLL_TIMEOUT_SECONDS)
            self._raise_if_cancelled()

    def _wait_for_result(self, future: Any) -> Any:
        """Return the result of a Dask or `concurrent.futures` future, checking for cancellation while it is pending."""
        completed_futures = queue.Queue[Any]()
        future.add_done_callback(completed_futures.put)
        return get_future_result(self._wait_for_item(completed_futures))

    def _raise_if_cancelled(self) -> None:
        if not is_task_active(self._worker, self._task_state):
            raise WorkerLostError(f"The task of rank {self._config.rank} was cancelled, or its worker is closing.")


def get_future_result(future: Any) -> Any:
    """Return the result of `future` or raise its error.

    Dask's `Future.result` returns None for an error that is not an `Exception`, such as a panic in Polars.
    """
    error = future.exception()
    if error is not None:
        raise error
    return future.result()


def run_rank(config: RankConfig, *tables: list[PartitionData]) -> None:
    """Run one rank of a fit, as a Dask task.

    Rank 0 sends its result to the client instead of returning it, since Dask could not recompute a lost result.
    """
    secede()  # otherwise two fits could deadlock, each holding a thread that the other needs
    worker = get_worker()
    communicator = DaskCommunicator(config)
    _communicators_by_task_key[communicator.task_key] = communicator
    context_token = current_worker_context.set(communicator)
    communicator_token = current_communicator.set(None if config.row_ranges is None else communicator)
    try:
        function = pickle.loads(config.pickled_function)
        result, recorded_warnings = call_and_record_warnings(function, get_worker_thread_count(worker), *tables)
        event = {
            "rank": config.rank,
            "round_trips": communicator.allreduce_count,
            "bytes": communicator.allreduce_bytes,
        }
        worker.log_event("boscage", event)
        communicator.call_client(FINISH_SERVICE, result, communicator.allreduce(recorded_warnings, operator.add))
    finally:
        current_worker_context.reset(context_token)
        current_communicator.reset(communicator_token)
        communicator.close()


def register_rpc_handlers(dask_worker: Worker) -> None:
    """Add the fit's RPC operations to a worker. `Client.run` passes the worker by this parameter name."""
    add_rpc_handlers(dask_worker, {_MESSAGE_OPERATION: _handle_message, POLL_OPERATION: _handle_poll})


async def _handle_poll(task_key: str, responses: list[Any]) -> Any:
    """Deliver the client's response to the previous call, if any, and return the next call or None on timeout."""
    communicator = _communicators_by_task_key.get(task_key)
    if communicator is None:
        await asyncio.sleep(_RETRY_DELAY_SECONDS)
        return None
    for response in responses:
        communicator.client_responses.put(response)
    with suppress(queue.Empty):
        if call := await asyncio.to_thread(communicator.client_calls.get, timeout=_POLL_TIMEOUT_SECONDS):
            return {"payload": mark_for_serialization(_Payload(call))}
    return None


def _handle_message(task_key: str, sender_rank: int, payload: _Payload) -> bool:
    """Put a value in the inbox of the task `task_key`. Return False if that task is not running."""
    communicator = _communicators_by_task_key.get(task_key)
    if communicator is None:
        return False
    communicator.inboxes[sender_rank].put(payload.value)
    return True


def _run_job(job: _Payload, item: Any) -> Any:
    return call_and_record_warnings(job.value, item)
