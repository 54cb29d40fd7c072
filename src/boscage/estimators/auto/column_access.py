"""Read and append columns of an encoded table. The ensemble's members identify columns by index, never by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from boscage.data.schema import Column, EncodedTable, Schema
from boscage.data.table import DenseTable, Table
from boscage.estimators.boosting.calendar_features import compute_calendar_features, compute_training_calendar_features
from boscage.estimators.meta.folds import MemberDataset
from boscage.jit.structs import Floats, Floats2D, Ints

NUMERIC_COLUMN = Column(None, "number")
_MAX_TREND_CLASSES = 16


def append_calendar_features(X: EncodedTable, training_data: MemberDataset | None = None) -> EncodedTable:
    """Return `X` with each datetime column marked as numeric, and its calendar features after the last column.

    A fit passes its `training_data`, whose targets determine which features are proxies for a trend and made constant.
    """
    date_indices = [index for index, column in enumerate(X.schema.columns) if column.kind == "datetime"]
    if not date_indices:
        return X
    assert isinstance(X.table, DenseTable)  # a sparse table has only numeric columns
    compute_features: Callable[[Floats, str | None], Floats2D] = compute_calendar_features
    if training_data is not None:
        y, n_classes, weights = training_data.targets, training_data.n_classes, training_data.weights
        compute_features = partial(
            compute_training_calendar_features,
            targets=y == np.arange(min(n_classes, _MAX_TREND_CLASSES))[:, None] if n_classes else y[None],
            weights=np.ones(len(y)) if weights is None else weights,
        )
    arrays = [X.table.get_column(index) for index in range(X.table.n_columns)]
    for index in date_indices:
        arrays.extend(compute_features(arrays[index], X.schema.columns[index].time_zone).T)
    columns = [NUMERIC_COLUMN if column.kind == "datetime" else column for column in X.schema.columns]
    columns += [NUMERIC_COLUMN] * (len(arrays) - len(columns))
    return EncodedTable(create_unnamed_schema(columns), DenseTable.from_columns(arrays))


def create_unnamed_schema(columns: Sequence[Column]) -> Schema:
    return Schema(tuple(replace(column, name=None) for column in columns))


def gather_columns(table: Table, column_indices: Ints) -> Floats2D:
    """Copy the columns into a new dense array of shape (columns, rows)."""
    if not len(column_indices):
        return np.empty((0, table.n_rows))
    if isinstance(table, DenseTable):
        return np.array([table.get_column(index) for index in column_indices], np.float64)
    return table.matrix[:, column_indices].T.toarray("C")


def iterate_table_chunks(table: Table, chunk_rows: int) -> Iterator[Table]:
    """Yield consecutive chunks of at most `chunk_rows` rows, to bound the memory of features derived from them."""
    if table.n_rows <= chunk_rows:
        yield table
        return
    for start in range(0, table.n_rows, chunk_rows):
        yield table.select_subset(np.arange(start, min(start + chunk_rows, table.n_rows)), None)
