"""Serialize the columns of a schema to the JSON of a model file, and deserialize them.

Each categorical column and each column with a time zone has one entry. Other consecutive columns of one kind are stored
in one entry, which lists their names or, if they are unnamed, holds one dot per column: with a plain count, a small
file could exhaust memory.
"""

import operator
from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from typing import Any, get_args

from boscage.data.columns import Column
from boscage.data.time_zones import load_offset_table
from boscage.data.values import Category, ColumnKind

_NON_CATEGORICAL_KINDS = tuple(kind for kind in get_args(ColumnKind) if kind != "category")


def group_columns_by_kind(columns: Sequence[Column]) -> list[Sequence[Column]]:
    """Split `columns` into groups of consecutive columns of the same kind."""
    # The schema of a matrix repeats one object, which `count` detects without an attribute access per column.
    if columns and columns[0] is columns[-1] and columns.count(columns[0]) == len(columns):
        return [columns]
    return [list(group) for _, group in groupby(columns, operator.attrgetter("kind"))]


def serialize_column_groups(groups: list[Sequence[Column]]) -> Iterator[dict[str, Any]]:
    """Yield the JSON entries for the result of `group_columns_by_kind`."""
    for group in groups:
        has_time_zone = group[0].kind == "datetime" and any(column.time_zone for column in group)
        if group[0].kind == "category" or has_time_zone or len(group) == 1:
            yield from map(_serialize_column, group)
        elif group[0].name is None:
            yield {"kind": group[0].kind, "unnamed": "." * len(group)}
        else:
            yield {"kind": group[0].kind, "names": [column.name for column in group]}


def deserialize_columns(entries: list[Any]) -> tuple[Column, ...]:
    """Build columns from untrusted JSON `entries`, or raise ValueError."""
    groups = list(map(_deserialize_entry, entries))
    columns = groups[0] if len(groups) == 1 else tuple([column for group in groups for column in group])
    is_named = any(group[0].name is not None for group in groups)
    if is_named and len({column.name for column in columns} - {None}) < len(columns):
        raise ValueError("The columns of the schema must all have distinct names, or all be unnamed.")
    return columns


def _serialize_column(column: Column) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": column.name, "kind": column.kind}
    if column.is_text:
        entry["text"] = list(column.categories)
    elif column.kind == "category":
        # Stored as strings, because JSON has no infinity and many JSON parsers round long integers.
        entry["numbers"] = list(map(repr, column.categories))
    if column.is_pandas_categorical:
        entry["declared"] = True
    if column.is_pruned:
        entry["pruned"] = True
    if column.time_zone:
        entry["zone"] = column.time_zone
    return entry


def _deserialize_entry(entry: Any) -> tuple[Column, ...]:
    """Return the one or more columns that an untrusted `entry` describes."""
    match entry:
        case {"kind": "category", "name": str() | None as name, **other_fields}:
            is_pandas_categorical = other_fields.pop("declared", False) is True
            is_pruned = other_fields.pop("pruned", False) is True
            match list(other_fields.items()):
                case [("text" | "numbers" as key, list(strings))]:
                    categories = _parse_categories(strings, as_text=key == "text")
                    return (Column(name, "category", categories, is_pandas_categorical, is_pruned=is_pruned),)
        case {"kind": "datetime", "name": str() | None as name, "zone": str(time_zone)} if len(entry) == 3:
            load_offset_table(time_zone)  # raises ValueError for an unknown zone
            return (Column(name, "datetime", time_zone=time_zone),)
        case {"kind": kind, **other_fields} if kind in _NON_CATEGORICAL_KINDS:
            match list(other_fields.items()):
                case [("name", str() | None as name)]:
                    return (Column(name, kind),)
                case [("names", list(names))] if set(map(type, names)) == {str}:
                    return tuple(map(Column, names, repeat(kind)))
                case [("unnamed", str(dots))] if dots:
                    return (Column(None, kind),) * len(dots)
    raise ValueError("Each column entry of the schema must have a name, a known kind and, if categorical, categories.")


def _parse_categories(strings: list[Any], as_text: bool) -> tuple[Category, ...]:
    """Validate the stored categories of a column, and parse them as numbers unless `as_text`."""
    if set(map(type, strings)) != {str}:
        raise ValueError("A categorical column of the schema must list one or more categories, as strings.")
    categories = strings
    if not as_text:
        try:
            categories = [int(text) if text.lstrip("-").isdigit() else float(text) for text in strings]
        except ValueError:
            raise ValueError("A numeric categorical column of the schema has a non-numeric category.") from None
    starts_with_nan = categories[0] != categories[0]  # any later NaN fails the comparison below
    if starts_with_nan or not all(map(operator.lt, categories, categories[1:])):
        raise ValueError("The categories of a column of the schema must be distinct, sorted and not NaN.")
    return tuple(categories)
