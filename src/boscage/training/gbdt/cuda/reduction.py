"""Reductions that every thread of a block must call. `scratch` is a shared array with a word for each thread."""

from numba import cuda

from boscage.jit.structs import Ints
from boscage.training.gbdt.cuda.compiler import device_function


@device_function
def _reduce_block(scratch: Ints, value: int, is_maximum: bool) -> int:
    thread = cuda.threadIdx.x
    cuda.syncthreads()
    scratch[thread] = value
    distance = cuda.blockDim.x >> 1
    while distance:
        cuda.syncthreads()
        if thread < distance:
            other = scratch[thread + distance]
            scratch[thread] = max(scratch[thread], other) if is_maximum else scratch[thread] + other
        distance >>= 1
    return scratch[thread]


@device_function
def add_block_sum(scratch: Ints, value: int, totals: Ints, index: int) -> None:
    """Atomically add the sum of the block's values to `totals[index]`."""
    total = _reduce_block(scratch, value, False)
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(totals, index, total)


@device_function
def update_block_maximum(scratch: Ints, value: int, maxima: Ints, index: int) -> None:
    """Atomically raise `maxima[index]` to the maximum of the block's values."""
    maximum = _reduce_block(scratch, value, True)
    if cuda.threadIdx.x == 0:
        cuda.atomic.max(maxima, index, maximum)
