"""Fit the candidates that use scikit-learn's solvers: linear models, a kernel model and neural networks.

A regression target is standardized or, under a log link, divided by its mean. The log link is used if the loss has one.
A learner may also use it for a skewed non-negative target, whose effects tend to be multiplicative.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning
from scipy.stats import skew
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor

from boscage.estimators.auto.candidate import FitContext, FitRequest, FitResult
from boscage.estimators.auto.network import DenseNetwork, Layer, compute_rbf_kernel
from boscage.estimators.auto.preprocessing import MAX_ENCODED_FEATURES, FeatureEncoder, SparseFeatureEncoder
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.meta.folds import MemberDataset
from boscage.jit.structs import Floats2D
from boscage.parallel.thread_limits import ProcessSetting

_ENCODER_SAMPLE_ROWS = 5_000

_MAX_LINEAR_ELEMENTS = 3_000_000  # rows times features times the square root of the outputs
_MIN_LINEAR_ROWS = 3_000
_MAX_LINEAR_ROWS = 50_000
_PENALTY_DIVISOR = 6  # between consecutive L2 penalties
_MAX_LOSS_RATIO = 0.9999  # a lower penalty must reduce the test loss to at most this fraction of the best

_MAX_MLP_ELEMENTS = 30_000_000  # rows times features
_MAX_MLP_ROWS = 200_000
_STEPS_PER_ITERATION = 32
_MAX_EPOCHS_PER_ITERATION = 8
_MIN_COEFFICIENT_MAGNITUDE = 1e-12


def _suppress_solver_warnings() -> Callable[[], None]:
    """Ignore the solvers' warnings, and return a function that restores the filters.

    The user cannot act on these warnings, and cross-validation already penalizes a solver that did badly.
    """
    exit_stack = ExitStack()
    exit_stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    warnings.filterwarnings("ignore", category=LinAlgWarning)
    warnings.filterwarnings("ignore", "The number of unique classes", module="sklearn")
    return exit_stack.close


# Warning filters are process-wide, and fits on several threads may overlap.
solver_warning_filter = ProcessSetting(_suppress_solver_warnings)


def has_skewed_target(data: MemberDataset) -> bool:
    """Return whether the target is numeric and non-negative, with a skewness above 1."""
    minimum = data.targets.min()
    target_range = np.ptp(data.targets)
    if data.n_classes or minimum < 0 or target_range == 0:
        return False
    return skew((data.targets - minimum) / target_range) > 1


@dataclass(frozen=True)
class DenseLearner:
    """The feature encoding and target scaling that the linear, kernel and neural learners share."""

    segment_count: int = 0  # piecewise linear features per numeric column
    importance_exponent: float = 0.0  # a column's weight is its importance to this power
    allows_log_link: bool = False  # for a skewed target, even if the loss has no log link
    clip_sigmas: float = 1.3

    def _fit_encoder(self, context: FitContext, core_count: int) -> FeatureEncoder:
        """Fit the encoder. With many columns, or with importance weights, the most important columns come first."""
        n_columns = context.train_data.X.table.n_columns
        column_indices = np.arange(n_columns)
        column_weights = np.ones(n_columns)
        if self.importance_exponent or n_columns > MAX_ENCODED_FEATURES // 4:
            importances = context.get_feature_importances(core_count)
            column_indices = context.rank_columns(core_count)[:MAX_ENCODED_FEATURES]
            column_weights = (importances + 0.02 / len(column_indices)) ** self.importance_exponent
            column_weights /= np.sqrt(np.square(column_weights[column_indices]).mean())
        X = context.sample_train_data(_ENCODER_SAMPLE_ROWS).X
        return FeatureEncoder.from_table(X, column_indices, column_weights, self.segment_count, self.clip_sigmas)

    def _create_empty_network(
        self, data: MemberDataset, encoder: FeatureEncoder | SparseFeatureEncoder, metric: SelectionMetric
    ) -> DenseNetwork:
        """Return a network with its link, target scaling and prediction bounds, but no layers."""
        if data.n_classes:
            return DenseNetwork(encoder, "logit", [])
        mean = float(np.average(data.targets, weights=data.weights))
        minimum, maximum = data.targets.min(), data.targets.max()
        if metric.has_log_link or (self.allows_log_link and has_skewed_target(data)):
            return DenseNetwork(encoder, "log", [], scale=mean, bounds=(0.0, float(2 * maximum)))
        bounds = float(2 * minimum - maximum if minimum < 0 else 0), float(2 * maximum - minimum)
        scale = float(data.targets.std()) or 1.0
        return DenseNetwork(encoder, "identity", [], scale=scale, shift=mean, bounds=bounds)


def _scale_targets(data: MemberDataset, network: DenseNetwork) -> NDArray[Any]:
    return data.targets if data.n_classes else ((data.targets - network.shift) / network.scale).astype(np.float32)


def _create_layer(weights: NDArray[Any], biases: Any) -> Layer:
    return np.array(weights, np.float32, order="C"), np.array(biases, np.float32, ndmin=1)


@dataclass(frozen=True)
class LinearLearner(DenseLearner):
    """Logistic, Poisson or ridge regression; with landmarks, the Nystroem approximation of an RBF kernel model.

    The tuned value is the logarithm of the L2 penalty, which is lowered until the test loss stops improving.
    """

    landmark_count: int = 0

    def __call__(self, context: FitContext, request: FitRequest) -> FitResult:
        network, data, whitening = self._prepare_fit(context, request.core_count)
        features = network.apply_kernel(network.encoder.transform(data.X.table))
        if whitening is not None:
            features = features @ whitening
        targets = _scale_targets(data, network)
        solver = _create_linear_solver(network.link)

        def fit_network(log_penalty: float) -> DenseNetwork:
            penalty = np.exp(log_penalty)
            alpha = penalty / len(targets) if network.link == "log" else penalty
            # LogisticRegression takes the inverse penalty `C` before scikit-learn 1.10.
            parameters = {"alpha": alpha} if hasattr(solver, "alpha") else {"C": 1 / alpha}
            solver.set_params(**parameters).fit(features, targets, data.weights)
            weights = np.atleast_2d(solver.coef_).T
            if whitening is not None:
                weights = whitening @ weights
            return replace(network, layers=[_create_layer(weights, solver.intercept_)])

        if context.test_data is None:
            return FitResult(fit_network(request.tuned_value or 0.0))
        test_features = network.apply_kernel(network.encoder.transform(context.test_data.X.table))
        max_penalty = 1.0 if self.landmark_count else 100.0
        penalty_count = 4 if self.landmark_count else 6
        best_result = FitResult(None)
        best_loss = np.inf
        for log_penalty in np.log(max_penalty) - np.log(_PENALTY_DIVISOR) * np.arange(penalty_count):
            fitted_network = fit_network(log_penalty)
            loss = context.compute_test_loss(fitted_network.apply_layers(test_features))
            if loss > best_loss * _MAX_LOSS_RATIO:
                break
            best_result = FitResult(fitted_network, float(log_penalty))
            best_loss = loss
            if request.is_past_deadline():
                break
        return best_result

    def _prepare_fit(
        self, context: FitContext, core_count: int
    ) -> tuple[DenseNetwork, MemberDataset, NDArray[Any] | None]:
        """Return the network without layers, the sampled training rows, and a kernel model's whitening matrix."""
        if not self.importance_exponent:
            sparse_encoder = SparseFeatureEncoder.from_table(context.sample_train_data(_ENCODER_SAMPLE_ROWS).X)
            if sparse_encoder is not None:
                network = self._create_empty_network(context.train_data, sparse_encoder, context.metric)
                return network, context.sample_train_data(_MAX_LINEAR_ROWS), None
        encoder = self._fit_encoder(context, core_count)
        row_cost = max(encoder.feature_count, self.landmark_count) * context.n_outputs**0.5
        data = context.sample_train_data(np.clip(_MAX_LINEAR_ELEMENTS / row_cost, _MIN_LINEAR_ROWS, _MAX_LINEAR_ROWS))
        landmarks = whitening = None
        if self.landmark_count:
            encoder, landmarks, whitening = _fit_nystroem_basis(encoder, context.sample_train_data(self.landmark_count))
        network = self._create_empty_network(context.train_data, encoder, context.metric)
        return replace(network, landmarks=landmarks), data, whitening


def _create_linear_solver(link: str) -> Any:
    if link == "logit":
        return LogisticRegression(warm_start=True)
    if link == "log":
        return PoissonRegressor(warm_start=True)
    return Ridge()


def _fit_nystroem_basis(encoder: FeatureEncoder, data: MemberDataset) -> tuple[FeatureEncoder, Floats2D, NDArray[Any]]:
    """Return `encoder` rescaled to a total variance of 0.5, the rows of `data` as landmarks, and a whitening matrix.

    On the whitened kernel features, the L2 penalty equals the kernel's norm. Near-zero eigenvalues are dropped.
    """
    features = encoder.transform(data.X.table, np.float64)
    scale = np.sqrt(0.5 / max(features.var(axis=0).sum(), 1e-12))
    landmarks = features * scale
    eigenvalues, eigenvectors = np.linalg.eigh(compute_rbf_kernel(landmarks, landmarks))
    is_retained = eigenvalues > 1e-6 * eigenvalues.max()
    whitening = (eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])).astype(np.float32)
    return replace(encoder, weights=encoder.weights * scale), landmarks, whitening


@dataclass(frozen=True)
class MlpLearner(DenseLearner):
    """A multi-layer perceptron. The model is a moving average of the solver's weights, which is far less noisy.

    The tuned value is the number of iterations, each of up to `_STEPS_PER_ITERATION` minibatch steps.
    """

    hidden_layer_sizes: tuple[int, ...] = (96, 96)
    max_iterations: int = 39

    def __call__(self, context: FitContext, request: FitRequest) -> FitResult:
        encoder = self._fit_encoder(context, request.core_count)
        network = self._create_empty_network(context.train_data, encoder, context.metric)
        data = context.sample_train_data(min(_MAX_MLP_ELEMENTS / encoder.feature_count, _MAX_MLP_ROWS))
        features = encoder.transform(data.X.table)
        targets = _scale_targets(data, network)
        test_features = None if context.test_data is None else encoder.transform(context.test_data.X.table)

        row_count = len(targets)
        batch_size = int(np.clip(row_count // _STEPS_PER_ITERATION, 32, 256))
        iteration_rows = min(_STEPS_PER_ITERATION * batch_size, _MAX_EPOCHS_PER_ITERATION * max(row_count, batch_size))
        solver, fit_arguments = self._create_solver(network.link, batch_size, context)
        rng = np.random.default_rng(context.seed)
        row_queue = np.empty(0, np.int64)
        averages: list[Any] = []
        best_result = FitResult(None)
        best_loss = np.inf
        for iteration in count(1):
            while len(row_queue) < iteration_rows:
                row_queue = np.append(row_queue, rng.permutation(row_count))
            rows, row_queue = np.split(row_queue, [iteration_rows])
            sample_weight = None if data.weights is None else data.weights[rows].clip(1e-20)
            solver.partial_fit(features[rows], targets[rows], sample_weight, **fit_arguments)

            coefficients = solver.coefs_ + solver.intercepts_
            for array in coefficients:
                # Unused weights would decay to subnormal numbers, on which arithmetic is very slow.
                array[np.abs(array) < _MIN_COEFFICIENT_MAGNITUDE] = _MIN_COEFFICIENT_MAGNITUDE
            update_rate = 4 / (iteration + 3)  # the last quarter of the iterations dominates the average
            averages = [
                average + update_rate * (latest - average)
                for average, latest in zip(averages or coefficients, coefficients, strict=True)
            ]
            layer_count = len(solver.coefs_)
            layers = list(map(_create_layer, averages[:layer_count], averages[layer_count:]))
            averaged_network = replace(network, layers=layers)

            is_past_deadline = request.is_past_deadline()
            if test_features is None:
                if is_past_deadline:
                    return FitResult(None)
                if iteration >= (request.tuned_value or 0):
                    return FitResult(averaged_network)
            elif iteration <= 6 or iteration % 3 == 0 or is_past_deadline:
                loss = context.compute_test_loss(averaged_network.apply_layers(test_features))
                if loss < best_loss:
                    best_result = FitResult(averaged_network, iteration)
                    best_loss = loss
                early_stopping_iteration = min(1.25 * best_result.tuned_value + 4, self.max_iterations)
                if iteration >= early_stopping_iteration or is_past_deadline:
                    break
        return best_result

    def _create_solver(self, link: str, batch_size: int, context: FitContext) -> tuple[Any, dict[str, Any]]:
        """Return the unfitted solver and the keyword arguments of its `partial_fit`."""
        parameters = {
            "hidden_layer_sizes": self.hidden_layer_sizes,
            "alpha": 0.01,
            "batch_size": batch_size,
            "learning_rate_init": 0.004,
            "beta_2": 0.99,
            "shuffle": False,
            "random_state": context.seed % 2**32,
        }
        if link == "logit":
            return MLPClassifier(**parameters), {"classes": np.arange(context.train_data.n_classes)}
        return MLPRegressor("poisson" if link == "log" else "squared_error", **parameters), {}
