"""Link functions, which map raw scores to predictions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import disable_unrolling, load_unchecked, store_unchecked
from boscage.jit.simd import bitcast_to_float64, bitcast_to_int64, select_max, select_value
from boscage.jit.structs import Floats2D
from boscage.numerics.fixed_point import ROUNDING_BIAS

_TAYLOR_COEFFICIENTS = np.array([1 / math.factorial(power) for power in range(14)])
_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.6931471803691238  # its integer multiples are exact
_LN2_LOW = 1.9082149292705877e-10


class Link(NamedTuple):
    name: str  # as stored in model files
    apply_inverse: Callable[[Floats2D], Floats2D]  # takes raw scores of shape (n_rows, n_outputs)


def compute_softmax(scores: Floats2D) -> Floats2D:
    """Return each row's class probabilities. A single column of `scores` is the log-odds of the second of two classes.

    One kernel serves a single row and a batch, so both get the same bits.
    """
    n_rows, n_scores = scores.shape
    probabilities = np.empty((n_rows, 2 if n_scores == 1 else n_scores))
    _fill_softmax(np.ascontiguousarray(scores, np.float64), probabilities)
    return probabilities


IDENTITY_LINK = Link("identity", np.asarray)
LOG_LINK = Link("log", np.exp)
SOFTMAX_LINK = Link("softmax", compute_softmax)
REGRESSION_LINKS = {link.name: link for link in (IDENTITY_LINK, LOG_LINK)}


@kernel
def _fill_softmax(scores: Floats2D, out: Floats2D) -> None:
    """Work in three passes, so that the exponentials are computed in one flat, vectorised loop."""
    n_rows, n_scores = scores.shape
    exponent_offset = n_rows * (n_scores == 1)  # for two classes, the second half of `out` is scratch space
    for row in range(n_rows):
        max_score = -math.inf
        for index in range(row * n_scores, (row + 1) * n_scores):
            disable_unrolling()
            max_score = select_max(load_unchecked(scores, index), max_score)
        for index in range(row * n_scores, (row + 1) * n_scores):
            disable_unrolling()
            score = load_unchecked(scores, index)
            store_unchecked(out, exponent_offset + index, select_value(n_scores == 1, -abs(score), score - max_score))
    for index in range(exponent_offset, out.size):
        store_unchecked(out, index, _compute_exp(load_unchecked(out, index)))
    for row in range(n_rows):
        if n_scores == 1:
            odds = load_unchecked(out, exponent_offset + row)
            is_positive = load_unchecked(scores, row) > 0
            larger = 1 / (1 + odds)
            store_unchecked(out, 2 * row, select_value(is_positive, odds * larger, larger))
            store_unchecked(out, 2 * row + 1, select_value(is_positive, larger, odds * larger))
            continue
        total = 0.0
        for index in range(row * n_scores, (row + 1) * n_scores):
            disable_unrolling()
            total += load_unchecked(out, index)
        for index in range(row * n_scores, (row + 1) * n_scores):
            store_unchecked(out, index, load_unchecked(out, index) / total)


@inline
def _compute_exp(x: float) -> float:
    """Return e^x for x <= 0, to about one ulp, as 2^n times a polynomial. The C library's `exp` does not vectorise."""
    x = select_max(-750.0, x)
    rounded = x * _LOG2_E + ROUNDING_BIAS  # n is in its low bits
    remainder = x - (rounded - ROUNDING_BIAS) * _LN2_HIGH - (rounded - ROUNDING_BIAS) * _LN2_LOW
    square = remainder * remainder
    odd_terms = _TAYLOR_COEFFICIENTS[13]
    even_terms = _TAYLOR_COEFFICIENTS[12]
    for power in range(10, 0, -2):
        odd_terms = odd_terms * square + _TAYLOR_COEFFICIENTS[power + 1]
        even_terms = even_terms * square + _TAYLOR_COEFFICIENTS[power]
    mantissa = 1 + (remainder + square * (even_terms + remainder * odd_terms))
    # Scaling by 2^(n + 64) and then by 2^-64 lets the result underflow gradually.
    return mantissa * bitcast_to_float64((bitcast_to_int64(rounded) + 1023 + 64) << 52) * 2.0**-64
