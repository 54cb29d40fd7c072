"""Convert between table columns and JSON scalars.

A JSON scalar is None, a boolean, a number or a string. A date is an ISO 8601 string, and a duration is a number of
seconds.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from boscage.data.columns import NUMERIC_KINDS, Column
from boscage.data.schema import Schema
from boscage.data.values import ColumnValues, FactorizedValues, to_numeric_category, to_text_category

JsonScalar: TypeAlias = str | int | float | bool | None

_MAX_EXACT_FLOAT64_INTEGER = 2**53


def to_json_scalars(values: ColumnValues) -> list[JsonScalar]:
    """Return one JSON scalar per row. Integers keep every digit if `values` is factorized."""
    if isinstance(values, FactorizedValues):
        kinds = values.get_kinds()
        if kinds not in ({"datetime"}, {"duration"}):
            is_numeric = kinds <= NUMERIC_KINDS
            convert = _to_json_number if is_numeric else to_text_category
            json_types = {type(None), int, float, bool} if is_numeric else {type(None), str}
            scalars = [value if type(value) in json_types else convert(value) for value in values.unique_values]
            return np.array(scalars, dtype=object)[values.codes].tolist()
        values = values.to_numeric()
    if values.kind == "datetime":
        timestamps = np.round(values.array * 1e6).astype("datetime64[us]").tolist()
        return [None if timestamp is None else str(timestamp).removesuffix(" 00:00:00") for timestamp in timestamps]
    return [None if math.isnan(value) else value for value in values.array.tolist()]


def build_model_input(columns: Sequence[Sequence[JsonScalar]], schema: Schema) -> Any:
    """Build X for a model from `columns` of JSON scalars, which are in the order of its `schema`.

    X is an array if the schema is unnamed and all numeric, and otherwise a Polars frame.
    """
    names = schema.names or map(str, range(len(columns)))
    frame = pl.DataFrame(list(map(_build_series, names, columns, schema.columns)))
    is_matrix = not schema.names and all(column.kind in NUMERIC_KINDS for column in schema.columns)
    return frame.to_numpy() if is_matrix else frame


def parse_timestamp(text: str) -> dt.datetime:
    """Parse an ISO 8601 string to a naive datetime in UTC. Raises ValueError if `text` is invalid or out of range."""
    timestamp = dt.datetime.fromisoformat(text)
    try:
        return timestamp.astimezone(dt.UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
    except OverflowError as error:
        raise ValueError(str(error)) from None


def format_scalar(value: JsonScalar) -> str | None:
    """Format `value` for display: booleans in lower case, and floats in their shortest form."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and abs(value) < _MAX_EXACT_FLOAT64_INTEGER:
        if value.is_integer():
            return str(int(value))
        single_precision = np.float32(value)  # format float32(0.1) as 0.1, not as 0.10000000149011612
        return str(single_precision if float(single_precision) == value else value)
    return None if value is None else str(value)


def _to_json_number(value: Any) -> JsonScalar:
    return bool(value) if isinstance(value, np.bool_) else to_numeric_category(value)


def _build_series(name: str, values: Sequence[Any], column: Column) -> pl.Series:
    """Build a series of the dtype that corresponds to the kind of `column`."""

    def convert_values(convert: Any, dtype: Any) -> pl.Series:
        return pl.Series(name, [None if value is None else convert(value) for value in values], dtype=dtype)

    if column.kind == "empty":
        return pl.Series(name, [None] * len(values), dtype=pl.Float64)
    if column.is_text:
        return convert_values(to_text_category, pl.String)
    if column.kind == "datetime":
        return convert_values(parse_timestamp, pl.Datetime("us"))
    if column.kind == "duration":
        return convert_values(lambda seconds: dt.timedelta(seconds=seconds), pl.Duration("us"))
    if column.kind == "boolean" and all(value in (None, 0, 1) for value in values):
        return convert_values(bool, pl.Boolean)
    if column.kind == "category" and all(value is None or (value % 1 == 0 and abs(value) < 2**63) for value in values):
        return convert_values(int, pl.Int64)  # a float would round long identifiers
    return convert_values(float, pl.Float64)
