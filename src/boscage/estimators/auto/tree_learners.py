"""Fit the candidates that use Boscage's trees: boosters and forests."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin

from boscage.data.schema import EncodedTable, Schema
from boscage.estimators.auto.candidate import FitContext, FitRequest, FitResult, is_wide
from boscage.estimators.auto.column_access import iterate_table_chunks
from boscage.estimators.auto.feature_crosses import (
    FeatureCrosses,
    find_categorical_crosses,
    find_numeric_crosses,
    select_passthrough_columns,
)
from boscage.estimators.boosting.callbacks import Round
from boscage.estimators.boosting.defaults import ProblemSize, choose_refit_schedule
from boscage.estimators.boosting.estimators import GradientBoostingRegressor
from boscage.estimators.boosting.parameters import MULTI_OUTPUT_TREE
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.forests import estimators as forest_estimators
from boscage.estimators.meta.executor import set_n_jobs
from boscage.estimators.meta.folds import MemberDataset
from boscage.estimators.tree_base import TreeEstimator
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.jit.structs import Floats

_PREDICTION_CHUNK_ROWS = 2**17
_MIN_REFIT_PROGRESS = 0.7  # a refit that stops at the deadline is kept if it ran this fraction of its iterations

_FOLD_TREE_COUNT = 32
_REFIT_TREE_COUNT = 128
_MAX_FOREST_ROWS = 60_000
# Approximate limits for each tree of a forest, which bound the model's size.
_MAX_LEAVES = 4_000
_MAX_LEAF_VALUES = 37_500

_INVERSE_TEMPERATURES = (1.0, 1.2, 1.5, 2.0, 2.7, 3.6)
_MAX_INVERSE_TEMPERATURE = 10  # accepted from a model file
_PROBABILITY_SMOOTHING = 0.02  # divided among the classes and added before temperature scaling


@register_serializable("AutoTreeModel")
@dataclass(frozen=True, eq=False)
class FittedTreeModel(SerializedFieldsMixin):
    """A fitted booster or forest, and the `feature_crosses` that build its input table, if any.

    A forest's probabilities are raised to the power `inverse_temperature`, because the mean of noisy trees is
    underconfident.
    """

    estimator: Any
    feature_crosses: FeatureCrosses | None = None
    inverse_temperature: float | None = None

    _serialized_fields: ClassVar[dict[str, str]] = {
        "estimator": "estimator",
        "combinations": "feature_crosses",
        "sharpness": "inverse_temperature",
    }

    def predict_encoded(self, X: EncodedTable, core_count: int) -> Floats:
        """Return probabilities or regression predictions. Feature crosses are computed in chunks of rows."""
        set_n_jobs(self.estimator, core_count)
        predict = (
            self.estimator.predict_proba if isinstance(self.estimator, ClassifierMixin) else self.estimator.predict
        )
        tables = (
            [X.table]
            if self.feature_crosses is None
            else map(self.feature_crosses.transform_table, iterate_table_chunks(X.table, _PREDICTION_CHUNK_ROWS))
        )
        predictions = np.concatenate([predict(EncodedTable(self.estimator.schema_, table)) for table in tables])
        if self.inverse_temperature is None:
            return predictions
        return _apply_temperature(predictions, self.inverse_temperature)

    def validate_loaded_state(self, schema: Schema, n_classes: int) -> None:
        """Raise `ValueError` unless the model reads the columns of `schema` and predicts one target of `n_classes`."""
        if self.feature_crosses is not None:
            n_columns = len(schema.columns)
            if not (isinstance(self.feature_crosses, FeatureCrosses) and self.feature_crosses.is_valid(n_columns)):
                raise ValueError(f"a member's feature crosses are not valid for the ensemble's {n_columns} columns")
            schema = self.feature_crosses.transform_schema(schema)
        if self.inverse_temperature is not None and not (
            n_classes and 0 < self.inverse_temperature <= _MAX_INVERSE_TEMPERATURE
        ):
            raise ValueError(f"a member's sharpness must be None or, for classes, in (0, {_MAX_INVERSE_TEMPERATURE}]")
        estimator = self.estimator
        if not (isinstance(estimator, TreeEstimator) and estimator.schema_ == schema):
            raise ValueError("a member's estimator must be a tree estimator that was fitted on the member's columns")
        capabilities = get_capabilities(estimator)
        has_quantile_axis = isinstance(estimator, GradientBoostingRegressor) and estimator.quantiles_ is not None
        if capabilities.output_count != 1 or has_quantile_axis or len(capabilities.classes) != n_classes:
            raise ValueError(f"a member's estimator must predict a single target with n_classes={n_classes}")

    def _to_state(self) -> dict[str, Any]:
        set_n_jobs(self.estimator, 1)  # so that the file does not depend on the machine's core count
        return super()._to_state()


@dataclass(frozen=True)
class BoostingLearner:
    """A booster, optionally on feature crosses. `parameters` override the booster parameters chosen here.

    The tuned value is the cumulative learning rate: iterations times learning rate. Folds use a high learning rate, and
    a refit uses that of the default booster.
    """

    parameters: dict[str, Any] = field(default_factory=dict)
    max_numeric_crosses: int = 0
    uses_categorical_crosses: bool = False

    def __call__(self, context: FitContext, request: FitRequest) -> FitResult:
        train_data, test_data = context.train_data, context.test_data
        crosses = self._find_feature_crosses(context, request.core_count)
        size = ProblemSize(context.n_rows, context.n_rows, train_data.X.table.n_columns, context.n_outputs, 1)
        schedule = {"learning_rate": _choose_fold_learning_rate(size)}
        fit_arguments = {}
        if request.tuned_value is not None:
            schedule = _choose_refit_parameters(schedule["learning_rate"], size, request.tuned_value, request)
        elif test_data is not None:
            fit_arguments["eval_set"] = _apply_crosses(test_data, crosses).X, test_data.targets, test_data.weights
            # Without this tolerance, negligible gains on a few easy test rows would prevent early stopping.
            schedule["tol"] = max(0.1 / len(test_data.targets) ** 2, 1e-7)
        progress_at_deadline = []

        def stop_at_deadline(iteration: Round) -> bool:
            is_past_deadline = request.is_past_deadline()
            if is_past_deadline:
                progress_at_deadline.append(iteration.number / iteration.most)
            return is_past_deadline

        # Boosters with equal seeds would have correlated errors.
        booster_seed = zlib.crc32(request.candidate_name.encode(), context.seed % 2**32)
        parameters = {"random_state": booster_seed} | schedule | self.parameters
        if size.has_many_outputs:  # also in the refit, whose iteration count comes from the folds
            parameters["multi_strategy"] = MULTI_OUTPUT_TREE
        if not train_data.targets.any():  # a log link cannot represent a mean of 0
            parameters.pop("loss", None)
        data = _apply_crosses(train_data, crosses)
        booster = context.fit_booster(
            data, parameters, request.core_count, callbacks=[stop_at_deadline], **fit_arguments
        )
        if test_data is None and min(progress_at_deadline, default=1) < _MIN_REFIT_PROGRESS:
            return FitResult(None)
        return FitResult(FittedTreeModel(booster, crosses), booster.n_estimators_ * schedule["learning_rate"])

    def _find_feature_crosses(self, context: FitContext, core_count: int) -> FeatureCrosses | None:
        """Return the transform of the booster's input table, or None if it reads the table unchanged.

        On a wide table, every booster but the default one reads only the most important columns.
        """
        numeric_crosses = []
        if self.max_numeric_crosses:
            numeric_crosses = context.get_or_compute(find_numeric_crosses, core_count)[: self.max_numeric_crosses]
        categorical_crosses = []
        if self.uses_categorical_crosses:
            categorical_crosses = context.get_or_compute(find_categorical_crosses, core_count)
        selects_columns = is_wide(context.train_data) and self != BoostingLearner()
        if not (numeric_crosses or categorical_crosses or selects_columns):
            return None
        return FeatureCrosses(select_passthrough_columns(context, core_count), numeric_crosses, categorical_crosses)


def _apply_crosses(data: MemberDataset, crosses: FeatureCrosses | None) -> MemberDataset:
    return data if crosses is None else replace(data, X=crosses.transform(data.X))


def _choose_fold_learning_rate(size: ProblemSize) -> float:
    if not size.is_large:
        return 0.1
    return 0.15 if size.n_outputs == 1 else 0.25


def _choose_refit_parameters(
    fold_learning_rate: float, size: ProblemSize, cumulative_learning_rate: float, request: FitRequest
) -> dict[str, Any]:
    """Return the refit's `learning_rate` and `n_estimators`, from the folds' mean `cumulative_learning_rate`.

    More rows and a lower learning rate allow a larger cumulative learning rate. Multiclass models get a smaller
    increase, because they soon become overconfident.
    """
    if size.n_outputs == 1:
        cumulative_learning_rate *= 1.12 * request.row_ratio**0.5
    else:
        cumulative_learning_rate *= request.row_ratio**0.35
    iteration_count = round(cumulative_learning_rate / fold_learning_rate)
    schedule = choose_refit_schedule(
        size, fold_learning_rate, iteration_count, is_rate_fixed=request.uses_fold_schedule
    )
    return {"learning_rate": schedule.learning_rate, "n_estimators": max(schedule.n_estimators, 1)}


@dataclass(frozen=True)
class ForestLearner:
    """A forest. In classification, the tuned value is the inverse temperature of its probabilities."""

    family: str  # the estimator's class name without "Classifier" or "Regressor"
    min_samples_leaf: int  # raised on large tables to bound the leaf count
    parameters: dict[str, Any] = field(default_factory=dict)

    def __call__(self, context: FitContext, request: FitRequest) -> FitResult:
        column_selection = None
        if is_wide(context.train_data):
            column_selection = FeatureCrosses(select_passthrough_columns(context, request.core_count))
        data = _apply_crosses(context.sample_train_data(_MAX_FOREST_ROWS), column_selection)
        max_leaves = min(_MAX_LEAVES, _MAX_LEAF_VALUES // max(data.n_classes, 1))
        is_full_refit = context.test_data is None and not request.uses_fold_schedule
        forest_class = getattr(forest_estimators, self.family + ("Classifier" if data.n_classes else "Regressor"))
        forest = forest_class(
            _REFIT_TREE_COUNT if is_full_refit else _FOLD_TREE_COUNT,
            min_samples_leaf=max(self.min_samples_leaf, len(data.targets) // (4 * max_leaves)),
            random_state=context.seed,
            n_jobs=request.core_count,
            **self.parameters,
        )
        forest.fit(data.X, data.targets, data.weights)
        inverse_temperature = request.tuned_value if data.n_classes else None
        if data.n_classes and context.test_data is not None:
            probabilities = forest.predict_proba(_apply_crosses(context.test_data, column_selection).X)
            inverse_temperature = min(
                _INVERSE_TEMPERATURES,
                key=lambda exponent: context.compute_test_loss(_apply_temperature(probabilities, exponent)),
            )
        return FitResult(FittedTreeModel(forest, column_selection, inverse_temperature), inverse_temperature or 0.0)


def _apply_temperature(probabilities: Floats, inverse_temperature: float) -> Floats:
    """Smooth the probabilities, raise them to the power `inverse_temperature`, and renormalize each row."""
    unnormalized = (probabilities + _PROBABILITY_SMOOTHING / probabilities.shape[1]) ** inverse_temperature
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)
