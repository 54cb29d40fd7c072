"""Tests of the cascade's public interface: fitting, decisions, summary, validation and model files."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binom
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.cascade_data import (
    ColumnScoreClassifier,
    generate_claim_frame,
    generate_scores,
    get_column_array,
    make_column_stages,
    make_small_booster,
    make_small_cascade,
)

import boscage
from boscage import CascadeClassifier, GradientBoostingClassifier, RandomForestClassifier, Stage
from boscage.estimators.cascade.parameters import resolve_positive_index
from boscage.plots import plot_funnel, plot_miss_rate_by_load

X, Y = generate_claim_frame()
WEIGHT_EQUIVALENCE_FAILURE = "The calibration split can separate the copies of a repeated row, but not a weighted row."


def assert_decisions_equal(actual, expected):
    for name in "decision", "stage", "score":
        assert_array_equal(get_column_array(actual, name), get_column_array(expected, name))


class RecordingClassifier(ColumnScoreClassifier):
    """Records the input of `fit` and of each call of `predict_proba`."""

    def fit(self, X=None, y=(0, 1)):
        self.fit_input_ = X
        self.predict_inputs_ = []
        return super().fit(X, y)

    def predict_proba(self, X):
        self.predict_inputs_.append(X)
        return super().predict_proba(X)


@parametrize_with_checks(
    [CascadeClassifier([("a", make_small_booster(2)), ("b", make_small_booster(5))], thresholds=0.5)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{layout}_data": WEIGHT_EQUIVALENCE_FAILURE
        for layout in ("dense", "sparse")
    },
)
def test_scikit_learn_estimator_checks(estimator, check, monkeypatch):
    def resolve_last_class(classes, pos_label, stages):
        """Make the last class positive: the checks use labels such as 1 and 2, which would require `pos_label`."""
        return resolve_positive_index(classes, classes[-1], stages)

    monkeypatch.setattr("boscage.estimators.cascade.estimator.resolve_positive_index", resolve_last_class)
    check(estimator)


def test_default_cascade_accepts_a_raw_frame_and_its_summary_holds_on_new_rows():
    model = CascadeClassifier(random_state=0).fit(X, Y)
    X_new, y_new = generate_claim_frame(20_000, seed=1)
    decisions = model.decide(X_new)
    assert list(decisions) == ["decision", "stage", "score"]
    assert decisions.index.equals(X_new.index)
    assert set(decisions["stage"]) == {"small", "full"}
    # Each of the next two assertions fails with a probability of about 1 in 10,000 over the seeds.
    load = model.summary().review_load
    assert abs((decisions["decision"] == "review").mean() - load.value) < load.high - load.low < 0.1
    assert 0 < (decisions["decision"] == "clear")[y_new == 1].mean() < 0.11
    assert load.value < 0.85
    assert_array_equal(model.predict(X_new), decisions["decision"] != "clear")
    for name, estimator in model.named_estimators_.items():
        stops_here = decisions["stage"] == name
        assert_array_equal(decisions["score"][stops_here], estimator.predict_proba(X_new[stops_here])[:, 1])


def test_decision_is_independent_of_batch_row_order_and_container_type():
    stages = [("small", RandomForestClassifier(2)), ("large", RandomForestClassifier(4))]
    model = make_small_cascade(stages=stages, max_miss_rate=0.2, max_false_alarm_rate=0.02).fit(X, Y)
    X_new, _ = generate_claim_frame(600, seed=1)
    expected = model.decide(X_new)
    assert (expected.groupby(["stage", "score"], observed=True)["decision"].nunique() > 1).any()  # ties are split
    rows = np.random.default_rng(0).integers(600, size=900)
    assert_decisions_equal(model.decide(X_new.iloc[rows]), expected.iloc[rows])
    assert_decisions_equal(pd.concat([model.decide(X_new[row : row + 1]) for row in range(100)]), expected[:100])
    retyped = X_new.astype({"town": pd.CategoricalDtype(["c", "z", "b", "a"]), "age": "Float64"}).iloc[:, ::-1]
    for table in retyped, pl.from_pandas(X_new), pa.Table.from_pandas(X_new, preserve_index=False), X_new.to_numpy():
        assert_decisions_equal(model.decide(table), expected)
    assert isinstance(model.decide(X_new.to_numpy()), pl.DataFrame)
    assert model.decide(X_new[:0]).shape == (0, 3)
    with pytest.raises(ValueError, match="town"):
        model.decide(X_new.drop(columns="town"))


def test_decide_uses_the_current_n_jobs(monkeypatch):
    model = make_small_cascade(n_jobs=1).fit(X, Y)
    original_predict_proba = GradientBoostingClassifier.predict_proba
    observed_n_jobs = []

    def record_n_jobs(booster, X):
        observed_n_jobs.append(booster.n_jobs)
        return original_predict_proba(booster, X)

    monkeypatch.setattr(GradientBoostingClassifier, "predict_proba", record_n_jobs)
    model.set_params(n_jobs=None).decide(X)
    assert observed_n_jobs == [None, None]


def test_later_stage_receives_only_its_columns_of_the_passed_rows():
    scores, y = generate_scores(300, 3000, np.random.default_rng(0))
    stages = [
        Stage("first", ColumnScoreClassifier(), cost=1),
        Stage("second", RecordingClassifier(), columns=[1], cost=50),
    ]
    model = CascadeClassifier(stages, random_state=0).fit(scores, y)
    reaches_second = get_column_array(model.decide(scores), "stage") == "second"
    assert 0 < reaches_second.mean() < 0.9
    assert_array_equal(model.estimators_[1].predict_inputs_[-1], scores[reaches_second][:, [1]])
    assert_allclose(model.summary().cost_per_row, 1 + 50 * model.summary().stages[0].pass_rate)


@pytest.mark.parametrize("stage_index", [0, 1])
def test_unscored_row_goes_to_review(stage_index):
    scores, y = generate_scores(300, 3000, np.random.default_rng(0))
    scores[::50, stage_index] = np.nan
    model = CascadeClassifier(make_column_stages(), max_false_alarm_rate=0.01, random_state=0).fit(scores, y)
    row = np.array([[0.99, 0.0, 0.5]])
    row[0, stage_index] = np.nan
    expected = pl.DataFrame({"decision": ["review"], "stage": [f"stage {stage_index}"], "score": [np.nan]})
    assert_decisions_equal(model.decide(row), expected)
    assert model.summary().stages[stage_index].n_unscored > 0
    scores[::50] = np.nan
    with pytest.raises(ValueError, match="get no score"):
        model.set_params(review_budget=0.001).fit(scores, y)


def test_summary_and_plots_match_the_decisions_on_the_calibration_rows():
    scores, y = generate_scores(300, 3000, np.random.default_rng(0), n_stages=3)
    model = CascadeClassifier(make_column_stages(3), max_false_alarm_rate=0.01, prefit=True).fit(scores, y)
    summary = model.summary()
    decisions = model.decide(scores).with_columns(y=y)
    for stage in summary.stages:
        stage_decisions = decisions.filter(pl.col("stage") == stage.name)
        cleared = stage_decisions.filter(decision="clear")
        expected_counts = len(cleared), cleared["y"].sum(), len(stage_decisions.filter(decision="flag"))
        assert (stage.n_cleared, stage.n_missed, stage.n_flagged) == expected_counts
        assert f"{stage.n_reached:,}" in str(summary)
    reached_counts = [stage.n_reached for stage in summary.stages]
    assert reached_counts == [3300, *(stage.n_passed for stage in summary.stages[:-1])]
    assert summary.review_load.value == (decisions["decision"] == "review").mean()
    assert len(decisions.filter(decision="flag", y=0)) == 20  # BinomCDF(k; 3000, 0.01) is 0.035 at 20 and 0.053 at 21
    assert summary.curve.review_load[summary.curve.miss_rate.index(summary.miss_rate)] == summary.review_load.value
    single_stage = CascadeClassifier([("best", ColumnScoreClassifier(2).fit())], max_false_alarm_rate=0.01, prefit=True)
    assert summary.best_single == "stage 2"
    assert summary.best_single_load == single_stage.fit(scores, y).summary().review_load.value
    assert json.loads(json.dumps(summary.to_dict(), allow_nan=False)) == summary.to_dict()

    bars = plot_funnel(model, Figure().subplots()).patches
    assert_allclose(sum(bar.get_width() for bar in bars[:-1]) * 3300, sum(reached_counts))
    assert bars[-1].get_width() == summary.review_load.value
    point = plot_miss_rate_by_load(summary, Figure().subplots()).containers[0][0]
    assert_allclose(point.get_xydata(), [[summary.review_load.value, 0.05]])


@pytest.mark.parametrize("pos_label", [1, 0])
def test_decision_function_ranks_rows_and_its_sign_matches_predict(pos_label):
    scores, y = generate_scores(300, 3000, np.random.default_rng(0))
    scores[:, :2] = scores[:, :2].round(2)  # so that some rows tie with a threshold
    model = CascadeClassifier(make_column_stages(), pos_label=pos_label, prefit=True).fit(scores, y)
    assert get_scorer("roc_auc")(model, scores, y) == pytest.approx(roc_auc_score(y, scores[:, 1]), abs=0.02)
    scores[::100] = np.nan
    margins = model.decision_function(scores)
    assert_array_equal(margins > 0, model.predict(scores))
    positive_class_margins = margins if pos_label else -margins
    assert (positive_class_margins[::100] >= positive_class_margins[1::100].max()).all()


def test_reviewer_labels_exactly_the_review_rows():
    reviewer_inputs = []

    def look_up_labels(rows):
        reviewer_inputs.append(rows)
        return pd.Series(Y, X.index)[rows.index]

    model = make_small_cascade(max_false_alarm_rate=0.02).fit(X, Y)
    decisions = model.decide(X)["decision"]
    expected = np.where(decisions == "review", Y, decisions == "flag")
    assert_array_equal(model.attach(reviewer=look_up_labels).predict(X), expected)
    assert reviewer_inputs[0].equals(X[decisions == "review"])
    with pytest.raises(ValueError, match=r"reviewer must return one of \[0, 1\]"):
        model.attach(reviewer=lambda rows: ["yes"] * len(rows)).predict(X)


@pytest.mark.parametrize("argument_names", [["groups"], ["times"], ["groups", "times"]], ids="+".join)
def test_calibration_split_holds_out_entire_groups_or_the_latest_rows(argument_names):
    rng = np.random.default_rng(0)
    scores, y = generate_scores(600, 3000, rng)
    days = rng.integers(0, 300, 3600)
    groups = days * 3 + rng.integers(0, 3, 3600)
    arguments = {"groups": groups, "times": np.datetime64("2020-01-01") + days}
    model = CascadeClassifier([("only", RecordingClassifier())], random_state=0)
    model.fit(np.column_stack([scores, groups]), y, **{name: arguments[name] for name in argument_names})
    training_groups = model.estimators_[0].fit_input_[:, -1]
    calibration_groups = model.estimators_[0].predict_inputs_[0][:, -1]
    assert len(training_groups) + len(calibration_groups) == 3600
    assert not set(training_groups) & set(calibration_groups)
    assert (training_groups.max() // 3 < calibration_groups.min() // 3) == ("times" in argument_names)
    positive_groups = groups[(y == 1) & np.isin(groups, calibration_groups)]
    assert model.summary().n_positives == len(set(positive_groups) if "groups" in argument_names else positive_groups)


@pytest.mark.parametrize(
    ("n_positives", "train_on", "expected_fit_count"), [(500, "all", 4), (5000, "all", 2), (5000, "passed", 4)]
)
def test_only_the_folds_needed_for_the_path_are_fitted(n_positives, train_on, expected_fit_count, monkeypatch):
    stages = make_column_stages()
    fitted_columns = []

    def record_fit(classifier, X, y):
        fitted_columns.append(classifier.column)
        classifier.classes_ = [0, 1]

    monkeypatch.setattr(ColumnScoreClassifier, "fit", record_fit)
    model = CascadeClassifier(stages, random_state=0, train_on=train_on, n_jobs=1)
    model.fit(*generate_scores(n_positives, 5000, np.random.default_rng(0)))
    assert fitted_columns == [0] * expected_fit_count + [1] * expected_fit_count
    assert all(stage.n_cleared for stage in model.summary().stages)


@pytest.mark.parametrize(("n_positives", "nominal_count"), [(69, 59), (180, 90), (190, 95), (400, 200), (10_000, 2000)])
def test_calibration_holds_out_the_minimum_positives_for_its_allowed_misses(n_positives, nominal_count):
    def count_valid_order_statistics(count):
        return (binom.cdf(np.arange(count), count, 0.05) <= 0.05).sum()

    model = CascadeClassifier(make_column_stages(1)).fit(*generate_scores(n_positives, 500, np.random.default_rng(0)))
    held_out_count = model.summary().n_positives
    assert count_valid_order_statistics(held_out_count) == count_valid_order_statistics(nominal_count)
    assert count_valid_order_statistics(held_out_count - 1) < count_valid_order_statistics(held_out_count)


def test_too_few_calibration_rows_raises_and_suggests_an_attainable_rate():
    scores, y = generate_scores(40, 500, np.random.default_rng(0))
    with pytest.raises(ValueError, match=r"at least 59 positives .* there are 30 \(of 40 .* max_miss_rate=0.0951,"):
        CascadeClassifier(make_column_stages()).fit(scores, y)
    model = CascadeClassifier(make_column_stages(), max_miss_rate=0.0951).fit(scores, y)
    original_summary = model.summary()
    with pytest.raises(ValueError, match=r"at least 30 positives .* there are 20\. The lowest .* is 13\.92%"):
        model.recalibrate(*generate_scores(20, 500, np.random.default_rng(1)))
    assert model.summary() == original_summary
    with pytest.raises(ValueError, match=r"at least 59 groups with positives .* there are 8\."):
        CascadeClassifier(make_column_stages(), prefit=True).fit(scores, y, groups=np.arange(540) // 5)
    with pytest.raises(ValueError, match=r"max_false_alarm_rate=0.001 .* at least 2,995 negatives"):
        CascadeClassifier(make_column_stages(), max_miss_rate=0.2, max_false_alarm_rate=0.001).fit(scores, y)


@pytest.mark.parametrize(
    ("labels", "pos_label"), [([False, True], None), ([-1, 1], None), (["ok", "fraud"], "fraud"), ([1, 0], 0)]
)
@pytest.mark.parametrize("estimator", [make_small_booster(), LogisticRegression(), RidgeClassifier()])
def test_predictions_are_invariant_to_relabeling(labels, pos_label, estimator):
    X_numeric = X[["amount", "bureau"]].fillna(0)
    labels = np.array(labels)
    reference = make_small_cascade(stages=[("last", estimator)]).fit(X_numeric, Y)
    relabeled = make_small_cascade(stages=[("last", estimator)], pos_label=pos_label).fit(X_numeric, labels[Y])
    assert relabeled.pos_label_ == labels[1]
    assert_array_equal(relabeled.predict(X_numeric), labels[reference.predict(X_numeric)])


@pytest.mark.parametrize(
    ("parameters", "fit_arguments", "message"),
    [
        ({}, {"y": Y + 1}, "Set pos_label"),
        ({}, {"y": np.array(["no", "yes"])[Y]}, "Set pos_label"),
        ({"pos_label": "1"}, {}, "pos_label is '1'"),
        ({}, {"y": np.arange(3000) % 3}, "Only binary"),
        ({}, {"times": ["1/2/2020"] * 3000}, "times holds text"),
        ({}, {"times": Y}, "without both classes"),
        ({"max_miss_rate": 5}, {}, "max_miss_rate must be"),
        ({"max_miss_rate": 0.1, "review_budget": 0.1}, {}, "exactly one of"),
        ({"max_miss_rate": None}, {}, "exactly one of"),
        ({"thresholds": [0.9]}, {}, "one for each stage"),
        ({"calibration_fraction": 0.05}, {}, "at calibration_fraction=0.05"),
        ({"stages": [("a", boscage.GradientBoostingRegressor())]}, {}, "must be a classifier"),
        ({"stages": [make_small_booster()]}, {}, r"\(name, classifier\)"),
        ({"stages": [("a", make_small_booster()), ("a", make_small_booster())]}, {}, "name of its own"),
        ({"stages": [("prefit", make_small_booster())]}, {}, "Rename"),
        ({"stages": [Stage("a", make_small_booster(), columns=["unknown_column"])]}, {}, "unknown_column"),
        ({"stages": [Stage("a", make_small_booster(), fetch=len)]}, {}, "costly_columns"),
        ({"prefit": True}, {}, "'a' is not fitted"),
        ({"prefit": True, "stages": make_column_stages()}, {"sample_weight": np.ones(3000)}, "Omit sample_weight"),
        ({"prefit": True, "stages": make_column_stages()}, {"y": 2 * Y - 1}, "fitted on the classes"),
    ],
)
def test_invalid_argument_raises_a_specific_error(parameters, fit_arguments, message):
    with pytest.raises(ValueError, match=message):
        make_small_cascade(**parameters).fit(X, **({"y": Y} | fit_arguments))


def test_prefit_stages_read_their_training_columns_and_are_not_refitted():
    first_columns = ["bureau", "amount"]
    first = make_small_booster().fit(X[first_columns], Y)
    second = make_small_booster().fit(X, Y)
    stages = [("a", FrozenEstimator(first)), ("b", FrozenEstimator(second))]
    X_new, y_new = generate_claim_frame(seed=1)
    decisions = clone(make_small_cascade(stages=stages, prefit=True)).fit(X_new, y_new).decide(X_new)
    stage_scores = first.predict_proba(X_new[first_columns])[:, 1], second.predict_proba(X_new)[:, 1]
    assert_array_equal(decisions["score"], np.where(decisions["stage"] == "a", *stage_scores))


def test_pipeline_stage_accepts_text_documents():
    rng = np.random.default_rng(0)
    documents = [f"w{rng.integers(5) + 4 * label} w{rng.integers(9) + label}" for label in Y]
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression())
    model = make_small_cascade(stages=[("words", pipeline)]).fit(documents, Y)
    assert_array_equal(model.predict(["w0 w0", "w8 w9"]), [0, 1])


def test_set_params_addresses_stages_by_name_and_explicit_seeds_are_kept():
    model = make_small_cascade().set_params(a=make_small_booster(3), b__random_state=7).fit(X, Y)
    assert model.estimators_[0].n_estimators_ == 3
    assert model.estimators_[1].seed_ == 7
    assert clone(model).get_params()["b__random_state"] == 7


def test_serialization_preserves_decisions_and_recalibration(tmp_path):
    stages = [Stage("a", LogisticRegression(), columns=["bureau"], cost=1), ("b", make_small_booster())]
    model = make_small_cascade(stages=stages, max_false_alarm_rate=0.05).fit(X, Y)
    X_new, y_new = generate_claim_frame(seed=1)
    model.save(tmp_path / "model")
    loaded = boscage.load(tmp_path / "model")
    for restored in loaded, pickle.loads(pickle.dumps(model)):
        assert_decisions_equal(restored.decide(pl.from_pandas(X_new)), model.decide(X_new))
        assert restored.summary() == model.summary()
    model.set_params(max_miss_rate=0.1).recalibrate(X_new, y_new)
    assert loaded.set_params(max_miss_rate=0.1).recalibrate(X_new, y_new).summary() == model.summary()
    assert model.summary().miss_rate_bound == 0.1


@pytest.mark.parametrize(
    "corrupt_model",
    [
        lambda model: setattr(model, "_path_breakpoints", model._path_breakpoints[::-1]),
        lambda model: setattr(model, "_threshold_keys", (np.array([2**63 - 1, 0]), 0)),
        lambda model: setattr(model, "_positive_index", 2),
        lambda model: model._stage_columns.input_columns.__setitem__(0, [0, 99]),
        lambda model: model._stage_columns.input_columns.__setitem__(0, range(2**60)),
        lambda model: model._summary_fields["stages"].pop(),
    ],
    ids=["decreasing path", "threshold key", "positive index", "column index", "column range", "stage count"],
)
def test_load_rejects_inconsistent_state(corrupt_model, tmp_path):
    model = make_small_cascade().fit(X, Y)
    corrupt_model(model)
    model.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError):
        boscage.load(tmp_path / "model")


def test_dict_input_matches_its_frame_row_with_tied_scores_and_unseen_categories():
    def make_frame(id_prefix):
        return pd.DataFrame({"size": 1.5, "empty": None, "id": [f"{id_prefix}{number}" for number in range(400)]})

    stages = [("constant", boscage.DecisionTreeClassifier(min_samples_leaf=400))]
    model = CascadeClassifier(stages, max_miss_rate=0.6, random_state=0).fit(make_frame("old"), np.arange(400) % 2)
    rows = make_frame("new").iloc[:30, ::-1]
    expected = model.predict(rows)
    assert 0 < expected.mean() < 1
    assert_array_equal([model.predict(row)[0] for row in rows.to_dict("records")], expected)
    model.attach(reviewer=lambda row: [int(row["size"] > 2)])
    assert model.predict(rows.iloc[expected.argmax()].to_dict()) == [0]
