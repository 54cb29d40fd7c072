"""Tests of the small numeric kernels against reference implementations."""

import heapq
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from boscage.data.code_lookup import find_row_per_code, look_up_codes
from boscage.jit.decorators import kernel
from boscage.numerics.algorithms import pop_heap, push_heap
from boscage.numerics.fixed_point import compute_exact_bincount, compute_exact_sum
from boscage.numerics.quantiles import select_quantile

parametrize_seeds = pytest.mark.parametrize("rng", range(10), indirect=True)


@pytest.fixture
def rng(request):
    return np.random.default_rng(request.param)


@parametrize_seeds
def test_weighted_quantile_matches_quantile_of_repeated_values(rng):
    for length in 1, 2, 3, 9, 200:
        values = rng.integers(-9, rng.choice([-7, 9, 999]), length) * 1.0
        weights = rng.integers(1, 5, length)
        for quantile in 1 / 64, 0.25, 0.5, 0.875:
            expected = np.quantile(values.repeat(weights), quantile, method="averaged_inverted_cdf")
            assert select_quantile(values.copy(), weights * 1.0, quantile) == expected


@parametrize_seeds
def test_quantile_selection_terminates_on_non_finite_values(rng):
    """An ensemble member from another library may predict NaN or infinity."""
    for length in 1, 2, 3, 9, 200:
        values = rng.choice([np.nan, np.inf, -np.inf, 1.0], length)
        actual = select_quantile(values.copy(), np.ones(length), 0.5 + 1e-9)
        assert actual in values or (np.isnan(actual) and np.isnan(values).any())


@parametrize_seeds
def test_exact_sums_match_fractions_and_are_order_independent(rng):
    length = rng.choice([1, 7, 1000])
    values = rng.normal(size=length) * 10.0 ** rng.integers(-200, 200)
    codes = rng.integers(3, size=length)
    order = rng.permutation(length)
    magnitudes = np.abs(values)
    assert compute_exact_sum(values) == compute_exact_sum(values[order])
    assert abs(Fraction(compute_exact_sum(values)) - sum(map(Fraction, values))) <= length * magnitudes.max() * 2.0**-49
    assert_array_equal(
        compute_exact_bincount(codes, magnitudes, 3), compute_exact_bincount(codes[order], magnitudes[order], 3)
    )
    expected = [float(sum(map(Fraction, magnitudes[codes == code]))) for code in range(3)]
    assert_allclose(compute_exact_bincount(codes, magnitudes, 3), expected, rtol=1e-15)


@kernel
def _push_or_pop(heap, items):
    for index in range(len(items)):
        if items[index] >= 0:
            push_heap(heap, items[index])
        elif heap[0]:
            items[index] = pop_heap(heap)


@parametrize_seeds
def test_heap_matches_heapq(rng):
    items = rng.integers(-20, 30, 300).clip(-1)
    heap = []
    expected = []
    for item in items:
        if item >= 0:
            heapq.heappush(heap, -item)
        expected.append(-heapq.heappop(heap) if item < 0 and heap else item)
    _push_or_pop(np.zeros(1 + (items >= 0).sum(), np.int64), items)
    assert items.tolist() == expected


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint16])
@pytest.mark.parametrize("row_count", [50, 20_001])
def test_code_lookup_matches_numpy_indexing(dtype, row_count):
    rng = np.random.default_rng(0)
    codes = rng.choice([*range(max(np.iinfo(dtype).min, -1), 127, 3)], 2 * row_count).astype(dtype)[::-2]
    table = rng.random(128, np.float32)
    rows = find_row_per_code(codes, 127)
    assert_array_equal(look_up_codes(table, codes), table[codes])
    assert_array_equal(np.flatnonzero(rows >= 0), np.unique(codes[codes >= 0]))
    assert_array_equal(codes[rows[rows >= 0]], np.flatnonzero(rows >= 0))
