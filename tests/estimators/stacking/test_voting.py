"""Test `VotingClassifier` and `VotingRegressor`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.training_data import bin_into_classes, make_mixed_data, make_numeric_data

import boscage

X, Y = make_numeric_data(200)
LABELS = np.array(["b", "a", "c"])[bin_into_classes(Y, 3)]
WEIGHTS = np.linspace(0.5, 2, 200)
MEMBERS = [
    ("linear", LogisticRegression()),
    ("dropped", "drop"),
    ("bayes", GaussianNB()),
    ("tree", DecisionTreeClassifier(max_depth=3, random_state=0)),
]


@pytest.mark.parametrize("voting", ["hard", "soft"])
@pytest.mark.parametrize("weights", [None, [1, 9, 2, 1], [0, 1, 1, 1]])
def test_voting_classifier_matches_sklearn(voting, weights):
    model, reference = (
        library.VotingClassifier(MEMBERS, voting=voting, weights=weights).fit(X, LABELS, sample_weight=WEIGHTS)
        for library in (boscage, ensemble)
    )
    assert_array_equal(model.predict(X), reference.predict(X), strict=True)
    assert_allclose(model.transform(X), reference.transform(X), strict=True)
    assert_array_equal(model.get_feature_names_out(), reference.get_feature_names_out())
    assert_array_equal(model.le_.classes_, reference.le_.classes_)
    assert model.named_estimators_.keys() == reference.named_estimators_.keys()
    assert model.get_params().keys() >= reference.get_params().keys()
    assert hasattr(model, "predict_proba") == (voting == "soft")
    if voting == "soft":
        assert_allclose(model.predict_proba(X), reference.predict_proba(X))
        assert model.set_params(flatten_transform=False).transform(X).shape == (3, 200, 3)


def test_voting_regressor_matches_sklearn():
    members = [("linear", LinearRegression()), ("tree", DecisionTreeRegressor(max_depth=3, random_state=0))]
    model, reference = (library.VotingRegressor(members, weights=[3, 1]).fit(X, Y) for library in (boscage, ensemble))
    assert_allclose(model.predict(X), reference.predict(X))
    assert_allclose(model.transform(X), reference.transform(X))


def test_set_params_addresses_members_by_name():
    model = clone(boscage.VotingClassifier(MEMBERS)).set_params(linear__C=0.1, dropped=RidgeClassifier(), bayes="drop")
    model.fit(X, LABELS)
    assert model.named_estimators_.linear.C == 0.1
    assert [type(member) for member in model.estimators_[1:]] == [RidgeClassifier, DecisionTreeClassifier]


def test_native_members_share_encoding_and_match_standalone_fit():
    frame, y = make_mixed_data(300)
    members = [("forest", boscage.RandomForestRegressor(5, random_state=0)), ("tree", boscage.DecisionTreeRegressor())]
    model = boscage.VotingRegressor(members, random_state=1).fit(frame, y)
    assert model.estimators_[0].schema_ is model.estimators_[1].schema_
    assert_array_equal(model.transform(frame)[:, 0], clone(members[0][1]).fit(frame, y).predict(frame))


def test_frozen_member_keeps_its_labels():
    labels = 2 - bin_into_classes(Y, 3) * 2
    member = GaussianNB().fit(X, labels)
    model = boscage.VotingClassifier([("frozen", FrozenEstimator(member))]).fit(X[:50], labels[:50])
    assert_array_equal(model.predict(X), member.predict(X))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"estimators": []}, "non-empty list"),
        ({"estimators": [GaussianNB()]}, r"\(name, estimator\)"),
        ({"estimators": [("a", "drop")]}, "All estimators are dropped"),
        ({"estimators": [("a", GaussianNB())] * 2}, "Two members are named 'a'"),
        ({"estimators": [("voting", GaussianNB())]}, "cannot be named 'voting'"),
        ({"estimators": [("a", GaussianNB)]}, "'a' must be an estimator"),
        ({"estimators": [("a", LinearRegression())]}, "'a' should be a classifier"),
        ({"estimators": [("a", RidgeClassifier())], "voting": "soft"}, "'a' has no predict_proba"),
        ({"weights": [1, 2]}, "each of the 4"),
        ({"weights": [1, 1, -1, 1]}, ">= 0"),
        ({"weights": [0, 1, 0, 0]}, "weight is 0"),
    ],
)
def test_invalid_parameter_is_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        boscage.VotingClassifier(**{"estimators": MEMBERS} | parameters).fit(X, LABELS)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_large_input_is_not_chunked_for_member_with_row_dependent_function(n_jobs):
    rows = np.random.default_rng(0).normal(size=(40_000, 2))
    cumulative = make_pipeline(FunctionTransformer(lambda X: X.cumsum(axis=0)), LinearRegression())
    model = boscage.VotingRegressor([("plain", LinearRegression()), ("cumulative", cumulative)], n_jobs=n_jobs)
    model.fit(rows[:50], rows[:50, 0])
    assert_allclose(model.predict(rows), np.mean([member.predict(rows) for member in model.estimators_], axis=0))
