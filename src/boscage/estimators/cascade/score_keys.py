"""Encode scores as integer keys that rarely tie, so that every comparison with a threshold is exact.

A *score key* is the float64 bit pattern of a score in [0, 1], rounded to float32 precision, with a hash of the row's
values in the 29 low bits that the rounding frees. Rounding absorbs the last bits, in which a library's prediction may
vary with the batch. The hash orders rows of equal score and depends only on the row, so identical rows have the same
key and the same decision.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.schema import Column, Schema
from boscage.data.table import DenseTable
from boscage.jit.decorators import kernel
from boscage.jit.structs import Floats, Indices, Indices2D, Ints
from boscage.numerics.rng import derive_seed

HASH_MASK = 2**29 - 1
UNSCORED_KEY = np.iinfo(np.int64).max  # the key of NaN, which no threshold clears
_KEY_OF_ONE = int(np.float64(1).view(np.int64))
CLEAR_ALL_KEY = _KEY_OF_ONE + HASH_MASK + 1  # the lowest threshold that clears every scored row
_CANONICAL_NAN_BITS = np.uint32(0x7FC00000)
_HASH_CHUNK_ELEMENTS = 2**20


def convert_scores_to_keys(scores: Floats) -> Ints:
    """Return the keys of `scores` with all hash bits zero, and `UNSCORED_KEY` for NaN."""
    keys = scores.view(np.int64) + (HASH_MASK // 2 + 1)
    keys &= ~HASH_MASK
    keys[np.isnan(scores)] = UNSCORED_KEY
    return keys


def convert_keys_to_scores(keys: Any) -> Floats:
    """Return the rounded score of each key. A key above that of 1 gives 1."""
    return np.minimum(np.asarray(keys, np.int64) & ~HASH_MASK, _KEY_OF_ONE).view(np.float64)


def build_key_matrix(stage_scores: list[Floats], row_hashes: Ints) -> Ints:
    """Return keys of shape (rows, stages).

    A row that a stage cannot score goes to review, so it is `UNSCORED_KEY` for all later stages too.
    """
    keys = np.column_stack([convert_scores_to_keys(scores) | row_hashes for scores in stage_scores])
    keys[np.logical_or.accumulate(keys == UNSCORED_KEY, axis=1)] = UNSCORED_KEY
    return keys


def compute_row_hashes(X: Any, was_text_at_fit: Callable[[int], bool], seed: int) -> Ints:
    """Return a 29-bit hash of each row's values. `was_text_at_fit` takes a column index of `X`.

    Values are hashed as float32 and zeros are skipped, so the hash does not depend on the table's storage format. Text
    is hashed by its characters: a fitted schema's codes would distinguish the categories of the calibration rows, but
    give all unseen categories the same hash.
    """
    schema, table = Schema.infer_and_encode(X)
    hashes = np.zeros(table.n_rows, np.int64)
    if not isinstance(table, DenseTable):
        matrix = table.matrix.tocoo()
        rows, columns = matrix.row.astype(np.int64), matrix.col.astype(np.int64)
        _hash_sparse_entries(seed, rows, columns, _to_canonical_bits(matrix.data), hashes)
        return hashes & HASH_MASK
    chunk_columns = _HASH_CHUNK_ELEMENTS // max(table.n_rows, 1) + 1
    for first_column in range(0, table.n_columns, chunk_columns):
        chunk = slice(first_column, first_column + chunk_columns)
        values = table.gather_values(None, chunk)
        for offset, column in enumerate(schema.columns[chunk]):
            if column.categories:
                is_text = was_text_at_fit(first_column + offset) or column.is_text
                values[offset] = _decode_categories(values[offset], column, is_text)
        _hash_dense_columns(seed, first_column, _to_canonical_bits(values), hashes)
    return hashes & HASH_MASK


def _decode_categories(codes: NDArray[np.floating], column: Column, is_text: bool) -> NDArray[np.float32]:
    """Map each code to its category's numeric value or, for text, to 24 bits of its CRC, which float32 holds exactly.

    Only the categories that occur are visited, because a column may have very many.
    """
    unique_codes, inverse_indices = np.unique(codes, return_inverse=True)
    values = [column.categories[int(code)] for code in unique_codes[~np.isnan(unique_codes)].tolist()]
    if is_text:
        values = [zlib.crc32(str(category).encode(errors="replace")) >> 8 for category in values]
    return _to_float32(np.array([*values, np.nan], np.float64))[inverse_indices]


def _to_float32(values: NDArray[np.floating]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False) + np.float32(0)  # adding 0 turns -0 into 0


def _to_canonical_bits(values: NDArray[np.floating]) -> NDArray[np.uint32]:
    """Return the float32 bit patterns, with one pattern for both zeros and one for all NaNs."""
    rounded = _to_float32(values)
    return np.ascontiguousarray(np.where(np.isnan(rounded), _CANONICAL_NAN_BITS, rounded.view(np.uint32)))


@kernel
def _hash_sparse_entries(seed: int, rows: Ints, columns: Ints, bits: Indices, hashes: Ints) -> None:
    """XOR the hash of each non-zero COO entry into its row's element of `hashes`."""
    for entry in range(len(bits)):
        if bits[entry]:
            hashes[rows[entry]] ^= derive_seed(derive_seed(seed, columns[entry]), np.int64(bits[entry]))  # type: ignore[arg-type]


@kernel
def _hash_dense_columns(seed: int, first_column: int, bits: Indices2D, hashes: Ints) -> None:
    """XOR the hash of each non-zero value of `bits`, of shape (columns, rows), into its row's element of `hashes`."""
    for offset in range(bits.shape[0]):
        column_seed = derive_seed(seed, first_column + offset)
        for row in range(bits.shape[1]):
            if bits[offset, row]:
                hashes[row] ^= derive_seed(column_seed, np.int64(bits[offset, row]))  # type: ignore[arg-type]
