"""Tests of exporting cases and verdicts to files, and of importing verdicts."""

import csv

import polars as pl
import pytest
from support.review_factories import create_filled_queue, generate_decisions

from boscage import ReviewQueue
from boscage.io import write_table
from boscage.review.spreadsheets import ImportResult

FORMULAS = ["=1+1", "+cmd|x", "-a", "@SUM(A1)", "\N{FULLWIDTH EQUALS SIGN}1"]
EDGE_CASE_IDS = [*FORMULAS, "007", "7", "NA", "'quoted", 'a,"b"', "-5", "cafe\N{COMBINING ACUTE ACCENT}"]


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def create_edge_case_queue(path):
    """Create a queue whose IDs, values, column names and version need escaping or renaming in an export."""
    queue = ReviewQueue(path, audit_rate=1, random_state=0)
    rows = pl.DataFrame({"=name": EDGE_CASE_IDS, "Verdict": EDGE_CASE_IDS, "id": EDGE_CASE_IDS[::-1]})
    queue.add_decisions(generate_decisions(len(EDGE_CASE_IDS))[0], rows, EDGE_CASE_IDS, version="=v")
    return queue


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_verdicts_round_trip_to_another_queue(tmp_path, suffix):
    source_queue = create_edge_case_queue(tmp_path / "source")
    target_queue = create_edge_case_queue(tmp_path / "target")
    path = tmp_path / f"verdicts{suffix}"
    case_count = len(EDGE_CASE_IDS)
    for index, case_id in enumerate(EDGE_CASE_IDS):
        source_queue.record(case_id, index % 2, reviewer=case_id, note=f"{case_id}\nmore")
    source_queue.export_verdicts(path)
    assert target_queue.import_verdicts(path) == ImportResult(recorded=case_count, corrected=0, unchanged=0, blank=0)
    assert target_queue.verdicts().equals(source_queue.verdicts())
    assert target_queue.import_verdicts(path) == ImportResult(recorded=0, corrected=0, unchanged=case_count, blank=0)


def test_csv_exports_escape_formulas(tmp_path):
    queue = create_edge_case_queue(tmp_path / "queue")
    queue.export_cases(tmp_path / "cases.csv", "=who")
    queue.record("=1+1", True, "=who", "@note")
    queue.export_verdicts(tmp_path / "verdicts.csv", history=True)
    rows = read_csv_rows(tmp_path / "cases.csv") + read_csv_rows(tmp_path / "verdicts.csv")
    fields = {field for row in rows for field in row}
    assert {f"'{text}" for text in [*FORMULAS, "=name", "=who", "@note", "=v"]} <= fields
    assert {field for field in fields if field.startswith(("=", "+", "-", "@"))} == {"-5"}


def test_worksheet_omits_model_output_leases_cases_and_can_be_imported(tmp_path):
    queue = create_edge_case_queue(tmp_path / "queue")
    path = tmp_path / "sheet.csv"
    assert queue.export_cases(path, "a", len(EDGE_CASE_IDS) - 1) == len(EDGE_CASE_IDS) - 1
    header, *rows = read_csv_rows(path)
    assert header == ["id", "verdict", "note", "reviewer", "key_columns", "'=name", "value of Verdict", "value of id"]
    assert queue.export_cases(tmp_path / "rest.csv", "b") == 1
    for row in rows[1:]:
        row[header.index("verdict")] = " Yes"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([[name.upper() for name in header], *rows])
    assert queue.import_verdicts(path) == ImportResult(recorded=len(rows) - 1, corrected=0, unchanged=0, blank=1)
    assert set(queue.verdicts().select("verdict", "reviewer").rows()) == {("positive", "a")}
    assert queue.backlog() == 2


@pytest.mark.parametrize(
    ("invalid_line", "expected_message"),
    [
        ("999,positive,a,", "'999': The queue has no such case"),
        ("2,perhaps,a,", "'perhaps' is not a verdict"),
        (",positive,a,", "without an ID"),
        ("1,negative,a,", "Two lines disagree"),
        ("2,positive,,", "Nobody is named"),
        ("2,positive,a,01/02/2024", "Write decided_at as"),
        ("0,negative,a,", "b has found this case positive"),
    ],
)
def test_invalid_line_rolls_back_import(tmp_path, invalid_line, expected_message):
    queue = create_filled_queue(tmp_path / "queue", 5, audit_rate=1)
    queue.record(0, True, "b")
    path = tmp_path / "verdicts.csv"
    path.write_text(f"id,verdict,reviewer,decided_at\n1,positive,a,\n{invalid_line}\n")
    with pytest.raises(ValueError, match=f"verdicts.csv .*{expected_message}"):
        queue.import_verdicts(path)
    assert queue.verdicts(history=True).height == 1


def test_edited_export_corrects_verdict_and_stale_export_does_not_revert_it(tmp_path):
    queue = create_filled_queue(tmp_path / "queue", 5, audit_rate=1)
    stale_path = tmp_path / "stale.csv"
    edited_path = tmp_path / "edited.csv"
    original = queue.record(0, True, "a")
    queue.export_verdicts(stale_path)
    edited_path.write_text(stale_path.read_text().replace("positive", "negative"))
    result = queue.import_verdicts(edited_path, "b", correct=True)
    assert result == ImportResult(recorded=0, corrected=1, unchanged=0, blank=0)
    result = queue.import_verdicts(stale_path, "c", correct=True)
    assert result == ImportResult(recorded=0, corrected=0, unchanged=1, blank=0)
    _, correction = queue.history(0)
    assert (correction.verdict, correction.reviewer) == ("negative", "b")
    assert correction.decided_at > original.decided_at


def test_export_does_not_overwrite_queue_file(tmp_path):
    queue = create_filled_queue(tmp_path / "queue")
    with pytest.raises(ValueError, match="the queue itself"):
        queue.export_verdicts(tmp_path / "queue")
    assert queue.backlog()


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_export_does_not_overwrite_unimported_verdicts(tmp_path, suffix):
    queue = create_filled_queue(tmp_path / "queue")
    path = tmp_path / f"sheet{suffix}"
    queue.export_cases(path, "a", 3)
    queue.export_cases(path, "a", 3)  # a worksheet without verdicts may be overwritten
    write_table(pl.DataFrame({"id": [queue.next_case("a").id], "verdict": ["positive"]}), path)
    with pytest.raises(ValueError, match="Import it first"):
        queue.export_cases(path, "a")
    with pytest.raises(ValueError, match="Import it first"):
        queue.export_verdicts(path)
    assert queue.import_verdicts(path, "a").recorded == 1
    assert queue.export_cases(path, "a", 3) == 3
