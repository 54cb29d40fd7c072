"""Formatting of counts, lists and numbers for messages and reports."""

import math
from collections.abc import Sequence

_MAX_LISTED_ITEMS = 8


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or the regular plural, such as "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[object], max_items: int = _MAX_LISTED_ITEMS) -> str:
    """Join the first `max_items` items with commas, and append the number of omitted items."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix


def format_number(value: float | None, digits: int = 4, placeholder: str = "?") -> str:
    """Format `value` with `digits` significant digits, or return `placeholder` for None and NaN.

    A value below 1e9 that has at least `digits` integer digits is shown as an integer with thousands separators.
    """
    if value is None or math.isnan(value):
        return placeholder
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}" if value else "0"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with three significant digits, or five from 99% upward."""
    return f"{100 * fraction:.3g}%" if fraction < 0.99 else f"{100 * fraction:.5g}%"
