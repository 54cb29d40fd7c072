"""One thread's workspace, and the kernel that samples, weights, grows and prunes a batch of CART trees.

A small tree takes less time than a GIL hand-off between threads, so a batch runs without returning to Python.
"""

import math
from typing import NamedTuple

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import call_function_pointer, get_struct_address
from boscage.jit.simd import select_value
from boscage.jit.structs import Bools2D, Floats, Int32s, Ints, Struct
from boscage.numerics.fixed_point import NEG_GRADIENT
from boscage.numerics.rng import derive_seed
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.cart.bootstrap import BootstrapSampler, create_full_sampler, draw_row_counts
from boscage.training.cart.criteria import ENTROPY, POISSON, SplitCriterion
from boscage.training.cart.fast_gain import create_fast_gain_evaluator
from boscage.training.cart.feature_permutation import create_feature_permutation
from boscage.training.cart.grower import FLOAT_FIELD_COUNT, INT_FIELD_COUNT, CartGrower, grow_tree, search_node
from boscage.training.cart.histogram import create_feature_histogram
from boscage.training.cart.node_statistics import create_node_statistics
from boscage.training.cart.params import CartParams, TargetMatrix
from boscage.training.cart.pruning import compute_subtree_net_gains
from boscage.training.cart.sparse_index import SparseBinIndex
from boscage.training.cart.sparse_splitter import attach_candidate_ranker
from boscage.training.cart.splitter import NodeSplitter
from boscage.training.split_finder import LEFT_SUMS, create_split_search_state
from boscage.training.split_gain import SplitParams
from boscage.training.tree_buffer import SPLIT_FIELD_COUNT, BinnedTrees, create_tree_buffer

NO_ROWS = np.empty(0, np.int64)

_EMPTY_SAMPLER = create_full_sampler(0, 0)
_MIN_PACKED_WEIGHT = 2**12  # counts are packed into the weights only if the smallest keeps this much precision
_MAX_SCALE_EXPONENT = 1000  # keeps the fixed-point scale finite
_MAX_CATEGORY_SORTS = 8  # categories are sorted by the first classes that a node meets, which tend to be its largest
_MAX_DEPTH_FIRST_SLOTS = 64  # depth first, each pending node has at most half the rows of the one before


class BuildResult(NamedTuple):
    """A batch of trees."""

    trees: BinnedTrees
    leaf_samples: Floats  # by leaf: the target of one random row; empty for classification
    out_of_bag_mask: Bools2D  # by tree and calibration row: whether the tree's sample omits the row


class BuildTreesArgs(Struct):
    """The arguments, output and workspace of `_build_tree_batch`."""

    grower: CartGrower
    grow_task_address: int
    sampler: BootstrapSampler
    user_weights: Floats  # by row, or empty
    balances_each_sample: bool  # see `CartParams`
    min_leaf_weight_fraction: float
    ccp_alpha: float
    impurity_factor: float  # averages over the targets, and converts entropy from nats to bits
    calibration_rows: Ints
    out_of_bag_mask: Bools2D  # see `BuildResult`
    # Workspace:
    weights: Floats
    row_scratch: Floats
    class_totals: Floats


class TreeBuilder:
    """One thread's workspace for building trees. Setting `cancel_flag[0]` abandons the tree in progress."""

    def __init__(
        self,
        binned_matrix: BinnedMatrix,
        sparse_index: SparseBinIndex | None,
        targets: TargetMatrix,
        params: CartParams,
        cancel_flag: Ints,
    ) -> None:
        n_rows = binned_matrix.n_rows
        splitter = _create_splitter(binned_matrix, targets, params)
        if sparse_index is not None:
            self._candidate_ranker = attach_candidate_ranker(splitter, sparse_index, NEG_GRADIENT + targets.leaf_size)
        self.grower = _create_grower(splitter, targets.leaf_size, params, cancel_flag)
        self._max_leaves = min(self.grower.max_leaves or n_rows, 2 ** min(self.grower.max_depth, 62))
        self._args = BuildTreesArgs(
            grower=self.grower,
            grow_task_address=grow_tree.address,
            sampler=_EMPTY_SAMPLER,
            user_weights=np.empty(0),
            balances_each_sample=params.balances_each_sample,
            min_leaf_weight_fraction=params.min_leaf_weight_fraction,
            ccp_alpha=params.ccp_alpha,
            impurity_factor=1 / targets.n_targets / (math.log(2) if params.impurity == ENTROPY else 1),
            calibration_rows=NO_ROWS,
            out_of_bag_mask=np.empty((0, 0), bool),
            weights=np.empty(n_rows),
            row_scratch=np.empty(n_rows),
            class_totals=np.empty(targets.leaf_size),
        )

    def build_trees(
        self, sampler: BootstrapSampler, tree_indices: range, weights: Floats | None, calibration_rows: Ints = NO_ROWS
    ) -> BuildResult:
        """Build the trees `tree_indices`, and record which of `calibration_rows` are out of bag for each."""
        grower = self.grower
        tree_buffer = grower.tree_buffer
        tree_buffer.reserve(len(tree_indices), len(tree_indices) * self._max_leaves)
        if len(grower.statistics.values) and len(grower.leaf_samples) < len(tree_buffer.values):
            grower.leaf_samples = np.empty(len(tree_buffer.values))

        args = self._args
        args.sampler = sampler
        args.user_weights = np.empty(0) if weights is None else weights
        args.calibration_rows = calibration_rows
        args.out_of_bag_mask = np.empty((len(tree_indices), len(calibration_rows)), bool)
        _build_tree_batch(args, tree_indices.start, tree_indices.stop)
        leaf_samples = grower.leaf_samples[: tree_buffer.n_leaves].copy()  # before `extract_trees` resets `n_leaves`
        return BuildResult(tree_buffer.extract_trees(), leaf_samples, args.out_of_bag_mask)


def _create_splitter(binned_matrix: BinnedMatrix, targets: TargetMatrix, params: CartParams) -> NodeSplitter:
    channel_count = NEG_GRADIENT + targets.leaf_size
    bin_mapper = binned_matrix.bin_mapper
    split_params = SplitParams(
        min_leaf_rows=params.min_leaf_rows,
        monotone_constraints=params.monotone_constraints,
        has_monotone_constraints=bool(params.monotone_constraints.any()),
    )
    search = create_split_search_state(split_params, channel_count, bin_mapper)
    search.max_category_sorts = _MAX_CATEGORY_SORTS
    criterion = SplitCriterion(search=search, impurity=params.impurity, n_thresholds=params.n_thresholds)
    is_shift_invariant = len(targets.values) > 0 and params.impurity != POISSON
    statistics = create_node_statistics(binned_matrix.n_rows, targets, is_shift_invariant, params.uses_hard_voting)
    histogram = create_feature_histogram(binned_matrix.n_rows, channel_count)
    return NodeSplitter(
        binned_matrix=binned_matrix,
        statistics=statistics,
        criterion=criterion,
        histogram=histogram,
        evaluator=create_fast_gain_evaluator(histogram, statistics, criterion, channel_count),
        permutation=create_feature_permutation(
            bin_mapper.is_non_constant, params.features_per_tree, params.features_per_node
        ),
        category_penalty=params.category_penalty if bin_mapper.categorical.any() else 0.0,
        node_rows=np.empty(0, np.uint32),
        candidate_heap=np.empty(0, np.int64),
    )


def _create_grower(splitter: NodeSplitter, leaf_size: int, params: CartParams, cancel_flag: Ints) -> CartGrower:
    n_rows = splitter.binned_matrix.n_rows
    max_leaves = min(params.max_leaves or 0, n_rows)
    slot_count = max_leaves + _MAX_DEPTH_FIRST_SLOTS
    max_unpruned_splits = n_rows if params.ccp_alpha else 0
    return CartGrower(
        splitter=splitter,
        statistics=splitter.statistics,
        tree_buffer=create_tree_buffer(splitter.binned_matrix.bin_mapper, leaf_size),
        search_task_address=search_node.address,
        max_depth=min(params.max_depth or n_rows, n_rows),
        max_leaves=max_leaves,
        min_split_rows=max(params.min_split_rows, 2 * params.min_leaf_rows),
        min_impurity_decrease=params.min_impurity_decrease,
        max_search_rows=params.max_search_rows or n_rows,
        cancel_flag=cancel_flag,
        row_indices=np.empty(n_rows + 1, np.uint32),
        row_scratch=np.empty(n_rows + 8, np.uint32),
        pending_heap=np.empty(slot_count + 1, np.int64),
        free_slots=np.empty(slot_count + 1, np.int64),
        int_fields=np.empty((slot_count, INT_FIELD_COUNT), np.int64),
        float_fields=np.empty((slot_count, FLOAT_FIELD_COUNT)),
        splits=np.empty((slot_count, LEFT_SUMS + NEG_GRADIENT + leaf_size), np.int64),
        unpruned_splits=np.empty(SPLIT_FIELD_COUNT * max_unpruned_splits, np.int32),
        subtree_net_gains=np.empty(max_unpruned_splits),
        row_leaf_indices=np.empty(0, np.int32),
        leaf_samples=np.empty(0),
    )


@kernel
def _build_tree_batch(args: BuildTreesArgs, start: int, stop: int) -> None:
    """Append the trees with indices in `range(start, stop)` to the grower's buffer."""
    grower = args.grower
    buffer = grower.tree_buffer
    weights = args.weights
    for tree_index in range(start, stop):
        draw_row_counts(args.sampler, tree_index, weights, args.row_scratch)
        for index in range(len(args.calibration_rows)):
            args.out_of_bag_mask[tree_index - start, index] = weights[args.calibration_rows[index]] == 0
        for row in range(len(args.user_weights)):
            weights[row] *= args.user_weights[row]
        for target in range(len(grower.statistics.classes) if args.balances_each_sample else 0):
            _balance_class_weights(weights, grower.statistics.classes[target], args.class_totals)

        # To prune a tree, discard it and grow it again, stopping at each subtree without a positive net gain.
        saved_counts = buffer.n_trees, buffer.n_splits, buffer.n_leaves, buffer.n_bin_sets, buffer.n_values
        first_split = buffer.n_splits
        for is_pruning in range(2):
            grower.is_pruning = is_pruning > 0
            n_rows = _prepare_rows(args)
            seed = derive_seed(args.sampler.seed, tree_index)
            call_function_pointer(args.grow_task_address, get_struct_address(grower), n_rows, seed)
            n_splits = buffer.n_splits - first_split
            if is_pruning or not args.ccp_alpha or not n_splits or grower.cancel_flag[0]:
                break
            for word in range(SPLIT_FIELD_COUNT * n_splits):
                grower.unpruned_splits[word] = buffer.splits[SPLIT_FIELD_COUNT * first_split + word]
            gains = buffer.gains[first_split : buffer.n_splits]
            compute_subtree_net_gains(grower.unpruned_splits, gains, args.ccp_alpha, grower.subtree_net_gains)
            buffer.n_trees, buffer.n_splits, buffer.n_leaves, buffer.n_bin_sets, buffer.n_values = saved_counts


@inline
def _balance_class_weights(weights: Floats, classes: Int32s, class_totals: Floats) -> None:
    """Rescale `weights` in place, so that all present classes have equal weight and the total is unchanged."""
    total_weight = 0.0
    present_count = 0
    for class_index in range(len(class_totals)):
        class_totals[class_index] = 0.0
    for row in range(len(weights)):
        present_count += weights[row] > 0 and class_totals[classes[row]] == 0
        class_totals[classes[row]] += weights[row]
        total_weight += weights[row]
    for row in range(len(weights)):
        weights[row] = weights[row] * total_weight / present_count / class_totals[classes[row]] if weights[row] else 0.0


@inline
def _prepare_rows(args: BuildTreesArgs) -> int:
    """Write the rows of positive weight to `grower.row_indices`, and return their number.

    Also convert the weights to fixed point, at the largest scale at which their sum cannot overflow.
    """
    grower = args.grower
    weights = args.weights
    row_count = 0
    total_weight = 0.0
    min_weight = math.inf
    for row in range(len(weights)):
        weight = weights[row]
        grower.row_indices[row_count] = row
        row_count += weight > 0
        total_weight += weight
        min_weight = min(min_weight, select_value(weight > 0, weight, math.inf))

    count_bits = math.frexp(float(row_count))[1]
    total_bits = math.frexp(total_weight)[1]
    scale = math.ldexp(1.0, 62 - count_bits - total_bits)
    if min_weight * scale < _MIN_PACKED_WEIGHT and min_weight != 1:
        count_bits = 0
        scale = math.ldexp(1.0, min(61 - total_bits, _MAX_SCALE_EXPONENT))
    for row in range(len(weights)):
        grower.statistics.weights[row] = max(int(weights[row] * scale + 0.5), 1)
    grower.statistics.count_bits = count_bits
    grower.tree_buffer.weight_unit = 1 / scale
    grower.splitter.criterion.min_leaf_weight = math.ceil(args.min_leaf_weight_fraction * total_weight * scale)
    grower.impurity_unit = args.impurity_factor / (total_weight * scale)
    return row_count
