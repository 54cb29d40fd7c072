"""Fit an estimator on a Dask cluster, by running its ordinary `fit` on the workers.

An estimator selects the strategy in `_run_cluster_fit`, so this package imports no estimator class. The default is
task-parallel: one worker gathers all rows, runs `fit`, and distributes the trees, members or folds from there. Gradient
boosting uses `data_parallel_fit` instead.
"""

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from distributed import Client, get_client
from sklearn import config_context, get_config

from boscage.distributed.coordinator import RankFunction, run_on_workers
from boscage.distributed.dask_internals import get_memory_limits
from boscage.distributed.partitions import Partition, PartitionData, concatenate_partitions, persist_partitions
from boscage.estimators.dask.arguments import split_row_arguments
from boscage.estimators.validation import resolve_seed
from boscage.parallel.progress import open_progress_bar
from boscage.parallel.worker_context import current_worker_context

# Worker memory per byte of input: the partitions, their concatenation, its copy for the jobs, and working memory.
_MEMORY_PER_INPUT_BYTE = 4

_ELAPSED_SECONDS_SERVICE = "elapsed_seconds"
_PROGRESS_SERVICE = "progress"  # called by `open_progress_bar` on a worker


class ClusterFitRequest(NamedTuple):
    """A call of `estimator_class.fit` with a Dask collection `X`."""

    client: Client
    exit_stack: ExitStack  # closed when the fit ends
    estimator_class: type
    X: Any
    arguments: dict[str, Any]  # the other arguments of `fit`, by name


def fit_on_cluster(model: Any, estimator_class: type, X: Any, arguments: dict[str, Any]) -> Any:
    """Run `estimator_class.fit` on the active client's cluster, and give `model` the fitted state.

    `model` keeps its original parameters, and is unchanged if the fit fails.
    """
    try:
        client = get_client()
    except ValueError:
        raise ValueError(
            "X is a Dask collection, but no distributed.Client is active. Start one, or pass X.compute()."
        ) from None
    if arguments.get("y") is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    parameters = model.get_params(deep=False)
    with ExitStack() as exit_stack:
        request = ClusterFitRequest(client, exit_stack, estimator_class, X, arguments)
        fitted_model = copy.copy(model)._run_cluster_fit(request)
    model.__dict__ = vars(fitted_model) | parameters
    return model


def fit_task_parallel(
    model: Any,
    request: ClusterFitRequest,
    *,
    fit_on_samples: Callable[..., Any] | None = None,
    has_time_limit: bool = False,
) -> Any:
    """Fit on one worker that holds all rows. If they exceed its memory, call `fit_on_samples` or raise `ValueError`.

    With `has_time_limit`, the worker tells `model` how long it took to load and gather the rows.
    """
    client, exit_stack, estimator_class, X, arguments = request
    start_time = time.monotonic()
    row_arguments, shared_arguments = split_row_arguments(arguments)
    partitions = exit_stack.enter_context(persist_partitions(client, X, row_arguments))
    if not isinstance(getattr(model, "random_state", None), Integral | None):
        # Draw the seed here, since drawing from a worker's copy would not advance the user's generator.
        model.random_state = resolve_seed(model.random_state)
    max_input_bytes = min(filter(None, get_memory_limits(client)), default=math.inf) / _MEMORY_PER_INPUT_BYTE
    input_bytes = sum(partition.n_bytes for partition in partitions)
    if input_bytes <= max_input_bytes:
        function = partial(
            fit_on_worker, model, estimator_class, shared_arguments, get_config(), has_time_limit=has_time_limit
        )
        services = {_ELAPSED_SECONDS_SERVICE: lambda: time.monotonic() - start_time}
        return run_with_progress(client, exit_stack, lambda: function, [partitions], services, is_data_parallel=False)
    size_message = (
        f"The training data takes {input_bytes / 1e6:,.0f} MB, but the smallest worker memory_limit allows a fit on "
        f"at most {max_input_bytes / 1e6:,.0f} MB."
    )
    if fit_on_samples is None:
        raise ValueError(f"{size_message} Use gradient boosting or a forest, or fit on a sample.")
    sample_fraction = max_input_bytes / 2 / input_bytes
    return fit_on_samples(client, model, estimator_class, partitions, shared_arguments, sample_fraction, size_message)


def run_with_progress(
    client: Client,
    exit_stack: ExitStack,
    create_function: Callable[[], RankFunction],
    tables: list[list[Partition]],
    services: dict[str, Any],
    is_data_parallel: bool,
) -> Any:
    """Call `run_on_workers` with a service that draws the workers' progress bars in the client, one at a time."""
    progress_stack = exit_stack.enter_context(ExitStack())
    update_by_title: dict[str, Any] = {}  # holds only the open bar

    def update_progress(title: str, *progress: Any) -> None:
        if title not in update_by_title:
            progress_stack.close()
            update_by_title.clear()
            update_by_title[title] = progress_stack.enter_context(open_progress_bar(title, True))
        update_by_title[title](*progress)

    services = services | {_PROGRESS_SERVICE: update_progress}
    return run_on_workers(client, create_function, tables, services, is_data_parallel)


# The functions below run on the workers.


def fit_on_worker(
    model: Any,
    estimator_class: Any,
    arguments: dict[str, Any],
    sklearn_config: dict[str, Any],
    thread_count: int,
    training_partitions: list[PartitionData],
    eval_partitions: list[PartitionData] | None = None,
    *,
    has_time_limit: bool = False,
) -> Any:
    """Concatenate this worker's partitions and run `estimator_class.fit` under the client's `sklearn_config`."""
    training_data = concatenate_partitions(training_partitions)
    model.n_jobs = getattr(model, "n_jobs", None) or thread_count
    if eval_partitions is not None:
        eval_data = concatenate_partitions(eval_partitions)
        arguments["eval_set"] = tuple(eval_data.pop(name) for name in ("X", "y", "weights") if name in eval_data)
        arguments |= eval_data
    if has_time_limit:
        model.__dict__["_elapsed_seconds"] = call_client(_ELAPSED_SECONDS_SERVICE)
    with config_context(**sklearn_config):
        return estimator_class.fit(model, **training_data, **arguments)


def call_client(service: str, *arguments: Any) -> Any:
    worker_context = current_worker_context.get()
    assert worker_context
    return worker_context.call_client(service, *arguments)
