"""Which node owns each of a backend's cached histograms, like LightGBM's `HistogramPool`."""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import disable_unrolling
from boscage.jit.structs import Ints, Struct
from boscage.training.gbdt.node_table import NONE, NodeTable
from boscage.training.split_finder import FEATURE, GAIN_KEY, NO_FEATURE


class HistogramPool(Struct):
    pool_index_to_node: Ints  # `NONE` for a free histogram
    node_to_pool_index: Ints  # `NONE` for a node without a histogram


def create_histogram_pool(pool_size: int, node_capacity: int) -> HistogramPool:
    return HistogramPool(
        pool_index_to_node=np.empty(pool_size, np.int64),
        node_to_pool_index=np.empty(node_capacity, np.int64),
    )


@inline
def release_all_histograms(pool: HistogramPool) -> None:
    for pool_index in range(len(pool.pool_index_to_node)):
        disable_unrolling()
        pool.pool_index_to_node[pool_index] = NONE


@inline
def assign_histogram(pool: HistogramPool, pool_index: int, node: int) -> None:
    """Move a histogram from its current node to `node`. `NONE` as `node` frees it, and as `pool_index` does nothing."""
    if pool_index == NONE:
        return
    if pool.pool_index_to_node[pool_index] != NONE:
        pool.node_to_pool_index[pool.pool_index_to_node[pool_index]] = NONE
    if node != NONE:
        pool.node_to_pool_index[node] = pool_index
    pool.pool_index_to_node[pool_index] = node


@inline
def select_histogram_to_evict(pool: HistogramPool, nodes: NodeTable) -> int:
    """Return a free histogram, or that of the node with the smallest gain, or `NONE`.

    Nodes of the current batch have no split yet, and keep their histograms.
    """
    selected = NONE
    min_gain_key = 2**63 - 1
    for pool_index in range(len(pool.pool_index_to_node)):
        node = pool.pool_index_to_node[pool_index]
        if node == NONE:
            return pool_index
        if nodes.splits[node, FEATURE] != NO_FEATURE and nodes.splits[node, GAIN_KEY] < min_gain_key:
            selected = pool_index
            min_gain_key = nodes.splits[node, GAIN_KEY]
    return selected
