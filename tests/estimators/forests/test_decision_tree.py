"""Decision trees, compared with exhaustive search and with scikit-learn.

The columns have fewer distinct values than there are bins, so binning is exact. `class_counts` describes the targets:
it holds the number of classes of each, or None for a regression target.
"""

import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import xlogy
from sklearn import tree as sklearn_tree
from support.training_data import bin_into_classes, make_numeric_data, predict_proba_or_values

from boscage import DecisionTreeClassifier, DecisionTreeRegressor

TASKS = [
    *((criterion, class_counts) for criterion in ("gini", "entropy") for class_counts in ([2], [3], [12], [2, 4])),
    *((criterion, [None] * n_targets) for criterion in ("squared_error", "poisson") for n_targets in (1, 2)),
]
parametrize_tasks = pytest.mark.parametrize(("criterion", "class_counts"), TASKS, ids=str)


def make_dataset(class_counts, n_rows=400, seed=0):
    """Return X, whose columns have about 200, 200, 20 and 3 distinct values, and y."""
    X, y = make_numeric_data(n_rows, seed=seed)
    X = np.column_stack([bin_into_classes(column, count) for column, count in zip(X.T, (200, 200, 20, 3), strict=True)])
    signals = y, y * (X[:, 1] - 100) / 100
    targets = [
        bin_into_classes(signal, class_count) if class_count else np.exp(signal / 3)
        for signal, class_count in zip(signals, class_counts, strict=False)
    ]
    return X.astype(float), np.column_stack(targets) if len(targets) > 1 else targets[0]


def make_sparse_dataset(class_counts):
    """Return X with two dense columns and 120 sparse ones, and y.

    The sparse columns have values on both sides of zero. Some have missing values, and some are constant.
    """
    X, y = make_dataset(class_counts)
    rng = np.random.default_rng(0)
    values = np.column_stack([X[:, rng.integers(0, 4, 60)] - 9, rng.integers(-3, 4, (400, 60))])
    values[:, :3][rng.random((400, 3)) < 0.3] = np.nan
    is_stored = rng.random(values.shape) < np.linspace(0.12, -0.01, 120)
    return np.hstack([X[:, 2:], np.where(is_stored, values, 0)]), y


def make_tree(criterion, class_counts, **params):
    estimator_class = DecisionTreeClassifier if class_counts[0] else DecisionTreeRegressor
    return estimator_class(**{"criterion": criterion, "random_state": 0, "n_jobs": 1} | params)


def make_sklearn_tree(criterion, class_counts, **params):
    estimator_class = sklearn_tree.DecisionTreeClassifier if class_counts[0] else sklearn_tree.DecisionTreeRegressor
    return estimator_class(criterion=criterion, random_state=0, **params)


def force_sparse_splitter(monkeypatch):
    monkeypatch.setattr("boscage.training.cart.forest_builder._MIN_ELEMENTS_FOR_SPARSE_INDEX", 0)
    monkeypatch.setattr("boscage.training.cart.forest_builder._MAX_SPARSE_DENSITIES", (1, 1))


def encode_targets(y, class_counts):
    """Return y as a matrix, with one column for each regression target or one one-hot column for each class."""
    y = y.reshape(len(y), -1)
    if not class_counts[0]:
        return y
    return np.hstack([np.eye(class_count)[codes] for codes, class_count in zip(y.T, class_counts, strict=True)])


def compute_reference_gains(criterion, left_masks, Y, weights):
    """Return the decrease in weighted impurity for each split in `left_masks`, which has shape (splits, rows)."""
    parent_mean = np.average(Y, axis=0, weights=weights)
    gains = 0
    for masks in left_masks, ~left_masks:
        child_weights = (masks @ weights)[:, None]
        means = masks @ (weights[:, None] * Y) / child_weights
        if criterion in ("gini", "squared_error"):
            gains += child_weights * (means - parent_mean) ** 2
        else:
            gains += child_weights * (xlogy(means, means) - xlogy(means, parent_mean) - means + parent_mean)
    return gains.sum(axis=1)


def enumerate_splits(X, categorical_features=()):
    """Return a mask of the left rows for every split of `X` that leaves neither side empty."""
    blocks = [np.zeros((0, len(X)), bool)]
    for feature, column in enumerate(X.T):
        is_missing = np.isnan(column)
        values = np.unique(column[~is_missing])
        if feature in categorical_features:
            subsets = [subset for size in range(1, len(values)) for subset in combinations(values, size)]
            blocks += [np.isin(column, subset)[None] for subset in subsets]
        else:
            blocks.append(column <= values[:, None])
            if is_missing.any():
                blocks.append((column <= values[:, None]) | is_missing)
    left_masks = np.concatenate(blocks)
    return left_masks[left_masks.any(axis=1) & ~left_masks.all(axis=1)]


def assert_every_split_is_optimal(model, class_counts, X, y, weights, categorical_features=(), tolerance=1e-5):
    """Check each node's split and weight, the feature importances and the leaf values by exhaustive search."""
    tree = model.tree_
    node_masks = model.decision_path(X).toarray().T > 0
    Y = encode_targets(y, class_counts)
    assert tree.node_count > 15
    feature_gains = np.zeros(X.shape[1])
    for node, rows in enumerate(node_masks & (weights > 0)):
        candidates = enumerate_splits(X[rows], categorical_features)
        smaller_child_rows = np.minimum(candidates.sum(axis=1), (~candidates).sum(axis=1))
        candidates = candidates[smaller_child_rows >= model.min_samples_leaf]
        assert_allclose(tree.weighted_n_node_samples[node], weights[rows].sum(), rtol=tolerance, atol=tolerance)
        if tree.children_left[node] < 0:
            assert not len(candidates) or not np.ptp(Y[rows], axis=0).any()
            continue
        left_mask = node_masks[tree.children_left[node]][None, rows]
        gain = compute_reference_gains(model.criterion, left_mask, Y[rows], weights[rows])[0]
        best_gain = compute_reference_gains(model.criterion, candidates, Y[rows], weights[rows]).max()
        assert gain == pytest.approx(best_gain, rel=tolerance, abs=1e-9 * weights[rows].sum())
        feature_gains[tree.feature[node]] += gain
    assert_allclose(model.feature_importances_, feature_gains / feature_gains.sum(), atol=tolerance)

    node_means = (node_masks * weights) @ Y / (node_masks @ weights)[:, None]
    predictions = predict_proba_or_values(model, X)
    predictions = np.hstack(predictions) if isinstance(predictions, list) else predictions.reshape(len(X), -1)
    assert_allclose(predictions, node_means[model.apply(X)], atol=tolerance)


@parametrize_tasks
@pytest.mark.parametrize("case", ["default", "missing values", "weights", "extreme weights"])
def test_every_split_matches_exhaustive_search(criterion, class_counts, case):
    # A full tree has nodes of every size from 400 rows down, so it exercises every way of building a histogram.
    X, y = make_dataset(class_counts)
    rng = np.random.default_rng(1)
    weights = {"weights": rng.integers(0, 4, 400) / 3, "extreme weights": 10 ** rng.uniform(-6, 6, 400)}.get(case)
    if case == "missing values":
        X[rng.random(X.shape) < [0.2, 0, 0.02, 0.3]] = np.nan
    model = make_tree(criterion, class_counts, min_samples_leaf=1 if case == "default" else 3).fit(X, y, weights)
    if weights is None:
        weights = np.ones(400)
    tolerance = 1e-3 if case == "extreme weights" else 1e-5
    assert_every_split_is_optimal(model, class_counts, X, y, weights, tolerance=tolerance)


@pytest.mark.parametrize(("criterion", "class_counts"), [task for task in TASKS if task[1] in ([2], [None])], ids=str)
def test_categorical_split_matches_exhaustive_subset_search(criterion, class_counts):
    X, y = make_dataset(class_counts, 200)
    X[:, 0] = np.array([3, 0, 5, 1, 6, 2, 4])[bin_into_classes(X[:, 0], 7)]
    model = make_tree(criterion, class_counts, categorical_features=[0]).fit(X, y)
    assert_every_split_is_optimal(model, class_counts, X, y, np.ones(200), categorical_features=[0])


@parametrize_tasks
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"max_features": 3},
        {"max_features": 0.5, "splitter": "random"},
        {"max_features": 9, "splitter": "random", "min_samples_leaf": 3},
        {"min_weight_fraction_leaf": 0.01, "max_split_samples": 150, "max_leaf_nodes": 25},
    ],
    ids=str,
)
def test_sparse_input_and_sparse_splitter_match_dense_tree(criterion, class_counts, params, monkeypatch):
    X, y = make_sparse_dataset(class_counts)
    weights = np.random.default_rng(1).integers(0, 4, 400)

    def fit_and_export(table, expects_sparse_index):
        model = make_tree(criterion, class_counts, **params)
        builder, _, _ = model._prepare_fit(*model._read_training_table(table), y, weights)
        assert (builder._sparse_index is not None) == expects_sparse_index
        return model.fit(table, y, weights).export_text(400)

    expected = fit_and_export(X, expects_sparse_index=False)
    assert fit_and_export(scipy.sparse.csc_array(X), expects_sparse_index=False) == expected
    force_sparse_splitter(monkeypatch)
    assert fit_and_export(scipy.sparse.csc_array(X), expects_sparse_index=True) == expected


@pytest.mark.parametrize("params", [{"categorical_features": [0, 70]}, {"monotonic_cst": [1, 0, -1] * 40 + [0, 1]}])
def test_sparse_splitter_matches_dense_with_categories_constraints_and_missing_values(params, monkeypatch):
    X, y = make_sparse_dataset([None])
    X[:, 10:20][X[:, 10:20] == 0] = np.nan
    expected = make_tree("squared_error", [None], **params).fit(X, y).export_text(400)
    force_sparse_splitter(monkeypatch)
    assert make_tree("squared_error", [None], **params).fit(X, y).export_text(400) == expected


def test_million_hashed_columns_are_not_densified():
    rng = np.random.default_rng(0)
    tokens = rng.choice(2**20, 3000)[rng.zipf(1.3, (2000, 10)) % 3000]
    X = scipy.sparse.csr_array((np.ones(tokens.size), tokens.ravel(), np.arange(2001) * 10), (2000, 2**20))
    y = (tokens == tokens[0, 0]).any(axis=1) ^ (tokens == tokens[1, 1]).any(axis=1)
    DecisionTreeClassifier().fit(X[:500], y[:500])  # compile the kernels before measuring
    tracemalloc.start()
    model = DecisionTreeClassifier().fit(X, y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert model.score(X, y) == 1
    assert peak_bytes < 200 * 2**20  # one byte per element would be ten times as much


def test_two_rows_are_split_when_first_candidate_violates_constraint():
    for seed in range(8):
        model = DecisionTreeRegressor(monotonic_cst=[-1, -1, 0], random_state=seed).fit([[0, 0, 0], [1, 1, 1]], [0, 1])
        assert model.tree_.feature[0] == 2


@parametrize_tasks
@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 3},
        {"max_leaf_nodes": 13},
        {"min_samples_split": 0.2},
        {"min_samples_leaf": 0.06},
        {"min_weight_fraction_leaf": 0.07},
        {"min_impurity_decrease": 0.01, "min_samples_leaf": 10},
        {"ccp_alpha": 0.01, "min_samples_leaf": 10},
        {"ccp_alpha": 0.005, "max_leaf_nodes": 15},
    ],
    ids=str,
)
def test_stopping_rules_match_sklearn(criterion, class_counts, params):
    X, y = make_dataset(class_counts)
    weights = np.random.default_rng(2).uniform(0.5, 2, 400)  # they break ties
    model = make_tree(criterion, class_counts, **params).fit(X, y, weights)
    reference = make_sklearn_tree(criterion, class_counts, **params).fit(X, y, weights)
    assert model.get_depth() == reference.get_depth()
    assert model.get_n_leaves() <= reference.get_n_leaves()  # rounding can make scikit-learn split a pure node
    assert_allclose(
        np.hstack(predict_proba_or_values(model, X)), np.hstack(predict_proba_or_values(reference, X)), atol=1e-9
    )
    assert_allclose(model.tree_.value[model.apply(X)], reference.tree_.value[reference.apply(X)], atol=1e-9)
    assert_allclose(model.tree_.value[0], reference.tree_.value[0], atol=1e-6)


@parametrize_tasks
def test_pruning_path_matches_sklearn_and_each_alpha_prunes(criterion, class_counts):
    X, y = make_dataset(class_counts)
    weights = np.random.default_rng(2).uniform(0.5, 2, 400)
    model = make_tree(criterion, class_counts, min_samples_leaf=20)
    reference = make_sklearn_tree(criterion, class_counts, min_samples_leaf=20)
    path = model.cost_complexity_pruning_path(X, y, weights)
    expected_path = reference.cost_complexity_pruning_path(X, y, weights)
    assert_allclose(path.ccp_alphas, expected_path.ccp_alphas, rtol=1e-5)
    assert_allclose(path.impurities, expected_path.impurities, rtol=1e-4)
    leaf_counts = [model.set_params(ccp_alpha=alpha).fit(X, y, weights).get_n_leaves() for alpha in path.ccp_alphas]
    assert np.diff(leaf_counts).max() < 0
    assert leaf_counts[-1] == 1


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 2: 0.3}])
def test_class_weight_matches_sklearn(class_weight):
    X, y = make_dataset([12])
    y = y.clip(0, 2)
    model = make_tree("gini", [3], max_depth=3, class_weight=class_weight).fit(X, y)
    reference = make_sklearn_tree("gini", [3], max_depth=3, class_weight=class_weight).fit(X, y)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    ("max_features", "feature_count"), [(None, 30), ("auto", 20), ("sqrt", 5), ("log2", 4), (0.5, 15), (1, 1)]
)
def test_best_feature_selection_rate_matches_max_features(max_features, feature_count):
    X = np.random.default_rng(0).normal(size=(40, 30))
    stumps = [DecisionTreeRegressor(max_features=max_features, max_depth=1, random_state=seed) for seed in range(150)]
    root_features = np.array([stump.fit(X, X[:, 7] > 0).tree_.feature[0] for stump in stumps])
    assert stumps[0].max_features_ == feature_count
    standard_error = np.sqrt(feature_count * (30 - feature_count) / 150) / 30
    assert (root_features == 7).mean() == pytest.approx(feature_count / 30, abs=3 * standard_error)


@parametrize_tasks
def test_random_splitter_and_max_split_samples_vary_splits_but_fit_every_row(criterion, class_counts):
    X, y = make_dataset(class_counts)
    for params in {"splitter": "random"}, {"max_split_samples": 20}:
        models = [make_tree(criterion, class_counts, random_state=seed, **params).fit(X, y) for seed in range(4)]
        assert len({model.tree_.threshold[0] for model in models}) > 1
        assert_allclose(models[0].predict(X), y)


@pytest.mark.parametrize("max_bins", [4, 255])
def test_max_bins_limits_intervals_per_column(max_bins):
    x = np.arange(1000.0)
    assert DecisionTreeRegressor(max_bins=max_bins).fit(x[:, None], x).get_n_leaves() == max_bins


def test_tree_arrays_reproduce_decision_path_and_apply():
    X, y = make_dataset([3], 100)
    X[::7, 0] = np.nan
    model = make_tree("gini", [3]).fit(X, y)
    tree = model.tree_
    for row, path, leaf in zip(X, model.decision_path(X).toarray(), model.apply(X), strict=True):
        node = 0
        visited_nodes = [node]
        while tree.children_left[node] >= 0:
            value = row[tree.feature[node]]
            goes_left = tree.missing_go_to_left[node] if np.isnan(value) else value <= tree.threshold[node]
            node = tree.children_left[node] if goes_left else tree.children_right[node]
            visited_nodes.append(node)
        assert_array_equal(np.flatnonzero(path), visited_nodes)
        assert leaf == node
    assert model.tree_ is tree
    assert model.fit(X[:2], [0, 1]).tree_.node_count == 3


@pytest.mark.parametrize(
    ("values", "left_condition", "right_condition"),
    [
        ([2021, 2022], "x <= 2021.5 or missing", "x > 2021.5"),
        ([1.5, np.nan], "x is present", "x is missing"),
        (["a", "b"], "x not in {'b'} or missing", "x in {'b'}"),
        (
            pd.to_datetime(["1960-01-01", "1960-01-02"]),
            "x <= 1960-01-01 12:00:00 or missing",
            "x > 1960-01-01 12:00:00",
        ),
    ],
)
def test_export_text_shows_original_column_values(values, left_condition, right_condition):
    model = DecisionTreeClassifier().fit(pd.DataFrame({"x": values}).iloc[[0, 0, 0, 1]], ["no", "no", "no", "yes"])
    expected_lines = {
        "all rows",
        f"|  {left_condition}: no (100%), weight 3",
        f"|  {right_condition}: yes (100%), weight 1",
    }
    assert set(model.export_text().splitlines()) == expected_lines
    assert model.export_text(max_depth=0) == "all rows: no (75%), weight 4 ..."
