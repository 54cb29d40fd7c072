"""`ReviewQueue`: the rows that a cascade sends to human review, and their verdicts, in one SQLite file."""

from __future__ import annotations

import hashlib
import math
import os
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from boscage.io import check_output_format, write_table
from boscage.review import cascade_adapter, leases, spreadsheets
from boscage.review.audit import AuditFilter, Monitoring, TimeBound, compute_audit_report, read_audit_sample
from boscage.review.cases import (
    Case,
    VerdictRecord,
    find_row_key,
    normalize_identifier,
    normalize_note,
    normalize_reviewer,
    normalize_verdict,
    read_case,
    read_verdict_records,
)
from boscage.review.database import Database
from boscage.review.enqueue import DecisionBatch, EnqueueResult, ModelVersion, enqueue_batch
from boscage.review.input_table import NamedTable
from boscage.review.spreadsheets import ImportResult
from boscage.review.verdicts import correct_verdict, record_verdict, undo_verdict_or_skip

DEFAULT_AUDIT_RATE = 0.02
DEFAULT_HOLD_MINUTES = 15

FilePath = str | os.PathLike[str]
_VerdictWriter = Callable[[sqlite3.Connection, int, str, str, str], None]


class ReviewQueue:
    """A persistent queue of cases for human review, highest score first, interleaved with a blind audit sample.

    Any number of threads and processes may share the file. Each call is one transaction, which is on disk when the call
    returns. The queue keeps no open connection, so it needs no closing.

    Parameters
    ----------
    path : path
        The queue's SQLite file, which is created if it does not exist.
    audit_rate : float or None
        The fraction of all rows that are reviewed regardless of the cascade's decision. It is set when the file is
        created, by default to 0.02, and cannot change, so that every row has the same sampling probability.
    hold_minutes : float
        How long a case is leased to one reviewer before another reviewer can get it.
    random_state : int or None
        The seed of a new queue's audit sample. It reveals which cases are audited, so the default is a random secret.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        audit_rate: float | None = None,
        hold_minutes: float = DEFAULT_HOLD_MINUTES,
        random_state: int | None = None,
    ) -> None:
        if audit_rate is not None and not 0 <= audit_rate <= 1:
            raise ValueError(f"audit_rate must be a fraction from 0 to 1; got {audit_rate!r}.")
        _check_lease_duration("hold_minutes", hold_minutes)
        self._lease_seconds = hold_minutes * 60
        secret = secrets.token_bytes() if random_state is None else hashlib.sha256(b"%d" % random_state).digest()
        self._database = Database(path, DEFAULT_AUDIT_RATE if audit_rate is None else float(audit_rate), secret)
        self.path = self._database.path
        with self._database.reading() as connection:
            self.audit_rate, stored_secret = connection.execute("SELECT audit_rate, secret FROM settings").fetchone()
        if audit_rate not in (None, self.audit_rate):
            raise ValueError(
                f"{path} has audit_rate={self.audit_rate:g}, which cannot change because the sample must be uniform. "
                f"Create another queue for audit_rate={audit_rate:g}."
            )
        if random_state is not None and secret != stored_secret:
            raise ValueError(
                f"{path} was not created with random_state={random_state}. Omit random_state, or create another queue."
            )

    def __repr__(self) -> str:
        return f"ReviewQueue({str(self.path)!r}, audit_rate={self.audit_rate})"

    def add(
        self, cascade: Any, X: Any, ids: Any = None, *, show: Sequence[str] = (), version: str | None = None
    ) -> EnqueueResult:
        """Run `cascade` on all rows of `X`, and queue the rows to review and the audit sample. Known rows are skipped.

        `ids` is a column name or a sequence. Without it, a row is identified by its batch and its index in that batch.
        Reviewers see the columns in `show` and the cascade's input columns, except the costly ones. `version` names the
        model, and defaults to a hash of it.
        """
        _, result = self.decide(cascade, X, ids, show=show, version=version)
        return result

    def decide(
        self, cascade: Any, X: Any, ids: Any = None, *, show: Sequence[str] = (), version: str | None = None
    ) -> tuple[Any, EnqueueResult]:
        """Queue rows as `add` does, and return the table of `cascade.decide` together with the result of `add`."""
        cascade_adapter.check_fitted_cascade(cascade)
        table = NamedTable(X, cascade.schema_.names)
        show = [show] if isinstance(show, str) else list(show)
        extra_columns = [ids, *show] if isinstance(ids, str) else show
        input_columns = cascade_adapter.select_input_columns(cascade, table, extra_columns)
        decisions = cascade.decide(table.select_subset(None, input_columns))

        # A costly column may have values only for the rows that were not cleared, which would reveal the audit cases.
        costly_columns = set(cascade.costly_columns_)
        cheap_columns = [name for name in input_columns if name not in costly_columns]
        batch = DecisionBatch(
            table,
            decisions,
            ids,
            hashed_columns=cheap_columns,
            visible_columns=list(dict.fromkeys([*show, *cheap_columns])),
            hidden_columns=sorted(costly_columns.intersection(input_columns).difference(show)),
        )
        model_version = cascade_adapter.create_model_version(cascade, table, input_columns, version)
        return decisions, enqueue_batch(self._database, batch, model_version)

    def add_decisions(self, decisions: Any, X: Any, ids: Any = None, *, version: str) -> EnqueueResult:
        """Queue rows that were decided elsewhere. `decisions` has the columns `decision`, `stage` and `score`.

        Include the cleared rows, or the audit cannot detect a miss. Reviewers see every column of `X`.
        """
        table = NamedTable(X)
        id_column = ids if isinstance(ids, str) else None
        value_columns = [name for name in table.column_names if name != id_column] or table.column_names
        model_version = ModelVersion(normalize_identifier(version, "A model version"))
        batch = DecisionBatch(table, decisions, ids, hashed_columns=value_columns, visible_columns=value_columns)
        return enqueue_batch(self._database, batch, model_version)

    def next_case(self, reviewer: str) -> Case | None:
        """Return the case that is leased to `reviewer`, or else lease the next one. Return None if there is none."""
        cases = self._lease_cases(reviewer, 1, self._lease_seconds)
        return cases[0] if cases else None

    def record(self, id: Any, verdict: Any, reviewer: str, note: str = "") -> VerdictRecord:
        """Record a `verdict` ("positive", "negative", True or False), and return it with the cascade's output."""
        return self._submit_verdict(record_verdict, id, verdict, reviewer, note)

    def correct(self, id: Any, verdict: Any, reviewer: str, note: str = "") -> VerdictRecord:
        """Replace a case's verdict, whoever recorded it. The previous verdict stays in the history."""
        return self._submit_verdict(correct_verdict, id, verdict, reviewer, note)

    def skip(self, id: Any, reviewer: str) -> None:
        """Release a case that is leased to `reviewer`, so that it goes to another reviewer."""
        with self._database.writing() as connection:
            leases.skip_case(connection, find_row_key(connection, id), normalize_reviewer(reviewer))

    def undo(self, id: Any, reviewer: str) -> Case:
        """Withdraw the verdict or skip of `reviewer`, and lease the case to them again."""
        with self._database.writing() as connection:
            row_key = find_row_key(connection, id)
            undo_verdict_or_skip(connection, row_key, normalize_reviewer(reviewer), self._lease_seconds)
            return read_case(connection, row_key)

    def restore_skipped(self, reviewer: str) -> None:
        """Make the cases that `reviewer` skipped available to them again."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM skips WHERE reviewer = ?", (normalize_reviewer(reviewer),))

    def backlog(self) -> int:
        """Return the number of cases without a verdict."""
        with self._database.reading() as connection:
            return sum(leases.get_lane_sizes(connection))

    def skipped(self, reviewer: str) -> int:
        """Return the number of cases without a verdict that `reviewer` has skipped."""
        with self._database.reading() as connection:
            query = "SELECT count(*) FROM skips WHERE reviewer = ?"
            return connection.execute(query, (normalize_reviewer(reviewer),)).fetchone()[0]

    def case(self, id: Any) -> Case:
        """Return the case with this `id`, without leasing it."""
        with self._database.reading() as connection:
            return read_case(connection, find_row_key(connection, id))

    def history(self, id: Any) -> list[VerdictRecord]:
        """Return a case's verdicts and withdrawals, oldest first."""
        with self._database.reading() as connection:
            row_key = find_row_key(connection, id)
            return read_verdict_records(connection, "verdicts", "WHERE row = ? ORDER BY entry", row_key)

    def recent(self, reviewer: str, count: int = 10) -> list[VerdictRecord]:
        """Return the last `count` verdicts of `reviewer` that are still current, newest first."""
        with self._database.reading() as connection:
            clauses = "WHERE reviewer = ? ORDER BY entry DESC LIMIT ?"
            return read_verdict_records(connection, "standing", clauses, normalize_reviewer(reviewer), count)

    def verdicts(self, history: bool = False) -> pl.DataFrame:
        """Return the current verdicts, oldest first. With `history`, include the corrected and withdrawn ones."""
        with self._database.reading() as connection:
            records = read_verdict_records(connection, "verdicts" if history else "standing", "ORDER BY entry")
            return spreadsheets.build_verdict_table(records)

    def cases(self) -> pl.DataFrame:
        """Return every case with its decision, score and audit flag. Do not show this table to reviewers."""
        with self._database.reading() as connection:
            return spreadsheets.read_case_table(connection)

    def versions(self) -> list[str]:
        """Return the model versions that have added to the queue, oldest first."""
        with self._database.reading() as connection:
            return [version for (version,) in connection.execute("SELECT version FROM models ORDER BY rowid")]

    def export_cases(self, path: FilePath | None, reviewer: str, count: int = 100, hold_hours: float = 24) -> int:
        """Lease up to `count` cases to `reviewer`, write them as a spreadsheet to fill in, and return their number."""
        output_path = self._validate_output_path(path)
        _check_lease_duration("hold_hours", hold_hours)
        cases = self._lease_cases(reviewer, count, hold_hours * 3600)
        write_table(spreadsheets.build_worksheet(cases, normalize_reviewer(reviewer)), output_path)
        return len(cases)

    def export_verdicts(self, path: FilePath | None, history: bool = False) -> None:
        """Write `verdicts(history)` in the format of `path`'s suffix, or as CSV to standard output if it is None."""
        write_table(self.verdicts(history), self._validate_output_path(path))

    def import_verdicts(
        self, path: FilePath, reviewer: str | None = None, correct: bool = False, encoding: str | None = None
    ) -> ImportResult:
        """Import a file atomically. Its columns are `id`, `verdict` and optionally `reviewer`, `decided_at` and `note`.

        `reviewer` is the default for lines without one. A line that contradicts a current verdict is an error unless
        `correct` is set. `encoding` is needed for a text file that is not UTF-8.
        """
        rows = spreadsheets.read_verdict_rows(spreadsheets.open_verdict_file(Path(path), encoding))
        with self._database.writing() as connection:
            try:
                return spreadsheets.import_verdict_rows(connection, rows, reviewer, allow_corrections=correct)
            except ValueError as error:
                raise type(error)(f"{path} {error}") from None

    def monitor(
        self, *, version: str | None = None, since: TimeBound = None, until: TimeBound = None, confidence: float = 0.95
    ) -> Monitoring:
        """Return the audited miss rate and each stage's drift test.

        `version` restricts the rows to one model version, and `since` and `until` to a range of queuing times.
        """
        if version is not None:
            known_versions = self.versions()
            if version not in known_versions:
                raise ValueError(
                    f"The queue has no model version {version!r}. It has: {', '.join(known_versions) or 'none'}."
                )
        with self._database.reading() as connection:
            return compute_audit_report(connection, AuditFilter.from_arguments(version, since, until), confidence)

    def recalibrate(
        self, cascade: Any, *, since: TimeBound = None, until: TimeBound = None, groups: str | None = None
    ) -> Any:
        """Return a copy of `cascade` that is calibrated on the audit sample only. Every audit case needs a verdict.

        `groups` is the name of a queued column that holds each row's group.
        """
        cascade_adapter.check_fitted_cascade(cascade)
        clears_rows = any(stage.n_cleared for stage in cascade.summary().stages)
        with self._database.reading() as connection:
            audit_filter = AuditFilter.from_arguments(None, since, until)
            cases, is_positive = read_audit_sample(connection, audit_filter, requires_cleared_row=clears_rows)
        return cascade_adapter.recalibrate_copy(cascade, cases, is_positive, groups)

    def _lease_cases(self, reviewer: str, count: int, lease_seconds: float) -> list[Case]:
        if count < 1:
            raise ValueError(f"count must be at least 1; got {count!r}.")
        with self._database.writing() as connection:
            row_keys = leases.lease_cases(connection, normalize_reviewer(reviewer), count, lease_seconds)
            return [read_case(connection, row_key) for row_key in row_keys]

    def _submit_verdict(
        self, write_verdict: _VerdictWriter, case_id: Any, verdict: Any, reviewer: str, note: str
    ) -> VerdictRecord:
        """Call `write_verdict` with normalized arguments, and return the case's current verdict."""
        with self._database.writing() as connection:
            row_key = find_row_key(connection, case_id)
            write_verdict(
                connection, row_key, normalize_verdict(verdict), normalize_reviewer(reviewer), normalize_note(note)
            )
            return read_verdict_records(connection, "standing", "WHERE row = ?", row_key)[0]

    def _validate_output_path(self, path: FilePath | None) -> Path | None:
        """Reject a `path` that is the queue file, has an unsupported suffix, or holds unimported verdicts."""
        if path is None:
            return None
        output_path = Path(path)
        if output_path.exists() and self.path.samefile(output_path):
            raise ValueError(f"{path} is the queue itself. Write to another file.")
        check_output_format(output_path)
        if output_path.is_file() and output_path.stat().st_size:
            with self._database.reading() as connection:
                unimported_count = spreadsheets.count_unimported_verdicts(connection, output_path)
            if unimported_count:
                raise ValueError(
                    f"{path} holds verdicts that the queue does not have ({unimported_count:,}). Import it first, or "
                    "write to another file."
                )
        return output_path


def _check_lease_duration(parameter_name: str, duration: float) -> None:
    if not 0 < duration < math.inf:
        raise ValueError(f"{parameter_name} must be positive and finite; got {duration!r}.")
