"""Plots of permutation importance and partial dependence."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from boscage.data.indexing import count_rows, infer_passthrough_schema
from boscage.data.schema import Column, Schema
from boscage.data.targets import validate_sample_weight
from boscage.diagnostics.model_adapter import ModelAdapter
from boscage.diagnostics.permutation import PartialDependence, compute_partial_dependence, get_column_names, importances
from boscage.jit.structs import Floats, Floats2D
from boscage.plots.axes import (
    LEGEND_ABOVE_AXES,
    MAX_SERIES,
    NORMAL_QUANTILE_95,
    escape_label,
    get_loss_label,
    resolve_axes,
    set_percent_format,
)

MAX_IMPORTANCE_BARS = 12
MIN_IMPORTANCE_SLOTS = 4  # the axis has room for at least this many bars, which limits their thickness
_MAX_CATEGORY_LABEL_LENGTH = 16
_MAX_UNROTATED_CHARACTERS = 30  # of all tick labels together
_COMPACT_LEGEND: dict[str, Any] = {"ncols": 3, "handlelength": 1, "handletextpad": 0.4, "columnspacing": 0.8}
_ROTATED_LABELS: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}


def plot_importances(
    model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the 12 largest permutation importances with 95% intervals. `model` may be the result of `importances`."""
    table = model if isinstance(model, pl.DataFrame) else importances(model, X, y, sample_weight)
    table = table.head(MAX_IMPORTANCE_BARS)
    ax = resolve_axes(ax)
    positions = np.arange(len(table))
    margins = NORMAL_QUANTILE_95 * table["error"]
    ax.barh(positions, table["importance"], 0.65, xerr=margins, error_kw={"ecolor": "0.3", "lw": 0.8})
    ax.set_yticks(positions, map(escape_label, table["column"]))
    ax.set_ylim(max(len(table), MIN_IMPORTANCE_SLOTS) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.set_xlabel(f"rise in {get_loss_label(table)} when shuffled")
    return ax


def plot_effect(model: Any, X: Any, column: str | int, sample_weight: Any = None, ax: Axes | None = None) -> Axes:
    """Plot partial dependence: the mean prediction when `column`, a name or an index in `X`, is set to each value."""
    model_adapter = ModelAdapter.from_model(model, X)
    _, X = infer_passthrough_schema(X)
    if len(X.shape) != 2:
        raise ValueError(f"X must be a two-dimensional table for a partial dependence plot; got shape {X.shape}.")
    schema = Schema(tuple(Column(name, "number") for name in get_column_names(model, X)))
    column_index = schema.get_column_index(column)
    weights = validate_sample_weight(1 if sample_weight is None else sample_weight, count_rows(X))
    assert weights is not None
    dependence = compute_partial_dependence(model_adapter, X, column_index, weights)
    return draw_partial_dependence(dependence, model_adapter, None, resolve_axes(ax))


def draw_partial_dependence(
    dependence: PartialDependence, model_adapter: ModelAdapter, class_weights: Floats | None, ax: Axes
) -> Axes:
    """Draw `dependence` as lines for an ordered column, or as one marker per category.

    A binary classifier shows its positive class, which `class_weights` helps to choose. Any other model shows up to
    `MAX_SERIES` outputs, those with the largest range.
    """
    classes = model_adapter.classes
    quantiles = model_adapter.quantiles
    if len(classes) == 2:
        output_indices = [model_adapter.get_positive_class_index(class_weights)]
    else:
        output_ranges = np.ptp(dependence.mean_predictions, axis=0)
        output_indices = sorted(np.argsort(-output_ranges, kind="stable")[:MAX_SERIES].tolist())
    draw_series = _draw_ordered_series if dependence.is_ordered else _draw_categorical_series
    lines = draw_series(ax, dependence, dependence.mean_predictions[:, output_indices])

    if len(output_indices) > 1:
        if quantiles is None:
            labels = [escape_label(classes[index], _MAX_CATEGORY_LABEL_LENGTH) for index in output_indices]
        else:
            labels = [f"{quantiles[index]:g}" for index in output_indices]
        ax.legend(lines, labels, **LEGEND_ABOVE_AXES, **_COMPACT_LEGEND)
    if len(classes):
        y_label = "probability" if model_adapter.has_probabilities else "share"
        if len(output_indices) == 1:
            y_label += f" of {escape_label(classes[output_indices[0]], _MAX_CATEGORY_LABEL_LENGTH)}"
        ax.set_ylabel(y_label)
        set_percent_format(ax.yaxis)
    else:
        ax.set_ylabel("prediction")
    return ax


def _draw_ordered_series(ax: Axes, dependence: PartialDependence, mean_predictions: Floats2D) -> list[Any]:
    """Draw and return one line per output. The missing value, last in the grid, becomes a dotted horizontal line."""
    x_values = [value for value in dependence.grid_values if value is not None]
    x_label = escape_label(dependence.column_name)
    if isinstance(x_values[0], timedelta):
        x_values = [value / timedelta(days=1) for value in x_values]
        x_label += " (days)"
    lines = ax.plot(x_values, mean_predictions[: len(x_values)], marker="o", markersize=2.5)
    if len(x_values) < len(dependence.grid_values):
        for line, missing_prediction in zip(lines, mean_predictions[-1], strict=True):
            ax.axhline(missing_prediction, color=line.get_color(), linestyle=":", linewidth=1.2)
        x_label += "\n(dotted: if missing)"
    if isinstance(x_values[0], datetime):
        locator = AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    else:
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=all(float(value).is_integer() for value in x_values)))
    ax.set_xlabel(x_label)
    return lines


def _draw_categorical_series(ax: Axes, dependence: PartialDependence, mean_predictions: Floats2D) -> list[Any]:
    """Draw and return one series of markers per output."""
    labels = [
        "(missing)" if category is None else escape_label(category, _MAX_CATEGORY_LABEL_LENGTH)
        for category in dependence.grid_values
    ]
    needs_rotation = len(labels) * max(map(len, labels)) > _MAX_UNROTATED_CHARACTERS
    lines = ax.plot(mean_predictions, linestyle="", marker="o")
    ax.set_xticks(range(len(labels)), labels, **(_ROTATED_LABELS if needs_rotation else {}))
    ax.set(xlabel=escape_label(dependence.column_name), xlim=(-0.5, len(labels) - 0.5))
    return lines
