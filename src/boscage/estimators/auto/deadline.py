"""Enforce the `time_limit` of an automatic ensemble's fit.

Some steps cannot be interrupted: kernel compilation, binning and a solver's run. The search therefore runs on a
background thread and publishes a usable result whenever it has a better one. It schedules its work to finish in time.
If it overruns, the caller returns the last published result, and the search is cancelled at its next time check.
"""

import contextvars
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_POLL_INTERVAL_SECONDS = 0.25  # Windows delivers Ctrl-C only between waits


class FitCancelledError(Exception):
    """Raised in the background thread when the caller no longer waits for its result."""


class Deadline:
    """A time limit in seconds, of which `elapsed_seconds` have passed at construction. None means no limit."""

    def __init__(self, time_limit: float | None, elapsed_seconds: float = 0.0) -> None:
        self.time_limit = math.inf if time_limit is None else float(time_limit)
        self._start_time = time.perf_counter() - elapsed_seconds
        self._is_cancelled = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the elapsed time, because `perf_counter` has a different origin on another machine."""
        return Deadline, (self.time_limit, time.perf_counter() - self._start_time)

    @property
    def is_limited(self) -> bool:
        return self.time_limit < math.inf

    def poll_elapsed_seconds(self) -> float:
        """Return the elapsed time, or raise `FitCancelledError`. This is the cancellation point, so call it often."""
        if self._is_cancelled:
            raise FitCancelledError
        return time.perf_counter() - self._start_time

    def run_with_timeout(self, function: Callable[[Callable[[Any], None]], None]) -> Any:
        """Call `function(publish_result)` on a thread, and return the last result published in time, or None.

        An exception that `function` raises within the limit propagates to the caller.
        """
        latest_result: Any = None
        completion: Future[None] = Future()

        def publish_result(result: Any) -> None:
            nonlocal latest_result
            latest_result = result

        def run_function() -> None:
            try:
                function(publish_result)
                completion.set_result(None)
            except BaseException as error:
                completion.set_exception(error)

        # Not a daemon: Python may crash if it exits during compilation, and the next process needs the cached kernels.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[run_function], name="boscage-auto")
        try:
            thread.start()
            while not completion.done():
                remaining_seconds = self.time_limit - self.poll_elapsed_seconds()
                if remaining_seconds <= 0:
                    break
                wait([completion], min(remaining_seconds, _POLL_INTERVAL_SECONDS))
            if completion.done():
                completion.result()
            return latest_result
        finally:
            self._is_cancelled = True
