"""Axes, label and style helpers that all plots share."""

from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import PercentFormatter

MAX_SERIES = 6
NORMAL_QUANTILE_95 = 1.96  # the half-width of a two-sided 95% interval, in standard errors
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.55", "linestyle": "--", "linewidth": 0.9, "zorder": 1}
LEGEND_ABOVE_AXES: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "frameon": False}
_LOSS_LABELS = {"zero_one": "share of wrong labels", "brier": "Brier score"}


def resolve_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # selects a backend, which the report's figures do not need

    return pyplot.subplots(layout="constrained")[1]


def escape_label(value: object, max_length: int = 32) -> str:
    """Convert user data to a label of at most `max_length` characters, with an ellipsis in the middle if necessary.

    Dollar signs are escaped because they start mathtext, and control characters are replaced because they corrupt SVG.
    """
    text = str(value)
    if len(text) > max_length:
        prefix_length = max_length // 2
        suffix_length = max_length - prefix_length - 1
        text = f"{text[:prefix_length]}\N{HORIZONTAL ELLIPSIS}{text[-suffix_length:]}"
    return "".join(character if character.isprintable() else " " for character in text).replace("$", r"\$")


def set_percent_format(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def get_loss_label(table: pl.DataFrame) -> str:
    """Return the display name of the loss in the `loss` column of a diagnostics table."""
    loss = table["loss"][0]
    return _LOSS_LABELS.get(loss, loss.replace("_", " "))
