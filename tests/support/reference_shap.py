"""Reference Shapley values, computed from the definition by enumerating every coalition of columns."""

from itertools import product
from math import comb

import numpy as np


def predict_coalition(trees, rows, is_known):
    """Return predictions in which splits on known features follow the row, and others average by weight."""
    out = np.zeros((len(rows), trees.n_outputs))
    values = trees.values[trees.get_leaf_value_rows()]

    def compute_weight_and_mean(tree, node):
        if node < 0:
            leaf = trees.leaf_offsets[tree] + ~node
            return float(trees.leaf_weights[leaf]), values[leaf]
        split = trees.split_starts[tree] + node
        feature, test, *children = trees.splits[split].tolist()
        (left_weight, left), (right_weight, right) = (compute_weight_and_mean(tree, child) for child in children)
        weight = left_weight + right_weight
        feature_values = rows[:, feature, None]
        if not is_known[feature]:
            return weight, (left_weight * left + right_weight * right) / weight if weight else (left + right) / 2
        if trees.categorical[feature]:
            goes_left = np.isin(feature_values, trees.set_codes[trees.set_starts[test] : trees.set_starts[test + 1]])
        else:
            goes_left = feature_values <= trees.cuts[trees.cut_starts[feature] + test]
        return weight, np.where(np.where(np.isnan(feature_values), trees.missing_left[split], goes_left), left, right)

    for tree, first_output in enumerate(trees.first_outputs):
        root = 0 if trees.split_starts[tree + 1] > trees.split_starts[tree] else ~0
        out[:, first_output : first_output + trees.leaf_size] += compute_weight_and_mean(tree, root)[1]
    return out


def compute_reference_shap(trees, rows, source_columns):
    """Return the SHAP values by row, column and output, and the expected value of each output."""
    column_count = max(source_columns) + 1
    values = np.zeros((len(rows), column_count, trees.n_outputs))
    for coalition in product([True, False], repeat=column_count):
        predictions = predict_coalition(trees, rows, np.array(coalition)[source_columns])
        for column, is_known in enumerate(coalition):
            sign = 1 if is_known else -1
            values[:, column] += sign * predictions / (column_count * comb(column_count - 1, sum(coalition) - is_known))
    # The last coalition is the empty one, whose prediction is the expected value.
    return values, predictions[0]
