"""Skip or reject the parts of a file that are not data: empty rows, unnamed columns and a row of totals.

An *empty row* has no value in any column. A *blank line* is an empty row that also lacks the field separators.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto

import polars as pl

from boscage.io.format_reader import FormatReader, RawBatch, TableFileError
from boscage.io.number_parser import DecimalSeparator, parse_numbers
from boscage.utils.formatting import format_count

_TOTAL_LABEL_PATTERN = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|gesamt\w*)\s*:?", re.IGNORECASE)
_TOTAL_RELATIVE_TOLERANCE = 1e-3


class EmptyRowPolicy(Enum):
    """Which empty rows are kept as data rows whose values are all missing."""

    SKIP_ALL = auto()
    KEEP_INTERIOR = auto()  # those above the last non-empty row, except blank lines
    KEEP_ALL = auto()


class RowFilter:
    """Filters the batches of a `FormatReader` to their data rows. If `is_parquet`, every row is a data row."""

    def __init__(self, is_parquet: bool, decimal_separator: DecimalSeparator) -> None:
        self._is_parquet = is_parquet
        self._decimal_separator = decimal_separator._replace(is_confirmed=True)
        self.notices: dict[str, None] = {}  # an ordered set
        self.n_skipped_rows = 0

    def iterate_batches(
        self, reader: FormatReader, float_indices: Collection[int], policy: EmptyRowPolicy
    ) -> Iterator[RawBatch]:
        """Yield the filtered batches of `reader`. `n_skipped_rows` is set when the iteration completes."""
        n_skipped_rows = 0
        last_non_empty = None
        pending_row_numbers = pl.Series(dtype=pl.Int64)  # empty rows that no non-empty row has followed yet
        for batch in reader.iterate_batches(float_indices):
            self._check_unnamed_columns(reader, batch)
            if self._is_parquet:
                yield batch
                continue
            non_empty = batch.drop_rows(_find_empty_rows(batch))
            if non_empty.n_rows:
                last_non_empty = non_empty
            if policy is EmptyRowPolicy.KEEP_INTERIOR:
                n_pending = len(pending_row_numbers)
                if non_empty.n_rows and n_pending:
                    n_skipped_rows -= n_pending
                    yield RawBatch([column.clear(n_pending) for column in batch.columns], pending_row_numbers)
                    pending_row_numbers = pending_row_numbers.clear()
                is_blank_line = batch.row_numbers.is_in(batch.blank_line_numbers)
                is_trailing = batch.row_numbers > (non_empty.row_numbers[-1] if non_empty.n_rows else 0)
                trailing_row_numbers = batch.row_numbers.filter(is_trailing & ~is_blank_line)
                pending_row_numbers = pl.concat([pending_row_numbers, trailing_row_numbers])
                filtered = batch.drop_rows(is_trailing | is_blank_line)
            else:
                filtered = batch if policy is EmptyRowPolicy.KEEP_ALL else non_empty
            n_skipped_rows += batch.n_rows - filtered.n_rows
            yield filtered
        if last_non_empty is not None:
            self._reject_totals_row(reader, last_non_empty)
        self.n_skipped_rows = n_skipped_rows
        if n_skipped_rows:
            self.notices[f"Skipped {format_count(n_skipped_rows, 'empty row')}."] = None

    def _check_unnamed_columns(self, reader: FormatReader, batch: RawBatch) -> None:
        """Reject an unnamed column with values, unless it is a row index: the first column, or any in Parquet."""
        for index, column in enumerate(batch.columns):
            if reader.header[index] or _get_blank_mask(column).all():
                continue
            if index > 0 and not self._is_parquet:
                raise TableFileError(
                    f"has no name for column {index + 1} in its header, row {reader.header_row}. "
                    "Name the column, or pass --header-row if another row names the columns."
                )
            self.notices["Left out the column without a name, which labels the rows."] = None

    def _reject_totals_row(self, reader: FormatReader, last_batch: RawBatch) -> None:
        """Raise TableFileError if the last row of `last_batch` holds column totals, which would be read as data.

        A label such as "Total" could be a category, so the file is read again to compare the sums.
        """
        last_values = (column[-1] for column in last_batch.columns)
        strings = (str(value).strip() for value in last_values if value is not None)
        if not _TOTAL_LABEL_PATTERN.fullmatch(next(filter(None, strings), "")):
            return
        totals = {}
        for index, column in enumerate(last_batch.columns):
            if total := parse_numbers(column[-1:].cast(pl.String).str.strip_chars(), self._decimal_separator)[0]:
                totals[index] = total
        # The sums and the counts include the last row.
        sums = dict.fromkeys(totals, 0.0)
        nonzero_counts = dict.fromkeys(totals, 0)
        for batch in reader.iterate_batches(()):
            for index in totals:
                values = parse_numbers(batch.columns[index].str.strip_chars(), self._decimal_separator)
                sums[index] += float(values.sum())
                nonzero_counts[index] += int((values != 0).sum())
        for index, total in totals.items():
            if nonzero_counts[index] > 2 and math.isclose(sums[index], 2 * total, rel_tol=_TOTAL_RELATIVE_TOLERANCE):
                raise TableFileError(f"ends with a row of totals, row {last_batch.row_numbers[-1]}. Delete that row.")


def _get_blank_mask(column: pl.Series) -> pl.Series:
    """Return a mask of the values that are null or only whitespace."""
    return column.str.strip_chars().fill_null("") == "" if column.dtype == pl.String else column.is_null()


def _find_empty_rows(batch: RawBatch) -> pl.Series:
    """Return a mask of the empty rows. Cheap and dense columns are tested first, so that the loop exits early."""
    first_column, *other_columns = sorted(
        batch.columns, key=lambda column: (column.dtype == pl.String, column.null_count())
    )
    is_empty = _get_blank_mask(first_column)
    for column in other_columns:
        if not is_empty.any():
            break
        if column.filter(is_empty).count():
            is_empty &= _get_blank_mask(column)
    return is_empty
