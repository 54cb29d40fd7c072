"""Tests of the queue file: concurrency, crash recovery, atomicity and migrations."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import polars as pl
import pytest
from support.review_factories import SAMPLES_DIRECTORY, create_filled_queue, generate_decisions, get_fitted_cascade

from boscage import ReviewQueue
from boscage.review import database
from boscage.review.database import QueueFileError

# Waits for a line on standard input, then answers every case and prints its ID after the verdict is committed.
REVIEWER_SCRIPT = """
import sys, time
from boscage import ReviewQueue
path, reviewer, hold_minutes, delay_seconds = sys.argv[1:]
queue = ReviewQueue(path, hold_minutes=float(hold_minutes))
print("ready", flush=True)
sys.stdin.readline()
while case := queue.next_case(reviewer):
    time.sleep(float(delay_seconds))
    print(queue.record(case.id, True, reviewer).id, flush=True)
"""


def start_reviewer_processes(path, reviewers, hold_minutes=15, delay_seconds=0):
    return [
        subprocess.Popen(
            [sys.executable, "-c", REVIEWER_SCRIPT, str(path), reviewer, str(hold_minutes), str(delay_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        for reviewer in reviewers
    ]


def execute_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_concurrent_processes_never_lease_same_case(tmp_path):
    queue = create_filled_queue(tmp_path / "queue", 150, audit_rate=0.2)
    processes = start_reviewer_processes(queue.path, ["a", "b"], delay_seconds=0.01)
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        process.stdin.write("\n")
    first_ids, second_ids = (process.communicate(timeout=100)[0].split() for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first_ids
    assert second_ids
    assert sorted(first_ids + second_ids) == sorted(queue.cases()["id"]) == sorted(queue.verdicts(history=True)["id"])


def test_killed_writer_loses_no_committed_verdict_or_case(tmp_path):
    queue = create_filled_queue(tmp_path / "queue", 3000, audit_rate=0.2)
    rollback_journal = queue.path.with_name("queue-journal")
    committed_ids = []
    for process_index, process in enumerate(start_reviewer_processes(queue.path, ["a", "b"], hold_minutes=1e-9)):
        with process:
            process.stdin.write("\n")
            lines = [process.stdout.readline() for _ in range(5 + process_index)]
            while not rollback_journal.exists() and process.poll() is None:  # wait for a write transaction
                pass
            process.kill()
            committed_ids += "".join([*lines[1:], process.stdout.read()]).split()
        assert set(committed_ids) <= set(ReviewQueue(queue.path).verdicts()["id"])
    assert execute_sql(queue.path, "PRAGMA integrity_check") == [("ok",)]
    unanswered_count = queue.cases()["verdict"].null_count()
    assert 0 < unanswered_count == queue.backlog() == queue.export_cases(tmp_path / "rest.csv", "d", 3000)


def test_failed_batch_is_rolled_back(tmp_path):
    queue = ReviewQueue(tmp_path / "queue")
    execute_sql(
        queue.path, "CREATE TRIGGER fault AFTER INSERT ON cases WHEN new.row > 50 BEGIN SELECT raise(FAIL, 'full'); END"
    )
    with pytest.raises(QueueFileError, match="full"):
        queue.add_decisions(*generate_decisions(100), "id", version="v1")
    assert (queue.backlog(), queue.monitor().rows, queue.versions()) == (0, 0, [])


@pytest.mark.parametrize("schema_version", range(1, len(database.MIGRATIONS) + 1))
def test_sample_queue_of_every_schema_version_is_usable(tmp_path, schema_version):
    sample_path = SAMPLES_DIRECTORY / f"queue.{schema_version}.sqlite"
    queue = ReviewQueue(shutil.copy(sample_path, tmp_path))
    for name, table in {"cases": queue.cases(), "verdicts": queue.verdicts(history=True)}.items():
        expected = pl.read_json(sample_path.with_suffix(f".{name}.json"))
        assert table.select(expected.columns).equals(expected)
    assert (queue.monitor().rows, queue.monitor().max_miss_rate) == (30, 0.1)
    rows = pl.read_parquet(sample_path.with_suffix(".rows.parquet"))
    assert queue.add(get_fitted_cascade(), rows, "claim").new_rows == 0
    while case := queue.next_case("later"):
        assert case.values["amount"] == rows.filter(claim=case.id)["amount"].item()
        queue.record(case.id, False, "later")
    assert queue.backlog() == queue.monitor().unanswered == 0


def test_migration_is_atomic_and_newer_schema_is_rejected(tmp_path, monkeypatch):
    queue = create_filled_queue(tmp_path / "queue")
    original_cases = queue.cases()
    released_migrations = database.MIGRATIONS
    add_column_sql = "ALTER TABLE settings ADD COLUMN new_column"
    monkeypatch.setattr(database, "MIGRATIONS", (*released_migrations, (add_column_sql, "not SQL")))
    with pytest.raises(QueueFileError):
        ReviewQueue(queue.path)
    monkeypatch.setattr(database, "MIGRATIONS", (*released_migrations, (add_column_sql,)))
    assert ReviewQueue(queue.path).cases().equals(original_cases)
    assert execute_sql(queue.path, "SELECT new_column FROM settings") == [(None,)]
    monkeypatch.undo()
    with pytest.raises(QueueFileError, match="Upgrade Boscage"):
        ReviewQueue(queue.path)


def test_non_queue_files_are_rejected_and_unmodified(tmp_path):
    (tmp_path / "table.csv").write_text("id,verdict\n" * 100)
    (tmp_path / "truncated.db").write_bytes(create_filled_queue(tmp_path / "valid.db").path.read_bytes()[:5000])
    execute_sql(tmp_path / "other.db", "CREATE TABLE settings (unrelated)")
    for file_name in "table.csv", "truncated.db", "other.db":
        path = tmp_path / file_name
        original_content = path.read_bytes()
        with pytest.raises(QueueFileError, match=file_name):
            ReviewQueue(path)
        assert path.read_bytes() == original_content
