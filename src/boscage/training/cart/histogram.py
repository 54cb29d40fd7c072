"""Build one feature's histogram for one CART node, with entries only for the bins that the node occupies.

Most nodes have far fewer rows than a feature has bins, so no step here may take time proportional to all the bins.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import count_set_bits, count_trailing_zeros, load_unchecked, store_unchecked
from boscage.jit.simd import Vector, broadcast_scalar, extract_lane, load_vector, pack_mask_bits, store_vector
from boscage.jit.structs import Bytes, Ints, Struct, allocate_aligned_zeros
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.training.cart.node_statistics import NodeStatistics
from boscage.training.histogram_format import flush_single_output_accumulators
from boscage.training.threshold_scan import CHANNEL_STRIDE, SplitSearchState

BIN_CAPACITY = 256  # the number of values of a byte
SMALL_NODE_ROWS = 32  # as many as fit in one vector of bytes

_REPLICA_COUNT = 4  # a power of two
_REPLICA_STRIDE = BIN_CAPACITY // _REPLICA_COUNT


class FeatureHistogram(Struct):
    """One thread's buffers for building a histogram."""

    row_bins: Bytes  # the input: the bin of each of the node's rows
    accumulators: Ints  # zero between uses
    is_occupied: Bytes  # by bin; zero between uses
    row_order: Ints  # the indices of the node's rows, sorted by bin
    prefix_sums: Ints  # the output: cumulative channels, `CHANNEL_STRIDE` words apart


def create_feature_histogram(n_rows: int, channel_count: int) -> FeatureHistogram:
    """Allocate buffers for nodes of up to `n_rows` rows, padded so that a vector access can pass the last row."""
    return FeatureHistogram(
        row_bins=allocate_aligned_zeros(n_rows + 64, np.uint8),
        accumulators=allocate_aligned_zeros(BIN_CAPACITY * channel_count, np.int64),
        is_occupied=allocate_aligned_zeros(BIN_CAPACITY, np.uint8),
        row_order=allocate_aligned_zeros(n_rows + 8, np.int64),
        prefix_sums=allocate_aligned_zeros(CHANNEL_STRIDE * channel_count, np.int64),
    )


@inline
def build_histogram(
    histogram: FeatureHistogram, statistics: NodeStatistics, search: SplitSearchState, n_rows: int, missing_bin: int
) -> bool:
    """Sum the node's quantised targets by `histogram.row_bins`, and store the layout of the result in `search`.

    If all rows are in one bin, build nothing and return False.
    """
    if _is_constant(histogram.row_bins, n_rows):
        return False
    if statistics.is_packed and n_rows > missing_bin // 2 + 8:
        _accumulate_all_bins(histogram, statistics, search, n_rows, missing_bin + 1)
        return True
    if not statistics.is_packed:
        occupied_count = _accumulate_unpacked(histogram, statistics, search, n_rows, missing_bin + 1)
    elif n_rows <= SMALL_NODE_ROWS:
        occupied_count = _accumulate_small_node(histogram, statistics, search.entry_bins, n_rows)
    else:
        occupied_count = _accumulate_occupied_bins(histogram, statistics, search.entry_bins, n_rows)

    # The last entry must be for missing values, so append an empty one, which counts only if the node has none.
    for channel in range(search.channel_count):
        offset = channel * CHANNEL_STRIDE + occupied_count
        store_unchecked(histogram.prefix_sums, offset, load_unchecked(histogram.prefix_sums, offset - 1))
    store_unchecked(search.entry_bins, occupied_count, missing_bin)
    search.entry_count = occupied_count + (load_unchecked(search.entry_bins, occupied_count - 1) != missing_bin)
    search.stride = CHANNEL_STRIDE
    return True


@inline
def _is_constant(row_bins: Bytes, n_rows: int) -> bool:
    for start in range(0, n_rows, 32):
        if pack_mask_bits(load_vector(row_bins, start, 32) != row_bins[0]) & ((1 << min(n_rows - start, 32)) - 1):
            return False
    return True


@inline
def _select_replica_stride(n_rows: int, n_bins: int, channel_count: int) -> int:
    """Return the distance in bins between the replicas of an accumulator, or 0 to use no replicas.

    Consecutive additions to one accumulator form a dependency chain. With few bins, the rows rotate among replicas.
    """
    return _REPLICA_STRIDE if n_bins <= _REPLICA_STRIDE and n_rows > 2 * n_bins * channel_count else 0


@inline
def _merge_replicas(accumulators: Ints, start: int, word_count: int, replica_stride: int) -> None:
    """Add the other replicas of `word_count` words from `start` to the first replica, and clear them."""
    for offset in range(start, start + word_count if replica_stride else start, 4):
        total = load_vector(accumulators, offset, 4)
        for replica in range(1, _REPLICA_COUNT):
            total += load_vector(accumulators, offset + replica * replica_stride, 4)
            store_vector(accumulators, offset + replica * replica_stride, broadcast_scalar(0, 4))
        store_vector(accumulators, offset, total)


@inline
def _accumulate_all_bins(
    histogram: FeatureHistogram, statistics: NodeStatistics, search: SplitSearchState, n_rows: int, n_bins: int
) -> None:
    """Sum the packed pairs of a node that is large enough to occupy most bins, with an entry for every bin."""
    accumulators = histogram.accumulators
    packed_pairs = statistics.packed_pairs
    replica_stride = 2 * _select_replica_stride(n_rows, n_bins, 2)
    for index in range(n_rows):
        replica = index & (_REPLICA_COUNT - 1)
        offset = 2 * np.int64(load_unchecked(histogram.row_bins, index)) + replica * replica_stride
        store_vector(
            accumulators, offset, load_vector(accumulators, offset, 2) + load_vector(packed_pairs, 2 * index, 2)
        )
    _merge_replicas(accumulators, 0, 2 * n_bins, replica_stride)
    flush_single_output_accumulators(accumulators, histogram.prefix_sums, n_bins, CHANNEL_STRIDE, statistics.count_bits)
    for bin in range(n_bins):
        store_unchecked(search.entry_bins, bin, bin)
    search.entry_count = n_bins
    search.stride = CHANNEL_STRIDE


@inline
def sort_small_node(histogram: FeatureHistogram, n_rows: int) -> None:
    """Fill `histogram.row_order` for at most `SMALL_NODE_ROWS` rows.

    Each row's rank is the number of rows that sort before it, so no branch depends on a bin.
    """
    bins = load_vector(histogram.row_bins, 0, SMALL_NODE_ROWS)
    all_rows_mask = (1 << n_rows) - 1
    for index in range(n_rows):
        bin = load_unchecked(histogram.row_bins, index)
        earlier_rows_mask = (1 << index) - 1
        predecessors = (pack_mask_bits(bins < bin) & all_rows_mask) | (pack_mask_bits(bins == bin) & earlier_rows_mask)
        store_unchecked(histogram.row_order, count_set_bits(predecessors), index)


@inline
def _accumulate_small_node(
    histogram: FeatureHistogram, statistics: NodeStatistics, entry_bins: Ints, n_rows: int
) -> int:
    """Sum the packed pairs in order of bin, without accumulators. Return the number of occupied bins."""
    sort_small_node(histogram, n_rows)
    running_sum = broadcast_scalar(0, 2)
    entry = -1
    previous_bin = np.int64(-1)
    for rank in range(n_rows):
        index = load_unchecked(histogram.row_order, rank)
        bin = np.int64(load_unchecked(histogram.row_bins, index))
        running_sum += load_vector(statistics.packed_pairs, 2 * index, 2)
        entry += bin != previous_bin
        previous_bin = bin
        _store_packed_pair(histogram.prefix_sums, entry, running_sum, statistics.count_bits)
        store_unchecked(entry_bins, entry, bin)
    return entry + 1


@inline
def _accumulate_occupied_bins(
    histogram: FeatureHistogram, statistics: NodeStatistics, entry_bins: Ints, n_rows: int
) -> int:
    """Sum the packed pairs, with an entry for each occupied bin. Return the number of those bins."""
    accumulators = histogram.accumulators
    packed_pairs = statistics.packed_pairs
    count_bits = statistics.count_bits
    for index in range(n_rows):
        bin = np.int64(load_unchecked(histogram.row_bins, index))
        bin_sum = load_vector(accumulators, 2 * bin, 2) + load_vector(packed_pairs, 2 * index, 2)
        store_vector(accumulators, 2 * bin, bin_sum)
        store_unchecked(histogram.is_occupied, bin, 1)
    occupied_count = _collect_occupied_bins(histogram, entry_bins)
    running_sum = broadcast_scalar(0, 2)
    for entry in range(occupied_count):
        running_sum += load_vector(accumulators, 2 * load_unchecked(entry_bins, entry), 2)
        store_vector(accumulators, 2 * load_unchecked(entry_bins, entry), broadcast_scalar(0, 2))
        _store_packed_pair(histogram.prefix_sums, entry, running_sum, count_bits)
    return occupied_count


@inline
def _store_packed_pair(prefix_sums: Ints, entry: int, pair: Vector, count_bits: int) -> None:
    """Unpack `pair` into the count, weight and weighted target channels of `entry`."""
    store_unchecked(prefix_sums, COUNT * CHANNEL_STRIDE + entry, extract_lane(pair, 0) & ((1 << count_bits) - 1))
    store_unchecked(prefix_sums, HESSIAN * CHANNEL_STRIDE + entry, extract_lane(pair, 0) >> count_bits)
    store_unchecked(prefix_sums, NEG_GRADIENT * CHANNEL_STRIDE + entry, extract_lane(pair, 1))


@inline
def _accumulate_unpacked(
    histogram: FeatureHistogram, statistics: NodeStatistics, search: SplitSearchState, n_rows: int, n_bins: int
) -> int:
    """Sum any number of channels, with one accumulator per channel and bin. Return the number of occupied bins."""
    accumulators = histogram.accumulators
    row_bins = histogram.row_bins
    weights = statistics.node_weights
    replica_stride = _select_replica_stride(n_rows, n_bins, search.channel_count)
    for index in range(n_rows):
        store_unchecked(histogram.is_occupied, row_bins[index], 1)
        offset = row_bins[index] + (index & (_REPLICA_COUNT - 1)) * replica_stride
        count_offset = BIN_CAPACITY * COUNT + offset
        weight_offset = BIN_CAPACITY * HESSIAN + offset
        store_unchecked(accumulators, count_offset, load_unchecked(accumulators, count_offset) + 1)
        store_unchecked(accumulators, weight_offset, load_unchecked(accumulators, weight_offset) + weights[index])
    for target in range(len(statistics.weighted_targets)):
        weighted_targets = statistics.weighted_targets[target]
        channels = statistics.target_channels[target]
        for index in range(n_rows):
            offset = BIN_CAPACITY * channels[index] + row_bins[index] + (index & (_REPLICA_COUNT - 1)) * replica_stride
            store_unchecked(accumulators, offset, load_unchecked(accumulators, offset) + weighted_targets[index])

    occupied_count = _collect_occupied_bins(histogram, search.entry_bins)
    for channel in range(search.channel_count):
        _merge_replicas(accumulators, BIN_CAPACITY * channel, n_bins, replica_stride)
        running_sum = 0
        for entry in range(occupied_count):
            offset = BIN_CAPACITY * channel + load_unchecked(search.entry_bins, entry)
            running_sum += load_unchecked(accumulators, offset)
            store_unchecked(accumulators, offset, 0)
            store_unchecked(histogram.prefix_sums, channel * CHANNEL_STRIDE + entry, running_sum)
    return occupied_count


@inline
def _collect_occupied_bins(histogram: FeatureHistogram, entry_bins: Ints) -> int:
    """Write the occupied bins to `entry_bins` in ascending order, clear `is_occupied`, and return their number."""
    occupied_count = 0
    for start in range(0, BIN_CAPACITY, 64):
        bits = pack_mask_bits(load_vector(histogram.is_occupied, start, 64) != 0)
        store_vector(histogram.is_occupied, start, broadcast_scalar(np.uint8(0), 64))
        while bits:
            store_unchecked(entry_bins, occupied_count, start + count_trailing_zeros(bits))
            occupied_count += 1
            bits &= bits - 1
    return occupied_count
