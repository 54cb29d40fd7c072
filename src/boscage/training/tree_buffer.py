"""Accumulate trees whose splits refer to bins, and convert them to a `TreeEnsemble`, whose splits refer to values.

A node is written with its `parent_child_offset`: the offset in `TreeBuffer.splits` of the parent's field that receives
the node's index. So nodes can be written in any order in which parents precede their children.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import count_trailing_zeros
from boscage.jit.structs import Bools, Floats, Floats2D, Int32s, Ints, Ints2D, Struct
from boscage.training.bin_mapper import BinMapper
from boscage.training.split_finder import (
    BIN_SET_WORDS,
    FEATURE,
    GAIN_KEY,
    LEFT_BINS,
    THRESHOLD_BIN,
    UNSEEN_BINS,
    has_bin,
)
from boscage.training.split_gain import unpack_gain
from boscage.trees.model import SPLIT_DTYPE, TreeEnsemble
from boscage.utils.offsets import compute_offsets, compute_segment_ids

NOT_ONE_HOT = -1
NO_PARENT = -1  # the `parent_child_offset` of a root

# `splits` is a flat int32 array with the fields of `SPLIT_DTYPE` for each split.
SPLIT_FIELD_COUNT = 4
_FEATURE_FIELD, _TEST_FIELD, LEFT_CHILD_FIELD, RIGHT_CHILD_FIELD = range(SPLIT_FIELD_COUNT)


class BinnedTrees(NamedTuple):
    """A sequence of trees whose splits refer to bins.

    A *one-hot* leaf outputs 1 for one class and 0 for the others, and has no row in `values`.
    """

    split_counts: Ints  # by tree
    first_outputs: Int32s  # by tree
    splits: Int32s  # the fields of `SPLIT_DTYPE`, with a bin as the test
    missing_left: Bools
    log_gains: NDArray[np.float32]
    bin_sets: Ints2D  # one for each categorical split, in order
    leaf_weights: NDArray[np.float32]
    one_hot_classes: Int32s  # by leaf: its class, or `NOT_ONE_HOT`
    values: Floats2D  # one row for each leaf that is not one-hot


class TreeBuffer(Struct):
    """Growable arrays to which compiled code appends trees. Python must `reserve` capacity before each kernel call."""

    bin_mapper: BinMapper
    gain_unit: float = 1.0  # converts a gain from the fixed-point units of the current tree
    weight_unit: float = 1.0  # the same for a leaf's weight
    n_trees: int = 0
    n_splits: int = 0
    n_leaves: int = 0
    n_bin_sets: int = 0
    n_values: int = 0
    split_starts: Ints  # by tree
    first_outputs: Ints  # by tree
    splits: Int32s  # the fields of `SPLIT_DTYPE` for each split
    missing_left: Bools
    gains: Floats
    bin_sets: Ints2D
    leaf_weights: Floats
    one_hot_classes: Int32s
    values: Floats2D

    def reserve(self, tree_count: int, leaf_count: int) -> None:
        """Ensure capacity for `tree_count` more trees with `leaf_count` leaves in total."""
        if self.n_trees + tree_count >= len(self.split_starts):
            self._resize_arrays(2 * (self.n_trees + tree_count), "split_starts", "first_outputs")
        if self.n_leaves + leaf_count > len(self.values):
            capacity = 2 * self.n_leaves + leaf_count
            self._resize_arrays(capacity, "missing_left", "gains", "leaf_weights", "one_hot_classes", "values")
            self._resize_arrays(SPLIT_FIELD_COUNT * capacity, "splits")
            self._resize_arrays(capacity if self.bin_mapper.categorical.any() else 0, "bin_sets")

    def _resize_arrays(self, length: int, *field_names: str) -> None:
        for name in field_names:
            array = getattr(self, name)
            resized = np.empty((length, *array.shape[1:]), array.dtype)
            resized[: len(array)] = array
            setattr(self, name, resized)

    def extract_trees(self) -> BinnedTrees:
        """Return a copy of the trees written so far, and clear the buffer."""
        trees = BinnedTrees(
            split_counts=np.diff(self.split_starts[: self.n_trees], append=self.n_splits),
            first_outputs=self.first_outputs[: self.n_trees].astype(np.int32),
            splits=self.splits[: SPLIT_FIELD_COUNT * self.n_splits].copy(),
            missing_left=self.missing_left[: self.n_splits].copy(),
            log_gains=np.log(self.gains[: self.n_splits].clip(1e-300, 1e300)).astype(np.float32),
            bin_sets=self.bin_sets[: self.n_bin_sets].copy(),
            leaf_weights=self.leaf_weights[: self.n_leaves].astype(np.float32),
            one_hot_classes=self.one_hot_classes[: self.n_leaves].copy(),
            values=self.values[: self.n_values].copy(),
        )
        self.clear()
        return trees

    def clear(self) -> None:
        self.n_trees = self.n_splits = self.n_leaves = self.n_bin_sets = self.n_values = 0


def create_tree_buffer(bin_mapper: BinMapper, leaf_size: int) -> TreeBuffer:
    """Return an empty buffer for trees with `leaf_size` values per leaf."""
    return TreeBuffer(
        bin_mapper=bin_mapper,
        split_starts=np.empty(0, np.int64),
        first_outputs=np.empty(0, np.int64),
        splits=np.empty(0, np.int32),
        missing_left=np.empty(0, bool),
        gains=np.empty(0),
        bin_sets=np.empty((0, BIN_SET_WORDS), np.int64),
        leaf_weights=np.empty(0),
        one_hot_classes=np.empty(0, np.int32),
        values=np.empty((0, leaf_size)),
    )


@inline
def start_tree(buffer: TreeBuffer, first_output: int) -> None:
    """Begin a tree whose leaf values are added to the outputs from index `first_output`."""
    buffer.split_starts[buffer.n_trees] = buffer.n_splits
    buffer.first_outputs[buffer.n_trees] = first_output
    buffer.n_trees += 1


@inline
def write_split(buffer: TreeBuffer, parent_child_offset: int, split: Ints, left_is_heavier: bool) -> tuple[int, int]:
    """Append `split`, and return the `parent_child_offset` of its left and of its right child.

    The unseen bins of `split` are first assigned to the heavier child, in place.
    """
    for word in range(BIN_SET_WORDS):
        unseen_bins = split[UNSEEN_BINS + word]
        split[LEFT_BINS + word] = (split[LEFT_BINS + word] & ~unseen_bins) | (unseen_bins if left_is_heavier else 0)
    index = buffer.n_splits
    feature = split[FEATURE]
    missing_bin = buffer.bin_mapper.bin_counts[feature] - 1
    is_swapped = 0
    if buffer.bin_mapper.categorical[feature]:
        # The model sends unlisted categories right, so the children are swapped if the overflow bin goes left.
        is_swapped = has_bin(split, LEFT_BINS, missing_bin - 1)
        for word in range(BIN_SET_WORDS):
            buffer.bin_sets[buffer.n_bin_sets, word] = split[LEFT_BINS + word] ^ -is_swapped
        buffer.n_bin_sets += 1
    offset = SPLIT_FIELD_COUNT * index
    buffer.splits[offset + _FEATURE_FIELD] = feature
    buffer.splits[offset + _TEST_FIELD] = split[THRESHOLD_BIN]
    buffer.missing_left[index] = has_bin(split, LEFT_BINS, missing_bin) != is_swapped
    buffer.gains[index] = unpack_gain(split[GAIN_KEY]) * buffer.gain_unit
    if parent_child_offset != NO_PARENT:
        buffer.splits[parent_child_offset] = index - buffer.split_starts[buffer.n_trees - 1]
    buffer.n_splits += 1
    return offset + LEFT_CHILD_FIELD + is_swapped, offset + RIGHT_CHILD_FIELD - is_swapped


@inline
def write_leaf(buffer: TreeBuffer, parent_child_offset: int, weight: int, one_hot_class: int) -> int:
    """Append a leaf. If `one_hot_class` is `NOT_ONE_HOT`, the caller must fill the returned row of `buffer.values`."""
    index = buffer.n_leaves
    tree = buffer.n_trees - 1
    buffer.leaf_weights[index] = weight * buffer.weight_unit
    buffer.one_hot_classes[index] = one_hot_class
    if parent_child_offset != NO_PARENT:
        first_leaf = buffer.split_starts[tree] + tree  # each earlier tree has one more leaf than splits
        buffer.splits[parent_child_offset] = ~(index - first_leaf)
    buffer.n_leaves += 1
    buffer.n_values += one_hot_class == NOT_ONE_HOT
    return buffer.n_values - 1


def build_ensemble(bin_mapper: BinMapper, batches: Sequence[BinnedTrees], n_outputs: int) -> TreeEnsemble:
    """Concatenate `batches`, and replace their bins with threshold values and category codes."""
    trees = BinnedTrees(*map(np.concatenate, zip(*batches, strict=True)))
    splits = trees.splits.view(SPLIT_DTYPE)
    features = splits["feature"].astype(np.intp)
    tests = splits["test"]
    is_categorical = bin_mapper.categorical[features]
    numeric_splits = ~is_categorical if is_categorical.any() else slice(None)
    set_offsets, set_codes = _build_category_sets(bin_mapper, features[is_categorical], trees.bin_sets)
    tests[is_categorical] = np.arange(len(trees.bin_sets))
    threshold_offsets, thresholds, tests[numeric_splits] = _select_used_thresholds(
        bin_mapper, features[numeric_splits], tests[numeric_splits]
    )

    values = trees.values
    value_rows = np.empty(0, np.int32)
    if len(values) < len(trees.one_hot_classes):  # the one-hot leaves refer to the rows of one identity matrix
        leaf_size = values.shape[1]
        value_rows = trees.one_hot_classes
        value_rows[value_rows == NOT_ONE_HOT] = np.arange(leaf_size, leaf_size + len(values))
        values = np.concatenate([np.eye(leaf_size), values])
    return TreeEnsemble(
        n_outputs=n_outputs,
        categorical=bin_mapper.categorical,
        cut_starts=threshold_offsets,
        cuts=thresholds,
        set_starts=set_offsets,
        set_codes=set_codes,
        split_starts=compute_offsets(trees.split_counts),
        splits=splits,
        missing_left=trees.missing_left,
        log_gains=trees.log_gains,
        leaf_weights=trees.leaf_weights,
        values=values,
        value_rows=value_rows,
        first_outputs=trees.first_outputs,
    )


def _select_used_thresholds(bin_mapper: BinMapper, features: Ints, bins: Int32s) -> tuple[Ints, Floats, Ints]:
    """Return the offsets by feature and the values of the used thresholds, and each split's index in its feature's."""
    threshold_indices = bin_mapper.threshold_offsets[features] + bins
    is_used = np.zeros(len(bin_mapper.thresholds), bool)
    is_used[threshold_indices] = True
    used_indices = np.flatnonzero(is_used)
    used_features = bin_mapper.threshold_offsets.searchsorted(used_indices, "right") - 1
    offsets = compute_offsets(np.bincount(used_features, minlength=len(bin_mapper.categorical)))
    new_indices = np.empty(len(is_used), np.int64)  # only the used elements are accessed
    new_indices[used_indices] = np.arange(len(used_indices)) - offsets[used_features]
    return offsets, bin_mapper.thresholds[used_indices], new_indices[threshold_indices]


def _build_category_sets(bin_mapper: BinMapper, features: Ints, bin_sets: Ints2D) -> tuple[Ints, Int32s]:
    """Return the offsets and the codes of the categories in each of `bin_sets`, which split on `features`."""
    if not len(features):
        return np.zeros(1, np.int64), np.empty(0, np.int32)
    category_features = compute_segment_ids(bin_mapper.category_offsets)
    dedicated_bin_counts = np.where(bin_mapper.categorical, bin_mapper.bin_counts - 2, 0)
    has_dedicated_bin = bin_mapper.category_bins < dedicated_bin_counts[category_features]
    bin_codes = np.flatnonzero(has_dedicated_bin) - bin_mapper.category_offsets[category_features[has_dedicated_bin]]
    set_codes = np.empty(np.bitwise_count(bin_sets.view(np.uint64)).sum(dtype=np.int64), np.int32)
    set_offsets = np.zeros(len(features) + 1, np.int64)
    bin_offsets = compute_offsets(dedicated_bin_counts)
    _decode_bin_sets(bin_sets, features, bin_offsets, bin_codes.astype(np.int32), set_offsets, set_codes)
    return set_offsets, set_codes[: set_offsets[-1]].copy()


@kernel
def _decode_bin_sets(
    bin_sets: Ints2D, features: Ints, bin_offsets: Ints, bin_codes: Int32s, set_offsets: Ints, set_codes: Int32s
) -> None:
    """Fill `set_offsets` and `set_codes`. `bin_codes` holds the category of each dedicated bin, by feature."""
    code_count = 0
    for index in range(len(features)):
        feature_codes = bin_codes[bin_offsets[features[index]] : bin_offsets[features[index] + 1]]
        for word in range(BIN_SET_WORDS):
            bits = bin_sets[index, word]
            while bits and 64 * word + count_trailing_zeros(bits) < len(feature_codes):
                set_codes[code_count] = feature_codes[64 * word + count_trailing_zeros(bits)]
                code_count += 1
                bits &= bits - 1
        set_offsets[index + 1] = code_count
