"""Generate the order in which a node tries the features.

Each tree shuffles the non-constant features once. A node steps through them from a random position with a random
stride, modulo a prime, and skips the few positions past the end. So every pair of features is equally likely to be
tried together, and a feature's *draw index*, the number of its step, can be computed without taking the earlier steps.
"""

import itertools
import math

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.structs import Bools, Ints, Struct
from boscage.numerics.rng import draw_integer

# Counters for `draw_integer`.
_START_COUNTER = -2
_STRIDE_COUNTER = -3


class FeaturePermutation(Struct):
    """A tree's shuffled features, and the current node's progress through them."""

    non_constant_features: Ints
    features: Ints  # the same, shuffled; the tree uses the first `features_per_tree`
    feature_positions: Ints  # by feature: its index in `features`
    features_per_tree: int
    features_per_node: int  # a node tries more only while all that it has tried are constant in it
    prime: int  # the smallest that is at least `features_per_tree`
    # The current node:
    start_position: int = 0
    stride: int = 1
    draw_index: int = 0
    position: int = 0


def create_feature_permutation(
    is_non_constant: Bools, features_per_tree: int, features_per_node: int
) -> FeaturePermutation:
    """Return a permutation of the non-constant features.

    Both counts refer to all features. They are scaled down by the fraction of constant features, as if those had been
    drawn and rejected.
    """
    non_constant_features = np.flatnonzero(is_non_constant)
    scaled_per_tree, scaled_per_node = (
        math.ceil(count * len(non_constant_features) / len(is_non_constant))
        for count in (features_per_tree, features_per_node)
    )
    return FeaturePermutation(
        non_constant_features=non_constant_features,
        features=non_constant_features.copy(),
        feature_positions=np.empty(len(is_non_constant), np.int64),
        features_per_tree=scaled_per_tree,
        features_per_node=scaled_per_node,
        prime=_find_next_prime(scaled_per_tree),
    )


def _find_next_prime(minimum: int) -> int:
    """Return the smallest prime that is at least `minimum`."""
    return next(
        candidate
        for candidate in itertools.count(max(minimum, 2))
        if all(candidate % divisor for divisor in range(2, math.isqrt(candidate) + 1))
    )


@inline
def shuffle_features(permutation: FeaturePermutation, seed: int) -> None:
    """Shuffle the features for a new tree, by the inside-out Fisher-Yates algorithm."""
    features = permutation.features
    for position in range(len(features)):
        swap_position = draw_integer(seed, position, position + 1)
        features[position] = features[swap_position]
        features[swap_position] = permutation.non_constant_features[position]
    for position in range(len(features)):
        permutation.feature_positions[features[position]] = position


@inline
def reset_node_draws(permutation: FeaturePermutation, seed: int) -> None:
    """Choose the start position and the stride for a new node."""
    permutation.start_position = draw_integer(seed, _START_COUNTER, permutation.prime)
    permutation.stride = 1 + draw_integer(seed, _STRIDE_COUNTER, permutation.prime - 1)
    permutation.draw_index = 0
    permutation.position = permutation.start_position


@inline
def draw_feature(permutation: FeaturePermutation) -> int:
    """Advance `draw_index` to the next position that holds one of the tree's features, and return that feature."""
    while True:
        position = permutation.position + permutation.stride
        permutation.draw_index += 1
        permutation.position = position - (permutation.prime & -int(position >= permutation.prime))  # branch-free mod
        if permutation.position < permutation.features_per_tree:
            return permutation.features[permutation.position]


@inline
def get_drawn_feature(permutation: FeaturePermutation, draw_index: int) -> int:
    return permutation.features[(permutation.start_position + draw_index * permutation.stride) % permutation.prime]


@inline
def compute_inverse_stride(permutation: FeaturePermutation) -> int:
    """Return the inverse of `stride` modulo `prime`, which is `stride ** (prime - 2)` by Fermat's little theorem."""
    inverse = 1
    power = permutation.stride
    exponent = permutation.prime - 2
    while exponent:
        inverse = inverse * power % permutation.prime if exponent & 1 else inverse
        power = power * power % permutation.prime
        exponent >>= 1
    return inverse


@inline
def compute_draw_index(permutation: FeaturePermutation, position: int, inverse_stride: int) -> int:
    """Return the draw index, from 1 to `prime`, at which the node reaches `position`."""
    prime = permutation.prime
    return ((position - permutation.start_position + prime) * inverse_stride + prime - 1) % prime + 1


@inline
def compute_last_draw_index(permutation: FeaturePermutation, inverse_stride: int) -> int:
    """Return the draw index by which the node has drawn `features_per_node` features, counting skipped positions."""
    last_draw_index = 0
    required_draws = permutation.features_per_node
    while last_draw_index < required_draws:
        last_draw_index = required_draws
        required_draws = permutation.features_per_node
        for position in range(permutation.features_per_tree, permutation.prime):
            required_draws += compute_draw_index(permutation, position, inverse_stride) <= last_draw_index
    return last_draw_index
