"""Compute permutation importances and partial dependence for a model of any family.

Both predict rows in which some columns hold the values of other rows, the *donors*. No value is synthesized, so every
column keeps its type, and any model that accepts X accepts these rows too.
"""

import math
from dataclasses import dataclass
from typing import Any

import narwhals
import numpy as np
import polars as pl
import scipy.sparse
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray

from boscage.data.frames import open_frame
from boscage.data.indexing import select_subset
from boscage.data.schema import Column, EncodedTable, Schema
from boscage.diagnostics.model_adapter import EvaluationSet, ModelAdapter, draw_weighted_rows, limit_sample_size
from boscage.estimators.feature_contributions import decode_column_values
from boscage.estimators.meta.members import MetaEstimator, is_native
from boscage.jit.structs import Floats, Floats2D, Ints

_PERMUTATION_ROWS = 4000
_MAX_PERMUTED_COLUMNS = 48
_MAX_REPEATS = 20
_BACKGROUND_ROWS = 400  # the rows over which partial dependence averages
_GRID_SAMPLE_ROWS = 20_000
_TYPICAL_GRID_SIZE = 16  # the background rows are repeated for each grid value
_MAX_NUMERIC_GRID_SIZE = 25
_MAX_CATEGORICAL_GRID_SIZE = 10
_GRID_QUANTILE_RANGE = (0.02, 0.98)


def importances(model: Any, X: Any, y: Any, sample_weight: Any = None) -> pl.DataFrame:
    """Return one row per `column`, in descending order of `importance`: the increase in `loss` when it is permuted.

    `error` is the standard error of `importance`, and `position` is the column's index in X. The loss is the Brier
    score, squared error or pinball loss on a sample of the rows. If X has more than 48 columns, blocks of columns are
    permuted first to find the 48 best candidates, and the others are omitted.
    """
    sample = EvaluationSet.from_model(model, X, y, sample_weight).sample_rows(_PERMUTATION_ROWS)
    if len(sample.X.shape) != 2:
        raise ValueError(f"Importances require a two-dimensional X; got shape {sample.X.shape}.")
    model_adapter = sample.model_adapter
    names = get_column_names(model_adapter.model, sample.X)
    row_weights = sample.weights / sample.weights.sum()
    n_rows = len(row_weights)
    max_rows = limit_sample_size(_PERMUTATION_ROWS, sample.X, sample.predictions.shape[1])
    n_repeats = max(1, min(max_rows // n_rows, _MAX_REPEATS))
    rows = np.tile(np.arange(n_rows), n_repeats)
    donor_rows = np.random.default_rng(0).choice(n_rows, len(rows), p=row_weights)
    X = _encode_if_possible(model_adapter.model, sample.X, names)
    repeated = EvaluationSet(model_adapter, select_subset(X, rows), sample.targets[rows], row_weights[rows])
    donors = select_subset(X, donor_rows)
    baseline_losses = repeated.compute_row_losses(repeated.predictions)

    def compute_loss_increase(columns: Ints) -> tuple[float, float]:
        """Return the mean increase in loss when `columns` are permuted together, and its standard error."""
        losses = repeated.compute_row_losses(model_adapter(replace_columns(repeated.X, donors, columns)))
        increases = (losses - baseline_losses).reshape(n_repeats, -1).mean(axis=0)
        mean_increase = float(row_weights @ increases)
        return mean_increase, math.hypot(*(row_weights * (increases - mean_increase)))

    columns = np.arange(len(names))
    while len(columns) > _MAX_PERMUTED_COLUMNS:  # each pass keeps the most important quarter
        blocks = np.array_split(columns, _MAX_PERMUTED_COLUMNS)
        blocks.sort(key=lambda block: -abs(compute_loss_increase(block)[0]))
        columns = np.sort(np.concatenate(blocks)[: max(_MAX_PERMUTED_COLUMNS, len(columns) // 4)])
    records = [
        (names[index], index, sample.metric.name, *compute_loss_increase(np.array([index])))
        for index in columns.tolist()
    ]
    table = pl.DataFrame(records, ["column", "position", "loss", "importance", "error"], orient="row")
    return table.sort("importance", descending=True, maintain_order=True)


@dataclass(frozen=True, eq=False)
class PartialDependence:
    """The mean prediction when one column is set to each of `grid_values` in every row."""

    column_name: str
    grid_values: list[Any]  # a final None represents a missing value
    mean_predictions: Floats2D  # (n_grid_values, n_outputs)
    is_ordered: bool  # True for numbers and dates; otherwise the grid holds the most frequent categories


def compute_partial_dependence(
    model_adapter: ModelAdapter, X: Any, column_index: int, weights: Floats
) -> PartialDependence:
    """Return the partial dependence on a column, over a grid of values that occur in it."""
    name = get_column_names(model_adapter.model, X)[column_index]
    sampled_rows = draw_weighted_rows(weights, _GRID_SAMPLE_ROWS)[0]
    column = select_subset(X, None, np.array([column_index]))
    column = select_subset(column.toarray() if scipy.sparse.issparse(column) else column, sampled_rows)
    fitted_column = _get_fitted_column(model_adapter.model, name, column_index)
    is_categorical = fitted_column and fitted_column.kind == "category"
    schema, table = Schema.infer_and_encode(column, [0] if is_categorical else None)
    values = table.get_column(0)  # type: ignore[union-attr]
    is_ordered = schema.columns[0].kind not in ("category", "boolean", "empty")
    grid_rows = _select_grid_rows(values, is_ordered)
    if not len(grid_rows):
        raise ValueError(f"Column {name!r} has no finite values in X.")

    max_rows = limit_sample_size(_BACKGROUND_ROWS * _TYPICAL_GRID_SIZE, X, len(model_adapter.classes))
    background_rows, probabilities = draw_weighted_rows(weights, max_rows // _TYPICAL_GRID_SIZE)
    background = select_subset(X, np.tile(background_rows, len(grid_rows)))
    donors = select_subset(X, sampled_rows[grid_rows].repeat(len(background_rows)))
    predictions = model_adapter(replace_columns(background, donors, np.array([column_index])))
    predictions = predictions.reshape(len(grid_rows), len(background_rows), -1)
    mean_predictions = np.average(predictions, axis=1, weights=weights[background_rows] / probabilities)
    grid_values = decode_column_values(schema, column, 0, grid_rows, values[grid_rows]).tolist()
    return PartialDependence(name, grid_values, mean_predictions, is_ordered)


def replace_columns(X: Any, donors: Any, columns: Ints) -> Any:
    """Return a copy of `X` whose `columns` come from `donors`, a table of the same type and shape."""
    if isinstance(X, EncodedTable):
        return EncodedTable(X.schema, X.table.replace_columns(donors.table, columns))  # type: ignore[union-attr]
    if isinstance(X, np.ndarray):
        X = X.copy()
        X[:, columns] = donors[:, columns]
        return X
    if scipy.sparse.issparse(X):
        column_order = np.arange(X.shape[1])
        column_order[columns] = X.shape[1] + np.arange(len(columns))
        return scipy.sparse.hstack([X, donors[:, columns]], "csr")[:, column_order]
    if is_pandas_dataframe(X):
        X = X.copy(deep=False)
        for column in columns.tolist():
            X.isetitem(column, donors.iloc[:, column].set_axis(X.index))
        return X
    frame = narwhals.from_native(X, eager_only=True)
    donor_frame = narwhals.from_native(donors, eager_only=True)
    names = np.array(donor_frame.columns, object)[columns]
    return frame.with_columns(*(donor_frame.get_column(name) for name in names)).to_native()


def get_column_names(model: Any, X: Any) -> list[str]:
    """Return the column names of `X`, or else those of `model`, or else x0, x1 and so on."""
    frame = open_frame(X)
    names = (frame and frame.names) or getattr(model, "feature_names_in_", None)
    if names is not None:
        return list(names)
    return [f"x{index}" for index in range(len(frame.columns) if frame else X.shape[1])]


def _encode_if_possible(model: Any, X: Any, names: list[str]) -> Any:
    """Encode `X` once for a model that accepts encoded input, unless encoding would reorder the columns.

    Encoding a wide table takes far longer than predicting it.
    """
    accepts_encoded = is_native(model) or (
        isinstance(model, MetaEstimator) and model._input_container_type == "encoded"
    )
    if not accepts_encoded or scipy.sparse.issparse(X) or list(model.schema_.names or names) != names:
        return X
    return EncodedTable(model.schema_, model._encode_input(X))


def _get_fitted_column(model: Any, name: str, column_index: int) -> Column | None:
    """Return the column's entry in the model's schema, or None if there is none."""
    schema = getattr(model, "schema_", None)
    if schema is None:
        return None
    if not schema.names:
        return schema.columns[column_index]
    return next((column for column in schema.columns if column.name == name), None)


def _select_grid_rows(values: NDArray[Any], is_ordered: bool) -> Ints:
    """Return one index into `values` for each grid value. The last refers to a missing value, if there is one."""
    finite_rows = np.flatnonzero(np.isfinite(values))
    _, first_indices, counts = np.unique(values[finite_rows], return_index=True, return_counts=True)
    if not is_ordered:
        first_indices = first_indices[np.sort(np.argsort(-counts, kind="stable")[:_MAX_CATEGORICAL_GRID_SIZE])]
    elif len(counts) > _MAX_NUMERIC_GRID_SIZE:
        # If one value fills half of the rows, as in a sparse column, use it and quantiles of the distinct values.
        has_dominant_value = counts.max() >= len(finite_rows) / 2
        ranks = np.arange(1, len(counts) + 1) if has_dominant_value else counts.cumsum()
        value_indices = ranks.searchsorted(np.linspace(*_GRID_QUANTILE_RANGE, _MAX_NUMERIC_GRID_SIZE - 1) * ranks[-1])
        if has_dominant_value:
            value_indices = np.append(value_indices, counts.argmax())
        first_indices = first_indices[np.unique(value_indices)]
    return np.append(finite_rows[first_indices], np.flatnonzero(np.isnan(values))[:1])
