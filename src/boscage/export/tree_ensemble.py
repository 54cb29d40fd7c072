"""Export a `TreeEnsemble` as ONNX's `TreeEnsembleRegressor`, using only `<=` branch nodes.

ONNX's set membership test is much newer, and ONNX Runtime expands it into one copy of the subtree per set element.
Categorical splits are therefore rewritten in these terms:

group  The categories of a column that no split distinguishes. The operator reads a category as the number of its group,
       from 1, and a missing value as 0.
chain  The branch nodes that implement one categorical split. There is one for each run of consecutive groups that go
       to the same child, except the last run. It sends its run to that child, and higher groups to the next branch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boscage.export.graph import ML_DOMAIN, GraphBuilder
from boscage.export.inputs import CategoricalInput, FeatureInput, NumericInput
from boscage.jit.structs import Bools, Floats, Ints
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import compute_offsets, compute_segment_ids, gather_segments

_MAX_NODES = 30_000_000  # a node takes 35 to 60 bytes, and an ONNX file cannot exceed 2 GB
_NODE_MODES = (b"LEAF", b"BRANCH_LEQ")  # indexed by whether the node is a branch


class _Branches(NamedTuple):
    """Arrays indexed by branch node. A numeric split has one branch, and a categorical split has a chain."""

    split_indices: Ints
    thresholds: Floats
    true_goes_left: Bools  # whether the values up to the threshold go to the left child of the split


def add_tree_ensemble(
    graph: GraphBuilder, trees: TreeEnsemble, features: Sequence[FeatureInput], baseline: Floats
) -> str:
    """Return `baseline` plus the leaf values of each row, as float64 of shape `(rows, trees.n_outputs)`.

    The operator accumulates in float64, but rounds the sum to float32.
    """
    splits = trees.splits
    branches, inputs_by_feature = _expand_splits(graph, trees, features)
    matrix, column_indices = _concatenate_inputs(graph, inputs_by_feature, trees.n_features)
    branch_splits = branches.split_indices
    _check_node_count(len(branch_splits) + trees.n_leaves)

    # Within each tree, the node ids number the branches first and then the leaves.
    split_trees = compute_segment_ids(trees.split_starts)
    split_branch_offsets = np.searchsorted(branch_splits, np.arange(len(splits) + 1))
    tree_branch_offsets = split_branch_offsets[trees.split_starts]
    branch_counts = np.diff(tree_branch_offsets)
    node_offsets = tree_branch_offsets + trees.leaf_offsets
    node_trees = compute_segment_ids(node_offsets)
    node_ids = np.arange(len(node_trees)) - node_offsets[node_trees]
    is_branch = node_ids < branch_counts[node_trees]

    def compute_child_ids(children: NDArray[Any]) -> Ints:
        """Return, for each branch, the node id of its split's entry in `children`."""
        leaf_ids = branch_counts[split_trees] + ~children
        child_splits = trees.split_starts[split_trees] + children.clip(0)
        first_branch_ids = split_branch_offsets[child_splits] - tree_branch_offsets[split_trees]
        return np.where(children < 0, leaf_ids, first_branch_ids)[branch_splits]

    def scatter_to_nodes(branch_values: NDArray[Any]) -> NDArray[Any]:
        node_values = np.zeros(len(is_branch), branch_values.dtype)
        node_values[is_branch] = branch_values
        return node_values

    left_ids = compute_child_ids(splits["left"])
    right_ids = compute_child_ids(splits["right"])
    is_last_in_chain = np.diff(branch_splits, append=-1) != 0
    true_ids = np.where(branches.true_goes_left, left_ids, right_ids)
    other_child_ids = np.where(branches.true_goes_left, right_ids, left_ids)
    false_ids = np.where(is_last_in_chain, other_child_ids, node_ids[is_branch] + 1)

    leaf_indices, output_indices, leaf_values = _collect_leaf_entries(trees)
    sums = graph.add_node(
        "TreeEnsembleRegressor",
        matrix,
        domain=ML_DOMAIN,
        n_targets=trees.n_outputs,
        base_values_as_tensor=baseline,
        nodes_treeids=node_trees,
        nodes_nodeids=node_ids,
        nodes_modes=list(map(_NODE_MODES.__getitem__, is_branch.tolist())),
        nodes_featureids=scatter_to_nodes(column_indices[splits["feature"][branch_splits]]),
        nodes_values_as_tensor=scatter_to_nodes(branches.thresholds),
        nodes_missing_value_tracks_true=scatter_to_nodes(trees.missing_left[branch_splits]),
        nodes_truenodeids=scatter_to_nodes(true_ids),
        nodes_falsenodeids=scatter_to_nodes(false_ids),
        target_treeids=node_trees[~is_branch][leaf_indices],
        target_nodeids=node_ids[~is_branch][leaf_indices],
        target_ids=output_indices,
        target_weights_as_tensor=leaf_values,
    )
    return graph.add_cast(sums, np.float64)


def _expand_splits(
    graph: GraphBuilder, trees: TreeEnsemble, features: Sequence[FeatureInput]
) -> tuple[_Branches, dict[int, NumericInput]]:
    """Return the branches in split order, and the numeric input that they read for each used feature."""
    splits = trees.splits
    numeric_splits = np.flatnonzero(~trees.categorical[splits["feature"]])
    thresholds = trees.cuts[trees.cut_starts[splits["feature"][numeric_splits]] + splits["test"][numeric_splits]]
    branch_batches = [_Branches(numeric_splits, thresholds, np.ones(len(thresholds), bool))]
    inputs_by_feature: dict[int, NumericInput] = {}
    # A model without splits still reads one feature, which determines the number of rows.
    for feature_index in np.unique(splits["feature"]).tolist() or [0]:
        feature = features[feature_index]
        if isinstance(feature, CategoricalInput):
            if not trees.categorical[feature_index]:
                raise ValueError(f"Cannot export: feature {feature_index} is categorical, but numeric in trees_.")
            feature_splits = np.flatnonzero(splits["feature"] == feature_index)
            groups, left_groups, offsets = _group_categories(trees, splits["test"][feature_splits], feature.codes)
            chains = _build_chains(left_groups, offsets, trees.missing_left[feature_splits], groups.max())
            branch_batches.append(chains._replace(split_indices=feature_splits[chains.split_indices]))
            feature = NumericInput(graph.add_node("Gather", np.append(groups, 0.0), feature.tensor))
        inputs_by_feature[feature_index] = feature
    order = np.argsort(np.concatenate([batch.split_indices for batch in branch_batches]), kind="stable")
    branches = _Branches(*(np.concatenate(arrays)[order] for arrays in zip(*branch_batches, strict=True)))
    return branches, inputs_by_feature


def _group_categories(trees: TreeEnsemble, set_indices: Ints, codes: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the group of each of the ascending `codes`, and the groups in each set as CSR values and offsets."""
    entry_offsets, entry_indices = gather_segments(trees.set_starts, set_indices)
    entry_codes = trees.set_codes[entry_indices]
    is_known = np.isin(entry_codes, codes)
    entry_sets = compute_segment_ids(entry_offsets)[is_known]
    entry_categories = np.searchsorted(codes, entry_codes[is_known])
    # Each set gets a random 64-bit key. Categories whose sums of keys are equal belong to the same sets.
    hashes = np.zeros(len(codes), np.uint64)
    np.add.at(hashes, entry_categories, np.random.PCG64(0).random_raw(len(set_indices))[entry_sets])
    _, first_categories, hash_indices = np.unique(hashes, return_index=True, return_inverse=True)
    # The groups are numbered in order of first occurrence, so that ordered categories keep their long runs.
    groups = first_categories.argsort().argsort()[hash_indices] + 1
    stride = len(first_categories) + 1
    group_sets, left_groups = np.divmod(np.unique(entry_sets * stride + groups[entry_categories]), stride)
    return groups, left_groups, compute_offsets(np.bincount(group_sets, minlength=len(set_indices)))


def _build_chains(left_groups: Ints, offsets: Ints, missing_left: Bools, max_group: int) -> _Branches:
    """Return the branches for the splits of one feature, in threshold order within each split.

    Split `i` sends `left_groups[offsets[i]:offsets[i + 1]]` left. The returned split indices use the same numbering.
    """
    stride = max_group + 2
    left_keys = np.concatenate(
        [compute_segment_ids(offsets) * stride + left_groups, np.flatnonzero(missing_left) * stride]
    )
    # The symmetric difference leaves two boundaries for each run that goes left: its first group, and its last plus 1.
    split_indices, boundaries = np.divmod(np.setxor1d(left_keys, left_keys + 1, assume_unique=True), stride)
    ends_left_run = np.arange(len(boundaries)) % 2 == 1
    is_interior = (boundaries > 0) & (boundaries <= max_group)
    # A split that sends every group to the same child gets one branch whose condition is always false.
    constant_splits = np.setdiff1d(np.arange(len(missing_left)), split_indices[is_interior])
    return _Branches(
        np.append(split_indices[is_interior], constant_splits),
        np.append(boundaries[is_interior], np.zeros(len(constant_splits))) - 0.5,
        np.append(ends_left_run[is_interior], ~missing_left[constant_splits]),
    )


def _concatenate_inputs(
    graph: GraphBuilder, inputs_by_feature: dict[int, NumericInput], n_features: int
) -> tuple[str, Ints]:
    """Return one matrix that contains all of the inputs, and the column of each feature in it."""
    inputs = inputs_by_feature.values()
    widths_by_tensor = {feature.tensor: feature.n_columns for feature in inputs}
    tensors = list(widths_by_tensor)
    offsets_by_tensor = dict(zip(tensors, compute_offsets(np.array(list(widths_by_tensor.values()))), strict=False))
    column_indices = np.zeros(n_features, np.int64)
    column_indices[list(inputs_by_feature)] = [
        offsets_by_tensor[feature.tensor] + feature.column_index for feature in inputs
    ]
    matrix = graph.add_node("Concat", *tensors, axis=1) if len(tensors) > 1 else tensors[0]
    return matrix, column_indices


def _collect_leaf_entries(trees: TreeEnsemble) -> tuple[Ints, Ints, Floats]:
    """Return the leaf index, output index and value of each non-zero leaf value.

    Runtimes require at least one entry per leaf, so a leaf whose values are all 0 keeps its first.
    """
    is_stored = trees.values != 0
    is_stored[:, 0] |= ~is_stored.any(axis=1)
    value_rows, value_columns = np.nonzero(is_stored)
    entry_offsets, entry_indices = gather_segments(compute_offsets(is_stored.sum(axis=1)), trees.get_leaf_value_rows())
    leaf_indices = compute_segment_ids(entry_offsets)
    _check_node_count(len(leaf_indices))
    entry_columns = value_columns[entry_indices]
    first_outputs = trees.first_outputs[compute_segment_ids(trees.leaf_offsets)]
    output_indices = first_outputs[leaf_indices] + entry_columns
    return leaf_indices, output_indices, trees.values[value_rows[entry_indices], entry_columns]


def _check_node_count(n_nodes: int) -> None:
    if n_nodes > _MAX_NODES:
        raise ValueError(
            f"An ONNX file can hold at most {_MAX_NODES:,} nodes; got {n_nodes:,}. Use fewer or smaller trees."
        )
