"""Selection of the fastest inference engine by a cost model. Costs are estimates in processor cycles.

Traversal needs almost no preparation, so it is used until the rows predicted so far would have amortized the plan of a
faster engine. A model that predicts once never builds a plan that costs more than it saves, and a model that predicts
often loses little time.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from boscage.data.table import SparseTable, Table
from boscage.inference.bitsliced import MAX_LEAVES, MAX_ONE_BYTE_LEAVES
from boscage.inference.bitsliced_masks import BLOCK_ROWS
from boscage.inference.bitsliced_plan import BitslicedPlan
from boscage.inference.hybrid import HybridPlan, compute_weight_fractions, select_top_splits
from boscage.inference.traversal_plan import TraversalPlan
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.parallel.parallel_for import run_row_chunks
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import ceil_divide

MAX_IDLE_WORKSPACES = 16

_MAX_CACHE_RESIDENT_THRESHOLDS = 2**14  # The masks of this many thresholds stay in the processor's cache.
_MAX_SPLIT_MASKS = 2**17  # This many masks take 8 MB for each thread.
# A bitsliced plan pads every tree's leaf values to the size of the largest tree. The copy must be within either limit.
_MAX_PADDING_FACTOR = 4
_MAX_PADDED_BYTES = 2**24

# Costs for each row.
_READ_VALUE_COST = 4
_BIN_VALUE_COST = 5
_STEP_COST = 8
_CATEGORICAL_STEP_COST = 14
_LEAF_COST = 12
_BITSLICED_LEAF_COST = 1
_ENTRY_NODE_COST = 4
_IMBALANCE_FACTOR = 1.2  # The assumed path length, relative to that of a balanced tree.

# Costs for each block of `BLOCK_ROWS` rows.
_BLOCK_COST_PER_MASK = 8
_BLOCK_COST_PER_SPLIT = 7
_BLOCK_COST_PER_TREE = 150
_SET_OVERHEAD_CODES = 5  # The fixed cost of a set, as a number of category codes.

# One-time costs.
_MIN_PLAN_COST = 3_000_000
_PLAN_COST_PER_SPLIT = 1200
_PLAN_COST_PER_CODE = 200
_SELECTION_COST_PER_SPLIT = 30


class InferenceEngine:
    """A plan and its workspaces. A workspace serves one thread at a time, and idle ones are reused by later calls.

    `row_cost` excludes the cost of reading the row.
    """

    def __init__(self, plan: Any, row_cost: float, *workspace_arguments: Any) -> None:
        self.plan = plan
        self.row_cost = row_cost
        self._workspace_arguments = workspace_arguments
        self._idle_workspaces: deque[Any] = deque(maxlen=MAX_IDLE_WORKSPACES)

    def run(self, table: Table, out: Floats2D, n_jobs: int | None) -> None:
        """Add the leaf values of every row of `table` to `out`."""

        def add_chunk(start: int, stop: int) -> None:
            self.add_rows(table, out[start:stop], start, stop)

        self.run_chunks(add_chunk, table, table.n_rows, n_jobs)

    def run_chunks(
        self, process_rows: Callable[[int, int], None], table: Table, max_chunk_rows: int, n_jobs: int | None
    ) -> None:
        """Call `process_rows(start, stop)` in parallel, on chunks that are sized for this engine."""
        row_cost = self.estimate_row_cost(table)
        run_row_chunks(process_rows, table.n_rows, row_cost, self.plan.block_rows, max_chunk_rows, n_jobs)

    def estimate_row_cost(self, table: Table) -> int:
        """Return the cost of reading and predicting one row of `table`, which is at least 1."""
        return int(self.row_cost + _READ_VALUE_COST * _estimate_values_per_row(table, len(self.plan.columns))) + 1

    def add_rows(self, table: Table, out: Floats2D, start: int, stop: int) -> None:
        """Add the leaf values of the rows `[start:stop]` to `out`, whose row 0 corresponds to row `start`."""
        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            workspace = self.plan.create_workspace(*self._workspace_arguments)
        self.plan.run(workspace, table, out, start, stop)
        self._idle_workspaces.append(workspace)


@dataclass
class _EngineCandidate:
    """The cost of evaluating some splits with the bitsliced engine, and the traversal cost that this saves."""

    top_splits: Ints | None  # The splits of a hybrid plan, or None for a bitsliced plan of all splits.
    build_cost: float  # The cost of the plan, minus the savings that have been missed so far without it.
    block_cost: float
    column_count: int
    row_saving: float
    engine: InferenceEngine | None = None  # None until the plan is built.

    def estimate_saving(self, table: Table) -> float:
        """Return the cost that this candidate saves on `table`, compared with traversal."""
        binning_cost = _BIN_VALUE_COST * _estimate_values_per_row(table, self.column_count)
        return table.n_rows * (self.row_saving - binning_cost) - ceil_divide(table.n_rows, BLOCK_ROWS) * self.block_cost


class EngineSelector:
    """The engines of one `TreeEnsemble`. It must not hold a reference to the ensemble.

    It has no lock, because a fork could leave one held. At worst, two threads build the same plan.
    """

    def __init__(self, trees: TreeEnsemble) -> None:
        self._step_cost = _CATEGORICAL_STEP_COST if len(trees.set_codes) else _STEP_COST
        self._leaf_cost = trees.n_trees * (_LEAF_COST + trees.leaf_size // 4)
        balanced_step_count = trees.n_trees * math.log2(1 + len(trees.splits) / (trees.n_trees or 1))
        row_cost = self._leaf_cost + _IMBALANCE_FACTOR * self._step_cost * balanced_step_count
        self.traversal_engine = InferenceEngine(TraversalPlan(trees), row_cost)
        self._candidates: list[_EngineCandidate] | None = None
        self._total_traversal_cost = 0

    def select_engine(self, trees: TreeEnsemble, table: Table, needs_leaf_indices: bool) -> InferenceEngine:
        """Return the fastest engine for `table` whose plan is built, or is amortized by this and earlier calls."""
        if self._candidates is None:
            # Creating the candidates has a cost too, so that is also deferred until it is amortized.
            self._total_traversal_cost += table.n_rows * self.traversal_engine.estimate_row_cost(table)
            if self._total_traversal_cost < _MIN_PLAN_COST / 4 + _SELECTION_COST_PER_SPLIT * len(trees.splits):
                return self.traversal_engine
            self._candidates = self._create_candidates(trees)
        savings = [
            (candidate, candidate.estimate_saving(table))
            for candidate in self._candidates
            if candidate.top_splits is not None or not needs_leaf_indices  # Only traversal writes leaf indices.
        ]
        best_engine, best_saving = self.traversal_engine, 0.0
        for candidate, saving in savings:
            if candidate.engine and saving > best_saving:
                best_engine, best_saving = candidate.engine, saving
        amortized_candidate = None
        max_build_cost = 0.0
        for candidate, saving in savings:
            if saving > best_saving:
                candidate.build_cost -= saving - best_saving
                if candidate.build_cost <= max_build_cost:
                    amortized_candidate = candidate
                    max_build_cost = candidate.build_cost
        if amortized_candidate:
            best_engine = amortized_candidate.engine = self._build_engine(trees, amortized_candidate)
        return best_engine

    def _build_engine(self, trees: TreeEnsemble, candidate: _EngineCandidate) -> InferenceEngine:
        top_splits = candidate.top_splits
        plan = BitslicedPlan(trees) if top_splits is None else HybridPlan(trees, self.traversal_engine.plan, top_splits)
        row_cost = self.traversal_engine.row_cost - candidate.row_saving + candidate.block_cost / BLOCK_ROWS
        return InferenceEngine(plan, row_cost)

    def _create_candidates(self, trees: TreeEnsemble) -> list[_EngineCandidate]:
        """Return the hybrid and bitsliced candidates. For large trees, also refine the cost of traversal."""
        if not len(trees.splits):
            return []
        max_leaf_count = int(np.diff(trees.split_starts).max()) + 1
        path_cost = self.traversal_engine.row_cost - self._leaf_cost
        candidates = []
        if max_leaf_count > MAX_ONE_BYTE_LEAVES:
            weight_fractions = compute_weight_fractions(trees)
            path_cost = self._step_cost * weight_fractions.sum()
            self.traversal_engine.row_cost = self._leaf_cost + path_cost
            for top_leaf_count in _select_top_leaf_counts(trees, weight_fractions):
                top_splits = select_top_splits(trees, weight_fractions, top_leaf_count)
                row_saving = self._step_cost * weight_fractions[top_splits].sum() - _ENTRY_NODE_COST * trees.n_trees
                candidates.append(self._create_candidate(trees, top_splits, row_saving))
        padded_bytes = max_leaf_count * trees.n_trees * trees.leaf_size * trees.values.itemsize
        has_few_masks = min(len(trees.cuts), len(trees.splits)) + len(trees.set_starts) <= _MAX_SPLIT_MASKS
        has_small_trees = max_leaf_count <= MAX_ONE_BYTE_LEAVES or (max_leaf_count <= MAX_LEAVES and has_few_masks)
        if has_small_trees and padded_bytes <= max(_MAX_PADDING_FACTOR * trees.values.nbytes, _MAX_PADDED_BYTES):
            row_saving = path_cost + (_LEAF_COST - _BITSLICED_LEAF_COST) * trees.n_trees
            candidates.append(self._create_candidate(trees, None, row_saving))
        return candidates

    def _create_candidate(self, trees: TreeEnsemble, top_splits: Ints | None, row_saving: float) -> _EngineCandidate:
        splits = trees.splits if top_splits is None else trees.splits[top_splits]
        set_indices = splits["test"][trees.categorical[splits["feature"]]]
        set_sizes = trees.set_starts[set_indices + 1] - trees.set_starts[set_indices]
        code_count = int(set_sizes.sum()) + _SET_OVERHEAD_CODES * len(set_indices)
        column_count = min(len(self.traversal_engine.plan.columns), len(splits))
        mask_count = min(len(trees.cuts), len(splits)) + 2 * column_count
        block_cost = (
            _BLOCK_COST_PER_MASK * mask_count
            + _BLOCK_COST_PER_SPLIT * len(splits)
            + code_count
            + _BLOCK_COST_PER_TREE * trees.n_trees
        )
        build_cost = _MIN_PLAN_COST + _PLAN_COST_PER_SPLIT * len(splits) + _PLAN_COST_PER_CODE * code_count
        return _EngineCandidate(top_splits, build_cost, block_cost, column_count, row_saving)


def _select_top_leaf_counts(trees: TreeEnsemble, weight_fractions: Floats) -> list[int]:
    """Return the sizes of top subtree, in leaves, to consider for a hybrid plan.

    Unbalanced trees, such as those fitted on text, have the most splits that enough rows reach to justify bitslicing.
    """
    frequent_split_count = np.count_nonzero(weight_fractions > 1 / MAX_ONE_BYTE_LEAVES)
    if frequent_split_count > 2 * MAX_ONE_BYTE_LEAVES * trees.n_trees:
        return [MAX_ONE_BYTE_LEAVES, MAX_LEAVES]
    if len(trees.cuts) <= _MAX_CACHE_RESIDENT_THRESHOLDS:
        return [MAX_ONE_BYTE_LEAVES, 4 * MAX_ONE_BYTE_LEAVES]
    return [MAX_ONE_BYTE_LEAVES]


def _estimate_values_per_row(table: Table, column_count: int) -> float:
    """Return the number of values read for each row if splits test `column_count` columns.

    The entries of a sparse row count double, because they cause scattered memory accesses.
    """
    return 2 * len(table.matrix.data) / (table.n_rows or 1) if isinstance(table, SparseTable) else column_count
