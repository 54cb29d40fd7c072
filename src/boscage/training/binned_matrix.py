"""Store the training rows as bin indices, one byte per value.

A feature is stored as a *dense* column of bytes, in *sparse* form, or both. The sparse form suits features whose rows
nearly all fall in one *default bin*, such as one-hot columns or word counts: it keeps only the rows in other bins, as
*entries*.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse

from boscage.data.table import DenseTable, SparseTable, Table, read_column
from boscage.jit.decorators import inline, kernel, task
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import select_value
from boscage.jit.structs import Bools, Bytes, Bytes2D, Floats, Floats2D, Indices, Int32s, Ints, Ints2D, Struct
from boscage.numerics.algorithms import find_lower_bound
from boscage.numerics.bin_lookup import MISSING_BIN_INDEX, BinLookupTable, build_bin_lookup_table, find_bins
from boscage.parallel.collective import allgather_values, allreduce_sum
from boscage.parallel.thread_pool import ThreadPool
from boscage.training.bin_mapper import BinMapper
from boscage.utils.offsets import ceil_divide, compute_offsets

_BLOCK_ROWS = 256  # rows binned at once: their values stay in the CPU cache from one column to the next
_ROWS_PER_TASK = 4 * _BLOCK_ROWS
_FEATURES_PER_TASK = 64
_MAX_ELEMENTS_PER_JOB = 2**25  # control returns to Python between jobs, so that it can handle Ctrl-C
_MIN_ROWS_FOR_LOOKUP_TABLE = 4096  # with fewer rows, building the table costs more than it saves
_DEFAULT_BIN_SAMPLE_ROWS = 512
_BINARY_SEARCH_COST = 16  # in steps of a linear merge

# The costs of building a histogram from the sparse form, relative to one dense value.
_SPARSE_ENTRY_COST = 2
_SPARSE_ROW_COST = 16
# A feature is eligible for the sparse form below these fractions of rows outside its default bin.
_MAX_SPARSE_DENSITY = 0.2
_MAX_BINARY_SPARSE_DENSITY = 0.5


class BinnedMatrix(Struct):
    """The bin of every training row in every feature."""

    n_rows: int
    bin_mapper: BinMapper
    dense_columns: Bytes2D  # shape (dense features, n_rows)
    dense_column_indices: Ints  # by feature: its index in `dense_columns`, or -1
    default_bins: Ints
    is_sparse: Bools
    entry_offsets: Ints  # by feature, into `entry_rows` and `entry_bins`
    entry_rows: Indices  # ascending within a feature
    entry_bins: Bytes


def bin_tables(tables: Sequence[Table], bin_mapper: BinMapper, thread_pool: ThreadPool) -> BinnedMatrix:
    """Bin the concatenated rows of `tables`, and choose the storage format of each feature."""
    n_rows = sum(table.n_rows for table in tables)
    dense_tables = [table for table in tables if isinstance(table, DenseTable)]
    if len(dense_tables) == len(tables):
        dense_columns = _bin_dense_tables(dense_tables, n_rows, bin_mapper, thread_pool)
        dense_column_indices = np.arange(len(dense_columns))
        default_bins, densities = _estimate_default_bins(dense_columns)
        is_sparse = _select_sparse_features(densities, bin_mapper)

        rows_by_feature = [
            np.flatnonzero(dense_columns[feature] != default_bins[feature]) for feature in np.flatnonzero(is_sparse)
        ]
        entry_counts = np.zeros(len(dense_columns), np.int64)
        entry_counts[is_sparse] = [len(rows) for rows in rows_by_feature]
        entry_rows = np.concatenate([np.empty(0, np.intp), *rows_by_feature])
        entry_bins = dense_columns[dense_column_indices.repeat(entry_counts), entry_rows]
    else:
        default_bins, entry_counts, entry_rows, entry_bins = _bin_sparse_tables(tables, bin_mapper)
        is_sparse = _select_sparse_features(allreduce_sum(entry_counts) / allreduce_sum(n_rows), bin_mapper)
        is_dense = bin_mapper.is_non_constant & ~is_sparse

        dense_column_indices = np.where(is_dense, np.cumsum(is_dense) - 1, -1)
        dense_columns = np.repeat(default_bins[is_dense, None].astype(np.uint8), n_rows, axis=1)
        entry_mask = is_dense.repeat(entry_counts)
        entry_columns = dense_column_indices[is_dense].repeat(entry_counts[is_dense])
        dense_columns[entry_columns, entry_rows[entry_mask]] = entry_bins[entry_mask]
        del entry_columns  # one word per entry

        entry_mask = is_sparse.repeat(entry_counts)
        entry_rows = entry_rows[entry_mask]
        entry_bins = entry_bins[entry_mask]
        entry_counts = np.where(is_sparse, entry_counts, 0)
    return BinnedMatrix(
        n_rows=n_rows,
        bin_mapper=bin_mapper,
        dense_columns=dense_columns,
        dense_column_indices=dense_column_indices,
        default_bins=default_bins,
        is_sparse=is_sparse,
        entry_offsets=compute_offsets(entry_counts),
        entry_rows=entry_rows.astype(np.uint32),
        entry_bins=entry_bins,
    )


def _estimate_default_bins(columns: Bytes2D) -> tuple[Ints, Floats]:
    """Return each column's median bin and the fraction of rows outside it.

    Both are estimated from a sample, which suffices because they affect only speed.
    """
    row_step = 1 + allreduce_sum(columns.shape[1]) // _DEFAULT_BIN_SAMPLE_ROWS
    sample = np.hstack(allgather_values(columns[:, ::row_step]))
    sample.sort(axis=1, kind="stable")
    median_bins = sample[:, sample.shape[1] // 2]
    return median_bins.astype(np.int64), (sample != median_bins[:, None]).mean(axis=1)


def _select_sparse_features(densities: Floats, bin_mapper: BinMapper) -> Bools:
    """Return a mask of the features to store in sparse form, from their fractions of rows outside the default bin.

    No feature is sparse unless the total saving per row exceeds `_SPARSE_ROW_COST`. Binary features are eligible even
    if they save little: one-hot columns give every row the same number of entries, so the loop branch is predictable.
    """
    is_binary = bin_mapper.bin_counts == 3  # two values, and the bin for missing values
    max_densities = np.where(is_binary, _MAX_BINARY_SPARSE_DENSITY, _MAX_SPARSE_DENSITY)
    is_eligible = bin_mapper.is_non_constant & (densities < max_densities)
    saving_per_row = (1 - _SPARSE_ENTRY_COST * densities[is_eligible]).sum()
    return is_eligible & (saving_per_row > _SPARSE_ROW_COST)


class _DenseBinningJob(Struct):
    """A range of rows of one table to bin. Each task covers one group of features for `_ROWS_PER_TASK` rows."""

    bin_mapper: BinMapper
    lookup_table: BinLookupTable  # empty below `_MIN_ROWS_FOR_LOOKUP_TABLE` rows
    layout: Ints2D  # the table's `DenseTable.layout`
    start_row: int  # within the table
    stop_row: int
    table_offset: int  # the index of the table's first row among the rows of all tables
    feature_group_count: int
    columns: Bytes2D  # the output
    value_scratch: Floats2D  # `_BLOCK_ROWS` values for each thread
    bin_scratch: Int32s  # `_BLOCK_ROWS` bins for each thread


def _bin_dense_tables(
    tables: Sequence[DenseTable], n_rows: int, bin_mapper: BinMapper, thread_pool: ThreadPool
) -> Bytes2D:
    """Return the bins of the concatenated rows of `tables`, with shape (features, n_rows)."""
    n_columns = tables[0].n_columns
    columns = np.empty((n_columns, n_rows), np.uint8)
    if n_rows >= _MIN_ROWS_FOR_LOOKUP_TABLE:
        binning_task = _bin_rows_by_lookup
        lookup_table = build_bin_lookup_table(
            n_columns, np.arange(n_columns), bin_mapper.threshold_offsets, bin_mapper.thresholds
        )
    else:
        binning_task = _bin_rows_by_search
        lookup_table = _get_empty_lookup_table()

    rows_per_job = _ROWS_PER_TASK * max(1, _MAX_ELEMENTS_PER_JOB // n_columns // _ROWS_PER_TASK)
    table_offset = 0
    for table in tables:
        for start_row in range(0, table.n_rows, rows_per_job):
            job = _DenseBinningJob(
                bin_mapper=bin_mapper,
                lookup_table=lookup_table,
                layout=table.layout,
                start_row=start_row,
                stop_row=min(table.n_rows, start_row + rows_per_job),
                table_offset=table_offset,
                feature_group_count=ceil_divide(n_columns, _FEATURES_PER_TASK),
                columns=columns,
                value_scratch=np.empty((thread_pool.thread_count, _BLOCK_ROWS)),
                bin_scratch=np.empty(thread_pool.thread_count * _BLOCK_ROWS, np.int32),
            )
            task_count = ceil_divide(job.stop_row - start_row, _ROWS_PER_TASK) * job.feature_group_count
            thread_pool.run(binning_task, job, task_count)
        table_offset += table.n_rows
    return columns


@cache
def _get_empty_lookup_table() -> BinLookupTable:
    return build_bin_lookup_table(0, np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0))


@task
def _bin_rows_by_lookup(job: _DenseBinningJob, task_index: int, thread: int) -> None:
    context = job.lookup_table, job.bin_mapper, job.bin_scratch[thread * _BLOCK_ROWS :]
    _bin_task_rows(job, task_index, thread, _bin_values_by_lookup, context)


@task
def _bin_rows_by_search(job: _DenseBinningJob, task_index: int, thread: int) -> None:
    _bin_task_rows(job, task_index, thread, _bin_values_by_search, job.bin_mapper)


@inline
def _bin_task_rows(job: _DenseBinningJob, task_index: int, thread: int, bin_values: Any, context: Any) -> None:
    """Bin the rows and features of one task. Numeric features go to `bin_values(context, feature, values, out)`."""
    bin_mapper = job.bin_mapper
    values = job.value_scratch[thread]
    start_row = job.start_row + task_index // job.feature_group_count * _ROWS_PER_TASK
    first_feature = task_index % job.feature_group_count * _FEATURES_PER_TASK
    for block_start in range(start_row, min(job.stop_row, start_row + _ROWS_PER_TASK), _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, job.stop_row - block_start)
        for feature in range(first_feature, min(first_feature + _FEATURES_PER_TASK, len(job.columns))):
            read_column(job.layout, feature, block_start, row_count, values, 0)
            out = job.columns[feature, job.table_offset + block_start :]
            missing_bin = bin_mapper.bin_counts[feature] - 1
            if bin_mapper.categorical[feature]:
                offsets = bin_mapper.category_offsets
                category_bins = bin_mapper.category_bins[offsets[feature] : offsets[feature + 1]]
                for row in range(row_count):
                    out[row] = missing_bin if np.isnan(values[row]) else category_bins[int(values[row])]
            else:
                bin_values(context, feature, values[:row_count], out)


@inline
def _bin_values_by_lookup(
    context: tuple[BinLookupTable, BinMapper, Int32s], feature: int, values: Floats, out: Bytes
) -> None:
    lookup_table, bin_mapper, bins = context
    find_bins(lookup_table, feature, values, len(values), bins)
    for row in range(len(values)):
        is_missing = bins[row] == MISSING_BIN_INDEX
        store_unchecked(out, row, select_value(is_missing, bin_mapper.bin_counts[feature] - 1, bins[row]))


@inline
def _bin_values_by_search(bin_mapper: BinMapper, feature: int, values: Floats, out: Bytes) -> None:
    thresholds = bin_mapper.thresholds[bin_mapper.threshold_offsets[feature] :]
    missing_bin = bin_mapper.bin_counts[feature] - 1  # also the number of thresholds
    for row in range(len(values)):
        is_missing = np.isnan(values[row])
        value_bin = find_lower_bound(thresholds, missing_bin - 1, values[row])
        store_unchecked(out, row, select_value(is_missing, missing_bin, value_bin))


def _bin_sparse_tables(tables: Sequence[Table], bin_mapper: BinMapper) -> tuple[Ints, Ints, Ints, Bytes]:
    """Return each feature's bin of zero and number of entries in other bins, then those entries' rows and bins."""
    matrices = [
        table.matrix
        if isinstance(table, SparseTable)
        else scipy.sparse.csr_array(table.gather_values(None, slice(None)).T)
        for table in tables
    ]
    matrix = (scipy.sparse.vstack(matrices, "csr", dtype=np.float64) if len(matrices) > 1 else matrices[0]).tocsc()
    n_features = matrix.shape[1]
    zero_bins = np.empty(n_features, np.uint8)
    entry_bins = np.empty(matrix.nnz, np.uint8)
    _bin_segments(bin_mapper, np.zeros(n_features), np.arange(n_features + 1), zero_bins)
    _bin_segments(bin_mapper, matrix.data, matrix.indptr.astype(np.int64), entry_bins)
    is_non_default = entry_bins != zero_bins.repeat(np.diff(matrix.indptr))
    entry_counts = np.diff(matrix.indptr - np.flatnonzero(~is_non_default).searchsorted(matrix.indptr))
    return zero_bins.astype(np.int64), entry_counts, matrix.indices[is_non_default], entry_bins[is_non_default]


@kernel
def _bin_segments(bin_mapper: BinMapper, values: Floats, offsets: Ints, out: Bytes) -> None:
    """Bin `values`, which hold one segment per feature."""
    for feature in range(len(offsets) - 1):
        segment = values[offsets[feature] : offsets[feature + 1]]
        _bin_values_by_search(bin_mapper, feature, segment, out[offsets[feature] :])


@inline
def gather_bins(matrix: BinnedMatrix, feature: int, rows: Indices, out: Bytes) -> None:
    """Write the bins of `feature` for `rows`, which must be ascending, to `out`."""
    if matrix.dense_column_indices[feature] >= 0:
        column = matrix.dense_columns[matrix.dense_column_indices[feature]]
        for index in range(len(rows)):
            out[index] = load_unchecked(column, rows[index])
        return
    default_bin = matrix.default_bins[feature]
    for index in range(len(rows)):
        out[index] = default_bin

    # Intersect the two sorted lists by a linear merge if their lengths are similar. Otherwise alternate binary
    # searches, whose number is proportional to the length of the shorter list.
    index = 0
    entry = matrix.entry_offsets[feature]
    stop = matrix.entry_offsets[feature + 1]
    uses_merge = max(len(rows), stop - entry) < _BINARY_SEARCH_COST * min(len(rows), stop - entry)
    while uses_merge and index < len(rows) and entry < stop:
        row = load_unchecked(rows, index)
        entry_row = load_unchecked(matrix.entry_rows, entry)
        row_bin = select_value(row == entry_row, load_unchecked(matrix.entry_bins, entry), default_bin)
        store_unchecked(out, index, row_bin)
        index += row <= entry_row
        entry += entry_row <= row
    while index < len(rows):
        entry += find_lower_bound(matrix.entry_rows[entry:], stop - entry, rows[index])
        if entry == stop:
            break
        index += find_lower_bound(rows[index:], len(rows) - index, matrix.entry_rows[entry])
        if index < len(rows) and rows[index] == matrix.entry_rows[entry]:
            out[index] = matrix.entry_bins[entry]
            index += 1
