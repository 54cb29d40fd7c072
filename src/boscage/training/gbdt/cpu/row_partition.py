"""The rows of each node, like LightGBM's `DataPartition`.

The rows are divided into *shards* of consecutive rows. Within its range of `row_indices`, a shard keeps each node's
rows contiguous and ascending, so threads that process different shards share no memory. A shard's sampled rows come
first. The others follow, and are partitioned only once the tree is complete.
"""

import numpy as np

from boscage.jit.decorators import inline, inline_before_typing, task
from boscage.jit.intrinsics import (
    atomic_add,
    call_function_pointer,
    disable_unrolling,
    get_struct_address,
    load_unchecked,
    store_unchecked,
)
from boscage.jit.structs import Bools, Bytes2D, Floats2D, Indices, Indices2D, Ints, Struct
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.gbdt.node_table import ROOT, NodeTable
from boscage.training.partition import partition_rows
from boscage.utils.offsets import ceil_divide

_SHARD_ROWS = 2**15  # a shard's part of one column and of the scores then stays in the L2 cache
_MAX_SHARDS_PER_THREAD = 64  # every node costs two words in every shard


class RowPartition(Struct):
    bins: BinnedMatrix
    nodes: NodeTable
    shard_offsets: Ints
    row_indices: Indices
    node_ranges: Indices2D  # by shard: elements 2n and 2n + 1 are the start and stop of node n in `row_indices`
    index_scratch: Indices2D  # by thread
    bin_scratch: Bytes2D  # by thread
    partition_task: int  # the address of `_partition_pending_nodes`
    is_sampled: Bools  # empty if every row is
    weights: Ints  # fixed-point sample weights; empty if all are equal
    scores: Floats2D  # by output and row: where leaf values are added
    output: int = 0  # the output of the current tree


def create_row_partition(bins: BinnedMatrix, nodes: NodeTable, thread_count: int) -> RowPartition:
    """Create a partition without a sample, weights or scores. Scratch arrays are padded for vector stores."""
    n_rows = bins.n_rows
    shard_count = thread_count * min(ceil_divide(n_rows, thread_count * _SHARD_ROWS), _MAX_SHARDS_PER_THREAD)
    return RowPartition(
        bins=bins,
        nodes=nodes,
        shard_offsets=np.arange(shard_count + 1) * n_rows // shard_count,
        row_indices=np.empty(n_rows, np.uint32),
        node_ranges=np.empty((shard_count, 2 * len(nodes.parent) + 16), np.uint32),
        index_scratch=np.empty((thread_count, n_rows // shard_count + 16), np.uint32),
        bin_scratch=np.empty((thread_count, n_rows // shard_count + 64), np.uint8),
        partition_task=_partition_pending_nodes.address,
        is_sampled=np.empty(0, bool),
        weights=np.empty(0, np.int64),
        scores=np.empty((0, 0)),
    )


@inline_before_typing
def get_node_rows(partition: RowPartition, node: int, shard: int) -> Indices:
    return partition.row_indices[partition.node_ranges[shard, 2 * node] : partition.node_ranges[shard, 2 * node + 1]]


@inline
def count_local_rows(partition: RowPartition, node: int) -> int:
    """Return the number of rows of `node` on this worker. `nodes.sums[node, COUNT]` is the count over all workers."""
    count = 0
    for shard in range(len(partition.node_ranges)):
        disable_unrolling()
        count += len(get_node_rows(partition, node, shard))
    return count


@task
def initialize_root_rows(partition: RowPartition, shard: int, thread: int) -> None:
    """Assign the shard's sampled rows to the root, and put the others after them."""
    start, stop = partition.shard_offsets[shard], partition.shard_offsets[shard + 1]
    row_indices = partition.row_indices
    sample_stop = stop
    if len(partition.is_sampled):
        sample_stop = start
        unsampled = partition.index_scratch[thread]
        for row in range(start, stop):
            store_unchecked(row_indices, sample_stop, row)
            store_unchecked(unsampled, row - sample_stop, row)
            sample_stop += load_unchecked(partition.is_sampled, row)
        for index in range(stop - sample_stop):
            store_unchecked(row_indices, sample_stop + index, load_unchecked(unsampled, index))
    else:
        for row in range(start, stop):
            store_unchecked(row_indices, row, row)
    partition.node_ranges[shard, 2 * ROOT], partition.node_ranges[shard, 2 * ROOT + 1] = start, sample_stop


@task
def _partition_pending_nodes(partition: RowPartition, shard: int, thread: int) -> None:
    nodes = partition.nodes
    ranges = partition.node_ranges[shard]
    for node in nodes.pending_nodes[: nodes.pending_count]:
        rows = get_node_rows(partition, node, shard)
        left_count = partition_rows(
            partition.bins, nodes.splits[node], rows, partition.index_scratch[thread], partition.bin_scratch[thread]
        )
        left = nodes.left[node]
        start, stop = ranges[2 * node], ranges[2 * node + 1]
        ranges[2 * left], ranges[2 * left + 1] = start, start + left_count
        ranges[2 * left + 2], ranges[2 * left + 3] = start + left_count, stop


@task
def sum_leaf_weights(partition: RowPartition, shard: int, thread: int) -> None:
    """Add the weights of the shard's sampled rows to `nodes.weight` of their leaves."""
    nodes = partition.nodes
    for node in nodes.committed_nodes[: nodes.committed_count]:
        if not nodes.is_split[node]:
            total = 0
            for row in get_node_rows(partition, node, shard):
                total += load_unchecked(partition.weights, row)
            atomic_add(nodes.weight, node, total)


@task
def update_scores(partition: RowPartition, shard: int, thread: int) -> None:
    """Add each row's leaf value to its score: first the sampled rows, and then the others, once partitioned."""
    nodes = partition.nodes
    ranges = partition.node_ranges[shard]
    scores = partition.scores[partition.output]
    for is_unsampled_pass in range(2):
        if is_unsampled_pass:
            ranges[2 * ROOT], ranges[2 * ROOT + 1] = ranges[2 * ROOT + 1], partition.shard_offsets[shard + 1]
            if ranges[2 * ROOT] == ranges[2 * ROOT + 1]:
                return
            call_function_pointer(partition.partition_task, get_struct_address(partition), shard, thread)
        for node in nodes.committed_nodes[: nodes.committed_count]:
            if not nodes.is_split[node]:
                value = nodes.values[node]
                for row in get_node_rows(partition, node, shard):
                    store_unchecked(scores, row, load_unchecked(scores, row) + value)
