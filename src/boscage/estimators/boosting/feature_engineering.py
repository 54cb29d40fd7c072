"""Features that boosting derives from one column each, and appends after the user's columns.

A column with many categories gains each category's frequency and its *target encoding*: the mean target, or the
fraction of each class, shrunk toward the overall mean. A training row is encoded from the other folds only, so that its
own target cannot leak. A category with few rows is encoded like an unseen one, because its mean would disclose their
targets. A date column gains calendar features.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from boscage.data.schema import Schema
from boscage.data.table import DenseTable, Table
from boscage.estimators.boosting.calendar_features import (
    CALENDAR_FEATURE_COUNT,
    compute_calendar_features,
    compute_training_calendar_features,
)
from boscage.estimators.boosting.training_data import TrainingData
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Bools, Floats, Floats2D, Ints
from boscage.numerics.fixed_point import compute_exact_mean, round_for_exact_sum
from boscage.numerics.rng import hash_row_indices
from boscage.objectives.base import Objective
from boscage.parallel.collective import allreduce_sum, get_global_row_indices
from boscage.trees.model import TreeEnsemble

ENCODING_FOLDS = 5
_MAX_UNENCODED_CATEGORIES = 48  # up to this many, splitting on sets of categories is as accurate
_PRIOR_ROWS = 10.0
_MIN_ENCODED_ROWS = 5  # a category with fewer rows has no statistics
# The trees can split on those categories of an encoded column that have this many rows, and this fraction of all rows.
_MIN_SPLIT_ROWS = 10
_MIN_SPLIT_FRACTION = 0.001
# If fewer training rows than this are treated as unseen in a column, random rows are added, up to this fraction.
_MIN_UNSEEN_ROWS = 50
_MAX_DROPOUT_FRACTION = 0.02


@register_serializable("DerivedFeatures")
@dataclass(frozen=True, eq=False)
class DerivedFeatures:
    # By column. An encoding has a row for each category, then one for unseen categories and one for missing values,
    # and a column for each derived feature.
    target_encodings: dict[int, Floats2D]
    date_columns: list[int]
    time_zones: dict[int, str] = field(default_factory=dict)  # of the date columns that are not in UTC

    @property
    def source_columns(self) -> Ints:
        """The column that each derived feature comes from."""
        feature_counts = [encoding.shape[1] for encoding in self.target_encodings.values()]
        feature_counts += [CALENDAR_FEATURE_COUNT] * len(self.date_columns)
        return np.repeat(np.array([*self.target_encodings, *self.date_columns], np.int64), feature_counts)

    def append_to(self, table: Table) -> Table:
        """Return `table`, which holds new rows, with the derived features."""
        if not self.target_encodings and not self.date_columns:
            return table
        assert isinstance(table, DenseTable)  # a sparse table has only numeric columns
        columns = [table.get_column(column) for column in range(table.n_columns)]
        for column, encoding in self.target_encodings.items():
            columns.extend(encoding.take(_get_encoding_rows(table, column, len(encoding)), axis=0).T)
        for column in self.date_columns:
            columns.extend(compute_calendar_features(columns[column], self.time_zones.get(column)).T)
        return DenseTable.from_columns(columns)

    def extend_row(self, row: NDArray[Any] | list[float]) -> NDArray[Any] | list[float]:
        """Append the derived features to one encoded row. A row that is an array has only numeric columns."""
        if isinstance(row, list):
            for column, encoding in self.target_encodings.items():
                code = row[column]
                row += encoding[-1 if math.isnan(code) else int(code)].tolist()
            for column in self.date_columns:
                row += compute_calendar_features(np.array([row[column]]), self.time_zones.get(column))[0].tolist()
        return row

    def clear_unused_features(self, trees: TreeEnsemble) -> Self:
        """Return a copy whose encodings are 0 in the features on which `trees` have no split."""
        is_used = np.bincount(trees.splits["feature"], minlength=trees.n_features) > 0
        start = trees.n_features - len(self.source_columns)
        encodings = {}
        for column, encoding in self.target_encodings.items():
            encodings[column] = np.where(is_used[start : start + encoding.shape[1]], encoding, 0.0)
            start += encoding.shape[1]
        return replace(self, target_encodings=encodings)

    def find_encoded_codes(self) -> dict[int, Ints]:
        """Return the codes of each encoded column whose encoding differs from that of an unseen category."""
        return {
            column: np.flatnonzero((encoding[:-2] != encoding[-2]).any(axis=1))
            for column, encoding in self.target_encodings.items()
        }

    def replace_codes(self, old_codes_by_column: dict[int, Ints]) -> Self:
        """Return a copy that encodes each code `c` of a column as these features encode `old_codes[c]`."""
        encodings = {
            column: encoding[old_codes_by_column[column]] if column in old_codes_by_column else encoding
            for column, encoding in self.target_encodings.items()
        }
        return replace(self, target_encodings=encodings)

    def is_valid_for(self, schema: Schema) -> bool:
        """Return whether these features, read from a file, can be derived from the columns of `schema`."""
        if not all(0 <= column < len(schema.columns) for column in (*self.target_encodings, *self.date_columns)):
            return False
        for column, encoding in self.target_encodings.items():
            categories = schema.columns[column].categories
            if not categories or encoding.dtype != np.float64 or encoding.shape[:-1] != (len(categories) + 2,):
                return False
        are_dates = all(schema.columns[column].kind == "datetime" for column in self.date_columns)
        return are_dates and self.time_zones == get_time_zones(schema, self.date_columns)

    def _to_state(self) -> dict[str, object]:
        state: dict[str, object] = {"lookups": self.target_encodings, "dates": self.date_columns}
        return state | {"zones": self.time_zones} if self.time_zones else state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        encodings = {int(column): encoding for column, encoding in state["lookups"].items()}
        return cls(encodings, [int(column) for column in state["dates"]], dict(state.get("zones", {})))


def get_time_zones(schema: Schema, date_columns: list[int]) -> dict[int, str]:
    """Return the zone of each of `date_columns` that has one."""
    return {column: zone for column in date_columns if (zone := schema.columns[column].time_zone)}


def find_derivable_columns(schema: Schema, is_monotone: Bools) -> tuple[list[int], list[int]]:
    """Return the columns to target-encode, and the date columns that have no monotone constraint."""
    columns = list(enumerate(schema.columns))
    return (
        [index for index, column in columns if len(column.categories or ()) > _MAX_UNENCODED_CATEGORIES],
        [index for index, column in columns if column.kind == "datetime" and not is_monotone[index]],
    )


def extend_interaction_constraints(
    groups: list[list[int]] | int, source_columns: Ints, n_columns: int
) -> list[list[int]] | int:
    """Add each derived feature to the interaction groups of its source column."""
    if isinstance(groups, int):
        return groups
    return [group + (n_columns + np.flatnonzero(np.isin(source_columns, group))).tolist() for group in groups]


def derive_features(
    schema: Schema,
    columns: tuple[list[int], list[int]],
    objective: Objective,
    datasets: list[TrainingData],
    fold_positions: Floats,
) -> tuple[DerivedFeatures, list[Table]]:
    """Return the features derived from `columns` of the first dataset, and each dataset's table with them."""
    table, labels, _ = datasets[0]
    derived = DerivedFeatures({}, [])
    if any(columns):
        targets, weights = objective.get_encoding_targets(labels)
        fold_indices = (fold_positions * ENCODING_FOLDS).astype(np.int64)
        derived, table = fit_derived_features(schema, table, columns, targets, weights, fold_indices)
    return derived, [table, *(derived.append_to(dataset.table) for dataset in datasets[1:])]


def fit_derived_features(
    schema: Schema,
    table: Table,
    columns: tuple[list[int], list[int]],
    encoding_targets: Floats2D,
    weights: Floats,
    fold_indices: Ints,
) -> tuple[DerivedFeatures, Table]:
    """Return the derived features for new rows, and the training table with its out-of-fold features.

    `columns` is from `find_derivable_columns`. `encoding_targets` has shape (n_statistics, n_rows).
    """
    assert isinstance(table, DenseTable)
    encoded_indices, date_columns = columns
    weights = weights / compute_exact_mean(weights[weights > 0], None)
    deviations = [
        round_for_exact_sum((targets - compute_exact_mean(targets, weights)) * weights) for targets in encoding_targets
    ]
    row_statistics = [weights > 0, round_for_exact_sum(weights), *deviations]
    encodings = {}
    features = [table.get_column(column) for column in range(table.n_columns)]
    for column in encoded_indices:
        code_count = len(schema.columns[column].categories) + 2
        encoding_rows = _get_encoding_rows(table, column, code_count)
        buckets = encoding_rows * ENCODING_FOLDS + fold_indices
        bucket_sums = [np.bincount(buckets, values, code_count * ENCODING_FOLDS) for values in row_statistics]
        fold_sums = allreduce_sum(np.transpose(bucket_sums)).reshape(code_count, ENCODING_FOLDS, -1)
        totals = fold_sums.sum(axis=1, keepdims=True)
        out_of_fold = totals - fold_sums  # exact, so no rounding error reveals a row's own target
        out_of_fold[:, :, 0] = np.maximum(totals[:, :, 0] - 1, 0)  # like a new row, a row counts only the others
        encodings[column] = _compute_encoding(totals[:, 0])
        row_counts = totals[:, 0, 0]
        dropout_rows = _draw_dropout_rows(column, table.n_rows, row_counts)
        encoding_rows[dropout_rows] = code_count - 2
        buckets[dropout_rows] = (code_count - 2) * ENCODING_FOLDS
        features.extend(_compute_encoding(out_of_fold.reshape(code_count * ENCODING_FOLDS, -1))[buckets].T)
        # The column itself remains, since an encoding cannot express an interaction, such as a slope per category.
        features[column] = _compute_split_codes(row_counts).astype(features[column].dtype)[encoding_rows]
    time_zones = get_time_zones(schema, date_columns)
    for column in date_columns:
        time_zone = time_zones.get(column)
        features.extend(compute_training_calendar_features(features[column], time_zone, encoding_targets, weights).T)
    return DerivedFeatures(encodings, date_columns, time_zones), DenseTable.from_columns(features)


def _draw_dropout_rows(seed: int, local_row_count: int, row_counts: Floats) -> Ints:
    """Return the rows to treat as unseen. Without them, a few rare categories would determine the unseen prediction."""
    unencoded_row_count = row_counts[row_counts <= _MIN_ENCODED_ROWS].sum()  # a training row counts only the others
    probability = np.clip((_MIN_UNSEEN_ROWS - unencoded_row_count) / row_counts.sum(), 0, _MAX_DROPOUT_FRACTION)
    hashes = hash_row_indices(seed + 1, local_row_count, get_global_row_indices())  # `sample_rows` uses seed 0
    return np.flatnonzero(hashes < int(probability * 2.0**63))


def _compute_split_codes(row_counts: Floats) -> Floats:
    """Return the code that the trees see for each row of an encoding. A rare category has the code for unseen."""
    is_rare = row_counts < max(_MIN_SPLIT_ROWS, _MIN_SPLIT_FRACTION * row_counts.sum())
    codes = np.where(is_rare, len(row_counts) - 2.0, np.arange(len(row_counts)))
    codes[-1] = np.nan
    return codes


def _compute_encoding(sums: Floats2D) -> Floats2D:
    """Map rows of (count, weight, weighted deviations...) to features. An exact count would identify the category."""
    counts = sums[:, :1]  # those of categories without statistics share the lowest level
    log_counts = np.floor(np.log2(np.maximum(counts, _MIN_ENCODED_ROWS) + 1))
    mean_deviations = sums[:, 2:] / (sums[:, 1:2] + _PRIOR_ROWS)
    return np.hstack([log_counts, np.where(counts < _MIN_ENCODED_ROWS, 0.0, mean_deviations)])


def _get_encoding_rows(table: DenseTable, column: int, code_count: int) -> Ints:
    return np.fmin(table.get_column(column), code_count - 1).astype(np.int64)  # `fmin` maps NaN to the last code
