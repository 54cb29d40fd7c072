"""Counter-based random numbers: a draw is a hash of a seed and a counter, whichever thread or machine computes it."""

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.structs import Ints

# The constants of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


@kernel
def derive_seed(seed: int, counter: int) -> int:
    """Return a new seed: the high 63 bits of output `counter` of the SplitMix64 generator seeded with `seed`."""
    state = np.uint64(seed) + np.uint64(counter + 1) * _GOLDEN_GAMMA
    state = (state ^ (state >> np.uint64(30))) * _FIRST_MULTIPLIER
    state = (state ^ (state >> np.uint64(27))) * _SECOND_MULTIPLIER
    return np.int64((state ^ (state >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@inline
def draw_integer(seed: int, counter: int, stop: int) -> int:
    """Return a uniform integer in `range(stop)` from the high 32 bits of the hash. `stop` must be at most 2^31."""
    return ((derive_seed(seed, counter) >> 31) * stop) >> 32


@inline
def draw_bernoulli(seed: int, counter: int, probability: float) -> bool:
    """Return True with `probability`, from the high 53 bits of the hash."""
    return (derive_seed(seed, counter) >> 10) < int(probability * 2.0**53)


@inline
def get_global_row_index(global_row_indices: Ints, row: int) -> int:
    """Return the index of the local `row` among the rows of all workers. An empty mapping is the identity."""
    return global_row_indices[row] if len(global_row_indices) else row


def hash_row_indices(seed: int, row_count: int, global_row_indices: Ints) -> Ints:
    """Return a 63-bit hash of `seed` and the global index of each local row."""
    hashes = np.empty(row_count, np.int64)
    _fill_row_hashes(seed, global_row_indices, hashes)
    return hashes


@kernel
def _fill_row_hashes(seed: int, global_row_indices: Ints, hashes: Ints) -> None:
    for row in range(len(hashes)):
        hashes[row] = derive_seed(seed, get_global_row_index(global_row_indices, row))
