"""Tests of the report page and the notebook card."""

import base64
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
from sklearn import ensemble, metrics
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import boscage
from boscage.cli import main
from boscage.report.model_summary import compare_with_baseline

MARKUP = "<script>$\\frac$ & '東京'\x07"


class ParsedHtml(HTMLParser):
    """The tag names, resource URLs and text nodes of a document. `text` joins the text nodes with "|"."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text_nodes = []
        self.feed(html)
        self.text = "|".join(self.text_nodes)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.text_nodes.append(data.strip())

    def extract_plot_texts(self):
        svg_roots = [ElementTree.fromstring(base64.b64decode(url.split(",")[1])) for url in self.urls]
        return {element.text for root in svg_roots for element in root.iterfind(".//{*}text")}


@pytest.fixture
def render_report(tmp_path):
    def write_and_parse(model, X, y, **options):
        return ParsedHtml(model.report(X, y, tmp_path / "page.html", **options).read_text("utf-8"))

    return write_and_parse


@pytest.fixture(autouse=True)
def limit_dependence_plots(monkeypatch):
    monkeypatch.setattr("boscage.report.model_sections._MAX_DEPENDENCE_PLOTS", 1)  # plotting dominates the run time


def generate_dataset(seed, row_count=400):
    """Return a frame, regression targets and binary labels. Only the column "signal" is informative."""
    rng = np.random.default_rng(seed)
    X = pl.DataFrame({"signal": rng.normal(size=row_count), "kind": rng.choice(["a", "b", "c"], row_count)})
    targets = 3 * X["signal"].to_numpy() + rng.normal(size=row_count)
    return X, targets, np.where(targets > 1, "yes", "no")


X_TRAIN, TRAIN_TARGETS, TRAIN_LABELS = generate_dataset(0)
X_TEST, TEST_TARGETS, TEST_LABELS = generate_dataset(1)


def create_booster():
    return boscage.GradientBoostingClassifier(n_estimators=10)


def create_members():
    return [("boost", create_booster()), ("forest", boscage.RandomForestClassifier(5, random_state=0))]


@pytest.mark.parametrize(
    ("model", "expected_texts"),
    [
        (boscage.GradientBoostingClassifier(random_state=0), ["ROC curve", "Calibration", "Learning curve", "chosen"]),
        (
            boscage.RandomForestClassifier(30, oob_score=True, random_state=0),
            ["Out-of-bag curve", "Precision-recall curve"],
        ),
        (boscage.AdaBoostClassifier(n_estimators=5), ["Learning curve", "Confusion matrix"]),
        (boscage.VotingClassifier(create_members(), weights=[3, 1]), ["Diversity", "75%"]),
        (boscage.StackingClassifier(create_members(), cv=2), ["Diversity", "What each member adds", "weight"]),
        (boscage.AutoEnsembleRegressor(cv=2), ["Members", "linear", "Diversity", "What each member adds"]),
        (boscage.BaggingRegressor(n_estimators=3), ["Residuals", "Calibration", "Learning curve"]),
        (boscage.GradientBoostingRegressor(loss="quantile", quantile=[0.9, 0.1], n_estimators=9), ["Coverage", "90%"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_report_has_model_specific_sections_and_is_self_contained(model, expected_texts, render_report):
    y_train, y_test = (
        (TRAIN_LABELS, TEST_LABELS) if sklearn.base.is_classifier(model) else (TRAIN_TARGETS, TEST_TARGETS)
    )
    page = render_report(model.fit(X_TRAIN, y_train), X_TEST, y_test)
    assert {*expected_texts, "Importances", "Effect of signal", "better"} <= set(page.text_nodes)
    assert "No training rows were recognised" in page.text
    assert not page.tags & {"script", "link", "iframe"}
    assert all(url.startswith("data:image/svg+xml") for url in page.urls)


def test_weighted_metrics_match_sklearn(render_report):
    model = create_booster().fit(X_TRAIN, TRAIN_LABELS)
    weights = np.arange(400) % 4
    page = render_report(model, X_TEST, TEST_LABELS, sample_weight=weights)
    expected_auc = metrics.roc_auc_score(TEST_LABELS, model.predict_proba(X_TEST)[:, 1], sample_weight=weights)
    assert f"ROC AUC|{expected_auc:.3f}|" in page.text
    assert f"yes (AUC {expected_auc:.3f})" in page.extract_plot_texts()
    expected_matrix = metrics.confusion_matrix(TEST_LABELS, model.predict(X_TEST), sample_weight=weights)
    for label, row in zip(["no", "yes"], expected_matrix, strict=True):
        assert f"|{label}|{row[0]:.0f}|{row[1]:.0f}|" in page.text


def test_loaded_model_detects_reordered_training_rows(render_report, tmp_path):
    boscage.DecisionTreeRegressor().fit(X_TRAIN, TRAIN_TARGETS).save(tmp_path / "model")
    page = render_report(boscage.load(tmp_path / "model"), X_TRAIN[::-1], TRAIN_TARGETS[::-1])
    assert "These are the training rows" in page.text


def test_converted_model_reports_unknown_overlap_and_accepts_sparse_input(render_report):
    X = scipy.sparse.random_array((200, 70), density=0.3, rng=0).tocsr()
    y = X[:, [61]].toarray().ravel()
    page = render_report(boscage.convert(ensemble.RandomForestRegressor(3, random_state=0).fit(X, y)), X, y)
    assert "could not be checked" in page.text
    assert "Effect of x61" in page.text_nodes


def test_user_text_is_escaped_in_page_plots_and_card(render_report):
    X = pd.DataFrame({MARKUP: np.where(TRAIN_TARGETS > 1, MARKUP, "_" + "long" * 99)})
    y = np.where(TRAIN_TARGETS > 1, "<b>$1$", "_<i>")
    members = [("<u>$x$", create_booster()), ("_other", create_booster())]
    model = boscage.VotingClassifier(members, voting="soft").fit(X, y)
    page = render_report(model, X, y, title=f"</title>{MARKUP}")
    card = ParsedHtml(model._repr_html_())
    assert not (page.tags | card.tags) & {"script", "i", "u"}
    assert {f"</title>{MARKUP}", "<u>$x$", "_<i>"} <= set(page.text_nodes)
    assert {MARKUP[:-1] + " ", "<u>$x$", "<b>$1$ (AUC 1.000)"} <= page.extract_plot_texts()
    assert {MARKUP, "<u>$x$"} <= set(card.text_nodes)


@pytest.mark.parametrize("row_indices", [[0], [0, 1, 2], range(0, 400, 2)], ids=["one row", "three rows", "even rows"])
def test_report_handles_few_rows_and_absent_classes(row_indices, render_report):
    model = create_booster().fit(X_TRAIN, np.arange(400) % 12)
    y = np.array(row_indices) % 12
    page = render_report(model, X_TEST[list(row_indices)], y)
    absent_classes = sorted(set(range(12)) - set(y))
    assert f"hold none of {', '.join(map(str, absent_classes))}," in page.text
    assert ("ROC curve" in page.text_nodes) == (len(row_indices) > 1)
    assert not re.search(r"\bnan\b", page.text)


def test_regression_report_handles_constant_target_and_single_row(render_report):
    model = boscage.GradientBoostingRegressor().fit(X_TRAIN, np.ones(400))
    assert "No column helps" in render_report(model, X_TEST, np.ones(400)).text
    assert "On 1 row" in render_report(model, X_TEST[:1], [3.0]).text_nodes


def test_text_pipeline_report_omits_features_section(render_report):
    documents = ["good fine", "bad poor", "good", "poor"] * 5
    y = [1, 0] * 10
    model = boscage.BaggingClassifier(make_pipeline(CountVectorizer(), LogisticRegression()), 2, random_state=0)
    page = render_report(model.fit(documents, y), documents, y)
    assert "ROC curve" in page.text_nodes
    assert "Importances" not in page.text_nodes


def test_cascade_report_fetches_once_counts_funnel_and_warns_of_violated_bound(render_report):
    fetched_row_counts = []

    def fetch_costly_column(rows):
        fetched_row_counts.append(len(rows))
        return {"costly": rows["signal"] ** 3}

    costly_stage = boscage.Stage("expensive", create_booster(), costly_columns=["costly"], fetch=fetch_costly_column)
    stages = [("cheap", create_booster()), costly_stage]
    X, _, y = generate_dataset(2, 1500)
    model = boscage.CascadeClassifier(stages, max_miss_rate=0.1, pos_label="yes", random_state=0).fit(X, y)
    decisions = model.decide(X_TEST)
    is_cleared = (decisions["decision"] == "clear").to_numpy()
    is_positive = TEST_LABELS == "yes"
    fetched_row_counts.clear()

    page = render_report(model, X_TEST, TEST_LABELS, sample_weight=np.where(is_cleared, 1000, 1))
    assert fetched_row_counts == [(decisions["stage"] == "expensive").sum()]
    assert f"|cheap|400|{400 - fetched_row_counts[0]}|" in page.text
    assert f"misses {(is_cleared & is_positive).sum()} of {is_positive.sum()} pos" in page.text
    assert "clearly above" not in page.text
    assert "clearly above the promised 10%" in render_report(model, X_TEST, TEST_LABELS[::-1]).text
    reviewed_page = render_report(model, X_TEST.filter(~is_cleared), TEST_LABELS[~is_cleared])
    assert "clears none of these rows, so they cannot test the guarantee" in reviewed_page.text
    assert "at most 10% of the rows of class yes" in model._repr_html_()


@pytest.mark.parametrize(
    ("metric_name", "score", "expected_text"),
    [
        ("accuracy", [0.8, 0.7, 0.9, 0.6], "better"),
        ("rmse", [2, 1, 3, 4], "better"),
        ("accuracy", [0.4, 0.3, 0.5, 0.6], "worse"),
        ("rmse", [6, 5, 7, 4], "worse"),
        ("accuracy", [0.8, 0.5, 0.9, 0.6], "no clear difference"),
        ("accuracy", [0.8, None, None, 0.6], "no clear difference"),
    ],
)
def test_score_differs_from_baseline_only_if_interval_excludes_it(metric_name, score, expected_text):
    assert compare_with_baseline(metric_name, score).text == expected_text


def test_existing_file_survives_default_path_and_failed_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("original")
    model = boscage.VotingClassifier([("only", create_booster())]).fit(X_TRAIN, TRAIN_LABELS)
    assert model.report(X_TEST, TEST_LABELS).name == "report-2.html"
    with pytest.raises(ValueError, match="'maybe'"):
        model.report(X_TEST, ["maybe"] * 400, "report.html")
    with pytest.raises(NotFittedError):
        create_booster().report(X_TEST, TEST_LABELS)
    monkeypatch.setattr("boscage.report.page.build_errors_section", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.report(X_TEST, TEST_LABELS, "report.html")
    assert (tmp_path / "report.html").read_text() == "original"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report-2.html", "report.html"]


def test_report_command_writes_page_warns_and_does_not_overwrite_inputs(tmp_path, monkeypatch, capsys):
    def run_command(command):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        return exit_info.value.code, capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    X_TRAIN.with_columns(label=pl.Series(TRAIN_LABELS)).write_csv("rows.csv")
    exit_code, _ = run_command("fit rows.csv --target label --model tree")
    assert exit_code == 0

    exit_code, output = run_command("report rows.boscage rows.csv --json")
    assert exit_code == 0
    assert json.loads(output.out)["saved"] == "rows-report.html"
    assert "Warning: These are the training rows" in output.err
    model = boscage.load("rows.boscage")
    held_out_count = model.schema_.provenance.held_out_row_count
    assert f"At fit, on {held_out_count} held-out rows" in (tmp_path / "rows-report.html").read_text("utf-8")
    assert f"On {held_out_count} held-out rows" in model._repr_html_()

    exit_code, output = run_command("report rows.boscage rows.csv -o rows.csv")
    assert exit_code == 1
    assert "would replace an input" in output.err


def test_card_shows_oob_score_importances_and_resolved_settings():
    forest = boscage.RandomForestClassifier(30, oob_score=True, random_state=0).fit(X_TRAIN, TRAIN_LABELS)
    card = ParsedHtml(forest._repr_mimebundle_()["text/html"])
    assert f"Out-of-bag accuracy: {100 * forest.oob_score_:.3g}%." in card.text_nodes
    assert f"|signal|{100 * forest.feature_importances_[0]:.3g}%|kind|" in card.text
    booster = boscage.GradientBoostingRegressor().fit(X_TRAIN, TRAIN_TARGETS)
    assert f"n_estimators={booster.n_estimators_}," in booster._repr_html_()


def test_card_maps_bagging_member_importances_to_input_columns():
    X = np.random.default_rng(0).normal(size=(300, 4))
    model = boscage.BaggingRegressor(boscage.DecisionTreeRegressor(max_depth=1), 20, max_features=3, random_state=0)
    assert "Main columns|x3|" in ParsedHtml(model.fit(X, X[:, 3])._repr_html_()).text


def test_unfitted_model_and_text_display_use_sklearn_repr():
    assert "sk-estimator" in create_booster()._repr_html_()
    with sklearn.config_context(display="text"):
        assert list(create_booster().fit(X_TRAIN, TRAIN_LABELS)._repr_mimebundle_()) == ["text/plain"]


def test_without_report_extra_card_works_and_report_names_extra(tmp_path):
    create_booster().fit(X_TRAIN, TRAIN_LABELS).save(tmp_path / "model")
    script = (
        "import sys, boscage; sys.modules.update(jinja2=None, matplotlib=None); model = boscage.load('model');"
        "print('signal' in model._repr_html_()); model.report(None, None)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == "True"
    assert "[report] extra" in result.stderr.splitlines()[-1]
