"""Tests of the process-wide BLAS thread limit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from threadpoolctl import ThreadpoolController

from boscage.parallel import thread_limits


@pytest.fixture
def get_blas_thread_counts():
    """Set OpenBLAS to two threads from a thread that then exits, so that no live thread owns the limit."""
    libraries = ThreadpoolController().select(threading_layer="pthreads")
    if not libraries.info():
        pytest.skip("No loaded library has a process-wide thread pool.")
    with ThreadPoolExecutor(1) as pool:
        limiter = pool.submit(libraries.limit, limits=2).result()
    yield lambda: {library["num_threads"] for library in libraries.info()}
    with limiter:
        pass


def test_blas_limit_can_be_set_from_different_threads(get_blas_thread_counts):
    def get_limited_thread_counts():
        with thread_limits.limit_threads(1):
            return get_blas_thread_counts()

    with ThreadPoolExecutor(1) as pool:
        assert get_limited_thread_counts() == {1}
        assert pool.submit(get_limited_thread_counts).result() == {1}
        assert get_limited_thread_counts() == {1}
        assert get_blas_thread_counts() == {2}


def test_blas_limit_is_restored_when_last_holder_exits(get_blas_thread_counts):
    with ThreadPoolExecutor(1) as pool, ExitStack() as exit_stack:
        with thread_limits.single_blas_thread.apply_temporarily():
            pool.submit(exit_stack.enter_context, thread_limits.single_blas_thread.apply_temporarily()).result()
        assert get_blas_thread_counts() == {1}
        pool.submit(exit_stack.close).result()
        assert get_blas_thread_counts() == {2}
