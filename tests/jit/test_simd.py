"""Tests of SIMD vector operations against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from boscage.jit.decorators import kernel
from boscage.jit.simd import (
    bitcast_to_float64,
    bitcast_to_int64,
    broadcast_scalar,
    count_true_lanes,
    extract_lane,
    load_vector,
    select_max,
    select_min,
    select_value,
    shuffle_lanes,
    store_vector,
)


@kernel
def apply_numeric_operators(first, second, out):
    a, b = load_vector(first, 1, 8), load_vector(second, 1, 8)
    for row, result in enumerate(
        (a + b, a - b, a * b, 3 - a, select_max(a, b), select_min(a, b), select_value(a < b, a, 7))
    ):
        store_vector(out, 8 * row, result)
    return (
        count_true_lanes(a < b),
        count_true_lanes(a <= b),
        count_true_lanes(a > 3),
        count_true_lanes(a >= b),
        count_true_lanes(a != b),
    )


@kernel
def apply_bitwise_operators(first, second, out):
    a, b = load_vector(first, 0, 8), load_vector(second, 0, 8)
    for row, result in enumerate((a & b, a | b, a ^ b, a << 3, a >> 3)):
        store_vector(out, 8 * row, result)


@kernel
def apply_float_operations(values, out):
    a = load_vector(values, 0, 4)
    store_vector(out, 0, a / 3.0)
    store_vector(out, 4, bitcast_to_float64(bitcast_to_int64(a) + 1))
    store_vector(out, 8, shuffle_lanes(a, broadcast_scalar(9.0, 4), "3 4 0 0"))
    return (
        extract_lane(a, 2),
        select_max(values[0], values[1]),
        select_value(values[0] > 1, 1.0, 2.0),
        bitcast_to_float64(bitcast_to_int64(1.0) + 1),
    )


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.uint8])
def test_arithmetic_and_comparisons_match_numpy(dtype):
    first, second = np.random.default_rng(0).integers(-200, 200, (2, 9)).astype(dtype)
    first[1] = second[1]
    if dtype is np.float64:
        first[2], second[3] = np.nan, np.nan
    out = np.zeros((7, 8), dtype)
    counts = apply_numeric_operators(first, second, out)
    a, b = first[1:], second[1:]
    selections = np.where(a > b, a, b), np.where(a < b, a, b), np.where(a < b, a, 7)
    assert_array_equal(out, [a + b, a - b, a * b, 3 - a, *selections])
    assert counts == tuple(np.sum([a < b, a <= b, a > 3, a >= b, a != b], axis=1))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_bitwise_operators_match_numpy(dtype):
    a, b = np.random.default_rng(1).integers(-(2**63), 2**63 - 1, (2, 8)).astype(dtype)
    out = np.zeros((5, 8), dtype)
    apply_bitwise_operators(a, b, out)
    assert_array_equal(out, [a & b, a | b, a ^ b, a << 3, a >> 3])


def test_division_bitcast_and_shuffle_are_exact():
    values = np.array([0.1, 2.0, 5e-324, 1e300])
    out = np.zeros((3, 4))
    assert apply_float_operations(values, out) == (5e-324, 2.0, 2.0, np.nextafter(1, 2))
    assert_array_equal(out, [values / 3, np.nextafter(values, np.inf), [1e300, 9, 0.1, 0.1]])
