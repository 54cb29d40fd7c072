"""Fixtures that provide local Dask clusters."""

import time

import pytest
from support.dask_cluster import start_cluster

distributed = pytest.importorskip("distributed")


def wait_until(predicate, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(name="wait_until")
def wait_until_fixture():
    return wait_until


@pytest.fixture(scope="module")
def client():
    """Yield a client of three workers that are threads of this process, but communicate over loopback TCP."""
    with (
        start_cluster(n_workers=3, processes=False, protocol="tcp://", memory_limit=0) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def multiprocess_client():
    """Yield a client of two worker processes, which their nannies replace if a test kills them."""
    with start_cluster(n_workers=2) as cluster, distributed.Client(cluster) as client:
        yield client
