"""The gradient boosting classifier and regressor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin

from boscage.data.labels import LabelData
from boscage.data.schema import EncodedTable
from boscage.data.table import Table
from boscage.data.targets import encode_known_labels, validate_sample_weight
from boscage.estimators.boosting.base import GradientBoosting
from boscage.estimators.boosting.callbacks import Callback
from boscage.estimators.boosting.parameters import MULTI_OUTPUT_TREE, ONE_OUTPUT_PER_TREE, PARAMETER_CONSTRAINTS
from boscage.estimators.boosting.training_data import TrainingData, read_eval_set, read_offsets
from boscage.estimators.capabilities import ModelCapabilities, get_loss_quantiles
from boscage.estimators.explain import AdditiveTreeModel
from boscage.estimators.offset_arguments import record_offset_arguments, select_offset_arguments
from boscage.estimators.tree_base import read_class_labels, read_regression_targets, require_two_classes
from boscage.estimators.validation import (
    CALLABLE,
    NONE,
    Constraint,
    RealInterval,
    StringOptions,
    check_parameters,
    compute_class_weights,
)
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Floats, Floats2D, Int32s
from boscage.numerics.quantiles import rearrange_quantiles
from boscage.objectives.classification import create_classification_objective
from boscage.objectives.links import REGRESSION_LINKS, compute_softmax
from boscage.objectives.regression import REGRESSION_OBJECTIVES, create_regression_objective

_CLASSIFIER_CONSTRAINTS = PARAMETER_CONSTRAINTS | {
    "loss": StringOptions("log_loss") | CALLABLE,
    "multi_strategy": StringOptions("auto", ONE_OUTPUT_PER_TREE, MULTI_OUTPUT_TREE),
}
_QUANTILE = RealInterval("(0, 1)")
_QUANTILE_LIST = Constraint(
    "a list of distinct such numbers",
    lambda values: (
        np.ndim(values) == 1 and all(map(_QUANTILE.is_satisfied_by, values)) and 0 < len(set(values)) == len(values)
    ),
)


@register_serializable("GradientBoostingClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingClassifier(ClassifierMixin, GradientBoosting):
    """Gradient-boosted trees for two or more classes.

    loss : "log_loss" or function
        The loss to minimize. A function `loss(y, scores)` receives class indices and log-odds, which for more than two
        classes have a column for each. It returns the gradient, or the gradient and the hessian.
    class_weight : dict, "balanced" or None
        Multiplies the sample weights of each class.
    multi_strategy : "one_output_per_tree", "multi_output_tree" or "auto"
        Whether a round adds a tree for each class, or one tree whose leaves hold a value for each. "auto" is the second
        for 10 or more classes, if early stopping chooses the number of rounds and there is no line search.

    classes_ : array
        The class labels, sorted.
    n_classes_ : int
        The number of classes.
    """

    loss: str | Callable[..., Any] = "log_loss"
    class_weight: Any = None
    multi_strategy: str = "auto"

    classes_: NDArray[Any] = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {**GradientBoosting._serialized_fields, "classes_": "classes_"}

    @property
    def n_classes_(self) -> int:
        self._require_fitted_schema()
        return len(self.classes_)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        times: Any = None,
        eval_set: Any = None,
        callbacks: Sequence[Callback] | None = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> Self:
        """Fit on a table and its labels.

        Early stopping monitors `eval_set`, which is `(X, y)` or `(X, y, sample_weight)`, or else a validation split
        that keeps each of the `groups`, or the copies of a row, together. With `times`, it validates on later rows.
        Rows that are sorted by a date column have its times, unless `times=False`. Each of the `callbacks` is called
        with a `Round`. Progress is written to the file `checkpoint`, from which the same call resumes.
        """
        check_parameters(self, _CLASSIFIER_CONSTRAINTS)
        schema, table = self._read_training_rows(X, eval_set)
        if self._is_warm_start():
            classes = self.classes_
            class_indices = encode_known_labels(y, classes, table.n_rows)
        else:
            classes, class_indices = read_class_labels(y, table.n_rows)
        require_two_classes(classes)
        if self.monotonic_cst is not None and len(classes) > 2:
            raise ValueError(f"monotonic_cst works only with two classes; y has {len(classes)}.")
        weights = validate_sample_weight(sample_weight, table.n_rows)
        class_weights = None
        if self.class_weight is not None:
            class_weights = compute_class_weights(self.class_weight, classes, class_indices, weights)

        datasets = [TrainingData(table, _create_class_labels(class_indices, weights, class_weights))]
        if eval_set is not None:
            eval_table, eval_y, eval_weights = read_eval_set(eval_set, schema)
            eval_indices = encode_known_labels(eval_y, classes, eval_table.n_rows)
            eval_labels = _create_class_labels(eval_indices, eval_weights, class_weights)
            datasets.append(TrainingData(eval_table, eval_labels, is_internal=isinstance(X, EncodedTable)))
        objective = create_classification_objective(self.loss, len(classes))
        self._fit(schema, objective, datasets, groups, times, callbacks or (), checkpoint)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> Floats:
        """Return the log-odds of the second class or, for more than two classes, a raw score for each."""
        return self._predict_transformed(X, _squeeze_single_output)

    def predict_proba(self, X: Any) -> Floats2D:
        """Return each class's probability, in the order of `classes_`."""
        return self._predict_transformed(X, compute_softmax)

    def predict_log_proba(self, X: Any) -> Floats2D:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row."""
        return self._predict_transformed(X, self._convert_to_labels)

    def staged_decision_function(self, X: Any) -> Iterator[Floats]:
        """Yield `decision_function` after each round."""
        return map(_squeeze_single_output, self._iterate_staged_scores(self._encode_input(X)))

    def staged_predict_proba(self, X: Any) -> Iterator[Floats2D]:
        """Yield `predict_proba` after each round."""
        return map(compute_softmax, self._iterate_staged_scores(self._encode_input(X)))

    def staged_predict(self, X: Any) -> Iterator[NDArray[Any]]:
        """Yield `predict` after each round."""
        return map(self._convert_to_labels, self._iterate_staged_scores(self._encode_input(X)))

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_probabilities=True)

    def _get_multi_strategy(self) -> str:
        if not (self._is_warm_start() and self.trees_.n_outputs > 1):
            return self.multi_strategy
        fitted_strategy = MULTI_OUTPUT_TREE if self.trees_.leaf_size > 1 else ONE_OUTPUT_PER_TREE
        if self.multi_strategy not in ("auto", fitted_strategy):
            raise ValueError(
                f"A warm start cannot change multi_strategy from {fitted_strategy!r} to {self.multi_strategy!r}."
            )
        return fitted_strategy

    def _convert_to_labels(self, scores: Floats2D) -> NDArray[Any]:
        return self.classes_.take(scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(axis=1))

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        if self.classes_.shape != (max(2, self.trees_.n_outputs),):
            raise ValueError(f"classes_ has shape {self.classes_.shape}, but n_outputs={self.trees_.n_outputs}")


def _create_class_labels(class_indices: Int32s, weights: Floats | None, class_weights: Floats | None) -> LabelData:
    if class_weights is not None:
        products = class_weights[class_indices] * (1 if weights is None else weights)
        weights = validate_sample_weight(products, len(class_indices))
    return LabelData(class_indices, weights)


def _squeeze_single_output(scores: Floats2D) -> Floats:
    return scores[:, 0] if scores.shape[1] == 1 else scores


@register_serializable("GradientBoostingRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingRegressor(RegressorMixin, GradientBoosting):
    """Gradient-boosted trees for a number, a count or several quantiles.

    loss : "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie" or function
        The loss to minimize. A function `loss(y, predictions)` returns the gradient, or the gradient and the hessian.
    quantile : float, list of floats or None
        For "quantile", the quantiles to predict (0.5 if None); a list gives a column for each, and they never cross.
        For "huber", the fraction of the residuals whose loss is quadratic (0.9 if None).
    power : float or None
        For "tweedie", the variance power from 1 (Poisson) to 2 (gamma); 1.5 if None.

    link_ : str
        The name of the link function, whose inverse maps a raw score to a prediction.
    quantiles_ : array or None
        The quantile of each column of `predict` if `quantile` is a list, and otherwise None.
    """

    loss: str | Callable[..., Any] = "squared_error"
    quantile: float | Sequence[float] | None = None
    power: float | None = None

    link_: str = field(init=False)
    quantiles_: Floats | None = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {
        **GradientBoosting._serialized_fields,
        "link_": "link_",
        "quantiles_": "quantiles_",
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        times: Any = None,
        eval_set: Any = None,
        eval_offset: Any = None,
        eval_exposure: Any = None,
        callbacks: Sequence[Callback] | None = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> Self:
        """Fit on a table and its targets.

        `offset` is added to each row's raw score. With a log link, `exposure` multiplies its prediction, so the model
        learns a rate. Early stopping monitors `eval_set`, which is `(X, y)` or `(X, y, sample_weight)`, or else a
        validation split that keeps each of the `groups`, or the copies of a row, together. With `times`, it validates
        on later rows. Rows that are sorted by a date column have its times, unless `times=False`. Each of the
        `callbacks` is called with a `Round`. Progress is written to the file `checkpoint`, from which the same call
        resumes.
        """
        check_parameters(self, PARAMETER_CONSTRAINTS | self._get_loss_constraints())
        objective = create_regression_objective(self.loss, quantile=self.quantile, power=self.power)
        quantiles = None if isinstance(self.quantile, Real | None) else np.array(self.quantile, np.float64)
        output_count = 1 if quantiles is None else len(quantiles)
        if objective.link.name not in REGRESSION_LINKS or objective.n_outputs != output_count:
            raise ValueError(
                f"loss={self.loss!r} must have one of the links {list(REGRESSION_LINKS)} and one output per quantile; "
                f"got link {objective.link.name!r} and n_outputs={objective.n_outputs}."
            )
        if self._is_warm_start():
            has_same_quantiles = np.asarray(quantiles).tolist() == np.asarray(self.quantiles_).tolist()
            if objective.link.name != self.link_ or not has_same_quantiles:
                raise ValueError(
                    f"A warm start cannot change the loss: the model has the {self.link_} link and "
                    f"quantiles_={self.quantiles_}; got loss={self.loss!r}, quantile={self.quantile!r}."
                )
        schema, table = self._read_training_rows(X, eval_set)

        def read_dataset(table: Table, y: Any, weights: Floats | None, offset: Any, exposure: Any) -> TrainingData:
            offsets = read_offsets(offset, exposure, table.n_rows, objective.link)
            return TrainingData(table, LabelData(read_regression_targets(y, table.n_rows), weights, offsets))

        datasets = [read_dataset(table, y, validate_sample_weight(sample_weight, table.n_rows), offset, exposure)]
        earlier_arguments = self.schema_.provenance.offset_arguments if self._is_warm_start() else ()
        offset_arguments = select_offset_arguments(earlier_arguments, offset, exposure)
        expected_eval_arguments = set(() if eval_set is None else offset_arguments)
        if set(select_offset_arguments((), eval_offset, eval_exposure)) != expected_eval_arguments:
            raise ValueError(
                "Pass eval_offset or eval_exposure if and only if there is an eval_set and an offset or exposure, "
                "respectively."
            )
        if eval_set is not None:
            eval_data = read_dataset(*read_eval_set(eval_set, schema), eval_offset, eval_exposure)
            datasets.append(eval_data._replace(is_internal=isinstance(X, EncodedTable)))
        self._fit(schema, objective, datasets, groups, times, callbacks or (), checkpoint)
        self.schema_ = record_offset_arguments(self.schema_, offset_arguments)
        self.link_ = objective.link.name
        self.quantiles_ = quantiles
        return self

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Floats:
        """Predict the target. Without `exposure`, a model fitted with one predicts the rate for an exposure of 1.

        A model that was fitted with an `offset` requires one.
        """
        if offset is None:
            self._reject_omitted_offset()
        if offset is None and exposure is None:
            return self._predict_transformed(X, self._convert_to_predictions)
        scores = self._predict_transformed(X, np.asarray)
        offsets = read_offsets(offset, exposure, len(scores), REGRESSION_LINKS[self.link_])
        return self._convert_to_predictions(scores, offsets)

    def staged_predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Iterator[Floats]:
        """Yield `predict` after each round."""
        if offset is None:
            self._reject_omitted_offset()
        table = self._encode_input(X)
        offsets = read_offsets(offset, exposure, table.n_rows, REGRESSION_LINKS[self.link_])
        return (self._convert_to_predictions(scores, offsets) for scores in self._iterate_staged_scores(table))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, exposure: Any = None) -> float:
        """Return the R2 of `predict`. The `offset` and the `exposure` are required if `fit` received them."""
        from sklearn.metrics import r2_score  # slow to import

        arguments = select_offset_arguments(self._require_fitted_schema().provenance.offset_arguments, offset, exposure)
        return r2_score(y, self.predict(X, **arguments), sample_weight=sample_weight)

    def _reject_omitted_offset(self) -> None:
        if "offset" in self._require_fitted_schema().provenance.offset_arguments:
            select_offset_arguments(["offset"], None, None)

    def _get_capabilities(self) -> ModelCapabilities:
        quantiles = get_loss_quantiles(self.loss, self.quantile) if self.quantiles_ is None else self.quantiles_
        powers: dict[Any, float] = {"poisson": 1.0, "gamma": 2.0, "tweedie": self.power or 1.5}
        return replace(
            super()._get_capabilities(),
            output_count=self.trees_.n_outputs,
            quantiles=quantiles,
            accepts_offsets=True,
            offset_arguments=self.schema_.provenance.offset_arguments,
            variance_power=powers.get(self.loss) if isinstance(self.loss, str) else None,
        )

    def _get_loss_constraints(self) -> dict[str, Constraint]:
        return {
            "loss": StringOptions(*REGRESSION_OBJECTIVES) | CALLABLE,
            "power": NONE | RealInterval("[1, 2]"),
            "quantile": NONE | _QUANTILE | _QUANTILE_LIST if self.loss == "quantile" else NONE | _QUANTILE,
        }

    def _describe_loss(self) -> list[Any]:
        return [self.quantile, self.power]

    def _convert_to_predictions(self, scores: Floats2D, offsets: Floats | None = None) -> Floats:
        if offsets is not None:
            scores += offsets[:, None]
        if self.quantiles_ is not None:
            return rearrange_quantiles(scores, self.quantiles_)
        return REGRESSION_LINKS[self.link_].apply_inverse(scores[:, 0])

    def _build_additive_model(self) -> AdditiveTreeModel:
        return replace(super()._build_additive_model(), keeps_output_axis=self.quantiles_ is not None)

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        if self.link_ not in REGRESSION_LINKS:
            raise ValueError(f"link_ must be one of {list(REGRESSION_LINKS)}")
        shape = (1,) if self.quantiles_ is None else self.quantiles_.shape
        if shape != (self.trees_.n_outputs,):
            raise ValueError(f"quantiles_ has shape {shape}, but n_outputs={self.trees_.n_outputs}")
