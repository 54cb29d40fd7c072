"""Each capability that `get_capabilities` reports agrees with the behavior of the method or attribute that it names."""

import lightgbm
import numpy as np
import pytest
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.estimator_registry import fit_clone, parametrize_estimators

import boscage
from boscage.estimators.capabilities import PredictionTask, get_capabilities

ROW_COUNT = 300
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
SIGNAL = X[:, 0] + X[:, 1] / 2
LABELS = np.where(SIGNAL > 0, "yes", "no")
MULTI_TARGET_LABELS = np.column_stack([SIGNAL > 0, np.digitize(X[:, 2], [-0.5, 0.5])])

PROBES_BY_FLAG = {
    "has_probabilities": lambda model: model.predict_proba(X),
    "has_decisions": lambda model: (model.decide(X), model.summary(), model.pos_label_, model.costly_columns_),
    "has_staged_predictions": lambda model: list(model.staged_predict(X)),
    "has_shap_values": lambda model: (model.expected_value_, model.shap_values(X[:5])),
    "has_feature_importances": lambda model: model.feature_importances_,
    "has_trees": lambda model: model.trees_,
    "has_named_members": lambda model: model.named_estimators_,
    "has_leaderboard": lambda model: model.leaderboard_,
    "has_out_of_bag_score": lambda model: model.oob_score_,
    "has_out_of_bag_curve": lambda model: model.oob_error_curve_,
    "has_classes": lambda model: model.classes_,
}


def make_booster(**parameters):
    return boscage.GradientBoostingRegressor(n_estimators=3, **parameters)


def is_supported(probe, model):
    try:
        probe(model)
    except AttributeError:
        return False
    return True


def assert_capabilities_match_behavior(model):
    capabilities = get_capabilities(model)
    actual_flags = {flag: getattr(capabilities, flag) for flag in PROBES_BY_FLAG}
    assert actual_flags == {flag: is_supported(probe, model) for flag, probe in PROBES_BY_FLAG.items()}
    assert capabilities.has_validation_curve == (np.size(getattr(model, "validation_loss_", ())) > 1)
    assert capabilities.source_library == getattr(model, "source_", None)
    assert capabilities.member_count == len(getattr(model, "estimators_", getattr(model, "named_estimators_", ())))
    assert (capabilities.task is PredictionTask.REGRESSION) != is_classifier(model)

    predictions = model.predict(X).reshape(ROW_COUNT, -1)
    assert capabilities.output_count == predictions.shape[1]
    if capabilities.has_classes:
        for classes, labels in zip(capabilities.classes_by_target, predictions.T, strict=True):
            assert set(labels) == set(classes)
    if getattr(model, "loss", None) == "quantile":
        assert capabilities.quantiles.shape == predictions.shape[1:]
        assert capabilities.target_count == 1
    else:
        assert capabilities.quantiles is None


@parametrize_estimators()
def test_registered_estimator_has_the_capabilities_that_it_states(model):
    assert_capabilities_match_behavior(fit_clone(model, X, SIGNAL))


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (boscage.RandomForestClassifier(30, oob_score=True), LABELS),
        (boscage.RandomForestClassifier(4), MULTI_TARGET_LABELS),
        (boscage.RandomForestRegressor(4), X[:, :2]),
        (boscage.BaggingRegressor(n_estimators=3), X[:, :2]),
        (boscage.BaggingRegressor(n_estimators=30, oob_score=True), SIGNAL),
        (boscage.BaggingRegressor(Ridge(), 3), SIGNAL),
        (boscage.BaggingRegressor(make_booster(loss="poisson"), 2), np.exp(SIGNAL)),
        (boscage.BaggingClassifier(boscage.RandomForestClassifier(2), 2, voting="hard"), LABELS),
        (boscage.AdaBoostClassifier(LogisticRegression(), n_estimators=2), LABELS),
        (make_booster(loss="quantile", quantile=[0.9, 0.1]), SIGNAL),
        (boscage.VotingClassifier([("linear", LogisticRegression()), ("unused", "drop")]), LABELS),
        (boscage.StackingClassifier([("linear", LogisticRegression())], RidgeClassifier()), LABELS),
        (boscage.StackingRegressor([("linear", Ridge())], make_booster(loss="quantile", quantile=[0.1, 0.9])), SIGNAL),
        (RidgeClassifier(), LABELS),
        (ensemble.RandomForestClassifier(4), MULTI_TARGET_LABELS),
        (ensemble.RandomForestRegressor(30, oob_score=True), X[:, :2]),
        (ensemble.HistGradientBoostingRegressor(loss="quantile", quantile=0.8, max_iter=3), SIGNAL),
        (ensemble.VotingRegressor([("linear", Ridge())]), SIGNAL),
        (lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1), LABELS),
        (make_pipeline(StandardScaler(), boscage.DecisionTreeClassifier()), LABELS),
        (GridSearchCV(Ridge(), {"alpha": [1, 2]}), SIGNAL),
    ],
    ids=lambda value: type(value).__name__,
)
def test_capabilities_follow_parameters_and_targets_in_any_library(estimator, y):
    assert_capabilities_match_behavior(clone(estimator).fit(X, y))


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (make_booster(loss="quantile"), [0.5]),
        (make_booster(loss="quantile", quantile=[0.9, 0.1]), [0.9, 0.1]),
        (ensemble.HistGradientBoostingRegressor(loss="quantile", quantile=0.8, max_iter=2), [0.8]),
        (ensemble.GradientBoostingRegressor(loss="quantile", alpha=0.2, n_estimators=2), [0.2]),
    ],
)
def test_quantiles_are_listed_in_output_order(estimator, expected):
    assert get_capabilities(clone(estimator).fit(X, SIGNAL)).quantiles.tolist() == expected


@parametrize_estimators("cascade")
def test_frozen_estimator_forwards_stated_capabilities(model):
    assert get_capabilities(FrozenEstimator(fit_clone(model, X, SIGNAL))).task is PredictionTask.SCREENING


def test_classes_rejects_multi_target_model():
    capabilities = get_capabilities(boscage.DecisionTreeClassifier().fit(X, MULTI_TARGET_LABELS))
    with pytest.raises(ValueError, match="single target; got 2 targets"):
        _ = capabilities.classes


def test_unfitted_model_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        get_capabilities(boscage.RandomForestClassifier())
