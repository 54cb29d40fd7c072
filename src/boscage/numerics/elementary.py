"""Elementary functions for training kernels.

The C library's versions do not vectorize, and their rounding differs between platforms.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.simd import bitcast_to_float64, bitcast_to_int64, select_max, select_min
from boscage.numerics.fixed_point import ROUNDING_BIAS

_TAYLOR_COEFFICIENTS = tuple(1 / np.prod(np.arange(1.0, n + 1)) for n in range(10))
_MAX_ARGUMENT = 700.0  # The result stays a finite, normal float64.
_LOG2_E = 1.4426950408889634
_LN_2 = 0.6931471805599453
_EXPONENT_BIAS = 1023
_MANTISSA_BITS = 52


@inline
def approximate_exp(x: float) -> float:
    """Return e^x to 11 significant digits, with `x` clipped to [-700, 700].

    With x = n ln 2 + r for the nearest integer n, the result is 2^n times the Taylor polynomial of e^r of degree 9.
    """
    x = select_max(select_min(x, _MAX_ARGUMENT), -_MAX_ARGUMENT)
    biased_n = x * _LOG2_E + ROUNDING_BIAS
    r = x - (biased_n - ROUNDING_BIAS) * _LN_2
    r2 = r * r
    c = _TAYLOR_COEFFICIENTS
    high_terms = (c[4] + c[5] * r) + r2 * ((c[6] + c[7] * r) + r2 * (c[8] + c[9] * r))
    polynomial = (1.0 + r) + r2 * (c[2] + c[3] * r) + r2 * r2 * high_terms
    return polynomial * bitcast_to_float64((bitcast_to_int64(biased_n) + _EXPONENT_BIAS) << _MANTISSA_BITS)
