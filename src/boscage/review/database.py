"""The queue's SQLite file: schema, migrations and transactions.

Each transaction opens a separate connection, so threads and forked processes share no state. The file uses SQLite's
rollback journal, so it holds all the data between transactions.

The schema's names are part of the file format:

- `rows` has every row that was decided. `row` is its primary key (`row_key` in Python) and `id` its external ID.
- `cases` has the rows that need a verdict, with their values (`cells`) and SHAP values (`reasons`) as JSON.
- `open_cases` has the cases without a verdict. `holder` is the lease owner; see `leases` for `lane` and `rank`.
- `verdicts` is an append-only log, and the view `standing` has each case's current verdict.
- `settings.turns` counts the random choices of a lane so far.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

APPLICATION_ID = int.from_bytes(b"Bscq")
_BUSY_TIMEOUT_SECONDS = 120  # inserting a million cases blocks all other connections
_PRAGMAS = (
    "trusted_schema = OFF",
    "foreign_keys = ON",
    "synchronous = EXTRA",  # with fullfsync, makes a commit survive a power failure
    "fullfsync = ON",
    "cache_size = -200000",  # in KiB; a large batch blocks readers only after the cache spills
    "temp_store = MEMORY",
)

# MIGRATIONS[n] upgrades a file from schema version n to n + 1. Never edit a released migration; append a new one.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE settings (audit_rate REAL NOT NULL, secret BLOB NOT NULL, turns INTEGER NOT NULL)",
        "CREATE TABLE models (version TEXT PRIMARY KEY, max_miss_rate REAL, stages TEXT NOT NULL)",
        """CREATE TABLE batches (
            batch INTEGER PRIMARY KEY, version TEXT NOT NULL REFERENCES models, queued_at TEXT NOT NULL,
            columns TEXT NOT NULL, n_shown INTEGER NOT NULL, layout TEXT NOT NULL)""",
        """CREATE TABLE rows (
            row INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, batch INTEGER NOT NULL REFERENCES batches,
            digest INTEGER NOT NULL, decision TEXT NOT NULL, stage TEXT NOT NULL)""",
        """CREATE TABLE cases (
            row INTEGER PRIMARY KEY REFERENCES rows, batch INTEGER NOT NULL REFERENCES batches,
            audit INTEGER NOT NULL, rank REAL NOT NULL, decision TEXT NOT NULL, stage TEXT NOT NULL, score REAL,
            cells TEXT NOT NULL, reasons TEXT NOT NULL)""",
        "CREATE INDEX audit_cases ON cases (batch) WHERE audit",
        """CREATE TABLE open_cases (
            row INTEGER PRIMARY KEY REFERENCES cases, lane INTEGER NOT NULL, rank REAL NOT NULL, holder TEXT)""",
        "CREATE INDEX open_by_rank ON open_cases (lane, rank)",
        "CREATE INDEX open_by_holder ON open_cases (holder, rank) WHERE holder IS NOT NULL",
        """CREATE TABLE skips (
            row INTEGER REFERENCES open_cases ON DELETE CASCADE, reviewer TEXT, PRIMARY KEY (row, reviewer))
            WITHOUT ROWID""",
        "CREATE INDEX skips_by_reviewer ON skips (reviewer)",
        """CREATE TABLE verdicts (
            entry INTEGER PRIMARY KEY, row INTEGER NOT NULL REFERENCES cases,
            verdict TEXT NOT NULL CHECK (verdict IN ('positive', 'negative', 'withdrawn')),
            reviewer TEXT NOT NULL, decided_at TEXT NOT NULL, note TEXT NOT NULL)""",
        "CREATE INDEX verdicts_by_row ON verdicts (row)",
        "CREATE INDEX verdicts_by_reviewer ON verdicts (reviewer)",
        """CREATE VIEW standing AS SELECT * FROM verdicts WHERE verdict != 'withdrawn'
            AND NOT EXISTS (
                SELECT 1 FROM verdicts later WHERE later.row = verdicts.row AND later.entry > verdicts.entry)""",
        # Lane sizes are cached, because counting a million open cases on every request is too slow.
        "CREATE TABLE lanes (lane INTEGER PRIMARY KEY, size INTEGER NOT NULL)",
        "INSERT INTO lanes VALUES (0, 0), (1, 0), (2, 0)",
        """CREATE TRIGGER queued AFTER INSERT ON cases BEGIN
            INSERT INTO open_cases (row, lane, rank) VALUES (new.row, new.audit, new.rank); END""",
        """CREATE TRIGGER opened AFTER INSERT ON open_cases BEGIN
            UPDATE lanes SET size = size + 1 WHERE lane = new.lane; END""",
        """CREATE TRIGGER closed AFTER DELETE ON open_cases BEGIN
            UPDATE lanes SET size = size - 1 WHERE lane = old.lane; END""",
        """CREATE TRIGGER moved AFTER UPDATE OF lane ON open_cases BEGIN
            UPDATE lanes SET size = size + (lane = new.lane) - (lane = old.lane); END""",
    ),
)


class QueueFileError(ValueError):
    """The file is not a review queue, is corrupt, has a newer schema version, or is temporarily unavailable."""


class Database:
    """A queue file at the current schema version."""

    def __init__(self, path: str | os.PathLike[str], audit_rate: float, secret: bytes) -> None:
        """Open and migrate the file at `path`. If it does not exist, create it with `audit_rate` and `secret`."""
        self.path = Path(path).absolute()
        with self._open_transaction("DEFERRED", "rwc") as connection:
            if self._read_schema_version(connection) == len(MIGRATIONS):
                return
        with self.writing() as connection:
            # Read the version again under the write lock, because another process may have migrated the file.
            version = self._read_schema_version(connection)
            for migration in MIGRATIONS[version:]:
                for statement in migration:
                    connection.execute(statement)
            if version == 0:
                connection.execute(
                    "INSERT INTO settings (audit_rate, secret, turns) VALUES (?, ?, 0)", (audit_rate, secret)
                )
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Open a read transaction."""
        with self._open_transaction("DEFERRED", "rw") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that excludes other writers. It commits durably on exit, or rolls back on an exception."""
        with self._open_transaction("IMMEDIATE", "rw") as connection:
            yield connection

    @contextmanager
    def _open_transaction(self, transaction_type: str, open_mode: str) -> Iterator[sqlite3.Connection]:
        """Run one transaction on a new connection, and convert SQLite's errors to `QueueFileError`."""
        uri = f"{self.path.as_uri()}?mode={open_mode}"
        try:
            connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, uri=True)
            with closing(connection):
                for pragma in _PRAGMAS:
                    connection.execute(f"PRAGMA {pragma}")
                connection.execute(f"BEGIN {transaction_type}")
                yield connection
                connection.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise QueueFileError(f"Cannot use {self.path} as a review queue: {error}.") from error

    def _read_schema_version(self, connection: sqlite3.Connection) -> int:
        """Return the schema version, which is 0 for an empty database. Reject other databases and newer versions."""
        application_id, version, object_count = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        is_empty = (application_id, version, object_count) == (0, 0, 0)
        if not is_empty and (application_id != APPLICATION_ID or version < 1):
            raise QueueFileError(f"{self.path} is a database, but not a review queue. Choose another file.")
        if version > len(MIGRATIONS):
            raise QueueFileError(
                f"{self.path} is a review queue with schema version {version}, but this release reads versions up to "
                f"{len(MIGRATIONS)}. Upgrade Boscage to open it."
            )
        return version
