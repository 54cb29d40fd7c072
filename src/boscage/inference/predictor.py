"""Prediction from a `TreeEnsemble`, with the engine that suits the model and the number of rows.

traversal   Supports any trees, and is the fastest for a few rows.
bitsliced   Supports trees of up to 2,048 leaves.
hybrid      For larger trees and many rows: bitsliced evaluation of the top of each tree, followed by traversal.

Every engine adds a row's leaf values in tree order in float64, so the result is bit-identical for any engine, batch
size and number of threads.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boscage.data.table import DenseTable, Table
from boscage.inference.engine_selection import MAX_IDLE_WORKSPACES, EngineSelector, InferenceEngine
from boscage.inference.traversal import TraversalState, traverse_dense
from boscage.jit.structs import Floats, Floats2D, Ints2D
from boscage.trees.model import TreeEnsemble

# Converts the raw scores of a chunk of rows to predictions, and may overwrite its argument.
OutputTransform: TypeAlias = Callable[[Floats2D], NDArray[Any]]

_SCORES_PER_CHUNK = 2**14


class _Predictor(EngineSelector):
    """The engines of one ensemble, and the idle workspaces of `predict_row`."""

    def __init__(self, trees: TreeEnsemble) -> None:
        super().__init__(trees)
        # Each entry is a traversal state, a buffer for one row, and the layout of that buffer.
        self.row_workspaces: deque[tuple[TraversalState, Floats2D, Ints2D]] = deque(maxlen=MAX_IDLE_WORKSPACES)


def predict(trees: TreeEnsemble, table: Table, base_scores: Floats, n_jobs: int | None = None) -> Floats2D:
    """Return `base_scores` plus the sum of each row's leaf values, with shape `(n_rows, n_outputs)`."""
    out = np.empty((table.n_rows, trees.n_outputs))
    predict_into(out, trees, table, base_scores, np.asarray, n_jobs)
    return out


def predict_into(
    out: NDArray[Any],
    trees: TreeEnsemble,
    table: Table,
    base_scores: Floats | float,
    transform_output: OutputTransform,
    n_jobs: int | None,
) -> None:
    """Write `transform_output(predict(...))` to `out` in chunks, without allocating the raw scores of all rows."""
    engine = _select_engine(trees, table)

    def predict_chunk(start: int, stop: int) -> None:
        scores = np.empty((stop - start, trees.n_outputs))
        scores[...] = base_scores
        engine.add_rows(table, scores, start, stop)
        out[start:stop] = transform_output(scores)

    engine.run_chunks(predict_chunk, table, _SCORES_PER_CHUNK // trees.n_outputs, n_jobs)


def predict_row(trees: TreeEnsemble, values: ArrayLike, base_scores: Floats | float) -> Floats2D:
    """Return the result of `predict` for one row of encoded `values`, with much less overhead."""
    predictor = trees.get_cached(_Predictor, _Predictor)
    try:
        workspace = predictor.row_workspaces.pop()
    except IndexError:
        row_buffer = np.empty((1, trees.n_features))
        state = predictor.traversal_engine.plan.create_workspace(max_rows=1)
        workspace = state, row_buffer, DenseTable.from_matrix(row_buffer).layout
    state, row_buffer, layout = workspace
    row_buffer[...] = values
    scores = np.empty((1, trees.n_outputs))
    scores[...] = base_scores
    traverse_dense(state, scores, 0, 1, layout)
    predictor.row_workspaces.append(workspace)
    return scores


def add_predictions(trees: TreeEnsemble, table: Table, out: Floats2D, n_jobs: int | None = None) -> None:
    """Add each row's leaf values to `out`, in place."""
    if out.shape != (table.n_rows, trees.n_outputs) or out.dtype != np.float64:
        raise ValueError(
            f"out must be a float64 array of shape {table.n_rows, trees.n_outputs}; "
            f"got dtype {out.dtype} and shape {out.shape}."
        )
    scores = np.require(out, requirements=("C", "A", "W", "E"))
    _select_engine(trees, table).run(table, scores, n_jobs)
    if scores is not out:
        out[...] = scores


def predict_leaf_indices(trees: TreeEnsemble, table: Table, n_jobs: int | None = None) -> NDArray[np.int32]:
    """Return the leaf that each row reaches in each tree, with shape `(n_rows, n_trees)`."""
    leaf_indices = np.empty((table.n_rows, trees.n_trees), np.int32)
    engine = _select_engine(trees, table, needs_leaf_indices=True)
    InferenceEngine(engine.plan, engine.row_cost, leaf_indices.ravel()).run(table, np.empty((0, 0)), n_jobs)
    return leaf_indices


def _select_engine(trees: TreeEnsemble, table: Table, needs_leaf_indices: bool = False) -> InferenceEngine:
    if table.n_columns != trees.n_features:
        raise ValueError(f"The trees were fitted on {trees.n_features} columns, but the table has {table.n_columns}.")
    return trees.get_cached(_Predictor, _Predictor).select_engine(trees, table, needs_leaf_indices)
