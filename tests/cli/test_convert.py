"""Test `boscage convert`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from support.onnx_runner import onnx, run_onnx_model
from support.threshold_rows import assert_close, make_categorical_frame

import boscage

lightgbm = pytest.importorskip("lightgbm")
xgboost = pytest.importorskip("xgboost")


@pytest.fixture
def run_command_line(tmp_path, monkeypatch, run_command):
    """Return a function that runs a command line in a temporary directory and returns its standard error."""
    monkeypatch.chdir(tmp_path)
    return lambda line, status=0: run_command(*line.split(), status=status).err


@pytest.mark.parametrize("file_name", ["model.txt", "model.json", "model.ubj"])
def test_converted_model_predicts_and_exports_to_onnx(run_command_line, file_name):
    X, y = make_categorical_frame()
    if file_name == "model.txt":
        model = lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(X, y > 3)
    else:
        model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1, enable_categorical=True).fit(X, y > 3)
    getattr(model, "booster_", model).save_model(file_name)
    X.assign(y=y).to_csv("rows.csv", index=False)
    run_command_line(f"convert {file_name}")
    run_command_line("predict model.boscage rows.csv -o scored.csv")
    assert_close(pd.read_csv("scored.csv")["probability_1"], model.predict_proba(X)[:, 1], 1e-6)
    run_command_line(f"convert {file_name} --like rows.csv -o direct.onnx")
    assert_close(run_onnx_model(onnx.load("direct.onnx"), X)[1], model.predict_proba(X), 1e-6)


def test_like_table_accepts_read_options(run_command_line):
    X = pd.DataFrame({"city": pd.Categorical(["Zürich", "Köln"] * 20), "n": np.arange(40) / 2})
    model = xgboost.XGBRegressor(n_estimators=2, n_jobs=1, enable_categorical=True).fit(X, X["city"] == "Köln")
    model.save_model("model.json")
    X.rename(columns=str.upper).to_csv("rows.csv", sep=";", decimal=",", encoding="cp1252")
    run_command_line("convert model.json --like rows.csv --encoding cp1252")
    assert_close(boscage.load("model.boscage").predict(X), model.predict(X), 1e-6)
    X[:1].to_csv("few.csv")
    assert "other categories than the fit had" in run_command_line("convert model.json --like few.csv", status=1)


def test_native_model_exports_to_onnx(run_command_line):
    X, y = make_categorical_frame()
    model = boscage.RandomForestRegressor(2).fit(X, y)
    model.save("forest.boscage")
    run_command_line("convert forest.boscage")
    assert_close(run_onnx_model(onnx.load("forest.onnx"), X)[0], model.predict(X), 1e-6)


def test_user_error_is_reported_and_writes_no_file(run_command_line):
    X = np.arange(9.0)[:, None]
    y = np.arange(9.0)
    boscage.BaggingRegressor(Ridge()).fit(X, y).save("ridges.boscage")
    Path("notes.txt").write_text("tree\nhouse\n")
    assert "BaggingRegressor of Ridge" in run_command_line("convert ridges.boscage", status=1)
    assert "already" in run_command_line("convert ridges.boscage -o other.boscage", status=1)
    assert "notes.txt is damaged" in run_command_line("convert notes.txt", status=1)
    assert "replace an input" in run_command_line("convert notes.txt -o notes.txt", status=1)
    assert "absent.txt" in run_command_line("convert absent.txt", status=1)
    assert {path.name for path in Path().iterdir()} == {"ridges.boscage", "notes.txt"}
