"""Detect that rows which must be held out were used to train a fitted model.

Boscage's estimators store a fingerprint of their training rows. scikit-learn's trees and forests store the row count of
each leaf, which identifies the complete training table. Both are also found inside scikit-learn's wrappers.
"""

import copy
from typing import Any

import numpy as np
from scipy.special import bdtrc
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from boscage.data.indexing import count_rows
from boscage.data.provenance import Fingerprint, compute_row_hashes
from boscage.data.schema import Schema
from boscage.data.table import Table

_MIN_REJECTED_OVERLAP = 0.1
_SIGNIFICANCE_LEVEL = 1e-3
_MIN_IDENTIFYING_LEAVES = 8  # the row counts of fewer leaves may match by chance


def unwrap_estimator(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the model inside any pipelines, searches and frozen estimators, and `X` transformed into its input."""
    if isinstance(model, Pipeline):
        return unwrap_estimator(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    if isinstance(model, FrozenEstimator):
        return unwrap_estimator(model.estimator, X)
    if hasattr(model, "best_estimator_"):
        return unwrap_estimator(model.best_estimator_, X)
    return model, X


def estimate_training_overlap(model: Any, X: Any) -> float:
    """Estimate the fraction of the rows of `X` that `model` was fitted on. Return 0 if that is unknown."""
    try:
        model, X = unwrap_estimator(model, X)
    except AttributeError:  # a pipeline has no `transform` if its step before the model is a resampler
        return 0.0
    if calibrated_classifiers := getattr(model, "calibrated_classifiers_", None):
        return estimate_training_overlap(calibrated_classifiers[0].estimator, X)
    schema = getattr(model, "schema_", None)
    if not isinstance(schema, Schema):
        return _estimate_overlap_from_leaf_counts(model, X)
    fingerprint = schema.provenance.fingerprint
    if fingerprint is None:
        return 0.0
    try:
        table = schema.encode(X)
    except ValueError:  # an ensemble of pipelines may accept input that its schema cannot encode
        return 0.0
    overlap = fingerprint.estimate_overlap(table)
    return overlap if overlap and _is_overlap_significant(fingerprint, table) else 0.0


def reject_training_rows(model: Any, X: Any, model_description: str, explanation: str) -> None:
    """Raise `ValueError`, ending with `explanation`, if `model` was fitted on a substantial fraction of `X`."""
    overlap = estimate_training_overlap(model, X)
    if overlap >= _MIN_REJECTED_OVERLAP:
        raise ValueError(
            f"About {overlap:.0%} of the rows of X are rows that {model_description} was fitted on. {explanation}"
        )


def _is_overlap_significant(fingerprint: Fingerprint, table: Table) -> bool:
    """Return whether more rows of `table` match the fingerprint's sample than duplicates in the population explain.

    The test is conditional on the rows that occur exactly twice in the sample and `table` together. If the two are
    independent, each such pair is a random pair of these rows, so the number with one row on each side is binomial.
    """
    if Fingerprint.from_table(table) == fingerprint:
        return True
    row_hashes = compute_row_hashes(table)
    sample_hashes = np.frombuffer(fingerprint.hashes, row_hashes.dtype)
    unique_hashes, counts = np.unique(np.concatenate([sample_hashes, row_hashes]), return_counts=True)
    pair_hashes = unique_hashes[counts == 2]
    match_count = np.count_nonzero(np.isin(pair_hashes, sample_hashes) & np.isin(pair_hashes, row_hashes))
    total_count = len(sample_hashes) + len(row_hashes)
    match_probability = 2 * len(sample_hashes) * len(row_hashes) / (total_count * (total_count - 1))
    return bool(bdtrc(match_count - 1, len(pair_hashes), match_probability) < _SIGNIFICANCE_LEVEL)


def _estimate_overlap_from_leaf_counts(model: Any, X: Any) -> float:
    """Return the fraction of `X` that trained a scikit-learn tree or forest, if `X` starts with those rows; else 0.

    The training rows reproduce the row count of every leaf of the first tree.
    """
    if not type(model).__module__.startswith(("sklearn.tree.", "sklearn.ensemble._forest")):
        return 0.0
    check_is_fitted(model)
    if hasattr(model, "estimators_"):
        model = copy.copy(model)
        model.estimators_ = model.estimators_[:1]
        tree = model.estimators_[0].tree_
        rows = np.unique(model.estimators_samples_[0])
    else:
        tree = model.tree_
        rows = np.arange(tree.n_node_samples[0])
    row_count = count_rows(X)
    if tree.n_leaves < _MIN_IDENTIFYING_LEAVES or rows[-1] >= row_count:
        return 0.0
    leaf_counts = np.bincount(model.apply(X).ravel()[rows], minlength=tree.node_count)
    is_leaf = tree.children_left < 0
    return float(rows[-1] + 1) / row_count if (leaf_counts == tree.n_node_samples)[is_leaf].all() else 0.0
