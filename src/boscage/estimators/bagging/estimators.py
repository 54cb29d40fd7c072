"""Define the bagging classifier and regressor, which accept any base estimator."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin, clone
from sklearn.utils.metaestimators import available_if

from boscage.data.indexing import count_rows
from boscage.data.targets import encode_known_labels, encode_labels, validate_numeric_target
from boscage.estimators.bagging.base import PARAMETER_CONSTRAINTS, Bagging
from boscage.estimators.bagging.fitting import BaggingData
from boscage.estimators.bagging.prediction import OutputFunction
from boscage.estimators.base import check_condition
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities
from boscage.estimators.forests.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from boscage.estimators.meta.members import clone_with_encoded_class_weight, get_estimator_tags
from boscage.estimators.meta.outputs import predict_class_probabilities, predict_class_scores, predict_class_votes
from boscage.estimators.validation import StringOptions, check_parameters
from boscage.formats.serialization import register_serializable
from boscage.inference.predictor import OutputTransform
from boscage.jit.structs import Floats, Floats2D

_VOTING_CONSTRAINTS = {"voting": StringOptions("soft", "hard")}


@register_serializable("BaggingClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class BaggingClassifier(ClassifierMixin, Bagging):
    """An ensemble of classifiers that are fitted on random samples of the rows and columns.

    voting : "soft" or "hard"
        "soft" averages the members' probabilities, and "hard" takes a majority vote. A member without `predict_proba`
        always votes.

    classes_ : array
        The class labels, sorted.
    n_classes_ : int
        The number of classes.
    oob_decision_function_ : array
        The out-of-bag probabilities of each training row, or NaN for a row that was in every member's sample. It
        requires `oob_score`.
    """

    voting: str = "soft"

    classes_: NDArray[Any] = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {**Bagging._serialized_fields, "classes_": "classes_"}

    @property
    def n_classes_(self) -> int:
        self._require_fitted_schema()
        return len(self.classes_)

    @property
    def oob_decision_function_(self) -> Floats2D:
        return self._get_out_of_bag_result("predictions")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, **fit_params: Any) -> Self:
        """Fit the members. With `groups`, groups are drawn instead of rows. `fit_params` go to each member's `fit`."""
        check_parameters(self, PARAMETER_CONSTRAINTS | _VOTING_CONSTRAINTS)
        self._validate_estimator_type("classifier")
        schema, X = self._prepare_training_input(X)
        if self._is_warm_start():
            classes = self.classes_
            class_codes = encode_known_labels(y, classes, count_rows(X))
        else:
            classes, class_codes = encode_labels(y, count_rows(X))
        data = BaggingData.from_arguments(X, class_codes, sample_weight, groups, self._route_params("fit", fit_params))
        base_estimator = clone_with_encoded_class_weight(self._get_base_estimator(), classes)
        self._fit_ensemble(base_estimator, schema, data, self._create_output_function(len(classes)))
        self.classes_ = classes
        return self

    def predict(self, X: Any, **params: Any) -> NDArray[Any]:
        """Return the most probable class. A tie goes to the first class in `classes_`."""
        params = self._route_params("predict", params)
        return self._predict_probabilities(X, params, lambda means: self.classes_.take(means.argmax(axis=1)))

    def predict_proba(self, X: Any, **params: Any) -> Floats2D:
        """Return each class's mean probability, or its fraction of the votes, in the order of `classes_`."""
        return self._predict_probabilities(X, self._route_params("predict_proba", params), np.asarray)

    def predict_log_proba(self, X: Any, **params: Any) -> Floats2D:
        """Return the logarithm of `predict_proba`."""
        probabilities = self._predict_probabilities(X, self._route_params("predict_log_proba", params), np.asarray)
        with np.errstate(divide="ignore"):
            return np.log(probabilities, out=probabilities)

    @available_if(lambda self: hasattr(self._get_base_estimator(), "decision_function"))
    def decision_function(self, X: Any, **params: Any) -> Floats:
        """Return the mean of the members' scores. A class absent from a member's sample gets its lowest score."""
        params = self._route_params("decision_function", params)
        return self._average_member_outputs(X, partial(predict_class_scores, n_classes=self.n_classes_, **params))

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_probabilities=True)

    def _predict_probabilities(self, X: Any, params: dict[str, Any], transform_output: OutputTransform) -> NDArray[Any]:
        return self._predict_mean(X, self._create_output_function(self.n_classes_), params, transform_output)

    def _create_output_function(self, n_classes: int) -> OutputFunction:
        """Return the function that computes a member's probabilities or votes. `voting` may change after `fit`."""
        check_parameters(self, _VOTING_CONSTRAINTS)
        predict = predict_class_probabilities if self.voting == "soft" else predict_class_votes
        return partial(predict, n_classes=n_classes)

    def _create_default_estimator(self) -> Any:
        return DecisionTreeClassifier()

    def _get_member_methods(self) -> dict[str, str]:
        uses_probabilities = self.voting == "soft" and hasattr(self._get_base_estimator(), "predict_proba")
        member_method = "predict_proba" if uses_probabilities else "predict"
        return {
            "predict": member_method,
            "predict_proba": member_method,
            "predict_log_proba": member_method,
            "decision_function": "decision_function",
        }

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        check_condition(self.classes_.ndim == 1, "classes_ must be one-dimensional")


@register_serializable("BaggingRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class BaggingRegressor(RegressorMixin, Bagging):
    """The mean of regressors that are fitted on random samples of the rows and columns.

    oob_prediction_ : array
        The out-of-bag prediction of each training row, or NaN for a row that was in every member's sample. It requires
        `oob_score`.
    """

    @property
    def oob_prediction_(self) -> Floats:
        return self._get_out_of_bag_result("predictions")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, **fit_params: Any) -> Self:
        """Fit the members. With `groups`, groups are drawn instead of rows. `fit_params` go to each member's `fit`."""
        check_parameters(self, PARAMETER_CONSTRAINTS)
        schema, X = self._prepare_training_input(X)
        targets = validate_numeric_target(y, count_rows(X), multi_output=True)
        if targets.shape[1:] == (1,):
            targets = validate_numeric_target(targets, len(targets))  # flattens a column, with scikit-learn's warning
        data = BaggingData.from_arguments(X, targets, sample_weight, groups, self._route_params("fit", fit_params))
        self._fit_ensemble(clone(self._get_base_estimator()), schema, data, _predict_float64)
        return self

    def predict(self, X: Any, **params: Any) -> Floats:
        """Return the mean of the members' predictions."""
        return self._predict_mean(X, _predict_float64, self._route_params("predict", params), np.asarray)

    def _can_predict_empty_input(self) -> bool:
        """Return whether the members are native. Of all meta-estimators, only this one may have several targets."""
        return self._input_container_type == "encoded"

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), output_count=get_capabilities(self.estimators_[0]).output_count)

    def _create_default_estimator(self) -> Any:
        return DecisionTreeRegressor()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = get_estimator_tags(self._get_base_estimator()).target_tags.multi_output
        return tags


def _predict_float64(member: Any, X: Any, **params: Any) -> Floats:
    return np.asarray(member.predict(X, **params), np.float64)
