"""Resolve user-supplied column names and positions to column indices."""

import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_MAX_LISTED_NAMES = 10


def compute_column_order(names: Sequence[str], fitted_indices: dict[str, int]) -> list[int]:
    """Return the index in `names` of each fitted column. Raises ValueError if a column is missing or unexpected."""
    check_unique_names(names)
    input_indices = build_name_index(names)
    if input_indices.keys() != fitted_indices.keys():
        unexpected_names = input_indices.keys() - fitted_indices.keys()
        missing_names = fitted_indices.keys() - input_indices.keys()
        # This is scikit-learn's wording, which its estimator checks and its users' code match.
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            + _format_name_list("Feature names unseen at fit time", unexpected_names)
            + _format_name_list("Feature names seen at fit time, yet now missing", missing_names)
            + "Add, rename or drop columns so that X has those in feature_names_in_, in any order."
        )
    return [input_indices[name] for name in fitted_indices]


def check_unique_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise ValueError(f"X has {count} columns named {name!r}. Give each column a unique name.")


def build_name_index(names: Sequence[str] | None) -> dict[str, int]:
    return {name: index for index, name in enumerate(names or ())}


def resolve_column_index(column: Any, index_by_name: dict[str, int], n_columns: int) -> int:
    """Return the index of `column`, a name or a position. `index_by_name` is empty if the columns are unnamed."""
    if isinstance(column, str):
        if not index_by_name:
            raise ValueError(f"Column {column!r} is specified by name, but X has no column names. Pass its position.")
        if column not in index_by_name:
            raise ValueError(f"X has no column named {column!r}. Check the spelling and the letter case.")
        return index_by_name[column]
    if not isinstance(column, numbers.Integral) or isinstance(column, bool) or not 0 <= int(column) < n_columns:
        raise ValueError(f"A column must be a name or a position from 0 to {n_columns - 1}; got {column!r}.")
    return int(column)


def resolve_categorical_features(categorical_features: Any, names: Sequence[str] | None, n_columns: int) -> set[int]:
    """Return the indices of the columns that `categorical_features` selects by name, position or boolean mask."""
    if categorical_features is None:
        return set()
    if isinstance(categorical_features, str) and categorical_features == "from_dtype":  # scikit-learn's default
        return set()
    if isinstance(categorical_features, str) or not isinstance(categorical_features, Iterable):
        raise ValueError(
            f"categorical_features must be a list of names or positions, or a mask; got {categorical_features!r}."
        )
    entries = list(categorical_features)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != n_columns:
            raise ValueError(f"The categorical_features mask has {len(entries)} entries for {n_columns} columns.")
        return set(np.flatnonzero(entries).tolist())
    index_by_name = build_name_index(names)
    try:
        return {resolve_column_index(entry, index_by_name, n_columns) for entry in entries}
    except ValueError as error:
        raise ValueError(f"In categorical_features: {error}") from None


def _format_name_list(heading: str, names: Iterable[str]) -> str:
    """Return `heading` and a truncated bullet list of `names`, or an empty string if there are no names."""
    lines = [f"- {name}\n" for name in sorted(names)]
    if len(lines) > _MAX_LISTED_NAMES:
        lines[_MAX_LISTED_NAMES:] = [f"- and {len(lines) - _MAX_LISTED_NAMES} more\n"]
    return f"{heading}:\n{''.join(lines)}" if lines else ""
