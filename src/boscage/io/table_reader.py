"""Read a CSV, Excel or Parquet file as a table, in batches or at once.

`TableReader` resolves column names and detects the dialect of the file. A model stores the dialect of its training
file, so that a later file that is too short for detection is read in the same way. `RowBatch` holds some or all rows.
Its columns from a text file or workbook are still strings, so that a model's schema can determine how they are parsed.
"""

from __future__ import annotations

import copy
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from boscage.data.columns import Column
from boscage.data.provenance import FileDialect
from boscage.data.schema import Schema
from boscage.io.csv_reader import CsvReader
from boscage.io.date_parser import detect_date_formats
from boscage.io.excel_reader import ExcelReader
from boscage.io.format_reader import FormatReader, RawBatch, ReadOptions, TableFileError, normalize_column_name
from boscage.io.number_parser import DecimalSeparator, detect_decimal_separator, parse_plain_numbers
from boscage.io.parquet_dataset import PARQUET_MAGIC
from boscage.io.parquet_reader import ParquetReader
from boscage.io.row_filter import EmptyRowPolicy, RowFilter
from boscage.io.series import TEXT_TYPES, get_unique_values
from boscage.io.type_inference import (
    SAMPLE_ROWS,
    ColumnFormat,
    ValueParseError,
    clean_strings,
    has_non_identifier_values,
    infer_and_parse,
    parse_as_categories,
    parse_as_fitted,
)
from boscage.utils.formatting import format_list

_MAGIC_BYTES = 4
_READER_BY_MAGIC: dict[bytes, Any] = {
    PARQUET_MAGIC: ParquetReader,
    b"PK\x03\x04": ExcelReader,  # a ZIP archive, such as .xlsx
    b"\xd0\xcf\x11\xe0": ExcelReader,  # an OLE compound file, such as .xls
}
_MAX_LISTED_NAMES = 12
_MAX_DISPLAYED_NAME_LENGTH = 40
_MAX_DISPLAYED_VALUE_LENGTH = 80


class TableReader:
    """An open table file, whose format is detected from its content.

    `expected_names` are used to distinguish the header from a title row and to select the sheet of a workbook.
    `training_dialect` resolves ambiguities, but never overrides what the file shows.
    """

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        expected_names: Collection[str] = (),
        training_dialect: FileDialect | None = None,
    ) -> None:
        self.path = path
        self._options = options
        self._training_dialect = training_dialect or FileDialect()

        seekable_path = path if path.is_file() or path.is_dir() else self._copy_to_temporary_file(path)
        reader_class = _detect_reader_class(seekable_path)
        with self._prefix_errors_with_path():
            self._reader: FormatReader = reader_class(seekable_path, options, expected_names)
        self.is_parquet = reader_class is ParquetReader

        self.header = self._reader.header
        self.column_names = [name for name in self.header if name]
        self._indices_by_name: dict[str, list[int]] = {}  # keyed by normalized name
        for index, name in enumerate(self.header):
            self._indices_by_name.setdefault(normalize_column_name(name), []).append(index)

        self.missing_markers = tuple(dict.fromkeys([*options.missing_markers, *self._training_dialect.missing_markers]))
        marker_strings = pl.Series(self.missing_markers, dtype=pl.String)
        self.numeric_missing_markers = get_unique_values(parse_plain_numbers(marker_strings, "."))
        self._decimal_separator = self._resolve_decimal_separator()
        self._row_filter = RowFilter(self.is_parquet, self._decimal_separator)
        self._date_formats: dict[int, list[str]] = {}  # keyed by column index

        self._notices = dict.fromkeys(self._reader.notices)  # an ordered set
        header_row = self._reader.header_row
        if header_row > 1 and not options.header_row:
            self._notices[f"Took row {header_row} for the header; --header-row chooses another."] = None

    @property
    def notices(self) -> list[str]:
        """Messages for the user about what has been skipped or assumed so far."""
        return [*self._notices, *self._row_filter.notices]

    @property
    def n_skipped_rows(self) -> int:
        return self._row_filter.n_skipped_rows

    @property
    def dialect(self) -> FileDialect:
        """The conventions that have been determined so far."""
        date_formats = {
            self.header[index]: formats[0] for index, formats in self._date_formats.items() if len(formats) == 1
        }
        is_decimal_determined = self._decimal_separator.is_confirmed or self._reader.separator not in (",", None)
        return FileDialect(
            field_separator=self._reader.separator,
            decimal_separator=self._decimal_separator.character if is_decimal_determined else None,
            missing_markers=self.missing_markers,
            date_formats=date_formats,
        )

    def has_column(self, name: str) -> bool:
        return normalize_column_name(name) in self._indices_by_name

    def resolve_column_name(self, name: str) -> str:
        """Return `name` as the header has it, which may differ in letter case and surrounding spaces."""
        return self.header[self.get_column_index(name)]

    def split_column_names(self, entries: Collection[str] | None) -> list[str]:
        """Return the names in `entries`, each of which is a column name or a comma-separated list of names."""
        return [name for entry in entries or () for name in ([entry] if self.has_column(entry) else entry.split(","))]

    def get_column_index(self, name: str) -> int:
        """Return the index of the column `name`, preferring an exact match. Raises ValueError unless it is unique."""
        normalized_matches = self._indices_by_name.get(normalize_column_name(name), [])
        matches = [index for index in normalized_matches if self.header[index] == name] or normalized_matches
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} columns named {name!r}. Give each a name of its own.")
        if not matches:
            raise self.create_missing_column_error(name)
        return matches[0]

    def create_missing_column_error(self, name: str) -> ValueError:
        quoted_names = [repr(column_name[:_MAX_DISPLAYED_NAME_LENGTH]) for column_name in self.column_names]
        name_list = format_list(quoted_names, _MAX_LISTED_NAMES)
        header_row = self._reader.header_row
        hint = f" (in row {header_row}; --header-row chooses another)" if header_row > 1 else ""
        return ValueError(f"{self.path} has no column {name!r}: its header names {name_list or 'none'}{hint}.")

    def iterate_batches(
        self, numeric_columns: Collection[str] = (), empty_row_policy: EmptyRowPolicy = EmptyRowPolicy.SKIP_ALL
    ) -> Iterator[RowBatch]:
        """Return an iterator over one or more batches of rows.

        `numeric_columns` may be parsed as floats while the file is tokenized, which is faster. They must not then be
        passed to `RowBatch.read_raw_column`, because their original text is lost.
        """
        float_indices = self._select_float_columns(numeric_columns, ())
        batches = self._iterate_filtered_batches(float_indices, empty_row_policy)
        return (RowBatch(self, batch, has_all_rows=False) for batch in batches)

    def read_all_rows(self, numeric_columns: Collection[str] = (), inferred_columns: Collection[str] = ()) -> RowBatch:
        """Read the entire file as one batch.

        `numeric_columns` is as in `iterate_batches`. `inferred_columns` will be passed to `RowBatch.infer_column`;
        those whose sample is clearly numeric are treated as `numeric_columns`.
        """
        float_indices = self._select_float_columns(numeric_columns, inferred_columns)
        batches = []
        for batch in self._iterate_filtered_batches(float_indices):
            if any(batch.columns[index].dtype == pl.String for index in float_indices):
                return self.read_all_rows()  # a value is not a plain number, so restart with strings only
            batches.append(batch)
        column_chunks = zip(*(batch.columns for batch in batches), strict=True)
        columns = [pl.concat(chunks, rechunk=False) for chunks in column_chunks]
        row_numbers = pl.concat([batch.row_numbers for batch in batches])
        return RowBatch(self, RawBatch(columns, row_numbers), has_all_rows=True)

    def split_into_partitions(self, max_elements: int) -> list[tuple[range, TableReader]]:
        """Split a Parquet table into readers that other machines can use, each with its range of row indices."""
        assert isinstance(self._reader, ParquetReader)
        partitions = []
        with self._prefix_errors_with_path():
            for row_indices, parquet_reader in self._reader.iterate_partitions(max_elements):
                partition = copy.copy(self)
                partition._reader = parquet_reader
                partitions.append((row_indices, partition))
        return partitions

    def read_frame(self) -> pl.DataFrame:
        """Read every named column of the file, with its stored or inferred type."""
        return pl.DataFrame(list(map(self.read_all_rows().infer_column, self.column_names)))

    def get_column_format(self, index: int, has_all_rows: bool) -> ColumnFormat:
        """Return the format for parsing column `index` of a batch. `has_all_rows` says that it is the only batch."""
        resolve_date_formats = partial(self._resolve_date_formats, index, has_all_rows)
        return ColumnFormat(
            self.missing_markers, self._decimal_separator, self._options.date_format, resolve_date_formats
        )

    def _copy_to_temporary_file(self, pipe: Path) -> Path:
        """Copy `pipe` to a file that can be read repeatedly, and is deleted with this reader."""
        with pipe.open("rb") as stream, tempfile.NamedTemporaryFile(prefix="boscage-", delete=False) as file:
            weakref.finalize(self, Path(file.name).unlink)
            shutil.copyfileobj(stream, file)
        return Path(file.name)

    @contextmanager
    def _prefix_errors_with_path(self) -> Iterator[None]:
        try:
            yield
        except TableFileError as error:
            raise ValueError(f"{self.path} {error}") from None

    def _resolve_decimal_separator(self) -> DecimalSeparator:
        """Return the user's separator, or else the training file's if this file agrees, or else the detected one."""
        if self._options.decimal_separator:
            return DecimalSeparator(self._options.decimal_separator, is_confirmed=True)
        field_separator = self._reader.separator
        detected = None if field_separator in (",", None) else detect_decimal_separator(self._reader.sample_columns)
        training = self._training_dialect
        if (
            training.decimal_separator
            and field_separator == training.field_separator
            and detected in (None, training.decimal_separator)
        ):
            return DecimalSeparator(training.decimal_separator, is_confirmed=True)
        return DecimalSeparator(detected or (None if field_separator == ";" else "."))

    def _select_float_columns(self, numeric_columns: Collection[str], inferred_columns: Collection[str]) -> set[int]:
        """Return the indices of the columns that can be parsed as floats during tokenization, with the same result."""
        sample = self._reader.sample_columns
        if not sample or self._decimal_separator.character != "." or self.numeric_missing_markers:
            return set()
        inferred_indices = [
            index for index in map(self.get_column_index, inferred_columns) if has_non_identifier_values(sample[index])
        ]
        indices = set(map(self.get_column_index, numeric_columns))
        if not self._options.date_format:  # with a date format, numeric text may be a date
            indices.update(inferred_indices)
        return {index for index in indices if parse_plain_numbers(sample[index], ".").count() == sample[index].count()}

    def _iterate_filtered_batches(
        self, float_indices: Collection[int], empty_row_policy: EmptyRowPolicy = EmptyRowPolicy.SKIP_ALL
    ) -> Iterator[RawBatch]:
        with self._prefix_errors_with_path():
            yield from self._row_filter.iterate_batches(self._reader, float_indices, empty_row_policy)

    def _resolve_date_formats(self, index: int, has_all_rows: bool, strings: pl.Series) -> list[str]:
        """Return the date formats of column `index`, detecting them from `strings` on the first call.

        If `strings` is ambiguous and is only one batch, the rest of the file is searched for a date that decides.
        """
        if index in self._date_formats:
            return self._date_formats[index]
        name = self.header[index]
        column_format = self.get_column_format(index, has_all_rows)
        training_formats = {
            normalize_column_name(column_name): date_format
            for column_name, date_format in self._training_dialect.date_formats.items()
        }
        training_format = training_formats.get(normalize_column_name(name))
        with self._prefix_errors_with_path(), closing(self._reader.iterate_batches(())) as batches:  # type: ignore[type-var]
            unread_batches = () if has_all_rows else batches
            file_strings = (clean_strings(batch.columns[index], column_format) for batch in unread_batches)
            string_batches = itertools.chain([strings.head(SAMPLE_ROWS), strings], file_strings)
            formats = detect_date_formats(string_batches, self._options.date_format, training_format)
        if len(formats) > 1 and training_format in formats:
            formats = [training_format]
            self._notices[f"Read the dates in {name} as {training_format}, like those at fit."] = None
        self._date_formats[index] = formats
        return formats


class RowBatch:
    """Some or all rows of a file, whose columns are parsed on demand."""

    def __init__(self, reader: TableReader, batch: RawBatch, has_all_rows: bool) -> None:
        self._reader = reader
        self._batch = batch
        self._has_all_rows = has_all_rows
        self.n_rows = batch.n_rows

    def format_location(self, row_index: int, name: str) -> str:
        """Return the path, row number and column name of a value, for the start of an error message."""
        row_number = self._batch.row_numbers[row_index]
        return f"{self._reader.path}, row {row_number}, column {self._reader.resolve_column_name(name)!r}"

    def read_raw_column(self, name: str) -> pl.Series:
        """Return a column, such as an ID, without type inference: as stripped strings, or with its Parquet type."""
        series = self._get_series(name)
        self._check_castable_to_string(name, series)
        return (series if self._reader.is_parquet else series.str.strip_chars().replace("", None)).alias(name)

    def infer_column(self, name: str, as_text: bool = False) -> pl.Series:
        """Return a column with its stored or inferred type or, if `as_text`, as string categories."""
        series = self._get_series(name)
        if series.dtype == pl.String and not self._reader.is_parquet:
            return self._parse_column(name, parse_as_categories if as_text else infer_and_parse)
        if as_text:
            self._check_castable_to_string(name, series)
        series = self._replace_missing_markers(series)
        return (series.cast(pl.String) if as_text else series).alias(name)

    def read_column(self, name: str, column: Column) -> pl.Series:
        """Return the column `name` with the kind of the fitted `column`."""
        series = self._get_series(name)
        dtype = series.dtype
        if dtype in TEXT_TYPES:
            return self._parse_column(name, partial(parse_as_fitted, column))
        if column.kind == "number" and not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
            raise ValueError(f"Column {name!r} of {self._reader.path} holds {dtype}, but numbers are needed.")
        series = self._replace_missing_markers(series)
        if column.is_text and (series.dtype.is_numeric() or series.dtype == pl.Date):
            # Convert to strings only if every category survives a round trip through the dtype, unlike "00123".
            categories = pl.Series(column.categories)
            if categories.cast(series.dtype, strict=False).cast(pl.String).equals(categories):
                series = series.cast(pl.String)
        return series.alias(name)

    def read_model_columns(self, schema: Schema, excluded_columns: Collection[str] = ()) -> pl.DataFrame:
        """Return exactly the columns of `schema`. `excluded_columns` is as in `resolve_model_columns`."""
        pairs = zip(resolve_model_columns(self._reader, schema, excluded_columns), schema.columns, strict=True)
        return pl.DataFrame([self.read_column(name, column).alias(column.name or name) for name, column in pairs])

    def _get_series(self, name: str) -> pl.Series:
        series = self._batch.columns[self._reader.get_column_index(name)]
        return series.alias("values")  # Polars interprets some names as patterns

    def _check_castable_to_string(self, name: str, series: pl.Series) -> None:
        if series.dtype.is_nested() or series.dtype in (pl.Duration, pl.Binary):
            raise ValueError(f"Column {name!r} of {self._reader.path} holds {series.dtype}, which cannot be text.")

    def _replace_missing_markers(self, series: pl.Series) -> pl.Series:
        """Replace the user's missing markers in an already typed `series` with null."""
        if self._reader.numeric_missing_markers and series.dtype.is_numeric():
            is_marker = series.cast(pl.Float64).is_in(self._reader.numeric_missing_markers)
        elif self._reader.missing_markers and series.dtype in TEXT_TYPES:
            is_marker = series.cast(pl.String).is_in(self._reader.missing_markers)
        else:
            return series
        return series.clear(len(series)).zip_with(is_marker.fill_null(False), series)

    def _parse_column(self, name: str, parse: Callable[[pl.Series, ColumnFormat], pl.Series]) -> pl.Series:
        """Apply `parse` to the strings of the column `name`, and add the location and the value to its errors."""
        strings = self._get_series(name).cast(pl.String)
        column_format = self._reader.get_column_format(self._reader.get_column_index(name), self._has_all_rows)
        try:
            return parse(strings, column_format).alias(name)
        except ValueParseError as error:
            location = self.format_location(error.row_index, name)
            value = strings[error.row_index][:_MAX_DISPLAYED_VALUE_LENGTH]
            hint = f"; or pass --text {name!r} for categories, or --ignore it" if parse is infer_and_parse else ""
            raise ValueError(f"{location}: {value!r} {error}{hint}.") from None


def resolve_model_columns(reader: TableReader, schema: Schema, excluded_columns: Collection[str] = ()) -> list[str]:
    """Return the file's name for each column of `schema`.

    A schema without names takes all columns of the file except `excluded_columns`, in order.
    """
    if not schema.names:
        excluded_names = set(map(reader.resolve_column_name, excluded_columns))
        names = [name for name in reader.column_names if name not in excluded_names]
        if len(names) != len(schema.columns) or _is_data_row(names):
            raise ValueError(
                f"The model was fitted without column names, so {reader.path} must have a header "
                f"and just its {len(schema.columns)} columns, in order."
            )
        return names
    names = list(map(reader.resolve_column_name, schema.names))
    if len(set(names)) < len(names):  # two fitted names are equal after normalization, and the file has only one
        raise reader.create_missing_column_error(next(name for name in schema.names if name not in reader.column_names))
    return names


def _detect_reader_class(path: Path) -> Any:
    if path.is_dir():
        return ParquetReader
    with path.open("rb") as file:
        return _READER_BY_MAGIC.get(file.read(_MAGIC_BYTES), CsvReader)


def _is_data_row(header: Sequence[str]) -> bool:
    """Return whether `header` contains a number and is not the default names 0, 1, 2 and so on."""
    has_default_names = list(header) == [str(index) for index in range(len(header))]
    return not has_default_names and pl.Series(header).cast(pl.Float64, strict=False).count() > 0
