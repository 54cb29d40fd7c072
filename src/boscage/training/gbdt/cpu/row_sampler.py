"""The Bernoulli sample of rows that one iteration trains on."""

from boscage.jit.decorators import task
from boscage.jit.structs import Bools, Ints, Struct
from boscage.numerics.rng import draw_bernoulli, get_global_row_index
from boscage.parallel.thread_pool import ThreadPool
from boscage.utils.offsets import ceil_divide

_ROWS_PER_TASK = 2**13


class RowSampler(Struct):
    is_training_row: Bools
    global_row_indices: Ints
    fraction: float
    seed: int = 0
    is_sampled: Bools  # the output

    def draw_sample(self, seed: int, pool: ThreadPool) -> None:
        self.seed = seed
        pool.run(_draw_rows, self, ceil_divide(len(self.is_training_row), _ROWS_PER_TASK))


@task
def _draw_rows(sampler: RowSampler, index: int, thread: int) -> None:
    start = index * _ROWS_PER_TASK
    seed = sampler.seed
    fraction = sampler.fraction
    global_indices = sampler.global_row_indices
    is_training_row = sampler.is_training_row[start : start + _ROWS_PER_TASK]
    is_sampled = sampler.is_sampled[start:]
    for row in range(len(is_training_row)):
        global_index = get_global_row_index(global_indices, start + row)
        is_sampled[row] = is_training_row[row] & draw_bernoulli(seed, global_index, fraction)
