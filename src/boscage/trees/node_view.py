"""Views of a single tree for inspection: scikit-learn's node arrays, decision paths and text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from boscage.data.schema import Schema
from boscage.jit.structs import Bools, Floats, Ints
from boscage.trees.model import TreeEnsemble

# scikit-learn's `TREE_LEAF` and `TREE_UNDEFINED`.
_NO_CHILD = -1
_UNDEFINED = -2
_MAX_LISTED_CATEGORIES = 8
_MAX_SIGNIFICANT_DIGITS = 17
_MIN_WEIGHT_DIGITS = 7
_EPOCH = datetime(1970, 1, 1)
# The range of `datetime`, from year 1 to year 9999, in seconds since the epoch.
_MIN_TIMESTAMP = -62135596800
_MAX_TIMESTAMP = 253402300799


@dataclass(frozen=True, eq=False)
class NodeView:
    """One tree as arrays indexed by node, with the attribute names of scikit-learn's `tree_`.

    The splits precede the leaves, so the root is node 0. The threshold of a categorical split is NaN.
    """

    children_left: Ints
    children_right: Ints
    feature: Ints
    threshold: Floats
    missing_go_to_left: Bools
    weighted_n_node_samples: Floats
    value: NDArray[np.float64]  # Indexed by node, output and class. `from_tree` puts all values under one output.
    max_depth: int

    @classmethod
    def from_tree(cls, tree: TreeEnsemble) -> "NodeView":
        """Build the view of an ensemble with one tree. A split's value is the weighted mean of its children's."""
        splits = tree.splits
        split_count = len(splits)

        def append_leaves(split_values: NDArray[Any], leaf_value: float) -> NDArray[Any]:
            return np.concatenate([split_values, np.full(split_count + 1, leaf_value, split_values.dtype)])

        left, right = (
            np.where(children < 0, split_count + ~children, children).astype(np.int64)
            for children in (splits["left"], splits["right"])
        )
        is_numeric = ~tree.categorical[splits["feature"]]
        thresholds = np.full(split_count, np.nan)
        thresholds[is_numeric] = tree.cuts[(tree.cut_starts[splits["feature"]] + splits["test"])[is_numeric]]
        weights = np.concatenate([np.zeros(split_count), tree.leaf_weights])
        values = np.concatenate([np.zeros((split_count, tree.leaf_size)), tree.values[tree.get_leaf_value_rows()]])
        splits_by_depth = []
        nodes = np.arange(min(split_count, 1))
        while len(nodes):
            splits_by_depth.append(nodes)
            nodes = np.concatenate([left[nodes], right[nodes]])
            nodes = nodes[nodes < split_count]
        for nodes in reversed(splits_by_depth):
            weights[nodes] = weights[left[nodes]] + weights[right[nodes]]
            left_fractions = (weights[left[nodes]] / np.maximum(weights[nodes], 1e-300))[:, None]
            values[nodes] = left_fractions * values[left[nodes]] + (1 - left_fractions) * values[right[nodes]]
        return cls(
            children_left=append_leaves(left, _NO_CHILD),
            children_right=append_leaves(right, _NO_CHILD),
            feature=append_leaves(splits["feature"].astype(np.int64), _UNDEFINED),
            threshold=append_leaves(thresholds, _UNDEFINED),
            missing_go_to_left=append_leaves(tree.missing_left, False),
            weighted_n_node_samples=weights,
            value=values[:, None],
            max_depth=len(splits_by_depth),
        )

    @property
    def node_count(self) -> int:
        return len(self.feature)

    @property
    def n_leaves(self) -> int:
        return (self.node_count + 1) // 2


def compute_decision_paths(view: NodeView, leaf_nodes: Ints) -> csr_matrix:
    """Return an indicator matrix of rows by nodes, with a 1 for each node from the root to `leaf_nodes[row]`."""
    splits = np.arange(view.n_leaves - 1)
    parents = np.full(view.node_count, _NO_CHILD)
    parents[view.children_left[splits]] = splits
    parents[view.children_right[splits]] = splits
    rows, nodes = np.arange(len(leaf_nodes)), leaf_nodes
    entries = [(rows, nodes)]
    while len(rows):
        has_parent = nodes > 0
        rows, nodes = rows[has_parent], parents[nodes[has_parent]]
        entries.append((rows, nodes))
    rows, nodes = map(np.concatenate, zip(*entries, strict=True))
    return csr_matrix((np.ones(len(rows), np.int64), (rows, nodes)), shape=(len(leaf_nodes), view.node_count))


def format_tree(
    tree: TreeEnsemble, schema: Schema, format_value: Callable[[Floats], str], max_depth: int, digits: int
) -> str:
    """Return one indented line for each node down to `max_depth`, in depth-first order.

    Leaves and truncated subtrees also show their weight, and their value as `format_value` formats it.
    """
    view = NodeView.from_tree(tree)
    weight_digits = max(digits, _MIN_WEIGHT_DIGITS)
    lines = []
    stack = [(0, 0, "all rows")]
    while stack:
        node, depth, condition = stack.pop()
        line = "|  " * depth + condition
        summary = f"{format_value(view.value[node, 0])}, weight {view.weighted_n_node_samples[node]:.{weight_digits}g}"
        if view.children_left[node] == _NO_CHILD:
            line += f": {summary}"
        elif depth == max_depth:
            line += f": {summary} ..."
        elif depth < max_depth:
            left_condition, right_condition = _format_conditions(tree, schema, node, view.threshold[node], digits)
            stack.append((view.children_right[node], depth + 1, right_condition))
            stack.append((view.children_left[node], depth + 1, left_condition))
        lines.append(line)
    return "\n".join(lines)


def _format_conditions(tree: TreeEnsemble, schema: Schema, split: int, threshold: float, digits: int) -> list[str]:
    """Return the conditions under which a row goes left and right at `split`."""
    feature = tree.splits["feature"][split]
    column = schema.columns[feature]
    name = f"x{feature}" if column.name is None else column.name
    if threshold == np.inf:
        return [f"{name} is present", f"{name} is missing"]
    if column.kind == "category":
        set_index = tree.splits["test"][split]
        codes = tree.set_codes[tree.set_starts[set_index] : tree.set_starts[set_index + 1]]
        labels = [repr(column.categories[code]) for code in codes[:_MAX_LISTED_CATEGORIES]]
        if len(codes) > _MAX_LISTED_CATEGORIES:
            labels.append(f"and {len(codes) - _MAX_LISTED_CATEGORIES} more")
        set_text = "{" + ", ".join(labels) + "}"
        conditions = [f"{name} in {set_text}", f"{name} not in {set_text}"]
    else:
        if column.kind == "datetime" and _MIN_TIMESTAMP <= threshold <= _MAX_TIMESTAMP:
            threshold_text = (_EPOCH + timedelta(seconds=threshold)).isoformat(" ", "seconds")
        else:
            threshold_text = _format_threshold(threshold, digits)
        conditions = [f"{name} <= {threshold_text}", f"{name} > {threshold_text}"]
    conditions[0 if tree.missing_left[split] else 1] += " or missing"
    return conditions


def _format_threshold(threshold: float, digits: int) -> str:
    """Format `threshold` with `digits` digits in addition to its integer digits, so 2021.5 is not shown as 2022."""
    integer_digits = math.ceil(math.log10(max(abs(threshold), 1)))
    return f"{threshold:.{min(digits + integer_digits, _MAX_SIGNIFICANT_DIGITS)}g}"
