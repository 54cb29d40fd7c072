"""The `TrainingBackend` for the CPU."""

from collections.abc import Sequence

import numpy as np

from boscage.data.labels import LabelData
from boscage.data.table import Table
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.numerics.algorithms import find_root
from boscage.numerics.fixed_point import compute_exact_sum
from boscage.numerics.rng import derive_seed
from boscage.parallel.collective import allreduce_max, allreduce_min, get_global_row_indices, is_distributed
from boscage.parallel.thread_pool import ThreadPool, create_serial_pool
from boscage.training.gbdt.base_backend import BaseBackend, add_table_predictions
from boscage.training.gbdt.cpu.feature_groups import FeatureGroups
from boscage.training.gbdt.cpu.gradients import create_gradient_quantizer
from boscage.training.gbdt.cpu.leaf_renewal import LeafValueRenewer, create_leaf_value_renewer
from boscage.training.gbdt.cpu.parallel_trees import (
    create_thread_view,
    grow_trees_in_parallel,
    should_grow_in_parallel,
    sort_trees_by_output,
)
from boscage.training.gbdt.cpu.row_sampler import RowSampler
from boscage.training.gbdt.cpu.tree_finalizer import allreduce_leaf_weights, create_tree_finalizer, finalize_tree
from boscage.training.gbdt.cpu.tree_grower import TreeGrower, create_tree_grower
from boscage.training.gbdt.gradient_format import GradientScales
from boscage.training.gbdt.params import (
    ROW_SAMPLE_STREAM,
    BoosterParams,
    BoostingProblem,
    compute_min_hessian_ratio,
)
from boscage.training.tree_buffer import build_ensemble
from boscage.trees.model import TreeEnsemble

_NEGLIGIBLE_STEP = 1e-9  # relative to the range of y


class CpuBackend(BaseBackend):
    """Grows one tree per output and iteration. Backends that do not run concurrently may share `groups` and `pool`."""

    def __init__(
        self,
        groups: FeatureGroups,
        pool: ThreadPool,
        problem: BoostingProblem,
        labels: LabelData,
        scores: Floats2D,
        params: BoosterParams,
    ) -> None:
        super().__init__(groups.bins.bin_mapper, problem, labels, params)
        objective = problem.objective
        self._pool = pool
        self._scores = scores
        self._quantizer = create_gradient_quantizer(
            objective, labels, scores, self._format.count_bits, compute_min_hessian_ratio(params, objective), pool
        )
        self._row_sampler = self._create_row_sampler()

        renews_leaves = objective.get_leaf_renewal(0) is not None
        runs_without_python = not (problem.has_vector_leaves or params.line_search or renews_leaves)
        if runs_without_python and should_grow_in_parallel(groups, objective.n_outputs, pool.thread_count):
            self._growers = [
                self._create_grower(create_thread_view(groups, thread), create_serial_pool())
                for thread in range(pool.thread_count)
            ]
        else:
            self._growers = [self._create_grower(groups, pool)]
        self._finalizer = create_tree_finalizer(
            self._growers, self._buffer, params.path_smoothing, params.learning_rate
        )
        self._renewer = None
        if renews_leaves:
            self._renewer = create_leaf_value_renewer(self._growers[0].partition, self._split_params, labels)

    def begin_iteration(self, seed: int, max_leaves: int) -> None:
        for grower in self._growers:
            grower.seed = seed
            grower.driver.max_leaves = max_leaves
        if self._row_sampler:
            self._row_sampler.draw_sample(derive_seed(seed, ROW_SAMPLE_STREAM), self._pool)

    def compute_gradients(self) -> None:
        objective = self._problem.objective
        if objective.gradient_kernel is None:
            args = self._quantizer.kernel_args
            derivatives = objective.compute_checked_gradients(self._labels, self._scores[:, : self._labels.n_rows])
            args.precomputed_gradients, args.precomputed_hessians = derivatives
        self._scales = self._quantizer.quantize_gradients(self._format)

    def add_trees(self) -> None:
        self._prepare_split_search(self._scales)
        if len(self._growers) > 1:
            grow_trees_in_parallel(self._finalizer, len(self._scores), self._pool)
        else:
            self._add_trees_sequentially(self._renewer)

    def add_trees_with_line_search(self) -> bool:
        self._prepare_split_search(self._scales)
        partition = self._growers[0].partition
        directions = np.zeros_like(self._scores)  # the unshrunk leaf values of the new trees
        partition.scores, self._finalizer.shrinkage = directions, 1.0
        self._add_trees_sequentially(renewer=None)
        partition.scores, self._finalizer.shrinkage = self._scores, self._params.learning_rate

        buffer = self._buffer
        trees = np.arange(buffer.n_trees - len(directions), buffer.n_trees)
        leaf_offsets = [*(buffer.split_starts[trees] + trees), buffer.n_leaves]
        is_stalled = False
        for output, direction in enumerate(directions):
            step_size = self._take_best_step(output, direction)
            buffer.values[leaf_offsets[output] : leaf_offsets[output + 1]] *= step_size
            if self._renewer:
                y_range = allreduce_max(self._labels.y.max()) - allreduce_min(self._labels.y.min())
                is_stalled |= bool(step_size * allreduce_max(np.abs(direction).max()) <= _NEGLIGIBLE_STEP * y_range)
        return is_stalled

    def get_scores(self, rows: Ints) -> Floats2D:
        return self._scores.take(rows, axis=1)

    def replay_trees(self, trees: TreeEnsemble, tables: Sequence[Table]) -> None:
        add_table_predictions(trees, tables, self._scores, self._pool.thread_count)

    def extract_trees(self) -> TreeEnsemble:
        trees = self._buffer.extract_trees()
        if len(self._growers) > 1:
            trees = sort_trees_by_output(trees, len(self._scores), self._mapper.categorical)
        return build_ensemble(self._mapper, [trees], len(self._scores))

    def _create_row_sampler(self) -> RowSampler | None:
        """Exclude unlabelled and zero-weight rows from the quantiser's sample. Return a sampler if `subsample < 1`."""
        labels = self._labels
        is_training_row = np.zeros(self._scores.shape[1], bool)
        is_training_row[: labels.n_rows] = True if labels.weights is None else labels.weights > 0
        if self._params.subsample < 1 or not is_training_row.all():
            self._quantizer.is_sampled = is_training_row.copy()
        if self._params.subsample == 1:
            return None
        return RowSampler(
            is_training_row=is_training_row,
            global_row_indices=get_global_row_indices(len(is_training_row)),
            fraction=self._params.subsample,
            is_sampled=self._quantizer.is_sampled,
        )

    def _create_grower(self, groups: FeatureGroups, pool: ThreadPool) -> TreeGrower:
        driver = self._create_driver(has_costly_batches=is_distributed())
        grower = create_tree_grower(driver, groups, self._create_column_sampler(), pool)
        grower.root_sums = self._quantizer.sums
        grower.batch.builder.gradient_pairs = self._quantizer.gradient_pairs
        grower.batch.builder.count_bits = self._format.count_bits
        grower.partition.is_sampled = self._quantizer.is_sampled
        grower.partition.weights = self._fixed_weights
        grower.partition.scores = self._scores
        return grower

    def _get_gradient_pairs(self, rows: Ints) -> Ints:
        pairs = self._growers[0].batch.builder.gradient_pairs
        return pairs.reshape(len(pairs), -1, 2).take(rows, axis=1)

    def _prepare_split_search(self, scales: GradientScales) -> None:
        """Adapt the penalties to the growers' gradient pairs, which have `scales`."""
        self._rescale_penalties(scales)
        self._finalizer.value_unit = scales.value_unit
        if (gain_costs := self._estimate_category_gain_costs()) is not None:
            for grower in self._growers:
                grower.category_gain_costs = gain_costs

    def _add_trees_sequentially(self, renewer: LeafValueRenewer | None) -> None:
        """Grow and finalise one tree for each output, each on all threads."""
        self._finalizer.has_leaf_values = renewer is not None
        for output in range(len(self._scores)):
            self._grow_tree(output)
            if renewer and (renewal := self._problem.objective.get_leaf_renewal(output)):
                renewer.renew_leaf_values(self._scores[output], renewal, self._pool)
            self._pool.run(finalize_tree, self._finalizer, 1)

    def _grow_tree(self, output: int) -> None:
        grower = self._growers[0]
        grower.grow_tree(output)
        self._buffer.reserve(1, grower.driver.nodes.committed_count)
        if len(grower.partition.weights) and is_distributed():
            allreduce_leaf_weights(grower)

    def _take_best_step(self, output: int, direction: Floats) -> float:
        """Move the scores of `output` along `direction` by the learning rate times the loss-minimising step size."""
        initial_scores = self._scores[output].copy()

        def compute_slope(step_size: float) -> float:
            self._scores[output] = initial_scores + step_size * direction
            self.compute_gradients()
            neg_gradients = self._quantizer.gradient_pairs[output, 1::2] / self._scales.gradient
            return -compute_exact_sum(neg_gradients * direction[: self._labels.n_rows])

        step_size = self._params.learning_rate * max(find_root(compute_slope), 0.0)
        self._scores[output] = initial_scores + step_size * direction
        return step_size
