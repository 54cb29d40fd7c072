"""Find the best split of one CART node.

The *candidates* are the first `features_per_node` features of the node's permutation, and further ones only until one
is not constant in the node. On a sparse table, `sparse_splitter` first bounds the gain of each, and they are tried in
descending order of bound until no other can win. The split is the same either way.
"""

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import call_function_pointer
from boscage.jit.structs import Indices, Ints, Struct
from boscage.numerics.algorithms import pop_heap
from boscage.numerics.fixed_point import HESSIAN, NEG_GRADIENT
from boscage.training.binned_matrix import BinnedMatrix, gather_bins
from boscage.training.cart.criteria import SQUARED_ERROR, SplitCriterion, find_best_cart_threshold
from boscage.training.cart.fast_gain import FastGainEvaluator, build_best_histogram, evaluate_feature, reset_evaluator
from boscage.training.cart.feature_permutation import (
    FeaturePermutation,
    draw_feature,
    get_drawn_feature,
    reset_node_draws,
)
from boscage.training.cart.histogram import FeatureHistogram, build_histogram
from boscage.training.cart.node_statistics import (
    NodeStatistics,
    compute_noise_gain,
    get_target_origin,
    quantize_node_targets,
)
from boscage.training.split_finder import FEATURE, GAIN_KEY, LEFT_SUMS, NO_FEATURE, reset_split, update_best_split
from boscage.training.split_gain import TIE_BREAK_MASK
from boscage.training.threshold_scan import CHANNEL_STRIDE


class NodeSplitter(Struct):
    """One thread's workspace for finding a node's split."""

    binned_matrix: BinnedMatrix
    statistics: NodeStatistics
    criterion: SplitCriterion
    histogram: FeatureHistogram
    evaluator: FastGainEvaluator
    permutation: FeaturePermutation
    category_penalty: float
    # `sparse_splitter.rank_candidates` is called by address, so that it is never compiled for a dense table.
    ranking_task_address: int = 0
    ranker_address: int = 0
    node_rows: Indices  # its input
    candidate_heap: Ints  # its output: the highest gain key that each candidate's split could have


@inline
def find_split(
    splitter: NodeSplitter, split: Ints, rows: Indices, seed: int, lower_bound: float, upper_bound: float
) -> None:
    """Write the best split of `rows` to `split`, or `NO_FEATURE` as its feature if there is none.

    Call after `gather_node_targets`. The bounds constrain the values of the node and its children.
    """
    _prepare_node(splitter, rows, seed, lower_bound, upper_bound)
    reset_split(split, -1.0)
    statistics = splitter.statistics
    criterion = splitter.criterion
    histogram = splitter.histogram
    evaluator = splitter.evaluator
    search = criterion.search
    bin_mapper = splitter.binned_matrix.bin_mapper
    permutation = splitter.permutation
    tried_count = 0
    found_non_constant = False
    is_optimal = False  # whether no further candidate can do better
    while True:
        feature = draw_index = NO_FEATURE
        if splitter.ranking_task_address:
            heap = splitter.candidate_heap  # its size, then its largest key
            if evaluator.best_gain < 0 and heap[0] > 0 and heap[1] > split[GAIN_KEY]:
                draw_index = TIE_BREAK_MASK - (pop_heap(heap) & TIE_BREAK_MASK)
                feature = get_drawn_feature(permutation, draw_index)
        else:
            max_tried = permutation.features_per_node if found_non_constant else permutation.features_per_tree
            if tried_count < max_tried and not is_optimal:
                feature = draw_feature(permutation)
                draw_index = permutation.draw_index
                tried_count += 1

        if feature != NO_FEATURE:
            missing_bin = bin_mapper.bin_counts[feature] - 1
            criterion.seed = derive_feature_seed(seed, feature)
            gather_bins(splitter.binned_matrix, feature, rows, histogram.row_bins)
            is_numeric = not bin_mapper.categorical[feature]
            is_evaluated = is_numeric and evaluate_feature(evaluator, feature, draw_index, missing_bin)
            has_histogram = not is_evaluated and build_histogram(histogram, statistics, search, len(rows), missing_bin)
            found_non_constant |= is_evaluated or has_histogram
            is_optimal = is_evaluated and len(rows) == 2
        elif evaluator.best_gain >= 0:  # the evaluator's best feature still needs the general search
            feature = evaluator.best_feature
            draw_index = evaluator.best_draw_index
            evaluator.best_gain = -1.0
            build_best_histogram(evaluator, search, bin_mapper.bin_counts[feature] - 1)
            has_histogram = True
        else:
            return

        if has_histogram:
            update_best_split(
                split,
                search,
                bin_mapper,
                feature,
                histogram.prefix_sums,
                draw_index,
                find_best_cart_threshold,
                criterion,
            )
            is_optimal |= split[FEATURE] != NO_FEATURE and (len(rows) == 2 or _is_perfect_split(splitter, split))


@inline
def derive_feature_seed(node_seed: int, feature: int) -> int:
    return node_seed + feature + 1


@inline
def _prepare_node(splitter: NodeSplitter, rows: Indices, seed: int, lower_bound: float, upper_bound: float) -> None:
    """Quantise the node's targets, convert the bounds to their scale, and start the sequence of candidates."""
    statistics = splitter.statistics
    criterion = splitter.criterion
    search = criterion.search
    search.channel_count = quantize_node_targets(statistics)
    criterion.has_implicit_class = len(statistics.classes) > 0 and search.channel_count == NEG_GRADIENT + 1
    origin = get_target_origin(statistics, 0)
    search.lower_bound = (lower_bound - origin) * statistics.target_scale
    search.upper_bound = (upper_bound - origin) * statistics.target_scale
    if splitter.category_penalty:
        noise_gain = compute_noise_gain(statistics, criterion.impurity == SQUARED_ERROR)
        search.category_gain_cost = splitter.category_penalty * noise_gain
    reset_evaluator(splitter.evaluator)
    reset_node_draws(splitter.permutation, seed)
    if splitter.ranking_task_address:
        for index in range(len(rows)):
            splitter.node_rows[index] = rows[index]
        call_function_pointer(splitter.ranking_task_address, splitter.ranker_address, len(rows), seed)


@inline
def _is_perfect_split(splitter: NodeSplitter, split: Ints) -> bool:
    """Return whether the node has two classes and `split` separates them, so that no other split can do better."""
    last_entry = splitter.criterion.search.entry_count - 1
    class_total = splitter.histogram.prefix_sums[NEG_GRADIENT * CHANNEL_STRIDE + last_entry]  # of the explicit class
    left_weight = split[LEFT_SUMS + HESSIAN]
    left_class_total = split[LEFT_SUMS + NEG_GRADIENT]
    is_left_explicit = (left_class_total == class_total) & (left_weight == class_total)
    is_left_implicit = (left_class_total == 0) & (left_weight == splitter.statistics.total_weight - class_total)
    return splitter.criterion.has_implicit_class and (is_left_explicit | is_left_implicit)
