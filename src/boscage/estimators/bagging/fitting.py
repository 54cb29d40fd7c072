"""Fit each member of a bagging ensemble on its sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import IndexArray, select_subset
from boscage.data.schema import EncodedTable
from boscage.data.targets import encode_groups, validate_sample_weight
from boscage.estimators.bagging.sampling import BaggingColumnSampler, BaggingRowSampler, draw_member_seed
from boscage.estimators.meta.base import can_share_bins
from boscage.estimators.meta.executor import run_fit_jobs, set_n_jobs
from boscage.estimators.meta.members import (
    ConstantClassifier,
    annotate_member_errors,
    clone_with_seed,
    find_parameters,
    fit_member,
    get_weight_keywords,
    index_fit_parameter,
    uses_group_splits,
)
from boscage.estimators.validation import parse_monotonic_constraints
from boscage.jit.structs import Floats, Int32s, Ints
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.training.cart.bootstrap import create_full_sampler
from boscage.training.cart.forest_builder import ForestBuilder


@dataclass(frozen=True)
class BaggingData:
    """The validated arguments of a bagging ensemble's `fit`."""

    X: Any
    targets: NDArray[Any]
    weights: Floats | None
    groups: Int32s | None
    params: dict[str, Any]  # additional keyword arguments of each member's `fit`

    @classmethod
    def from_arguments(
        cls, X: Any, targets: NDArray[Any], sample_weight: Any, groups: Any, params: dict[str, Any]
    ) -> Self:
        group_codes = None if groups is None else encode_groups(groups, len(targets))
        return cls(X, targets, validate_sample_weight(sample_weight, len(targets)), group_codes, params)


@dataclass(frozen=True)
class BaggingMemberFitter:
    """Fits clones of `base_estimator` on the samples of `data` that the two samplers draw from `seed`."""

    base_estimator: Any
    data: BaggingData
    seed: int
    row_sampler: BaggingRowSampler
    draw_weights: Floats | None  # by row; they multiply the draw counts
    column_sampler: BaggingColumnSampler
    is_classifier: bool
    is_pairwise: bool  # whether X is a precomputed kernel or distance matrix

    def fit_members(self, member_indices: range, n_jobs: int | None) -> Iterator[tuple[Any, Ints]]:
        """Yield each fitted member and its column indices, in order.

        Boscage decision trees that use all columns are grown from one shared binned matrix.
        """
        estimator = self.base_estimator
        X = self.data.X
        has_class_weight = getattr(estimator, "class_weight", None) is not None  # depends on the member's sample
        is_shareable = self.column_sampler.uses_all_columns and can_share_bins(estimator, X)
        if has_class_weight or self.data.params or not is_shareable:
            return run_fit_jobs(self._fit_clone, member_indices, estimator, n_jobs)
        with annotate_member_errors(estimator, member_indices.start, "fit"):
            prototype = estimator._copy_with(n_jobs=resolve_thread_count(n_jobs))
            builder, _, attributes = prototype._prepare_fit(X.schema, X.table, self.data.targets, self.data.weights)
        if builder.is_small_workload(len(member_indices)):
            n_jobs = 1
        return run_fit_jobs(partial(self._grow_tree, builder, attributes), member_indices, estimator, n_jobs)

    def _grow_tree(
        self, builder: ForestBuilder, fitted_attributes: dict[str, Any], member_index: int, core_count: int
    ) -> tuple[Any, Ints]:
        """Grow one member on the shared binned matrix, with its sample expressed as row weights."""
        n_rows = builder.binned_matrix.n_rows
        member_seed = draw_member_seed(self.seed, member_index)
        counts = np.bincount(self.row_sampler.draw_rows(self.seed, member_index), minlength=n_rows).astype(np.float64)
        weights = counts if self.draw_weights is None else counts * self.draw_weights
        build_result = builder.build_trees_serially(create_full_sampler(member_seed, n_rows), range(1), weights)
        trees = builder.build_ensemble([build_result.trees])
        member = self.base_estimator._copy_with(**fitted_attributes, trees_=trees, random_state=member_seed, n_jobs=1)
        return member, self.column_sampler.draw_columns(self.seed, member_index)

    def _fit_clone(self, member_index: int, core_count: int) -> tuple[Any, Ints]:
        """Fit one member on a copy of its rows and columns."""
        data = self.data
        rows, weights = self._deduplicate_rows(self.row_sampler.draw_rows(self.seed, member_index))
        # A precomputed kernel matrix has one column for each training row.
        columns = rows if self.is_pairwise else self.column_sampler.draw_columns(self.seed, member_index)
        member = clone_with_seed(self.base_estimator, draw_member_seed(self.seed, member_index))
        if isinstance(data.X, EncodedTable) and getattr(member, "monotonic_cst", None) is not None:
            member.monotonic_cst = parse_monotonic_constraints(member.monotonic_cst, data.X.schema)[columns]
        params = {name: index_fit_parameter(value, rows, len(data.targets)) for name, value in data.params.items()}
        if data.groups is not None and uses_group_splits(member):
            params["groups"] = data.groups[rows]
        X_sample = select_subset(data.X, rows, drop_identity_selection(columns, self.column_sampler.n_columns))
        y_sample = data.targets[rows]
        set_n_jobs(member, core_count)
        try:
            fit_member(member, member_index, X_sample, y_sample, weights, **params)
        except ValueError:
            if self.is_classifier and not np.ptp(y_sample) and np.ptp(data.targets):  # only the sample has one class
                return ConstantClassifier(y_sample[0]), columns
            raise
        if core_count > 1:
            set_n_jobs(member, 1)  # prediction is parallelized over members
        return member, columns

    def _deduplicate_rows(self, sampled_rows: Ints) -> tuple[Ints, Floats | None]:
        """Return a member's training rows and weights, with repetitions in the sorted `sampled_rows` turned to weights.

        Duplicates would leak across a member's internal validation split. They are therefore kept only for a member
        that accepts no weights and has no such split.
        """
        if not self._accepts_weights and not self._has_validation_split:
            return sampled_rows, None
        first_indices = np.flatnonzero(np.diff(sampled_rows, prepend=-1))
        rows = sampled_rows[first_indices]
        weights = self.draw_weights
        if not self._accepts_weights or (weights is None and not self.row_sampler.with_replacement):
            return rows, None
        counts = np.diff(first_indices, append=len(sampled_rows))
        return rows, counts * (1.0 if weights is None else weights[rows])

    @cached_property
    def _accepts_weights(self) -> bool:
        return bool(get_weight_keywords(self.base_estimator))

    @cached_property
    def _has_validation_split(self) -> bool:
        stops_early = any(find_parameters(self.base_estimator, "early_stopping").values())
        return stops_early or bool(find_parameters(self.base_estimator, "cv"))


def drop_identity_selection(columns: IndexArray, n_columns: int) -> IndexArray | None:
    """Return None if `columns` selects all `n_columns` columns in order, and otherwise `columns`."""
    return None if np.array_equal(columns, np.arange(n_columns)) else columns
