"""The append-only verdict log. A case's current verdict is its latest entry, unless that entry is a withdrawal."""

from __future__ import annotations

import sqlite3

from boscage.review.cases import ConflictError, VerdictRecord, format_timestamp, read_verdict_records
from boscage.review.leases import acquire_lease, check_lease_conflict, close_case, remove_skip


def get_current_verdict(connection: sqlite3.Connection, row_key: int) -> VerdictRecord | None:
    records = read_verdict_records(connection, "standing", "WHERE row = ?", row_key)
    return records[0] if records else None


def append_verdict(
    connection: sqlite3.Connection, row_key: int, verdict: str, reviewer: str, note: str, decided_at: str | None = None
) -> None:
    """Append an entry to the log and close the case. `decided_at` defaults to the current time."""
    connection.execute(
        "INSERT INTO verdicts (row, verdict, reviewer, decided_at, note) VALUES (?, ?, ?, ?, ?)",
        (row_key, verdict, reviewer, decided_at or format_timestamp(), note),
    )
    close_case(connection, row_key)


def record_verdict(connection: sqlite3.Connection, row_key: int, verdict: str, reviewer: str, note: str) -> None:
    """Record a verdict for an open case. Repeating an identical call has no effect."""
    current = get_current_verdict(connection, row_key)
    if current is None:
        check_lease_conflict(connection, row_key, reviewer)
        append_verdict(connection, row_key, verdict, reviewer, note)
    elif (current.verdict, current.reviewer, current.note) != (verdict, reviewer, note):
        raise ConflictError(
            f"{current.reviewer} has already found this case {current.verdict}. Correct it to change that."
        )


def correct_verdict(connection: sqlite3.Connection, row_key: int, verdict: str, reviewer: str, note: str) -> None:
    """Supersede the current verdict of a case. Repeating an identical call has no effect."""
    current = get_current_verdict(connection, row_key)
    if current is None:
        raise ConflictError("This case has no verdict to correct.")
    if (current.verdict, current.reviewer, current.note) != (verdict, reviewer, note):
        append_verdict(connection, row_key, verdict, reviewer, note)


def undo_verdict_or_skip(connection: sqlite3.Connection, row_key: int, reviewer: str, lease_seconds: float) -> None:
    """Withdraw the reviewer's verdict or skip, and lease the case to them again."""
    current = get_current_verdict(connection, row_key)
    if current is None:
        check_lease_conflict(connection, row_key, reviewer)
        if not remove_skip(connection, row_key, reviewer):
            raise ConflictError(f"{reviewer} has no verdict or skip on this case to undo.")
    elif current.reviewer == reviewer:
        append_verdict(connection, row_key, "withdrawn", reviewer, "")
    else:
        raise ConflictError(f"This case now has a verdict by {current.reviewer}. Correct it to change that.")
    acquire_lease(connection, row_key, reviewer, lease_seconds)
