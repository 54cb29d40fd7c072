"""The decision tree estimators."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.special import xlogy
from sklearn.base import clone
from sklearn.utils import Bunch

from boscage.data.schema import Schema
from boscage.data.table import Table
from boscage.estimators.forests.cart_base import BaseCart, CartClassifierMixin, CartRegressorMixin
from boscage.estimators.tree_base import get_category_counts
from boscage.estimators.validation import IntegerRange, StringOptions, check_parameters, resolve_seed
from boscage.formats.serialization import register_serializable
from boscage.inference.predictor import predict_leaf_indices
from boscage.jit.structs import Floats, Floats2D
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.training.cart.bootstrap import create_full_sampler
from boscage.training.cart.forest_builder import ForestBuilder
from boscage.training.cart.params import TargetMatrix
from boscage.training.cart.pruning import compute_pruning_path
from boscage.trees.model import TreeEnsemble
from boscage.trees.node_view import NodeView, compute_decision_paths, format_tree


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTree(BaseCart):
    """One tree, grown on all the rows.

    splitter : "best" or "random"
        Whether each column is split at its best threshold, or just above the value of a random row.

    tree_ : NodeView
        The tree as arrays by node, under scikit-learn's names. The splits are numbered first, then the leaves.
    max_features_ : int
        The number of columns to try at each split, resolved from `max_features`.
    """

    splitter: str = "best"

    _constraints: ClassVar = BaseCart._constraints | {"splitter": StringOptions("best", "random")}

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the tree on `X` and `y`, with the rows weighted by `sample_weight`."""
        schema, table = self._read_training_table(X)
        builder, weights, attributes = self._prepare_fit(schema, table, y, sample_weight)
        sampler = create_full_sampler(resolve_seed(self.random_state), table.n_rows)
        (result,) = builder.build_trees(sampler, range(1), weights, thread_count=1)
        self.__dict__.update(attributes, trees_=builder.build_ensemble([result.trees]))
        return self

    def _prepare_fit(
        self, schema: Schema, table: Table, y: Any, sample_weight: Any
    ) -> tuple[ForestBuilder, Floats | None, dict[str, Any]]:
        """Validate and bin the data. Return a builder, the row weights, and every fitted attribute except `trees_`."""
        check_parameters(self, self._constraints | {"criterion": self._criterion_constraint})
        targets, weights, attributes = self._read_targets(y, table.n_rows, sample_weight)
        params = self._resolve_cart_params(schema, targets, n_thresholds=1 if self.splitter == "random" else 0)
        thread_count = resolve_thread_count(self.n_jobs)
        binned_matrix = self._build_binned_matrix([table], get_category_counts(schema), weights, thread_count)
        return ForestBuilder(binned_matrix, targets, params), weights, attributes | {"schema_": schema}

    def _copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy with `attributes` set. An ensemble uses it to wrap a tree that it has built."""
        tree = copy.copy(self)
        tree.__dict__.update(attributes)
        return tree

    @property
    def tree_(self) -> NodeView:
        self._require_fitted_schema()
        return self.trees_.get_cached(NodeView, self._create_node_view)  # users' scripts read `tree_` once per node

    def _create_node_view(self, trees: TreeEnsemble) -> NodeView:
        view = NodeView.from_tree(trees)
        return replace(view, value=self._reshape_node_values(view.value[:, 0]))

    def _reshape_node_values(self, values: Floats2D) -> NDArray[np.float64]:
        """Reshape `values` from (nodes, leaf_size) to scikit-learn's (nodes, targets, classes)."""
        return values[:, :, None]

    @property
    def max_features_(self) -> int:
        check_parameters(self, self._constraints)  # they may have been set, or loaded, since the fit
        return self._resolve_max_features(self.n_features_in_)

    def get_depth(self) -> int:
        """Return the number of splits on the longest path from the root to a leaf."""
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        self._require_fitted_schema()
        return self.trees_.n_leaves

    def apply(self, X: Any) -> NDArray[np.intp]:
        """Return the index in `tree_` of each row's leaf."""
        table = self._encode_input(X)
        return predict_leaf_indices(self.trees_, table, self.n_jobs)[:, 0].astype(np.intp) + len(self.trees_.splits)

    def decision_path(self, X: Any) -> csr_matrix:
        """Return a matrix of shape (rows, nodes), with a 1 for each node on a row's path."""
        return compute_decision_paths(self.tree_, self.apply(X))

    def export_text(self, max_depth: int = 10, digits: int = 4) -> str:
        """Return the tree as indented rules, with the names and original values of its columns."""
        schema = self._require_fitted_schema()
        if not IntegerRange(0).is_satisfied_by(max_depth):
            raise ValueError(f"max_depth must be a non-negative integer; got {max_depth!r}.")
        if not IntegerRange(1).is_satisfied_by(digits):
            raise ValueError(f"digits must be a positive integer; got {digits!r}.")
        return format_tree(self.trees_, schema, lambda values: self._format_leaf(values, digits), max_depth, digits)

    def _format_leaf(self, values: Floats, digits: int) -> str:
        return ", ".join(f"{value:.{digits}g}" for value in values)

    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """Return the `ccp_alphas` at which a subtree is pruned, and the total leaf `impurities` at each of them."""
        trees = clone(self).set_params(ccp_alpha=0.0).fit(X, y, sample_weight).trees_
        children = np.column_stack([trees.splits["left"], trees.splits["right"]])
        alphas, remaining_gains = compute_pruning_path(children, trees.gains)
        targets, weights, _ = self._read_targets(y, len(np.asarray(y)), sample_weight)
        root_impurity = _compute_root_impurity(self.criterion, targets, weights)
        return Bunch(ccp_alphas=alphas, impurities=np.maximum(root_impurity - remaining_gains, 0))


def _compute_root_impurity(criterion: str, targets: TargetMatrix, weights: Floats | None) -> float:
    """Return the impurity of all the rows, averaged over the targets."""
    if len(targets.classes):
        class_totals = np.sum([np.bincount(classes, weights, targets.leaf_size) for classes in targets.classes], axis=0)
        frequencies = class_totals / class_totals.sum() * targets.n_targets
        terms = frequencies * (1 - frequencies) if criterion == "gini" else -xlogy(frequencies, frequencies) / np.log(2)
        return terms.sum() / targets.n_targets
    values = targets.values
    means = np.average(values, axis=1, weights=weights, keepdims=True)
    losses = xlogy(values, values) - xlogy(values, means) if criterion == "poisson" else (values - means) ** 2
    return np.average(losses, axis=1, weights=weights).mean()


@register_serializable("DecisionTreeClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeClassifier(CartClassifierMixin, DecisionTree):
    """A decision tree for classification.

    criterion : "gini", or "entropy" (also called "log_loss")
        The impurity measure that the splits minimize: Gini impurity or Shannon entropy.
    class_weight : dict, list of dicts for several targets, "balanced" or None
        Multiplies the sample weights of each class. "balanced" gives all classes the same total weight.
    """

    criterion: str = "gini"
    class_weight: Any = None

    _serialized_fields: ClassVar[dict[str, str]] = {"schema_": "schema_", "trees_": "trees_", "classes_": "classes_"}

    def _reshape_node_values(self, values: Floats2D) -> NDArray[np.float64]:
        return self._stack_by_target(values).transpose(0, 2, 1)

    def _format_leaf(self, values: Floats, digits: int) -> str:
        pairs = zip(self._get_classes_by_target(), self._split_by_target(values[None]), strict=True)
        return ", ".join(
            f"{classes[probabilities.argmax()]} ({probabilities.max():.0%})" for classes, probabilities in pairs
        )


@register_serializable("DecisionTreeRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeRegressor(CartRegressorMixin, DecisionTree):
    """A decision tree for regression, with one or more targets.

    criterion : "squared_error" or "poisson"
        The impurity measure that the splits minimize: squared error, or Poisson deviance for non-negative targets.
    """

    criterion: str = "squared_error"

    _serialized_fields: ClassVar[dict[str, str]] = {"schema_": "schema_", "trees_": "trees_"}
