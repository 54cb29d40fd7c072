"""Detect an evaluation set that was not transformed like the training rows, as happens inside a pipeline."""

import numpy as np

from boscage.data.schema import Schema
from boscage.data.table import DenseTable, Table
from boscage.jit.structs import Floats
from boscage.parallel.collective import is_distributed

# Rows from a later period can also lie outside the training range, but boosting still lowers their loss.
_MIN_LOSS_REDUCTION = 0.1
_SCALER_TOLERANCE = 1e-5
_MIN_ROWS = 20  # the range of fewer values is too noisy to compare


def check_eval_set_scale(schema: Schema, training: Table, evaluation: Table, losses: list[float]) -> None:
    """Raise ValueError if the validation `losses` barely fell, and most numeric columns are scaled only in X."""
    if is_distributed() or not (isinstance(training, DenseTable) and isinstance(evaluation, DenseTable)):
        return
    if losses[0] - np.nanmin(losses) > _MIN_LOSS_REDUCTION * abs(losses[0]):
        return
    compared_count = 0
    mismatches = []
    for index, column in enumerate(schema.columns):
        if column.kind != "number":
            continue
        first, second = (
            values[~np.isnan(values)] for values in (training.get_column(index), evaluation.get_column(index))
        )
        if min(len(first), len(second)) < _MIN_ROWS or min(len(np.unique(first)), len(np.unique(second))) <= 2:
            continue
        compared_count += 1
        fraction_outside = max(_compute_fraction_outside(first, second), _compute_fraction_outside(second, first))
        if fraction_outside > 0.5 and _is_scaled(first) and not _has_trend(first):
            mismatches.append(
                f"column {column.name or index!r} spans {second.min():.3g} to {second.max():.3g} there, "
                f"and {first.min():.3g} to {first.max():.3g} in X"
            )
    if 2 * len(mismatches) > compared_count:
        raise ValueError(
            f"The eval_set is not on the scale of X, so early stopping would keep a nearly constant model: "
            f"{mismatches[0]}. A pipeline does not transform an eval_set. Transform it like X, or omit it."
        )


def _is_scaled(values: Floats) -> bool:
    """Return whether a statistic of `values` has exactly the value that a standard, min-max or robust scaler sets."""
    deviation = values.std(dtype=np.float64)
    centers = values.mean(dtype=np.float64), np.median(values)
    is_centered = min(map(abs, centers)) < _SCALER_TOLERANCE * deviation
    return bool(is_centered or min(abs(deviation - 1), abs(np.abs(values).max() - 1)) < _SCALER_TOLERANCE)


def _has_trend(values: Floats) -> bool:
    return bool(abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.5)


def _compute_fraction_outside(values: Floats, reference: Floats) -> float:
    """Return the fraction of `values` that lie outside the range of `reference`."""
    return float(np.mean((values < reference.min()) | (values > reference.max())))
