"""Exact path-dependent SHAP values, computed in one depth-first pass over each tree for a block of rows.

column           A column of the user's table, which is the unit of attribution. A split on a known column follows the
                 row, and any other split averages its children by weight.
right fraction   The fraction of a split's weight that goes right.
point            A quadrature point `t`: the probability with which each column is known, independently of the others.
cover            The product of the weight fractions of the branches taken at the ancestors that test the same column.
on path          A row is on the path if it took the path's branch at all of those ancestors.
pass             One depth-first traversal of one tree, for one output and a few points.

A Shapley value is the integral, over t from 0 to 1, of the effect of knowing the column (Owen, 1972). For a path with
d distinct columns, that is a polynomial of degree d - 1, so a Gauss-Legendre rule with d / 2 points is exact.

Given that a split is reached, the column of a row on the path is known with probability t / f, where
f = t + (1 - t) cover. With residual = goes_right - right_fraction for such a row, and 0 for any other,

    P(right)       =  right_fraction + residual t / f
    contribution   =  P(reaching the split) (right mean - left mean) residual cover / f^2

Probabilities are propagated down and means up. Both are only averaged, and f is at least t, so neither depth nor nodes
with zero weight reduce the precision. Each row has a separate SIMD lane, so its result does not depend on its block.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.table import read_column
from boscage.jit.decorators import inline, kernel, task
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import broadcast_scalar, load_vector, pack_mask_bits, select_value, store_vector
from boscage.jit.structs import Floats, Ints, Ints2D, Struct, create_array_type
from boscage.trees.kernel_view import SPLIT_FEATURE, SPLIT_LEFT, SPLIT_RIGHT, SPLIT_SIZE, SPLIT_TEST, TreeArrays

LANES = 8  # A block has a multiple of this many rows, and at most 64.
MAX_POINTS_PER_PASS = 16  # This makes a thread's memory linear in the depth, instead of quadratic.
_LANE_BITS = 1 << np.arange(LANES)
# `ShapWorkspace.means` starts with one vector for a left leaf and one for a right leaf.
_LEFT_LEAF_OFFSET = 0
_RIGHT_LEAF_OFFSET = LANES
_ROOT_MEAN_OFFSET = 2 * LANES

TREE_PASS_DTYPE = np.dtype([(name, np.int32) for name in ("output", "tree", "first_point", "point_count")])
# The state of one split on the current path. A set of rows is stored as the bits of an integer.
STACK_FRAME_DTYPE = np.dtype(
    [
        ("split", np.int64),
        ("next_child", np.int64),  # 0 before the left child, 1 before the right child, and 2 after both.
        ("mean_offset", np.int64),  # The index in `ShapWorkspace.means` that receives the split's mean.
        ("column", np.int64),
        ("on_path_rows", np.int64),
        ("left_rows", np.int64),
        ("right_fraction", np.float64),
        ("cover", np.float64),
    ]
)


class ShapTreeStatistics(Struct):
    """The row-independent data of an ensemble. Only the features and columns that a split tests are indexed."""

    trees: TreeArrays
    used_feature_indices: Ints  # The index of each feature among the used features.
    column_indices: Ints  # The index of each used feature's column among the used columns.

    # `compute_tree_statistics` writes these fields. The arrays are indexed by split.
    right_fractions: Floats
    nonzero_outputs: Ints  # Bit `i % 64` is set if value `i` of any leaf below the split is not 0.
    max_depth: int


class ShapWorkspace(Struct):
    """One thread's scratch memory."""

    stack: Annotated[NDArray[np.void], create_array_type(STACK_FRAME_DTYPE)]
    covers: Floats  # Indexed by column.
    on_path_rows: Ints  # Indexed by column.
    known_probabilities: Floats  # t / f, indexed by depth and point.
    cover_weights: Floats  # cover / f^2, indexed by depth and point.
    values: Floats  # Indexed by used feature and row.
    contributions: Floats  # Indexed by column and row.
    branch_residuals: Floats  # Indexed by depth and row.
    path_probabilities: Floats  # P(reaching the split), indexed by depth, vector of rows and point.
    means: Floats  # Two vectors for leaves, followed by the layout of `path_probabilities`.


class ShapKernelArgs(Struct):
    """The arguments of `compute_block_shap`: one batch of passes, for the rows from `start_row` on."""

    statistics: ShapTreeStatistics
    points: Floats
    point_weights: Floats
    passes: Annotated[NDArray[np.void], create_array_type(TREE_PASS_DTYPE)]
    layout: Ints2D  # Indexed by used feature.
    start_row: int
    block_rows: int
    out_columns: Ints  # Each column's index on axis 1 of `out`.
    out_targets: Ints  # Each output's index on axis 2 of `out`, or -1 to skip the output.
    scale: float
    out: Annotated[NDArray[np.float64], create_array_type(np.float64, 3)]
    workspaces: list[ShapWorkspace]


@kernel
def compute_tree_statistics(
    statistics: ShapTreeStatistics,
    leaf_weights: Floats,
    split_weights: Floats,
    stack: Ints,
    column_use_counts: Ints,
    max_path_columns: Ints,
    expected_values: Floats,
) -> None:
    """Fill `statistics`, `max_path_columns` and `expected_values`.

    `max_path_columns` receives each tree's largest number of distinct columns on a path. `split_weights`, `stack` and
    `column_use_counts` are scratch memory.
    """
    trees = statistics.trees
    leaf_size = trees.values.shape[1]
    for tree in range(len(trees.first_outputs)):
        root = trees.split_starts[tree]
        split_count = trees.split_starts[tree + 1] - root
        # The stack holds `node` before that node's children have been visited, and `~node` afterward.
        stack[0] = 0
        stack_size = min(split_count, 1)
        depth = 0
        path_column_count = 0
        while stack_size:
            stack_size -= 1
            is_first_visit = stack[stack_size] >= 0
            node = max(stack[stack_size], ~stack[stack_size])
            split = root + node
            feature = trees.splits[SPLIT_SIZE * split + SPLIT_FEATURE]
            column = statistics.column_indices[statistics.used_feature_indices[feature]]
            if is_first_visit:
                path_column_count += column_use_counts[column] == 0
                column_use_counts[column] += 1
                depth += 1
                max_path_columns[tree] = max(max_path_columns[tree], path_column_count)
                statistics.max_depth = max(statistics.max_depth, depth)
                stack[stack_size] = ~node
                stack_size += 1
                for side in range(2):
                    stack[stack_size] = trees.splits[SPLIT_SIZE * split + SPLIT_LEFT + side]
                    stack_size += stack[stack_size] >= 0
                continue
            column_use_counts[column] -= 1
            path_column_count -= column_use_counts[column] == 0
            depth -= 1
            total_weight = 0.0
            child_weight = 0.0
            for side in range(2):
                child = trees.splits[SPLIT_SIZE * split + SPLIT_LEFT + side]
                if child >= 0:
                    child_weight = split_weights[child]
                    statistics.nonzero_outputs[split] |= statistics.nonzero_outputs[root + child]
                else:
                    leaf = root + tree + ~child
                    child_weight = leaf_weights[leaf]
                    for index in range(leaf_size):
                        statistics.nonzero_outputs[split] |= (_get_leaf_value(trees, leaf, index) != 0) << (index & 63)
                total_weight += child_weight
            split_weights[node] = total_weight
            statistics.right_fractions[split] = child_weight / total_weight if total_weight else 0.5

        # From here on, `split_weights` holds the probability of reaching each split.
        split_weights[0] = 1
        for edge in range(max(2 * split_count, 1)):
            child, probability = ~0, 1.0  # The only leaf of a tree without splits.
            if split_count:
                parent, side = edge // 2, edge % 2
                right_fraction = statistics.right_fractions[root + parent]
                child = trees.splits[SPLIT_SIZE * (root + parent) + SPLIT_LEFT + side]
                probability = split_weights[parent] * (right_fraction if side else 1 - right_fraction)
            if child >= 0:
                split_weights[child] = probability
            for index in range(leaf_size if child < 0 else 0):
                leaf_value = _get_leaf_value(trees, root + tree + ~child, index)
                expected_values[trees.first_outputs[tree] + index] += probability * leaf_value


@task
def compute_block_shap(args: ShapKernelArgs, block: int, thread: int) -> None:
    """Run `args.passes` on one block of rows, and add the contributions to `args.out` after each output's last pass."""
    workspace = args.workspaces[thread]
    start_row = args.start_row + block * args.block_rows
    row_count = min(args.block_rows, len(args.out) - start_row)
    for used_feature in range(len(args.layout)):
        read_column(args.layout, used_feature, start_row, row_count, workspace.values, used_feature * args.block_rows)
    for index in range(len(args.passes)):
        output = args.passes[index].output
        if args.out_targets[output] >= 0:
            _run_tree_pass(args, workspace, args.passes[index], row_count)
            if index + 1 == len(args.passes) or args.passes[index + 1].output != output:
                _flush_contributions(args, workspace.contributions, start_row, row_count, args.out_targets[output])


@inline
def _flush_contributions(
    args: ShapKernelArgs, contributions: Floats, start_row: int, row_count: int, target: int
) -> None:
    """Add the scaled `contributions` to `args.out[start_row:, :, target]`, and reset them to zero."""
    column_count, target_count = args.out.shape[1], args.out.shape[2]
    for column in range(len(args.out_columns)):
        out_offset = (start_row * column_count + load_unchecked(args.out_columns, column)) * target_count + target
        for row in range(args.block_rows):
            contribution = load_unchecked(contributions, column * args.block_rows + row)
            index = out_offset + row * column_count * target_count
            if contribution != 0 and row < row_count:
                store_unchecked(args.out, index, load_unchecked(args.out, index) + args.scale * contribution)
            store_unchecked(contributions, column * args.block_rows + row, 0.0)


@inline
def _run_tree_pass(args: ShapKernelArgs, workspace: ShapWorkspace, tree_pass: Any, row_count: int) -> None:
    """Traverse one tree depth-first, and add its contributions to `workspace.contributions`.

    A subtree whose values for this output are all zero is treated as a leaf. In a forest with many classes, a deep
    node is therefore visited for only a few of them.
    """
    statistics = args.statistics
    trees = statistics.trees
    point_count = tree_pass.point_count
    root = load_unchecked(trees.split_starts, tree_pass.tree)
    value_index = tree_pass.output - load_unchecked(trees.first_outputs, tree_pass.tree)
    output_bit = 1 << (value_index & 63)
    depth_stride = point_count * args.block_rows
    # The root's path probabilities are the quadrature weights, so summing over the points gives the integral.
    for offset in range(0, depth_stride, LANES):
        point_weight = load_unchecked(args.point_weights, tree_pass.first_point + (offset // LANES) % point_count)
        store_vector(workspace.path_probabilities, offset, broadcast_scalar(point_weight, LANES))
    depth = 0
    frame = workspace.stack[0]
    frame.split = root
    frame.next_child = 0
    frame.mean_offset = _ROOT_MEAN_OFFSET
    while depth >= 0:
        frame = workspace.stack[depth]
        if frame.next_child == 0:
            _enter_split(args, workspace, tree_pass, depth, row_count)
        left = load_unchecked(trees.splits, SPLIT_SIZE * frame.split + SPLIT_LEFT)
        right = load_unchecked(trees.splits, SPLIT_SIZE * frame.split + SPLIT_RIGHT)
        left_outputs = load_unchecked(statistics.nonzero_outputs, root + max(left, 0))
        right_outputs = load_unchecked(statistics.nonzero_outputs, root + max(right, 0))
        visits_left = (left >= 0) & ((left_outputs & output_bit) != 0)
        visits_right = (right >= 0) & ((right_outputs & output_bit) != 0)
        is_right = (frame.next_child > 0) | (not visits_left)
        right_mean_offset = _ROOT_MEAN_OFFSET + (depth + 1) * depth_stride
        if (frame.next_child < 2) & (visits_right | (not is_right)):
            _propagate_down(args, workspace, point_count, depth, row_count, is_right)
            frame.next_child = 1 + is_right
            depth += 1
            child_frame = workspace.stack[depth]
            child_frame.split = root + select_value(is_right, right, left)
            child_frame.next_child = 0
            child_frame.mean_offset = select_value(is_right, right_mean_offset, frame.mean_offset)
            continue
        # A child that was not visited is either a leaf, or a subtree whose mean is 0.
        first_leaf = root + tree_pass.tree
        left_value = _get_leaf_value(trees, first_leaf + max(~left, 0), value_index) * (left < 0)
        store_vector(workspace.means, _LEFT_LEAF_OFFSET, broadcast_scalar(left_value, LANES))
        right_value = _get_leaf_value(trees, first_leaf + max(~right, 0), value_index) * (right < 0)
        store_vector(workspace.means, _RIGHT_LEAF_OFFSET, broadcast_scalar(right_value, LANES))
        left_offset = visits_left * frame.mean_offset  # `_LEFT_LEAF_OFFSET` is 0.
        right_offset = select_value(visits_right, right_mean_offset, _RIGHT_LEAF_OFFSET)
        _propagate_up(args, workspace, point_count, depth, row_count, left_offset, right_offset)
        depth -= 1


@inline
def _enter_split(args: ShapKernelArgs, workspace: ShapWorkspace, tree_pass: Any, depth: int, row_count: int) -> None:
    """Evaluate the split at `depth` for every row, and fill its stack frame and its per-point and per-row terms."""
    statistics = args.statistics
    trees = statistics.trees
    frame = workspace.stack[depth]
    feature = load_unchecked(trees.splits, SPLIT_SIZE * frame.split + SPLIT_FEATURE)
    test = load_unchecked(trees.splits, SPLIT_SIZE * frame.split + SPLIT_TEST)
    used_feature = load_unchecked(statistics.used_feature_indices, feature)
    column = load_unchecked(statistics.column_indices, used_feature)
    right_fraction = load_unchecked(statistics.right_fractions, frame.split)
    cover = load_unchecked(workspace.covers, column)
    on_path_rows = load_unchecked(workspace.on_path_rows, column)
    for point in range(0, tree_pass.point_count, 4):
        t = load_vector(args.points, tree_pass.first_point + point, 4)
        inverse_f = 1 / (t + (1 - t) * cover)
        store_vector(workspace.known_probabilities, depth * MAX_POINTS_PER_PASS + point, t * inverse_f)
        store_vector(workspace.cover_weights, depth * MAX_POINTS_PER_PASS + point, inverse_f * inverse_f * cover)
    is_categorical = load_unchecked(trees.categorical, feature)
    missing_left = load_unchecked(trees.missing_left, frame.split)
    threshold = 0.0 if is_categorical else load_unchecked(trees.cuts, load_unchecked(trees.cut_starts, feature) + test)
    left_rows = 0
    lane_bits = load_vector(_LANE_BITS, 0, LANES)
    for row in range(0, row_count, LANES):
        values = load_vector(workspace.values, used_feature * args.block_rows + row, LANES)
        if is_categorical:
            left_lanes = pack_mask_bits(values != values) * missing_left
            for index in range(load_unchecked(trees.set_starts, test), load_unchecked(trees.set_starts, test + 1)):
                left_lanes |= pack_mask_bits(values == load_unchecked(trees.set_codes, index))
        else:
            imputed_values = select_value(values == values, values, select_value(missing_left, -np.inf, np.nan))
            left_lanes = pack_mask_bits(imputed_values <= threshold)
        residuals = select_value((lane_bits & left_lanes) != 0, -right_fraction, 1 - right_fraction)
        is_on_path = (lane_bits & (on_path_rows >> row)) != 0
        store_vector(
            workspace.branch_residuals, depth * args.block_rows + row, select_value(is_on_path, residuals, 0.0)
        )
        left_rows |= left_lanes << row
    frame.column = column
    frame.right_fraction = right_fraction
    frame.cover = cover
    frame.on_path_rows = on_path_rows
    frame.left_rows = left_rows


@inline
def _propagate_down(
    args: ShapKernelArgs, workspace: ShapWorkspace, point_count: int, depth: int, row_count: int, is_right: bool
) -> None:
    """Compute the path probabilities of one child of the split at `depth`, and update the state of its column."""
    frame = workspace.stack[depth]
    probabilities = workspace.path_probabilities
    depth_stride = point_count * args.block_rows
    fraction = select_value(is_right, frame.right_fraction, 1 - frame.right_fraction)
    sign = select_value(is_right, 1.0, -1.0)
    store_unchecked(workspace.covers, frame.column, frame.cover * fraction)
    child_rows = select_value(is_right, ~frame.left_rows, frame.left_rows)
    store_unchecked(workspace.on_path_rows, frame.column, frame.on_path_rows & child_rows)
    offset = depth * depth_stride
    for row in range(0, row_count, LANES):
        residuals = load_vector(workspace.branch_residuals, depth * args.block_rows + row, LANES) * sign
        for point in range(depth * MAX_POINTS_PER_PASS, depth * MAX_POINTS_PER_PASS + point_count):
            path_probability = load_vector(probabilities, offset, LANES)
            branch_probability = fraction + residuals * load_unchecked(workspace.known_probabilities, point)
            store_vector(probabilities, offset + depth_stride, path_probability * branch_probability)
            offset += LANES


@inline
def _propagate_up(
    args: ShapKernelArgs,
    workspace: ShapWorkspace,
    point_count: int,
    depth: int,
    row_count: int,
    left_offset: int,
    right_offset: int,
) -> None:
    """Compute the mean of the split at `depth`, add its contribution, and restore the state of its column.

    The children's means are at `left_offset` and `right_offset` in `workspace.means`. A leaf's mean is the same for
    every row and point, so its stride is 0.
    """
    frame = workspace.stack[depth]
    means = workspace.means
    right_fraction = frame.right_fraction
    mean_offset = frame.mean_offset
    column = frame.column
    probability_offset = depth * point_count * args.block_rows
    left_stride = LANES * (left_offset > _RIGHT_LEAF_OFFSET)
    right_stride = LANES * (right_offset > _RIGHT_LEAF_OFFSET)
    for row in range(0, row_count, LANES):
        residuals = load_vector(workspace.branch_residuals, depth * args.block_rows + row, LANES)
        integral = broadcast_scalar(0.0, LANES)
        for point in range(depth * MAX_POINTS_PER_PASS, depth * MAX_POINTS_PER_PASS + point_count):
            left_mean = load_vector(means, left_offset, LANES)
            difference = load_vector(means, right_offset, LANES) - left_mean
            right_probability = right_fraction + residuals * load_unchecked(workspace.known_probabilities, point)
            store_vector(means, mean_offset, left_mean + right_probability * difference)
            path_probability = load_vector(workspace.path_probabilities, probability_offset, LANES)
            integral += path_probability * difference * load_unchecked(workspace.cover_weights, point)
            left_offset += left_stride
            right_offset += right_stride
            mean_offset += LANES
            probability_offset += LANES
        index = column * args.block_rows + row
        contributions = load_vector(workspace.contributions, index, LANES) + integral * residuals
        store_vector(workspace.contributions, index, contributions)
    store_unchecked(workspace.covers, column, frame.cover)
    store_unchecked(workspace.on_path_rows, column, frame.on_path_rows)


@inline
def _get_leaf_value(trees: TreeArrays, leaf: int, index: int) -> float:
    """Return value `index` of `leaf`, which is numbered across all trees."""
    value_row = load_unchecked(trees.value_rows, leaf) if len(trees.value_rows) else leaf
    return load_unchecked(trees.values, value_row * trees.values.shape[1] + index)
