"""Test every registered metric against scikit-learn or SciPy, on predictions and on raw scores."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import huber
from sklearn import metrics

from boscage.data.labels import LabelData
from boscage.metrics.base import METRICS, PointwiseMetric
from boscage.objectives.links import compute_softmax

N_ROWS = 300
QUANTILES = np.array([0.1, 0.5, 0.8])


class Case(NamedTuple):
    name: str
    reference: Callable
    arguments: tuple = ()
    n_outputs: int = 1

    def create_metric(self):
        return METRICS[self.name](*self.arguments)

    def make_data(self):
        """Return labels with some zero weights, raw scores with ties, and the predictions for those scores."""
        rng = np.random.default_rng(0)
        weights = rng.integers(0, 4, N_ROWS) / 3
        scores = rng.normal(size=(self.n_outputs, N_ROWS)).round(1)
        if METRICS[self.name].is_classification:
            probabilities = compute_softmax(scores.T)
            y = (np.log(probabilities) + rng.gumbel(size=probabilities.shape)).argmax(axis=1).astype(np.int32)
            return LabelData(y, weights), scores, probabilities
        y = np.exp(scores[0] + rng.normal(size=N_ROWS))
        predictions = np.exp(scores) if self.name == "tweedie" else scores
        return LabelData(y, weights), scores, predictions.T.squeeze()


def adapt_to_probabilities(label_metric):
    return lambda y, probabilities, sample_weight: label_metric(
        y, probabilities.argmax(axis=1), sample_weight=sample_weight
    )


def adapt_to_positive_class(ranking_metric, positive_index):
    return lambda y, probabilities, sample_weight: ranking_metric(
        y == positive_index, probabilities[:, positive_index], sample_weight=sample_weight
    )


def compute_mean_pinball_loss(y, predictions, sample_weight):
    compute_loss = partial(metrics.mean_pinball_loss, y, sample_weight=sample_weight)
    return np.mean([compute_loss(column, alpha=alpha) for column, alpha in zip(predictions.T, QUANTILES, strict=True)])


def compute_mean_huber_loss(y, predictions, sample_weight):
    return np.average(huber(0.7, y - predictions), weights=sample_weight)


CASES = [
    Case("squared_error", metrics.mean_squared_error),
    Case("absolute_error", metrics.mean_absolute_error),
    Case("rmse", metrics.root_mean_squared_error),
    Case("r2", metrics.r2_score),
    Case("huber", compute_mean_huber_loss, (0.7,)),
    Case("pinball_loss", partial(metrics.mean_pinball_loss, alpha=0.8), (np.array([0.8]),)),
    Case("pinball_loss", compute_mean_pinball_loss, (QUANTILES,), n_outputs=len(QUANTILES)),
    *(Case("tweedie", partial(metrics.mean_tweedie_deviance, power=power), (power,)) for power in (1, 1.3, 2)),
    *(
        Case(name, reference, n_outputs=n_outputs)
        for n_outputs in (1, 3)
        for name, reference in {
            "log_loss": metrics.log_loss,
            "brier": metrics.brier_score_loss,
            "zero_one": adapt_to_probabilities(metrics.zero_one_loss),
            "accuracy": adapt_to_probabilities(metrics.accuracy_score),
            "balanced_accuracy": adapt_to_probabilities(metrics.balanced_accuracy_score),
        }.items()
    ),
    *(
        Case(name, adapt_to_positive_class(reference, positive_index), (positive_index,))
        for positive_index in (0, 1)
        for name, reference in {
            "roc_auc": metrics.roc_auc_score,
            "average_precision": metrics.average_precision_score,
        }.items()
    ),
]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_cases_cover_every_registered_metric():
    assert {case.name for case in CASES} | {"decision_rate"} == set(METRICS)


@parametrize_cases
def test_metric_matches_reference_on_predictions_and_raw_scores(case):
    metric = case.create_metric()
    labels, scores, predictions = case.make_data()
    expected = pytest.approx(case.reference(labels.y, predictions, sample_weight=labels.weights), rel=1e-10)
    assert metric.evaluate_predictions(labels, predictions) == expected
    assert metric.evaluate_scores(labels, scores) == expected


@parametrize_cases
def test_perfect_predictions_are_better_in_the_declared_direction(case):
    metric = case.create_metric()
    labels, _, predictions = case.make_data()
    if metric.is_classification:
        perfect_predictions = np.eye(predictions.shape[1])[labels.y]
    else:
        perfect_predictions = np.broadcast_to(labels.y, predictions.T.shape).T
    increase = metric.evaluate_predictions(labels, perfect_predictions) - metric.evaluate_predictions(
        labels, predictions
    )
    assert increase > 0 if metric.greater_is_better else increase < 0


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in CASES
        if issubclass(METRICS[case.name], PointwiseMetric) and not METRICS[case.name].is_classification
    ],
    ids=lambda case: case.name,
)
def test_regression_loss_scales_by_its_homogeneity_degree(case):
    metric = case.create_metric()
    labels, _, predictions = case.make_data()
    expected = 4**metric.homogeneity_degree * metric.compute_losses(labels.y, predictions)
    if case.name == "huber":
        metric.delta *= 4
    assert metric.compute_losses(4 * labels.y, 4 * predictions) == pytest.approx(expected)


def test_decision_rate_matches_recall_of_the_decision():
    rng = np.random.default_rng(0)
    labels = LabelData(rng.integers(0, 2, N_ROWS), rng.random(N_ROWS))
    decisions = rng.choice(["clear", "review", "flag"], N_ROWS)
    miss_rate = METRICS["decision_rate"]("clear", 1).evaluate_predictions(labels, decisions)
    review_load = METRICS["decision_rate"]("review").evaluate_predictions(labels, decisions)
    assert miss_rate == pytest.approx(
        metrics.recall_score(labels.y, decisions == "clear", sample_weight=labels.weights)
    )
    assert review_load == pytest.approx(np.average(decisions == "review", weights=labels.weights))
