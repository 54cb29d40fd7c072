"""A reader for LightGBM's text format. A model in memory is read through that format too."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.formats.converters.intermediate import (
    MAX_OUTPUTS,
    ConversionError,
    ImportedModel,
    ImportedTree,
    Link,
    check_convertible,
    decode_bitset,
)
from boscage.formats.converters.reference_columns import LIKE_HINT, read_reference_columns
from boscage.jit.structs import Floats

_ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads any value up to this magnitude as 0
_LARGEST_NEGATIVE = np.nextafter(-_ZERO_THRESHOLD, -1)  # the largest value that LightGBM reads as negative

# The two low bits of a split's `decision_type` are flags, and the next two hold its missing type.
_CATEGORICAL_MASK = 1
_DEFAULT_LEFT_MASK = 2
_MISSING_TYPE_SHIFT = 2
_MISSING_TYPE_NONE = 0  # NaN is read as 0
_MISSING_TYPE_ZERO = 1  # 0 is missing

_LINKS_BY_OBJECTIVE: dict[str, Link] = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile", "mape"], "identity"),
    **dict.fromkeys(["lambdarank", "rank_xendcg", "custom"], "identity"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "log"),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], "logit"),
    "multiclass": "softmax",
    "cross_entropy_lambda": "softplus",
}
_CLASSIFICATION_OBJECTIVES = ("binary", "multiclass", "multiclassova")


def read_estimator(model: Any, like: Any) -> ImportedModel:
    """Read a fitted `LGBMModel`."""
    check_convertible(
        not model.get_params().get("pred_early_stop"),
        "a model with pred_early_stop, which skips trees. Set it to False",
    )
    # With a custom objective, LightGBM's classifier predicts raw scores.
    classes = None if callable(model.objective_) else getattr(model, "classes_", None)
    return replace(read_booster(model.booster_, like), classes=classes)


def read_booster(booster: Any, like: Any) -> ImportedModel:
    """Read a `Booster` up to its best iteration, at which `model_to_string` stops."""
    return read_text(booster.model_to_string(), like)


def read_text(text: str, like: Any) -> ImportedModel:
    """Read the text format: a header, a block of `key=value` lines for each tree, and a footer of parameters."""
    body, end_marker, footer = text.partition("\nend of trees")
    if not end_marker or ("\nparameters:" in footer and "\nend of parameters" not in footer):
        raise ValueError("the file is truncated")
    header, *tree_blocks = map(_parse_block, body.split("\nTree="))
    n_trees = len(tree_blocks)
    n_columns = int(header["max_feature_idx"]) + 1
    n_outputs = int(header["num_tree_per_iteration"])
    feature_names = header["feature_names"].split(" ")
    feature_infos = header["feature_infos"].split(" ")
    if not len(feature_names) == len(feature_infos) == n_columns:
        raise ValueError(
            f"feature_names and feature_infos must have max_feature_idx + 1 = {n_columns} entries; "
            f"got {len(feature_names)} and {len(feature_infos)}"
        )
    n_declared_trees = len(header["tree_sizes"].split()) if "tree_sizes" in header else n_trees
    if not 0 < n_outputs <= MAX_OUTPUTS or n_trees % n_outputs or n_trees != n_declared_trees:
        raise ValueError(
            f"the tree count {n_trees} is inconsistent with num_tree_per_iteration={n_outputs} "
            f"or with the {n_declared_trees} entries of tree_sizes"
        )
    objective, *objective_options = header.get("objective", "custom").split()
    check_convertible(objective in _LINKS_BY_OBJECTIVE, f"LightGBM's objective {objective!r}")
    has_linear_trees = any(block.get("is_linear", "0") != "0" for block in tree_blocks)
    check_convertible(not has_linear_trees, "linear trees (linear_tree=True), whose leaves contain linear models")

    has_default_names = feature_names == [f"Column_{index}" for index in range(n_columns)]
    reference = read_reference_columns(like, None if has_default_names else feature_names, n_columns)
    categories = _assign_pandas_categories(footer, feature_infos, list(reference.categories))
    trees = [_read_tree(block, tree_index % n_outputs) for tree_index, block in enumerate(tree_blocks)]
    sigmoids = (float(option.partition(":")[2]) for option in objective_options if option.startswith("sigmoid:"))
    return ImportedModel(
        library="LightGBM",
        n_columns=n_columns,
        feature_names=reference.feature_names,
        categories=categories,
        code_bounds=_compute_code_bounds(trees, categories),
        missing_range=(-_ZERO_THRESHOLD, _ZERO_THRESHOLD),
        missing_range_columns=_find_zero_as_missing_columns(tree_blocks),
        trees=trees,
        baseline=np.zeros(n_outputs),
        n_averaged=max(n_trees // n_outputs, 1) if "average_output" in header else 1,
        slope=next(sigmoids, 1.0),
        link="sqrt" if "sqrt" in objective_options else _LINKS_BY_OBJECTIVE[objective],
        classes=np.arange(max(n_outputs, 2)) if objective in _CLASSIFICATION_OBJECTIVES else None,
    )


def _parse_block(text: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}


def _parse_array(block: dict[str, str], key: str, dtype: type = np.int64) -> NDArray[Any]:
    return np.array(block.get(key, "").split(), dtype)


def _read_tree(block: dict[str, str], output_index: int) -> ImportedTree:
    """Read one tree. LightGBM numbers splits and leaves separately; here the leaves follow the splits."""
    decision_types = _parse_array(block, "decision_type")
    thresholds = _parse_array(block, "threshold", float)
    leaf_values = _parse_array(block, "leaf_value", float)
    n_splits = len(decision_types)

    # The threshold of a categorical split is the index of its bitset.
    is_categorical = (decision_types & _CATEGORICAL_MASK) > 0
    bitset_offsets = _parse_array(block, "cat_boundaries")
    bitset_words = _parse_array(block, "cat_threshold", np.uint32)
    n_bitsets = max(len(bitset_offsets) - 1, 0)
    if (np.diff(bitset_offsets) < 0).any() or sorted(thresholds[is_categorical]) != list(range(n_bitsets)):
        raise ValueError("cat_boundaries must be ascending and delimit one bitset for each categorical split")
    category_sets = {
        node: decode_bitset(bitset_words[bitset_offsets[index] : bitset_offsets[index + 1]])
        for node, index in zip(
            np.flatnonzero(is_categorical).tolist(), thresholds[is_categorical].astype(int), strict=True
        )
    }

    reads_nan_as_zero = (decision_types >> _MISSING_TYPE_SHIFT) == _MISSING_TYPE_NONE
    is_default_left = (decision_types & _DEFAULT_LEFT_MASK) > 0
    missing_left = np.where(reads_nan_as_zero, thresholds >= 0, is_default_left) & ~is_categorical
    # A threshold among the values that are read as 0 moves to the edge of that range, so that they stay together.
    zero_edges = np.where(thresholds < 0, _LARGEST_NEGATIVE, _ZERO_THRESHOLD)
    thresholds = np.where(np.abs(thresholds) <= _ZERO_THRESHOLD, zero_edges, thresholds)
    leaf_counts = _parse_array(block, "leaf_count", float)  # LightGBM weights SHAP values by row count, not by hessian

    def pad_for_leaves(split_values: NDArray[Any], fill_value: float = 0) -> NDArray[Any]:
        return np.concatenate([split_values, np.full(len(leaf_values), fill_value, split_values.dtype)])

    def read_children(key: str) -> NDArray[Any]:
        children = _parse_array(block, key)  # a negative child is `~leaf_index`
        return np.where(children < 0, n_splits + ~children, children)

    return ImportedTree(
        left_children=pad_for_leaves(read_children("left_child"), -1),
        right_children=pad_for_leaves(read_children("right_child")),
        features=pad_for_leaves(_parse_array(block, "split_feature")),
        thresholds=pad_for_leaves(thresholds),
        missing_left=pad_for_leaves(missing_left),
        gains=pad_for_leaves(_parse_array(block, "split_gain", float)),
        weights=np.append(np.zeros(n_splits), leaf_counts if n_splits else 1),
        values=np.append(np.zeros(n_splits), leaf_values)[:, None],
        category_sets=category_sets,
        first_output=output_index,
    )


def _compute_code_bounds(trees: list[ImportedTree], categories: dict[int, list[Any]]) -> dict[int, Floats]:
    """Return the code bounds of each categorical column that has numeric splits.

    LightGBM splits an ordered categorical column like a number, and applies the same thresholds to any value that an
    array holds in that column, whether or not it is a valid code.
    """
    code_bounds: dict[int, Floats] = {}
    if not categories:
        return code_bounds
    for tree in trees:
        for node in np.flatnonzero((tree.left_children >= 0) & np.isin(tree.features, list(categories))).tolist():
            column = int(tree.features[node])
            n_categories = len(categories[column])
            if node in tree.category_sets or not n_categories:
                continue
            if column not in code_bounds:
                code_bounds[column] = np.r_[_LARGEST_NEGATIVE, _ZERO_THRESHOLD, 1:n_categories][:-1]
            threshold = tree.thresholds[node]
            if 0 <= threshold < n_categories - 1:
                code_bounds[column][int(threshold) + 1] = threshold
    return code_bounds


def _find_zero_as_missing_columns(tree_blocks: list[dict[str, str]]) -> list[int]:
    """Return the columns whose numeric splits treat 0 as missing. All splits on a column must agree."""
    decision_types, columns = (
        np.array(" ".join(block.get(key, "") for block in tree_blocks).split(), np.int64)
        for key in ("decision_type", "split_feature")
    )
    is_numeric = (decision_types & _CATEGORICAL_MASK) == 0
    columns = columns[is_numeric]
    is_zero_missing = (decision_types[is_numeric] >> _MISSING_TYPE_SHIFT) == _MISSING_TYPE_ZERO
    is_inconsistent = np.isin(columns[~is_zero_missing], columns[is_zero_missing]).any()
    check_convertible(not is_inconsistent, "a model in which only some of the trees have zero_as_missing")
    return np.unique(columns[is_zero_missing]).tolist()


def _assign_pandas_categories(
    footer: str, feature_infos: list[str], reference_columns: list[int]
) -> dict[int, list[Any]]:
    """Return the categories of each pandas categorical column, by column index.

    LightGBM stores the category lists in column order, but without the column indices. These need not be the columns
    with categorical splits: an ordered categorical column is split like a number, and a numeric column can be declared
    categorical. Unless `reference_columns`, the categorical columns of `like`, has one entry per list, the lists are
    matched to the value ranges in `feature_infos`.
    """
    categories_line = re.search(r"^pandas_categorical:(.*)", footer, re.MULTILINE)
    category_lists = (json.loads(categories_line[1]) if categories_line else None) or []
    if not all(isinstance(categories, list) for categories in category_lists):
        raise ValueError("pandas_categorical must be a list of lists")
    if not category_lists or len(reference_columns) == len(category_lists):
        return dict(zip(reference_columns, category_lists, strict=False))

    parameter_line = re.search(r"^\[categorical_feature: ([\d,]*)\]", footer, re.MULTILINE)
    declared_columns = {int(digits) for digits in re.findall(r"\d+", parameter_line[1] if parameter_line else "")}
    is_categorical = [
        column in declared_columns or (info != "none" and info[0] != "[") for column, info in enumerate(feature_infos)
    ]
    min_sizes = list(map(_compute_min_category_count, feature_infos))
    # Tests of whether a list of `size` categories can belong to `column`, the most plausible test first.
    predicates: list[Callable[[int, int], bool]] = [
        lambda column, size: is_categorical[column] and min_sizes[column] <= size,
        lambda column, size: is_categorical[column] and min_sizes[column] in (0, size),
        lambda column, size: min_sizes[column] <= size if is_categorical[column] else min_sizes[column] == size,
        lambda column, size: min_sizes[column] <= size,
    ]
    sizes = list(map(len, category_lists))
    columns = range(len(feature_infos))
    for is_compatible in predicates:
        # The assignment is unique if greedy matching gives the same result in both directions.
        forward = _match_greedily(sizes, columns, is_compatible)
        backward = _match_greedily(sizes[::-1], columns[::-1], is_compatible)
        if -1 not in forward and forward == backward[::-1]:
            return dict(zip(forward, category_lists, strict=True))
    raise ConversionError(
        "Cannot convert this model without its training data: LightGBM does not store which columns had pandas "
        f"categories. {LIKE_HINT}."
    )


def _compute_min_category_count(feature_info: str) -> float:
    """Return how many categories a column needs for its values to be codes, or infinity if they cannot be codes.

    `feature_info` is "none", a numeric range "[min:max]", or a list of codes such as "-1:2:0:1".
    """
    values = [] if feature_info == "none" else list(map(float, feature_info.strip("[]").split(":")))
    are_codes = feature_info[0] != "[" or all(value >= 0 and value.is_integer() for value in values)
    return max(values, default=-1) + 1 if are_codes else np.inf


def _match_greedily(sizes: list[int], columns: Sequence[int], is_compatible: Callable[[int, int], bool]) -> list[int]:
    """Return, for each size in order, the next compatible column, or -1 if none remains."""
    remaining_columns = iter(columns)
    return [next((column for column in remaining_columns if is_compatible(column, size)), -1) for size in sizes]
