"""The interface to the cluster for a fit that runs on a worker, outside the client process."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol


class WorkerContext(Protocol):
    """The operations that a cluster provides to a fit on one of its workers."""

    def call_client(self, service: str, *arguments: Any) -> Any:
        """Call `service` in the client process. In a data-parallel fit only rank 0 does, and the others get None."""

    def count_threads(self) -> int:
        """Return the total number of threads of all workers."""

    def map_on_workers(self, job: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Map `job` over `items` on the workers, using one thread for each item."""


current_worker_context: ContextVar[WorkerContext | None] = ContextVar("worker_context", default=None)
