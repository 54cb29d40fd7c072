"""Test `fit` and `predict` end to end, error reporting, start-up and signal handling."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import boscage
from boscage.cli import main

SMALL_MODEL_OPTIONS = ["--set", "n_estimators=30"]


def parse_scores(output, metric):
    """Return the model's and the baseline's value of `metric` from a printed score table."""
    line = next(line for line in output.splitlines() if line.strip().startswith(metric))
    value, _, _, _, baseline = line.replace(",", "").split()[-5:]
    return float(value), float(baseline)


def test_saved_model_matches_python_fit_on_all_rows(claims, run_command):
    stdout = run_command("fit", "claims.csv", "--target", "fraud", *SMALL_MODEL_OPTIONS).out
    assert "classification of fraud (inferred" in stdout
    assert "category: zip (3)" in stdout
    X = claims.drop("fraud")
    expected_model = boscage.GradientBoostingClassifier(n_estimators=30, random_state=0).fit(X, claims["fraud"])
    assert_array_equal(boscage.load("claims.boscage").predict_proba(X), expected_model.predict_proba(X))


@pytest.mark.parametrize(
    ("model_type", "class_prefix"),
    [
        ("boosting", "GradientBoosting"),
        ("forest", "RandomForest"),
        ("extra-trees", "ExtraTrees"),
        ("tree", "DecisionTree"),
        ("bagging", "Bagging"),
        ("adaboost", "AdaBoost"),
    ],
)
@pytest.mark.parametrize(("target", "class_suffix"), [("fraud", "Classifier"), ("amount", "Regressor")])
def test_each_model_type_matches_python_predictions(
    claims, run_command, model_type, class_prefix, target, class_suffix
):
    parameters = {} if model_type == "tree" else {"n_estimators": 30}
    run_command(
        "fit",
        "claims.csv",
        "--target",
        target,
        "--model",
        model_type,
        "--jobs",
        "1",
        *(SMALL_MODEL_OPTIONS if parameters else []),
    )
    stdout = run_command("predict", "claims.boscage", "claims.csv", "--jobs", "1").out
    expected_model = getattr(boscage, class_prefix + class_suffix)(random_state=0, **parameters).fit(
        claims.drop(target), claims[target]
    )
    assert_array_equal(pl.read_csv(io.StringIO(stdout))["prediction"], expected_model.predict(claims.drop(target)))


def test_unknown_model_type_error_lists_valid_types(claims, run_command):
    assert "extra-trees" in run_command("fit", "claims.csv", "--target", "fraud", "--model", "jungle", status=2).err


def test_multi_output_classifier_writes_columns_per_target(claims, run_command):
    boscage.DecisionTreeClassifier().fit(claims.select("amount"), claims.select("fraud", "zip")).save("model")
    table = pl.read_csv(io.StringIO(run_command("predict", "model", "claims.csv").out), infer_schema=False)
    assert table.columns[:4] == ["prediction_1", "probability_1_no", "probability_1_yes", "prediction_2"]
    assert set(table["prediction_2"]) == set(claims["zip"])


@pytest.mark.parametrize("output", [None, "out.csv", "out.parquet"])
def test_predictions_keep_row_order_and_ignore_extra_columns(claims, run_command, output):
    run_command("fit", "claims.csv", "--target", "fraud", "-o", "model", *SMALL_MODEL_OPTIONS)
    rows = claims.filter(pl.col("zip") != "00123").reverse()
    rows.select("zip", "fraud", pl.col("amount").alias("AMOUNT")).write_csv("new.csv")
    stdout = run_command("predict", "model", "new.csv", *(["-o", output] if output else [])).out
    predictions = pl.read_parquet(output) if output == "out.parquet" else pl.read_csv(output or io.StringIO(stdout))
    model = boscage.load("model")
    assert predictions.columns == ["prediction", "probability_no", "probability_yes"]
    assert_array_equal(predictions.drop("prediction"), model.predict_proba(rows.drop("fraud")))
    assert_array_equal(predictions["prediction"], model.predict(rows.drop("fraud")))


def test_regression_from_parquet_beats_baseline(claims, run_command):
    claims.write_parquet("claims.parquet")
    stdout = run_command("fit", "claims.parquet", "--target", "amount", *SMALL_MODEL_OPTIONS).out
    assert "regression of amount" in stdout
    model_score, baseline_score = parse_scores(stdout, "root mean squared error")
    assert model_score < baseline_score
    predictions = pl.read_csv(io.StringIO(run_command("predict", "claims.boscage", "claims.csv").out))
    assert_array_equal(predictions["prediction"], boscage.load("claims.boscage").predict(claims.drop("amount")))


def test_score_uses_only_held_out_rows(claims, run_command):
    claims.with_columns(fraud=pl.Series(np.random.default_rng(1).random(500) < 0.5)).write_csv("noise.csv")
    overfitting_parameters = ["min_samples_leaf=1", "learning_rate=0.5", "n_estimators=100", "early_stopping=false"]
    stdout = run_command(
        "fit", "noise.csv", "--target", "fraud", *(f"--set={assignment}" for assignment in overfitting_parameters)
    ).out
    assert 0.3 < parse_scores(stdout, "accuracy")[0] < 0.7


@pytest.mark.parametrize(
    ("labels", "options", "expected_labels"),
    [
        (("-5", "40"), [], ("-5", "40")),
        (("False", "TRUE"), [], ("false", "true")),
        (("01", "02"), [], ("01", "02")),
        (("=1+1", "@x"), [], ("'=1+1", "'@x")),
        (("0.5", "1.5"), ["--task", "classification"], ("0.5", "1.5")),
        (("Yes", "yes"), ["--text", "y"], ("Yes", "yes")),
    ],
)
def test_labels_round_trip_through_fit_and_predict(claims, run_command, labels, options, expected_labels):
    Path("t.csv").write_text("x,y\n" + f"0,{labels[0]}\n1,{labels[1]}\n" * 100 + "1,\n0,\n")
    assert (
        "Left out 2 rows with no value for y"
        in run_command("fit", "t.csv", "--target", "y", *options, *SMALL_MODEL_OPTIONS).err
    )
    lines = run_command("predict", "t.boscage", "t.csv").out.splitlines()
    assert (len(lines), lines[1].split(",")[0], lines[2].split(",")[0]) == (203, *expected_labels)


def test_unseen_categories_are_reported_and_empty_input_writes_header(claims, run_command):
    run_command("fit", "claims.csv", "--target", "fraud", *SMALL_MODEL_OPTIONS)
    Path("new.csv").write_text("amount,zip,fraud\n1,777,no\n2,,no\n")
    for command in "predict", "evaluate":
        assert "such as '777', in 1 row" in run_command(command, "claims.boscage", "new.csv").err
    Path("new.csv").write_text("amount,zip\n")
    assert run_command("predict", "claims.boscage", "new.csv").out == "prediction,probability_no,probability_yes\n"


def test_demo_beats_baseline_and_writes_no_files(claims, run_command):
    model_score, baseline_score = parse_scores(run_command("demo").out, "accuracy")
    assert baseline_score < 0.65 < 0.9 < model_score
    assert [path.name for path in Path().iterdir()] == ["claims.csv"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit claims.csv", "--target"),
        ("fit claims.csv --target fraud --jobs 0", "--jobs"),
        ("fit absent.csv --target fraud", "absent.csv: No such file"),
        ("fit claims.csv --target frod", "no column 'frod': its header names 'amount', 'zip', 'fraud'"),
        ("fit claims.csv --target fraud -o ./claims.csv", "would replace an input"),
        ("fit claims.csv --target fraud -o absent/model", "directory does not exist"),
        ("fit claims.csv --target fraud -o .", "is a directory"),
        ("fit claims.csv --target fraud --task regression", "regression needs numbers"),
        ("fit claims.csv --target amount --task classification", "too many for classes"),
        ("fit claims.csv --target fraud --set learning_rate", "NAME=VALUE"),
        ("fit claims.csv --target fraud --set learning_rat=1", "It has learning_rate"),
        ("fit claims.csv --target fraud --set learning_rate=fast", "learning_rate"),
        ("fit bad.csv --target case", "both 'Yes' and 'yes'. Pass --merge-case"),
        ("fit bad.csv --target constant", "at least two classes"),
        ("fit bad.csv --target empty", "no rows with a value"),
        ("fit bad.csv --target day", "holds Datetime values"),
        ("fit claims.csv --target fraud --ignore fraud", "can have no other role"),
        ("fit claims.csv --target fraud --ignore amount,zip", "no column to learn from"),
        ("fit claims.csv --target fraud --max-miss-rate 0.1", "--max-miss-rate is for --model cascade"),
        ("fit claims.csv --target fraud --model cascade", "Pass --positive"),
        ("fit claims.csv --target amount --model cascade", "two classes"),
        ("fit claims.csv --target fraud --time zip", "--time needs dates or numbers"),
        ("fit claims.csv --target fraud --sheet data", "--sheet has no meaning"),
        ("fit claims.csv --target fraud --encoding klingon", "'klingon'"),
        ("fit bad.csv --target constant --weight empty", "row 2, column 'empty' is empty"),
        ("compare claims.csv --target fraud --set learning_rat=1", "There is learning_rate"),
        ("inspect claims.csv", "not a Boscage model"),
        ("predict bad.csv claims.csv --json", "need -o"),
        ("predict claims.csv claims.csv", "claims.csv"),
        ("predict model claims.csv", "model: No such file"),
        ("predict bad.csv claims.csv -o bad.csv", "would replace an input"),
        ("predict bad.csv claims.csv -o out.pdf", "Cannot write out.pdf"),
    ],
)
def test_user_error_prints_one_line_and_changes_no_file(claims, capsys, command, message):
    Path("bad.csv").write_text("case,constant,empty,day\nYes,1,,2024-01-01\nyes,1,,2024-01-02\n")
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit) as exit_info:
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code in (1, 2)
    assert line.startswith("Error: ")
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


def test_control_characters_are_escaped(claims, run_command):
    claims.rename({"zip": "\x1b[2Jzip"}).write_csv("claims.csv")
    assert r"\x1b[2Jzip" in run_command("fit", "claims.csv", "--target", "fraud", *SMALL_MODEL_OPTIONS).out


def test_stdout_can_be_redirected_to_string_io():
    with contextlib.redirect_stdout(io.StringIO()) as stdout, pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert stdout.getvalue().startswith("boscage")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_query_count_and_warning_count_are_bounded_for_wide_tables(claims, run_command, monkeypatch, suffix):
    """Starting a Polars query costs as much as reading thousands of values, so there must not be one per column."""
    to_frame = pl.Series.to_frame  # every query on a single column starts with this call
    queries = []
    query_counts = []

    def record_query(*arguments):
        queries.append(1)
        return to_frame(*arguments)

    monkeypatch.setattr(pl.Series, "to_frame", record_query)
    amount = pl.col("amount")
    expressions = (
        amount,
        amount.cast(pl.Int64),
        pl.when(amount > 900).then(amount),
        pl.col("zip"),
        pl.col("fraud") == "no",
    )
    for n_copies in 30, 60:
        wide_frame = claims.select(
            "fraud",
            *(
                expression.alias(f"x{copy_index}_{index}")
                for index, expression in enumerate(expressions)
                for copy_index in range(n_copies)
            ),
        )
        if suffix == "parquet":
            wide_frame.write_parquet("t.parquet")
        else:
            wide_frame.write_csv("t.csv", null_value="NA")
        queries.clear()
        warnings = run_command("fit", f"t.{suffix}", "--target", "fraud", "--model", "tree").err.splitlines()
        run_command("predict", "t.boscage", f"t.{suffix}")
        query_counts.append(len(queries))
        assert warnings[20:] == [f"And {n_copies - 20} more."]
    assert 0 < query_counts[0] == query_counts[1]


def test_version_matches_package_metadata(run_command):
    assert run_command("--version").out == f"boscage {metadata.version('boscage')}\n"


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "boscage", "fit", "--help"]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in completed.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "numba", "polars", "sklearn"}


def test_scikit_learn_import_defers_pandas_and_scipy_stats():
    script = """
import sys
from boscage.cli.lazy_imports import import_scikit_learn
import_scikit_learn()
assert not {"pandas", "scipy.stats"} & sys.modules.keys()
import scipy
assert scipy.stats.mode([1, 2, 2]).mode == 2
import pandas
from sklearn.preprocessing import StandardScaler
frame = pandas.DataFrame({"a": pandas.array([1, 3], "Int64")}, index=[7, 5])
assert StandardScaler().set_output(transform="pandas").fit_transform(frame).to_dict() == {"a": {7: -1, 5: 1}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_scikit_learn_import_falls_back_if_it_requires_pandas():
    script = """
import sys
from boscage.cli.lazy_imports import import_scikit_learn

attempts = []

class PandasRequirement:
    def find_spec(self, name, *_):
        if name == "sklearn.utils.validation":
            attempts.append(name)
            import pandas

sys.meta_path.insert(0, PandasRequirement())
import_scikit_learn()
assert len(attempts) == 2
assert sys.modules["pandas"].DataFrame and sys.modules["scipy.stats"].mode
import sklearn
assert vars(sklearn)["exceptions"] is sys.modules["sklearn.exceptions"]
from sklearn.linear_model import Ridge
assert Ridge().fit([[0], [1]], [0, 1]).coef_ > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_sigint_ends_fit_without_traceback_or_output_file(claims):
    long_fit_options = ["--set", "n_estimators=1000000", "--set", "early_stopping=false"]
    with subprocess.Popen(
        [sys.executable, "-m", "boscage", "fit", "claims.csv", "--target", "fraud", *long_fit_options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run started in the background ignores SIGINT, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            next(line for line in process.stdout if "category:" in line)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, stderr) == (130, "Interrupted.\n")
    assert [path.name for path in Path().iterdir()] == ["claims.csv"]
