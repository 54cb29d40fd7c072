"""`convert`, which turns another library's model into a Boscage model, and the estimators that it returns.

The *score* of a row is the baseline plus its leaf values, divided by `n_averaged_`. The prediction is the inverse link
function of `slope_` times the score.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from boscage.data.table import SparseTable, Table
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.chunked_prediction import predict_in_chunks
from boscage.estimators.explain import AdditiveTreeModel, Explainable, TreeComponent
from boscage.estimators.validation import IntegerRange, RealInterval
from boscage.formats.converters.dispatch import is_path, read_model
from boscage.formats.converters.input_transform import InputTransform, SparseMissingTransform, is_sparse
from boscage.formats.converters.intermediate import ConversionError, Link
from boscage.formats.converters.translation import translate_model
from boscage.formats.serialization import register_serializable
from boscage.inference.predictor import OutputTransform
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.objectives.links import compute_softmax
from boscage.trees.model import TreeEnsemble

_INVERSE_LINKS: dict[Link, Callable[[Floats2D], Floats2D]] = {
    "identity": np.asarray,
    "log": np.exp,
    "logit": expit,
    "softmax": compute_softmax,
    "softplus": partial(np.logaddexp, 0),
    "sorted": np.sort,
    "sqrt": lambda scores: scores * np.abs(scores),
    "step": lambda scores: np.heaviside(scores, 0),
}
_CACHED_PROPERTIES = "_sparse_transform", "_compacted"
# The exceptions that a malformed file causes in the readers.
_MALFORMED_INPUT_ERRORS = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
_MAX_REASON_LENGTH = 200  # characters of such an exception to quote, since it may contain the file's content


class _CompactedTrees(NamedTuple):
    """Trees that are renumbered to read only the columns that they split on."""

    trees: TreeEnsemble
    columns: Ints  # the original column of each feature


@dataclass(eq=False, repr=False, kw_only=True)
class ConvertedModel(Explainable):
    """The trees of another library, with that library's input rules and link function.

    n_jobs : int or None
        The maximum number of threads; None means all cores available to this process. It never changes the result.

    source_ : str
        The name of the library that fitted the trees.
    feature_importances_ : array
        Each column's fraction of the total gain of all splits.
    trees_ : TreeEnsemble
        The splits and leaf values of all trees, as flat arrays.
    recoding_ : InputTransform
        The source library's input rules, which are applied to `X` before the trees.
    baseline_ : array
        The constant of each output, to which the leaf values are added.
    n_averaged_ : int
        The divisor of the sum of `baseline_` and the leaf values, which gives the raw score. It is 1 unless the source
        model averages its trees.
    slope_ : float
        The factor by which the raw score is multiplied before the inverse link function.
    link_ : str
        The name of the link function, whose inverse maps the scaled raw score to a prediction.
    """

    n_jobs: int | None = None

    trees_: TreeEnsemble = field(init=False)
    recoding_: InputTransform = field(init=False)
    baseline_: Floats = field(init=False)
    n_averaged_: int = field(init=False)
    slope_: float = field(init=False)
    link_: Link = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {
        "schema_": "schema_",
        "trees_": "trees_",
        "recoding_": "recoding_",
        "baseline_": "baseline_",
        "n_averaged_": "n_averaged_",
        "slope_": "slope_",
        "link_": "link_",
    }

    def fit(self, X: Any, y: Any) -> NoReturn:
        """Raise `TypeError`. The method exists because scikit-learn's tools require it, even to predict."""
        raise TypeError(
            f"A {type(self).__name__} cannot be fitted. Fit the original model and convert it again, "
            "or wrap this one in scikit-learn's FrozenEstimator."
        )

    @property
    def source_(self) -> str:
        self._require_fitted_schema()
        return self.recoding_.library

    @property
    def feature_importances_(self) -> Floats:
        self._require_fitted_schema()
        gains = self.trees_.sum_gains_by_feature()
        return gains / (gains.sum() or 1)

    def _rename_columns(self, X: Any) -> Any:
        return self.recoding_.rename_columns(self.schema_, X)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(),
            source_library=self.source_,
            has_shap_values=True,
            has_feature_importances=True,
            has_trees=True,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the copies of the trees that prediction has cached."""
        return {name: value for name, value in super().__getstate__().items() if name not in _CACHED_PROPERTIES}

    def _encode_input(self, X: Any) -> Table:
        schema = self._require_fitted_schema()
        return self.recoding_.encode(schema, X, type(self).__name__)

    def _compute_feature_chunks(self, table: Table) -> Iterable[Table]:
        if not self.recoding_.applies_to(table):
            return [table]
        if self._uses_sparse_transform(table):
            assert isinstance(table, SparseTable)
            return [self._sparse_transform.transform_table(table)]
        return self.recoding_.transform_chunks(table, self._compacted.columns)

    def _encode_single_row(self, X: Any) -> ArrayLike | None:
        row = self.recoding_.encode_row(self.schema_, X)
        if row is None or not self.recoding_.modifies_values:
            return row
        columns = self._compacted.columns
        return self.recoding_.transform_values(np.asarray(row, np.float64).take(columns)[:, None], columns).T

    def _predict_transformed(self, X: Any, output_transform: OutputTransform, is_raw: bool = False) -> NDArray[Any]:
        """Return `output_transform` of each row's scores, which are first multiplied by `slope_` unless `is_raw`."""
        self._require_fitted_schema()
        trees = self.trees_
        if self.recoding_.applies_to(X):  # select the trees that read the output of `_compute_feature_chunks`
            trees = self._sparse_transform.trees if self._uses_sparse_transform(X) else self._compacted.trees
        n_averaged = self.n_averaged_
        slope = 1 if is_raw else self.slope_
        transform_sums = (
            output_transform if n_averaged == slope == 1 else lambda sums: output_transform(sums / n_averaged * slope)
        )
        return predict_in_chunks(self, X, trees, self.baseline_, transform_sums, self.n_jobs)

    def _is_absent_entry_missing(self) -> bool:
        return self.source_ == "XGBoost"

    def _uses_sparse_transform(self, X: Any) -> bool:
        """Return whether `X`, an input or encoded table to which `recoding_` applies, can remain sparse."""
        trees = self.trees_
        return self.source_ == "XGBoost" and is_sparse(X) and len(trees.splits) > 0 and not trees.categorical.any()

    @cached_property
    def _sparse_transform(self) -> SparseMissingTransform:
        return SparseMissingTransform(self.trees_, self.recoding_.missing_range)

    @cached_property
    def _compacted(self) -> _CompactedTrees:
        """The trees without their unused columns. A model without splits keeps column 0, to give the row count."""
        trees = self.trees_
        splits = trees.splits.copy()
        is_used = np.diff(trees.cut_starts) > 0
        is_used[splits["feature"] if len(splits) else 0] = True
        columns = np.flatnonzero(is_used)
        splits["feature"] = np.searchsorted(columns, splits["feature"])
        threshold_offsets = np.append(trees.cut_starts[columns], len(trees.cuts))
        trees = replace(trees, categorical=trees.categorical[columns], cut_starts=threshold_offsets, splits=splits)
        return _CompactedTrees(trees, columns)

    def _build_additive_model(self) -> AdditiveTreeModel:
        trees, columns = self._compacted
        transform_table = partial(self.recoding_.transform_table, columns=columns)
        component = TreeComponent(trees, columns, transform_table, 1 / self.n_averaged_)
        return AdditiveTreeModel([component], self.baseline_ / self.n_averaged_)

    def _validate_loaded_state(self) -> None:
        trees = self.trees_
        baseline = self.baseline_
        if not self.recoding_.is_valid_for(self.schema_):
            raise ValueError("recoding_ is inconsistent with the columns of schema_")
        expected_categorical = self.schema_.categorical_mask | self.recoding_.has_raw_codes
        if not (trees.n_trees and np.array_equal(trees.categorical, expected_categorical)):
            raise ValueError("trees_ must have at least one tree, and the categorical columns of schema_ and recoding_")
        if not (baseline.dtype == np.float64 and baseline.shape == (trees.n_outputs,) and np.isfinite(baseline).all()):
            raise ValueError(
                f"baseline_ must be a finite float64 array of shape ({trees.n_outputs},); "
                f"got dtype {baseline.dtype} and shape {baseline.shape}"
            )
        if not IntegerRange(1, trees.n_trees).is_satisfied_by(self.n_averaged_):
            raise ValueError(f"n_averaged_ must be an integer in [1, {trees.n_trees}]; got {self.n_averaged_}")
        if not RealInterval("(0, inf)").is_satisfied_by(self.slope_):
            raise ValueError(f"slope_ must be positive and finite; got {self.slope_}")
        if self.link_ not in _INVERSE_LINKS:
            raise ValueError(f"link_ must be one of {list(_INVERSE_LINKS)}; got {self.link_!r:.50}")


@register_serializable("ConvertedClassifier")
class ConvertedClassifier(ClassifierMixin, ConvertedModel):
    """A classifier returned by `convert`. With several targets, `classes_` and the probabilities are lists.

    classes_ : array, or list of arrays for several targets
        The class labels, in the source model's order.
    positive_at_zero_ : bool
        Whether a raw score of exactly 0 predicts the second of two classes.
    """

    classes_: Any
    positive_at_zero_: bool  # whether a score of exactly 0 predicts the second of two classes

    _serialized_fields: ClassVar[dict[str, str]] = {
        **ConvertedModel._serialized_fields,
        "classes_": "classes_",
        "positive_at_zero_": "positive_at_zero_",
    }

    @available_if(lambda self: not self._has_probability_leaves())
    def decision_function(self, X: Any) -> Floats:
        """Return the source model's raw score for the second class or, with more than two classes, for each class."""
        scores = self._predict_transformed(X, np.asarray, is_raw=True)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each class, in the order of `classes_`."""
        probabilities = self._predict_transformed(X, self._compute_probabilities)
        return self._split_by_target(probabilities) if isinstance(self.classes_, list) else probabilities

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class that the source model predicts for each row."""
        return self._predict_transformed(X, self._compute_labels)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_probabilities=True)

    def _compute_labels(self, scores: Floats2D) -> NDArray[Any]:
        """Return the predicted labels, with ties broken as the source library breaks them."""
        # scikit-learn's boosters compare the scores, which can differ even if the rounded probabilities are equal.
        if self.source_ == "scikit-learn" and not self._has_probability_leaves():
            if scores.shape[1] > 1:
                return self.classes_.take(scores.argmax(axis=1))
            return self.classes_.take(scores[:, 0] >= 0 if self.positive_at_zero_ else scores[:, 0] > 0)
        probabilities_by_target = self._split_by_target(self._compute_probabilities(scores))
        labels = [
            classes.take(probabilities.argmax(axis=1))
            for probabilities, classes in zip(probabilities_by_target, self._get_classes_by_target(), strict=True)
        ]
        return np.column_stack(labels) if len(labels) > 1 else labels[0]

    def _compute_probabilities(self, scores: Floats2D) -> Floats2D:
        """Return a column of probabilities for each class of each target.

        `scores` has a column either for each class, or for the second class of each binary target.
        """
        if self.link_ == "logit" and scores.shape[1] == 1 and len(self.classes_) == 2:
            return compute_softmax(scores)
        probabilities = _INVERSE_LINKS[self.link_](scores)
        if probabilities.shape[1] < sum(map(len, self._get_classes_by_target())):
            return np.dstack([1 - probabilities, probabilities]).reshape(-1, 2 * probabilities.shape[1])
        return probabilities

    def _split_by_target(self, probabilities: Floats2D) -> list[Floats2D]:
        offsets = accumulate(map(len, self._get_classes_by_target()), initial=0)
        return [probabilities[:, start:stop] for start, stop in pairwise(offsets)]

    def _has_probability_leaves(self) -> bool:
        """Return whether the leaf values are probabilities, as they are in a scikit-learn forest."""
        return self.source_ == "scikit-learn" and self.link_ == "identity"

    def _build_additive_model(self) -> AdditiveTreeModel:
        is_forest = self._has_probability_leaves()
        return replace(
            super()._build_additive_model(),
            keeps_output_axis=is_forest,
            is_probability_output=is_forest and not isinstance(self.classes_, list),
        )

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        classes_by_target = self._get_classes_by_target()
        if not all(
            isinstance(classes, np.ndarray) and classes.ndim == 1 and len(classes) for classes in classes_by_target
        ):
            raise ValueError("classes_ must be a non-empty 1-D array, or a list of such arrays")
        class_counts = list(map(len, classes_by_target))
        n_outputs = self.trees_.n_outputs
        if not (sum(class_counts) == n_outputs or (len(class_counts) == n_outputs and set(class_counts) == {2})):
            raise ValueError(
                f"trees_ must have one output per class or per binary target; got n_outputs={n_outputs} "
                f"for {sum(class_counts)} classes in {len(class_counts)} targets"
            )


@register_serializable("ConvertedRegressor")
class ConvertedRegressor(RegressorMixin, ConvertedModel):
    """A regressor or ranker returned by `convert`."""

    def predict(self, X: Any) -> Floats:
        """Return the source model's prediction for each row, with a column for each output if there are several."""
        self._require_fitted_schema()
        predictions = self._predict_transformed(X, _INVERSE_LINKS[self.link_])
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), output_count=self.trees_.n_outputs)


def convert(model: Any, *, like: Any = None, missing: float | None = None) -> ConvertedClassifier | ConvertedRegressor:
    """Return a Boscage model that makes the same predictions as `model`, and can be explained, exported and saved.

    `model` is a fitted estimator or `Booster` of LightGBM or XGBoost, the path of a file that one of them saved, or a
    scikit-learn decision tree, random forest, extra-trees model or gradient boosting model, histogram-based or not. A
    feature that Boscage cannot represent raises a `ValueError` that names it.

    `like` is a data frame of the training rows. It supplies the column names and categories that the library has not
    stored; the error message says when it is required. `missing` is the value that XGBoost was configured to treat as
    missing, which only its in-memory estimators retain.
    """
    try:
        imported = read_model(model, like, missing)
        schema, trees, input_transform = translate_model(imported)
        estimator_class = ConvertedRegressor if imported.classes is None else ConvertedClassifier
        fitted_state = {
            "schema_": schema,
            "trees_": trees,
            "recoding_": input_transform,
            "baseline_": imported.baseline,
            "n_averaged_": imported.n_averaged,
            "slope_": float(imported.slope),
            "link_": imported.link,
            "classes_": imported.classes,
            "positive_at_zero_": imported.positive_at_zero,
        }
        return estimator_class._from_state({"parameters": {}, "fitted": fitted_state})
    except ConversionError:
        raise
    except _MALFORMED_INPUT_ERRORS as error:
        if not is_path(model):
            raise
        reason = str(error).rstrip(".") if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ConversionError(f"{model} is damaged ({reason[:_MAX_REASON_LENGTH]}). Save the model again.") from error
