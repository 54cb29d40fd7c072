"""Assignment of open cases to reviewers through expiring leases. Every step is an index lookup.

An open case has no verdict. It is in one of three priority queues, which the schema calls lanes, ordered by `rank`:

- `RISK_LANE`: the rows to review that are not in the audit sample, highest score first.
- `AUDIT_LANE`: the audit sample, oldest batch first and shuffled within each batch.
- `LEASED_LANE`: the cases that have been leased at least once. `rank` is the expiry time of the lease. A case never
  returns to its original lane, because the delay before it reappears would reveal that lane to a reviewer.
"""

from __future__ import annotations

import sqlite3
import time

from boscage.review.cases import ConflictError, hash_to_uniform

RISK_LANE, AUDIT_LANE, LEASED_LANE = range(3)  # stored in queue files

# With purely proportional selection, a growing backlog would starve the audit lane.
MIN_AUDIT_PROBABILITY = 0.2


def lease_cases(connection: sqlite3.Connection, reviewer: str, count: int, lease_seconds: float) -> list[int]:
    """Lease up to `count` cases to `reviewer` and return their row keys.

    The reviewer's existing leases come first, then the cases that others skipped or let expire, then new cases.
    """
    cursor = connection.execute(
        "SELECT row FROM open_cases WHERE holder = ? ORDER BY rank DESC LIMIT ?", (reviewer, count)
    )
    row_keys = [row_key for (row_key,) in cursor.fetchall()]
    for row_key in row_keys:
        acquire_lease(connection, row_key, reviewer, lease_seconds)

    cursor = connection.execute(
        """SELECT row FROM open_cases WHERE lane = :lane AND rank <= :now AND holder IS NOT :reviewer
        AND NOT EXISTS (SELECT 1 FROM skips WHERE skips.row = open_cases.row AND reviewer = :reviewer)
        ORDER BY rank LIMIT :count""",
        {"lane": LEASED_LANE, "now": time.time(), "reviewer": reviewer, "count": count - len(row_keys)},
    )
    released_keys = [row_key for (row_key,) in cursor.fetchall()]
    while len(row_keys) < count:
        next_key = released_keys.pop() if released_keys else _select_next_case(connection)
        if next_key is None:
            break
        acquire_lease(connection, next_key, reviewer, lease_seconds)
        row_keys.append(next_key)
    return row_keys


def acquire_lease(connection: sqlite3.Connection, row_key: int, reviewer: str, lease_seconds: float) -> None:
    """Lease a case to `reviewer`, reopening it if it is closed. Renewing a lease never shortens it."""
    connection.execute(
        """INSERT INTO open_cases (row, lane, rank, holder) VALUES (:row, :lane, :expiry, :reviewer)
        ON CONFLICT (row) DO UPDATE
        SET lane = :lane, rank = CASE holder WHEN :reviewer THEN max(rank, :expiry) ELSE :expiry END,
            holder = :reviewer""",
        {"row": row_key, "lane": LEASED_LANE, "expiry": time.time() + lease_seconds, "reviewer": reviewer},
    )


def skip_case(connection: sqlite3.Connection, row_key: int, reviewer: str) -> None:
    """Release the reviewer's lease on a case and record the skip. Do nothing unless `reviewer` owns the lease."""
    cursor = connection.execute(
        "UPDATE open_cases SET holder = NULL, rank = 0 WHERE row = ? AND holder = ?", (row_key, reviewer)
    )
    if cursor.rowcount:
        connection.execute("INSERT OR IGNORE INTO skips VALUES (?, ?)", (row_key, reviewer))


def remove_skip(connection: sqlite3.Connection, row_key: int, reviewer: str) -> bool:
    """Delete the reviewer's skip of a case, and return whether it existed."""
    return connection.execute("DELETE FROM skips WHERE row = ? AND reviewer = ?", (row_key, reviewer)).rowcount > 0


def check_lease_conflict(connection: sqlite3.Connection, row_key: int, reviewer: str) -> None:
    """Raise `ConflictError` if anyone but `reviewer` has an unexpired lease on the case."""
    lease = connection.execute(
        "SELECT holder FROM open_cases WHERE row = ? AND holder != ? AND rank > ?", (row_key, reviewer, time.time())
    ).fetchone()
    if lease:
        (lease_owner,) = lease
        raise ConflictError(f"{lease_owner} is working on this case now.")


def close_case(connection: sqlite3.Connection, row_key: int) -> None:
    connection.execute("DELETE FROM open_cases WHERE row = ?", (row_key,))


def get_lane_sizes(connection: sqlite3.Connection) -> list[int]:
    """Return the number of open cases in each lane, indexed by lane."""
    return [size for (size,) in connection.execute("SELECT size FROM lanes ORDER BY lane")]


def _select_next_case(connection: sqlite3.Connection) -> int | None:
    """Choose the risk or the audit lane at random and return its first row key, or None if both are empty."""
    risk_count, audit_count, _ = get_lane_sizes(connection)
    if risk_count + audit_count == 0:
        return None
    connection.execute("UPDATE settings SET turns = turns + 1")
    secret, draw_index = connection.execute("SELECT secret, turns FROM settings").fetchone()
    audit_probability = max(audit_count / (audit_count + risk_count), MIN_AUDIT_PROBABILITY) if audit_count else 0
    # The hash input must not change. Its line break separates it from the IDs, which are hashed with the same secret.
    lane = AUDIT_LANE if hash_to_uniform(secret, f"turn\n{draw_index}") < audit_probability else RISK_LANE
    record = connection.execute("SELECT row FROM open_cases WHERE lane = ? ORDER BY rank LIMIT 1", (lane,)).fetchone()
    return record[0] if record else None
