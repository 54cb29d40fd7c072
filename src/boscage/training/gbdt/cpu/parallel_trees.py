"""Growing an iteration's trees in parallel, one per thread, when a node is too little work to divide.

The trees are the same as otherwise, but they reach the tree buffer in the order in which they are finished.
"""

from copy import copy

import numpy as np

from boscage.jit.decorators import task
from boscage.jit.intrinsics import call_function_pointer, get_struct_address
from boscage.jit.structs import Bools, Struct
from boscage.parallel.collective import is_distributed
from boscage.parallel.thread_pool import ThreadPool
from boscage.training.gbdt.cpu.feature_groups import FeatureGroups
from boscage.training.gbdt.cpu.tree_finalizer import TreeFinalizer, finalize_tree
from boscage.training.gbdt.cpu.tree_grower import run_grower_step
from boscage.training.tree_buffer import BinnedTrees
from boscage.utils.offsets import compute_offsets, gather_segments

# Each thread needs a row partition and a histogram pool of its own.
_MAX_ROWS = 2**18
_MAX_HISTOGRAM_WORDS = 2**16
_TREES_PER_THREAD = 16  # before returning to Python, which handles Ctrl-C


class _ParallelTreesArgs(Struct):
    finalizer: TreeFinalizer  # with one grower for each thread
    grow_task: int
    finalize_task: int
    first_output: int


def should_grow_in_parallel(groups: FeatureGroups, tree_count: int, thread_count: int) -> bool:
    is_small = groups.bins.n_rows <= _MAX_ROWS and groups.histogram_offsets[-1] <= _MAX_HISTOGRAM_WORDS
    return is_small and thread_count > 1 and tree_count >= max(3, thread_count // 2) and not is_distributed()


def create_thread_view(groups: FeatureGroups, thread: int) -> FeatureGroups:
    """Return `groups` with the buffers of `thread` at index 0, for a grower with a serial pool."""
    view = copy(groups)
    view.accumulators = groups.accumulators[thread:]
    view.gather_buffers = groups.gather_buffers[thread:]
    return view


def grow_trees_in_parallel(finalizer: TreeFinalizer, n_outputs: int, pool: ThreadPool) -> None:
    """Grow and finalise one tree for each output."""
    chunk_size = _TREES_PER_THREAD * pool.thread_count
    for first_output in range(0, n_outputs, chunk_size):
        tree_count = min(chunk_size, n_outputs - first_output)
        finalizer.buffer.reserve(tree_count, tree_count * finalizer.growers[0].driver.max_leaves)
        args = _ParallelTreesArgs(
            finalizer=finalizer,
            grow_task=run_grower_step.address,
            finalize_task=finalize_tree.address,
            first_output=first_output,
        )
        pool.run(_add_tree, args, tree_count)


@task
def _add_tree(args: _ParallelTreesArgs, index: int, thread: int) -> None:
    grower = args.finalizer.growers[thread]
    grower.partition.output = args.first_output + index
    call_function_pointer(args.grow_task, get_struct_address(grower), 0, thread)
    while grower.is_growing:
        call_function_pointer(args.grow_task, get_struct_address(grower), 0, thread)
    call_function_pointer(args.finalize_task, get_struct_address(args.finalizer), 0, thread)


def sort_trees_by_output(trees: BinnedTrees, n_outputs: int, is_categorical: Bools) -> BinnedTrees:
    """Put the trees of each iteration in the order of their outputs."""
    iterations = np.arange(len(trees.first_outputs)) // n_outputs
    order = np.lexsort((trees.first_outputs, iterations))
    split_offsets = compute_offsets(trees.split_counts)
    leaf_offsets = split_offsets + np.arange(len(split_offsets))
    _, splits = gather_segments(split_offsets, order)
    _, leaves = gather_segments(leaf_offsets, order)
    split_fields = trees.splits.reshape(-1, 4)
    has_bin_set = is_categorical[split_fields[:, 0]]
    return BinnedTrees(
        split_counts=trees.split_counts[order],
        first_outputs=trees.first_outputs[order],
        splits=split_fields.take(splits, axis=0).ravel(),
        missing_left=trees.missing_left[splits],
        log_gains=trees.log_gains[splits],
        bin_sets=trees.bin_sets[compute_offsets(has_bin_set)[splits[has_bin_set[splits]]]],
        leaf_weights=trees.leaf_weights[leaves],
        one_hot_classes=trees.one_hot_classes[leaves],
        values=trees.values[leaves],
    )
