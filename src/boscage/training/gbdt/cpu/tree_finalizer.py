"""Finalising a grown tree on the CPU: leaf weights and values, the tree buffer, and the score update."""

import numpy as np

from boscage.jit.decorators import task
from boscage.jit.structs import Ints, Struct
from boscage.parallel.collective import allreduce_sum, is_distributed
from boscage.parallel.thread_pool import acquire_spin_lock, release_spin_lock, run_tasks
from boscage.training.gbdt.cpu.row_partition import sum_leaf_weights, update_scores
from boscage.training.gbdt.cpu.tree_grower import TreeGrower
from boscage.training.gbdt.leaf_values import compute_node_values, write_tree
from boscage.training.tree_buffer import TreeBuffer


class TreeFinalizer(Struct):
    growers: list[TreeGrower]  # one, or one for each thread
    buffer: TreeBuffer
    buffer_lock: Ints
    weight_task: int  # 0 if there are no weights, or if `allreduce_leaf_weights` sums them
    score_task: int
    path_smoothing: float
    shrinkage: float
    has_leaf_values: bool = False  # whether the leaves have values already, in place of Newton steps
    value_unit: float = 1.0  # see `GradientScales`


def create_tree_finalizer(
    growers: list[TreeGrower], buffer: TreeBuffer, path_smoothing: float, shrinkage: float
) -> TreeFinalizer:
    return TreeFinalizer(
        growers=growers,
        buffer=buffer,
        buffer_lock=np.zeros(1, np.int64),
        weight_task=sum_leaf_weights.address if len(growers[0].partition.weights) and not is_distributed() else 0,
        score_task=update_scores.address,
        path_smoothing=path_smoothing,
        shrinkage=shrinkage,
    )


def allreduce_leaf_weights(grower: TreeGrower) -> None:
    """Sum the weights of the leaves over all workers. A distributed fit calls this before `finalize_tree`."""
    nodes = grower.driver.nodes
    grower.pool.run(sum_leaf_weights, grower.partition, len(grower.partition.node_ranges))
    nodes.weight[: nodes.size] = allreduce_sum(nodes.weight[: nodes.size].copy())


@task
def finalize_tree(finalizer: TreeFinalizer, index: int, thread: int) -> None:
    """Compute the values of the tree of `growers[thread]`, append it to the buffer, and add it to the scores."""
    grower = finalizer.growers[thread]
    partition = grower.partition
    nodes = partition.nodes
    params = grower.driver.split_params
    shard_count = len(partition.node_ranges)
    if finalizer.weight_task:
        run_tasks(grower.pool, finalizer.weight_task, partition, shard_count)
    has_weights = len(partition.weights) > 0
    compute_node_values(
        nodes, params, finalizer.value_unit, finalizer.path_smoothing, has_weights, finalizer.has_leaf_values
    )
    acquire_spin_lock(finalizer.buffer_lock, 0)
    write_tree(nodes, finalizer.buffer, partition.output, finalizer.shrinkage)
    release_spin_lock(finalizer.buffer_lock, 0)
    run_tasks(grower.pool, finalizer.score_task, partition, shard_count)
