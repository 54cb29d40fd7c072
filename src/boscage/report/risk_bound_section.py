"""The report section of a cascade: its miss rate bound, its funnel, and a test of the bound on the evaluation rows."""

from typing import Any, NamedTuple

import numpy as np

from boscage import plots
from boscage.data.targets import encode_groups
from boscage.estimators.cascade.summary import CascadeSummary
from boscage.evaluation import Evaluation
from boscage.metrics.binomial import estimate_proportion
from boscage.report.components import MetricCard, ReportBlock, ReportSection, ReportTable
from boscage.report.figures import FULL_WIDTH, HALF_WIDTH, create_axes, render_image
from boscage.report.model_summary import build_funnel_table, describe_risk_bound
from boscage.utils.formatting import format_count, format_percent

_TEST_CONFIDENCE = 0.95


class RiskBoundCheck(NamedTuple):
    """The result of `check_risk_bound`. `is_violated` means that the miss rate is significantly above the bound."""

    message: str
    is_violated: bool = False


def build_risk_bound_card(summary: CascadeSummary) -> MetricCard:
    value = f"\N{LESS-THAN OR EQUAL TO} {format_percent(summary.miss_rate_bound)}"
    return MetricCard("promised miss rate", value, f"at {format_percent(summary.confidence)} confidence")


def check_risk_bound(summary: CascadeSummary, evaluation: Evaluation, groups: Any) -> RiskBoundCheck:
    """Compare the miss rate on the evaluation rows with the cascade's bound.

    Misses are counted as at calibration: unweighted and, after a calibration on groups, on one positive per group.
    """
    positive_rows = np.flatnonzero((evaluation.targets == evaluation.positive_class_index) & (evaluation.weights > 0))
    if not len(positive_rows):
        return RiskBoundCheck("These rows hold no positives, so they cannot test the guarantee.")
    group_codes = None if groups is None else encode_groups(groups, evaluation.n_rows)
    unit = "positives"
    if group_codes is not None and summary.by_groups:
        shuffled_rows = np.random.default_rng(0).permutation(positive_rows)
        _, first_indices = np.unique(group_codes[shuffled_rows], return_index=True)
        positive_rows = shuffled_rows[first_indices]
        unit = "positives, one from each group"

    is_missed = evaluation.predictions[positive_rows] == "clear"
    positive_groups = None if group_codes is None else group_codes[positive_rows]
    miss_rate = estimate_proportion(is_missed, positive_groups, _TEST_CONFIDENCE)
    bound = summary.miss_rate_bound
    observation = (
        f"On these rows it misses {is_missed.sum():,} of {len(positive_rows):,} {unit}: "
        f"{format_percent(miss_rate.value)}"
    )
    if miss_rate.low > bound:
        message = f"{observation}, clearly above the promised {format_percent(bound)}. Recalibrate on rows like them."
        return RiskBoundCheck(message, is_violated=True)
    if evaluation.caution:
        return RiskBoundCheck(f"{observation}. But training rows cannot test the guarantee.")
    if any(stage.n_cleared for stage in summary.stages) and not (evaluation.predictions == "clear").any():
        return RiskBoundCheck(f"{observation}. But it clears none of these rows, so they cannot test the guarantee.")
    if miss_rate.value > bound:
        return RiskBoundCheck(f"{observation}, which is above the bound by no more than chance can explain.")
    if miss_rate.high > bound:
        return RiskBoundCheck(
            f"{observation}, which is within the bound, although the true rate may be as high as "
            f"{format_percent(miss_rate.high)}."
        )
    return RiskBoundCheck(f"{observation}, which is within the bound.")


def build_risk_bound_section(
    summary: CascadeSummary, evaluation: Evaluation, bound_check: RiskBoundCheck
) -> ReportSection:
    """Build the section with the calibration funnel, the trade-off curve and the funnel of the evaluation rows."""
    unit = "groups with a positive" if summary.by_groups else "positives"
    funnel_ax = plots.plot_funnel(summary, create_axes((FULL_WIDTH, 1.3 + 0.45 * len(summary.stages))))
    funnel_caption = (
        f"On {format_count(summary.n_rows, 'calibration row')}, "
        f"where it missed {summary.n_missed:,} of {summary.n_positives:,} {unit}."
    )
    curve_ax = plots.plot_miss_rate_by_load(summary, create_axes((HALF_WIDTH, 3.9)))
    curve_caption = "What other thresholds would have given on the calibration rows. Fewer misses cost more reviews."
    blocks: list[ReportBlock] = [
        render_image(funnel_ax, "Funnel", funnel_caption),
        render_image(curve_ax, "Misses against reviews", curve_caption),
        _build_evaluation_funnel_table(summary, evaluation),
    ]
    paragraphs = [describe_risk_bound(summary), bound_check.message, f"Assumed: {summary.assumptions}"]
    return ReportSection("The guarantee", paragraphs, blocks)


def _build_evaluation_funnel_table(summary: CascadeSummary, evaluation: Evaluation) -> ReportTable:
    """Count the evaluation rows that reach each stage, and the outcomes of those that it decides."""
    is_cleared = evaluation.predictions == "clear"
    outcome_masks = {
        "cleared": is_cleared,
        "missed": is_cleared & (evaluation.targets == evaluation.positive_class_index),
        "flagged": evaluation.predictions == "flag",
        "to review": evaluation.predictions == "review",
    }
    counts_by_stage = {}
    reached_count = evaluation.n_rows
    for stage in summary.stages:
        is_decided_by_stage = evaluation.stage_names == stage.name
        outcome_counts = {name: int(np.sum(mask[is_decided_by_stage])) for name, mask in outcome_masks.items()}
        counts_by_stage[stage.name] = {"reached": reached_count, **outcome_counts}
        reached_count -= int(np.sum(is_decided_by_stage))
    return build_funnel_table("Funnel on these rows", "A missed row is a positive that was cleared.", counts_by_stage)
