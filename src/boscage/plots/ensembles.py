"""Plots of ensembles: the tables of `boscage.diagnostics`, and a cascade's results on its calibration rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from boscage.estimators.cascade.estimator import CascadeClassifier
from boscage.estimators.cascade.summary import CascadeSummary
from boscage.plots.axes import LEGEND_ABOVE_AXES, escape_label, get_loss_label, resolve_axes, set_percent_format
from boscage.utils.formatting import format_percent

_BAR_HEIGHT = 0.6
_MAX_LABELLED_MEMBERS = 25
_MAX_ANNOTATED_MEMBERS = 10  # a larger heatmap has no room for a number in each cell
_MAX_DARK_RGB_SUM = 1.7  # below this, a heatmap cell gets white text


def plot_bias_variance(table: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot each model's error as a stacked bar of bias and variance. `table` is the result of `bias_variance`."""
    ax = resolve_axes(ax)
    positions = np.arange(len(table))
    bias_label, variance_label = ("bias", "net variance") if table["loss"][0] == "zero_one" else ("bias²", "variance")
    ax.barh(positions, table["bias"], _BAR_HEIGHT, label=f"{bias_label} and noise")
    ax.barh(positions, table["net_variance"], _BAR_HEIGHT, left=table["bias"], label=variance_label)
    ax.set_yticks(positions, map(escape_label, table["model"]))
    ax.set(xlabel=get_loss_label(table), xlim=(0, 1.05 * max(*table["error"], *table["bias"]) or 1))
    ax.yaxis.set_inverted(True)
    ax.legend(ncols=2, **LEGEND_ABOVE_AXES)
    return ax


def plot_diversity(table: pl.DataFrame, measure: str = "error_correlation", ax: Axes | None = None) -> Axes:
    """Plot the result of `diversity` as a heatmap, in which similar pairs of members are darker.

    `measure` is "error_correlation" or "disagreement".
    """
    if measure not in ("error_correlation", "disagreement"):
        raise ValueError(f"measure must be 'error_correlation' or 'disagreement'; got {measure!r}.")
    if table.is_empty():
        raise ValueError("table has no pair of members. Diversity requires an ensemble of at least two members.")
    ax = resolve_axes(ax)
    is_correlation = measure == "error_correlation"
    member_names = list(dict.fromkeys([*table["first"], *table["second"]]))
    member_count = len(member_names)
    first_indices = table["first"].cast(pl.Enum(member_names)).to_physical().to_numpy()
    second_indices = table["second"].cast(pl.Enum(member_names)).to_physical().to_numpy()
    values = table[measure].to_numpy()
    matrix = np.full((member_count, member_count), np.nan)
    matrix[first_indices, second_indices] = values
    matrix[second_indices, first_indices] = values
    np.fill_diagonal(matrix, 1.0 if is_correlation else 0.0)

    if is_correlation:
        image = ax.imshow(matrix, "Blues", vmin=np.nanmin(values, initial=0), vmax=1)
    else:
        image = ax.imshow(matrix, "Blues_r", vmin=0)
    ax.figure.colorbar(image, ax=ax, label=measure.replace("_", " "))
    tick_step = 1 if member_count <= _MAX_LABELLED_MEMBERS else member_count // 10 + 1
    ticks = range(0, member_count, tick_step)
    labels = [escape_label(member_names[index]) for index in ticks]
    ax.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(ticks, labels)

    if member_count <= _MAX_ANNOTATED_MEMBERS:
        number_format = ".2f" if is_correlation else ".3g"
        for row, column in np.argwhere(~np.isnan(matrix)):
            value = matrix[row, column]
            color = "white" if sum(image.to_rgba(value)[:3]) < _MAX_DARK_RGB_SUM else "black"
            ax.text(column, row, f"{value:{number_format}}", ha="center", va="center", size="small", color=color)
    return ax


def plot_contributions(table: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the loss increase without each member, for the 25 largest changes in the result of `contributions`."""
    ax = resolve_axes(ax)
    top_members = table.fill_null(0).top_k(_MAX_LABELLED_MEMBERS, by=pl.col("adds").abs()).sort("adds")
    positions = range(len(top_members))
    colors = ["C0" if contribution >= 0 else "C3" for contribution in top_members["adds"]]
    ax.barh(positions, top_members["adds"], _BAR_HEIGHT, color=colors)
    ax.set_yticks(positions, map(escape_label, top_members["member"]))
    ax.axvline(0, color="black", linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.set_xlabel(f"rise in {get_loss_label(table)} without the member")
    ax.set_ylabel(f"{len(top_members)} of {len(table)} members" if len(top_members) < len(table) else "")
    return ax


def plot_error_by_members(tables: pl.DataFrame | Mapping[str, pl.DataFrame], ax: Axes | None = None) -> Axes:
    """Plot the error against the member count. `tables` is a result of `error_by_members`, or a dict of them."""
    ax = resolve_axes(ax)
    tables_by_name = tables if isinstance(tables, Mapping) else {"": tables}
    lines = []
    for table in tables_by_name.values():
        marker = "o" if len(table) <= _MAX_LABELLED_MEMBERS else ""
        lines += ax.plot(table["n_members"], table["error"], marker=marker)
        ax.set(xlabel="members", ylabel=get_loss_label(table))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if isinstance(tables, Mapping):
        ax.legend(lines, map(escape_label, tables_by_name), frameon=False)
    return ax


def plot_funnel(cascade: Any, ax: Axes | None = None) -> Axes:
    """Plot the fraction of the calibration rows that reach each stage, by outcome, and the review load.

    `cascade` is a fitted `CascadeClassifier` or its `summary()`.
    """
    summary = _resolve_summary(cascade)
    ax = resolve_axes(ax)
    stages = summary.stages
    stage_count = len(stages)
    review_counts = [stage.n_unscored for stage in stages]
    review_counts[-1] += stages[-1].n_passed  # the last stage passes its rows on to review
    segments = [
        ("to review", "C1", review_counts),
        ("flagged", "C3", [stage.n_flagged for stage in stages]),
        ("passed on", "C0", [*(stage.n_passed for stage in stages[:-1]), 0]),
        ("cleared", "0.8", [stage.n_cleared for stage in stages]),
    ]
    offsets = np.zeros(stage_count)
    for label, color, row_counts in segments:
        if any(row_counts):
            fractions = np.divide(row_counts, summary.n_rows)
            ax.barh(range(stage_count), fractions, _BAR_HEIGHT, left=offsets, color=color, label=label)
            offsets += fractions
    review_load = summary.review_load
    ax.barh(stage_count, review_load.value, _BAR_HEIGHT, color="C1", xerr=_get_review_load_errors(summary), capsize=4)
    labels = [f"{escape_label(stage.name)}\n{stage.n_reached:,} rows, {stage.n_missed:,} missed" for stage in stages]
    ax.set_yticks(range(stage_count + 1), [*labels, f"review\n{review_load}"])
    ax.set(xlabel="share of all rows", xlim=(0, 1))
    set_percent_format(ax.xaxis)
    ax.yaxis.set_inverted(True)
    ax.legend(ncols=4, columnspacing=1, **LEGEND_ABOVE_AXES)
    return ax


def plot_miss_rate_by_load(cascade: Any, ax: Axes | None = None) -> Axes:
    """Plot the miss rate and its bound against the review load, with the operating point and the best single stage.

    `cascade` is a fitted `CascadeClassifier` or its `summary()`.
    """
    summary = _resolve_summary(cascade)
    ax = resolve_axes(ax)
    curve = summary.curve
    review_load = summary.review_load
    bound = summary.miss_rate_bound

    bound_label = f"bound at {format_percent(summary.confidence)}"
    ax.plot(curve.review_load, curve.miss_rate_bound, color="C0", label=bound_label)
    ax.plot(curve.review_load, curve.miss_rate, color="C0", linestyle="--", label="measured")
    single_stage_label = f"measured, {escape_label(summary.best_single)} alone"
    ax.plot(curve.load_alone, curve.miss_rate, color="0.8", linewidth=4, zorder=1, label=single_stage_label)
    point_label = f"chosen: review {format_percent(review_load.value)}, miss at most {format_percent(bound)}"
    load_errors = _get_review_load_errors(summary)
    ax.errorbar(review_load.value, bound, xerr=load_errors, fmt="o", color="C1", capsize=4, label=point_label)

    ax.set(xlabel="review load", ylabel="miss rate", ylim=(0, min(4 * bound, 1)))
    ax.set_xlim(0, min(1.1 * max(review_load.high, curve.review_load[0], curve.load_alone[0]), 1))
    set_percent_format(ax.xaxis, ax.yaxis)
    ax.legend(**LEGEND_ABOVE_AXES)
    return ax


def _resolve_summary(cascade: Any) -> CascadeSummary:
    if isinstance(cascade, CascadeSummary):
        return cascade
    if not isinstance(cascade, CascadeClassifier):
        raise ValueError(f"cascade must be a CascadeClassifier or its summary(); got a {type(cascade).__name__}.")
    return cascade.summary()


def _get_review_load_errors(summary: CascadeSummary) -> list[list[float]]:
    """Return the confidence interval of the review load in the format of Matplotlib's `xerr`."""
    review_load = summary.review_load
    return [[review_load.value - review_load.low], [review_load.high - review_load.value]]
