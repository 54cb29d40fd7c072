"""Parse a column of strings, as in a CSV file, to numbers, booleans, dates, durations or categories.

A column gets a type only if every non-missing value parses as that type. If nearly all values do, the column is
rejected: reading prices as categories because of one typing error would silently produce a poor model.

`infer_and_parse` needs the complete column. `parse_as_fitted` parses each value independently, so it accepts batches of
any size.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from boscage.data.columns import Column
from boscage.data.values import normalize_text
from boscage.io.date_parser import DATE_PATTERN, DATETIME_TYPE, DURATION_PATTERN, parse_dates, parse_durations
from boscage.io.number_parser import (
    DECORATED_NUMBER_PATTERN,
    NUMBER_PATTERN,
    DecimalSeparator,
    describe_number_error,
    parse_numbers,
    parse_plain_numbers,
)
from boscage.io.series import get_missing_mask, get_unique_values, map_strings

DEFAULT_MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
SAMPLE_ROWS = 1000

_MIN_MATCH_FRACTION = 0.8  # if this fraction of a sample has a type, every value of the column must have it
# Up to this many distinct values, such as "36 months" and "60 months", categories are as informative as numbers.
_MAX_LOW_CARDINALITY = 20
_PROBE_ROWS = 20  # a test is run on these first rows before the entire column, which it usually makes unnecessary
_BOOLEAN_BY_STRING = {"true": True, "false": False}

_NON_IDENTIFIER_PATTERN = re.compile(r"^[-+]|[.,:/-]")
_ZERO_PADDED_PATTERN = re.compile("0[0-9]+")
_LONG_INTEGER_PATTERN = re.compile("[0-9]{16,}")
_MIN_LONG_INTEGER = 1e15  # the smallest number that matches `_LONG_INTEGER_PATTERN` without leading zeros
_REGION_CODE_PATTERN = re.compile("(?!NA|NO|OK)[A-Z]{2}")


@dataclass(frozen=True)
class ColumnFormat:
    """The conventions for parsing one column.

    `resolve_date_formats` takes some values of the column, and returns the formats that parse the entire column.
    """

    missing_markers: tuple[str, ...]
    decimal_separator: DecimalSeparator
    user_date_format: str | None
    resolve_date_formats: Callable[[pl.Series], list[str]]


class ValueParseError(ValueError):
    """The value at `row_index` is invalid. The message omits its subject and the final period; the caller adds them."""

    def __init__(self, row_index: int, message: str) -> None:
        super().__init__(message)
        self.row_index = row_index


def infer_and_parse(strings: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Infer the type of a complete column, and parse `strings` as that type."""
    # With a user's format such as %Y%m%d, dates can also be valid numbers.
    has_user_dates = column_format.user_date_format and _is_date_sample(
        list(_iterate_clean_strings(strings.head(SAMPLE_ROWS).to_list(), column_format)), column_format
    )
    if not has_user_dates and (numbers := _try_parse_plain_numbers(strings, column_format)) is not None:
        if not numbers.count() or (_may_be_identifiers(strings, numbers) and _are_identifiers(strings, column_format)):
            return _normalize_categories(strings, column_format)
        return numbers
    if (booleans := _try_parse_booleans(strings, column_format)) is not None:
        return booleans
    unique_strings = get_unique_values(strings, max_count=SAMPLE_ROWS)
    sample = list(dict.fromkeys(_iterate_clean_strings(unique_strings, column_format)))
    if sample and all(map(DURATION_PATTERN.match, sample)):
        cleaned = clean_strings(strings, column_format)
        durations = parse_durations(cleaned)
        if durations.count() == cleaned.count():
            return durations

    # Many rows may hold a placeholder such as "unknown", so a high-cardinality column is classified by a sample of its
    # distinct values, and any other column by a sample of its rows.
    is_high_cardinality = len(sample) > _MAX_LOW_CARDINALITY
    if not is_high_cardinality and (
        column_format.user_date_format or any(DATE_PATTERN.match(text) or NUMBER_PATTERN.match(text) for text in sample)
    ):
        non_missing = clean_strings(strings, column_format).drop_nulls()
        sample = non_missing.gather_every(len(non_missing) // SAMPLE_ROWS + 1).to_list()
    if _is_date_sample(sample, column_format):
        return _parse_date_column(clean_strings(strings, column_format), column_format)
    number_matches = [
        NUMBER_PATTERN.match(text) or (is_high_cardinality and DECORATED_NUMBER_PATTERN.match(text)) for text in sample
    ]
    if _has_enough_matches(number_matches) and not _are_identifiers(strings, column_format):
        return _parse_number_column(clean_strings(strings, column_format), column_format)
    return _normalize_categories(strings, column_format)


def parse_as_fitted(column: Column, strings: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Parse `strings` as the kind of the fitted `column`, or raise ValueParseError."""
    if column.kind == "empty":
        return pl.Series(dtype=pl.Null).extend_constant(None, len(strings))
    if column.is_text:
        return _match_fitted_categories(strings, column, column_format)
    if column.kind == "number" and (numbers := _try_parse_plain_numbers(strings, column_format)) is not None:
        return numbers
    if column.kind == "boolean" and (booleans := _try_parse_booleans(strings, column_format)) is not None:
        return booleans
    cleaned = clean_strings(strings, column_format)
    if column.kind == "datetime":
        return _parse_date_column(cleaned, column_format)
    if column.kind == "duration":
        durations = parse_durations(cleaned)
        _check_all_parsed(durations, cleaned, "is not a time such as 14:05:00. Correct it")
        return durations
    if column.kind == "category":
        integers = cleaned.cast(pl.Int64, strict=False)  # a float would round long identifiers
        if integers.count() == cleaned.count():
            return integers
    cleaned = cleaned.str.replace("(?i)^true$", "1").str.replace("(?i)^false$", "0")
    if column.kind == "boolean":
        numbers = parse_numbers(cleaned, column_format.decimal_separator)
        booleans = numbers.set(~numbers.is_in([0.0, 1.0]), None).cast(pl.Boolean)
        _check_all_parsed(booleans, cleaned, "is neither true nor false. Correct it")
        return booleans
    return _parse_number_column(cleaned, column_format)


def parse_as_categories(strings: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Normalize a column that the user declared as text, in which `DEFAULT_MISSING_MARKERS` are also categories."""
    return _normalize_categories(strings, column_format, default_markers=())


def clean_strings(strings: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Strip surrounding whitespace, and replace empty strings and missing markers with null."""
    stripped = strings.str.strip_chars()
    is_missing = stripped.is_in(["", *DEFAULT_MISSING_MARKERS, *column_format.missing_markers])
    return stripped.set(is_missing.fill_null(False), None)


def has_non_identifier_values(sample: pl.Series) -> bool:
    """Return whether a `sample` of plain numbers rules out that `infer_and_parse` reads its column as identifiers."""
    return any(map(_NON_IDENTIFIER_PATTERN.search, get_unique_values(sample)))


def _iterate_clean_strings(values: Iterable[str | None], column_format: ColumnFormat) -> Iterator[str]:
    """Iterate over the non-null results of `clean_strings` for Python `values`."""
    markers = {"", *DEFAULT_MISSING_MARKERS, *column_format.missing_markers}
    return (text for text in map(str.strip, filter(None, values)) if text not in markers)


def _normalize_categories(
    strings: pl.Series, column_format: ColumnFormat, default_markers: tuple[str, ...] = DEFAULT_MISSING_MARKERS
) -> pl.Series:
    """Apply `normalize_text` to `strings`, and replace missing markers with null."""
    originals = get_unique_values(strings)
    normalized = list(map(normalize_text, originals))
    # Among codes such as EU and US, NA means North America or Namibia.
    if "NA" in normalized and any(map(_REGION_CODE_PATTERN.fullmatch, normalized)):
        default_markers = tuple(marker for marker in default_markers if marker != "NA")
    markers = {"", *default_markers, *column_format.missing_markers}
    replacements = {
        old: None if new in markers else new
        for old, new in zip(originals, normalized, strict=True)
        if new != old or new in markers
    }
    return map_strings(strings, replacements, pl.String)


def _match_fitted_categories(strings: pl.Series, column: Column, column_format: ColumnFormat) -> pl.Series:
    """Replace each string with the category of `column` that equals it, exactly or after normalization.

    The fitted categories may be unnormalized. A string without a match is only normalized.
    """
    exact_categories = set(column.categories).difference(column_format.missing_markers)
    unmatched = [text for text in get_unique_values(strings) if text not in exact_categories]
    if not unmatched:
        return strings
    # Later entries take precedence.
    category_by_text = (
        dict.fromkeys(["", *DEFAULT_MISSING_MARKERS])
        | {normalize_text(str(category)): category for category in column.categories}
        | {str(category): category for category in exact_categories}
        | dict.fromkeys(column_format.missing_markers)
    )
    replacements = {}
    for text in unmatched:
        normalized = normalize_text(text)
        category = category_by_text.get(text, category_by_text.get(normalized, normalized))
        if category != text:
            replacements[text] = category
    return map_strings(strings, replacements, pl.String)


def _try_parse_booleans(strings: pl.Series, column_format: ColumnFormat) -> pl.Series | None:
    """Parse `strings` as booleans. Returns None if a value is neither true nor false, or if all are missing."""
    for subset in strings.head(_PROBE_ROWS), strings:
        boolean_by_text = {
            text: _BOOLEAN_BY_STRING.get(cleaned.lower())
            for text in get_unique_values(subset)
            for cleaned in _iterate_clean_strings([text], column_format)
        }
        if None in boolean_by_text.values():
            return None
    return map_strings(strings, boolean_by_text, pl.Boolean) if boolean_by_text else None


def _try_parse_plain_numbers(strings: pl.Series, column_format: ColumnFormat) -> pl.Series | None:
    """Parse the common case, only plain numbers and missing values, in about one pass. Otherwise return None."""
    decimal_character = column_format.decimal_separator.character
    if not decimal_character:
        return None
    for subset in strings.head(_PROBE_ROWS), strings:
        numbers = parse_plain_numbers(subset, decimal_character)
        if numbers.count() < subset.count():
            unparsed = get_unique_values(subset.filter(get_missing_mask(numbers)))
            if any(_iterate_clean_strings(unparsed, column_format)):
                return None
    for marker in column_format.missing_markers:  # a marker can be a valid number, such as -999
        is_marker = strings == marker
        if is_marker.any():
            numbers = numbers.set(is_marker, None)
    return numbers


def _is_date_sample(sample: list[str], column_format: ColumnFormat) -> bool:
    """Return whether enough of `sample` matches `DATE_PATTERN` or parses in the user's date format."""
    is_date = [bool(DATE_PATTERN.match(text)) for text in sample]
    if column_format.user_date_format:
        timestamps = parse_dates(pl.Series(sample, dtype=pl.String), column_format.user_date_format).to_physical()
        is_date = [is_match or timestamp is not None for is_match, timestamp in zip(is_date, timestamps, strict=True)]
    return _has_enough_matches(is_date)


def _has_enough_matches(matches: Sequence[object]) -> bool:
    return bool(matches) and sum(map(bool, matches)) >= _MIN_MATCH_FRACTION * len(matches)


def _are_identifiers(strings: pl.Series, column_format: ColumnFormat) -> bool:
    """Return whether numeric parsing would lose distinguishing digits: leading zeros, or more than a float64 holds."""
    for subset in strings.head(_PROBE_ROWS), strings:
        unique_strings = list(_iterate_clean_strings(get_unique_values(subset), column_format))
        if any(map(_NON_IDENTIFIER_PATTERN.search, unique_strings)):
            return False
    if any(map(_ZERO_PADDED_PATTERN.fullmatch, unique_strings)):
        return True
    sample = _iterate_clean_strings(strings.head(SAMPLE_ROWS).to_list(), column_format)
    return _has_enough_matches(list(map(_LONG_INTEGER_PATTERN.fullmatch, sample)))


def _may_be_identifiers(strings: pl.Series, numbers: pl.Series) -> bool:
    """Test a cheap necessary condition for `_are_identifiers`, which most numeric columns fail."""
    # Strings sort as "0" < "0.5" < "00" < "09" < "0:" < "1", so this range holds the zero-padded ones.
    return ((strings >= "00") & (strings < "0:")).any() or (numbers >= _MIN_LONG_INTEGER).any()


def _parse_number_column(cleaned: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Parse the result of `clean_strings` as numbers, or raise ValueParseError."""
    numbers = parse_numbers(cleaned, column_format.decimal_separator)
    rejected = cleaned.filter(numbers.is_null()).drop_nulls()
    if len(rejected):
        _check_all_parsed(numbers, cleaned, describe_number_error(rejected[0], column_format.decimal_separator))
    return numbers


def _parse_date_column(cleaned: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Parse the result of `clean_strings` as dates. Raises ValueParseError if a date is invalid or ambiguous."""
    unique_strings = cleaned.drop_nulls().unique(maintain_order=True)
    if not len(unique_strings):
        return cleaned.cast(DATETIME_TYPE)
    unique_timestamps, *alternatives = (
        parse_dates(unique_strings, date_format) for date_format in column_format.resolve_date_formats(unique_strings)
    )
    timestamps = cleaned.replace_strict(
        unique_strings, unique_timestamps, default=None, return_dtype=unique_timestamps.dtype
    )
    _check_all_parsed(
        timestamps,
        cleaned,
        "is not a date like the others. Write it as YYYY-MM-DD, or pass a --date-format such as %d/%m/%y, "
        "or --missing if it stands for a missing value",
    )
    for alternative in alternatives:
        is_ambiguous = alternative != unique_timestamps
        if is_ambiguous.any():
            row_index = (cleaned == unique_strings.filter(is_ambiguous)[0]).arg_true()[0]
            raise ValueParseError(
                row_index, "may have the day or the month first. Pass a --date-format such as %d/%m/%Y"
            )
    return timestamps


def _check_all_parsed(parsed: pl.Series, cleaned: pl.Series, error_message: str) -> None:
    """Raise ValueParseError at the first row that is null in `parsed` but not in `cleaned`."""
    is_rejected = parsed.is_null() & cleaned.is_not_null()
    if is_rejected.any():
        raise ValueParseError(is_rejected.arg_true()[0], error_message)
