"""Test that the held-out score respects copied rows and time order."""

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_r2(result):
    return result["held_out"]["scores"]["r2"]["value"]


def test_copies_are_held_out_together(run_json_command):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), columns=list("abcy"))
    pd.concat([table] * 3).to_csv("table.csv", index=False)
    result = run_json_command("fit table.csv --target y --model forest")
    assert get_r2(result) < 0.1
    assert "duplicate rows" in result["remarks"][0]


def test_sorted_dates_order_the_rows_unless_shuffled(run_json_command):
    dates = pd.date_range("2024-01-01", periods=500, freq="D")
    pd.DataFrame({"date": dates, "y": np.arange(500) / 7}).to_csv("table.csv", index=False)
    result = run_json_command("fit table.csv --target y --model forest")
    assert get_r2(result) < 0
    assert "sorted by date" in result["remarks"][0]
    assert get_r2(run_json_command("fit table.csv --target y --model forest --shuffle")) > 0.9


def test_time_column_of_dates_remains_a_feature(run_json_command):
    dates = pd.date_range("2024-01-01", periods=500, freq="D")
    table = pd.DataFrame({"date": dates, "y": np.arange(500) % 7 * 1.5}).sample(frac=1, random_state=0)
    table.to_csv("table.csv", index=False)
    assert get_r2(run_json_command("fit table.csv --target y --time date")) > 0.95
