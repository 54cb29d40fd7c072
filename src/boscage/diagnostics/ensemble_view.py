"""Present a fitted ensemble as named, weighted members whose predictions are computed on demand.

The ensemble may be Boscage's or scikit-learn's, also inside a pipeline or a search, or a dict or list of fitted models.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from boscage.data.indexing import select_subset
from boscage.data.schema import EncodedTable
from boscage.diagnostics.ground_truth import encode_one_hot
from boscage.estimators.adaboost.base import AdaBoost
from boscage.estimators.bagging.base import Bagging
from boscage.estimators.bagging.fitting import drop_identity_selection
from boscage.estimators.base import TableEstimator, check_condition
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.meta.members import MetaEstimator, annotate_member_errors, is_native
from boscage.estimators.meta.outputs import compute_member_output
from boscage.estimators.meta.training_overlap import unwrap_estimator
from boscage.estimators.stacking.estimators import Stacking
from boscage.estimators.stacking.prefit import wrap_with_class_indices
from boscage.estimators.stacking.voting import Voting
from boscage.jit.structs import Floats

# Each family has the same fitted attributes in Boscage and in scikit-learn.
ADABOOST_CLASSES = (AdaBoost, ensemble.AdaBoostClassifier, ensemble.AdaBoostRegressor)
_BAGGING_CLASSES = (Bagging, ensemble.BaggingClassifier, ensemble.BaggingRegressor)
_STACKING_CLASSES = (Stacking, ensemble.StackingClassifier, ensemble.StackingRegressor)
_VOTING_CLASSES = (Voting, ensemble.VotingClassifier, ensemble.VotingRegressor)

# These scikit-learn ensembles convert X to an array before their members receive it.
_ARRAY_INPUT_ENSEMBLES = tuple(
    getattr(ensemble, family + suffix)
    for family in ("RandomForest", "ExtraTrees", "Bagging", "AdaBoost")
    for suffix in ("Classifier", "Regressor")
)


@dataclass(frozen=True)
class EnsembleView:
    """The members of an ensemble, bound to one table of rows."""

    member_names: list[str]
    classes: NDArray[Any]  # empty for regression
    weights: Floats | None  # None if the ensemble is not a weighted mean, as with stacking
    predict_member: Callable[[int], Floats]  # maps a member's index to its probabilities, one-hot votes or values

    def iterate_member_predictions(self) -> Iterator[Floats]:
        return map(self.predict_member, range(len(self.member_names)))


def create_ensemble_view(model: Any, X: Any) -> EnsembleView:
    """Return a view of the members of `model` that predicts the rows of `X`."""
    model, X = unwrap_model(model, X)
    if isinstance(model, Mapping | list | tuple):
        return _create_view_of_separate_models(model, X)
    members = _get_members(model)
    names = list(members)
    classes = get_classes(model)
    X = _prepare_member_input(model, X)
    member_columns = model.estimators_features_ if isinstance(model, _BAGGING_CLASSES) else None
    is_adaboost = isinstance(model, ADABOOST_CLASSES)
    uses_hard_voting = len(classes) > 0 and (is_adaboost or model.get_params(deep=False).get("voting") == "hard")
    is_prefit = isinstance(model, _STACKING_CLASSES) and isinstance(model.cv, str) and model.cv == "prefit"

    def predict_member(index: int) -> Floats:
        name = names[index]
        member = members[name]
        member_classes = get_capabilities(member).classes
        # Such a member was fitted on the original labels, and any other on class indices.
        if is_prefit or isinstance(member, FrozenEstimator) or np.array_equal(member_classes, classes):
            member = wrap_with_class_indices(member, name, classes)
        member_input = X
        if member_columns is not None:
            member_input = select_subset(X, None, drop_identity_selection(member_columns[index], model.n_features_in_))
        if uses_hard_voting:
            class_indices = compute_member_output(member, name, member_input, len(classes), "predict")
            return encode_one_hot(class_indices, len(classes))
        return compute_member_output(member, name, member_input, len(classes))

    return EnsembleView(names, classes, get_member_weights(model, names), predict_member)


def unwrap_model(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the result of `unwrap_estimator`, after checking that the model is fitted."""
    model, X = unwrap_estimator(model, X)
    if not isinstance(model, Mapping | list | tuple):
        check_is_fitted(model)
    return model, X


def get_classes(model: Any) -> NDArray[Any]:
    """Return the classes of a single-target model, or an empty array for a regressor."""
    capabilities = get_capabilities(model)
    if capabilities.target_count != 1:
        raise ValueError(f"Diagnostics require a single target; got a multi-target {type(model).__name__}.")
    return capabilities.classes


def validate_named_models(models: Any) -> dict[str, Any]:
    """Return the models by name, from a dict or from a list of models or of (name, model) pairs."""
    items = models.items() if isinstance(models, Mapping) else models
    pairs = [item if isinstance(item, tuple) else (index, item) for index, item in enumerate(items)]
    named_models = {str(name): model for name, model in pairs}
    if not named_models or len(named_models) != len(pairs):
        names = [str(name) for name, _ in pairs]
        raise ValueError(f"Expected at least one model, each with a unique name; got the names {names}.")
    for name, model in named_models.items():
        if not hasattr(model, "predict") or isinstance(model, type):
            raise ValueError(f"{name!r} must be a model instance with a predict method; got {model!r}.")
    return named_models


def get_member_weights(model: Any, names: list[str]) -> Floats | None:
    """Return the unnormalized weights of the members `names`, or None if `model` is not their weighted mean."""
    if isinstance(model, ADABOOST_CLASSES):
        return np.asarray(model.estimator_weights_[: len(names)], np.float64)
    if hasattr(model, "weights_"):  # an automatic ensemble, or a stack with greedy selection
        return np.asarray(model.weights_, np.float64)
    if isinstance(model, _STACKING_CLASSES):
        return None
    if not isinstance(model, _VOTING_CLASSES) or model.weights is None:
        return np.ones(len(names))
    if isinstance(model, MetaEstimator):
        positive_weights = model._get_positive_weights()  # this also validates them
        return np.array([positive_weights.get(name, 0) for name in names], np.float64)
    return np.array(
        [weight for (name, _), weight in zip(model.estimators, model.weights, strict=True) if name in names]
    )


def _create_view_of_separate_models(models: Any, X: Any) -> EnsembleView:
    """Return a view that weights independently fitted `models` equally, over the union of their classes."""
    named_models = validate_named_models(models)
    names = list(named_models)
    for name, model in named_models.items():
        if hasattr(model, "__sklearn_tags__"):
            with annotate_member_errors(model, name, "predict"):
                check_is_fitted(model)
    class_arrays = [get_classes(model) for model in named_models.values()]
    classifier_flags = {len(model_classes) > 0 for model_classes in class_arrays}
    check_condition(len(classifier_flags) == 1, "The models must be all classifiers or all regressors; got both.")
    classes = reduce(np.union1d, class_arrays)

    def predict_member(index: int) -> Floats:
        name = names[index]
        return compute_member_output(wrap_with_class_indices(named_models[name], name, classes), name, X, len(classes))

    return EnsembleView(names, classes, np.ones(len(names)), predict_member)


def _get_members(model: Any) -> dict[str, Any]:
    """Return the members of `model` by name.

    A cascade and a one-vs-rest classifier are rejected, because their members solve a different task than the model.
    """
    capabilities = get_capabilities(model)
    if capabilities.has_named_members and not capabilities.has_decisions:
        # A dropped member is the string "drop".
        return {name: member for name, member in model.named_estimators_.items() if not isinstance(member, str)}
    is_ensemble = isinstance(model, ensemble.BaseEnsemble | TableEstimator) and not capabilities.has_decisions
    if not (is_ensemble and capabilities.member_count):
        raise ValueError(
            f"{type(model).__name__} has no members that predict independently. Pass a forest, a bagging, voting or "
            "stacking ensemble, or a dict of fitted models. For gradient boosting, use error_by_members."
        )
    return {str(index): member for index, member in enumerate(model.estimators_)}


def _prepare_member_input(model: Any, X: Any) -> Any:
    """Convert `X` to the form in which `model` passes it to its members."""
    if isinstance(model, MetaEstimator):
        return model._align_input(X)
    if is_native(model):
        return EncodedTable(model.schema_, model._encode_input(X))
    if isinstance(model, _ARRAY_INPUT_ENSEMBLES):
        if hasattr(model, "feature_names_in_") and hasattr(X, "columns"):
            X = X[list(model.feature_names_in_)]
        return check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
    return X
