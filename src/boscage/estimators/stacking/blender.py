"""Define the built-in meta-model of a stack, which averages *candidates* with weights from greedy selection.

With `final_estimator="greedy"`, the candidates are the members. The default adds a linear model of the members' scores
and, if columns are passed through, a booster that reads those columns and the members' outputs. Both additions are
evaluated out of fold. Even these few weights overfit a small sample, so the default shrinks them toward the best
member.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import iadd
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from boscage.data.schema import EncodedTable, Schema
from boscage.estimators.base import check_condition
from boscage.estimators.boosting.estimators import GradientBoostingClassifier, GradientBoostingRegressor
from boscage.estimators.meta.cross_fit import CrossFitSpec, predict_out_of_fold
from boscage.estimators.meta.ensemble_selection import (
    REGRESSION_LOSSES,
    compute_mean_loss,
    compute_target_scale,
    create_loss_metric,
    select_greedy_weights,
    shrink_toward_best,
)
from boscage.estimators.meta.folds import Fold, MemberDataset, make_folds
from boscage.estimators.meta.outputs import compute_member_output
from boscage.estimators.stacking.linear_blender import (
    fit_linear_blender,
    predict_linear_blender,
    select_probability_clip,
)
from boscage.estimators.stacking.meta_features import OUTPUT_TYPES, extract_member_columns
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.losses import SquaredError
from boscage.objectives.links import LOG_LINK
from boscage.objectives.regression import REGRESSION_OBJECTIVES

_CHUNK_ELEMENTS = 2**14  # fits in the CPU cache
_MAX_EXPONENT = 700  # exp overflows above about 709
_SELECTION_ROUNDS = 12  # coarse weights suffice, because the linear model provides the fine ones
_MIN_RELATIVE_SCALE = 1e-6  # the lower bound of a regression score's scale, relative to the range of the targets
_MIN_ROWS_FOR_BOOSTER = 50
_MIN_GROUPS_FOR_EARLY_STOPPING = 20
_BOOSTER_PARAMETERS = {
    "n_estimators": 300,
    "learning_rate": 0.1,
    "early_stopping": True,
    "refit": False,
    "n_iter_no_change": 15,
}


@register_serializable("StackingBlend")
@dataclass(eq=False, repr=False)
class Blender(BaseEstimator):
    """Predicts class indices from a stack's meta-features, or regression targets if `n_classes` is 0.

    `output_types` has one of `OUTPUT_TYPES` for each member. The members' `weights_`, the linear model's `pool_weight_`
    and `booster_weight_` sum to 1.
    """

    output_types: list[str]
    n_classes: int
    loss: str
    is_greedy: bool

    weights_: Floats = field(init=False)
    pool_weight_: float = field(init=False)
    booster_weight_: float = field(init=False)
    booster_: Any = field(init=False)
    _linear_parameters: Floats = field(init=False)
    _probability_clips: Floats = field(init=False)  # per member; 0 marks an output that takes no logarithm
    _score_scales: Floats = field(init=False)  # per member
    _target_mean: float = field(init=False)  # 0 for classification

    # Both mappings are from model file key (frozen) to attribute (free to rename).
    _serialized_parameters: ClassVar[dict[str, str]] = {
        "is_greedy": "is_greedy",
        "kinds": "output_types",
        "loss": "loss",
        "n_classes": "n_classes",
    }
    _serialized_fields: ClassVar[dict[str, str]] = {
        "weights_": "weights_",
        "pool_weight_": "pool_weight_",
        "booster_weight_": "booster_weight_",
        "booster_": "booster_",
        "_parameters": "_linear_parameters",
        "_floors": "_probability_clips",
        "_units": "_score_scales",
        "_origin": "_target_mean",
    }

    @property
    def classes_(self) -> NDArray[np.intp]:
        return np.arange(self.n_classes)

    @property
    def coef_(self) -> Floats:
        """The linear model's coefficient for each member's log-odds, scores or prediction."""
        return self._linear_parameters[: len(self.output_types)] / (self._score_scales if self.n_classes else 1)

    @property
    def used_member_mask(self) -> NDArray[np.bool_]:
        """Whether prediction needs each member's output."""
        return (self.weights_ > 0) | bool(self.pool_weight_ or self.booster_weight_)

    @property
    def meta_feature_counts(self) -> list[int]:
        """The number of meta-feature columns of each member."""
        class_columns = 1 if self.n_classes <= 2 else self.n_classes
        return [class_columns if output_type in ("probabilities", "scores") else 1 for output_type in self.output_types]

    def fit_dataset(self, data: MemberDataset, stack_folds: list[Fold], seed: int, core_count: int) -> Self:
        """Fit the candidates and their weights on the meta-features `data.X`.

        The booster is cross-validated on `stack_folds` unless that is empty, so that it trains on no rows that the
        stack's splitter excludes.
        """
        outputs = list(self._iterate_member_outputs(data.X))
        targets = data.targets
        weights = np.ones(len(targets)) if data.weights is None else data.weights / data.weights.max()
        weights *= weights.sum() / np.square(weights).sum()  # they now sum to the effective sample size
        self._fit_score_scaling(outputs, targets, weights)

        n_members = len(outputs)
        linear_index = n_members
        booster_index = n_members + 1
        candidates = dict(enumerate(map(self._convert_member_output, outputs, self.output_types)))
        self._linear_parameters = np.zeros(n_members + max(self.n_classes, 1))
        self.booster_ = None
        groups = data.split_groups
        if not self.is_greedy and len(np.unique(targets if groups is None else groups)) > 1:
            folds = make_folds(None, None, targets, bool(self.n_classes), groups, seed)
            scaled_targets = targets if self.n_classes else (targets - self._target_mean) / self._score_scales[0]
            self._linear_parameters, linear_outputs = fit_linear_blender(
                self._compute_scores(outputs), scaled_targets, weights, [fold.test for fold in folds]
            )
            candidates[linear_index] = self._convert_linear_output(linear_outputs)
            has_passthrough_columns = data.X.shape[1] > sum(self.meta_feature_counts)
            if has_passthrough_columns and len(targets) >= _MIN_ROWS_FOR_BOOSTER:
                data = _prepare_booster_data(data)
                booster = self._create_booster(seed)
                spec = CrossFitSpec("final_estimator", booster, data, stack_folds or folds)
                candidates[booster_index] = predict_out_of_fold(spec, core_count)

        candidate_weights = np.zeros(booster_index + 1)
        candidate_weights[list(candidates)] = self._select_weights(list(candidates.values()), targets, weights)
        self.weights_ = candidate_weights[:n_members]
        self.pool_weight_ = candidate_weights[linear_index]
        self.booster_weight_ = candidate_weights[booster_index]
        if self.booster_weight_:
            self.booster_ = data.fit_clone(booster, "final_estimator", core_count)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        means = self._predict_mean(X)
        return means.argmax(axis=1) if self.n_classes else means

    @available_if(lambda self: self.n_classes)
    def predict_proba(self, X: Any) -> Floats2D:
        return self._predict_mean(X)

    @available_if(lambda self: self.n_classes)
    def decision_function(self, X: Any) -> Floats:
        """Return the log-odds for two classes, and otherwise the log-probabilities."""
        log_probabilities = np.log(np.maximum(self._predict_mean(X), np.finfo(np.float64).tiny))
        return log_probabilities[:, 1] - log_probabilities[:, 0] if self.n_classes == 2 else log_probabilities

    def _select_weights(self, candidates: list[Floats], targets: NDArray[Any], weights: Floats) -> Floats:
        """Return the ensemble weight of each of `candidates`, which start with the members' predictions."""
        scale = compute_target_scale(targets)
        if scale != 1:
            candidates = [predictions / scale for predictions in candidates]
            targets = targets / scale
        metric = create_loss_metric(self.loss)
        if self.is_greedy:
            return select_greedy_weights(candidates, targets, metric, weights)
        greedy_weights = select_greedy_weights(candidates, targets, metric, weights, _SELECTION_ROUNDS)
        return shrink_toward_best(greedy_weights, candidates, targets, metric, weights, len(self.output_types))

    def _predict_mean(self, X: Any) -> Floats:
        """Return the weighted mean of the candidates, with shape (rows, classes) or, for regression, (rows,)."""
        member_columns = extract_member_columns(X, sum(self.meta_feature_counts))
        n_rows = len(member_columns)
        chunk_rows = _CHUNK_ELEMENTS // max(self.n_classes, 1) + 1
        has_binary_probabilities = self.n_classes == 2 and set(self.output_types) == {"probabilities"}
        blend_chunk = self._blend_binary_chunk if has_binary_probabilities else self._blend_chunk
        means = np.empty((n_rows, self.n_classes) if self.n_classes else n_rows)
        for start in range(0, n_rows, chunk_rows):
            rows = slice(start, start + chunk_rows)
            blend_chunk(means[rows], member_columns[rows])
        if self.booster_weight_:
            means += self.booster_weight_ * compute_member_output(self.booster_, "final_estimator", X, self.n_classes)
        return means

    def _blend_chunk(self, out: Floats, member_columns: Floats2D) -> None:
        """Write the weighted sum of the members and the linear model into `out`."""
        outputs = list(self._iterate_member_outputs(member_columns))
        terms = [
            weight * self._convert_member_output(output, output_type)
            for weight, output, output_type in zip(self.weights_, outputs, self.output_types, strict=True)
            if weight
        ]
        if self.pool_weight_:
            linear_outputs = predict_linear_blender(self._compute_scores(outputs), self._linear_parameters)
            terms.append(self.pool_weight_ * self._convert_linear_output(linear_outputs))
        out[:] = reduce(iadd, terms) if terms else 0

    def _blend_binary_chunk(self, out: Floats2D, member_columns: Floats2D) -> None:
        """Compute `_blend_chunk` for binary probabilities, the most common case, with half as many logarithms."""
        positives = np.ascontiguousarray(member_columns.T)
        negatives = 1 - positives
        negative_mean = np.einsum("m,mn->n", self.weights_, negatives)
        positive_mean = np.einsum("m,mn->n", self.weights_, positives)
        if self.pool_weight_:
            *coefficients, negative_intercept, positive_intercept = self._linear_parameters
            clips = self._probability_clips[:, None]
            # All odds are those of the negative class.
            member_odds = np.maximum(negatives, clips, out=negatives) / np.maximum(positives, clips)
            log_odds = np.einsum("m,mn->n", coefficients, np.log(member_odds, out=member_odds))
            odds = np.exp(np.minimum(log_odds + (negative_intercept - positive_intercept), _MAX_EXPONENT))
            positive_term = self.pool_weight_ / (1 + odds)
            negative_mean = negative_mean + odds * positive_term
            positive_mean = positive_mean + positive_term
        out[:, 0] = negative_mean
        out[:, 1] = positive_mean

    def _iterate_member_outputs(self, X: Any) -> Iterator[Floats2D]:
        """Yield each member's probabilities or scores as (classes, rows), or its regression output as (1, rows)."""
        columns = np.ascontiguousarray(extract_member_columns(X, sum(self.meta_feature_counts)).T)
        class_indices = np.arange(self.n_classes)[:, None]
        start = 0
        for output_type, column_count in zip(self.output_types, self.meta_feature_counts, strict=True):
            output = columns[start : start + column_count]
            start += column_count
            if not self.n_classes or len(output) > 1:
                yield output
            elif output_type == "labels":
                yield (output == class_indices).astype(np.float64)
            elif output_type == "numbers":
                # A regressor estimates the class index. Up to a constant per row, this is -(output - index)**2 / 2.
                yield class_indices * (output - class_indices / 2)
            else:  # restore the first of two classes
                yield np.concatenate([1 - output if output_type == "probabilities" else 0 * output, output])

    def _convert_member_output(self, output: Floats2D, output_type: str) -> Floats:
        """Return a member's prediction as a candidate. A classifier without probabilities casts a one-hot vote."""
        if not self.n_classes:
            return self._enforce_loss_domain(output[0])
        if output_type == "probabilities":
            return output.T
        return (output.argmax(axis=0)[:, None] == np.arange(self.n_classes)).astype(np.float64)

    def _convert_linear_output(self, outputs: Floats2D) -> Floats:
        """Return the output of `predict_linear_blender` as a candidate, on the scale of the targets."""
        if self.n_classes:
            return outputs.T
        return self._enforce_loss_domain(outputs[0] * self._score_scales[0] + self._target_mean)

    def _enforce_loss_domain(self, predictions: Floats) -> Floats:
        """Replace non-positive `predictions` with 0.1% of the target mean if the loss requires a positive mean."""
        if REGRESSION_OBJECTIVES[self.loss].link != LOG_LINK:
            return predictions
        return np.where(predictions > 0, predictions, self._target_mean / 1000)

    def _fit_score_scaling(self, outputs: list[Floats2D], targets: NDArray[Any], weights: Floats) -> None:
        """Fit the clips, scales and offset of the scores, so that the linear model's penalty is scale-invariant."""
        self._probability_clips = np.zeros(len(outputs))
        self._score_scales = np.ones(len(outputs))
        self._target_mean = 0.0
        if not self.n_classes:
            self._target_mean = float(np.average(targets, weights=weights))
            scale = compute_target_scale(targets)
            min_squared_error = min(
                compute_mean_loss(output[0] / scale, targets / scale, SquaredError(), weights) for output in outputs
            )
            self._score_scales *= max(scale * min_squared_error**0.5, _MIN_RELATIVE_SCALE * np.ptp(targets)) or 1
            return
        for member_index, (output, output_type) in enumerate(zip(outputs, self.output_types, strict=True)):
            if output_type in ("probabilities", "labels"):
                self._probability_clips[member_index] = select_probability_clip(output, targets, weights)
            else:  # margins have no natural scale, so give them the standard deviation of calibrated ones, about 2
                self._score_scales[member_index] = (output - output.mean(axis=0)).std() / 2 or 1

    def _compute_scores(self, outputs: list[Floats2D]) -> Floats:
        """Return the input of the linear model, with shape (members, classes, rows)."""
        scores = np.empty((len(outputs), *outputs[0].shape))
        for out, output, clip, scale in zip(scores, outputs, self._probability_clips, self._score_scales, strict=True):
            if clip:
                np.log(np.maximum(output, clip, out=out), out=out)
            else:
                np.divide(output - self._target_mean, scale, out=out)
        return scores

    def _create_booster(self, seed: int) -> Any:
        parameters: dict[str, Any] = _BOOSTER_PARAMETERS | {"loss": self.loss, "random_state": seed}
        booster_class = GradientBoostingClassifier if self.n_classes else GradientBoostingRegressor
        return booster_class(**parameters)

    def _to_state(self) -> dict[str, Any]:
        return {
            "parameters": {key: getattr(self, name) for key, name in self._serialized_parameters.items()},
            "fitted": {key: getattr(self, name) for key, name in self._serialized_fields.items()},
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        blender = cls(**{name: state["parameters"][key] for key, name in cls._serialized_parameters.items()})
        for key, name in cls._serialized_fields.items():
            setattr(blender, name, state["fitted"][key])
        n_members = len(blender.output_types)
        shapes = {array.shape for array in (blender.weights_, blender._probability_clips, blender._score_scales)}
        check_condition(
            set(blender.output_types) <= set(OUTPUT_TYPES) and shapes == {(n_members,)},
            "the blender must have a known output type, a weight, a clip and a scale for each member",
        )
        check_condition(
            blender._linear_parameters.shape == (n_members + max(blender.n_classes, 1),),
            "the blender's linear model must have one parameter for each member and each output",
        )
        valid_losses = ("log_loss",) if blender.n_classes else REGRESSION_LOSSES
        check_condition(
            isinstance(blender.loss, str) and blender.loss in valid_losses,
            f"the blender's loss must be one of {valid_losses}",
        )
        check_condition(
            type(blender.n_classes) is int and blender.used_member_mask.any(),
            "the blender must have an integer n_classes and use at least one member",
        )
        return blender


def _prepare_booster_data(data: MemberDataset) -> MemberDataset:
    """Return `data` with `X` encoded, and without its groups if they are too few for early stopping."""
    has_enough_groups = data.groups is not None and len(np.unique(data.groups)) >= _MIN_GROUPS_FOR_EARLY_STOPPING
    X = EncodedTable(*Schema.infer_and_encode(data.X))
    return replace(data, X=X, groups=data.groups if has_enough_groups else None)
