"""Decompose an estimator's error into bias and variance by fitting it on many bootstrap samples.

A test row's *main prediction* is the mean of the fits' predictions or, for labels, their mode. Bias is the loss of the
main prediction, and variance is the fits' mean loss relative to it (Domingos, 2000). Noise in y counts as bias.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import is_classifier

from boscage.data.duplicates import find_copy_groups
from boscage.data.indexing import count_rows, encode_if_possible, infer_passthrough_schema, select_subset
from boscage.data.targets import encode_groups, encode_labels, validate_numeric_target
from boscage.diagnostics.ensemble_view import EnsembleView, create_ensemble_view, get_classes, validate_named_models
from boscage.diagnostics.ground_truth import GroundTruth, encode_one_hot
from boscage.estimators.bagging.estimators import BaggingClassifier, BaggingRegressor
from boscage.estimators.base import check_condition
from boscage.estimators.meta.folds import make_folds
from boscage.estimators.validation import IntegerRange, resolve_seed

_HOLDOUT_FOLD_COUNT = 4  # the last fold is the test set


def bias_variance(
    estimators: Any,
    X: Any,
    y: Any,
    X_test: Any = None,
    y_test: Any = None,
    *,
    loss: str | None = None,
    n_rounds: int = 30,
    groups: Any = None,
    random_state: Any = 0,
    n_jobs: int | None = None,
) -> pl.DataFrame:
    """Return one row per estimator, with the columns `model`, `loss`, `error`, `bias`, `variance` and `net_variance`.

    `estimators` is one estimator, or a dict or list of them. `error` is `bias` plus `net_variance`. For "squared_error"
    and "brier", `bias` is the squared bias and the two variances are equal. For "zero_one", the default for
    classifiers, variance reduces the error where the majority prediction is wrong, so `net_variance` is smaller.
    Without `X_test`, a quarter of the rows is held out. No split or bootstrap sample divides one of the `groups`.
    """
    if not isinstance(estimators, Mapping | list | tuple):
        estimators = {type(estimators).__name__: estimators}
    named_estimators = validate_named_models(estimators)
    classifier_flags = {is_classifier(estimator) for estimator in named_estimators.values()}
    check_condition(len(classifier_flags) == 1, "estimators must be all classifiers or all regressors; got both.")
    is_classification = classifier_flags.pop()
    if not IntegerRange(2).is_satisfied_by(n_rounds):
        raise ValueError(f"n_rounds must be an integer of at least 2; got {n_rounds!r}.")
    check_condition((X_test is None) == (y_test is None), "X_test and y_test must be passed together; got only one.")
    seed = resolve_seed(random_state)
    supported_losses = ("zero_one", "brier") if is_classification else ("squared_error",)
    loss = loss or supported_losses[0]
    if loss not in supported_losses:
        raise ValueError(f"loss must be {' or '.join(supported_losses)}; got {loss!r}.")
    if X_test is None:
        X, y, groups, X_test, y_test = _split_holdout(X, y, groups, is_classification, seed)

    bagging_class = BaggingClassifier if is_classification else BaggingRegressor
    records = []
    for name, estimator in named_estimators.items():
        bagging = bagging_class(estimator, n_rounds, n_jobs=n_jobs, random_state=seed)
        bagging.fit(X, y, groups=groups)
        view = create_ensemble_view(bagging, X_test)
        ground_truth = GroundTruth.from_data(X_test, y_test, get_classes(bagging))
        if loss == "zero_one":
            error, bias, variance = _decompose_zero_one_loss(view, ground_truth)
        else:
            error, bias, variance = _decompose_squared_loss(view, ground_truth, loss)
        records.append((name, loss, error, bias, variance, error - bias))
    return pl.DataFrame(records, ["model", "loss", "error", "bias", "variance", "net_variance"], orient="row")


def _split_holdout(X: Any, y: Any, groups: Any, is_classification: bool, seed: int) -> tuple[Any, Any, Any, Any, Any]:
    """Return the training X, y and groups, then the test X and y. Test rows of unseen classes are dropped."""
    X = infer_passthrough_schema(X)[1]
    n_rows = count_rows(X)
    classes, targets = encode_labels(y, n_rows) if is_classification else (None, validate_numeric_target(y, n_rows))
    encoded = encode_if_possible(X) if groups is None else None
    split_groups = find_copy_groups(encoded.table, targets) if encoded else groups
    train_rows, test_rows = make_folds(_HOLDOUT_FOLD_COUNT, X, targets, is_classification, split_groups, seed)[-1]
    y = targets if classes is None else classes[targets.astype(np.intp)]
    if is_classification:
        test_rows = test_rows[np.isin(y[test_rows], y[train_rows])]
    train_groups = None if groups is None else encode_groups(groups, n_rows)[train_rows]
    return select_subset(X, train_rows), y[train_rows], train_groups, select_subset(X, test_rows), y[test_rows]


def _decompose_squared_loss(view: EnsembleView, ground_truth: GroundTruth, loss: str) -> tuple[float, float, float]:
    """Return the error, squared bias and variance under the squared error or the Brier score."""
    prediction_sum = np.zeros(())
    errors = []
    for predictions in view.iterate_member_predictions():
        prediction_sum = prediction_sum + predictions
        errors.append(ground_truth.compute_loss(predictions, loss))
    error = float(np.mean(errors))
    n_fits = len(errors)
    main_error = ground_truth.compute_loss(prediction_sum / n_fits, loss)
    # Apply Bessel's correction: the mean of n fits retains 1 / n of their variance, which would count as bias.
    variance = float(np.clip((error - main_error) * n_fits / (n_fits - 1), 0, error))
    return error, error - variance, variance


def _decompose_zero_one_loss(view: EnsembleView, ground_truth: GroundTruth) -> tuple[float, float, float]:
    """Return the error, bias and variance of the predicted labels."""
    vote_counts = np.zeros(())
    for probabilities in view.iterate_member_predictions():
        vote_counts = vote_counts + encode_one_hot(probabilities.argmax(axis=1), ground_truth.n_classes)
    vote_fractions = vote_counts / len(view.member_names)
    return (
        ground_truth.compute_mean(ground_truth.compute_residuals(vote_fractions)),
        ground_truth.compute_loss(vote_fractions, "zero_one"),
        ground_truth.compute_mean(1 - vote_fractions.max(axis=1)),
    )
