"""Compare fitted models with each loss's definition, which is minimised or differentiated numerically here."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import expit, huber, softmax
from sklearn import metrics
from support.training_data import (
    bin_into_classes,
    make_boosting_classifier,
    make_boosting_regressor,
    make_mixed_data,
    make_numeric_data,
)

# X has one column with three values, so the leaves of every tree are the three groups.
N_ROWS = 400
RNG = np.random.default_rng(0)
GROUPS = RNG.integers(0, 3, N_ROWS)
X = GROUPS[:, None]
Y = RNG.gamma(3, 1 + GROUPS)
WEIGHTS = RNG.uniform(0.5, 2, N_ROWS)


def make_tweedie_loss(power):
    return lambda y, scores: np.exp((2 - power) * scores) / (2 - power) - y * np.exp((1 - power) * scores) / (1 - power)


def make_pinball_loss(quantile):
    return lambda y, scores: np.maximum(quantile * (y - scores), (quantile - 1) * (y - scores))


# By test ID: the estimator's parameters, and the loss of each row as a function of y and the raw scores.
SMOOTH_LOSSES = {
    "squared_error": ({}, lambda y, scores: (y - scores) ** 2 / 2),
    "poisson": ({"loss": "poisson"}, lambda y, scores: np.exp(scores) - y * scores),
    "gamma": ({"loss": "gamma"}, lambda y, scores: scores + y * np.exp(-scores)),
    "tweedie": ({"loss": "tweedie"}, make_tweedie_loss(1.5)),
    "tweedie 1.2": ({"loss": "tweedie", "power": 1.2}, make_tweedie_loss(1.2)),
}
NONSMOOTH_LOSSES = {
    "absolute_error": ({"loss": "absolute_error"}, make_pinball_loss(0.5)),
    "quantile": ({"loss": "quantile", "quantile": 0.8}, make_pinball_loss(0.8)),
}
ALL_LOSSES = SMOOTH_LOSSES | NONSMOOTH_LOSSES


def find_optimal_step(loss, y, scores, weights, direction=1):
    """Return the step size that minimises the weighted `loss` of `scores + step * direction`."""
    return minimize_scalar(lambda step: weights @ loss(y, scores + step * direction), (0, 0.1), tol=1e-12).x


def find_group_minimizers(loss):
    """Return the constant score that minimises the weighted `loss` in each group."""
    return [find_optimal_step(loss, Y, 0, np.where(group == GROUPS, WEIGHTS, 0)) for group in range(3)]


def predict_raw_scores(model, offset=None):
    predictions = model.predict(X, offset=offset)
    return np.log(predictions) if model.loss in ("poisson", "gamma", "tweedie") else predictions


def sum_by_group(values):
    """Return, for each row, the weighted sum of `values` over the row's group."""
    return np.bincount(GROUPS, WEIGHTS * values)[GROUPS]


@pytest.mark.parametrize("loss_name", SMOOTH_LOSSES)
def test_baseline_is_the_optimal_constant_and_leaves_take_newton_steps(loss_name):
    parameters, loss = SMOOTH_LOSSES[loss_name]
    offset = np.sin(np.arange(N_ROWS)) / 3
    model = make_boosting_regressor(n_estimators=1, learning_rate=0.1, reg_lambda=2, **parameters)
    model.fit(X, Y, WEIGHTS, offset=offset)

    initial_scores = offset + find_optimal_step(loss, Y, offset, WEIGHTS)
    epsilon = 1e-3
    lower, center, upper = (loss(Y, initial_scores + shift) for shift in (-epsilon, 0, epsilon))
    neg_gradients = (lower - upper) / (2 * epsilon)
    hessians = (lower - 2 * center + upper) / epsilon**2
    newton_steps = sum_by_group(neg_gradients) / (sum_by_group(hessians) + 2)
    assert_allclose(predict_raw_scores(model, offset), initial_scores + 0.1 * newton_steps, atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_log_loss_starts_from_class_priors_and_takes_friedman_steps(n_classes):
    labels = bin_into_classes(Y, n_classes + 1) % n_classes
    model = make_boosting_classifier(n_estimators=2, learning_rate=0.1, reg_lambda=0).fit(X, labels, WEIGHTS)

    one_hot = np.eye(n_classes)[labels].T
    scores = np.log(one_hot @ WEIGHTS)[:, None] + np.zeros(N_ROWS)
    for _ in range(2):
        for class_scores, probabilities, indicators in zip(scores, softmax(scores, axis=0), one_hot, strict=True):
            newton_steps = sum_by_group(indicators - probabilities) / sum_by_group(probabilities * (1 - probabilities))
            class_scores += 0.1 * (1 - 1 / n_classes) * newton_steps
    assert_allclose(model.predict_proba(X), softmax(scores, axis=0).T, rtol=1e-8)


@pytest.mark.parametrize("loss_name", NONSMOOTH_LOSSES)
def test_leaf_values_minimize_a_nonsmooth_loss(loss_name):
    parameters, loss = NONSMOOTH_LOSSES[loss_name]
    model = make_boosting_regressor(n_estimators=1, learning_rate=1.0, **parameters).fit(X, Y, WEIGHTS)
    assert_allclose(model.baseline_, find_optimal_step(loss, Y, 0, WEIGHTS), rtol=1e-6)
    assert_allclose(model.predict([[0], [1], [2]]), find_group_minimizers(loss), rtol=1e-6)


def test_leaf_values_minimize_the_huber_loss():
    model = make_boosting_regressor(n_estimators=1, learning_rate=1.0, loss="huber", quantile=0.7).fit(X, Y, WEIGHTS)
    delta = np.quantile(np.abs(Y - model.baseline_), 0.7, weights=WEIGHTS, method="inverted_cdf")
    expected = find_group_minimizers(lambda y, scores: huber(delta, y - scores))
    assert_allclose(model.predict([[0], [1], [2]]), expected, rtol=1e-6)


@pytest.mark.parametrize("n_rows", [1, 2, 7, 10, 101])
def test_absolute_error_baseline_equals_numpy_median_with_ties_or_even_row_count(n_rows):
    for y in np.random.default_rng(0).integers(0, 6, (10, n_rows)):
        model = make_boosting_regressor(n_estimators=1, loss="absolute_error").fit(np.zeros((n_rows, 1), int), y)
        assert model.baseline_ == np.median(y)


@pytest.mark.parametrize("loss_name", ALL_LOSSES)
def test_line_search_finds_the_optimal_step_size(loss_name):
    parameters, loss = ALL_LOSSES[loss_name]
    model = make_boosting_regressor(n_estimators=1, learning_rate=0.5, reg_lambda=50, line_search=True, **parameters)
    direction = predict_raw_scores(model.fit(X, Y, WEIGHTS)) - model.baseline_
    step = find_optimal_step(loss, Y, model.baseline_, WEIGHTS, direction)
    assert step == pytest.approx(1 / model.learning_rate, rel=1e-5)


def test_line_search_is_invariant_to_the_target_scale():
    unscaled, scaled = (
        make_boosting_regressor(loss="absolute_error", line_search=True, n_estimators=1).fit(X, Y * scale)
        for scale in (1, 1e90)
    )
    assert_allclose(scaled.predict(X) / 1e90, unscaled.predict(X))


def test_line_search_reduces_the_quantile_loss_with_tied_targets():
    X, y = make_numeric_data(2_000)
    y = y.round().clip(0)
    model = make_boosting_regressor(loss="quantile", quantile=0.1, line_search=True, n_estimators=40)
    model.fit(X, y, eval_set=(X, y))
    assert model.validation_loss_[-1] < 0.9 * model.validation_loss_[0]


def test_line_search_finds_the_optimal_step_size_for_log_loss():
    def compute_log_losses(y, scores):
        return np.logaddexp(0, scores) - y * scores

    labels = Y > 5
    model = make_boosting_classifier(n_estimators=1, learning_rate=0.5, reg_lambda=50, line_search=True)
    direction = model.fit(X, labels, WEIGHTS).decision_function(X) - model.baseline_
    step = find_optimal_step(compute_log_losses, labels, model.baseline_, WEIGHTS, direction)
    assert step == pytest.approx(1 / model.learning_rate, rel=1e-5)


@pytest.mark.parametrize("line_search", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_separable_classes_converge_to_one_hot_probabilities(n_classes, line_search):
    labels = GROUPS % n_classes
    model = make_boosting_classifier(n_estimators=60, learning_rate=1.0, reg_lambda=0, line_search=line_search)
    assert_allclose(model.fit(X, labels).predict_proba(X), np.eye(n_classes)[labels], atol=1e-6)


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "poisson", "tweedie"])
def test_zero_inflated_target_is_fitted(loss):
    X = make_numeric_data()[0].round(1)
    y = np.where(X[:, 0] > 1.5, 10.0, 0.0)
    model = make_boosting_regressor(n_estimators=40, loss=loss).fit(X, y)
    assert_allclose(model.predict(X), y, atol=0.1)


@pytest.mark.parametrize(
    "loss",
    [lambda y, scores: scores - y, lambda y, scores: (2 * (scores - y), np.full(len(y), 2))],
    ids=["gradient", "gradient and hessian"],
)
def test_custom_squared_error_matches_built_in_loss(loss):
    frame, y = make_mixed_data()
    frame = frame.drop(columns="town")
    model = make_boosting_regressor(loss=loss).fit(frame, y)
    reference = make_boosting_regressor(loss="squared_error").fit(frame, y)
    assert_allclose(model.predict(frame), reference.predict(frame))


def test_custom_logistic_loss_matches_built_in_loss():
    def compute_derivatives(y, scores):
        return expit(scores) - y, expit(scores) * expit(-scores)

    frame, y = make_mixed_data()
    model = make_boosting_classifier(loss=compute_derivatives, learning_rate=0.05).fit(frame, y > 0)
    reference = make_boosting_classifier(loss="log_loss", learning_rate=0.05).fit(frame, y > 0)
    assert_allclose(model.predict_proba(frame), reference.predict_proba(frame), atol=1e-7)


def test_custom_multiclass_loss_receives_one_score_column_per_class():
    labels = bin_into_classes(Y, 3)
    model = make_boosting_classifier(
        loss=lambda y, scores: softmax(scores, axis=1) - np.eye(3)[y], n_estimators=150, learning_rate=1.0
    )
    class_fractions = np.column_stack([sum_by_group(labels == label) / sum_by_group(1) for label in range(3)])
    assert_allclose(model.fit(X, labels, WEIGHTS).predict_proba(X), class_fractions, atol=0.01)


def test_custom_loss_may_have_zero_hessian_far_from_the_targets():
    def compute_clipped_derivatives(y, scores):
        return (scores - y).clip(-50, 50), (np.abs(scores - y) < 50).astype(float)

    model = make_boosting_regressor(loss=compute_clipped_derivatives).fit(X, Y + 1000)
    reference = make_boosting_regressor().fit(X, Y + 1000)
    assert_allclose(model.predict(X), reference.predict(X))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, scores: scores[1:], "shape"),
        (lambda y, scores: scores * np.nan, "NaN"),
        (lambda y, scores: (scores - y, -1.0), "hessian"),
    ],
)
def test_invalid_custom_loss_result_is_rejected(loss, message):
    with pytest.raises(ValueError, match=message):
        make_boosting_regressor(loss=loss).fit(X, Y)


def test_model_fitted_with_exposure_predicts_rates():
    exposure = np.random.default_rng(1).uniform(0.1, 3, N_ROWS)
    counts = np.random.default_rng(2).poisson(exposure * (1 + GROUPS))
    model = make_boosting_regressor(loss="poisson", n_estimators=60).fit(X, counts, WEIGHTS, exposure=exposure)
    rates = sum_by_group(counts) / sum_by_group(exposure)
    assert_allclose(model.predict(X), rates, rtol=1e-6)
    assert_allclose(model.predict(X, exposure=exposure), rates * exposure, rtol=1e-6)
    assert_allclose(model.predict(X, offset=np.log(exposure)), rates * exposure, rtol=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
def test_offset_is_equivalent_to_subtracting_it_from_the_target(loss):
    offset = np.arange(N_ROWS, dtype=float)
    model = make_boosting_regressor(loss=loss, n_estimators=2).fit(X, Y + offset, offset=offset)
    reference = make_boosting_regressor(loss=loss, n_estimators=2).fit(X, Y)
    assert_allclose(model.predict(X, offset=offset), reference.predict(X) + offset, atol=1e-6)


def test_multiple_quantiles_equal_sorted_single_quantiles_in_the_requested_order():
    X, y = make_numeric_data(2_000)
    quantiles = [0.9, 0.1, 0.5, 0.7]

    def fit_and_predict(quantile):
        return make_boosting_regressor(loss="quantile", quantile=quantile, n_estimators=30).fit(X, y).predict(X)

    joint_predictions = fit_and_predict(quantiles)
    single_predictions = [fit_and_predict(quantile) for quantile in quantiles]
    assert (single_predictions[0] < single_predictions[3]).any()  # the separate models for 0.9 and 0.7 cross
    assert_allclose(joint_predictions[:, np.argsort(quantiles)], np.sort(single_predictions, axis=0).T)
    assert_allclose((y[:, None] <= joint_predictions).mean(axis=0), quantiles, atol=0.05)


@pytest.mark.parametrize(
    ("parameters", "metric", "metric_options"),
    [
        ({}, metrics.mean_squared_error, {}),
        ({"loss": "absolute_error", "subsample": 0.5}, metrics.mean_absolute_error, {}),
        ({"loss": "quantile", "quantile": 0.8}, metrics.mean_pinball_loss, {"alpha": 0.8}),
        ({"loss": "poisson", "line_search": True}, metrics.mean_poisson_deviance, {}),
        ({"loss": "gamma"}, metrics.mean_gamma_deviance, {}),
        ({"loss": "tweedie", "power": 1.3}, metrics.mean_tweedie_deviance, {"power": 1.3}),
    ],
)
def test_regressor_validation_loss_matches_sklearn_metric(parameters, metric, metric_options):
    frame, y = make_mixed_data()
    eval_frame, eval_y = make_mixed_data(N_ROWS, seed=1)
    y = np.exp(y / 4)
    eval_y = np.exp(eval_y / 4)
    eval_offset = WEIGHTS / 9
    model = make_boosting_regressor(**parameters)
    model.fit(frame, y, offset=np.zeros(len(y)), eval_set=(eval_frame, eval_y, WEIGHTS), eval_offset=eval_offset)
    expected = [
        metric(eval_y, predictions, sample_weight=WEIGHTS, **metric_options)
        for predictions in model.staged_predict(eval_frame, offset=eval_offset)
    ]
    assert_allclose(model.validation_loss_[1:], expected)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifier_validation_loss_matches_sklearn_log_loss(n_classes):
    frame, y = make_mixed_data()
    eval_frame, eval_y = make_mixed_data(400, seed=1)
    eval_labels = bin_into_classes(eval_y, n_classes)
    model = make_boosting_classifier().fit(frame, bin_into_classes(y, n_classes), eval_set=[(eval_frame, eval_labels)])
    staged_probabilities = model.staged_predict_proba(eval_frame)
    expected = [metrics.log_loss(eval_labels, probabilities) for probabilities in staged_probabilities]
    assert_allclose(model.validation_loss_[1:], expected)
