from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import ensemble, metrics
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.training_data import bin_into_classes, make_mixed_data, make_numeric_data

import boscage
from boscage import plots
from boscage.diagnostics import bias_variance, contributions, diversity, error_by_members

X, Y = make_numeric_data(300)
X = pd.DataFrame(X).rename(columns=str)
LABELS = 1 + bin_into_classes(Y, 3)  # offset, to detect code that confuses labels with class indices
WEIGHTS = np.linspace(0, 2, 100)
TREE = DecisionTreeClassifier(max_depth=4, random_state=0)
VOTERS = [("linear", LogisticRegression()), ("dropped", "drop"), ("bayes", GaussianNB()), ("tree", TREE)]
ENSEMBLES = [
    create_model(library)
    for library in (boscage, ensemble)
    for create_model in (
        lambda library: library.RandomForestClassifier(6, min_samples_leaf=3, random_state=0),
        lambda library: library.ExtraTreesRegressor(6, random_state=0),
        lambda library: library.BaggingClassifier(GaussianNB(), 6, max_features=2, random_state=0),
        lambda library: library.BaggingRegressor(n_estimators=6, max_features=3, random_state=0),
        lambda library: library.VotingClassifier(VOTERS, voting="soft", weights=[1, 5, 2, 4]),
        lambda library: library.VotingClassifier(VOTERS),
        lambda library: library.AdaBoostClassifier(n_estimators=6, random_state=0),
        lambda library: library.GradientBoostingClassifier(n_estimators=6, random_state=0),
        lambda library: library.GradientBoostingRegressor(n_estimators=6, random_state=0),
    )
] + [
    make_pipeline(StandardScaler(), boscage.RandomForestRegressor(6, random_state=0)),
    GridSearchCV(boscage.RandomForestClassifier(6, random_state=0), {"max_depth": [3]}, cv=2),
]


def fit_and_hold_out(model):
    """Fit a clone of `model` on the first 200 X_test, and return it with the remaining X and y."""
    y = LABELS if is_classifier(model) else Y
    return clone(model).fit(X[:200], y[:200]), X[200:], y[200:]


@pytest.mark.parametrize("model", ENSEMBLES, ids=lambda model: type(model).__name__)
def test_error_of_all_members_equals_ensemble_error(model):
    model, X, y = fit_and_hold_out(model)
    metric = metrics.zero_one_loss if is_classifier(model) else metrics.mean_squared_error
    expected = pytest.approx(metric(y, model.predict(X), sample_weight=WEIGHTS))
    assert error_by_members(model, X, y, WEIGHTS)["error"][-1] == expected
    if "GradientBoosting" in type(model).__name__:
        with pytest.raises(ValueError, match="no members that predict independently"):
            diversity(model, X, y)
    else:
        table = contributions(model, X, y, WEIGHTS, loss="zero_one" if is_classifier(model) else None)
        assert table["without"][0] - table["adds"][0] == expected


def test_one_vs_rest_classifier_is_rejected():
    with pytest.raises(ValueError, match="no members that predict independently"):
        contributions(*fit_and_hold_out(OneVsRestClassifier(GaussianNB())))


def test_invalid_models_and_losses_are_rejected():
    with pytest.raises(ValueError, match=r"'bayes'.* not fitted"):
        diversity({"bayes": GaussianNB()}, X, LABELS)
    with pytest.raises(ValueError, match="unique name"):
        diversity([("same", DummyRegressor().fit(X, Y))] * 2, X, Y)
    with pytest.raises(ValueError, match="needs y of 0 or more"):
        contributions([DummyRegressor().fit(X, Y)], X, Y - Y.mean(), loss="poisson")


def test_error_curve_matches_truncated_forests():
    frame, y = make_mixed_data(300)
    forest = boscage.RandomForestClassifier(5, min_samples_leaf=9).fit(frame, y > 0)
    expected = [metrics.log_loss(y > 0, forest.cut(count).predict_proba(frame)) for count in range(1, 6)]
    assert_allclose(error_by_members(forest, frame, y > 0, loss="log_loss")["error"], expected)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_contribution_equals_loss_increase_when_member_is_dropped(n_classes):
    y = np.minimum(LABELS, n_classes)
    voting = ensemble.VotingClassifier(VOTERS, voting="soft", weights=[1, 5, 2, 4])

    def compute_brier_score(model):
        return metrics.brier_score_loss(y, clone(model).fit(X, y).predict_proba(X))

    for row in contributions(voting.fit(X, y), X, y).iter_rows(named=True):
        assert row["alone"] == pytest.approx(compute_brier_score(voting.named_estimators[row["member"]]))
        assert row["adds"] == pytest.approx(
            compute_brier_score(clone(voting).set_params(**{row["member"]: "drop"})) - compute_brier_score(voting)
        )


@pytest.mark.parametrize("library", [boscage, ensemble])
def test_only_distinct_stacking_members_contribute(library):
    tree = DecisionTreeRegressor(max_depth=4, random_state=0)
    stack = fit_and_hold_out(
        library.StackingRegressor([("one", LinearRegression()), ("two", LinearRegression()), ("tree", tree)])
    )
    assert_allclose(contributions(*stack)["adds"][:2], 0, atol=1e-9)
    assert contributions(*stack)["adds"][2] > 0.01
    assert diversity(*stack).row(0) == ("one", "two", pytest.approx(1), pytest.approx(0, abs=1e-6))
    assert np.diff(error_by_members(*stack)["error"]).max() < 1e-9


def test_diversity_matches_pairwise_reference():
    models = {name: fit_and_hold_out(model)[0] for name, model in VOTERS if model != "drop"}
    X_test, y = X[200:], LABELS[200:]
    for row, pair in zip(diversity(models, X_test, y, WEIGHTS).iter_rows(), combinations(models, 2), strict=True):
        covariances = np.cov([models[name].predict_proba(X_test)[range(100), y - 1] for name in pair], aweights=WEIGHTS)
        disagreement = np.average(models[pair[0]].predict(X_test) != models[pair[1]].predict(X_test), weights=WEIGHTS)
        assert row == (
            *pair,
            pytest.approx(covariances[0, 1] / np.diag(covariances).prod() ** 0.5),
            pytest.approx(disagreement),
        )


def test_constant_error_has_null_correlation():
    models = [DummyRegressor(strategy="constant", constant=value).fit(X, Y) for value in (0.1, 3.1)]
    assert diversity(models, X, np.zeros(300)).row(0) == ("0", "1", None, pytest.approx(3))


def test_plots_match_tables_and_accept_invalid_mathtext_names():
    model, X_test, y = fit_and_hold_out(boscage.StackingClassifier([(r"$\oops$", GaussianNB()), *VOTERS], cv=2))
    pairs = diversity(model, X_test, y)
    contribution_table = contributions(model, X_test, y)
    curve = error_by_members(model, X_test, y)
    decomposition = bias_variance({r"$\oops$": TREE}, X_test, y, n_rounds=3)
    figure = Figure()
    axes = figure.subplots(4)
    assert plots.plot_diversity(pairs, ax=axes[0]).images[0].get_array()[3, 1] == pairs["error_correlation"][4]
    assert [bar.get_width() for bar in plots.plot_contributions(contribution_table, axes[1]).patches] == sorted(
        contribution_table["adds"]
    )
    assert_allclose(plots.plot_error_by_members({r"$\oops$": curve}, axes[2]).lines[0].get_ydata(), curve["error"])
    assert (
        sum(bar.get_width() for bar in plots.plot_bias_variance(decomposition, axes[3]).patches)
        == decomposition["error"][0]
    )
    figure.draw_without_rendering()
