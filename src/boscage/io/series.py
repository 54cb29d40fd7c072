"""Provide Polars series operations whose per-call overhead stays low in a table with thousands of columns.

Casts, comparisons, filters and counts start in microseconds. Most other methods use the Polars query engine, whose
start-up takes as long as processing a few thousand values in Python.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)

_MAX_PYTHON_ROWS = 4000  # a longer series is processed by the query engine


def get_unique_values(column: pl.Series, max_count: int | None = None) -> list[Any]:
    """Return the distinct non-null values in order of first occurrence, evenly subsampled to at most `max_count`."""
    if len(column) <= _MAX_PYTHON_ROWS:
        values = [value for value in dict.fromkeys(column.to_list()) if value is not None]
        return values[:: len(values) // max_count + 1] if max_count else values
    unique_values = column.unique(maintain_order=True).drop_nulls()
    if max_count:
        unique_values = unique_values.gather_every(len(unique_values) // max_count + 1)
    return unique_values.to_list()


def map_strings(strings: pl.Series, mapping: Mapping[str, Any], dtype: type[pl.DataType]) -> pl.Series:
    """Replace `strings` by `mapping`. An unmapped string is kept if `dtype` is `pl.String`, and otherwise is null."""
    keeps_unmapped = dtype is pl.String
    if keeps_unmapped and not mapping:
        return strings
    if len(strings) <= _MAX_PYTHON_ROWS:
        values = strings.to_list()
        mapped = map(mapping.get, values, values) if keeps_unmapped else map(mapping.get, values)
        return pl.Series(list(mapped), dtype=dtype)
    old_values = pl.Series(list(mapping), dtype=pl.String)
    new_values = pl.Series(list(mapping.values()), dtype=dtype)
    if keeps_unmapped:
        return strings.replace(old_values, new_values)
    return strings.replace_strict(old_values, new_values, default=None, return_dtype=dtype)


def concatenate_string_columns(frame: pl.DataFrame) -> pl.Series:
    """Concatenate the string columns of `frame`, so that one query can process all of them."""
    return pl.concat([pl.Series(dtype=pl.String), *(column for column in frame if column.dtype == pl.String)])


def get_missing_mask(column: pl.Series) -> pl.Series:
    """Return a mask of the values that are null or NaN."""
    return pl.Series(np.isnan(column.to_numpy())) if column.dtype.is_float() else column.is_null()


def is_integer_valued(numbers: pl.Series) -> bool:
    """Return whether every non-null value is an integer in the int64 range."""
    return (numbers.cast(pl.Int64, strict=False) == numbers).sum() == numbers.count()
