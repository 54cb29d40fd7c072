"""Basic algorithms: a max-heap and a binary search for compiled code, and a scalar root finder.

A heap is an int64 array whose element 0 is the number of items, and whose element 1 is the largest item.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked
from boscage.jit.simd import select_value
from boscage.jit.structs import Ints

_MAX_BRACKET_DOUBLINGS = 400  # 2**400 exceeds the largest accepted target.
_NEGLIGIBLE_DERIVATIVE_RATIO = 1e-9


@inline
def push_heap(heap: Ints, item: int) -> None:
    """Insert `item`. The array must have room for it."""
    heap[0] += 1
    index = heap[0]
    while index > 1 and heap[index >> 1] < item:
        heap[index] = heap[index >> 1]
        index >>= 1
    heap[index] = item


@inline
def pop_heap(heap: Ints) -> int:
    """Remove and return the largest item of a non-empty heap."""
    largest_item = heap[1]
    last_item = heap[heap[0]]
    heap[0] -= 1
    index = 1
    while 2 * index <= heap[0]:
        is_right_larger = 2 * index < heap[0] and heap[2 * index + 1] > heap[2 * index]
        child = 2 * index + is_right_larger
        if heap[child] <= last_item:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = last_item
    return largest_item


@inline
def find_lower_bound(sorted_values: NDArray[Any], length: int, value: float) -> int:
    """Return the number of elements of `sorted_values[:length]` below `value`, without data-dependent branches."""
    low = 0
    span = length + 1
    while span > 1:
        half = span >> 1
        low += select_value(load_unchecked(sorted_values, low + half - 1) < value, half, 0)
        span -= half
    return low


def find_root(derivative: Callable[[float], float]) -> float:
    """Return the root of a non-decreasing `derivative`, which is the minimum of a convex function.

    If `derivative` only approaches zero, as it does for separable classes, return a point where it is negligible
    compared with `derivative(0)`.
    """
    from scipy.optimize import brentq  # It is slow to import, and the common losses do not need it.

    initial_derivative = derivative(0.0)
    if initial_derivative == 0:
        return 0.0
    inner_bound = 0.0
    outer_bound = 1.0 if initial_derivative < 0 else -1.0
    for _ in range(_MAX_BRACKET_DOUBLINGS):
        ratio = derivative(outer_bound) / initial_derivative
        if ratio < 0:
            return float(brentq(derivative, inner_bound, outer_bound, xtol=1e-300, rtol=1e-10, maxiter=200, disp=False))
        if ratio < _NEGLIGIBLE_DERIVATIVE_RATIO:
            break
        inner_bound = outer_bound
        outer_bound *= 2
    return outer_bound
