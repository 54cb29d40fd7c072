"""Convert packed accumulators into the cumulative channels of a histogram (see `numerics.fixed_point`).

Rows are first added to *accumulators*, each one vector of two int64. A row's statistics are packed into such pairs. The
first pair holds the hessian, shifted left by `count_bits` to make room for a count of 1, and the first negative
gradient; further gradients fill further pairs. Before the count can overflow, the accumulators are flushed into
*channels*, where each sum has a separate word.
"""

from boscage.jit.decorators import inline
from boscage.jit.simd import Vector, broadcast_scalar, load_vector, shuffle_lanes, store_vector
from boscage.jit.structs import Ints
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT

FULL_SEGMENT_MASKS = -1, -1, -1, -1  # the running sum restarts at none of the four accumulators


@inline
def flush_single_output_accumulators(
    accumulators: Ints, prefix_sums: Ints, n_bins: int, stride: int, count_bits: int
) -> None:
    """Write the cumulative channels of `accumulators` to `prefix_sums`, `stride` words apart, and clear the former.

    This is the branch-free path for the common case: one gradient channel, and no earlier sums to add to.
    """
    running_sum = broadcast_scalar(0, 2)
    for bin in range(0, n_bins, 4):
        running_sum, packed_hessians, neg_gradients = drain_four_accumulators(
            accumulators, bin, running_sum, FULL_SEGMENT_MASKS
        )
        store_vector(prefix_sums, bin, packed_hessians & ((1 << count_bits) - 1))
        store_vector(prefix_sums, HESSIAN * stride + bin, packed_hessians >> count_bits)
        store_vector(prefix_sums, NEG_GRADIENT * stride + bin, neg_gradients)


@inline
def drain_four_accumulators(
    accumulators: Ints, start: int, running_sum: Vector, segment_masks: tuple[int, ...]
) -> tuple[Vector, Vector, Vector]:
    """Add the four accumulators from index `start` to `running_sum`, and clear them.

    Return the final running sum, then the first words and the second words of the four prefix sums. The sum restarts
    at an accumulator whose element of `segment_masks` is 0, and continues where it is -1.
    """
    sum0 = (running_sum & segment_masks[0]) + load_vector(accumulators, 2 * start, 2)
    sum1 = (sum0 & segment_masks[1]) + load_vector(accumulators, 2 * start + 2, 2)
    sum2 = (sum1 & segment_masks[2]) + load_vector(accumulators, 2 * start + 4, 2)
    sum3 = (sum2 & segment_masks[3]) + load_vector(accumulators, 2 * start + 6, 2)
    store_vector(accumulators, 2 * start, broadcast_scalar(0, 8))
    even_sums = shuffle_lanes(sum0, sum2, "0 1 2 3")
    odd_sums = shuffle_lanes(sum1, sum3, "0 1 2 3")
    return sum3, shuffle_lanes(even_sums, odd_sums, "0 4 2 6"), shuffle_lanes(even_sums, odd_sums, "1 5 3 7")
