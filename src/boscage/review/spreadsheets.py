"""Export and import of cases and verdicts as tables, for spreadsheet users and for other systems."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from boscage.data.records import format_scalar, parse_timestamp
from boscage.io import ReadOptions, TableReader
from boscage.io.format_reader import normalize_column_name
from boscage.io.table_writer import FORMULA_PATTERN
from boscage.review.cases import (
    Case,
    ConflictError,
    UnknownCaseError,
    VerdictRecord,
    find_row_key,
    format_timestamp,
    normalize_note,
    normalize_reviewer,
    normalize_verdict,
)
from boscage.review.leases import check_lease_conflict
from boscage.review.verdicts import append_verdict, get_current_verdict

_VERDICT_TABLE_SCHEMA = {
    **dict.fromkeys(("id", "verdict", "reviewer", "decided_at", "note", "decision", "stage"), pl.String),
    "score": pl.Float64,
    "version": pl.String,
}
_REQUIRED_COLUMNS = ("id", "verdict")
_RESERVED_COLUMNS = ("id", "verdict", "note", "reviewer", "decided_at", "key_columns")


@dataclass(frozen=True)
class ImportResult:
    """The number of lines that added a verdict, changed a verdict, changed nothing, and had no verdict."""

    recorded: int
    corrected: int
    unchanged: int
    blank: int


class VerdictRow(NamedTuple):
    """One unvalidated line of an imported file. The field names are the file's column names."""

    id: str | None
    verdict: str | None
    reviewer: str | None
    decided_at: str | None
    note: str | None


def build_verdict_table(records: Sequence[VerdictRecord]) -> pl.DataFrame:
    columns = {name: [getattr(record, name) for record in records] for name in _VERDICT_TABLE_SCHEMA}
    return pl.DataFrame(columns, _VERDICT_TABLE_SCHEMA)


def read_case_table(connection: sqlite3.Connection) -> pl.DataFrame:
    """Return one row per case, with its decision, score, audit flag and current verdict."""
    cursor = connection.execute(
        """SELECT id, cases.decision, cases.stage, score, version, audit, queued_at,
            (SELECT verdict FROM standing WHERE standing.row = cases.row)
        FROM cases JOIN batches USING (batch) JOIN rows USING (row) ORDER BY row"""
    )
    column_names = ("id", "decision", "stage", "score", "version", "audit", "queued_at", "verdict")
    schema = dict.fromkeys(column_names, pl.String) | {"score": pl.Float64, "audit": pl.Int8}
    return pl.DataFrame(cursor.fetchall(), schema, orient="row").cast({"audit": pl.Boolean})


def build_worksheet(cases: Sequence[Case], reviewer: str) -> pl.DataFrame:
    """Return one row per case, with an empty verdict. A value column whose name is reserved or taken gets a prefix."""
    columns: dict[str, Sequence[str | None]] = {
        "id": [case.id for case in cases],
        "verdict": [None] * len(cases),
        "note": [None] * len(cases),
        "reviewer": [reviewer] * len(cases),
        "key_columns": [", ".join(case.key_columns) or None for case in cases],
    }
    value_names = dict.fromkeys(name for case in cases for name in case.values)
    for name in value_names:
        header = name
        while normalize_column_name(header) in ("", *_RESERVED_COLUMNS) or header in columns:
            header = f"value of {header}"
        columns[header] = [format_scalar(case.values.get(name)) for case in cases]
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String))


def open_verdict_file(path: Path, encoding: str | None = None) -> TableReader:
    return TableReader(path, ReadOptions(encoding=encoding), _REQUIRED_COLUMNS)


def read_verdict_rows(reader: TableReader) -> list[VerdictRow]:
    """Read all lines as text. An absent optional column gives None, and an absent required column raises an error."""
    columns_to_read = {*_REQUIRED_COLUMNS, *filter(reader.has_column, VerdictRow._fields)}
    batch = reader.read_all_rows()
    columns = (
        map(format_scalar, batch.read_raw_column(name)) if name in columns_to_read else [None] * batch.n_rows
        for name in VerdictRow._fields
    )
    return list(map(VerdictRow, *columns))


def count_unimported_verdicts(connection: sqlite3.Connection, path: Path) -> int:
    """Count the valid verdicts in the file at `path` that are on the queue's cases but not in its log."""
    try:
        reader = open_verdict_file(path)
        rows = read_verdict_rows(reader) if all(map(reader.has_column, _REQUIRED_COLUMNS)) else []
    except ValueError as error:
        raise ValueError(f"{error} It may hold verdicts, so delete it first, or write to another file.") from None
    unimported_count = 0
    for row in rows:
        if row.id and row.verdict:
            with suppress(ValueError):
                parameters = (_resolve_exported_id(connection, row.id), normalize_verdict(row.verdict))
                cursor = connection.execute("SELECT 1 FROM verdicts WHERE row = ? AND verdict = ?", parameters)
                if cursor.fetchone() is None:
                    unimported_count += 1
    return unimported_count


def import_verdict_rows(
    connection: sqlite3.Connection, rows: Sequence[VerdictRow], default_reviewer: str | None, allow_corrections: bool
) -> ImportResult:
    """Append the verdicts in `rows` to the log.

    Raise `ValueError` at the first invalid row. The caller prefixes the message with the file's name.
    """
    outcome_counts = dict.fromkeys(("recorded", "corrected", "unchanged", "blank"), 0)
    verdict_by_row_key: dict[int, str] = {}
    for row in rows:
        if row.verdict is None:
            outcome_counts["blank"] += 1
            continue
        if row.id is None:
            raise ValueError("has a verdict without an ID. Fill in the ID or delete the line.")
        try:
            row_key = _resolve_exported_id(connection, row.id)
            verdict = normalize_verdict(row.verdict)
            if verdict_by_row_key.setdefault(row_key, verdict) != verdict:
                raise ValueError("Two lines disagree. Keep one.")
            outcome = _import_verdict(connection, row_key, verdict, row, default_reviewer, allow_corrections)
        except ValueError as error:
            raise type(error)(f"cannot be imported, because of ID {row.id[:80]!r}: {error}") from None
        outcome_counts[outcome] += 1
    return ImportResult(**outcome_counts)


def _import_verdict(
    connection: sqlite3.Connection,
    row_key: int,
    verdict: str,
    row: VerdictRow,
    default_reviewer: str | None,
    allow_corrections: bool,
) -> str:
    """Import one verdict, and return the name of the `ImportResult` field that counts it."""
    current = get_current_verdict(connection, row_key)
    decided_at = _parse_decided_at(row)
    # A verdict that is already in the log comes from an old export, which must not revert a later correction.
    is_in_log = connection.execute(
        "SELECT 1 FROM verdicts WHERE row = ? AND verdict = ? AND decided_at = ?", (row_key, verdict, decided_at)
    ).fetchone()
    if is_in_log or (current and current.verdict == verdict):
        return "unchanged"
    if current and not allow_corrections:
        raise ConflictError(
            f"{current.reviewer} has found this case {current.verdict}. Delete the line, or import corrections too."
        )
    reviewer = _unescape_formula(row.reviewer) if row.reviewer else default_reviewer
    if current and decided_at:  # an edited export, whose reviewer and time belong to the superseded verdict
        reviewer = default_reviewer
        decided_at = None
    if reviewer is None:
        raise ValueError("Nobody is named for this verdict. Say who the reviewer is.")
    reviewer = normalize_reviewer(reviewer)
    note = normalize_note(_unescape_formula(row.note or ""))
    check_lease_conflict(connection, row_key, reviewer)
    append_verdict(connection, row_key, verdict, reviewer, note, decided_at)
    return "corrected" if current else "recorded"


def _parse_decided_at(row: VerdictRow) -> str | None:
    try:
        return row.decided_at and format_timestamp(parse_timestamp(row.decided_at))
    except ValueError:
        raise ValueError(f"Write decided_at as 2024-01-31T14:05, or leave it empty: {row.decided_at!r:.80}.") from None


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `write_table` prepends to text that a spreadsheet would evaluate as a formula."""
    is_escaped = text.startswith("'") and pl.Series([text[1:]]).str.contains(FORMULA_PATTERN)[0]
    return text[1:] if is_escaped else text


def _resolve_exported_id(connection: sqlite3.Connection, exported_id: str) -> int:
    """Return the row key of the one case whose ID is `exported_id`, with or without formula escaping."""
    row_keys = []
    for case_id in {exported_id, _unescape_formula(exported_id)}:
        with suppress(UnknownCaseError):
            row_keys.append(find_row_key(connection, case_id))
    if not row_keys:
        raise UnknownCaseError("The queue has no such case. If a spreadsheet changed the ID, use an xlsx file.")
    if len(row_keys) > 1:
        raise ValueError("The queue has this ID both with and without the apostrophe. Record the verdict directly.")
    return row_keys[0]
