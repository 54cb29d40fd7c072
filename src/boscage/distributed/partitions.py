"""Align a Dask `X` with its row arguments (`y`, weights and so on), partition by partition.

A `PartitionData` maps argument names to one partition of `X` and the same rows of each row argument. A single task
builds it, so its values stay aligned even if it is lost and recomputed.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np
import scipy.sparse
from dask.sizeof import sizeof
from distributed import Client, Future

from boscage.data.frames import as_array
from boscage.data.indexing import count_rows
from boscage.distributed.dask_internals import concatenate_frames
from boscage.utils.warnings import warn_caller

PartitionData = dict[str, Any]

_NO_WORKER_WARNING_DELAY_SECONDS = 10


class Partition(NamedTuple):
    """The client's handle to a `PartitionData` in a worker's memory."""

    future: Future
    first_row: int  # the global index
    n_rows: int
    n_bytes: int

    @property
    def row_range(self) -> range:
        return range(self.first_row, self.first_row + self.n_rows)


def build_delayed_partitions(X: Any, row_arguments: dict[str, Any]) -> list[Any]:
    """Return one delayed `PartitionData` per partition of `X`. Any of the arguments may also be in memory."""
    if not dask.is_dask_collection(X):
        arguments = {name: _ensure_lazy(value) for name, value in ({"X": X} | row_arguments).items()}
        return [dask.delayed(_build_partition_data, pure=False)(**arguments)]
    if X.ndim != 2:
        raise ValueError(f"X must be 2-dimensional; got X.ndim={X.ndim}.")
    chunks_by_name = {"X": _to_delayed_chunks(X)}
    chunks_by_name |= {name: _align_chunks(values, name, X) for name, values in row_arguments.items()}
    return [
        dask.delayed(_build_partition_data, pure=False)(**dict(zip(chunks_by_name, chunks, strict=True)))
        for chunks in zip(*chunks_by_name.values(), strict=True)
    ]


@contextmanager
def persist_partitions(client: Client, X: Any, row_arguments: dict[str, Any]) -> Iterator[list[Partition]]:
    """Yield the non-empty partitions, and keep them in the workers' memory until the block ends."""
    data_futures = client.compute(build_delayed_partitions(X, row_arguments), optimize_graph=False)
    size_futures = client.map(_measure_partition, data_futures, pure=False)
    try:
        wait_for_workers(client)
        partitions = []
        first_row = 0
        for future, (n_rows, n_bytes) in zip(data_futures, client.gather(size_futures), strict=True):
            if n_rows:
                partitions.append(Partition(future, first_row, n_rows, n_bytes))
            first_row += n_rows
        if not partitions:
            raise ValueError("X has 0 rows, while a minimum of 1 is required.")
        yield partitions
    finally:
        client.cancel(data_futures + size_futures)  # a traceback may keep the futures alive


def wait_for_workers(client: Client) -> dict[str, int]:
    """Return each worker's thread count by address, once there is a worker.

    Like Dask, this has no timeout, but it warns after `_NO_WORKER_WARNING_DELAY_SECONDS`.
    """
    while not (thread_counts := client.nthreads()):
        try:
            client.wait_for_workers(1, _NO_WORKER_WARNING_DELAY_SECONDS)
        except TimeoutError:
            warn_caller("The cluster has no worker, so the work waits until one joins.")
            client.wait_for_workers(1)
    return thread_counts


def get_partition_lengths(collection: Any) -> tuple[float, ...]:
    """Return each partition's row count, or NaN where it is unknown without computing."""
    return collection.chunks[0] if isinstance(collection, dask.array.Array) else (np.nan,) * collection.npartitions


def concatenate_partitions(partitions: Sequence[PartitionData]) -> PartitionData:
    return {name: _concatenate_chunks([partition[name] for partition in partitions]) for name in partitions[0]}


def select_partition_rows(partition: PartitionData, rows: Any) -> PartitionData:
    """Index every value of `partition` by position, with a slice or an array of row indices."""
    return {name: _select_rows(chunk, rows) for name, chunk in partition.items()}


def _ensure_lazy(value: Any) -> Any:
    """Wrap an in-memory `value` as a single delayed object."""
    return value if dask.is_dask_collection(value) else dask.delayed(value, traverse=False, pure=False)


def _to_delayed_chunks(collection: Any) -> list[Any]:
    """Return one delayed object per row partition, each with all columns.

    The graph is not optimized, because `X` and `y` could be partitioned differently if each were optimized separately.
    """
    if not isinstance(collection, dask.array.Array):
        return collection.to_delayed(optimize_graph=False)
    if max(collection.numblocks[1:], default=1) > 1:
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return collection.to_delayed(optimize_graph=False).ravel().tolist()


def _align_chunks(values: Any, name: str, X: Any) -> list[Any]:
    """Return the row argument `values` as delayed chunks that match the partitions of `X`."""
    is_lazy = dask.is_dask_collection(values)
    value_lengths = get_partition_lengths(values) if is_lazy else ()
    expected_lengths = get_partition_lengths(X)
    # An unknown length (NaN) counts as a match here; `_build_partition_data` checks it.
    if len(value_lengths) == len(expected_lengths) and not np.any(
        np.abs(np.subtract(value_lengths, expected_lengths)) > 0
    ):
        return _to_delayed_chunks(values)
    if not is_lazy and not hasattr(values, "iloc"):
        values = as_array(values, name)
    offsets = _compute_partition_offsets(X)
    value_offsets = _compute_partition_offsets(values) if is_lazy else [0, len(values)]
    if offsets[-1] != value_offsets[-1]:
        raise ValueError(f"X has {offsets[-1]:,} rows, but {name} has {value_offsets[-1]:,}.")
    if not is_lazy:
        return [_ensure_lazy(_select_rows(values, slice(start, stop))) for start, stop in pairwise(offsets)]
    source_chunks = _to_delayed_chunks(values)
    aligned_chunks = []
    for start, stop in pairwise(offsets):
        chunk_start = min(bisect_right(value_offsets, start), len(source_chunks)) - 1
        chunk_stop = max(bisect_left(value_offsets, stop), chunk_start + 1)
        overlapping_rows = dask.delayed(_concatenate_chunks)(source_chunks[chunk_start:chunk_stop])
        rows = slice(start - value_offsets[chunk_start], stop - value_offsets[chunk_start])
        aligned_chunks.append(dask.delayed(_select_rows)(overlapping_rows, rows))
    return aligned_chunks


def _compute_partition_offsets(collection: Any) -> list[int]:
    """Return each partition's first row index, followed by the total row count.

    Unknown lengths are counted per delayed chunk, since Dask's own count may refer to merged partitions.
    """
    lengths = get_partition_lengths(collection)
    if np.isnan(lengths).any():
        lengths = dask.compute(*map(dask.delayed(count_rows), _to_delayed_chunks(collection)), optimize_graph=False)
    return list(accumulate(map(int, lengths), initial=0))


def _select_rows(chunk: Any, rows: Any) -> Any:
    return (chunk.iloc if hasattr(chunk, "iloc") else chunk)[rows]


def _build_partition_data(**chunks: Any) -> PartitionData:
    """Return `chunks`, after checking that each has as many rows as `chunks["X"]`."""
    for name, chunk in chunks.items():
        if count_rows(chunk) != count_rows(chunks["X"]):
            raise ValueError(
                f"A partition of X has {count_rows(chunks['X']):,} rows, but that of {name} has {count_rows(chunk):,}. "
                "Take both from the same Dask collection."
            )
    return chunks


def _measure_partition(partition: PartitionData) -> tuple[int, int]:
    """Return the row count and the size in bytes."""
    return count_rows(partition["X"]), sizeof(partition)


def _concatenate_chunks(chunks: list[Any]) -> Any:
    """Concatenate pandas objects, sparse matrices or arrays along the rows."""
    if len(chunks) == 1:
        return chunks[0]
    if hasattr(chunks[0], "iloc"):
        try:
            return concatenate_frames(chunks)
        except TypeError:  # the categories differ in dtype, as when a chunk has none
            return concatenate_frames(list(map(_cast_categories_to_object, chunks)))
    return scipy.sparse.vstack(chunks, "csr") if scipy.sparse.issparse(chunks[0]) else np.concatenate(chunks)


def _cast_categories_to_object(chunk: Any) -> Any:
    """Return a shallow copy of a pandas frame or series in which all categories have the dtype `object`."""
    frame = chunk.to_frame() if chunk.ndim == 1 else chunk.copy(deep=False)
    for index in np.flatnonzero([dtype.name == "category" for dtype in frame.dtypes]):
        column = frame.iloc[:, index].array
        frame.isetitem(index, column.rename_categories(column.categories.astype(object)))
    return frame.iloc[:, 0] if chunk.ndim == 1 else frame
