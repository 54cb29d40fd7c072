"""Resolve the argument `times` of `fit`: the given times, or those of a date column by which the rows are sorted."""

from typing import Any, NamedTuple

import numpy as np

from boscage.data.schema import EncodedTable
from boscage.data.table import DenseTable
from boscage.data.targets import validate_times
from boscage.jit.structs import Floats
from boscage.parallel.collective import allgather_values, allreduce_max, allreduce_min, get_global_row_indices

# A date column with fewer rows, or with more ties, may be sorted by chance or leave no later rows to validate on.
_MIN_SORTED_ROWS = 50
_MAX_TIED_FRACTION = 0.2


class TimeOrder(NamedTuple):
    """The time of each row, or None if the rows have no order, and the column from which it was inferred, if any."""

    times: Floats | None = None
    column: str | int | None = None


def has_explicit_times(times: Any) -> bool:
    """Return whether `times` holds values. None requests inference, and False disables it."""
    return times is not None and times is not False


def resolve_time_order(times: Any, row_count: int, X: EncodedTable | None) -> TimeOrder:
    """Return the order that `times` gives or, if it is None, that of the first sorted date column of `X`, if any."""
    if has_explicit_times(times):
        values = validate_times(times, row_count)
        is_constant = allreduce_min(values.min(initial=np.inf)) == allreduce_max(values.max(initial=-np.inf))
        return TimeOrder(None if is_constant else values)
    if times is None and X is not None and isinstance(X.table, DenseTable):
        for index, column in enumerate(X.schema.columns):
            if column.kind == "datetime" and _is_sorted_in_time(X.table.get_column(index)):
                return TimeOrder(X.table.get_column(index), index if column.name is None else column.name)
    return TimeOrder()


def _is_sorted_in_time(local_values: Floats) -> bool:
    """Return whether the dates of all workers are complete, in ascending or descending order, and varied enough."""
    if allreduce_max(not _is_monotonic(local_values)):
        return False
    values, row_indices = map(
        np.concatenate, zip(*allgather_values((local_values, get_global_row_indices())), strict=True)
    )
    if len(row_indices):
        values = values[row_indices.argsort()]
    if len(values) < _MIN_SORTED_ROWS or not _is_monotonic(values):
        return False
    lag = int(_MAX_TIED_FRACTION * len(values))
    return bool((values[lag:] != values[:-lag]).all())


def _is_monotonic(values: Floats) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())
