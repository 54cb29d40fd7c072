"""SHAP values of a `TreeEnsemble`: planning the passes of `shap_kernels`, and running them on blocks of rows.

A *batch* is a sequence of passes that run together. A model's batches do not depend on the input, so a row's
contributions are always added in the same order.
"""

from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_legendre

from boscage.data.table import DenseTable, Table
from boscage.inference.shap_kernels import (
    LANES,
    MAX_POINTS_PER_PASS,
    STACK_FRAME_DTYPE,
    TREE_PASS_DTYPE,
    ShapKernelArgs,
    ShapTreeStatistics,
    ShapWorkspace,
    compute_block_shap,
    compute_tree_statistics,
)
from boscage.jit.structs import Floats2D, Ints, allocate_aligned_zeros
from boscage.parallel.thread_pool import create_thread_pool, resolve_thread_count
from boscage.trees.kernel_view import get_tree_arrays
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import ceil_divide, compute_offsets, compute_segment_ids

_MAX_BLOCK_ROWS = 64
_MIN_LEAF_WEIGHT = 1e-35  # If all leaf weights are below this, float32 has lost their precision.
# Work is measured as the number of splits times the number of quadrature points.
_MIN_WORK_FOR_THREADS = 200_000
_WORK_PER_BATCH = 1_000_000
_BATCH_WORK_PER_FEATURE = 50  # Each batch reads the rows again, so wide tables get larger batches.
_WORK_PER_DISPATCH = 3_000_000  # For each thread. This bounds the latency of Ctrl-C.


def get_shap_explainer(trees: TreeEnsemble, source_columns: Ints) -> "TreeShapExplainer":
    """Return the cached explainer of `trees`.

    `source_columns` maps each feature to an input column. The features of one column enter a coalition together.
    """
    key = TreeShapExplainer, source_columns.tobytes()
    return trees.get_cached(key, partial(TreeShapExplainer, source_columns=source_columns))


class TreeShapExplainer:
    """The statistics and passes of one `TreeEnsemble`. It must not hold a reference to the ensemble.

    `columns` lists the input columns that a split tests, in ascending order. `expected_values` has the mean of each
    output.
    """

    def __init__(self, trees: TreeEnsemble, source_columns: Ints) -> None:
        is_used = np.bincount(trees.splits["feature"], minlength=trees.n_features) > 0
        self._used_features = np.flatnonzero(is_used)
        self.columns, column_indices = np.unique(source_columns[self._used_features], return_inverse=True)
        split_counts = np.diff(trees.split_starts)
        max_split_count = int(split_counts.max(initial=0))
        leaf_weights = np.nan_to_num(trees.leaf_weights).clip(0).astype(np.float64)  # A file may contain any values.
        if max_split_count and leaf_weights.max() < _MIN_LEAF_WEIGHT:
            raise ValueError(
                f"SHAP values require a leaf weight of at least {_MIN_LEAF_WEIGHT}; the largest is "
                f"{leaf_weights.max():.3g}. Fit with larger weights."
            )
        self._statistics = ShapTreeStatistics(
            trees=get_tree_arrays(trees),
            used_feature_indices=np.cumsum(is_used) - 1,
            column_indices=column_indices,
            right_fractions=np.empty(len(trees.splits)),
            nonzero_outputs=np.zeros(len(trees.splits), np.int64),
            max_depth=0,
        )
        self.expected_values = np.zeros(trees.n_outputs)
        max_path_columns = np.zeros(trees.n_trees, np.int64)
        split_weights = np.empty(max_split_count + 1)
        stack = np.empty(max_split_count + 2, np.int64)
        column_use_counts = np.zeros(len(self.columns), np.int64)
        compute_tree_statistics(
            self._statistics,
            leaf_weights,
            split_weights,
            stack,
            column_use_counts,
            max_path_columns,
            self.expected_values,
        )

        passes, (self._points, self._point_weights) = _plan_passes(trees, max_path_columns)
        self._max_point_count = int(passes["point_count"].max(initial=0))
        pass_work = split_counts[passes["tree"]] * passes["point_count"]
        self._total_work = int(pass_work.sum())
        batch_ids = np.cumsum(pass_work) // (_WORK_PER_BATCH + _BATCH_WORK_PER_FEATURE * len(self._used_features))
        boundaries = np.flatnonzero(np.diff(batch_ids)) + 1
        self._batches = [
            (batch_passes, int(work.sum()) + len(self._used_features))
            for batch_passes, work in zip(np.split(passes, boundaries), np.split(pass_work, boundaries), strict=True)
        ]

    def add_shap_values(
        self,
        table: Table,
        out: NDArray[np.float64],
        out_columns: Ints,
        out_targets: Ints,
        scale: float,
        n_jobs: int | None,
    ) -> None:
        """Add `scale` times the SHAP values of `columns[i]` and output `j` to `out[:, out_columns[i], out_targets[j]]`.

        An output whose entry in `out_targets` is -1 is skipped.
        """
        self._validate_arguments(table, out, out_columns, out_targets)
        row_count = table.n_rows
        if not row_count or not self._total_work:
            return
        if isinstance(table, DenseTable):
            layout = table.layout[self._used_features]
        else:
            table = DenseTable.from_matrix(table.matrix[:, self._used_features].toarray())
            layout = table.layout
        vector_count = ceil_divide(row_count, LANES)
        is_small_job = vector_count == 1 or self._total_work * vector_count < _MIN_WORK_FOR_THREADS
        thread_count = 1 if is_small_job else resolve_thread_count(n_jobs)
        block_rows = min(_MAX_BLOCK_ROWS, LANES * ceil_divide(vector_count, thread_count))
        block_count = ceil_divide(row_count, block_rows)
        thread_count = min(thread_count, block_count)
        args = ShapKernelArgs(
            statistics=self._statistics,
            points=self._points,
            point_weights=self._point_weights,
            passes=self._batches[0][0],
            layout=layout,
            start_row=0,
            block_rows=block_rows,
            out_columns=out_columns,
            out_targets=out_targets,
            scale=scale,
            out=out,
            workspaces=[self._create_workspace(block_rows) for _ in range(thread_count)],
        )
        with create_thread_pool(thread_count) as pool:
            for batch_passes, batch_work in self._batches:
                args.passes = batch_passes
                blocks_per_dispatch = thread_count * (_WORK_PER_DISPATCH // batch_work + 1)
                for start_block in range(0, block_count, blocks_per_dispatch):
                    args.start_row = start_block * block_rows
                    pool.run(compute_block_shap, args, min(blocks_per_dispatch, block_count - start_block))

    def _validate_arguments(self, table: Table, out: NDArray[np.float64], out_columns: Ints, out_targets: Ints) -> None:
        """Raise `ValueError` if the kernel, which does not check indices, would access an array out of bounds."""
        feature_count = len(self._statistics.used_feature_indices)
        if table.n_columns != feature_count:
            raise ValueError(f"The trees were fitted on {feature_count} columns, but the table has {table.n_columns}.")
        lengths = len(out), len(out_columns), len(out_targets)
        expected_lengths = table.n_rows, len(self.columns), len(self.expected_values)
        if lengths != expected_lengths:
            raise ValueError(f"out, out_columns and out_targets must have lengths {expected_lengths}; got {lengths}.")
        if out_columns.max(initial=-1) >= out.shape[1] or out_targets.max() >= out.shape[2]:
            raise ValueError(f"out_columns or out_targets is out of range for out, whose shape is {out.shape}.")

    def _create_workspace(self, block_rows: int) -> ShapWorkspace:
        """Allocate one thread's scratch memory. The arrays that are accessed as vectors are in one aligned buffer."""
        column_count = len(self.columns)
        max_depth = self._statistics.max_depth
        stack_values_per_row = (max_depth + 1) * self._max_point_count + 1
        sizes = {
            "values": len(self._used_features) * block_rows,
            "contributions": column_count * block_rows,
            "branch_residuals": max_depth * block_rows,
            "path_probabilities": stack_values_per_row * block_rows,
            "means": stack_values_per_row * block_rows,
            "known_probabilities": max_depth * MAX_POINTS_PER_PASS,
            "cover_weights": max_depth * MAX_POINTS_PER_PASS,
        }
        buffer = allocate_aligned_zeros(sum(sizes.values()), np.float64)
        arrays = {}
        for name, size in sizes.items():
            arrays[name], buffer = buffer[:size], buffer[size:]
        return ShapWorkspace(
            **arrays,
            covers=np.ones(column_count),
            on_path_rows=np.full(column_count, -1),
            stack=np.empty(max_depth + 2, STACK_FRAME_DTYPE),
        )


def _plan_passes(trees: TreeEnsemble, max_path_columns: Ints) -> tuple[NDArray[np.void], Floats2D]:
    """Return the passes, ordered by output and tree, and the points and weights of their quadrature rules."""
    point_counts = (max_path_columns + 1) // 2
    # Large orders are rounded up, so that fewer distinct rules have to be computed.
    rounded_counts = (point_counts + MAX_POINTS_PER_PASS - 1) // MAX_POINTS_PER_PASS * MAX_POINTS_PER_PASS
    point_counts = np.where(point_counts > 2 * MAX_POINTS_PER_PASS, rounded_counts, point_counts)
    orders, rule_indices = np.unique(point_counts, return_inverse=True)
    padding = np.ones((2, 3))  # The kernel loads four points at a time.
    rules = np.hstack([*(_compute_gauss_legendre_rule(order) for order in orders.tolist() if order), padding])
    pass_offsets = compute_offsets((point_counts + MAX_POINTS_PER_PASS - 1) // MAX_POINTS_PER_PASS)
    tree_ids = compute_segment_ids(pass_offsets)
    point_offsets = (np.arange(len(tree_ids)) - pass_offsets[tree_ids]) * MAX_POINTS_PER_PASS
    passes = np.empty((trees.leaf_size, len(tree_ids)), TREE_PASS_DTYPE)
    passes["output"] = trees.first_outputs[tree_ids] + np.arange(trees.leaf_size)[:, None]
    passes["tree"] = tree_ids
    passes["first_point"] = compute_offsets(orders)[rule_indices[tree_ids]] + point_offsets
    passes["point_count"] = np.minimum(point_counts[tree_ids] - point_offsets, MAX_POINTS_PER_PASS)
    return passes.ravel()[np.argsort(passes["output"], axis=None, kind="stable")], rules


@cache
def _compute_gauss_legendre_rule(order: int) -> Floats2D:
    """Return the points and weights that exactly integrate polynomials of degree below `2 * order` over [0, 1]."""
    points, weights = roots_legendre(order)
    return np.array([(points + 1) / 2, weights / 2])
