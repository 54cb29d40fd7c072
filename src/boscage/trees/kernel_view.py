"""The representation of tree ensembles and tables that kernels receive."""

from collections.abc import Callable
from typing import Any

import numpy as np

from boscage.data.table import DenseTable, Table
from boscage.jit.structs import Bools, Floats, Floats2D, Int32s, Ints, Struct
from boscage.trees.model import TreeEnsemble

# The layout of one split in `TreeArrays.splits`. The right child follows the left child.
SPLIT_SIZE = 4
SPLIT_FEATURE, SPLIT_TEST, SPLIT_LEFT, SPLIT_RIGHT = range(SPLIT_SIZE)


class TreeArrays(Struct):
    """The arrays of a `TreeEnsemble` that kernels read, under the same names."""

    categorical: Bools
    cut_starts: Ints
    cuts: Floats
    set_starts: Ints
    set_codes: Int32s
    split_starts: Ints
    splits: Int32s  # A flat view with `SPLIT_SIZE` elements for each split.
    missing_left: Bools
    values: Floats2D
    value_rows: Int32s
    first_outputs: Int32s


def get_tree_arrays(trees: TreeEnsemble) -> TreeArrays:
    """Return the cached `TreeArrays` of `trees`, which shares their memory."""
    return trees.get_cached(TreeArrays, _create_tree_arrays)


def _create_tree_arrays(trees: TreeEnsemble) -> TreeArrays:
    fields = {name: getattr(trees, name) for name in TreeArrays.__annotations__}
    fields["splits"] = trees.splits.view(np.int32)
    return TreeArrays(**fields)


def call_table_kernel(
    table: Table, dense_kernel: Callable[..., None], sparse_kernel: Callable[..., None], *arguments: Any
) -> None:
    """Call the kernel for the storage format of `table` with `arguments`, followed by the table's arrays."""
    if isinstance(table, DenseTable):
        dense_kernel(*arguments, table.layout)
    else:
        sparse_kernel(*arguments, table.matrix.indptr, table.matrix.indices, table.matrix.data)
