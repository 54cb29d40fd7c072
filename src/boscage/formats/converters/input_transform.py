"""The source library's input rules that a converted model's trees cannot express. `intermediate` defines the terms.

For most models no rule applies, and the trees read the encoded table directly. Otherwise `InputTransform` copies and
rewrites the columns that the trees split on, one chunk of rows at a time. `SparseMissingTransform` is the alternative
that keeps most sparse inputs of XGBoost models sparse.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, get_args

import narwhals
import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray

from boscage.data.frames import extract_single_row
from boscage.data.schema import EncodedTable, Schema
from boscage.data.table import DenseTable, SparseTable, Table
from boscage.formats.converters.intermediate import Library
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.jit.structs import Bools, Floats, Ints
from boscage.trees.model import TreeEnsemble

_MAX_CHUNK_ELEMENTS = 2**20
# Added to a float32 ordinal for the splits that send missing values left (index 0) and right (index 1).
_ORDINAL_SHIFTS = np.array([2.0**31, -(2.0**31)])


@register_serializable("Recoding")
@dataclass(frozen=True, eq=False, kw_only=True)
class InputTransform(SerializedFieldsMixin):
    """The rules by which `library` reads column names, category codes, missing values and absent sparse entries."""

    library: Library
    code_maps: dict[int, Ints]  # library code to Boscage code, for each column in which an array holds codes
    code_bounds: dict[int, Floats]
    missing_range: Floats  # the minimum and the maximum
    has_missing_range: Bools  # per column
    has_raw_codes: Bools  # per column: whether it is numeric and the trees test sets of its integer values

    _serialized_fields: ClassVar[dict[str, str]] = {
        "library": "library",
        "codes": "code_maps",
        "bounds": "code_bounds",
        "gap": "missing_range",
        "has_gap": "has_missing_range",
        "holds_codes": "has_raw_codes",
    }

    def encode(self, schema: Schema, X: Any, estimator_name: str) -> Table:
        """Encode `X` like `Schema.encode`, but interpret arrays and column names as the library does."""
        matrix = _to_numeric_matrix(X) if self.code_maps or self.library == "LightGBM" else None
        if matrix is not None:
            X = matrix.astype(np.float32) if matrix.dtype.kind != "f" and self.library == "LightGBM" else matrix
            if self.code_maps:
                schema.match_columns(None, X.shape[1], estimator_name)
                return DenseTable.from_columns([self._map_codes(values, column) for column, values in enumerate(X.T)])
        try:
            return schema.encode(X, estimator_name)
        except ValueError:
            renamed = self.rename_columns(schema, X)
            if renamed is X:
                raise
        return schema.encode(renamed, estimator_name)

    def rename_columns(self, schema: Schema, X: Any) -> Any:
        """Replace spaces by underscores in the names that LightGBM stored that way. Return `X` if there is none."""
        input_names = X if isinstance(X, dict) else getattr(X, "column_names", None) or getattr(X, "columns", ())
        schema_names = set(schema.names or ()) if self.library == "LightGBM" else set()
        new_names = {
            name: stored_name
            for name in input_names
            if name not in schema_names and (stored_name := str(name).replace(" ", "_")) in schema_names
        }
        if not new_names:
            return X
        if isinstance(X, dict):
            return {new_names.get(name, name): value for name, value in X.items()}
        if is_pandas_dataframe(X):
            return X.rename(columns=new_names)
        return narwhals.from_native(X).rename(new_names).to_native()

    def encode_row(self, schema: Schema, X: Any) -> NDArray[Any] | list[float] | None:
        """Encode a single row like `Schema.encode_row`. Return None for input that needs the rules of `encode`."""
        if isinstance(X, list | tuple | np.ndarray) and (self.code_maps or self.library == "LightGBM"):
            matrix = X if isinstance(X, np.ndarray) else _to_numeric_matrix(X[:1])
            if matrix is not None and matrix.dtype.kind in ("iuf" if self.code_maps else "iu"):
                return None
        row = schema.encode_row(X)
        if row is not None or self.library != "LightGBM":
            return row
        names, values = extract_single_row(X) or (None, ())
        if not names:
            return None
        renamed = {str(name).replace(" ", "_"): value for name, value in zip(names, values, strict=True)}
        return schema.encode_row(renamed) if len(renamed) == len(names) else None

    def applies_to(self, X: Any) -> bool:
        """Return whether `X`, a user's input or its encoded table, must be transformed before the trees read it."""
        return self.modifies_values or (self.library == "XGBoost" and is_sparse(X))

    def transform_chunks(self, table: Table, columns: Ints) -> Iterator[DenseTable]:
        """Yield the result of `transform_table` for consecutive chunks of rows."""
        chunk_rows = _MAX_CHUNK_ELEMENTS // (len(columns) if is_sparse(table) else table.n_columns) + 1
        for start in range(0, table.n_rows, chunk_rows):
            stop = min(start + chunk_rows, table.n_rows)
            yield self.transform_table(table, columns, None if table.n_rows <= chunk_rows else np.arange(start, stop))

    def transform_table(self, table: Table, columns: Ints, rows: Ints | None = None) -> DenseTable:
        """Return a transformed dense copy of the selected `columns` and `rows` of `table`."""
        if isinstance(table, SparseTable):
            entries = table.select_subset(rows, columns).matrix.tocoo()
            values = np.full(entries.shape[::-1], np.nan if self.library == "XGBoost" else 0.0)
            values[entries.col, entries.row] = entries.data
        else:
            values = table.gather_values(rows, slice(None))
            if len(columns) != len(values):
                values = values[columns]
        return DenseTable.from_matrix(self.transform_values(values, columns).T)

    def transform_values(self, values: NDArray[Any], columns: Ints) -> NDArray[Any]:
        """Apply the missing range and round the raw codes, in place. `values` has shape `(len(columns), n_rows)`."""
        has_missing_range = self.has_missing_range[columns]
        if has_missing_range.any():
            np.putmask(values, _is_in_range(values, self.missing_range) & has_missing_range[:, None], np.nan)
        has_raw_codes = self.has_raw_codes[columns]
        if has_raw_codes.any():
            values[has_raw_codes] = self._round_to_codes(values[has_raw_codes])
        return values

    @cached_property
    def modifies_values(self) -> bool:
        """Whether `transform_values` applies a rule to any column."""
        return bool(self.has_missing_range.any() or self.has_raw_codes.any())

    def _round_to_codes(self, values: NDArray[Any]) -> NDArray[Any]:
        """Round as the library does: -0.5 is code 0 in LightGBM, and is not a valid code in XGBoost."""
        if self.library == "LightGBM":
            return np.trunc(values)
        with np.errstate(over="ignore"):
            return np.floor(values.astype(np.float32))

    def _map_codes(self, values: NDArray[Any], column: int) -> NDArray[Any]:
        """Return Boscage's codes for the library's codes in `values`, or `values` if `column` is not categorical."""
        if column not in self.code_maps:
            return values
        code_map = self.code_maps[column]
        unseen_code = len(code_map)
        if column in self.code_bounds:  # `unseen_code + 1` represents the numbers below all codes
            codes = np.append(unseen_code + 1, code_map).take(self.code_bounds[column].searchsorted(values))
        else:
            library_codes = self._round_to_codes(values)
            is_valid = (library_codes >= 0) & (library_codes < unseen_code)
            indices = np.where(is_valid, library_codes, unseen_code).astype(np.intp)
            codes = np.append(code_map, unseen_code).take(indices)
        is_missing = np.isnan(values)
        if self.library == "XGBoost":
            is_missing |= _is_in_range(values, self.missing_range)
        return np.where(is_missing, np.nan, codes)

    def is_valid_for(self, schema: Schema) -> bool:
        """Return whether the fields, which may come from an untrusted file, are consistent with `schema`."""
        are_masks_valid = all(
            mask.dtype == bool and mask.shape == (len(schema.columns),) and not mask[schema.categorical_mask].any()
            for mask in (self.has_missing_range, self.has_raw_codes)
        )
        are_code_maps_valid = all(
            code_map.dtype == np.int64
            and np.array_equal(np.sort(code_map), np.arange(len(schema.columns[column].categories)))
            for column, code_map in self.code_maps.items()
        )
        are_bounds_valid = all(
            column in self.code_maps and bounds.dtype == np.float64 and bounds.shape == self.code_maps[column].shape
            for column, bounds in self.code_bounds.items()
        )
        is_range_valid = self.missing_range.dtype == np.float64 and self.missing_range.shape == (2,)
        is_library_valid = self.library in get_args(Library)
        return is_library_valid and are_masks_valid and are_code_maps_valid and are_bounds_valid and is_range_valid


class SparseMissingTransform:
    """An emulation of XGBoost's rule that absent sparse entries are missing, for a predictor that reads them as 0.

    Each column becomes two features, both of which hold an integer that increases with the entry's float32 value. The
    first is always positive, so an absent entry goes left; it is used by the splits that send missing values left. The
    second is always negative, and is used by the other splits.

    The original trees must have no categorical splits. The attribute `trees` holds the equivalent trees that read the
    output of `transform_table`.
    """

    def __init__(self, trees: TreeEnsemble, missing_range: Floats) -> None:
        splits = trees.splits.copy()
        columns = trees.splits["feature"]
        missing_sides = 1 - trees.missing_left  # 0 for left, 1 for right
        used_features, splits["feature"] = np.unique(2 * columns + missing_sides, return_inverse=True)
        ordinals = _compute_float32_ordinals(trees.cuts[trees.cut_starts[columns] + splits["test"]])
        thresholds = ordinals + _ORDINAL_SHIFTS[missing_sides]
        unique_tests, test_indices = np.unique(
            np.column_stack([splits["feature"], thresholds]), axis=0, return_inverse=True
        )
        threshold_offsets = np.searchsorted(unique_tests[:, 0], np.arange(len(used_features) + 1))
        splits["test"] = test_indices.ravel() - threshold_offsets[splits["feature"]]
        self.trees = replace(
            trees,
            categorical=np.zeros(len(used_features), bool),
            cut_starts=threshold_offsets,
            cuts=unique_tests[:, 1],
            splits=splits,
        )
        self._missing_range = missing_range
        # The new feature for each column and missing side, or -1 if no split uses it.
        self._feature_indices = np.full((trees.n_features, 2), -1, np.int32)
        self._feature_indices.flat[used_features] = np.arange(len(used_features))

    def transform_table(self, table: SparseTable) -> SparseTable:
        """Return the features that `self.trees` reads."""
        matrix = table.matrix
        features = self._feature_indices.take(matrix.indices, axis=0).ravel()
        kept_indices = np.flatnonzero(features >= 0)  # each is `2 * entry_index + missing_side`
        values = matrix.data.take(kept_indices >> 1)
        data = _compute_float32_ordinals(values) + _ORDINAL_SHIFTS.take(kept_indices & 1)
        data[np.isnan(values) | _is_in_range(values, self._missing_range)] = np.nan
        row_offsets = np.searchsorted(kept_indices, 2 * matrix.indptr.astype(np.int64))
        shape = table.n_rows, self.trees.n_features
        return SparseTable(scipy.sparse.csr_array((data, features.take(kept_indices), row_offsets), shape=shape))


def _compute_float32_ordinals(values: Floats) -> NDArray[Any]:
    """Return the signed distance of each value from 0, counted in representable float32 numbers."""
    with np.errstate(over="ignore"):
        return np.copysign(np.abs(values.astype(np.float32)).view(np.int32), values)


def _is_in_range(values: NDArray[Any], closed_range: Floats) -> Bools:
    return (values >= closed_range[0]) & (values <= closed_range[1])


def _to_numeric_matrix(X: Any) -> NDArray[Any] | None:
    """Return `X` as a 2-D numeric `ndarray`, or None if it is not one.

    Nested sequences, `np.matrix`, memory-mapped arrays and masked arrays are accepted. Masked values become NaN.
    """
    if isinstance(X, np.ndarray | list | tuple):
        with suppress(ValueError):
            matrix = np.asarray(X)
            if matrix.ndim == 2 and matrix.dtype.kind in "iuf":
                return np.where(X.mask, np.nan, matrix) if isinstance(X, np.ma.MaskedArray) else matrix
    return None


def is_sparse(X: Any) -> bool:
    """Return whether `X`, a user's input or its encoded table, is sparse."""
    if type(X) is np.ndarray:
        return False
    return isinstance(X.table if isinstance(X, EncodedTable) else X, SparseTable) or scipy.sparse.issparse(X)
