"""Test the `boscage review` subcommands and the queue options of `boscage serve`."""

import json
import socket
from pathlib import Path

import polars as pl
import pytest
from support.review_factories import create_small_stages, generate_claims, get_fitted_cascade

import boscage
from boscage.cli import main


@pytest.fixture
def run_queue_command(tmp_path, monkeypatch, run_command):
    """Write a cascade and new claims to a temporary directory, and return a function that runs a command on queue.db.

    The function returns standard output, or standard error if the expected `status` is not 0.
    """
    monkeypatch.chdir(tmp_path)
    get_fitted_cascade().save("model.boscage")
    frame, y = generate_claims(500, 1)
    frame.with_columns(claim=pl.col("claim").str.replace("C-", "00"), fraud=y).write_parquet("new.parquet")

    def run_on_queue(line, status=0):
        captured = run_command(*line.split(), "--queue", "queue.db", status=status)
        return captured.err if status else captured.out

    return run_on_queue


def test_workflow_from_enqueue_to_recalibration(run_queue_command):
    new_claims = pl.read_parquet("new.parquet")
    enqueue_result = json.loads(
        run_queue_command("review add model.boscage new.parquet --id CLAIM --audit-rate 1 --json")
    )
    assert enqueue_result == {"rows": 500, "new_rows": 500, "new_cases": 500, "backlog": 500}
    assert "Added 0 cases from 500 rows" in run_queue_command("review add model.boscage new.parquet --id claim")
    assert "Miss rate: at most 100.0%" in run_queue_command("review status")
    assert "No audit case has a verdict" in run_queue_command(
        "review recalibrate model.boscage -o next.boscage", status=1
    )

    run_queue_command("review sheet --reviewer a --count 1000 -o sheet.csv")
    sheet = pl.read_csv("sheet.csv", infer_schema=False)
    assert "fraud" not in sheet.columns
    true_verdicts = pl.col("id").replace_strict(new_claims["claim"], new_claims["fraud"] == "fraud")
    sheet.with_columns(verdict=true_verdicts).write_csv("sheet.csv")
    assert run_queue_command("review import sheet.csv").startswith("500 recorded")

    X = new_claims.drop("claim", "fraud")
    y = new_claims["fraud"].to_numpy()
    (report,) = json.loads(run_queue_command("review status --json"))["versions"].values()
    assert report["miss_rate"] == (get_fitted_cascade().predict(X)[y == "fraud"] == "honest").mean()
    run_queue_command("review recalibrate model.boscage -o next.boscage")
    assert boscage.load("next.boscage").summary() == boscage.load("model.boscage").recalibrate(X, y).summary()
    assert "would replace an input" in run_queue_command("review recalibrate model.boscage -o queue.db", status=1)


def test_single_case_commands_record_verdict_history(run_queue_command):
    run_queue_command("review add model.boscage new.parquet --show claim")
    case = json.loads(run_queue_command("review next --reviewer a --json"))["case"]
    assert f"claim   {case['values']['claim']}" in run_queue_command("review next --reviewer a")
    run_queue_command(f"review skip {case['id']} --reviewer a")
    run_queue_command(f"review undo {case['id']} --reviewer a")
    run_queue_command(f"review skip {case['id']} --reviewer a")
    assert f"Case {case['id']}\n" in run_queue_command("review next --reviewer a --restore")
    assert "a is working" in run_queue_command(f"review record {case['id']} positive --reviewer b", status=1)
    assert "with score" in run_queue_command(f"review record {case['id']} positive --reviewer a --note first")
    run_queue_command(f"review correct {case['id']} negative --reviewer b")
    history = pl.read_csv(run_queue_command("review export --history").encode())
    assert history.select("verdict", "reviewer").rows() == [("positive", "a"), ("negative", "b")]


def test_sheet_in_other_encoding_is_preserved_and_importable(run_queue_command):
    run_queue_command("review add model.boscage new.parquet")
    run_queue_command("review sheet --reviewer Zoë --count 2 -o sheet.csv")
    filled_sheet = pl.read_csv("sheet.csv", infer_schema=False).with_columns(verdict=pl.lit("no"))
    Path("sheet.csv").write_text(filled_sheet.write_csv(), "cp1252")
    assert "may hold verdicts" in run_queue_command("review sheet --reviewer Zoë -o sheet.csv", status=1)
    assert "--encoding" in run_queue_command("review import sheet.csv", status=1)
    assert run_queue_command("review import sheet.csv --encoding cp1252").startswith("2 recorded")


@pytest.mark.filterwarnings("ignore:.*could not get its costly columns")
def test_input_may_lack_costly_columns(run_queue_command):
    frame, y = generate_claims(1500)
    first_stage, second_stage = create_small_stages()
    stages = [first_stage, boscage.Stage(*second_stage, costly_columns=["region"])]
    model = boscage.CascadeClassifier(stages, max_miss_rate=0.3, pos_label="fraud", random_state=0)
    model.fit(frame.drop("claim"), y).save("costly.boscage")
    new_claims = pl.read_parquet("new.parquet").drop("region")
    new_claims.write_parquet("new.parquet")
    enqueue_result = json.loads(run_queue_command("review add costly.boscage new.parquet --audit-rate 0 --json"))
    assert (
        enqueue_result["new_cases"]
        == (model.decide(new_claims.drop("claim", "fraud"))["decision"] == "review").sum()
        > 0
    )


def test_user_errors_create_no_queue(run_queue_command):
    assert "There is no queue" in run_queue_command("review status", status=1)
    assert "no column 'absent'" in run_queue_command("review add model.boscage new.parquet --id absent", status=1)
    get_fitted_cascade().estimators_[0].save("booster.boscage")
    assert "needs a cascade" in run_queue_command("serve booster.boscage", status=1)
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "Try another --port" in run_queue_command(
            f"serve model.boscage --port {occupied_socket.getsockname()[1]}", status=1
        )
    assert not Path("queue.db").exists()


def test_queue_uses_id_and_group_columns_of_fit(run_queue_command):
    frame, y = generate_claims(1500)
    frame.with_columns(fraud=y == "fraud", customer=pl.int_range(1500) // 2).write_parquet("old.parquet")
    column_options = "--target fraud --id claim --group customer"
    fit_command = f"fit old.parquet {column_options} --model cascade --max-miss-rate 0.3 -o grouped.boscage"
    with pytest.raises(SystemExit, match="0"):
        main(fit_command.split())
    new_claims = pl.read_parquet("new.parquet").with_columns(customer=pl.int_range(500) // 5)
    new_claims.write_parquet("new.parquet")
    run_queue_command("review add grouped.boscage new.parquet --audit-rate 1")
    new_claims.select(id="claim", verdict=pl.col("fraud") == "fraud").write_csv("verdicts.csv")
    run_queue_command("review import verdicts.csv --reviewer a")
    run_queue_command("review recalibrate grouped.boscage -o next.boscage")
    assert boscage.load("next.boscage").summary().n_positives == new_claims.filter(fraud="fraud")["customer"].n_unique()
