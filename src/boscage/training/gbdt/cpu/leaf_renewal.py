"""Leaf values from the residuals in each leaf, for losses whose hessian says nothing about the best step."""

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.decorators import task
from boscage.jit.structs import Floats, Ints, Struct
from boscage.numerics.segment_locations import SegmentedValues, round_weights_for_exact_sum
from boscage.objectives.base import LeafRenewal
from boscage.parallel.thread_pool import ThreadPool
from boscage.training.gbdt.cpu.row_partition import RowPartition, get_node_rows
from boscage.training.gbdt.leaf_values import set_renewed_values
from boscage.training.split_gain import SplitParams
from boscage.utils.offsets import compute_offsets


class LeafValueRenewer(Struct):
    partition: RowPartition
    split_params: SplitParams
    targets: Floats
    scores: Floats
    weights: Floats  # rounded for exact sums; empty if there are none
    leaves: Ints
    residuals: SegmentedValues  # one segment for each leaf

    def renew_leaf_values(self, scores: Floats, renewal: LeafRenewal, pool: ThreadPool) -> None:
        """Set `nodes.values` of the leaves of the tree that was just grown."""
        nodes = self.partition.nodes
        committed = nodes.committed_nodes[: nodes.committed_count]
        self.scores = scores
        self.leaves = committed[nodes.is_split[committed] == 0]
        ranges = self.partition.node_ranges
        row_counts = (ranges[:, 2 * self.leaves + 1] - ranges[:, 2 * self.leaves]).sum(axis=0, dtype=np.int64)
        self.residuals.offsets = compute_offsets(row_counts)
        pool.run(_gather_residuals, self, len(self.leaves))
        if renewal.huber_delta:
            locations = self.residuals.compute_huber_locations(renewal.huber_delta, pool)
        else:
            locations = self.residuals.compute_quantiles(renewal.quantile, pool)
        set_renewed_values(nodes, self.split_params, self.leaves, locations)


def create_leaf_value_renewer(
    partition: RowPartition, split_params: SplitParams, labels: LabelData
) -> LeafValueRenewer:
    return LeafValueRenewer(
        partition=partition,
        split_params=split_params,
        targets=labels.y,
        scores=np.empty(0),
        weights=np.empty(0) if labels.weights is None else round_weights_for_exact_sum(labels.weights),
        leaves=np.empty(0, np.int64),
        residuals=SegmentedValues(
            values=np.empty(labels.n_rows), weights=np.empty(labels.n_rows), offsets=np.zeros(1, np.int64)
        ),
    )


@task
def _gather_residuals(renewer: LeafValueRenewer, leaf_index: int, thread: int) -> None:
    residuals = renewer.residuals
    offset = residuals.offsets[leaf_index]
    for shard in range(len(renewer.partition.node_ranges)):
        for row in get_node_rows(renewer.partition, renewer.leaves[leaf_index], shard):
            residuals.values[offset] = renewer.targets[row] - renewer.scores[row]
            residuals.weights[offset] = renewer.weights[row] if len(renewer.weights) else 1.0
            offset += 1
