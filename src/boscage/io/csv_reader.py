"""Read delimited text files, plain or gzipped, in blocks of complete rows.

Polars parses each block. If it fails, or may have padded a short row, the `csv` module parses that block again, and
either produces the same values or identifies the malformed row.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import polars as pl

from boscage.io.format_reader import (
    HEADER_SEARCH_ROWS,
    RawBatch,
    ReadOptions,
    TableFileError,
    check_column_count,
    find_header,
    reject_unused_options,
)
from boscage.io.series import concatenate_string_columns
from boscage.io.type_inference import SAMPLE_ROWS

BLOCK_BYTES = 2**24
MAX_ROW_BYTES = 2**22

_SEPARATORS = ",;\t|"  # in order of preference
_DETECTION_BYTES = 2**19  # the size of the prefix from which the layout of a file is detected
_NEWLINE_BEFORE_BLANK_LINE = re.compile(rb"\n(?=\r?\n)")
_GZIP_MAGIC = b"\x1f\x8b"
_NOT_UTF8_MESSAGE = (
    "is not UTF-8 text (see line {}). Pass its --encoding, such as cp1252 for Western Windows or utf-16, "
    "or save it as CSV UTF-8."
)


class _CsvLayout(NamedTuple):
    """The header that results from one candidate `separator`. The layout with the highest `score` is used."""

    score: tuple[int, ...]
    separator: str
    header: list[str]
    header_row: int
    n_header_lines: int  # the number of lines up to the end of the header; a quoted value can span lines


class CsvReader:
    """A `FormatReader` for delimited text, which detects the separator and the header."""

    def __init__(self, path: Path, options: ReadOptions, expected_names: Collection[str]) -> None:
        reject_unused_options("a text file", sheet=options.sheet)
        self._path = path
        self._encoding = options.encoding
        self.notices: list[str] = []
        with closing(self._iterate_blocks(_DETECTION_BYTES)) as blocks:
            prefix = next(blocks).removeprefix(codecs.BOM_UTF8)
        if b"\0" in prefix[:4]:  # UTF-16 or UTF-32 without a byte-order mark
            raise TableFileError(_NOT_UTF8_MESSAGE.format(1))
        lines = io.StringIO(_decode_block(prefix, 1), newline="\n").readlines()
        layouts = [_detect_layout(lines, separator, expected_names, options.header_row) for separator in _SEPARATORS]
        layout = max(layouts, key=lambda layout: layout.score)
        check_column_count(len(layout.header))
        self.header = layout.header
        self.header_row = layout.header_row
        self.separator: str | None = layout.separator
        self._layout = layout
        # Polars would keep the spaces and the quotes as part of the value.
        self._has_spaces_before_quotes = bool(re.search(rf'\{layout.separator} +"[^"]'.encode(), prefix))
        sample_block = "".join(lines[layout.n_header_lines :]).encode()
        sample_batch = self._parse_block(sample_block, self.header_row + 1, ())
        self.sample_columns = [column.head(SAMPLE_ROWS) for column in sample_batch.columns]

    def iterate_batches(self, float_indices: Collection[int]) -> Iterator[RawBatch]:
        first_row = self.header_row + 1
        for block in self._iterate_blocks(BLOCK_BYTES, self._layout.n_header_lines):
            batch = self._parse_block(block, first_row, float_indices)
            yield batch
            first_row += batch.n_rows

    def _iterate_blocks(self, block_bytes: int, n_skipped_lines: int = 0) -> Generator[bytes, None, None]:
        """Yield one or more blocks of complete rows, encoded as UTF-8."""
        try:
            with self._path.open("rb") as file:
                stream = self._open_stream(file)
                for _ in range(n_skipped_lines):
                    stream.readline()
                yield _read_block(stream, block_bytes)
                yield from iter(lambda: _read_block(stream, block_bytes), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise TableFileError("is a damaged or incomplete gzip file. Get a complete copy.") from None
        except UnicodeError:
            raise TableFileError(f"is not {self._encoding or 'UTF-8'} text. Pass the --encoding that it has.") from None

    def _open_stream(self, file: io.BufferedReader) -> IO[Any]:
        """Return `file` decompressed: a text stream if it needs decoding or newline translation, or else binary."""
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        prefix = stream.read(_DETECTION_BYTES)
        stream.seek(0)
        has_cr_line_endings = prefix.count(b"\r") > 2 * prefix.count(b"\n") and b"\r\n" not in prefix[:-2]
        if not (self._encoding or has_cr_line_endings):
            return stream
        try:
            return io.TextIOWrapper(stream, self._encoding or "utf-8")
        except LookupError:
            raise TableFileError(f"cannot be read as {self._encoding!r}. Give an --encoding such as cp1252.") from None

    def _parse_block(self, block: bytes, first_row: int, float_indices: Collection[int]) -> RawBatch:
        """Parse `block`, whose first row has the number `first_row`, with Polars or else with the `csv` module."""
        names = [str(index) for index in range(len(self.header))]
        if not self._has_spaces_before_quotes:
            batch = self._parse_with_polars(block, names, first_row, float_indices)
            if batch is not None:
                return batch
        return self._parse_with_csv_module(block, names, first_row)

    def _parse_with_polars(
        self, block: bytes, names: list[str], first_row: int, float_indices: Collection[int]
    ) -> RawBatch | None:
        """Return the parsed `block`, or None if it may have a malformed row.

        If any column in `float_indices` has a non-numeric value, all columns are parsed as strings.
        """
        separator = self._layout.separator
        content = b"".join([separator.join(names).encode(), b"\n", block])
        for attempted_indices in [float_indices, ()] if float_indices else [()]:
            dtypes = {name: pl.Float64 if index in attempted_indices else pl.String for index, name in enumerate(names)}
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_csv(content, schema=dtypes, separator=separator)
                blank_indices = self._find_blank_lines(frame, content)
                if blank_indices is None:
                    return None
                return RawBatch.from_frame(frame, first_row, [first_row + index for index in blank_indices])
        return None

    def _parse_with_csv_module(self, block: bytes, names: list[str], first_row: int) -> RawBatch:
        """Parse `block` to string columns, or raise TableFileError at the first malformed row."""
        n_columns = len(names)
        rows = list(self._iterate_validated_rows(block, first_row))
        blank_line_numbers = [
            row_number
            for row_number, fields in enumerate(rows, first_row)
            if len(fields) <= 1 < n_columns and not "".join(fields).strip()
        ]
        padded_rows = (row if len(row) == n_columns else (row + [""] * n_columns)[:n_columns] for row in rows)
        columns = zip(*padded_rows, strict=True) if rows else [()] * n_columns
        frame = pl.DataFrame(
            [
                pl.Series(name, [value or None for value in values], pl.String)
                for name, values in zip(names, columns, strict=True)
            ]
        )
        return RawBatch.from_frame(frame, first_row, blank_line_numbers)

    def _find_blank_lines(self, frame: pl.DataFrame, content: bytes) -> list[int] | None:
        """Return the row indices of the blank lines of `content`, or None if any other row may have too few fields.

        Polars pads a short row with nulls, so a truncated file would appear to have missing values.
        """
        if not frame[:, -1].has_nulls():
            return []
        separator = self._layout.separator
        separators_per_row = frame.width - 1
        n_missing_separators = separators_per_row * (frame.height + 1) - content.count(separator.encode())
        if b'"' in content:  # separators inside quoted values do not delimit fields
            strings = concatenate_string_columns(frame)
            n_missing_separators += int(strings.str.count_matches(separator, literal=True).sum())
        if not n_missing_separators:
            return []
        empty_indices = frame.select(pl.all_horizontal(pl.all().is_null())).to_series().arg_true()
        n_blank_lines = len(_NEWLINE_BEFORE_BLANK_LINE.findall(content))
        if len(empty_indices) == n_blank_lines and n_missing_separators == n_blank_lines * separators_per_row:
            return empty_indices.to_list()
        return None

    def _iterate_validated_rows(self, block: bytes, first_row: int) -> Iterator[list[str]]:
        """Yield the fields of each row. A non-empty row must reach the last named column and not exceed the header."""
        separator = self._layout.separator
        text = _decode_block(block, first_row)
        if '" ' in text:  # remove the spaces after quoted values, which strict parsing rejects
            text = re.sub(rf'(?m)((?:^|\{separator}) *(?:"[^"]*")+) *', r"\1", text)
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=self._has_spaces_before_quotes)
        n_columns = len(self.header)
        min_fields = max(number for number, name in enumerate(self.header, start=1) if name)
        row_number = first_row
        try:
            for fields in reader:
                misaligned_fields = fields if len(fields) < min_fields else fields[n_columns:]
                if "".join(misaligned_fields).strip():
                    raise TableFileError(
                        f"has {len(fields)} fields in row {row_number}, but {n_columns} in its header, "
                        f"row {self.header_row}. Complete or delete the row, quote any value with {separator!r} in it, "
                        "or pass --header-row if another row names the columns."
                    )
                yield fields
                row_number += 1
        except csv.Error:
            raise TableFileError(f"has a stray or unclosed quote in row {row_number}. Remove or double it.") from None


def _read_block(stream: IO[Any], block_bytes: int) -> bytes:
    """Read `block_bytes` from `stream`, and continue to the next line ending outside quotes.

    The search stops after `MAX_ROW_BYTES`, in case a quote is unbalanced.
    """
    data = _as_bytes(stream.read(block_bytes))
    segments = [data]
    n_quotes = data.count(b'"') if b'"' in data else 0  # the membership test is much faster than counting
    n_extra_bytes = 0
    while line := _as_bytes(stream.readline(MAX_ROW_BYTES)):
        if len(line) >= MAX_ROW_BYTES:
            raise TableFileError(f"has a line of more than {MAX_ROW_BYTES // 2**20} MiB, so it is not a table.")
        segments.append(line)
        n_quotes += line.count(b'"')
        n_extra_bytes += len(line)
        if n_quotes % 2 == 0 or n_extra_bytes > MAX_ROW_BYTES:
            break
    return b"".join(segments)


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _decode_block(block: bytes, first_line: int) -> str:
    try:
        return block.decode()
    except UnicodeDecodeError as error:
        raise TableFileError(_NOT_UTF8_MESSAGE.format(first_line + block.count(b"\n", 0, error.start))) from None


def _detect_layout(
    lines: list[str], separator: str, expected_names: Collection[str], header_row: int | None
) -> _CsvLayout:
    """Find the header in the first `lines` of a file, assuming `separator`, and score the result."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    end_line_numbers = []
    with suppress(csv.Error):  # with a wrong separator, an entire line is one field and can exceed the size limit
        for fields in itertools.islice(reader, HEADER_SEARCH_ROWS + (header_row or 0)):
            rows.append(fields)
            end_line_numbers.append(reader.line_num)
    try:
        header = find_header(rows, expected_names, header_row)
    except TableFileError:
        if separator == _SEPARATORS[0] and (rows or not lines):
            raise
        return _CsvLayout(score=(-1,), separator=separator, header=["?"], header_row=1, n_header_lines=1)
    n_columns = len(header.names)
    data_rows = [row for row in rows[header.row_index + 1 :] if "".join(row).strip()]
    n_regular_rows = sum(len(row) == n_columns for row in data_rows)
    is_tabular = n_columns > 1 and 2 * n_regular_rows >= len(data_rows)
    score = (header.n_matches, is_tabular, -header.row_index, n_columns, n_regular_rows == len(data_rows))
    return _CsvLayout(score, separator, header.names, header.row_index + 1, end_line_numbers[header.row_index])
