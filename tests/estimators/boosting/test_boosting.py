"""Test sampling, constraints, class weights, scikit-learn compatibility and parameter validation."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.training_data import (
    bin_into_classes,
    make_boosting_classifier,
    make_boosting_regressor,
    make_mixed_data,
    make_numeric_data,
    predict_proba_or_values,
)

import boscage


def get_feature_paths(model):
    """Return, by tree and leaf, the tuple of split features from the root to the leaf."""

    def collect_paths(splits, node):
        if node < 0:  # a leaf
            return [()]
        feature, _, left, right = splits[node].tolist()
        return [(feature, *path) for child in (left, right) for path in collect_paths(splits, child)]

    return [collect_paths(splits, 0) for splits in np.split(model.trees_.splits, model.trees_.split_starts[1:-1])]


@pytest.mark.parametrize("n_rows", [500, 70_000])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_training_scores_equal_predictions_including_unsampled_rows(n_rows, is_sparse):
    X, y = make_mixed_data(n_rows)
    rng = np.random.default_rng(0)
    if is_sparse:
        X = scipy.sparse.random_array((n_rows, 40), density=0.08, format="csr", rng=rng)
        y = X @ rng.normal(size=40)
        X.data[::50] = np.nan
    recorded_scores = []

    def compute_gradients(y, scores):
        recorded_scores.append(scores)
        return scores - y

    model = make_boosting_regressor(loss=compute_gradients, subsample=0.5, min_samples_leaf=3, n_estimators=5)
    model.fit(X, y, sample_weight=rng.integers(0, 3, n_rows))
    assert_allclose(recorded_scores[-4:], list(model.staged_predict(X))[:4], atol=1e-12)


def test_subsample_draws_a_new_fraction_of_rows_for_each_tree():
    trees = make_boosting_regressor(subsample=0.3).fit(*make_numeric_data(10_000)).trees_
    sample_sizes = np.add.reduceat(trees.leaf_weights, trees.leaf_offsets[:-1])
    assert_allclose(sample_sizes, 3_000, atol=200)
    assert len(set(sample_sizes)) > 5


def test_empty_row_sample_leaves_scores_unchanged():
    X, y = make_numeric_data(50)
    model = make_boosting_regressor(subsample=1e-9, loss="absolute_error").fit(X, y)
    assert_allclose(model.predict(X), np.median(y))


@pytest.mark.parametrize(
    ("parameter", "expected_per_tree", "expected_per_depth"),
    [("colsample_bytree", {2}, {2}), ("colsample_bylevel", range(3, 9), {2}), ("colsample_bynode", {8}, range(3, 9))],
)
def test_column_sampling_applies_per_tree_depth_or_node(parameter, expected_per_tree, expected_per_depth):
    X, _ = make_numeric_data(2_000, 8)
    model = make_boosting_regressor(n_estimators=30, learning_rate=0.01, **{parameter: 0.25}).fit(X, X.sum(axis=1))
    paths_by_tree = get_feature_paths(model)
    features_by_depth = [
        {path[depth] for path in paths if len(path) > depth} for paths in paths_by_tree for depth in range(6)
    ]
    assert max(len(set().union(*paths)) for paths in paths_by_tree) in expected_per_tree
    assert max(map(len, features_by_depth)) in expected_per_depth
    assert set().union(*features_by_depth) == set(range(8))


@pytest.mark.parametrize("parameter", ["subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"])
def test_random_state_determines_sampling(parameter):
    X, y = make_numeric_data()
    predictions, same_seed, different_seed = (
        make_boosting_regressor(random_state=seed, **{parameter: 0.5}).fit(X, y).predict(X) for seed in (1, 1, 2)
    )
    assert_array_equal(predictions, same_seed)
    assert not np.allclose(predictions, different_seed)


def test_max_bins_limits_distinct_predictions_for_one_column():
    X, y = make_numeric_data()
    model = make_boosting_regressor(max_bins=5).fit(X[:, :1], y)
    assert len(set(model.predict(X[:, :1]))) == 5


@pytest.mark.parametrize(
    "model",
    [
        make_boosting_classifier(),
        make_boosting_regressor(),
        make_boosting_regressor(subsample=0.6, reg_alpha=1, reg_lambda=3, line_search=True),
        make_boosting_regressor(loss="huber"),
        make_boosting_regressor(loss="poisson"),
        make_boosting_regressor(loss="absolute_error", reg_lambda=5),
        make_boosting_regressor(loss="quantile", quantile=[0.1, 0.5, 0.9]),
    ],
    ids=lambda model: model.loss,
)
def test_monotone_constraints_hold_on_non_monotone_data(model):
    frame, y = make_mixed_data(1_500)
    model.set_params(monotonic_cst={"a": 1, "b": -1}, min_samples_leaf=5)
    model.fit(frame, y > 0 if is_classifier(model) else np.exp(y / 4))
    for column, direction in ("a", 1), ("b", -1):
        grid = frame.iloc[np.arange(40).repeat(60)].assign(**{column: np.tile(np.linspace(-3, 3, 60), 40)})
        scores = model.decision_function(grid) if is_classifier(model) else model.predict(grid)
        increments = direction * np.diff(scores.reshape(40, 60, -1), axis=1)
        assert increments.min() >= 0
        assert increments.max() > 0


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("missing_effect", [-1, 1])
def test_monotone_constraint_does_not_apply_to_missing_values(direction, missing_effect):
    X = np.tile([1, np.nan], 50)[:, None]
    y = np.where(np.isnan(X[:, 0]), missing_effect, 0)
    model = make_boosting_regressor(n_estimators=40, monotonic_cst=[direction]).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "is_allowed"),
    [
        ("no_interactions", lambda features: len(features) == 1),
        ("pairwise", lambda features: len(features) <= 2),
        ([[0, 1], [1, 2]], lambda features: features <= {0, 1} or features <= {1, 2} or features <= {3, 4}),
    ],
)
def test_paths_use_exactly_the_allowed_interactions(constraint, is_allowed):
    X, _ = make_numeric_data(2_000, 5)
    model = make_boosting_regressor(n_estimators=40, interaction_cst=constraint).fit(X, X.sum(axis=1) + X.prod(axis=1))
    feature_sets = [set(path) for paths in get_feature_paths(model) for path in paths]
    assert all(map(is_allowed, feature_sets))
    assert max(map(len, feature_sets)) == (1 if constraint == "no_interactions" else 2)
    assert set().union(*feature_sets) == set(range(5))


def test_class_weights_multiply_sample_weights():
    X, y = make_numeric_data()
    labels = np.where(y > 2, "high", "low")
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    is_high = labels == "high"
    balancing_factors = weights.sum() / 2 / np.where(is_high, weights[is_high].sum(), weights[~is_high].sum())
    for class_weight, factors in ({"high": 4}, np.where(is_high, 4, 1)), ("balanced", balancing_factors):
        model = make_boosting_classifier(class_weight=class_weight).fit(X, labels, weights)
        reference = make_boosting_classifier().fit(X, labels, weights * factors)
        assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-9)


def test_class_with_zero_weight_has_negligible_probability():
    X, y = make_numeric_data()
    model = make_boosting_classifier(class_weight={1: 0}).fit(X, bin_into_classes(y, 3))
    assert model.predict_proba(X)[:, 1].max() < 1e-9


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_importances_are_fractions_of_explained_variance(scale):
    X = np.tile([[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]], (50, 1))
    model = make_boosting_regressor().fit(X, X @ [3, 1, 0] * scale)
    assert_allclose(model.feature_importances_, [0.9, 0.1, 0], atol=1e-6)


def test_uninformative_data_gives_the_mean_and_zero_importances():
    X, y = make_numeric_data()
    datasets = [
        (X, np.full_like(y, 0.1)),
        (0 * X, y),  # both 0.0 and -0.0
        (X[:1], y[:1]),
        (scipy.sparse.csr_array(0 * X), y),
    ]
    for X_train, y_train in datasets:
        model = make_boosting_regressor().fit(X_train, y_train)
        assert_allclose(model.predict(X), y_train.mean())
        assert not model.feature_importances_.any()


@pytest.mark.parametrize(
    "model",
    [
        make_boosting_classifier(
            class_weight={np.int64(0): 2, 1: np.float32(1)}, monotonic_cst=np.array([1, 0, 0, 0, 0])
        ),
        make_boosting_classifier(
            interaction_cst=[{"a", "b"}, ("c",)], max_depth=np.int64(3), random_state=np.random.default_rng(0)
        ),
        make_boosting_regressor(
            loss="quantile", quantile=np.array([0.9, 0.1]), monotonic_cst={0: 1}, subsample=np.float32(0.5)
        ),
        make_boosting_regressor(loss="poisson", categorical_features=np.array(["town"])),
    ],
    ids=["class weights", "interactions", "quantiles", "log link"],
)
def test_pickled_and_saved_models_predict_and_refit_identically(model, tmp_path):
    frame, y = make_mixed_data()
    y = (y > 0).astype(int)
    model.fit(frame, y).save(tmp_path / "model")
    expected = predict_proba_or_values(model, frame)
    for restored in pickle.loads(pickle.dumps(model)), boscage.load(tmp_path / "model"):
        assert_array_equal(predict_proba_or_values(restored, frame), expected)
        assert_array_equal(predict_proba_or_values(restored.fit(frame, y), frame), expected)


def test_grid_search_over_a_pipeline_selects_the_better_parameter():
    pipeline = make_pipeline(StandardScaler(), make_boosting_regressor())
    grid = {"gradientboostingregressor__max_leaf_nodes": np.array([2, 16])}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(*make_numeric_data())
    assert search.best_index_ == 1
    assert search.best_score_ > 0.7


INVALID_VALUES = {
    "n_estimators": [0, 1.5, True, None],
    "learning_rate": [0, -1, np.nan, np.inf, "fast"],
    "max_leaf_nodes": [1, 10**9],
    "max_depth": [0, -1],
    "min_samples_leaf": [0, 0.1],
    "max_bins": [1, 256],
    "subsample": [0, 1.1],
    "colsample_bytree": [0],
    "colsample_bylevel": [2],
    "colsample_bynode": ["sqrt"],
    "reg_alpha": [-1],
    "reg_lambda": [np.nan],
    "line_search": ["yes"],
    "early_stopping": [10],
    "validation_fraction": [1],
    "n_iter_no_change": [0],
    "tol": [-1],
    "n_jobs": [0],
    "loss": ["l2", None],
    "random_state": [-1, "seed"],
    "monotonic_cst": [[1], {"a": 2}, {"town": 1}, "up"],
    "interaction_cst": ["all", ["a", "b"]],
    "class_weight": ["even", {0: -1}, {7: 2}],
    "quantile": [0.5],  # the default loss accepts neither `quantile` nor `power`
    "power": [1.5],
}


@pytest.mark.parametrize(
    ("parameter", "value"), [(parameter, value) for parameter, values in INVALID_VALUES.items() for value in values]
)
def test_invalid_parameter_error_names_the_parameter(parameter, value):
    frame, y = make_mixed_data(50)
    make_model = make_boosting_classifier if parameter == "class_weight" else make_boosting_regressor
    with pytest.raises(ValueError, match=parameter):
        make_model(**{parameter: value}).fit(frame, (y > 0).astype(int))


@pytest.mark.parametrize("parameter", ["max_depth", "min_samples_leaf"])
def test_max_int64_limit_is_equivalent_to_the_row_count(parameter):
    X, y = make_numeric_data()
    model = make_boosting_regressor(**{parameter: 2**63 - 1}).fit(X, y)
    reference = make_boosting_regressor(**{parameter: len(y)}).fit(X, y)
    assert_array_equal(model.predict(X), reference.predict(X))


@pytest.mark.parametrize(
    ("model", "y", "fit_arguments", "message"),
    [
        (make_boosting_regressor(loss="quantile", quantile=[0.5, 0.5]), [1, 2, 3], {}, "distinct"),
        (make_boosting_regressor(loss="poisson"), [1, -1, 3], {}, "row 1"),
        (make_boosting_regressor(loss="poisson"), [0, 0, 0], {}, "y is 0"),
        (make_boosting_regressor(loss="gamma"), [1, 2, 0], {}, "row 2"),
        (make_boosting_regressor(loss="poisson"), [1, 2, 3], {"exposure": [1, 0, 1]}, "exposure"),
        (make_boosting_regressor(), [1, 2, 3], {"exposure": [1, 1, 1]}, "log link"),
        (make_boosting_regressor(), [1, 2, 1e200], {}, "Divide"),
        (make_boosting_regressor(), [1, 2, 3], {"groups": [1, 2, 3]}, "groups"),
        (make_boosting_regressor(), [1, 2, 3], {"eval_set": [([[1]], [1])] * 2}, "eval_set"),
        (make_boosting_regressor(), [1, 2, 3], {"eval_set": ([[1]], [1]), "offset": [0, 0, 0]}, "eval_offset"),
        (
            make_boosting_regressor(learning_rate=1e6, n_estimators=99, min_samples_leaf=1),
            [1, 2, 3],
            {},
            "learning_rate",
        ),
        (make_boosting_classifier(), [1, 1, 1], {}, "one class"),
        (make_boosting_classifier(monotonic_cst=[1]), [1, 2, 3], {}, "two classes"),
        (make_boosting_classifier(), [1, 2, 1], {"eval_set": ([[1]], [3])}, "label 3"),
    ],
)
def test_input_incompatible_with_parameters_is_rejected(model, y, fit_arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[1], [2], [3]], y, **fit_arguments)
