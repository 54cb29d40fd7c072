"""Parse the date and time notations of text files and workbooks. A time without an offset is interpreted as UTC.

All dates of a column have one format, and any of them may be followed by a time of day.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import polars as pl

DURATION_PATTERN = re.compile(r"^(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?$")
DATE_PATTERN = re.compile(
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})($|[T ]\d\d?:\d\d)"
)
DATETIME_TYPE = pl.Datetime("us")

_DATE_AND_TIME_PATTERN = r"^(?<date>.*?)(?:[T ](?<time>\d\d?:\d\d.*))?$"
_UNAMBIGUOUS_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y")
_YEAR_LAST_FORMATS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y")
_TIME_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M%#z", "%H:%M:%S%.f UTC", "%I:%M:%S %p", "%I:%M %p")


def detect_date_formats(
    batches: Iterable[pl.Series], user_format: str | None, training_format: str | None
) -> list[str]:
    """Return the formats that parse all `batches` of a column, or else those that parse the most distinct values.

    Iteration stops as soon as one format remains. `user_format` replaces the candidates in `_YEAR_LAST_FORMATS`;
    without it, `training_format` is an additional candidate.
    """
    if user_format:
        candidates = [user_format, *_UNAMBIGUOUS_FORMATS]
    else:
        candidates = [*_UNAMBIGUOUS_FORMATS, *_YEAR_LAST_FORMATS]
        if training_format:
            candidates.append(training_format)
    formats = list(dict.fromkeys(candidates))
    for strings in batches:
        unique_strings = strings.drop_nulls().unique()
        failure_counts = {date_format: parse_dates(unique_strings, date_format).null_count() for date_format in formats}
        min_failures = min(failure_counts.values())
        formats = [date_format for date_format, count in failure_counts.items() if count == min_failures]
        if len(formats) == 1 or min_failures:
            break
    return [user_format] if user_format in formats else formats


def parse_dates(strings: pl.Series, date_format: str) -> pl.Series:
    """Parse dates in `date_format`, each with an optional time of day. Any other string becomes null."""
    if "%Y" in date_format:  # require four digits, since %Y would parse "24" as a year in the first century
        year_pattern = r"\d{4}" if ":" in date_format else r"^[^:]*\d{4}"
        strings = strings.set(~strings.str.contains(year_pattern), None)
    timestamps = _parse_with_format(strings, date_format)
    if timestamps.count() == strings.count():
        return timestamps
    date_strings, time_strings = strings.str.extract_groups(_DATE_AND_TIME_PATTERN).struct.unnest().get_columns()
    dates = _parse_with_format(date_strings, date_format)
    return timestamps.fill_null(dates + _parse_times_of_day(time_strings)) if dates.count() else timestamps


def parse_durations(strings: pl.Series) -> pl.Series:
    """Parse `H:MM` or `H:MM:SS`, a time of day or a duration, to a duration. Any other string becomes null."""
    components = strings.str.extract_groups(DURATION_PATTERN.pattern).struct.unnest()
    hours, minutes, seconds = components.cast(pl.Float64).get_columns()
    microseconds = (hours * 3600 + minutes * 60 + seconds.fill_null(0)) * 1e6
    return microseconds.round().cast(pl.Int64).cast(pl.Duration("us"))


def _parse_with_format(strings: pl.Series, datetime_format: str) -> pl.Series:
    try:
        return strings.str.to_datetime(datetime_format, time_unit="us", strict=False).dt.replace_time_zone(None)
    except pl.exceptions.PolarsError:
        raise ValueError(f"{datetime_format!r} is not a date format. Give one such as %d/%m/%Y or %Y%m%d.") from None


def _parse_times_of_day(strings: pl.Series) -> pl.Series:
    """Parse times in any of `_TIME_FORMATS` to durations since midnight UTC. A null string means midnight."""
    epoch_strings = "1970-01-01 " + strings.fill_null("00:00")
    timestamps = epoch_strings.clear(len(strings)).cast(DATETIME_TYPE)
    for time_format in _TIME_FORMATS:
        if timestamps.has_nulls():
            timestamps = timestamps.fill_null(_parse_with_format(epoch_strings, f"%Y-%m-%d {time_format}"))
    return timestamps.to_physical().cast(pl.Duration("us"))
