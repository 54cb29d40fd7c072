"""Case and verdict records, their queries, and the validation of reviewer input."""

from __future__ import annotations

import datetime as dt
import hashlib
import json
import sqlite3
import unicodedata
from dataclasses import dataclass
from typing import Any

from boscage.data.records import JsonScalar
from boscage.data.values import to_text_category

MAX_IDENTIFIER_LENGTH = 200
MAX_NOTE_LENGTH = 2000
VERDICT_ALIASES = {
    **dict.fromkeys(("positive", "p", "yes", "y", "true", "1", "1.0"), "positive"),
    **dict.fromkeys(("negative", "n", "no", "false", "0", "0.0"), "negative"),
}
_FORBIDDEN_UNICODE_CATEGORIES = ("Cc", "Cs")  # control characters and surrogates
_FLOAT64_PRECISION_BITS = 53


class UnknownCaseError(ValueError):
    """The queue has no case with the requested ID."""


class ConflictError(ValueError):
    """The case is leased to another reviewer, or its current verdict does not permit the operation."""


@dataclass(frozen=True)
class Case:
    """The data that a reviewer may see before a verdict. No field depends on why the case was queued.

    `key_columns` are the columns with the largest absolute SHAP values. They are listed in table order and without
    those values, because the signs and magnitudes would reveal the score.
    """

    id: str
    values: dict[str, JsonScalar]
    key_columns: list[str]


@dataclass(frozen=True)
class VerdictRecord:
    """A verdict and the cascade's output for its case. `reasons` maps key columns to SHAP values, largest first."""

    id: str
    verdict: str
    reviewer: str
    decided_at: str
    note: str
    decision: str
    stage: str
    score: float | None
    version: str
    reasons: dict[str, float]


def read_case(connection: sqlite3.Connection, row_key: int) -> Case:
    """Return the visible columns of the case whose primary key is `row_key`."""
    case_id, columns_json, visible_count, values_json, reasons_json = connection.execute(
        """SELECT id, columns, n_shown, cells, reasons
        FROM cases JOIN batches USING (batch) JOIN rows USING (row) WHERE row = ?""",
        (row_key,),
    ).fetchone()
    visible_columns = json.loads(columns_json)[:visible_count]
    values = dict(zip(visible_columns, json.loads(values_json), strict=False))
    shap_values = json.loads(reasons_json)
    return Case(case_id, values, [name for name in values if name in shap_values])


def read_verdict_records(
    connection: sqlite3.Connection, table: str, clauses: str, *parameters: Any
) -> list[VerdictRecord]:
    """Return the entries of `table` that the SQL `clauses` select, joined with their cases.

    `table` is `verdicts`, the full history, or the view `standing`, the current verdict of each case that has one.
    """
    cursor = connection.execute(
        f"""SELECT id, verdict, reviewer, decided_at, note, cases.decision, cases.stage, score, version, reasons
        FROM {table} JOIN cases USING (row) JOIN batches USING (batch) JOIN rows USING (row) {clauses}""",
        parameters,
    )
    return [VerdictRecord(*fields, json.loads(reasons)) for *fields, reasons in cursor]  # type: ignore[call-arg]


def find_row_key(connection: sqlite3.Connection, case_id: Any) -> int:
    """Return the primary key of the case with the external ID `case_id`, or raise `UnknownCaseError`."""
    case_id = normalize_identifier(case_id, "An ID")
    record = connection.execute("SELECT row FROM rows JOIN cases USING (row) WHERE id = ?", (case_id,)).fetchone()
    if not record:
        raise UnknownCaseError(f"The queue has no case with the ID {case_id!r}.")
    return record[0]


def normalize_identifier(value: Any, description: str) -> str:
    """Validate an ID or a name and return a spelling that survives a round trip through a CSV file.

    The values 7 and "7" give the same identifier. `description` is the subject of the error message.
    """
    if value is None:
        text = ""
    elif type(value) in (str, int):
        text = str(value)
    else:
        text = to_text_category(value)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    text = text.strip()
    has_forbidden_character = not text.isprintable() and any(
        unicodedata.category(character) in _FORBIDDEN_UNICODE_CATEGORIES for character in text
    )
    if has_forbidden_character or not 0 < len(text) <= MAX_IDENTIFIER_LENGTH:
        raise ValueError(
            f"{description} must be 1 to {MAX_IDENTIFIER_LENGTH} characters on one line; "
            f"got {text[:MAX_IDENTIFIER_LENGTH]!r}."
        )
    return text


def normalize_reviewer(reviewer: Any) -> str:
    return normalize_identifier(reviewer, "A reviewer's name")


def normalize_verdict(verdict: Any) -> str:
    """Return "positive" or "negative" for any spelling in `VERDICT_ALIASES`."""
    alias = str(verdict).strip().lower()
    if alias not in VERDICT_ALIASES:
        raise ValueError(f"{alias[:80]!r} is not a verdict. Write positive or negative.")
    return VERDICT_ALIASES[alias]


def normalize_note(note: str) -> str:
    if len(note) > MAX_NOTE_LENGTH:
        raise ValueError(f"A note can have at most {MAX_NOTE_LENGTH:,} characters; got {len(note):,}. Shorten it.")
    return note.strip()


def format_timestamp(time: dt.datetime | None = None) -> str:
    """Format `time`, by default the current time, as UTC text that sorts chronologically. A naive time is in UTC."""
    time = time or dt.datetime.now(dt.UTC)
    naive_utc = time.astimezone(dt.UTC).replace(tzinfo=None) if time.tzinfo else time
    return f"{naive_utc.isoformat(timespec='microseconds')}Z"


def hash_to_uniform(secret: bytes, message: str) -> float:
    """Return a keyed hash of `message` in [0, 1). It is deterministic, and unpredictable without `secret`."""
    digest = hashlib.blake2b(message.encode(), digest_size=8, key=secret).digest()
    return (int.from_bytes(digest) >> (64 - _FLOAT64_PRECISION_BITS)) / 2**_FLOAT64_PRECISION_BITS
