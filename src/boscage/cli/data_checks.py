"""Check training data for ID columns, target leakage and rare classes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from boscage.cli.labelled_data import LabelledData
from boscage.cli.task_type import TaskType
from boscage.data.schema import Schema
from boscage.io.series import TEXT_TYPES, get_unique_values, is_integer_valued
from boscage.utils.formatting import format_count, format_list

MAX_CATEGORIES = 100_000

_MIN_ID_ROWS = 20  # in fewer rows, unique values are no evidence of an ID
_MIN_ID_UNIQUE_FRACTION = 0.95
_MAX_EXAMPLE_LENGTH = 40
_ID_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_])|^(index|row[\W_]?(number|no)?|unnamed: 0)$)|[a-z](Id|ID)$",
)
_MIN_CLASS_ROWS = 10

# The leak check samples `_LEAK_SAMPLE_ELEMENTS` (rows times columns), within these bounds on the row count.
_LEAK_SAMPLE_ELEMENTS = 2**21
_MIN_LEAK_SAMPLE_ROWS = 2_000
_MAX_LEAK_SAMPLE_ROWS = 20_000
# A column leaks if sorting by it leaves at most this fraction of the target's variation between adjacent rows.
_MAX_LEAK_VARIATION_RATIO = {TaskType.CLASSIFICATION: 0.05, TaskType.REGRESSION: 0.01}
_MIN_EXPECTED_TARGET_CHANGES = 10

_COLUMN_KIND_BY_DTYPE = {
    pl.Boolean: "boolean",
    pl.Date: "datetime",
    pl.Datetime: "datetime",
    pl.Duration: "duration",
    pl.Time: "duration",
}


def check_training_data(
    data: LabelledData, forced_columns: Collection[str], all_targets: pl.Series | None = None
) -> tuple[LabelledData, list[str]]:
    """Return `data` without the columns that can only be IDs, and a list of warnings.

    `forced_columns` are never dropped. If `data` is a sample, `all_targets` must hold every row of each rare class.
    """
    data, warnings = _check_columns(data, forced_columns)
    warnings += _check_target_leakage(data)
    warnings += _check_rare_classes(data if all_targets is None else replace(data, y=all_targets))
    return data, warnings


def describe_column(column: pl.Series) -> dict[str, Any]:
    """Return the column's name, its kind and, for text, its category count, as `--json` prints them."""
    missing_count = column.null_count()
    if missing_count == len(column):
        return {"name": column.name, "kind": "empty"}
    if column.dtype in TEXT_TYPES:
        return {"name": column.name, "kind": "category", "categories": _count_unique_values(column)}
    return {"name": column.name, "kind": _COLUMN_KIND_BY_DTYPE.get(column.dtype.base_type(), "number")}


def _check_columns(data: LabelledData, forced_columns: Collection[str]) -> tuple[LabelledData, list[str]]:
    """Drop ID columns, and warn of possible IDs and of categories that differ only in letter case.

    If `data` has no ID column, the first dropped column that is unique in every row gets that role.
    """
    kept_columns, id_names, warnings = [], [], []
    for column in data.X:
        name = column.name
        values = column.alias("values")  # Polars interprets some column names as patterns
        is_forced = name in forced_columns
        is_text = values.dtype in TEXT_TYPES
        has_id_name = bool(_ID_NAME_PATTERN.search(name))
        may_be_integer_id = (
            values.dtype.is_numeric() and (has_id_name or _has_row_index_range(values)) and is_integer_valued(values)
        )
        unique_count = _count_unique_values(values) if is_text or may_be_integer_id else 0
        looks_like_id = (
            not is_forced and len(data) >= _MIN_ID_ROWS and unique_count >= _MIN_ID_UNIQUE_FRACTION * len(data)
        )
        if looks_like_id and (is_text or has_id_name):
            example = str(values.drop_nulls()[0])[:_MAX_EXAMPLE_LENGTH].removesuffix(".0")
            if unique_count == len(data):
                id_names.append(name)
            warnings.append(
                f"{name} looks like an ID, with {unique_count:,} values such as {example!r} "
                f"in {len(data):,} rows, so it is left out. "
                f"Pass --id or --ignore to confirm that, or --{'text' if is_text else 'number'} to learn from it."
            )
            continue
        if is_text and unique_count > MAX_CATEGORIES:
            raise ValueError(
                f"Column {name!r} has {unique_count:,} distinct categories, but the limit is {MAX_CATEGORIES:,}. "
                "Name it with --ignore, --id or --group, or merge its rare values."
            )
        if looks_like_id:
            warnings.append(f"{name} looks like an ID, since it counts the rows. If it is one, pass --id {name!r}.")
        elif has_id_name and unique_count > _MIN_ID_ROWS and not is_forced:
            warnings.append(
                f"{name} looks like an ID that several rows share. If new rows will have other IDs, "
                f"the score will be too good: pass --group {name!r}."
            )
        if is_text and not is_forced and (variants := _find_case_variants(values)):
            warnings.append(
                f"{name} holds both {variants[0]!r} and {variants[1]!r}, which are learned as two categories. "
                f"Spell them alike if they are one, or pass --text {name!r} to confirm."
            )
        kept_columns.append(column)
    if not kept_columns:
        raise ValueError(f"There is no column to learn from: {warnings[0]}")
    roles = replace(data.roles, ids=data.roles.ids or tuple(id_names[:1]))
    return replace(data, X=pl.DataFrame(kept_columns), roles=roles), warnings


def _count_unique_values(values: pl.Series) -> int:
    """Count the unique values other than null."""
    return values.n_unique() - (1 if values.has_nulls() else 0)


def _find_case_variants(values: pl.Series) -> list[str]:
    """Return the first set of categories, in sort order, that differ only in letter case, or an empty list."""
    categories = get_unique_values(values)
    variant_counts = Counter(map(str.lower, categories))
    if len(variant_counts) == len(categories):
        return []
    variants = sorted(category for category in categories if variant_counts[category.lower()] > 1)
    return [category for category in variants if category.lower() == variants[0].lower()]


def _has_row_index_range(values: pl.Series) -> bool:
    """Return whether `values` spans the same range as consecutive row indices would."""
    return not values.has_nulls() and values.max() - values.min() == len(values) - 1  # type: ignore[operator]


def _check_target_leakage(data: LabelledData) -> Iterator[str]:
    """Yield a warning for each column that alone determines the target.

    A sample of the rows is sorted by the column. It leaks if adjacent rows then differ far less in their targets than
    in a random order: in how often the class changes, or for regression in the mean squared difference of the ranks.
    """
    max_sample_size = int(np.clip(_LEAK_SAMPLE_ELEMENTS // data.X.width, _MIN_LEAK_SAMPLE_ROWS, _MAX_LEAK_SAMPLE_ROWS))
    sample_size = min(len(data), max_sample_size)
    row_indices = np.random.default_rng(0).choice(len(data), sample_size, replace=False)
    schema, table = Schema.infer_and_encode(data.X[row_indices])
    is_classification = data.task is TaskType.CLASSIFICATION
    ranks = data.y.gather(row_indices).rank().to_numpy().astype(np.float64)
    rank_counts = np.unique(ranks, return_counts=True)[1]
    change_probability = 1 - np.square(rank_counts / sample_size).sum()
    expected_variation = change_probability if is_classification else 2 * ranks.var()
    for index, column in enumerate(schema.columns):
        values = table.get_column(index)  # type: ignore[union-attr]
        differences = _compute_adjacent_rank_differences(values, ranks, column.kind == "category")
        if len(differences) < sample_size / 2 or len(differences) * change_probability < _MIN_EXPECTED_TARGET_CHANGES:
            continue
        variation = np.mean(differences != 0 if is_classification else differences**2)
        if variation <= _MAX_LEAK_VARIATION_RATIO[data.task] * expected_variation:
            yield (
                f"{column.name} gives the target away: it alone predicts {data.roles.target} almost perfectly, "
                f"which is often a leak. Unless it is known before the outcome is, pass --ignore {column.name!r}."
            )


def _compute_adjacent_rank_differences(
    values: NDArray[Any], ranks: NDArray[np.float64], is_categorical: bool
) -> NDArray[Any]:
    """Return the differences of `ranks` between rows that are adjacent when sorted by `values`.

    Category codes have no order, so for them only pairs within one category count.
    """
    order = np.argsort(values)
    differences = np.diff(ranks[order])
    if not is_categorical:
        return differences
    is_same_category = np.diff(np.nan_to_num(values[order], nan=-1)) == 0
    return differences[is_same_category]


def _check_rare_classes(data: LabelledData) -> Iterator[str]:
    """Yield one warning if any class has fewer than `_MIN_CLASS_ROWS` rows."""
    if data.task is not TaskType.CLASSIFICATION:
        return
    class_counts = data.y.value_counts().sort("count", data.y.name).rows()
    rare_classes = [
        f"{label} ({format_count(count, 'row')})" for label, count in class_counts if count < _MIN_CLASS_ROWS
    ]
    if rare_classes:
        noun = "classes" if len(rare_classes) > 1 else "class"
        yield (
            f"Too rare to learn, with fewer than {_MIN_CLASS_ROWS} rows: the {noun} "
            f"{format_list(rare_classes)}. Add such rows, or merge classes."
        )
