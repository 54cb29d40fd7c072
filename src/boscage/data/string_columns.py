"""Expose the strings of a native column for the fast path of `Column.encode_strings`.

That path looks the strings up in place among the fitted categories, without factorizing the column.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow
from numpy.typing import NDArray

from boscage.data.code_lookup import find_row_per_code
from boscage.data.frames import MAX_SHORT_COLUMN_ROWS, get_polars_codes
from boscage.data.string_interning import is_long_column

# With more declared categories than this, it is faster to look up only the categories that occur.
_MAX_CATEGORIES_PER_ROW = 4
_MAX_EXTRA_PANDAS_CATEGORIES = 100

# If a sample of an object array has few distinct objects, interning by address is faster than conversion to Arrow.
_OBJECT_SAMPLE_SIZE = 1000
_MAX_DISTINCT_OBJECTS = 256


class StringColumn(NamedTuple):
    """A string column, optionally dictionary-encoded.

    `strings` is a list of strings and None, or a long Polars or Arrow column. `codes` holds each row's index in
    `strings`, or -1 for a missing value. It is None if `strings` has one element per row.
    """

    strings: Any
    codes: NDArray[np.integer] | None = None


def open_string_column(column: Any) -> StringColumn | None:
    """Return the strings of a column of a `FrameAdapter`, or None if it has another type or factorizing is faster."""
    pd = get_pandas()
    pl = get_polars()
    pa = get_pyarrow()
    if pd and isinstance(column, pd.Categorical):
        categories = column.categories
        max_categories = _MAX_CATEGORIES_PER_ROW * len(column) + _MAX_EXTRA_PANDAS_CATEGORIES
        if len(categories) <= max_categories and categories.inferred_type == "string":
            strings = _convert_to_arrow(categories.array) if is_long_column(categories) else None
            return StringColumn(categories.tolist() if strings is None else strings, column.codes)
    elif pl and isinstance(column, pl.Series):
        return _open_polars_strings(column) if len(column) > MAX_SHORT_COLUMN_ROWS else None
    elif is_long_column(column):
        if pa and isinstance(column, pa.ChunkedArray):
            return StringColumn(column)
        if (strings := _convert_to_arrow(column)) is not None:
            return StringColumn(strings)
    return None


def _open_polars_strings(series: Any) -> StringColumn | None:
    pl = get_polars()
    dtype = series.dtype
    if dtype == pl.String:
        return StringColumn(series if is_long_column(series) else series.to_list())
    if dtype in (pl.Categorical, pl.Enum):
        codes = get_polars_codes(series)
        n_categories = int(codes.max(initial=0)) + 1
        if n_categories <= _MAX_CATEGORIES_PER_ROW * len(series):
            # An unused code gets the string of row 0, which no row looks up.
            strings = series.gather(find_row_per_code(codes, n_categories).clip(0))
            return StringColumn(strings.cast(pl.String) if is_long_column(strings) else strings.to_list(), codes)
    return None


def _convert_to_arrow(array: Any) -> Any:
    """Return a pandas or NumPy array of strings as an Arrow chunked array.

    Returns None if PyArrow has not been imported, cannot hold the values, or would be slower than `intern_objects`.
    """
    pa = get_pyarrow()
    if not pa or not hasattr(array, "dtype"):
        return None
    if getattr(array.dtype, "storage", None) == "pyarrow":
        return array.__arrow_array__()
    if array.dtype.kind != "O" or isinstance(array, np.ma.MaskedArray):
        return None
    objects = np.asarray(array)
    sample = objects[:: len(objects) // _OBJECT_SAMPLE_SIZE + 1]
    if len(set(map(id, sample))) > _MAX_DISTINCT_OBJECTS:
        with suppress(pa.ArrowException, UnicodeError):  # some objects are not valid strings
            return pa.chunked_array([pa.array(objects, pa.large_string(), from_pandas=True)])
    return None
