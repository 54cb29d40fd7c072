"""Tests of a queue that is fed by a cascade: explanations, the audited miss rate, drift and recalibration."""

import copy
import datetime as dt

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from support.review_factories import (
    create_filled_queue,
    create_small_stages,
    generate_claims,
    generate_decisions,
    get_fitted_cascade,
    record_verdicts,
)

import boscage
from boscage import CascadeClassifier, ReviewQueue
from boscage.estimators.cascade.stage import Stage


@pytest.fixture
def queue_path(tmp_path):
    return tmp_path / "queue.db"


@pytest.fixture
def cascade():
    return get_fitted_cascade()


def create_claims_queue(path, cascade, row_count=2500, audit_rate=0.5, shift=0.0):
    """Queue new claims, and return the queue, the claims and the true verdict of each case by ID."""
    queue = ReviewQueue(path, audit_rate=audit_rate, random_state=0)
    frame, y = generate_claims(row_count, seed=1, shift=shift)
    queue.add(cascade, frame, "claim")
    is_fraud_by_id = dict(zip(frame["claim"], y == "fraud", strict=True))
    return queue, frame, {case_id: is_fraud_by_id[case_id] for case_id in queue.cases()["id"]}


def test_cases_store_cascade_decisions_and_largest_shap_values_of_one_stage(queue_path, cascade):
    queue, frame, _ = create_claims_queue(queue_path, cascade, 300)
    X = frame.drop("claim")
    cases = queue.cases()
    decisions = cascade.decide(X).cast({"decision": str, "stage": str}).with_columns(id=frame["claim"])
    assert set(decisions.filter(decision="review")["id"]) == set(cases.filter(decision="review")["id"])
    assert cases.select(decisions.columns).equals(decisions.filter(pl.col("id").is_in(cases["id"].to_list())))

    fraud_shap_values = -cascade.estimators_[-1].shap_values(X)
    for decision in "clear", "review":
        case = queue.case(cases.filter(decision=decision)["id"][0])
        row_index = frame["claim"].index_of(case.id)
        row = X.row(row_index, named=True)
        assert case.values == row | {"filed": row["filed"].isoformat(), "wait": row["wait"].total_seconds()}
        shap_values = fraud_shap_values[row_index]
        top_indices = [index for index in np.argsort(-abs(shap_values))[:3] if shap_values[index]]
        assert case.key_columns == [X.columns[index] for index in sorted(top_indices)]
        expected_reasons = {X.columns[index]: shap_values[index] for index in top_indices}
        assert queue.record(case.id, True, "a").reasons == pytest.approx(expected_reasons, rel=1e-3)


def test_version_hash_survives_saving_and_changes_on_recalibration(queue_path, cascade, tmp_path):
    queue, _, _ = create_claims_queue(queue_path, cascade, 20)
    cascade.save(tmp_path / "model")
    queue.add(boscage.load(tmp_path / "model"), generate_claims(20, 2, first_id=100)[0], "claim")
    assert len(queue.versions()) == 1
    frame, y = generate_claims(1000, 3, first_id=200)
    queue.add(copy.copy(cascade).recalibrate(frame.drop("claim"), y), frame[:30], "claim")
    assert [queue.monitor(version=version).rows for version in queue.versions()] == [40, 30]
    assert queue.monitor().rows == 70
    with pytest.raises(ValueError, match="names another model"):
        queue.add(cascade, frame[30:], "claim", version=queue.versions()[1])
    assert queue.monitor().rows == 70


def test_miss_rate_uses_only_audit_cases_and_has_exact_interval(queue_path, cascade):
    queue, _, true_verdicts = create_claims_queue(queue_path, cascade)
    record_verdicts(queue, true_verdicts)
    audited_positives = queue.cases().filter("audit", verdict="positive")
    positive_count = audited_positives.height
    missed_count = audited_positives.filter(decision="clear").height
    caught_count = positive_count - missed_count
    assert 0 < missed_count < positive_count < queue.verdicts().filter(verdict="positive").height

    report = queue.monitor(confidence=0.9)
    assert (report.missed, report.caught, report.unanswered) == (missed_count, caught_count, 0)
    assert report.miss_rate == missed_count / positive_count
    expected_lower_bound = stats.beta.ppf(0.05, missed_count, caught_count + 1)
    expected_upper_bound = stats.beta.ppf(0.95, missed_count + 1, caught_count)
    assert report.interval == pytest.approx((expected_lower_bound, expected_upper_bound))
    assert report.max_miss_rate == 0.1
    assert not any(stage.drifted for stage in queue.monitor(confidence=0.9999).stages)


@pytest.mark.parametrize("unanswered_subset", ["missed", "caught", "cleared", "random"])
def test_unanswered_cases_never_improve_miss_rate(queue_path, unanswered_subset):
    queue = create_filled_queue(queue_path, 1000, audit_rate=0.5)
    scores = generate_decisions(1000)[0]["score"].to_numpy()
    rng = np.random.default_rng(1)
    is_positive = rng.random(1000) < scores**3
    is_cleared = scores <= 0.7
    is_unanswered = {
        "missed": is_positive & is_cleared,
        "caught": is_positive & ~is_cleared,
        "cleared": is_cleared,
        "random": rng.random(1000) < 0.3,
    }[unanswered_subset]
    true_verdicts = {case_id: is_positive[int(case_id)] for case_id in queue.cases()["id"]}
    partial_verdicts = {
        case_id: verdict for case_id, verdict in true_verdicts.items() if not is_unanswered[int(case_id)]
    }
    record_verdicts(queue, partial_verdicts)
    partial = queue.monitor()
    record_verdicts(queue, true_verdicts)
    complete = queue.monitor()
    assert partial.unanswered > complete.unanswered == 0
    assert partial.miss_rate >= complete.miss_rate > 0
    assert partial.interval[0] <= complete.interval[0] < complete.interval[1] <= partial.interval[1]


def test_withdrawn_miss_counts_as_unanswered_then_as_overturned(queue_path):
    queue = create_filled_queue(queue_path, audit_rate=1)
    record_verdicts(queue, dict.fromkeys(queue.cases()["id"], False))
    assert (queue.monitor().miss_rate, queue.monitor().interval) == (None, (0, 1))
    case_id = queue.cases().filter(decision="clear")["id"][0]
    queue.correct(case_id, True, "a")
    queue.undo(case_id, "a")
    assert queue.monitor().miss_rate == 1
    queue.record(case_id, False, "a")
    assert (queue.monitor().missed, queue.monitor().overturned) == (0, 1)


def test_drift_violates_risk_bound_and_recalibration_restores_it(queue_path, cascade):
    queue, frame, true_verdicts = create_claims_queue(queue_path, cascade, shift=-1.0)
    assert queue.monitor().promise == "undecided"
    record_verdicts(queue, true_verdicts)
    report = queue.monitor()
    assert report.promise == "broken"
    assert any(stage.drifted for stage in report.stages)

    original_summary = cascade.summary()
    decisions = cascade.decide(frame.drop("claim"))
    cleared_counts = [decisions.filter(decision="clear", stage=name).height for name in cascade.stage_names_]
    reached_counts = [2500, 2500 - cleared_counts[0]]
    stage_counts = zip(original_summary.stages, reached_counts, cleared_counts, strict=True)
    assert [(stage.reached, stage.pass_rate, stage.calibrated_pass_rate) for stage in report.stages] == [
        (reached_count, pytest.approx(1 - cleared_count / reached_count), pytest.approx(stage.pass_rate))
        for stage, reached_count, cleared_count in stage_counts
    ]

    recalibrated = queue.recalibrate(cascade)
    assert cascade.summary() == original_summary
    audit_sample = frame.filter(pl.col("claim").is_in(queue.cases().filter("audit")["id"].to_list()))
    audit_y = ["fraud" if true_verdicts[case_id] else "honest" for case_id in audit_sample["claim"]]
    assert recalibrated.summary() == copy.copy(cascade).recalibrate(audit_sample.drop("claim"), audit_y).summary()

    test_frame, test_y = generate_claims(5000, 2, shift=-1.0)
    recalibrated_miss_rate, original_miss_rate = (
        (model.predict(test_frame.drop("claim"))[test_y == "fraud"] == "honest").mean()
        for model in (recalibrated, cascade)
    )
    assert recalibrated_miss_rate < 0.15 < 0.3 < original_miss_rate  # the bound of 0.1, plus sampling error


@pytest.mark.parametrize("audit_rate", [0, 0.2])
def test_recalibrate_rejects_queue_without_audit_verdicts(queue_path, cascade, audit_rate):
    queue, _, true_verdicts = create_claims_queue(queue_path, cascade, 500, audit_rate)
    unaudited_ids = queue.cases().filter(~pl.col("audit"))["id"]
    record_verdicts(queue, {case_id: true_verdicts[case_id] for case_id in unaudited_ids})
    with pytest.raises(ValueError, match="No audit case has a verdict"):
        queue.recalibrate(cascade)


def test_recalibrate_rejects_queue_without_cleared_rows(queue_path, cascade):
    queue = ReviewQueue(queue_path, audit_rate=1)
    frame, y = generate_claims(500, 1)
    is_uncleared = cascade.predict(frame.drop("claim")) == "fraud"
    uncleared_rows = frame.filter(is_uncleared)
    queue.add(cascade, uncleared_rows, "claim")
    record_verdicts(queue, dict(zip(uncleared_rows["claim"], y[is_uncleared] == "fraud", strict=True)))
    with pytest.raises(ValueError, match="no row that was cleared"):
        queue.recalibrate(cascade)


def queue_answered_batches(path, cascade, select_batches):
    """Queue the batches of row indices that `select_batches(is_cleared)` returns, and answer every case."""
    queue = ReviewQueue(path, audit_rate=1)
    frame, y = generate_claims(3000, 1)
    is_cleared = cascade.predict(frame.drop("claim")) == "honest"
    for rows in select_batches(is_cleared):
        queue.add(cascade, frame[rows], "claim")
    is_fraud_by_id = dict(zip(frame["claim"], (y == "fraud") & ~is_cleared, strict=True))  # no miss
    record_verdicts(queue, {case_id: is_fraud_by_id[case_id] for case_id in queue.cases()["id"]})
    return queue


@pytest.mark.parametrize(
    "select_batches",
    [
        lambda is_cleared: [np.flatnonzero(~is_cleared)],
        lambda is_cleared: [np.flatnonzero(~is_cleared | (np.arange(3000) % 20 == 0))],
        lambda is_cleared: [np.arange(1500), 1500 + np.flatnonzero(~is_cleared[1500:])],
        lambda is_cleared: [np.arange(1500), *np.array_split(1500 + np.flatnonzero(~is_cleared[1500:]), 80)],
    ],
    ids=["no cleared row", "few cleared rows", "one filtered batch", "small filtered batches"],
)
def test_promise_is_undecided_and_recalibrate_raises_if_cleared_rows_are_omitted(queue_path, cascade, select_batches):
    queue = queue_answered_batches(queue_path, cascade, select_batches)
    report = queue.monitor()
    assert report.caught > 100
    assert report.lacks_cleared_rows
    assert (report.promise, report.miss_rate, report.interval) == ("undecided", None, (0, 1))
    with pytest.raises(ValueError, match="cleared"):
        queue.recalibrate(cascade)


@pytest.mark.parametrize(
    "select_batches",
    [
        lambda is_cleared: np.split(np.arange(3000), range(2, 100, 2)),
        lambda is_cleared: [np.flatnonzero(~is_cleared), np.flatnonzero(is_cleared)],
    ],
    ids=["small batches", "batches by decision"],
)
def test_promise_is_kept_if_all_rows_are_queued_in_any_batches(queue_path, cascade, select_batches):
    report = queue_answered_batches(queue_path, cascade, select_batches).monitor()
    assert (report.promise, report.miss_rate, report.lacks_cleared_rows) == ("kept", 0, False)


def test_recalibrate_requires_all_audit_verdicts_in_time_range(queue_path, cascade):
    queue, _, true_verdicts = create_claims_queue(queue_path, cascade, 800)
    record_verdicts(queue, true_verdicts)
    expected_summary = queue.recalibrate(cascade).summary()
    cutoff_time = dt.datetime.now(dt.timezone(dt.timedelta(hours=-7)))
    queue.add(cascade, generate_claims(40, 2, first_id=800)[0], "claim")
    with pytest.raises(ValueError, match="audit cases have no verdict") as error_info:
        queue.recalibrate(cascade)
    suggested_time = str(error_info.value).split()[-1].rstrip(".")
    for until in cutoff_time, suggested_time:
        assert queue.recalibrate(cascade, until=until).summary() == expected_summary
    assert (queue.monitor(until=cutoff_time).rows, queue.monitor(since=cutoff_time).rows) == (800, 40)


def test_cascade_without_column_names_recalibrates_on_groups(queue_path):
    frame, labels = generate_claims(3000)
    X = frame.select("amount", "age").to_numpy()
    y = labels == "fraud"
    groups = np.arange(3000) // 3
    model = CascadeClassifier(create_small_stages(), 0.2, 0.8, 0, n_jobs=1)
    model.fit(X[:2100], y[:2100], groups=groups[:2100])
    queue = ReviewQueue(queue_path, audit_rate=1)
    new_rows = frame.select("amount", "claim", "age", customer=groups)[2100:]
    queue.add(model, new_rows, "claim", show=["customer"])
    assert np.mean([queue.case(case_id).key_columns == ["amount"] for case_id in new_rows["claim"][:40]]) > 0.5
    record_verdicts(queue, dict(zip(new_rows["claim"], y[2100:], strict=True)))
    with pytest.raises(ValueError, match="calibrated on groups"):
        queue.recalibrate(model)
    expected = copy.copy(model).recalibrate(X[2100:], y[2100:], groups=groups[2100:].astype(str))
    assert_array_equal(queue.recalibrate(model, groups="customer").thresholds_, expected.thresholds_)


def test_costly_columns_are_stored_but_hidden_from_reviewers(queue_path):
    frame, y = generate_claims(2000)
    first_stage, second_stage = create_small_stages()
    stages = [first_stage, Stage(*second_stage, costly_columns=["region"])]
    model = CascadeClassifier(stages, 0.2, 0.8, 0, pos_label="fraud", n_jobs=1).fit(frame.drop("claim"), y)
    queue, _, true_verdicts = create_claims_queue(queue_path, model, 400, audit_rate=1)
    record_verdicts(queue, true_verdicts)
    assert all("region" not in queue.case(case_id).values for case_id in list(true_verdicts)[:10])
    assert all("region" not in record.reasons and record.reasons for record in queue.recent("oracle", 400))
    assert queue.recalibrate(model).summary().n_rows == 400
