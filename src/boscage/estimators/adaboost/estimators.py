"""AdaBoost: SAMME for classification (Zhu et al., 2009) and AdaBoost.R2 for regression (Drucker, 1997)."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, RegressorMixin

from boscage.data.indexing import count_rows
from boscage.estimators.adaboost.base import ADABOOST_CONSTRAINTS, AdaBoost
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.chunked_prediction import predict_in_chunks
from boscage.estimators.explain import AdditiveTreeModel, TreeComponent, create_not_explainable_error
from boscage.estimators.forests.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from boscage.estimators.meta.members import annotate_member_errors, clone_with_encoded_class_weight
from boscage.estimators.meta.outputs import predict_class_votes
from boscage.estimators.tree_base import read_class_labels, read_regression_targets, require_two_classes
from boscage.estimators.validation import StringOptions, check_parameters
from boscage.formats.serialization import register_serializable
from boscage.inference.predictor import OutputTransform
from boscage.jit.decorators import kernel
from boscage.jit.structs import Floats, Floats2D
from boscage.numerics.quantiles import select_quantile
from boscage.objectives.links import compute_softmax
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import compute_segment_ids

# The losses of AdaBoost.R2, as functions of the absolute errors divided by the largest.
_REGRESSION_LOSSES: dict[str, Callable[[Floats], Floats]] = {
    "linear": np.asarray,
    "square": np.square,
    "exponential": lambda relative_errors: -np.expm1(-relative_errors),
}


@register_serializable("AdaBoostClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class AdaBoostClassifier(ClassifierMixin, AdaBoost):
    """AdaBoost for classification (SAMME). The default base estimator is a `DecisionTreeClassifier` of depth 1.

    classes_ : array
        The class labels, sorted.
    n_classes_ : int
        The number of classes.
    """

    classes_: NDArray[Any] = field(init=False)
    _voting_trees: TreeEnsemble | None = field(init=False)  # derived from `_trees`

    _serialized_fields: ClassVar[dict[str, str]] = {**AdaBoost._serialized_fields, "classes_": "classes_"}

    @property
    def n_classes_(self) -> int:
        self._require_fitted_schema()
        return len(self.classes_)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the members in sequence, starting from the row weights `sample_weight`."""
        check_parameters(self, ADABOOST_CONSTRAINTS)
        self._validate_estimator_type("classifier")
        schema, X = self._infer_input_schema(X)
        classes, codes = read_class_labels(y, count_rows(X))
        require_two_classes(classes)

        def compute_row_losses(predictions: NDArray[Any], weights: Floats) -> tuple[Floats, float]:
            return (predictions != codes).astype(np.float64), len(classes) - 1

        base_estimator = clone_with_encoded_class_weight(self._get_base_estimator(), classes)
        self._fit_members(base_estimator, schema, X, codes, sample_weight, compute_row_losses)
        self.classes_ = classes
        self._voting_trees = self._build_voting_trees()
        return self

    def predict_proba(self, X: Any) -> Floats2D:
        """Return the probabilities that minimise the exponential loss: the softmax of the classes' weighted votes."""
        return self._predict_votes(X, compute_softmax)

    def predict_log_proba(self, X: Any) -> Floats2D:
        """Return the logarithm of `predict_proba`."""
        return self._predict_votes(X, partial(log_softmax, axis=1))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class with the largest weighted vote."""
        return self._predict_votes(X, lambda votes: self._select_labels(compute_softmax(votes)))

    def decision_function(self, X: Any) -> Floats:
        """Return each class's fraction of the votes, centred on 0. For two classes, twice the margin of the second."""
        return self._predict_votes(X, _compute_margins)

    def staged_predict_proba(self, X: Any) -> Iterator[Floats2D]:
        """Yield the result of `predict_proba` after each member."""
        return map(compute_softmax, self._iterate_staged_votes(X))

    def staged_predict(self, X: Any) -> Iterator[NDArray[Any]]:
        """Yield the result of `predict` after each member."""
        return map(self._select_labels, self.staged_predict_proba(X))

    def staged_decision_function(self, X: Any) -> Iterator[Floats]:
        """Yield the result of `decision_function` after each member."""
        return map(_compute_margins, self._iterate_staged_votes(X))

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """Yield the accuracy on `X` and `y` after each member."""
        from sklearn.metrics import accuracy_score  # slow to import

        return (accuracy_score(y, labels, sample_weight=sample_weight) for labels in self.staged_predict(X))

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(), has_probabilities=True, has_shap_values=self._voting_trees is not None
        )

    def _select_labels(self, probabilities: Floats2D) -> NDArray[Any]:
        return self.classes_.take(probabilities.argmax(axis=1))

    def _create_default_estimator(self) -> Any:
        return DecisionTreeClassifier(max_depth=1)

    def _build_voting_trees(self) -> TreeEnsemble | None:
        """Return `_trees` with each leaf holding its tree's weight at its predicted class, so that votes are sums."""
        trees = self._trees
        if trees is None:
            return None
        votes = np.zeros((trees.n_leaves, trees.leaf_size))
        leaf_classes = trees.values.argmax(axis=1)[trees.get_leaf_value_rows()]
        votes[np.arange(len(votes)), leaf_classes] = self.estimator_weights_[compute_segment_ids(trees.leaf_offsets)]
        return replace(trees, values=votes, value_rows=np.empty(0, np.int32))

    def _predict_votes(self, X: Any, transform: OutputTransform) -> NDArray[Any]:
        """Return `transform` of the weighted votes of all members, which have shape (rows, classes)."""
        self._require_fitted_schema()
        if self._voting_trees is None:
            (final_votes,) = deque(self._iterate_staged_votes(X), maxlen=1)
            return transform(final_votes)
        return predict_in_chunks(self, X, self._voting_trees, 0.0, transform, self._get_tree_n_jobs())

    def _iterate_staged_votes(self, X: Any) -> Iterator[Floats2D]:
        """Yield the cumulative weighted votes after each member."""
        X = self._align_input(X)
        votes = np.zeros((count_rows(X), self.n_classes_))
        for index, (member, weight) in enumerate(zip(self.estimators_, self.estimator_weights_, strict=True)):
            with annotate_member_errors(member, index, "predict"):
                votes = votes + weight * predict_class_votes(member, X, self.n_classes_)
            yield votes

    def _build_additive_model(self) -> AdditiveTreeModel:
        """Express `decision_function`, which is linear in the votes, as a sum of trees."""
        if self._voting_trees is None:
            raise create_not_explainable_error(self, "its members are not Boscage's decision trees")
        n_classes = self.n_classes_
        total_weight = self.estimator_weights_.sum()
        scale = n_classes / (n_classes - 1) / total_weight
        component = TreeComponent(self._voting_trees, np.arange(self.n_features_in_), scale=scale)
        if n_classes == 2:  # the margin is 4 * (the second class's fraction of the votes) - 2
            component = replace(component, scale=4 / total_weight, output_mapping=np.array([-1, 0]))
            return AdditiveTreeModel([component], np.array([-2.0]))
        return AdditiveTreeModel([component], np.full(n_classes, -1 / (n_classes - 1)))

    def _get_member_attributes(self) -> dict[str, Any]:
        return {"classes_": np.arange(self.n_classes_)}

    def _get_leaf_size(self) -> int:
        return len(self.classes_)

    def _validate_loaded_state(self) -> None:
        if self.classes_.ndim != 1 or len(self.classes_) < 2:
            raise ValueError(f"classes_ must be a 1-D array of at least two labels; got shape {self.classes_.shape}.")
        super()._validate_loaded_state()
        self._voting_trees = self._build_voting_trees()


def _compute_margins(votes: Floats2D) -> Floats:
    """Convert weighted votes to the output of `AdaBoostClassifier.decision_function`."""
    n_classes = votes.shape[1]
    fractions = votes / votes.sum(axis=1, keepdims=True)
    if n_classes == 2:
        return 2 * (fractions[:, 1] - fractions[:, 0])
    return (n_classes * fractions - 1) / (n_classes - 1)


@register_serializable("AdaBoostRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class AdaBoostRegressor(RegressorMixin, AdaBoost):
    """AdaBoost.R2: the weighted median of regressors, by default `DecisionTreeRegressor`s of depth 3.

    loss : "linear", "square" or "exponential"
        The function of a row's absolute error, divided by the largest, by which its weight is updated.
    """

    loss: str = "linear"

    _multi_output_trees: TreeEnsemble | None = field(init=False)  # derived from `_trees`

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the members in sequence, starting from the row weights `sample_weight`."""
        check_parameters(self, ADABOOST_CONSTRAINTS | {"loss": StringOptions(*_REGRESSION_LOSSES)})
        self._validate_estimator_type("regressor")
        schema, X = self._infer_input_schema(X)
        targets = read_regression_targets(y, count_rows(X))

        def compute_row_losses(predictions: Floats, weights: Floats) -> tuple[Floats, float]:
            absolute_errors = np.abs(predictions - targets) * (weights > 0)
            return _REGRESSION_LOSSES[self.loss](absolute_errors / (absolute_errors.max() or 1)), 1

        self._fit_members(self._get_base_estimator(), schema, X, targets, sample_weight, compute_row_losses)
        self._multi_output_trees = self._build_multi_output_trees()
        return self

    def predict(self, X: Any) -> Floats:
        """Return the median of the members' predictions, weighted by `estimator_weights_`."""
        return self._predict_members(
            X, lambda predictions: _compute_weighted_medians(predictions, self.estimator_weights_)
        )

    def staged_predict(self, X: Any) -> Iterator[Floats]:
        """Yield the result of `predict` after each member."""
        member_predictions = self._predict_members(X, np.asarray)
        weights = self.estimator_weights_
        return (
            _compute_weighted_medians(member_predictions[:, :count], weights[:count])
            for count in range(1, len(weights) + 1)
        )

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """Yield the R² on `X` and `y` after each member."""
        from sklearn.metrics import r2_score  # slow to import

        return (r2_score(y, predictions, sample_weight=sample_weight) for predictions in self.staged_predict(X))

    def _create_default_estimator(self) -> Any:
        return DecisionTreeRegressor(max_depth=3)

    def _build_additive_model(self) -> AdditiveTreeModel:
        raise create_not_explainable_error(self, "it predicts the weighted median of its members, not their sum")

    def _build_multi_output_trees(self) -> TreeEnsemble | None:
        """Return `_trees` with a separate output for each tree, so that one pass predicts with all members."""
        trees = self._trees
        if trees is None:
            return None
        return replace(trees, n_outputs=trees.n_trees, first_outputs=np.arange(trees.n_trees, dtype=np.int32))

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        self._multi_output_trees = self._build_multi_output_trees()

    def _predict_members(self, X: Any, transform: OutputTransform) -> NDArray[Any]:
        """Return `transform` of the members' predictions, which have shape (rows, members)."""
        self._require_fitted_schema()
        if self._multi_output_trees is not None:  # adding to -0.0 preserves the sign of a zero
            return predict_in_chunks(self, X, self._multi_output_trees, -0.0, transform, self._get_tree_n_jobs())
        X = self._align_input(X)
        member_predictions = np.empty((count_rows(X), len(self._members)))
        for index, member in enumerate(self._members):
            with annotate_member_errors(member, index, "predict"):
                member_predictions[:, index] = np.ravel(member.predict(X))
        return transform(member_predictions)


def _compute_weighted_medians(member_predictions: Floats2D, weights: Floats) -> Floats:
    """Return the weighted median of each row of `member_predictions`."""
    medians = np.empty(len(member_predictions))
    _select_medians(np.ascontiguousarray(member_predictions), weights.copy(), np.empty((2, len(weights))), medians)
    return medians


@kernel
def _select_medians(member_predictions: Floats2D, weights: Floats, scratch: Floats2D, medians: Floats) -> None:
    for row in range(len(medians)):
        for member in range(len(weights)):  # `select_quantile` reorders its input
            scratch[0, member] = member_predictions[row, member]
            scratch[1, member] = weights[member]
        medians[row] = select_quantile(scratch[0], scratch[1], 0.5)
