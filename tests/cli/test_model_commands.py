"""Test the commands that use a saved model (`predict`, `evaluate` and `inspect`), and `compare`."""

import gzip
import io
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier

import boscage
from boscage.io import csv_reader

FIT_TREE_COMMAND = "fit claims.csv --target fraud --model tree --set max_depth=1"


@pytest.fixture
def claims_with_ids(claims):
    """Add an ID column with leading zeros and one spreadsheet formula to claims.csv."""
    frame = claims.with_columns(ref=pl.Series([f"{index:05}" for index in range(499)] + ["=cmd()"]))
    frame.write_csv("claims.csv")
    return frame


def parse_csv_output(output):
    return pl.read_csv(io.StringIO(output.out), infer_schema=False)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_multi_batch_file_keeps_ids_and_row_order(claims_with_ids, run_json_command, monkeypatch, output):
    run_json_command(f"{FIT_TREE_COMMAND} --id ref")
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 2000)
    Path("new.csv.gz").write_bytes(gzip.compress(claims_with_ids.reverse().write_csv().encode()))
    assert run_json_command(f"predict claims.boscage new.csv.gz -o {output}")["rows"] == 500
    predictions = (
        pl.read_csv(output, schema_overrides={"ref": pl.String}) if "csv" in output else pl.read_parquet(output)
    )
    formula_id = "'=cmd()" if "csv" in output else "=cmd()"
    assert predictions["ref"].to_list() == [formula_id, *claims_with_ids["ref"].reverse()[1:]]
    expected = boscage.load("claims.boscage").predict_proba(claims_with_ids.reverse().select("amount", "zip"))
    assert_array_equal(predictions.select("probability_no", "probability_yes"), expected)


@pytest.mark.parametrize("output", [[], ["-o", "out.csv"]])
def test_error_in_last_batch_writes_no_output(claims, run_command, monkeypatch, output):
    run_command(*FIT_TREE_COMMAND.split())
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 2000)
    Path("out.csv").write_text("original content")
    Path("new.csv").write_text(claims.write_csv() + "lots,123,no\n")
    captured = run_command("predict", "claims.boscage", "new.csv", *output, status=1)
    assert "row 502, column 'amount'" in captured.err
    assert (captured.out, Path("out.csv").read_text(), len(list(Path().iterdir()))) == ("", "original content", 4)


def test_predict_overrides_ids_and_tolerates_absent_id_column(claims_with_ids, run_command):
    run_command(*FIT_TREE_COMMAND.split(), "--id", "ref")
    claims_with_ids.rename({"ref": "prediction"}).write_csv("new.csv")
    assert "no ID column ref" in run_command("predict", "claims.boscage", "new.csv").err
    table = parse_csv_output(run_command("predict", "claims.boscage", "new.csv", "--id", "amount,prediction"))
    assert table.columns[:3] == ["amount", "input_prediction", "prediction"]
    assert_array_equal(table["amount"].cast(float), claims_with_ids["amount"])


@pytest.mark.parametrize(
    ("content", "option", "amounts"),
    [
        ("amount\n9000\n\nNA\n1\n\n", [], [9000, None, None, 1]),
        ("amount\n9000\n\n1\n", ["--skip-empty-rows"], [9000, 1]),
        ("amount,note\n9000,a\n,\n\n,b\n", [], [9000, None]),
        ("amount,note\n9000,a\n,\n\n1,b\n", ["--keep-empty-rows"], [9000, None, None, 1]),
    ],
)
def test_empty_row_policy_depends_on_columns_and_options(claims, run_command, content, option, amounts):
    run_command(*FIT_TREE_COMMAND.split(), "--ignore", "zip")
    Path("new.csv").write_text(content)
    expected = boscage.load("claims.boscage").predict_proba(pl.DataFrame({"amount": amounts}))
    table = parse_csv_output(run_command("predict", "claims.boscage", "new.csv", *option))
    assert_array_equal(table["probability_yes"].cast(float), expected[:, 1])


@pytest.mark.skipif(os.name == "nt", reason="makes links")
@pytest.mark.parametrize("output", ["hard.csv", "soft.csv", "roundabout.csv", "here/claims.csv"])
def test_output_path_cannot_alias_an_input(claims, run_command, output):
    run_command(*FIT_TREE_COMMAND.split())
    os.link("claims.csv", "hard.csv")
    for name, target in ("soft.csv", "claims.csv"), ("roundabout.csv", "absent/../claims.csv"), ("here", "."):
        Path(name).symlink_to(target)
    assert (
        "would replace an input" in run_command("predict", "claims.boscage", "claims.csv", "-o", output, status=1).err
    )


def test_fractional_class_labels_match_in_any_number_format(claims, run_json_command):
    Path("t.csv").write_text("x;y\n" + "0;1,5\n1;2\n" * 10)
    run_json_command("fit t.csv --target y --task classification --model tree")
    assert run_json_command("evaluate t.boscage t.csv")["scores"]["accuracy"]["value"] == 1


def test_predict_reuses_dialect_of_training_file(claims, run_command):
    rows = "".join(f"{day:02}/0{month}/2024;{day},5;{month}\n" for day in range(1, 29) for month in (1, 2))
    Path("t.csv").write_text("day;n;y\n" + rows + "?;?;1\n")
    run_command("fit", "t.csv", "--target", "y", "--model", "tree", "--missing", "?")
    Path("new.csv").write_text("day;n\n01/02/2024;1,250\n02/01/2024;?\n")
    captured = run_command("predict", "t.boscage", "new.csv")
    assert parse_csv_output(captured)["prediction"].to_list() == ["2", "1"]
    assert "as %d/%m/%Y, like those at fit" in captured.err


def test_reasons_are_largest_shap_values(claims, run_command):
    run_command("fit", "claims.csv", "--target", "amount", "--set", "n_estimators=10")
    table = parse_csv_output(run_command("predict", "claims.boscage", "claims.csv", "--explain"))
    X = claims.drop("amount")
    shap_values = boscage.load("claims.boscage").shap_values(X)
    top_feature_indices = np.abs(shap_values).argmax(axis=1).tolist()
    assert table["reason_1"].to_list() == [X.columns[index] for index in top_feature_indices]
    assert table["value_1"].to_list() == [X[row, index] for row, index in enumerate(top_feature_indices)]
    assert_allclose(table["effect_1"].cast(float), shap_values[np.arange(500), top_feature_indices])
    assert table["reason_3"].is_null().all()


def test_evaluate_scores_new_rows_and_warns_on_training_rows(claims, run_json_command):
    claims[:300].write_csv("claims.csv")
    test_rows = claims[300:].with_columns(w=pl.int_range(200) % 3)
    sheet = pl.concat([test_rows, test_rows[:2].with_columns(fraud=None)]).rename({"fraud": "FRAUD"})
    sheet.write_excel("new.xlsx", float_precision=9)
    run_json_command(FIT_TREE_COMMAND)
    result = run_json_command("evaluate claims.boscage new.xlsx --weight w")
    probabilities = boscage.load("claims.boscage").predict_proba(test_rows.select("amount", "zip"))
    assert result["scores"]["log_loss"]["value"] == pytest.approx(
        metrics.log_loss(test_rows["fraud"], probabilities, sample_weight=test_rows["w"])
    )
    assert (result["rows"], result["rows_without_target"], result["warnings"]) == (200, 2, [])
    assert "These are the training rows" in run_json_command("evaluate claims.boscage claims.csv")["warnings"][0]


def test_evaluate_reports_row_of_unknown_class(claims, run_command):
    run_command(*FIT_TREE_COMMAND.split())
    Path("new.csv").write_text("amount,zip,fraud\n1,123,no\n2,123,maybe\n")
    assert "row 3, column 'fraud': 'maybe'" in run_command("evaluate", "claims.boscage", "new.csv", status=1).err
    assert "On 1 row" in run_command("evaluate", "claims.boscage", "new.csv", "--missing", "maybe").out


def test_python_model_with_foreign_members_requires_trusted_and_target(claims, run_command):
    y = (claims["amount"] > 2500).to_numpy()
    model = boscage.BaggingClassifier(KNeighborsClassifier(algorithm="brute"), n_estimators=2, n_jobs=1)
    model.fit(claims.select("amount").to_numpy(), y).save("bag")
    claims.select("amount", y=y).write_csv("new.csv")
    trusted_options = run_command("inspect", "bag", status=1).err.split("pass ")[1].split()
    assert trusted_options[0] == "--trusted"
    assert "Pass --target" in run_command("evaluate", "bag", "new.csv", *trusted_options, status=1).err
    assert "the training rows" in run_command("evaluate", "bag", "new.csv", "--target", "y", *trusted_options).err
    assert parse_csv_output(run_command("predict", "bag", "new.csv", "--id", "y", *trusted_options)).columns[:2] == [
        "y",
        "prediction",
    ]


def test_converted_model_supports_predict_explain_and_evaluate(claims, run_command, run_json_command):
    import lightgbm

    X = claims.select("amount").to_pandas()
    y = (claims["fraud"] == "yes").cast(int)
    lightgbm_model = lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(X, y.to_numpy())
    boscage.convert(lightgbm_model).save("model")
    claims.with_columns(fraud=y).write_csv("new.csv")
    table = parse_csv_output(run_command("predict", "model", "new.csv", "--explain"))
    assert_allclose(table["probability_1"].cast(float), lightgbm_model.predict_proba(X)[:, 1])
    assert run_json_command("evaluate model new.csv --target fraud")["training_share"] is None
    assert "LightGBM" in run_command("inspect", "model").out


def test_cascade_matches_python_and_is_evaluated_against_miss_rate_bound(claims, run_command, run_json_command):
    fit_result = run_json_command(
        "fit claims.csv --target fraud --model cascade --positive YES --max-miss-rate 0.1 --confidence 0.9"
    )
    assert (fit_result["cascade"]["pos_label"], fit_result["cascade"]["confidence"]) == ("yes", 0.9)
    decisions = boscage.load("claims.boscage").decide(claims.drop("fraud"))
    table = parse_csv_output(run_command("predict", "claims.boscage", "claims.csv", "--reasons", "1"))
    assert table.select("decision", "stage").rows() == decisions.select("decision", "stage").rows()
    assert (table.filter(pl.col("decision") == "review")["effect_1"].cast(float) > 0).all()
    expected_miss_rate = (decisions["decision"] == "clear").filter(claims["fraud"] == "yes").mean()
    assert run_json_command("evaluate claims.boscage claims.csv")["scores"]["miss_rate"]["value"] == pytest.approx(
        expected_miss_rate
    )
    claims.with_columns(fraud=claims["fraud"].reverse()).write_csv("drifted.csv")
    assert "above the promised one" in run_command("evaluate", "claims.boscage", "drifted.csv").err
    assert "at most 10%, at 90% confidence" in run_command("inspect", "claims.boscage").out


def test_inspect_reports_fit_results(claims_with_ids, run_command, run_json_command):
    holdout_result = run_json_command(FIT_TREE_COMMAND)["held_out"]
    result = run_json_command("inspect claims.boscage")
    assert (result["target"], result["ids"], result["rows"], result["held_out"]) == (
        "fraud",
        ["ref"],
        500,
        holdout_result,
    )
    assert [column["importance"] for column in result["columns"]] == [0, 1]
    assert "max_depth=1" in run_command("inspect", "claims.boscage").out


def test_compare_ranks_models_and_applies_parameters_where_supported(claims, run_command, run_json_command):
    command = "compare claims.csv --target fraud --folds 3 --model tree --model boosting --set max_depth=1"
    result = run_json_command(f"{command} --set n_estimators=40")
    best, stump = result["models"]
    assert (best["model"], stump["model"]) == ("boosting", "tree")
    assert stump["scores"]["log_loss"]["mean"] < result["baseline"]["log_loss"]["mean"]
    assert stump["scores"]["accuracy"]["spread"] == pytest.approx(np.std(stump["scores"]["accuracy"]["folds"], ddof=1))
    assert best["size_bytes"] > stump["size_bytes"]
    captured = run_command(*command.split(), "--set", "learning_rate=-1")
    assert "boosting is left out" in captured.err
    assert [line.split()[0] for line in captured.out.splitlines()[-3:]] == ["model", "tree", "baseline"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_column_names_are_not_interpreted_as_patterns(claims, run_command, run_json_command, suffix):
    frame = claims.with_columns(n=pl.int_range(500)).rename({"amount": "*", "zip": "^z$", "fraud": "^f$", "n": "^n$"})
    getattr(frame, f"write_{suffix}")(f"patterns.{suffix}")
    run_json_command(f"fit patterns.{suffix} --target ^f$ --id ^n$ --model tree")
    table = parse_csv_output(run_command("predict", "patterns.boscage", f"patterns.{suffix}", "--explain"))
    assert (table.columns[0], set(table["reason_1"])) == ("^n$", {"*", "^z$"})
    assert run_json_command(f"evaluate patterns.boscage patterns.{suffix}")["scores"]["accuracy"]["value"] == 1


def test_checkpoint_is_rejected_as_model(claims, run_command):
    boscage.GradientBoostingClassifier(n_estimators=2).fit(claims["amount", "zip"], claims["fraud"], checkpoint="part")
    assert "is a checkpoint" in run_command("predict", "part", "claims.csv", status=1).err
