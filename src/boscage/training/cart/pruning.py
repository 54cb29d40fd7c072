"""Minimal cost-complexity pruning (Breiman et al., 1984): keep a subtree only if it gains more than alpha per split.

A tree is given by the gains and the children of its splits. A negative child is a leaf, and children follow parents.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.structs import Floats, Int32s
from boscage.training.tree_buffer import LEFT_CHILD_FIELD, RIGHT_CHILD_FIELD, SPLIT_FIELD_COUNT

_ALPHA_MARGIN = 1 + 1e-5  # gains are rounded, and a split whose gain equals alpha must be pruned


@inline
def compute_subtree_net_gains(splits: Int32s, gains: Floats, alpha: float, net_gains: Floats) -> None:
    """Write, for each split, the gain of its optimally pruned subtree minus `alpha` for each split in that subtree.

    `splits` has the layout of `TreeBuffer.splits`.
    """
    for split in range(len(gains) - 1, -1, -1):
        net_gains[split] = gains[split] - alpha * _ALPHA_MARGIN
        offset = SPLIT_FIELD_COUNT * split
        for child in splits[offset + LEFT_CHILD_FIELD : offset + RIGHT_CHILD_FIELD + 1]:
            net_gains[split] += max(net_gains[child], 0.0) if child >= 0 else 0.0


def compute_pruning_path(children: Int32s, gains: Floats) -> tuple[Floats, Floats]:
    """Return the alphas at which the weakest links are pruned, ascending from 0, and the gain that remains at each."""
    # Bottom up, list each subtree's pruning steps as (alpha, gain removed, splits removed), in ascending order.
    steps_by_split: dict[int, list[tuple[float, float, int]]] = {}
    for split in range(len(gains) - 1, -1, -1):
        steps = sorted(step for child in children[split] if child >= 0 for step in steps_by_split.pop(child))
        gain = float(gains[split])
        split_count = 1
        while steps and steps[-1][0] >= gain / split_count:  # a descendant cannot be pruned later than this split
            _, step_gain, step_split_count = steps.pop()
            gain += step_gain
            split_count += step_split_count
        steps_by_split[split] = [*steps, (gain / split_count, gain, split_count)]
    alphas, removed_gains, _ = np.transpose([(0.0, 0.0, 0), *steps_by_split.get(0, [])])
    return alphas, removed_gains.sum() - removed_gains.cumsum()
