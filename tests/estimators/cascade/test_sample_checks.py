"""Tests that calibration rejects training rows and samples selected by decision, and accepts drifted samples."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from support.cascade_data import (
    generate_claim_frame,
    generate_scores,
    make_column_stages,
    make_small_booster,
    make_small_cascade,
)

import boscage
from boscage import CascadeClassifier, Stage
from boscage.estimators.meta.training_overlap import estimate_training_overlap

FRAME, Y = generate_claim_frame(6000)
X = FRAME[["age", "bureau"]].assign(amount=FRAME["amount"].fillna(1))
TRAINING_ROWS = slice(3000)
NEW_ROWS = slice(3000, None)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda booster: booster,
        lambda booster: make_pipeline(StandardScaler(), booster),
        lambda booster: GridSearchCV(booster, {"max_depth": [3]}, cv=2),
        lambda booster: CalibratedClassifierCV(booster, cv=2),
    ],
    ids=["plain", "pipeline", "search", "calibrated"],
)
def test_prefit_cascade_rejects_training_rows_of_a_stage(wrap):
    stage = wrap(make_small_booster()).fit(X[TRAINING_ROWS], Y[TRAINING_ROWS])
    model = CascadeClassifier([("a", stage)], prefit=True)
    for rows in TRAINING_ROWS, slice(2999, None, -1), slice(2000, 5000):
        with pytest.raises(ValueError, match="stage 'a' was fitted on"):
            model.fit(X[rows], Y[rows])
    assert model.fit(X[NEW_ROWS], Y[NEW_ROWS]).summary().n_rows == 3000


@pytest.mark.parametrize("stage", [DecisionTreeClassifier(), RandomForestClassifier(3), ExtraTreesClassifier(3)])
def test_prefit_cascade_rejects_training_rows_of_scikit_learn_trees(stage):
    stage.set_params(random_state=0).fit(X[TRAINING_ROWS], Y[TRAINING_ROWS])
    model = CascadeClassifier([("a", stage)], prefit=True)
    for rows, percentage in (TRAINING_ROWS, 100), (slice(None), 50):
        with pytest.raises(ValueError, match=f"About {percentage}% of the rows"):
            model.fit(X[rows], Y[rows])
    assert model.fit(X[NEW_ROWS], Y[NEW_ROWS]).summary().n_rows == 3000


def test_small_samples_of_a_population_with_duplicate_rows_are_accepted():
    rng = np.random.default_rng(0)
    population = rng.normal(size=(20_000, 2))
    training_rows = rng.choice(population, 5000)
    model = make_small_booster(1).fit(training_rows, training_rows[:, 0] > 0)
    assert not any(estimate_training_overlap(model, rng.choice(population, 200)) for _ in range(100))


def test_fit_rejects_training_rows_of_a_frozen_stage():
    model = make_small_cascade(stages=[("a", FrozenEstimator(make_small_booster().fit(X[:3000], Y[:3000])))])
    with pytest.raises(ValueError, match="stage 'a' was fitted on"):
        model.fit(X[TRAINING_ROWS], Y[TRAINING_ROWS])
    model.fit(X[NEW_ROWS], Y[NEW_ROWS])


@pytest.mark.parametrize(
    "stage",
    [
        Stage("a", make_small_booster()),
        Stage("a", make_small_booster(), columns=["amount"]),
        Stage("a", LogisticRegression()),
    ],
    ids=["native", "column subset", "foreign"],
)
def test_recalibrate_rejects_training_rows_also_after_loading(stage, tmp_path):
    fitted = make_small_cascade(stages=[stage]).fit(X[TRAINING_ROWS], Y[TRAINING_ROWS])
    fitted.save(tmp_path / "model")
    for model in fitted, boscage.load(tmp_path / "model"):
        summary = model.summary()
        with pytest.raises(ValueError, match="was fitted on"):
            model.recalibrate(X, Y)
        assert model.summary() == summary
        assert model.recalibrate(X[NEW_ROWS], Y[NEW_ROWS]).summary().n_rows == 3000


def test_rows_that_equal_training_rows_by_chance_are_accepted():
    rng = np.random.default_rng(0)
    for n_levels in 2, 5, 12:
        values = rng.integers(n_levels, size=(4000, 4))
        labels = rng.random(4000) < (1 + values[:, 0]) / (2 * n_levels)
        model = CascadeClassifier([("a", make_small_booster().fit(values[:3000], labels[:3000]))], prefit=True)
        assert model.fit(values[3000:], labels[3000:]).summary().n_rows == 1000


@pytest.fixture
def score_cascade():
    X_scores, y = generate_scores(1000, 4000, np.random.default_rng(0))
    return CascadeClassifier(make_column_stages(), prefit=True).fit(X_scores, y)


@pytest.mark.parametrize("cleared_row_fraction", [0, 0.02, 0.2])
def test_recalibrate_rejects_a_sample_that_omits_cleared_rows(score_cascade, cleared_row_fraction):
    rng = np.random.default_rng(1)
    X_scores, y = generate_scores(1000, 4000, rng)
    is_sampled = (score_cascade.predict(X_scores) == 1) | (rng.random(5000) < cleared_row_fraction)
    summary = score_cascade.summary()
    with pytest.raises(ValueError, match=r"rows, against .* Pass a uniform sample"):
        score_cascade.recalibrate(X_scores[is_sampled], y[is_sampled])
    assert score_cascade.summary() == summary


def test_recalibrate_detects_omitted_cleared_rows_among_discrete_scores():
    rng = np.random.default_rng(0)
    X_scores, y = generate_scores(2000, 8000, rng, n_stages=1)
    X_scores[:, 0] = (4 * X_scores[:, 0]).round() / 4
    model = CascadeClassifier(make_column_stages(1), prefit=True).fit(X_scores[::2], y[::2])
    X_new, y_new = X_scores[1::2], y[1::2]
    is_sampled = (model.predict(X_new) == 1) | (rng.random(5000) < 0.3)
    with pytest.raises(ValueError, match="Pass a uniform sample"):
        model.recalibrate(X_new[is_sampled], y_new[is_sampled])
    model.recalibrate(X_new, y_new)


def test_recalibrate_rejects_cleared_rows_that_are_assumed_negative(score_cascade):
    X_scores, y = generate_scores(1000, 4000, np.random.default_rng(1))
    with pytest.raises(ValueError, match=r"clears 0 of these \d+ positives"):
        score_cascade.recalibrate(X_scores, y * score_cascade.predict(X_scores))


@pytest.mark.parametrize("log_odds_shift", [-2, 0, 1, 2])
@pytest.mark.parametrize("n_negatives", [100, 20_000])
def test_recalibrate_accepts_drift_of_the_scores_and_of_the_class_ratio(score_cascade, log_odds_shift, n_negatives):
    X_scores, y = generate_scores(2000, n_negatives, np.random.default_rng(1))
    drifted_scores = expit(logit(X_scores) + log_odds_shift)
    assert 0.03 < score_cascade.recalibrate(drifted_scores, y).summary().miss_rate < 0.05
