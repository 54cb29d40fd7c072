"""Random tree ensembles, edge-case rows, and the reference prediction that the kernels must match."""

import numpy as np

from boscage.trees.model import SPLIT_DTYPE, TreeEnsemble
from boscage.utils.offsets import compute_offsets

SPECIAL_VALUES = [-np.inf, -1.7e308, -(2.0**53), -1.0, 0.0, 5e-324, 3e-9, 1.0, 2.0**24, 2.0**24 + 1, 1.7e308, np.inf]


def generate_thresholds(rng, count):
    """Return sorted, unique thresholds from a randomly chosen distribution."""
    distributions = [
        rng.normal(size=count),
        rng.lognormal(sigma=8, size=count),
        rng.integers(-3, 200, count),
        1.7e9 + rng.random(count),
        rng.integers(0, 9, count) * 5e-324,
        np.concatenate([rng.normal(size=count), rng.choice(SPECIAL_VALUES, 4)]),
        rng.choice(SPECIAL_VALUES, count),
    ]
    return np.unique(distributions[rng.integers(len(distributions))].astype(float))


def generate_children(rng, n_leaves, is_chain=False):
    """Return the children of each split of a tree that grows by splitting a random leaf, or the newest leaf."""
    children = np.zeros((n_leaves - 1, 2), int)
    open_edges = [None]
    for split in range(n_leaves - 1):
        edge = open_edges.pop(-1 if is_chain else rng.integers(len(open_edges)))
        if edge is not None:
            children[edge] = split
        open_edges += [(split, side) for side in rng.permutation(2)]
    if n_leaves > 1:
        for leaf, edge in zip(rng.permutation(n_leaves), open_edges, strict=True):
            children[edge] = ~leaf
    return children


def generate_random_trees(
    seed,
    leaf_counts=(1, 2, 5, 17, 63),
    n_features=6,
    n_outputs=1,
    leaf_size=1,
    threshold_count=40,
    category_count=12,
    has_value_rows=False,
    is_chain=False,
):
    """Return an ensemble with one tree for each element of `leaf_counts`, and `leaf_size` values in each leaf.

    Unless `category_count` is 0, every third feature is categorical. With `has_value_rows`, all leaves use seven
    value rows.
    """
    rng = np.random.default_rng(seed)
    categorical = (np.arange(n_features) % 3 == 2) & (category_count > 0)
    thresholds = [
        np.empty(0) if is_categorical else generate_thresholds(rng, threshold_count) for is_categorical in categorical
    ]
    children = np.concatenate(
        [np.empty((0, 2), int)] + [generate_children(rng, size, is_chain) for size in leaf_counts]
    )
    splits = np.zeros(len(children), SPLIT_DTYPE)
    sets = []
    for index, feature in enumerate(rng.integers(n_features, size=len(splits))):
        if categorical[feature]:
            sets.append(np.unique(rng.integers(category_count, size=rng.integers(min(category_count, 50)))))
        test = len(sets) - 1 if categorical[feature] else rng.integers(len(thresholds[feature]))
        splits[index] = feature, test, *children[index]
    n_leaves = sum(leaf_counts)
    value_row_count = 7 if has_value_rows and n_leaves else n_leaves
    return TreeEnsemble(
        n_outputs=n_outputs,
        categorical=categorical,
        cut_starts=compute_offsets(list(map(len, thresholds))),
        cuts=np.concatenate(thresholds),
        set_starts=compute_offsets(list(map(len, sets))),
        set_codes=np.concatenate([[], *sets]),
        split_starts=compute_offsets([size - 1 for size in leaf_counts]),
        splits=splits,
        missing_left=rng.random(len(splits)) < 0.5,
        log_gains=rng.random(len(splits)),
        leaf_weights=rng.random(n_leaves),
        values=rng.normal(size=(value_row_count, leaf_size)) * 10.0 ** rng.integers(-6, 6, (value_row_count, 1)),
        value_rows=rng.integers(7, size=n_leaves if has_value_rows else 0),
        first_outputs=rng.integers(n_outputs - leaf_size + 1, size=len(leaf_counts)),
    )


def generate_edge_case_rows(trees, n_rows, seed=0, missing_fraction=0.05):
    """Return rows of thresholds, their adjacent floats, infinities, NaN, and category codes that no set contains."""
    rng = np.random.default_rng(seed)
    rows = np.empty((n_rows, trees.n_features))
    for feature, is_categorical in enumerate(trees.categorical):
        thresholds = trees.cuts[trees.cut_starts[feature] : trees.cut_starts[feature + 1]]
        boundary_values = np.concatenate(
            [thresholds, np.nextafter(thresholds, -np.inf), np.nextafter(thresholds, np.inf)]
        )
        if is_categorical:
            boundary_values = np.concatenate([trees.set_codes, np.arange(-1, 70), [0.5, 2.0**32, 2.0**32 + 1]])
        special_values = rng.choice([*SPECIAL_VALUES, -0.0], n_rows)
        rows[:, feature] = np.where(rng.random(n_rows) < 0.9, rng.choice(boundary_values, n_rows), special_values)
    rows[rng.random(rows.shape) < missing_fraction] = np.nan
    return rows


def predict_reference_leaves(trees, rows):
    """Return the leaf that each row reaches in each tree."""
    rows = np.asarray(rows, dtype=np.float64)
    leaves = np.zeros((len(rows), trees.n_trees), np.int32)
    for tree in range(trees.n_trees):
        start, stop = trees.split_starts[tree : tree + 2]
        nodes = np.full(len(rows), 0 if stop > start else ~0)
        for split in range(start, stop):
            feature, test, left, right = trees.splits[split].tolist()
            split_rows = np.flatnonzero(nodes == split - start)
            values = rows[split_rows, feature]
            if trees.categorical[feature]:
                goes_left = np.isin(values, trees.set_codes[trees.set_starts[test] : trees.set_starts[test + 1]])
            else:
                goes_left = values <= trees.cuts[trees.cut_starts[feature] + test]
            nodes[split_rows] = np.where(np.where(np.isnan(values), trees.missing_left[split], goes_left), left, right)
        leaves[:, tree] = ~nodes
    return leaves


def predict_reference(trees, rows, base_scores=0.0):
    """Return `base_scores` plus each row's leaf values, added in tree order."""
    out = np.full((len(rows), trees.n_outputs), base_scores, dtype=np.float64)
    for tree, leaves in enumerate(predict_reference_leaves(trees, rows).T):
        leaves = leaves + trees.split_starts[tree] + tree
        first_output = trees.first_outputs[tree]
        value_rows = trees.value_rows[leaves] if len(trees.value_rows) else leaves
        out[:, first_output : first_output + trees.leaf_size] += trees.values[value_rows]
    return out


def convert_sklearn_trees(estimators):
    """Convert fitted scikit-learn trees to an ensemble that sums their leaf values."""
    ensembles = []
    for tree in (estimator.tree_ for estimator in estimators):
        is_split = tree.children_left >= 0
        node_indices = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
        splits = np.zeros(is_split.sum(), SPLIT_DTYPE)
        splits["feature"] = tree.feature[is_split]
        splits["left"], splits["right"] = (
            node_indices[tree.children_left[is_split]],
            node_indices[tree.children_right[is_split]],
        )
        thresholds = []
        for feature in range(tree.n_features):
            uses_feature = splits["feature"] == feature
            unique_thresholds, splits["test"][uses_feature] = np.unique(
                tree.threshold[is_split][uses_feature], return_inverse=True
            )
            thresholds.append(unique_thresholds)
        values = tree.value[~is_split].reshape((~is_split).sum(), -1)
        ensembles.append(
            TreeEnsemble(
                n_outputs=values.shape[1],
                categorical=np.zeros(tree.n_features, bool),
                cut_starts=compute_offsets(list(map(len, thresholds))),
                cuts=np.concatenate(thresholds),
                set_starts=[0],
                set_codes=[],
                split_starts=[0, len(splits)],
                splits=splits,
                missing_left=tree.missing_go_to_left[is_split],
                log_gains=np.zeros(len(splits)),
                leaf_weights=tree.weighted_n_node_samples[~is_split],
                values=values,
                value_rows=[],
                first_outputs=[0],
            )
        )
    return TreeEnsemble.concatenate_ensembles(ensembles)
