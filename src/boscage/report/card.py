"""The HTML card that represents a fitted model in a notebook.

The card needs no optional dependency and runs no prediction. Its styles are inline, because notebooks may strip style
sheets, and it inherits the notebook's colors, because the theme may be dark.
"""

from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np

from boscage.estimators.capabilities import get_capabilities
from boscage.report import model_summary
from boscage.report.components import ReportTable, TableCell, truncate_text
from boscage.utils.formatting import format_count, format_percent

_MAX_FEATURES = 8
_MAX_TABLE_ROWS = 16
_MAX_BAR_WIDTH_EM = 6
_CARD_CSS = (
    "max-width:58em;padding:.7em 1em;border:1px solid #8886;border-left:4px solid #2e8b65;border-radius:6px;"
    "font:13px/1.45 system-ui,sans-serif;overflow-wrap:break-word"
)
_CELL_CSS = "padding:1px 1em 1px 0;border:0;max-width:22em;font-variant-numeric:tabular-nums"
_CSS_BY_STYLE = {"": "", "muted": "opacity:.65", "success": "color:#2e8b65", "danger": "color:#d1552b"}


def render_model_card(model: Any) -> str:
    """Return an HTML fragment with the fitted `model`'s overview, scores, members, top features and settings."""
    if get_capabilities(model).has_decisions:
        summary = model.summary()
        score_text: str | None = model_summary.describe_risk_bound(summary)
        members_table: ReportTable | None = model_summary.build_calibration_funnel_table(summary)
    else:
        score_text = model_summary.describe_validation_score(model)
        members_table = model_summary.build_members_table(model)

    provenance = model.schema_.provenance
    tables = []
    if provenance.held_out_row_count:
        title = f"On {format_count(provenance.held_out_row_count, 'held-out row')}"
        tables.append(model_summary.build_scores_table(title, "", provenance.held_out_scores, is_wide=False))
    elif score_text is None:
        score_text = "It has no held-out score. report(X, y) measures one on rows that it has not seen."
    tables += [table for table in (members_table, _build_top_features_table(model)) if table and table.rows]

    overview = " · ".join(model_summary.describe_model(model))
    return (
        f'<div style="{_CARD_CSS}"><div><b style="font-size:1.15em">{escape(type(model).__name__)}</b></div>'
        f'<div style="{_CSS_BY_STYLE["muted"]}">{escape(overview)}</div>'
        f'<div style="margin:.3em 0">{escape(score_text or "")}</div>'
        f'<div style="display:flex;flex-wrap:wrap;gap:.5em 2em">{"".join(map(_render_table, tables))}</div>'
        f"{_render_settings(model)}</div>"
    )


def _build_top_features_table(model: Any) -> ReportTable | None:
    """Return the features with the largest split gain, or None if the model has no gain importances."""
    importances = model_summary.compute_gain_importances(model, model.n_features_in_)
    if importances is None:
        return None
    column_names = model.schema_.names
    rows: list[list[str | TableCell]] = []
    for index in np.argsort(-importances, kind="stable")[:_MAX_FEATURES]:
        importance = importances[index]
        if importance > 0:
            name = truncate_text(column_names[index]) if column_names else f"x{index}"
            rows.append([name, TableCell(format_percent(importance), intensity=float(importance / importances.max()))])
    caption = "By their share of the gain of the trees' splits."
    return ReportTable("Main columns", caption, [], rows, text_column_count=2)


def _render_settings(model: Any) -> str:
    html = ""
    for source, settings in model_summary.collect_settings(model).items():
        if settings:
            assignments = escape(", ".join(f"{name}={value}" for name, value in settings.items()))
            html += f'<div style="margin-top:.3em"><b>Settings {source}:</b> {assignments}</div>'
    return html


def _render_table(table: ReportTable) -> str:
    omitted_row_count = len(table.rows) - _MAX_TABLE_ROWS
    if omitted_row_count > 0:
        table = replace(table, rows=table.rows[:_MAX_TABLE_ROWS], caption=f"And {omitted_row_count:,} more.")
    header = [TableCell(name, "muted") for name in table.header]
    body = "".join(_render_row(row, table.text_column_count) for row in [header, *table.rows] if row)
    return (
        f'<div><b>{escape(table.title)}</b><table style="border-collapse:collapse;margin:0;font:inherit;color:inherit">'
        f'{body}</table><small style="{_CSS_BY_STYLE["muted"]}">{escape(table.caption)}</small></div>'
    )


def _render_row(row: Sequence[str | TableCell], text_column_count: int) -> str:
    cells = [_render_cell(cell, "left" if index < text_column_count else "right") for index, cell in enumerate(row)]
    return f'<tr style="background:none">{"".join(cells)}</tr>'


def _render_cell(cell: str | TableCell, alignment: str) -> str:
    if isinstance(cell, str):
        cell = TableCell(cell)
    bar = ""
    if cell.intensity > 0:
        width = _MAX_BAR_WIDTH_EM * cell.intensity
        bar = f'<span style="display:inline-block;height:.7em;width:{width:.2f}em;background:#2e8b65"></span> '
    return f'<td style="{_CELL_CSS};text-align:{alignment};{_CSS_BY_STYLE[cell.style]}">{bar}{escape(cell.text)}</td>'
