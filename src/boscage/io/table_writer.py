"""Write a table in batches, atomically, and escape text that a spreadsheet would evaluate as a formula."""

from __future__ import annotations

import gzip
import io
import math
import shutil
import sys
import tempfile
from collections.abc import Iterable
from datetime import date, time, timedelta
from pathlib import Path
from typing import IO, Any

import polars as pl

from boscage.io.series import TEXT_TYPES, concatenate_string_columns
from boscage.utils.atomic_write import write_atomically
from boscage.utils.optional_dependencies import require_extra

FORMULA_PATTERN = r"^([\t\r\n]|\s*[-=+@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"

_EMBEDDED_FORMULA_PATTERN = r"[,;\t]\s*[-=+@]"
_SIGNED_NUMBER_PATTERN = r"^[-+][0-9.,]+([eE][-+]?[0-9]+)?$"
_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}
_MAX_EXCEL_DIGITS = 15  # a longer integer is written as text, because Excel would round it
_MAX_IN_MEMORY_BYTES = 2**24  # longer output for stdout is buffered in a temporary file


def check_output_format(path: Path | None) -> None:
    """Raise the error that `write_table` would raise for the suffix of `path`, before the table is computed."""
    if path is None:
        return
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        require_extra("excel", "Writing a workbook")
    elif suffix != ".parquet" and _get_uncompressed_suffix(path) not in _SEPARATOR_BY_SUFFIX:
        raise ValueError(f"Cannot write {path.name}. End the output's name in .csv, .tsv, .csv.gz, .parquet or .xlsx.")


def write_table(table: pl.DataFrame | Iterable[pl.DataFrame], path: Path | None) -> None:
    """Write a frame, or one or more frames with the same columns, in the format given by the suffix of `path`.

    If `path` is None, CSV is written to standard output after the last frame has been produced.
    """
    batches = [table] if isinstance(table, pl.DataFrame) else table
    if path is None:
        with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as buffer:
            _write_csv(batches, buffer, ",")
            buffer.seek(0)
            shutil.copyfileobj(buffer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    check_output_format(path)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        match path.suffix.lower():
            case ".parquet":
                _write_parquet(batches, file, temporary_path.parent if temporary_path.is_file() else None)
            case ".xlsx":
                _write_workbook(batches, file)
            case ".gz":
                with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as gzip_file:
                    _write_csv(batches, gzip_file, _SEPARATOR_BY_SUFFIX[_get_uncompressed_suffix(path)])
            case suffix:
                _write_csv(batches, file, _SEPARATOR_BY_SUFFIX[suffix])


def _get_uncompressed_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _write_csv(batches: Iterable[pl.DataFrame], file: IO[bytes] | gzip.GzipFile, separator: str) -> None:
    """Write a header and `batches` as delimited text, escaping formulas in both."""

    def write_columns(escaped_columns: Iterable[pl.Series]) -> None:
        # Polars interprets some names as patterns.
        frame = pl.DataFrame([column.alias(str(index)) for index, column in enumerate(escaped_columns)])
        # A spreadsheet may also split at other separators, but never inside quotes.
        has_embedded_formula = concatenate_string_columns(frame).str.contains(_EMBEDDED_FORMULA_PATTERN).any()
        quote_style: Any = "non_numeric" if has_embedded_formula else "necessary"
        buffer = io.BytesIO()
        frame.write_csv(buffer, include_header=False, separator=separator, quote_style=quote_style)
        file.write(buffer.getbuffer())

    for batch_index, batch in enumerate(batches):
        if batch_index == 0:
            names = _escape_formulas(pl.Series(batch.columns))
            write_columns(names.slice(index, 1) for index in range(batch.width))
        write_columns(_escape_formulas(column.alias("values")) for column in batch)


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, except for signed numbers.

    Durations, which Polars cannot write to CSV, are converted to seconds.
    """
    if column.dtype == pl.Duration:
        return column.dt.total_seconds(fractional=True)
    if column.dtype not in TEXT_TYPES:
        return column
    strings = column.cast(pl.String)
    is_formula = strings.str.contains(FORMULA_PATTERN)
    if not is_formula.any():
        return strings
    return ("'" + strings).zip_with(is_formula & ~strings.str.contains(_SIGNED_NUMBER_PATTERN), strings)


def _write_parquet(batches: Iterable[pl.DataFrame], file: IO[bytes], scratch_directory: Path | None) -> None:
    """Write `batches` to temporary files and concatenate those, because Polars cannot append to a Parquet file."""
    with tempfile.TemporaryDirectory(prefix=".boscage-", dir=scratch_directory) as directory:
        batch_paths = []
        for index, batch in enumerate(batches):
            batch_path = Path(directory, str(index))
            with batch_path.open("wb") as batch_file:
                batch.write_parquet(batch_file, compression="lz4")
            batch_paths.append(batch_path)
        pl.scan_parquet(batch_paths, glob=False, hive_partitioning=False).sink_parquet(file)


def _write_workbook(batches: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """Write a header and `batches` to one sheet, in constant memory."""
    import xlsxwriter

    options = {"constant_memory": True, "remove_timezone": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    with xlsxwriter.Workbook(file, options) as workbook:
        sheet = workbook.add_worksheet()
        text_format = workbook.add_format({"quote_prefix": True})  # the cell remains text after it is edited
        row_index = 0
        for batch in batches:
            if max(row_index, 1) + batch.height > sheet.xls_rowmax or batch.width > sheet.xls_colmax:
                raise ValueError(
                    f"A workbook holds at most {sheet.xls_rowmax - 1:,} rows and {sheet.xls_colmax:,} columns. "
                    "Write a .csv or .parquet file."
                )
            rows = [batch.columns, *batch.rows()] if row_index == 0 else batch.rows()
            for row in rows:
                for column_index, value in enumerate(row):
                    _write_cell(sheet, row_index, column_index, value, text_format)
                row_index += 1


def _write_cell(sheet: Any, row_index: int, column_index: int, value: Any, text_format: Any) -> None:
    """Write `value` with its native Excel type, or as text if Excel cannot represent it."""
    match value:
        case None:
            pass
        case bool():
            sheet.write_boolean(row_index, column_index, value)
        case int() if abs(value) < 10**_MAX_EXCEL_DIGITS:
            sheet.write_number(row_index, column_index, value)
        case float() if math.isfinite(value):
            sheet.write_number(row_index, column_index, value)
        case date() | time() | timedelta():
            sheet.write_datetime(row_index, column_index, value)
        case _:
            error_code = sheet.write_string(row_index, column_index, str(value), text_format)
            if error_code:
                raise ValueError(
                    f"A cell holds at most {sheet.xls_strmax:,} characters in a workbook. Write a .csv file."
                )
