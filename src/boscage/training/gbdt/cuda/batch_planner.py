"""The host's part of growing a tree on the device: run the driver, and describe each batch in the tables of `layout`.

These kernels are compiled for the CPU.
"""

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.simd import bitcast_to_int64
from boscage.jit.structs import Bools, Ints, Ints2D, Struct
from boscage.numerics.fixed_point import COUNT
from boscage.training.bin_mapper import BinMapper
from boscage.training.gbdt.column_sampler import (
    ColumnSampler,
    apply_interaction_constraints,
    has_node_masks,
    passes_bernoulli_draw,
    sample_level_features,
    sample_node_features,
    sample_tree_features,
)
from boscage.training.gbdt.cuda.layout import (
    BUILD_METHOD,
    CATEGORY_GAIN_COST,
    CATEGORY_SMOOTHING,
    COUNT_BITS,
    ENTRY_COUNT,
    FEATURE_MASK,
    FROM_ROWS,
    HESSIAN_PER_THRESHOLD,
    HISTOGRAM_TILE_ROWS,
    IS_CONSTRAINED,
    L1,
    L2,
    LEFT_ROW_COUNT,
    LOWER_BOUND,
    MIN_LEAF_ROWS,
    NEEDS_SEARCH,
    NODE_SEED,
    PARENT_ROW_COUNT,
    PARENT_ROW_START,
    PARTITION_TILE_ROWS,
    POOL_INDEX,
    RESULT_HISTOGRAM,
    ROW_BUFFER,
    ROW_COUNT,
    ROW_START,
    SPLIT_BINS,
    SPLIT_POSITION,
    SUBTRACTION,
    UPPER_BOUND,
)
from boscage.training.gbdt.driver import BestFirstDriver, initialize_root, needs_split_search, pop_batch, push_splits
from boscage.training.gbdt.histogram_pool import (
    HistogramPool,
    assign_histogram,
    release_all_histograms,
    select_histogram_to_evict,
)
from boscage.training.gbdt.node_table import NONE, ROOT, compute_min_gain, get_threshold_seed
from boscage.training.split_finder import (
    BIN_SET_WORDS,
    FEATURE,
    GAIN_KEY,
    LEFT_BINS,
    NO_FEATURE,
    reset_split,
    update_best_split,
)
from boscage.training.split_gain import TIE_BREAK_MASK
from boscage.training.threshold_scan import CHANNEL_STRIDE, SplitSearchState, find_best_threshold

_MIN_HISTOGRAM_TILE_ROWS = 512  # below this, clearing and flushing shared memory costs more than the rows


class BatchPlanner(Struct):
    driver: BestFirstDriver
    column_sampler: ColumnSampler
    histogram_pool: HistogramPool
    search: SplitSearchState
    bin_mapper: BinMapper
    position_features: Ints
    feature_positions: Ints
    labelled_row_count: int
    target_tile_count: int  # the number of histogram tiles that occupies the device
    has_gain_mismatch: bool = False  # whether the host has failed to reproduce a gain key of the device
    row_starts: Ints  # by node
    entry_nodes: Ints
    feature_mask: Bools  # scratch space
    # Views of page-locked memory.
    header: Ints
    partition_tile_stops: Ints
    histogram_tile_stops: Ints
    entries: Ints2D
    results: Ints2D


@kernel
def plan_root(planner: BatchPlanner, root_sums: Ints, seed: int) -> int:
    """Start a tree, and describe its first batch. Return the number of entries."""
    params = planner.driver.split_params
    header = planner.header
    header[MIN_LEAF_ROWS] = params.min_leaf_rows
    header[IS_CONSTRAINED] = params.has_monotone_constraints or params.l1 > 0
    header[L1] = bitcast_to_int64(params.l1)
    header[L2] = bitcast_to_int64(params.l2)
    header[HESSIAN_PER_THRESHOLD] = bitcast_to_int64(params.hessian_per_threshold)
    header[CATEGORY_SMOOTHING] = bitcast_to_int64(params.category_smoothing)
    header[CATEGORY_GAIN_COST] = bitcast_to_int64(planner.search.category_gain_cost)
    initialize_root(planner.driver, root_sums, seed)
    release_all_histograms(planner.histogram_pool)
    sample_tree_features(planner.column_sampler, seed)
    planner.row_starts[ROOT] = 0
    planner.entry_nodes[0], planner.entry_nodes[1] = ROOT, NONE
    return _describe_batch(planner, 2)


@kernel
def plan_next_batch(planner: BatchPlanner) -> int:
    """Record the splits in `results`, and describe the next batch. Return its entry count, or 0 if the tree is done."""
    driver = planner.driver
    nodes = driver.nodes
    entry_count = planner.header[ENTRY_COUNT]
    for index in range(entry_count):
        if planner.entry_nodes[index] != NONE:
            _record_split(planner, planner.entry_nodes[index], planner.results[index])
    if push_splits(driver, max(ROOT, nodes.size - entry_count)):
        return 0
    pop_batch(driver, len(planner.entry_nodes) // 2)
    for pair in range(nodes.pending_count):
        parent = nodes.pending_nodes[pair]
        left = nodes.left[parent]
        planner.row_starts[left] = planner.row_starts[parent]
        planner.row_starts[left + 1] = planner.row_starts[parent] + nodes.sums[left, COUNT]
        is_left_larger = nodes.sums[left, COUNT] > nodes.sums[left + 1, COUNT]
        planner.entry_nodes[2 * pair] = left + is_left_larger
        planner.entry_nodes[2 * pair + 1] = left + 1 - is_left_larger
    return _describe_batch(planner, 2 * nodes.pending_count)


@inline
def _record_split(planner: BatchPlanner, node: int, result: Ints) -> None:
    """Find the best split of `node` on the feature that the device selected."""
    nodes = planner.driver.nodes
    split = nodes.splits[node]
    device_key = result[0]
    reset_split(split, compute_min_gain(nodes, node))
    if device_key > split[GAIN_KEY]:
        feature = TIE_BREAK_MASK - (device_key & TIE_BREAK_MASK)
        search = planner.search
        search.lower_bound, search.upper_bound = nodes.lower_bound[node], nodes.upper_bound[node]
        search.seed = get_threshold_seed(nodes.seed[node], feature)
        search.entry_count = planner.bin_mapper.bin_counts[feature]
        search.stride = CHANNEL_STRIDE
        prefix_sums = result[RESULT_HISTOGRAM:]
        update_best_split(split, search, planner.bin_mapper, feature, prefix_sums, feature, find_best_threshold, search)
        planner.has_gain_mismatch |= split[GAIN_KEY] != device_key
    if split[FEATURE] == NO_FEATURE:
        assign_histogram(planner.histogram_pool, planner.histogram_pool.node_to_pool_index[node], NONE)


@kernel
def _describe_batch(planner: BatchPlanner, entry_count: int) -> int:
    entries = planner.entries
    partition_tiles = built_rows = 0
    for index in range(entry_count):
        _describe_node(planner, planner.entry_nodes[index], entries[index])
        if index & 1:
            _describe_partition(planner, planner.entry_nodes[index - 1], entries[index - 1])
            _assign_histograms(planner, index - 1)
            partition_tiles += (entries[index - 1, PARENT_ROW_COUNT] + PARTITION_TILE_ROWS - 1) // PARTITION_TILE_ROWS
            planner.partition_tile_stops[index >> 1] = partition_tiles
    for index in range(entry_count):
        built_rows += entries[index, ROW_COUNT] if entries[index, BUILD_METHOD] == FROM_ROWS else 0
    # A tile must end before the row counter in the low bits of the hessian can overflow.
    tile_rows = max(built_rows // planner.target_tile_count + 1, _MIN_HISTOGRAM_TILE_ROWS)
    tile_rows = min(tile_rows, (1 << planner.header[COUNT_BITS]) - 1)
    histogram_tiles = 0
    for index in range(entry_count):
        if entries[index, BUILD_METHOD] == FROM_ROWS:
            histogram_tiles += (entries[index, ROW_COUNT] + tile_rows - 1) // tile_rows
        planner.histogram_tile_stops[index] = histogram_tiles
    planner.header[HISTOGRAM_TILE_ROWS] = tile_rows
    planner.header[ENTRY_COUNT] = entry_count
    return entry_count


@inline
def _describe_node(planner: BatchPlanner, node: int, entry: Ints) -> None:
    for word in range(len(entry)):
        entry[word] = 0
    if node == NONE:
        return
    nodes = planner.driver.nodes
    nodes.splits[node, FEATURE] = NO_FEATURE
    planner.histogram_pool.node_to_pool_index[node] = NONE
    entry[ROW_BUFFER] = nodes.depth[node] & 1
    entry[ROW_START], entry[ROW_COUNT] = planner.row_starts[node], nodes.sums[node, COUNT]
    entry[NEEDS_SEARCH] = needs_split_search(planner.driver, node)
    if not entry[NEEDS_SEARCH]:
        return
    entry[NODE_SEED] = nodes.seed[node]
    entry[LOWER_BOUND] = bitcast_to_int64(nodes.lower_bound[node])
    entry[UPPER_BOUND] = bitcast_to_int64(nodes.upper_bound[node])
    sampler = planner.column_sampler
    mask = sampler.tree_mask
    if has_node_masks(sampler):
        mask = planner.feature_mask
        sample_level_features(sampler, nodes.seed[ROOT], nodes.depth[node], mask)
        if sampler.has_interaction_constraints and node != ROOT:
            apply_interaction_constraints(sampler, nodes, node, mask)
        sample_node_features(sampler, nodes.seed[node], mask)
    for position in range(len(planner.position_features)):
        feature = planner.position_features[position]
        is_allowed = mask[feature] and passes_bernoulli_draw(sampler, nodes.seed[node], feature)
        entry[FEATURE_MASK + (position >> 6)] |= np.int64(is_allowed) << (position & 63)


@inline
def _describe_partition(planner: BatchPlanner, node: int, entry: Ints) -> None:
    nodes = planner.driver.nodes
    if node == ROOT:
        entry[PARENT_ROW_COUNT] = planner.labelled_row_count
        entry[LEFT_ROW_COUNT] = nodes.sums[ROOT, COUNT]
        entry[SPLIT_POSITION] = NONE
        return
    parent = nodes.parent[node]
    entry[PARENT_ROW_START], entry[PARENT_ROW_COUNT] = planner.row_starts[parent], nodes.sums[parent, COUNT]
    entry[LEFT_ROW_COUNT] = nodes.sums[nodes.left[parent], COUNT]
    entry[SPLIT_POSITION] = planner.feature_positions[nodes.splits[parent, FEATURE]]
    for word in range(BIN_SET_WORDS):
        entry[SPLIT_BINS + word] = nodes.splits[parent, LEFT_BINS + word]


@inline
def _assign_histograms(planner: BatchPlanner, first_index: int) -> None:
    """Choose the build methods and pool histograms of two siblings. The larger inherits its parent's histogram."""
    pool = planner.histogram_pool
    nodes = planner.driver.nodes
    larger_node = planner.entry_nodes[first_index + 1]
    larger_entry = planner.entries[first_index + 1]
    if larger_node != NONE:
        parent_index = pool.node_to_pool_index[nodes.parent[larger_node]]
        assign_histogram(pool, parent_index, larger_node if larger_entry[NEEDS_SEARCH] else NONE)
        if larger_entry[NEEDS_SEARCH] and parent_index != NONE:
            larger_entry[BUILD_METHOD], larger_entry[POOL_INDEX] = SUBTRACTION, parent_index
    is_subtracted = larger_entry[BUILD_METHOD] == SUBTRACTION
    for index in range(first_index, first_index + (1 if is_subtracted else 2)):
        entry = planner.entries[index]
        if entry[NEEDS_SEARCH] or is_subtracted:
            entry[BUILD_METHOD], entry[POOL_INDEX] = FROM_ROWS, select_histogram_to_evict(pool, nodes)
            assign_histogram(pool, entry[POOL_INDEX], planner.entry_nodes[index])
