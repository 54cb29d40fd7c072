"""Building histograms in *work items* that any thread can take.

A work item is a row of integers, laid out by the constants below: a range of one node's rows, a range of feature
groups, and the destination in `histograms`. Items with the same destination share the merge state of one of them, which
is, for each gradient pair, a spin lock and a flag that tells whether the destination has been written.
"""

from typing import Any

import numpy as np

from boscage.jit.decorators import inline, task
from boscage.jit.intrinsics import call_function_pointer, get_struct_address, load_unchecked, store_unchecked
from boscage.jit.structs import Indices, Indices2D, Ints, Ints2D, Struct, allocate_aligned_zeros
from boscage.parallel.thread_pool import acquire_spin_lock, release_spin_lock
from boscage.training.gbdt.cpu.feature_groups import GATHER_ROWS, FeatureGroups
from boscage.training.gbdt.cpu.histogram_kernels import accumulate_dense, accumulate_sparse, flush_dense, flush_sparse
from boscage.training.gbdt.cpu.row_partition import RowPartition, get_node_rows
from boscage.utils.offsets import round_up

NODE, FIRST_ROW, ROW_COUNT, FIRST_GROUP, STOP_GROUP, FEATURE_MASK, DESTINATION, MERGE_ITEM, MERGE_STATE = range(9)
CACHE_LINE_WORDS = 8  # data that different threads write is padded to this, against false sharing


class HistogramBuilder(Struct):
    partition: RowPartition
    groups: FeatureGroups
    gradient_pairs: Ints2D  # by output
    count_bits: int = 0
    build_task: int  # the address of `build_work_item`
    sparse_task: int  # of `_build_sparse_work_item`, or 0
    work_items: Ints2D
    histograms: Ints  # the histogram pool, followed by one feature group of scratch space for each thread
    row_blocks: Indices2D  # two for each thread: the current and the next block of row indices


def create_histogram_builder(
    partition: RowPartition, groups: FeatureGroups, histograms: Ints, max_work_items: int, thread_count: int
) -> HistogramBuilder:
    item_words = round_up(MERGE_STATE + groups.channel_count, CACHE_LINE_WORDS)
    return HistogramBuilder(
        partition=partition,
        groups=groups,
        gradient_pairs=np.empty((0, 0), np.int64),
        build_task=build_work_item.address,
        sparse_task=_build_sparse_work_item.address if groups.group_count > groups.dense_group_count else 0,
        work_items=allocate_aligned_zeros((max_work_items, item_words), np.int64),
        histograms=histograms,
        row_blocks=np.zeros((2 * thread_count, GATHER_ROWS), np.uint32),
    )


@task
def build_work_item(builder: HistogramBuilder, index: int, thread: int) -> None:
    """Add the rows of work item `index` to its histogram. All histograms are built through this task."""
    if builder.work_items[index, FIRST_GROUP] < builder.groups.dense_group_count:
        _process_rows(builder, builder.work_items[index], thread, accumulate_dense, flush_dense)
    else:
        call_function_pointer(builder.sparse_task, get_struct_address(builder), index, thread)


@task
def _build_sparse_work_item(builder: HistogramBuilder, index: int, thread: int) -> None:
    """A task of its own, so that it is compiled only for data with sparse features."""
    _process_rows(builder, builder.work_items[index], thread, accumulate_sparse, flush_sparse)


@inline
def _process_rows(builder: HistogramBuilder, item: Ints, thread: int, accumulate: Any, flush: Any) -> None:
    """Accumulate the item's rows block by block, and flush before the packed row counter can overflow."""
    partition = builder.partition
    groups = builder.groups
    row_count = item[ROW_COUNT]
    merge_state = builder.work_items[item[MERGE_ITEM], MERGE_STATE:]
    group_range = item[FIRST_GROUP], item[STOP_GROUP], item[FEATURE_MASK]
    max_accumulated = (1 << builder.count_bits) - 1
    block_rows = min(GATHER_ROWS, max_accumulated)
    for pair_index in range(groups.channel_count >> 1):
        rows, next_rows = builder.row_blocks[2 * thread], builder.row_blocks[2 * thread + 1]
        shard, position = 0, item[FIRST_ROW]
        accumulated = 0
        for start in range(-block_rows, row_count, block_rows):  # the first pass only loads `next_rows`
            rows, next_rows = next_rows, rows
            current_count = min(block_rows, row_count - start)
            next_count = min(block_rows, row_count - start - block_rows)
            shard, position = _copy_row_indices(partition, item[NODE], shard, position, next_count, next_rows)
            if start < 0:
                continue
            pairs = builder.gradient_pairs[partition.output + pair_index]
            accumulate(groups, group_range, pairs, rows[:current_count], next_rows, thread)
            accumulated += current_count
            if next_count <= 0 or accumulated + next_count > max_accumulated:
                acquire_spin_lock(merge_state, 2 * pair_index)
                mode = pair_index, builder.count_bits, merge_state[2 * pair_index + 1] > 0
                flush(groups, group_range, mode, builder.histograms[item[DESTINATION] :], thread)
                merge_state[2 * pair_index + 1] = 1
                release_spin_lock(merge_state, 2 * pair_index)
                accumulated = 0


@inline
def _copy_row_indices(
    partition: RowPartition, node: int, shard: int, position: int, count: int, out: Indices
) -> tuple[int, int]:
    """Copy `count` rows of `node`, starting `position` rows into `shard`. Return the shard and position after them."""
    copied = 0
    while copied < count:
        rows = get_node_rows(partition, node, shard)
        if position >= len(rows):
            shard += 1
            position -= len(rows)
            continue
        run_length = min(count - copied, len(rows) - position)
        for index in range(run_length):
            store_unchecked(out, copied + index, load_unchecked(rows, position + index))
        copied += run_length
        position += run_length
    return shard, position
