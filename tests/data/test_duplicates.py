"""Test that copied rows are told apart from rows that are equal by chance."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from boscage.data.duplicates import find_copy_groups, find_copy_keys
from boscage.data.table import DenseTable, SparseTable

ROW_COUNT = 1200


def find_groups(X, y, weights=None):
    return find_copy_groups(DenseTable.from_matrix(X), y, weights)


def draw_source_rows(kind, y, rng):
    rows = np.arange(len(y))
    return {
        "twice": np.tile(rows, 2),
        "join": np.repeat(rows, rng.integers(1, 12, len(y))),
        "bootstrap": rng.choice(rows, len(y)),
        "oversampling": np.r_[rows, rng.choice(rows[y == 1], len(y))],
    }[kind]


@pytest.mark.parametrize("kind", ["twice", "join", "bootstrap", "oversampling"])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_copies_share_a_group(kind, is_discrete):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 6, (ROW_COUNT, 12)).astype(float) if is_discrete else rng.normal(size=(ROW_COUNT, 3))
    X[::7, 1] = np.nan
    y = (rng.random(ROW_COUNT) < 0.05).astype(np.int32)
    rows = draw_source_rows(kind, y, rng)
    groups = find_groups(X[rows], y[rows])
    assert len(set(zip(groups, rows, strict=True))) == len(set(groups)) == len(set(rows))


@pytest.mark.parametrize("encoding", ["codes", "one_hot", "redundant", "correlated"])
@pytest.mark.parametrize(("column_count", "level_count"), [(3, 4), (7, 3), (12, 2)])
@pytest.mark.parametrize("is_target_noisy", [False, True])
def test_rows_equal_by_chance_stay_independent(encoding, column_count, level_count, is_target_noisy):
    rng = np.random.default_rng(1)
    codes = rng.integers(0, level_count, (ROW_COUNT, column_count))
    if encoding == "correlated":
        codes = np.where(rng.random(codes.shape) < 0.6, codes[:, :1], codes)
    X = {"one_hot": np.eye(level_count)[codes].reshape(ROW_COUNT, -1), "redundant": np.hstack([codes, -codes])}
    y = rng.integers(0, 2, ROW_COUNT) if is_target_noisy else codes.sum(axis=1) % 2
    assert find_groups(X.get(encoding, codes), y) is None


def test_equal_values_of_one_column_stay_independent():
    codes = np.random.default_rng(2).integers(0, 200, (ROW_COUNT, 1))
    assert find_groups(codes, codes[:, 0] % 2) is None
    assert find_groups(np.hstack([codes, codes // 10]), codes[:, 0] % 2) is None


def test_repeated_measurements_stay_independent():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(200, 4)).repeat(6, axis=0)
    assert find_groups(X, X[:, 0] + rng.normal(size=len(X))) is None


def test_point_mass_stays_independent_when_there_are_copies():
    X = np.random.default_rng(3).normal(size=(500, 4)).repeat(2, axis=0)
    X[:300] = 0
    assert len(set(find_groups(X, X[:, 0]))) == 300 + 350


def test_rows_of_weight_zero_are_not_copies():
    X = np.random.default_rng(4).normal(size=(500, 4)).repeat(2, axis=0)
    assert find_groups(X, X[:, 0], np.tile([1.0, 0.0], 500)) is None


def test_sparse_table_has_the_keys_of_its_dense_copy():
    X = scipy.sparse.random_array((300, 100), density=0.1, rng=0).toarray().repeat(2, axis=0)
    keys = find_copy_keys(SparseTable.from_matrix(scipy.sparse.csr_array(X)), X.sum(axis=1))
    assert len(set(keys)) == 300
    assert_array_equal(keys, find_copy_keys(DenseTable.from_matrix(X), X.sum(axis=1)))
