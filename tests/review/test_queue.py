"""Tests of queuing, audit sampling, leases and verdicts."""

import datetime as dt
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support.review_factories import create_filled_queue, generate_decisions, lease_case_ids

from boscage import ReviewQueue
from boscage.review.cases import ConflictError, UnknownCaseError


@pytest.fixture
def queue_path(tmp_path):
    return tmp_path / "queue ?#%20.db"  # needs escaping in a URI


def get_audit_ids(queue):
    return set(queue.cases().filter("audit")["id"])


def advance_clock(monkeypatch, minutes):
    new_time = time.time() + 60 * minutes
    monkeypatch.setattr(time, "time", lambda: new_time)


def test_cases_are_served_unscored_first_then_by_descending_score_across_batches(queue_path):
    queue = ReviewQueue(queue_path, audit_rate=0)
    decisions, rows = generate_decisions(200)
    unscored_index = decisions["decision"].index_of("review")
    decisions[unscored_index, "score"] = np.nan
    for batch in slice(0, 120), slice(120, None):
        queue.add_decisions(decisions[batch], rows[batch], "id", version="v1")
    expected_ids = decisions.hstack(rows).filter(decision="review").sort("score", descending=True)["id"]
    assert expected_ids[0] == unscored_index
    assert queue.backlog() == len(expected_ids)
    assert lease_case_ids(queue) == list(map(str, expected_ids))


@pytest.mark.parametrize("ids", ["id", None])
def test_adding_batch_is_idempotent_across_frame_libraries_and_verdicts(queue_path, ids):
    queue = ReviewQueue(queue_path, audit_rate=0.2, random_state=0)
    decisions, rows = generate_decisions(600)
    rows = rows.with_columns(
        kind=pl.Series(["a", None, "b"] * 200), day=dt.date(2024, 1, 31), count=pl.Series([1, None] * 300)
    )
    result = queue.add_decisions(decisions, rows, ids, version="v1")
    assert (result.rows, result.new_rows, result.new_cases) == (600, 600, queue.backlog())
    queue.record(queue.next_case("a").id, True, "a")
    original_cases = queue.cases()
    for equivalent_rows in rows, rows.to_pandas(), rows.to_arrow(), rows[:, ::-1]:
        result = ReviewQueue(queue_path).add_decisions(decisions, equivalent_rows, ids, version="v1")
        assert (result.new_rows, result.new_cases) == (0, 0)
    assert queue.cases().equals(original_cases)


def test_duplicate_rows_without_ids_are_separate_cases(queue_path):
    decisions = pd.DataFrame({"decision": ["review"] * 3, "stage": "s", "score": 0.5})
    assert ReviewQueue(queue_path).add_decisions(decisions, np.ones((3, 2)), version="v1").new_cases == 3


def test_reused_id_with_different_values_is_rejected(queue_path):
    queue = create_filled_queue(queue_path)
    decisions, rows = generate_decisions(70)
    original_cases = queue.cases()
    with pytest.raises(ValueError, match="'0' was queued before with other values"):
        queue.add_decisions(decisions, rows.with_columns(amount=pl.col("amount") + 1), "id", version="v2")
    assert queue.cases().equals(original_cases)


@pytest.mark.parametrize(
    ("ids", "expected_message"),
    [
        ([1, 1, 2], "Two different rows have the ID '1'"),
        (["a", None, "b"], "Row 2 of the data has no ID"),
        (pd.Series([1, np.nan, 2]), "Row 2 of the data has no ID"),
        (["a", " ", "b"], "An ID must be"),
        (["a", "b\nc", "d"], "An ID must be"),
        ([1, 2], "2 IDs for 3 rows"),
        ("absent", "no column named 'absent'"),
    ],
)
def test_invalid_ids_are_rejected(queue_path, ids, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        ReviewQueue(queue_path).add_decisions(*generate_decisions(3), ids, version="v1")


def test_large_integer_ids_and_values_keep_full_precision(queue_path):
    queue = ReviewQueue(queue_path, audit_rate=1)
    ids = pl.Series([2**62 + 1, 2**62 + 2])
    queue.add_decisions(generate_decisions(2)[0], pl.DataFrame({"account": [2**62 + 3, None]}), ids, version="v1")
    assert [queue.case(case_id).values for case_id in ids] == [{"account": 2**62 + 3}, {"account": None}]


def test_new_model_version_adds_only_rows_newly_sent_to_review(queue_path):
    queue = create_filled_queue(queue_path, 300, audit_rate=0.1)
    stricter_decisions, rows = generate_decisions(300, review_threshold=0.4)
    original_cases = queue.cases()
    queue.add_decisions(stricter_decisions, rows, "id", version="v2")
    review_ids = set(map(str, rows.filter(stricter_decisions["decision"] == "review")["id"]))
    assert queue.cases().filter(version="v1").equals(original_cases)
    assert set(queue.cases().filter(version="v2")["id"]) == review_ids - set(original_cases["id"])
    assert queue.monitor(version="v2").rows == 0
    assert queue.monitor(version="v1").rows == 300


def test_audit_sample_is_independent_of_scores_order_and_batching(tmp_path):
    single_batch_queue = create_filled_queue(tmp_path / "single", 5000, audit_rate=0.1)
    multi_batch_queue = ReviewQueue(tmp_path / "multiple", audit_rate=0.1, random_state=0)
    decisions, rows = generate_decisions(5000, seed=1)
    for batch in slice(4000, None), slice(2000, 4500), slice(0, 3000):
        multi_batch_queue.add_decisions(decisions[batch].reverse(), rows[batch].reverse(), "id", version="v2")
    assert get_audit_ids(single_batch_queue) == get_audit_ids(multi_batch_queue)
    assert stats.binomtest(len(get_audit_ids(single_batch_queue)), 5000, 0.1).pvalue > 0.01
    assert stats.kstest(single_batch_queue.cases().filter("audit")["score"], "uniform").pvalue > 0.01


def test_unseeded_queues_draw_different_audit_samples(tmp_path):
    queues = [ReviewQueue(tmp_path / name, audit_rate=0.5) for name in "ab"]
    for queue in queues:
        queue.add_decisions(*generate_decisions(200), "id", version="v1")
    assert get_audit_ids(queues[0]) != get_audit_ids(queues[1])


def test_audit_case_positions_are_uniform_and_independent_of_score(queue_path):
    queue = create_filled_queue(queue_path, 3000, audit_rate=0.15)
    served_ids = lease_case_ids(queue)
    audit_cases = queue.cases().filter("audit")
    position_by_id = {case_id: (index + 0.5) / len(served_ids) for index, case_id in enumerate(served_ids)}
    audit_positions = [position_by_id[case_id] for case_id in audit_cases["id"]]
    assert len(position_by_id) == queue.cases().height
    assert stats.kstest(audit_positions, "uniform").pvalue > 0.01
    assert stats.spearmanr(audit_positions, audit_cases["score"]).pvalue > 0.01
    assert stats.spearmanr(audit_positions, audit_cases["id"].cast(int)).pvalue > 0.01


def test_large_backlog_does_not_starve_audit_cases(queue_path):
    queue = ReviewQueue(queue_path, audit_rate=0.005, random_state=0)
    queue.add_decisions(*generate_decisions(8000, review_threshold=0.1), "id", version="v1")
    assert len(get_audit_ids(queue)) > 25
    assert get_audit_ids(queue) <= set(lease_case_ids(queue, 400))


def test_model_output_is_hidden_until_verdict(queue_path):
    queue = create_filled_queue(queue_path, audit_rate=1)
    case = queue.next_case("a")
    assert vars(case) == {"id": case.id, "values": {"amount": int(case.id) * 1.5}, "key_columns": []}
    record = queue.record(case.id, "negative", "a")
    assert (record.decision, record.stage, record.score) == generate_decisions(60)[0].row(int(case.id))
    assert abs(dt.datetime.fromisoformat(record.decided_at) - dt.datetime.now(dt.UTC)) < dt.timedelta(minutes=5)


def test_lease_is_exclusive_until_it_expires(queue_path, monkeypatch):
    queue = create_filled_queue(queue_path, hold_minutes=10)
    case = queue.next_case("a")
    assert queue.next_case("a") == case != queue.next_case("b")
    with pytest.raises(ConflictError, match="a is working"):
        queue.record(case.id, True, "b")
    advance_clock(monkeypatch, 9)
    assert queue.next_case("b") != case != queue.next_case("c")
    advance_clock(monkeypatch, 2)
    assert queue.next_case("d") == case
    with pytest.raises(ConflictError, match="d is working"):
        queue.record(case.id, True, "a")


def test_verdict_after_lease_expiry_is_accepted_if_case_was_not_reassigned(queue_path, monkeypatch):
    queue = create_filled_queue(queue_path)
    case = queue.next_case("a")
    advance_clock(monkeypatch, 600)
    assert queue.record(case.id, True, "a").verdict == "positive"
    assert queue.next_case("b") != case


@pytest.mark.parametrize("audit_rate", [0, 1])
def test_skipped_case_goes_to_next_reviewer_and_stays_in_backlog(queue_path, audit_rate):
    queue = create_filled_queue(queue_path, audit_rate=audit_rate)
    initial_backlog = queue.backlog()
    case = queue.next_case("a")
    queue.skip(case.id, "b")  # has no effect, because "a" owns the lease
    assert queue.next_case("a") == case
    queue.skip(case.id, "a")
    assert queue.next_case("a") != case == queue.next_case("b")
    assert (queue.backlog(), queue.skipped("a"), queue.skipped("b")) == (initial_backlog, 1, 0)
    queue.record(case.id, False, "b")
    assert queue.skipped("a") == 0


def test_undo_and_restore_skipped_return_skipped_cases(queue_path):
    queue = create_filled_queue(queue_path, 2, audit_rate=1)
    skipped_cases = []
    while case := queue.next_case("a"):
        queue.skip(case.id, "a")
        skipped_cases.append(case)
    assert queue.undo(skipped_cases[1].id, "a") == skipped_cases[1] == queue.next_case("a")
    queue.record(skipped_cases[1].id, True, "a")
    assert queue.next_case("a") is None
    queue.restore_skipped("a")
    assert queue.next_case("a") == skipped_cases[0]


def test_undo_and_correct_append_to_history(queue_path):
    queue = create_filled_queue(queue_path)
    initial_backlog = queue.backlog()
    case = queue.next_case("a")
    queue.record(case.id, "positive", "a", "first look")
    second_case = queue.next_case("a")
    with pytest.raises(ConflictError, match="verdict by a"):
        queue.undo(case.id, "b")
    assert queue.undo(case.id, "a") == case == queue.next_case("a")
    assert (queue.backlog(), queue.verdicts().height, queue.recent("a")) == (initial_backlog, 0, [])
    queue.record(case.id, "negative", "a")
    assert queue.next_case("a") == second_case
    queue.correct(case.id, "positive", "b", "confirmed")
    assert [(record.verdict, record.reviewer, record.note) for record in queue.history(case.id)] == [
        ("positive", "a", "first look"),
        ("withdrawn", "a", ""),
        ("negative", "a", ""),
        ("positive", "b", "confirmed"),
    ]
    assert queue.verdicts().select("id", "verdict", "reviewer").rows() == [(case.id, "positive", "b")]


def test_record_is_idempotent_and_invalid_calls_leave_verdict_unchanged(queue_path):
    queue = create_filled_queue(queue_path)
    case = queue.next_case("a")
    assert queue.record(case.id, True, "a") == queue.record(int(case.id), np.True_, " a ")
    with pytest.raises(ConflictError, match="a has already found this case positive"):
        queue.record(case.id, False, "b")
    with pytest.raises(ConflictError, match="no verdict to correct"):
        queue.correct(queue.next_case("a").id, True, "a")
    with pytest.raises(UnknownCaseError):
        queue.record("absent", True, "a")
    for verdict, reviewer in ("maybe", "a"), (None, "a"), (2, "a"), (True, ""), (True, None):
        with pytest.raises(ValueError, match=r"not a verdict|name must be"):
            queue.correct(case.id, verdict, reviewer)
    assert len(queue.history(case.id)) == 1


def test_backlog_equals_unanswered_case_count_after_random_actions(queue_path, monkeypatch):
    queue = create_filled_queue(queue_path, 40, audit_rate=0.3)
    rng = np.random.default_rng(0)
    lease_owner_by_id = {}
    for _ in range(80):
        reviewer = rng.choice(["a", "b", "c"])
        action = rng.choice(["record", "skip", "undo", "expire", "lease"])
        if action == "expire":
            advance_clock(monkeypatch, 20)
            lease_owner_by_id.clear()
        elif action == "undo" and (recent_records := queue.recent(reviewer)):
            case = queue.undo(recent_records[0].id, reviewer)
            lease_owner_by_id[case.id] = reviewer
        elif case := queue.next_case(reviewer):
            assert lease_owner_by_id.setdefault(case.id, reviewer) == reviewer
            if action == "record":
                queue.record(case.id, True, reviewer)
                del lease_owner_by_id[case.id]
            elif action == "skip":
                queue.skip(case.id, reviewer)
                del lease_owner_by_id[case.id]
        assert queue.backlog() == queue.cases()["verdict"].null_count()


def test_audit_rate_and_random_state_are_immutable(queue_path):
    create_filled_queue(queue_path, audit_rate=0.25)
    assert ReviewQueue(queue_path).audit_rate == 0.25
    for options in {"audit_rate": 0.5}, {"random_state": 1}:
        with pytest.raises(ValueError, match="another queue"):
            ReviewQueue(queue_path, **options)
