"""The interface between a booster and the hardware that holds the rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol

from boscage.data.labels import LabelData
from boscage.data.table import Table
from boscage.jit.structs import Floats2D, Ints
from boscage.objectives.base import Objective
from boscage.parallel.collective import is_distributed
from boscage.parallel.thread_pool import create_thread_pool
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.gbdt.cpu.backend import CpuBackend
from boscage.training.gbdt.cpu.feature_groups import create_feature_groups
from boscage.training.gbdt.cpu.gradient_sketch import CpuSketchBackend
from boscage.training.gbdt.cpu.histogram_builder import build_work_item
from boscage.training.gbdt.cpu.tree_finalizer import finalize_tree
from boscage.training.gbdt.cpu.tree_grower import run_grower_step
from boscage.training.gbdt.params import BoosterParams, BoostingProblem
from boscage.trees.model import TreeEnsemble

PRECOMPILED_TASKS = (build_work_item, run_grower_step, finalize_tree)  # see `TreeEstimator._precompiled_tasks`
_MIN_ELEMENTS_FOR_THREADS = 24_000  # below this, dispatching a node takes longer than splitting it


class TrainingBackend(Protocol):
    """Owns one booster's per-row arrays (bins, scores, gradients, row partition) and the trees grown so far.

    It keeps raw scores for every binned row. Only labelled rows with a positive weight are trained on; the others,
    such as a validation fold or an evaluation set, are only scored.
    """

    max_leaves: int  # the largest limit that `begin_iteration` accepts

    def begin_iteration(self, seed: int, max_leaves: int) -> None:
        """Set the seed of this iteration's row sample and trees, and the trees' leaf limit."""

    def compute_gradients(self) -> None:
        """Compute the fixed-point gradients and hessians of the sampled rows at the current scores."""

    def add_trees(self) -> None:
        """Grow this iteration's trees, and add their leaf values, times the learning rate, to the scores."""

    def add_trees_with_line_search(self) -> bool:
        """Like `add_trees`, but scale each tree to minimise the loss. Return whether any step was negligible."""

    def get_scores(self, rows: Ints) -> Floats2D:
        """Return the raw scores of `rows`, of shape (n_outputs, len(rows))."""

    def replay_trees(self, trees: TreeEnsemble, tables: Sequence[Table]) -> None:
        """Add the predictions of a checkpoint's `trees` to the scores. `tables` are those that were binned."""

    def extract_trees(self) -> TreeEnsemble:
        """Remove and return the trees that were added since the last call."""


# Takes the labels of the first rows, and the initial scores of all rows, which the backend may overwrite.
BackendFactory = Callable[[LabelData, Floats2D, BoosterParams], TrainingBackend]


def validate_device(device: str, objective: Objective, params: BoosterParams) -> None:
    """Raise `ValueError` if the backend for `device` does not support this fit."""
    if device == "cpu":
        return
    if objective.row_derivatives is None:
        unsupported = "a loss that is computed in Python"
    elif params.line_search:
        unsupported = "line_search=True"
    elif is_distributed():
        unsupported = "Dask collections"
    else:
        return
    raise ValueError(f"device={device!r} does not support {unsupported}. Use device='cpu'.")


def open_backend_factory(
    device: str,
    bins: BinnedMatrix,
    problem: BoostingProblem,
    params: BoosterParams,
    booster_count: int,
    thread_count: int,
) -> AbstractContextManager[BackendFactory]:
    """Prepare `bins` on `device`, which is "cpu", "cuda" or "cuda:N", for up to `booster_count` backends at a time."""
    if device == "cpu":
        return _open_cpu_backend_factory(bins, problem, params, thread_count)
    from boscage.training.gbdt.cuda.backend import open_cuda_backend_factory  # needs the extra

    return open_cuda_backend_factory(int(device.partition(":")[2] or 0), bins, problem, params, booster_count)


@contextmanager
def _open_cpu_backend_factory(
    bins: BinnedMatrix, problem: BoostingProblem, params: BoosterParams, thread_count: int
) -> Iterator[BackendFactory]:
    """Lay out `bins` for histogram construction, and start the threads. The factory's backends share both."""
    backend_class = CpuSketchBackend if problem.has_vector_leaves else CpuBackend
    element_count = (bins.dense_columns.size + len(bins.entry_rows)) * problem.objective.n_outputs
    with create_thread_pool(thread_count if element_count >= _MIN_ELEMENTS_FOR_THREADS else 1) as pool:
        groups = create_feature_groups(bins, problem.channel_count, params.min_samples_leaf, pool)
        yield partial(backend_class, groups, pool, problem)
