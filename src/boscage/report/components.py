"""The components of a report. They hold plain text, which the HTML renderer must escape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from boscage.utils.formatting import format_number

MISSING_VALUE_TEXT = "\N{EN DASH}"
_MAX_TEXT_LENGTH = 120


class TableCell(NamedTuple):
    text: str
    style: str = ""  # a CSS class: "success", "danger" or "muted"
    intensity: float = 0.0  # from 0 to 1: the shading on the page, and the bar length on the card


@dataclass(frozen=True)
class ReportTable:
    block_type: ClassVar = "table"
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | TableCell]]
    text_column_count: int = 1  # the leading columns, which are left-aligned
    is_wide: bool = False  # spans all grid columns of its section


@dataclass(frozen=True)
class ReportImage:
    block_type: ClassVar = "image"
    title: str
    caption: str
    data_url: str
    is_wide: bool = False


ReportBlock = ReportTable | ReportImage


class MetricCard(NamedTuple):
    """A headline metric at the top of the page."""

    title: str
    value: str
    subtitle: str


@dataclass(frozen=True)
class ReportSection:
    """A title, the non-empty `paragraphs`, and a grid of `blocks`."""

    title: str
    paragraphs: Sequence[str]
    blocks: Sequence[ReportBlock]
    grid_column_count: int = 2


def format_value(value: float | None, significant_digits: int = 3) -> str:
    """Format a number for a report. None and NaN give `MISSING_VALUE_TEXT`."""
    return format_number(value, significant_digits, MISSING_VALUE_TEXT)


def truncate_text(value: object) -> str:
    """Convert `value` to one line of at most `_MAX_TEXT_LENGTH` characters."""
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"
