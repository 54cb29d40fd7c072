"""Prediction by interleaved traversal from root to leaf. It supports any tree, after one pass over the splits.

node     A split, packed with everything that one step needs. Its children, splits or `~leaf`, are numbered across all
         trees.
block    The rows that are traversed together. Their values in the tested columns are copied to a buffer, with one
         *buffer column* for each. A categorical value is replaced by the bits of its integer code.
cursor   The position of one row in one tree, as an int64. From the lowest bits, it holds the row (16 bits), the
         cursor's index (16 bits) and the node (32 bits).

A single cursor would wait for memory at every split, and mispredict the end of every path. Hundreds of cursors
therefore advance one step each in turn, and those that reach a leaf are removed from the list without a branch. A large
block traverses one tree at a time, and a single row traverses many trees at once.
"""

import numpy as np

from boscage.data.table import read_column
from boscage.inference.bitsliced import MAX_ONE_BYTE_LEAVES
from boscage.inference.bitsliced_masks import BLOCK_ROWS
from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import disable_unrolling, load_unchecked, prefetch_element, store_unchecked
from boscage.jit.simd import bitcast_to_float64, bitcast_to_int64, load_vector, select_max, select_value, store_vector
from boscage.jit.structs import Bytes2D, Floats, Floats2D, Int32s, Int32s2D, Ints, Ints2D, Struct
from boscage.trees.kernel_view import SPLIT_FEATURE, SPLIT_LEFT, SPLIT_SIZE, SPLIT_TEST, TreeArrays

MAX_CURSORS = 256  # The nodes that this many cursors prefetch fill half of the L1 cache.
# The layout of a node in int32 elements. The first two hold its float64 threshold, which is NaN for a set.
NODE_SIZE = 6
_NODE_COLUMN, _NODE_SET, _NODE_LEFT, _NODE_RIGHT = range(2, NODE_SIZE)
_INVALID_CODE = 2**31  # No set contains it.


class PackedNodes(Struct):
    """The splits of an ensemble in the layout that traversal reads."""

    trees: TreeArrays
    buffer_columns: Int32s  # Indexed by feature. All features that no split tests map to buffer column 0.
    columns: Ints  # The feature in each buffer column from 1 on.
    int32_view: Int32s
    float64_view: Floats  # The same memory as `int32_view`.
    # One bit for each of the lowest codes. Row 0 is empty, and row `i + 1` is set `i`. Without sets, there are no rows.
    set_bitmaps: Ints2D
    one_hot_row_count: int  # This many leading rows of `trees.values` form an identity matrix.


class TraversalState(Struct):
    """One thread's scratch memory, and the range of trees to traverse."""

    nodes: PackedNodes
    start_tree: int
    stop_tree: int
    block_rows: int
    values: Floats  # The buffer of the block's values, by buffer column and row.
    is_zeroed: bool  # Whether `values` contains only zeros.
    cursors: Ints  # The active cursors and, from `MAX_CURSORS` on, the latest value of each cursor by its index.
    cursor_halves: Int32s  # A view of `cursors`.
    leaf_indices: Int32s  # If not empty, it receives each row's leaf in each tree, and no values are added.
    entry_codes: Bytes2D  # If not empty, the leaf code in each tree's top subtree for each row of the call.
    entry_nodes: Int32s2D  # The node at which traversal starts, by tree and entry code.


@kernel
def pack_nodes(nodes: PackedNodes) -> None:
    """Fill the node array and the set bitmaps from `nodes.trees`."""
    trees = nodes.trees
    fields = nodes.int32_view
    word_count = nodes.set_bitmaps.shape[1]
    for tree in range(len(trees.first_outputs)):
        root = load_unchecked(trees.split_starts, tree)
        for split in range(root, load_unchecked(trees.split_starts, tree + 1)):
            disable_unrolling()
            feature = load_unchecked(trees.splits, SPLIT_SIZE * split + SPLIT_FEATURE)
            test = load_unchecked(trees.splits, SPLIT_SIZE * split + SPLIT_TEST)
            offset = NODE_SIZE * split
            is_categorical = load_unchecked(trees.categorical, feature)
            if is_categorical:
                threshold = np.nan
            else:
                threshold = load_unchecked(trees.cuts, load_unchecked(trees.cut_starts, feature) + test)
            store_unchecked(nodes.float64_view, offset >> 1, threshold)
            store_unchecked(fields, offset + _NODE_COLUMN, load_unchecked(nodes.buffer_columns, feature))
            store_unchecked(fields, offset + _NODE_SET, is_categorical * (test + 1))
            for side in range(2):
                child = load_unchecked(trees.splits, SPLIT_SIZE * split + SPLIT_LEFT + side)
                global_child = select_value(child < 0, child - root - tree, child + root)
                store_unchecked(fields, offset + _NODE_LEFT + side, global_child)
    for set_index in range(len(trees.set_starts) - 1):
        start, stop = load_unchecked(trees.set_starts, set_index), load_unchecked(trees.set_starts, set_index + 1)
        for index in range(start, stop):
            disable_unrolling()
            code = load_unchecked(trees.set_codes, index)
            if (code >> 6) < word_count:
                word = (set_index + 1) * word_count + (code >> 6)
                store_unchecked(nodes.set_bitmaps, word, load_unchecked(nodes.set_bitmaps, word) | (1 << (code & 63)))


@kernel
def traverse_dense(state: TraversalState, out: Floats2D, start_row: int, stop_row: int, layout: Ints2D) -> None:
    """Add the leaf values of the rows `[start_row:stop_row]` to `out`, whose row 0 corresponds to `start_row`."""
    state.is_zeroed = False
    row_offset = 0
    while start_row + row_offset < stop_row:
        row_count = min(state.block_rows, stop_row - start_row - row_offset)
        for column_index in range(len(state.nodes.columns)):
            column = load_unchecked(state.nodes.columns, column_index)
            offset = (column_index + 1) * _compute_column_stride(row_count)
            read_column(layout, column, start_row + row_offset, row_count, state.values, offset)
            code_count = row_count * load_unchecked(state.nodes.trees.categorical, column)  # 0 for a numeric column.
            for index in range(offset, offset + code_count):
                disable_unrolling()
                store_unchecked(state.values, index, _encode_category(load_unchecked(state.values, index)))
        _traverse_block(state, out, start_row, row_offset, row_count)
        row_offset += row_count


@kernel
def traverse_sparse(
    state: TraversalState,
    out: Floats2D,
    start_row: int,
    stop_row: int,
    indptr: Ints | Int32s,
    indices: Ints | Int32s,
    data: Floats,
) -> None:
    """Add the leaf values of the rows of a CSR matrix to `out`, like `traverse_dense`.

    Each block scatters its entries into a buffer of zeros, and resets the same elements after traversal.
    """
    for index in range(0 if state.is_zeroed else len(state.values)):
        store_unchecked(state.values, index, 0.0)
    state.is_zeroed = True
    row_offset = 0
    while start_row + row_offset < stop_row:
        row_count = min(state.block_rows, stop_row - start_row - row_offset)
        for is_scatter_pass in True, False:
            for row in range(row_count):
                table_row = start_row + row_offset + row
                for entry in range(load_unchecked(indptr, table_row), load_unchecked(indptr, table_row + 1)):
                    column = load_unchecked(indices, entry)
                    value = load_unchecked(data, entry) if is_scatter_pass else 0.0
                    if len(state.nodes.set_bitmaps) and load_unchecked(state.nodes.trees.categorical, column):
                        value = _encode_category(value)
                    buffer_column = load_unchecked(state.nodes.buffer_columns, column)
                    store_unchecked(state.values, buffer_column * _compute_column_stride(row_count) + row, value)
            if is_scatter_pass:
                _traverse_block(state, out, start_row, row_offset, row_count)
        row_offset += row_count


@inline
def _compute_column_stride(row_count: int) -> int:
    """Return the distance between buffer columns. A power of two would map a row's values to one cache set."""
    return row_count + (row_count >> 5)


@inline
def _encode_category(value: float) -> float:
    """Return a float whose bits are the integer `value`, or `_INVALID_CODE` if that is no code. NaN is preserved."""
    code = int(select_value((value >= 0) & (value < _INVALID_CODE), value, 0.0))
    return select_value(value == value, bitcast_to_float64(select_value(code == value, code, _INVALID_CODE)), value)


@inline
def _traverse_block(state: TraversalState, out: Floats2D, start_row: int, row_offset: int, row_count: int) -> None:
    """Traverse the trees for the buffered rows, as many trees at a time as `MAX_CURSORS` allows."""
    start_tree = state.start_tree
    while start_tree < state.stop_tree:
        stop_tree = min(start_tree + MAX_CURSORS // row_count, state.stop_tree)
        active_count = _initialize_cursors(state, start_tree, stop_tree, row_offset, row_count)
        while active_count:
            # With a constant last argument, LLVM compiles a specialized loop for each case.
            if len(state.nodes.set_bitmaps):
                _advance_cursors(state, active_count, _compute_column_stride(row_count), True)
            else:
                _advance_cursors(state, active_count, _compute_column_stride(row_count), False)
            active_count = _remove_finished_cursors(state, active_count)
        for tree in range(start_tree, stop_tree):
            cursor_offset = MAX_CURSORS + (tree - start_tree) * row_count
            _write_tree_output(state, out, tree, cursor_offset, start_row, row_offset, row_count)
        start_tree = stop_tree


@inline
def _initialize_cursors(state: TraversalState, start_tree: int, stop_tree: int, row_offset: int, row_count: int) -> int:
    """Create a cursor for each tree and row, and return the number that are not already at a leaf."""
    split_offsets = state.nodes.trees.split_starts
    cursor_index = 0
    active_count = 0
    for tree in range(start_tree, stop_tree):
        root = load_unchecked(split_offsets, tree)
        node = root if load_unchecked(split_offsets, tree + 1) > root else ~(root + tree)
        for row in range(row_count):
            disable_unrolling()
            if len(state.entry_codes):
                node = _get_entry_node(state, tree, row_offset + row)
                _prefetch_node(state.nodes, node)
            store_unchecked(state.cursors, active_count, (node << 32) | (cursor_index << 16) | row)
            store_unchecked(state.cursors, MAX_CURSORS + cursor_index, node << 32)
            cursor_index += 1
            active_count += node >= 0
    return active_count


@inline
def _get_entry_node(state: TraversalState, tree: int, row: int) -> int:
    """Return the node at which `row` leaves the top subtree of `tree`.

    With two-byte codes, each block of `BLOCK_ROWS` rows stores its low bytes, followed by its high bytes.
    """
    index = tree * state.entry_codes.shape[1] + row
    code_count = state.entry_nodes.shape[1]
    if code_count <= MAX_ONE_BYTE_LEAVES:
        return int(load_unchecked(state.entry_nodes, tree * code_count + load_unchecked(state.entry_codes, index)))
    index += row & -BLOCK_ROWS  # Skip the high bytes of the earlier blocks.
    code = load_unchecked(state.entry_codes, index) | (load_unchecked(state.entry_codes, index + BLOCK_ROWS) << 8)
    return int(load_unchecked(state.entry_nodes, tree * code_count + code))


@inline
def _prefetch_node(nodes: PackedNodes, node: int) -> None:
    """Prefetch both ends of `node`, which may span two cache lines. For a leaf, prefetch node 0."""
    offset = NODE_SIZE * select_max(node, 0)
    prefetch_element(nodes.int32_view, offset)
    prefetch_element(nodes.int32_view, offset + _NODE_RIGHT)


@inline
def _advance_cursors(state: TraversalState, active_count: int, column_stride: int, has_sets: bool) -> None:
    """Move each active cursor to a child of its node."""
    nodes = state.nodes
    fields = nodes.int32_view
    thresholds = nodes.float64_view
    values = state.values
    cursor_halves = state.cursor_halves
    for index in range(active_count):
        node = load_unchecked(cursor_halves, 2 * index + 1)
        offset = NODE_SIZE * node
        column_offset = load_unchecked(fields, offset + _NODE_COLUMN) * column_stride
        row = load_unchecked(cursor_halves, 2 * index) & 0xFFFF
        value = load_unchecked(values, column_offset + row)
        goes_left = int(value <= load_unchecked(thresholds, NODE_SIZE // 2 * node))
        if value != value:
            goes_left = int(load_unchecked(nodes.trees.missing_left, node))
        elif has_sets:  # Numeric and categorical splits alternate unpredictably, so both tests are evaluated.
            goes_left |= _is_in_set(nodes, load_unchecked(fields, offset + _NODE_SET), bitcast_to_int64(value))
        left, right = load_unchecked(fields, offset + _NODE_LEFT), load_unchecked(fields, offset + _NODE_RIGHT)
        store_unchecked(cursor_halves, 2 * index + 1, select_value(goes_left != 0, left, right))


@inline
def _is_in_set(nodes: PackedNodes, bitmap_row: int, code: int) -> int:
    """Return 1 if set `bitmap_row - 1` contains `code`, and otherwise 0. A numeric split has `bitmap_row` 0."""
    trees = nodes.trees
    word_count = nodes.set_bitmaps.shape[1]
    code &= -bitmap_row >> 63  # A numeric split looks up code 0 in the empty bitmap.
    if (code >> 6) < word_count:
        return (load_unchecked(nodes.set_bitmaps, bitmap_row * word_count + (code >> 6)) >> (code & 63)) & 1
    # The code is beyond the bitmap, so search the sorted codes.
    low, high = load_unchecked(trees.set_starts, bitmap_row - 1), load_unchecked(trees.set_starts, bitmap_row)
    while high - low > 1:
        middle = (low + high) >> 1
        is_above = load_unchecked(trees.set_codes, middle) > code
        low, high = select_value(is_above, low, middle), select_value(is_above, middle, high)
    return int(low < high and load_unchecked(trees.set_codes, low) == code)


@inline
def _remove_finished_cursors(state: TraversalState, active_count: int) -> int:
    """Record every active cursor, remove those at a leaf, prefetch the next nodes, and return the new count."""
    cursors = state.cursors
    remaining_count = 0
    for index in range(active_count):
        cursor = load_unchecked(cursors, index)
        store_unchecked(cursors, remaining_count, cursor)
        store_unchecked(cursors, MAX_CURSORS + ((cursor >> 16) & 0xFFFF), cursor)
        _prefetch_node(state.nodes, cursor >> 32)
        remaining_count += cursor >= 0
    return remaining_count


@inline
def _write_tree_output(
    state: TraversalState, out: Floats2D, tree: int, cursor_offset: int, start_row: int, row_offset: int, row_count: int
) -> None:
    """Write the leaf indices of `tree`, or add its leaf values to `out`. Its final cursors start at `cursor_offset`."""
    trees = state.nodes.trees
    cursors = state.cursors
    values = trees.values
    value_rows = trees.value_rows
    leaf_size = trees.values.shape[1]
    for row in range(row_count if len(state.leaf_indices) else 0):
        disable_unrolling()
        leaf = ~(load_unchecked(cursors, cursor_offset + row) >> 32) - load_unchecked(trees.split_starts, tree) - tree
        store_unchecked(state.leaf_indices, (start_row + row_offset + row) * len(trees.first_outputs) + tree, leaf)
    # Replace each cursor's leaf with that leaf's row of `values`.
    for row in range(row_count if len(value_rows) else 0):
        disable_unrolling()
        leaf = ~(load_unchecked(cursors, cursor_offset + row) >> 32)
        store_unchecked(cursors, cursor_offset + row, ~int(load_unchecked(value_rows, leaf)) << 32)
    out_offset = row_offset * out.shape[1] + load_unchecked(trees.first_outputs, tree)
    for row in range(0 if len(state.leaf_indices) else row_count):
        value_row = ~(load_unchecked(cursors, cursor_offset + row) >> 32)
        target = out_offset + row * out.shape[1]
        if leaf_size == 1:
            store_unchecked(out, target, load_unchecked(out, target) + load_unchecked(values, value_row))
        elif value_row < state.nodes.one_hot_row_count:
            store_unchecked(out, target + value_row, load_unchecked(out, target + value_row) + 1)
        else:
            source, source_stop = value_row * leaf_size, (value_row + 1) * leaf_size
            while source + 4 <= source_stop:
                store_vector(out, target, load_vector(out, target, 4) + load_vector(values, source, 4))
                source += 4
                target += 4
            for index in range(min(source_stop - source, 3)):
                score = load_unchecked(out, target + index) + load_unchecked(values, source + index)
                store_unchecked(out, target + index, score)
