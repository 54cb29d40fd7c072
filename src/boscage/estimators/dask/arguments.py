"""Separate the arguments that have one value per row from the others, without importing Dask."""

from typing import Any

import numpy as np

_ROW_ARGUMENT_NAMES = ("y", "sample_weight", "groups", "times", "offset", "exposure")


def is_dask_collection(value: Any) -> bool:
    return type(value).__module__.startswith("dask.")


def split_row_arguments(arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the row arguments, which must be partitioned like `X`, and the arguments that all partitions share."""
    row_arguments = {name: value for name, value in arguments.items() if _is_row_argument(name, value)}
    return row_arguments, {name: value for name, value in arguments.items() if name not in row_arguments}


def _is_row_argument(name: str, value: Any) -> bool:
    """Accept any Dask collection, and a non-scalar under a known name, which may have a prefix such as `member__`."""
    if is_dask_collection(value):
        return True
    return name.rpartition("__")[2] in _ROW_ARGUMENT_NAMES and value is not None and not np.isscalar(value)
