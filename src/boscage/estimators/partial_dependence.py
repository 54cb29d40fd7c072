"""Build arguments with which scikit-learn's partial dependence accepts any dense table that Boscage accepts.

scikit-learn builds its grid before it calls the model. Without these arguments it rejects integers, dates, text with
missing values and Polars frames, and it builds a grid of NaN for numeric columns with missing values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from narwhals.dependencies import get_pandas, is_pandas_dataframe
from numpy.typing import NDArray

from boscage.data.columns import NUMERIC_KINDS
from boscage.data.schema import Schema
from boscage.data.table import DenseTable, Table
from boscage.estimators.feature_contributions import decode_column_values
from boscage.estimators.validation import IntegerRange

_GRID_QUANTILES = 0.05, 0.95  # scikit-learn's default `percentiles`


def build_dependence_arguments(
    schema: Schema, X: Any, table: Table, features: Any, grid_resolution: int
) -> dict[str, Any]:
    """Return keyword arguments for `sklearn.inspection.partial_dependence`. `table` is `X` encoded by `schema`."""
    if not isinstance(table, DenseTable):
        raise ValueError("Partial dependence overwrites entire columns, so X must be dense. Pass X.toarray().")
    if not IntegerRange(2).is_satisfied_by(grid_resolution):
        raise ValueError(f"grid_resolution must be an integer >= 2; got {grid_resolution!r}.")
    feature_indices = _resolve_features(schema, features)
    is_numeric = [column.kind in NUMERIC_KINDS for column in schema.columns]
    rows = np.arange(table.n_rows)
    columns = [
        table.get_column(index).astype(np.float64)
        if is_numeric[index]
        else decode_column_values(schema, X, index, rows, table.get_column(index))
        for index in range(len(schema.columns))
    ]
    grids = {
        index: _build_grid(schema, X, index, table.get_column(index), columns[index], grid_resolution)
        for index in np.unique(np.hstack(feature_indices)).tolist()
    }
    if is_pandas_dataframe(X):  # prediction from a frame is much faster than from an object array
        pd = get_pandas()
        named_columns = zip(schema.names or range(len(columns)), columns, strict=True)
        X = pd.DataFrame({name: pd.Series(values, dtype=values.dtype) for name, values in named_columns})
    else:
        X = np.column_stack(columns)
    return {
        "X": X,
        "features": feature_indices,
        "feature_names": schema.names and list(schema.names),
        "categorical_features": ~np.array(is_numeric),
        "custom_values": grids,
        "grid_resolution": max(table.n_rows, 2),  # with custom grids, this only limits the categories in a plot
    }


def _resolve_features(schema: Schema, features: Any) -> list[int | tuple[int, ...]]:
    """Return a column index, or a tuple of them, for each entry of `features`, which may also be a single column."""
    entries = features if isinstance(features, Sequence) and not isinstance(features, str) else [features]
    return [
        tuple(map(schema.get_column_index, entry))
        if isinstance(entry, tuple | list)
        else schema.get_column_index(entry)
        for entry in entries
    ]


def _build_grid(
    schema: Schema, X: Any, column_index: int, encoded: NDArray[Any], decoded: NDArray[Any], grid_resolution: int
) -> NDArray[Any]:
    """Return the decoded grid of a column: its distinct values, or evenly spaced ones between `_GRID_QUANTILES`."""
    column = schema.columns[column_index]
    finite_rows = np.flatnonzero(np.isfinite(encoded))
    if not len(finite_rows):
        raise ValueError(f"Column {column.name or column_index!r} has no values in X from which to build a grid.")
    unique_values, first_indices = np.unique(encoded[finite_rows], return_index=True)
    if column.kind == "category" or len(unique_values) <= grid_resolution:
        return decoded[finite_rows[first_indices]]
    low, high = np.quantile(encoded[finite_rows].astype(np.float64), _GRID_QUANTILES)
    grid = np.unique(np.linspace(low, high, grid_resolution))
    if column.kind in NUMERIC_KINDS:
        return grid
    return decode_column_values(schema, X, column_index, np.arange(len(grid)), grid)
