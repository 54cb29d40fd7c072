"""Implement `boscage fit --scheduler`, in which the rows stay on the workers.

A first pass counts the rows and labels of each fragment and samples a few rows for the data checks. The workers then
read the fragments again, as the partitions of a Dask data frame.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from boscage.cli.commands.fit import MIN_ROWS_FOR_HOLDOUT, NO_HOLDOUT_NOTICE, fit_and_save
from boscage.cli.data_checks import check_training_data, describe_column
from boscage.cli.estimator_factory import EstimatorSpec, FitOptions
from boscage.cli.labelled_data import LabelledData, build_labelled_data, format_unlabelled_rows_notice
from boscage.cli.options import TrainingColumnOptions
from boscage.cli.output import print_notice
from boscage.cli.scheduler import Fragment, connect_to_scheduler, map_in_order, split_into_fragments
from boscage.cli.splits import infer_split_constraints
from boscage.cli.task_type import TaskType
from boscage.cli.training_file import (
    MAX_CLASSES,
    ColumnSelection,
    DatasetTotals,
    TrainingFile,
    normalize_target,
    resolve_task_and_target,
)
from boscage.data.splitting import draw_independent_positions
from boscage.estimators.capabilities import get_capabilities
from boscage.evaluation import Evaluation, evaluate
from boscage.io import ReadOptions, TableReader
from boscage.io.series import get_missing_mask

# isort: split
import dask
import dask.dataframe
import pandas as pd

# The data checks sample `_SAMPLE_ELEMENTS` (rows times columns), within these bounds on the row count.
_SAMPLE_ELEMENTS = 2**23
_MIN_SAMPLE_ROWS = 2_000
_MAX_SAMPLE_ROWS = 20_000
_MAX_HOLDOUT_ROWS = 1_000_000  # a single worker evaluates them
_MAX_LABEL_REPEATS = 2 * MAX_CLASSES  # no check of the target distinguishes higher counts

# The control character keeps these names distinct from the columns of any file.
_TARGET_COLUMN = "\1y"
_WEIGHT_COLUMN = "\1weight"
_GROUP_COLUMN = "\1group"


class _FragmentStatistics(NamedTuple):
    """The result of the first pass over the labelled rows of one fragment."""

    sample: pl.DataFrame
    row_count: int
    label_counts: dict[Any, int]  # truncated to MAX_CLASSES + 1 labels
    column_kinds: dict[str, str]


@dataclass(frozen=True)
class _HoldoutSampler:
    """Hold out about `fraction` of the rows by a rule that every worker can apply: the latest rows, or else by a hash.

    The hash is of the row's group, of its features if the file has copies, or else of its index.
    """

    seed: int
    fraction: float
    copy_columns: list[str]  # the features, or empty if the file has no copies
    last_training_date: pl.Series | None  # one value, named after the sorted date column

    @classmethod
    def from_sample(cls, sample: LabelledData, seed: int, fraction: float) -> _HoldoutSampler:
        last_training_date = None
        if sample.sorted_column:
            dates = sample.X.get_column(sample.sorted_column).sort()
            last_training_date = dates.slice(int((1 - fraction) * (len(dates) - 1)), 1)
        return cls(seed, fraction, [] if sample.copy_groups is None else sample.X.columns, last_training_date)

    def compute_mask(self, table: pl.DataFrame, first_row_index: int) -> pl.Series:
        if self.last_training_date is not None:
            return table.get_column(self.last_training_date.name) > self.last_training_date
        if _GROUP_COLUMN in table.columns:
            unit_keys = table[_GROUP_COLUMN].hash().to_numpy().astype(np.int64)
        elif self.copy_columns:
            unit_keys = _select_columns(table, self.copy_columns).hash_rows().to_numpy().astype(np.int64)
        else:
            unit_keys = first_row_index + np.arange(table.height)
        return pl.Series(draw_independent_positions(self.seed, unit_keys) < self.fraction)


def fit_on_scheduler(
    address: str,
    path: Path,
    read_options: ReadOptions,
    column_options: TrainingColumnOptions,
    task: TaskType | None,
    fit_options: FitOptions,
) -> None:
    """Run `fit_and_save` for the Parquet table at `path` on the cluster at `address`."""
    for option, is_set in ("--time", column_options.time), ("--merge-case", column_options.merge_case):
        if is_set:
            raise ValueError(f"{option} needs all the rows on one machine. Leave out either it or --scheduler.")
    reader = TableReader(path, read_options, [column_options.target])
    fragments = split_into_fragments(reader)
    selection = ColumnSelection.from_options(reader, column_options)
    file_row_count = fragments[-1][0].stop
    if (fit_options.holdout_fraction or 0) * file_row_count > _MAX_HOLDOUT_ROWS:
        raise ValueError(
            f"With --scheduler, --holdout may take at most {_MAX_HOLDOUT_ROWS:,} rows. Lower it, or omit it."
        )
    with connect_to_scheduler(address) as client:
        sample_size = np.clip(_SAMPLE_ELEMENTS / len(reader.column_names), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
        compute_statistics = partial(_compute_fragment_statistics, selection, sample_size / max(file_row_count, 1))
        results = list(map_in_order(client, compute_statistics, fragments))
        training_file = _merge_statistics(
            reader, selection, task, list(filter(None, results)), file_row_count, not column_options.shuffle
        )
        labelled_fragments = [fragment for fragment, result in zip(fragments, results, strict=True) if result]
        trainer = DistributedTrainer(labelled_fragments, selection, training_file.row_count)
        fit_and_save(training_file, fit_options, trainer)


def _merge_statistics(
    reader: TableReader,
    selection: ColumnSelection,
    task: TaskType | None,
    fragment_statistics: list[_FragmentStatistics],
    file_row_count: int,
    infers_order: bool,
) -> TrainingFile:
    """Resolve the task and run the data checks from the statistics of the fragments that have labelled rows.

    In the result, `data.X` is the sample and `data.y` holds each label up to `_MAX_LABEL_REPEATS` times, so their rows
    do not correspond.
    """
    target = str(selection.roles.target)
    if not fragment_statistics:
        raise ValueError(f"{reader.path} has no rows with a value for the target {target!r}.")
    row_count = sum(statistics.row_count for statistics in fragment_statistics)
    sample = pl.concat([statistics.sample for statistics in fragment_statistics])
    target_dtype = sample[_TARGET_COLUMN].dtype

    label_counts = Counter[Any]()
    for statistics in fragment_statistics:
        if len(label_counts) <= MAX_CLASSES:
            label_counts.update(statistics.label_counts)
    must_be_classification = task is TaskType.CLASSIFICATION or (not task and target_dtype == pl.String)
    if len(label_counts) > MAX_CLASSES and must_be_classification:
        raise ValueError(f"The target {target!r} has more than {MAX_CLASSES:,} distinct values, too many for classes.")
    labels = pl.Series("target", list(label_counts), target_dtype)
    repeat_counts = np.minimum(list(label_counts.values()), _MAX_LABEL_REPEATS)
    repeated_labels = labels.gather(np.repeat(np.arange(len(labels)), repeat_counts))
    resolved_task, y = resolve_task_and_target(normalize_target(repeated_labels, selection), task, target)

    notices = list(reader.notices)
    unlabelled_row_count = file_row_count - row_count
    if unlabelled_row_count:
        notices.append(format_unlabelled_rows_notice(unlabelled_row_count, target))
    data = LabelledData(
        X=_select_columns(sample, selection.feature_names),
        y=sample[_TARGET_COLUMN].cast(y.dtype).alias("target"),
        task=resolved_task,
        roles=selection.roles,
        dialect=reader.dialect,
        notices=tuple(notices),
        unlabelled_row_count=unlabelled_row_count,
    )
    data, warnings = check_training_data(data, selection.forced_columns, y)
    data = infer_split_constraints(data, infers_order)

    class_counts = dict(sorted(zip(labels.cast(y.dtype), label_counts.values(), strict=True)))
    column_kinds = {
        name: kind
        for statistics in fragment_statistics
        for name, kind in statistics.column_kinds.items()
        if kind != "empty"
    }
    columns = [{"name": name, "kind": column_kinds.get(name, "empty")} for name in data.X.columns]
    totals = DatasetTotals(row_count, class_counts if resolved_task is TaskType.CLASSIFICATION else None, columns)
    return TrainingFile(replace(data, y=y), task is None, warnings, totals)


@dataclass(frozen=True)
class DistributedTrainer:
    """A `Trainer` whose rows the workers read from `fragments`.

    The `data` that its methods take is a sample, which supplies the feature names, the task and the labels.
    """

    fragments: list[Fragment]
    selection: ColumnSelection
    row_count: int

    def fit_model(self, data: LabelledData, spec: EstimatorSpec, holdout: _HoldoutSampler | None = None) -> Any:
        suffix = ", without the held-out rows" if holdout else ""
        print_notice(f"Fitting {spec.model_type} on the cluster{suffix}")
        feature_names = data.X.columns
        column_names = [*feature_names, _TARGET_COLUMN]
        if data.roles.weight:
            column_names.append(_WEIGHT_COLUMN)
        if data.roles.group:
            column_names.append(_GROUP_COLUMN)
        selection = replace(self.selection, feature_names=feature_names)
        read_partition = partial(_read_training_partition, selection, data.y.dtype, holdout)
        with dask.config.set({"dataframe.convert-string": False}):
            meta = pd.DataFrame(columns=column_names, dtype=float)  # the fit takes the dtypes from the partitions
            frame = dask.dataframe.from_map(read_partition, self.fragments, meta=meta, enforce_metadata=False)
        dask_data = replace(
            data,
            X=frame[feature_names],
            y=frame[_TARGET_COLUMN],
            weights=frame[_WEIGHT_COLUMN] if data.roles.weight else None,
            groups=frame[_GROUP_COLUMN] if data.roles.group else None,
            times=frame[data.sorted_column] if data.sorted_column else None,
        )
        return spec.fit_estimator(data, show_progress=True, dask_data=dask_data)

    def fit_and_evaluate(
        self, data: LabelledData, spec: EstimatorSpec, holdout_fraction: float
    ) -> tuple[Any, Evaluation | None]:
        holdout = _HoldoutSampler.from_sample(data, spec.seed, holdout_fraction)
        selection = replace(self.selection, feature_names=data.X.columns)
        read_holdout = dask.delayed(partial(_read_holdout_rows, selection, data.y.dtype, holdout), pure=False)
        tables = dask.persist(*(read_holdout(dask.delayed(fragment, traverse=False)) for fragment in self.fragments))
        holdout_row_count = sum(dask.compute(*map(dask.delayed(len), tables)))
        if self.row_count < MIN_ROWS_FOR_HOLDOUT or not 0 < holdout_row_count < self.row_count:
            print_notice(NO_HOLDOUT_NOTICE)
            return None, None
        model = self.fit_model(data, spec, holdout)
        return model, dask.delayed(_evaluate_model)(dask.delayed(model, traverse=False), list(tables)).compute()


# The functions below run on the workers.


def _read_labelled_rows(selection: ColumnSelection, reader: TableReader) -> pl.DataFrame | None:
    """Return the features, target, weights and groups of the rows that have a target, or None if there are none."""
    batch = reader.read_all_rows()
    roles = selection.roles
    X, y = selection.read_features_and_target(batch)
    if get_missing_mask(y).all():
        return None
    # Groups stay as text, because integer codes would be local to this fragment.
    groups = [batch.infer_column(roles.group, as_text=True).alias(_GROUP_COLUMN)] if roles.group else []
    data = build_labelled_data(reader, batch, X.hstack(groups), y, TaskType.REGRESSION, roles)
    weights = [] if data.weights is None else [pl.Series(_WEIGHT_COLUMN, data.weights)]
    return data.X.hstack([data.y.alias(_TARGET_COLUMN), *weights])


def _compute_fragment_statistics(
    selection: ColumnSelection, sample_fraction: float, fragment: Fragment
) -> _FragmentStatistics | None:
    """Run the first pass over `fragment`. Return None if it has no labelled rows."""
    row_range, reader = fragment
    table = _read_labelled_rows(selection, reader)
    if table is None:
        return None
    column_kinds = {name: describe_column(table.get_column(name))["kind"] for name in selection.feature_names}
    is_sampled = np.random.default_rng(row_range.start).random(table.height) < sample_fraction
    is_sampled[0] = True  # so that the sample is not empty when few rows have a target
    label_counts = dict(table[_TARGET_COLUMN].value_counts().head(MAX_CLASSES + 1).rows())
    return _FragmentStatistics(table.filter(is_sampled).rechunk(), table.height, label_counts, column_kinds)


def _reread_labelled_rows(selection: ColumnSelection, target_dtype: pl.DataType, reader: TableReader) -> pl.DataFrame:
    """Read a fragment in which the first pass found labelled rows, and cast its target to `target_dtype`."""
    table = _read_labelled_rows(selection, reader)
    if table is None:
        raise ValueError(f"{reader.path} has changed during the fit.")
    return table.with_columns(table[_TARGET_COLUMN].cast(target_dtype))


def _read_training_partition(
    selection: ColumnSelection, target_dtype: pl.DataType, holdout: _HoldoutSampler | None, fragment: Fragment
) -> pd.DataFrame:
    row_range, reader = fragment
    table = _reread_labelled_rows(selection, target_dtype, reader)
    if holdout:
        table = table.filter(~holdout.compute_mask(table, row_range.start))
    return table.to_pandas(use_pyarrow_extension_array=True)


def _read_holdout_rows(
    selection: ColumnSelection, target_dtype: pl.DataType, holdout: _HoldoutSampler, fragment: Fragment
) -> pl.DataFrame:
    row_range, reader = fragment
    table = _reread_labelled_rows(selection, target_dtype, reader)
    return table.filter(holdout.compute_mask(table, row_range.start)).rechunk()


def _evaluate_model(model: Any, tables: list[pl.DataFrame]) -> Evaluation | None:
    """Evaluate `model` on the held-out rows. Return None if no row with a positive weight can be scored."""
    table = pl.concat(tables)
    if get_capabilities(model).has_classes:  # a class that the training rows lack cannot be scored
        table = table.filter(table[_TARGET_COLUMN].is_in(model.classes_.tolist()))
    weights = table.get_column(_WEIGHT_COLUMN, default=None)
    groups = table.get_column(_GROUP_COLUMN, default=None)
    if not table.height or (weights is not None and not weights.sum()):
        return None
    X = _select_columns(table, model.schema_.names)
    return evaluate(model, X, table[_TARGET_COLUMN], weights, groups, may_be_training_rows=False)


def _select_columns(table: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Select columns by literal name, since `DataFrame.select` interprets some names as patterns."""
    return pl.DataFrame([table.get_column(name) for name in names])
