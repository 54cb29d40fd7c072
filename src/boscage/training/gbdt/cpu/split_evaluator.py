"""The parallel split search of a batch: one task for each pair of siblings and each feature group.

Sparse features can be very many, with few bins each. So one vectorised loop screens their non-default sides (see
`sparse_row_index`) for those that could beat the best split so far, and only those features get a full search.
"""

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import (
    call_function_pointer,
    count_trailing_zeros,
    get_struct_address,
    load_unchecked,
    store_unchecked,
)
from boscage.jit.simd import load_vector, pack_mask_bits, select_max, store_vector
from boscage.jit.structs import Ints
from boscage.numerics.fixed_point import COUNT, HESSIAN, NEG_GRADIENT, convert_to_float64
from boscage.training.gbdt.cpu.node_batch import (
    FEATURE_PARALLEL,
    SUBTRACTION,
    NodeBatch,
    fill_work_item,
    get_candidate_index,
    get_histogram_offset,
    is_feature_allowed,
)
from boscage.training.gbdt.node_table import get_threshold_seed
from boscage.training.split_finder import GAIN_KEY, update_best_split
from boscage.training.split_gain import compute_leaf_gain, compute_leaf_value, unpack_gain
from boscage.training.threshold_scan import CHANNEL_STRIDE, SplitSearchState, find_best_threshold

_SCREENING_MARGIN = 0.95  # screening rounds differently from the full search


@task
def search_feature_group(batch: NodeBatch, index: int, thread: int) -> None:
    """Complete the histograms of two siblings for one feature group, and search them."""
    groups = batch.groups
    builder = batch.builder
    parent_count = (batch.size + 1) // 2
    first_entry = 2 * (index % parent_count)
    group = index // parent_count  # a thread takes consecutive indices, and so stays with the same groups
    group_offset = groups.histogram_offsets[group]
    reserved_item = len(builder.work_items) - 1 - thread
    histogram = builder.histograms
    for entry in range(first_entry, min(first_entry + 2, batch.size)):
        sibling_histogram = histogram
        histogram = builder.histograms[get_histogram_offset(batch, entry, group, thread) :]
        if batch.build_method[entry] == FEATURE_PARALLEL:
            fill_work_item(batch, reserved_item, entry, group, group + 1, thread)
            call_function_pointer(builder.build_task, get_struct_address(builder), reserved_item, thread)
        elif batch.build_method[entry] == SUBTRACTION:
            for word in range(0, groups.histogram_offsets[group + 1] - group_offset, 4):
                store_vector(histogram, word, load_vector(histogram, word, 4) - load_vector(sibling_histogram, word, 4))
        if not batch.needs_search[entry]:
            continue
        if group >= groups.dense_group_count:
            sparse_index = group * batch.size + entry
            call_function_pointer(batch.sparse_search_task, get_struct_address(batch), sparse_index, thread)
            continue
        for position in range(groups.position_offsets[group], groups.position_offsets[group + 1]):
            feature = groups.dense_features[position]
            if is_feature_allowed(batch, entry, feature):
                channels = histogram[groups.feature_offsets[position] - group_offset :]
                candidate = get_candidate_index(batch, entry, group, thread)
                _search_feature(batch, entry, candidate, feature, channels, groups.channel_strides[position], thread)


@inline
def _search_feature(
    batch: NodeBatch, entry: int, candidate: int, feature: int, channels: Ints, stride: int, thread: int
) -> None:
    state = batch.search_states[thread]
    nodes = batch.nodes
    node = batch.entry_nodes[entry]
    mapper = batch.groups.bins.bin_mapper
    state.lower_bound, state.upper_bound = nodes.lower_bound[node], nodes.upper_bound[node]
    state.seed = get_threshold_seed(nodes.seed[node], feature)
    state.entry_count = mapper.bin_counts[feature]
    state.stride = stride
    split = batch.split_candidates[candidate]
    update_best_split(split, state, mapper, feature, channels, feature, find_best_threshold, state)


@task
def search_sparse_group(batch: NodeBatch, index: int, thread: int) -> None:
    """Search one sparse group of one entry. `index` is `group * batch.size + entry`."""
    groups = batch.groups
    sparse = groups.sparse_index
    state = batch.search_states[thread]
    group, entry = index // batch.size, index % batch.size
    sparse_group = group - groups.dense_group_count
    node = batch.entry_nodes[entry]
    node_sums = batch.nodes.sums[node]
    candidate = get_candidate_index(batch, entry, group, thread)
    accumulator_features = sparse.accumulator_features[sparse_group]
    stride = len(accumulator_features)
    side_sums = batch.builder.histograms[get_histogram_offset(batch, entry, group, thread) :]
    state.lower_bound, state.upper_bound = batch.nodes.lower_bound[node], batch.nodes.upper_bound[node]
    channels = groups.gather_buffers[thread]  # unused while the thread searches
    position, stop = sparse.group_offsets[sparse_group], sparse.group_offsets[sparse_group + 1]
    while position < stop:
        if sparse.is_screenable[position]:  # then so are all later features
            best_gain = unpack_gain(batch.split_candidates[candidate, GAIN_KEY])
            first = sparse.first_accumulators[position]
            accumulator = _find_promising_threshold(state, node_sums, side_sums, first, stride, best_gain)
            if accumulator < 0:
                return
            position = accumulator_features[accumulator]
        feature = sparse.features[position]
        if is_feature_allowed(batch, entry, feature):
            # Convert the sums of the non-default sides to cumulative channels, which hold the sums of the left sides.
            default_bin = groups.bins.default_bins[feature]
            top_bin = sparse.top_bins[position]
            for channel in range(len(node_sums)):
                sides = side_sums[channel * stride + sparse.first_accumulators[position] :]
                out = channels[channel * CHANNEL_STRIDE :]
                for bin in range(groups.bins.bin_mapper.bin_counts[feature]):
                    right = (
                        load_unchecked(sides, default_bin + top_bin - 1 - bin) if default_bin <= bin < top_bin else 0
                    )
                    left = load_unchecked(sides, bin) if bin < default_bin else node_sums[channel] - right
                    store_unchecked(out, bin, left)
            _search_feature(batch, entry, candidate, feature, channels, CHANNEL_STRIDE, thread)
        position += 1


@inline
def _find_promising_threshold(
    state: SplitSearchState, node_sums: Ints, side_sums: Ints, first: int, stride: int, min_gain: float
) -> int:
    """Return the next accumulator from `first` whose unconstrained gain (see `threshold_scan`) reaches `min_gain`.

    Return -1 if there is none.
    """
    params = state.split_params
    min_leaf_rows = params.min_leaf_rows
    l2 = params.l2
    hessian = float(node_sums[HESSIAN])
    neg_gradient = float(node_sums[NEG_GRADIENT])
    total_hessian = hessian + 2 * l2  # of both children, with their penalties
    for channel in range(NEG_GRADIENT, len(node_sums)):
        total = float(node_sums[channel])
        value = compute_leaf_value(total, hessian, params.l1, l2, state.lower_bound, state.upper_bound)
        min_gain += compute_leaf_gain(value, total, hessian, params.l1, l2) - total * total / total_hessian
    limit = _SCREENING_MARGIN * min_gain * total_hessian
    for index in range(first, stride - 3, 4):
        has_enough_rows = load_vector(side_sums, COUNT * stride + index, 4) >= min_leaf_rows
        if not pack_mask_bits(has_enough_rows):
            continue
        side_hessian = convert_to_float64(load_vector(side_sums, HESSIAN * stride + index, 4)) + l2
        side_gradient = convert_to_float64(load_vector(side_sums, NEG_GRADIENT * stride + index, 4))
        deviation = side_gradient * total_hessian - side_hessian * neg_gradient
        squared_deviation = deviation * deviation
        for channel in range(NEG_GRADIENT + 1, len(node_sums)):
            side_gradient = convert_to_float64(load_vector(side_sums, channel * stride + index, 4))
            deviation = side_gradient * total_hessian - side_hessian * float(load_unchecked(node_sums, channel))
            squared_deviation += deviation * deviation
        min_squared_deviation = side_hessian * select_max(total_hessian - side_hessian, 1.0) * limit
        passing_lanes = pack_mask_bits(has_enough_rows & (squared_deviation >= min_squared_deviation))
        if passing_lanes:
            return index + count_trailing_zeros(passing_lanes)
    return -1
