"""Bin thresholds, category bins and the binned matrix."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from boscage.data.table import DenseTable, SparseTable
from boscage.parallel.thread_pool import create_thread_pool
from boscage.training.bin_mapper import fit_bin_mapper
from boscage.training.bin_thresholds import BinLimit
from boscage.training.binned_matrix import bin_tables

MAX_FLOAT = np.finfo(float).max
MIN_SUBNORMAL = 5e-324


def fit_numeric_bin_mapper(table, weights=None, max_bins=255, thread_count=1):
    return fit_bin_mapper(table, np.full(table.n_columns, -1), weights, BinLimit(max_bins), thread_count)


def compute_thresholds(values, weights=None, max_bins=255):
    return fit_numeric_bin_mapper(DenseTable.from_columns([np.asarray(values)]), weights, max_bins).thresholds


def make_edge_case_columns(n_rows, seed):
    """Return six columns with skewed, repeated, extreme or missing values, then a constant and an all-NaN column."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=n_rows)
    extreme_values = [-np.inf, -MAX_FLOAT, -MIN_SUBNORMAL, 0, MIN_SUBNORMAL, 1, 1 + 2**-52, MAX_FLOAT, np.inf, np.nan]
    extremes = rng.choice(extreme_values, n_rows)
    partly_missing = np.where(rng.random(n_rows) < 0.3, np.nan, normal.round(1))
    columns = normal, np.exp(40 * normal), normal.clip(0), rng.zipf(1.3, n_rows), extremes, partly_missing
    return np.column_stack([*columns, 0 * normal, np.full(n_rows, np.nan)])


def test_thresholds_of_few_values_are_midpoints():
    assert compute_thresholds([4, 1, 1, 2, np.nan, 10, 4]).tolist() == [1.5, 3, 7, np.inf]


def test_extreme_and_adjacent_floats_get_separate_bins():
    negative_values = [-np.inf, -MAX_FLOAT, -MIN_SUBNORMAL]
    values = [*negative_values, 0, MIN_SUBNORMAL, 1, 1 + 2**-52, np.nextafter(MAX_FLOAT, 0), MAX_FLOAT, np.inf]
    assert np.searchsorted(compute_thresholds(values), values).tolist() == list(range(len(values)))


@pytest.mark.parametrize("max_bins", [2, 7, 255])
@pytest.mark.parametrize(("n_rows", "tolerance"), [(5_000, 0.06), (200_000, 0.1)])
def test_bins_outside_tails_hold_equal_weight(max_bins, n_rows, tolerance):
    values = np.random.default_rng(0).permutation(n_rows) / n_rows
    weights = 1 + values
    bin_weights = np.bincount(np.searchsorted(compute_thresholds(values, weights, max_bins), values), weights)
    assert len(bin_weights) == max_bins
    tail_bin_count = 1 + max_bins // 16
    inner_weights = bin_weights[tail_bin_count:-tail_bin_count] if max_bins > 2 else bin_weights
    assert inner_weights.std() < tolerance * inner_weights.mean()
    assert bin_weights.max() < 1.5 * bin_weights.mean()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("extra_value", "extra_count"), [(0, 0), (0, 200_000), (1e30, 20), (1e30, 500)])
def test_bins_shrink_toward_end_of_long_tail(sign, extra_value, extra_count):
    values = np.sort(np.random.default_rng(0).lognormal(0, 2, 10_000))[::-1]
    weights = np.r_[np.ones(10_000), extra_count]
    thresholds = compute_thresholds(sign * np.r_[values, extra_value], weights)
    bins = np.searchsorted(thresholds, sign * values)
    bin_sizes = np.bincount(bins)[bins]
    assert (bin_sizes <= 2 + np.arange(10_000) * 0.7).all()


@pytest.mark.parametrize("max_bins", [4, 16, 255])
@pytest.mark.parametrize("heavy_value", [-1, 0.5, 0.9995, 2], ids=["lowest", "middle", "high", "highest"])
def test_heavy_value_gets_dedicated_bin_and_all_bins_are_used(heavy_value, max_bins):
    light_values = np.linspace(0, 1, 3_000)
    thresholds = compute_thresholds(np.r_[light_values, np.full(9_000, heavy_value)], max_bins=max_bins)
    assert np.searchsorted(thresholds, heavy_value) not in np.searchsorted(thresholds, light_values)
    assert len(thresholds) == max_bins


@pytest.mark.parametrize("seed", range(10))
def test_integer_weights_match_repeated_rows_for_dense_and_sparse_tables(monkeypatch, seed):
    monkeypatch.setattr("boscage.training.bin_mapper._ENTRIES_PER_SORT", 3**seed)
    rng = np.random.default_rng(seed)
    X = make_edge_case_columns(900, seed)
    weights = rng.integers(0, 5, 900)
    max_bins = int(rng.integers(2, 256))
    expected = fit_numeric_bin_mapper(DenseTable.from_matrix(X.repeat(weights, axis=0)), None, max_bins)
    assert expected.bin_counts.max() <= max_bins + 1
    assert expected.is_non_constant.tolist() == [True] * 6 + [False] * 2
    for table in DenseTable.from_matrix(X), SparseTable.from_matrix(scipy.sparse.csr_array(X)):
        bin_mapper = fit_numeric_bin_mapper(table, weights.astype(float), max_bins)
        assert_array_equal(bin_mapper.threshold_offsets, expected.threshold_offsets)
        assert_allclose(bin_mapper.thresholds, expected.thresholds, rtol=0)


@pytest.mark.parametrize(("n_rows", "thread_count"), [(1, 1), (257, 1), (70_000, 2)])
def test_binned_values_match_searchsorted(n_rows, thread_count):
    matrices = [make_edge_case_columns(n_rows, 0), make_edge_case_columns(300, 1)]
    tables = [DenseTable.from_matrix(matrix) for matrix in matrices]
    bin_mapper = fit_numeric_bin_mapper(tables[0], thread_count=thread_count)
    with create_thread_pool(thread_count) as thread_pool:
        binned_matrix = bin_tables(tables, bin_mapper, thread_pool)
    all_rows = np.vstack(matrices)
    for feature, thresholds in enumerate(np.split(bin_mapper.thresholds, bin_mapper.threshold_offsets[1:-1])):
        assert (thresholds[1:] > thresholds[:-1]).all()
        assert_array_equal(binned_matrix.dense_columns[feature], np.searchsorted(thresholds, all_rows[:, feature]))


def test_adaptive_bin_count_depends_on_density_and_distinct_values():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 4)) * (np.arange(4000)[:, None] < [6, 81, 401, 4000])
    for table in DenseTable.from_matrix(X), SparseTable.from_matrix(scipy.sparse.csr_array(X)):
        bin_mapper = fit_bin_mapper(table, np.full(4, -1), None, BinLimit(250, has_adaptive_bin_count=True), 1)
        assert np.diff(bin_mapper.threshold_offsets).tolist() == [5, 13, 53, 250]
        thresholds_by_feature = np.split(bin_mapper.thresholds, bin_mapper.threshold_offsets[1:])
        for column, thresholds in zip(X.T[:3], thresholds_by_feature, strict=False):
            assert np.searchsorted(thresholds, 0) not in np.searchsorted(thresholds, column[column != 0])


def test_heaviest_categories_get_dedicated_bins_and_others_get_overflow_bin():
    table = DenseTable.from_columns([np.array([0, 0, 0, 1, 2, 3, 4, np.nan])])
    bin_mapper = fit_bin_mapper(table, np.array([5]), np.array([1.0, 1, 1, 9, 1, 0, 5, 99]), BinLimit(3), 1)
    assert bin_mapper.category_bins.tolist() == [2, 0, 2, 2, 1, 2]


def test_heavy_tailed_weights_never_exceed_max_bins():
    rng = np.random.default_rng(0)
    for _ in range(500):
        n_values = rng.integers(2, 60)
        max_bins = int(rng.integers(2, 30))
        thresholds = compute_thresholds(np.arange(n_values), rng.pareto(rng.uniform(0.3, 2), n_values), max_bins)
        assert 2 <= len(thresholds) <= max_bins
