"""Compute leaf values and split gains, in the fixed-point units of the histogram sums.

A leaf with hessian sum h and negative gradient sum g that outputs v lowers twice the loss by its *leaf gain*,
2gv - (h + l2)v² - 2·l1·|v|. The gain of a split is the leaf gain of its two children minus that of their parent. With
one-hot targets as gradients, this is the decrease in Gini impurity.
"""

from boscage.jit.decorators import inline
from boscage.jit.simd import Vector, bitcast_to_float64, bitcast_to_int64, select_max, select_min
from boscage.jit.structs import Ints, Struct

# A *gain key* is a float64 gain rounded to about float32 precision, so that gains which differ only by rounding error
# tie. The freed low bits hold a tie-breaker. Positive floats order as their bits do, so one comparison ranks two keys.
TIE_BREAK_MASK = 2**29 - 1
_MIN_GAIN = 1e-300


class SplitParams(Struct):
    """Constraints and regularisation for all splits of a tree.

    The penalties are in the fixed-point units of the sums, so they change with each tree.
    """

    min_leaf_rows: int
    monotone_constraints: Ints  # by feature: -1, 0 or 1
    has_monotone_constraints: bool
    # A node tries one random threshold per feature, and one more for each multiple of this hessian; 0 means all.
    hessian_per_threshold: float = 0.0
    l1: float = 0.0
    l2: float = 0.0
    # A hessian that shrinks each category's value toward the node's, and is added to `l2` for a categorical split.
    category_smoothing: float = 0.0


@inline
def pack_gain_key(gain: Vector, tie_breaker: Vector) -> Vector:
    """Return the rounded bits of `gain` with `tie_breaker` in the low bits. The key is positive for any gain."""
    gain_bits = bitcast_to_int64(select_max(gain, _MIN_GAIN))
    return ((gain_bits + (TIE_BREAK_MASK + 1) // 2) & ~TIE_BREAK_MASK) | tie_breaker


@inline
def unpack_gain(gain_key: int) -> float:
    return bitcast_to_float64(gain_key & ~TIE_BREAK_MASK)


@inline
def compute_leaf_value(
    neg_gradient: Vector, hessian: Vector, l1: float, l2: float, lower_bound: float, upper_bound: float
) -> Vector:
    """Return the output that maximises the leaf gain within the bounds."""
    soft_thresholded = neg_gradient - select_max(select_min(neg_gradient, l1), -l1)
    return select_max(select_min(soft_thresholded / select_max(hessian + l2, 1.0), upper_bound), lower_bound)


@inline
def compute_leaf_gain(value: Vector, neg_gradient: Vector, hessian: Vector, l1: float, l2: float) -> Vector:
    """Return twice the decrease in the regularised loss when a leaf outputs `value`."""
    return (2.0 * neg_gradient - (hessian + l2) * value) * value - (2.0 * l1) * select_max(value, 0.0 - value)


@inline
def compute_child_bounds(
    direction: int, left_value: float, right_value: float, lower_bound: float, upper_bound: float
) -> tuple[float, ...]:
    """Return the lower and upper bound of the left child's value, then those of the right child's.

    A split with a non-zero monotone `direction` divides the parent's range at the midpoint of the children's values.
    """
    midpoint = min(max(left_value / 2 + right_value / 2, lower_bound), upper_bound)
    if direction > 0:
        return lower_bound, midpoint, midpoint, upper_bound
    if direction < 0:
        return midpoint, upper_bound, lower_bound, midpoint
    return lower_bound, upper_bound, lower_bound, upper_bound


@inline
def compute_squared_deviation(
    left_gradient: Vector, left_hessian: Vector, gradient: float, total_hessian: float
) -> Vector:
    """Return one output's (gs - Ga)², the numerator of a threshold's score.

    With regularised hessians a (`left_hessian`) and b, s = a + b (`total_hessian`), and a left gradient g out of G, the
    unconstrained children's leaf gains sum to (gs - Ga)² / (a·b·s) + G² / s. So a scan needs one division for each
    threshold, and never subtracts two large, nearly equal gains.
    """
    deviation = left_gradient * total_hessian - left_hessian * gradient
    return deviation * deviation


@inline
def compute_threshold_score(squared_deviation: Vector, left_hessian: Vector, total_hessian: float) -> Vector:
    """Return (gs - Ga)² / (a·b), which orders a node's thresholds as their gains do."""
    return squared_deviation / (left_hessian * select_max(total_hessian - left_hessian, 1.0))


@inline
def convert_score_to_gain(score: float, squared_gradient: float, total_hessian: float, parent_hessian: float) -> float:
    """Return the gain of a threshold. `squared_gradient` is G² over all outputs; `parent_hessian` includes l2."""
    return score / total_hessian + squared_gradient * (1 / total_hessian - 1 / parent_hessian)


@inline
def compute_constrained_gain(
    left_gradient: Vector,
    left_hessian: Vector,
    gradient: float,
    hessian: float,
    l1: float,
    l2: float,
    bounds: tuple[float, float],
    direction: int,
) -> tuple[Vector, Vector]:
    """Return the sum of the children's leaf gains, and whether their values differ in the monotone `direction`."""
    lower_bound, upper_bound = bounds
    right_gradient = gradient - left_gradient
    right_hessian = hessian - left_hessian
    left_value = compute_leaf_value(left_gradient, left_hessian, l1, l2, lower_bound, upper_bound)
    right_value = compute_leaf_value(right_gradient, right_hessian, l1, l2, lower_bound, upper_bound)
    child_gains = compute_leaf_gain(left_value, left_gradient, left_hessian, l1, l2)
    child_gains += compute_leaf_gain(right_value, right_gradient, right_hessian, l1, l2)
    return child_gains, ((right_value - left_value) * direction >= 0.0) & (left_value != right_value)
