"""Test `boscage fit` and `boscage predict` with `--scheduler`."""

import json
import socket

import numpy as np
import polars as pl
import pytest
from support.dask_data import make_sorted_classification

import boscage
from boscage.cli import main, scheduler
from boscage.cli.commands import fit_distributed
from boscage.data.splitting import draw_independent_positions

COLUMN_OPTIONS = ("--target", "Label", "--ignore", "noise", "--weight", "weight", "--text", "zip")
SMALL_MODEL_OPTIONS = ("--set", "n_estimators=4")


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Write a table that is sorted by class, both as single.parquet and as the directory rows/.

    In the directory, one file has no rows, one has no targets, and the others have several fragments each.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scheduler, "_FRAGMENT_ELEMENT_COUNT", 2000)
    frame, labels = make_sorted_classification(600)
    row_indices = np.arange(600)
    table = pl.from_pandas(
        frame.assign(label=labels.where(row_indices >= 50), noise=row_indices % 7, weight=1.0 + row_indices % 3)
    )
    table = table.with_columns(
        id=pl.format("r{}", pl.Series(row_indices)),
        zip=row_indices % 5,
        family=row_indices % 40,
        flag=pl.when(row_indices > 99).then(row_indices % 2 > 0),
    )
    (tmp_path / "rows").mkdir()
    for number, (start, stop) in zip((0, 1, 2, 10), [(0, 50), (50, 50), (50, 400), (400, 600)], strict=True):
        table[start:stop].write_parquet(f"rows/part.{number}.parquet")
    table.write_parquet("single.parquet")
    return table


@pytest.fixture
def run_command(capsys, client):
    """Return a function that runs a command with `--scheduler address`, or locally if `address` is None."""

    def run_and_capture(*arguments, status=0, address=client.scheduler.address):
        with pytest.raises(SystemExit) as exit_info:
            main([*arguments, *(["--scheduler", address] if address is not None else [])])
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured

    return run_and_capture


@pytest.mark.parametrize(
    "options",
    [("--group", "family"), ("--model", "forest", "--group", "family"), ("--target", "size", "--ignore", "label")],
)
def test_model_and_summary_match_local_fit(run_command, table, tmp_path, options):
    arguments = (*COLUMN_OPTIONS, *SMALL_MODEL_OPTIONS, *options, "--holdout", "0", "--json")
    local_result = json.loads(run_command("fit", "single.parquet", *arguments, address=None).out)
    cluster_result = json.loads(run_command("fit", "rows", *arguments).out)
    assert (tmp_path / "rows.boscage").read_bytes() == (tmp_path / "single.boscage").read_bytes()
    for column in local_result["columns"]:
        column.pop("categories", None)
    assert cluster_result == local_result | {"saved": "rows.boscage"}
    assert cluster_result["ids"] == ["id"]


def test_holdout_consists_of_complete_unseen_groups(run_command, table):
    result = json.loads(
        run_command(
            "fit", "rows", *COLUMN_OPTIONS, *SMALL_MODEL_OPTIONS, "--group", "family", "--no-refit", "--json"
        ).out
    )
    labelled = table.drop_nulls("label")
    group_keys = labelled["family"].cast(pl.String).hash().to_numpy().astype(np.int64)
    is_held_out = draw_independent_positions(0, group_keys) < 0.2
    model = boscage.load("rows.boscage")
    held_out = labelled.filter(is_held_out).cast({"zip": pl.String})
    assert (result["held_out"]["rows"], model.schema_.provenance.fingerprint.n_rows) == (
        len(held_out),
        550 - len(held_out),
    )
    expected = model.score(held_out[list(model.feature_names_in_)], held_out["label"], held_out["weight"])
    assert result["held_out"]["scores"]["accuracy"]["value"] == pytest.approx(expected)


def test_sampling_for_checks_preserves_class_and_row_counts(run_command, table, monkeypatch):
    monkeypatch.setattr(fit_distributed, "_MAX_SAMPLE_ROWS", 60)
    table[:2].with_columns(label=pl.lit("rare")).write_parquet("rows/part.11.parquet")
    result = json.loads(run_command("fit", "rows", *COLUMN_OPTIONS, *SMALL_MODEL_OPTIONS, "--json").out)
    expected_counts = dict(table["label"].drop_nulls().value_counts().rows()) | {"rare": 2}
    assert {entry["label"]: entry["rows"] for entry in result["classes"]} == expected_counts
    assert (result["rows"], result["rows_without_target"]) == (552, 50)
    assert 70 < result["held_out"]["rows"] < 150
    assert [warning for warning in result["warnings"] if "Too rare" in warning and "the class rare (2 rows)" in warning]


def test_predictions_and_ids_match_local_output(run_command, table):
    run_command("fit", "single.parquet", *COLUMN_OPTIONS, *SMALL_MODEL_OPTIONS, "--holdout", "0", address=None)
    local_result = run_command("predict", "single.boscage", "single.parquet", "--explain", address=None)
    assert run_command("predict", "single.boscage", "rows", "--explain") == local_result
    assert [line.split(",")[0] for line in local_result.out.splitlines()] == ["id", *table["id"]]


def test_error_in_last_fragment_preserves_existing_output(run_command, table, tmp_path):
    run_command("fit", "single.parquet", *COLUMN_OPTIONS, *SMALL_MODEL_OPTIONS, "--holdout", "0", address=None)
    sizes = table["size"].cast(pl.String).scatter(599, "large")
    table.with_columns(sizes).write_parquet("single.parquet")
    (tmp_path / "scored.csv").write_text("earlier")
    error = run_command("predict", "single.boscage", "single.parquet", "-o", "scored.csv", status=1).err
    assert "row 600, column 'size'" in error
    assert (tmp_path / "scored.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        (("rows", "--time", "day"), "--time needs all the rows on one machine"),
        (("rows", "--merge-case"), "--merge-case needs all the rows on one machine"),
        (("rows.csv",), "--scheduler needs a Parquet file or a directory of them"),
        (("rows", "--weight", "size"), "row 51, column 'size' must be a weight"),
        (("rows", "--set", "depth=2"), "no parameter 'depth'"),
    ],
)
def test_unsupported_options_are_rejected(run_command, table, arguments, error_message):
    table.write_csv("rows.csv")
    assert error_message in run_command("fit", *arguments, "--target", "label", status=1).err


def test_unreachable_scheduler_address_is_reported(run_command, table, monkeypatch):
    monkeypatch.setattr(scheduler, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for address in "", f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}":
            error = run_command("fit", "rows", "--target", "label", status=1, address=address).err
            assert f"No scheduler answers at {address!r}" in error


def test_held_out_score_respects_copies_and_sorted_dates(table, run_command):
    def fit_table(frame, *options):
        frame.write_parquet("table.parquet")
        options += ("--set", "n_estimators=6", "--set", "max_leaf_nodes=6", "--no-refit", "--json")
        return json.loads(run_command("fit", "table.parquet", "--target", "y", *options).out)["held_out"]

    noise = pl.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), schema=list("abcy"))
    assert fit_table(pl.concat([noise] * 3), "--set", "min_samples_leaf=1")["scores"]["r2"]["value"] < 0.1
    trend = pl.DataFrame({"date": np.arange(1500).astype("datetime64[D]"), "y": np.arange(1500) / 7})
    held_out = fit_table(trend, "--set", "early_stopping=true")
    assert held_out["rows"] == 300
    assert held_out["scores"]["r2"]["value"] < 0
    assert fit_table(trend, "--shuffle")["scores"]["r2"]["value"] > 0.9
