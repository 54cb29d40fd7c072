"""Test that each private or undocumented interface of Dask that Boscage uses still exists and behaves as assumed."""

import threading
import time

import dask
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from distributed import Event, get_worker, secede
from distributed.comm import connect

from boscage.distributed import dask_internals

TIMEOUT_SECONDS = 60


def add_test_handlers(dask_worker):
    def double_values(values):
        return {"address": dask_worker.address, "values": dask_internals.mark_for_serialization(2 * values)}

    async def increment_number(number):
        return number + 1

    dask_internals.add_rpc_handlers(dask_worker, {"test_double": double_values, "test_increment": increment_number})


def test_worker_calls_handlers_of_another_worker(client):
    client.run(add_test_handlers)
    sender, receiver = list(client.nthreads())[:2]

    def send_requests():
        values = dask_internals.mark_for_serialization(np.arange(3))
        futures = [
            dask_internals.start_worker_rpc(get_worker(), receiver, "test_double", values=values),
            dask_internals.start_worker_rpc(get_worker(), receiver, "test_increment", number=1),
        ]
        return [future.result(TIMEOUT_SECONDS) for future in futures]

    reply, number = client.submit(send_requests, workers=sender).result()
    assert (reply["address"], reply["values"].tolist(), number) == (receiver, [0, 2, 4], 2)


def test_client_calls_handlers_via_scheduler(client):
    client.run(add_test_handlers)
    for address in client.nthreads():
        reply = dask_internals.call_worker_via_scheduler(client, address, "test_double", values=3)
        assert reply == {"address": address, "values": 6}
        assert dask_internals.call_worker_via_scheduler(client, address, "test_increment", number=1) == 2


@pytest.mark.parametrize(("has_seceded", "expected_state"), [(False, "executing"), (True, "long-running")])
def test_task_is_active_until_it_is_cancelled(client, wait_until, has_seceded, expected_state):
    worker = next(iter(client.cluster.workers.values()))
    task_key = f"blocked-{expected_state}"
    started = Event(f"started-{task_key}")
    released = Event(f"released-{task_key}")

    def block_until_released():
        if has_seceded:
            secede()
        assert get_worker().get_current_task() == task_key
        started.set()
        released.wait(TIMEOUT_SECONDS)

    future = client.submit(block_until_released, key=task_key, workers=worker.address)
    try:
        assert started.wait(TIMEOUT_SECONDS)
        task_state = dask_internals.get_task_state(worker, task_key)
        wait_until(lambda: task_state.state == expected_state)
        assert dask_internals.is_task_active(worker, task_state)
        future.cancel()
        wait_until(lambda: not dask_internals.is_task_active(worker, task_state))
    finally:
        released.set()


def test_worker_exposes_thread_count_and_client_on_any_thread(client):
    def count_threads():
        worker = get_worker()
        clients = []
        thread = threading.Thread(target=lambda: clients.append(dask_internals.get_worker_client(worker)))
        thread.start()
        thread.join()
        return dask_internals.get_worker_thread_count(worker), sum(clients[0].nthreads().values())

    assert client.submit(count_threads).result() == (1, 3)


def test_memory_limit_is_reported_for_each_worker(client):
    memory_limits = dask_internals.get_memory_limits(client)
    assert len(memory_limits) == 3
    assert not any(memory_limits)


def test_cancelled_future_raises_future_cancelled_error(client):
    future = client.submit(time.time, workers="absent-worker", pure=False)
    future.cancel()
    with pytest.raises(dask_internals.FutureCancelledError):
        future.result()


def test_closed_connection_raises_comm_closed_error(client):
    async def read_closed_connection():
        connection = await connect(client.scheduler.address)
        await connection.close()
        await connection.read()

    with pytest.raises(dask_internals.CommClosedError):
        client.sync(read_closed_connection)


def test_large_graph_warning_has_expected_prefix(client):
    with (
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1kB"}),
        pytest.warns(UserWarning, match=f"^{dask_internals.LARGE_GRAPH_WARNING}"),
    ):
        client.submit(len, np.arange(10_000)).result()


def test_empty_frame_has_columns_and_dtypes():
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]})
    empty_frame = dask_internals.get_empty_frame(dask.dataframe.from_pandas(frame, npartitions=2))
    pd.testing.assert_frame_equal(empty_frame, frame[:0])


def test_simplified_frame_skips_unselected_columns():
    requested_columns = []

    def read_partition(index, columns=None):
        requested_columns.append(columns)
        return pd.DataFrame({"a": [index], "b": [index]})[columns or ["a", "b"]]

    frame = dask.dataframe.from_map(read_partition, [0], meta=pd.DataFrame({"a": [0], "b": [0]})[:0])
    (partition,) = dask_internals.simplify_frame(frame[["a"]]).to_delayed(optimize_graph=False)
    assert list(partition.compute(scheduler="synchronous", optimize_graph=False).columns) == ["a"]
    assert requested_columns == [["a"]]


def test_concatenation_unites_categories_of_same_dtype():
    first, second, numeric = (pd.Series([value], dtype="category") for value in ("a", "b", 1))
    assert list(dask_internals.concatenate_frames([first, second]).cat.categories) == ["a", "b"]
    with pytest.raises(TypeError):
        dask_internals.concatenate_frames([first, numeric])
