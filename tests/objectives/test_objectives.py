"""Test the `Objective` and `Metric` interfaces: registration, the labels that they receive, and the built-in losses."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.training_data import make_mixed_data, make_numeric_data

from boscage import GradientBoostingRegressor
from boscage.data.labels import LabelData
from boscage.estimators.boosting.base import GradientBoosting
from boscage.estimators.boosting.training_data import TrainingData
from boscage.metrics.base import Metric
from boscage.metrics.losses import SquaredError, TweedieDeviance
from boscage.objectives.base import Objective
from boscage.objectives.classification import create_classification_objective
from boscage.objectives.links import LOG_LINK, Link
from boscage.objectives.regression import REGRESSION_OBJECTIVES, create_regression_objective, register_objective
from boscage.parallel.thread_pool import create_serial_pool
from boscage.training.gbdt.cpu.gradients import create_gradient_quantizer
from boscage.training.gbdt.gradient_format import choose_gradient_format

N_ROWS = 300  # more than one block of a gradient kernel


# Registered objectives.


class NumpySquaredError(Objective):
    def compute_gradients(self, labels, scores):
        return scores - labels.y, np.ones_like(scores)

    def fit_intercept(self, labels):
        return np.array([np.average(labels.y - labels.get_offsets(), weights=labels.weights)])

    def create_default_metric(self):
        return SquaredError()


def fit_regressor(loss, X, y, parameters, **fit_arguments):
    model = GradientBoostingRegressor(loss=loss, learning_rate=0.3, random_state=0, n_jobs=1, **parameters)
    return model.fit(X, y, **fit_arguments)


def assert_stopped_early(model):
    assert model.n_estimators_ > 0
    assert len(model.validation_loss_) - 1 == model.validation_loss_.argmin() + model.settings_["n_iter_no_change"]


@pytest.mark.usefixtures("restore_registry")
@pytest.mark.parametrize("has_eval_set", [False, True], ids=["folds and refit", "eval_set"])
def test_registered_objective_matches_built_in_and_callable_loss(has_eval_set):
    register_objective("numpy_squared_error")(NumpySquaredError)
    frame, y = make_mixed_data(N_ROWS)
    fit_arguments = {"sample_weight": np.random.default_rng(0).uniform(0.5, 2, N_ROWS)}
    if has_eval_set:
        fit_arguments["eval_set"] = make_mixed_data(N_ROWS, seed=1)
    model, built_in, from_callable = (
        fit_regressor(loss, frame, y, {"tol": 0}, **fit_arguments)
        for loss in ("numpy_squared_error", "squared_error", lambda y, scores: scores - y)
    )
    assert_stopped_early(model)
    for reference in built_in, from_callable:
        assert model.settings_ == reference.settings_
        assert_allclose(model.predict(frame), reference.predict(frame), atol=1e-8)
    assert_allclose(model.validation_loss_, built_in.validation_loss_)


def register_variant(**attributes):
    register_objective("variant")(type("Variant", (NumpySquaredError,), attributes))


@pytest.mark.usefixtures("restore_registry")
def test_gradients_are_broadcast_and_converted_to_float64():
    register_variant(compute_gradients=lambda _, labels, scores: (np.float32(scores[0] - labels.y), 1))
    X, y = make_numeric_data(N_ROWS)
    model, reference = (fit_regressor(loss, X, y, {"n_estimators": 3}) for loss in ("variant", "squared_error"))
    assert_allclose(model.predict(X), reference.predict(X), atol=1e-5)


@pytest.mark.usefixtures("restore_registry")
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"compute_gradients": lambda _, labels, scores: (scores - labels.y, -1)}, "hessian must be positive"),
        ({"compute_gradients": lambda _, labels, scores: (scores[:, :5], 1)}, "broadcast"),
        ({"compute_gradients": lambda _, labels, scores: (np.negative(scores, out=scores), 1)}, "read-only"),
        ({"n_outputs": 2}, "n_outputs=2"),
        ({"link": Link("square", np.square)}, "got link 'square'"),
    ],
)
def test_invalid_objective_is_rejected(attributes, message):
    register_variant(**attributes)
    with pytest.raises(ValueError, match=message):
        fit_regressor("variant", *make_numeric_data(N_ROWS), {"n_estimators": 3})


@pytest.mark.usefixtures("restore_registry")
def test_checkpoint_is_rejected_for_another_loss_parameter(tmp_path):
    register_variant(__init__=lambda _, quantile: None)
    X, y = make_numeric_data(N_ROWS)
    fit_regressor("variant", X, y, {"n_estimators": 3, "quantile": 0.1}, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="other settings"):
        fit_regressor("variant", X, y, {"n_estimators": 3, "quantile": 0.9}, checkpoint=tmp_path / "checkpoint")


@pytest.mark.usefixtures("restore_registry")
def test_registered_objective_receives_its_parameter_and_sets_the_link():
    @register_objective("numpy_tweedie")
    class NumpyTweedie(Objective):
        link = LOG_LINK
        has_vanishing_hessian = True

        def __init__(self, power):
            self.power = power

        def compute_gradients(self, labels, scores):
            observed = labels.y * np.exp((1 - self.power) * scores)
            expected = np.exp((2 - self.power) * scores)
            return expected - observed, (self.power - 1) * observed + (2 - self.power) * expected

        def fit_intercept(self, labels):
            self.typical_hessian = labels.y.mean() ** (2 - self.power)
            return np.log([labels.y.mean()])

        def create_default_metric(self):
            return TweedieDeviance(self.power)

    X, y = make_numeric_data(N_ROWS)
    y = np.exp(y / 4)
    model = fit_regressor("numpy_tweedie", X, y, {"power": 1.3})
    reference = fit_regressor("tweedie", X, y, {"power": 1.3})
    assert_stopped_early(model)
    assert_allclose(model.validation_loss_, reference.validation_loss_, rtol=1e-6)
    predictions = model.predict(X)  # only the built-in loss corrects its intercept
    assert_allclose(predictions * y.sum() / predictions.sum(), reference.predict(X), rtol=1e-6)
    with pytest.raises(ValueError, match=r"quantile=0\.5 applies only to"):
        fit_regressor("numpy_tweedie", X, y, {"power": 1.3, "quantile": 0.5})


def test_unregistered_loss_name_is_rejected():
    with pytest.raises(ValueError, match="numpy_squared_error"):
        fit_regressor("numpy_squared_error", *make_numeric_data(N_ROWS), {})


# Query IDs and censoring flags.


@dataclass(eq=False, repr=False, kw_only=True)
class LabelDataBooster(GradientBoosting):
    """A minimal estimator that takes `LabelData` in place of y, as a ranker or a survival model would."""

    def fit(self, X, labels, objective, eval_set=None, groups=None):
        schema, table = self._read_training_table(X)
        datasets = [TrainingData(table, labels)]
        if eval_set is not None:
            eval_X, eval_labels = eval_set
            datasets.append(TrainingData(schema.encode(eval_X), eval_labels))
        self._fit(schema, objective, datasets, groups, times=None, callbacks=(), checkpoint_path=None)
        return self


class RecordingMetric(Metric):
    """The mean squared error, which records the arguments of every call."""

    def __init__(self):
        self.calls = []

    def evaluate_scores(self, labels, scores):
        self.calls.append((labels, scores.copy()))
        return float(np.mean((labels.y - scores[0]) ** 2))


class RecordingObjective(NumpySquaredError):
    """The squared error, which records the arguments of every call to `compute_gradients`."""

    def __init__(self):
        self.calls = []
        self.metric = RecordingMetric()

    def compute_gradients(self, labels, scores):
        self.calls.append((labels, scores.copy()))
        return super().compute_gradients(labels, scores)

    def create_default_metric(self):
        return self.metric


def make_labelled_rows(n_rows, seed):
    """Return X and labels with every optional array. The values of y are distinct, so each identifies its row."""
    X, y = make_numeric_data(n_rows, seed=seed)
    rng = np.random.default_rng([seed, 1])
    labels = LabelData(
        y=y,
        weights=rng.uniform(1, 2, n_rows),
        offsets=rng.normal(0, 0.1, n_rows),
        query_ids=rng.integers(0, 40, n_rows, np.int32),
        is_censored=rng.random(n_rows) < 0.3,
    )
    return X, labels


def find_source_rows(received, source):
    """Return the row of `source` for each row of `received`, by its value of y."""
    row_by_target = {target: row for row, target in enumerate(source.y)}
    return np.array([row_by_target[target] for target in received.y])


def assert_labels_aligned(received, source):
    rows = find_source_rows(received, source)
    assert_array_equal(received.query_ids, source.query_ids[rows], strict=True)
    assert_array_equal(received.is_censored, source.is_censored[rows], strict=True)
    assert_array_equal(received.offsets, source.offsets[rows], strict=True)


@pytest.mark.parametrize("groups_by_query", [False, True])
def test_objective_and_metric_receive_aligned_labels_in_every_fold(groups_by_query):
    n_folds = 3
    X, labels = make_labelled_rows(N_ROWS, seed=0)
    objective = RecordingObjective()
    model = LabelDataBooster(n_estimators=4, early_stopping=True, n_folds=n_folds, random_state=0, n_jobs=1)
    model.fit(X, labels, objective, groups=labels.query_ids if groups_by_query else None)

    # The objective receives all rows in their order. The weight of its booster's validation fold is 0.
    for received, scores in objective.calls:
        assert_array_equal(received.y, labels.y)
        assert_labels_aligned(received, labels)
        assert scores.shape == (1, N_ROWS)
    folds = [np.flatnonzero(received.weights == 0) for received, _ in objective.calls[:n_folds]]
    validation_rows = np.concatenate(folds)
    assert all(map(len, folds))
    assert len(set(validation_rows)) == len(validation_rows)
    refit_labels, _ = objective.calls[-1]
    assert_array_equal(refit_labels.weights, labels.weights)

    # The metric receives the concatenated folds, each with the scores of the booster that did not train on it.
    assert len(objective.metric.calls) == 1 + model.n_estimators
    for received, _ in objective.metric.calls:
        assert_array_equal(find_source_rows(received, labels), validation_rows)
        assert_labels_aligned(received, labels)
        assert_array_equal(received.weights, labels.weights[validation_rows])
    for iteration, (_, metric_scores) in enumerate(objective.metric.calls[:-1]):
        calls = objective.calls[iteration * n_folds : (iteration + 1) * n_folds]
        assert_array_equal(
            metric_scores, np.hstack([scores[:, fold] for (_, scores), fold in zip(calls, folds, strict=True)])
        )

    if groups_by_query:
        for fold in folds:
            assert set(labels.query_ids[fold]).isdisjoint(np.delete(labels.query_ids, fold))


def test_objective_receives_training_labels_and_metric_receives_eval_labels():
    X, labels = make_labelled_rows(N_ROWS, seed=0)
    eval_X, eval_labels = make_labelled_rows(100, seed=1)
    objective = RecordingObjective()
    model = LabelDataBooster(n_estimators=4, random_state=0, n_jobs=1)
    model.fit(X, labels, objective, eval_set=(eval_X, eval_labels))

    assert len(objective.calls) == 4
    assert len(objective.metric.calls) == 5
    for calls, source in (objective.calls, labels), (objective.metric.calls, eval_labels):
        for received, _ in calls:
            assert_array_equal(received.y, source.y)
            assert_array_equal(received.weights, source.weights)
            assert_labels_aligned(received, source)
        _, initial_scores = calls[0]
        assert_array_equal(initial_scores[0], model.baseline_ + source.offsets)


# Built-in objectives.


@dataclass(frozen=True)
class ObjectiveCase:
    loss: str
    metric_factor: float  # the gradient of the default metric, divided by that of the objective
    hessian_factor: float | None  # the hessian, divided by the gradient's derivative; None if the hessian is always 1
    parameters: tuple = ()  # (name, value) pairs
    n_classes: int = 0

    def create_objective(self):
        if self.n_classes:
            return create_classification_objective(self.loss, self.n_classes)
        return create_regression_objective(self.loss, **dict(self.parameters))

    def make_labels(self):
        """Return weighted labels. A regression also has offsets, which the classifier does not accept."""
        rng = np.random.default_rng(0)
        weights = rng.uniform(0.5, 2, N_ROWS)
        if self.n_classes:
            priors = np.arange(1, self.n_classes + 1)
            return LabelData(rng.choice(self.n_classes, N_ROWS, p=priors / priors.sum()).astype(np.int32), weights)
        y = rng.gamma(2, 1.5, N_ROWS)
        if self.loss in ("poisson", "tweedie"):
            y[::5] = 0
        return LabelData(y, weights, offsets=rng.normal(0, 0.5, N_ROWS))


CASES = {
    "squared_error": ObjectiveCase("squared_error", 2, 1),
    "absolute_error": ObjectiveCase("absolute_error", 2, None),
    "quantile": ObjectiveCase("quantile", 1, None, (("quantile", 0.8),)),
    "three quantiles": ObjectiveCase("quantile", 1 / 3, None, (("quantile", (0.9, 0.1, 0.5)),)),
    "huber": ObjectiveCase("huber", 1, None, (("quantile", 0.7),)),
    "poisson": ObjectiveCase("poisson", 2, 1),
    "gamma": ObjectiveCase("gamma", 2, 1),
    "tweedie": ObjectiveCase("tweedie", 2, 1, (("power", 1.3),)),
    "logistic": ObjectiveCase("log_loss", 1, 1, n_classes=2),
    "softmax": ObjectiveCase("log_loss", 1, 4 / 3, n_classes=4),  # Friedman's correction
}
parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def compute_kernel_derivatives(objective, labels, scores):
    """Return the unweighted gradients and hessians of `objective.gradient_kernel`, converted from fixed point."""
    labels = replace(labels, weights=None)
    gradient_format = choose_gradient_format(labels)
    count_bits = gradient_format.count_bits
    quantizer = create_gradient_quantizer(objective, labels, scores, count_bits, 0.0, create_serial_pool())
    scales = quantizer.quantize_gradients(gradient_format)
    pairs = quantizer.gradient_pairs
    return -pairs[:, 1::2] / scales.gradient, (pairs[:, ::2] >> count_bits) / scales.hessian


def test_cases_cover_every_registered_objective():
    assert {case.loss for case in CASES.values() if not case.n_classes} == set(REGRESSION_OBJECTIVES)


@parametrize_cases
def test_kernel_derivatives_match_finite_differences_of_the_default_metric(case):
    objective = case.create_objective()
    labels = case.make_labels()
    intercept = objective.fit_intercept(labels)
    metric = objective.create_default_metric()
    if case.loss == "huber":
        # The metric's delta is that of the residuals from the median. At those scores, the kernel has the same delta.
        median = np.quantile(labels.y - labels.offsets, 0.5, weights=labels.weights, method="inverted_cdf")
        objective.begin_iteration(labels, lambda rows: (labels.offsets + median)[None, rows])
    noise = np.random.default_rng(1).normal(size=(objective.n_outputs, N_ROWS))
    scores = intercept[:, None] + labels.get_offsets() + noise
    gradients, hessians = compute_kernel_derivatives(objective, labels, scores)

    epsilon = 1e-4
    for output in range(objective.n_outputs):
        shift = epsilon * np.eye(objective.n_outputs)[:, [output]]
        lower, center, upper = (metric.compute_score_losses(labels, scores + sign * shift) for sign in (-1, 0, 1))
        expected_gradients = (upper - lower) / (2 * epsilon) / case.metric_factor
        assert_allclose(gradients[output], expected_gradients, rtol=1e-6, atol=1e-7)
        if case.hessian_factor is None:
            assert_array_equal(hessians[output], 1)
        else:
            curvatures = (lower - 2 * center + upper) / epsilon**2 / case.metric_factor
            assert_allclose(hessians[output], case.hessian_factor * curvatures, rtol=1e-5, atol=1e-5)


@parametrize_cases
def test_intercept_minimizes_the_default_metric(case):
    objective = case.create_objective()
    labels = case.make_labels()
    intercept = objective.fit_intercept(labels)
    metric = objective.create_default_metric()
    assert intercept.shape == (objective.n_outputs,)

    # The metric is convex in the intercept, and smooth or separable, so a minimum along each axis is the global one.
    scores = intercept[:, None] + labels.get_offsets()
    min_loss = metric.evaluate_scores(labels, scores)
    assert min_loss == pytest.approx(np.average(metric.compute_score_losses(labels, scores), weights=labels.weights))
    for direction in np.eye(objective.n_outputs):
        for step in -1e-4, 1e-4:
            assert metric.evaluate_scores(labels, scores + step * direction[:, None]) > min_loss


@parametrize_cases
def test_validate_labels_accepts_labels_in_the_domain(case):
    case.create_objective().validate_labels(case.make_labels())


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "quantile", "huber"])
def test_validate_labels_accepts_negative_targets_with_the_identity_link(loss):
    create_regression_objective(loss).validate_labels(LabelData(np.array([-1e9, 0.0, 1.0])))


@pytest.mark.parametrize(
    ("loss", "power", "y", "message"),
    [
        ("poisson", None, [0, -0.5, 1], r"poisson loss needs y of 0 or more, but row 1 has -0\.5"),
        ("tweedie", None, [0, 1, -2], "tweedie loss needs y of 0 or more, but row 2 has -2"),
        ("tweedie", 2, [1, 0, 1], "needs y above 0, but row 1 has 0"),
        ("gamma", None, [0, 1, 2], "gamma loss needs y above 0, but row 0 has 0"),
        ("gamma", None, [1, 2, -3], "gamma loss needs y above 0, but row 2 has -3"),
    ],
)
def test_validate_labels_rejects_targets_outside_the_domain(loss, power, y, message):
    objective = create_regression_objective(loss, power=power)
    with pytest.raises(ValueError, match=message):
        objective.validate_labels(LabelData(np.array(y, np.float64)))


def test_fit_validates_the_labels_of_the_eval_set():
    with pytest.raises(ValueError, match="row 1 has -1"):
        fit_regressor("poisson", [[1], [2], [3]], [1, 2, 3], {}, eval_set=([[1], [2]], [1, -1]))
