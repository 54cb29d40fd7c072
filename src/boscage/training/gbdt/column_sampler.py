"""The features that a node may split on: column sampling and interaction constraints."""

import math
from collections.abc import Sequence

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import disable_unrolling
from boscage.jit.structs import Bools, Bools2D, Ints, Struct
from boscage.numerics.rng import derive_seed, draw_bernoulli, draw_integer
from boscage.training.gbdt.node_table import ROOT, NodeTable
from boscage.training.split_finder import FEATURE

_MIN_FEATURES_FOR_BERNOULLI = 1000
_MIN_SAMPLED_FOR_BERNOULLI = 50
_TREE_STREAM, _LEVEL_STREAM, _NODE_STREAM = -1, -2, -3  # for `derive_seed`; a node's children use 0 and 1


class ColumnSampler(Struct):
    """Samples features in three stages (tree, level, node), each from the result of the previous one.

    Among very many features, the node stage is instead an independent Bernoulli draw with `node_probability`, which any
    thread can make for one feature when it is needed.
    """

    tree_fraction: float
    level_fraction: float
    node_fraction: float
    node_probability: float
    has_interaction_constraints: bool
    interaction_groups: Bools2D  # by group and feature; if there are any, all features on a path must share a group
    max_path_features: int  # the limit on distinct features on a path, or 0
    is_non_constant: Bools  # by feature
    tree_mask: Bools  # the current tree's sample
    path_features: Ints  # scratch space

    @property
    def usable_fraction(self) -> float:
        """The expected fraction of the tree's features that a node may use."""
        return self.level_fraction * self.node_fraction * self.node_probability


def create_column_sampler(
    is_non_constant: Bools,
    fractions: tuple[float, float, float],
    interactions: Sequence[Sequence[int]] | int,
    max_depth: int,
) -> ColumnSampler:
    """Create a sampler with `fractions` by tree, level and node.

    `interactions` is a list of feature groups, or a limit on the distinct features on a path (0 for no limit).
    Features that are in no group form one more group.
    """
    groups = np.zeros((0 if isinstance(interactions, int) else len(interactions) + 1, len(is_non_constant)), bool)
    if not isinstance(interactions, int):
        for group, features in zip(groups, interactions, strict=False):
            group[list(features)] = True
        groups[-1] = ~groups.any(axis=0)
    feature_count = np.count_nonzero(is_non_constant)
    uses_bernoulli = (
        feature_count >= _MIN_FEATURES_FOR_BERNOULLI
        and feature_count * math.prod(fractions) >= _MIN_SAMPLED_FOR_BERNOULLI
        and interactions == 0
    )
    tree_fraction, level_fraction, node_fraction = fractions
    return ColumnSampler(
        tree_fraction=tree_fraction,
        level_fraction=level_fraction,
        node_fraction=1.0 if uses_bernoulli else node_fraction,
        node_probability=node_fraction if uses_bernoulli else 1.0,
        has_interaction_constraints=interactions != 0,
        interaction_groups=groups,
        max_path_features=interactions if isinstance(interactions, int) else 0,
        is_non_constant=is_non_constant,
        tree_mask=is_non_constant.copy(),
        path_features=np.empty(max_depth + 1, np.int64),
    )


@inline
def has_node_masks(sampler: ColumnSampler) -> bool:
    """Return whether nodes need a feature mask of their own, beyond `tree_mask`."""
    return sampler.level_fraction < 1 or sampler.node_fraction < 1 or sampler.has_interaction_constraints


@inline
def sample_tree_features(sampler: ColumnSampler, tree_seed: int) -> None:
    if sampler.tree_fraction < 1:
        seed = derive_seed(tree_seed, _TREE_STREAM)
        _sample_subset(sampler.is_non_constant, sampler.tree_fraction, seed, sampler.tree_mask)


@inline
def sample_level_features(sampler: ColumnSampler, tree_seed: int, depth: int, mask: Bools) -> None:
    """Set `mask` to the sample for nodes at `depth`."""
    seed = derive_seed(derive_seed(tree_seed, _LEVEL_STREAM), depth)
    _sample_subset(sampler.tree_mask, sampler.level_fraction, seed, mask)


@inline
def sample_node_features(sampler: ColumnSampler, node_seed: int, mask: Bools) -> None:
    """Reduce `mask`, which holds what the node's level and path allow, to the node's sample."""
    _sample_subset(mask, sampler.node_fraction, derive_seed(node_seed, _NODE_STREAM), mask)


@inline
def passes_bernoulli_draw(sampler: ColumnSampler, node_seed: int, feature: int) -> bool:
    probability = sampler.node_probability
    return probability == 1 or draw_bernoulli(derive_seed(node_seed, _NODE_STREAM), feature, probability)


@inline
def apply_interaction_constraints(sampler: ColumnSampler, nodes: NodeTable, node: int, mask: Bools) -> None:
    """Remove from `mask` the features that may not share a path with the splits above `node`."""
    path = sampler.path_features
    path_length = 0
    while node != ROOT:
        node = nodes.parent[node]
        path[path_length] = nodes.splits[node, FEATURE]
        path_length += not _contains_feature(path, path_length, path[path_length])
    for feature in range(len(mask)):
        if not mask[feature] or _contains_feature(path, path_length, feature):
            continue
        mask[feature] = path_length < sampler.max_path_features
        for group in range(len(sampler.interaction_groups)):
            is_in_group = sampler.interaction_groups[group, feature]
            for index in range(path_length if is_in_group else 0):
                disable_unrolling()
                is_in_group &= sampler.interaction_groups[group, path[index]]
            mask[feature] |= is_in_group


@inline
def _contains_feature(features: Ints, count: int, feature: int) -> bool:
    is_found = False
    for index in range(count):
        disable_unrolling()
        is_found |= features[index] == feature
    return is_found


@inline
def _sample_subset(candidates: Bools, fraction: float, seed: int, selected: Bools) -> None:
    """Select a uniformly random subset with `fraction` of the candidates, and at least one (Knuth's Algorithm S)."""
    remaining = 0
    for feature in range(len(candidates)):
        disable_unrolling()
        remaining += candidates[feature]
    needed = max(1, int(fraction * remaining + 0.5))
    for feature in range(len(candidates)):
        disable_unrolling()
        is_candidate = candidates[feature]
        selected[feature] = is_candidate & (draw_integer(seed, feature, remaining) < needed)
        needed -= selected[feature]
        remaining -= is_candidate
