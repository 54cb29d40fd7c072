"""Compute the columns that `boscage predict` writes: predictions or decisions, and feature contributions."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from boscage.data.records import format_scalar
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities


def compute_output_columns(model: Any, X: pl.DataFrame, reason_count: int, **offset_arguments: Any) -> list[pl.Series]:
    """Return the predictions or a cascade's decisions, then each row's `reason_count` largest contributions."""
    capabilities = get_capabilities(model)
    if capabilities.has_decisions:
        decisions = model.decide(X)
        reasons = _compute_stage_reasons(model, X, decisions["stage"], reason_count) if reason_count else []
        columns = decisions.cast({"decision": pl.String, "stage": pl.String}).fill_nan(None)
    else:
        reasons = _require_explainable(model).top_reasons(X, reason_count) if reason_count else []
        columns = _compute_prediction_columns(model, capabilities, X, offset_arguments)
    return [*columns, *_build_reason_columns(reasons, reason_count)]


def _compute_prediction_columns(
    model: Any, capabilities: ModelCapabilities, X: pl.DataFrame, offset_arguments: dict[str, Any]
) -> list[pl.Series]:
    """Return the prediction and probability columns. With several outputs, their names are numbered from 1."""
    if capabilities.has_probabilities:
        probabilities = model.predict_proba(X)
        if not isinstance(probabilities, list):
            return _build_class_columns(model.classes_, probabilities, "")
        columns = []
        for number, (labels, output_probabilities) in enumerate(zip(model.classes_, probabilities, strict=True), 1):
            columns += _build_class_columns(labels, output_probabilities, f"_{number}")
        return columns
    predictions = model.predict(X, **offset_arguments)
    if predictions.ndim > 1:
        return [pl.Series(f"prediction_{number}", column) for number, column in enumerate(predictions.T, start=1)]
    if predictions.dtype == object:
        return [pl.Series("prediction", predictions.tolist(), pl.String)]
    return [pl.Series("prediction", predictions)]


def _build_class_columns(labels: NDArray[Any], probabilities: NDArray[Any], suffix: str) -> list[pl.Series]:
    """Return the most probable class, followed by one probability column per class."""
    classes = pl.Series(f"prediction{suffix}", labels.tolist())
    names = [f"probability{suffix}_{label}" for label in classes.cast(pl.String)]
    return [classes.gather(probabilities.argmax(axis=1)), *map(pl.Series, names, probabilities.T)]


def _require_explainable(model: Any) -> Any:
    """Return `model`, or raise ValueError if `--explain` does not support it."""
    capabilities = get_capabilities(model)
    if not capabilities.has_shap_values:
        raise ValueError(
            f"--explain needs a sum of trees, such as a booster or forest, not this {type(model).__name__}."
        )
    if capabilities.output_count > 1:
        raise ValueError("--explain needs a model of one target or quantile, but this one predicts several.")
    return model


def _compute_stage_reasons(cascade: Any, X: pl.DataFrame, stage_names: pl.Series, reason_count: int) -> list[Any]:
    """Explain each row with the stage that decided it, toward the positive class.

    A row gets no reasons if `X` lacks a column of that stage.
    """
    reasons: list[Any] = [[]] * X.height
    positive_class_index = cascade.classes_.tolist().index(cascade.pos_label_)
    for stage_name, member in cascade.named_estimators_.items():
        row_indices = np.flatnonzero(stage_names.cast(pl.String) == stage_name)
        required_columns = _require_explainable(member).schema_.names
        if len(row_indices) and set(required_columns or ()) <= set(X.columns):
            stage_X = pl.DataFrame([X.get_column(name) for name in required_columns or X.columns])[row_indices]
            stage_reasons = member.top_reasons(stage_X, reason_count, toward=member.classes_[positive_class_index])
            for row_index, row_reasons in zip(row_indices, stage_reasons, strict=True):
                reasons[row_index] = row_reasons
    return reasons


def _build_reason_columns(reasons: list[Any], reason_count: int) -> list[pl.Series]:
    """Return `reason_N`, `value_N` and `effect_N` for each rank. They are null for a row with fewer reasons."""
    columns = []
    for rank in range(reason_count):
        ranked_reasons = [row_reasons[rank] if rank < len(row_reasons) else None for row_reasons in reasons]
        names = [reason and _format_column_name(reason.column) for reason in ranked_reasons]
        values = [reason and format_scalar(reason.value) for reason in ranked_reasons]
        contributions = [reason and reason.contribution for reason in ranked_reasons]
        columns += [
            pl.Series(f"reason_{rank + 1}", names, pl.String),
            pl.Series(f"value_{rank + 1}", values, pl.String),
            pl.Series(f"effect_{rank + 1}", contributions, pl.Float64),
        ]
    return columns


def _format_column_name(column: str | int) -> str:
    return column if isinstance(column, str) else f"column {column + 1}"
