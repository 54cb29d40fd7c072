"""Index arithmetic for segmented arrays: as in the CSR format, segment `i` is `offsets[i]:offsets[i + 1]`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Return the `len(lengths) + 1` offsets of consecutive segments with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def compute_segment_ids(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the index of the segment that contains each element."""
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


def gather_segments(
    offsets: NDArray[np.int64], segments: NDArray[np.integer]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the offsets of `segments` after concatenation, and the original index of each of their elements."""
    lengths = offsets[segments + 1] - offsets[segments]
    new_offsets = compute_offsets(lengths)
    return new_offsets, np.arange(new_offsets[-1]) + np.repeat(offsets[segments] - new_offsets[:-1], lengths)


def ceil_divide(numerator: int, denominator: int) -> int:
    """Return `numerator / denominator`, rounded up, in integer arithmetic."""
    return (numerator + denominator - 1) // denominator


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_divide(value, multiple) * multiple
