"""Rendering of plots in the page's style, as self-contained SVG images."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from boscage.report.components import ReportImage
from boscage.utils.optional_dependencies import require_extra

require_extra("report", "Plotting")

from matplotlib import cycler, style  # type: ignore[attr-defined]  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

# Figure dimensions in inches, for the full page width and for grids of two and three columns.
FULL_WIDTH = 10.1
HALF_WIDTH = 4.9
HALF_WIDTH_SIZE = (HALF_WIDTH, 3.3)
THIRD_WIDTH_SIZE = (3.25, 2.6)

_TEXT_COLOR = "#39463f"
_AXIS_COLOR = "#b9c3bc"
_RC_PARAMS: dict[str, Any] = {
    "axes.prop_cycle": cycler(color=["#1d7a55", "#d9822b", "#2b6cb0", "#b8382b", "#7b5ea7", "#7d6b55"]),
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], _TEXT_COLOR),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], _AXIS_COLOR),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "axes.formatter.useoffset"], False),
    "axes.formatter.limits": (-4, 7),
    "font.size": 9,
    "lines.linewidth": 1.7,
    "svg.fonttype": "none",  # keeps text as text, so that the browser's fonts can render any script
    "svg.hashsalt": "boscage",  # makes the output deterministic
}
# Matplotlib computes the layout with its default font, which is wide enough for the system font to fit in its place.
_SYSTEM_FONT_STYLE = b"<style>text{font-family:system-ui,sans-serif!important}</style>"


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's Matplotlib style. Missing-glyph warnings are ignored, because the browser renders the text."""
    with style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from|Matplotlib currently does not support")
        yield


def create_axes(size: tuple[float, float] = HALF_WIDTH_SIZE) -> Axes:
    """Create axes on a figure that pyplot does not manage, so that no window or notebook displays it."""
    return Figure(size, layout="constrained").subplots()


def render_image(ax: Axes, title: str, caption: str) -> ReportImage:
    """Render the figure of `ax` as an SVG data URL, without metadata."""
    figure = ax.figure.figure
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=170, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue().replace(b"</svg>", _SYSTEM_FONT_STYLE + b"</svg>")
    data_url = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return ReportImage(title, caption, data_url, is_wide=figure.get_figwidth() == FULL_WIDTH)
