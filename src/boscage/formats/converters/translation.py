"""Translate an `ImportedModel` into Boscage's schema and trees. `intermediate` defines the terms."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.columns import Column
from boscage.data.schema import Schema
from boscage.data.values import FactorizedValues
from boscage.formats.converters.input_transform import InputTransform
from boscage.formats.converters.intermediate import ImportedModel, check_convertible
from boscage.jit.structs import Bools, Floats, Ints
from boscage.trees.model import SPLIT_DTYPE, TreeEnsemble
from boscage.trees.validation import validate_trees
from boscage.utils.offsets import compute_offsets, compute_segment_ids

_NODE_FIELDS = (
    "left_children",
    "right_children",
    "features",
    "thresholds",
    "missing_left",
    "gains",
    "weights",
    "values",
)
_EMPTY_CODES = np.empty(0, np.int64)
_MAX_CODE = np.iinfo(np.int32).max


def translate_model(model: ImportedModel) -> tuple[Schema, TreeEnsemble, InputTransform]:
    """Return the schema, trees and input rules of `model`. Raise `ValueError` or `LookupError` if it is malformed."""
    check_convertible(model.trees, "a model that has no trees yet")
    has_one_class = isinstance(model.classes, np.ndarray) and len(model.classes) == 1
    check_convertible(not has_one_class or model.link == "identity", "a booster that was fitted on only one class")
    schema, code_maps = _build_schema(model)
    trees = _build_ensemble(model, code_maps)
    validate_trees(trees)
    has_missing_range = np.zeros(model.n_columns, bool)
    has_missing_range[np.array(model.missing_range_columns, np.int64)] = True
    is_numeric = ~schema.categorical_mask
    input_transform = InputTransform(
        library=model.library,
        code_maps={} if model.library == "scikit-learn" else code_maps,
        code_bounds=model.code_bounds,
        missing_range=np.array(model.missing_range, np.float64),
        has_missing_range=has_missing_range & is_numeric,
        has_raw_codes=trees.categorical & is_numeric,
    )
    return schema, trees, input_transform


def _build_schema(model: ImportedModel) -> tuple[Schema, dict[int, Ints]]:
    """Return the schema and, for each categorical column, the array that maps the library's codes to Boscage's."""
    columns = [Column(None, "number")] * model.n_columns
    names = model.feature_names
    if names:
        if not len(set(names)) == len(names) == len(columns) or set(map(type, names)) != {str}:
            raise ValueError(f"feature_names must be {len(columns)} distinct strings, one for each column")
        columns = [Column(name, "number") for name in names]
    code_maps = {}
    for index, categories in model.categories.items():
        name = columns[index].name
        values = FactorizedValues(categories, np.arange(len(categories)), is_declared_categorical=True)
        columns[index], codes = Column.infer_and_encode(name, values, True)
        check_convertible(
            len(columns[index].categories) == len(categories),
            f"column {name or index!r}, whose categories include None or have identical string forms",
        )
        if categories:
            code_maps[index] = codes.astype(np.int64)
    return Schema(tuple(columns)), code_maps


def _build_ensemble(model: ImportedModel, code_maps: dict[int, Ints]) -> TreeEnsemble:
    """Concatenate the trees of `model` into a `TreeEnsemble`, without their unreachable nodes."""
    for tree in model.trees:
        if len({len(getattr(tree, name)) for name in _NODE_FIELDS}) != 1 or not len(tree.left_children):
            raise ValueError("the node arrays of a tree must be non-empty and of equal length")
    # From here on, a node is an index into the concatenated arrays.
    nodes = {name: np.concatenate([getattr(tree, name) for tree in model.trees]) for name in _NODE_FIELDS}
    node_offsets = compute_offsets(np.array([len(tree.left_children) for tree in model.trees]))
    tree_indices = compute_segment_ids(node_offsets)
    is_leaf = nodes["left_children"] < 0
    children = np.column_stack([nodes["left_children"], nodes["right_children"]]) + node_offsets[tree_indices, None]
    ordered_nodes = _sort_nodes_topologically(children, is_leaf, node_offsets, tree_indices)
    split_nodes = ordered_nodes[~is_leaf[ordered_nodes]]
    leaf_nodes = ordered_nodes[is_leaf[ordered_nodes]]
    split_offsets = np.searchsorted(tree_indices[split_nodes], np.arange(len(node_offsets)))
    leaf_offsets = split_offsets + np.arange(len(split_offsets))  # a tree has one more leaf than it has splits
    # A parent refers to a split by its index within the tree, and to a leaf by the complement of that index.
    child_references = np.zeros(len(tree_indices), np.int64)
    child_references[split_nodes] = np.arange(len(split_nodes)) - split_offsets[tree_indices[split_nodes]]
    child_references[leaf_nodes] = ~(np.arange(len(leaf_nodes)) - leaf_offsets[tree_indices[leaf_nodes]])

    features = nodes["features"][split_nodes]
    thresholds = nodes["thresholds"][split_nodes]
    missing_left = nodes["missing_left"][split_nodes]
    if ((features < 0) | (features >= model.n_columns)).any():
        raise ValueError(f"the feature index of a split is outside [0, {model.n_columns})")
    library_sets = {
        node_offset + node: codes
        for node_offset, tree in zip(node_offsets, model.trees, strict=False)
        for node, codes in tree.category_sets.items()
    }
    categorical_mask = np.zeros(model.n_columns, bool)
    categorical_mask[features[np.isin(split_nodes, list(library_sets))]] = True
    categorical_mask[list(code_maps)] = True
    is_categorical = categorical_mask[features]
    category_sets = [
        _translate_category_set(
            model,
            features[split],
            code_maps,
            library_sets.get(split_nodes[split]),
            thresholds[split],
            missing_left[split],
        )
        for split in np.flatnonzero(is_categorical)
    ]
    unique_thresholds, threshold_offsets, threshold_indices = _index_thresholds(
        features[~is_categorical], thresholds[~is_categorical], model.n_columns
    )

    splits = np.empty(len(split_nodes), SPLIT_DTYPE)
    splits["feature"] = features
    splits["left"], splits["right"] = child_references[children[split_nodes]].T
    splits["test"][is_categorical] = np.arange(len(category_sets))
    splits["test"][~is_categorical] = threshold_indices
    with np.errstate(divide="ignore", over="ignore"):
        trees = TreeEnsemble(
            n_outputs=len(model.baseline),
            categorical=categorical_mask,
            cut_starts=threshold_offsets,
            cuts=unique_thresholds,
            set_starts=compute_offsets(np.array(list(map(len, category_sets)), np.int64)),
            set_codes=np.concatenate([_EMPTY_CODES, *category_sets]).clip(-1, _MAX_CODE).astype(np.int32),
            split_starts=split_offsets,
            splits=splits,
            missing_left=missing_left,
            log_gains=np.log(np.nan_to_num(nodes["gains"][split_nodes]).clip(0)),
            leaf_weights=nodes["weights"][leaf_nodes],
            values=nodes["values"][leaf_nodes],
            value_rows=np.empty(0, np.int32),
            first_outputs=np.array([tree.first_output for tree in model.trees], np.int32),
        )
    return _deduplicate_pure_leaves(trees) if model.classes is not None and trees.leaf_size > 1 else trees


def _index_thresholds(features: Ints, thresholds: Floats, n_columns: int) -> tuple[Floats, Ints, Ints]:
    """Deduplicate the thresholds of the numeric splits.

    Return the distinct thresholds sorted by feature and value, the offset of each feature in them, and the index of
    each split's threshold within its feature.
    """
    unique_values, ranks = np.unique(thresholds, return_inverse=True)
    n_values = len(unique_values)
    keys, key_indices = np.unique(features * n_values + ranks, return_inverse=True)
    offsets = np.searchsorted(keys, np.arange(n_columns + 1) * n_values)
    return unique_values[keys % max(n_values, 1)], offsets, key_indices - offsets[features]


def _sort_nodes_topologically(children: NDArray[Any], is_leaf: Bools, node_offsets: Ints, tree_indices: Ints) -> Ints:
    """Return the reachable nodes, grouped by tree, with every parent before its children.

    The nodes keep their original order if it satisfies this, and are otherwise in breadth-first order.
    """
    frontier = node_offsets[:-1]
    nodes_by_depth = [frontier]
    n_visited = len(frontier)
    while not is_leaf[frontier].all():
        parents = frontier[~is_leaf[frontier]]
        child_pairs = children[parents]
        parent_trees = tree_indices[parents, None]
        n_visited += child_pairs.size
        is_outside_tree = (child_pairs < node_offsets[parent_trees]) | (child_pairs >= node_offsets[parent_trees + 1])
        if n_visited > len(tree_indices) or is_outside_tree.any():
            raise ValueError("the child indices do not form trees: one is out of range or is reached twice")
        frontier = child_pairs.ravel()
        nodes_by_depth.append(frontier)
    reachable = np.concatenate(nodes_by_depth)
    parents = reachable[~is_leaf[reachable]]
    if (children[parents] > parents[:, None]).all():
        return np.sort(reachable)
    return reachable[np.argsort(tree_indices[reachable], kind="stable")]


def _translate_category_set(
    model: ImportedModel,
    column: int,
    code_maps: dict[int, Ints],
    library_set: Ints | None,
    threshold: float,
    missing_left: bool,
) -> Ints:
    """Return the sorted codes that go left at a split on `library_set` or, if that is None, on `threshold`.

    In a column with known categories, the result holds Boscage's codes. Two extra codes follow those: the first for
    unseen categories, and the second for numbers below all codes in a column that has code bounds.
    """
    if column not in code_maps:
        check_convertible(library_set is not None, f"a model with numeric and categorical splits on column {column}")
        return np.unique(library_set)  # type: ignore[arg-type]
    n_categories = len(code_maps[column])
    library_codes = np.arange(n_categories)
    goes_left = library_codes <= threshold if library_set is None else np.isin(library_codes, library_set)
    if int(column) in model.missing_range_columns:
        goes_left[(library_codes >= model.missing_range[0]) & (library_codes <= model.missing_range[1])] = missing_left
    if library_set is None:
        extra_goes_left = [missing_left, True]
    else:  # only the sets of scikit-learn can contain the code for unseen categories
        extra_goes_left = [model.library == "scikit-learn" and n_categories in library_set]
    return np.sort(np.append(code_maps[column][goes_left], n_categories + np.flatnonzero(extra_goes_left)))


def _deduplicate_pure_leaves(trees: TreeEnsemble) -> TreeEnsemble:
    """Store one shared one-hot row of values per class, because most leaves of a forest contain a single class."""
    values = trees.values
    is_pure = (np.count_nonzero(values, axis=1) == 1) & (values.max(axis=1) == 1)
    if np.count_nonzero(is_pure) <= trees.leaf_size:
        return trees
    value_rows = np.where(is_pure, values.argmax(axis=1), trees.leaf_size + np.cumsum(~is_pure) - 1)
    return replace(trees, values=np.vstack([np.eye(trees.leaf_size), values[~is_pure]]), value_rows=value_rows)
