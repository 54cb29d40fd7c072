"""Index lookup tables with long columns of category codes, where -1 denotes a missing value.

NumPy first widens the codes to 64 bits, and takes five times as long as these kernels in total.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.jit.decorators import kernel

_MIN_KERNEL_ROWS = 20_000  # fewer rows do not amortize loading the kernel, of which each code dtype has one


def look_up_codes(table: NDArray[Any], codes: NDArray[np.integer]) -> NDArray[Any]:
    """Return `table[codes]`. The caller must have checked that `codes` are in range."""
    if len(codes) < _MIN_KERNEL_ROWS:
        return table.take(codes)
    out = np.empty(len(codes), table.dtype)
    _gather_by_code(table, _as_read_only(codes), out)
    return out


def find_row_per_code(codes: NDArray[np.integer], n_codes: int) -> NDArray[np.intp]:
    """Return, for each code in `range(n_codes)`, the index of a row that has it, or -1 if none does.

    Raises ValueError if a code is out of range.
    """
    row_per_code = np.full(n_codes + 1, -1, np.intp)  # the extra element receives the code -1
    if len(codes) < _MIN_KERNEL_ROWS:
        check_codes(codes, n_codes)
        row_per_code[codes] = np.arange(len(codes))
    elif not _scatter_row_indices(row_per_code, _as_read_only(codes)):
        raise _create_code_range_error(codes, n_codes)
    return row_per_code[:-1]


def check_codes(codes: NDArray[np.integer], n_codes: int) -> None:
    """Raise ValueError unless every code is in `[-1, n_codes)`."""
    if len(codes) and not -1 <= int(codes.min()) <= int(codes.max()) < n_codes:
        raise _create_code_range_error(codes, n_codes)


def compile_lookup_kernels() -> None:
    """Compile the kernels for every code dtype that pandas, Polars or Arrow uses."""
    for dtype in np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32:
        codes: NDArray[Any] = np.zeros(_MIN_KERNEL_ROWS, dtype)
        find_row_per_code(codes, 1)
        look_up_codes(np.zeros(1, np.int32), codes)
        look_up_codes(np.zeros(1, np.float32), codes)


def _create_code_range_error(codes: NDArray[np.integer], n_codes: int) -> ValueError:
    return ValueError(
        f"A categorical column of X is damaged: its codes must be from -1 to {n_codes - 1}; "
        f"got codes from {codes.min()} to {codes.max()}. Rebuild the column."
    )


def _as_read_only(codes: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return `codes` as a contiguous, read-only array.

    Libraries differ in writability and strides, and Numba would compile each variant separately.
    """
    view = np.ascontiguousarray(codes).view()
    view.flags.writeable = False
    return view


@kernel
def _gather_by_code(table: NDArray[Any], codes: NDArray[np.integer], out: NDArray[Any]) -> None:
    for row in range(len(codes)):
        out[row] = table[codes[row]]


@kernel
def _scatter_row_indices(row_per_code: NDArray[np.intp], codes: NDArray[np.integer]) -> bool:
    """Set `row_per_code[codes[row]] = row` for every row, or return False at the first code that is out of range.

    This is the bounds check for `_gather_by_code`: every library's codes pass through here before they are looked up.
    """
    for row in range(len(codes)):
        code = np.int64(codes[row])
        if not -1 <= code < len(row_per_code) - 1:
            return False
        row_per_code[code] = row
    return True
