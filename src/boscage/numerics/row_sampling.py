"""Deterministic subsampling of rows, independent of how they are sharded among workers."""

import numpy as np

from boscage.jit.decorators import kernel
from boscage.jit.structs import Bools, Floats, Ints
from boscage.numerics.rng import draw_bernoulli, get_global_row_index
from boscage.parallel.collective import allreduce_sum, get_global_row_indices

_SEED = 0


def sample_rows(row_count: int, weights: Floats | None, sample_size: int) -> Ints:
    """Return the local indices of a sample of the rows with positive weight, independent of `random_state`.

    The sample has about `sample_size` rows over all workers. If there are no more than that, all are returned.
    """
    is_selected = np.ones(row_count, bool) if weights is None else weights > 0
    candidate_count = allreduce_sum(np.count_nonzero(is_selected))
    if candidate_count > sample_size:
        _subsample_mask(is_selected, get_global_row_indices(), sample_size / candidate_count)
    return np.flatnonzero(is_selected)


@kernel
def _subsample_mask(is_selected: Bools, global_row_indices: Ints, probability: float) -> None:
    """Keep each selected row with `probability`, in place."""
    for row in range(len(is_selected)):
        is_selected[row] &= draw_bernoulli(_SEED, get_global_row_index(global_row_indices, row), probability)
