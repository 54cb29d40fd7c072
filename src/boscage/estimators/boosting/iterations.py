"""A booster's trees by iteration. An iteration adds one tree for each output, or one tree with vector leaves."""

from boscage.trees.model import TreeEnsemble


def count_iterations(trees: TreeEnsemble) -> int:
    return trees.n_trees * trees.leaf_size // trees.n_outputs


def slice_iterations(trees: TreeEnsemble, start: int, stop: int) -> TreeEnsemble:
    trees_per_iteration = trees.n_outputs // trees.leaf_size
    return trees.slice_trees(start * trees_per_iteration, stop * trees_per_iteration)
