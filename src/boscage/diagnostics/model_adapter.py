"""Give a fitted model of any family a uniform prediction interface, and bind it to labelled rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from boscage.data.indexing import count_rows, infer_passthrough_schema, select_subset
from boscage.data.targets import encode_known_labels
from boscage.diagnostics.ensemble_view import get_classes
from boscage.diagnostics.ground_truth import GroundTruth, encode_one_hot
from boscage.estimators.base import check_condition
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.cascade.stage import predict_positive_score
from boscage.estimators.offset_arguments import copy_with_zero_offset
from boscage.evaluation import select_positive_class
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.metrics.base import PointwiseMetric
from boscage.metrics.losses import BrierScore, PinballLoss, SquaredError

_MAX_SAMPLE_ELEMENTS = 2**22
_MIN_SAMPLE_ROWS = 200


@dataclass(frozen=True, eq=False)
class ModelAdapter:
    """A callable that predicts one column per class, one per quantile, or a single column for other regressors.

    A classifier without `predict_proba` gives one-hot rows. A cascade is represented by the last stage whose columns
    are all in X, so that no costly column is ever fetched. A booster predicts for an offset of 0 and an exposure of 1.
    """

    model: Any
    classes: NDArray[Any]  # empty for regression
    quantiles: Floats | None
    stage_index: int | None = None  # None unless `model` is a cascade

    @classmethod
    def from_model(cls, model: Any, X: Any) -> Self:
        check_is_fitted(model)
        capabilities = get_capabilities(model)
        if not capabilities.has_decisions:
            return cls(copy_with_zero_offset(model), get_classes(model), capabilities.quantiles)
        stage_indices = _find_available_stages(model, X)
        check_condition(stage_indices, "Every stage reads a costly column that X lacks. Add those columns to X.")
        return cls(model, model.classes_, None, stage_indices[-1])

    @cached_property
    def has_probabilities(self) -> bool:
        return self.stage_index is not None or get_capabilities(self.model).has_probabilities

    def get_positive_class_index(self, class_weights: Floats | None = None) -> int:
        """Return the index of a binary model's positive class. It is 1 for a non-cascade without `class_weights`."""
        if self.stage_index is not None:
            return self.classes.tolist().index(self.model.pos_label_)
        return 1 if class_weights is None else select_positive_class(self.classes, class_weights)

    def __call__(self, X: Any) -> Floats2D:
        if self.stage_index is not None:
            return self._predict_stage(X, self.stage_index)
        if self.has_probabilities:
            return np.asarray(self.model.predict_proba(X), np.float64)
        n_rows = count_rows(X)
        if len(self.classes):
            return encode_one_hot(encode_known_labels(self.model.predict(X), self.classes, n_rows), len(self.classes))
        predictions = np.asarray(self.model.predict(X), np.float64).reshape(n_rows, -1)
        if predictions.shape[1] != 1 and self.quantiles is None:
            raise ValueError(f"Diagnostics require a single target; the model predicts {predictions.shape[1]}.")
        return predictions

    def _predict_stage(self, X: Any, stage_index: int) -> Floats2D:
        """Return the class probabilities from one stage of a cascade."""
        cascade = self.model
        stage_input = cascade._read_batch(X).select_stage_input(stage_index)
        scores = predict_positive_score(
            cascade.estimators_[stage_index], cascade.stage_names_[stage_index], stage_input, 1
        )
        # `scores` refers to class 1. A row without a score is never cleared, so it counts as certainly positive.
        scores = np.where(np.isnan(scores), self.get_positive_class_index(), scores)
        return np.column_stack([1 - scores, scores])


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """A model with labelled rows. Its predictions are computed once and cached."""

    model_adapter: ModelAdapter
    X: Any  # in a form that `select_subset` accepts
    targets: NDArray[Any]  # regression targets or class indices
    weights: Floats
    precomputed_predictions: Floats2D | None = None

    @classmethod
    def from_model(cls, model: Any, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Build the set. If `model` already is one, return it, so that several plots can reuse its predictions."""
        if isinstance(model, cls):
            return model
        check_condition(X is not None and y is not None, "X and y are required with a fitted model; got None.")
        model_adapter = ModelAdapter.from_model(model, X)
        X = infer_passthrough_schema(X)[1]
        ground_truth = GroundTruth.from_data(X, y, model_adapter.classes, sample_weight)
        weights = np.ones(count_rows(X)) if ground_truth.weights is None else ground_truth.weights
        return cls(model_adapter, X, ground_truth.targets, weights)

    @cached_property
    def predictions(self) -> Floats2D:
        return self.model_adapter(self.X) if self.precomputed_predictions is None else self.precomputed_predictions

    @property
    def y(self) -> NDArray[Any]:
        """The targets, with class indices decoded to labels."""
        return self.model_adapter.classes[self.targets] if len(self.model_adapter.classes) else self.targets

    @cached_property
    def class_weights(self) -> Floats:
        """The total row weight of each class."""
        return np.bincount(self.targets, self.weights, len(self.model_adapter.classes)).astype(np.float64)

    def select_main_classes(self, max_count: int) -> list[int]:
        """Return the index of the positive class of two, or else those of the `max_count` most frequent classes."""
        if len(self.model_adapter.classes) == 2:
            return [self.model_adapter.get_positive_class_index(self.class_weights)]
        class_indices = np.argsort(-self.class_weights, kind="stable")[:max_count]
        return sorted(class_indices[self.class_weights[class_indices] > 0].tolist())

    @property
    def metric(self) -> PointwiseMetric:
        if len(self.model_adapter.classes):
            return BrierScore()
        return SquaredError() if self.model_adapter.quantiles is None else PinballLoss(self.model_adapter.quantiles)

    def compute_row_losses(self, predictions: Floats2D) -> Floats:
        """Return each row's unweighted value of `metric`."""
        is_single_output = predictions.shape[1] == 1 and not self.metric.is_classification
        return self.metric.compute_losses(self.targets, predictions[:, 0] if is_single_output else predictions)

    def sample_rows(self, n_rows: int) -> Self:
        """Return a sample of about `n_rows` rows, with inverse-probability weights.

        All classes have the same expected sample size, so a rare class is still represented.
        """
        n_classes = len(self.model_adapter.classes)
        sampling_weights = self.weights
        if n_classes:
            sampling_weights = sampling_weights / np.where(self.class_weights, self.class_weights, 1)[self.targets]
        rows, probabilities = draw_weighted_rows(sampling_weights, limit_sample_size(n_rows, self.X, n_classes))
        return replace(
            self,
            X=select_subset(self.X, rows),
            targets=self.targets[rows],
            weights=self.weights[rows] / probabilities,
            precomputed_predictions=None,
        )


def limit_sample_size(n_rows: int, X: Any, n_outputs: int) -> int:
    """Reduce `n_rows` so that neither a sample of `X` nor its predictions exceed `_MAX_SAMPLE_ELEMENTS`."""
    n_columns = max(n_outputs, 1 if scipy.sparse.issparse(X) else math.prod(X.shape[1:]))
    return min(n_rows, max(_MAX_SAMPLE_ELEMENTS // n_columns, _MIN_SAMPLE_ROWS))


def draw_weighted_rows(weights: Floats, n_rows: int) -> tuple[Ints, Floats]:
    """Draw about `n_rows` rows in proportion to `weights`, and return their indices and probabilities.

    If at most `n_rows` rows have a positive weight, all of those are returned.
    """
    if np.count_nonzero(weights) > n_rows:
        probabilities = np.minimum(n_rows * weights / weights.sum(), 1)
    else:
        probabilities = (weights > 0).astype(np.float64)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(weights)) < probabilities)
    return rows.astype(np.int64), probabilities[rows].astype(np.float64)


def _find_available_stages(cascade: Any, X: Any) -> list[int]:
    """Return the indices of the stages whose columns are all in `X`."""
    first_row = select_subset(infer_passthrough_schema(X)[1], np.arange(1))
    available_columns = set(cascade._read_batch(first_row).available_columns)
    return [
        index
        for index, columns in enumerate(cascade._stage_columns.input_columns)
        if available_columns.issuperset(columns)
    ]
