"""Access by column name to the rows that are queued: their values, digests and IDs."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from boscage.data.columns import NUMERIC_KINDS
from boscage.data.frames import FrameAdapter, as_array, open_series
from boscage.data.indexing import IndexArray, select_subset
from boscage.data.records import JsonScalar, to_json_scalars
from boscage.data.schema import open_table
from boscage.data.values import ColumnValues, FactorizedValues, read_array, to_text_category
from boscage.review.cases import normalize_identifier

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class NamedTable:
    """A data frame or dense array whose columns have unique names.

    Unnamed columns get `default_names` if its length matches, and otherwise `column 1`, `column 2` and so on.
    """

    def __init__(self, X: Any, default_names: Sequence[str] | None = None) -> None:
        source = open_table(X)
        if scipy.sparse.issparse(source):
            raise ValueError(
                "X must be a data frame or a dense array, so that reviewers can read it; got a sparse matrix."
            )
        if isinstance(source, FrameAdapter):
            self._X = X
            self._frame = source
        else:
            self._X = source
            self._frame = FrameAdapter(None, source.T, len(source), read_array)
        column_count = len(self._frame.columns)
        if not default_names or len(default_names) != column_count:
            default_names = [f"column {number}" for number in range(1, column_count + 1)]
        self.column_names = list(self._frame.names or default_names)
        self._column_indices = {name: index for index, name in enumerate(self.column_names)}
        if len(self._column_indices) < len(self.column_names):
            duplicate = next(name for index, name in enumerate(self.column_names) if self._column_indices[name] > index)
            raise ValueError(f"X has several columns named {duplicate!r}. Give each column a unique name.")

    def __len__(self) -> int:
        return self._frame.n_rows

    def select_subset(self, row_indices: IndexArray | None, column_names: Sequence[str]) -> Any:
        """Return the rows at `row_indices` (None for all) and the named columns, in the container type of `X`."""
        if column_names == self.column_names:
            return select_subset(self._X, row_indices, None)
        return select_subset(self._X, row_indices, np.array([self._get_column_index(name) for name in column_names]))

    def read_json_values(self, column_name: str) -> list[JsonScalar]:
        return to_json_scalars(self._read_column(column_name, factorize=True))

    def compute_row_digests(self, column_names: Sequence[str]) -> NDArray[np.int64]:
        """Hash the named columns of each row, independently of the column order and of the data frame library.

        Queue files store these digests, so the algorithm must never change.
        """
        digests = np.zeros(len(self), dtype=np.uint64)
        for name in sorted(column_names):
            digests = (digests ^ _encode_column_bits(self._read_column(name, factorize=False))) * _HASH_MULTIPLIER
            digests ^= digests >> np.uint64(32)
        return digests.view(np.int64)

    def resolve_row_ids(self, ids: Any, digests: NDArray[np.int64]) -> list[str]:
        """Return the normalized ID of each row. `ids` is a column name, a sequence or None.

        For None, an ID combines a hash of all the batch's `digests` with the 1-based row number.
        """
        if ids is None:
            batch_hash = hashlib.blake2b(digests.astype("<i8").tobytes(), digest_size=5).hexdigest()
            return [f"batch-{batch_hash}-{number}" for number in range(1, len(self) + 1)]
        if isinstance(ids, str):
            values = self.read_json_values(ids)
        elif series := open_series(ids):
            values = to_json_scalars(series.read_values(series.columns[0], True))
        else:
            values = to_json_scalars(read_array(as_array(ids, "ids").ravel(), factorize=True))
        if len(values) != len(self):
            raise ValueError(f"ids must have one ID per row of X; got {len(values):,} IDs for {len(self):,} rows.")
        if None in values:
            raise ValueError(f"Row {values.index(None) + 1:,} of the data has no ID. Give every row an ID.")
        return [normalize_identifier(value, "An ID") for value in values]

    def _get_column_index(self, column_name: str) -> int:
        if column_name not in self._column_indices:
            raise ValueError(f"X has no column named {column_name!r}. Check the spelling and the letter case.")
        return self._column_indices[column_name]

    def _read_column(self, column_name: str, factorize: bool) -> ColumnValues:
        return self._frame.read_values(self._frame.columns[self._get_column_index(column_name)], factorize)


def hash_column_names(column_names: Sequence[str]) -> str:
    """Return a hash of the set of columns. Two row digests are comparable only if these hashes are equal."""
    return hashlib.blake2b(json.dumps(sorted(column_names)).encode(), digest_size=8).hexdigest()


def _encode_column_bits(values: ColumnValues) -> NDArray[np.uint64]:
    """Return 64 bits for each value. A text value is represented by its CRC-32."""
    if isinstance(values, FactorizedValues):
        kinds = values.get_kinds()
        is_numeric = kinds <= NUMERIC_KINDS or kinds in ({"datetime"}, {"duration"})
        if not is_numeric:
            checksums = [
                np.nan if category is None else zlib.crc32(to_text_category(category).encode())
                for category in values.unique_values
            ]
            return _encode_float_bits(np.array(checksums, dtype=np.float64)[values.codes])
        values = values.to_numeric()
    return _encode_float_bits(values.array)


def _encode_float_bits(array: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the float64 bit patterns of `array`, with one pattern for both zeros and one for every NaN."""
    floats = array.astype(np.float64) + 0.0  # converts -0.0 to 0.0
    return np.where(np.isnan(floats), ~np.uint64(0), floats.view(np.uint64))
