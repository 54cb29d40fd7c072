"""Estimation of the miss rate from the audit sample, and detection of drift in the stages' pass rates.

Only audit cases count. All other verdicts are on rows that the cascade did not clear, so they cannot contain a miss.

Verdicts are not missing at random: reviewers may skip hard cases, and hard cases may be the positives. The estimate and
each end of its interval therefore assume the worst-case verdict for every unanswered case.
"""

from __future__ import annotations

import datetime as dt
import json
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from boscage.data.records import JsonScalar, parse_timestamp
from boscage.review.cases import format_timestamp
from boscage.review.enqueue import StageCounts
from boscage.review.selection_bias import BatchCounts, ClearedCounts, lacks_cleared_rows

TimeBound = dt.date | str | None
BoundStatus = Literal["kept", "broken", "undecided"]
_DecisionCounts = Counter[tuple[str, str]]  # (stage name, decision) -> row count

# The SQL parameters are the fields of `AuditFilter`, in order.
_FILTER_SQL = "(?1 IS NULL OR version = ?1) AND (?2 IS NULL OR queued_at >= ?2) AND (?3 IS NULL OR queued_at < ?3)"


class AuditFilter(NamedTuple):
    """Selects the rows that `version` decided first and that were queued in [`since`, `until`). None matches all."""

    version: str | None
    since: str | None
    until: str | None

    @classmethod
    def from_arguments(cls, version: str | None, since: TimeBound, until: TimeBound) -> AuditFilter:
        return cls(version, _format_time_bound("since", since), _format_time_bound("until", until))


@dataclass(frozen=True)
class StageDrift:
    """The drift test of one stage. `drifted` means that `pass_rate` differs significantly from that at calibration."""

    version: str
    stage: str
    reached: int
    pass_rate: float
    calibrated_pass_rate: float
    p_value: float
    drifted: bool


@dataclass(frozen=True)
class Monitoring:
    """The result of `ReviewQueue.monitor`.

    `caught` counts the positive audit cases that the cascade reviewed or flagged, and `missed` those that it cleared.
    `miss_rate` counts `unanswered_cleared` as misses, and is None while its denominator is 0. `overturned` counts the
    cleared cases whose verdict changed from positive to negative, possibly after the reviewer saw the score.
    `lacks_cleared_rows` means that no queued row, or implausibly few, were cleared. Then `miss_rate` is None and
    `interval` ends at 1, so `promise` cannot be "kept".
    """

    rows: int
    audit_cases: int
    caught: int
    missed: int
    unanswered: int
    unanswered_cleared: int
    overturned: int
    lacks_cleared_rows: bool
    miss_rate: float | None
    interval: tuple[float, float]
    confidence: float
    max_miss_rate: float | None
    promise: BoundStatus | None
    stages: list[StageDrift]


def compute_audit_report(connection: sqlite3.Connection, audit_filter: AuditFilter, confidence: float) -> Monitoring:
    """Estimate the miss rate and test each stage for drift, on the rows that match `audit_filter`."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be in the open interval (0, 1); got {confidence!r}.")
    verdict_counts, overturned_count = _count_audit_verdicts(connection, audit_filter)
    caught_count = verdict_counts[False, "positive"]
    missed_count = verdict_counts[True, "positive"]
    unanswered_cleared_count = verdict_counts[True, None]
    unanswered_uncleared_count = verdict_counts[False, None]

    max_missed_count = missed_count + unanswered_cleared_count
    max_caught_count = caught_count + unanswered_uncleared_count
    lower_bound, _ = _compute_exact_interval(missed_count, max_caught_count, confidence)
    _, upper_bound = _compute_exact_interval(max_missed_count, caught_count, confidence)
    positive_count = max_missed_count + caught_count

    cleared_counts = _count_cleared_rows(connection, audit_filter)
    is_filtered = lacks_cleared_rows(list(cleared_counts.values()))
    if is_filtered:  # the absent rows may hold any number of misses
        upper_bound = 1.0

    decision_counts = _count_decisions_by_version(connection, audit_filter)
    calibration_counts = {version: counts.calibration for version, counts in cleared_counts.items()}
    bound_by_version = dict(connection.execute("SELECT version, max_miss_rate FROM models"))
    max_miss_rates = {bound_by_version[version] for version in decision_counts}
    max_miss_rate = max_miss_rates.pop() if len(max_miss_rates) == 1 else None

    return Monitoring(
        rows=sum(counts.total() for counts in decision_counts.values()),
        audit_cases=verdict_counts.total(),
        caught=caught_count,
        missed=missed_count,
        unanswered=unanswered_cleared_count + unanswered_uncleared_count,
        unanswered_cleared=unanswered_cleared_count,
        overturned=overturned_count,
        lacks_cleared_rows=is_filtered,
        miss_rate=max_missed_count / positive_count if positive_count and not is_filtered else None,
        interval=(lower_bound, upper_bound),
        confidence=confidence,
        max_miss_rate=max_miss_rate,
        promise=_get_bound_status(max_miss_rate, lower_bound, upper_bound),
        stages=_detect_stage_drift(calibration_counts, decision_counts, confidence),
    )


def read_audit_sample(
    connection: sqlite3.Connection, audit_filter: AuditFilter, requires_cleared_row: bool
) -> tuple[list[dict[str, JsonScalar]], list[bool]]:
    """Return the values of each audit case that matches `audit_filter`, and whether its verdict is positive.

    Raise `ValueError` if the sample may have selection bias: if a case has no verdict, if some batches were queued
    without their cleared rows, or if `requires_cleared_row` is set and no case was cleared.
    """
    records = connection.execute(
        f"""SELECT columns, cells, decision, (SELECT verdict FROM standing WHERE standing.row = cases.row), queued_at
        FROM cases JOIN batches USING (batch) WHERE audit AND {_FILTER_SQL} ORDER BY row""",
        audit_filter,
    ).fetchall()
    unanswered_times = [queued_at for *_, verdict, queued_at in records if verdict is None]
    if len(unanswered_times) == len(records):
        raise ValueError(
            "No audit case has a verdict. The other verdicts are only on rows that the cascade sent to review, so a "
            "calibration on them would miss more each time. Answer the audit sample of a queue that has one."
        )
    if requires_cleared_row and not any(decision == "clear" for _, _, decision, *_ in records):
        raise ValueError(
            "The audit sample holds no row that was cleared, so it cannot contain a miss. Queue all rows, not only "
            "those to review, and enough of them."
        )
    if any(counts.has_filtered_batches() for counts in _count_cleared_rows(connection, audit_filter).values()):
        raise ValueError(
            "Some batches were queued without cleared rows, so the audit sample lacks their misses. Queue the omitted "
            "rows, or pass since (--since) or until (--until) to select a period in which all rows were queued."
        )
    if unanswered_times:
        first_unanswered_time = min(unanswered_times)
        has_complete_period = any(queued_at < first_unanswered_time for *_, queued_at in records)
        alternative = f", or use only the rows queued until {first_unanswered_time}" if has_complete_period else ""
        raise ValueError(
            f"{len(unanswered_times):,} of the {len(records):,} audit cases have no verdict, and they may be the "
            f"positives that the cascade misses. Answer them first{alternative}."
        )
    cases = [
        dict(zip(json.loads(columns_json), json.loads(values_json), strict=True))
        for columns_json, values_json, *_ in records
    ]
    return cases, [verdict == "positive" for *_, verdict, _ in records]


def _format_time_bound(parameter_name: str, bound: TimeBound) -> str | None:
    if bound is None:
        return None
    try:
        return format_timestamp(parse_timestamp(str(bound)))
    except ValueError as error:
        raise ValueError(
            f"{parameter_name} must be a time such as 2024-01-31 or 2024-01-31T14:05; got {bound!r:.80} ({error})."
        ) from None


def _count_audit_verdicts(
    connection: sqlite3.Connection, audit_filter: AuditFilter
) -> tuple[Counter[tuple[bool, str | None]], int]:
    """Return the number of audit cases for each (is cleared, current verdict), and the number of overturned misses."""
    verdict_counts: Counter[tuple[bool, str | None]] = Counter()
    overturned_count = 0
    for is_cleared, verdict, was_positive in connection.execute(
        f"""SELECT decision = 'clear', (SELECT verdict FROM standing WHERE standing.row = cases.row),
            EXISTS (SELECT 1 FROM verdicts WHERE verdicts.row = cases.row AND verdict = 'positive')
        FROM cases JOIN batches USING (batch) WHERE audit AND {_FILTER_SQL}""",
        audit_filter,
    ):
        verdict_counts[bool(is_cleared), verdict] += 1
        if is_cleared and was_positive and verdict == "negative":
            overturned_count += 1
    return verdict_counts, overturned_count


def _count_decisions_by_version(
    connection: sqlite3.Connection, audit_filter: AuditFilter
) -> dict[str, _DecisionCounts]:
    """Count the rows of each model version, oldest first, by deciding stage and decision."""
    decision_counts: dict[str, _DecisionCounts] = {}
    for version, stage_name, decision, row_count in connection.execute(
        f"""SELECT version, stage, decision, count(*) FROM rows JOIN batches USING (batch)
        WHERE {_FILTER_SQL} GROUP BY 1, 2, 3 ORDER BY min(batch)""",
        audit_filter,
    ):
        decision_counts.setdefault(version, Counter())[stage_name, decision] = row_count
    return decision_counts


def _count_cleared_rows(connection: sqlite3.Connection, audit_filter: AuditFilter) -> dict[str, ClearedCounts]:
    """Count the cleared rows of each model version that has rows, by batch and at calibration."""
    batches_by_version: dict[str, list[BatchCounts]] = {}
    for version, row_count, cleared_count in connection.execute(
        f"""SELECT version, count(*), sum(decision = 'clear') FROM rows JOIN batches USING (batch)
        WHERE {_FILTER_SQL} GROUP BY batch ORDER BY batch""",
        audit_filter,
    ):
        batches_by_version.setdefault(version, []).append(BatchCounts(row_count, cleared_count))
    stages_by_version = dict(connection.execute("SELECT version, stages FROM models"))
    return {
        version: ClearedCounts(batches, [StageCounts(*fields) for fields in json.loads(stages_by_version[version])])
        for version, batches in batches_by_version.items()
    }


def _compute_exact_interval(missed_count: int, caught_count: int, confidence: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of the miss rate, which is (0, 1) without positives."""
    positive_count = missed_count + caught_count
    if positive_count == 0:
        return 0.0, 1.0
    from scipy.stats import binomtest  # slow to import, and not needed by the reviewers' commands

    lower_bound, upper_bound = binomtest(missed_count, positive_count).proportion_ci(confidence)
    return float(lower_bound), float(upper_bound)


def _get_bound_status(max_miss_rate: float | None, lower_bound: float, upper_bound: float) -> BoundStatus | None:
    """Compare the interval of the audited miss rate with the model's `max_miss_rate`."""
    if max_miss_rate is None:
        return None
    if upper_bound <= max_miss_rate:
        return "kept"
    return "broken" if lower_bound > max_miss_rate else "undecided"


def _detect_stage_drift(
    calibration_counts: dict[str, Sequence[StageCounts]], decision_counts: dict[str, _DecisionCounts], confidence: float
) -> list[StageDrift]:
    """Compare each stage's pass rate with that at calibration by Fisher's exact test, with a Bonferroni correction.

    Both dicts are keyed by model version.
    """
    from scipy.stats import fisher_exact

    test_count = sum(map(len, calibration_counts.values()))
    significance_level = (1 - confidence) / max(1, test_count)
    results = []
    for version, counts in decision_counts.items():
        reached_count = counts.total()
        for stage in calibration_counts[version]:
            cleared_count = counts[stage.name, "clear"]
            if reached_count and stage.reached_count:
                contingency_table = [
                    [reached_count - cleared_count, cleared_count],
                    [stage.passed_count, stage.reached_count - stage.passed_count],
                ]
                p_value = float(fisher_exact(contingency_table).pvalue)
                results.append(
                    StageDrift(
                        version=version,
                        stage=stage.name,
                        reached=reached_count,
                        pass_rate=1 - cleared_count / reached_count,
                        calibrated_pass_rate=stage.passed_count / stage.reached_count,
                        p_value=p_value,
                        drifted=p_value < significance_level,
                    )
                )
            reached_count -= cleared_count + counts[stage.name, "flag"] + counts[stage.name, "review"]
    return results
