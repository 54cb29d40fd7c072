"""Growing one tree on the CPU: the driver's loop, compiled together with the work on rows, and its buffers."""

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import disable_unrolling
from boscage.jit.structs import Floats, Ints2D, Struct, allocate_aligned_zeros
from boscage.numerics.fixed_point import COUNT
from boscage.numerics.rng import derive_seed
from boscage.parallel.collective import is_distributed
from boscage.parallel.thread_pool import ThreadPool, run_tasks
from boscage.training.bin_mapper import MAX_BINS
from boscage.training.gbdt.column_sampler import ColumnSampler, sample_tree_features
from boscage.training.gbdt.cpu.feature_groups import GROUPS_PER_BAND, FeatureGroups
from boscage.training.gbdt.cpu.histogram_builder import CACHE_LINE_WORDS, create_histogram_builder
from boscage.training.gbdt.cpu.node_batch import (
    ROWS_PER_WORK_ITEM,
    NodeBatch,
    add_node_to_batch,
    build_histograms,
    constrain_interactions,
    find_best_splits,
)
from boscage.training.gbdt.cpu.row_partition import RowPartition, create_row_partition, initialize_root_rows
from boscage.training.gbdt.cpu.split_evaluator import search_feature_group, search_sparse_group
from boscage.training.gbdt.driver import BestFirstDriver, initialize_root, needs_split_search, pop_batch, push_splits
from boscage.training.gbdt.histogram_pool import create_histogram_pool, release_all_histograms
from boscage.training.gbdt.node_table import ROOT
from boscage.training.split_finder import LEFT_SUMS, create_split_search_state
from boscage.utils.offsets import round_up

_WORK_PER_STEP = 2**27  # histogram updates and bins scanned before returning to Python, which handles Ctrl-C
_MIN_ROW_PARALLEL_ROWS = 4096
_MAX_POOL_BYTES = 2**28  # a node without a pool histogram is only slower
_MAX_POOL_SIZE = 1024
_CPU_CACHE_BYTES = 2**24  # a larger histogram costs three times as much per word to keep
_SPARSE_ENTRY_COST = 6  # of accumulating a sparse entry, relative to a dense value
_MAX_BATCH_ENTRIES = 64
_MAX_DISTRIBUTED_BATCH_ENTRIES = 512


class TreeGrower(Struct):
    pool: ThreadPool
    driver: BestFirstDriver
    partition: RowPartition
    batch: NodeBatch
    root_task: int  # the address of `initialize_root_rows`
    root_sums: Ints2D  # by output and channel
    category_gain_costs: Floats  # by output, see `SplitSearchState`; empty if there is no such penalty
    is_distributed: bool
    seed: int = 0  # of the iteration
    is_growing: bool = False

    def grow_tree(self, output: int) -> None:
        """Grow the tree of `output` on the sampled rows, into `driver.nodes`."""
        self.partition.output = output
        self.pool.run(run_grower_step, self, 1)
        while self.is_growing:
            if self.is_distributed:
                self.batch.allreduce_histograms()
            self.pool.run(run_grower_step, self, 1)


@task
def run_grower_step(grower: TreeGrower, index: int, thread: int) -> None:
    """Start or continue a tree. Unless it is complete, return between `build_histograms` and `find_best_splits`."""
    driver = grower.driver
    batch = grower.batch
    work = 0
    if not grower.is_growing:
        _start_tree(grower)
    while True:
        if batch.size:
            first_new_node = driver.nodes.size - batch.size
            find_best_splits(batch)
            if push_splits(driver, first_new_node):
                grower.is_growing = False
                return
        work += _fill_batch(grower)
        build_histograms(batch)
        if grower.is_distributed or work >= _WORK_PER_STEP:
            return


@inline
def _start_tree(grower: TreeGrower) -> None:
    partition = grower.partition
    seed = derive_seed(grower.seed, partition.output)
    run_tasks(grower.pool, grower.root_task, partition, len(partition.node_ranges))
    initialize_root(grower.driver, grower.root_sums[partition.output], seed)
    if len(grower.category_gain_costs):
        for thread in range(grower.pool.thread_count):
            disable_unrolling()
            grower.batch.search_states[thread].category_gain_cost = grower.category_gain_costs[partition.output]
    release_all_histograms(grower.batch.histogram_pool)
    sample_tree_features(grower.batch.column_sampler, seed)
    grower.is_growing = True


@inline
def _fill_batch(grower: TreeGrower) -> int:
    """Fill the batch with the root, or with the children of the driver's next nodes. Return its estimated work."""
    driver = grower.driver
    nodes = driver.nodes
    batch = grower.batch
    first_new_node = ROOT
    if nodes.committed_count:
        first_new_node = nodes.size
        benefits_from_speculation = grower.is_distributed or grower.pool.active_thread_count > 1
        pop_batch(driver, len(batch.entry_nodes) // 2 if benefits_from_speculation else 1)
        run_tasks(grower.pool, grower.partition.partition_task, grower.partition, len(grower.partition.node_ranges))
    feature_count = len(batch.groups.dense_features) + len(batch.groups.sparse_index.features)
    work = 0
    for index in range(first_new_node, nodes.size):
        node = index
        if index != ROOT:  # swap the siblings if the left one is larger
            left = nodes.left[nodes.parent[index]]
            sibling = 2 * left + 1 - index
            node = sibling if nodes.sums[left, COUNT] > nodes.sums[left + 1, COUNT] else index
        add_node_to_batch(batch, node, needs_split_search(driver, node))
        work += (nodes.sums[node, COUNT] + MAX_BINS) * feature_count
    return work


def create_tree_grower(
    driver: BestFirstDriver, groups: FeatureGroups, column_sampler: ColumnSampler, pool: ThreadPool
) -> TreeGrower:
    """Allocate a grower. The caller connects its gradients, root sums, sample, weights and scores."""
    partition = create_row_partition(groups.bins, driver.nodes, pool.thread_count)
    return TreeGrower(
        pool=pool,
        driver=driver,
        partition=partition,
        batch=_create_node_batch(driver, partition, groups, column_sampler, pool),
        root_task=initialize_root_rows.address,
        root_sums=np.empty((0, 0), np.int64),
        category_gain_costs=np.empty(0),
        is_distributed=is_distributed(),
    )


def _create_node_batch(
    driver: BestFirstDriver,
    partition: RowPartition,
    groups: FeatureGroups,
    column_sampler: ColumnSampler,
    pool: ThreadPool,
) -> NodeBatch:
    n_rows = groups.bins.n_rows
    thread_count = pool.thread_count
    sparse_group_count = groups.group_count - groups.dense_group_count
    histogram_words = round_up(int(groups.histogram_offsets[-1]) + 4, CACHE_LINE_WORDS)
    affordable_histograms = _MAX_POOL_BYTES // (8 * histogram_words)
    if is_distributed():  # every entry needs a pool histogram
        pool_size = max(2, min(2 * driver.max_leaves, affordable_histograms))
        capacity = min(pool_size // 2 * 2, _MAX_DISTRIBUTED_BATCH_ENTRIES)
        min_row_parallel_rows = min_cached_rows = 0
    else:
        # Once a tree has half its leaves, it has more than it can still split, and the worst need no histogram.
        pool_size = min(driver.max_leaves // 2 + 3, _MAX_POOL_SIZE, affordable_histograms)
        capacity = _MAX_BATCH_ENTRIES
        min_row_parallel_rows = _MIN_ROW_PARALLEL_ROWS
        min_cached_rows = _estimate_min_cached_rows(groups, column_sampler, histogram_words)
        if n_rows < min(min_cached_rows, min_row_parallel_rows):
            pool_size = 0
    max_group_words = int((groups.histogram_offsets[1:] - groups.histogram_offsets[:-1]).max(initial=0))
    scratch_words = round_up(max_group_words + 4, CACHE_LINE_WORDS)
    pool_words = pool_size * histogram_words
    histograms = allocate_aligned_zeros(pool_words + thread_count * scratch_words, np.int64)
    max_row_ranges = min(capacity, pool_size) * thread_count + n_rows // ROWS_PER_WORK_ITEM
    max_work_items = max_row_ranges * (groups.dense_group_count // GROUPS_PER_BAND + 1 + sparse_group_count)
    candidates_per_entry = max(min(thread_count, groups.group_count), 1)
    split_words = round_up(LEFT_SUMS + groups.channel_count, CACHE_LINE_WORDS)
    return NodeBatch(
        thread_pool=pool,
        nodes=driver.nodes,
        groups=groups,
        column_sampler=column_sampler,
        builder=create_histogram_builder(partition, groups, histograms, max_work_items + thread_count, thread_count),
        histogram_pool=create_histogram_pool(pool_size, len(driver.nodes.parent)),
        pool_histograms=histograms[:pool_words].reshape(pool_size, histogram_words),
        search_states=[
            create_split_search_state(driver.split_params, groups.channel_count, groups.bins.bin_mapper)
            for _ in range(thread_count)
        ],
        search_task=search_feature_group.address,
        sparse_search_task=search_sparse_group.address if sparse_group_count else 0,
        interaction_task=constrain_interactions.address if column_sampler.has_interaction_constraints else 0,
        min_row_parallel_rows=min_row_parallel_rows,
        min_cached_rows=min_cached_rows,
        group_scratch_words=scratch_words,
        entry_nodes=np.empty(capacity, np.int64),
        build_method=np.empty(capacity, np.int64),
        needs_search=np.empty(capacity, np.int64),
        feature_masks=np.empty((capacity, len(column_sampler.is_non_constant)), bool),
        candidates_per_entry=candidates_per_entry,
        split_candidates=allocate_aligned_zeros((capacity * candidates_per_entry, split_words), np.int64),
        send_buffer=np.empty((capacity if is_distributed() else 0, histogram_words), np.int64),
    )


def _estimate_min_cached_rows(groups: FeatureGroups, column_sampler: ColumnSampler, histogram_words: int) -> int:
    """Return the row count from which keeping a histogram for subtraction costs less than building another."""
    dense_cost = len(groups.dense_features) * column_sampler.usable_fraction**2
    sparse_cost = _SPARSE_ENTRY_COST * len(groups.sparse_index.row_accumulators) / max(groups.bins.n_rows, 1)
    word_cost = 1 if 8 * histogram_words < _CPU_CACHE_BYTES else 3
    return int(histogram_words * word_cost / max(dense_cost + sparse_cost, 0.01))
