"""A slow reference implementation of best-first tree growth on unbinned values.

Negative gradients have shape (n_rows, n_outputs), and hessians have shape (n_rows,). The last axis of an array of
*sums* holds the row count, the hessian, and then the negative gradient of each output.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_COUNT = 0
_HESSIAN = 1
_NEG_GRADIENTS = slice(2, None)
_TIE_TOLERANCE = 1e-9  # relative; among gains this close, the first feature wins
_MIN_RELATIVE_GAIN = 1e-13  # a gain below this fraction of the unsplit node's is rounding error


class _ReferenceLeaf(NamedTuple):
    rows: np.ndarray
    depth: int
    gain: float  # of the best split, or 0 if there is none
    goes_left: np.ndarray | None  # a mask over `rows`


@dataclass
class ReferenceGrower:
    """Grows one tree by exhaustive search. All fields but the last are the estimators' parameters of the same name."""

    max_leaf_nodes: int | None = 31
    max_depth: int | None = None
    min_samples_leaf: int = 20
    reg_alpha: float = 0.0
    reg_lambda: float = 0.0
    categorical_features: tuple = ()
    category_smoothing: float = 10.0  # smooths the order of the categories, and adds to `reg_lambda` in their gain

    def grow_tree(self, X, neg_gradients, hessians):
        """Return each row's leaf value, which is NaN if its hessian is 0, and the gains of the splits."""

        def create_leaf(rows, depth):
            if depth == self.max_depth:
                return _ReferenceLeaf(rows, depth, 0, None)
            return _ReferenceLeaf(rows, depth, *self._find_best_split(X[rows], neg_gradients[rows], hessians[rows]))

        leaves = [create_leaf(np.flatnonzero(hessians), 0)]
        gains = []
        while len(leaves) != self.max_leaf_nodes and any(leaf.gain for leaf in leaves):
            parent = leaves.pop(np.argmax([leaf.gain for leaf in leaves]))
            leaves.append(create_leaf(parent.rows[parent.goes_left], parent.depth + 1))
            leaves.append(create_leaf(parent.rows[~parent.goes_left], parent.depth + 1))
            gains.append(parent.gain)
        values = np.full(neg_gradients.shape, np.nan)
        for leaf in leaves:
            numerators = self._apply_l1_threshold(neg_gradients[leaf.rows].sum(axis=0))
            values[leaf.rows] = numerators / (hessians[leaf.rows].sum() + self.reg_lambda)
        return values, gains

    def _find_best_split(self, X, neg_gradients, hessians):
        """Return the largest gain and the mask of the rows that go left, or (0, None) if no split has a gain."""
        best_gain = 0
        best_mask = None
        row_sums = np.column_stack([np.ones(len(X)), hessians, neg_gradients])
        unsplit_gain = self._compute_leaf_gain(row_sums.sum(axis=0), 0)
        for feature, column in enumerate(X.T):
            values, value_indices = np.unique(column, return_inverse=True)  # NaN is last
            value_sums = np.column_stack([np.bincount(value_indices, channel) for channel in row_sums.T])
            if feature in self.categorical_features:
                orderings = self._compute_category_sort_keys(values, value_sums)
                extra_l2 = self.category_smoothing
            else:
                orderings = [np.nan_to_num(values, nan=missing_key) for missing_key in (np.inf, -np.inf)]
                extra_l2 = 0
            for sort_keys in orderings:
                goes_left = sort_keys <= np.unique(sort_keys)[:-1, None]  # by threshold and value
                left_sums = goes_left @ value_sums
                right_sums = ~goes_left @ value_sums
                gains = self._compute_leaf_gain(left_sums, extra_l2) + self._compute_leaf_gain(right_sums, extra_l2)
                gains -= unsplit_gain
                gains[np.minimum(left_sums[:, _COUNT], right_sums[:, _COUNT]) < self.min_samples_leaf] = 0
                if gains.max(initial=0) > max(best_gain * (1 + _TIE_TOLERANCE), _MIN_RELATIVE_GAIN * unsplit_gain):
                    best_gain = gains.max()
                    best_mask = goes_left[gains.argmax()][value_indices]
        return best_gain, best_mask

    def _compute_category_sort_keys(self, categories, category_sums):
        """Return the smoothed, centred Newton step by output and category. Infrequent categories are pooled."""
        is_infrequent = (category_sums[:, _COUNT] < self.min_samples_leaf) & ~np.isnan(categories)
        pooled_sums = category_sums.copy()
        pooled_sums[is_infrequent] = category_sums[is_infrequent].sum(axis=0)
        hessians = pooled_sums[:, _HESSIAN]
        totals = category_sums.sum(axis=0)
        centred = pooled_sums[:, _NEG_GRADIENTS].T - hessians * totals[_NEG_GRADIENTS, None] / totals[_HESSIAN]
        return centred / (hessians + self.category_smoothing)

    def _apply_l1_threshold(self, neg_gradients):
        return np.sign(neg_gradients) * np.maximum(np.abs(neg_gradients) - self.reg_alpha, 0)

    def _compute_leaf_gain(self, sums, extra_l2):
        numerators = (self._apply_l1_threshold(sums[..., _NEG_GRADIENTS]) ** 2).sum(axis=-1)
        return numerators / (sums[..., _HESSIAN] + self.reg_lambda + extra_l2)
