"""Finalising a grown tree: its leaves' sums on the device, its values on the host, and the score update."""

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.decorators import kernel
from boscage.jit.structs import Floats2D, Ints, Ints2D
from boscage.objectives.base import LeafRenewal
from boscage.training.gbdt.cuda.device import CudaDevice, DeviceArray, KernelLaunch
from boscage.training.gbdt.cuda.gradients import DeviceGradients
from boscage.training.gbdt.cuda.layout import (
    NODE_BINS,
    NODE_LEFT,
    NODE_POSITION,
    NODE_VALUES,
    TREE_COUNT_BITS,
    TREE_OUTPUT,
)
from boscage.training.gbdt.cuda.leaf_renewal import DeviceLeafRenewer
from boscage.training.gbdt.cuda.matrix import DeviceMatrix
from boscage.training.gbdt.cuda.tree_kernels import add_leaf_values, sum_gradients_by_leaf, sum_weights_by_leaf
from boscage.training.gbdt.driver import BestFirstDriver
from boscage.training.gbdt.leaf_values import (
    compute_node_values,
    set_renewed_values,
    write_tree,
)
from boscage.training.gbdt.node_table import NONE, NodeTable
from boscage.training.gbdt.params import BoosterParams
from boscage.training.gbdt.vector_leaves import VectorLeaves, compute_output_values
from boscage.training.split_finder import BIN_SET_WORDS, FEATURE, LEFT_BINS
from boscage.training.tree_buffer import TreeBuffer

_MAX_REPLICAS = 16
_MAX_REPLICATED_LEAVES = 4096


def choose_replica_count(max_leaves: int) -> int:
    """Return the number of copies of the leaves' sums. With many leaves, atomics rarely contend even on one."""
    return max(1, min(_MAX_REPLICAS, _MAX_REPLICATED_LEAVES // max_leaves))


class DeviceTreeFinalizer:
    def __init__(
        self,
        device: CudaDevice,
        matrix: DeviceMatrix,
        gradients: DeviceGradients,
        scores: DeviceArray,
        driver: BestFirstDriver,
        buffer: TreeBuffer,
        fixed_weights: Ints,
        count_bits: int,
        renewal_labels: LabelData | None,
    ) -> None:
        """`renewal_labels` is None unless the objective renews its leaves."""
        leaf_size = buffer.values.shape[1]
        max_nodes = 2 * driver.max_leaves
        replica_count = choose_replica_count(driver.max_leaves)
        self._device = device
        self._driver = driver
        self._buffer = buffer
        self._feature_positions = matrix.feature_positions
        self._has_weights = len(fixed_weights) > 0
        self._tree = device.create_transfer_buffer((1 + max_nodes) * (NODE_VALUES + leaf_size))
        self._host_tree = self._tree.host.reshape(1 + max_nodes, -1)
        self._host_tree[0, TREE_COUNT_BITS] = count_bits
        tree = self._tree.device.reshape(1 + max_nodes, -1)
        self._launch_score_update = device.create_launcher(KernelLaunch(add_leaf_values, [tree, matrix.bins, scores]))
        if self._has_weights:
            self._weight_sums = device.allocate_zeros((replica_count, max_nodes), np.int64)
            arrays = [tree, matrix.bins, gradients.is_sampled, device.copy_to_device(fixed_weights), self._weight_sums]
            self._launch_weight_sums = device.create_launcher(KernelLaunch(sum_weights_by_leaf, arrays))
        if renewal_labels is not None:
            self._renewer = DeviceLeafRenewer(device, renewal_labels, gradients, scores, matrix.bins, tree)
        if leaf_size > 1:
            self._gradient_sums = device.allocate_zeros((replica_count, leaf_size, 2 * max_nodes), np.int64)
            arrays = [tree, matrix.bins, gradients.is_sampled, gradients.pairs, self._gradient_sums]
            self._launch_gradient_sums = device.create_launcher(KernelLaunch(sum_gradients_by_leaf, arrays))

    def add_tree(self, output: int, value_unit: float, params: BoosterParams, renewal: LeafRenewal | None) -> None:
        """Compute the leaf values of the driver's tree, append it to the buffer, and add it to the scores."""
        nodes = self._driver.nodes
        committed = nodes.committed_nodes[: nodes.committed_count]
        self._sum_leaf_weights(output)
        if renewal is not None:
            if not self._has_weights:
                self._upload_tree(output, None)
            is_leaf = nodes.is_split[committed] == 0
            locations = self._renewer.compute_locations(len(committed), renewal)
            set_renewed_values(nodes, self._driver.split_params, committed[is_leaf], locations[is_leaf])
        smoothing, shrinkage = float(params.path_smoothing), float(params.learning_rate)
        _write_tree(
            self._driver, self._buffer, output, value_unit, smoothing, shrinkage, self._has_weights, renewal is not None
        )
        self._upload_tree(output, nodes.values[None, committed])
        self._launch_score_update()

    def add_vector_leaf_tree(self, leaves: VectorLeaves) -> None:
        """Like `add_tree`, with each output's own Newton steps."""
        self._sum_leaf_weights(0)
        self._upload_tree(0, None)
        self._launch_gradient_sums()
        leaves.sums[:] = self._collect_sums(self._gradient_sums[:, :, : leaves.sums.shape[1]])
        _compute_vector_values(leaves)
        _write_tree(self._driver, self._buffer, 0, 1.0, 0.0, 1.0, self._has_weights, False)
        leaves.write_values(self._driver.nodes, self._buffer)
        self._upload_tree(0, leaves.values)
        self._launch_score_update()

    def _sum_leaf_weights(self, output: int) -> None:
        """No sampled row is in an unseen bin, so this may precede `write_tree`, which assigns those bins."""
        nodes = self._driver.nodes
        self._buffer.reserve(1, nodes.committed_count)
        if self._has_weights:
            self._upload_tree(output, None)
            self._launch_weight_sums()
            committed = nodes.committed_nodes[: nodes.committed_count]
            nodes.weight[committed] = self._collect_sums(self._weight_sums[:, : len(committed)])

    def _collect_sums(self, replicas: DeviceArray) -> Ints:
        """Return the sum of the replicas, and clear them."""
        sums = self._device.copy_to_host(replicas.sum(axis=0))
        replicas.fill(0)
        return sums

    def _upload_tree(self, output: int, values: Floats2D | None) -> None:
        """`values` is by output and by index in `committed_nodes`."""
        nodes = self._driver.nodes
        table = self._host_tree[: 1 + nodes.committed_count]
        table[0, TREE_OUTPUT] = output
        _describe_splits(nodes, self._feature_positions, table[1:])
        if values is not None:
            table.view(np.float64)[1:, NODE_VALUES:] = values.T
        self._device.upload_words(self._tree, table.size)


@kernel
def _describe_splits(nodes: NodeTable, feature_positions: Ints, table: Ints2D) -> None:
    for index in range(nodes.committed_count):
        nodes.child_offset[nodes.committed_nodes[index]] = index  # scratch space outside `write_tree`
    for index in range(nodes.committed_count):
        node = nodes.committed_nodes[index]
        table[index, NODE_POSITION] = NONE
        if nodes.is_split[node]:
            table[index, NODE_POSITION] = feature_positions[nodes.splits[node, FEATURE]]
            table[index, NODE_LEFT] = nodes.child_offset[nodes.left[node]]
            for word in range(BIN_SET_WORDS):
                table[index, NODE_BINS + word] = nodes.splits[node, LEFT_BINS + word]


@kernel
def _write_tree(
    driver: BestFirstDriver,
    buffer: TreeBuffer,
    output: int,
    value_unit: float,
    path_smoothing: float,
    shrinkage: float,
    has_weights: bool,
    has_leaf_values: bool,
) -> None:
    compute_node_values(driver.nodes, driver.split_params, value_unit, path_smoothing, has_weights, has_leaf_values)
    write_tree(driver.nodes, buffer, output, shrinkage)


@kernel
def _compute_vector_values(leaves: VectorLeaves) -> None:
    for output in range(len(leaves.values)):
        compute_output_values(leaves, output)
