"""Collective operations among the workers of a data-parallel fit, each of which holds one shard of the rows.

Wherever the fit needs a statistic of all rows, every worker calls the same function of this module, in the same order,
and all receive the same result. Without a communicator, as in a local fit, each operation returns the local value.
"""

import operator
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Value = TypeVar("Value")


class Communicator(Protocol):
    """One worker's connection to the other workers of a data-parallel fit."""

    global_row_indices: NDArray[np.int64]  # The global indices of this worker's training rows, in ascending order.
    wait_seconds: float  # The total time spent blocked in `allreduce`.

    def allreduce(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """Reduce every worker's `value` with `merge`, and return the result on every worker."""


current_communicator: ContextVar[Communicator | None] = ContextVar("communicator", default=None)


def is_distributed() -> bool:
    return current_communicator.get() is not None


def get_compute_seconds() -> float:
    """Return a monotonic clock, in seconds, that excludes the time spent waiting for other workers."""
    communicator = current_communicator.get()
    return time.perf_counter() - (communicator.wait_seconds if communicator else 0.0)


def allreduce_value(value: Value, merge: Callable[[Value, Value], Value]) -> Value:
    """Reduce every worker's `value` with `merge`.

    `merge` must be associative, and must not modify an argument unless that argument is `value` itself.
    """
    communicator = current_communicator.get()
    return communicator.allreduce(value, merge) if communicator else value


def allreduce_sum(value: Value) -> Value:
    """Sum `value` over all workers. The sum must be exact, or the result would depend on how the rows are sharded."""
    return allreduce_value(value, operator.add)


def allreduce_max(value: Any) -> Any:
    return allreduce_value(value, np.maximum)


def allreduce_min(value: Any) -> Any:
    return allreduce_value(value, np.minimum)


def allgather_values(value: Value) -> list[Value]:
    """Return a list with every worker's `value`."""
    return allreduce_sum([value])


def get_global_row_indices(min_length: int = 0) -> NDArray[np.int64]:
    """Return the global indices of this worker's rows, padded with zeros to `min_length`.

    In a local fit the array is empty, which `rng.get_global_row_index` treats as the identity mapping.
    """
    communicator = current_communicator.get()
    if not communicator:
        return np.empty(0, np.int64)
    row_indices = communicator.global_row_indices
    return np.pad(row_indices, (0, max(min_length - len(row_indices), 0)))
