"""Run the model search: cross-validate the candidates, select their weights, and refit those with a positive weight.

The search is a race. After each of the first `_ELIMINATION_FOLDS` folds, candidates that cannot help are eliminated.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from boscage.estimators.auto.budget import FIT_STOP_CUTOFF, FOLD_START_CUTOFF, MAX_FOLD_FIT_FRACTION, plan_refit
from boscage.estimators.auto.candidate import Candidate, FitContext, FitRequest, is_wide
from boscage.estimators.auto.deadline import Deadline
from boscage.estimators.auto.member import AveragedMember, MemberPart
from boscage.estimators.auto.portfolio import BASELINE_CANDIDATE, FALLBACK_CANDIDATE
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.auto.tree_learners import BoostingLearner
from boscage.estimators.auto.validation_results import EnsembleWeights, FoldResult, ValidationResults
from boscage.estimators.meta.executor import map_on_threads, run_jobs_on_workers
from boscage.estimators.meta.folds import Fold, MemberDataset
from boscage.estimators.meta.members import annotate_member_errors
from boscage.parallel.thread_limits import limit_openmp_threads
from boscage.parallel.worker_context import current_worker_context

_ELIMINATION_FOLDS = 2
_MAX_CONCURRENT_FOLDS = 5  # each holds a copy of its rows
_MAX_KEPT_FOLD_MODELS = 5  # per candidate
_LARGE_FOLD_FRACTION = 0.7  # a fold model that was trained on a smaller fraction of the rows cannot replace a refit
_MIN_FOLD_MODELS_WITHOUT_REFIT = 3
_MIN_ELEMENTS_FOR_ALL_CORES = 30_000  # rows times outputs from which a booster's refit runs alone, on all cores
_MULTICORE_REFIT_SPEEDUP = 1.4  # the fold fits share the cores, whereas a refit under a time limit has them all
_WARM_UP_ROWS = 1000


class SearchResult(NamedTuple):
    members: dict[str, AveragedMember]  # the candidates with a positive weight
    leaderboard: dict[str, list[Any]]
    validation_loss: float


class _RefitResult(NamedTuple):
    part: MemberPart
    seconds: float


class _SearchJob(NamedTuple):
    compute_result: Callable[[int], Any]  # takes its core count; may run on a cluster worker
    record_result: Callable[[Any], None]  # runs in this process, one call at a time


@dataclass(eq=False)
class ModelSearch:
    """One search. Under a time limit it calls `publish_result` after every fit, and otherwise once at the end."""

    data: MemberDataset
    metric: SelectionMetric
    candidates: dict[str, Candidate]
    seed: int
    core_count: int
    deadline: Deadline
    publish_result: Callable[[SearchResult], None]
    report_progress: Callable[[int, int, str], None]  # completed steps, total steps, description

    _validation: ValidationResults = field(init=False)
    _refits: dict[str, _RefitResult] = field(default_factory=dict)
    _completed_steps: int = 0
    _total_steps: int = 0
    _record_lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, folds: Sequence[Fold]) -> None:
        """Run the search. Nothing is published if no candidate completes the first fold."""
        validation = self._validation = ValidationResults(self.metric.loss, list(self.candidates))
        fold_cutoff = FOLD_START_CUTOFF * self.deadline.time_limit
        fold_index = 0
        expected_seconds = 0.0  # for the next batch of folds
        while fold_index < len(folds):
            if fold_index > 0 and self.deadline.poll_elapsed_seconds() + expected_seconds >= fold_cutoff:
                break
            steps_per_candidate = len(folds) - fold_index + 1  # the remaining folds and a refit
            self._total_steps = self._completed_steps + steps_per_candidate * len(validation.active_candidates)
            batch_size = 1 if fold_index < _ELIMINATION_FOLDS or self.deadline.is_limited else _MAX_CONCURRENT_FOLDS
            batch = folds[fold_index : fold_index + batch_size]
            expected_seconds = self._evaluate_folds(fold_index, batch)
            fold_index += len(batch)
            if not validation.fold_results:
                return
            if fold_index <= _ELIMINATION_FOLDS and fold_index < len(folds):
                seconds_before_elimination = self._sum_first_fold_seconds()
                validation.eliminate_candidates(keep_baseline=not is_wide(self.data))
                expected_seconds *= self._sum_first_fold_seconds() / seconds_before_elimination
        selection = validation.select_weights()
        self._refit_candidates(selection)
        self.publish_result(self._build_result(selection))

    def _sum_first_fold_seconds(self) -> float:
        """Return the time that the active candidates took on the first fold."""
        results = self._validation.fold_results
        return sum(results[name][0].seconds for name in self._validation.active_candidates if name in results)

    def _evaluate_folds(self, first_fold_index: int, folds: Sequence[Fold]) -> float:
        """Fit every active candidate on `folds`, and return the elapsed seconds without the kernel warm-up."""
        contexts = {}
        for fold_index, (train_rows, test_rows) in enumerate(folds, first_fold_index):
            seed = int(np.random.SeedSequence([self.seed, fold_index]).generate_state(1)[0])
            train_data = self.data.select_rows(train_rows)
            test_data = self.data.select_rows(test_rows)
            contexts[fold_index] = FitContext.from_datasets(train_data, test_data, self.metric, seed)
            self._validation.add_fold(test_data)
        names = self._validation.active_candidates
        if self.deadline.is_limited and first_fold_index == 0:
            # Publish the fallback's result before any compilation starts.
            self._run_jobs(
                [self._create_fold_job(name, 0, contexts[0]) for name in names if name == FALLBACK_CANDIDATE]
            )
            names = [name for name in names if name != FALLBACK_CANDIDATE]
            self._warm_up_booster(contexts[0])
        start_time = self.deadline.poll_elapsed_seconds()
        self._run_jobs(
            [self._create_fold_job(name, index, context) for name in names for index, context in contexts.items()]
        )
        return self.deadline.poll_elapsed_seconds() - start_time

    def _warm_up_booster(self, context: FitContext) -> None:
        """Compile the booster's kernels, on which the first booster could otherwise spend its entire allowance."""
        data = context.sample_train_data(_WARM_UP_ROWS)
        booster = context.fit_booster(data, {"n_estimators": 2}, self.core_count, eval_set=(data.X, data.targets))
        booster.predict(data.X)

    def _create_fold_job(self, name: str, fold_index: int, context: FitContext) -> _SearchJob:
        """Return the job that fits and scores one candidate on one fold, unless it would start too late."""
        # `fit_fold` may be pickled for a cluster worker, so it must not refer to `self`.
        deadline = self.deadline
        candidate = self.candidates[name]
        empty_member = self._create_member([])

        def fit_fold(core_count: int) -> FoldResult | None:
            start_time = deadline.poll_elapsed_seconds()
            is_required = fold_index == 0 and name in (FALLBACK_CANDIDATE, BASELINE_CANDIDATE)
            if start_time > (FIT_STOP_CUTOFF if is_required else FOLD_START_CUTOFF) * deadline.time_limit:
                return None
            stop_time = min(
                start_time + MAX_FOLD_FIT_FRACTION * deadline.time_limit, FIT_STOP_CUTOFF * deadline.time_limit
            )
            request = FitRequest(name, core_count, lambda: deadline.poll_elapsed_seconds() > stop_time)
            with annotate_member_errors(candidate.learner, name, "fit"):
                model, tuned_value = candidate.learner(context, request)
                assert context.test_data is not None
                part = model, context.class_indices
                predictions = replace(empty_member, models=[part]).predict_encoded(context.test_data.X, core_count)
            fold_model = part if candidate.keeps_fold_models or deadline.is_limited else None
            seconds = deadline.poll_elapsed_seconds() - start_time
            return FoldResult(fold_model, predictions, tuned_value, context.n_rows, seconds)

        def record_fold(result: FoldResult | None) -> None:
            if result is None:
                return
            results = self._validation.fold_results.setdefault(name, {})
            results[fold_index] = result
            evicted_index = fold_index - _MAX_KEPT_FOLD_MODELS
            if evicted_index in results:
                results[evicted_index] = results[evicted_index]._replace(fold_model=None)
            self._advance_progress(f"{name}, fold {fold_index + 1}")
            if deadline.is_limited:
                self.publish_result(self._build_result(self._validation.select_weights()))

        return _SearchJob(fit_fold, record_fold)

    def _refit_candidates(self, selection: EnsembleWeights) -> None:
        """Refit the candidates with a positive weight, in order of decreasing weight."""
        weights = selection.weights
        names = [name for name, weight in weights.items() if weight and self._needs_refit(name)]
        names.sort(key=lambda name: -weights[name])
        self._total_steps = self._completed_steps + len(names)
        context = FitContext.from_datasets(self.data, None, self.metric, self.seed)
        is_large = context.n_rows * context.n_outputs >= _MIN_ELEMENTS_FOR_ALL_CORES
        concurrent_jobs = []
        for index, name in enumerate(names):
            weight_fraction = weights[name] / sum(weights[pending_name] for pending_name in names[index:])
            job = self._create_refit_job(name, context, weight_fraction, selection)
            if self.deadline.is_limited or (is_large and isinstance(self.candidates[name].learner, BoostingLearner)):
                self._run_jobs([job])
            else:
                concurrent_jobs.append(job)
        self._run_jobs(concurrent_jobs)

    def _needs_refit(self, name: str) -> bool:
        if not self.candidates[name].keeps_fold_models:
            return True
        return len(self._get_large_fold_models(name)) < _MIN_FOLD_MODELS_WITHOUT_REFIT

    def _create_refit_job(
        self, name: str, context: FitContext, weight_fraction: float, selection: EnsembleWeights
    ) -> _SearchJob:
        """Return the job that refits one candidate on as many rows as its time allowance permits.

        `weight_fraction` is the candidate's fraction of the weight of all pending refits. The allowance is 1.5 times
        that fraction of the remaining time, and at most all of it.
        """
        # `refit_candidate` may be pickled for a cluster worker, so it must not refer to `self`.
        deadline = self.deadline
        learner = self.candidates[name].learner
        stop_time = FIT_STOP_CUTOFF * deadline.time_limit
        fold_statistics = [
            (result.train_row_count, result.seconds, result.tuned_value)
            for result in self._validation.get_fold_results(name)
        ]
        fold_row_count, fold_seconds, tuned_value = np.mean(fold_statistics, axis=0).tolist()
        allowed_seconds = (stop_time - deadline.poll_elapsed_seconds()) * min(1.5 * weight_fraction, 1)
        speedup = _MULTICORE_REFIT_SPEEDUP if self.core_count > 1 else 1.0
        row_count, uses_fold_schedule = plan_refit(
            context.n_rows,
            fold_row_count,
            relative_budget=allowed_seconds * speedup / fold_seconds,
            large_fold_model_count=len(self._get_large_fold_models(name)),
        )
        if 0 < row_count < context.n_rows:  # the sample contains every class, so `class_indices` stays valid
            sample = context.sample_train_data(row_count)
            context = FitContext(sample, None, context.class_indices, self.metric, self.seed)

        def refit_candidate(core_count: int) -> _RefitResult | None:
            start_time = deadline.poll_elapsed_seconds()
            if row_count == 0:
                return None
            request = FitRequest(
                name,
                core_count,
                is_past_deadline=lambda: deadline.poll_elapsed_seconds() > stop_time,
                tuned_value=tuned_value,
                row_ratio=row_count / fold_row_count,
                uses_fold_schedule=uses_fold_schedule,
            )
            with annotate_member_errors(learner, name, "fit"):
                model = learner(context, request).model
            if model is None:
                return None
            return _RefitResult((model, context.class_indices), deadline.poll_elapsed_seconds() - start_time)

        def record_refit(result: _RefitResult | None) -> None:
            self._advance_progress(f"{name}, refit")
            if result is not None:
                self._refits[name] = result
                if deadline.is_limited:
                    self.publish_result(self._build_result(selection))

        return _SearchJob(refit_candidate, record_refit)

    def _get_large_fold_models(self, name: str) -> list[MemberPart]:
        """Return the kept fold models that were trained on at least `_LARGE_FOLD_FRACTION` of the rows."""
        min_row_count = _LARGE_FOLD_FRACTION * len(self.data.targets)
        results = self._validation.get_fold_results(name)
        return [
            result.fold_model for result in results if result.fold_model and result.train_row_count >= min_row_count
        ]

    def _select_member_parts(self, name: str) -> list[MemberPart]:
        """Return the models to average: the refit if it exists, else the large fold models, else any fold models."""
        large_fold_models = self._get_large_fold_models(name)
        if name in self._refits:
            refit = self._refits[name].part
            return [refit, *large_fold_models] if self.candidates[name].keeps_fold_models else [refit]
        if large_fold_models:
            return large_fold_models
        return [result.fold_model for result in self._validation.get_fold_results(name) if result.fold_model]

    def _create_member(self, models: list[MemberPart]) -> AveragedMember:
        """Return a member that predicts the scaled targets, with a prediction floor that keeps the loss finite."""
        n_classes, targets = self.data.n_classes, self.data.targets
        prediction_floor = None
        if n_classes:
            prediction_floor = 0.02 / len(targets) / n_classes
        elif self.metric.has_log_link:
            prediction_floor = float(targets.min(where=targets > 0, initial=targets.mean() / 1e9))
        return AveragedMember(models, n_classes, prediction_floor)

    def _build_result(self, selection: EnsembleWeights) -> SearchResult:
        """Return the current members and leaderboard, best score first, in the units of y."""
        names = sorted(self.candidates, key=lambda name: selection.scores.get(name, np.inf))
        scores = {name: score * self.metric.loss_scale for name, score in selection.scores.items()}
        leaderboard: dict[str, list[Any]] = {
            "member": names,
            "score": [scores.get(name) for name in names],
            "weight": [selection.weights.get(name, 0.0) for name in names],
            "seconds": [self._sum_candidate_seconds(name) for name in names],
            "folds": [len(self._validation.get_fold_results(name)) for name in names],
            "refitted": [name in self._refits for name in names],
        }
        members = {
            name: replace(self._create_member(self._select_member_parts(name)), target_scale=self.metric.target_scale)
            for name in names
            if selection.weights.get(name)
        }
        return SearchResult(members, leaderboard, selection.loss * self.metric.loss_scale)

    def _sum_candidate_seconds(self, name: str) -> float:
        refit_seconds = self._refits[name].seconds if name in self._refits else 0.0
        return sum((result.seconds for result in self._validation.get_fold_results(name)), refit_seconds)

    def _advance_progress(self, description: str) -> None:
        self._completed_steps += 1
        self.report_progress(self._completed_steps, self._total_steps, description)

    def _run_jobs(self, jobs: Sequence[_SearchJob]) -> None:
        """Run the jobs concurrently, on the cluster's workers if there are any and otherwise on threads."""
        functions = [job.compute_result for job in jobs]  # pickled without `record_result`, which refers to `self`
        job_indices = range(len(jobs))

        def compute_result(index: int, core_count: int) -> Any:
            return functions[index](core_count)

        worker_context = current_worker_context.get()
        if worker_context and len(jobs) > 1:
            for index, result in enumerate(run_jobs_on_workers(worker_context, compute_result, job_indices)):
                jobs[index].record_result(result)
            return

        def run_job(index: int, core_count: int) -> None:
            with limit_openmp_threads(core_count):
                result = compute_result(index, core_count)
            with self._record_lock:
                jobs[index].record_result(result)

        # `fit` already limits the BLAS threads, and OpenBLAS obeys only the thread that first set a limit.
        list(map_on_threads(run_job, job_indices, limit_blas_and_openmp=False, core_count=self.core_count))
