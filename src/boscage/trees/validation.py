"""Validation of tree ensembles from external sources, because kernels do not check their indices."""

from typing import Any

import numpy as np

from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.structs import Bools, Bytes, Int32s, Ints
from boscage.trees.kernel_view import SPLIT_FEATURE, SPLIT_LEFT, SPLIT_SIZE, SPLIT_TEST, TreeArrays, get_tree_arrays
from boscage.trees.model import ARRAY_DTYPES, TreeEnsemble

_VALID, _INVALID_OFFSETS, _INVALID_ORDER, _INVALID_TEST, _INVALID_CHILD, _INVALID_LEAF = range(6)
_ERROR_MESSAGES = {
    _INVALID_OFFSETS: "cut_starts, set_starts or split_starts does not partition its array",
    _INVALID_ORDER: "cuts or set_codes is not strictly ascending within a segment, or a code is negative",
    _INVALID_TEST: "a split's feature or test is out of range",
    _INVALID_CHILD: "a split's child is out of range, precedes its parent, or has two parents",
    _INVALID_LEAF: "an element of value_rows or first_outputs is out of range",
}


def validate_trees(trees: TreeEnsemble) -> None:
    """Raise `ValueError` unless every path from a root stays within the arrays and ends at a finite leaf value."""
    for name in ARRAY_DTYPES:
        ndim = getattr(trees, name).ndim
        expected_ndim = 2 if name == "values" else 1
        if ndim != expected_ndim:
            raise _create_error(f"{name} must have {expected_ndim} dimensions; got {ndim}")
    split_count = len(trees.splits)
    leaf_count = trees.n_leaves
    if leaf_count >= 2**31:
        raise _create_error(f"n_leaves must be below 2**31; got {leaf_count}")
    expected_lengths = {
        "cut_starts": trees.n_features + 1,
        "split_starts": trees.n_trees + 1,
        "missing_left": split_count,
        "log_gains": split_count,
        "leaf_weights": leaf_count,
        "value_rows" if len(trees.value_rows) else "values": leaf_count,
    }
    for name, expected_length in expected_lengths.items():
        length = len(getattr(trees, name))
        if length != expected_length:
            raise _create_error(f"{name} must have length {expected_length}; got {length}")
    if not 1 <= trees.leaf_size <= trees.n_outputs < 2**31:
        raise _create_error(
            f"expected 1 <= leaf_size <= n_outputs < 2**31; got leaf_size={trees.leaf_size} and "
            f"n_outputs={trees.n_outputs}"
        )
    if not np.isfinite(trees.values).all():
        raise _create_error("values contains NaN or infinity")
    if not (_has_boolean_bytes(trees.categorical) and _has_boolean_bytes(trees.missing_left)):
        raise _create_error("categorical or missing_left contains a byte other than 0 and 1")
    is_visited = np.zeros(split_count + leaf_count, np.uint8)
    status = _check_structure(get_tree_arrays(trees), trees.n_outputs, is_visited)
    if status != _VALID:
        raise _create_error(_ERROR_MESSAGES[status])


def _create_error(reason: str) -> ValueError:
    return ValueError(f"The trees are damaged: {reason}.")


def _has_boolean_bytes(flags: Bools) -> bool:
    return bool(flags.view(np.uint8).max(initial=0) <= 1)


@kernel
def _check_structure(trees: TreeArrays, output_count: int, is_visited: Bytes) -> int:
    """Return `_VALID` or the status of the first failed check. Each check relies on those before it.

    `is_visited` is scratch memory with a 0 for each node.
    """
    if not (
        _has_valid_offsets(trees.cut_starts, len(trees.cuts))
        and _has_valid_offsets(trees.set_starts, len(trees.set_codes))
        and _has_valid_offsets(trees.split_starts, len(trees.splits) // SPLIT_SIZE)
    ):
        return _INVALID_OFFSETS
    if not (
        _has_ascending_segments(trees.cut_starts, trees.cuts, -np.inf)
        and _has_ascending_segments(trees.set_starts, trees.set_codes, 0.0)
    ):
        return _INVALID_ORDER
    for split in range(len(trees.splits) // SPLIT_SIZE):
        feature = load_unchecked(trees.splits, SPLIT_SIZE * split + SPLIT_FEATURE)
        test = load_unchecked(trees.splits, SPLIT_SIZE * split + SPLIT_TEST)
        if not 0 <= feature < len(trees.categorical):
            return _INVALID_TEST
        threshold_count = load_unchecked(trees.cut_starts, feature + 1) - load_unchecked(trees.cut_starts, feature)
        test_count = len(trees.set_starts) - 1 if load_unchecked(trees.categorical, feature) else threshold_count
        if not 0 <= test < test_count:
            return _INVALID_TEST
    # If every child follows its parent and no node has two parents, the splits form a tree that contains every node.
    for tree in range(len(trees.first_outputs)):
        root = load_unchecked(trees.split_starts, tree)
        split_count = load_unchecked(trees.split_starts, tree + 1) - root
        for edge in range(2 * split_count):
            parent = edge >> 1
            child = load_unchecked(trees.splits, SPLIT_SIZE * (root + parent) + SPLIT_LEFT + (edge & 1))
            # In `is_visited`, a tree's leaves precede its root in reverse order.
            node = 2 * root + tree + split_count + 1 + child
            is_out_of_range = (child < ~split_count) | (child >= split_count) | ((child >= 0) & (child <= parent))
            if is_out_of_range or load_unchecked(is_visited, node):
                return _INVALID_CHILD
            store_unchecked(is_visited, node, 1)
    first_output_stop = output_count - trees.values.shape[1] + 1
    if _is_in_range(trees.value_rows, len(trees.values)) and _is_in_range(trees.first_outputs, first_output_stop):
        return _VALID
    return _INVALID_LEAF


@inline
def _has_valid_offsets(offsets: Ints, length: int) -> bool:
    """Return whether `offsets` is non-decreasing from 0 to `length`."""
    is_valid = (
        len(offsets) > 0 and load_unchecked(offsets, 0) == 0 and load_unchecked(offsets, len(offsets) - 1) == length
    )
    for segment in range(len(offsets) - 1):
        is_valid &= load_unchecked(offsets, segment) <= load_unchecked(offsets, segment + 1)
    return is_valid


@inline
def _has_ascending_segments(offsets: Ints, values: Any, min_value: float) -> bool:
    """Return whether each segment is strictly ascending and starts at `min_value` or above. NaN fails the check."""
    is_valid = True
    for segment in range(len(offsets) - 1):
        start = load_unchecked(offsets, segment)
        for index in range(start, load_unchecked(offsets, segment + 1)):
            value = load_unchecked(values, index)
            is_valid &= value >= min_value if index == start else value > load_unchecked(values, index - 1)
    return is_valid


@inline
def _is_in_range(values: Int32s, stop: int) -> bool:
    """Return whether every element of `values` is in `range(stop)`."""
    is_valid = True
    for index in range(len(values)):
        is_valid &= 0 <= load_unchecked(values, index) < stop
    return is_valid
