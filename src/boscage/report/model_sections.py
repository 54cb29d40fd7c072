"""The report sections on the model itself: its features, its members and its training."""

from typing import Any

from boscage import diagnostics, plots
from boscage.data.schema import ColumnTypeError
from boscage.diagnostics.model_adapter import EvaluationSet
from boscage.diagnostics.permutation import compute_partial_dependence
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.stacking.estimators import Stacking
from boscage.plots.axes import get_loss_label
from boscage.plots.features import MAX_IMPORTANCE_BARS, MIN_IMPORTANCE_SLOTS, draw_partial_dependence
from boscage.report import model_summary
from boscage.report.components import ReportBlock, ReportImage, ReportSection, ReportTable, format_value, truncate_text
from boscage.report.figures import FULL_WIDTH, THIRD_WIDTH_SIZE, create_axes, render_image
from boscage.report.performance_sections import describe_evaluated_stage
from boscage.utils.formatting import format_count, format_percent

_MAX_DEPENDENCE_PLOTS = 6
_MEMBER_SAMPLE_ROWS = 5000


def build_features_section(evaluation_set: EvaluationSet) -> ReportSection | None:
    """Build the section on permutation importance and partial dependence, or return None if `X` has no columns."""
    if len(evaluation_set.X.shape) != 2:  # text documents, for a pipeline
        return None
    title = "What it depends on"
    importances = diagnostics.importances(evaluation_set, None, None)
    top_features = importances.filter(importances["importance"] > 0).head(_MAX_DEPENDENCE_PLOTS)
    if top_features.is_empty():
        return ReportSection(title, ["No column helps on these rows: shuffling any of them does no harm."], [])

    slot_count = min(max(len(importances), MIN_IMPORTANCE_SLOTS), MAX_IMPORTANCE_BARS)
    ax = plots.plot_importances(importances, ax=create_axes((FULL_WIDTH, 0.6 + 0.21 * slot_count)))
    caption = (
        "How much worse the model does when one column is shuffled, with 95% intervals. "
        "Columns that say the same thing share their credit, so each may look small."
    )
    blocks = [
        render_image(ax, "Importances", caption),
        *_render_dependence_plots(evaluation_set, top_features.select("column", "position").rows()),
    ]
    explanation = (
        "An effect is the mean prediction if every row had that value in the column. It shows what the model does, "
        "which need not be what causes the outcome."
    )
    return ReportSection(title, [describe_evaluated_stage(evaluation_set), explanation], blocks, grid_column_count=3)


def _render_dependence_plots(evaluation_set: EvaluationSet, columns: list[tuple[Any, ...]]) -> list[ReportImage]:
    """Render the partial dependence of each (name, index) in `columns`, with common y limits."""
    model_adapter = evaluation_set.model_adapter
    class_weights = evaluation_set.class_weights if len(model_adapter.classes) else None
    axes_by_column = {}
    for name, index in columns:
        try:
            dependence = compute_partial_dependence(model_adapter, evaluation_set.X, index, evaluation_set.weights)
        except ColumnTypeError:  # a type that only an ensemble member can read, such as lists
            continue
        ax = create_axes(THIRD_WIDTH_SIZE)
        axes_by_column[name] = draw_partial_dependence(dependence, model_adapter, class_weights, ax)
    y_limits = [limit for ax in axes_by_column.values() for limit in ax.get_ylim()]
    images = []
    for name, ax in axes_by_column.items():
        ax.set_ylim(min(y_limits), max(y_limits))
        images.append(render_image(ax, f"Effect of {truncate_text(name)}", ""))
    return images


def build_members_section(evaluation_set: EvaluationSet) -> ReportSection | None:
    """Build the section on the members' weights, diversity and contributions, or return None without named members."""
    model = evaluation_set.model_adapter.model
    members_table = model_summary.build_members_table(model)
    if members_table is None:
        return None
    blocks: list[ReportBlock] = [members_table]
    paragraphs = []
    if len(members_table.rows) > 1:
        sample = evaluation_set.sample_rows(_MEMBER_SAMPLE_ROWS)
        diversity = diagnostics.diversity(model, sample.X, sample.y, sample.weights)
        caption = "The lower the correlation of two members' errors, the more they gain from each other."
        blocks.append(render_image(plots.plot_diversity(diversity, ax=create_axes()), "Diversity", caption))
        correlations = diversity["error_correlation"].drop_nulls().to_numpy()
        if len(correlations):
            paragraphs.append(f"On average, the errors of two members have a correlation of {correlations.mean():.2f}.")
        if evaluation_set.model_adapter.quantiles is None:  # squared error is not a valid loss for quantiles
            contributions = diagnostics.contributions(model, sample.X, sample.y, sample.weights)
            blocks += _build_contribution_blocks(contributions, is_stacking=isinstance(model, Stacking))
    return ReportSection("Members and their diversity", paragraphs, blocks)


def _build_contribution_blocks(contributions: Any, is_stacking: bool) -> list[ReportBlock]:
    """Present the result of `diagnostics.contributions` as a table and a plot."""
    records = contributions.select("member", "weight", "alone", "without").rows()
    rows = [
        [truncate_text(name), format_percent(weight), format_value(member_loss, 4), format_value(ablated_loss, 4)]
        for name, weight, member_loss, ablated_loss in records
    ]
    header = ["member", "best share" if is_stacking else "weight", "alone", "without it"]
    table_caption = (
        f"The {get_loss_label(contributions)} of each member alone, and of the others without it. Lower is better."
    )
    if is_stacking:
        table_caption += " The shares are those of the best plain mean on these rows."
    plot_caption = "A member with a bar to the left does harm on these rows."
    return [
        ReportTable("On these rows", table_caption, header, rows),
        render_image(plots.plot_contributions(contributions, ax=create_axes()), "What each member adds", plot_caption),
    ]


def build_training_section(evaluation_set: EvaluationSet) -> ReportSection | None:
    """Build the section on the learning curve, validation score and settings, or return None if it would be empty."""
    model = evaluation_set.model_adapter.model
    learning_curve = _render_learning_curve(evaluation_set)
    settings_table = model_summary.build_settings_table(model)
    score_text = model_summary.describe_validation_score(model)
    if not (learning_curve or settings_table.rows or score_text):
        return None
    blocks: list[ReportBlock] = [learning_curve, settings_table] if learning_curve else [settings_table]
    return ReportSection("How it was fitted", [score_text or ""], blocks)


def _render_learning_curve(evaluation_set: EvaluationSet) -> ReportImage | None:
    """Render the curve that `fit` recorded, or else one computed on `evaluation_set` if the model is incremental."""
    model = evaluation_set.model_adapter.model
    capabilities = get_capabilities(model)
    if capabilities.has_out_of_bag_curve:
        caption = "Each training row is judged by the trees that never saw it. Once it is flat, more trees add little."
        return render_image(plots.plot_learning_curve(model, ax=create_axes()), "Out-of-bag curve", caption)
    if capabilities.has_validation_curve:
        caption = "The loss on rows that were held out during the fit."
        if model.settings_.get("refit"):
            caption += f" The model was then fitted anew on all rows, in {format_count(model.n_estimators_, 'round')}."
        return render_image(plots.plot_learning_curve(model, ax=create_axes()), "Learning curve", caption)
    if capabilities.has_staged_predictions and capabilities.has_trees:  # a booster, which may have no rounds
        is_incremental = model.n_estimators_ > 0
    else:
        is_incremental = capabilities.member_count > 0 and not capabilities.has_named_members
    if is_incremental:
        caption = "The error on these rows as the model grows. Once it is flat, more adds little."
        return render_image(plots.plot_learning_curve(evaluation_set, ax=create_axes()), "Learning curve", caption)
    return None
