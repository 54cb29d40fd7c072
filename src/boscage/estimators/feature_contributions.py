"""Select the largest contributions of each row, and pair them with the row's column values as Python objects."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from boscage.data.frames import FrameAdapter, open_record
from boscage.data.schema import EncodedTable, Schema, is_record, open_table
from boscage.data.table import SparseTable, Table
from boscage.data.values import FactorizedValues, read_array
from boscage.jit.structs import Floats2D, Ints, Ints2D

_MICROSECONDS_PER_SECOND = 1e6


class FeatureContribution(NamedTuple):
    """The SHAP value of one column for one row."""

    column: str | int  # the column's name, or its index if the columns have no names
    value: Any  # None if missing; a datetime is in UTC
    contribution: float


def select_largest_magnitudes(values: Floats2D, count: int) -> tuple[Ints2D, Floats2D]:
    """Return the indices and values of each row's `count` entries of largest magnitude. Ties go to the lower index."""
    magnitudes = np.abs(values)
    indices = np.empty((len(values), count), np.int64)
    for rank in range(count):
        indices[:, rank] = magnitudes.argmax(axis=1)
        np.put_along_axis(magnitudes, indices[:, rank, None], -1, axis=1)
    return indices, np.take_along_axis(values, indices, axis=1)


def build_feature_contributions(
    schema: Schema, X: Any, table: Table, columns: Ints2D, contributions: Floats2D, is_absent_entry_missing: bool
) -> list[list[FeatureContribution]]:
    """Return a list of the non-zero `contributions` of each row.

    `table` is `X` encoded by `schema`. `columns` holds the column index of each contribution, with shape (rows, count).
    `is_absent_entry_missing` makes an entry that a sparse matrix does not store a missing value instead of 0.
    """
    values = np.empty(columns.shape, object)
    if not isinstance(table, SparseTable):
        for column in np.unique(columns).tolist():
            rows, ranks = np.nonzero(columns == column)
            values[rows, ranks] = decode_column_values(schema, X, column, rows, table.get_column(column)[rows])
    elif columns.size:
        matrix = table.matrix
        coordinates = np.indices(columns.shape)[0].ravel(), columns.ravel()
        entries = matrix[coordinates]
        if is_absent_entry_missing:
            is_stored = csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), shape=matrix.shape)
            entries[~is_stored[coordinates]] = np.nan
        values.flat[:] = [None if math.isnan(entry) else entry for entry in entries.tolist()]
    names = columns if schema.names is None else np.array(schema.names, object)[columns]
    return [
        [
            FeatureContribution(name, value, contribution)
            for name, value, contribution in zip(*row, strict=True)
            if contribution
        ]
        for row in zip(names.tolist(), values.tolist(), contributions.tolist(), strict=True)
    ]


def decode_column_values(
    schema: Schema, X: Any, column_index: int, rows: Ints, encoded: NDArray[Any]
) -> NDArray[np.object_]:
    """Return the Python values of `encoded`, which holds `rows` of one encoded column of `X`. NaN becomes None."""
    column = schema.columns[column_index]
    is_present = encoded == encoded
    encoded = encoded[is_present]
    values = np.full(len(rows), None)
    if column.kind == "category":
        values[is_present] = np.array([*column.categories, None], object).take(encoded.astype(np.int64), mode="clip")
        if encoded.max(initial=0) >= len(column.categories) and not isinstance(X, EncodedTable):
            # A category that was not seen in `fit` is absent from the schema, so it has to be read from X.
            factorized = _read_factorized_column(schema, X, column_index)
            unseen_indices = np.flatnonzero(is_present)[encoded >= len(column.categories)]
            values[unseen_indices] = np.array(factorized.unique_values, object)[factorized.codes[rows[unseen_indices]]]
    elif column.kind in ("datetime", "duration"):
        dtype = "datetime64[us]" if column.kind == "datetime" else "timedelta64[us]"
        values[is_present] = np.round(encoded * _MICROSECONDS_PER_SECOND).astype(dtype)
    elif column.kind == "boolean" and np.isin(encoded, (0, 1)).all():
        values[is_present] = encoded == 1
    elif encoded.dtype == np.float32:
        # Convert through the shortest decimal string, so that float32's 0.1 does not become 0.10000000149011612.
        values[is_present] = encoded.astype(str).astype(np.float64)
    else:
        values[is_present] = encoded
    return values


def open_matched_input(schema: Schema, X: Any) -> tuple[Any, list[int] | None]:
    """Return `X` as a frame adapter or a matrix, and the index in it of each fitted column if the order differs."""
    source = open_record(X, bool(schema.names)) if is_record(X) else open_table(X)
    if not isinstance(source, FrameAdapter):
        return source, None
    return source, schema.match_columns(source.names, len(source.columns), "the model")


def _read_factorized_column(schema: Schema, X: Any, column_index: int) -> FactorizedValues:
    """Read the column of `X` that matches the schema's column `column_index`, as unique values and codes."""
    source, order = open_matched_input(schema, X)
    if isinstance(source, FrameAdapter):
        values = source.read_values(source.columns[order[column_index] if order else column_index], True)
    else:
        values = read_array(source[:, column_index], True)
    assert isinstance(values, FactorizedValues)
    return values
