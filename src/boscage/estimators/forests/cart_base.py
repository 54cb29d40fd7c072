"""The base classes of decision trees and forests.

`BaseCart` holds their shared parameters, and predicts the mean of the trees' leaf values. The two mixins encode y and
decode those means, for classification and for regression.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin

from boscage.data.schema import Schema
from boscage.data.targets import encode_known_labels, validate_sample_weight
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.chunked_prediction import predict_in_chunks
from boscage.estimators.explain import AdditiveTreeModel, TreeComponent
from boscage.estimators.tree_base import TREE_CONSTRAINTS, TreeEstimator, read_class_labels, read_regression_targets
from boscage.estimators.validation import (
    FRACTION,
    NONE,
    Constraint,
    IntegerRange,
    RealInterval,
    StringOptions,
    compute_class_weights,
    parse_monotonic_constraints,
)
from boscage.inference.predictor import OutputTransform
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.training.cart.criteria import ENTROPY, POISSON, SQUARED_ERROR
from boscage.training.cart.grower import grow_tree
from boscage.training.cart.params import CartParams, TargetMatrix

_IMPURITY_BY_CRITERION = {
    "gini": SQUARED_ERROR,
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "squared_error": SQUARED_ERROR,
    "friedman_mse": SQUARED_ERROR,  # it ranks splits in the same order
    "poisson": POISSON,
}
_FLOAT_FRACTION = Constraint(
    "a float in (0, 1]", lambda value: FRACTION.is_satisfied_by(value) and not isinstance(value, Integral)
)
_MAX_COUNT = 2**61  # more than any table's rows, and a kernel can still double it in int64


@dataclass(eq=False, repr=False, kw_only=True)
class BaseCart(MultiOutputMixin, TreeEstimator):
    """Trees that are grown until their leaves are pure, or a limit is reached.

    max_depth, max_leaf_nodes : int or None
        Limits on the size of a tree. With `max_leaf_nodes` it grows best first.
    min_samples_split, min_samples_leaf : int, or float for a fraction of the rows
        The minimum number of distinct rows in a node that is split, and in a leaf.
    min_weight_fraction_leaf : float
        The minimum fraction of a tree's total weight in a leaf.
    max_features : int, float for a fraction, "auto", "sqrt", "log2" or None for all
        The number of columns to try at each split. "auto" is 1.5 times the square root of the number of columns for
        classification, and two thirds of the columns, but at least two, for regression.
    max_split_samples : int or None
        The maximum number of rows to examine for a split. A larger node is split on a random sample of its rows.
    min_impurity_decrease, ccp_alpha : float
        The minimum impurity decrease of a split by itself, and averaged over its subtree (cost-complexity pruning).

    n_outputs_ : int
        The number of targets.
    """

    criterion: str = ""
    max_depth: int | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: int | float | str | None = None
    max_leaf_nodes: int | None = None
    max_split_samples: int | None = None
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0

    _criterion_constraint: ClassVar[Constraint]
    _category_penalty: ClassVar = 0.0  # see `CartParams`
    _precompiled_tasks: ClassVar = (grow_tree,)
    _constraints: ClassVar = TREE_CONSTRAINTS | {
        "max_depth": NONE | IntegerRange(1),
        "min_samples_split": IntegerRange(2) | _FLOAT_FRACTION,
        "min_samples_leaf": IntegerRange(1) | RealInterval("(0, 1)"),
        "min_weight_fraction_leaf": RealInterval("[0, 0.5]"),
        "max_features": NONE | StringOptions("auto", "sqrt", "log2") | IntegerRange(1) | FRACTION,
        "max_leaf_nodes": NONE | IntegerRange(2),
        "max_split_samples": NONE | IntegerRange(2),
        "min_impurity_decrease": RealInterval("[0, inf)"),
        "ccp_alpha": RealInterval("[0, inf)"),
    }

    def _read_targets(
        self, y: Any, n_rows: int, sample_weight: Any
    ) -> tuple[TargetMatrix, Floats | None, dict[str, Any]]:
        """Return the targets, the row weights including class weights, and the attributes to set on success."""
        raise NotImplementedError

    def _resolve_cart_params(
        self,
        schema: Schema,
        targets: TargetMatrix,
        n_thresholds: int,
        column_fraction: float = 1.0,
        uses_hard_voting: bool = False,
    ) -> CartParams:
        """Validate the parameters against the data, and convert their fractions to counts."""
        n_rows = max(targets.values.shape[1], targets.classes.shape[1])
        monotone_constraints = parse_monotonic_constraints(self.monotonic_cst, schema)
        has_scalar_output = len(targets.values) == 1 or targets.class_offsets.tolist() == [0, 2]
        if monotone_constraints.any() and not has_scalar_output:
            class_summary = f" with {targets.leaf_size} classes" if len(targets.classes) else ""
            raise ValueError(
                "monotonic_cst requires one target, and two classes for a classifier; "
                f"got {targets.n_targets} target(s){class_summary}."
            )
        min_leaf_rows = _resolve_count(self.min_samples_leaf, n_rows, math.ceil)
        if self.max_split_samples is not None and self.max_split_samples < 2 * min_leaf_rows:
            raise ValueError(
                f"max_split_samples must be at least twice min_samples_leaf ({min_leaf_rows} rows); "
                f"got {self.max_split_samples}."
            )
        features_per_tree = max(1, round(column_fraction * len(monotone_constraints)))
        return CartParams(
            impurity=_IMPURITY_BY_CRITERION[self.criterion],
            n_thresholds=n_thresholds,
            max_depth=self.max_depth,
            max_leaves=self.max_leaf_nodes,
            min_split_rows=_resolve_count(self.min_samples_split, n_rows, math.ceil),
            min_leaf_rows=min_leaf_rows,
            min_leaf_weight_fraction=self.min_weight_fraction_leaf,
            min_impurity_decrease=self.min_impurity_decrease,
            ccp_alpha=self.ccp_alpha,
            features_per_tree=features_per_tree,
            features_per_node=self._resolve_max_features(features_per_tree),
            max_search_rows=self.max_split_samples,
            monotone_constraints=monotone_constraints,
            uses_hard_voting=uses_hard_voting,
            balances_each_sample=self._is_balanced_subsample(),
            category_penalty=self._category_penalty,
        )

    def _is_balanced_subsample(self) -> bool:
        """Return whether the class weights are balanced within each tree's sample."""
        return False

    def _resolve_max_features(self, n_features: int) -> int:
        """Return how many of `n_features` features a node tries."""
        if self.max_features == "auto":
            return min(self._choose_max_features(n_features), n_features)
        if isinstance(self.max_features, str):
            return max(1, int({"sqrt": math.sqrt, "log2": math.log2}[self.max_features](n_features)))
        return min(_resolve_count(self.max_features or 1.0, n_features, int), n_features)

    def _choose_max_features(self, n_features: int) -> int:
        """Return the count for `max_features="auto"`, which may exceed `n_features`."""
        raise NotImplementedError

    def _predict_leaf_means(self, X: Any, transform: OutputTransform) -> NDArray[Any]:
        """Return `transform` of each row's leaf values, averaged over the trees."""
        self._require_fitted_schema()
        n_trees = float(self.trees_.n_trees)
        return predict_in_chunks(self, X, self.trees_, 0.0, lambda sums: transform(sums / n_trees), self.n_jobs)

    def _decode_leaf_means(self, means: Floats2D) -> NDArray[Any]:
        """Convert mean leaf values, of shape (rows, leaf_size), to the output of `predict`."""
        raise NotImplementedError

    def _build_additive_model(self) -> AdditiveTreeModel:
        component = TreeComponent(self.trees_, self._get_source_columns(), scale=1 / self.trees_.n_trees)
        is_single_target_classifier = isinstance(self, CartClassifierMixin) and self.n_outputs_ == 1
        return AdditiveTreeModel(
            [component],
            np.zeros(self.trees_.n_outputs),
            keeps_output_axis=is_single_target_classifier,
            is_probability_output=is_single_target_classifier,
        )

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        trees = self.trees_
        if trees.n_trees < 1 or trees.leaf_size != trees.n_outputs:
            raise ValueError(
                "trees_ must have at least one tree and leaf_size == n_outputs; "
                f"got n_trees={trees.n_trees}, leaf_size={trees.leaf_size}, n_outputs={trees.n_outputs}."
            )


def _resolve_count(count_or_fraction: float, total: int, round_function: Callable[[float], int]) -> int:
    """Return an integer as it is, up to `_MAX_COUNT`, and a float as a rounded fraction of `total`, at least 1."""
    if isinstance(count_or_fraction, Integral):
        return min(int(count_or_fraction), _MAX_COUNT)
    return max(1, round_function(min(count_or_fraction, 1) * total))


class CartClassifierMixin(ClassifierMixin, BaseCart):
    """Classification with CART trees. With several targets, `classes_` and the probabilities are lists by target.

    classes_ : array, or list of arrays for several targets
        The class labels, sorted.
    n_classes_ : int, or list of ints for several targets
        The number of classes.
    """

    _criterion_constraint: ClassVar = StringOptions("gini", "entropy", "log_loss")
    class_weight: Any
    classes_: Any

    @property
    def n_outputs_(self) -> int:
        return len(self._get_classes_by_target())

    @property
    def n_classes_(self) -> int | list[int]:
        return _unwrap_single_target([len(classes) for classes in self._get_classes_by_target()])

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each class, in the order of `classes_`."""
        return _unwrap_single_target(self._split_by_target(self._predict_leaf_means(X, np.asarray)))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`."""
        means = self._predict_leaf_means(X, np.asarray)
        with np.errstate(divide="ignore"):
            return _unwrap_single_target(self._split_by_target(np.log(means, out=means)))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row, with a column for each target if there are several."""
        return self._predict_leaf_means(X, self._decode_leaf_means)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_probabilities=True)

    def _choose_max_features(self, n_features: int) -> int:
        return math.ceil(1.5 * math.sqrt(n_features))

    def _decode_leaf_means(self, means: Floats2D) -> NDArray[Any]:
        labels = [
            classes.take(probabilities.argmax(axis=1))
            for classes, probabilities in zip(self._get_classes_by_target(), self._split_by_target(means), strict=True)
        ]
        return np.column_stack(labels) if len(labels) > 1 else labels[0]

    def _split_by_target(self, means: Floats2D) -> list[Floats2D]:
        """Return a view of the columns of `means` for each target."""
        if not isinstance(self.classes_, list):
            return [means]
        return [means[:, start:stop] for start, stop in pairwise(_compute_class_offsets(self.classes_))]

    def _stack_by_target(self, means: Floats2D) -> NDArray[np.float64]:
        """Reshape `means` to (rows, classes, targets), padded with 0 where a target has fewer classes."""
        blocks = self._split_by_target(means)
        max_classes = max(block.shape[1] for block in blocks)
        return np.dstack([np.pad(block, ((0, 0), (0, max_classes - block.shape[1]))) for block in blocks])

    def _read_targets(
        self, y: Any, n_rows: int, sample_weight: Any
    ) -> tuple[TargetMatrix, Floats | None, dict[str, Any]]:
        shape = getattr(y, "shape", None) or np.asarray(y, dtype=object).shape
        is_multi_output = len(shape) == 2 and shape[1] > 1 and not hasattr(y, "tocsr")
        columns = list(np.asarray(y).T) if is_multi_output else [y]
        if self._is_warm_start():
            classes_by_target = self._get_classes_by_target()
            _validate_warm_start_targets(len(classes_by_target), len(columns))
            codes_by_target = [
                encode_known_labels(column, classes, n_rows)
                for column, classes in zip(columns, classes_by_target, strict=True)
            ]
        else:
            encoded_columns = [read_class_labels(column, n_rows) for column in columns]
            classes_by_target = [classes for classes, _ in encoded_columns]
            codes_by_target = [codes for _, codes in encoded_columns]

        user_weights = validate_sample_weight(sample_weight, n_rows)
        weights = user_weights
        class_weights = self._resolve_class_weights(len(columns))
        for class_weight, classes, codes in zip(class_weights, classes_by_target, codes_by_target, strict=False):
            factors = compute_class_weights(class_weight, classes, codes, user_weights)[codes]
            weights = validate_sample_weight(factors * (1 if weights is None else weights), n_rows)

        class_offsets = _compute_class_offsets(classes_by_target)
        class_matrix = np.array(codes_by_target) + class_offsets[:-1, None].astype(np.int32)
        targets = TargetMatrix(values=np.empty((0, 0)), classes=class_matrix, class_offsets=class_offsets)
        return targets, weights, {"classes_": _unwrap_single_target(classes_by_target)}

    def _resolve_class_weights(self, n_targets: int) -> list[Any]:
        """Return the `class_weight` of each target, or an empty list if there is none."""
        if self.class_weight is None:
            return []
        if self._is_balanced_subsample():  # each tree then corrects the imbalance that remains in its sample
            return ["balanced"] * n_targets
        if isinstance(self.class_weight, str) or (isinstance(self.class_weight, Mapping) and n_targets == 1):
            return [self.class_weight] * n_targets
        if not isinstance(self.class_weight, list) or len(self.class_weight) != n_targets:
            raise ValueError(
                f"class_weight must be 'balanced', or a dict for each of the {n_targets} targets; "
                f"got {self.class_weight!r}."
            )
        return self.class_weight

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        classes_by_target = self._get_classes_by_target()
        for target, classes in enumerate(classes_by_target):
            if not isinstance(classes, np.ndarray) or classes.ndim != 1 or not len(classes):
                raise ValueError(f"classes_ must be a non-empty 1-D array for each target; target {target} has none.")
        class_count = _compute_class_offsets(classes_by_target)[-1]
        if class_count != self.trees_.n_outputs:
            raise ValueError(
                f"classes_ must hold trees_.n_outputs={self.trees_.n_outputs} classes in total; got {class_count}."
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class CartRegressorMixin(RegressorMixin, BaseCart):
    """Regression with CART trees, for one or more targets."""

    _criterion_constraint: ClassVar = StringOptions("squared_error", "friedman_mse", "poisson")

    @property
    def n_outputs_(self) -> int:
        self._require_fitted_schema()
        return self.trees_.n_outputs

    def predict(self, X: Any) -> Floats:
        """Return the prediction for each row, with a column for each target if there are several."""
        return self._predict_leaf_means(X, self._decode_leaf_means)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), output_count=self.n_outputs_)

    def _choose_max_features(self, n_features: int) -> int:
        return max(2 * n_features // 3, 2)  # with one, a node must split on whichever column it draws

    def _decode_leaf_means(self, means: Floats2D) -> Floats:
        return means if means.shape[1] > 1 else means[:, 0]

    def _read_targets(
        self, y: Any, n_rows: int, sample_weight: Any
    ) -> tuple[TargetMatrix, Floats | None, dict[str, Any]]:
        values = np.ascontiguousarray(read_regression_targets(y, n_rows, multi_output=True).reshape(n_rows, -1).T)
        if self.criterion == "poisson" and (values.min() < 0 or not values.any()):
            raise ValueError(
                "criterion='poisson' needs y of 0 or more, and not all 0; "
                f"got values from {values.min():g} to {values.max():g}."
            )
        if self._is_warm_start():
            _validate_warm_start_targets(self.n_outputs_, len(values))
        targets = TargetMatrix(values=values, classes=np.empty((0, 0), np.int32), class_offsets=np.zeros(1, np.int64))
        return targets, validate_sample_weight(sample_weight, n_rows), {}

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        if len(self.trees_.value_rows):
            raise ValueError(
                "trees_.value_rows must be empty, since regression leaves do not share values; "
                f"got length {len(self.trees_.value_rows)}."
            )


def _validate_warm_start_targets(fitted_count: int, target_count: int) -> None:
    if target_count != fitted_count:
        raise ValueError(
            f"With warm_start=True, y must have the same targets as before; got {target_count}, not {fitted_count}."
        )


def _compute_class_offsets(classes_by_target: list[NDArray[Any]]) -> Ints:
    return np.cumsum([0, *map(len, classes_by_target)])


def _unwrap_single_target(items_by_target: list[Any]) -> Any:
    """Return the only item for one target, and the list for several, as scikit-learn does."""
    return items_by_target if len(items_by_target) > 1 else items_by_target[0]
