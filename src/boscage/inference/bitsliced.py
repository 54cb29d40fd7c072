"""Bitsliced prediction for trees of moderate size: two bitwise operations pass 512 rows through a split.

`bitsliced_masks` converts a block of rows to split masks, and defines those terms. With a tree's leaves numbered from
left to right, *prefix mask* `k` contains the rows that end in a leaf before leaf `k`. A split that covers the leaves
`range(start, stop)`, and whose right child begins at leaf `middle`, gives, without a branch,

    prefix[middle] = prefix[start] | (prefix[stop] & split_mask)

A row's leaf then has a *leaf code* of one or two bytes: the XOR of the lowest set bits of all `k` whose prefix masks
contain the row. In a tree with four leaves, bit 0 is prefix[1] ^ prefix[3] and bit 1 is prefix[2], so the codes are
2, 3, 1 and 0. This is a Gray code, and costs one operation for each split. The code indexes a table of leaf values.
"""

from boscage.inference.bitsliced_masks import (
    BLOCK_ROWS,
    MASK_WORDS,
    MaskBlock,
    compute_dense_masks,
    compute_set_masks,
    compute_sparse_masks,
    transpose_bits,
)
from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import disable_unrolling, load_unchecked, offset_pointer, store_unchecked
from boscage.jit.simd import Vector, broadcast_scalar, load_vector, store_vector
from boscage.jit.structs import Bytes, Floats, Floats2D, Indices, Int32s, Ints, Ints2D, Struct

MAX_LEAVES = 2048
MAX_ONE_BYTE_LEAVES = 256  # The leaf codes of a tree with up to this many leaves fit in one byte.
PREFIX_INDEX_BITS = 12

# All masks are in one array: the prefix masks, of which mask 0 is empty, then those of the features, then the unions.
ALL_ROWS_MASK = MAX_LEAVES
FIRST_FEATURE_MASK = MAX_LEAVES + 1

FourFloats = tuple[float, float, float, float]


class BitslicedState(Struct):
    """The trees as `BitslicedPlan` arranges them, and one thread's scratch memory."""

    tree_order: Ints  # The trees by group. A group adds to the same outputs in one pass over the rows.
    group_offsets: Ints
    first_outputs: Ints  # Indexed by group.
    split_offsets: Ints  # Indexed by tree.
    packed_splits: Ints  # From the lowest bits of each word: `middle`, `start`, `stop` and the split mask's index.
    code_count: int
    code_bytes: int
    # The leaf values. Each row is indexed by position in `tree_order` and by leaf code.
    vector_values: Floats2D  # One row for each four values of a leaf.
    scalar_values: Floats2D  # One row for each remaining value.

    block: MaskBlock
    retained_block_count: int  # If not 0, no values are added, and the codes of a call's blocks are retained by tree.
    code_planes: Ints  # The bit planes of the codes, for each tree of a group, or for each tree and retained block.
    codes: Bytes  # A view of `code_planes`, which is valid after transposition.
    code_words: Indices  # Another view, with four codes in each element.
    scores: Floats  # One output of the block's rows.


@kernel
def predict_bitsliced_dense(
    state: BitslicedState, out: Floats2D, start_row: int, stop_row: int, layout: Ints2D
) -> None:
    """Add the leaf values of the rows `[start_row:stop_row]` to `out`, whose row 0 corresponds to `start_row`."""
    row_offset = 0
    while start_row + row_offset < stop_row:
        row_count = min(BLOCK_ROWS, stop_row - start_row - row_offset)
        compute_dense_masks(state.block, layout, start_row + row_offset, row_count)
        _predict_block(state, out, row_offset, row_count)
        row_offset += row_count


@kernel
def predict_bitsliced_sparse(
    state: BitslicedState,
    out: Floats2D,
    start_row: int,
    stop_row: int,
    indptr: Ints | Int32s,
    indices: Ints | Int32s,
    data: Floats,
) -> None:
    """Add the leaf values of the rows of a CSR matrix to `out`, like `predict_bitsliced_dense`."""
    row_offset = 0
    while start_row + row_offset < stop_row:
        row_count = min(BLOCK_ROWS, stop_row - start_row - row_offset)
        compute_sparse_masks(state.block, indptr, indices, data, start_row + row_offset, row_count)
        _predict_block(state, out, row_offset, row_count)
        row_offset += row_count


@inline
def _predict_block(state: BitslicedState, out: Floats2D, row_offset: int, row_count: int) -> None:
    """Compute the leaf codes of the current block, and add their values to `out[row_offset:]`, group by group."""
    compute_set_masks(state.block)
    code_count = state.code_count
    output_count = out.shape[1]
    for group in range(len(state.first_outputs)):
        start, stop = load_unchecked(state.group_offsets, group), load_unchecked(state.group_offsets, group + 1)
        for position in range(start, stop):
            if state.retained_block_count:
                buffer_index = position * state.retained_block_count + row_offset // BLOCK_ROWS
            else:
                buffer_index = position - start
            plane_offset = buffer_index * state.code_bytes * 8 * MASK_WORDS
            _compute_leaf_codes(state, load_unchecked(state.tree_order, position), plane_offset)
        if state.retained_block_count:
            continue
        out_offset = row_offset * output_count + load_unchecked(state.first_outputs, group)
        for table_index in range(len(state.vector_values)):
            table_offset = table_index * state.vector_values.shape[1] + 4 * start * code_count
            for row in range(row_count):
                scores = load_vector(out, out_offset + row * output_count, 4)
                for tree in range(stop - start):
                    disable_unrolling()
                    leaf = tree * code_count + _load_leaf_code(state, tree, row)
                    scores += load_vector(state.vector_values, table_offset + 4 * leaf, 4)
                store_vector(out, out_offset + row * output_count, scores)
            out_offset += 4
        for table_index in range(len(state.scalar_values)):
            for row in range(row_count):
                store_unchecked(state.scores, row, load_unchecked(out, out_offset + row * output_count))
            group_values = offset_pointer(state.scalar_values[table_index], start * code_count)
            _add_scalar_values(state, group_values, stop - start, row_count)
            for row in range(row_count):
                store_unchecked(out, out_offset + row * output_count, load_unchecked(state.scores, row))
            out_offset += 1


@inline
def _load_leaf_code(state: BitslicedState, tree: int, row: int) -> int:
    """Return the leaf code of `row`. `tree` is an index within the current group."""
    if state.code_bytes == 1:
        return load_unchecked(state.codes, tree * BLOCK_ROWS + row)
    index = 2 * tree * BLOCK_ROWS + row
    return load_unchecked(state.codes, index) | (load_unchecked(state.codes, index + BLOCK_ROWS) << 8)


@inline
def _add_scalar_values(state: BitslicedState, group_values: Floats, tree_count: int, row_count: int) -> None:
    """Add one leaf value of each tree of a group to `state.scores`.

    Loads limit the throughput, so eight scores stay in registers and one load reads four codes. Vector gather
    instructions are slower.
    """
    scores = state.scores
    code_count = state.code_count
    if state.code_bytes > 1:
        for tree in range(tree_count):
            for row in range(row_count):
                disable_unrolling()
                score = load_unchecked(scores, row)
                leaf = tree * code_count + _load_leaf_code(state, tree, row)
                store_unchecked(scores, row, score + load_unchecked(group_values, leaf))
        return
    start_row = 0
    while start_row < row_count:
        low_scores = _load_four_scores(scores, start_row)
        high_scores = _load_four_scores(scores, start_row + 4)
        tree_values = group_values
        code_words = offset_pointer(state.code_words, start_row >> 2)
        for _ in range(tree_count):
            low_scores = _add_four_values(low_scores, tree_values, load_unchecked(code_words, 0))
            high_scores = _add_four_values(high_scores, tree_values, load_unchecked(code_words, 1))
            tree_values = offset_pointer(tree_values, code_count)
            code_words = offset_pointer(code_words, BLOCK_ROWS // 4)
        _store_four_scores(scores, start_row, low_scores)
        _store_four_scores(scores, start_row + 4, high_scores)
        start_row += 8


@inline
def _load_four_scores(scores: Floats, index: int) -> FourFloats:
    return (
        load_unchecked(scores, index),
        load_unchecked(scores, index + 1),
        load_unchecked(scores, index + 2),
        load_unchecked(scores, index + 3),
    )


@inline
def _store_four_scores(scores: Floats, index: int, values: FourFloats) -> None:
    store_unchecked(scores, index, values[0])
    store_unchecked(scores, index + 1, values[1])
    store_unchecked(scores, index + 2, values[2])
    store_unchecked(scores, index + 3, values[3])


@inline
def _add_four_values(scores: FourFloats, tree_values: Floats, code_word: int) -> FourFloats:
    """Return `scores` plus the leaf values that the four bytes of `code_word` select."""
    return (
        scores[0] + load_unchecked(tree_values, code_word & 0xFF),
        scores[1] + load_unchecked(tree_values, (code_word >> 8) & 0xFF),
        scores[2] + load_unchecked(tree_values, (code_word >> 16) & 0xFF),
        scores[3] + load_unchecked(tree_values, code_word >> 24),
    )


@inline
def _compute_leaf_codes(state: BitslicedState, tree: int, plane_offset: int) -> None:
    """Compute the prefix masks of `tree`, and write the block's leaf codes to `code_planes[plane_offset:]`."""
    masks = state.block.masks
    planes = state.code_planes
    first_split, stop_split = load_unchecked(state.split_offsets, tree), load_unchecked(state.split_offsets, tree + 1)
    for split in range(first_split, stop_split):
        packed_split = load_unchecked(state.packed_splits, split)
        middle = _unpack_prefix_index(packed_split, 0)
        start = _unpack_prefix_index(packed_split, 1)
        stop = _unpack_prefix_index(packed_split, 2)
        split_mask = packed_split >> (3 * PREFIX_INDEX_BITS)
        prefix = _load_mask(masks, start) | (_load_mask(masks, stop) & _load_mask(masks, split_mask))
        store_vector(masks, middle * MASK_WORDS, prefix)
    # The three lowest planes read the prefix masks in groups of eight, so the last group is padded with empty masks.
    last_leaf = stop_split - first_split
    for k in range(last_leaf + 1, (last_leaf | 7) + 1):
        disable_unrolling()
        store_vector(masks, k * MASK_WORDS, broadcast_scalar(0, MASK_WORDS))
    plane_0 = plane_1 = plane_2 = broadcast_scalar(0, MASK_WORDS)
    for octet in range((last_leaf >> 3) + 1):
        disable_unrolling()
        k = 8 * octet
        plane_0 ^= (
            _load_mask(masks, k + 1) ^ _load_mask(masks, k + 3) ^ _load_mask(masks, k + 5) ^ _load_mask(masks, k + 7)
        )
        plane_1 ^= _load_mask(masks, k + 2) ^ _load_mask(masks, k + 6)
        plane_2 ^= _load_mask(masks, k + 4)
    store_vector(planes, plane_offset, plane_0)
    store_vector(planes, plane_offset + MASK_WORDS, plane_1)
    store_vector(planes, plane_offset + 2 * MASK_WORDS, plane_2)
    for bit in range(3, 8 * state.code_bytes):
        disable_unrolling()
        plane = broadcast_scalar(0, MASK_WORDS)
        k = 1 << bit
        while k <= last_leaf:
            plane ^= _load_mask(masks, k)
            k += 2 << bit
        store_vector(planes, plane_offset + bit * MASK_WORDS, plane)
    for byte in range(state.code_bytes):
        disable_unrolling()
        transpose_bits(planes, plane_offset + byte * 8 * MASK_WORDS)


@inline
def _unpack_prefix_index(packed_split: int, field: int) -> int:
    return (packed_split >> (field * PREFIX_INDEX_BITS)) & ((1 << PREFIX_INDEX_BITS) - 1)


@inline
def _load_mask(masks: Ints, index: int) -> Vector:
    return load_vector(masks, index * MASK_WORDS, MASK_WORDS)
