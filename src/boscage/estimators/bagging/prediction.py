"""Run the predictions of bagging members, on new rows or on each member's out-of-bag rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from boscage.data.indexing import select_subset
from boscage.estimators.bagging.fitting import BaggingMemberFitter, drop_identity_selection
from boscage.estimators.bagging.sampling import BaggingRowSampler
from boscage.estimators.meta.executor import Job, Result, map_members_on_threads
from boscage.estimators.meta.members import annotate_member_errors
from boscage.estimators.meta.outputs import average_by_row, compute_out_of_bag_score
from boscage.jit.structs import Floats, Ints
from boscage.parallel.thread_pool import resolve_thread_count

_MIN_ROWS_FOR_THREADS = 2000

OutputFunction = Callable[[Any, Any], Floats]  # called with a member and X; returns the member's output


def predict_members(job: Job[Result], members: list[Any], n_rows: int, n_jobs: int | None) -> Iterator[Result]:
    """Yield the result of `job` for each of `members`, in order. Threads are used only if `n_rows` is large enough."""
    core_count = resolve_thread_count(n_jobs) if n_rows >= _MIN_ROWS_FOR_THREADS else 1
    return map_members_on_threads(job, range(len(members)), members[0], core_count)


def evaluate_out_of_bag(
    fitter: BaggingMemberFitter,
    sampled_members: list[tuple[Any, Ints, BaggingRowSampler]],
    compute_output: OutputFunction,
    n_jobs: int | None,
) -> dict[str, Any]:
    """Return the out-of-bag "predictions" and their "score". Both keys are stored in model files.

    Each of `sampled_members` holds a member, its column indices and the sampler that drew its rows.
    """
    data = fitter.data
    n_rows = len(data.targets)

    def predict_out_of_bag(member_index: int, core_count: int) -> tuple[Ints, Floats | None]:
        member, columns, row_sampler = sampled_members[member_index]
        rows = np.flatnonzero(np.bincount(row_sampler.draw_rows(fitter.seed, member_index), minlength=n_rows) == 0)
        if not len(rows):
            return rows, None
        selected_columns = drop_identity_selection(columns, fitter.column_sampler.n_columns)
        with annotate_member_errors(member, member_index, "predict"):
            return rows, compute_output(member, select_subset(data.X, rows, selected_columns))

    results = predict_members(predict_out_of_bag, [member for member, _, _ in sampled_members], n_rows, n_jobs)
    predictions = average_by_row(((rows, outputs) for rows, outputs in results if outputs is not None), n_rows)
    score = compute_out_of_bag_score(predictions, data.targets, data.weights, fitter.is_classifier)
    return {"predictions": predictions, "score": score}
