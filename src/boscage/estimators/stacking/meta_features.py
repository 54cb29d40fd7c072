"""Build the meta-features of a stack: the members' outputs, followed by any columns of `X` that are passed through.

The *type* of an output is "probabilities", "scores" (a decision function), "labels" (class indices) or "numbers"
(regression). These strings are stored in model files. Binary probabilities have a column only for the second class.
"""

from collections.abc import Sequence
from typing import Any

import narwhals
import numpy as np
import scipy.sparse

from boscage.data.columns import NUMERIC_KINDS
from boscage.data.indexing import select_subset
from boscage.data.schema import Schema
from boscage.data.table import DenseTable
from boscage.estimators.meta.members import get_estimator_tags
from boscage.estimators.meta.outputs import RESPONSE_METHODS, select_response_method
from boscage.jit.structs import Floats, Floats2D

OUTPUT_TYPES = ("probabilities", "scores", "labels", "numbers")  # the first three parallel RESPONSE_METHODS


def resolve_stack_method(member: Any, name: str, stack_method: str) -> str:
    """Return the name of the member's method that `stack_method` selects."""
    method = select_response_method(member) if stack_method == "auto" else stack_method
    if not hasattr(member, method):
        raise ValueError(f"Member {name!r} does not implement {method}. Choose another stack_method.")
    return method


def get_output_type(member: Any, method: str, n_classes: int) -> str:
    """Return which of `OUTPUT_TYPES` the member's `method` produces. `n_classes` is 0 for regression."""
    is_regressor = not n_classes or get_estimator_tags(member).estimator_type == "regressor"
    return "numbers" if is_regressor else OUTPUT_TYPES[RESPONSE_METHODS.index(method)]


def convert_to_columns(output: Floats, output_type: str) -> Floats2D:
    """Return a member's `output` as meta-feature columns, without the redundant first of two probabilities."""
    if output.ndim == 1:
        return output[:, None]
    return output[:, 1:] if output_type == "probabilities" and output.shape[1] == 2 else output


def build_column_names(class_name: str, member_names: Sequence[str], column_counts: Sequence[int]) -> list[str]:
    """Return the names of the members' output columns, following scikit-learn's convention."""
    return [
        f"{class_name.lower()}_{name}{column if column_count > 1 else ''}"
        for name, column_count in zip(member_names, column_counts, strict=True)
        for column in range(column_count)
    ]


def append_passthrough_columns(member_columns: Floats2D, names: Sequence[str], X: Any, schema: Schema) -> Any:
    """Return `member_columns` followed by the columns of `X`.

    If `X` is a frame with text, categories or dates, the result is a frame whose first columns are called `names`.
    Otherwise it is a matrix.
    """
    if scipy.sparse.issparse(X):
        return scipy.sparse.hstack([member_columns, X], format="csr")
    if isinstance(X, np.ndarray):
        return np.column_stack([member_columns, X if X.dtype.kind in "biuf" else X.astype(object)])
    if all(column.kind in NUMERIC_KINDS for column in schema.columns):
        table = schema.encode(X)
        assert isinstance(table, DenseTable)
        return np.hstack([member_columns, table.gather_values(None, slice(None)).T])
    frame = narwhals.from_native(X, eager_only=True)
    frame = frame.rename({name: f"x{index}" for index, name in enumerate(frame.columns) if not isinstance(name, str)})
    names = disambiguate_names(names, frame.columns)
    new_columns = (
        narwhals.new_series(name, values, backend=frame.implementation)
        for name, values in zip(names, member_columns.T, strict=True)
    )
    return frame.with_columns(*new_columns)[[*names, *frame.columns]].to_native()


def disambiguate_names(names: Sequence[str], reserved_names: Sequence[str]) -> list[str]:
    """Append primes to all `names` until none is in `reserved_names`. Names can collide when stacks are nested."""
    while not set(names).isdisjoint(reserved_names):
        names = [f"{name}'" for name in names]
    return list(names)


def extract_member_columns(meta_features: Any, column_count: int) -> Floats2D:
    """Return the first `column_count` meta-features, which are the members' outputs, as a dense float64 array."""
    columns: Any
    if isinstance(meta_features, np.ndarray):
        columns = meta_features[:, :column_count]
    else:
        columns = select_subset(meta_features, None, np.arange(column_count))
    return np.asarray(columns.toarray() if scipy.sparse.issparse(columns) else columns, np.float64)
