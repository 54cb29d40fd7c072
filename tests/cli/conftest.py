"""Fixtures that run the `boscage` command in this process."""

import json

import numpy as np
import polars as pl
import pytest

from boscage.cli import main


@pytest.fixture
def claims(tmp_path, monkeypatch):
    """Write claims.csv to a temporary working directory, with a target that is a function of the features."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"amount": rng.gamma(2, 900, 500), "zip": rng.choice(["00123", "123", "99100"], 500)})
    is_fraud = (pl.col("amount") > 2500) | (pl.col("zip") == "00123")
    frame = frame.with_columns(fraud=pl.when(is_fraud).then(pl.lit("yes")).otherwise(pl.lit("no")))
    frame.write_csv("claims.csv")
    return frame


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command, asserts its exit `status` and returns the captured output."""

    def run_and_capture(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(list(arguments))
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured

    return run_and_capture


@pytest.fixture
def run_json_command(run_command):
    """Return a function that runs a command line with `--json` and returns the parsed output."""
    return lambda command_line: json.loads(run_command(*command_line.split(), "--json").out)
