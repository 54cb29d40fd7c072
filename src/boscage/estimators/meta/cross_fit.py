"""Fit members on all rows and compute their held-out predictions, within one budget of cores.

A `CrossFitSpec` describes both steps for one member. By default, held-out predictions come from one fit per fold.
Boscage's forests and boosters have cheaper approximations of similar quality. `run_cross_fit` schedules the fits of
several specs, whose base estimators may be of different types.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone, is_classifier

from boscage.data.indexing import select_subset
from boscage.estimators.boosting.base import GradientBoosting
from boscage.estimators.forests.base import Forest
from boscage.estimators.meta.executor import (
    fit_overlapped,
    is_single_threaded,
    is_tree_model,
    run_fit_jobs,
    set_n_jobs,
    uses_global_rng,
)
from boscage.estimators.meta.folds import Fold, MemberDataset
from boscage.estimators.meta.members import ConstantClassifier, get_estimator_tags, is_native
from boscage.estimators.meta.outputs import average_by_row, compute_member_output
from boscage.estimators.validation import AUTO, FRACTION, IntegerRange
from boscage.jit.structs import Floats, Ints
from boscage.parallel.progress import open_progress_bar
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.parallel.worker_context import current_worker_context

# Fold fits reuse a booster's tuned iteration count only if all of these parameters are "auto".
_TUNING_PARAMETERS = (
    "n_estimators",
    "learning_rate",
    "early_stopping",
    "n_iter_no_change",
    "validation_fraction",
    "n_folds",
    "refit",
)
# The largest learning rates that fold fits double: after tuning, and for predictions that only rank rows.
_MAX_TUNED_RATE_TO_DOUBLE = 0.06
_MAX_RANKING_RATE_TO_DOUBLE = 0.1
_MIN_TREES_FOR_OUT_OF_BAG = 50  # each row is out of bag for about a third of the trees


class CrossFitResult(NamedTuple):
    """A fitted member and its held-out predictions."""

    model: Any
    predictions: Floats | None  # out-of-fold or out-of-bag; None if the spec requests neither


class _FitTask(NamedTuple):
    """One fit of one member."""

    name: str
    fold_index: int | None  # None for the full fit


@dataclass(frozen=True)
class CrossFitSpec:
    """Describes the full fit of one member, and how its held-out predictions are computed."""

    name: str
    base_estimator: Any
    data: MemberDataset
    folds: Sequence[Fold] = ()
    method: str | None = None  # as in `compute_member_output`
    allows_nan: bool = False
    train_rows: Ints | None = None  # the rows of the full fit; None means all
    uses_out_of_bag: bool = False  # if so, `folds` are used only if some row is in every bootstrap sample
    reuses_tuned_iterations: bool = False  # whether fold fits wait for the full fit and reuse its iteration count
    fold_parameters: dict[str, Any] = field(default_factory=dict)  # parameter overrides for the fold fits

    def with_approximations(self, include_forests: bool = True) -> Self:
        """Return a spec that uses the cheaper approximation of out-of-fold predictions, if the estimator has one.

        A booster with automatic settings tunes its iteration count once. A sufficiently large forest predicts out of
        bag or, without a bootstrap, grows on each fold the 1/e of its trees for which a row would be out of bag.
        """
        estimator = self.base_estimator
        small_sizes = IntegerRange(1, _MIN_TREES_FOR_OUT_OF_BAG - 1)
        if not (include_forests and _is_forest(estimator)) or small_sizes.is_satisfied_by(estimator.n_estimators):
            return replace(self, reuses_tuned_iterations=_has_automatic_iterations(estimator))
        if not estimator.bootstrap and IntegerRange(1).is_satisfied_by(estimator.n_estimators):
            return replace(self, fold_parameters={"n_estimators": math.ceil(estimator.n_estimators / math.e)})
        return replace(self, uses_out_of_bag=self.train_rows is None and self.can_use_out_of_bag())

    def can_use_out_of_bag(self) -> bool:
        """Return whether out-of-bag rows are a valid split. They are not with times, since trees see later rows."""
        has_groups = self.data.split_groups is not None
        return self.data.times is None and supports_out_of_bag(self.base_estimator, has_groups)

    def with_tuned_iterations(self, booster: Any) -> Self:
        """Return a spec whose fold fits match the cumulative learning rate of the fitted `booster`."""
        settings = booster.settings_
        parameters = _coarsen_schedule(booster.n_estimators_, settings["learning_rate"], _MAX_TUNED_RATE_TO_DOUBLE)
        if "multi_strategy" in settings:
            parameters["multi_strategy"] = settings["multi_strategy"]
        return replace(self, fold_parameters=parameters, reuses_tuned_iterations=False)

    def with_coarser_steps(self) -> Self:
        """Return a spec for predictions that only rank rows, which a booster does as well at a higher learning rate."""
        estimator = self.base_estimator
        if (
            _is_cold_start_booster(estimator)
            and IntegerRange(2).is_satisfied_by(estimator.n_estimators)
            and FRACTION.is_satisfied_by(estimator.learning_rate)
        ):
            parameters = _coarsen_schedule(estimator.n_estimators, estimator.learning_rate, _MAX_RANKING_RATE_TO_DOUBLE)
            return replace(self, fold_parameters=parameters)
        return self.with_approximations()

    def fit_full_model(self, core_count: int) -> CrossFitResult:
        """Fit the member on `train_rows`. The result has predictions only if `uses_out_of_bag` is set."""
        data = self.data if self.train_rows is None else self.data.select_rows(self.train_rows)
        if not self.uses_out_of_bag:
            return CrossFitResult(data.fit_clone(self.base_estimator, self.name, core_count), None)
        estimator = clone(self.base_estimator).set_params(oob_score=self.base_estimator.oob_score or True)
        forest = replace(data, groups=data.split_groups).fit_clone(estimator, self.name, core_count)
        if not is_classifier(forest):
            return CrossFitResult(forest, forest.oob_prediction_)
        probabilities = forest.oob_decision_function_
        if self.method != "predict":
            return CrossFitResult(forest, probabilities)
        return CrossFitResult(forest, np.where(np.isnan(probabilities[:, 0]), np.nan, probabilities.argmax(axis=1)))

    def fit_predict_fold(self, fold_index: int, core_count: int) -> Floats:
        """Fit a clone on the training rows of a fold, and return its outputs for the test rows."""
        train, test = self.folds[fold_index]
        estimator = self.base_estimator
        # A precomputed kernel matrix has one column for each training row.
        columns = train if get_estimator_tags(estimator).input_tags.pairwise else None
        train_data = self.data.select_rows(train, columns)
        if train_data.n_classes and len(np.unique(train_data.targets)) < 2:
            model = ConstantClassifier(train_data.targets.max(initial=0))
        else:
            if self.fold_parameters:
                estimator = clone(estimator).set_params(**self.fold_parameters)
            model = train_data.fit_clone(estimator, self.name, core_count)
        X_test = select_subset(self.data.X, test, columns)
        return compute_member_output(model, self.name, X_test, train_data.n_classes, self.method, self.allows_nan)

    def merge_fold_outputs(self, fold_outputs: Sequence[Floats]) -> Floats:
        """Return the out-of-fold predictions in row order, from each fold's outputs for its test rows."""
        test_rows = (fold.test for fold in self.folds)
        return average_by_row(zip(test_rows, fold_outputs, strict=True), len(self.data.targets))


def run_cross_fit(
    specs: Sequence[CrossFitSpec], n_jobs: int | None, is_verbose: bool = False
) -> dict[str, CrossFitResult]:
    """Run all the fits of `specs`, and return each member and its held-out predictions by name.

    The fits run in passes, because some fold fits depend on the result of the member's full fit.
    """
    specs_by_name = {spec.name: spec for spec in specs}
    task_results: dict[_FitTask, Any] = {}
    with open_progress_bar("Fitting", is_verbose) as update_progress, warnings.catch_warnings():
        if any(spec.uses_out_of_bag for spec in specs):
            warnings.filterwarnings("ignore", ".* rows were in every member's sample")
        while tasks := _list_pending_tasks(specs_by_name, task_results):
            task_count = len(task_results) + len(tasks)
            for task, result in _run_tasks(tasks, specs_by_name, n_jobs):
                task_results[task] = result
                update_progress(len(task_results), task_count, "")
            for name, spec in specs_by_name.items():
                if spec.reuses_tuned_iterations:
                    specs_by_name[name] = spec.with_tuned_iterations(task_results[_FitTask(name, None)].model)

    results = {}
    core_count = resolve_thread_count(n_jobs)
    for name, spec in specs_by_name.items():
        model, predictions = task_results[_FitTask(name, None)]
        set_n_jobs(model, core_count)  # members predict sequentially, so each may use all cores
        if _FitTask(name, 0) in task_results:
            fold_tasks = [_FitTask(name, fold_index) for fold_index in range(len(spec.folds))]
            predictions = spec.merge_fold_outputs([task_results.pop(task) for task in fold_tasks])
        results[name] = CrossFitResult(model, predictions)
    return results


def predict_out_of_fold(spec: CrossFitSpec, n_jobs: int | None = None) -> Floats:
    """Return the out-of-fold predictions of `spec` without running its full fit."""
    fold_outputs = run_fit_jobs(spec.fit_predict_fold, range(len(spec.folds)), spec.base_estimator, n_jobs)
    return spec.merge_fold_outputs(list(fold_outputs))


def supports_out_of_bag(estimator: Any, has_groups: bool) -> bool:
    """Return whether `estimator` is a Boscage forest that can make out-of-bag predictions."""
    is_bootstrapped = _is_forest(estimator) and estimator.bootstrap
    return is_bootstrapped and not (has_groups and getattr(estimator, "balanced_sampling", False))


def _is_forest(estimator: Any) -> bool:
    return is_native(estimator) and isinstance(estimator, Forest)


def _is_cold_start_booster(estimator: Any) -> bool:
    return is_native(estimator) and isinstance(estimator, GradientBoosting) and not estimator.warm_start


def _has_automatic_iterations(estimator: Any) -> bool:
    return _is_cold_start_booster(estimator) and all(
        AUTO.is_satisfied_by(getattr(estimator, name)) for name in _TUNING_PARAMETERS
    )


def _coarsen_schedule(n_iterations: int, learning_rate: float, max_rate_to_double: float) -> dict[str, Any]:
    """Return booster parameters with half the iterations at twice the rate, if the rate is low enough to double."""
    factor = 2 if learning_rate <= max_rate_to_double else 1
    return {"n_estimators": n_iterations // factor or 1, "learning_rate": learning_rate * factor}


def _list_pending_tasks(specs: Mapping[str, CrossFitSpec], task_results: Mapping[_FitTask, Any]) -> list[_FitTask]:
    """Return the tasks that have no result yet and do not depend on an unfinished full fit."""
    tasks = []
    for name, spec in specs.items():
        full_fit = _FitTask(name, None)
        tasks.append(full_fit)
        if spec.uses_out_of_bag:
            runs_folds = full_fit in task_results and bool(np.isnan(task_results[full_fit].predictions).any())
        else:
            runs_folds = not spec.reuses_tuned_iterations
        if runs_folds:
            tasks += [_FitTask(name, fold_index) for fold_index in range(len(spec.folds))]
    return [task for task in tasks if task not in task_results]


def _run_tasks(
    tasks: list[_FitTask], specs: Mapping[str, CrossFitSpec], n_jobs: int | None
) -> Iterator[tuple[_FitTask, Any]]:
    """Yield each task with its result.

    Foreign members run first, because they are the most likely to fail. Tasks are ordered by fold, so that each worker
    process gets a similar mix of members.
    """
    tasks = sorted(tasks, key=lambda task: -1 if task.fold_index is None else task.fold_index)
    completed = set()
    for task, result in _run_overlapped_tasks(tasks, specs, resolve_thread_count(n_jobs)):
        completed.add(task)
        yield task, result
    for batch in _group_into_batches([task for task in tasks if task not in completed], specs):
        estimator = specs[batch[0].name].base_estimator
        results = run_fit_jobs(partial(_run_task, specs, batch), range(len(batch)), estimator, n_jobs)
        yield from zip(batch, results, strict=True)


def _run_overlapped_tasks(
    tasks: list[_FitTask], specs: Mapping[str, CrossFitSpec], core_count: int
) -> Iterator[tuple[_FitTask, Any]]:
    """Run native tasks on the cores that single-threaded members leave idle, and yield the tasks that complete.

    A task keeps the core count with which it started. A batch of fold fits therefore runs first, and a long task starts
    only if the single-threaded members run long too. Forests come next, because they rarely need the GIL.
    """
    if core_count == 1 or current_worker_context.get():
        return
    native_tasks = [task for task in tasks if is_native(specs[task.name].base_estimator)]
    fold_batches = _group_into_batches([task for task in native_tasks if task.fold_index is not None], specs)
    if not fold_batches:
        return
    serial_names = {name for name, spec in specs.items() if is_single_threaded(spec.base_estimator)}
    serial_tasks = [task for task in tasks if task.name in serial_names]
    if not serial_tasks:
        return
    full_fit_batches = [[task] for task in native_tasks if task.fold_index is None]
    later_batches = sorted(
        fold_batches[1:] + full_fit_batches, key=lambda batch: not _is_forest(specs[batch[0].name].base_estimator)
    )
    batches = [serial_tasks, fold_batches[0], *later_batches]
    ordered_tasks = list(chain(*batches))
    offsets = accumulate(map(len, batches), initial=0)
    serial_indices, *tree_batches = (range(start, stop) for start, stop in pairwise(offsets))
    job = partial(_run_task, specs, ordered_tasks)
    for task_index, result in fit_overlapped(job, serial_indices, tree_batches, core_count):
        yield ordered_tasks[task_index], result


def _group_into_batches(tasks: list[_FitTask], specs: Mapping[str, CrossFitSpec]) -> list[list[_FitTask]]:
    """Partition `tasks` into batches that run concurrently. The batch that needs no special handling comes first.

    Each native ensemble gets a separate batch, because its tasks take equally long and can use any remaining cores.
    """
    batches: dict[tuple[Any, ...], list[_FitTask]] = {("default",): []}
    for task in tasks:
        batches.setdefault(_get_batch_key(task, specs[task.name]), []).append(task)
    return [batch for batch in batches.values() if batch]


def _get_batch_key(task: _FitTask, spec: CrossFitSpec) -> tuple[Any, ...]:
    """Return a key that is equal for the tasks of one batch."""
    estimator = spec.base_estimator
    if current_worker_context.get():  # on a cluster, a task has one thread and only waits for the global RNG
        return ("global_rng",) if uses_global_rng(estimator) else ("default",)
    if not is_tree_model(estimator):
        return ("default",)
    if spec.data.is_too_small_for_threads:
        return "sequential", task
    if is_native(estimator) and hasattr(estimator, "n_estimators"):
        is_longer_than_fold_fit = task.fold_index is None and bool(spec.fold_parameters)
        return "ensemble", task.name, is_longer_than_fold_fit
    return ("single_tree",)


def _run_task(specs: Mapping[str, CrossFitSpec], tasks: list[_FitTask], task_index: int, core_count: int) -> Any:
    name, fold_index = tasks[task_index]
    if fold_index is None:
        return specs[name].fit_full_model(core_count)
    return specs[name].fit_predict_fold(fold_index, core_count)
