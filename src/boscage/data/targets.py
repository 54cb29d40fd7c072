"""Validate and encode the per-row arguments of `fit`: labels, numeric targets, offsets, weights, groups and times.

scikit-learn's estimator checks match some phrases of the error messages.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from boscage.data.columns import NUMERIC_KINDS, Column
from boscage.data.frames import FrameAdapter, as_array, open_frame, open_series
from boscage.data.schema_merging import merge_classes, merge_columns
from boscage.data.values import (
    FactorizedValues,
    NumericValues,
    UnreadableColumnError,
    read_array,
    to_numeric_category,
    to_text_category,
)
from boscage.parallel.collective import allgather_values, allreduce_max, is_distributed
from boscage.utils.warnings import warn_caller

# The total fits in a float32, and the weighted sum of squared targets in a float64.
MAX_TOTAL_WEIGHT = 1e30
_MIN_LARGEST_WEIGHT = 1e-250  # for smaller weights, the fixed-point scale would overflow a float64


def encode_labels(y: Any, n_rows: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Return the sorted classes of `y`, in their input type, and each row's class index.

    In a distributed fit, the classes are those of all workers.
    """
    labels, codes, dtype = _factorize_labels(y, n_rows)
    classes = np.array(sorted(set(labels) - {None}), dtype=dtype)
    if is_distributed():
        classes = merge_classes(allgather_values(classes))
    return classes, _compute_class_indices(classes.tolist(), labels, codes)


def encode_known_labels(y: Any, classes: NDArray[Any], n_rows: int) -> NDArray[np.int32]:
    """Return each row's index in the fitted `classes`. Raises ValueError for any other label."""
    labels, codes, _ = _factorize_labels(y, n_rows)
    known_labels = classes.tolist()
    if unknown_labels := set(labels) - {None, *known_labels}:
        raise ValueError(
            f"y holds the label {min(unknown_labels)!r}, which does not occur in the training rows. "
            "Drop its rows, or include it in training."
        )
    return _compute_class_indices(known_labels, labels, codes)


def validate_numeric_target(y: Any, n_rows: int, name: str = "y", multi_output: bool = False) -> NDArray[np.float64]:
    """Return `y` as a new C-contiguous array of finite numbers. `name` identifies the argument in error messages.

    The shape is (n_rows,), or (n_rows, n_outputs) for a 2-D `y` with `multi_output`.
    """
    frame, is_2d = _open_row_argument(y, n_rows, name, multi_output)
    target = np.empty((n_rows, len(frame.columns)))
    for index, column in enumerate(frame.columns):
        with _prefix_column_errors(name):
            numeric = _read_numeric_values(frame, column)
        if numeric.kind not in NUMERIC_KINDS:
            raise ValueError(f"{name} holds dates or durations. Convert them to numbers, such as days.")
        target[:, index] = numeric.array
    if not np.isfinite(target).all():
        row, index = np.argwhere(~np.isfinite(target))[0]
        description = "NaN, a missing value," if np.isnan(target[row, index]) else "infinity"
        raise ValueError(
            f"Input {name} contains {description} in row {row}. Drop such rows, or give them a finite value."
        )
    return target if is_2d and multi_output else target.reshape(n_rows)


def validate_sample_weight(sample_weight: Any, n_rows: int) -> NDArray[np.float64] | None:
    """Return a new array of finite, non-negative weights with a positive total, or None. A scalar is broadcast."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = validate_numeric_target(sample_weight, n_rows, "sample_weight")
    if weights.min(initial=0) < 0:
        row = weights.argmin()
        raise ValueError(f"sample_weight is negative ({weights[row]:g}) in row {row}. Use 0 to exclude a row.")
    max_weight = allreduce_max(weights.max(initial=0))
    if max_weight == 0:
        raise ValueError("Every sample_weight is zero. Give at least one row a positive weight.")
    if max_weight < _MIN_LARGEST_WEIGHT:
        raise ValueError(
            f"Every sample_weight is below {_MIN_LARGEST_WEIGHT:g}; the maximum is {max_weight:g}. "
            "Multiply the weights by a constant."
        )
    if max_weight > MAX_TOTAL_WEIGHT or weights.sum() > MAX_TOTAL_WEIGHT:  # the first test keeps the sum finite
        raise ValueError(f"sample_weight sums to more than {MAX_TOTAL_WEIGHT:g}. Divide the weights by a constant.")
    return weights


def encode_groups(groups: Any, n_rows: int) -> NDArray[np.int32]:
    """Return each row's index among the sorted group labels, which are strings, numbers or dates."""
    frame, _ = _open_row_argument(groups, n_rows, "groups")
    with _prefix_column_errors("groups"):
        values = frame.read_values(frame.columns[0], True)
        if isinstance(values, FactorizedValues) and values.get_kinds() & {"datetime", "duration"}:
            values = values.to_numeric()
        if isinstance(values, NumericValues):
            values = read_array(values.array, factorize=True)
        column, codes = Column.infer_and_encode(None, values, categorical=True)
        if is_distributed():
            codes = merge_columns(allgather_values(column), "groups").encode(values)
    _reject_missing(np.isnan(codes), "groups")
    return codes.astype(np.int32)


def validate_times(times: Any, n_rows: int) -> NDArray[np.float64]:
    """Convert dates or numbers to floats, preserving their order. Strings may not sort by time, and are rejected."""
    frame, _ = _open_row_argument(times, n_rows, "times")
    with _prefix_column_errors("times"):
        numeric_times = _read_numeric_values(frame, frame.columns[0]).array.astype(np.float64)
    _reject_missing(np.isnan(numeric_times), "times")
    return numeric_times


def _open_row_argument(data: Any, n_rows: int, name: str, multi_output: bool = False) -> tuple[FrameAdapter, bool]:
    """Check the shape of the argument called `name`, and return its adapter and whether it is 2-D."""
    if data is None:
        raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None.")
    if scipy.sparse.issparse(data):
        raise ValueError(f"{name} cannot be sparse. Convert it with toarray().")
    series = open_series(data)
    frame = series or open_frame(data)
    is_2d = series is None
    if frame is None:
        array = as_array(data, name)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} should be a 1d array with a value for each row, but has shape {array.shape}.")
        is_2d = array.ndim == 2
        frame = FrameAdapter(None, array.T if is_2d else [array], len(array), read_array)
    n_columns = len(frame.columns)
    if n_columns == 0 or (n_columns > 1 and not multi_output):
        raise ValueError(f"{name} should be a 1d array, but has {n_columns} columns. Pass one of them.")
    if frame.n_rows != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows, {name} {frame.n_rows}."
        )
    if is_2d and not multi_output and name == "y":
        from sklearn.exceptions import DataConversionWarning  # importing scikit-learn takes about a second

        message = "A column-vector y was passed when a 1d array was expected. Pass the column itself, or y.ravel()."
        warn_caller(message, DataConversionWarning)
    return frame, is_2d


def _read_numeric_values(frame: FrameAdapter, column: Any) -> NumericValues:
    values = frame.read_values(column, False)
    return values.to_numeric() if isinstance(values, FactorizedValues) else values


def _factorize_labels(y: Any, n_rows: int) -> tuple[list[Any], NDArray[np.integer], Any]:
    """Return the labels of `y` as Python scalars, each row's index among them, and the dtype for `classes_`.

    The labels may include None, which no row references. A dtype of None lets NumPy infer it.
    """
    frame, _ = _open_row_argument(y, n_rows, "y")
    column = frame.columns[0]
    with _prefix_column_errors("Unknown label type: y"):
        values = frame.read_values(column, True)
    if isinstance(values, NumericValues) or not (
        values.is_declared_categorical or values.get_kinds() <= NUMERIC_KINDS or values.get_kinds() == {"category"}
    ):
        raise ValueError("Unknown label type: y must hold either strings, or integers or booleans. Convert it.")
    if None in values.unique_values:
        _reject_missing(np.array([label is None for label in values.unique_values])[values.codes], "y")

    input_dtype = getattr(column, "dtype", None)
    preserves_dtype = isinstance(input_dtype, np.dtype) and input_dtype.kind in "biufU"
    if not values.get_kinds() <= NUMERIC_KINDS:
        labels = [None if label is None else to_text_category(label) for label in values.unique_values]
        return labels, values.codes, input_dtype if preserves_dtype else object
    for label in values.unique_values:
        if label is not None and isinstance(to_numeric_category(label), float):
            raise ValueError(
                f"Unknown label type: continuous. y holds {label}, but classes must be strings, booleans or integers. "
                "Use a regressor, or convert y to strings."
            )
    return values.unique_values, values.codes, input_dtype if preserves_dtype else None


def _compute_class_indices(classes: list[Any], labels: list[Any], codes: NDArray[np.integer]) -> NDArray[np.int32]:
    """Return the index in `classes` of `labels[code]` for each of `codes`."""
    index_by_label = {None: -1} | {label: index for index, label in enumerate(classes)}
    return np.array([index_by_label[label] for label in labels], dtype=np.int32).take(codes)


def _reject_missing(is_missing: NDArray[np.bool_], name: str) -> None:
    if is_missing.any():
        raise ValueError(f"Input {name} contains NaN, a missing value, in row {is_missing.argmax()}. Drop such rows.")


@contextmanager
def _prefix_column_errors(prefix: str) -> Iterator[None]:
    """Convert an UnreadableColumnError to a ValueError whose message starts with `prefix`."""
    try:
        yield
    except UnreadableColumnError as error:
        raise ValueError(f"{prefix} {error}") from None
