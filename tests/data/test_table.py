"""Test the memory layout of `DenseTable` and the validation of `SparseTable`."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
import scipy.sparse

from boscage.data.table import KERNEL_DTYPES, DenseTable, SparseTable

VALUES = np.random.default_rng(0).integers(0, 100, size=(9, 6))
VIEW_FACTORIES = {
    "C": lambda array: array,
    "F": np.asfortranarray,
    "reversed": lambda array: array[::-1, ::-2],
    "broadcast": lambda array: np.broadcast_to(array[0], array.shape),
}


def read_through_layout(table):
    """Read `table` through the addresses in its `layout`, as a kernel does."""

    def load_value(row, address, stride, dtype_index):
        return np.ctypeslib.as_ctypes_type(KERNEL_DTYPES[dtype_index]).from_address(address + row * stride).value

    return np.array([[load_value(row, *column) for column in table.layout.tolist()] for row in range(table.n_rows)])


@pytest.mark.parametrize("make_view", VIEW_FACTORIES.values(), ids=VIEW_FACTORIES)
@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, bool])
def test_kernel_dtypes_are_read_in_place(dtype, make_view):
    matrix = make_view((VALUES % 2 if dtype is bool else VALUES).astype(dtype))
    for table in DenseTable.from_matrix(matrix), DenseTable.from_columns(list(matrix.T)):
        assert np.array_equal(read_through_layout(table), matrix)
        assert np.shares_memory(table.get_column(1), matrix)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "u4", "u8", "f2", "g", ">f4", ">f8", ">i8"])
def test_dtype_conversion_preserves_values(dtype):
    matrix = VALUES.astype(dtype)
    if matrix.dtype.kind in "iu" and matrix.itemsize < 8:
        matrix[0, 0] = np.iinfo(matrix.dtype).max
    assert np.array_equal(read_through_layout(DenseTable.from_matrix(matrix)), matrix)


def test_unaligned_column_is_copied_to_aligned_memory():
    records = np.array([(1, 2.5), (3, 4.5)], dtype="u1,f8")
    table = DenseTable.from_columns([records["f1"]])
    assert not (table.layout[0, :2] % ctypes.sizeof(ctypes.c_double)).any()
    assert table.get_column(0).tolist() == [2.5, 4.5]


@pytest.mark.parametrize("rows", [None, np.array([7, 0, 0, 3])])
@pytest.mark.parametrize(("dtype", "expected_dtype"), [("f4", "f4"), ("u1", "f4"), ("i4", "f8"), ("f8", "f8")])
def test_gather_values_returns_exact_contiguous_copy(dtype, expected_dtype, rows):
    matrix = np.asfortranarray(VALUES.astype(dtype))
    for table in DenseTable.from_matrix(matrix), DenseTable.from_columns(list(matrix.T)):
        gathered = table.gather_values(rows, slice(1, 4))
        assert np.array_equal(gathered, (matrix if rows is None else matrix[rows])[:, 1:4].T)
        assert gathered.dtype == expected_dtype
        assert gathered.flags.c_contiguous
        assert not np.shares_memory(gathered, matrix)


@pytest.mark.parametrize("copy_table", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_copied_table_references_copied_buffers(copy_table):
    matrix = VALUES.copy()
    copies = [copy_table(DenseTable.from_matrix(matrix)), copy_table(DenseTable.from_columns(list(matrix.T)))]
    matrix[:] = -1
    assert all(np.array_equal(read_through_layout(table), VALUES) for table in copies)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("container", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_every_sparse_format_converts_to_same_csr_matrix(container, sparse_format):
    dense = VALUES * (VALUES > 60)
    matrix = SparseTable.from_matrix(container(dense).asformat(sparse_format)).matrix
    assert isinstance(matrix, scipy.sparse.csr_array)
    assert matrix.dtype == np.float64
    assert np.array_equal(matrix.toarray(), dense)


def test_duplicate_entries_are_summed_without_mutating_input():
    original = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    original.has_canonical_format = True
    matrix = SparseTable.from_matrix(original).matrix
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([0, 2], [2.0, 5.0])
    assert (original.indices.tolist(), original.data.tolist()) == ([2, 0, 2], [1.0, 2.0, 4.0])


@pytest.mark.parametrize(
    ("sparse_format", "field", "values"),
    [
        ("csr", "indices", [0, 1, 3]),
        ("csr", "indices", [0, -1, 2]),
        ("csr", "indptr", [0, 9, 0, 0]),
        ("csr", "indptr", [0, 1, 2, 9]),
        ("csc", "indices", [0, 1, 10**6]),
        ("coo", "row", [0, 1, 10**6]),
    ],
)
def test_invalid_sparse_indices_are_rejected(sparse_format, field, values):
    matrix = scipy.sparse.eye_array(3, format=sparse_format)
    getattr(matrix, field)[:] = values
    with pytest.raises(ValueError, match="damaged"):
        SparseTable.from_matrix(matrix)
