"""Validation of a request's rows against the model's schema, and the matching JSON Schema. No value is coerced."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from boscage.data.columns import Column
from boscage.data.records import build_model_input, parse_timestamp
from boscage.data.schema import Schema
from boscage.utils.formatting import format_list

MAX_ROWS = 10_000
_MAX_DURATION_SECONDS = 1e12  # fits in int64 microseconds, with a margin
_MAX_LISTED_NAMES = 5


class JsonValueType(NamedTuple):
    """The JSON values that one kind of column accepts. `description` completes "must be" in error messages."""

    description: str
    is_valid: Callable[[Any], bool]
    json_schema: dict[str, Any]
    example: Any


def _is_number(value: Any, max_magnitude: float = sys.float_info.max) -> bool:
    return type(value) in (float, int) and abs(value) <= max_magnitude


def _is_boolean(value: Any) -> bool:
    return type(value) is bool


def _is_text(value: Any) -> bool:
    """Return whether `value` is a string that UTF-8 can encode, which excludes lone surrogates."""
    return type(value) is str and (value.isascii() or value.encode(errors="replace").decode() == value)


def _is_timestamp(value: Any) -> bool:
    try:
        return type(value) is str and bool(parse_timestamp(value))
    except ValueError:
        return False


_VALUE_TYPE_BY_KIND = {
    "number": JsonValueType("a finite number", _is_number, {"type": ["number", "null"]}, 0),
    "category": JsonValueType("text", _is_text, {"type": ["string", "null"]}, ""),
    "boolean": JsonValueType("true or false", _is_boolean, {"type": ["boolean", "null"]}, False),
    "datetime": JsonValueType(
        "a date such as 2024-01-31 or 2024-01-31T14:05:00Z",
        _is_timestamp,
        {"type": ["string", "null"], "description": "An ISO 8601 date or time, in UTC unless it has an offset."},
        "2024-01-31T14:05:00Z",
    ),
    "duration": JsonValueType(
        "a number of seconds",
        lambda value: _is_number(value, _MAX_DURATION_SECONDS),
        {"type": ["number", "null"], "description": "Seconds."},
        60,
    ),
    "empty": JsonValueType(
        "a number, text, true or false",
        lambda value: _is_boolean(value) or _is_number(value) or _is_text(value),
        {"type": ["number", "string", "boolean", "null"], "description": "Was empty in training, and is not used."},
        None,
    ),
}
_NUMBER_OR_BOOLEAN = _VALUE_TYPE_BY_KIND["number"]._replace(
    is_valid=lambda value: _is_boolean(value) or _is_number(value),
    json_schema={"type": ["number", "boolean", "null"]},
)


def parse_request_body(body: bytes, allowed_fields: Collection[str]) -> dict[str, Any]:
    """Parse `body` as a JSON object that has a non-empty list `rows` and no field outside `allowed_fields`."""
    try:
        request = json.loads(body, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(request, dict) or not isinstance(request.get("rows"), list) or not request["rows"]:
        raise ValueError('The body must be an object whose "rows" is a list of one or more rows: {"rows": [...]}.')
    if unknown_fields := request.keys() - set(allowed_fields):
        raise ValueError(
            f"The body has the unknown field {_format_names(unknown_fields)}. "
            f"The allowed fields are {_format_names(allowed_fields)}."
        )
    row_count = len(request["rows"])
    if row_count > MAX_ROWS:
        raise HTTPException(413, f'"rows" can have at most {MAX_ROWS:,} rows; got {row_count:,}. Send fewer at a time.')
    return request


def parse_rows(rows: list[Any], schema: Schema, booleans_as_numbers: bool, costly_columns: Collection[str]) -> Any:
    """Validate `rows` against `schema`, and return them as model input.

    Each row is an object if the schema has column names, and otherwise a list. With `booleans_as_numbers`, numeric
    columns also accept true and false. A costly column that is absent from all rows is left for the cascade to fetch.
    """
    absent_columns = {name for name in costly_columns if not any(type(row) is dict and name in row for row in rows)}
    schema = schema.drop_columns(absent_columns)
    column_count = len(schema.columns)
    if schema.names:
        _check_object_rows(rows, schema.names)
    else:
        _check_list_rows(rows, column_count)

    columns = []
    for key, column in zip(schema.names or range(column_count), schema.columns, strict=True):
        values = [row[key] for row in rows]
        value_type = _get_value_type(column, booleans_as_numbers)
        for index, value in enumerate(values):
            if value is not None and not value_type.is_valid(value):
                actual = "a list or an object" if isinstance(value, list | dict) else f"{json.dumps(value):.60}"
                raise ValueError(f"rows[{index}][{key!r}] must be {value_type.description}, or null, not {actual}.")
        columns.append(values)
    return build_model_input(columns, schema)


def parse_number_fields(request: dict[str, Any], field_names: Collection[str]) -> dict[str, list[float]]:
    """Return those of `field_names` that `request` has. Each must be a list of one finite number per row."""
    fields = {name: request[name] for name in field_names if name in request}
    for name, values in fields.items():
        if type(values) is not list or len(values) != len(request["rows"]) or not all(map(_is_number, values)):
            raise ValueError(f'"{name}" must be a list with one finite number for each row.')
    return {name: list(map(float, values)) for name, values in fields.items()}


def build_openapi_request_body(
    schema: Schema, booleans_as_numbers: bool, costly_columns: Collection[str], **extra_fields: dict[str, Any]
) -> dict[str, Any]:
    """Return the OpenAPI `requestBody` for `rows` and `extra_fields`, which maps field names to their JSON Schemas."""
    value_schemas = [_get_value_type(column, booleans_as_numbers).json_schema for column in schema.columns]
    example_values = [
        column.categories[0] if column.categories else _get_value_type(column).example for column in schema.columns
    ]
    example_row: Any
    if schema.names:
        row_schema = _build_object_schema(dict(zip(schema.names, value_schemas, strict=True)), costly_columns)
        example_row = dict(zip(schema.names, example_values, strict=True))
    else:
        column_count = len(value_schemas)
        row_schema = {"type": "array", "prefixItems": value_schemas, "minItems": column_count, "maxItems": column_count}
        example_row = example_values
    rows_schema = {"type": "array", "items": row_schema, "minItems": 1, "maxItems": MAX_ROWS}
    content = {
        "schema": _build_object_schema({"rows": rows_schema, **extra_fields}, optional_names=["exposure"]),
        "example": {"rows": [example_row]},
    }
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def _check_list_rows(rows: list[Any], column_count: int) -> None:
    for index, row in enumerate(rows):
        if type(row) is not list or len(row) != column_count:
            raise ValueError(f"rows[{index}] must be a list of {column_count} values, as the columns have no names.")


def _check_object_rows(rows: list[Any], column_names: Sequence[str]) -> None:
    expected_keys = set(column_names)
    for index, row in enumerate(rows):
        if type(row) is not dict:
            raise ValueError(
                f"rows[{index}] must be an object with a value for each column: {_format_names(column_names)}."
            )
        if row.keys() != expected_keys:
            mismatches = []
            if missing_keys := expected_keys - row.keys():
                mismatches.append(f"lacks {_format_names(missing_keys)}")
            if unknown_keys := row.keys() - expected_keys:
                mismatches.append(f"has the unknown column {_format_names(unknown_keys)}")
            raise ValueError(
                f"rows[{index}] {' and '.join(mismatches)}. "
                "Send exactly the model's columns, with null for a missing value."
            )


def _build_object_schema(properties: dict[str, Any], optional_names: Collection[str] = ()) -> dict[str, Any]:
    required_names = [name for name in properties if name not in optional_names]
    return {"type": "object", "properties": properties, "required": required_names, "additionalProperties": False}


def _get_value_type(column: Column, booleans_as_numbers: bool = False) -> JsonValueType:
    has_numeric_categories = column.kind == "category" and not column.is_text  # possibly booleans in the training data
    if has_numeric_categories or (booleans_as_numbers and column.kind == "number"):
        return _NUMBER_OR_BOOLEAN
    return _VALUE_TYPE_BY_KIND[column.kind]


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        raise ValueError("an object has a duplicate key")
    return json_object


def _format_names(names: Collection[str]) -> str:
    return format_list([f"{name!r:.60}" for name in sorted(names)], _MAX_LISTED_NAMES)
