"""Plots of predictive performance: calibration, ROC and precision-recall curves, residuals and learning curves.

The `model` argument may also be an `EvaluationSet`, so that several plots share one set of predictions.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.metrics import auc, precision_recall_curve, roc_curve
from sklearn.utils.validation import check_is_fitted

from boscage.diagnostics.ensemble_view import ADABOOST_CLASSES
from boscage.diagnostics.members import error_by_members
from boscage.diagnostics.model_adapter import EvaluationSet, draw_weighted_rows
from boscage.estimators.capabilities import get_capabilities
from boscage.jit.structs import Bools, Floats
from boscage.metrics.binomial import compute_binomial_upper_bound
from boscage.plots.axes import (
    LEGEND_ABOVE_AXES,
    MAX_SERIES,
    NORMAL_QUANTILE_95,
    REFERENCE_LINE_STYLE,
    escape_label,
    resolve_axes,
    set_percent_format,
)
from boscage.plots.ensembles import plot_error_by_members

_ONE_SIDED_CONFIDENCE = 0.975  # of each end of a 95% interval
_MIN_CALIBRATION_BINS = 2
_MAX_CALIBRATION_BINS = 10
_UNIT_INTERVAL_LIMITS = (-0.02, 1.02)
_SCATTER_SAMPLE_ROWS = 3000
_MAX_VECTOR_MARKERS = 600  # a scatter plot with more markers is rasterized
_LEARNING_CURVE_SAMPLE_ROWS = 3000


def plot_calibration(
    model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the mean outcome against the mean prediction in bins of similar predictions, with 95% intervals.

    For a quantile model, the outcome is whether the target is at or below the predicted quantile.
    """
    evaluation_set = EvaluationSet.from_model(model, X, y, sample_weight)
    classes = evaluation_set.model_adapter.classes
    quantiles = evaluation_set.model_adapter.quantiles
    predictions = evaluation_set.predictions
    targets = evaluation_set.targets
    weights = evaluation_set.weights
    if len(classes):
        _check_has_probabilities(evaluation_set)
    ax = resolve_axes(ax)

    if quantiles is not None:
        for quantile, quantile_predictions in zip(quantiles, predictions.T, strict=True):
            is_covered = targets <= quantile_predictions
            color = _draw_calibration_curve(
                ax, quantile_predictions, is_covered, weights, equal_width=False, label=f"quantile {quantile:g}"
            )
            ax.axhline(quantile, **(REFERENCE_LINE_STYLE | {"color": color}))
        ax.set(xlabel="predicted quantile", ylabel="targets at or below it", ylim=_UNIT_INTERVAL_LIMITS)
        ax.legend(ncols=3, columnspacing=1, **LEGEND_ABOVE_AXES)
        set_percent_format(ax.yaxis)
        return ax

    if len(classes) == 2:
        [class_index] = evaluation_set.select_main_classes(1)
        _draw_calibration_curve(ax, predictions[:, class_index], targets == class_index, weights, equal_width=True)
        ax.set(xlabel=f"predicted probability of {escape_label(classes[class_index])}", ylabel="observed share")
    elif len(classes):
        is_correct = predictions.argmax(axis=1) == targets
        _draw_calibration_curve(ax, predictions.max(axis=1), is_correct, weights, equal_width=True)
        ax.set(xlabel="probability of the predicted class", ylabel="share that is right")
    else:
        _draw_calibration_curve(ax, predictions[:, 0], targets, weights, equal_width=False)
        ax.set(xlabel="mean prediction", ylabel="mean target")
    x_center = float(np.mean(ax.get_xlim()))
    ax.axline((x_center, x_center), slope=1, **REFERENCE_LINE_STYLE)
    if len(classes):
        set_percent_format(ax.xaxis, ax.yaxis)
    return ax


def _check_has_probabilities(evaluation_set: EvaluationSet) -> None:
    model_adapter = evaluation_set.model_adapter
    if not model_adapter.has_probabilities:
        raise ValueError(f"This plot needs a classifier with predict_proba; got {type(model_adapter.model).__name__}.")


def _draw_calibration_curve(
    ax: Axes, predictions: Floats, outcomes: NDArray[Any], weights: Floats, equal_width: bool, label: str | None = None
) -> Any:
    """Draw one curve with the confidence interval of each bin, and return its color."""
    bins = np.array(list(_iterate_calibration_bins(predictions, outcomes, weights, equal_width)))
    mean_predictions, mean_outcomes, lower_bounds, upper_bounds = bins.T
    [line] = ax.plot(mean_predictions, mean_outcomes, marker="o", markersize=4, label=label)
    ax.vlines(mean_predictions, lower_bounds, upper_bounds, color=line.get_color(), alpha=0.4)
    return line.get_color()


def _iterate_calibration_bins(
    predictions: Floats, outcomes: NDArray[Any], weights: Floats, equal_width: bool
) -> Iterator[tuple[float, float, float, float]]:
    """Yield the mean prediction, the mean outcome and the bounds of its 95% interval for each non-empty bin.

    Bins of `equal_width` keep the high probabilities of a rare class visible. Otherwise the bins have equal row counts.
    The interval is binomial for boolean `outcomes`, and a normal approximation for numeric ones.
    """
    has_weight = weights > 0
    predictions = predictions[has_weight]
    outcomes = outcomes[has_weight]
    weights = weights[has_weight]
    bin_count = int(np.clip(np.sqrt(len(weights)) / 3, _MIN_CALIBRATION_BINS, _MAX_CALIBRATION_BINS))
    edge_fractions = np.linspace(0, 1, bin_count + 1)[1:-1]
    if equal_width:
        edges = predictions.min() + edge_fractions * np.ptp(predictions)
    else:
        edges = np.quantile(predictions, edge_fractions)
    bin_indices = edges.searchsorted(predictions)
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        normalized_weights = weights[in_bin] / weights[in_bin].sum()
        mean_outcome = float(normalized_weights @ outcomes[in_bin])
        if outcomes.dtype == bool:
            mean_outcome = min(mean_outcome, 1.0)  # rounding can exceed 1
            sample_size = 1 / float(normalized_weights @ normalized_weights)  # Kish's effective sample size
            success_count = sample_size * mean_outcome
            failure_count = sample_size * (1 - mean_outcome)
            lower_bound = 1 - compute_binomial_upper_bound(failure_count, sample_size, _ONE_SIDED_CONFIDENCE)
            upper_bound = compute_binomial_upper_bound(success_count, sample_size, _ONE_SIDED_CONFIDENCE)
        else:
            standard_error = float(np.linalg.norm(normalized_weights * (outcomes[in_bin] - mean_outcome)))
            lower_bound = mean_outcome - NORMAL_QUANTILE_95 * standard_error
            upper_bound = mean_outcome + NORMAL_QUANTILE_95 * standard_error
        yield float(normalized_weights @ predictions[in_bin]), mean_outcome, lower_bound, upper_bound


def plot_roc(model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None) -> Axes:
    """Plot the ROC curve of the positive class, or one-vs-rest curves of the most frequent classes."""
    evaluation_set = EvaluationSet.from_model(model, X, y, sample_weight)
    curves = {}
    for class_index, is_in_class, probabilities in _iterate_one_vs_rest(evaluation_set):
        false_positive_rates, true_positive_rates, _ = roc_curve(
            is_in_class, probabilities, sample_weight=evaluation_set.weights
        )
        area = auc(false_positive_rates, true_positive_rates)
        curves[class_index] = (false_positive_rates, true_positive_rates, f"AUC {area:.3f}")
    ax = resolve_axes(ax)
    _draw_class_curves(ax, evaluation_set, curves, drawstyle="default", legend_location="lower right")
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    ax.set(xlabel="false positive rate", ylabel="true positive rate")
    return ax


def plot_precision_recall(
    model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the precision-recall curve of the positive class, or one-vs-rest curves of the most frequent classes."""
    evaluation_set = EvaluationSet.from_model(model, X, y, sample_weight)
    curves = {}
    for class_index, is_in_class, probabilities in _iterate_one_vs_rest(evaluation_set):
        precision, recall, _ = precision_recall_curve(is_in_class, probabilities, sample_weight=evaluation_set.weights)
        average_precision = -np.diff(recall) @ precision[:-1]
        curves[class_index] = (recall, precision, f"AP {average_precision:.3f}")
    ax = resolve_axes(ax)
    _draw_class_curves(ax, evaluation_set, curves, drawstyle="steps-post", legend_location="best")
    if len(curves) == 1:
        [class_index] = curves
        prevalence = evaluation_set.class_weights[class_index] / evaluation_set.class_weights.sum()
        ax.axhline(prevalence, **REFERENCE_LINE_STYLE)
    ax.set(xlabel="recall", ylabel="precision")
    return ax


def _iterate_one_vs_rest(evaluation_set: EvaluationSet) -> Iterator[tuple[int, Bools, Floats]]:
    """Yield the index, the row mask and the predicted probabilities of each class to plot."""
    _check_has_probabilities(evaluation_set)
    if np.count_nonzero(evaluation_set.class_weights) < 2:
        raise ValueError("y contains only one class. This plot needs rows of at least two classes.")
    for class_index in evaluation_set.select_main_classes(MAX_SERIES):
        yield class_index, evaluation_set.targets == class_index, evaluation_set.predictions[:, class_index]


def _draw_class_curves(
    ax: Axes,
    evaluation_set: EvaluationSet,
    curves: dict[int, tuple[Floats, Floats, str]],
    drawstyle: str,
    legend_location: str,
) -> None:
    """Draw `curves`, which maps a class index to its x values, its y values and the score for the legend."""
    lines = []
    labels = []
    for class_index, (x_values, y_values, score_text) in curves.items():
        lines += ax.plot(x_values, y_values, drawstyle=drawstyle)
        labels.append(f"{escape_label(evaluation_set.model_adapter.classes[class_index])} ({score_text})")
    ax.legend(lines, labels, loc=legend_location, frameon=False)  # type: ignore[call-overload]
    ax.set(xlim=_UNIT_INTERVAL_LIMITS, ylim=_UNIT_INTERVAL_LIMITS)
    set_percent_format(ax.xaxis, ax.yaxis)


def plot_predictions(
    model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot a regressor's targets against its predictions, for up to about 3,000 rows."""
    predictions, targets, x_label = _sample_predictions(EvaluationSet.from_model(model, X, y, sample_weight))
    ax = resolve_axes(ax)
    _draw_scatter(ax, predictions, targets)
    ax.axline((predictions[0], predictions[0]), slope=1, **REFERENCE_LINE_STYLE)
    ax.set(xlabel=x_label, ylabel="target")
    return ax


def plot_residuals(model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None) -> Axes:
    """Plot a regressor's residuals (target minus prediction) against its predictions, for up to about 3,000 rows."""
    predictions, targets, x_label = _sample_predictions(EvaluationSet.from_model(model, X, y, sample_weight))
    ax = resolve_axes(ax)
    _draw_scatter(ax, predictions, targets - predictions)
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    ax.set(xlabel=x_label, ylabel="target less prediction")
    return ax


def _sample_predictions(evaluation_set: EvaluationSet) -> tuple[Floats, Floats, str]:
    """Return the predictions and targets of a uniform sample of the rows with positive weight, and an axis label.

    Of several quantiles, the one nearest to the median is used.
    """
    model_adapter = evaluation_set.model_adapter
    if len(model_adapter.classes):
        raise ValueError(
            f"This plot needs a regressor; got {type(model_adapter.model).__name__}. "
            "Use plot_calibration for a classifier."
        )
    row_indices = draw_weighted_rows(np.sign(evaluation_set.weights), _SCATTER_SAMPLE_ROWS)[0]
    quantiles = model_adapter.quantiles
    if quantiles is None:
        output_index = 0
        label = "prediction"
    else:
        output_index = int(np.abs(quantiles - 0.5).argmin())
        label = f"predicted quantile {quantiles[output_index]:g}"
    return evaluation_set.predictions[row_indices, output_index], evaluation_set.targets[row_indices], label


def _draw_scatter(ax: Axes, x_values: Floats, y_values: Floats) -> None:
    is_dense = len(x_values) > _MAX_VECTOR_MARKERS
    ax.scatter(x_values, y_values, s=7 if is_dense else 14, alpha=0.3 if is_dense else 0.6, lw=0, rasterized=is_dense)


def plot_learning_curve(
    model: Any, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the error after each boosting round or ensemble member, on a sample of `X` and `y`.

    Without `X`, plot the curve that `fit` recorded: a booster's validation loss, or a forest's out-of-bag error.
    """
    if X is not None or isinstance(model, EvaluationSet):
        evaluation_set = EvaluationSet.from_model(model, X, y, sample_weight)
        return _plot_staged_errors(evaluation_set.sample_rows(_LEARNING_CURVE_SAMPLE_ROWS), ax)
    check_is_fitted(model)
    capabilities = get_capabilities(model)
    if not (capabilities.has_out_of_bag_curve or capabilities.has_validation_curve):
        raise ValueError(f"This {type(model).__name__} recorded no curve during fit. Pass X and y.")
    ax = resolve_axes(ax)
    if capabilities.has_out_of_bag_curve:
        error_label = "share of wrong labels" if is_classifier(model) else "squared error"
        ax.plot(np.arange(len(model.oob_error_curve_)) + 1, model.oob_error_curve_)
        ax.set(xlabel="trees", ylabel=f"out-of-bag {error_label}")
    else:
        best_iteration = int(np.argmin(model.validation_loss_))
        ax.plot(model.validation_loss_)
        ax.axvline(best_iteration, label=f"lowest at round {best_iteration:,}", **REFERENCE_LINE_STYLE)
        ax.set(xlabel="rounds", ylabel="held-out loss")
        ax.legend(**LEGEND_ABOVE_AXES)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return ax


def _plot_staged_errors(evaluation_set: EvaluationSet, ax: Axes | None) -> Axes:
    """Evaluate every prefix of the ensemble on `evaluation_set`, and plot the errors."""
    model = evaluation_set.model_adapter.model
    capabilities = get_capabilities(model)
    if capabilities.quantiles is not None and capabilities.has_staged_predictions:
        errors = []
        for predictions in model.staged_predict(evaluation_set.X):
            row_losses = evaluation_set.compute_row_losses(predictions.reshape(len(predictions), -1))
            errors.append(np.average(row_losses, weights=evaluation_set.weights))
        member_counts = range(1, len(errors) + 1)
        table = pl.DataFrame({"n_members": member_counts, "loss": evaluation_set.metric.name, "error": errors})
    else:
        if not is_classifier(model):
            loss = "squared_error"
        elif isinstance(model, ADABOOST_CLASSES):  # its members vote for labels
            loss = "zero_one"
        else:
            loss = "brier"
        table = error_by_members(model, evaluation_set.X, evaluation_set.y, evaluation_set.weights, loss=loss)
    ax = plot_error_by_members(table, ax)
    ax.set_xlabel("rounds" if capabilities.has_staged_predictions else "members")
    return ax
