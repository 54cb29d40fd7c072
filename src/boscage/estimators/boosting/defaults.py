"""The values of boosting's "auto" parameters.

By default a fit has two stages. The *validation stage* boosts at a high learning rate with early stopping on held-out
rows, to find the best *cumulative learning rate*: iterations times learning rate. The *refit* then trains on all rows
to about the same cumulative learning rate, in smaller steps.

With `early_stopping=False` and a numeric `learning_rate`, every other "auto" takes its *conventional* value instead,
which is that of LightGBM's defaults.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from boscage.data.labels import LabelData
from boscage.estimators.boosting.config import BoostingConfig
from boscage.estimators.boosting.parameters import MULTI_OUTPUT_TREE, ONE_OUTPUT_PER_TREE, BoostingParameters
from boscage.estimators.validation import AUTO
from boscage.numerics.fixed_point import compute_exact_bincount, compute_exact_mean, compute_exact_sum
from boscage.objectives.base import Objective
from boscage.parallel.collective import allreduce_max, allreduce_sum
from boscage.training.bin_mapper import MAX_BINS

# Cumulative learning rates.
_MAX_CUMULATIVE_RATE = 90.0  # with early stopping
_DEFAULT_CUMULATIVE_RATE = 15.0  # without it
_EARLY_STOPPING_CUMULATIVE_RATE = 4.0  # without improvement, before stopping

WIDE_COLUMNS = 1000
_MANY_OUTPUTS = 10
_MIN_BINS = 32
_MIN_REFIT_ITERATIONS = 300  # if the default rate needs fewer, a lower rate averages more randomised trees
_LOG_ROW_RANGE = np.log([30_000, 300_000])  # between these sizes, randomness falls and trees grow

_is_auto = AUTO.is_satisfied_by


class ProblemSize(NamedTuple):
    n_rows: int  # with a positive weight
    n_minority_rows: int  # of the rarer of two classes; otherwise `n_rows`
    n_columns: int
    n_outputs: int
    min_leaf_rows: int  # that the objective needs
    n_effective_rows: float = math.inf  # with weights counted as repetitions

    @property
    def is_large(self) -> bool:
        return self.n_rows * self.n_outputs >= 100_000 or self.is_wide

    @property
    def has_many_outputs(self) -> bool:
        return self.n_outputs >= _MANY_OUTPUTS

    @property
    def is_wide(self) -> bool:
        return self.n_columns >= WIDE_COLUMNS

    @property
    def needs_cross_validation(self) -> bool:
        """Whether one holdout would be too noisy for early stopping. The bar is lower where folds are expensive."""
        is_expensive = self.is_wide or (self.has_many_outputs and self.is_large)
        return self.n_rows < (2_000 if is_expensive else 12_000) or self.n_minority_rows < 1_000

    def interpolate_by_rows(self, small_value: float, large_value: float) -> float:
        return float(np.interp(math.log(self.n_rows), _LOG_ROW_RANGE, [small_value, large_value]))


class FitConditions(NamedTuple):
    """What the defaults depend on, apart from the parameters."""

    size: ProblemSize
    objective: Objective
    weight_unit: float  # see `compute_weight_unit`
    has_eval_set: bool
    is_split_requested: bool  # by `groups` or `times`
    has_time_order: bool
    previous_learning_rate: float | None  # of the model that a warm start continues


class RefitSchedule(NamedTuple):
    learning_rate: float
    n_estimators: int


def compute_weight_unit(labels: LabelData) -> float:
    """Return the weight that counts as one row. Weights that average below 1 are relative; larger ones are counts."""
    if labels.weights is None:
        return 1.0
    return min(1.0, compute_exact_mean(labels.weights[labels.weights > 0], None))


def measure_problem_size(labels: LabelData, n_columns: int, objective: Objective, weight_unit: float) -> ProblemSize:
    y = labels.y if labels.weights is None else labels.y[labels.weights > 0]
    n_rows = allreduce_sum(len(y))
    is_binary = objective.n_classes and allreduce_max(labels.y.max()) == 1
    return ProblemSize(
        n_rows=n_rows,
        n_minority_rows=int(compute_exact_bincount(y, None, 2).min()) if is_binary else n_rows,
        n_columns=n_columns,
        n_outputs=objective.n_outputs,
        min_leaf_rows=objective.min_leaf_rows,
        n_effective_rows=n_rows if labels.weights is None else compute_exact_sum(labels.weights) / weight_unit,
    )


def resolve_config(user: BoostingParameters, multi_strategy: str | None, conditions: FitConditions) -> BoostingConfig:
    """Return the configuration of the first stage. `choose_refit_schedule` adapts it for the refit."""
    size = conditions.size
    objective = conditions.objective
    early_stopping = _choose_early_stopping(user, conditions)
    refits = early_stopping and _resolve_auto(user.refit, not (user.warm_start or conditions.has_eval_set))
    learning_rate = _choose_learning_rate(user, conditions, early_stopping, refits)
    validation_fraction, n_folds = _choose_validation_split(user, conditions, refits and not conditions.has_eval_set)
    is_conventional = not (early_stopping or _is_auto(user.early_stopping) or _is_auto(user.learning_rate))

    def resolve_parameter(value: Any, default: Any, conventional: Any) -> Any:
        return _resolve_auto(value, conventional if is_conventional else default)

    # Vector leaves need about three times the iterations, so a numeric `n_estimators` implies one tree per class.
    suits_vector_leaves = size.has_many_outputs and early_stopping and _is_auto(user.n_estimators)
    default_strategy = MULTI_OUTPUT_TREE if suits_vector_leaves and not user.line_search else ONE_OUTPUT_PER_TREE
    cumulative_rate = _MAX_CUMULATIVE_RATE if early_stopping else _DEFAULT_CUMULATIVE_RATE
    early_stopping_rounds = math.ceil(min(max(_EARLY_STOPPING_CUMULATIVE_RATE / learning_rate, 10), 500))
    max_leaf_nodes = resolve_parameter(user.max_leaf_nodes, int(np.clip(size.n_rows // 150, 24, 255)), 31)
    # Noisy tables stop early, with small trees. Where there is more to learn, the leaf limit grows with the iterations.
    has_growing_trees = _is_auto(user.max_leaf_nodes) and not is_conventional
    rows_per_threshold = resolve_parameter(
        user.rows_per_threshold, float(round(size.interpolate_by_rows(300, 100))), None
    )
    return BoostingConfig(
        n_estimators=resolve_parameter(user.n_estimators, math.ceil(min(cumulative_rate / learning_rate, 10_000)), 100),
        learning_rate=learning_rate,
        multi_strategy=_resolve_auto(multi_strategy, default_strategy),
        early_stopping=early_stopping,
        refit=_resolve_auto(user.refit, refits),
        validation_fraction=validation_fraction,
        n_folds=n_folds,
        n_iter_no_change=_resolve_auto(user.n_iter_no_change, early_stopping_rounds),
        max_leaf_nodes=max_leaf_nodes,
        first_leaf_nodes=round(size.interpolate_by_rows(20, 48)) if has_growing_trees else max_leaf_nodes,
        min_samples_leaf=resolve_parameter(user.min_samples_leaf, _choose_min_samples_leaf(size), 20),
        colsample_bynode=resolve_parameter(user.colsample_bynode, _choose_colsample_bynode(size), 1.0),
        reg_lambda=resolve_parameter(
            user.reg_lambda,
            conditions.weight_unit * objective.typical_hessian,
            conditions.weight_unit if objective.n_classes else 0.0,
        ),
        path_smoothing=resolve_parameter(user.path_smoothing, 8.0, 0.0),
        rows_per_threshold=rows_per_threshold,
        max_bins=_resolve_auto(user.max_bins, _choose_max_bins(size, has_random_thresholds=bool(rows_per_threshold))),
        derive_features=resolve_parameter(user.derive_features, not user.warm_start, False),
        category_smoothing=10.0 if is_conventional else 2.0,
        category_penalty=0.0 if is_conventional else 0.5,
        corrects_intercept=not (is_conventional or user.warm_start),
        has_balanced_bins=not is_conventional,
        max_depth=user.max_depth,
        subsample=user.subsample,
        colsample_bytree=user.colsample_bytree,
        colsample_bylevel=user.colsample_bylevel,
        reg_alpha=user.reg_alpha,
        line_search=user.line_search,
        tol=user.tol,
        warm_start=user.warm_start,
        verbose=user.verbose,
    )


def choose_refit_schedule(
    size: ProblemSize,
    validation_rate: float,
    best_iteration: int,
    *,
    validation_fraction: float = 0.0,
    is_rate_fixed: bool = False,
    max_iterations: float = math.inf,
) -> RefitSchedule:
    """Return the schedule that follows a validation stage with learning rate `validation_rate`.

    More rows and smaller steps support a larger cumulative learning rate, but many classes soon become overconfident.
    """
    growth = 1 + validation_fraction * (1.4 if size.n_outputs == 1 else 0.4)
    cumulative_rate = best_iteration * validation_rate * growth
    learning_rate = validation_rate
    if not is_rate_fixed:
        default_rate, iteration_budget = (0.05, 700) if size.is_large else (0.03, 2000)
        preferred_rate = min(max(cumulative_rate / _MIN_REFIT_ITERATIONS, default_rate / 2), default_rate)
        min_rate = cumulative_rate / min(iteration_budget, max_iterations)
        learning_rate = min(max(preferred_rate, min_rate), validation_rate)
    return RefitSchedule(learning_rate, int(min(round(cumulative_rate / learning_rate), max_iterations)))


def _resolve_auto(value: Any, default: Any) -> Any:
    return default if _is_auto(value) else value


def _choose_early_stopping(user: BoostingParameters, conditions: FitConditions) -> bool:
    is_requested = conditions.has_eval_set or conditions.is_split_requested or not _is_auto(user.n_iter_no_change)
    is_default = _is_auto(user.n_estimators) and not user.warm_start and conditions.size.n_rows >= 10
    return _resolve_auto(user.early_stopping, is_requested or is_default)


def _choose_learning_rate(
    user: BoostingParameters, conditions: FitConditions, early_stopping: bool, refits: bool
) -> float:
    learning_rate = 0.05
    if refits:
        learning_rate = 0.25 if conditions.size.is_large else 0.15
    if not isinstance(user.n_estimators, str):  # few iterations need large steps, with or without early stopping
        min_rate = learning_rate if early_stopping else 0.01
        learning_rate = min(max(_DEFAULT_CUMULATIVE_RATE / user.n_estimators, min_rate), 0.3)
    return _resolve_auto(user.learning_rate, conditions.previous_learning_rate or learning_rate)


def _choose_validation_split(user: BoostingParameters, conditions: FitConditions, refits: bool) -> tuple[float, int]:
    """Return `validation_fraction` and `n_folds`. Folds in time order leave the earliest rows for training only."""
    size = conditions.size
    # The loss on one period depends on that period's drift, however many rows it has.
    is_period_noisy = conditions.has_time_order and not size.is_large
    cross_validates = refits and (size.needs_cross_validation or is_period_noisy)
    fraction = 0.2 if size.n_rows < 200_000 else 0.1
    if cross_validates:
        fraction = 0.125 if conditions.has_time_order else 0.25
    if not isinstance(user.n_folds, str):
        fraction = min(fraction, 1 / (user.n_folds + conditions.has_time_order))
    fraction = _resolve_auto(user.validation_fraction, fraction)
    return fraction, _resolve_auto(user.n_folds, int(min(4, 1 / fraction)) if cross_validates else 1)


def _choose_min_samples_leaf(size: ProblemSize) -> int:
    for_objective = min(size.min_leaf_rows, size.n_rows // 20)
    for_width = min(size.n_rows // 1000, 8) if size.is_wide else 0  # among many columns, some fit any few rows
    return max(round(size.interpolate_by_rows(2, 20)), for_objective, for_width)


def _choose_colsample_bynode(size: ProblemSize) -> float:
    for_few_rows = min(max(1.1 / size.n_columns**0.25, 0.2), 0.7)
    for_many_rows = min(2 / size.n_columns**0.25, 0.95)
    return round(size.interpolate_by_rows(for_few_rows, for_many_rows), 2)


def _choose_max_bins(size: ProblemSize, has_random_thresholds: bool) -> int:
    """On a wide table nearly all time is spent per bin. With random thresholds, few bins are as accurate as many."""
    if not size.is_wide:
        return MAX_BINS
    rows_per_bin = 16 if has_random_thresholds else 3
    return int(np.clip(size.n_effective_rows / rows_per_bin, _MIN_BINS, MAX_BINS))
