"""Callbacks that observe or stop a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Round:
    """The argument of a callback, after each round. If the callback returns True, the fit stops."""

    number: int  # from 1
    most: int  # the maximum number of rounds
    validation_loss: float | None
    is_refit: bool = False  # a refit follows early stopping, counts from 1 again, and has no validation loss


Callback = Callable[[Round], Any]


def validate_callbacks(callbacks: Any) -> None:
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise ValueError(f"callbacks must be a list of functions; got {callbacks!r}.")
    if any(type(callback).__module__.startswith("lightgbm.") for callback in callbacks):
        raise ValueError(
            "LightGBM's callbacks are not supported. An eval_set alone enables early stopping, after n_iter_no_change "
            "rounds without improvement, and verbose=True shows the progress."
        )


def is_stop_request(results: Sequence[Any]) -> bool:
    """Return whether any of the callbacks' `results` is True."""
    return any(result is True or result is np.True_ for result in results)
