"""Select rows and columns of X while preserving its container type.

X remains a data frame of the same library, a sparse matrix, an array or an `EncodedTable`. Meta-estimators use this to
pass X on to their members, and prediction uses it to encode a long X in row chunks of bounded memory. A flat list of
documents (strings or dicts) counts as one column.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import narwhals
import numpy as np
import scipy.sparse
from narwhals.dependencies import get_pandas, is_pandas_dataframe, is_polars_dataframe, is_pyarrow_table
from numpy.typing import NDArray

from boscage.data.columns import Column
from boscage.data.frames import FrameAdapter, as_array, open_series
from boscage.data.schema import ColumnTypeError, EncodedTable, Schema, check_training_shape, open_table
from boscage.data.table import to_validated_csr
from boscage.data.values import UnreadableColumnError
from boscage.utils.offsets import ceil_divide

IndexArray = NDArray[np.integer]

_CONVERSION_METHODS = {"pandas": "to_pandas", "polars": "to_polars", "pyarrow": "to_arrow"}
_MAX_CHUNK_ELEMENTS = 2**22
_MIN_CHUNK_ROWS = 2**14  # with fewer rows, the per-column overhead of a frame exceeds the time to read the column


def infer_passthrough_schema(X: Any) -> tuple[Schema, Any]:
    """Infer a schema without rejecting any column, and return it with X in a form that `select_subset` accepts.

    The kinds of a frame's columns are recorded so that files can later be parsed for the model.
    """
    X, frame, (n_rows, n_columns) = _open_input(X)
    names = frame.names if frame else None
    check_training_shape(names, n_rows, n_columns)
    if frame or (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"):
        with suppress(ColumnTypeError):
            return _mark_pandas_categoricals(Schema.infer_and_encode(X)[0], X), X
    columns = [Column(name, "number") for name in names or [None] * n_columns]
    if frame:
        for index, native_column in enumerate(frame.columns):
            with suppress(UnreadableColumnError):  # for example a column of lists, which a pipeline may accept
                values = frame.read_values(native_column, False)
                columns[index] = Column.infer_and_encode(columns[index].name, values, categorical=False)[0]
    return _mark_pandas_categoricals(Schema(tuple(columns)), X), X


def encode_if_possible(X: Any) -> EncodedTable | None:
    """Return X encoded, or None if it holds values that only an estimator of another library can read."""
    try:
        return EncodedTable(*Schema.infer_and_encode(X))
    except (TypeError, ValueError):
        return None


def get_container_type(X: Any) -> str:
    """Return the name of the library that defines the class of X, or "encoded". Model files store the result."""
    if isinstance(X, EncodedTable):
        return "encoded"
    if is_pandas_dataframe(X):
        return "pandas"
    return type(X).__module__.split(".")[0]


def align_columns(X: Any, schema: Schema, container_type: str, estimator_name: str) -> Any:
    """Return X with the columns of `schema`, in that order, in a form that `select_subset` accepts.

    A frame is converted to the library that `container_type` names, because libraries represent missing values
    differently and member estimators can observe the difference.
    """
    if container_type == "encoded":
        return EncodedTable(schema, schema.encode(X, estimator_name))
    X, frame, (_, n_columns) = _open_input(X)
    order = schema.match_columns(frame.names if frame else None, n_columns, estimator_name)
    if frame and container_type in _CONVERSION_METHODS and get_container_type(X) != container_type:
        X = getattr(narwhals.from_native(X, eager_only=True), _CONVERSION_METHODS[container_type])()
        for column, index in zip(schema.columns, order or range(n_columns), strict=True):
            # Files and JSON cannot express the categorical dtype, but LightGBM and XGBoost require it as at fit.
            if column.is_pandas_categorical and container_type == "pandas":
                series = X.iloc[:, index]
                categories = dict.fromkeys([*column.categories, *series.dropna().unique()])
                X.isetitem(index, get_pandas().Categorical(series, list(categories)))
    return X if order is None else select_subset(X, None, np.array(order))


def count_rows(X: Any) -> int:
    if isinstance(X, EncodedTable):
        return X.table.n_rows
    return X.shape[0] if hasattr(X, "shape") else len(X)


def select_subset(X: Any, rows: IndexArray | None, columns: IndexArray | None = None) -> Any:
    """Return the selected `rows` and `columns` of X, where None selects all.

    A named column that is selected repeatedly gets an apostrophe appended to its name: `age`, `age'`.
    """
    if rows is None and columns is None:
        return X
    if isinstance(X, EncodedTable):
        schema = X.schema if columns is None else _select_schema_columns(X.schema, columns)
        return EncodedTable(schema, X.table.select_subset(rows, columns))
    if isinstance(X, np.ndarray) or scipy.sparse.issparse(X):
        X = X if rows is None else X[rows]
        return X if columns is None else X[:, columns]
    if is_pandas_dataframe(X):
        if columns is not None:
            X = X.take(columns, axis=1)
            if not X.columns.is_unique:
                X = X.set_axis(_deduplicate_names(list(map(str, X.columns))), axis=1)
        return X if rows is None else X.take(rows)
    frame = narwhals.from_native(X, eager_only=True)
    if columns is not None:
        input_names = frame.columns
        names = _deduplicate_names([input_names[index] for index in columns])
        frame = frame.select(narwhals.nth(int(index)).alias(name) for index, name in zip(columns, names, strict=True))
    return (frame if rows is None else frame[rows]).to_native()


def iterate_row_chunks(X: Any, elements_per_row: int) -> tuple[int | None, Iterator[Any]]:
    """Return the row count of X and an iterator over its row chunks, or None and only X if it is not split.

    The chunks have equal lengths, with no short remainder, because the kind of a column is inferred per chunk.
    """
    n_rows = _count_sliceable_rows(X)
    if n_rows and scipy.sparse.issparse(X):
        elements_per_row = min(elements_per_row, len(X.data) // n_rows + 1)
    n_chunks = ceil_divide(n_rows, max(_MAX_CHUNK_ELEMENTS // elements_per_row, _MIN_CHUNK_ROWS))
    if n_chunks <= 1:
        return None, iter([X])
    return n_rows, (
        _slice_rows(X, n_rows * index // n_chunks, n_rows * (index + 1) // n_chunks) for index in range(n_chunks)
    )


def _mark_pandas_categoricals(schema: Schema, X: Any) -> Schema:
    """Return `schema` with `is_pandas_categorical` set for the columns that have that dtype in X."""
    if not is_pandas_dataframe(X):
        return schema
    columns = [
        replace(column, is_pandas_categorical=column.kind == "category" and dtype.name == "category")
        for column, dtype in zip(schema.columns, X.dtypes, strict=True)
    ]
    return replace(schema, columns=tuple(columns))


def _open_input(X: Any) -> tuple[Any, FrameAdapter | None, tuple[int, int]]:
    """Return X in an indexable form, its adapter if it is a frame, and its shape."""
    if isinstance(X, list | tuple | np.ndarray) or open_series(X):
        X = as_array(X, "X")
        if X.ndim == 1 and len(X) and isinstance(X[0], str | dict):
            return X, None, (len(X), 1)
    source = open_table(X)
    if isinstance(source, FrameAdapter):
        return X, source, (source.n_rows, len(source.columns))
    matrix = to_validated_csr(source, source.dtype) if scipy.sparse.issparse(source) else source
    return matrix, None, source.shape


def _select_schema_columns(schema: Schema, indices: IndexArray) -> Schema:
    columns = [schema.columns[index] for index in indices]
    if schema.names:
        names = _deduplicate_names([schema.names[index] for index in indices])
        columns = [replace(column, name=name) for column, name in zip(columns, names, strict=True)]
    return Schema(tuple(columns))


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append apostrophes to each repeated name until it differs from all other names."""
    original_names = set(names)
    unique_names: dict[str, None] = {}
    for name in names:
        if name in unique_names:
            while name in unique_names or name in original_names:
                name += "'"
        unique_names[name] = None
    return list(unique_names)


def _count_sliceable_rows(X: Any) -> int:
    """Return the row count of X, or 0 if X must be encoded, or rejected, without splitting it."""
    if isinstance(X, np.ndarray):
        return len(X) if X.ndim == 2 or (X.ndim == 1 and X.dtype.names) else 0
    if scipy.sparse.issparse(X):
        return X.shape[0] if X.format == "csr" and X.ndim == 2 else 0
    is_frame = is_pandas_dataframe(X) or is_polars_dataframe(X) or is_pyarrow_table(X)
    return len(X) if is_frame or (isinstance(X, list) and X and isinstance(X[0], list | tuple)) else 0


def _slice_rows(X: Any, start: int, stop: int) -> Any:
    if not scipy.sparse.issparse(X):
        return getattr(X, "iloc", X)[start:stop]
    # SciPy's slicing would dereference invalid indices before they are validated.
    indptr = X.indptr[start : stop + 1]
    with suppress(ValueError, IndexError):
        if indptr[0] >= 0:
            entries = slice(indptr[0], indptr[-1])
            arrays = X.data[entries], X.indices[entries], indptr - indptr[0]
            return scipy.sparse.csr_array(arrays, shape=(stop - start, X.shape[1]))
    raise ValueError(
        f"The sparse matrix is damaged (indptr is invalid for rows {start} to {stop - 1}). Rebuild it from its entries."
    )
