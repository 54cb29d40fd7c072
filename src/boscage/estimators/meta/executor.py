"""Run the fits and predictions of members concurrently, within one budget of cores.

Results are returned in member order, and BLAS is always limited to one thread, because its summation order depends on
its thread count. No result therefore depends on the budget.
"""

import copy
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context, get_config
from sklearn.utils.parallel import Parallel, delayed

from boscage.data.indexing import iterate_row_chunks
from boscage.estimators.meta.members import find_parameters, is_native
from boscage.estimators.validation import StringOptions
from boscage.parallel.parallel_for import map_in_parallel
from boscage.parallel.thread_limits import limit_openmp_threads, single_blas_thread
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.parallel.worker_context import WorkerContext, current_worker_context

Result = TypeVar("Result")
Job = Callable[[int, int], Result]  # called with a job index and the number of cores that the job may use

_MIN_SECONDS_FOR_PROCESSES = 4.0  # each worker process has to import scikit-learn first
_MULTITHREADED_SKLEARN_MODULES = ("cluster", "ensemble._hist", "frozen", "manifold", "neighbors")
_ELEMENTS_PER_ROW = 128  # for `iterate_row_chunks`; a member holds many intermediate copies of a row
_LIBLINEAR_SOLVER = StringOptions("liblinear")

_global_rng_lock = threading.Lock()  # serializes the jobs on a cluster worker for which `uses_global_rng` is true


def run_fit_jobs(job: Job[Result], indices: range, base_estimator: Any, n_jobs: int | None) -> Iterator[Result]:
    """Yield the result of `job` for each of `indices`, in order, using the backend that suits `base_estimator`.

    On a cluster, the jobs run on its workers. Otherwise tree models run on threads. Other estimators run in processes,
    because they may hold the GIL or, like libsvm, share one random generator. With `n_jobs=None`, those jobs run
    sequentially until the estimated remaining time justifies starting processes.
    """
    worker_context = current_worker_context.get()
    if worker_context:
        yield from run_jobs_on_workers(worker_context, job, indices, uses_global_rng(base_estimator))
        return
    core_count = resolve_thread_count(n_jobs)
    if is_tree_model(base_estimator):
        yield from map_members_on_threads(job, indices, base_estimator, core_count)
        return
    start_time = time.perf_counter()
    for completed_count, index in enumerate(indices):
        process_count = min(core_count, len(indices) - completed_count)
        if process_count > 1 and (n_jobs is not None or _should_use_processes(start_time, completed_count, indices)):
            yield from _map_on_processes(job, indices[completed_count:], process_count, core_count // process_count)
            return
        yield from _run_batch(job, [index], core_count)


def run_jobs_on_workers(
    worker_context: WorkerContext, job: Job[Result], indices: range, needs_rng_lock: bool = False
) -> Iterator[Result]:
    """Run each job on one core of a cluster worker. With `needs_rng_lock`, a worker process runs one job at a time."""
    return worker_context.map_on_workers(partial(_run_on_worker, job, needs_rng_lock, get_config()), indices)


def fit_overlapped(
    job: Job[Result], serial_indices: range, tree_batches: Sequence[range], core_count: int
) -> Iterator[tuple[int, Result]]:
    """Run the single-threaded jobs `serial_indices` on the calling thread, and `tree_batches` on the other cores.

    Each of `tree_batches` holds the indices of tree fits of similar duration. Yield (index, result) for each completed
    job. Once either side has finished, the jobs that would run faster on all cores are left for the caller to run.
    """
    tree_core_count = core_count - 1
    pending_batches = deque(
        batch[start : start + tree_core_count]
        for batch in tree_batches
        for start in range(0, len(batch), tree_core_count)
    )
    tree_results: deque[tuple[int, Result]] = deque()
    config = get_config()
    start_time = time.perf_counter()
    stop_event = threading.Event()

    def run_tree_batches() -> None:
        with config_context(**config):
            while pending_batches and not stop_event.is_set():
                batch = pending_batches.popleft()
                tree_results.extend(zip(batch, map_on_threads(job, batch, False, tree_core_count), strict=True))

    with ThreadPoolExecutor(1) as pool:
        tree_future = pool.submit(run_tree_batches)
        try:
            for completed_count, index in enumerate(serial_indices):
                if tree_future.done() and (
                    tree_future.exception() or _should_use_processes(start_time, completed_count, serial_indices)
                ):
                    break
                yield index, _run_batch(job, [index], 1)[0]
                while tree_results:
                    yield tree_results.popleft()
        finally:
            stop_event.set()
        tree_future.result()
    yield from tree_results


def map_members_on_threads(job: Job[Result], indices: range, member: Any, core_count: int) -> Iterator[Result]:
    """Call `map_on_threads` for jobs of estimators like `member`, limiting BLAS and OpenMP except for tree models."""
    return map_on_threads(job, indices, not is_tree_model(member), core_count)


def map_on_threads(job: Job[Result], indices: range, limit_blas_and_openmp: bool, core_count: int) -> Iterator[Result]:
    """Yield the result of `job` for each of `indices`, in order, dividing `core_count` evenly among the threads."""
    thread_count = min(core_count, len(indices))
    cores_per_job = core_count // max(thread_count, 1)
    config = get_config()

    def run_job(index: int) -> Result:
        with config_context(**config), limit_openmp_threads(cores_per_job) if limit_blas_and_openmp else nullcontext():
            return job(index, cores_per_job)

    with single_blas_thread.apply_temporarily() if limit_blas_and_openmp else nullcontext():
        yield from map_in_parallel(run_job, indices, thread_count, caller_participates=thread_count <= 1)


def predict_in_parallel_chunks(
    predict: Callable[[Any], NDArray[Any]], X: Any, models: Sequence[Any], n_jobs: int | None
) -> NDArray[Any]:
    """Return `predict(X)`, computed concurrently on cache-sized row chunks if `X` is long.

    `models` are the estimators that `predict` calls. `X` is split only if all of them are single-threaded and contain
    no user function.
    """
    n_rows, chunk_iterator = iterate_row_chunks(X, _ELEMENTS_PER_ROW)
    if not n_rows or not all(is_single_threaded(model) and not _has_user_function(model) for model in models):
        return predict(X)
    chunks = list(chunk_iterator)
    # scikit-learn's input validation swaps the warning filters, and concurrent threads may not restore them.
    with warnings.catch_warnings():
        core_count = resolve_thread_count(n_jobs)
        predictions = map_on_threads(lambda index, _: predict(chunks[index]), range(len(chunks)), True, core_count)
        return np.concatenate(list(predictions))


def set_n_jobs(member: Any, core_count: int) -> None:
    """Set the outermost `n_jobs` parameter of `member` to `core_count`, and all the others to 1.

    `n_jobs=None` of a scikit-learn estimator is left unchanged, since it already means one core.
    """
    if is_native(member):
        member.n_jobs = core_count
        return
    parameters = member.get_params()
    for key, value in find_parameters(member, "n_jobs").items():
        owner = parameters.get(key.rpartition("__")[0], member)
        if value is not None or not type(owner).__module__.startswith("sklearn."):
            member.set_params(**{key: core_count})
            core_count = 1


def copy_with_n_jobs(member: Any, n_jobs: int | None) -> Any:
    """Return a shallow copy of a native `member` with the given `n_jobs`, or a foreign one unchanged.

    Prediction then follows the ensemble's current budget instead of that of the machine on which it was fitted.
    """
    if not is_native(member):
        return member
    member = copy.copy(member)
    member.n_jobs = n_jobs
    return member


def is_tree_model(estimator: Any) -> bool:
    """Return whether `estimator` is native or a scikit-learn decision tree, both of which release the GIL."""
    return is_native(estimator) or type(estimator).__module__.startswith("sklearn.tree.")


def is_single_threaded(member: Any) -> bool:
    """Return whether `member` is known to use one core, which requires all of its components to be scikit-learn's."""
    for component in _list_components(member):
        if not hasattr(component, "get_params"):
            continue
        module = type(component).__module__
        if (
            not module.startswith("sklearn.")
            or module.removeprefix("sklearn.").startswith(_MULTITHREADED_SKLEARN_MODULES)
            or getattr(component, "n_jobs", None) is not None
        ):
            return False
    return True


def uses_global_rng(estimator: Any) -> bool:
    """Return whether `estimator` uses libsvm or liblinear, which have one random generator per process."""
    return any(
        type(component).__module__.startswith("sklearn.svm.") or _LIBLINEAR_SOLVER.is_satisfied_by(component)
        for component in _list_components(estimator)
    )


def _has_user_function(member: Any) -> bool:
    """Return whether `member` contains a user's callable, which may depend on other rows as a moving average does."""
    return any(
        callable(component)
        and not isinstance(component, type)
        and not type(component).__module__.startswith("sklearn.")
        for component in _list_components(member)
    )


def _list_components(estimator: Any) -> list[Any]:
    """Return `estimator` and its parameter values at every depth."""
    return [estimator, *estimator.get_params().values()]


def _should_use_processes(start_time: float, completed_count: int, indices: range) -> bool:
    """Return whether the remaining jobs, at the mean duration so far, would exceed `_MIN_SECONDS_FOR_PROCESSES`."""
    seconds_per_job = (time.perf_counter() - start_time) / max(completed_count, 1)
    return seconds_per_job * (len(indices) - completed_count) > _MIN_SECONDS_FOR_PROCESSES


def _map_on_processes(job: Job[Result], indices: range, process_count: int, cores_per_job: int) -> Iterator[Result]:
    """Yield the results of the jobs in order. Each process gets one batch, so that `X` is sent to it only once."""
    batches = [
        indices[len(indices) * process // process_count : len(indices) * (process + 1) // process_count]
        for process in range(process_count)
    ]
    # Limit BLAS here too: joblib may be configured to use threads, whose OpenBLAS limits threadpoolctl ignores.
    with single_blas_thread.apply_temporarily():
        batch_results = Parallel(process_count)(delayed(_run_batch)(job, batch, cores_per_job) for batch in batches)
    for results in batch_results:
        yield from results


def _run_on_worker(job: Job[Result], needs_rng_lock: bool, config: dict[str, Any], index: int) -> Result:
    with _global_rng_lock if needs_rng_lock else nullcontext(), config_context(**config):
        return _run_batch(job, [index], 1)[0]


def _run_batch(job: Job[Result], indices: Sequence[int], core_count: int) -> list[Result]:
    """Run the jobs sequentially, with one BLAS thread and at most `core_count` OpenMP threads."""
    with single_blas_thread.apply_temporarily(), limit_openmp_threads(core_count):
        return [job(index, core_count) for index in indices]
