"""A reader for XGBoost's model document, which is saved as JSON or UBJSON.

XGBoost rounds each value to float32 and then compares it with `<`.
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from boscage.formats.converters import ubjson
from boscage.formats.converters.intermediate import (
    MAX_COLUMNS,
    MAX_OUTPUTS,
    ImportedModel,
    ImportedTree,
    Link,
    check_convertible,
    widen_float32_thresholds,
)
from boscage.formats.converters.reference_columns import LIKE_HINT, ReferenceColumns, read_reference_columns
from boscage.jit.structs import Floats
from boscage.utils.offsets import compute_offsets

_LINKS_BY_OBJECTIVE: dict[str, Link] = {
    **dict.fromkeys(["reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror"], "identity"),
    **dict.fromkeys(["reg:absoluteerror", "reg:quantileerror", "binary:logitraw"], "identity"),
    **dict.fromkeys(["rank:pairwise", "rank:ndcg", "rank:map"], "identity"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"], "log"),
    **dict.fromkeys(["binary:logistic", "reg:logistic"], "logit"),
    **dict.fromkeys(["multi:softmax", "multi:softprob"], "softmax"),
    "binary:hinge": "step",
}
_BINARY_OBJECTIVES = ("binary:logistic", "binary:hinge")
_MIN_BASE_PROBABILITY = np.float32(1e-6)  # XGBoost clips a base score to this distance from 0 and 1 since version 3.2


def read_estimator(model: Any, like: Any, missing: float | None) -> ImportedModel:
    """Read a fitted `XGBModel`. `missing` defaults to the estimator's parameter."""
    document = ubjson.parse_document(bytes(model.get_booster().save_raw("ubj")))
    return read_document(document, like, model.missing if missing is None else missing, hasattr(model, "classes_"))


def read_booster(booster: Any, like: Any, missing: float | None) -> ImportedModel:
    """Read a `Booster`."""
    return read_document(ubjson.parse_document(bytes(booster.save_raw("ubj"))), like, missing)


def read_document(document: Any, like: Any, missing: float | None, is_classifier: bool | None = None) -> ImportedModel:
    """Read a parsed model document.

    `is_classifier` is None unless the model is one of XGBoost's scikit-learn estimators. Only those stop predicting at
    the best iteration.
    """
    learner = document.get("Model", document)["learner"]
    parameters = learner["learner_model_param"]
    booster = learner["gradient_booster"]
    objective = learner["objective"]["name"]
    booster_name = booster["name"]
    check_convertible(booster_name in ("gbtree", "dart"), f"XGBoost's booster {booster_name!r}, which has no trees")
    check_convertible(objective in _LINKS_BY_OBJECTIVE, f"XGBoost's objective {objective!r}")
    n_columns = int(parameters["num_feature"])
    n_outputs = max(int(parameters["num_class"]), int(parameters.get("num_target", 1)))
    check_convertible(0 < n_columns <= MAX_COLUMNS, f"a model of {n_columns:,} columns: the limit is {MAX_COLUMNS:,}")
    check_convertible(0 < n_outputs <= MAX_OUTPUTS, f"a model of {n_outputs:,} outputs: the limit is {MAX_OUTPUTS:,}")

    attributes = learner.get("attributes", {})
    model = booster.get("gbtree", booster)["model"]
    version = list(document.get("version", ()))
    link = _LINKS_BY_OBJECTIVE[objective]
    if objective == "reg:quantileerror" and version >= [3, 4]:
        link = "sorted"  # these versions sort the quantiles, so that they never cross
    if is_classifier is None and "scikit_learn" in attributes:  # the file was saved by an estimator
        is_classifier = "classifier" in attributes["scikit_learn"].lower()

    tree_weights = booster.get("weight_drop", model.get("weight_drop", [1.0] * len(model["trees"])))
    tree_records = list(zip(model["trees"], model["tree_info"], tree_weights, strict=True))
    if is_classifier is not None and "best_iteration" in attributes:
        tree_records = tree_records[: _count_trees(model, int(attributes["best_iteration"]) + 1, n_outputs)]
    reference = read_reference_columns(like, learner.get("feature_names") or None, n_columns)
    min_probability = _MIN_BASE_PROBABILITY if version >= [3, 2] else np.float32(0)
    imported = ImportedModel(
        library="XGBoost",
        n_columns=n_columns,
        feature_names=reference.feature_names,
        categories=_read_categories(learner, model, reference),
        trees=[_read_tree(tree, int(output_index), float(weight)) for tree, output_index, weight in tree_records],
        baseline=_parse_baseline(parameters["base_score"], link, min_probability) + np.zeros(n_outputs),
        link=link,
    )
    if link == "softmax":
        imported = replace(imported, classes=np.arange(n_outputs))
    elif is_classifier or (is_classifier is None and n_outputs == 1 and objective in _BINARY_OBJECTIVES):
        imported = replace(imported, classes=[np.arange(2)] * n_outputs if n_outputs > 1 else np.arange(2))
    if missing is None or np.isnan(missing):
        return imported
    return replace(imported, missing_range=_compute_missing_range(missing), missing_range_columns=range(n_columns))


def _compute_missing_range(missing: float) -> tuple[float, float]:
    """Return the smallest and the largest float64 that round to the same float32 as `missing`."""
    sentinel = np.array([missing], np.float32)
    largest_below = widen_float32_thresholds(np.nextafter(sentinel, -np.inf))
    minimum = np.where(sentinel == -np.inf, -np.inf, np.nextafter(largest_below, np.inf))
    return minimum[0], widen_float32_thresholds(sentinel)[0]


def _count_trees(model: Any, n_iterations: int, n_outputs: int) -> int:
    """Return the number of trees in the first `n_iterations` boosting iterations."""
    if "iteration_indptr" in model:
        return int(model["iteration_indptr"][: n_iterations + 1][-1])
    return n_iterations * n_outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))


def _parse_baseline(base_score: str, link: Link, min_probability: np.float32) -> Floats:
    """Return `base_score`, which is one number or a list, as raw scores.

    It is stored on the scale of the predictions, except for softmax, where it is a raw score already.
    """
    scores = np.array(base_score.strip("[]").split(","), np.float32)
    if link == "logit":
        scores = -np.log(1 / scores.clip(min_probability, 1 - min_probability) - 1)
    elif link == "log":
        scores = np.log(scores)
    return scores.astype(np.float64)


def _read_tree(tree: Any, output_index: int, tree_weight: float) -> ImportedTree:
    """Read one tree, and multiply its leaf values by `tree_weight`, which differs from 1 only for DART."""
    left_children = np.array(tree["left_children"], np.int64)
    right_children = np.array(tree["right_children"], np.int64)
    split_conditions = np.array(tree["split_conditions"], np.float32)
    leaf_size = int(tree["tree_param"]["size_leaf_vector"])
    if leaf_size <= 1:
        values = split_conditions[:, None]
    elif "leaf_weights" in tree:  # the right child of a leaf is then its row index in `leaf_weights`
        leaf_rows = np.where(left_children < 0, right_children, 0)
        values = np.array(tree["leaf_weights"], np.float32).reshape(-1, leaf_size)[leaf_rows]
    else:
        values = np.array(tree["base_weights"], np.float32).reshape(-1, leaf_size)

    categorical_nodes = np.array(tree.get("categories_nodes", []), np.int64)
    codes = np.array(tree.get("categories", []), np.int64)
    set_offsets = compute_offsets(np.array(tree.get("categories_sizes", []), np.int64))
    if not (
        np.array_equal(categorical_nodes, np.flatnonzero(tree.get("split_type", [])))
        and set_offsets[-1] == len(codes)
        and np.array_equal(set_offsets[:-1], tree.get("categories_segments", []))
    ):
        raise ValueError(
            "categories, categories_nodes, categories_segments, categories_sizes and split_type are inconsistent"
        )
    category_sets = (codes[start:stop] for start, stop in itertools.pairwise(set_offsets))

    # The children are swapped in two cases. XGBoost sends the codes in a category set to the right. And a threshold of
    # -inf sends every number to the right, which `<=` can express only as sending every number to the left.
    is_swapped = split_conditions == -np.inf
    is_swapped[categorical_nodes] = True
    is_swapped &= left_children >= 0
    return ImportedTree(
        left_children=np.where(is_swapped, right_children, left_children),
        right_children=np.where(is_swapped, left_children, right_children),
        features=np.array(tree["split_indices"], np.int64),
        thresholds=np.where(is_swapped, np.inf, widen_float32_thresholds(np.nextafter(split_conditions, -np.inf))),
        missing_left=np.array(tree["default_left"], bool) ^ is_swapped,
        gains=np.array(tree.get("loss_changes", np.zeros(len(left_children))), np.float64),
        weights=np.array(tree.get("sum_hessian", np.ones(len(left_children))), np.float64),
        values=values.astype(np.float64) * tree_weight,
        category_sets=dict(zip(categorical_nodes.tolist(), category_sets, strict=True)),
        first_output=output_index,
    )


def _read_categories(learner: Any, model: Any, reference: ReferenceColumns) -> dict[int, list[Any]]:
    """Return the categories by column index, from the model if it stores them and otherwise from `reference`."""
    if "cats" in model:
        names = reference.feature_names
        return {
            column: _decode_categories(encoding, reference.categories.get(column), names[column] if names else column)
            for column, encoding in enumerate(model["cats"]["enc"])
            if len(encoding["values"])
        }
    # XGBoost stored no categories before version 3.1. Reading a frame's values as codes would be silently wrong.
    columns = [column for column, feature_type in enumerate(learner.get("feature_types", [])) if feature_type == "c"]
    check_convertible(
        reference.has_frame or not (columns and reference.feature_names),
        f"this model without its training data: XGBoost stored no categories before version 3.1. {LIKE_HINT}",
    )
    return {column: reference.categories[column] for column in columns if column in reference.categories}


def _decode_categories(encoding: Any, reference_categories: list[Any] | None, column_name: str | int) -> list[Any]:
    """Return the categories of one column, which `encoding` stores as integers, or as UTF-8 bytes with offsets."""
    if "offsets" not in encoding:
        return np.array(encoding["values"], np.int64).tolist()
    content = np.array(encoding["values"]).astype(np.uint8).tobytes()
    offsets = list(map(int, encoding["offsets"]))
    if offsets[0] or offsets[-1] != len(content) or offsets != sorted(offsets):
        raise ValueError(f"the category offsets of column {column_name!r} must ascend from 0 to {len(content)}")
    if content.isascii():
        return [content[start:stop].decode() for start, stop in itertools.pairwise(offsets)]
    # For pandas input, XGBoost uses character counts as byte counts, so the offsets drift and the content is truncated.
    # The stored data can then only be used to verify the reference categories.
    categories = list(map(str, reference_categories or ()))
    character_counts = list(map(len, categories))
    byte_counts = [len(category.encode()) for category in categories]
    has_matching_lengths = np.diff(offsets).tolist() in (character_counts, byte_counts)
    mismatch_hint = "" if reference_categories is None else ". Those passed have other categories than the fit had"
    check_convertible(
        has_matching_lengths and "".join(categories).encode().startswith(content),
        f"column {column_name!r} without its training data: XGBoost truncates categories with non-ASCII characters. "
        f"{LIKE_HINT}{mismatch_hint}",
    )
    return categories
