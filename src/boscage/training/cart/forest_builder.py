"""Build many CART trees on one binned matrix: select the dense or sparse layout, and schedule the trees on threads."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from boscage.jit.structs import Floats, Ints
from boscage.parallel.parallel_for import map_in_parallel
from boscage.parallel.worker_context import current_worker_context
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.cart.bootstrap import BootstrapSampler
from boscage.training.cart.params import CartParams, TargetMatrix
from boscage.training.cart.sparse_index import CODE_BITS, SparseBinIndex, build_sparse_index
from boscage.training.cart.tree_builder import NO_ROWS, BuildResult, TreeBuilder
from boscage.training.tree_buffer import BinnedTrees, build_ensemble
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import ceil_divide

_MIN_ELEMENTS_FOR_SPARSE_INDEX = 2**16  # a smaller table does not justify compiling the sparse splitter
# The density below which the sparse splitter is faster, if a node tries very few features and if it tries all.
_MAX_SPARSE_DENSITIES = 0.02, 0.1

_ROWS_PER_CALL = 2**16  # summed over the trees that a thread builds without returning to Python
# Work is measured as rows * features per node * trees.
_MIN_WORK_FOR_THREADS = 2**16
_MIN_WORK_FOR_INTERRUPTS = 2**21  # less work ends too soon for Ctrl-C to matter


class ForestBuilder:
    """Builds trees for fixed data and parameters. It is thread-safe, and can be pickled to another process."""

    def __init__(self, binned_matrix: BinnedMatrix, targets: TargetMatrix, params: CartParams) -> None:
        feature_fraction = params.features_per_node / len(binned_matrix.dense_column_indices)
        self.binned_matrix, self._sparse_index = _select_layout(binned_matrix, feature_fraction)
        self.targets = targets
        self.params = params
        self._cancel_flag = np.zeros(1, np.int64)
        self._idle_builders: list[TreeBuilder] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_builders": []}  # a `TreeBuilder` holds addresses that are valid in one process

    def create_tree_builder(self) -> TreeBuilder:
        return TreeBuilder(self.binned_matrix, self._sparse_index, self.targets, self.params, self._cancel_flag)

    def build_trees_serially(
        self, sampler: BootstrapSampler, tree_indices: range, weights: Floats | None, calibration_rows: Ints = NO_ROWS
    ) -> BuildResult:
        """Build the trees on the calling thread, reusing an idle workspace if there is one."""
        try:
            builder = self._idle_builders.pop()
        except IndexError:
            builder = self.create_tree_builder()
        result = builder.build_trees(sampler, tree_indices, weights, calibration_rows)
        self._idle_builders.append(builder)
        return result

    def build_trees(
        self,
        sampler: BootstrapSampler,
        tree_indices: range,
        weights: Floats | None,
        thread_count: int,
        calibration_rows: Ints = NO_ROWS,
    ) -> Iterator[BuildResult]:
        """Yield the trees in order, in batches that are built on threads, or on the workers of a cluster."""
        build_batch = partial(self.build_trees_serially, sampler, weights=weights, calibration_rows=calibration_rows)
        worker_context = current_worker_context.get()
        n_trees = len(tree_indices)
        if self.is_small_workload(n_trees):
            thread_count = 1
        elif worker_context:
            thread_count = worker_context.count_threads()

        batches_per_thread = ceil_divide(n_trees * self.binned_matrix.n_rows, thread_count * _ROWS_PER_CALL)
        batch_count = min(thread_count * batches_per_thread, n_trees)
        batches = [
            tree_indices[n_trees * index // batch_count : n_trees * (index + 1) // batch_count]
            for index in range(batch_count)
        ]
        is_short = batch_count <= thread_count and self._estimate_work(n_trees) < _MIN_WORK_FOR_INTERRUPTS
        if batch_count == 1 and is_short:
            yield build_batch(tree_indices)
        elif batch_count > 1 and worker_context:
            yield from worker_context.map_on_workers(build_batch, batches)
        else:
            yield from self._build_on_threads(build_batch, batches, min(thread_count, batch_count), is_short)
        self._idle_builders.clear()

    def _build_on_threads(
        self, build_batch: Callable[[range], BuildResult], batches: list[range], thread_count: int, is_short: bool
    ) -> Iterator[BuildResult]:
        """Yield the results of `batches` in order. Unless `is_short`, the caller only waits, to handle Ctrl-C."""
        # Allocate the workspaces here, since threads that did so concurrently would contend for the GIL.
        self._idle_builders = [self.create_tree_builder() for _ in range(thread_count)]
        cancel = partial(self._cancel_flag.fill, 1)
        try:
            yield from map_in_parallel(
                build_batch, batches, thread_count, caller_participates=is_short, cancel_running=cancel
            )
        finally:
            self._cancel_flag[0] = 0

    def build_ensemble(self, batches: Sequence[BinnedTrees]) -> TreeEnsemble:
        return build_ensemble(self.binned_matrix.bin_mapper, batches, self.targets.leaf_size)

    def is_small_workload(self, n_trees: int) -> bool:
        """Return whether `n_trees` trees are too little work to distribute among threads."""
        return self._estimate_work(n_trees) < _MIN_WORK_FOR_THREADS

    def _estimate_work(self, n_trees: int) -> int:
        return self.binned_matrix.n_rows * self.params.features_per_node * n_trees


def _select_layout(matrix: BinnedMatrix, feature_fraction: float) -> tuple[BinnedMatrix, SparseBinIndex | None]:
    """Return `matrix` with a sparse index, or with all features dense, whichever is faster. The trees are the same.

    `feature_fraction` is the fraction of the features that a node tries.
    """
    if not matrix.is_sparse.any():
        return matrix, None
    is_non_constant = matrix.bin_mapper.is_non_constant
    element_count = matrix.n_rows * np.count_nonzero(is_non_constant)
    dense_feature_count = np.count_nonzero(is_non_constant & ~matrix.is_sparse)
    estimated_entry_count = len(matrix.entry_rows) + dense_feature_count * matrix.n_rows / 2
    max_density = np.interp(feature_fraction, [0, 1], _MAX_SPARSE_DENSITIES)
    if element_count < _MIN_ELEMENTS_FOR_SPARSE_INDEX or estimated_entry_count > element_count * max_density:
        return _add_dense_columns(matrix), None
    entry_bits = len(is_non_constant).bit_length() + CODE_BITS + matrix.n_rows.bit_length()
    fits_index = estimated_entry_count < 2**31 and entry_bits < 64
    return matrix, build_sparse_index(matrix) if fits_index else None


def _add_dense_columns(matrix: BinnedMatrix) -> BinnedMatrix:
    """Return `matrix`, or a shallow copy of it, in which every sparse feature also has a dense column."""
    added_features = np.flatnonzero(matrix.is_sparse & (matrix.dense_column_indices < 0))
    if not len(added_features):
        return matrix
    existing_count = len(matrix.dense_columns)
    column_indices = matrix.dense_column_indices.copy()
    column_indices[added_features] = existing_count + np.arange(len(added_features))
    columns = np.empty((existing_count + len(added_features), matrix.n_rows), np.uint8)
    columns[:existing_count] = matrix.dense_columns
    columns[existing_count:] = matrix.default_bins[added_features, None]
    columns[column_indices.repeat(np.diff(matrix.entry_offsets)), matrix.entry_rows] = matrix.entry_bins

    dense_matrix = copy.copy(matrix)
    dense_matrix.dense_column_indices = column_indices
    dense_matrix.dense_columns = columns
    return dense_matrix
