"""The base class of estimators that train Boscage's trees: input encoding, binning and feature importances."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from boscage.data.schema import Schema
from boscage.data.schema_merging import extend_training_schema, merge_schemas, update_fingerprint
from boscage.data.table import Table
from boscage.data.targets import encode_labels, validate_numeric_target
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.explain import Explainable
from boscage.estimators.validation import IntegerRange
from boscage.formats.category_pruning import UsedCodes
from boscage.inference.bitsliced import predict_bitsliced_dense
from boscage.jit.decorators import TaskFunction
from boscage.jit.precompile import compile_in_subprocess
from boscage.jit.structs import Floats, Int32s
from boscage.numerics.fixed_point import compute_exact_bincount
from boscage.parallel.collective import allgather_values, is_distributed
from boscage.parallel.thread_pool import create_thread_pool
from boscage.training.bin_mapper import MAX_BINS, fit_bin_mapper
from boscage.training.bin_thresholds import BinLimit
from boscage.training.binned_matrix import BinnedMatrix, bin_tables
from boscage.trees.model import TreeEnsemble

MAX_CLASSES = 10_000
MAX_ROWS = 2**31 - 1
_MAX_ABS_TARGET = 1e100  # its square, times the weights, must fit in a float64
_MIN_ELEMENTS_FOR_THREADS = 2**16
_MIN_BINNING_FACTOR = 3  # a smaller factor means that no class has half the mean class weight or less

TREE_CONSTRAINTS = {"max_bins": IntegerRange(2, MAX_BINS)}


@dataclass(eq=False, repr=False, kw_only=True)
class TreeEstimator(Explainable):
    """An estimator that trains trees on binned columns.

    max_bins : int, or for a booster "auto"
        The maximum number of intervals, or categories, into which a column is binned before any tree is grown.
        "auto" is 255, or fewer on a table with 1,000 or more columns and few rows.
    categorical_features : list of names or indices, mask or None
        Numeric columns to treat as categorical. Text and category columns are always categorical.
    monotonic_cst : dict by column, list or None
        1 or -1 where the prediction must be non-decreasing or non-increasing in a column, otherwise 0.
    n_jobs : int or None
        The maximum number of threads; None means all cores available to this process. It never changes the result.
    random_state : int, generator or None
        Seeds all random sampling in `fit`. An int makes the fit reproducible.

    feature_importances_ : array
        Each column's fraction of the total gain of all splits.
    is_categorical_ : array of bool or None
        A mask of the columns that are split as categorical, or None if there are none.
    trees_ : TreeEnsemble
        The splits and leaf values of all trees, as flat arrays.
    """

    max_bins: int = MAX_BINS
    categorical_features: Any = None
    monotonic_cst: Any = None
    n_jobs: int | None = None
    random_state: Any = None

    trees_: TreeEnsemble = field(init=False)

    # The tasks to compile in a subprocess, in order of first use: about half of what every fit compiles.
    _precompiled_tasks: ClassVar[tuple[TaskFunction, ...]]

    @property
    def feature_importances_(self) -> Floats:
        self._require_fitted_schema()
        gains = np.bincount(self._get_source_columns(), self.trees_.sum_gains_by_feature())
        return gains / (gains.sum() or 1)

    @property
    def is_categorical_(self) -> NDArray[np.bool_] | None:
        categorical = self._require_fitted_schema().categorical_mask
        return categorical.copy() if categorical.any() else None

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_shap_values=True, has_feature_importances=True, has_trees=True)

    def _read_training_table(self, X: Any) -> tuple[Schema, Table]:
        """Return the schema and the encoding of `X`.

        A warm start adds new categories to `schema_`. A distributed fit merges the schemas of all workers.
        """
        if self._is_warm_start():
            return extend_training_schema(self.schema_, X, self._encode_input(X))
        schema, table = Schema.infer_and_encode(X, self.categorical_features)
        if not is_distributed():
            return schema, table
        merged_schema = merge_schemas(allgather_values(schema))
        if merged_schema != schema:
            table = merged_schema.encode(X)
        return update_fingerprint(merged_schema, table), table

    def _find_old_codes(self, schema: Schema) -> dict[int, NDArray[np.int64]]:
        """Return the codes in `schema_` of each category of `schema`, of unseen and of missing, by extended column."""
        old_codes_by_column = {}
        for index, (old_column, column) in enumerate(zip(self.schema_.columns, schema.columns, strict=True)):
            unseen_code = len(old_column.categories)
            if len(column.categories) > unseen_code:
                old_codes = [*map(old_column.encode_scalar, column.categories), unseen_code, unseen_code + 1]
                old_codes_by_column[index] = np.array(old_codes, np.int64)
        return old_codes_by_column

    def _recode_fitted_trees(self, schema: Schema) -> TreeEnsemble:
        """Return `trees_` for the codes of `schema`, which extends `schema_`. Added categories are routed as unseen."""
        old_codes_by_column = self._find_old_codes(schema)
        return self.trees_.expand_category_codes(old_codes_by_column) if old_codes_by_column else self.trees_

    def _copy_with_schema(self, schema: Schema) -> Self:
        """Return a shallow copy with the same predictions for the codes of `schema`, which extends `schema_`."""
        model = copy.copy(self)
        model.trees_ = self._recode_fitted_trees(schema)
        model.schema_ = schema
        return model

    def _build_binned_matrix(
        self,
        tables: Sequence[Table],
        category_counts: NDArray[np.int64],
        weights: Floats | None,
        thread_count: int,
        limit: BinLimit | None = None,
    ) -> BinnedMatrix:
        """Fit the bins on `tables[0]`, whose rows have `weights`, and bin the rows of all `tables`."""
        n_rows = sum(table.n_rows for table in tables)
        if n_rows > MAX_ROWS:
            raise ValueError(f"X has {n_rows:,} rows, but the limit is {MAX_ROWS:,}.")
        if thread_count > 1:
            compile_in_subprocess(*self._precompiled_tasks, predict_bitsliced_dense)
        if n_rows * len(category_counts) < _MIN_ELEMENTS_FOR_THREADS:
            thread_count = 1
        bin_mapper = fit_bin_mapper(tables[0], category_counts, weights, limit or BinLimit(self.max_bins), thread_count)
        with create_thread_pool(thread_count) as thread_pool:
            return bin_tables(tables, bin_mapper, thread_pool)

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        """Only the trees refer to categories, but those that a warm start adds may need any of them."""
        return super()._find_used_codes(schema) if self._is_warm_start() else ()

    def _validate_loaded_state(self) -> None:
        expected_mask = np.zeros(len(self._get_source_columns()), bool)
        expected_mask[: len(self.schema_.columns)] = self.schema_.categorical_mask
        if not np.array_equal(self.trees_.categorical, expected_mask):
            raise ValueError(
                f"trees_.categorical must match the categorical columns of schema_, for {len(expected_mask)} features; "
                f"got a different mask of shape {self.trees_.categorical.shape}."
            )

    def _get_source_columns(self) -> NDArray[np.int64]:
        """Return the input column of each feature of the trees. The columns themselves precede any derived features."""
        return np.arange(len(self.schema_.columns))


def get_category_counts(schema: Schema) -> NDArray[np.int64]:
    """Return the number of categories of each categorical column, and -1 for each other column."""
    category_counts = np.full(len(schema.columns), -1)
    indices = np.flatnonzero(schema.categorical_mask)
    category_counts[indices] = [len(schema.columns[index].categories) for index in indices.tolist()]
    return category_counts


def compute_binning_weights(classes: Sequence[Int32s], weights: Floats | None) -> Floats | None:
    """Return the row weights for fitting the bins, given the class codes of each target.

    For one imbalanced target, half of the total follows `weights` and half is divided equally among the classes, so
    that the bins also resolve a rare class. Otherwise `weights` is returned unchanged.
    """
    if len(classes) != 1:
        return weights
    class_totals = compute_exact_bincount(classes[0], weights)
    mean_class_total = class_totals.sum() / np.count_nonzero(class_totals)
    factors = 1 + mean_class_total / np.where(class_totals, class_totals, np.inf)
    if factors.max() < _MIN_BINNING_FACTOR:
        return weights
    return factors[classes[0]] * (1 if weights is None else weights)


def read_class_labels(y: Any, n_rows: int) -> tuple[NDArray[Any], Int32s]:
    """Validate `y`, and return its distinct labels and each row's index among them."""
    classes, codes = encode_labels(y, n_rows)
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes, but the limit is {MAX_CLASSES:,}.")
    return classes, codes


def require_two_classes(classes: NDArray[Any]) -> None:
    """Raise `ValueError` unless there are at least two `classes`."""
    if len(classes) < 2:
        raise ValueError(f"y holds only one class, {classes.tolist()[0]!r}. A classifier needs two or more.")


def read_regression_targets(y: Any, n_rows: int, multi_output: bool = False) -> Floats:
    """Validate `y`, including its magnitude, and return it as float64."""
    targets = validate_numeric_target(y, n_rows, multi_output=multi_output)
    max_abs_target = max(targets.max(initial=0), -targets.min(initial=0))
    if max_abs_target > _MAX_ABS_TARGET:
        raise ValueError(
            f"y must be at most {_MAX_ABS_TARGET:g} in absolute value; got {max_abs_target:g}. Divide y by a constant."
        )
    return targets
