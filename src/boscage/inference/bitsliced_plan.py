"""Preparation of trees for bitsliced prediction. `bitsliced` and `bitsliced_masks` define the terms."""

from typing import Any

import numpy as np

from boscage.data.table import Table
from boscage.inference.bitsliced import (
    ALL_ROWS_MASK,
    FIRST_FEATURE_MASK,
    MAX_ONE_BYTE_LEAVES,
    PREFIX_INDEX_BITS,
    BitslicedState,
    predict_bitsliced_dense,
    predict_bitsliced_sparse,
)
from boscage.inference.bitsliced_masks import BLOCK_ROWS, MASK_WORDS, NIBBLE_MASKS, TILE_FEATURES, MaskBlock
from boscage.jit.structs import Floats2D, Ints, Ints2D, allocate_aligned_zeros
from boscage.numerics.bin_lookup import build_bin_lookup_table
from boscage.trees.kernel_view import call_table_kernel
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import compute_offsets, compute_segment_ids, gather_segments

_GROUP_BYTES = 20_000  # A group's leaf codes and values stay in the L1 cache.
_MIN_GROUP_TREES = 4
_MASK_INDEX_BITS = 32
_VALUE_ROW_PADDING = 8  # Without padding, the rows of `MaskBlock.values` would be 4 KB apart and alias in the cache.
_MIDDLE, _START = 0, 1  # Columns of the leaf ranges that `_compute_leaf_ranges` returns.


class BitslicedPlan:
    """The read-only arrays of the bitsliced engine for one ensemble."""

    block_rows = BLOCK_ROWS

    def __init__(self, trees: TreeEnsemble) -> None:
        split_masks, self._block_fields = _plan_split_masks(trees)
        self.columns = self._block_fields["lookup_table"].columns
        split_order, leaf_ranges = _compute_leaf_ranges(trees)
        self._state_fields = _plan_leaf_values(trees, leaf_ranges)
        leaf_counts = np.diff(trees.split_starts) + 1
        # The prefix mask after a tree's last leaf contains every row.
        leaf_ranges[leaf_ranges == leaf_counts[compute_segment_ids(trees.split_starts), None]] = ALL_ROWS_MASK
        packed_splits = (np.column_stack([leaf_ranges, split_masks]) << (PREFIX_INDEX_BITS * np.arange(4))).sum(axis=1)
        self._state_fields |= {"packed_splits": packed_splits[split_order], "split_offsets": trees.split_starts}

    def create_workspace(self, retained_block_count: int = 0) -> BitslicedState:
        """Allocate one thread's state. See `BitslicedState` for `retained_block_count`."""
        if retained_block_count:
            buffer_count = retained_block_count * len(self._state_fields["tree_order"])
        else:
            buffer_count = np.diff(self._state_fields["group_offsets"]).max()
        code_planes = allocate_aligned_zeros(buffer_count * self._state_fields["code_bytes"] * 8 * MASK_WORDS, np.int64)
        return BitslicedState(
            **self._state_fields,
            block=self._create_mask_block(),
            retained_block_count=retained_block_count,
            code_planes=code_planes,
            codes=code_planes.view(np.uint8),
            code_words=code_planes.view(np.uint32),
            scores=allocate_aligned_zeros(BLOCK_ROWS, np.float64),
        )

    @staticmethod
    def run(state: BitslicedState, table: Table, out: Floats2D, start_row: int, stop_row: int) -> None:
        call_table_kernel(table, predict_bitsliced_dense, predict_bitsliced_sparse, state, out, start_row, stop_row)

    def get_leaf_values(self) -> Floats2D:
        """Return the leaf values by position in the tree order and by leaf code. `leaf_size` must be 1."""
        return self._state_fields["scalar_values"].reshape(-1, self._state_fields["code_count"])

    def _create_mask_block(self) -> MaskBlock:
        union_count = len(self._block_fields["operand_offsets"]) - 1
        masks = allocate_aligned_zeros((self._block_fields["mask_offsets"][-1] + union_count) * MASK_WORDS, np.int64)
        masks[ALL_ROWS_MASK * MASK_WORDS : (ALL_ROWS_MASK + 1) * MASK_WORDS] = -1
        index_planes = allocate_aligned_zeros(_MASK_INDEX_BITS * MASK_WORDS, np.int64)
        return MaskBlock(
            **self._block_fields,
            masks=masks,
            values=allocate_aligned_zeros((TILE_FEATURES, BLOCK_ROWS + _VALUE_ROW_PADDING), np.float64),
            bins=allocate_aligned_zeros(2 * BLOCK_ROWS, np.int32),
            index_planes=index_planes,
            index_bytes=index_planes.view(np.uint8),
            nibble_masks=allocate_aligned_zeros(NIBBLE_MASKS * MASK_WORDS, np.int64),
        )


def _plan_split_masks(trees: TreeEnsemble) -> tuple[Ints, dict[str, Any]]:
    """Return the index of each split's mask, and the read-only fields of `MaskBlock`.

    A numeric column gets one threshold for each combination of a threshold and a direction for missing values that a
    split uses. A categorical column gets one just below and one at each used code, so that the code has a separate bin.
    """
    split_columns = trees.splits["feature"].astype(np.int64)
    tests = trees.splits["test"]
    is_categorical = trees.categorical[split_columns]

    # A numeric key is an index into `trees.cuts`, with `missing_left` appended as the lowest bit.
    split_keys = 2 * (trees.cut_starts[split_columns] + tests) + trees.missing_left
    numeric_keys, numeric_key_indices = np.unique(split_keys[~is_categorical], return_inverse=True)
    numeric_columns = np.searchsorted(trees.cut_starts, numeric_keys >> 1, "right") - 1

    # A category key has the column in its high half and the code in its low half.
    code_offsets, code_indices = gather_segments(trees.set_starts, tests[is_categorical])
    code_keys = (np.repeat(split_columns[is_categorical], np.diff(code_offsets)) << 32) | trees.set_codes[code_indices]
    category_keys, category_key_indices = np.unique(code_keys, return_inverse=True)
    codes = (category_keys & 0xFFFFFFFF).astype(np.float64)
    category_thresholds = np.column_stack([np.nextafter(codes, -np.inf), codes]).ravel()

    thresholds = np.concatenate([trees.cuts[numeric_keys >> 1], category_thresholds])
    threshold_columns = np.concatenate([numeric_columns, np.repeat(category_keys >> 32, 2)])
    threshold_order = np.argsort(threshold_columns, kind="stable")
    columns = np.unique(split_columns)
    threshold_features = np.searchsorted(columns, threshold_columns)
    threshold_counts = np.bincount(threshold_features, minlength=len(columns))
    # A feature has one mask for its missing rows, and one more bin than it has thresholds.
    mask_offsets = FIRST_FEATURE_MASK + compute_offsets(threshold_counts + 2)
    threshold_masks = FIRST_FEATURE_MASK + np.argsort(threshold_order) + 2 * threshold_features + 1
    includes_missing = np.zeros(mask_offsets[-1], np.bool_)
    includes_missing[threshold_masks[: len(numeric_keys)]] = numeric_keys & 1
    includes_missing[mask_offsets[:-1]] = True

    # The operands of a set are the masks of its codes, preceded by that of the missing rows if they go left.
    set_missing_left = trees.missing_left[is_categorical]
    missing_masks = mask_offsets[np.searchsorted(columns, split_columns[is_categorical][set_missing_left])]
    code_masks = threshold_masks[len(numeric_keys) + 2 * category_key_indices + 1]
    set_operands = np.insert(code_masks, code_offsets[:-1][set_missing_left], missing_masks)
    set_offsets = np.add(code_offsets, compute_offsets(set_missing_left))
    set_masks, operand_offsets, operands = _plan_set_masks(set_offsets, set_operands, mask_offsets)

    split_masks = np.empty(len(split_columns), np.int64)
    split_masks[~is_categorical] = threshold_masks[numeric_key_indices]
    split_masks[is_categorical] = set_masks
    threshold_offsets = compute_offsets(threshold_counts)
    lookup_table = build_bin_lookup_table(trees.n_features, columns, threshold_offsets, thresholds[threshold_order])
    return split_masks, {
        "lookup_table": lookup_table,
        "is_numeric": ~trees.categorical[columns],
        "mask_offsets": mask_offsets,
        "missing_goes_right": includes_missing.astype(np.int64) - 1,
        "operand_offsets": operand_offsets,
        "operands": (operands * MASK_WORDS).astype(np.int32),
    }


def _plan_set_masks(set_offsets: Ints, operands: Ints, mask_offsets: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the mask of each set, and the operand offsets and operands of all unions.

    `set_offsets` divides the masks `operands` among the sets. Operands have even mask indices, so each aligned *window*
    of eight masks contains four possible operands. A set is the union of its *subsets*, one for each window that it
    uses, and a subset that occurs in several sets is computed once.
    """
    if len(set_offsets) == 1:
        return operands, set_offsets, operands
    set_ids = compute_segment_ids(set_offsets)
    first_feature_masks = mask_offsets[np.searchsorted(mask_offsets, operands, "right") - 1]
    window_positions = (operands - first_feature_masks) % 8
    windows = operands - window_positions
    subset_starts = np.flatnonzero(np.diff(windows, prepend=-1) | np.diff(set_ids, prepend=-1))

    # A subset's key is the first mask of its window, followed by one bit for each of the four possible operands.
    operand_bits = np.add.reduceat(1 << (window_positions // 2), subset_starts)
    subset_keys, subset_indices = np.unique((windows[subset_starts] << 4) | operand_bits, return_inverse=True)
    subset_ids, bits = np.nonzero((subset_keys[:, None] >> np.arange(4)) & 1)
    subset_masks, subset_sizes, subset_operands = _plan_unions(
        subset_ids, (subset_keys[subset_ids] >> 4) + 2 * bits, np.zeros_like(subset_keys), mask_offsets[-1]
    )

    set_sort_keys = np.zeros(len(set_offsets) - 1, np.int64)
    set_sort_keys[set_ids] = first_feature_masks
    set_masks, set_sizes, set_operands = _plan_unions(
        set_ids[subset_starts], subset_masks[subset_indices], set_sort_keys, mask_offsets[-1] + len(subset_sizes)
    )
    return set_masks, compute_offsets(np.append(subset_sizes, set_sizes)), np.append(subset_operands, set_operands)


def _plan_unions(segment_ids: Ints, operands: Ints, sort_keys: Ints, first_mask: int) -> tuple[Ints, Ints, Ints]:
    """Return the mask of each segment of `operands`, and the sizes and operands of the unions that this requires.

    The unions are numbered from `first_mask`, and padded to an even size with the empty mask 0. They are ordered by
    `sort_keys`, which identify the feature, for cache locality, and then by size, for branch prediction.
    """
    sizes = np.bincount(segment_ids, minlength=len(sort_keys))
    masks = np.zeros(len(sort_keys), np.int64)
    masks[segment_ids] = operands  # A segment with one operand needs no union.
    order = np.lexsort((sizes, sort_keys))
    order = order[sizes[order] > 1]
    masks[order] = first_mask + np.arange(len(order))
    offsets, operand_indices = gather_segments(compute_offsets(sizes), order)
    is_odd = sizes[order] % 2 == 1
    return masks, sizes[order] + is_odd, np.insert(operands[operand_indices], offsets[1:][is_odd], 0)


def _compute_leaf_ranges(trees: TreeEnsemble) -> tuple[Ints, Ints2D]:
    """Return an evaluation order of the splits, and each split's leaf positions `middle`, `start` and `stop`.

    The order is breadth-first within each tree, so that a split rarely depends on the result of the previous one.
    """
    tree_ids = compute_segment_ids(trees.split_starts)
    children = np.column_stack([trees.splits["left"], trees.splits["right"]])
    # Every leaf becomes -1, which indexes a sentinel element at the end of `leaf_counts` and `first_leaves`.
    children = np.where(children < 0, -1, children + trees.split_starts[tree_ids, None])
    splits_by_depth = [trees.split_starts[:-1][np.diff(trees.split_starts) > 0]]
    while len(splits_by_depth[-1]):
        next_nodes = children[splits_by_depth[-1]]
        splits_by_depth.append(next_nodes[next_nodes >= 0])
    left, right = children.T
    leaf_counts = np.ones(len(tree_ids) + 1, np.int64)
    for splits in reversed(splits_by_depth):
        leaf_counts[splits] = leaf_counts[left[splits]] + leaf_counts[right[splits]]
    first_leaves = np.zeros(len(tree_ids) + 1, np.int64)
    for splits in splits_by_depth:
        first_leaves[left[splits]] = first_leaves[splits]
        first_leaves[right[splits]] = first_leaves[splits] + leaf_counts[left[splits]]
    starts = first_leaves[:-1]
    leaf_ranges = np.column_stack([starts + leaf_counts[left], starts, starts + leaf_counts[:-1]])
    order = np.concatenate(splits_by_depth)
    return order[np.argsort(tree_ids[order], kind="stable")], leaf_ranges


def _plan_leaf_values(trees: TreeEnsemble, leaf_ranges: Ints2D) -> dict[str, Any]:
    """Group the trees and tabulate their leaf values by leaf code. Return those fields of `BitslicedState`."""
    # Each output must add its trees in order, so trees may be reordered only if their outputs are equal or disjoint.
    can_reorder = not (trees.first_outputs % trees.leaf_size).any()
    tree_order = np.argsort(trees.first_outputs, kind="stable") if can_reorder else np.arange(trees.n_trees)
    first_outputs = trees.first_outputs[tree_order].astype(np.int64)
    split_counts = np.diff(trees.split_starts)
    code_count = 1 << int(split_counts.max()).bit_length()

    # Consecutive trees with the same outputs form a segment, which is divided into groups.
    bytes_per_leaf = trees.values.itemsize * (4 if trees.leaf_size >= 4 else 1)
    group_size = max(_GROUP_BYTES // (BLOCK_ROWS + code_count * bytes_per_leaf), _MIN_GROUP_TREES)
    segment_offsets = np.flatnonzero(np.diff(first_outputs, prepend=-1, append=-1))
    positions_in_segment = np.arange(trees.n_trees) - segment_offsets[compute_segment_ids(segment_offsets)]
    group_starts = np.flatnonzero(positions_in_segment % group_size == 0)

    # A leaf's position counts from the left of its tree.
    leaf_positions = np.zeros(trees.n_leaves, np.int64)
    first_leaves = trees.leaf_offsets[compute_segment_ids(trees.split_starts)]
    left, right = trees.splits["left"], trees.splits["right"]
    leaf_positions[(first_leaves + ~left)[left < 0]] = leaf_ranges[left < 0, _START]
    leaf_positions[(first_leaves + ~right)[right < 0]] = leaf_ranges[right < 0, _MIDDLE]
    tree_ids = compute_segment_ids(trees.leaf_offsets)
    leaf_codes = _encode_gray(leaf_positions ^ split_counts[tree_ids])

    values = np.zeros((trees.n_trees * code_count, trees.leaf_size))
    values[np.argsort(tree_order)[tree_ids] * code_count + leaf_codes] = trees.values[trees.get_leaf_value_rows()]
    vector_count = trees.leaf_size // 4
    vector_values = values[:, : 4 * vector_count].reshape(len(values), vector_count, 4).swapaxes(0, 1)
    return {
        "tree_order": tree_order,
        "group_offsets": np.append(group_starts, trees.n_trees),
        "first_outputs": first_outputs[group_starts],
        "code_count": code_count,
        "code_bytes": 1 if code_count <= MAX_ONE_BYTE_LEAVES else 2,
        "vector_values": np.ascontiguousarray(vector_values.reshape(vector_count, 4 * len(values))),
        "scalar_values": values[:, 4 * vector_count :].T.copy(),
    }


def _encode_gray(integers: Ints) -> Ints:
    return integers ^ (integers >> 1)
