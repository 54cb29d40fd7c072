"""The client side of a distributed fit: start the ranks, serve their calls, and restart them if a worker is lost."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
from distributed import Client, Future, KilledWorker

from boscage.distributed.communicator import (
    FINISH_SERVICE,
    MAX_RESTARTS,
    POLL_OPERATION,
    ClientCall,
    RankConfig,
    WorkerLostError,
    get_future_result,
    register_rpc_handlers,
    run_rank,
)
from boscage.distributed.dask_internals import call_worker_via_scheduler
from boscage.distributed.partitions import Partition, select_partition_rows, wait_for_workers
from boscage.distributed.warning_forwarding import replay_warnings

RankFunction = Callable[..., Any]  # takes the worker's thread count, then a list of `PartitionData` per table
Services = Mapping[str, Callable[..., Any]]  # the client's functions that rank 0 may call, by name

CHECKPOINT_SERVICE = "checkpoint"

_WORKER_RESTART_TIMEOUT_SECONDS = 5  # for a nanny to replace a lost worker


class RestartLimitError(RuntimeError):
    """A fit lost a worker again after `MAX_RESTARTS` restarts without progress."""


def run_on_workers(
    client: Client,
    create_function: Callable[[], RankFunction],
    tables: Sequence[list[Partition]],
    services: Services,
    is_data_parallel: bool,
) -> Any:
    """Run a function on the partitions of `tables` and return the result of rank 0.

    If `is_data_parallel`, each worker gets a shard of the rows; otherwise one worker gets all of them.
    `create_function` is called once per attempt. A call of `CHECKPOINT_SERVICE` counts as progress, and resets the
    count of lost workers.
    """
    loss_errors: list[Exception] = []

    def call_service(service: str, arguments: tuple[Any, ...]) -> Any:
        if service == CHECKPOINT_SERVICE:
            loss_errors.clear()
        return services[service](*arguments)

    while True:
        addresses = sorted(wait_for_workers(client))
        try:
            pickled_function = cloudpickle.dumps(create_function())
            result, recorded_warnings = _run_attempt(
                client, addresses, pickled_function, tables, call_service, is_data_parallel
            )
        except WorkerLostError as error:
            loss_errors.append(error)
        else:
            replay_warnings(recorded_warnings)
            return result
        if len(loss_errors) > MAX_RESTARTS:
            raise RestartLimitError(
                f"The fit lost a worker {len(loss_errors)} consecutive times. Dask kills workers that run out of "
                "memory, so raise their memory_limit or add workers."
            ) from loss_errors[-1]
        with suppress(TimeoutError):
            client.wait_for_workers(len(addresses), _WORKER_RESTART_TIMEOUT_SECONDS)


def _run_attempt(
    client: Client,
    available_addresses: list[str],
    pickled_function: bytes,
    tables: Sequence[list[Partition]],
    call_service: Callable[..., Any],
    is_data_parallel: bool,
) -> Any:
    """Start a rank on each worker that is assigned rows of `tables[0]`, and return the result and the warnings."""
    shards = _assign_partitions(client, tables[0], available_addresses)
    if not is_data_parallel:
        shards = {max(shards, key=lambda address: len(shards[address])): tables[0]}
    addresses = list(shards)
    shards_by_table = [shards, *(_assign_partitions(client, table, addresses) for table in tables[1:])]
    attempt_id = uuid.uuid4().hex
    task_keys = [f"boscage-fit-{attempt_id}-{rank}" for rank in range(len(addresses))]
    endpoints = list(zip(addresses, task_keys, strict=True))
    futures: list[Future] = []
    try:
        with _translate_connection_errors():
            client.run(register_rpc_handlers, workers=addresses)
        for rank, (address, task_key) in enumerate(endpoints):
            row_ranges = [partition.row_range for partition in shards[address]] if is_data_parallel else None
            local_tables = []
            for table, table_shards in zip(tables, shards_by_table, strict=True):
                local_table = [partition.future for partition in table_shards.get(address, [])]
                if not local_table:  # a rank with no rows of this table still needs its columns
                    local_table = [client.submit(select_partition_rows, table[0].future, slice(0), pure=False)]
                    futures += local_table
                local_tables.append(local_table)
            config = RankConfig(rank, endpoints, row_ranges, pickled_function)
            futures.append(client.submit(run_rank, config, *local_tables, key=task_key, workers=address))
        return _serve_calls(client, addresses, task_keys[0], futures, call_service)
    finally:
        client.cancel(futures)


def _serve_calls(
    client: Client, addresses: list[str], root_task_key: str, futures: list[Future], call_service: Callable[..., Any]
) -> Any:
    """Serve the calls of rank 0 until it calls `FINISH_SERVICE`, and return that call's arguments.

    Raise WorkerLostError if one of `addresses` leaves the cluster, and re-raise the error of any of `futures`.
    """
    responses: list[Any] = []
    while True:
        # Check before each poll, since Dask retries for 30 s to reach a worker that it knows to be gone.
        if lost_addresses := set(addresses) - client.nthreads().keys():
            raise WorkerLostError(f"The worker at {lost_addresses.pop()} has left the cluster.")
        if call := _poll_rank(client, addresses[0], root_task_key, responses):
            service, arguments = call
            if service == FINISH_SERVICE:
                with suppress(WorkerLostError):
                    _poll_rank(client, addresses[0], root_task_key, [None])
                return arguments
            responses = [call_service(service, arguments)]
            continue
        responses = []
        for future in futures:
            if future.status in ("error", "cancelled"):
                try:
                    get_future_result(future)
                except KilledWorker as error:
                    raise WorkerLostError(str(error)) from error


def _poll_rank(client: Client, address: str, task_key: str, responses: list[Any]) -> ClientCall | None:
    """Deliver `responses` (none or one) to the task `task_key`, and return its next call or None on timeout."""
    with _translate_connection_errors():
        reply = call_worker_via_scheduler(client, address, POLL_OPERATION, task_key=task_key, responses=responses)
    return reply["payload"].value if reply else None


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkerLostError(str(error)) from error


def _assign_partitions(client: Client, partitions: list[Partition], addresses: list[str]) -> dict[str, list[Partition]]:
    """Return the shard of each worker that gets one, with its partitions in row order.

    The slowest rank determines the speed of a fit, so row counts are balanced, largest partition first. The first pass
    leaves a partition on a worker that holds it, unless that worker has its fraction of the rows already. The second
    pass moves each remaining partition to the worker with the fewest rows.
    """
    locations = client.who_has([partition.future for partition in partitions])
    mean_row_count = sum(partition.n_rows for partition in partitions) / len(addresses)
    row_counts = dict.fromkeys(addresses, 0)
    assignments: dict[int, str] = {}  # by the partition's first row
    for may_move in False, True:
        for partition in sorted(partitions, key=lambda partition: -partition.n_rows):
            if may_move:
                candidates = addresses
            else:
                candidates = [address for address in locations.get(partition.future.key, ()) if address in row_counts]
            if partition.first_row in assignments or not candidates:
                continue
            address = min(candidates, key=row_counts.__getitem__)
            if may_move or not row_counts[address] or row_counts[address] + partition.n_rows / 2 < mean_row_count:
                assignments[partition.first_row] = address
                row_counts[address] += partition.n_rows
    shards: dict[str, list[Partition]] = {}
    for partition in partitions:
        shards.setdefault(assignments[partition.first_row], []).append(partition)
    return shards
