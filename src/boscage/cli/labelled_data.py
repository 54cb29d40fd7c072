"""Hold rows with known targets, and read them from a file for a saved model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from boscage.cli.options import EvaluationColumnOptions, PredictOptions
from boscage.cli.task_type import TaskType
from boscage.cli.unseen_categories import UnseenCategoryCounts
from boscage.data.columns import Column
from boscage.data.provenance import OFFSET_ARGUMENTS, ColumnRoles, FileDialect
from boscage.data.schema import Schema
from boscage.data.targets import encode_groups, validate_times
from boscage.estimators.capabilities import get_capabilities
from boscage.io import ReadOptions, RowBatch, TableReader, resolve_model_columns
from boscage.io.series import get_missing_mask
from boscage.utils.formatting import format_count, format_list

_NUMERIC_COLUMN = Column(None, "number")


@dataclass(frozen=True, eq=False)
class LabelledData:
    """The rows of a file that have a target. `notices` tell the user what the reader skipped or assumed."""

    X: pl.DataFrame
    y: pl.Series
    task: TaskType
    roles: ColumnRoles
    weights: NDArray[np.float64] | None = None
    groups: NDArray[np.int32] | None = None
    times: NDArray[np.float64] | None = None
    dialect: FileDialect = field(default_factory=FileDialect)
    notices: tuple[str, ...] = ()
    unlabelled_row_count: int = 0  # rows of the file that were dropped for a missing target
    copy_groups: NDArray[np.int32] | None = None  # equal for the copies of a row
    sorted_column: str | None = None  # the date column from which `times` were inferred
    offset_arguments: dict[str, Any] = field(default_factory=dict)  # `offset` and `exposure`

    @property
    def split_groups(self) -> NDArray[np.int32] | None:
        """The codes of the rows that are not independent of each other: the groups, or else the copies."""
        return self.copy_groups if self.groups is None else self.groups

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, row_mask: NDArray[np.bool_]) -> LabelledData:
        """Return the rows where `row_mask` is true."""
        arrays = {name: getattr(self, name) for name in ("weights", "groups", "times", "copy_groups")}
        selected: dict[str, Any] = {name: values[row_mask] for name, values in arrays.items() if values is not None}
        selected["offset_arguments"] = {name: values[row_mask] for name, values in self.offset_arguments.items()}
        polars_mask = pl.Series(row_mask)
        return replace(self, X=self.X.filter(polars_mask).rechunk(), y=self.y.filter(polars_mask), **selected)


def read_labelled_data(
    model: Any, path: Path, read_options: ReadOptions, column_options: EvaluationColumnOptions
) -> LabelledData:
    """Read the file at `path` with the schema of `model`.

    The columns with a role are those of the model's fit, unless `column_options` overrides them.
    """
    provenance = model.schema_.provenance
    target = column_options.target or provenance.roles.target
    if target is None:
        raise ValueError("The model was not fitted by this command, so it does not know its target. Pass --target.")
    reader = TableReader(path, read_options, [target, *(model.schema_.names or ())], provenance.dialect)
    schema = get_available_schema(model, reader)
    notices = []
    column_by_role = {"weight": column_options.weight, "group": column_options.group}
    for role in column_by_role:
        fitted_name = getattr(provenance.roles, role)
        if column_by_role[role] or not fitted_name:
            continue
        if reader.has_column(fitted_name):
            column_by_role[role] = fitted_name
            notices.append(f"Took {fitted_name} for the {role}s, as at fit.")
        else:
            column_by_role[role] = None
            notices.append(f"The file has no column {fitted_name} for the {role}s, as at fit.")
    resolved_target = reader.resolve_column_name(target)
    id_names = tuple(reader.split_column_names(column_options.ids))
    offset_columns = resolve_offset_columns(model, reader, column_options, is_exposure_required=True)
    roles = ColumnRoles(resolved_target, id_names, column_by_role["weight"], column_by_role["group"], **offset_columns)
    excluded_columns = [
        name for name in (target, *roles.ids, roles.weight, roles.group, *offset_columns.values()) if name
    ]
    if resolved_target in resolve_model_columns(reader, schema, excluded_columns):
        raise ValueError(
            f"The model predicts from {target!r}, so that is not its target. Give --target another column."
        )
    batch = reader.read_all_rows(numeric_columns=find_numeric_columns(reader, schema, excluded_columns))
    capabilities = get_capabilities(model)
    if capabilities.has_classes and capabilities.target_count == 1:
        y = _read_class_labels(batch, target, capabilities.classes)
    else:
        y = batch.read_column(target, _NUMERIC_COLUMN)
    task = TaskType.CLASSIFICATION if capabilities.has_classes else TaskType.REGRESSION
    data = build_labelled_data(reader, batch, batch.read_model_columns(schema, excluded_columns), y, task, roles)
    notices += UnseenCategoryCounts.from_frame(data.X, schema).format_notices()
    return replace(data, notices=(*data.notices, *notices))


def resolve_offset_columns(
    model: Any, reader: TableReader, options: EvaluationColumnOptions | PredictOptions, is_exposure_required: bool
) -> dict[str, str]:
    """Return the file's columns for `offset` and `exposure`: those of `options`, or else those of the model's fit."""
    capabilities = get_capabilities(model)
    columns = {}
    for role in OFFSET_ARGUMENTS:
        fitted_name = getattr(model.schema_.provenance.roles, role)
        if name := getattr(options, role) or (fitted_name and reader.has_column(fitted_name) and fitted_name):
            if not capabilities.accepts_offsets:
                raise ValueError(f"--{role} applies only to boosting regressors; got {type(model).__name__}.")
            columns[role] = reader.resolve_column_name(name)
        elif role in capabilities.offset_arguments and (role == "offset" or is_exposure_required):
            raise ValueError(f"The model was fitted with an {role}. Name its column in {reader.path} with --{role}.")
    return columns


def read_offset_arguments(
    batch: RowBatch, columns: dict[str, str], row_mask: pl.Series | None = None
) -> dict[str, NDArray[np.float64]]:
    """Read and validate the `columns` for `offset` and `exposure`, in the rows of `row_mask` or in all rows."""
    arguments = {}
    for role, name in columns.items():
        values = batch.read_column(name, _NUMERIC_COLUMN).alias(role).cast(pl.Float64)
        is_valid = values.is_finite() & (values > 0) if role == "exposure" else values.is_finite()
        is_invalid = ~is_valid.fill_null(False)
        requirement = "must be an exposure above 0" if role == "exposure" else "must be a finite offset"
        _reject_invalid_rows(batch, name, is_invalid if row_mask is None else is_invalid & row_mask, requirement)
        arguments[role] = (values if row_mask is None else values.filter(row_mask)).to_numpy()
    return arguments


def get_available_schema(model: Any, reader: TableReader) -> Schema:
    """Return the schema of `model` without those of a cascade's costly columns that the file lacks."""
    costly_columns = model.costly_columns_ if get_capabilities(model).has_decisions else ()
    absent_columns = {name for name in costly_columns if not reader.has_column(name)}
    return model.schema_.drop_columns(absent_columns)


def find_numeric_columns(reader: TableReader, schema: Schema, excluded_columns: list[str]) -> set[str]:
    """Return the file's names of the numeric features that have no other role, so can be parsed as numbers at once."""
    feature_names = resolve_model_columns(reader, schema, excluded_columns)
    numeric_names = {
        name for name, column in zip(feature_names, schema.columns, strict=True) if column.kind == "number"
    }
    return numeric_names - set(map(reader.resolve_column_name, excluded_columns))


def build_labelled_data(
    reader: TableReader, batch: RowBatch, X: pl.DataFrame, y: pl.Series, task: TaskType, roles: ColumnRoles
) -> LabelledData:
    """Drop the rows without a target, and read and validate the weights, groups and times of the others."""
    y = y.alias("target")  # Polars interprets some column names as patterns
    target = str(roles.target)
    has_target = ~get_missing_mask(y)
    if not has_target.any():
        raise ValueError(f"{reader.path} has no rows with a value for the target {target!r}.")
    if y.dtype.is_float():
        _reject_invalid_rows(batch, target, y.is_infinite(), "is infinite. Correct it")

    def select_required_values(column_name: str, values: pl.Series, role: str) -> pl.Series:
        values = values.alias(role)
        is_missing = get_missing_mask(values) & has_target
        _reject_invalid_rows(batch, column_name, is_missing, f"is empty, but each row needs a {role}. Fill it in")
        return values.filter(has_target)

    weights = groups = times = None
    if roles.weight:
        values = batch.read_column(roles.weight, _NUMERIC_COLUMN).alias("weight").cast(pl.Float64)
        is_invalid = has_target & ((values < 0) | values.is_infinite())
        _reject_invalid_rows(batch, roles.weight, is_invalid, "must be a weight of 0 or more")
        weights = select_required_values(roles.weight, values, "weight").to_numpy()
    if roles.group:
        values = select_required_values(roles.group, batch.infer_column(roles.group, as_text=True), "group")
        groups = encode_groups(values, len(values))
    if roles.time:
        values = select_required_values(roles.time, batch.infer_column(roles.time), "time")
        if not (values.dtype.is_numeric() or values.dtype.is_temporal()):
            example = values.head(1).to_list()[0]
            raise ValueError(
                f"--time needs dates or numbers, but {roles.time!r} holds {example!r}. Pass --date-format."
            )
        times = validate_times(values, len(values))
    notices = reader.notices
    unlabelled_row_count = len(y) - int(has_target.sum())
    if unlabelled_row_count:
        notices.append(format_unlabelled_rows_notice(unlabelled_row_count, target))
        X = X.filter(has_target)
        y = y.filter(has_target)
    data = LabelledData(X, y, task, roles, weights, groups, times, reader.dialect, tuple(notices), unlabelled_row_count)
    return replace(data, offset_arguments=read_offset_arguments(batch, roles.offset_columns, has_target))


def format_unlabelled_rows_notice(row_count: int, target: str) -> str:
    return f"Left out {format_count(row_count, 'row')} with no value for {target}."


def _reject_invalid_rows(batch: RowBatch, column_name: str, is_invalid: pl.Series, error_message: str) -> None:
    """Raise ValueError with the location of the first invalid row, followed by `error_message`."""
    if is_invalid.any():
        raise ValueError(f"{batch.format_location(is_invalid.arg_true()[0], column_name)} {error_message}.")


def _are_formatted_floats(labels: pl.Series) -> bool:
    """Return whether `labels` came from floats: the classes 1.5 and 2 are stored as the strings "1.5" and "2.0"."""
    return labels.cast(pl.Float64, strict=False).cast(pl.String).equals(labels)


def _read_class_labels(batch: RowBatch, target: str, classes: NDArray[Any]) -> pl.Series:
    """Read the column `target` as labels from `classes`, and raise ValueError for any other label.

    Letter case is ignored unless two of the classes differ only in it.
    """
    labels = classes.tolist()
    has_text_labels = isinstance(labels[0], str)
    if has_text_labels and _are_formatted_floats(pl.Series(labels)):
        y = batch.read_column(target, _NUMERIC_COLUMN).alias("target").cast(pl.Float64).fill_nan(None)
    else:
        y = batch.read_column(target, Column(None, "category", tuple(labels))).alias("target")
    if has_text_labels:
        y = y.cast(pl.String)
        label_by_casefold = {label.casefold(): label for label in labels}
        if len(label_by_casefold) == len(labels):
            file_labels = y.drop_nulls().unique()
            model_labels = [label_by_casefold.get(label.casefold(), label) for label in file_labels]
            y = y.replace(file_labels, pl.Series(model_labels, dtype=pl.String))
    unknown_labels = {label for label in y.filter(~get_missing_mask(y)).unique() if label not in labels}
    if unknown_labels:
        row_index = next(index for index, label in enumerate(y) if label in unknown_labels)
        label = y[row_index]
        raise ValueError(
            f"{batch.format_location(row_index, target)}: {label!r} is not among the model's classes, "
            f"{format_list(labels)}. Correct it, or pass --missing {str(label)!r} to leave such rows out."
        )
    return y
