"""Fit successive AdaBoost members to the same rows under new weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.schema import EncodedTable
from boscage.estimators.forests.decision_tree import DecisionTree
from boscage.estimators.meta.members import annotate_member_errors, clone_with_seed, fit_member
from boscage.inference.predictor import predict
from boscage.jit.structs import Floats
from boscage.numerics.rng import derive_seed
from boscage.training.cart.bootstrap import create_full_sampler
from boscage.training.tree_buffer import NOT_ONE_HOT, BinnedTrees


@dataclass
class AdaBoostMemberFitter:
    """Fits clones of any estimator through its `fit` and `predict` methods."""

    base_estimator: Any
    X: Any
    y: NDArray[Any]
    seed: int

    def fit(self, index: int, weights: Floats) -> tuple[Any, NDArray[Any]]:
        """Return member `index`, fitted with `weights`, and its predictions for the training rows."""
        member = clone_with_seed(self.base_estimator, derive_seed(self.seed, index))
        member = fit_member(member, index, self.X, self.y, weights.copy())
        with annotate_member_errors(member, index, "predict"):
            return member, np.ravel(member.predict(self.X))


class AdaBoostTreeFitter:
    """Builds every decision tree on one binned matrix, and reads its predictions from the training rows' leaves."""

    def __init__(
        self, base_tree: DecisionTree, X: EncodedTable, y: NDArray[Any], user_weights: Floats | None, seed: int
    ) -> None:
        n_rows = len(y)
        self.forest_builder, tree_weights, _ = base_tree._prepare_fit(X.schema, X.table, y, user_weights)
        self._tree_builder = self.forest_builder.create_tree_builder()
        self._tree_builder.grower.row_leaf_indices = np.zeros(n_rows, np.int32)
        self._sampler = create_full_sampler(seed, n_rows)

        # `tree_weights` is the product of `user_weights` and the tree's `class_weight`, so recover the latter by row.
        if user_weights is None:
            user_weights = np.ones(n_rows)
        self._class_weights = (
            1.0
            if tree_weights is None
            else np.divide(tree_weights, user_weights, np.ones(n_rows), where=user_weights > 0)
        )
        # The rows of a class with zero weight reach no leaf during growth, but they count toward the tree's error.
        self._table_to_predict = None if np.all(self._class_weights) else X.table

    def fit(self, index: int, weights: Floats) -> tuple[BinnedTrees, NDArray[Any]]:
        """Return tree `index`, built with `weights`, and its predictions for the training rows."""
        tree_indices = range(index, index + 1)
        tree = self._tree_builder.build_trees(self._sampler, tree_indices, weights * self._class_weights).trees
        if self._table_to_predict is not None:
            ensemble = self.forest_builder.build_ensemble([tree])
            return tree, predict(ensemble, self._table_to_predict, np.zeros(ensemble.leaf_size), 1).argmax(axis=1)

        leaf_predictions: NDArray[Any] = tree.values[:, 0]
        if len(self.forest_builder.targets.classes):
            leaf_predictions = tree.one_hot_classes.copy()
            leaf_predictions[leaf_predictions == NOT_ONE_HOT] = tree.values.argmax(axis=1)
        # A row of zero weight is in no leaf, so its index may be stale and is clipped.
        return tree, leaf_predictions.take(self._tree_builder.grower.row_leaf_indices, mode="clip")
