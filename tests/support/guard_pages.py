"""Place arrays between inaccessible pages, so that a kernel that reads out of bounds crashes the test.

NUMBA_BOUNDSCHECK covers indexing, `load_unchecked`, `store_unchecked` and vector accesses, also for a `Struct`'s
fields. It cannot cover `load_from_address`, with which kernels read a user's columns and strings without copying them.
"""

import ctypes
import mmap
import os

import numpy as np

from boscage.utils.offsets import round_up

_PROT_NONE = 0


def copy_with_guard_pages(array, align_to_end=True):
    """Return a C-contiguous copy of `array` between two guard pages, or an ordinary copy on a non-POSIX system.

    The copy is adjacent to the page after it if `align_to_end`, otherwise to the page before it.
    """
    if os.name != "posix":
        return array.copy()
    padded_size = round_up(array.nbytes, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, padded_size + 2 * mmap.PAGESIZE), np.uint8)
    for guard_offset in 0, mmap.PAGESIZE + padded_size:
        guard_address = ctypes.c_void_p(memory.ctypes.data + guard_offset)
        assert ctypes.CDLL(None).mprotect(guard_address, mmap.PAGESIZE, _PROT_NONE) == 0
    leading_padding = padded_size - array.nbytes if align_to_end else 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + leading_padding)
    copy[...] = array
    return copy
