"""Device kernels that find each node's best feature, with one thread for each threshold.

They compute only the largest gain key, which names its feature. The host then runs `split_finder` on that one feature's
histogram, so the rules for ties, empty bins and unseen categories exist once. The orderings and their thresholds must
be those of `split_finder.update_best_split`; the host verifies that by comparing the keys.
"""

import numpy as np
from numba import cuda

from boscage.jit.simd import bitcast_to_float64
from boscage.jit.structs import Ints, Ints2D
from boscage.numerics.algorithms import find_lower_bound
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT
from boscage.training.gbdt.cuda.compiler import device_function, device_kernel
from boscage.training.gbdt.cuda.layout import (
    BEST_GAIN_KEY,
    BIN_COUNT,
    BUILD_METHOD,
    CATEGORY_GAIN_COST,
    CATEGORY_SMOOTHING,
    ENTRY_COUNT,
    FEATURE_INDEX,
    FEATURE_MASK,
    FROM_ROWS,
    HESSIAN_PER_THRESHOLD,
    HISTOGRAM_OFFSET,
    IS_CATEGORICAL,
    IS_CONSTRAINED,
    L1,
    L2,
    LOWER_BOUND,
    MAX_BLOCK_THREADS,
    MAX_CHANNELS,
    MIN_LEAF_ROWS,
    MONOTONE_CONSTRAINT,
    NEEDS_SEARCH,
    NODE_SEED,
    POOL_INDEX,
    RESULT_HISTOGRAM,
    SUBTRACTION,
    UPPER_BOUND,
)
from boscage.training.gbdt.cuda.reduction import update_block_maximum
from boscage.training.gbdt.node_table import get_threshold_seed
from boscage.training.split_finder import INFREQUENT_CATEGORIES, PADDING_KEY, compute_category_key, has_bin
from boscage.training.split_gain import (
    TIE_BREAK_MASK,
    compute_constrained_gain,
    compute_leaf_gain,
    compute_leaf_value,
    compute_squared_deviation,
    compute_threshold_score,
    convert_score_to_gain,
    pack_gain_key,
    unpack_gain,
)
from boscage.training.threshold_scan import CHANNEL_STRIDE, count_thresholds, draw_threshold

_SCAN_CHUNK = 17  # bins that one thread sums; odd, so that the threads use different shared memory banks


@device_function
def _get_bin_sum(prefix_sums: Ints2D, channel: int, bin: int) -> int:
    return prefix_sums[channel, bin] - (prefix_sums[channel, bin - 1] if bin else 0)


@device_function
def _compute_prefix_sums(histogram: Ints2D, offset: int, bin_count: int, scratch: Ints2D, out: Ints2D) -> None:
    """Make one feature's columns of `histogram` cumulative, and copy them to `out`."""
    channel_count = len(histogram)
    chunk_count = (bin_count + _SCAN_CHUNK - 1) // _SCAN_CHUNK
    for bin in range(cuda.threadIdx.x, bin_count, cuda.blockDim.x):
        for channel in range(channel_count):
            scratch[channel, bin] = histogram[channel, offset + bin]
    cuda.syncthreads()
    for work in range(cuda.threadIdx.x, channel_count * chunk_count, cuda.blockDim.x):
        sums = scratch[work // chunk_count]
        start = work % chunk_count * _SCAN_CHUNK
        for bin in range(start + 1, min(start + _SCAN_CHUNK, bin_count)):
            sums[bin] += sums[bin - 1]
    cuda.syncthreads()
    for bin in range(cuda.threadIdx.x, bin_count, cuda.blockDim.x):
        for channel in range(channel_count):
            total = scratch[channel, bin]
            for chunk_end in range(_SCAN_CHUNK - 1, bin, _SCAN_CHUNK):
                total += scratch[channel, chunk_end]
            out[channel, bin] = histogram[channel, offset + bin] = total


@device_function
def _compute_threshold_gain(
    header: Ints, entry: Ints, sums: Ints2D, last: int, threshold: int, is_missing_left: bool, direction: int, l2: float
) -> tuple[float, bool]:
    """Return one threshold's gain as `threshold_scan` rounds it, and whether the constraints allow it."""
    parent_l2 = bitcast_to_float64(header[L2])
    hessian = float(sums[HESSIAN, last])
    missing_hessian = _get_bin_sum(sums, HESSIAN, last) if is_missing_left else 0
    if header[IS_CONSTRAINED]:
        l1 = bitcast_to_float64(header[L1])
        lower_bound, upper_bound = bitcast_to_float64(entry[LOWER_BOUND]), bitcast_to_float64(entry[UPPER_BOUND])
        gradient = float(sums[NEG_GRADIENT, last])
        missing_gradient = _get_bin_sum(sums, NEG_GRADIENT, last) if is_missing_left else 0
        left_gradient = float(sums[NEG_GRADIENT, threshold] + missing_gradient)
        left_hessian = float(sums[HESSIAN, threshold] + missing_hessian)
        parent_value = compute_leaf_value(gradient, hessian, l1, parent_l2, lower_bound, upper_bound)
        child_gains, is_allowed = compute_constrained_gain(
            left_gradient, left_hessian, gradient, hessian, l1, l2, (lower_bound, upper_bound), direction
        )
        gain = child_gains - compute_leaf_gain(parent_value, gradient, hessian, l1, parent_l2)
        return unpack_gain(pack_gain_key(gain, 0)), is_allowed

    total_hessian = hessian + 2 * l2
    left_hessian = float(sums[HESSIAN, threshold]) + (missing_hessian + l2)
    squared_deviation = squared_gradient = 0.0
    for channel in range(NEG_GRADIENT, len(sums)):
        gradient = float(sums[channel, last])
        missing_gradient = _get_bin_sum(sums, channel, last) if is_missing_left else 0
        if len(sums) == NEG_GRADIENT + 1:  # the CPU's loop for one output converts before it adds
            left_gradient = float(sums[channel, threshold]) + float(missing_gradient)
        else:
            left_gradient = float(sums[channel, threshold] + missing_gradient)
        squared_deviation += compute_squared_deviation(left_gradient, left_hessian, gradient, total_hessian)
        squared_gradient += gradient * gradient
    score = unpack_gain(pack_gain_key(compute_threshold_score(squared_deviation, left_hessian, total_hessian), 0))
    return convert_score_to_gain(score, squared_gradient, total_hessian, hessian + parent_l2), True


@device_function
def _scan_ordering(
    header: Ints, entry: Ints, feature: Ints, sums: Ints2D, length: int, is_missing_left: bool, direction: int
) -> int:
    """Return the largest gain key among this thread's thresholds of the cumulative `sums[:, :length]`, or 0."""
    l2 = bitcast_to_float64(header[L2])
    gain_cost = 0.0
    if feature[IS_CATEGORICAL]:
        l2 += bitcast_to_float64(header[CATEGORY_SMOOTHING])
        gain_cost = bitcast_to_float64(header[CATEGORY_GAIN_COST]) * (length - 2)
    last = length - 1
    missing_count = _get_bin_sum(sums, COUNT, last) if is_missing_left else 0
    start = find_lower_bound(sums[COUNT], last, header[MIN_LEAF_ROWS] - missing_count)
    stop = find_lower_bound(sums[COUNT], last, sums[COUNT, last] - header[MIN_LEAF_ROWS] - missing_count + 1)
    count = count_thresholds(sums[HESSIAN, last], bitcast_to_float64(header[HESSIAN_PER_THRESHOLD]), stop - start)
    seed = get_threshold_seed(entry[NODE_SEED], feature[FEATURE_INDEX])
    best_key = 0
    for index in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        threshold = start + (draw_threshold(seed, index, count, stop - start) if count < stop - start else index)
        gain, is_allowed = _compute_threshold_gain(header, entry, sums, last, threshold, is_missing_left, direction, l2)
        if is_allowed:
            best_key = max(best_key, pack_gain_key(gain - gain_cost, TIE_BREAK_MASK - feature[FEATURE_INDEX]))
    return best_key


@device_function
def _is_infrequent(header: Ints, sums: Ints2D, bin_count: int, bin: int) -> bool:
    """The last bin holds missing values, and the one before it the categories that have no bin of their own."""
    return bin == bin_count - 2 or (bin < bin_count - 2 and _get_bin_sum(sums, COUNT, bin) < header[MIN_LEAF_ROWS])


@device_function
def _sort_categories(header: Ints, sums: Ints2D, bin_count: int, channel: int, keys: Ints, out: Ints2D) -> int:
    """Write the prefix sums in the order of `split_finder.sort_categories` to `out`, and return their length."""
    smoothing = bitcast_to_float64(header[CATEGORY_SMOOTHING])
    node_value = sums[channel, bin_count - 1] / sums[HESSIAN, bin_count - 1]
    length = infrequent_hessian = infrequent_gradient = 0
    for bin in range(bin_count):
        if _is_infrequent(header, sums, bin_count, bin):
            infrequent_hessian += _get_bin_sum(sums, HESSIAN, bin)
            infrequent_gradient += _get_bin_sum(sums, channel, bin)
        elif _get_bin_sum(sums, COUNT, bin):
            length += 1
    infrequent_key = PADDING_KEY
    if infrequent_hessian:
        length += 1
        value_key = compute_category_key(infrequent_gradient, infrequent_hessian, node_value, smoothing)
        infrequent_key = value_key | INFREQUENT_CATEGORIES

    cuda.syncthreads()  # the previous ordering may still be in use
    for bin in range(cuda.threadIdx.x, bin_count, cuda.blockDim.x):
        keys[bin] = PADDING_KEY
        if _is_infrequent(header, sums, bin_count, bin):
            keys[bin] = infrequent_key
        elif _get_bin_sum(sums, COUNT, bin):
            gradient, hessian = _get_bin_sum(sums, channel, bin), _get_bin_sum(sums, HESSIAN, bin)
            keys[bin] = compute_category_key(gradient, hessian, node_value, smoothing) | bin
    cuda.syncthreads()
    # A bin's prefix sum is that of all bins with a key up to its own. One bin stands for all infrequent ones.
    for bin in range(cuda.threadIdx.x, bin_count, cuda.blockDim.x):
        key = keys[bin]
        if key == PADDING_KEY or (key == infrequent_key and bin != bin_count - 2):
            continue
        rank = 1 if infrequent_key < key else 0
        for other in range(bin_count):
            rank += 1 if keys[other] < key and keys[other] != infrequent_key else 0
        for summed_channel in range(len(sums)):
            total = 0
            for other in range(bin_count):
                total += _get_bin_sum(sums, summed_channel, other) if keys[other] <= key else 0
            out[summed_channel, rank] = total
    cuda.syncthreads()
    return length


@device_function
def _search_feature(header: Ints, entry: Ints, feature: Ints, sums: Ints2D, scratch: Ints2D, keys: Ints) -> int:
    """Return the largest gain key among this thread's thresholds in all orderings of one feature."""
    bin_count = feature[BIN_COUNT]
    direction = feature[MONOTONE_CONSTRAINT]
    is_categorical = feature[IS_CATEGORICAL]
    ordering_count = 2 + abs(direction) if _get_bin_sum(sums, COUNT, bin_count - 1) else 1
    best_key = 0
    for ordering in range(len(sums) - NEG_GRADIENT if is_categorical else ordering_count):
        ordered_sums, length = sums, bin_count
        if is_categorical:
            ordered_sums = scratch
            length = _sort_categories(header, sums, bin_count, NEG_GRADIENT + ordering, keys, scratch)
        elif ordering == 2:  # the missing values alone
            for index in range(cuda.threadIdx.x, 2 * len(sums), cuda.blockDim.x):
                scratch[index >> 1, index & 1] = sums[index >> 1, bin_count - 2 + (index & 1)]
            cuda.syncthreads()
            ordered_sums, length, direction = scratch, 2, 0
        if length >= 2:
            is_missing_left = ordering == 1 and not is_categorical
            key = _scan_ordering(header, entry, feature, ordered_sums, length, is_missing_left, direction)
            best_key = max(best_key, key)
    return best_key


@device_kernel
def evaluate_splits(header: Ints, entries: Ints2D, features: Ints2D, histograms: Ints) -> None:
    """Complete the histograms of two siblings for one feature, and raise each one's `BEST_GAIN_KEY`."""
    sum_storage = cuda.shared.array((MAX_CHANNELS, CHANNEL_STRIDE), np.int64)
    scratch_storage = cuda.shared.array((MAX_CHANNELS, CHANNEL_STRIDE), np.int64)
    keys = cuda.shared.array(CHANNEL_STRIDE, np.int64)
    reduction_scratch = cuda.shared.array(MAX_BLOCK_THREADS, np.int64)
    channel_count = histograms.shape[1]
    sums, scratch = sum_storage[:channel_count], scratch_storage[:channel_count]
    for work in range(cuda.blockIdx.x, (header[ENTRY_COUNT] >> 1) * len(features), cuda.gridDim.x):
        position = work % len(features)
        feature = features[position]
        offset = feature[HISTOGRAM_OFFSET]
        for side in range(2):
            entry = entries[2 * (work // len(features)) + side]
            cuda.syncthreads()
            if entry[BUILD_METHOD] == FROM_ROWS:
                _compute_prefix_sums(histograms[entry[POOL_INDEX]], offset, feature[BIN_COUNT], scratch, sums)
            elif entry[BUILD_METHOD] == SUBTRACTION:  # the pool has the parent's sums, and `sums` the sibling's
                histogram = histograms[entry[POOL_INDEX]]
                for bin in range(cuda.threadIdx.x, feature[BIN_COUNT], cuda.blockDim.x):
                    for channel in range(channel_count):
                        difference = histogram[channel, offset + bin] - sums[channel, bin]
                        sums[channel, bin] = histogram[channel, offset + bin] = difference
            cuda.syncthreads()
            if entry[NEEDS_SEARCH] and has_bin(entry, FEATURE_MASK, position):
                key = _search_feature(header, entry, feature, sums, scratch, keys)
                update_block_maximum(reduction_scratch, key, entry, BEST_GAIN_KEY)


@device_kernel
def export_best_histograms(
    header: Ints, entries: Ints2D, features: Ints2D, feature_positions: Ints, histograms: Ints, results: Ints2D
) -> None:
    for index in range(cuda.blockIdx.x, header[ENTRY_COUNT], cuda.gridDim.x):
        key = entries[index, BEST_GAIN_KEY]
        if cuda.threadIdx.x == 0:
            results[index, 0] = key
        if key:
            feature = features[feature_positions[TIE_BREAK_MASK - (key & TIE_BREAK_MASK)]]
            histogram = histograms[entries[index, POOL_INDEX]]
            for bin in range(cuda.threadIdx.x, feature[BIN_COUNT], cuda.blockDim.x):
                for channel in range(len(histogram)):
                    value = histogram[channel, feature[HISTOGRAM_OFFSET] + bin]
                    results[index, RESULT_HISTOGRAM + channel * CHANNEL_STRIDE + bin] = value
