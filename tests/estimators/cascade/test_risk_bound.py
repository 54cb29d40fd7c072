"""Tests that the cascade's statistical bounds hold, and that each known way to invalidate them is prevented."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binom, binomtest
from support.cascade_data import (
    ColumnScoreClassifier,
    generate_claim_frame,
    generate_scores,
    get_column_array,
    make_column_stages,
    make_small_cascade,
)

from boscage import CascadeClassifier, DecisionTreeClassifier
from boscage.estimators.cascade.calibration import CalibrationSet, CalibrationTarget, select_thresholds
from boscage.estimators.cascade.score_keys import CLEAR_ALL_KEY, UNSCORED_KEY, build_key_matrix
from boscage.estimators.cascade.threshold_path import (
    ThresholdPath,
    build_path_from_folds,
    build_path_from_negatives,
    compute_rank_keys,
    route_rows,
)
from boscage.metrics.binomial import (
    compute_binomial_upper_bound,
    compute_max_errors,
    compute_min_trials,
    estimate_proportion,
)

MAX_MISS_RATE = 0.1
CONFIDENCE = 0.8
MISS_RATE_TARGET = CalibrationTarget(MAX_MISS_RATE, confidence=CONFIDENCE)
SIMULATION_COUNT = 400
POSITIVE_COUNT = 78  # independent positives in each simulated calibration set
# The exact probability that a calibration on these positives exceeds `MAX_MISS_RATE`.
VIOLATION_PROBABILITY = binom.cdf(
    compute_max_errors(POSITIVE_COUNT, MAX_MISS_RATE, CONFIDENCE), POSITIVE_COUNT, MAX_MISS_RATE
)


class SimulatedCalibration(NamedTuple):
    true_miss_rate: float
    true_false_alarm_rate: float  # of the flag threshold alone, before any row is cleared
    is_missed: np.ndarray  # for each independent calibration positive


def assert_violation_rate_in_range(is_violated, min_rate=0.0):
    """Assert a violation rate from `min_rate` to 1 - `CONFIDENCE`, within three standard errors.

    `min_rate` rules out a procedure that is valid only because it is too conservative.
    """
    tolerance = 3 * math.sqrt(CONFIDENCE * (1 - CONFIDENCE) / len(is_violated))
    assert min_rate - tolerance <= np.mean(is_violated) <= 1 - CONFIDENCE + tolerance


def simulate_calibrations(target, draw_sample, n_stages=2, distinct_score_count=None):
    """Calibrate on `SIMULATION_COUNT` samples, and yield each result's true rates on a large population.

    `draw_sample(rng)` returns X, y and groups. `distinct_score_count` quantizes the scores to create ties.
    """
    rng = np.random.default_rng(0)

    def compute_keys(X):
        scores = X[:, :n_stages]
        if distinct_score_count is not None:
            scores = np.floor(scores * distinct_score_count) / distinct_score_count
        return build_key_matrix(list(np.ascontiguousarray(scores.T)), (X[:, -1] * 2**29).astype(np.int64))

    positive_keys, negative_keys = np.split(compute_keys(generate_scores(20_000, 20_000, rng, n_stages)[0]), 2)
    path = build_path_from_negatives(compute_keys(generate_scores(0, 2000, rng, n_stages)[0]), 0.5)
    for seed in range(SIMULATION_COUNT):
        X, y, groups = draw_sample(rng)
        calibration_set = CalibrationSet(compute_keys(X), y == 1, groups, seed)
        thresholds, positive_rows = select_thresholds(calibration_set, path, target)
        yield SimulatedCalibration(
            true_miss_rate=(positive_keys < thresholds.clear_below).any(axis=1).mean(),
            true_false_alarm_rate=(negative_keys[:, -1] > thresholds.flag_above).mean(),
            is_missed=route_rows(calibration_set.keys[positive_rows], thresholds.clear_below)[1],
        )


def draw_independent_rows(rng, n_stages=2):
    X, y = generate_scores(POSITIVE_COUNT, 300, rng, n_stages)
    return X, y, None


def draw_grouped_rows(rng):
    """Return groups of five identical rows."""
    X, y = generate_scores(POSITIVE_COUNT, 300, rng)
    return X.repeat(5, axis=0), y.repeat(5), np.arange(len(y)).repeat(5)


@pytest.mark.parametrize(("rate", "confidence"), [(0.05, 0.95), (0.01, 0.9), (0.3, 0.5), (0.1, 0.999)])
def test_min_trials_and_max_errors_match_the_binomial_distribution(rate, confidence):
    assert compute_min_trials(rate, confidence) == math.ceil(math.log(1 - confidence) / math.log(1 - rate))
    for trial_count in 0, 1, 58, 59, 92, 93, 1000:
        expected = (binom.cdf(np.arange(trial_count), trial_count, rate) <= 1 - confidence).sum() - 1
        assert compute_max_errors(trial_count, rate, confidence) == expected


@pytest.mark.parametrize("count", [0, 7, 50])
def test_intervals_match_clopper_pearson(count):
    indicators = np.arange(50) < count
    expected = binomtest(count, 50).proportion_ci(0.9)
    interval = estimate_proportion(indicators, None, 0.9)
    assert_allclose([interval.low, interval.high], expected, atol=1e-9)
    assert_allclose(compute_binomial_upper_bound(count, 50, 0.95), expected.high, atol=1e-9)
    grouped_interval = estimate_proportion(indicators.repeat(5), np.arange(50).repeat(5), 0.9)
    assert_allclose([grouped_interval.low, grouped_interval.high], expected, atol=1e-9)


@pytest.mark.parametrize("n_stages", [1, 2, 4])
def test_thresholds_at_a_position_clear_exactly_the_earlier_positions(n_stages):
    """Converting a position to thresholds must not move the boundary row, even with ties and unscored rows."""
    rng = np.random.default_rng(n_stages)
    for _ in range(20):
        path = ThresholdPath(np.vstack([np.zeros(n_stages, int), rng.integers(0, 4, (5, n_stages)).cumsum(axis=0)]))
        keys = rng.integers(0, 12, (40, n_stages))
        keys[np.logical_or.accumulate(rng.random(keys.shape) < 0.05, axis=1)] = UNSCORED_KEY
        positions = path.compute_positions(keys)
        _, is_clearable = route_rows(keys, path.breakpoints[-1])
        for row_keys, position in zip(keys, positions, strict=True):
            _, is_cleared = route_rows(keys, path.compute_thresholds(row_keys))
            assert_array_equal(is_cleared, positions < position)
            _, is_cleared = route_rows(keys, path.compute_thresholds(row_keys, clears_row=True))
            assert_array_equal(is_cleared, (positions <= position) & is_clearable)


@pytest.mark.parametrize(
    ("draw_sample", "options"),
    [
        (partial(draw_independent_rows, n_stages=1), {"n_stages": 1}),
        (partial(draw_independent_rows, n_stages=3), {"n_stages": 3}),
        (draw_independent_rows, {"distinct_score_count": 3}),
        (draw_grouped_rows, {}),
    ],
    ids=["one stage", "three stages", "tied scores", "groups"],
)
def test_miss_rate_bound_is_valid_and_tight(draw_sample, options):
    results = simulate_calibrations(MISS_RATE_TARGET, draw_sample, **options)
    is_violated = [result.true_miss_rate > MAX_MISS_RATE for result in results]
    assert_violation_rate_in_range(is_violated, min_rate=VIOLATION_PROBABILITY)


@pytest.mark.parametrize("has_groups", [False, True])
def test_miss_rate_bound_holds_when_the_calibration_negatives_determine_the_path(has_groups):
    """The scores within a group are highly correlated, and a group with a positive also has a negative."""
    rng = np.random.default_rng(0)
    group_size = 3 if has_groups else 1

    def draw_keys(n_positives, n_negatives):
        X, y = generate_scores(n_positives, n_negatives, rng)
        row_count = group_size * len(y)
        columns = (X.repeat(group_size, axis=0) * rng.uniform(0.9, 1, (row_count, 3))).T.copy()
        keys = build_key_matrix(list(columns[:2]), (columns[2] * 2**29).astype(np.int64))
        is_positive = (y.repeat(group_size) == 1) & (np.arange(row_count) % group_size < 2)
        return keys, is_positive, np.arange(len(y)).repeat(group_size)

    positive_keys, _, _ = draw_keys(10_000, 0)
    is_violated = []
    for seed in range(SIMULATION_COUNT // 2):
        keys, is_positive, groups = draw_keys(POSITIVE_COUNT, 100)
        calibration_set = CalibrationSet(keys, is_positive, groups if has_groups else None, seed)
        path = build_path_from_negatives(calibration_set.select_reference_keys(), 0.5)
        thresholds, _ = select_thresholds(calibration_set, path, MISS_RATE_TARGET)
        is_violated.append((positive_keys < thresholds.clear_below).any(axis=1).mean() > MAX_MISS_RATE)
    assert_violation_rate_in_range(is_violated, min_rate=VIOLATION_PROBABILITY)


def test_ignoring_groups_invalidates_the_miss_rate_bound():
    def draw_without_groups(rng):
        X, y, _ = draw_grouped_rows(rng)
        return X, y, None

    results = simulate_calibrations(MISS_RATE_TARGET, draw_without_groups)
    assert np.mean([result.true_miss_rate > MAX_MISS_RATE for result in results]) > 1 - CONFIDENCE + 0.04


@pytest.mark.parametrize("draw_sample", [draw_independent_rows, draw_grouped_rows], ids=["rows", "groups"])
def test_miss_rate_bound_holds_under_a_review_budget(draw_sample):
    target = CalibrationTarget(review_budget=0.25, confidence=CONFIDENCE)
    is_violated = [
        result.true_miss_rate > compute_binomial_upper_bound(result.is_missed.sum(), len(result.is_missed), CONFIDENCE)
        for result in simulate_calibrations(target, draw_sample)
    ]
    assert_violation_rate_in_range(is_violated, min_rate=0.1)


@pytest.mark.parametrize("draw_sample", [draw_independent_rows, draw_grouped_rows], ids=["rows", "groups"])
def test_false_alarm_bound_holds(draw_sample):
    target = CalibrationTarget(MAX_MISS_RATE, confidence=CONFIDENCE, max_false_alarm_rate=0.05)
    is_violated = [result.true_false_alarm_rate > 0.05 for result in simulate_calibrations(target, draw_sample)]
    assert_violation_rate_in_range(is_violated, min_rate=0.15)


def test_single_stage_threshold_is_the_neyman_pearson_order_statistic():
    X, y = generate_scores(200, 500, np.random.default_rng(0), n_stages=1)
    model = CascadeClassifier(make_column_stages(1), prefit=True).fit(X, y)
    threshold = np.sort(X[y == 1, 0])[4]  # BinomCDF(k; 200, 0.05) is 0.026 at 4 and 0.062 at 5
    assert_allclose(model.thresholds_, [threshold], rtol=1e-7)
    assert_array_equal(model.predict(X), X[:, 0] >= threshold)


@pytest.mark.parametrize("prefit", [False, True])
def test_tie_breaking_clears_the_calibrated_fraction_of_new_rows(prefit):
    """All scores tie. Rows differ only in a unique ID, so every new row has an unseen category."""

    def make_frame(id_prefix):
        return pd.DataFrame({"score": 0.0, "id": [f"{id_prefix}{number}" for number in range(4000)]})

    model = CascadeClassifier(make_column_stages(1), prefit=prefit, random_state=0)
    model.fit(make_frame("old"), np.arange(4000) % 2)
    assert 0.025 < 1 - model.predict(make_frame("new")).mean() < 0.055


def test_identical_rows_are_not_cleared_if_too_many_of_them_are_positive():
    X, y = generate_scores(200, 2000, np.random.default_rng(0))
    X[180:1200] = 0
    assert CascadeClassifier(make_column_stages(), prefit=True).fit(X, y).predict(X).all()
    X[180:198] = 0.9
    assert not CascadeClassifier(make_column_stages(), prefit=True).fit(X, y).predict(X[198:1200]).any()


@pytest.mark.parametrize("mode", ["rows", "groups", "prefit"])
def test_calibration_positives_do_not_affect_the_path_or_the_stages(mode):
    X, y = generate_claim_frame()
    X = X.drop(columns="town")
    times = np.arange(3000)
    groups = times // 2 if mode == "groups" else None
    is_calibration_positive = (times >= 1500) & (y == 1)
    is_perturbed = is_calibration_positive if groups is None else np.isin(groups, groups[is_calibration_positive])
    stages = [(name, booster.fit(X[:1500], y[:1500])) for name, booster in make_small_cascade().stages]

    def fit_cascade(X):
        if mode == "prefit":
            return make_small_cascade(stages=stages, prefit=True).fit(X[1500:], y[1500:])
        return make_small_cascade(calibration_fraction=0.5).fit(X, y, groups=groups, times=times)

    original = fit_cascade(X)
    perturbed = fit_cascade(X.assign(amount=np.where(is_perturbed, X["amount"] - 1, X["amount"])))
    assert_array_equal(original._path_breakpoints, perturbed._path_breakpoints)
    assert original._path_breakpoints.max() == CLEAR_ALL_KEY
    assert original.thresholds_[-1] > perturbed.thresholds_[-1]


def test_category_that_occurs_only_in_calibration_rows_is_scored_as_unseen():
    X, y = generate_claim_frame()
    X.loc[X.index[2000:2300], "town"] = "late"
    model = make_small_cascade(calibration_fraction=0.5).fit(X, y, times=np.arange(3000))
    for estimator in model.estimators_:
        expected = estimator.predict_proba(X.assign(town="unseen"))
        assert_array_equal(estimator.predict_proba(X.assign(town="late")), expected)


def test_sample_weight_affects_training_but_not_calibration():
    X, y = generate_claim_frame()
    times = np.arange(3000)

    def fit_and_summarize(sample_weight):
        return make_small_cascade(calibration_fraction=0.5).fit(X, y, sample_weight, times=times).summary()

    weights = np.where(times < 1500, 1, np.random.default_rng(0).integers(1, 1000, 3000))
    unweighted_summary = fit_and_summarize(np.ones(3000))
    assert fit_and_summarize(weights) == unweighted_summary
    assert fit_and_summarize(weights[::-1]) != unweighted_summary


def test_repeated_recalibration_on_uniform_samples_restores_the_bound_after_drift():
    rng = np.random.default_rng(0)
    model = CascadeClassifier(make_column_stages(), confidence=0.999, prefit=True)
    model.fit(*generate_scores(1000, 2000, rng))
    drifted_positives = generate_scores(20_000, 0, rng)[0] / 3
    assert 1 - model.predict(drifted_positives).mean() > 0.15
    for _ in range(4):
        X, y = generate_scores(1000, 2000, rng)
        assert 0.01 < 1 - model.recalibrate(X / 3, y).predict(drifted_positives).mean() < 0.05


def test_recalibrate_requires_groups_if_the_fit_had_groups():
    X, y, groups = draw_grouped_rows(np.random.default_rng(0))
    model = CascadeClassifier(make_column_stages(), prefit=True).fit(X, y, groups=groups)
    with pytest.raises(ValueError, match="Pass groups"):
        model.recalibrate(X, y)
    assert model.recalibrate(X, y, groups=groups).summary().n_positives == POSITIVE_COUNT


@pytest.mark.parametrize("thresholds", [None, 0.99])
def test_train_on_passed_keeps_negatives_after_an_overfitted_stage(thresholds):
    class ClassCountingClassifier(ColumnScoreClassifier):
        def fit(self, X, y):
            self.class_counts_ = np.bincount(y)
            return super().fit(X, y)

    X, y = generate_scores(300, 3000, np.random.default_rng(0))
    stages = [("first", DecisionTreeClassifier()), ("second", ClassCountingClassifier(1))]
    model = CascadeClassifier(stages, thresholds=thresholds, train_on="passed", random_state=0).fit(X, y)
    assert model.estimators_[1].class_counts_.min() > 75  # half of the training positives, and as many negatives
    passed_negative_count = model.set_params(first=ColumnScoreClassifier()).fit(X, y).estimators_[1].class_counts_[0]
    total_negative_count = model.set_params(train_on="all").fit(X, y).estimators_[1].class_counts_[0]
    assert passed_negative_count < 0.95 * total_negative_count


def test_fixed_thresholds_are_applied_and_their_miss_rate_is_reported():
    X, y = generate_scores(400, 4000, np.random.default_rng(0))
    X[:2, :2] = 0.1  # exactly on the second threshold
    model = CascadeClassifier(make_column_stages(), thresholds=[0.95, 0.9], prefit=True).fit(X, y)
    is_cleared = (X[:, 0] < 0.05) | (X[:, 1] < 0.1)
    summary = model.summary()
    assert_array_equal(get_column_array(model.decide(X), "decision") == "clear", is_cleared)
    assert summary.miss_rate == is_cleared[y == 1].mean() > 0.02
    assert_allclose(summary.miss_rate_bound, binomtest(summary.n_missed, 400).proportion_ci(0.9).high)


@pytest.mark.parametrize("review_budget", [0.02, 0.3])
@pytest.mark.parametrize("max_false_alarm_rate", [None, 0.01])
def test_review_budget_is_met_exactly_on_the_calibration_rows(review_budget, max_false_alarm_rate):
    X, y = generate_scores(200, 1800, np.random.default_rng(0))
    model = CascadeClassifier(
        make_column_stages(), review_budget=review_budget, max_false_alarm_rate=max_false_alarm_rate, prefit=True
    ).fit(X, y)
    assert (get_column_array(model.decide(X), "decision") == "review").sum() == review_budget * 2000
    assert_allclose(model.summary().miss_rate, 1 - model.predict(X[y == 1]).mean())


@pytest.mark.parametrize("prefit", [False, True])
def test_uninformative_first_stage_is_allocated_no_misses(prefit):
    X, y = generate_scores(1000, 5000, np.random.default_rng(0))

    def fit_and_summarize(columns):
        stages = [(str(column), ColumnScoreClassifier(column).fit()) for column in columns]
        return CascadeClassifier(stages, prefit=prefit, random_state=0).fit(X, y).summary()

    noise_first = fit_and_summarize([2, 1])
    weak_first = fit_and_summarize([0, 1])
    best_only = fit_and_summarize([1])
    assert noise_first.stages[0].n_cleared == 0
    assert noise_first.review_load == best_only.review_load
    assert weak_first.stages[0].pass_rate < 0.7
    assert weak_first.review_load.value < best_only.review_load.value + 0.02


def test_misses_are_allocated_to_the_first_stage_if_the_last_is_uninformative():
    X, y = generate_scores(1000, 5000, np.random.default_rng(0))
    stages = [("informative", ColumnScoreClassifier(1)), ("noise", ColumnScoreClassifier(2))]
    summary = CascadeClassifier(stages, random_state=0).fit(X, y).summary()
    assert summary.best_single == "informative"
    assert summary.review_load.value < summary.best_single_load + 0.02


def test_costly_last_stage_scores_fewer_rows_if_the_first_is_equally_accurate():
    rng = np.random.default_rng(0)
    is_positive = np.arange(100_000) < 1000
    scores = (rng.normal(size=len(is_positive)) + 3.2 * is_positive + 10) / 20
    keys = build_key_matrix([scores, scores], np.zeros(len(scores), int))
    rank_keys = np.column_stack([compute_rank_keys(stage_keys, ~is_positive) for stage_keys in keys.T])

    def count_last_stage_rows(stage_costs):
        path = build_path_from_folds(rank_keys, is_positive, keys[~is_positive], np.array(stage_costs), 0.2)
        thresholds, _ = select_thresholds(CalibrationSet(keys, is_positive), path, CalibrationTarget(0.2))
        stage_indices, _ = route_rows(keys, thresholds.clear_below)
        return stage_indices.sum()

    assert count_last_stage_rows([1, 100]) < 0.7 * count_last_stage_rows([100, 0])
