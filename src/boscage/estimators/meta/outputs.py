"""Compute, average and score the outputs of members.

The class outputs of a member are aligned to have one column for each class of the ensemble, including classes that were
absent from the member's training rows.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import count_rows
from boscage.estimators.base import check_condition
from boscage.estimators.meta.members import annotate_member_errors
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.utils.warnings import warn_caller

RESPONSE_METHODS = ("predict_proba", "decision_function", "predict")  # the most informative first


def predict_class_votes(member: Any, X: Any, n_classes: int, **params: Any) -> Floats2D:
    """Return the one-hot encoding of the class that `member` predicts, with shape (rows, n_classes)."""
    votes = np.zeros((count_rows(X), n_classes))
    votes[np.arange(len(votes)), np.ravel(member.predict(X, **params)).astype(np.intp)] = 1
    return votes


def predict_class_probabilities(member: Any, X: Any, n_classes: int, **params: Any) -> Floats2D:
    """Return probabilities of shape (rows, n_classes), with 0 for the classes that `member` was not trained on.

    A member without `predict_proba` returns one-hot votes.
    """
    if not hasattr(member, "predict_proba") or len(member.classes_) == 1:
        return predict_class_votes(member, X, n_classes, **params)
    probabilities = np.asarray(member.predict_proba(X, **params), np.float64)
    if np.asarray(member.classes_).tolist() == list(range(n_classes)):
        return probabilities
    aligned = np.zeros((len(probabilities), n_classes))
    aligned[:, np.asarray(member.classes_, np.intp)] = probabilities
    return aligned


def predict_class_scores(member: Any, X: Any, n_classes: int, **params: Any) -> Floats | None:
    """Return the `decision_function` of `member`, or None if it was trained on a single class.

    A class that the member was not trained on gets the row's lowest score.
    """
    if len(member.classes_) == 1:
        return None
    scores = member.decision_function(X, **params)
    if len(member.classes_) == n_classes:
        return scores
    if scores.ndim == 1:
        scores = np.column_stack([-scores, scores])
    aligned = scores.min(axis=1, keepdims=True).repeat(n_classes, axis=1)
    aligned[:, member.classes_] = scores
    return aligned


def select_response_method(member: Any) -> str:
    """Return the first of `RESPONSE_METHODS` that `member` implements."""
    return next((method for method in RESPONSE_METHODS if hasattr(member, method)), "predict")


def compute_member_output(
    member: Any, name: int | str, X: Any, n_classes: int, method: str | None = None, allows_nan: bool = False
) -> Floats:
    """Return the validated float64 output of the member's `method`, aligned to the ensemble's classes.

    `n_classes` is 0 for regression. `method=None` means probabilities for classification and `predict` for regression.
    """
    with annotate_member_errors(member, name, "predict"):
        n_rows = count_rows(X)
        if method == "decision_function":
            scores = predict_class_scores(member, X, n_classes)
            output = np.zeros((n_rows, n_classes) if n_classes > 2 else n_rows) if scores is None else scores
        elif n_classes and method != "predict":
            output = predict_class_probabilities(member, X, n_classes)
        else:
            output = np.asarray(member.predict(X))
            if output.shape[1:] == (1,):
                output = output[:, 0]
        output = np.asarray(output, np.float64)
        if len(output) != n_rows or output.ndim > 2:
            raise ValueError(f"its output must have {n_rows} rows and at most 2 dimensions; got shape {output.shape}.")
        check_condition(allows_nan or math.isfinite(output.sum()), "its output contains NaN or infinity.")
    return output


def average_by_row(partial_outputs: Iterable[tuple[Ints, Floats]], n_rows: int) -> Floats:
    """Return the mean output of each row, from pairs of distinct row indices and a model's outputs for those rows.

    A row that is in no pair gets NaN.
    """
    totals = None
    counts = np.zeros(n_rows)
    for rows, outputs in partial_outputs:
        if totals is None:
            totals = np.zeros((n_rows, *outputs.shape[1:]))
        totals[rows] += outputs
        counts[rows] += 1
    counts[counts == 0] = np.nan
    return counts if totals is None else (totals.T / counts).T


def compute_out_of_bag_score(
    predictions: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any] | None, is_classifier: bool
) -> float:
    """Return the accuracy or R² of out-of-bag `predictions`, which are NaN for a row that was in every sample.

    A classifier passes probabilities of shape (rows, classes) or (rows, classes, outputs), and class indices. A
    regressor passes both arrays as (rows,) or (rows, outputs). As in `score`, a row is correct only if all its labels
    are, and R² is averaged over the outputs. Rows with a NaN prediction or a weight of 0 are ignored.
    """
    has_weight = np.ones(len(predictions), bool) if weights is None else weights > 0
    is_scored = has_weight & ~np.isnan(predictions).reshape(len(predictions), -1).any(axis=1)
    if not is_scored.any():
        raise ValueError(
            "No row was left out of any member's sample, so there is no out-of-bag score. "
            "Increase n_estimators, reduce max_samples, or set oob_score=False."
        )
    unscored_count = int(has_weight.sum() - is_scored.sum())
    if unscored_count:
        warn_caller(
            f"{unscored_count:,} of {has_weight.sum():,} rows were in every member's sample, so their out-of-bag "
            "prediction is NaN and oob_score_ excludes them. Increase n_estimators to score all rows."
        )
    predictions = predictions[is_scored]
    targets = targets[is_scored]
    weights = None if weights is None else weights[is_scored]
    if not is_classifier:
        from sklearn.metrics import r2_score  # slow to import

        return float(r2_score(targets, predictions, sample_weight=weights))
    is_correct = predictions.argmax(axis=1).reshape(len(targets), -1) == targets.reshape(len(targets), -1)
    return float(np.average(is_correct.all(axis=1), weights=weights))
