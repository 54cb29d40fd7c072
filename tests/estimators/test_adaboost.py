"""AdaBoost, compared with scikit-learn's SAMME and with a reference implementation of AdaBoost.R2."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as sklearn_ensemble
from sklearn import tree as sklearn_tree
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from support.training_data import bin_into_classes, make_mixed_data, make_numeric_data, predict_proba_or_values

import boscage
from boscage import AdaBoostClassifier, AdaBoostRegressor, DecisionTreeClassifier, DecisionTreeRegressor

X, Y = make_numeric_data(250)  # fewer rows than bins, so binning is exact
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, 250)


def make_target(model):
    return bin_into_classes(Y, 3) if is_classifier(model) else Y


def fit_reference_adaboost_r2(base_estimator, loss, n_estimators, learning_rate):
    """Return each member's predictions for `X`, and each member's weight."""
    weights = WEIGHTS
    member_predictions = []
    estimator_weights = []
    for _ in range(n_estimators):
        predictions = clone(base_estimator).fit(X, Y, weights).predict(X)
        errors = np.abs(predictions - Y) / np.abs(predictions - Y).max()
        losses = {"linear": errors, "square": errors**2, "exponential": 1 - np.exp(-errors)}[loss]
        mean_loss = np.average(losses, weights=weights)
        if mean_loss >= 0.5:
            break
        member_predictions.append(predictions)
        estimator_weights.append(learning_rate * np.log((1 - mean_loss) / mean_loss))
        weights = weights * (mean_loss / (1 - mean_loss)) ** (learning_rate * (1 - losses))
        weights *= WEIGHTS.sum() / weights.sum()
    return member_predictions, estimator_weights


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    ("base_estimator", "reference_base_estimator"),
    [
        (None, None),
        (GaussianNB(), GaussianNB()),
        *(
            (DecisionTreeClassifier(**params), sklearn_tree.DecisionTreeClassifier(**params))
            for params in ({"max_depth": 2, "min_samples_leaf": 9}, {"max_depth": 1, "class_weight": {0: 1.5}})
        ),
    ],
    ids=str,
)
def test_samme_matches_sklearn(n_classes, base_estimator, reference_base_estimator):
    y = bin_into_classes(Y, n_classes)
    params = {"n_estimators": 12, "learning_rate": 0.7}
    model = AdaBoostClassifier(base_estimator, **params).fit(X, y, WEIGHTS)
    reference = sklearn_ensemble.AdaBoostClassifier(reference_base_estimator, **params).fit(X, y, WEIGHTS)
    member_count = len(reference.estimators_)
    assert_allclose(model.estimator_errors_, reference.estimator_errors_[:member_count])
    assert_allclose(model.estimator_weights_, reference.estimator_weights_[:member_count])
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-9)
    assert_array_equal(list(model.staged_predict(X)), list(reference.staged_predict(X)))
    assert_allclose(list(model.staged_decision_function(X)), list(reference.staged_decision_function(X)), atol=1e-9)
    assert_allclose(list(model.staged_score(X, y)), list(reference.staged_score(X, y)))
    assert_allclose(list(model.staged_predict_proba(X))[-1], model.predict_proba(X))
    if hasattr(reference.estimators_[0], "tree_"):
        assert_allclose(model.feature_importances_, reference.feature_importances_, atol=1e-5)


def test_stumps_on_haar_features_detect_image_pattern():
    rng = np.random.default_rng(0)
    has_band = rng.random(1200) < 0.3
    # The brightness of each image varies enough to hide the band in any single pixel.
    images = rng.normal(size=(1200, 8, 8)) + rng.normal(0, 5, (1200, 1, 1))
    images[has_band, 2:4, 2:6] -= 2
    window_sums = np.lib.stride_tricks.sliding_window_view(images, (2, 4), axis=(1, 2)).sum(axis=(3, 4))
    features = (window_sums[:, 2:] - window_sums[:, :-2]).reshape(1200, -1)
    model = AdaBoostClassifier(n_estimators=20).fit(features[:600], has_band[:600])
    scores = list(model.staged_score(features[600:], has_band[600:]))
    assert scores[-1] > max(0.98, scores[0])
    assert np.unravel_index(model.estimators_[0].tree_.feature[0], (5, 5)) in [(0, 2), (2, 2)]  # an edge of the band


def test_class_with_zero_class_weight_counts_toward_member_error():
    y = bin_into_classes(Y, 3)
    model = AdaBoostClassifier(DecisionTreeClassifier(max_depth=2, class_weight={1: 0}), n_estimators=1).fit(X, y)
    member = DecisionTreeClassifier(max_depth=2, class_weight={1: 0}).fit(X, y)
    assert model.estimator_errors_[0] == pytest.approx(1 - member.score(X, y))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_single_member_probability_equals_its_accuracy(n_classes):
    y = bin_into_classes(Y, n_classes)
    model = AdaBoostClassifier(n_estimators=1).fit(X, y)
    assert_allclose(model.predict_proba(X).max(axis=1), model.score(X, y))
    assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
@pytest.mark.parametrize(
    ("base_estimator", "reference_base_estimator"),
    [(None, sklearn_tree.DecisionTreeRegressor(max_depth=3)), (Ridge(), Ridge())],
)
def test_adaboost_r2_matches_reference(loss, base_estimator, reference_base_estimator):
    params = {"loss": loss, "n_estimators": 8, "learning_rate": 0.8}
    member_predictions, estimator_weights = fit_reference_adaboost_r2(reference_base_estimator, **params)
    model = AdaBoostRegressor(base_estimator, **params).fit(X, Y, WEIGHTS)
    assert_allclose(model.estimator_weights_, estimator_weights, rtol=1e-6)
    for count, staged_predictions in enumerate(model.staged_predict(X), start=1):
        expected = np.quantile(
            member_predictions[:count], 0.5, axis=0, weights=estimator_weights[:count], method="inverted_cdf"
        )
        assert_allclose(staged_predictions, expected, atol=1e-6)
    assert_array_equal(model.predict(X), staged_predictions)
    assert list(model.staged_score(X, Y))[-1] == model.score(X, Y)


@pytest.mark.parametrize("estimator_class", [AdaBoostClassifier, AdaBoostRegressor])
def test_zero_error_member_stops_fit(estimator_class):
    y = (X[:, 0] > 0).astype(int)
    model = estimator_class().fit(X, y)
    assert model.estimator_errors_.tolist() == [0]
    assert_array_equal(model.predict(X), y)


def test_zero_error_member_outweighs_earlier_members():
    X_wide, _ = make_numeric_data(250, 12)
    base_estimator = DecisionTreeClassifier(max_depth=1, max_features=1)
    model = AdaBoostClassifier(base_estimator, n_estimators=100, random_state=0).fit(X_wide, X_wide[:, 0] > 0)
    assert len(model.estimators_) > 1
    assert_array_equal(model.predict(-X_wide), model.estimators_[-1].predict(-X_wide))


def test_uninformative_member_is_discarded_unless_first():
    assert len(AdaBoostClassifier(DummyClassifier()).fit(X, Y > 1).estimators_) == 1
    with pytest.warns(UserWarning, match="no better than chance"):
        model = AdaBoostClassifier().fit(np.zeros((10, 1)), [0, 1] * 5)
    assert_allclose(model.predict_proba([[0]]), [[0.5, 0.5]])


@pytest.mark.parametrize(
    ("model", "message_pattern"),
    [
        (AdaBoostClassifier(KNeighborsClassifier()), "KNeighborsClassifier.*takes no sample_weight"),
        (AdaBoostClassifier(DecisionTreeRegressor()), "must be a classifier"),
        (AdaBoostRegressor(DecisionTreeClassifier()), "must be a regressor"),
        (AdaBoostRegressor(DecisionTreeRegressor(max_depth=0)), "max_depth"),
    ],
)
def test_invalid_base_estimator_raises_and_sets_no_attribute(model, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        model.fit(X, make_target(model))
    assert vars(model).keys() == model.get_params(deep=False).keys()


@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(),
        AdaBoostRegressor(),
        AdaBoostClassifier(boscage.RandomForestClassifier(2, max_depth=2)),
        AdaBoostRegressor(Ridge()),
    ],
    ids=str,
)
def test_model_file_and_pickle_preserve_predictions(model, tmp_path):
    table = X if isinstance(model.estimator, Ridge) else make_mixed_data(250)[0]
    model.set_params(n_estimators=5).fit(table, make_target(model)).save(tmp_path / "model")
    for restored in boscage.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(predict_proba_or_values(restored, table), predict_proba_or_values(model, table))
        assert_array_equal(list(restored.staged_predict(table)), list(model.staged_predict(table)))


@pytest.mark.parametrize("estimator_class", [AdaBoostClassifier, AdaBoostRegressor])
@pytest.mark.parametrize(
    "make_invalid_attributes",
    [
        lambda: {"estimator_weights_": np.ones(2)},
        lambda: {"estimator_weights_": np.array([1, np.nan, 1])},
        lambda: {"_input_container_type": "array"},
        lambda: {"_trees": None, "_members": [1, 2, 3]},
        lambda: {"_trees": AdaBoostClassifier(n_estimators=3).fit(X, Y > 0)._trees},
        lambda: {"_trees": AdaBoostClassifier(n_estimators=3).fit(X[:, :2], bin_into_classes(Y, 3))._trees},
    ],
)
def test_load_rejects_inconsistent_state(estimator_class, make_invalid_attributes, tmp_path):
    model = estimator_class(n_estimators=3)
    model.fit(X, make_target(model))
    vars(model).update(make_invalid_attributes())
    model.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError):
        boscage.load(tmp_path / "model")


def test_member_attributes_reject_invalid_parameters_set_after_fit():
    X = np.random.default_rng(0).normal(size=(40, 2))
    model = AdaBoostClassifier(n_estimators=2).fit(X, X[:, 0] > 0)
    with pytest.raises(ValueError, match="max_features must be"):
        _ = model.estimators_[0].set_params(max_features="invalid").max_features_
    with pytest.raises(ValueError, match="Fit the model again"):
        _ = model.set_params(estimator=GaussianNB()).estimators_
