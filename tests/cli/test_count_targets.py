"""Test the commands on a target of small counts, which would otherwise be inferred as classes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_poisson_deviance

import boscage


def test_regression_loss_implies_the_task_and_reports_its_deviance(run_json_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    pd.DataFrame({"x": x, "claims": rng.poisson(np.exp(x / 2))}).to_csv("table.csv", index=False)
    result = run_json_command("fit table.csv --target claims --set loss=poisson")
    assert result["task"] == "regression"
    deviance = result["held_out"]["scores"]["deviance"]
    assert deviance["value"] < deviance["baseline"]


def test_commands_with_exposure_fit_a_rate_and_predict_totals(run_json_command, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(size=600)})
    years = rng.uniform(0.1, 3, len(X))
    y = rng.poisson(years * np.exp(1 + X.x))
    X.assign(years=years, claims=y).to_csv("table.csv", index=False)
    X.assign(claims=y).to_csv("without_years.csv", index=False)
    run_json_command("fit table.csv --target claims --exposure years -o model")
    rates = boscage.load("model").predict(X)
    assert_allclose(rates, np.exp(1 + X.x), rtol=0.35)
    for path, expected in ("table.csv", rates * years), ("without_years.csv", rates):
        run_json_command(f"predict model {path} -o scored.csv")
        assert_allclose(pd.read_csv("scored.csv").prediction, expected, rtol=1e-6)
    for command in "evaluate", "report":
        deviance = run_json_command(f"{command} model table.csv")["scores"]["deviance"]
        assert deviance["value"] == pytest.approx(mean_poisson_deviance(y, rates * years))
        assert deviance["baseline"] == pytest.approx(mean_poisson_deviance(y, years * y.sum() / years.sum()))
    assert "--exposure" in run_command("evaluate", "model", "without_years.csv", status=1).err
    X.assign(years=np.append(years[:-1], 0), claims=y).to_csv("zero.csv", index=False)
    assert "row 601" in run_command("predict", "model", "zero.csv", status=1).err.lower()
