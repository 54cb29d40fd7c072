"""Define the voting classifier and regressor, which fit heterogeneous members on the same rows and combine them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from boscage.estimators.base import check_condition
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities
from boscage.estimators.meta.cross_fit import run_cross_fit
from boscage.estimators.meta.executor import predict_in_parallel_chunks
from boscage.estimators.meta.members import get_group_keywords
from boscage.estimators.stacking.base import NamedEnsemble
from boscage.estimators.stacking.meta_features import build_column_names
from boscage.estimators.validation import BOOLEAN, RealInterval, StringOptions, check_parameters
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Floats, Floats2D

_MEMBER_WEIGHT = RealInterval("[0, inf)")


@dataclass(eq=False, repr=False, kw_only=True)
class Voting(NamedEnsemble):
    """Base class of ensembles that combine their members by a weighted vote or mean.

    weights : list of numbers or None
        One weight for each of `estimators`. A member of weight 0 is skipped in prediction.
    """

    weights: Any = None

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, times: Any = None, **fit_params: Any
    ) -> Self:
        """Fit the members. `groups` and `times` go to those that use them, and `name__argument` to member `name`."""
        self._validate_estimators()
        self._validate_voting_parameters()
        if groups is not None and not any(map(get_group_keywords, self._get_base_estimators())):
            raise ValueError("groups was passed, but no member uses groups. Omit it.")
        arguments = self._validate_fit_arguments(X, y, sample_weight, groups, fit_params)
        arguments, _ = arguments.with_split_constraints(times, detects_copies=False, infers_order=False)
        estimators = self._clone_estimators(self._get_active_estimators(), arguments.classes)
        specs = [arguments.create_cross_fit_spec(name, estimator) for name, estimator in estimators.items()]
        results = run_cross_fit(specs, self.n_jobs, bool(self.verbose))
        self._store_members(arguments, {name: result.model for name, result in results.items()})
        return self

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the columns of `transform`."""
        self._validate_input_features(input_features)
        column_counts = [self._count_columns_per_member()] * len(self._members)
        return np.array(build_column_names(type(self).__name__, list(self._members), column_counts), object)

    def _count_columns_per_member(self) -> int:
        """Return the number of columns that each member contributes to `transform`."""
        return 1

    def _validate_voting_parameters(self) -> None:
        self._get_positive_weights()

    def _get_positive_weights(self) -> dict[str, float]:
        """Validate `weights`, and return the positive weights of the members that are not dropped, by name."""
        names = [name for name, _ in self._get_named_estimators()]
        weights = [1.0] * len(names) if self.weights is None else self.weights
        if np.shape(weights) != (len(names),) or not all(map(_MEMBER_WEIGHT.is_satisfied_by, weights)):
            raise ValueError(
                f"weights must contain a finite number >= 0 for each of the {len(names)} estimators; got {weights!r}."
            )
        active_estimators = self._get_active_estimators()
        positive_weights = {
            name: weight for name, weight in zip(names, weights, strict=True) if weight and name in active_estimators
        }
        check_condition(positive_weights, "Every member's weight is 0. At least one entry of weights must be positive.")
        return positive_weights

    def _compute_voter_outputs(self, X: Any, method: str) -> tuple[Iterator[Floats], list[float]]:
        """Return a lazy iterator over the outputs of the members with a positive weight, and those weights."""
        self._require_fitted_schema()
        weights = self._get_positive_weights()
        check_condition(weights.keys() <= self._members.keys(), "estimators has changed since fit. Call fit again.")
        return self._iterate_member_outputs(X, dict.fromkeys(weights, method)), list(weights.values())

    def _predict_mean(self, X: Any, method: str) -> Floats:
        """Return the weighted mean of the outputs of the members' `method`."""

        def predict_chunk(chunk: Any) -> Floats:
            outputs, weights = self._compute_voter_outputs(chunk, method)
            return reduce(iadd, map(np.multiply, outputs, weights)) / sum(weights)

        return predict_in_parallel_chunks(predict_chunk, X, self.estimators_, self.n_jobs)

    def _compute_all_outputs(self, X: Any, method: str) -> list[Floats]:
        """Return the output of every member, including those of weight 0."""
        self._require_fitted_schema()
        return list(self._iterate_member_outputs(X, dict.fromkeys(self._members, method)))


@register_serializable("VotingClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class VotingClassifier(ClassifierMixin, Voting):
    """An ensemble of arbitrary classifiers, combined by a majority vote or by their mean probabilities.

    voting : "hard" or "soft"
        "hard" takes a vote on the labels, and "soft" averages the probabilities. Only "soft" provides `predict_proba`.
    flatten_transform : bool
        Whether a soft vote's `transform` returns shape (rows, members * classes) instead of (members, rows, classes).

    classes_ : array
        The class labels, sorted.
    le_ : LabelEncoder
        A `LabelEncoder` that maps between labels and the class indices that the members predict.
    """

    voting: str = "hard"
    flatten_transform: bool = True

    @property
    def classes_(self) -> NDArray[Any]:
        self._require_fitted_schema()
        return self._classes

    @property
    def le_(self) -> Any:
        from sklearn.preprocessing import LabelEncoder  # slow to import

        return LabelEncoder().fit(self.classes_)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class with the most votes or the highest probability. A tie goes to the first in `classes_`."""
        if self.voting == "soft":
            class_scores = self.predict_proba(X)
        else:
            class_scores = predict_in_parallel_chunks(self._count_votes, X, self.estimators_, self.n_jobs)
        return self.classes_.take(class_scores.argmax(axis=1))

    @available_if(lambda self: self.voting == "soft")
    def predict_proba(self, X: Any) -> Floats2D:
        """Return the weighted mean of the members' probabilities. It requires `voting="soft"`."""
        return self._predict_mean(X, "predict_proba")

    def transform(self, X: Any) -> NDArray[Any]:
        """Return each member's probabilities or, for a hard vote, its predicted class index."""
        if self.voting != "soft":
            return np.column_stack(self._compute_all_outputs(X, "predict")).astype(np.intp)
        outputs = self._compute_all_outputs(X, "predict_proba")
        return np.hstack(outputs) if self.flatten_transform else np.array(outputs)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_probabilities=self.voting == "soft")

    def _count_votes(self, X: Any) -> Floats2D:
        """Return the total weight of the votes for each class, with shape (rows, classes)."""
        outputs, weights = self._compute_voter_outputs(X, "predict")
        predictions = list(outputs)
        votes = np.zeros((len(predictions[0]), len(self.classes_)))
        for class_indices, weight in zip(predictions, weights, strict=True):
            votes[np.arange(len(votes)), class_indices.astype(np.intp)] += weight
        return votes

    def _count_columns_per_member(self) -> int:
        if self.voting != "soft":
            return 1
        check_condition(
            self.flatten_transform, "get_feature_names_out requires flatten_transform=True if voting='soft'."
        )
        return len(self.classes_)

    def _validate_voting_parameters(self) -> None:
        super()._validate_voting_parameters()
        check_parameters(self, {"voting": StringOptions("hard", "soft"), "flatten_transform": BOOLEAN})
        for name, estimator in self._get_active_estimators().items():
            if self.voting == "soft" and not hasattr(estimator, "predict_proba"):
                raise ValueError(f"Member {name!r} has no predict_proba. Calibrate it, or set voting='hard'.")


@register_serializable("VotingRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class VotingRegressor(RegressorMixin, Voting):
    """The weighted mean of arbitrary regressors."""

    def predict(self, X: Any) -> Floats:
        """Return the weighted mean of the members' predictions."""
        return self._predict_mean(X, "predict")

    def transform(self, X: Any) -> Floats2D:
        """Return the members' predictions, with one column for each member."""
        return np.column_stack(self._compute_all_outputs(X, "predict"))

    def _get_capabilities(self) -> ModelCapabilities:
        output_count = max(get_capabilities(member).output_count for member in self.estimators_)
        return replace(super()._get_capabilities(), output_count=output_count)
