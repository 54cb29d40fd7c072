"""Read the columns of arrays, lists, and the frames and series of pandas, Polars and Arrow.

Each library has a separate column reader, because a common wrapper costs more than predicting a row, and converting to
one library would import it and start its threads for every user. The Polars reader avoids the query engine
(`fill_null`, `unique` on categories), which deadlocks in a forked process.

`extract_single_row` and `extract_numeric_matrix` are fast paths for short tables, for which the per-column overhead
would exceed the prediction time.
"""

from __future__ import annotations

import datetime as dt
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import narwhals
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow
from numpy.typing import NDArray

from boscage.data.code_lookup import find_row_per_code
from boscage.data.string_interning import intern_strings
from boscage.data.values import (
    ColumnValues,
    FactorizedValues,
    NumericValues,
    compact_categories,
    create_unsupported_type_error,
    factorize_objects,
    read_array,
)

# Up to this row count, a Python dict factorizes strings in less than the start-up time of a library's routine.
MAX_SHORT_COLUMN_ROWS = 500
_MAX_SHORT_POLARS_COLUMN_ROWS = 6000  # a Polars query has the longest start-up time

# Limits of `extract_numeric_matrix`. Copying more rows takes longer than reading each column separately.
_MAX_MATRIX_ROWS = 2048
_MAX_POLARS_COPY_ROWS = 256
_MIN_WIDE_FRAME_COLUMNS = 64
# Up to this size, a needless conversion to an object array takes no longer than checking the dtypes first.
_MAX_UNCHECKED_ELEMENTS = 2**13

_PYTHON_TEMPORAL_TYPES = frozenset({dt.datetime, dt.timedelta})
_IMPORT_PROCESS_ID = os.getpid()


class FrameAdapter(NamedTuple):
    """The columns of a frame in their library's native type. `read_values(column, factorize)` reads one of them."""

    names: tuple[str, ...] | None
    columns: Sequence[Any] | NDArray[Any]
    n_rows: int
    read_values: Callable[[Any, bool], ColumnValues]


def open_frame(X: Any) -> FrameAdapter | None:
    """Return an adapter for a data frame or a structured array, or None for any other input."""
    pl = get_polars()
    if pl and isinstance(X, pl.DataFrame):
        return FrameAdapter(tuple(X.columns), X.get_columns(), X.height, _read_polars_column)
    pd = get_pandas()
    if pd and isinstance(X, pd.DataFrame):
        return FrameAdapter(_get_pandas_names(X), list(_iterate_pandas_arrays(X)), len(X), _read_pandas_column)
    pa = get_pyarrow()
    if pa and isinstance(X, pa.Table | pa.RecordBatch):
        return FrameAdapter(tuple(X.column_names), X.columns, X.num_rows, _read_arrow_column)
    if isinstance(X, np.ndarray | list | tuple):
        names = X.dtype.names if isinstance(X, np.ndarray) and X.ndim == 1 else None
        return FrameAdapter(names, [X[name] for name in names], len(X), read_array) if names else None
    wrapped = narwhals.from_native(X, pass_through=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        raise TypeError(f"X must be an eager data frame; got a lazy frame ({type(X).__name__}). Collect it first.")
    if isinstance(wrapped, narwhals.DataFrame):
        return open_frame(wrapped.to_native() if wrapped.implementation.is_polars() else wrapped.to_arrow())
    return None


def open_record(record: Mapping[Any, Any], has_names: bool) -> FrameAdapter:
    """Return a one-row adapter for a dict. Unless `has_names`, the keys must be the column positions."""
    if not has_names and record.keys() != set(range(len(record))):
        raise ValueError("X is a dict, but the model was fitted on columns without names. Pass an array of one row.")
    if record and all(isinstance(value, list | tuple) or getattr(value, "ndim", 0) for value in record.values()):
        raise ValueError("X is a dict of columns, but a dict is read as one row. Pass pandas.DataFrame(X) instead.")
    row = np.fromiter(record.values() if has_names else map(record.get, range(len(record))), object, len(record))
    return FrameAdapter(tuple(map(str, record)) if has_names else None, row[:, None], 1, read_array)


def open_series(data: Any) -> FrameAdapter | None:
    """Return a one-column adapter for a series of pandas, Polars or Arrow, or None for any other input."""
    pl = get_polars()
    if pl and isinstance(data, pl.Series):
        return FrameAdapter(None, [data], len(data), _read_polars_column)
    pd = get_pandas()
    if pd and isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        series = pd.Series(data, copy=False)
        array = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
        return FrameAdapter(None, [array], len(array), _read_pandas_column)
    pa = get_pyarrow()
    if pa and isinstance(data, pa.Array | pa.ChunkedArray):
        return FrameAdapter(None, [data], len(data), _read_arrow_column)
    return None


def as_array(data: Any, name: str) -> NDArray[Any]:
    """Convert `data` to an array, preserving a mask, and the element types of a list of numbers and strings.

    `name` identifies the argument in error messages.
    """
    if isinstance(data, np.ndarray):
        return data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Give every row the same columns.") from error
    return np.asarray(data, dtype=object) if array.dtype.kind in "US" else array


def extract_single_row(X: Any) -> tuple[tuple[Any, ...] | None, Sequence[Any]] | None:
    """Return the column names and values of X if it is one row in a common container type, or else None."""
    if type(X) is dict:
        return (tuple(X), tuple(X.values())) if X else None
    if type(X) is np.ndarray:
        return (None, X[0].tolist()) if X.ndim == 2 and len(X) == 1 and X.dtype.kind in "biufO" else None
    if type(X) is list:
        return (None, X[0]) if len(X) == 1 and type(X[0]) in (list, tuple) else None
    pd = get_pandas()
    if pd and isinstance(X, pd.DataFrame) and len(X) == 1:
        return _get_pandas_names(X), [array[0] for array in _iterate_pandas_arrays(X)]
    pl = get_polars()
    if pl and isinstance(X, pl.DataFrame) and X.height == 1:
        values = X.row(0)
        if not _PYTHON_TEMPORAL_TYPES.isdisjoint(map(type, values)):  # these types drop nanoseconds
            values = [
                X.to_series(index).to_numpy()[0] if type(value) in _PYTHON_TEMPORAL_TYPES else value
                for index, value in enumerate(values)
            ]
        return tuple(X.columns), values
    return None


def extract_numeric_matrix(
    X: Any, names: tuple[str, ...] | None, max_rows: int = _MAX_MATRIX_ROWS
) -> NDArray[Any] | None:
    """Return a short, all-numeric frame whose columns are exactly `names` as one 2-D array.

    Returns None for any other input, and where reading each column separately is faster.
    """
    pd = get_pandas()
    pl = get_polars()
    if pd and isinstance(X, pd.DataFrame) and len(X) <= max_rows and _get_pandas_names(X) == names:
        if len(X) * len(X.columns) <= _MAX_UNCHECKED_ELEMENTS:
            matrix = X.to_numpy()
            return matrix if matrix.dtype.kind in "biuf" else None
        if len(X.columns) >= _MIN_WIDE_FRAME_COLUMNS:
            dtypes = set(X.dtypes.to_numpy())
            if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
                return X.to_numpy(np.result_type(*dtypes))
    elif pl and isinstance(X, pl.DataFrame) and X.width >= _MIN_WIDE_FRAME_COLUMNS and 1 < X.height <= max_rows:
        # A copy runs on the Polars thread pool, which deadlocks in a forked process.
        may_be_forked = os.getpid() != _IMPORT_PROCESS_ID or multiprocessing.parent_process()
        if names in (None, tuple(X.columns)) and set(map(type, X.dtypes)) <= _get_polars_numeric_types():
            with suppress(RuntimeError):
                return X.to_numpy(allow_copy=X.height <= _MAX_POLARS_COPY_ROWS and not may_be_forked)
    return None


def get_polars_codes(series: Any) -> NDArray[np.integer]:
    """Return the codes of a Polars `Categorical` or `Enum` series, with -1 for null."""
    codes = series.to_physical().to_numpy()
    return np.nan_to_num(codes, nan=-1).astype(np.intp) if series.has_nulls() else codes


def _get_pandas_names(frame: Any) -> tuple[str, ...] | None:
    """Return the column labels as strings, or None if no label is a string."""
    labels = frame.columns.tolist()
    label_types = set(map(type, labels))
    if label_types == {str}:
        return tuple(labels)
    return tuple(map(str, labels)) if any(issubclass(label_type, str) for label_type in label_types) else None


def _iterate_pandas_arrays(frame: Any) -> Iterable[Any]:
    """Iterate over the column arrays, by a private pandas method if it exists: `items` takes ten times as long."""
    if hasattr(frame, "_iter_column_arrays"):
        return frame._iter_column_arrays()
    return (series.array for _, series in frame.items())


def _read_pandas_column(array: Any, factorize: bool) -> ColumnValues:
    """Read a NumPy array or a pandas extension array. `factorize` is as in `read_array`."""
    if type(array) is np.ndarray:
        return read_array(array, factorize)
    pd = get_pandas()
    dtype = array.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype) or type(array) is pd.arrays.NumpyExtensionArray:
        return read_array(np.asarray(array), factorize)
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dtype.categories
        return compact_categories(
            array.codes, len(categories), lambda used: categories.take(used).tolist(), is_declared_categorical=True
        )
    if isinstance(dtype, pd.ArrowDtype):
        return _read_arrow_column(get_pyarrow().array(array), factorize)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return read_array(array.tz_convert(None).to_numpy(), factorize)
    if isinstance(dtype, pd.PeriodDtype):
        return read_array(array.to_timestamp().to_numpy(), factorize)
    if dtype.kind in "biuf" and not factorize:
        floats = array.to_numpy(dtype=np.result_type(np.float32, dtype.type), na_value=np.nan)
        return NumericValues("boolean" if dtype.kind == "b" else "number", floats)
    if len(array) <= MAX_SHORT_COLUMN_ROWS:
        return factorize_objects(array.tolist())
    if getattr(dtype, "storage", None) == "pyarrow" and (interned := intern_strings(array.__arrow_array__())):
        return FactorizedValues(*interned)
    codes, unique_values = array.factorize()
    return compact_categories(
        codes, len(unique_values), lambda used: unique_values.take(used).to_numpy(dtype=object).tolist()
    )


def _read_polars_column(series: Any, factorize: bool) -> ColumnValues:
    """Read a Polars series. `factorize` is as in `read_array`."""
    if not factorize and type(series.dtype) in _get_polars_numeric_types():
        return NumericValues("number", series.to_numpy())
    pl = get_polars()
    if len(series) <= MAX_SHORT_COLUMN_ROWS:  # avoid `series.dtype`, which copies all the categories of an enum
        with suppress(pl.exceptions.InvalidOperationError):  # NumPy has no 128-bit integers
            array = series.to_numpy()
            categories_may_be_rounded = factorize and array.dtype.kind == "f"  # integers with nulls become floats
            if array.ndim == 1 and not categories_may_be_rounded:
                return read_array(array, factorize)
    series = series.alias("values")  # Polars interprets some names as patterns
    dtype = series.dtype
    if dtype == pl.String:
        if interned := intern_strings(series):
            return FactorizedValues(*interned)
        if len(series) <= _MAX_SHORT_POLARS_COLUMN_ROWS:
            return factorize_objects(series.to_list())
        categories = series.unique().drop_nulls()
        return FactorizedValues([*categories.to_list(), None], get_polars_codes(series.cast(pl.Enum(categories))))
    if dtype in (pl.Categorical, pl.Enum):
        codes = get_polars_codes(series)
        n_categories = int(codes.max(initial=0)) + 1
        row_per_code = find_row_per_code(codes, n_categories)
        return compact_categories(
            codes, n_categories, lambda used: series.gather(row_per_code[used]).to_list(), is_declared_categorical=True
        )
    if dtype.is_nested():
        raise create_unsupported_type_error(dtype)
    if dtype.is_decimal() or (dtype.is_integer() and str(dtype).endswith("128")):
        series = series.cast(pl.String).cast(pl.Float64)  # parsing rounds once; scaling would round twice
    elif dtype == pl.Time:
        series = series.to_physical().cast(pl.Duration("ns"))
    elif dtype == pl.Null:
        series = series.cast(pl.Float32)
    elif series.has_nulls() and factorize:
        if dtype.is_temporal():
            return read_array(series.to_numpy(), factorize=True)
        return factorize_objects(series.to_list())
    elif series.has_nulls() and dtype == pl.Boolean:
        return NumericValues("boolean", series.cast(pl.Float32).to_numpy())
    return read_array(series.to_numpy(), factorize)


@cache
def _get_polars_numeric_types() -> frozenset[type]:
    """Return the Polars dtypes whose series `to_numpy` converts directly to numbers."""
    names = "Float32 Float64 Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32"
    return frozenset(getattr(get_polars(), name) for name in names.split())


def _read_arrow_column(column: Any, factorize: bool) -> ColumnValues:
    """Read an Arrow array or chunked array. `factorize` is as in `read_array`."""
    pa = get_pyarrow()
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        return _factorize_arrow_column(column, is_dictionary=True)
    if pa.types.is_nested(dtype):
        raise create_unsupported_type_error(dtype)
    if dtype in (pa.string(), pa.large_string(), pa.string_view()):
        if interned := intern_strings(column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])):
            return FactorizedValues(*interned)
        if len(column) <= MAX_SHORT_COLUMN_ROWS:
            return factorize_objects(column.to_pylist())
        return _factorize_arrow_column(column)
    if pa.types.is_decimal(dtype):
        column = column.cast(pa.string()).cast(pa.float64())  # parsing rounds once; scaling would round twice
    elif pa.types.is_time(dtype):
        column = column.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    elif pa.types.is_null(dtype):
        column = column.cast(pa.float32())
    elif column.null_count and factorize and pa.types.is_integer(dtype):
        return _factorize_arrow_column(column)
    elif column.null_count and not factorize and pa.types.is_boolean(dtype):
        return NumericValues("boolean", column.cast(pa.float32()).to_numpy(zero_copy_only=False))
    return read_array(column.to_numpy(zero_copy_only=False), factorize)


def _factorize_arrow_column(column: Any, is_dictionary: bool = False) -> FactorizedValues:
    """Factorize an Arrow column, dictionary-encoding it first unless `is_dictionary`."""
    pa = get_pyarrow()
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    if not is_dictionary:
        chunks = [pa.chunked_array(chunks, column.type).dictionary_encode().combine_chunks()]
    # Each chunk may have a different dictionary, so `categories` can contain duplicates.
    categories: list[Any] = []
    codes = [np.empty(0, dtype=np.intp)]
    for chunk in chunks:
        chunk_values = _read_dictionary_chunk(chunk)
        codes.append(np.where(chunk_values.codes < 0, -1, chunk_values.codes + np.intp(len(categories))))
        categories += chunk_values.unique_values[:-1]
    return FactorizedValues([*categories, None], np.concatenate(codes), is_declared_categorical=is_dictionary)


def _read_dictionary_chunk(chunk: Any) -> FactorizedValues:
    pa = get_pyarrow()
    dictionary = chunk.dictionary
    if dictionary.type == pa.string_view():  # this type does not support `take`
        dictionary = dictionary.cast(pa.large_string())
    codes = chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    return compact_categories(codes, len(dictionary), lambda used: dictionary.take(used).to_pylist())
