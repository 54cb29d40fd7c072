"""Fit the mapping from each feature's values to its bins.

Bin b of a numeric feature holds the values in (threshold b - 1, threshold b]; the last threshold is infinity. A
categorical feature has one bin for each of its most frequent categories, then an *overflow bin* for all other
categories. The last bin of every feature holds missing values, so with at most 255 other bins an index fits in a byte.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from boscage.data.table import DenseTable, SparseTable, Table
from boscage.jit.structs import Bools, Bytes, Floats, Ints, Struct
from boscage.numerics.row_sampling import sample_rows
from boscage.parallel.collective import (
    allgather_values,
    allreduce_max,
    allreduce_sum,
    get_global_row_indices,
    is_distributed,
)
from boscage.parallel.parallel_for import map_in_parallel
from boscage.training.bin_thresholds import BinLimit, BinThresholds, compute_bin_thresholds
from boscage.utils.offsets import ceil_divide, compute_offsets, compute_segment_ids

MAX_BINS = 255
SAMPLE_ROWS = 2**16  # about 250 rows per bin
_MAX_ELEMENTS_PER_COPY = 2**18
_MIN_ELEMENTS_FOR_THREADS = 2**16
_ENTRIES_PER_SORT = 2**16  # small enough to fit in the CPU cache

_ThresholdJob = Callable[[], list[BinThresholds]]  # computes the thresholds of a range of columns


class BinMapper(Struct):
    """The bins of all features: thresholds for the numeric ones, and a code-to-bin table for the categorical ones."""

    categorical: Bools
    is_non_constant: Bools  # whether any two rows differ in the feature
    bin_counts: Ints  # including the bin for missing values
    threshold_offsets: Ints  # by feature, into `thresholds`
    thresholds: Floats
    category_offsets: Ints  # by feature, into `category_bins`
    category_bins: Bytes  # by category code, including the code for unseen categories


def fit_bin_mapper(
    table: Table, category_counts: Ints, weights: Floats | None, limit: BinLimit, thread_count: int
) -> BinMapper:
    """Choose the bins of every feature from a sample of about `SAMPLE_ROWS` rows.

    `category_counts` holds the number of categories of each categorical feature, and -1 for a numeric one.
    """
    sample = sample_rows(table.n_rows, weights, SAMPLE_ROWS)
    bin_mapper = _fit_on_sample(table, sample, category_counts, weights, limit, thread_count)
    if allreduce_sum(table.n_rows - len(sample)) == 0 or bin_mapper.is_non_constant.all():
        return bin_mapper

    # A rare value can be absent from the sample and still have enough rows for a leaf, so refit with those rows.
    is_extra_row = _find_differing_rows(table, sample, ~bin_mapper.is_non_constant)
    if weights is not None:
        is_extra_row &= weights > 0
    is_extra_row[sample] = False
    if not allreduce_max(is_extra_row.any()):
        return bin_mapper
    extended_sample = np.union1d(sample, np.flatnonzero(is_extra_row))
    return _fit_on_sample(table, extended_sample, category_counts, weights, limit, thread_count)


def _find_differing_rows(table: Table, sample: Ints, feature_mask: Bools) -> Bools:
    """Return a mask of the rows that differ from `sample` in any feature of `feature_mask`.

    Those features must be constant in the sample. For a sparse table, select the rows with an entry in any of them.
    """
    if isinstance(table, SparseTable):
        return np.diff(table.matrix[:, feature_mask].indptr) > 0
    differs = np.zeros(table.n_rows, bool)
    reference_row = np.hstack(allgather_values(table.gather_values(sample[:1], slice(None))))[:, 0]
    for feature in np.flatnonzero(feature_mask).tolist():
        column = table.get_column(feature)
        differs |= ~np.isnan(column) if np.isnan(reference_row[feature]) else column != reference_row[feature]
    return differs


def _allgather_sample(table: Table, sample: Ints, weights: Floats | None) -> tuple[Table, Ints, Floats | None]:
    """Return the table, row indices and weights of all workers' samples, sorted by global row index."""
    order = np.concatenate(allgather_values(get_global_row_indices()[sample])).argsort()
    weights = None if weights is None else np.concatenate(allgather_values(weights[sample]))[order]
    gathered: Table
    if isinstance(table, SparseTable):
        gathered = SparseTable.from_matrix(scipy.sparse.vstack(allgather_values(table.matrix[sample]), "csr")[order])
    else:
        columns = np.hstack(allgather_values(table.gather_values(sample, slice(None))))
        gathered = DenseTable.from_matrix(columns.T[order])
    return gathered, np.arange(len(order)), weights


def _fit_on_sample(
    table: Table, sample: Ints, category_counts: Ints, weights: Floats | None, limit: BinLimit, thread_count: int
) -> BinMapper:
    """Choose the bins from the rows `sample` of `table`, combined over all workers in a distributed fit."""
    if is_distributed():
        table, sample, weights = _allgather_sample(table, sample, weights)
    rows = sample if len(sample) < table.n_rows else None
    weights = None if weights is None else weights[sample]

    if isinstance(table, SparseTable):
        jobs = _create_sparse_jobs(table, rows, np.ones(len(sample)) if weights is None else weights, limit)
    else:
        jobs = _create_dense_jobs(table, rows, weights, limit, thread_count)
    if len(sample) * table.n_columns < _MIN_ELEMENTS_FOR_THREADS:
        thread_count = 1
    job_results = map_in_parallel(operator.call, jobs, thread_count, caller_participates=True)
    chunks = [chunk for job_result in job_results for chunk in job_result]
    is_non_constant, threshold_counts, thresholds = (np.concatenate(arrays) for arrays in zip(*chunks, strict=True))

    categorical = category_counts >= 0
    thresholds = thresholds[np.repeat(~categorical, threshold_counts)]
    threshold_counts[categorical] = 0
    bin_counts = threshold_counts + 1
    category_bins = [np.empty(0, np.uint8)]
    for feature in np.flatnonzero(categorical):
        assert isinstance(table, DenseTable)
        codes = table.gather_values(rows, slice(feature, feature + 1))[0]
        feature_bins = _assign_category_bins(codes, weights, category_counts[feature], limit.max_bins)
        category_bins.append(feature_bins)
        overflow_bin = int(feature_bins[-1])
        bin_counts[feature] = overflow_bin + 2  # the bin for missing values follows it
    return BinMapper(
        categorical=categorical,
        is_non_constant=is_non_constant,
        bin_counts=bin_counts,
        threshold_offsets=compute_offsets(threshold_counts),
        thresholds=thresholds,
        category_offsets=compute_offsets(category_counts + 1),
        category_bins=np.concatenate(category_bins),
    )


def _create_dense_jobs(
    table: DenseTable, rows: Ints | None, weights: Floats | None, limit: BinLimit, thread_count: int
) -> list[_ThresholdJob]:
    """Divide the columns into jobs that each copy at most `_MAX_ELEMENTS_PER_COPY` values, or one column."""
    n_rows = table.n_rows if rows is None else len(rows)
    columns_per_job = max(1, min(_MAX_ELEMENTS_PER_COPY // n_rows, ceil_divide(table.n_columns, thread_count)))

    def compute_job_thresholds(first_column: int) -> list[BinThresholds]:
        columns = table.gather_values(rows, slice(first_column, first_column + columns_per_job))
        chunk_count = min(len(columns), 1 + columns.size // SAMPLE_ROWS)  # keeps the temporary arrays small
        chunks = []
        for values in np.array_split(columns, chunk_count):
            sorted_weights = np.ones(values.shape) if weights is None else weights[values.argsort(axis=1)]
            values.sort(axis=1)
            offsets = np.arange(len(values) + 1) * n_rows
            sorted_values = values.astype(np.float64, copy=False).ravel()
            chunks.append(compute_bin_thresholds(sorted_values, sorted_weights.ravel(), offsets, limit))
        return chunks

    return [partial(compute_job_thresholds, start) for start in range(0, table.n_columns, columns_per_job)]


def _create_sparse_jobs(table: SparseTable, rows: Ints | None, weights: Floats, limit: BinLimit) -> list[_ThresholdJob]:
    """Divide the columns into jobs that each sort about `_ENTRIES_PER_SORT` entries."""
    matrix = (table.matrix if rows is None else table.matrix[rows]).tocsc()
    offsets = matrix.indptr + np.arange(table.n_columns + 1)  # each column gets one extra entry for its implicit zeros
    job_offsets = np.arange(0, offsets[-1], _ENTRIES_PER_SORT)
    first_columns = np.unique(offsets[:-1].searchsorted(job_offsets, "right") - 1).tolist()

    def compute_job_thresholds(start: int, stop: int) -> list[BinThresholds]:
        return [compute_bin_thresholds(*_sort_sparse_columns(matrix[:, start:stop], weights), limit)]

    return [partial(compute_job_thresholds, start, stop) for start, stop in pairwise([*first_columns, table.n_columns])]


def _sort_sparse_columns(matrix: scipy.sparse.csc_array, weights: Floats) -> tuple[Floats, Floats, Ints]:
    """Return each column's sorted values, their weights and the column offsets.

    A column's implicit zeros become one explicit zero that carries their total weight.
    """
    n_rows, n_columns = matrix.shape
    entry_columns = compute_segment_ids(matrix.indptr)
    entry_weights = weights[matrix.indices]
    zero_weights = weights.sum() - np.bincount(entry_columns, entry_weights, n_columns)
    columns_with_zeros = np.flatnonzero(np.diff(matrix.indptr) < n_rows)
    order = matrix.data.argsort()
    negative_count = np.count_nonzero(matrix.data < 0)

    def merge_by_value(entry_data: NDArray[Any], zero_data: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([entry_data[order[:negative_count]], zero_data, entry_data[order[negative_count:]]])

    values = merge_by_value(matrix.data, np.zeros(len(columns_with_zeros)))
    columns = merge_by_value(entry_columns, columns_with_zeros)
    # SciPy's CSR-to-CSC conversion is a stable counting sort by column, applied here to a matrix with a row per value.
    by_column = scipy.sparse.csr_array((values, columns, np.arange(len(values) + 1)), (len(values), n_columns)).tocsc()
    value_weights = merge_by_value(entry_weights, np.maximum(zero_weights[columns_with_zeros], weights.min()))
    return by_column.data, value_weights[by_column.indices], by_column.indptr.astype(np.int64)


def _assign_category_bins(
    codes: NDArray[np.floating], weights: Floats | None, category_count: int, max_bins: int
) -> Bytes:
    """Return the bin of each category code, followed by the bin of unseen categories, which is the overflow bin.

    Up to `max_bins - 1` categories with the largest positive total weight get dedicated bins, in order of code.
    """
    integer_codes = np.where(np.isnan(codes), category_count, codes).astype(np.intp)
    totals = np.bincount(integer_codes, weights, category_count + 1)[:category_count]
    frequent_codes = np.argsort(-totals, kind="stable")[: min(max_bins - 1, np.count_nonzero(totals))]
    bins = np.full(category_count + 1, len(frequent_codes), np.uint8)
    bins[np.sort(frequent_codes)] = np.arange(len(frequent_codes))
    return bins
