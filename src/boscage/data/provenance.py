"""Record the training data of a model: a fingerprint of its rows and, after `boscage fit`, metadata of their file.

The provenance is an attribute of the schema, so each fit creates a new one. No prediction depends on it. The JSON keys
are part of the model file format; they are string literals here, independent of the field names.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boscage.data.table import DenseTable, Table
from boscage.parallel.collective import allgather_values, allreduce_sum, get_global_row_indices

OFFSET_ARGUMENTS = ("offset", "exposure")

_MAX_FINGERPRINT_ROWS = 256
_HASH_DTYPE = np.dtype("<u4")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplication is a bijection
_CANONICAL_NAN_BITS = np.uint32(2**32 - 1)

# A dense table is hashed in blocks that fit in the CPU cache.
_BLOCK_ROWS = 2048
_BLOCK_COLUMNS = 64


class _SampleCodes(NamedTuple):
    """What it takes to hash the sampled rows again with other category codes. Model files do not store it."""

    hash_sums: NDArray[np.uint64]  # see `_sum_value_hashes`
    codes_by_column: dict[int, NDArray[np.float64]]


@dataclass(frozen=True)
class Fingerprint:
    """The row count of the training table and the 32-bit hashes of an evenly spaced sample of its rows.

    Model files store the hashes, so the hash function must never change.
    """

    n_rows: int
    hashes: bytes
    sample_codes: _SampleCodes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_table(cls, table: Table, categorical_mask: ArrayLike = ()) -> Fingerprint:
        return cls._from_sample(
            table.n_rows, _read_sample(table, select_fingerprint_rows(table.n_rows), categorical_mask)
        )

    @classmethod
    def from_distributed_table(cls, local_table: Table, categorical_mask: ArrayLike = ()) -> Fingerprint:
        """Return the result of `from_table` for the rows of all workers. This is a collective operation."""
        n_rows = allreduce_sum(local_table.n_rows)
        global_indices = get_global_row_indices()
        local_rows = np.flatnonzero(np.isin(global_indices, select_fingerprint_rows(n_rows)))
        order = np.concatenate(allgather_values(global_indices[local_rows])).argsort()
        samples = allgather_values(_read_sample(local_table, local_rows, categorical_mask))
        hash_sums = np.concatenate([sample.hash_sums for sample in samples])[order]
        codes_by_column = {
            column: np.concatenate([sample.codes_by_column[column] for sample in samples])[order]
            for column in samples[0].codes_by_column
        }
        return cls._from_sample(n_rows, _SampleCodes(hash_sums, codes_by_column))

    @classmethod
    def _from_sample(cls, n_rows: int, sample: _SampleCodes) -> Fingerprint:
        return cls(n_rows, _truncate_hashes(sample.hash_sums).tobytes(), sample if sample.codes_by_column else None)

    def replace_codes(self, new_codes_by_column: dict[int, NDArray[np.int64]]) -> Fingerprint:
        """Return the fingerprint of the table in which each category code `c` of a column is `new_codes[c]`.

        A fingerprint that was loaded from a file cannot be updated, and is returned unchanged.
        """
        if self.sample_codes is None:
            return self
        hash_sums, codes_by_column = self.sample_codes.hash_sums, dict(self.sample_codes.codes_by_column)
        for column, new_codes in new_codes_by_column.items():
            old_values = codes_by_column[column]
            new_values = np.where(np.isnan(old_values), np.nan, new_codes[np.nan_to_num(old_values).astype(np.intp)])
            column_index = np.array([column])
            hash_sums = hash_sums - _hash_values(old_values, column_index) + _hash_values(new_values, column_index)
            codes_by_column[column] = new_values
        return self._from_sample(self.n_rows, _SampleCodes(hash_sums, codes_by_column))

    def estimate_overlap(self, table: Table) -> float:
        """Estimate the fraction of the rows of `table`, in any order, that were training rows.

        Returns 0 if `table` has too few rows to match the sample, or if duplicate rows alone explain the matches.
        """
        training_hashes = np.frombuffer(self.hashes, _HASH_DTYPE)
        row_hashes = compute_row_hashes(table)
        if table.n_rows == self.n_rows and np.array_equal(
            row_hashes[select_fingerprint_rows(self.n_rows)], training_hashes
        ):
            return 1.0
        unique_hashes, counts = np.unique(row_hashes, return_counts=True)
        singletons = unique_hashes[counts == 1]
        n_matches = np.count_nonzero(np.isin(training_hashes, singletons))
        # Good-Turing estimate: an independent row equals a singleton about as often as a row of `table` has exactly
        # one duplicate.
        expected_random_matches = len(training_hashes) * 2 * np.count_nonzero(counts == 2) / max(table.n_rows, 1)
        if n_matches < 2 * expected_random_matches + 3:
            return 0.0
        return float(min(1.0, n_matches / len(training_hashes) * self.n_rows / len(singletons)))


@dataclass(frozen=True)
class FileDialect:
    """The formatting conventions of a table file. `date_formats` maps column names to `strftime` formats."""

    field_separator: str | None = None
    decimal_separator: str | None = None
    missing_markers: tuple[str, ...] = ()
    date_formats: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "separator": self.field_separator,
            "decimal": self.decimal_separator,
            "missing": self.missing_markers,
            "date_formats": dict(self.date_formats),
        }

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> FileDialect:
        """Build a dialect from untrusted JSON."""
        return cls(
            field_separator=_validate_type(description["separator"], str | None, "separator"),
            decimal_separator={".": ".", ",": ",", None: None}[description["decimal"]],  # KeyError for other values
            missing_markers=_validate_strings(description["missing"], "missing"),
            date_formats={
                name: _validate_type(date_format, str, "date_formats")
                for name, date_format in description["date_formats"].items()
            },
        )


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns of a training file that are not features."""

    target: str | None = None
    ids: tuple[str, ...] = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    offset: str | None = None
    exposure: str | None = None

    @property
    def offset_columns(self) -> dict[str, str]:
        """The columns for the arguments `offset` and `exposure`, by argument, if they are set."""
        return {role: name for role in OFFSET_ARGUMENTS if (name := getattr(self, role))}

    def to_json(self) -> dict[str, Any]:
        roles = {"target": self.target, "ids": self.ids, "weight": self.weight, "group": self.group, "time": self.time}
        return roles | self.offset_columns

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> ColumnRoles:
        """Build the roles from untrusted JSON."""
        return cls(
            weight=_validate_type(description["weight"], str | None, "weight"),
            group=_validate_type(description["group"], str | None, "group"),
            time=_validate_type(description["time"], str | None, "time"),
            target=_validate_type(description["target"], str, "target"),
            ids=_validate_strings(description["ids"], "ids"),
            offset=_validate_type(description.get("offset"), str | None, "offset"),
            exposure=_validate_type(description.get("exposure"), str | None, "exposure"),
        )


@dataclass
class Provenance:
    """Metadata of a model's training data.

    `held_out_scores` maps a metric name to its value, lower bound, upper bound and baseline value.
    """

    fingerprint: Fingerprint | None = None
    roles: ColumnRoles = field(default_factory=ColumnRoles)
    dialect: FileDialect = field(default_factory=FileDialect)
    held_out_row_count: int = 0
    held_out_scores: dict[str, list[float | None]] = field(default_factory=dict)
    offset_arguments: tuple[str, ...] = ()  # those of `OFFSET_ARGUMENTS` that `fit` received

    def to_json(self) -> dict[str, Any]:
        """Return the `origin` object of a model file, omitting the sections that are unset."""
        description: dict[str, Any] = {}
        if self.fingerprint:
            description["rows"] = {"count": self.fingerprint.n_rows, "hashes": self.fingerprint.hashes.hex()}
        if self.roles.target is not None:
            description["roles"] = self.roles.to_json()
            description["habits"] = self.dialect.to_json()
        if self.held_out_row_count:
            description["held_out"] = {"count": self.held_out_row_count, "scores": self.held_out_scores}
        if self.offset_arguments:
            description["offset_arguments"] = self.offset_arguments
        return description

    def update_from_json(self, description: dict[str, Any]) -> None:
        """Set the fields from untrusted JSON.

        Malformed input raises ValueError or another built-in error that the loader reports as an invalid model file.
        """
        self.offset_arguments = _validate_strings(description.get("offset_arguments", []), "offset_arguments")
        if not set(self.offset_arguments) <= set(OFFSET_ARGUMENTS):
            raise ValueError(f"its origin allows only {OFFSET_ARGUMENTS} under the key 'offset_arguments'")
        if rows := description.get("rows"):
            n_rows = _validate_type(rows["count"], int, "count")
            hashes = bytes.fromhex(rows["hashes"])
            self.fingerprint = Fingerprint(n_rows, hashes)
            if not 0 < len(hashes) == _HASH_DTYPE.itemsize * len(select_fingerprint_rows(n_rows)):
                raise ValueError(f"its fingerprint has {len(hashes)} bytes of hashes, invalid for count={n_rows}")
        if roles := description.get("roles"):
            self.roles = ColumnRoles.from_json(roles)
            self.dialect = FileDialect.from_json(description["habits"])
        if held_out := description.get("held_out"):
            self.held_out_row_count = _validate_type(held_out["count"], int, "count")
            for metric_name, (value, low, high, baseline) in held_out["scores"].items():
                self.held_out_scores[metric_name] = [
                    _validate_type(score, float | None, "scores") for score in (value, low, high, baseline)
                ]


def compute_row_hashes(table: Table) -> NDArray[np.uint32]:
    """Return the hash that a fingerprint would hold for each row of `table`."""
    return _truncate_hashes(_sum_value_hashes(table, np.arange(table.n_rows)))


def select_fingerprint_rows(n_rows: int) -> NDArray[np.int64]:
    """Return the indices of at most `_MAX_FINGERPRINT_ROWS` evenly spaced rows."""
    sample_size = min(n_rows, _MAX_FINGERPRINT_ROWS)
    return np.arange(sample_size) * n_rows // max(sample_size, 1)


def _validate_type(value: Any, expected_type: Any, key: str) -> Any:
    if not isinstance(value, expected_type):
        type_name = getattr(expected_type, "__name__", expected_type)
        raise ValueError(f"its origin requires {type_name} under the key {key!r}; got {type(value).__name__}")
    return value


def _validate_strings(values: Any, key: str) -> tuple[str, ...]:
    return tuple(_validate_type(value, str, key) for value in _validate_type(values, list, key))


def _read_sample(table: Table, rows: NDArray[np.int64], categorical_mask: ArrayLike) -> _SampleCodes:
    codes_by_column = {}
    for column in np.flatnonzero(categorical_mask).tolist():
        assert isinstance(table, DenseTable)  # a sparse table has only numeric columns
        codes_by_column[column] = table.get_column(column)[rows].astype(np.float64)
    return _SampleCodes(_sum_value_hashes(table, rows), codes_by_column)


def _truncate_hashes(hash_sums: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Return the hash of each row: the upper 32 bits of the sum of its value hashes."""
    return (hash_sums >> np.uint64(32)).astype(_HASH_DTYPE)


def _sum_value_hashes(table: Table, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return the sum of the value hashes of each of `rows`.

    The value 0 hashes to 0, so sparse and dense tables have equal row hashes.
    """
    sums = np.zeros(len(rows), np.uint64)
    if isinstance(table, DenseTable):
        block_offsets = product(range(0, len(rows), _BLOCK_ROWS), range(0, table.n_columns, _BLOCK_COLUMNS))
        for first_row, first_column in block_offsets:
            row_block = slice(first_row, first_row + _BLOCK_ROWS)
            values = table.gather_values(rows[row_block], slice(first_column, first_column + _BLOCK_COLUMNS))
            column_indices = np.arange(first_column, first_column + len(values))[:, None]
            sums[row_block] += _hash_values(values, column_indices).sum(axis=0)
    else:
        entries = table.matrix[rows].tocoo()
        np.add.at(sums, entries.row, _hash_values(entries.data, entries.col))
    return sums


def _hash_values(values: NDArray[np.floating], column_indices: NDArray[np.integer]) -> NDArray[np.uint64]:
    column_multipliers = _mix_bits(_mix_bits(column_indices.astype(np.uint64) + np.uint64(1))) | np.uint64(1)
    return _mix_bits(_to_float32_bits(values)) * column_multipliers


def _to_float32_bits(values: NDArray[np.floating]) -> NDArray[np.uint64]:
    """Return the bit patterns of `values` in single precision, which do not depend on the dtype of the table."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32) + np.float32(0)  # the addition turns -0.0 into 0.0
    return np.where(np.isnan(rounded), _CANONICAL_NAN_BITS, rounded.view(np.uint32)).astype(np.uint64)


def _mix_bits(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = bits * _HASH_MULTIPLIER
    return bits ^ (bits >> np.uint64(29))
