"""The report sections on the model's performance on the evaluation rows."""

import numpy as np

from boscage import plots
from boscage.diagnostics.model_adapter import EvaluationSet
from boscage.evaluation import METRIC_DISPLAY_NAMES, Evaluation
from boscage.jit.structs import Floats
from boscage.plots.axes import MAX_SERIES
from boscage.report.components import (
    MISSING_VALUE_TEXT,
    MetricCard,
    ReportBlock,
    ReportImage,
    ReportSection,
    ReportTable,
    TableCell,
    format_value,
    truncate_text,
)
from boscage.report.figures import FULL_WIDTH, HALF_WIDTH_SIZE, create_axes, render_image
from boscage.report.model_summary import build_scores_table, format_score
from boscage.utils.formatting import format_count, format_percent

_HEADLINE_METRICS = (  # in order of priority, for cascades, classifiers and regressors
    *("miss_rate", "review_load", "false_alarm_rate"),
    *("roc_auc", "average_precision", "accuracy", "balanced_accuracy", "log_loss"),
    *("deviance", "r2", "rmse", "mae", "pinball_loss"),
)
_MAX_METRIC_CARDS = 3
_MAX_CONFUSION_CLASSES = 10
_MAX_HALF_WIDTH_CLASSES = 5  # a larger confusion matrix needs the full page width
_ERROR_QUANTILES = (0.5, 0.8, 0.95, 0.99, 1.0)
_BASELINE_DESCRIPTIONS = {  # keyed by a metric that identifies the task
    "review_load": "sends every row to review",
    "accuracy": "gives every row the classes' shares, and so the commonest class",
    "rmse": "gives every row the mean, or for the absolute error the median",
    "pinball_loss": "gives every row the same quantiles",
}


def build_metric_cards(evaluation: Evaluation) -> list[MetricCard]:
    """Build a card for each of the first `_MAX_METRIC_CARDS` headline metrics that `evaluation` has."""
    metric_names = [name for name in _HEADLINE_METRICS if name in evaluation.scores][:_MAX_METRIC_CARDS]
    is_cascade = evaluation.stage_names is not None
    cards = []
    for name in metric_names:
        value, lower_bound, upper_bound, baseline = (format_score(name, number) for number in evaluation.scores[name])
        details = []
        if lower_bound != MISSING_VALUE_TEXT:
            details.append(f"{lower_bound} to {upper_bound}")
        if not is_cascade:
            details.append(f"baseline {baseline}")
        cards.append(MetricCard(METRIC_DISPLAY_NAMES[name], value, " · ".join(details)))
    return cards


def build_scores_section(
    evaluation_set: EvaluationSet, evaluation: Evaluation, is_weighted: bool, has_groups: bool
) -> ReportSection:
    """Build the section of metrics. If the rows are training rows, add the held-out scores that the model recorded."""
    baseline_description = next(text for name, text in _BASELINE_DESCRIPTIONS.items() if name in evaluation.scores)
    caption = f"The baseline ignores the columns: it {baseline_description}."
    if is_weighted:
        caption += " Rows count by their weights."
    if has_groups:
        caption += " The intervals allow for the groups."
    blocks = [
        build_scores_table(f"On {format_count(evaluation.n_rows, 'row')}", caption, evaluation.scores, is_wide=True)
    ]
    provenance = evaluation_set.model_adapter.model.schema_.provenance
    if evaluation.caution and provenance.held_out_row_count:
        title = f"At fit, on {format_count(provenance.held_out_row_count, 'held-out row')}"
        caption = "These are the ones to expect."
        blocks.append(build_scores_table(title, caption, provenance.held_out_scores, is_wide=True))

    sentences = [] if evaluation.caution else [_describe_training_overlap(evaluation.training_row_fraction)]
    if len(evaluation_set.model_adapter.classes):
        sentences += _describe_classes(evaluation_set, evaluation.positive_class_index)
    return ReportSection("Scores", [" ".join(sentences)], blocks)


def _describe_training_overlap(training_row_fraction: float | None) -> str:
    if training_row_fraction is None:
        return "Whether these are training rows could not be checked. If they are, the scores flatter the model."
    if training_row_fraction:
        return f"About {training_row_fraction:.1%} of these rows are training rows."
    return "No training rows were recognised among these."


def _describe_classes(evaluation_set: EvaluationSet, positive_class_index: int | None) -> list[str]:
    """Return sentences on the prevalence of the positive class and on the classes without rows."""
    classes = evaluation_set.model_adapter.classes
    class_weights = evaluation_set.class_weights
    sentences = []
    if positive_class_index is not None:
        positive_label = truncate_text(classes[positive_class_index])
        prevalence = format_percent(class_weights[positive_class_index] / class_weights.sum())
        sentences.append(f"The positive class is {positive_label}, with {prevalence} of the rows.")
    absent_classes = classes[class_weights == 0]
    if len(absent_classes):
        labels = truncate_text(", ".join(map(str, absent_classes.tolist())))
        sentences.append(f"These rows hold none of {labels}, so they cannot show how well the model finds that.")
    return sentences


def build_errors_section(evaluation_set: EvaluationSet) -> ReportSection:
    """Build the section of diagnostic plots, with a confusion matrix or a table of regression errors."""
    model_adapter = evaluation_set.model_adapter
    title = "Where it is right and wrong"
    if not len(model_adapter.classes):
        return ReportSection(title, [], _build_regression_blocks(evaluation_set))

    paragraphs = [describe_evaluated_stage(evaluation_set)]
    blocks: list[ReportBlock] = []
    confusion_table = _build_confusion_table(evaluation_set) if model_adapter.stage_index is None else None
    if model_adapter.has_probabilities:
        if np.count_nonzero(evaluation_set.class_weights) < 2:
            paragraphs.append("ROC and precision-recall curves need rows of two classes.")
        else:
            blocks += _render_ranking_curves(evaluation_set)
        is_half_width = confusion_table is not None and not confusion_table.is_wide
        ax = create_axes(HALF_WIDTH_SIZE if is_half_width else (FULL_WIDTH, 2.8))
        caption = "On the dashed line, probabilities can be taken at their word. The bars are 95% intervals."
        blocks.append(render_image(plots.plot_calibration(evaluation_set, ax=ax), "Calibration", caption))
    else:
        paragraphs.append("The model gives no probabilities, so it has no ROC curve or calibration.")
    if confusion_table is not None:
        blocks.append(confusion_table)
    return ReportSection(title, paragraphs, blocks)


def describe_evaluated_stage(evaluation_set: EvaluationSet) -> str:
    """Return a sentence that names the cascade stage which the plots show, or "" for any other model."""
    model_adapter = evaluation_set.model_adapter
    if model_adapter.stage_index is None:
        return ""
    stage_name = truncate_text(model_adapter.model.stage_names_[model_adapter.stage_index])
    return f'These are the probabilities of one stage, "{stage_name}", for all rows.'


def _render_ranking_curves(evaluation_set: EvaluationSet) -> list[ReportImage]:
    """Render the ROC and precision-recall curves."""
    roc_caption = "How much of a class is found as more false alarms are allowed. The dashed line is chance."
    if len(evaluation_set.model_adapter.classes) > 2:
        omits_classes = np.count_nonzero(evaluation_set.class_weights) > MAX_SERIES
        roc_caption += f" Each {'of the commonest classes' if omits_classes else 'class'} is set against all others."
    precision_caption = "How many of the rows picked are right (precision), as more of a class is to be found (recall)."
    roc_ax = plots.plot_roc(evaluation_set, ax=create_axes())
    precision_ax = plots.plot_precision_recall(evaluation_set, ax=create_axes())
    return [
        render_image(roc_ax, "ROC curve", roc_caption),
        render_image(precision_ax, "Precision-recall curve", precision_caption),
    ]


def _build_regression_blocks(evaluation_set: EvaluationSet) -> list[ReportBlock]:
    quantiles = evaluation_set.model_adapter.quantiles
    blocks: list[ReportBlock] = []

    caption = "A dot is a row, or of many rows a sample. On the dashed line the prediction is the target."
    ax = plots.plot_predictions(evaluation_set, ax=create_axes())
    blocks.append(render_image(ax, "Targets and predictions", caption))

    caption = "A curve in the dots is a pattern that the model missed. A fan means that some rows are less certain."
    blocks.append(render_image(plots.plot_residuals(evaluation_set, ax=create_axes()), "Residuals", caption))

    if quantiles is None:
        caption = "On the dashed line, predictions are right on average. The bars are 95% intervals."
        table = _build_absolute_error_table(evaluation_set)
    else:
        caption = "Each quantile should keep to its dashed line, whether low or high. The bars are 95% intervals."
        table = _build_coverage_table(evaluation_set, quantiles)
    blocks.append(render_image(plots.plot_calibration(evaluation_set, ax=create_axes()), "Calibration", caption))
    return [*blocks, table]


def _build_coverage_table(evaluation_set: EvaluationSet, quantiles: Floats) -> ReportTable:
    """Tabulate the weighted fraction of the targets that are at or below each predicted quantile."""
    is_covered = evaluation_set.targets[:, None] <= evaluation_set.predictions
    coverages = np.average(is_covered, axis=0, weights=evaluation_set.weights)
    rows = [
        [format_percent(quantile), format_percent(coverage)]
        for quantile, coverage in zip(quantiles, coverages, strict=True)
    ]
    return ReportTable("Coverage", "The two should agree.", ["quantile", "targets at or below it"], rows)


def _build_absolute_error_table(evaluation_set: EvaluationSet) -> ReportTable:
    """Tabulate weighted quantiles of the absolute error, with the mean error in the caption."""
    errors = evaluation_set.predictions[:, 0] - evaluation_set.targets
    max_errors = np.quantile(np.abs(errors), _ERROR_QUANTILES, weights=evaluation_set.weights, method="inverted_cdf")
    bias = float(np.average(errors, weights=evaluation_set.weights))
    caption = f"On average, predictions are {format_value(abs(bias))} too {'high' if bias > 0 else 'low'}."
    rows = [
        [format_percent(quantile), format_value(max_error)]
        for quantile, max_error in zip(_ERROR_QUANTILES, max_errors, strict=True)
    ]
    return ReportTable("Size of the errors", caption, ["share of the rows", "off by at most"], rows)


def _build_confusion_table(evaluation_set: EvaluationSet) -> ReportTable:
    """Tabulate the weighted confusion matrix and each class's recall.

    The classes beyond the `_MAX_CONFUSION_CLASSES` most frequent share one row and one column.
    """
    classes = evaluation_set.model_adapter.classes
    listed_classes = np.sort(np.argsort(-evaluation_set.class_weights, kind="stable")[:_MAX_CONFUSION_CLASSES])
    labels = [truncate_text(label) for label in classes[listed_classes].tolist()]
    if len(listed_classes) < len(classes):
        labels.append("(others)")
    matrix_size = len(labels)
    class_to_matrix_index = np.full(len(classes), len(listed_classes))
    class_to_matrix_index[listed_classes] = np.arange(len(listed_classes))

    weights = evaluation_set.weights
    predicted_classes = evaluation_set.predictions.argmax(axis=1)
    true_indices = class_to_matrix_index[evaluation_set.targets]
    flat_indices = true_indices * matrix_size + class_to_matrix_index[predicted_classes]
    matrix = np.bincount(flat_indices, weights, matrix_size**2).reshape(matrix_size, matrix_size)
    # This is not the diagonal, whose "(others)" entry includes confusions among the merged classes.
    correct_weights = np.bincount(true_indices, weights * (predicted_classes == evaluation_set.targets), matrix_size)

    rows: list[list[str | TableCell]] = []
    for row_index, row_weights in enumerate(matrix):
        row_total = row_weights.sum()
        cells = [
            _build_confusion_cell(weight, row_total, is_diagonal=column_index == row_index)
            for column_index, weight in enumerate(row_weights)
        ]
        recall = format_percent(correct_weights[row_index] / row_total) if row_weights.any() else MISSING_VALUE_TEXT
        rows.append([labels[row_index], *cells, recall])
    caption = "A row of the table is a true class, and a column is the class predicted."
    is_wide = matrix_size > _MAX_HALF_WIDTH_CLASSES
    return ReportTable("Confusion matrix", caption, ["", *labels, "found"], rows, is_wide=is_wide)


def _build_confusion_cell(weight: float, row_total: float, is_diagonal: bool) -> TableCell:
    text = f"{weight:,.0f}" if weight.is_integer() else format_value(weight)
    if weight == 0:
        return TableCell(text, "" if is_diagonal else "muted")
    return TableCell(text, "" if is_diagonal else "danger", weight / row_total)
