"""Device kernels that route every row through a finished tree.

Row 0 of `tree` holds the first output that the tree is for and `count_bits`. Row 1 + i is the node at index i of
`committed_nodes`. Sums go to one of several replicas of the result, by block, so that fewer atomics contend.
"""

from numba import cuda

from boscage.jit.simd import bitcast_to_float64
from boscage.jit.structs import Bools, Bytes2D, Floats2D, Ints, Ints2D
from boscage.training.gbdt.cuda.compiler import device_function, device_kernel
from boscage.training.gbdt.cuda.layout import (
    NODE_BINS,
    NODE_LEFT,
    NODE_POSITION,
    NODE_VALUES,
    TREE_COUNT_BITS,
    TREE_OUTPUT,
)
from boscage.training.gbdt.node_table import NONE
from boscage.training.split_finder import has_bin


@device_function
def find_leaf(tree: Ints2D, bins: Bytes2D, row: int) -> int:
    node = 0
    while tree[1 + node, NODE_POSITION] != NONE:
        split = tree[1 + node]
        node = split[NODE_LEFT] + 1 - has_bin(split, NODE_BINS, int(bins[row, split[NODE_POSITION]]))
    return node


@device_kernel
def add_leaf_values(tree: Ints2D, bins: Bytes2D, scores: Floats2D) -> None:
    first_output = tree[0, TREE_OUTPUT]
    for row in range(cuda.grid(1), len(bins), cuda.gridsize(1)):
        leaf = tree[1 + find_leaf(tree, bins, row)]
        for index in range(len(leaf) - NODE_VALUES):
            scores[first_output + index, row] += bitcast_to_float64(leaf[NODE_VALUES + index])


@device_kernel
def sum_weights_by_leaf(tree: Ints2D, bins: Bytes2D, is_sampled: Bools, weights: Ints, replicas: Ints2D) -> None:
    sums = replicas[cuda.blockIdx.x % len(replicas)]
    for row in range(cuda.grid(1), len(is_sampled), cuda.gridsize(1)):
        if is_sampled[row]:
            cuda.atomic.add(sums, find_leaf(tree, bins, row), weights[row])


@device_kernel
def sum_gradients_by_leaf(tree: Ints2D, bins: Bytes2D, is_sampled: Bools, pairs: Ints, replicas: Ints) -> None:
    """Fill the leaves' entries of `VectorLeaves.sums`."""
    sums = replicas[cuda.blockIdx.x % len(replicas)]
    for row in range(cuda.grid(1), len(is_sampled), cuda.gridsize(1)):
        if is_sampled[row]:
            leaf = find_leaf(tree, bins, row)
            for output in range(len(pairs)):
                cuda.atomic.add(sums, (output, 2 * leaf), pairs[output, row, 0] >> tree[0, TREE_COUNT_BITS])
                cuda.atomic.add(sums, (output, 2 * leaf + 1), pairs[output, row, 1])
