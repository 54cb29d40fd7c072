"""Every use of a private or undocumented interface of Dask. Any Dask release may change these without notice.

`tests/estimators/dask/test_dask_internals.py` exercises each of them, so run it first after upgrading Dask.

Dask's public APIs do not replace them. Its queues and variables pass each message through the scheduler, which is too
slow for the allreduce of every histogram. A `WorkerPlugin` cannot add an RPC operation except through
`Worker.handlers`, and its `transition` hook is itself declared subject to change without deprecation.
"""

import asyncio
import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any

from distributed import Client, Status, Worker
from distributed.client import FutureCancelledError as FutureCancelledError
from distributed.comm import CommClosedError as CommClosedError
from distributed.protocol import to_serialize

LARGE_GRAPH_WARNING = "Sending large graph"  # the start of the message, which has no category of its own


def add_rpc_handlers(worker: Worker, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Make `worker` serve each operation in `handlers` on its event loop. A handler may be a coroutine function."""
    worker.handlers.update(handlers)


def mark_for_serialization(value: Any) -> Any:
    """Wrap a value of an RPC message that msgpack cannot encode. The receiver gets `value` itself."""
    return to_serialize(value)


def start_worker_rpc(worker: Worker, address: str, operation: str, **arguments: Any) -> concurrent.futures.Future[Any]:
    """From a thread of `worker`, start `operation` on the worker at `address`, over a direct connection."""

    async def send_request() -> Any:
        return await getattr(worker.rpc(address), operation)(**arguments)

    return asyncio.run_coroutine_threadsafe(send_request(), worker.loop.asyncio_loop)


def call_worker_via_scheduler(client: Client, address: str, operation: str, **arguments: Any) -> Any:
    """Run `operation` on the worker at `address` and return its reply. Unlike `Client.run`, this is not logged."""
    return client.sync(client.scheduler.proxy, msg={"op": operation, **arguments}, worker=address)


def get_task_state(worker: Worker, task_key: str) -> Any:
    """Return the worker's live record of a task, for `is_task_active`."""
    return worker.state.tasks[task_key]


def is_task_active(worker: Worker, task_state: Any) -> bool:
    """Return False once the running task has been cancelled or `worker` is closing. Dask never interrupts a thread."""
    return task_state.state in ("executing", "long-running") and worker.status in (Status.running, Status.paused)


def get_worker_thread_count(worker: Worker) -> int:
    return worker.state.nthreads


def get_worker_client(worker: Worker) -> Client:
    """Return the client of `worker`. Unlike `get_client`, this also works on a thread that Dask did not start."""
    return worker.client


def get_memory_limits(client: Client) -> list[int | None]:
    """Return each worker's memory limit in bytes, which is 0 or None if it has no limit."""
    return [worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()]


def get_empty_frame(frame: Any) -> Any:
    """Return a pandas frame with the columns and dtypes of the Dask `frame` and no rows, without computing."""
    return frame._meta


def simplify_frame(frame: Any) -> Any:
    """Push column selections down to the source of the Dask `frame`. This may merge its partitions."""
    return frame.simplify()


def concatenate_frames(frames: list[Any]) -> Any:
    """Concatenate pandas frames or series. Unlike `pandas.concat`, this unites differing categories.

    Raise TypeError if the categories differ in dtype.
    """
    from dask.dataframe.dispatch import concat  # imports pandas

    return concat(frames, ignore_order=True)
