"""Test that code written for scikit-learn, LightGBM or XGBoost works, or raises an error that names the equivalent."""

import inspect
import pickle
import re

import lightgbm
import pytest
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier

import boscage
from boscage import GradientBoostingClassifier, GradientBoostingRegressor
from boscage.estimators.boosting.parameter_hints import PARAMETER_HINTS

X = [[1], [2], [3]]
Y = ["a", "b", "c"]
PARAMETER_NAMES = GradientBoostingClassifier().get_params().keys() | GradientBoostingRegressor().get_params().keys()


def test_one_error_lists_hints_for_all_unknown_parameters():
    expected_hints = "For num_leaves, use max_leaf_nodes. For eta, use learning_rate."
    with pytest.raises(TypeError, match=expected_hints):
        GradientBoostingClassifier(num_leaves=7, max_depth=3, eta=0.1)
    with pytest.raises(ValueError, match=expected_hints):
        GradientBoostingRegressor().set_params(num_leaves=7, max_depth=3, eta=0.1)


@pytest.mark.parametrize("estimator_class", [lightgbm.LGBMClassifier, HistGradientBoostingClassifier])
def test_every_third_party_parameter_is_accepted_or_has_hint(estimator_class):
    assert set(inspect.signature(estimator_class).parameters) - PARAMETER_NAMES - PARAMETER_HINTS.keys() <= {"kwargs"}


def test_hints_map_unknown_names_to_existing_parameters():
    assert {name for hint in PARAMETER_HINTS.values() for name in re.findall(r"\w+_\w+", hint)} <= PARAMETER_NAMES
    assert not PARAMETER_HINTS.keys() & PARAMETER_NAMES


class BoosterWithEta(GradientBoostingRegressor):
    """A user's subclass with a parameter whose name is a key of `PARAMETER_HINTS`."""

    def __init__(self, eta=0.1):
        super().__init__(learning_rate=eta)
        self.eta = eta


def test_subclass_can_define_parameter_that_has_hint():
    assert pickle.loads(pickle.dumps(clone(BoosterWithEta(eta=0.3)).set_params(eta=0.2))).eta == 0.2


def test_lightgbm_callback_error_names_equivalent_parameter():
    with pytest.raises(ValueError, match="n_iter_no_change"):
        GradientBoostingClassifier().fit(X, Y, eval_set=[(X, Y)], callbacks=[lightgbm.early_stopping(5)])


def test_booster_has_n_classes_attribute():
    assert GradientBoostingClassifier(n_estimators=1).fit(X, Y).n_classes_ == 3


def test_is_categorical_attribute_marks_categorical_columns():
    model = boscage.DecisionTreeClassifier()
    assert model.fit(X, Y).is_categorical_ is None
    assert model.fit([[1, "u"], [2, "v"], [3, "v"]], Y).is_categorical_.tolist() == [False, True]


def test_public_submodule_is_imported_on_attribute_access(monkeypatch):
    monkeypatch.delitem(vars(boscage), "diagnostics", raising=False)
    assert boscage.diagnostics.__name__ == "boscage.diagnostics"
