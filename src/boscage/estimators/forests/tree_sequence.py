"""Access to a fitted forest as a sequence of decision trees."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from boscage.estimators.forests.cart_base import BaseCart
from boscage.estimators.forests.decision_tree import DecisionTree
from boscage.inference.predictor import predict_leaf_indices
from boscage.jit.structs import Int32s


class TreeSequenceMixin(BaseCart):
    """Exposes the trees of `trees_` as fitted `DecisionTree` estimators, which are created on demand.

    estimator_ : decision tree
        An unfitted tree with the forest's parameters.
    estimators_ : list of decision trees
        Each tree as a fitted `DecisionTree`, created on first access.
    n_estimators_ : int
        The number of trees in the forest.
    """

    _tree_class: ClassVar[type[DecisionTree]]

    @property
    def estimator_(self) -> DecisionTree:
        self._require_fitted_schema()
        tree = self._tree_class(splitter="random" if hasattr(self, "n_thresholds") else "best")
        shared_names = vars(tree).keys() & vars(self).keys()
        tree.set_params(**{name: getattr(self, name) for name in shared_names})
        return tree.set_params(class_weight="balanced") if self._is_balanced_subsample() else tree

    @property
    def n_estimators_(self) -> int:
        self._require_fitted_schema()
        return self.trees_.n_trees

    @property
    def estimators_(self) -> list[DecisionTree]:
        n_trees = self.n_estimators_  # raises if the forest is not fitted
        # Users' scripts read `estimators_` once per tree.
        return list(self.trees_.get_cached(DecisionTree, lambda _: self._create_members(range(n_trees))))

    def __len__(self) -> int:
        return self.n_estimators_

    def __bool__(self) -> bool:
        return True  # the default would call `__len__`, which raises if the forest is not fitted

    def __getitem__(self, index: Any) -> Any:
        selection = range(self.n_estimators_)[index]
        if isinstance(selection, range):
            return self._create_members(selection)
        return self._create_members([selection])[0]

    def _create_members(self, tree_indices: Iterable[int]) -> list[DecisionTree]:
        base_tree = self.estimator_
        attributes = {name: getattr(self, name) for name in base_tree._serialized_fields.values() if name != "trees_"}
        return [
            base_tree._copy_with(**attributes, trees_=self.trees_.slice_trees(index, index + 1))
            for index in tree_indices
        ]

    def apply(self, X: Any) -> Int32s:
        """Return the index of each row's leaf in each tree's `tree_`, with shape (rows, trees)."""
        table = self._encode_input(X)
        leaves = predict_leaf_indices(self.trees_, table, self.n_jobs)
        leaves += np.diff(self.trees_.split_starts).astype(np.int32)
        return leaves

    def decision_path(self, X: Any) -> tuple[scipy.sparse.csr_matrix, NDArray[np.int64]]:
        """Return the trees' decision paths, stacked horizontally, and the column offset of each tree."""
        paths = scipy.sparse.hstack([tree.decision_path(X) for tree in self.estimators_], "csr")
        return paths, self.trees_.split_starts + self.trees_.leaf_offsets
