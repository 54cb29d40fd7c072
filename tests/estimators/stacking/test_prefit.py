"""Test that a stack does not train its meta-model on the training rows of a prefit member."""

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.training_data import make_numeric_data

from boscage import DecisionTreeClassifier, DecisionTreeRegressor, StackingClassifier, StackingRegressor

X, Y = make_numeric_data(600)


@pytest.mark.parametrize("rows", [slice(300), slice(299, 100, -1), slice(None)])
def test_prefit_stack_rejects_training_rows_of_a_member(rows):
    labels = np.median(Y) < Y
    member = make_pipeline(StandardScaler(), DecisionTreeClassifier()).fit(X[:300], labels[:300])
    model = StackingClassifier([("tree", member)], cv="prefit")
    with pytest.raises(ValueError, match="member 'tree' was fitted on"):
        model.fit(X[rows], labels[rows])
    assert model.fit(X[300:], labels[300:]).estimators_ == [member]


def test_frozen_member_is_checked_on_the_rows_that_train_the_meta_model():
    members = [("tree", FrozenEstimator(DecisionTreeRegressor().fit(X[:300], Y[:300]))), ("ridge", Ridge())]
    with pytest.raises(ValueError, match="member 'tree' was fitted on"):
        StackingRegressor(members).fit(X, Y)
    StackingRegressor(members).fit(X, Y, sample_weight=np.arange(600) >= 300)
    StackingRegressor(members, cv=[(np.arange(300), np.arange(300, 600))]).fit(X, Y)
    StackingRegressor(members, cv="in_sample").fit(X, Y)
