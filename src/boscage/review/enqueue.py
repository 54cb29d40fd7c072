"""Insertion of a batch of decided rows into the queue.

The queue records every row, to compute the stages' pass rates and to recognize duplicates. A row becomes a case if its
decision is "review" or if it is in the audit sample. Membership of the sample is a hash of the row's ID, keyed with the
queue's secret, so it is independent of scores, models, row order and retries. A row is attributed to the model version
that decided it first.
"""

from __future__ import annotations

import json
import math
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from boscage.data.indexing import IndexArray
from boscage.review.cases import format_timestamp, hash_to_uniform
from boscage.review.database import Database
from boscage.review.input_table import NamedTable, hash_column_names

DECISIONS = ("clear", "review", "flag")
_DECISION_COLUMNS = {"decision", "stage", "score"}
_MAX_CHUNK_ELEMENTS = 1_000_000

# Maps row indices of a batch to one dict per row, of key column -> SHAP value.
RowExplainer = Callable[[IndexArray], list[dict[str, float]]]


class StageCounts(NamedTuple):
    """The number of calibration rows that reached a stage, and the number of those that it did not clear.

    Queue files store this tuple as a JSON array, so the field order must not change.
    """

    name: str
    reached_count: int
    passed_count: int


@dataclass(frozen=True)
class ModelVersion:
    """The model that decided a batch."""

    name: str
    max_miss_rate: float | None = None
    stages: Sequence[StageCounts] = ()
    explain_rows: RowExplainer | None = None


@dataclass(frozen=True)
class EnqueueResult:
    """The counts of one batch. `new_cases` includes both the rows to review and the audit sample."""

    rows: int
    new_rows: int
    new_cases: int


class DecisionBatch:
    """Validated rows with their IDs, digests and decisions.

    The digest of `hashed_columns` detects an ID that is reused for different values. Reviewers see `visible_columns`;
    `hidden_columns` are only stored.
    """

    def __init__(
        self,
        table: NamedTable,
        decisions: Any,
        ids: Any,
        hashed_columns: Sequence[str],
        visible_columns: Sequence[str],
        hidden_columns: Sequence[str] = (),
    ) -> None:
        self.table = table
        self.stored_columns = [*visible_columns, *hidden_columns]
        self.visible_column_count = len(visible_columns)
        self.columns_hash = hash_column_names(hashed_columns)
        digests = table.compute_row_digests(hashed_columns)
        self.ids = table.resolve_row_ids(ids, digests)
        self.digests = digests.tolist()

        decision_table = NamedTable(decisions)
        if not _DECISION_COLUMNS.issubset(decision_table.column_names) or len(decision_table) != len(table):
            raise ValueError(
                f"decisions must have the columns decision, stage and score, and {len(table):,} rows like X; "
                f"got the columns {decision_table.column_names!r:.200} and {len(decision_table):,} rows."
            )
        self.decisions = decision_table.read_json_values("decision")
        self.stage_names = list(map(str, decision_table.read_json_values("stage")))
        self.scores = [None if score is None else float(score) for score in decision_table.read_json_values("score")]
        if unknown_decisions := set(self.decisions) - set(DECISIONS):
            raise ValueError(f"Each decision must be one of {', '.join(DECISIONS)}; got {unknown_decisions.pop()!r}.")

        self.first_index_by_id: dict[str, int] = {}
        for index, row_id in enumerate(self.ids):
            first_index = self.first_index_by_id.setdefault(row_id, index)
            if self.digests[first_index] != self.digests[index]:
                raise ValueError(f"Two different rows have the ID {row_id!r}. Give each row a unique ID.")


def enqueue_batch(database: Database, batch: DecisionBatch, model_version: ModelVersion) -> EnqueueResult:
    """Insert the new rows and cases of `batch` atomically. Hashing and serialization run outside the write lock."""
    with database.reading() as connection:
        audit_rate, secret = connection.execute("SELECT audit_rate, secret FROM settings").fetchone()
        last_row_key = _get_last_row_key(connection)
        is_case_by_id = _match_existing_rows(connection, batch)
    new_index_by_id = {
        row_id: index for row_id, index in batch.first_index_by_id.items() if row_id not in is_case_by_id
    }
    audit_ranks = {}  # row index -> rank within the batch's audit sample, uniform in [0, 1)
    for row_id, index in new_index_by_id.items():
        uniform = hash_to_uniform(secret, row_id)
        if uniform < audit_rate:
            audit_ranks[index] = uniform / audit_rate
    case_indices = [
        index
        for row_id, index in batch.first_index_by_id.items()
        if index in audit_ranks or (batch.decisions[index] == "review" and not is_case_by_id.get(row_id))
    ]
    if not new_index_by_id and not case_indices:
        return EnqueueResult(len(batch.ids), 0, 0)
    payloads = _serialize_cases(batch, model_version, np.array(case_indices, dtype=np.intp))

    with database.writing() as connection:
        if _get_last_row_key(connection) != last_row_key:
            _match_existing_rows(connection, batch)  # another writer may have inserted conflicting IDs
        batch_key = _insert_batch(connection, batch, model_version)
        new_row_count = connection.executemany(
            "INSERT INTO rows (id, batch, digest, decision, stage) VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (
                (row_id, batch_key, batch.digests[index], batch.decisions[index], batch.stage_names[index])
                for row_id, index in new_index_by_id.items()
            ),
        ).rowcount

        def build_case_parameters(index: int, payload: tuple[str, str]) -> tuple[Any, ...]:
            score = batch.scores[index]
            is_audit = index in audit_ranks
            if is_audit:
                rank = batch_key + audit_ranks[index]
            elif score is None:
                rank = -math.inf
            else:
                rank = -score
            decision = batch.decisions[index]
            return batch_key, is_audit, rank, decision, batch.stage_names[index], score, *payload, batch.ids[index]

        new_case_count = connection.executemany(
            """INSERT INTO cases (row, batch, audit, rank, decision, stage, score, cells, reasons)
            SELECT row, ?, ?, ?, ?, ?, ?, ?, ? FROM rows WHERE id = ? ON CONFLICT DO NOTHING""",
            map(build_case_parameters, case_indices, payloads),
        ).rowcount
    return EnqueueResult(len(batch.ids), new_row_count, new_case_count)


def _get_last_row_key(connection: sqlite3.Connection) -> int | None:
    return connection.execute("SELECT max(row) FROM rows").fetchone()[0]


def _match_existing_rows(connection: sqlite3.Connection, batch: DecisionBatch) -> dict[str, bool]:
    """Map each ID of `batch` that the queue already has to whether that row is a case.

    Raise `ValueError` if such an ID has different values now, because the new row would be dropped silently.
    """
    cursor = connection.execute(
        """SELECT rows.id, digest, layout, EXISTS (SELECT 1 FROM cases WHERE cases.row = rows.row)
        FROM json_each(?) batch_ids CROSS JOIN rows ON rows.id = batch_ids.value JOIN batches USING (batch)""",
        (json.dumps(list(batch.first_index_by_id), ensure_ascii=False),),
    )
    is_case_by_id = {}
    for row_id, digest, columns_hash, is_case in cursor:
        if columns_hash == batch.columns_hash and digest != batch.digests[batch.first_index_by_id[row_id]]:
            raise ValueError(
                f"The ID {row_id!r} was queued before with other values, so nothing was added. "
                "Give each new or changed row an ID that the queue has not seen."
            )
        is_case_by_id[row_id] = bool(is_case)
    return is_case_by_id


def _serialize_cases(
    batch: DecisionBatch, model_version: ModelVersion, case_indices: IndexArray
) -> list[tuple[str, str]]:
    """Return the values and the SHAP values of each row in `case_indices`, as a pair of JSON strings."""
    encode_json = json.JSONEncoder(separators=(",", ":")).encode
    payloads: list[tuple[str, str]] = []
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // len(batch.stored_columns))
    for start in range(0, len(case_indices), chunk_size):
        row_indices = case_indices[start : start + chunk_size]
        chunk = NamedTable(batch.table.select_subset(row_indices, batch.stored_columns))
        rows = zip(*map(chunk.read_json_values, chunk.column_names), strict=True)
        explain_rows = model_version.explain_rows
        reasons = map(encode_json, explain_rows(row_indices)) if explain_rows else ["{}"] * len(row_indices)
        payloads += zip(map(encode_json, rows), reasons, strict=True)
    return payloads


def _insert_batch(connection: sqlite3.Connection, batch: DecisionBatch, model_version: ModelVersion) -> int | None:
    """Insert the batch's record, and its model version if that is new. Return the batch's primary key."""
    model_record = (model_version.name, model_version.max_miss_rate, json.dumps(model_version.stages))
    connection.execute(
        "INSERT INTO models (version, max_miss_rate, stages) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", model_record
    )
    stored_record = connection.execute(
        "SELECT version, max_miss_rate, stages FROM models WHERE version = ?", (model_version.name,)
    ).fetchone()
    # The audit would otherwise compare these rows with the other model's miss rate bound and pass rates.
    if model_version.stages and stored_record != model_record:
        raise ValueError(
            f"The version {model_version.name!r} names another model in this queue. Give this model a new version."
        )
    columns_json = json.dumps(batch.stored_columns)
    return connection.execute(
        "INSERT INTO batches (version, queued_at, columns, n_shown, layout) VALUES (?, ?, ?, ?, ?)",
        (model_version.name, format_timestamp(), columns_json, batch.visible_column_count, batch.columns_hash),
    ).lastrowid
