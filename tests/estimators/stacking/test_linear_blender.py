"""Test the linear model of a stack's default meta-model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from boscage.estimators.stacking.linear_blender import (
    fit_linear_blender,
    predict_linear_blender,
    select_probability_clip,
)

FOLD_ROWS = np.array_split(np.arange(20_000), 5)


@pytest.mark.parametrize("n_classes", [1, 2, 4])
def test_linear_blender_recovers_coefficients_and_out_of_fold_predictions_match_refit(n_classes):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, n_classes, 20_000))
    weights = rng.uniform(0, 2, 20_000)
    raw_predictions = np.tensordot([1.5, 0, -0.5], scores, 1) + np.linspace(1, 0, n_classes)[:, None]
    targets = (
        (raw_predictions + rng.gumbel(size=raw_predictions.shape)).argmax(axis=0)
        if n_classes > 1
        else rng.normal(raw_predictions[0])
    )
    parameters, out_of_fold = fit_linear_blender(scores, targets, weights, FOLD_ROWS)
    assert_allclose(parameters[:3], [1.5, 0, -0.5], atol=0.06)
    assert_allclose(
        predict_linear_blender(scores, parameters),
        softmax(raw_predictions, axis=0) if n_classes > 1 else raw_predictions,
        atol=0.1,
    )
    refit_parameters, _ = fit_linear_blender(scores[..., :16_000], targets[:16_000], weights[:16_000], FOLD_ROWS[:4])
    assert_allclose(
        out_of_fold[:, FOLD_ROWS[4]], predict_linear_blender(scores[..., FOLD_ROWS[4]], refit_parameters), atol=2e-3
    )


@pytest.mark.parametrize("error_rate", [1e-2, 1e-3, 1e-4])
def test_probability_clip_equals_error_rate_of_zero_probabilities(error_rate):
    classes = (np.arange(50_000) < error_rate * 50_000).astype(int)
    probabilities = np.repeat([[1.0], [0.0]], 50_000, axis=1)
    assert select_probability_clip(probabilities, classes, np.ones(50_000)) == pytest.approx(error_rate)
