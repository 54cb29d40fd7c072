"""Discover the files of a Parquet dataset, as Spark, Dask and Arrow write it, and unify their schemas.

A *fragment* is a range of rows of one file. Its *partition keys* are the columns that are encoded in the names of its
parent directories, as in `year=2024`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from boscage.io.format_reader import TableFileError
from boscage.io.series import TEXT_TYPES

PARQUET_MAGIC = b"PAR1"
INDEX_COLUMN_NAMES = ("__index_level_0__", "__null_dask_index__")  # the row labels of pandas and Dask

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# For each table format, the directory of its transaction log and a glob pattern for the files in it.
_TRANSACTION_LOGS = {
    "a Delta": ("_delta_log", "*"),
    "an Iceberg": ("metadata", "*.metadata.json"),
    "a Hudi": (".hoodie", "*"),
}
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class ParquetFragment:
    """A range of rows of a Parquet file, or the entire file if `n_rows` is None.

    `relative_path` is relative to the dataset directory, and empty for a standalone file.
    """

    path: Path
    relative_path: str = ""
    partition_keys: Mapping[str, str | None] = field(default_factory=dict)
    row_offset: int = 0
    n_rows: int | None = None

    def scan_rows(self) -> pl.LazyFrame:
        scan = pl.scan_parquet(self.path, glob=False, hive_partitioning=False)
        return scan if self.n_rows is None else scan.slice(self.row_offset, self.n_rows)

    def cast_columns(self, frame: pl.DataFrame, dtypes: Mapping[str, pl.DataType]) -> Iterator[pl.Series]:
        """Yield the dataset's columns, with `dtypes`, for a `frame` of this fragment's rows.

        A column that is absent or entirely null is filled with its partition key, or with null if it has none.
        """
        # Polars interprets some names as patterns.
        stored_columns = {column.name: column.alias("values") for column in frame}
        for name, dtype in dtypes.items():
            column = stored_columns.get(name)
            if column is None or not column.count():
                key = pl.Series([self.partition_keys.get(name)]).cast(dtype)
                yield key.new_from_index(0, frame.height) if frame.height else key.clear()
            else:
                yield column if column.dtype == dtype else column.cast(dtype)


def find_fragments(root: Path) -> tuple[list[ParquetFragment], list[str]]:
    """Return one fragment per Parquet file under `root`, and the relative paths of the other files.

    The fragments are in natural order, with part.2 before part.10.
    """
    fragments = []
    other_paths = []
    for directory, subdirectory_names, file_names in os.walk(root, onerror=_raise_error, followlinks=True):
        _reject_transactional_table(Path(directory), subdirectory_names)
        subdirectory_names[:] = [name for name in subdirectory_names if "=" in name or not _is_hidden(name)]
        for path in (Path(directory, name) for name in file_names if not _is_hidden(name)):
            relative_path = path.relative_to(root)
            if _is_parquet_file(path):
                partition_keys = _parse_partition_keys(relative_path)
                fragments.append(ParquetFragment(path.resolve(), relative_path.as_posix(), partition_keys))
            else:
                other_paths.append(relative_path.as_posix())
    if not fragments:
        raise TableFileError("is a directory with no Parquet file. Name one file, or a directory of Parquet files.")
    fragments.sort(key=lambda fragment: (_compute_natural_sort_key(fragment.relative_path), fragment.relative_path))
    return fragments, sorted(other_paths)


def unify_schemas(
    fragments: Sequence[ParquetFragment], file_schemas: Sequence[Mapping[str, pl.DataType]]
) -> dict[str, pl.DataType]:
    """Return the dtype of each column of the dataset, including partition keys, in the order of the first file.

    `file_schemas` holds the stored schema of each of `fragments`.
    """
    schemas = [
        {name: dtype for name, dtype in file_schema.items() if name not in INDEX_COLUMN_NAMES}
        | {name: _infer_key_dtype(value) for name, value in fragment.partition_keys.items() if name not in file_schema}
        for fragment, file_schema in zip(fragments, file_schemas, strict=True)
    ]
    for fragment, schema in zip(fragments, schemas, strict=True):
        if mismatched_names := schema.keys() ^ schemas[0].keys():
            name = min(mismatched_names)
            with_column, without_column = (fragment, fragments[0]) if name in schema else (fragments[0], fragment)
            raise TableFileError(
                f"has the column {name!r} in {with_column.relative_path} but not in {without_column.relative_path}. "
                "Give all files the same columns."
            )
    return {name: _unify_column_dtype(name, fragments, [schema[name] for schema in schemas]) for name in schemas[0]}


def _unify_column_dtype(name: str, fragments: Sequence[ParquetFragment], dtypes: list[pl.DataType]) -> pl.DataType:
    """Return the dtype of the column `name`, given its dtype in each of `fragments`, or raise TableFileError."""
    if (supertype := _find_supertype(dtypes)) is not None:
        return supertype
    if all(name in fragment.partition_keys for fragment in fragments):
        return pl.String()
    # pandas stores a column that is entirely null in one file as numbers, regardless of its type in the other files.
    fragment_by_dtype = {
        dtype: fragment for fragment, dtype in zip(fragments, dtypes, strict=True) if _has_values(fragment, name)
    }
    if (supertype := _find_supertype(list(fragment_by_dtype))) is not None:
        return supertype
    conflicts = " and ".join(f"{dtype} in {fragment.relative_path}" for dtype, fragment in fragment_by_dtype.items())
    raise TableFileError(f"holds the column {name!r} as {conflicts}. Give it one type.")


def _find_supertype(dtypes: list[pl.DataType]) -> pl.DataType | None:
    """Return the common dtype of text, of numbers or of datetimes in one time zone, or None for any other mixture."""
    unique_dtypes = list(dict.fromkeys(dtype for dtype in dtypes if dtype != pl.Null)) or [pl.Null()]
    if len(unique_dtypes) == 1:
        return unique_dtypes[0]
    if all(dtype in TEXT_TYPES for dtype in unique_dtypes):
        return pl.String()
    time_zones = [dtype.time_zone for dtype in unique_dtypes if isinstance(dtype, pl.Datetime)]
    are_compatible_datetimes = len(time_zones) == len(unique_dtypes) and len(set(time_zones)) == 1
    if are_compatible_datetimes or all(dtype.is_numeric() for dtype in unique_dtypes):
        empty_frames = [pl.DataFrame(schema={"values": dtype}) for dtype in unique_dtypes]
        return pl.concat(empty_frames, how="vertical_relaxed").dtypes[0]
    return None


def _has_values(fragment: ParquetFragment, name: str) -> bool:
    """Return whether the column `name` has a non-null value in `fragment`, or is only a partition key."""
    names = fragment.scan_rows().collect_schema().names()
    return name not in names or bool(fragment.scan_rows().select(pl.nth(names.index(name)).count()).collect().item())


def _parse_partition_keys(relative_path: Path) -> dict[str, str | None]:
    pairs = [part.split("=", 1) for part in relative_path.parent.parts if "=" in part]
    return {unquote(name): None if value == _NULL_PARTITION_VALUE else unquote(value) for name, value in pairs}


def _infer_key_dtype(value: str | None) -> pl.DataType:
    if value is None:
        return pl.Null()
    return pl.Int64() if _INTEGER_PATTERN.fullmatch(value) else pl.String()


def _reject_transactional_table(directory: Path, subdirectory_names: list[str]) -> None:
    """Reject a table format that retains the files of earlier versions, so that only its log identifies live rows."""
    for format_name, (log_directory, pattern) in _TRANSACTION_LOGS.items():
        if log_directory in subdirectory_names and any((directory / log_directory).glob(pattern)):
            raise TableFileError(
                f"holds {format_name} table, whose files keep deleted rows. Export it as plain Parquet."
            )


def _is_hidden(name: str) -> bool:
    """Return whether `name` has a prefix that Parquet writers use for metadata and incomplete output."""
    return name.startswith((".", "_"))


def _is_parquet_file(path: Path) -> bool:
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC


def _compute_natural_sort_key(name: str) -> list[str | int]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", name))]


def _raise_error(error: OSError) -> None:
    raise error
