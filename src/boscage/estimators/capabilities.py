"""Describe what a fitted model predicts, and which optional methods and attributes it provides.

A Boscage estimator states this in `_get_capabilities`. For an estimator of another library, `get_capabilities` infers
it from scikit-learn's naming conventions. Callers read the result instead of probing a model with `hasattr`. A call may
inspect every member of an ensemble, so call it once for each model, and not in a prediction method.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray


class PredictionTask(Enum):
    """The problem that a model solves. Test for the members that you support, since more may be added."""

    CLASSIFICATION = auto()
    REGRESSION = auto()
    SCREENING = auto()  # a cascade: two classes, and `decide`, which clears a row, flags it or sends it to review


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelCapabilities:
    """The outputs of a fitted model. The comment on each flag names the method or attribute that it guarantees."""

    task: PredictionTask
    classes_by_target: Sequence[NDArray[Any]] = ()  # empty unless `predict` returns labels
    output_count: int = 1  # the values that `predict` returns for each row: one for each target or quantile
    quantiles: NDArray[np.float64] | None = None  # one for each output, if the model minimizes the pinball loss
    variance_power: float | None = None  # if the model minimizes a Tweedie deviance: 1 for Poisson, 2 for gamma
    offset_arguments: tuple[str, ...] = ()  # "offset" and "exposure", if `fit` received them
    member_count: int = 0  # the fitted members or stages; a booster's trees are not members
    source_library: str | None = None  # the library that fitted the trees of a converted model

    accepts_offsets: bool = False  # offset and exposure in predict, and link_
    has_probabilities: bool = False  # predict_proba
    has_staged_predictions: bool = False  # staged_predict
    has_shap_values: bool = False  # shap_values, top_reasons and expected_value_
    has_feature_importances: bool = False  # feature_importances_
    has_trees: bool = False  # trees_, a single `TreeEnsemble`
    has_named_members: bool = False  # named_estimators_
    has_leaderboard: bool = False  # leaderboard_, and the cross-validated loss in validation_loss_
    has_validation_curve: bool = False  # validation_loss_, before the first round and after at least one
    has_out_of_bag_score: bool = False  # oob_score_
    has_out_of_bag_curve: bool = False  # oob_error_curve_

    @property
    def has_classes(self) -> bool:
        return len(self.classes_by_target) > 0

    @property
    def has_decisions(self) -> bool:
        """Whether the model has a cascade's `decide`, `summary`, `pos_label_` and `costly_columns_`."""
        return self.task is PredictionTask.SCREENING

    @property
    def target_count(self) -> int:
        """The number of columns of `y`."""
        return self.output_count if self.quantiles is None else 1

    @property
    def classes(self) -> NDArray[Any]:
        """The class labels of the only target, or an empty array if `predict` does not return labels."""
        if len(self.classes_by_target) > 1:
            raise ValueError(f"The model must predict a single target; got {len(self.classes_by_target)} targets.")
        return self.classes_by_target[0] if self.has_classes else np.empty(0)


def get_capabilities(model: Any) -> ModelCapabilities:
    """Return the capabilities of a fitted `model` of any library. An unfitted Boscage model raises `NotFittedError`."""
    # This is not an `isinstance` test, so that a proxy such as scikit-learn's `FrozenEstimator` forwards the call.
    if hasattr(model, "_get_capabilities"):
        model._require_fitted_schema()
        return model._get_capabilities()
    return _infer_capabilities(model)


def get_loss_quantiles(loss: Any, quantile: Any) -> NDArray[np.float64] | None:
    """Return the quantiles that a regressor with these parameters predicts. `quantile=None` means the median."""
    if loss != "quantile":
        return None
    return np.array(0.5 if quantile is None else quantile, np.float64, ndmin=1)


def _infer_capabilities(model: Any) -> ModelCapabilities:
    """Probe an estimator of another library. A pipeline or a search forwards these names to its final estimator.

    scikit-learn has no common attribute for the output count of a regressor, so it is 1 without `n_outputs_`.
    """
    classes: Any = getattr(model, "classes_", ())
    if not len(classes):
        classes_by_target = []
    elif np.ndim(classes[0]) > 0:
        classes_by_target = list(map(np.asarray, classes))
    else:
        classes_by_target = [np.asarray(classes)]
    members = getattr(model, "estimators_", None)
    # scikit-learn's GradientBoostingRegressor calls its quantile `alpha`.
    quantile = getattr(model, "quantile", getattr(model, "alpha", None))
    return ModelCapabilities(
        task=PredictionTask.CLASSIFICATION if classes_by_target else PredictionTask.REGRESSION,
        classes_by_target=classes_by_target,
        output_count=getattr(model, "n_outputs_", max(len(classes_by_target), 1)),
        quantiles=get_loss_quantiles(getattr(model, "loss", None), quantile),
        member_count=len(members) if isinstance(members, list) else 0,
        has_probabilities=hasattr(model, "predict_proba"),
        has_staged_predictions=hasattr(model, "staged_predict"),
        has_feature_importances=hasattr(model, "feature_importances_"),
        has_named_members=hasattr(model, "named_estimators_"),
        has_out_of_bag_score=hasattr(model, "oob_score_"),
    )
