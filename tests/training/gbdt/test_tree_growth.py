"""Compare grown trees with `ReferenceGrower`.

No compared column has more distinct values than bins, so both implementations consider the same thresholds.
"""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from support.reference_grower import ReferenceGrower
from support.training_data import make_boosting_classifier, make_boosting_regressor

from boscage.data.table import DenseTable
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT
from boscage.parallel.thread_pool import create_thread_pool
from boscage.training.bin_mapper import fit_bin_mapper
from boscage.training.bin_thresholds import BinLimit
from boscage.training.binned_matrix import bin_tables
from boscage.training.gbdt.column_sampler import create_column_sampler
from boscage.training.gbdt.cpu.feature_groups import create_feature_groups
from boscage.training.gbdt.cpu.tree_grower import create_tree_grower
from boscage.training.gbdt.driver import create_driver
from boscage.training.split_gain import SplitParams

parametrize_input_formats = pytest.mark.parametrize("convert_input", [np.asarray, scipy.sparse.csr_array])


def make_discrete_data(n_rows, n_columns, seed=0, n_values=30, missing_fraction=0.1):
    """Return integer-valued X, with NaN in its odd columns, and a y that depends on every column and on NaN."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, n_values, (n_rows, n_columns)).astype(float)
    missing_fractions = np.where(np.arange(n_columns) % 2 == 1, missing_fraction, 0)
    X[rng.random(X.shape) < missing_fractions] = np.nan
    effects = np.sin(np.nan_to_num(X, nan=-9) * rng.uniform(2, 9, n_columns) / n_values + rng.normal(size=n_columns))
    return X, effects.sum(axis=1) + effects[:, 0] * effects[:, -1] + rng.normal(0, 0.3, n_rows)


def assert_matches_reference(X, y, weights=None, n_estimators=2, convert_input=np.asarray, **parameters):
    """Assert that a squared-error fit has the reference's split gains, and its predictions on rows with weight."""
    learning_rate = 0.5
    model = make_boosting_regressor(n_estimators=n_estimators, learning_rate=learning_rate, **parameters)
    model.fit(convert_input(X), y, weights)

    weights = np.ones(len(y)) if weights is None else weights
    expected = np.full(len(y), np.average(y, weights=weights))
    expected_gains = []
    for _ in range(n_estimators):
        neg_gradients = weights * (y - expected)
        values, gains = ReferenceGrower(**parameters).grow_tree(X, neg_gradients[:, None], weights)
        expected += learning_rate * np.nan_to_num(values[:, 0])
        expected_gains += gains
    assert expected_gains
    assert_allclose(np.sort(model.trees_.gains), np.sort(expected_gains), rtol=1e-5)
    assert_allclose(model.predict(convert_input(X))[weights > 0], expected[weights > 0], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_random_parameters_match_reference(seed):
    rng = np.random.default_rng(seed)
    n_rows = rng.integers(150, 500)
    n_columns = 2 + seed % 9
    X, y = make_discrete_data(n_rows, n_columns, seed, rng.choice([3, 12, 60]), rng.choice([0, 0.05, 0.5]))
    weights = rng.choice([0, 0.5, 1, 7], n_rows) * rng.uniform(1, 2, n_rows) if seed % 3 else None
    assert_matches_reference(
        X,
        y,
        weights,
        max_leaf_nodes=rng.choice([2, 3, 9, 25]),
        max_depth=rng.choice([None, None, 2, 4]),
        min_samples_leaf=rng.choice([1, 5, 20]),
        reg_alpha=rng.choice([0, 0, 1.5]),
        reg_lambda=rng.choice([0, 4.0]),
        categorical_features=np.flatnonzero(rng.random(n_columns) < 0.3).tolist(),
    )


def test_unlimited_tree_has_one_leaf_per_row():
    x, y = np.random.default_rng(0).normal(size=(2, 250))
    X = x[:, None]
    model = make_boosting_regressor(n_estimators=1, learning_rate=1.0, max_leaf_nodes=None, min_samples_leaf=1)
    assert_allclose(model.fit(X, y).predict(X), y, atol=1e-9)


@pytest.mark.parametrize(("n_rows", "n_columns"), [(4_097, 3), (12_000, 17), (70_001, 3), (500, 65), (9_000, 100)])
def test_tall_and_wide_tables_match_reference(n_rows, n_columns):
    X, y = make_discrete_data(n_rows, n_columns)
    assert_matches_reference(X, y, n_estimators=1, max_leaf_nodes=12, categorical_features=[1])


def test_last_value_bin_and_missing_bin_match_reference():
    X, y = make_discrete_data(5_000, 4, n_values=255)
    y = y + 9 * (X[:, 1] == 254) - 9 * np.isnan(X[:, 3])
    assert_matches_reference(X, y, n_estimators=1, min_samples_leaf=3)


@parametrize_input_formats
@pytest.mark.parametrize(("n_rows", "n_dense"), [(700, 0), (9_000, 3)])
def test_sparse_features_match_reference(convert_input, n_rows, n_dense):
    rng = np.random.default_rng(0)
    X, y = make_discrete_data(n_rows, 10 + n_dense)
    X[:, n_dense:] = np.where(rng.random((n_rows, 10)) < 0.1, X[:, n_dense:] - 15, 0)
    X = np.column_stack([X, np.eye(30)[rng.integers(0, 30, n_rows)], np.arange(n_rows) < 3])
    y += np.nan_to_num(X, nan=3).clip(-2, 3) @ rng.normal(size=X.shape[1])
    for weights in None, 10 ** rng.uniform(-3, 3, n_rows):
        assert_matches_reference(
            X, y, weights, n_estimators=1, convert_input=convert_input, max_leaf_nodes=16, min_samples_leaf=5
        )


@pytest.mark.parametrize("seed", range(6))
def test_sparse_split_screening_matches_dense_storage(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1500, 150)).round(1) * (rng.random((1500, 150)) < rng.uniform(0, 0.15, 150))
    X[:, :5] = np.where(X[:, :5] == 0, np.nan, X[:, :5])  # NaN is the default bin
    X[:, 5:10] = np.where(X[:, 5:10] > 1, np.nan, X[:, 5:10])  # NaN is infrequent
    y = np.nan_to_num(X, nan=1) @ rng.normal(size=150) + 5
    weights = 10 ** rng.uniform(-seed, seed, 1500)
    variants = [{}, {"reg_alpha": 2.0}, {"monotonic_cst": rng.integers(-1, 2, 150)}, {"rows_per_threshold": 200}]
    model = make_boosting_regressor(
        n_estimators=3, min_samples_leaf=1 + 3 * seed, reg_lambda=seed % 2, n_jobs=2, **variants[seed % 4]
    )
    sparse_predictions = model.fit(X, y, weights).predict(X)
    monkeypatch.setattr(
        "boscage.training.binned_matrix._select_sparse_features", lambda densities, _: np.zeros(len(densities), bool)
    )
    assert np.array_equal(sparse_predictions, model.fit(X, y, weights).predict(X))


def test_colsample_bynode_is_the_feature_probability_on_a_wide_table():
    X = np.random.default_rng(0).normal(size=(40, 1000))
    model = make_boosting_regressor(
        n_estimators=400, learning_rate=1e-4, max_depth=1, min_samples_leaf=5, colsample_bynode=0.25
    )
    model.fit(X, X[:, 7] > 0)
    assert 75 < np.count_nonzero(model.trees_.splits["feature"] == 7) < 125


@parametrize_input_formats
def test_indicator_with_min_samples_leaf_rows_is_split_in_a_large_table(convert_input):
    X = np.zeros((400_000, 20), np.uint8)
    X[np.arange(100), np.arange(100) // 5] = 1
    model = make_boosting_regressor(n_estimators=1, min_samples_leaf=5).fit(convert_input(X), X.sum(axis=1))
    assert model.feature_importances_.all()


@pytest.mark.parametrize("pool_size", [0, 1, 2, 5])
def test_histogram_eviction_does_not_change_the_model(monkeypatch, pool_size):
    X, y = make_discrete_data(20_000, 10)
    models = [
        make_boosting_regressor(n_estimators=2, max_leaf_nodes=80, colsample_bynode=fraction) for fraction in (1.0, 0.5)
    ]
    expected = [model.fit(X, y).predict(X) for model in models]
    monkeypatch.setattr("boscage.training.gbdt.cpu.tree_grower._MAX_POOL_SIZE", pool_size)
    assert np.array_equal([model.fit(X, y).predict(X) for model in models], expected)


@pytest.mark.parametrize("n_rows", [400, 9_000])
def test_weights_over_twelve_orders_of_magnitude_match_reference(n_rows):
    X, y = make_discrete_data(n_rows, 4)
    weights = 10 ** np.random.default_rng(0).uniform(-6, 6, n_rows)
    assert_matches_reference(X, y, weights, max_leaf_nodes=10)


def test_small_weights_do_not_underflow_next_to_large_weights():
    X = np.repeat([0.0, 1, 2], 2_000)[:, None]
    y = np.repeat([0.0, -3, 5], 2_000)
    weights = np.repeat([1e12, 1, 1], 2_000)
    model = make_boosting_regressor(n_estimators=1, learning_rate=1.0).fit(X, y, weights)
    assert_allclose(model.predict(X), y, atol=0.01)


def test_heavy_tailed_targets_match_reference():
    X, y = make_discrete_data(6_000, 4)
    assert_matches_reference(X, y + np.random.default_rng(0).standard_cauchy(6_000) ** 2, max_leaf_nodes=20)


def test_logistic_gradients_and_hessians_match_reference():
    X, y = make_discrete_data(800, 4)
    y = y > np.median(y)
    model = make_boosting_classifier(n_estimators=3, learning_rate=0.1, max_leaf_nodes=6).fit(X, y)
    reference = ReferenceGrower(max_leaf_nodes=6, reg_lambda=1)
    scores = np.full(len(y), np.log(y.mean() / (1 - y.mean())))
    for _ in range(3):
        probabilities = 1 / (1 + np.exp(-scores))
        values, _ = reference.grow_tree(X, (y - probabilities)[:, None], probabilities * (1 - probabilities))
        scores += 0.1 * values[:, 0]
    assert_allclose(model.predict_proba(X)[:, 1], 1 / (1 + np.exp(-scores)), rtol=1e-8)


def test_categories_beyond_max_bins_are_pooled_with_unseen_categories():
    categories = np.concatenate([np.repeat(np.arange(254), 30), np.repeat(np.arange(254, 400), 2)])
    y = np.where(categories < 254, categories % 2, 5)
    model = make_boosting_regressor(n_estimators=30, categorical_features=[0]).fit(categories[:, None], y)
    assert_allclose(model.predict([[0], [1], [253], [254], [399], [1000]]), [0, 1, 1, 5, 5, 5], atol=0.01)


def pack_gradient_pairs(neg_gradients, hessians, count_bits):
    """Return the grower's layout of fixed-point gradients, of shape (n_pairs, 2 * n_rows).

    A row's words are its hessian with a count of 1 in the low bits, its negative gradients, and padding to a pair.
    """
    pair_count = neg_gradients.shape[1] // 2 + 1
    words = np.column_stack([(hessians << count_bits) | 1, neg_gradients, np.zeros_like(hessians)])
    return np.stack([pair.ravel() for pair in np.hsplit(words[:, : 2 * pair_count], pair_count)])


@pytest.mark.parametrize(
    ("n_rows", "n_outputs", "thread_count"), [(500, 2, 1), (500, 3, 2), (9_000, 4, 3), (9_000, 5, 1)]
)
def test_multi_output_gradients_match_reference(n_rows, n_outputs, thread_count):
    count_bits = 10
    max_leaves = 24
    min_leaf_rows = 5
    channel_count = NEG_GRADIENT + n_outputs
    rng = np.random.default_rng(0)
    X, _ = make_discrete_data(n_rows, 10, n_values=12)
    X = np.column_stack([X, np.eye(25)[rng.integers(0, 25, n_rows)]])
    n_columns = X.shape[1]
    hessians = rng.integers(1, 1000, n_rows)
    targets = np.sin(np.nan_to_num(X) * 2) @ rng.normal(size=(n_columns, n_outputs))
    neg_gradients = (1000 * hessians[:, None] * targets).astype(np.int64)

    table = DenseTable.from_matrix(X)
    category_counts = np.where(np.arange(n_columns) < 2, 12, -1)
    split_params = SplitParams(
        min_leaf_rows=min_leaf_rows, monotone_constraints=np.zeros(n_columns, np.int64), has_monotone_constraints=False
    )
    with create_thread_pool(thread_count) as pool:
        bins = bin_tables([table], fit_bin_mapper(table, category_counts, None, BinLimit(255), 1), pool)
        grower = create_tree_grower(
            create_driver(split_params, channel_count, max_leaves, max_depth=99, has_costly_batches=False),
            create_feature_groups(bins, channel_count, min_leaf_rows, pool),
            create_column_sampler(bins.bin_mapper.is_non_constant, (1.0, 1.0, 1.0), 0, max_leaves),
            pool,
        )
        grower.batch.builder.count_bits = count_bits
        grower.batch.builder.gradient_pairs = pack_gradient_pairs(neg_gradients, hessians, count_bits)
        grower.root_sums = np.array([[n_rows, hessians.sum(), *neg_gradients.sum(axis=0)]])
        grower.grow_tree(0)

    nodes = grower.driver.nodes
    partition = grower.partition
    leaves = [node for node in nodes.committed_nodes[: nodes.committed_count] if not nodes.is_split[node]]
    values = np.empty((n_rows, n_outputs))
    for leaf in leaves:
        for start, stop in partition.node_ranges[:, 2 * leaf : 2 * leaf + 2]:
            values[partition.row_indices[start:stop]] = nodes.sums[leaf, NEG_GRADIENT:] / nodes.sums[leaf, HESSIAN]
    reference = ReferenceGrower(
        max_leaf_nodes=max_leaves, min_samples_leaf=min_leaf_rows, categorical_features=(0, 1), category_smoothing=0
    )
    expected, _ = reference.grow_tree(X, neg_gradients.astype(float), hessians)
    assert bins.is_sparse.any()
    assert_allclose(values, expected, rtol=1e-9)
