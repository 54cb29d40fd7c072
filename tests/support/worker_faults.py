"""Estimators whose `fit` fails on a Dask worker. Worker processes import them from here."""

import contextlib
import os
import signal
import threading

from sklearn.linear_model import Ridge


class WorkerKillingRidge(Ridge):
    """Kill the worker process in the one fit that succeeds in deleting the file `trigger_path`."""

    def __init__(self, trigger_path=None):
        super().__init__()
        self.trigger_path = trigger_path

    def fit(self, X, y):
        with contextlib.suppress(FileNotFoundError):
            self.trigger_path.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(X, y)


class PanicError(BaseException):
    """An error that is not an `Exception`, like a panic in Polars."""


class PanickingRidge(Ridge):
    """Raise PanicError in `fit`, with an unpicklable argument unless `is_picklable`."""

    def __init__(self, is_picklable=True):
        super().__init__()
        self.is_picklable = is_picklable

    def fit(self, X, y):
        raise PanicError("out of bounds", None if self.is_picklable else threading.Lock())
