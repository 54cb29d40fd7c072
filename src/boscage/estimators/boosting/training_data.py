"""The training rows and the evaluation set of a booster, and the arguments of `fit` that they come from."""

from typing import Any, NamedTuple

import numpy as np

from boscage.data.labels import LabelData
from boscage.data.schema import Schema
from boscage.data.table import Table
from boscage.data.targets import validate_numeric_target, validate_sample_weight
from boscage.jit.structs import Floats
from boscage.objectives.links import LOG_LINK, Link
from boscage.parallel.collective import allreduce_sum


class TrainingData(NamedTuple):
    table: Table
    labels: LabelData
    is_internal: bool = False  # an evaluation set that an ensemble split off its own rows


def unpack_eval_set(eval_set: Any) -> tuple[Any, Any, Any]:
    """Return X, y, and the weights or None."""
    match eval_set:
        case [(X, y, *weights)] | (X, y, *weights) if len(weights) <= 1 and not isinstance(X, tuple):
            return X, y, weights[0] if weights else None
    raise ValueError("eval_set must be one (X, y) or (X, y, sample_weight).")


def read_eval_set(eval_set: Any, schema: Schema) -> tuple[Table, Any, Floats | None]:
    """Return the encoded table, the unvalidated y, and the validated weights."""
    X, y, weights = unpack_eval_set(eval_set)
    table = schema.encode(X, "the training table")
    if not allreduce_sum(table.n_rows):
        raise ValueError("The eval_set has no rows.")
    return table, y, validate_sample_weight(weights, table.n_rows)


def read_offsets(offset: Any, exposure: Any, n_rows: int, link: Link) -> Floats | None:
    """Return `offset + log(exposure)`, or None if both are None."""
    offsets = None if offset is None else validate_numeric_target(offset, n_rows, "offset")
    if exposure is None:
        return offsets
    if link != LOG_LINK:
        raise ValueError("exposure needs a loss with a log link: 'poisson', 'gamma' or 'tweedie'.")
    exposures = validate_numeric_target(exposure, n_rows, "exposure")
    if (exposures <= 0).any():
        raise ValueError(f"exposure must be above 0, but row {exposures.argmin()} has {exposures.min():g}.")
    return np.log(exposures) + (0 if offsets is None else offsets)
