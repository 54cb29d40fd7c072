"""Define the encoded tables that training and prediction read.

Every value is a number, and NaN means missing. A dense table references its columns in place, each with a separate
dtype and stride, so that encoding a numeric frame or array copies nothing; kernels read it with `read_column`. In a
sparse table, an entry that is not stored is 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_from_address, store_unchecked
from boscage.jit.structs import Floats, Ints2D

KERNEL_DTYPES = (np.float32, np.float64, np.uint8, np.int32, np.int64)  # the dtypes that `read_column` supports
_KERNEL_DTYPE_INDEX = {np.dtype(dtype): index for index, dtype in enumerate(KERNEL_DTYPES)}

# The columns of `DenseTable.layout`.
_ADDRESS, _STRIDE, _DTYPE_INDEX, _LAYOUT_FIELDS = range(4)


class DenseTable:
    """Numeric columns of equal length. Construct it with `from_matrix` or `from_columns`.

    `layout` has one row per column: the address of its first value, its stride in bytes, and the index of its dtype in
    `KERNEL_DTYPES`. The addresses are valid for the lifetime of the table.
    """

    __slots__ = ("_columns", "layout", "n_columns", "n_rows")

    def __init__(self, columns: NDArray[Any] | list[NDArray[Any]], layout: NDArray[np.int64]) -> None:
        self._columns = columns
        self.layout = layout
        self.n_columns = len(columns)
        self.n_rows = len(columns[0])

    @classmethod
    def from_matrix(cls, matrix: NDArray[Any]) -> DenseTable:
        """Wrap a (rows, columns) array, copying it only if kernels cannot read it in place."""
        if matrix.ndim != 2 or not matrix.shape[1]:
            raise ValueError(f"matrix must be a 2-D array with at least one column; got shape {matrix.shape}.")
        matrix = _as_kernel_dtype(matrix)
        layout = _build_relative_layout(matrix.shape[1], matrix.strides, _KERNEL_DTYPE_INDEX[matrix.dtype]).copy()
        addresses = layout[:, _ADDRESS]
        addresses += matrix.ctypes.data
        return cls(matrix.T, layout)

    @classmethod
    def from_columns(cls, columns: Sequence[NDArray[Any]]) -> DenseTable:
        """Wrap 1-D arrays, copying only those that kernels cannot read in place."""
        shapes = {column.shape for column in columns}
        if len(shapes) != 1 or columns[0].ndim != 1:
            raise ValueError(f"columns must be one or more 1-D arrays of equal length; got shapes {sorted(shapes)}.")
        arrays = [_as_kernel_dtype(column) for column in columns]
        layout = [(array.ctypes.data, array.strides[0], _KERNEL_DTYPE_INDEX[array.dtype]) for array in arrays]
        return cls(arrays, np.array(layout, dtype=np.int64))

    def get_column(self, index: int) -> NDArray[Any]:
        return self._columns[index]

    def gather_values(self, rows: NDArray[np.integer] | None, columns: slice) -> NDArray[np.floating]:
        """Copy the selected values into a new C-contiguous (columns, rows) array. `rows=None` selects all rows.

        The result is float32 if that represents the dtypes of `columns` exactly, and otherwise float64.
        """
        selected = self._columns[columns]
        if isinstance(selected, np.ndarray):
            values = selected if rows is None else selected.T[rows].T
            return np.array(values, dtype=np.result_type(np.float32, selected.dtype), order="C")
        dtype = np.result_type(np.float32, *{column.dtype for column in selected})
        out = np.empty((len(selected), self.n_rows if rows is None else len(rows)), dtype=dtype)
        for index, column in enumerate(selected):
            out[index] = column if rows is None else column[rows]
        return out

    def select_subset(self, rows: NDArray[np.integer] | None, columns: NDArray[np.integer] | None) -> DenseTable:
        """Return a table of `rows` and `columns`, where None selects all. Only selecting rows copies values."""
        if isinstance(self._columns, np.ndarray) and columns is None:
            return self if rows is None else DenseTable.from_matrix(self._columns.T[rows])
        selected = self._columns if columns is None else [self._columns[index] for index in columns]
        return DenseTable.from_columns([column if rows is None else column[rows] for column in selected])

    def replace_columns(self, source: DenseTable, columns: NDArray[np.integer]) -> DenseTable:
        """Return a table whose `columns` reference those of `source`, which has the same shape. No value is copied."""
        arrays = list(self._columns)
        layout = self.layout.copy()
        for index in columns.tolist():
            arrays[index] = source._columns[index]
            layout[index] = source.layout[index]
        return DenseTable(arrays, layout)

    def __reduce__(self) -> tuple[Any, ...]:
        # Rebuild `layout`, because its addresses are invalid for a copy and in another process.
        if isinstance(self._columns, np.ndarray):
            return DenseTable.from_matrix, (self._columns.T,)
        return DenseTable.from_columns, (self._columns,)


@dataclass(frozen=True, eq=False)
class SparseTable:
    """A float64 CSR matrix with contiguous arrays whose indices are in range, sorted and distinct within each row."""

    matrix: scipy.sparse.csr_array

    @classmethod
    def from_matrix(cls, matrix: Any) -> SparseTable:
        """Wrap a matrix in any SciPy sparse format, without copying its arrays if they are already canonical."""
        csr = to_validated_csr(matrix, np.float64)
        csr = scipy.sparse.csr_array(csr) if scipy.sparse.isspmatrix(csr) else csr
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        return cls(csr)

    @property
    def n_rows(self) -> int:
        return self.matrix.shape[0]

    @property
    def n_columns(self) -> int:
        return self.matrix.shape[1]

    def select_subset(self, rows: NDArray[np.integer] | None, columns: NDArray[np.integer] | None) -> SparseTable:
        """Return a table of `rows` and `columns`, where None selects all."""
        matrix = self.matrix if rows is None else self.matrix[rows]
        return SparseTable.from_matrix(matrix if columns is None else matrix[:, columns])


Table: TypeAlias = DenseTable | SparseTable


@inline
def read_column(layout: Ints2D, column: int, first_row: int, count: int, out: Floats, out_offset: int) -> None:
    """Copy `count` values of a `DenseTable` column, from `first_row` on, to `out[out_offset:]`."""
    stride = layout[column, _STRIDE]
    dtype_index = layout[column, _DTYPE_INDEX]
    address = layout[column, _ADDRESS] + first_row * stride
    # The branches follow the order of `KERNEL_DTYPES`.
    if dtype_index == 0:
        _copy_strided(address, stride, np.float32, count, out, out_offset)
    elif dtype_index == 1:
        _copy_strided(address, stride, np.float64, count, out, out_offset)
    elif dtype_index == 2:
        _copy_strided(address, stride, np.uint8, count, out, out_offset)
    elif dtype_index == 3:
        _copy_strided(address, stride, np.int32, count, out, out_offset)
    else:
        _copy_strided(address, stride, np.int64, count, out, out_offset)


@inline
def _copy_strided(address: int, stride: int, dtype: Any, count: int, out: Floats, out_offset: int) -> None:
    for row in range(count):
        store_unchecked(out, out_offset + row, load_from_address(address + row * stride, dtype))


def to_validated_csr(matrix: Any, dtype: Any) -> Any:
    """Return a shallow copy of a sparse `matrix` in CSR format, or raise ValueError if its indices are invalid.

    SciPy's slicing and conversions do not check indices, and its `check_format` mutates the matrix.
    """
    try:
        if matrix.format not in ("csr", "csc", "bsr"):
            coo = matrix.tocoo()
            return type(coo)((coo.data.astype(dtype), coo.coords), shape=coo.shape).tocsr()
        data = np.require(matrix.data, dtype, ("C", "A"))
        indices = np.require(matrix.indices, requirements=("C", "A"))
        indptr = np.require(matrix.indptr, requirements=("C", "A"))
        if (indptr[1:] < indptr[:-1]).any():  # `check_format` skips this check if the last pointer is 0
            raise ValueError("indptr must not decrease")
        copy = type(matrix)((data, indices, indptr), shape=matrix.shape)
        copy.check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"The sparse matrix is damaged ({error}). Rebuild it from its entries.") from error
    return copy.tocsr()


def _as_kernel_dtype(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` aligned and with one of `KERNEL_DTYPES`, copying it only if necessary."""
    if array.dtype in _KERNEL_DTYPE_INDEX and array.flags.aligned:
        return array
    if array.dtype == np.bool_:
        return array.view(np.uint8)
    with np.errstate(over="ignore"):  # a long double beyond the float64 range becomes infinite, which keeps the order
        return array.astype(_select_kernel_dtype(array.dtype))


@cache
def _select_kernel_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `dtype` in native byte order if kernels support it, or else float32 if that is exact, or else float64."""
    if dtype.kind not in "iuf":
        raise TypeError(f"A table requires a numeric dtype; got {dtype}.")
    native_dtype = dtype.newbyteorder("=")
    if native_dtype in _KERNEL_DTYPE_INDEX:
        return native_dtype
    return np.dtype(np.float32 if np.can_cast(native_dtype, np.float32) else np.float64)


@lru_cache(maxsize=16)
def _build_relative_layout(n_columns: int, strides: tuple[int, int], dtype_index: int) -> NDArray[np.int64]:
    """Build the layout of a matrix at address 0. It is cached because it would dominate a single-row prediction."""
    row_stride, column_stride = strides
    layout = np.empty((n_columns, _LAYOUT_FIELDS), dtype=np.int64)
    layout[:, _ADDRESS] = np.arange(n_columns) * column_stride
    layout[:, _STRIDE] = row_stride
    layout[:, _DTYPE_INDEX] = dtype_index
    return layout
