"""Thread limits for BLAS and OpenMP libraries, and reference counting for process-wide settings."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from threadpoolctl import ThreadpoolController

from boscage.parallel.thread_pool import resolve_thread_count


class ProcessSetting:
    """A process-wide setting that stays in effect while at least one caller holds it.

    The first caller runs `apply_setting`, and the last one to exit calls the restore function that it returned.
    """

    def __init__(self, apply_setting: Callable[[], Callable[[], None]]) -> None:
        self._apply_setting = apply_setting
        self._lock = threading.Lock()
        self._reference_count = 0

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._restore_setting = self._apply_setting()
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._restore_setting()


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[int]:
    """Limit BLAS to one thread and the calling thread's OpenMP to `n_jobs`, and yield the resolved thread count."""
    thread_count = resolve_thread_count(n_jobs)
    with single_blas_thread.apply_temporarily(), limit_openmp_threads(thread_count):
        yield thread_count


def limit_openmp_threads(max_threads: int) -> Any:
    """Limit OpenMP on the calling thread, and return a context manager that restores it. A lower limit is kept."""
    libraries = _find_libraries("openmp", len(sys.modules))
    return libraries.limit(limits=min([max_threads, *(library["num_threads"] for library in libraries.info())]))


@lru_cache(maxsize=2)
def _find_libraries(user_api: str, module_count: int) -> Any:
    """Return a controller for the loaded libraries of `user_api`.

    The search takes milliseconds and only an import can load a library, so `module_count` serves as the cache key.
    """
    return ThreadpoolController().select(user_api=user_api)


def _limit_blas_threads() -> Callable[[], None]:
    """Limit BLAS to one thread, and return a function, callable from any thread, that restores the previous limit."""
    libraries = _find_libraries("blas", len(sys.modules))
    limiter = libraries.limit(limits=1)
    _exit_limiter(libraries.limit())  # This leaves the limit at 1, and lets other threads change it.
    return partial(_exit_limiter, limiter)


def _exit_limiter(limiter: Any) -> None:
    """Restore the limits that `limiter` replaced.

    threadpoolctl lets no other thread set OpenBLAS's limit until the thread that set it has exited a `with` block.
    """
    with limiter:
        pass


single_blas_thread = ProcessSetting(_limit_blas_threads)
