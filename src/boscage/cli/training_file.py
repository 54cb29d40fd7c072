"""Read a training file: assign roles to its columns, infer the task and check the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from boscage.cli.data_checks import check_training_data, describe_column
from boscage.cli.labelled_data import LabelledData, build_labelled_data
from boscage.cli.lazy_imports import import_scikit_learn
from boscage.cli.options import TrainingColumnOptions
from boscage.cli.output import print_notices, print_result
from boscage.cli.splits import infer_split_constraints
from boscage.cli.task_type import TaskType
from boscage.data.columns import Column
from boscage.data.provenance import ColumnRoles
from boscage.io import ReadOptions, RowBatch, TableReader
from boscage.io.series import is_integer_valued
from boscage.utils.formatting import format_count, format_list

MAX_CLASSES = 1000

_MAX_INFERRED_CLASSES = 20
_MIN_ROWS_PER_INFERRED_CLASS = 5  # on average
_MIN_ROWS_PER_CLASS = 2  # on average


class DatasetTotals(NamedTuple):
    """Statistics of all labelled rows. `class_counts` is None for regression."""

    row_count: int
    class_counts: dict[Any, int] | None
    column_descriptions: list[dict[str, Any]]


@dataclass(frozen=True)
class ColumnSelection:
    """The column options, resolved to the names that the file uses."""

    roles: ColumnRoles
    feature_names: list[str]
    text_columns: set[str]
    numeric_columns: set[str]
    merge_case: bool

    @classmethod
    def from_options(cls, reader: TableReader, options: TrainingColumnOptions) -> ColumnSelection:
        roles, feature_names = _assign_roles(reader, options)
        text_columns = set(_resolve_column_names(reader, options.text))
        numeric_columns = set(_resolve_column_names(reader, options.number))
        if conflicts := text_columns & numeric_columns:
            raise ValueError(f"Column {min(conflicts)!r} cannot be both text and numbers. Choose one.")
        return cls(roles, feature_names, text_columns, numeric_columns, options.merge_case)

    @property
    def forced_columns(self) -> set[str]:
        """The columns whose type `--text` or `--number` fixes."""
        return self.text_columns | self.numeric_columns

    def read_features_and_target(self, batch: RowBatch) -> tuple[pl.DataFrame, pl.Series]:
        y = self._read_column(batch, str(self.roles.target))
        features = [self._read_column(batch, name) for name in self.feature_names]
        return pl.DataFrame(features).rechunk(), normalize_target(y.alias("target"), self)

    def _read_column(self, batch: RowBatch, name: str) -> pl.Series:
        if name in self.numeric_columns:
            return batch.read_column(name, Column(name, "number"))
        return batch.infer_column(name, name in self.text_columns)


@dataclass(frozen=True)
class TrainingFile:
    """The checked contents of a training file. If `totals` is set, `data` is only a sample."""

    data: LabelledData
    is_task_inferred: bool = True
    warnings: Sequence[str] = ()
    totals: DatasetTotals | None = None

    @property
    def row_count(self) -> int:
        return self.totals.row_count if self.totals else len(self.data)

    def report_summary(self, as_json: bool) -> dict[str, Any]:
        """Print the notices, the warnings and, unless `as_json`, a summary. Return the summary for `--json`."""
        data = self.data
        totals = self.totals or _compute_totals(data)
        print_notices(data.notices, self.warnings)
        if not as_json:
            self._print_summary(totals)
        class_counts = totals.class_counts
        return {
            "task": data.task.value,
            "target": data.roles.target,
            "classes": class_counts and [{"label": label, "rows": count} for label, count in class_counts.items()],
            "rows": totals.row_count,
            "rows_without_target": data.unlabelled_row_count,
            "columns": totals.column_descriptions,
            "ids": data.roles.ids,
            "remarks": data.notices,
            "warnings": self.warnings,
        }

    def _print_summary(self, totals: DatasetTotals) -> None:
        row_count, class_counts, columns = totals
        task_suffix = " (inferred; --task overrides)" if self.is_task_inferred else ""
        print_result(f"Task: {self.data.task} of {self.data.roles.target}{task_suffix}")
        if class_counts:
            print_result(f"Classes: {format_list([f'{label} ({count:,})' for label, count in class_counts.items()])}")
        print_result(f"Data: {format_count(row_count, 'row')}, {format_count(len(columns), 'column')}")
        names_by_kind: dict[str, list[str]] = {}
        for column in columns:
            suffix = f" ({column['categories']:,})" if "categories" in column else ""
            names_by_kind.setdefault(column["kind"], []).append(column["name"] + suffix)
        for kind, names in names_by_kind.items():
            print_result(f"  {kind + ':':<10}{format_list(names)}")


def read_training_file(
    path: Path, read_options: ReadOptions, column_options: TrainingColumnOptions, task: TaskType | None
) -> TrainingFile:
    """Read and check all rows of the file at `path`. If `task` is None, infer it from the target."""
    reader = TableReader(path, read_options, [column_options.target])
    selection = ColumnSelection.from_options(reader, column_options)
    feature_names = set(selection.feature_names)
    batch = reader.read_all_rows(feature_names & selection.numeric_columns, feature_names - selection.forced_columns)
    import_scikit_learn()
    X, y = selection.read_features_and_target(batch)
    X = _drop_numeric_time_column(X, selection.roles.time)
    data = build_labelled_data(reader, batch, X, y, task or TaskType.REGRESSION, selection.roles)
    resolved_task, y = resolve_task_and_target(data.y, task, str(selection.roles.target))
    data, warnings = check_training_data(replace(data, y=y, task=resolved_task), selection.forced_columns)
    return TrainingFile(infer_split_constraints(data, not column_options.shuffle), task is None, warnings)


def resolve_task_and_target(y: pl.Series, task: TaskType | None, target: str) -> tuple[TaskType, pl.Series]:
    """Return `task`, inferred if it is None, and `y` cast for that task. `target` names the column in errors."""
    task = task or infer_task(y)
    if task is TaskType.CLASSIFICATION:
        return task, _to_class_labels(y, target)
    return task, _to_regression_targets(y, target)


def infer_task(y: pl.Series) -> TaskType:
    """Return classification for text, booleans or a few repeated integers, and regression otherwise."""
    if not y.dtype.is_numeric():
        return TaskType.CLASSIFICATION
    unique_values = y.unique()
    max_class_count = min(_MAX_INFERRED_CLASSES, max(2, len(y) // _MIN_ROWS_PER_INFERRED_CLASS))
    if len(unique_values) <= max_class_count and is_integer_valued(unique_values):
        return TaskType.CLASSIFICATION
    return TaskType.REGRESSION


def normalize_target(y: pl.Series, selection: ColumnSelection) -> pl.Series:
    """Validate the dtype of `y`, replace blank labels with null, and handle labels that differ only in letter case.

    Such labels are an error unless `--merge-case` maps them to the most frequent variant or `--text` keeps them apart.
    """
    target = str(selection.roles.target)
    if y.dtype in (pl.Categorical, pl.Enum):
        y = y.cast(pl.String)
    if y.dtype == pl.String:
        y = y.set(y.str.strip_chars().eq_missing(""), None)
    if not (y.dtype.is_numeric() or y.dtype in (pl.String, pl.Boolean, pl.Null)):
        raise ValueError(f"The target {target!r} holds {y.dtype.base_type()} values. Choose one of numbers or text.")
    if y.dtype != pl.String or (target in selection.text_columns and not selection.merge_case):
        return y
    labels_by_frequency = y.drop_nulls().value_counts().sort("count", y.name, descending=[True, False])[y.name]
    canonical_by_casefold: dict[str, str] = {}
    replacements = {}
    for label in labels_by_frequency:
        canonical_label = canonical_by_casefold.setdefault(label.strip().casefold(), label)
        if canonical_label != label and not selection.merge_case:
            raise ValueError(
                f"The target {target!r} holds both {canonical_label!r} and {label!r}. "
                f"Pass --merge-case if they are one class, or --text {target!r} if they are two."
            )
        replacements[label] = canonical_label
    return y.replace(replacements) if selection.merge_case else y


def _compute_totals(data: LabelledData) -> DatasetTotals:
    is_classification = data.task is TaskType.CLASSIFICATION
    class_counts = dict(data.y.value_counts().sort(data.y.name).rows()) if is_classification else None
    return DatasetTotals(len(data), class_counts, list(map(describe_column, data.X)))


def _resolve_column_names(reader: TableReader, option_values: list[str] | None) -> list[str]:
    """Return the file's names of the columns in a repeatable, comma-separated option."""
    return list(map(reader.resolve_column_name, reader.split_column_names(option_values)))


def _assign_roles(reader: TableReader, options: TrainingColumnOptions) -> tuple[ColumnRoles, list[str]]:
    """Return the column roles and the feature names, both with the names that the file uses."""
    weight, group, time, offset, exposure = (
        name and reader.resolve_column_name(name)
        for name in (options.weight, options.group, options.time, options.offset, options.exposure)
    )
    target = reader.resolve_column_name(options.target)
    id_names = tuple(dict.fromkeys(_resolve_column_names(reader, options.ids)))
    excluded_columns = {*id_names, *_resolve_column_names(reader, options.ignore), weight, group, offset, exposure}
    if time and options.shuffle:
        raise ValueError("--time orders the rows and --shuffle ignores their order. Pass only one.")
    if target in excluded_columns or target == time:
        raise ValueError(f"Column {target!r} is the target, so it can have no other role. Name it only once.")
    feature_names = [name for name in reader.column_names if name not in excluded_columns and name != target]
    if not feature_names:
        raise ValueError(f"{reader.path} has no column to learn from besides the target {target!r}.")
    return ColumnRoles(target, id_names, weight, group, time, offset, exposure), feature_names


def _drop_numeric_time_column(X: pl.DataFrame, time_name: str | None) -> pl.DataFrame:
    """Return `X` without the `--time` column, unless it holds dates, whose calendar features the model needs."""
    columns = [column for column in X if column.name != time_name or column.dtype in (pl.Date, pl.Datetime)]
    if not columns:
        raise ValueError(f"There is no column to learn from besides the --time column {time_name!r}.")
    return pl.DataFrame(columns)


def _to_class_labels(y: pl.Series, target: str) -> pl.Series:
    """Validate the class count, and cast numeric labels to Int64 if they are integers and to String otherwise."""
    class_count = y.n_unique()
    if class_count < 2:
        raise ValueError(f"The target {target!r} is {y[0]!r} in every row. Give rows of at least two classes.")
    if class_count > min(MAX_CLASSES, max(_MAX_INFERRED_CLASSES, len(y) // _MIN_ROWS_PER_CLASS)):
        hint = "Pass --task regression" if y.dtype.is_numeric() else "Merge rare values or choose another target"
        raise ValueError(
            f"The target {target!r} has {class_count:,} distinct values in {len(y):,} rows, too many for classes "
            f"(the limit is {MAX_CLASSES:,}, and one for every {_MIN_ROWS_PER_CLASS} rows). {hint}."
        )
    if not y.dtype.is_numeric():
        return y
    return y.cast(pl.Int64 if is_integer_valued(y) else pl.String)


def _to_regression_targets(y: pl.Series, target: str) -> pl.Series:
    if y.dtype == pl.String:
        raise ValueError(
            f"The target {target!r} holds text such as {y[0]!r}, but regression needs numbers. "
            f"Pass --number {target!r} to read it so, or leave out --task."
        )
    return y.cast(pl.Float64)
