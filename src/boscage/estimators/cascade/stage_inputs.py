"""Select each stage's columns of the rows that reach it, and fetch the costly columns that the input lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import narwhals
import numpy as np
from narwhals.dependencies import get_pandas, is_pandas_dataframe

from boscage.data.frames import open_frame, open_record
from boscage.data.indexing import align_columns, count_rows, get_container_type, infer_passthrough_schema, select_subset
from boscage.data.schema import EncodedTable, Schema, is_record
from boscage.data.table import DenseTable
from boscage.estimators.cascade.score_keys import compute_row_hashes
from boscage.estimators.cascade.stage import Stage
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Bools, Ints

# Indices into the schema. The first n columns are `range(n)`, which is cheap to compare and store for a wide table.
ColumnIndices = list[int] | range


@register_serializable("CascadeLayout")
@dataclass(frozen=True)
class StageColumns:
    """The schema indices of the columns that the cascade uses. A model file holds `range(n)` as the integer n."""

    input_columns: list[ColumnIndices]  # for each stage
    costly_columns: list[list[int]]  # for each stage
    hashed_columns: ColumnIndices  # the columns whose hash breaks ties between scores

    @classmethod
    def from_stages(cls, stages: Sequence[Stage], schema: Schema, X: Any) -> Self:
        """Resolve the stages' columns, and raise `ValueError` if a stage uses a later stage's costly column."""

        def resolve_columns(columns: Any) -> list[int]:
            return [] if columns is None else list(dict.fromkeys(map(schema.get_column_index, columns)))

        all_columns = range(len(schema.columns))
        costly_columns = [resolve_columns(stage.costly_columns) for stage in stages]
        input_columns = []
        for stage_index, stage in enumerate(stages):
            later_costly = set(chain.from_iterable(costly_columns[stage_index + 1 :]))
            columns = resolve_columns(stage.columns) or [index for index in all_columns if index not in later_costly]
            if not columns:
                raise ValueError(
                    f"Stage {stage.name!r} has no column to read, because all are costly_columns of later stages."
                )
            conflicts = later_costly.intersection(columns + costly_columns[stage_index])
            if conflicts:
                raise ValueError(
                    f"Stage {stage.name!r} uses {schema.columns[min(conflicts)].name!r}, which is a costly column of a "
                    "later stage. List it in costly_columns of the first stage that reads it, and only there."
                )
            input_columns.append(_compact_indices(columns))
        cheap_columns = sorted(set(all_columns).difference(*costly_columns))
        hashed_columns = _select_encodable_columns(X, len(all_columns), cheap_columns)
        return cls(input_columns, costly_columns, _compact_indices(hashed_columns))

    def is_valid(self, schema: Schema, n_stages: int) -> bool:
        """Return whether the indices from a model file are consistent with `schema` and `n_stages`."""
        index_lists = *self.input_columns, *self.costly_columns, self.hashed_columns
        # A range may be arbitrarily long, so check only its last element.
        indices = chain.from_iterable(
            columns[-1:] if isinstance(columns, range) else columns for columns in index_lists
        )
        are_in_bounds = all(type(index) is int and 0 <= index < len(schema.columns) for index in indices)
        return (
            are_in_bounds
            and len(self.input_columns) == len(self.costly_columns) == n_stages
            and all(self.input_columns)
        )

    def _to_state(self) -> dict[str, Any]:
        def encode_indices(columns: ColumnIndices) -> int | list[int]:
            return len(columns) if isinstance(columns, range) else columns

        return {
            "reads": list(map(encode_indices, self.input_columns)),
            "costly": self.costly_columns,
            "hashed": encode_indices(self.hashed_columns),
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        def decode_indices(stored: int | list[int]) -> ColumnIndices:
            return range(stored) if isinstance(stored, int) else _compact_indices(stored)

        return cls(list(map(decode_indices, state["reads"])), state["costly"], decode_indices(state["hashed"]))


@dataclass(frozen=True)
class StageBatch:
    """The rows that have reached a stage, with the columns that are available so far."""

    X: Any  # in the container type that the stages take
    available_columns: ColumnIndices  # the schema index of each column of X
    row_indices: Ints | None  # into `raw_input`; None means all rows
    raw_input: Any  # all rows, as the user passed them
    raw_columns: ColumnIndices  # the schema's columns that `raw_input` has
    schema: Schema
    layout: StageColumns

    @classmethod
    def from_training_input(cls, X: Any, raw_input: Any, schema: Schema, layout: StageColumns) -> Self:
        columns = range(len(schema.columns))
        return cls(X, columns, None, raw_input, columns, schema, layout)

    @classmethod
    def from_prediction_input(
        cls, X: Any, schema: Schema, layout: StageColumns, container_type: str, estimator_name: str
    ) -> Self:
        """Align `X` with the fitted columns. It must have all of them, except that it may lack costly ones."""
        columns: ColumnIndices = range(len(schema.columns))
        frame = open_frame(X) if any(layout.costly_columns) else None
        names = frame.names if frame else None
        if names:
            costly_columns = chain.from_iterable(layout.costly_columns)
            absent_columns = {index for index in costly_columns if schema.columns[index].name not in names}
            columns = _compact_indices([index for index in columns if index not in absent_columns])
        aligned = align_columns(X, _restrict_schema(schema, columns), container_type, estimator_name)
        raw_input = _convert_record_to_array(X, schema) if is_record(X) else X
        return cls(aligned, columns, None, raw_input, columns, schema, layout)

    @property
    def n_rows(self) -> int:
        return count_rows(self.X)

    def select_rows(self, rows: Ints) -> Self:
        return replace(self, X=select_subset(self.X, rows), row_indices=self._to_raw_row_indices(rows))

    def select_stage_input(self, stage_index: int) -> Any:
        return _select_columns(self.X, self.available_columns, self.layout.input_columns[stage_index])

    def find_absent_columns(self, stage_index: int) -> list[int]:
        """Return the stage's costly columns that have yet to be fetched."""
        return [index for index in self.layout.costly_columns[stage_index] if index not in self.available_columns]

    def fetch_columns(self, stage_index: int, stage: Stage) -> tuple[Self, Bools]:
        """Return the batch with the stage's costly columns, and a mask of rows whose fetched values are all missing."""
        absent_columns = self.find_absent_columns(stage_index)
        names = [str(self.schema.columns[index].name) for index in absent_columns]
        X, is_all_missing = _append_fetched_columns(self.X, stage, names)
        available_columns = _compact_indices([*self.available_columns, *absent_columns])
        return replace(self, X=X, available_columns=available_columns), is_all_missing

    def compute_hashes(self, seed: int, rows: Ints | None = None) -> Ints:
        """Return the tie-breaking hash of `rows`, or of all rows.

        An encoded table is hashed directly unless it has an unseen category, whose text the encoding loses.
        """
        hashed_columns = self.layout.hashed_columns
        if not hashed_columns:
            return np.zeros(self.n_rows if rows is None else len(rows), np.int64)
        X = select_subset(self.X, rows) if isinstance(self.X, EncodedTable) else None
        if X is None or _has_unseen_categories(X):
            X = align_columns(self.raw_input, _restrict_schema(self.schema, self.raw_columns), "", "the cascade")
            X = select_subset(X, self.row_indices if rows is None else self._to_raw_row_indices(rows))
        X = _select_columns(X, self.raw_columns, hashed_columns)
        return compute_row_hashes(X, lambda index: self.schema.columns[hashed_columns[index]].is_text, seed)

    def _to_raw_row_indices(self, rows: Ints) -> Ints:
        return rows if self.row_indices is None else self.row_indices[rows]


def fetch_training_columns(X: Any, stages: Sequence[Stage]) -> Any:
    """Return `X` with every stage's costly columns, fetching the absent ones for all rows."""
    for stage in stages:
        if stage.costly_columns is None:
            continue
        frame = open_frame(X)
        if frame is None or frame.names is None or isinstance(X, np.ndarray):
            raise ValueError(f"Stage {stage.name!r} has costly_columns, so X must be a data frame with column names.")
        absent_names = [name for name in stage.costly_columns if name not in frame.names]
        if absent_names:
            X, _ = _append_fetched_columns(X, stage, absent_names)
    return X


def _append_fetched_columns(X: Any, stage: Stage, names: list[str]) -> tuple[Any, Bools]:
    """Return `X` with the columns `names` from `stage.fetch`, and a mask of the rows in which all are missing."""
    if not callable(stage.fetch):
        raise ValueError(
            f"X lacks the columns {names}, and stage {stage.name!r} has no fetch function; a model file cannot store "
            f"one. Add the columns to X, or call attach(fetch={{{stage.name!r}: function}})."
        )
    frame = narwhals.from_native(X, eager_only=True)
    response = stage.fetch(frame.clone().to_native())
    subject = f"The fetch function of stage {stage.name!r}"
    if isinstance(response, Mapping):
        response = narwhals.from_dict(response, backend=frame.implementation).to_native()
    if not open_frame(response):
        raise ValueError(f"{subject} must return a data frame or a dict of columns; got {type(response).__name__}.")
    if len(response) != len(frame):
        raise ValueError(f"{subject} returned {len(response):,} rows for {len(frame):,} input rows.")
    if _is_reordered(response, X):
        raise ValueError(f"{subject} returned the rows in a different order. Keep the order of its input rows.")
    response_frame = narwhals.from_native(response, eager_only=True)
    if not set(names) <= set(response_frame.columns):
        raise ValueError(f"{subject} must return the columns {names}; got {response_frame.columns}.")
    schema, fetched = infer_passthrough_schema(response_frame[names].to_native())
    fetched = align_columns(fetched, schema, get_container_type(X), subject)
    if is_pandas_dataframe(fetched):
        fetched = fetched.set_axis(X.index)
    fetched_frame = narwhals.from_native(fetched, eager_only=True)
    is_all_missing = np.all([_compute_missing_mask(column) for column in fetched_frame.iter_columns()], axis=0)
    return narwhals.concat([frame, fetched_frame], how="horizontal").to_native(), is_all_missing


def _is_reordered(response: Any, X: Any) -> bool:
    """Return whether the pandas index of `response` is a permutation of that of `X`, other than a default index.

    Rows are matched by position, so an index that contradicts the positions must not be silently ignored.
    """
    if not (is_pandas_dataframe(response) and is_pandas_dataframe(X)):
        return False
    if response.index.equals(X.index) or response.index.equals(get_pandas().RangeIndex(len(X))):
        return False
    return response.index.names == X.index.names and set(response.index) == set(X.index)


def _compute_missing_mask(column: Any) -> Bools:
    """Return where a Narwhals series is null or NaN."""
    is_null = column.is_null().to_numpy()
    return is_null | np.isnan(column.to_numpy().astype(float)) if column.dtype.is_float() else is_null


def _convert_record_to_array(record: Mapping[Any, Any], schema: Schema) -> Any:
    """Convert a dict that has all the schema's columns to an array of one row, in the schema's order."""
    frame = open_record(record, bool(schema.names))
    row = np.transpose(frame.columns)
    return row[:, schema.match_columns(frame.names, row.size, "the cascade") or slice(None)]


def _has_unseen_categories(X: Any) -> bool:
    """Return whether an encoded table holds the code of an unseen category, which is the column's category count."""
    if not isinstance(X.table, DenseTable):
        return False
    return any(
        column.categories and (X.table.get_column(index) == len(column.categories)).any()
        for index, column in enumerate(X.schema.columns)
    )


def _compact_indices(columns: list[int]) -> ColumnIndices:
    return range(len(columns)) if columns == list(range(len(columns))) else columns


def _restrict_schema(schema: Schema, columns: ColumnIndices) -> Schema:
    """Return the schema of `columns`, which must be in increasing order."""
    if len(columns) == len(schema.columns):
        return schema
    return Schema(tuple(schema.columns[index] for index in columns))


def _select_columns(X: Any, available_columns: ColumnIndices, requested_columns: ColumnIndices) -> Any:
    """Return `requested_columns` of `X`, whose columns have the schema indices `available_columns`."""
    if requested_columns == available_columns:
        return X
    positions = {column: position for position, column in enumerate(available_columns)}
    return select_subset(X, None, np.array([positions[column] for column in requested_columns]))


def _select_encodable_columns(X: Any, n_columns: int, columns: list[int]) -> list[int]:
    """Return those of `columns` that Boscage can encode. A pipeline may read others, such as lists or documents."""
    if isinstance(X, EncodedTable) or not columns:
        return columns
    try:
        Schema.infer_and_encode(_select_columns(X, range(n_columns), _compact_indices(columns)))
    except ValueError:
        if len(columns) == 1:
            return []
        return [column for column in columns if _select_encodable_columns(X, n_columns, [column])]
    return columns
