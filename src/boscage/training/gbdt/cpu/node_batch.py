"""A batch of new nodes whose histograms and best splits are computed together. This code runs on the calling thread.

A node's histogram is built by one of three methods:

`SUBTRACTION`       for the larger sibling, if its parent's histogram is in the pool: the parent's minus the smaller's.
`ROW_PARALLEL`      for a large node: in advance, by threads that each take a range of its rows.
`FEATURE_PARALLEL`  for a small node: one feature group at a time, by the thread that then searches that group, so that
                    the histogram never leaves its cache.

A distributed fit never uses `FEATURE_PARALLEL`, because histograms must be summed over the workers before the search.
"""

from functools import partial

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import call_function_pointer, disable_unrolling, get_struct_address
from boscage.jit.structs import Bools2D, Ints, Ints2D, Struct
from boscage.numerics.fixed_point import COUNT
from boscage.parallel.collective import allreduce_value
from boscage.parallel.thread_pool import ThreadPool, run_tasks
from boscage.training.gbdt.column_sampler import (
    ColumnSampler,
    apply_interaction_constraints,
    has_node_masks,
    passes_bernoulli_draw,
    sample_level_features,
    sample_node_features,
)
from boscage.training.gbdt.cpu.feature_groups import GROUPS_PER_BAND, FeatureGroups
from boscage.training.gbdt.cpu.histogram_builder import (
    DESTINATION,
    FEATURE_MASK,
    FIRST_GROUP,
    FIRST_ROW,
    MERGE_ITEM,
    MERGE_STATE,
    NODE,
    ROW_COUNT,
    STOP_GROUP,
    HistogramBuilder,
)
from boscage.training.gbdt.cpu.row_partition import count_local_rows
from boscage.training.gbdt.histogram_pool import HistogramPool, assign_histogram, select_histogram_to_evict
from boscage.training.gbdt.node_table import NONE, ROOT, NodeTable, compute_min_gain
from boscage.training.split_finder import FEATURE, GAIN_KEY, NO_FEATURE, reset_split
from boscage.training.threshold_scan import SplitSearchState

NOT_BUILT, FEATURE_PARALLEL, ROW_PARALLEL, SUBTRACTION = range(4)
ROWS_PER_WORK_ITEM = 2**15


class NodeBatch(Struct):
    """Entry 2i of the batch is the smaller of two siblings, and entry 2i + 1 the larger. The root is alone."""

    thread_pool: ThreadPool
    nodes: NodeTable
    groups: FeatureGroups
    column_sampler: ColumnSampler
    builder: HistogramBuilder  # its last work items are reserved, one for each thread
    histogram_pool: HistogramPool
    pool_histograms: Ints2D  # by pool index; a view of `builder.histograms`
    search_states: list[SplitSearchState]  # by thread
    search_task: int  # the address of `split_evaluator.search_feature_group`
    sparse_search_task: int  # of `split_evaluator.search_sparse_group`, or 0
    interaction_task: int  # of `constrain_interactions`, or 0
    min_row_parallel_rows: int
    min_cached_rows: int  # below this, building both children's histograms costs less than keeping the parent's
    group_scratch_words: int
    size: int = 0
    entry_nodes: Ints  # by entry, like the next three
    build_method: Ints
    needs_search: Ints
    feature_masks: Bools2D
    candidates_per_entry: int  # one for each thread, or for each feature group if there are fewer groups
    split_candidates: Ints2D
    send_buffer: Ints2D  # for a distributed fit; allocating it for each round trip would cost more than filling it

    def allreduce_histograms(self) -> None:
        """Sum the row-parallel histograms over all workers. Call between `build_histograms` and `find_best_splits`."""
        pool = self.histogram_pool
        entries = np.flatnonzero(self.build_method[: self.size] == ROW_PARALLEL)
        if len(entries):
            indices = pool.node_to_pool_index[self.entry_nodes[entries]]
            local = self.pool_histograms.take(indices, axis=0, out=self.send_buffer[: len(indices)], mode="clip")
            self.pool_histograms[indices] = allreduce_value(local, partial(np.add, out=local))


@inline
def add_node_to_batch(batch: NodeBatch, node: int, needs_search: bool) -> None:
    """Append `node`, and sample its features. Add siblings consecutively, the smaller first."""
    nodes = batch.nodes
    pool = batch.histogram_pool
    sampler = batch.column_sampler
    entry = batch.size
    batch.size += 1
    batch.entry_nodes[entry] = node
    batch.needs_search[entry] = needs_search
    batch.build_method[entry] = FEATURE_PARALLEL if needs_search else NOT_BUILT
    pool.node_to_pool_index[node] = NONE
    nodes.splits[node, FEATURE] = NO_FEATURE
    if entry & 1:  # the larger sibling inherits the parent's histogram
        parent_index = pool.node_to_pool_index[nodes.parent[node]]
        if needs_search and parent_index != NONE:
            batch.build_method[entry - 1] = FEATURE_PARALLEL
            batch.build_method[entry] = SUBTRACTION
        assign_histogram(pool, parent_index, node if needs_search else NONE)
    if not needs_search:
        return
    min_gain = compute_min_gain(nodes, node)
    for candidate in range(entry * batch.candidates_per_entry, (entry + 1) * batch.candidates_per_entry):
        disable_unrolling()
        reset_split(batch.split_candidates[candidate], min_gain)
    if has_node_masks(sampler):
        sample_level_features(sampler, nodes.seed[ROOT], nodes.depth[node], batch.feature_masks[entry])
        if sampler.has_interaction_constraints and node != ROOT:
            call_function_pointer(batch.interaction_task, get_struct_address(batch), entry, 0)
        sample_node_features(sampler, nodes.seed[node], batch.feature_masks[entry])


@task
def constrain_interactions(batch: NodeBatch, entry: int, thread: int) -> None:
    """A task, so that it is compiled only if there are interaction constraints."""
    apply_interaction_constraints(
        batch.column_sampler, batch.nodes, batch.entry_nodes[entry], batch.feature_masks[entry]
    )


@inline
def is_feature_allowed(batch: NodeBatch, entry: int, feature: int) -> bool:
    sampler = batch.column_sampler
    is_in_mask = batch.feature_masks[entry, feature] if has_node_masks(sampler) else sampler.tree_mask[feature]
    return is_in_mask and passes_bernoulli_draw(sampler, batch.nodes.seed[batch.entry_nodes[entry]], feature)


@inline
def build_histograms(batch: NodeBatch) -> None:
    """Assign pool histograms to the nodes that need one, and build the row-parallel ones.

    `find_best_splits` builds the others.
    """
    groups = batch.groups
    pool = batch.histogram_pool
    thread_count = batch.thread_pool.thread_count
    group_count = len(groups.histogram_offsets) - 1
    dense_count = groups.dense_group_count
    item_count = 0
    for entry in range(batch.size):
        if batch.build_method[entry] != FEATURE_PARALLEL:
            continue
        node = batch.entry_nodes[entry]
        row_count = batch.nodes.sums[node, COUNT]
        is_large = row_count >= batch.min_row_parallel_rows
        if is_large or (row_count >= batch.min_cached_rows and batch.needs_search[entry]):
            assign_histogram(pool, select_histogram_to_evict(pool, batch.nodes), node)
        if not is_large or pool.node_to_pool_index[node] == NONE:
            continue
        batch.build_method[entry] = ROW_PARALLEL
        row_count = count_local_rows(batch.builder.partition, node)
        if not row_count:  # no work item will write it
            for word in range(batch.pool_histograms.shape[1]):
                batch.pool_histograms[pool.node_to_pool_index[node], word] = 0
        range_count = thread_count * (1 + row_count // (thread_count * ROWS_PER_WORK_ITEM))
        if dense_count > 4 * thread_count * GROUPS_PER_BAND:  # the bands alone keep all threads busy
            range_count = 1
        first_item = item_count
        for row_range in range(range_count):
            first_row = row_count * row_range // range_count
            merge_item = first_item
            group = 0
            while group < group_count:
                stop_group = min(group + GROUPS_PER_BAND, dense_count) if group < dense_count else group + 1
                fill_work_item(batch, item_count, entry, group, stop_group, 0)
                item = batch.builder.work_items[item_count]
                item[FIRST_ROW] = first_row
                item[ROW_COUNT] = row_count * (row_range + 1) // range_count - first_row
                item[MERGE_ITEM] = merge_item
                group = stop_group
                merge_item += 1
                item_count += 1
    if item_count:
        run_tasks(batch.thread_pool, batch.builder.build_task, batch.builder, item_count)


@inline
def fill_work_item(batch: NodeBatch, index: int, entry: int, first_group: int, stop_group: int, thread: int) -> None:
    """Set work item `index` to all rows of the entry's node, for some groups of one band or for one sparse group."""
    groups = batch.groups
    node = batch.entry_nodes[entry]
    row_count = batch.nodes.sums[node, COUNT]
    # A histogram that takes part in a subtraction, now or later, must cover features that its own node may not use.
    larger_entry = entry | 1
    is_subtracted = larger_entry < batch.size and batch.build_method[larger_entry] == SUBTRACTION
    needs_all_features = row_count >= batch.min_cached_rows or is_subtracted
    feature_mask = 0
    for group in range(first_group, min(stop_group, groups.dense_group_count)):
        for position in range(groups.position_offsets[group], groups.position_offsets[group + 1]):
            disable_unrolling()
            feature = groups.dense_features[position]
            if needs_all_features:
                is_used = batch.column_sampler.tree_mask[feature]
            else:
                is_used = is_feature_allowed(batch, entry, feature)
            feature_mask |= is_used << (8 * (group - first_group) + position - groups.position_offsets[group])
    item = batch.builder.work_items[index]
    item[NODE] = node
    item[FIRST_ROW], item[ROW_COUNT] = 0, row_count
    item[FIRST_GROUP], item[STOP_GROUP] = first_group, stop_group
    item[FEATURE_MASK] = feature_mask
    item[DESTINATION] = get_histogram_offset(batch, entry, first_group, thread)
    item[MERGE_ITEM] = index
    for word in range(MERGE_STATE, len(item)):
        item[word] = 0


@inline
def get_histogram_offset(batch: NodeBatch, entry: int, group: int, thread: int) -> int:
    """Return where in `builder.histograms` the entry's `group` starts: in the pool, or in thread scratch space."""
    pool_index = batch.histogram_pool.node_to_pool_index[batch.entry_nodes[entry]]
    pool_size, histogram_words = batch.pool_histograms.shape
    if pool_index == NONE:
        return pool_size * histogram_words + thread * batch.group_scratch_words
    return pool_index * histogram_words + batch.groups.histogram_offsets[group]


@inline
def get_candidate_index(batch: NodeBatch, entry: int, group: int, thread: int) -> int:
    is_by_thread = batch.candidates_per_entry == batch.thread_pool.thread_count
    return entry * batch.candidates_per_entry + (thread if is_by_thread else group)


@inline
def find_best_splits(batch: NodeBatch) -> None:
    """Write the best split of each searched node to `nodes.splits`, and empty the batch."""
    nodes = batch.nodes
    candidates = batch.split_candidates
    parent_count = (batch.size + 1) // 2
    run_tasks(batch.thread_pool, batch.search_task, batch, parent_count * (len(batch.groups.histogram_offsets) - 1))
    for entry in range(batch.size):
        node = batch.entry_nodes[entry]
        if batch.needs_search[entry]:
            best = entry * batch.candidates_per_entry
            for candidate in range(best + 1, best + batch.candidates_per_entry):
                disable_unrolling()
                best = candidate if candidates[candidate, GAIN_KEY] > candidates[best, GAIN_KEY] else best
            for word in range(nodes.splits.shape[1]):
                disable_unrolling()
                nodes.splits[node, word] = candidates[best, word]
        if nodes.splits[node, FEATURE] == NO_FEATURE or nodes.sums[node, COUNT] < batch.min_cached_rows:
            assign_histogram(batch.histogram_pool, batch.histogram_pool.node_to_pool_index[node], NONE)
    batch.size = 0
