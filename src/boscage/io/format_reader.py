"""Define the interface and the helpers that the readers of all file formats have in common.

A `FormatReader` is an open file with a header. It yields the rows below the header in batches that fit in memory, and
raises `TableFileError`. A row *number* starts at 1, as in a spreadsheet; an *index* starts at 0.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import polars as pl

MAX_COLUMNS = 10_000
HEADER_SEARCH_ROWS = 60


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a file. An option that is None is detected from the file."""

    missing_markers: tuple[str, ...] = ()
    decimal_separator: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None


class TableFileError(ValueError):
    """A file cannot be read as a table. The message omits its subject; `TableReader` prepends the path."""


class RawBatch(NamedTuple):
    """Consecutive rows of a file before type inference.

    `blank_line_numbers` holds the row numbers of the lines of a text file that have neither values nor separators.
    """

    columns: list[pl.Series]
    row_numbers: pl.Series
    blank_line_numbers: Sequence[int] = ()

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, first_row: int, blank_line_numbers: Sequence[int] = ()) -> RawBatch:
        row_numbers = pl.int_range(first_row, first_row + frame.height, eager=True)
        return cls(frame.get_columns(), row_numbers, blank_line_numbers)

    @property
    def n_rows(self) -> int:
        return len(self.row_numbers)

    def drop_rows(self, is_dropped: pl.Series) -> RawBatch:
        if not is_dropped.any():
            return self
        return RawBatch([column.filter(~is_dropped) for column in self.columns], self.row_numbers.filter(~is_dropped))


class FormatReader(Protocol):
    """An open file in one format."""

    header: list[str]  # may contain empty and duplicate names
    header_row: int  # the row number of the header, or 0 if the format stores names as metadata
    separator: str | None  # the field separator of a text file, and otherwise None
    sample_columns: list[pl.Series]  # the first rows of a text file, and otherwise empty
    notices: list[str]

    def iterate_batches(self, float_indices: Collection[int]) -> Iterator[RawBatch]:
        """Yield at least one batch.

        The columns of a text file or workbook are strings, but those in `float_indices` may already be floats.
        """


class HeaderRow(NamedTuple):
    """A candidate header. `n_matches` is the number of expected names among its `names`."""

    n_matches: int
    row_index: int
    names: list[str]


def find_header(
    rows: Sequence[Sequence[str | None]], expected_names: Collection[str], header_row: int | None
) -> HeaderRow:
    """Return the header among the first `rows` of a file, which is row number `header_row` if that is specified.

    Otherwise it is the row with the most `expected_names`, and among those the first that has more than half as many
    values as the fullest row. Data can repeat a column name, so a row below the first of the fullest rows qualifies
    only if it contains all of two or more expected names.
    """
    stripped_rows = [[(value or "").strip() for value in row] for row in rows]
    value_counts = list(map(_count_header_values, stripped_rows))
    max_count = max(value_counts, default=0)
    if not max_count:
        raise TableFileError("is empty.")
    if header_row and not any(map(any, stripped_rows[header_row - 1 : header_row])):
        raise TableFileError(f"has nothing in row {header_row}. Give --header-row the row that names the columns.")

    expected = set(map(normalize_column_name, expected_names))
    candidates = []
    for row_index, row in enumerate(stripped_rows):
        normalized_names = normalize_column_name("\0".join(row)).split("\0")  # one call for the entire row
        candidates.append(HeaderRow(len(expected.intersection(normalized_names)), row_index, row))
    if header_row:
        return candidates[header_row - 1]

    first_fullest_index = value_counts.index(max_count)
    return max(
        (row for row in candidates if row.row_index <= first_fullest_index or row.n_matches == len(expected) > 1),
        key=lambda row: (row.n_matches, 2 * value_counts[row.row_index] > max_count, -row.row_index),
    )


def check_column_count(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise TableFileError(
            f"has {n_columns:,} columns, but the limit is {MAX_COLUMNS:,}. Remove some, or use Python."
        )


def reject_unused_options(format_description: str, **options: object) -> None:
    """Raise TableFileError if any of `options`, which do not apply to the file format, is set."""
    for name, value in options.items():
        if value is not None:
            flag = "--" + name.replace("_", "-")
            raise TableFileError(f"is {format_description}, for which {flag} has no meaning. Leave it out.")


def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared. Spaces become underscores, as in LightGBM's feature names."""
    return unicodedata.normalize("NFKC", name).strip().casefold().replace(" ", "_")


def _count_header_values(row: list[str]) -> int:
    """Count the non-empty values of `row`.

    If the row extends beyond the second column, its first value always counts, because an index column is unnamed.
    """
    if any(row[2:]):
        return 1 + sum(map(bool, row[1:]))
    return sum(map(bool, row))
