"""Test `boscage fit`: task inference, holdout splits, column roles, data checks and model types."""

import datetime as dt
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import boscage
from boscage.cli import splits
from boscage.cli.commands import fit
from boscage.cli.data_checks import check_training_data
from boscage.cli.estimator_factory import parse_parameter_assignments
from boscage.cli.labelled_data import LabelledData
from boscage.cli.task_type import TaskType
from boscage.cli.training_file import infer_task
from boscage.data.provenance import ColumnRoles
from boscage.data.splitting import SplitMasks

FIT_TREE_COMMAND = "fit claims.csv --target fraud --model tree"


def make_labelled_data(X, y, **row_arguments):
    y = pl.Series("target", y)
    return LabelledData(pl.DataFrame(X), y, infer_task(y), ColumnRoles("y"), **row_arguments)


@pytest.mark.parametrize(
    ("values", "expected_task"),
    [
        (["a", "b"], TaskType.CLASSIFICATION),
        ([True, False], TaskType.CLASSIFICATION),
        ([0.0, 1.0], TaskType.CLASSIFICATION),
        (list(range(20)) * 5, TaskType.CLASSIFICATION),
        (list(range(21)) * 5, TaskType.REGRESSION),
        (list(range(10)), TaskType.REGRESSION),
        ([0.5, 1.5] * 50, TaskType.REGRESSION),
    ],
)
def test_text_or_few_repeated_integers_infer_classification(values, expected_task):
    assert infer_task(pl.Series(values)) is expected_task


def test_assignment_value_is_literal_or_string():
    assignments = ["a=1e-3", "b = false", "c=None", "d=huber", "e=0.1,0.9", "f={'x=y': -1}", "g=exit(1)"]
    expected = {"a": 0.001, "b": False, "c": None, "d": "huber", "e": (0.1, 0.9), "f": {"x=y": -1}, "g": "exit(1)"}
    assert parse_parameter_assignments(assignments) == expected


def test_holdout_is_stratified_and_depends_on_seed():
    data = make_labelled_data(
        {"x": range(111)}, pl.Series(["common"] * 100 + ["rare"] * 10 + ["single"]).shuffle(seed=0)
    )
    train, test = splits.create_holdout_split(data, 0.2, seed=0)
    assert not (train & test).any()
    class_counts = [data.y.filter(test).to_list().count(label) for label in ("common", "rare", "single")]
    assert class_counts == pytest.approx([20, 2, 0], abs=1)
    assert not np.array_equal(test, splits.create_holdout_split(data, 0.2, seed=1).test)


@pytest.mark.parametrize(("has_groups", "has_times"), [(True, False), (False, True), (True, True)])
def test_splits_leak_no_group_or_future_rows(has_groups, has_times):
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 150, 300, dtype=np.int32)
    times = rng.integers(0, 40, 300).astype(float)
    row_arguments = {"groups": groups if has_groups else None, "times": times if has_times else None}
    data = make_labelled_data({"x": range(300)}, rng.integers(0, 2, 300), **row_arguments)
    all_splits = [splits.create_holdout_split(data, 0.2, 0), *splits.create_cv_splits(data, 4, 0)]
    assert len(all_splits) == 5
    for train, test in all_splits:
        assert not has_groups or not set(groups[train]) & set(groups[test])
        assert not has_times or has_groups or times[train].max() < times[test].min()
        assert not has_times or times[train].mean() < times[test].mean()


def test_group_option_prevents_leakage_into_holdout_score(claims, run_json_command):
    rng = np.random.default_rng(0)
    people = pl.DataFrame({"person": range(200), "height": rng.random(200), "y": rng.integers(0, 2, 200)})
    pl.concat([people] * 5).write_csv("visits.csv")
    command = "fit visits.csv --target y --model tree"
    assert run_json_command(f"{command} --ignore person")["held_out"]["scores"]["accuracy"]["value"] > 0.95
    assert run_json_command(f"{command} --group person")["held_out"]["scores"]["accuracy"]["value"] < 0.7


def test_role_columns_are_not_features_and_weights_are_applied(claims, run_json_command):
    days = [dt.date(2024, 1, 1) + dt.timedelta(day // 5) for day in range(500)]
    weights = np.random.default_rng(0).integers(0, 4, 500)
    claims.with_columns(w=weights, n=pl.int_range(500), day=pl.Series(days), junk=1).write_csv("claims.csv")
    result = run_json_command(f"{FIT_TREE_COMMAND} --weight W --id n --time day --ignore junk,day --set max_depth=1")
    assert [column["name"] for column in result["columns"]] == ["amount", "zip"]
    X = claims.drop("fraud")
    expected_model = boscage.DecisionTreeClassifier(max_depth=1, random_state=0).fit(X, claims["fraud"], weights)
    assert_array_equal(boscage.load("claims.boscage").predict_proba(X), expected_model.predict_proba(X))


@pytest.mark.parametrize(
    ("options", "holdout_row_count", "training_row_count"),
    [("", 20, 480), ("--refit", 20, 500), ("--holdout 0.2", 100, 500), ("--holdout 0", None, 500)],
)
def test_large_file_skips_refit_by_default(
    claims, run_json_command, monkeypatch, options, holdout_row_count, training_row_count
):
    monkeypatch.setattr(fit, "_MIN_ROWS_TO_SKIP_REFIT", 400)
    monkeypatch.setattr(fit, "_MAX_DEFAULT_HOLDOUT_ROWS", 20)
    result = run_json_command(f"{FIT_TREE_COMMAND} {options}")
    assert (result["held_out"] and result["held_out"]["rows"]) == pytest.approx(holdout_row_count, abs=2)
    assert run_json_command("inspect claims.boscage")["rows"] == pytest.approx(training_row_count, abs=2)
    assert result["fitted_on_all_rows"] == (training_row_count == 500)


@pytest.mark.parametrize("cause", ["a large group", "a class in one group"])
def test_large_file_is_refitted_if_holdout_is_large_or_contains_entire_class(
    claims, run_json_command, monkeypatch, cause
):
    monkeypatch.setattr(fit, "_MIN_ROWS_TO_SKIP_REFIT", 400)
    is_held_out = np.arange(500) < (100 if cause == "a large group" else 20)
    is_rare = np.arange(500) < (1 if cause == "a class in one group" else 0)
    monkeypatch.setattr(splits, "create_holdout_split", lambda *_: SplitMasks(~is_held_out, is_held_out & ~is_rare))
    claims.with_columns(fraud=pl.Series(np.where(is_rare, "rare", claims["fraud"]))).write_csv("claims.csv")
    assert run_json_command(FIT_TREE_COMMAND)["fitted_on_all_rows"]
    assert run_json_command("inspect claims.boscage")["rows"] == 500


def test_set_selects_member_type_and_nested_parameters(claims, run_command):
    command = "fit claims.csv --target fraud --model bagging --set n_estimators=3 --set estimator__max_depth=1"
    assert "--set estimator=tree" in run_command(*command.split(), status=1).err
    run_command(*command.split(), "--set", "estimator=tree")
    member = boscage.load("claims.boscage").estimator
    assert (type(member), member.max_depth) == (boscage.DecisionTreeClassifier, 1)


def test_blank_label_counts_as_missing(claims, run_json_command):
    claims.with_columns(fraud=claims["fraud"].scatter([0, 1], ["", " "])).write_parquet("t.parquet")
    assert run_json_command("fit t.parquet --target fraud --model tree")["rows_without_target"] == 2


def test_categories_differing_in_case_cause_warning():
    data = make_labelled_data({"city": ["Oslo", "Bern", "oslo"] * 10}, [0, 1] * 15)
    assert "both 'Oslo' and 'oslo'" in check_training_data(data, forced_columns=())[1][0]
    assert not check_training_data(data, forced_columns=["city"])[1]


def test_merge_case_keeps_modal_label(claims, run_json_command):
    Path("t.csv").write_text("x,y\n" + "0,No\n1,Yes\n" * 10 + "1,yes\n0,NO\n")
    result = run_json_command("fit t.csv --target y --model tree --merge-case")
    assert result["classes"] == [{"label": "No", "rows": 11}, {"label": "Yes", "rows": 11}]
    assert run_json_command("evaluate t.boscage t.csv")["scores"]["accuracy"]["value"] == 1


def test_only_certain_id_columns_are_dropped():
    rng = np.random.default_rng(0)
    X = {
        "ref": [f"C{index}" for index in range(300)],
        "PolicyID": rng.choice(10**6, 300, replace=False),
        "line": rng.permutation(300),
        "customer_id": rng.integers(0, 50, 300),
        "paid": rng.choice(10**6, 300, replace=False),
    }
    data, warnings = check_training_data(make_labelled_data(X, rng.integers(0, 2, 300)), forced_columns=())
    assert (data.X.columns, data.roles.ids) == (["line", "customer_id", "paid"], ("ref",))
    assert [warning.split(" looks like an ID")[0] for warning in warnings] == ["ref", "PolicyID", "line", "customer_id"]
    data, warnings = check_training_data(make_labelled_data(X, rng.integers(0, 2, 300)), forced_columns=X)
    assert (data.X.columns, warnings) == (list(X), [])


@pytest.mark.parametrize("n_rows", [100, 30_000])
@pytest.mark.parametrize("has_classes", [True, False])
def test_leak_check_flags_leaks_but_not_strong_features(n_rows, has_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, n_rows) if has_classes else rng.normal(size=n_rows)
    leaks = {"doubled": 2.0 * y + 1e-3 * rng.normal(size=n_rows)}
    if has_classes:
        leaks |= {"status": np.where(y, "paid", rng.choice(["open", "void"], n_rows))}
        leaks |= {"refund": np.where(y, rng.random(n_rows), np.nan)}
    X = leaks | {"strong": y + 0.3 * rng.normal(size=n_rows), "constant": np.ones(n_rows)}
    warnings = check_training_data(make_labelled_data(X, np.array(y)), forced_columns=())[1]
    assert [warning.split(" gives the target away")[0] for warning in warnings] == list(leaks)


def test_rare_class_causes_warning(claims, run_command):
    claims.with_columns(fraud=claims["fraud"].scatter([0, 1], "maybe")).write_csv("claims.csv")
    assert (
        "Too rare to learn, with fewer than 10 rows: the class maybe (2 rows)"
        in run_command(*FIT_TREE_COMMAND.split()).err
    )


def test_too_many_categories_or_classes_are_rejected(claims, run_command):
    codes = "x" + pl.Series(np.arange(200_002) // 2).cast(pl.String)
    pl.DataFrame({"code": codes, "y": np.arange(200_002) % 2}).write_csv("t.csv")
    assert "100,001 distinct categories, but the limit" in run_command("fit", "t.csv", "--target", "y", status=1).err
    assert "the limit is 1,000" in run_command("fit", "t.csv", "--target", "code", status=1).err


@pytest.mark.parametrize("model_type", ["voting", "stacking"])
@pytest.mark.parametrize("role_option", ["--time", "--group"])
def test_default_ensembles_accept_member_parameters_and_load_without_trusted_types(
    claims, run_json_command, model_type, role_option
):
    claims.with_columns(week=pl.int_range(500) // 10).write_csv("claims.csv")
    member_options = " ".join(f"--set {member}__n_estimators=7" for member in ("boosting", "forest", "extra_trees"))
    result = run_json_command(f"fit claims.csv --target fraud --model {model_type} {member_options} {role_option} week")
    assert result["held_out"]["scores"]["accuracy"]["value"] > 0.9
    assert boscage.load("claims.boscage").named_estimators_["forest"].trees_.n_trees == 7
    assert list(run_json_command("inspect claims.boscage")["members"]) == ["boosting", "forest", "extra_trees"]


def test_auto_ensemble_reports_leaderboard_and_time_limit(claims, run_command, run_json_command):
    claims[:100].with_columns(week=pl.int_range(100)).write_csv("claims.csv")
    command = "fit claims.csv --target fraud --model auto --time week --set cv=2"
    leaderboard = run_json_command(f"{command} --time-limit 600")["leaderboard"]
    assert sum(member["weight"] for member in leaderboard) == pytest.approx(1)
    assert boscage.load("claims.boscage").time_limit == 600
    assert leaderboard[0]["member"] in run_command("inspect", "claims.boscage").out
    assert "within --time-limit 1e-06 seconds" in run_command(*command.split(), "--time-limit", "1e-6", status=1).err
