"""Read one sheet of a workbook, in a single batch, as the strings that a CSV export of its values would contain."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import polars as pl

from boscage.io.format_reader import (
    HEADER_SEARCH_ROWS,
    HeaderRow,
    RawBatch,
    ReadOptions,
    TableFileError,
    check_column_count,
    find_header,
    normalize_column_name,
    reject_unused_options,
)
from boscage.utils.formatting import format_count
from boscage.utils.optional_dependencies import require_extra

_MIDNIGHT_PATTERN = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
_DATE_AND_HOUR_PATTERN = r"^\d{4}-\d\d-\d\d \d\d"
_MAX_DURATION = timedelta(days=366)  # a workbook stores times of day and durations as dates just after its epoch


class ExcelReader:
    """A `FormatReader` for workbooks, which selects the sheet and detects the header."""

    separator: str | None = None

    def __init__(self, path: Path, options: ReadOptions, expected_names: Collection[str]) -> None:
        reject_unused_options("a workbook", encoding=options.encoding)
        require_extra("excel", "Reading a workbook")
        import fastexcel

        self.sample_columns: list[pl.Series] = []
        self.notices: list[str] = []
        try:
            self._workbook = fastexcel.read_excel(path.read_bytes())
            sheet, header = self._select_sheet(options, expected_names)
            self.header = header.names
            self.header_row = header.row_index + 1
            self._frame = self._read_sheet(sheet, options.decimal_separator)[self.header_row :]
        except fastexcel.FastExcelError:
            raise TableFileError(
                "is not a workbook, or is a damaged or locked one. Save it again, or unpack it."
            ) from None

    def iterate_batches(self, float_indices: Collection[int]) -> Iterator[RawBatch]:
        yield RawBatch.from_frame(self._frame, self.header_row + 1)

    def _select_sheet(self, options: ReadOptions, expected_names: Collection[str]) -> tuple[Any, HeaderRow]:
        """Return the first sheet with the most `expected_names`, and its header.

        The candidates are the sheets that match `options.sheet` or, if that is None, the visible sheets.
        """
        sheet_names = self._workbook.sheet_names
        candidate_names = [
            name
            for name in sheet_names
            if options.sheet is None or normalize_column_name(name) == normalize_column_name(options.sheet)
        ]
        if not candidate_names:
            raise TableFileError(
                f"has no sheet {options.sheet!r}. Give --sheet one of {', '.join(map(repr, sheet_names))}."
            )
        n_expected = len(set(map(normalize_column_name, expected_names)))
        candidates = []
        last_error = TableFileError("has no visible sheet. Name one with --sheet.")
        for name in candidate_names:
            sheet = self._load_sheet(name, "string")
            check_column_count(sheet.width)
            if options.sheet is None and sheet.visible != "visible":
                continue
            try:
                first_rows = sheet.to_polars().head(HEADER_SEARCH_ROWS + (options.header_row or 0)).rows()
                header = find_header(first_rows, expected_names, options.header_row)
            except TableFileError as error:
                last_error = error
                continue
            candidates.append((sheet, header))
            if header.n_matches == n_expected:
                break
        if not candidates:
            raise last_error
        sheet, header = max(candidates, key=lambda candidate: candidate[1].n_matches)
        if len(candidate_names) > 1:
            self.notices.append(f"Read the sheet {sheet.name!r}, one of {len(sheet_names)}; --sheet chooses another.")
        return sheet, header

    def _load_sheet(self, name: str, dtype: Any) -> Any:
        return self._workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)

    def _read_sheet(self, sheet: Any, decimal_separator: str | None) -> pl.DataFrame:
        """Return every row of `sheet` as strings."""
        record_batch, error_report = sheet.to_arrow_with_errors()
        errors = error_report.errors if error_report else []
        if errors:
            self.notices.append(
                f"Read {format_count(len(errors), 'cell')} with an error such as #N/A as missing, "
                f"the first in row {min(error.position[0] for error in errors) + 1}."
            )
        # fastexcel formats numbers with nine decimals, so they are also loaded as floats.
        float_frame = self._load_sheet(sheet.name, "float").to_polars()
        columns = []
        for strings, floats in zip(pl.DataFrame(record_batch), float_frame, strict=True):
            is_rounded = (strings.cast(pl.Float64, strict=False) != floats).fill_null(False)
            columns.append(floats.cast(pl.String).zip_with(is_rounded, strings))
        if any(strings.str.contains(_DATE_AND_HOUR_PATTERN).any() for strings in columns):
            duration_frame = self._load_sheet(sheet.name, "duration").to_polars()
            columns = list(map(_format_temporal_column, columns, duration_frame))
        if decimal_separator == ",":
            # The option describes numbers entered as text, so numeric cells are reformatted to match it. They are
            # identified by loading the sheet as booleans, which makes text cells null.
            boolean_frame = self._load_sheet(sheet.name, "boolean").to_polars()
            columns = [
                strings.str.replace(".", ",", literal=True).zip_with(booleans.is_not_null(), strings)
                for strings, booleans in zip(columns, boolean_frame, strict=True)
            ]
        return pl.DataFrame(columns)


def _format_temporal_column(strings: pl.Series, durations: pl.Series) -> pl.Series:
    """Reformat times of day and durations as `H:MM:SS`, and dates without a midnight time.

    fastexcel formats all three as datetimes. `durations` holds the same cells as offsets from the workbook's epoch.
    """
    if durations.count() and (durations < _MAX_DURATION).all():
        duration_strings = durations.dt.total_hours().cast(pl.String) + strings.str.replace(_DATE_AND_HOUR_PATTERN, "")
        return duration_strings.fill_null(strings).alias(strings.name)
    return strings.str.replace(_MIDNIGHT_PATTERN, "$1")
