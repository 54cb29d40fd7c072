"""Infer the columns of X at fit, and enforce them at predict.

Columns are matched by name if both the schema and X have names, and otherwise by position.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_series
from numpy.typing import NDArray

from boscage.data.column_matching import (
    build_name_index,
    check_unique_names,
    compute_column_order,
    resolve_categorical_features,
    resolve_column_index,
)
from boscage.data.columns import NUMERIC_KINDS, Column
from boscage.data.frames import (
    FrameAdapter,
    as_array,
    extract_numeric_matrix,
    extract_single_row,
    open_frame,
    open_record,
)
from boscage.data.provenance import Fingerprint, Provenance
from boscage.data.schema_io import deserialize_columns, group_columns_by_kind, serialize_column_groups
from boscage.data.table import DenseTable, SparseTable, Table
from boscage.data.time_zones import find_time_zone
from boscage.data.values import UnreadableColumnError, read_array

__all__ = ["Column", "ColumnTypeError", "EncodedTable", "Schema", "check_training_shape", "is_record", "open_table"]


class ColumnTypeError(TypeError, ValueError):
    """A column has an unusable type. Code written for scikit-learn catches either of the two base classes."""


@dataclass(frozen=True, eq=False)
class EncodedTable:
    """An already encoded X, which `Schema` accepts as input, so that an ensemble encodes once for all its members."""

    schema: Schema
    table: Table


@dataclass(frozen=True)
class Schema:
    """The columns that a model was fitted on, and the provenance of its training data."""

    columns: tuple[Column, ...]
    provenance: Provenance = field(default_factory=Provenance, compare=False, repr=False)

    @classmethod
    def infer_and_encode(cls, X: Any, categorical_features: Any = None) -> tuple[Schema, Table]:
        """Infer the schema of the training input X, and return it with the encoded table.

        `categorical_features` (names, positions or a mask) adds numeric columns to those that are categorical by type.
        """
        if isinstance(X, EncodedTable):  # `categorical_features` was applied when X was encoded
            return X.schema, X.table
        source = open_table(X)
        n_rows, n_columns = _get_shape(source)
        names = source.names if isinstance(source, FrameAdapter) else None
        check_training_shape(names, n_rows, n_columns)
        categorical_indices = resolve_categorical_features(categorical_features, names, n_columns)
        if _is_numeric_matrix(source) and not categorical_indices:
            table = _wrap_matrix(source)
            return cls((Column(None, "number"),) * n_columns, Provenance(Fingerprint.from_table(table))), table
        if scipy.sparse.issparse(source):
            raise ValueError("A sparse matrix cannot have categorical_features. Pass a data frame or a dense array.")

        frame = _as_frame(source)
        columns = []
        arrays = []
        for index, native_column in enumerate(frame.columns):
            name = names[index] if names else None
            is_categorical = index in categorical_indices
            try:
                values = frame.read_values(native_column, is_categorical)
                column, array = Column.infer_and_encode(name, values, is_categorical)
            except UnreadableColumnError as error:
                raise _create_column_error(error, name, index) from None
            if column.kind == "datetime":
                column = replace(column, time_zone=find_time_zone(native_column, values))
            columns.append(column)
            arrays.append(array)
        table = DenseTable.from_columns(arrays)
        fingerprint = Fingerprint.from_table(table, [column.kind == "category" for column in columns])
        return cls(tuple(columns), Provenance(fingerprint)), table

    def encode(self, X: Any, estimator_name: str = "the model") -> Table:
        """Encode X as at fit. `estimator_name` is used in error messages."""
        if isinstance(X, EncodedTable):
            if X.schema is not self and X.schema != self:
                raise ValueError(f"X was encoded for other columns than {estimator_name} was fitted on.")
            return X.table
        if self._is_all_numeric and (matrix := extract_numeric_matrix(X, self.names)) is not None:
            X = matrix
        source = open_record(X, bool(self.names)) if is_record(X) else open_table(X)
        names = source.names if isinstance(source, FrameAdapter) else None
        if order := self.match_columns(names, _get_shape(source)[1], estimator_name):
            source = source._replace(names=self.names, columns=[source.columns[index] for index in order])
        if self._is_all_numeric and _is_numeric_matrix(source):
            return _wrap_matrix(source)
        if scipy.sparse.issparse(source):
            raise ValueError(
                f"X is sparse, but {estimator_name} was fitted on categories or dates. "
                "Pass X in the same format as at fit."
            )

        frame = _as_frame(source)
        arrays = []
        for index, (column, native_column) in enumerate(zip(self.columns, frame.columns, strict=True)):
            if column.kind == "empty":
                arrays.append(np.full(frame.n_rows, np.nan, dtype=np.float32))
            elif column.categories and (codes := column.encode_strings(native_column)) is not None:
                arrays.append(codes)
            else:
                try:
                    arrays.append(column.encode(frame.read_values(native_column, column.kind == "category")))
                except UnreadableColumnError as error:
                    raise _create_column_error(error, column.name, index) from None
        return DenseTable.from_columns(arrays)

    def encode_row(self, X: Any) -> NDArray[Any] | list[float] | None:
        """Return the values that `encode` would produce for a single row, with much lower latency.

        Returns None unless X is one valid row in a common container type. The caller then falls back to `encode`.
        """
        if self._is_all_numeric:
            matrix = X if type(X) is np.ndarray else extract_numeric_matrix(X, self.names, max_rows=1)
            if matrix is not None and matrix.dtype.kind in "biuf":
                return matrix if matrix.shape == (1, len(self.columns)) else None
        row = extract_single_row(X)
        if row is None:
            return None
        names, values = row
        if len(values) != len(self.columns):
            return None
        if names and names != self.names:
            if set(names) != self._index_by_name.keys():
                return None
            value_by_name = dict(zip(names, values, strict=True))
            values = list(map(value_by_name.get, self._index_by_name))
        if self._is_all_numeric and {float, int, bool}.issuperset(map(type, values)):
            return list(values)
        encoded: list[Any] = list(map(Column.encode_scalar, self.columns, values))
        return None if None in encoded else encoded

    def match_columns(self, names: tuple[str, ...] | None, n_columns: int, estimator_name: str) -> list[int] | None:
        """Return the input index of each fitted column, or None if the input needs no reordering.

        Raises ValueError if a column is missing or unexpected.
        """
        if names and self.names and names != self.names:
            return compute_column_order(names, self._index_by_name)
        if n_columns != len(self.columns):
            # scikit-learn's estimator checks match this wording.
            raise ValueError(
                f"X has {n_columns} features, but {estimator_name} is expecting {len(self.columns)} features as input."
            )
        return None

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        if not self.columns or self.columns[0].name is None:  # either all columns have names or none has
            return None
        return tuple(map(attrgetter("name"), self.columns))

    @property
    def categorical_mask(self) -> NDArray[np.bool_]:
        is_categorical = np.array([group[0].kind == "category" for group in self._column_groups], bool)
        return is_categorical.repeat(list(map(len, self._column_groups)))

    def get_column_index(self, name_or_index: str | int) -> int:
        return resolve_column_index(name_or_index, self._index_by_name, len(self.columns))

    def drop_columns(self, names: Collection[str]) -> Schema:
        return Schema(tuple(column for column in self.columns if column.name not in names)) if names else self

    def to_json(self) -> dict[str, Any]:
        return {"columns": list(serialize_column_groups(self._column_groups))}

    @classmethod
    def from_json(cls, description: Any) -> Schema:
        """Rebuild a schema from untrusted JSON, or raise ValueError."""
        match description:
            case {"columns": [_, *_] as entries, **other_fields} if not other_fields:
                return cls(deserialize_columns(entries))
        raise ValueError("The schema must be an object whose only key, 'columns', holds a non-empty list.")

    def __getstate__(self) -> dict[str, Any]:
        return {"columns": self.columns, "provenance": self.provenance}  # omit the cached properties

    @cached_property
    def _column_groups(self) -> list[Sequence[Column]]:
        return group_columns_by_kind(self.columns)

    @cached_property
    def _is_all_numeric(self) -> bool:
        return all(group[0].kind in NUMERIC_KINDS for group in self._column_groups)

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return build_name_index(self.names)


def check_training_shape(names: Sequence[str] | None, n_rows: int, n_columns: int) -> None:
    """Raise ValueError if a training table has no rows, no columns or duplicate column names."""
    for count, unit in (n_columns, "feature(s)"), (n_rows, "sample(s)"):
        if not count:
            # scikit-learn's estimator checks match this wording.
            raise ValueError(f"X has 0 {unit} (shape={n_rows, n_columns}) while a minimum of 1 is required.")
    check_unique_names(names or ())


def open_table(X: Any) -> Any:
    """Return X as a `FrameAdapter`, a 2-D array or a 2-D sparse matrix."""
    if type(X) is np.ndarray and X.ndim == 2:
        return X
    is_sparse = scipy.sparse.issparse(X)
    if not is_sparse and (frame := open_frame(X)):
        return frame
    matrix = X if is_sparse else as_array(X, "X")
    if matrix.ndim == 1:
        raise ValueError(_format_1d_input_message(X, matrix.shape[0]))
    if matrix.ndim != 2:
        actual = f"an array of shape {matrix.shape}" if matrix.ndim else type(X).__name__
        raise ValueError(f"X must be a data frame, a 2-D array or a sparse matrix; got {actual}.")
    if is_sparse and matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass the real and imaginary parts as separate columns.")
    return matrix


def is_record(X: Any) -> bool:
    """Return whether X is a mapping that represents one row."""
    return isinstance(X, Mapping) and not scipy.sparse.issparse(X)  # SciPy's DOK format is also a dict


def _format_1d_input_message(X: Any, n_values: int) -> str:
    """Return the error message for a 1-D X.

    scikit-learn's estimator checks require an error that says "Reshape your data", even if X can only be a row.
    """
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        return "X is a list of dicts. Pass one dict for one row, or pandas.DataFrame(X) or polars.DataFrame(X) for all."
    if isinstance(X, list | tuple):
        row_expression = "[X]"
        column_expression = "[[value] for value in X]"
    elif is_pandas_series(X):
        row_expression = "X.to_dict() or X.to_frame().T"
        column_expression = "X.to_frame()"
    else:
        array_expression = "X" if hasattr(X, "ndim") else "numpy.asarray(X)"
        row_expression = f"{array_expression}.reshape(1, -1)"
        column_expression = f"{array_expression}.reshape(-1, 1)"
    return (
        f"X has one dimension, so its {n_values:,} values could be one row or one column. Reshape your data: "
        f"pass {row_expression} for one row of {n_values:,} columns, "
        f"or {column_expression} for {n_values:,} rows of one column."
    )


def _get_shape(source: Any) -> tuple[int, int]:
    return (source.n_rows, len(source.columns)) if isinstance(source, FrameAdapter) else source.shape


def _is_numeric_matrix(source: Any) -> bool:
    return not isinstance(source, FrameAdapter | np.ma.MaskedArray) and source.dtype.kind in "biuf"


def _wrap_matrix(matrix: Any) -> Table:
    return DenseTable.from_matrix(matrix) if isinstance(matrix, np.ndarray) else SparseTable.from_matrix(matrix)


def _as_frame(source: Any) -> FrameAdapter:
    return source if isinstance(source, FrameAdapter) else FrameAdapter(None, source.T, len(source), read_array)


def _create_column_error(error: UnreadableColumnError, name: str | None, index: int) -> ColumnTypeError:
    return ColumnTypeError(f"Column {index if name is None else name!r} {error}")
