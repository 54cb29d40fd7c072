"""Implement `--scheduler`: connect to a Dask cluster and map functions over the fragments of a Parquet table."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# These precede Dask's imports, because importing boscage.distributed names the extra to install if Dask is absent.
from boscage.distributed.coordinator import RestartLimitError
from boscage.distributed.dask_internals import LARGE_GRAPH_WARNING, CommClosedError, FutureCancelledError
from boscage.distributed.partitions import wait_for_workers
from boscage.io import TableReader

# isort: split
import dask
from distributed import Client, Future, KilledWorker

Fragment = tuple[range, TableReader]  # global row indices, and a reader of those rows

_FRAGMENT_ELEMENT_COUNT = 2**23  # rows times columns
_CONNECT_TIMEOUT_SECONDS = 10
_PENDING_TASKS_PER_THREAD = 2


def split_into_fragments(reader: TableReader) -> list[Fragment]:
    """Split a Parquet table into fragments. They do not depend on the cluster, so neither does any result."""
    if not reader.is_parquet or not (reader.path.is_dir() or reader.path.is_file()):
        raise ValueError(f"--scheduler needs a Parquet file or a directory of them, which {reader.path} is not.")
    return reader.split_into_partitions(_FRAGMENT_ELEMENT_COUNT)


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Client]:
    """Yield a client of the scheduler at `address`, and convert cluster failures in the block to ValueError."""
    try:
        # For an empty address Dask would start a local cluster, so pass an invalid one instead.
        client = Client(address or "?://", timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError):
        raise ValueError(
            f"No scheduler answers at {address!r}. Give --scheduler the address that `dask scheduler` prints, "
            "such as tcp://10.0.0.1:8786."
        ) from None
    with client, warnings.catch_warnings():
        # The model is embedded in the task graph on purpose: scattered data is lost with its worker.
        warnings.filterwarnings("ignore", LARGE_GRAPH_WARNING)
        try:
            yield client
        except RestartLimitError as error:
            raise ValueError(str(error)) from error
        except KilledWorker as error:
            raise ValueError("Several workers crashed on the same partition. Give them more memory.") from error
        except (FutureCancelledError, CommClosedError) as error:
            raise ValueError(f"The connection to the scheduler at {address} was lost.") from error


def map_in_order(client: Client, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yield `function(item)` for each item, in order, computed on the workers.

    `function` is sent once. The workers run at most `_PENDING_TASKS_PER_THREAD` tasks per thread ahead of the caller.
    """
    # The list makes the function a data value of the graph, which all tasks share.
    wrapped_function = client.compute(dask.delayed([function], traverse=False, pure=False))
    pending_futures = deque[Future]()
    for item in items:
        pending_futures.append(client.submit(_call_wrapped_function, wrapped_function, item, pure=False))
        thread_count = sum(wait_for_workers(client).values())
        if len(pending_futures) > _PENDING_TASKS_PER_THREAD * thread_count:
            yield pending_futures.popleft().result()
    while pending_futures:
        yield pending_futures.popleft().result()


def _call_wrapped_function(wrapped_function: list[Callable[[Any], Any]], item: Any) -> Any:
    return wrapped_function[0](item)
