"""Parse the number notations of text files and workbooks.

Once the decimal separator of a file is known, each value is parsed independently. A value such as 1.250 is
*ambiguous*, because its point may be a decimal separator or a thousands separator.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import polars as pl

# Type inference classifies a column with these patterns before parsing it. A decorated number has a unit, a currency
# symbol or parentheses.
NUMBER_PATTERN = re.compile(
    r"(?i)[-+\u2212]?(([1-9]\d{0,2}([.,\s'\u2019]\d{3})+|\d+|(?=[.,]\d))([.,]\d*)?(e[-+]?\d+)?|inf|infinity|nan)$"
)
_CURRENCY = r"[$\xa2-\xa5\u0e3f\u20a0-\u20cf]"
DECORATED_NUMBER_PATTERN = re.compile(
    rf"[-+\u2212(]?{_CURRENCY}?\s?-?\d[\d.,'\s]*({_CURRENCY}|%|°?[a-zA-Z]{{1,4}})?\)?$"
)

_AMBIGUOUS_TEMPLATE = r"^[-+−]?[1-9]\d{0,2}[%s]\d{3}$"  # noqa: RUF001
_AMBIGUOUS_PATTERN = _AMBIGUOUS_TEMPLATE % ".,"
_OPPOSITE_SEPARATOR = {".": ",", ",": "."}


class DecimalSeparator(NamedTuple):
    """The decimal separator of a file. If `character` is None, it is detected for each value.

    Only if `is_confirmed` does the opposite character in an ambiguous value count as a thousands separator.
    """

    character: str | None
    is_confirmed: bool = False


def detect_decimal_separator(columns: list[pl.Series]) -> str | None:
    """Return the more frequent decimal separator among the unambiguous values, or None if no value has one."""
    strings = pl.concat(columns).str.strip_chars()
    unambiguous = strings.filter(~strings.str.contains(_AMBIGUOUS_PATTERN))

    def count_values(character: str) -> int:
        pattern = rf"^[-+]?\d+({_build_thousands_pattern(character)}\d{{3}})*[{character}]\d+([eE][-+]?\d+)?$"
        return int(unambiguous.str.contains(pattern).sum())

    point_count = count_values(".")
    if count_values(",") > point_count:
        return ","
    return "." if point_count else None


def parse_plain_numbers(strings: pl.Series, decimal_character: str) -> pl.Series:
    """Parse numbers without thousands separators, in one pass. Any other string becomes null."""
    if decimal_character == ",":
        strings = strings.str.replace_many([".", ","], ["?", "."])  # "?" makes a string with a point invalid
    return strings.cast(pl.Float64, strict=False)


def parse_numbers(strings: pl.Series, separator: DecimalSeparator) -> pl.Series:
    """Parse numbers that may have thousands separators or a Unicode minus. Other and ambiguous strings become null."""
    numbers = strings.clear(len(strings)).cast(pl.Float64)
    strings = strings.str.replace("\N{MINUS SIGN}", "-", literal=True)
    for character in separator.character or ".,":
        thousands_pattern = _build_thousands_pattern(character)
        is_grouped = strings.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({thousands_pattern}\d{{3}})+([{character}]\d+)?$")
        ungrouped = strings.str.replace_all(thousands_pattern, "").zip_with(is_grouped, strings)
        numbers = numbers.fill_null(parse_plain_numbers(ungrouped, character))
    if separator.is_confirmed:
        return numbers
    ambiguous_characters = _OPPOSITE_SEPARATOR.get(separator.character or "", ".,")
    return numbers.set(strings.str.contains(_AMBIGUOUS_TEMPLATE % ambiguous_characters), None)


def describe_number_error(text: str, separator: DecimalSeparator) -> str:
    """Return the message of a `ValueParseError` for a `text` that `parse_numbers` rejected."""
    if re.search(_AMBIGUOUS_PATTERN, text):
        return "may show decimals or thousands. Pass the file's decimal mark, --decimal '.' or --decimal ','"
    opposite = _OPPOSITE_SEPARATOR[separator.character or "."]
    if parse_numbers(pl.Series([text]), DecimalSeparator(opposite)).count():
        return f"is not a plain number. Pass --decimal {opposite!r} if that is the file's decimal mark"
    if re.search(r"\d", text) and not text.startswith("#"):  # #DIV/0! is a spreadsheet's missing value
        return "is not a plain number. Write it in digits, without units, words or brackets"
    return f"is not a plain number. Correct it, or pass --missing {text!r} if it stands for a missing value"


def _build_thousands_pattern(decimal_character: str) -> str:
    """Return the regex character class of the thousands separators that can accompany `decimal_character`."""
    return rf"[{_OPPOSITE_SEPARATOR[decimal_character]}\s'\x{{2019}}]"
