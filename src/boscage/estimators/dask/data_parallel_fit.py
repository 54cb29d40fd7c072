"""Fit a booster on a Dask cluster. Every worker runs the ordinary `fit` on its shard of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sklearn import get_config

from boscage.distributed.coordinator import CHECKPOINT_SERVICE, RankFunction
from boscage.distributed.partitions import persist_partitions
from boscage.estimators.boosting.callbacks import Callback, Round, is_stop_request, validate_callbacks
from boscage.estimators.boosting.checkpoint import Checkpoint, CheckpointSegment
from boscage.estimators.boosting.training_data import unpack_eval_set
from boscage.estimators.dask.arguments import split_row_arguments
from boscage.estimators.dask.fit import ClusterFitRequest, call_client, fit_on_worker, run_with_progress
from boscage.parallel.collective import allgather_values

_CALLBACKS_SERVICE = "callbacks"


def fit_data_parallel(model: Any, request: ClusterFitRequest) -> Any:
    """Fit a booster on all workers. The callbacks and the checkpoint, from which a restart resumes, stay here."""
    client, exit_stack, estimator_class, X, arguments = request
    callbacks = arguments.pop("callbacks", None) or ()
    checkpoint = model._open_checkpoint(arguments.pop("checkpoint", None))
    validate_callbacks(callbacks)
    eval_tables = []
    eval_set = arguments.pop("eval_set", None)
    if eval_set is not None:
        eval_X, eval_y, eval_weights = unpack_eval_set(eval_set)
        eval_arguments = {name: arguments.pop(name, None) for name in ("eval_offset", "eval_exposure")}
        eval_arguments |= {"y": eval_y, "weights": eval_weights}
        eval_arguments = {name: value for name, value in eval_arguments.items() if value is not None}
        eval_tables.append(exit_stack.enter_context(persist_partitions(client, eval_X, eval_arguments)))
    row_arguments, shared_arguments = split_row_arguments(arguments)
    tables = [exit_stack.enter_context(persist_partitions(client, X, row_arguments)), *eval_tables]
    handler = _ClientCallbackHandler(checkpoint, callbacks)
    exit_stack.callback(handler.close)

    def create_function() -> RankFunction:
        proxy_arguments = {
            "checkpoint": replace(checkpoint, forward=_forward_checkpoint_segment),
            "callbacks": [_run_client_callbacks] if callbacks else [],
        }
        return partial(fit_on_worker, model, estimator_class, shared_arguments | proxy_arguments, get_config())

    services = {CHECKPOINT_SERVICE: handler.add_segment, _CALLBACKS_SERVICE: handler.run_callbacks}
    return run_with_progress(client, exit_stack, create_function, tables, services, is_data_parallel=True)


@dataclass
class _ClientCallbackHandler:
    """Run a booster's callbacks and keep its checkpoint in the client.

    After a worker loss, the iterations beyond the end of `checkpoint` are run again.
    """

    checkpoint: Checkpoint
    callbacks: Sequence[Callback]
    _stop_requests: dict[tuple[bool, int], bool] = field(default_factory=dict)  # by (is_refit, iteration number)
    _deferred_segment: tuple[int, CheckpointSegment] | None = None

    def run_callbacks(self, iteration: Round) -> bool:
        """Return whether a callback requests a stop. The callbacks see each iteration once, even after a restart."""
        key = (iteration.is_refit, iteration.number)
        if key not in self._stop_requests:
            self._stop_requests[key] = is_stop_request([callback(iteration) for callback in self.callbacks])
        return self._stop_requests[key]

    def add_segment(self, stage: int, segment: CheckpointSegment, fingerprint: list[int]) -> None:
        """Append `segment` to the checkpoint, or defer it to `close` if a callback has requested a stop.

        Otherwise a restart would resume after the iteration that was stopped, and continue the fit.
        """
        self.checkpoint.fingerprint = fingerprint
        if any(self._stop_requests.values()):
            self._deferred_segment = stage, segment
        else:
            self.checkpoint.add(stage, segment)

    def close(self) -> None:
        if self._deferred_segment:
            self.checkpoint.add(*self._deferred_segment)
        self.checkpoint.write()


# The functions below run on the workers.


def _forward_checkpoint_segment(*arguments: Any) -> None:
    call_client(CHECKPOINT_SERVICE, *arguments)


def _run_client_callbacks(iteration: Round) -> bool:
    """Run the callbacks in the client, and return their stop request on every rank."""
    return any(allgather_values(call_client(_CALLBACKS_SERVICE, iteration)))
