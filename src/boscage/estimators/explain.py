"""Compute SHAP values and top reasons for any model whose raw prediction is a sum of trees.

A model supports them by deriving from `Explainable` and describing that sum in `_build_additive_model`. A booster
returns, for example,

    AdditiveTreeModel([TreeComponent(self.trees_, source_columns)], self.baseline_)
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from boscage.data.indexing import iterate_row_chunks
from boscage.data.schema import EncodedTable
from boscage.data.table import DenseTable, Table
from boscage.estimators.base import TableEstimator
from boscage.estimators.feature_contributions import (
    FeatureContribution,
    build_feature_contributions,
    open_matched_input,
    select_largest_magnitudes,
)
from boscage.estimators.partial_dependence import build_dependence_arguments
from boscage.estimators.validation import IntegerRange
from boscage.inference.shap import TreeShapExplainer, get_shap_explainer
from boscage.jit.structs import Floats, Floats2D, Ints, Ints2D
from boscage.trees.model import TreeEnsemble

_TARGET_BATCH_ELEMENTS = 2**22
_MIN_BATCH_ROWS = 128
_MAX_BATCH_ROWS = 2**16


class NotExplainableError(ValueError, AttributeError):
    """The model has no exact SHAP values.

    It derives from `AttributeError` because the property `expected_value_` raises it.
    """


@dataclass(frozen=True, eq=False)
class TreeComponent:
    """One term of an `AdditiveTreeModel`: `scale` times the output of `trees`."""

    trees: TreeEnsemble
    source_columns: Ints  # for each feature of the trees, the input column from which it is derived
    compute_features: Callable[[Table], Table] = lambda table: table  # maps the encoded columns to those features
    scale: float = 1.0
    output_mapping: Ints | None = None  # the model output of each tree output, or -1 to discard it; None is identity

    @cached_property
    def explainer(self) -> TreeShapExplainer:
        return get_shap_explainer(self.trees, self.source_columns)

    @property
    def output_indices(self) -> Ints:
        return np.arange(self.trees.n_outputs) if self.output_mapping is None else self.output_mapping


@dataclass(frozen=True, eq=False)
class AdditiveTreeModel:
    """A raw prediction, expressed as `base_scores` (one per output) plus the sum of `components`."""

    components: Sequence[TreeComponent]
    base_scores: Floats
    keeps_output_axis: bool = False  # whether results have an output axis even if there is a single output
    is_probability_output: bool = False  # whether the outputs always sum to 1

    @property
    def n_outputs(self) -> int:
        return len(self.base_scores)

    @property
    def has_output_axis(self) -> bool:
        return self.keeps_output_axis or self.n_outputs > 1

    @cached_property
    def used_columns(self) -> Ints:
        """The sorted indices of the input columns that at least one split tests."""
        component_columns = [component.explainer.columns for component in self.components]
        return np.unique(np.concatenate([np.empty(0, np.int64), *component_columns]))

    def compute_expected_values(self) -> Floats:
        """Return the expected raw prediction of each output."""
        totals = np.append(self.base_scores, 0.0)  # the extra element absorbs the outputs that are mapped to -1
        for component in self.components:
            np.add.at(totals, component.output_indices, component.scale * component.explainer.expected_values)
        return totals[:-1]

    def iterate_batches(self, table: Table) -> Iterator[tuple[slice, Table]]:
        """Yield the row slice and the rows of consecutive batches of `table` that are small enough to copy."""
        input_elements = table.n_columns if isinstance(table, DenseTable) else 1
        elements_per_row = len(self.used_columns) * self.n_outputs + input_elements
        batch_rows = min(max(_TARGET_BATCH_ELEMENTS // elements_per_row, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        for start in range(0, table.n_rows, batch_rows):
            stop = min(start + batch_rows, table.n_rows)
            batch = table if table.n_rows <= batch_rows else table.select_subset(np.arange(start, stop), None)
            yield slice(start, stop), batch

    def write_shap_values(self, table: Table, out: NDArray[np.float64], out_columns: Ints, n_jobs: int | None) -> None:
        """Write the SHAP values of `table` into `out`, a zeroed array of shape (rows, columns, outputs).

        `out_columns` gives the index along the second axis of `out` for each of `used_columns`.
        """
        # The SHAP values of two probabilities are negatives of each other, so only the second class is computed.
        is_binary = self.is_probability_output and self.n_outputs == 2
        for component in self.components:
            explainer = component.explainer
            component_columns = out_columns[self.used_columns.searchsorted(explainer.columns)]
            output_indices = component.output_indices
            if is_binary:
                output_indices = np.where(output_indices == 0, -1, output_indices)
            explainer.add_shap_values(
                component.compute_features(table), out, component_columns, output_indices, component.scale, n_jobs
            )
        if is_binary:
            out[:, out_columns, 0] -= out[:, out_columns, 1]

    def compute_top_shap_values(
        self, table: Table, output_indices: Ints, count: int, n_jobs: int | None
    ) -> tuple[Ints2D, Floats2D]:
        """Return the column indices and the values of up to `count` SHAP values of largest magnitude for each row.

        `output_indices` selects the output to explain, for each row or once for all rows.
        """
        n_used_columns = len(self.used_columns)
        out_columns = np.arange(n_used_columns)
        output_indices = np.broadcast_to(output_indices, table.n_rows)
        count = min(count, n_used_columns)
        top_indices = np.empty((table.n_rows, count), np.int64)
        top_values = np.empty((table.n_rows, count))
        for rows, batch in self.iterate_batches(table):
            values = np.zeros((batch.n_rows, n_used_columns, self.n_outputs))
            self.write_shap_values(batch, values, out_columns, n_jobs)
            top_indices[rows], top_values[rows] = select_largest_magnitudes(
                values[np.arange(batch.n_rows), :, output_indices[rows]], count
            )
        return self.used_columns[top_indices], top_values


class Explainable(TableEstimator):
    """Base class of estimators that provide SHAP values, top reasons and partial dependence arguments.

    expected_value_ : float or array
        The expected raw prediction. It has one value per output if `shap_values` has an output axis.
    """

    n_jobs: int | None

    @property
    def expected_value_(self) -> float | Floats:
        self._require_fitted_schema()
        additive_model = self._build_additive_model()
        expected_values = additive_model.compute_expected_values()
        return expected_values if additive_model.has_output_axis else float(expected_values[0])

    def shap_values(self, X: Any) -> NDArray[np.float64]:
        """Return each column's contribution to each row's raw prediction: the exact path-dependent TreeSHAP values.

        The shape is (rows, columns), with the columns in the order of `X`, plus a last axis if there are several
        classes or outputs. A row's values and `expected_value_` sum to a booster's score before its link function
        (log-odds for two classes), or to a forest's probabilities or predictions.
        """
        self._require_fitted_schema()
        additive_model = self._build_additive_model()
        for chunk, table, chunk_rows, n_rows in self._iterate_encoded_chunks(X):
            if chunk_rows.start == 0:
                values = np.zeros((n_rows, self.n_features_in_, additive_model.n_outputs))
                out_columns = self._find_input_columns(chunk, additive_model.used_columns)
            for batch_rows, batch in additive_model.iterate_batches(table):
                out = values[chunk_rows][batch_rows]
                additive_model.write_shap_values(batch, out, out_columns, self.n_jobs)
        return values if additive_model.has_output_axis else values[:, :, 0]

    def top_reasons(self, X: Any, count: int = 3, *, toward: Any = None) -> list[list[FeatureContribution]]:
        """Return up to `count` columns for each row, in descending order of the magnitude of their SHAP values.

        For a classifier, a positive contribution supports the class `toward`, which is one label or one label per row
        and defaults to the predicted class. For a regressor, a positive contribution raises the prediction, and
        `toward` is the index of the output if there are several.
        """
        self._require_fitted_schema()
        if not IntegerRange(1).is_satisfied_by(count):
            raise ValueError(f"count must be an integer >= 1; got {count!r}.")
        additive_model = self._build_additive_model()
        toward = None if toward is None else np.asarray(toward, dtype=object)
        is_per_row = np.ndim(toward) > 0
        reasons = []
        for chunk, table, rows, n_rows in self._iterate_encoded_chunks(X):
            if is_per_row and toward.shape != (n_rows,):
                raise ValueError(
                    f"toward must be one class, or one for each of the {n_rows} rows; got shape {toward.shape}."
                )
            chunk_toward = toward[rows] if is_per_row else toward
            output_indices, signs = self._resolve_explained_outputs(chunk, chunk_toward, additive_model.n_outputs)
            columns, contributions = additive_model.compute_top_shap_values(table, output_indices, count, self.n_jobs)
            reasons += build_feature_contributions(
                self.schema_, chunk, table, columns, contributions * signs[:, None], self._is_absent_entry_missing()
            )
        return reasons

    def dependence_arguments(self, X: Any, features: Any, grid_resolution: int = 50) -> dict[str, Any]:
        """Return the keywords for scikit-learn's `partial_dependence` and `PartialDependenceDisplay.from_estimator`.

        With these arguments, the `features` (names or indices, or pairs of them for a plot) may contain missing values,
        integers, text or dates. A grid consists of the column's distinct values or, if a non-categorical column has
        more than `grid_resolution` of them, spans its 5th to 95th percentile.
        """
        schema = self._require_fitted_schema()
        return build_dependence_arguments(schema, X, self._encode_input(X), features, grid_resolution)

    def _iterate_encoded_chunks(self, X: Any) -> Iterator[tuple[Any, Table, slice, int]]:
        """Yield each row chunk of `X`, its encoding, its row slice and the total number of rows of `X`."""
        n_rows, chunks = iterate_row_chunks(self._rename_columns(X), self.n_features_in_)
        start = 0
        for chunk in chunks:
            table = self._encode_input(chunk)
            yield chunk, table, slice(start, start + table.n_rows), n_rows or table.n_rows
            start += table.n_rows

    def _rename_columns(self, X: Any) -> Any:
        """Return `X` with the column names that `schema_` stores, if the model also accepts other spellings."""
        return X

    def _find_input_columns(self, X: Any, fitted_columns: Ints) -> Ints:
        """Return the index in `X` of each of `fitted_columns`, which are indices into the schema."""
        if not self.schema_.names or isinstance(X, EncodedTable):
            return fitted_columns
        _, order = open_matched_input(self.schema_, X)
        return fitted_columns if order is None else np.array(order, np.int64)[fitted_columns]

    def _resolve_explained_outputs(
        self, X: Any, toward: NDArray[np.object_] | None, n_outputs: int
    ) -> tuple[Ints, Floats]:
        """Return the index of the output to explain and the sign to apply, for each row or once for all rows."""
        classes = self.classes_ if isinstance(self, ClassifierMixin) else None
        if not isinstance(classes, np.ndarray):
            default_index = 0 if n_outputs == 1 else None
            output_index = default_index if toward is None else toward.tolist()
            if not IntegerRange(0, n_outputs - 1).is_satisfied_by(output_index):
                raise ValueError(
                    f"toward must be the index of an output from 0 to {n_outputs - 1}; got {output_index!r:.60}."
                )
            return np.array([output_index]), np.ones(1)
        labels = self.predict(X) if toward is None else toward
        label_to_code = {label: code for code, label in enumerate(classes.tolist())}
        try:
            codes = np.array([label_to_code[label] for label in labels.ravel().tolist()], np.int64)
        except KeyError as error:
            raise ValueError(f"toward contains {error}, which is not in classes_.") from None
        if n_outputs < len(classes):  # the single output is the log-odds of the second class
            return np.zeros_like(codes), 2.0 * codes - 1
        return codes, np.ones(len(codes))

    def _is_absent_entry_missing(self) -> bool:
        """Return whether an entry that a sparse matrix does not store is a missing value instead of 0."""
        return False

    def _build_additive_model(self) -> AdditiveTreeModel:
        """Return the raw prediction as a sum of trees, or raise the result of `create_not_explainable_error`."""
        raise NotImplementedError


def create_not_explainable_error(model: Any, reason: str) -> NotExplainableError:
    """Return the error for a model that is not a sum of trees. `reason` is a clause that follows "because"."""
    return NotExplainableError(
        f"This {type(model).__name__} has no exact SHAP values, because {reason}. "
        "Use a booster or a forest, or sklearn.inspection.permutation_importance."
    )


def get_vote_trees(trees: TreeEnsemble) -> TreeEnsemble:
    """Return a cached copy of `trees` in which each leaf is the one-hot encoding of its largest value."""
    return trees.get_cached(_build_vote_trees, _build_vote_trees)


def _build_vote_trees(trees: TreeEnsemble) -> TreeEnsemble:
    voted_classes, vote_rows = np.unique(trees.values.argmax(axis=1), return_inverse=True)
    values = (voted_classes[:, None] == np.arange(trees.leaf_size)).astype(np.float64)
    return replace(trees, values=values, value_rows=vote_rows.astype(np.int32)[trees.get_leaf_value_rows()])
