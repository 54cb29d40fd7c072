"""Text and tables that describe a fitted model without any data. The report page and the notebook card share them."""

import inspect
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from boscage.estimators.bagging.base import Bagging
from boscage.estimators.base import TableEstimator
from boscage.estimators.boosting.base import GradientBoosting
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities
from boscage.estimators.cascade.summary import CascadeSummary
from boscage.estimators.forests.base import Forest
from boscage.estimators.stacking.base import NamedEnsemble
from boscage.estimators.stacking.blender import Blender
from boscage.estimators.stacking.estimators import Stacking
from boscage.estimators.validation import AUTO, BOOLEAN
from boscage.evaluation import METRIC_DISPLAY_NAMES
from boscage.jit.structs import Floats
from boscage.report.components import MISSING_VALUE_TEXT, ReportTable, TableCell, format_value, truncate_text
from boscage.utils.formatting import format_count, format_percent

_MAX_LISTED_CLASSES = 6
_MAX_IMPORTANCE_MEMBERS = 50
_HIDDEN_PARAMETERS = ("n_jobs", "verbose", "estimators", "stages")
_EARLY_STOPPING_PARAMETERS = ("validation_fraction", "n_folds", "refit", "n_iter_no_change")
_HIGHER_IS_BETTER_METRICS = ("accuracy", "balanced_accuracy", "roc_auc", "average_precision", "r2")
_PERCENT_METRICS = ("accuracy", "balanced_accuracy", "miss_rate", "review_load", "false_alarm_rate")
_LOSS_DISPLAY_NAMES = {
    "poisson": "poisson deviance",
    "gamma": "gamma deviance",
    "tweedie": "tweedie deviance",
    "quantile": "pinball",
}


def describe_model(model: Any) -> list[str]:
    """Return short phrases on the model's output, column count, size and origin."""
    provenance = model.schema_.provenance
    target_name = provenance.roles.target
    capabilities = get_capabilities(model)
    output = _describe_output(capabilities)
    phrases = [
        f"predicts {truncate_text(target_name)} ({output})" if target_name else f"predicts {output}",
        format_count(len(model.schema_.columns), "column"),
        _describe_size(model, capabilities),
    ]
    if provenance.fingerprint:
        phrases.append(f"fitted on {format_count(provenance.fingerprint.n_rows, 'row')}")
    if capabilities.source_library:
        phrases.append(f"converted from {capabilities.source_library}")
    return phrases


def _describe_output(capabilities: ModelCapabilities) -> str:
    output_count = capabilities.output_count
    if capabilities.has_classes:
        if output_count > 1:
            return format_count(output_count, "target")
        classes = capabilities.classes
        if len(classes) > _MAX_LISTED_CLASSES:
            return f"{len(classes):,} classes"
        return " / ".join(map(truncate_text, classes.tolist()))
    if capabilities.quantiles is not None:
        return "quantiles" if output_count > 1 else "a quantile"
    return format_count(output_count, "number") if output_count > 1 else "a number"


def _describe_size(model: Any, capabilities: ModelCapabilities) -> str:
    if capabilities.has_trees:
        trees = model.trees_
        leaf_count = int(trees.leaf_offsets[-1])
        return f"{format_count(trees.n_trees, 'tree')} with {leaf_count:,} {'leaf' if leaf_count == 1 else 'leaves'}"
    return format_count(capabilities.member_count, "stage" if capabilities.has_decisions else "member")


def collect_settings(model: Any) -> dict[str, dict[str, str]]:
    """Return the formatted parameter values, by source. The source keys are displayed to the user.

    "given" has the parameters that differ from their defaults, and "chosen" the values that `fit` chose for "auto".
    """
    resolved_values = dict(model.settings_) if isinstance(model, GradientBoosting) else {}
    if not resolved_values.get("early_stopping"):
        for name in _EARLY_STOPPING_PARAMETERS:
            resolved_values.pop(name, None)
    if isinstance(model, GradientBoosting | Forest):
        resolved_values["n_estimators"] = model.n_estimators_

    signature_parameters = inspect.signature(type(model)).parameters
    settings: dict[str, dict[str, str]] = {"given": {}, "chosen": {}}
    for name, value in model.get_params(deep=False).items():
        if AUTO.is_satisfied_by(value) and name in resolved_values:
            settings["chosen"][name] = _format_parameter(resolved_values[name])
        elif name not in _HIDDEN_PARAMETERS:
            default = getattr(signature_parameters.get(name), "default", None)
            if _format_parameter(value) != _format_parameter(default):
                settings["given"][name] = _format_parameter(value)
    return settings


def build_settings_table(model: Any) -> ReportTable:
    rows: list[list[str | TableCell]] = [
        [name, value, TableCell(source, "muted")]
        for source, settings in collect_settings(model).items()
        for name, value in settings.items()
    ]
    caption = "Every other setting is the default." if rows else "Every setting is the default."
    return ReportTable("Settings", caption, [], rows, text_column_count=3)


def _format_parameter(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | tuple | dict):
        return truncate_text(reprlib.repr(value))
    return truncate_text(getattr(value, "__name__", value))


def format_score(metric_name: str, value: float | None) -> str:
    if metric_name in _PERCENT_METRICS and value is not None and not math.isnan(value):
        return format_percent(value)
    return format_value(value)


def build_scores_table(
    title: str, caption: str, scores: Mapping[str, Sequence[float | None]], is_wide: bool
) -> ReportTable:
    """Tabulate `scores`, which maps a metric name to (value, lower bound, upper bound, baseline).

    A cascade's table has no comparison column, because its metrics are not meant to be compared with the baseline.
    """
    has_comparison = "review_load" not in scores
    header = ["", "model", "95% interval", "baseline"]
    if has_comparison:
        header.append("against the baseline")
    rows = []
    for metric_name, score in scores.items():
        value, lower_bound, upper_bound, baseline = (format_score(metric_name, number) for number in score)
        interval = MISSING_VALUE_TEXT if lower_bound == MISSING_VALUE_TEXT else f"{lower_bound} to {upper_bound}"
        row: list[str | TableCell] = [METRIC_DISPLAY_NAMES.get(metric_name, metric_name), value, interval, baseline]
        if has_comparison:
            row.append(compare_with_baseline(metric_name, score))
        rows.append(row)
    return ReportTable(title, caption, header, rows, is_wide=is_wide)


def compare_with_baseline(metric_name: str, score: Sequence[float | None]) -> TableCell:
    """Return "better" or "worse" only if the interval of `score` excludes its baseline by more than rounding error."""
    sign = 1 if metric_name in _HIGHER_IS_BETTER_METRICS else -1
    _, *bounds, baseline = sign * np.array(score, float)
    worst_case = np.min(bounds)
    best_case = np.max(bounds)
    if worst_case > baseline and not np.isclose(worst_case, baseline, atol=0):
        return TableCell("better", "success")
    if best_case < baseline and not np.isclose(best_case, baseline, atol=0):
        return TableCell("worse", "danger")
    return TableCell("no clear difference", "muted")


def describe_validation_score(model: Any) -> str | None:
    """Return a sentence on the out-of-bag, cross-validated or held-out score that `fit` measured, if there is one."""
    capabilities = get_capabilities(model)
    if capabilities.has_out_of_bag_score:
        oob_score = model.oob_score_
        uses_default_metric = BOOLEAN.is_satisfied_by(model.oob_score) and isinstance(oob_score, float)
        if not uses_default_metric:  # `model.oob_score` is a function, or its placeholder in a loaded model
            return f"Out-of-bag {_format_parameter(model.oob_score)}: {_format_parameter(oob_score)}."
        if is_classifier(model):
            return f"Out-of-bag accuracy: {format_percent(oob_score)}."
        return f"Out-of-bag R2: {format_value(oob_score)}."
    if capabilities.has_out_of_bag_curve:
        oob_error = model.oob_error_curve_[-1]
        if is_classifier(model):
            return f"Out-of-bag accuracy: {format_percent(1 - oob_error)}."
        return f"Out-of-bag {METRIC_DISPLAY_NAMES['rmse']}: {format_value(np.sqrt(oob_error))}."
    if capabilities.has_leaderboard:
        return f"Cross-validated loss ({_get_loss_display_name(model)}): {format_value(model.validation_loss_)}."
    if not (isinstance(model, GradientBoosting) and len(model.validation_loss_)):
        return None
    losses = model.validation_loss_
    final_loss = losses.min() if model.settings_.get("early_stopping") else losses[-1]
    return (
        f"Held-out loss ({_get_loss_display_name(model)}): {format_value(final_loss)}, "
        f"from {format_value(losses[0])} before the first tree."
    )


def _get_loss_display_name(model: Any) -> str:
    name = _format_parameter(model.get_params(deep=False).get("loss", "log_loss"))
    return _LOSS_DISPLAY_NAMES.get(name, name.replace("_", " "))


def describe_risk_bound(summary: CascadeSummary) -> str:
    """Return sentences on a cascade's miss rate bound, false alarm bound and review load."""
    miss_rate_bound = format_percent(summary.miss_rate_bound)
    bounds = f"at most {miss_rate_bound} of the rows of class {truncate_text(summary.pos_label)} are cleared"
    if summary.false_alarm_bound is not None:
        false_alarm_bound = format_percent(summary.false_alarm_bound)
        bounds += f", and with the same confidence at most {false_alarm_bound} of the others flagged"
    return f"With {format_percent(summary.confidence)} confidence, {bounds}. The review load is {summary.review_load}."


def build_funnel_table(title: str, caption: str, counts_by_stage: Mapping[str, Mapping[str, int]]) -> ReportTable:
    """Tabulate `counts_by_stage[stage][column]`. The column "flagged" is omitted if all its counts are 0."""
    column_names = list(next(iter(counts_by_stage.values())))
    if not any(counts["flagged"] for counts in counts_by_stage.values()):
        column_names.remove("flagged")
    rows = [
        [truncate_text(stage_name), *(f"{counts[name]:,}" for name in column_names)]
        for stage_name, counts in counts_by_stage.items()
    ]
    return ReportTable(title, caption, ["stage", *column_names], rows)


def build_calibration_funnel_table(summary: CascadeSummary) -> ReportTable:
    last_stage = summary.stages[-1]
    counts_by_stage = {
        stage.name: {
            "reached": stage.n_reached,
            "cleared": stage.n_cleared,
            "missed": stage.n_missed,
            "flagged": stage.n_flagged,
            "to review": stage.n_unscored + (stage.n_passed if stage is last_stage else 0),
        }
        for stage in summary.stages
    }
    return build_funnel_table("Funnel", f"On {format_count(summary.n_rows, 'calibration row')}.", counts_by_stage)


def build_members_table(model: Any) -> ReportTable | None:
    """Tabulate the members of a voting, stacking or automatic ensemble. Return None for any other model."""
    if get_capabilities(model).has_leaderboard:
        return _build_leaderboard_table(model)
    if not isinstance(model, NamedEnsemble):
        return None
    from boscage.diagnostics.ensemble_view import get_member_weights  # slow to import

    # A dropped member is the string "drop".
    members = {name: member for name, member in model.named_estimators_.items() if not isinstance(member, str)}
    columns: dict[str, Any] = {
        "member": map(truncate_text, members),
        "kind": [type(member).__name__ for member in members.values()],
    }
    final_estimator = model.final_estimator_ if isinstance(model, Stacking) else None
    weights = get_member_weights(model, list(members))
    caption = ""
    if weights is not None:
        columns["weight"] = map(format_percent, weights / weights.sum())
    elif isinstance(final_estimator, Blender):
        columns["weight"] = map(format_percent, final_estimator.weights_)
        if final_estimator.pool_weight_:
            columns["coefficient"] = map(format_value, final_estimator.coef_)
            linear_weight = format_percent(final_estimator.pool_weight_)
            caption += f"A linear model of the members, with these coefficients, weighs {linear_weight}. "
        if final_estimator.booster_weight_:
            booster_weight = format_percent(final_estimator.booster_weight_)
            caption += f"A booster that reads their predictions weighs {booster_weight}."
    else:
        caption = f"Their predictions are combined by {type(final_estimator).__name__}."
    rows = list(zip(*columns.values(), strict=True))
    return ReportTable("Members", caption, list(columns), rows, text_column_count=2)


def _build_leaderboard_table(model: Any) -> ReportTable:
    """Tabulate the candidates of an automatic ensemble that have a non-zero weight."""
    candidates = model.leaderboard_.select("member", "score", "weight").rows()
    rows = [
        [truncate_text(name), format_value(loss, 4), format_percent(weight)]
        for name, loss, weight in candidates
        if weight
    ]
    caption = f"{len(rows)} of {len(candidates)} candidates earned a weight. The loss is cross-validated."
    return ReportTable("Members", caption, ["member", _get_loss_display_name(model), "weight"], rows)


def compute_gain_importances(model: Any, column_count: int) -> Floats | None:
    """Return each column's fraction of the total split gain, or None if it is unavailable.

    An ensemble without `feature_importances_` gets the mean over those of its members that are Boscage models.
    """
    capabilities = get_capabilities(model)
    if capabilities.has_feature_importances:
        importances = model.feature_importances_
        return importances if len(importances) == column_count else None
    totals = np.zeros(column_count)
    if capabilities.has_leaderboard:
        from boscage.estimators.auto.tree_learners import FittedTreeModel  # slow to import

        for member in model.named_estimators_.values():
            for fold_model, _ in member.models[:1]:
                if isinstance(fold_model, FittedTreeModel) and fold_model.feature_crosses is None:
                    # An automatic ensemble's trees also read derived columns, which follow the input columns.
                    totals += fold_model.estimator.feature_importances_[:column_count]
    elif capabilities.member_count:
        members = model.estimators_[:_MAX_IMPORTANCE_MEMBERS]
        if capabilities.has_decisions:
            columns_by_member = model._stage_columns.input_columns
        else:
            columns_by_member = model.estimators_features_ if isinstance(model, Bagging) else None
        for member_index, member in enumerate(members):
            if not isinstance(member, TableEstimator):
                continue
            column_indices = np.arange(column_count) if columns_by_member is None else columns_by_member[member_index]
            member_importances = compute_gain_importances(member, len(column_indices))
            if member_importances is not None:
                np.add.at(totals, column_indices, member_importances)
    return totals / totals.sum() if totals.sum() > 0 else None
