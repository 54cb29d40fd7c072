"""The first stage of bitsliced prediction, which converts a block of rows to the masks of all splits.

mask         A set of the rows of a block, as 512 bits in 64 bytes. Row `r` is bit `r // 64` of byte `r % 64`.
bit plane    The mask of the rows whose integer has one particular bit set. Eight planes are one byte per row,
             transposed.
split mask   The mask of the rows that a split would send left. Splits with the same threshold use the same mask.
union        The bitwise OR of earlier masks, its *operands*. The split mask of a set of categories is a union.
feature      An index among the columns that at least one split tests.

Each feature has consecutive masks: one for its missing rows, then one for each bin. A row's *mask index* is the
position of its mask among these. For a numeric feature, each bin's mask also includes those before it, which makes it
the split mask of the threshold above the bin.
"""

from boscage.data.table import read_column
from boscage.jit.decorators import inline
from boscage.jit.intrinsics import disable_unrolling, load_unchecked, store_unchecked
from boscage.jit.simd import Vector, broadcast_scalar, count_true_lanes, load_vector, select_value, store_vector
from boscage.jit.structs import Bools, Bytes, Floats, Floats2D, Int32s, Ints, Ints2D, Struct
from boscage.numerics.bin_lookup import MISSING_BIN_INDEX, BinLookupTable, find_bins

BLOCK_ROWS = 512
MASK_WORDS = 8
_MASK_BYTES = 64
_NIBBLE_BITS = 4
NIBBLE_MASKS = 1 << _NIBBLE_BITS
# Dense input is read in tiles, so that the cache lines of a tile's rows stay resident for all of its features.
TILE_FEATURES = 8
_TILE_ROWS = 64
_MAX_LINEAR_SEARCH_THRESHOLDS = 8  # Up to this count, comparing with every threshold is faster than `find_bins`.


class MaskBlock(Struct):
    """The thresholds and sets that the splits use, and one thread's scratch memory."""

    lookup_table: BinLookupTable
    is_numeric: Bools  # Indexed by feature.
    mask_offsets: Ints  # Indexed by feature.
    missing_goes_right: Ints  # Indexed by mask: all ones if missing values go right, and otherwise 0.
    operand_offsets: Ints  # Indexed by union. Each union has an even number of operands.
    operands: Int32s  # The index in `masks` of each operand's first word.
    masks: Ints

    values: Floats2D  # Indexed by feature within the tile, and by row.
    bins: Int32s
    index_planes: Ints  # The bit planes of the rows' mask indices for one feature.
    index_bytes: Bytes  # A view of `index_planes`.
    nibble_masks: Ints  # One mask for each value of the four lowest bits of the mask index.


@inline
def compute_dense_masks(block: MaskBlock, layout: Ints2D, start_row: int, row_count: int) -> None:
    """Compute every feature's masks for `row_count` rows of a dense table, from `start_row` on."""
    columns = block.lookup_table.columns
    for feature in range(len(columns)):
        tile_index = feature % TILE_FEATURES
        if tile_index == 0:
            tile_features = min(TILE_FEATURES, len(columns) - feature)
            row = 0
            while row < row_count:
                tile_rows = min(_TILE_ROWS, row_count - row)
                for index in range(tile_features):
                    column = load_unchecked(columns, feature + index)
                    read_column(layout, column, start_row + row, tile_rows, block.values[index], row)
                row += tile_rows
        _compute_bins(block, feature, block.values[tile_index], row_count)
        _convert_bins_to_masks(block, feature)


@inline
def _compute_bins(block: MaskBlock, feature: int, values: Floats, row_count: int) -> None:
    """Write the bins of `values[:row_count]` to `block.bins`."""
    table = block.lookup_table
    bins = block.bins
    threshold_count = load_unchecked(block.mask_offsets, feature + 1) - load_unchecked(block.mask_offsets, feature) - 2
    if threshold_count > _MAX_LINEAR_SEARCH_THRESHOLDS:
        find_bins(table, feature, values, row_count, bins)
        return
    for row in range(row_count):
        value = load_unchecked(values, row)
        store_unchecked(bins, row, select_value(value == value, 0, MISSING_BIN_INDEX))
    for index in range(threshold_count):
        threshold = load_unchecked(table.thresholds, load_unchecked(table.threshold_offsets, feature) + index)
        for row in range(row_count):
            store_unchecked(bins, row, load_unchecked(bins, row) + (threshold < load_unchecked(values, row)))


@inline
def _convert_bins_to_masks(block: MaskBlock, feature: int) -> None:
    """Convert `block.bins` to the masks of `feature`.

    Each mask is the intersection of the rows that match the four lowest bits of its index and those that match the
    higher bits, so no bit is set individually.
    """
    planes = block.index_planes
    first_mask = load_unchecked(block.mask_offsets, feature)
    mask_count = load_unchecked(block.mask_offsets, feature + 1) - first_mask - 1  # No split uses the last bin's mask.
    bit_count = 0
    while mask_count >> bit_count:
        for row in range(BLOCK_ROWS):
            mask_index = load_unchecked(block.bins, row) - MISSING_BIN_INDEX
            store_unchecked(block.index_bytes, _MASK_BYTES * bit_count + row, mask_index >> bit_count)
        transpose_bits(planes, bit_count * MASK_WORDS)
        bit_count += 8
    for nibble in range(min(mask_count, NIBBLE_MASKS)):
        store_vector(block.nibble_masks, nibble * MASK_WORDS, _match_bits(planes, nibble, 0, _NIBBLE_BITS))
    missing_rows = _match_bits(planes, 0, 0, bit_count)
    cumulative_rows = broadcast_scalar(0, MASK_WORDS)
    is_numeric = load_unchecked(block.is_numeric, feature)
    base_index = 0
    while base_index < mask_count:
        high_bit_rows = _match_bits(planes, base_index, _NIBBLE_BITS, bit_count)
        for nibble in range(min(mask_count - base_index, NIBBLE_MASKS)):
            disable_unrolling()
            mask = first_mask + base_index + nibble
            rows = high_bit_rows & load_vector(block.nibble_masks, nibble * MASK_WORDS, MASK_WORDS)
            if is_numeric:
                cumulative_rows |= rows
                rows = cumulative_rows ^ (missing_rows & load_unchecked(block.missing_goes_right, mask))
            store_vector(block.masks, mask * MASK_WORDS, rows)
        base_index += NIBBLE_MASKS


@inline
def _match_bits(planes: Ints, mask_index: int, start_bit: int, stop_bit: int) -> Vector:
    """Return the mask of the rows whose mask index equals `mask_index` in the bits `range(start_bit, stop_bit)`."""
    rows = broadcast_scalar(-1, MASK_WORDS)
    for bit in range(start_bit, stop_bit):
        disable_unrolling()
        rows &= load_vector(planes, bit * MASK_WORDS, MASK_WORDS) ^ (((mask_index >> bit) & 1) - 1)
    return rows


@inline
def compute_set_masks(block: MaskBlock) -> None:
    """Compute the unions, which follow the features' masks in `block.masks`."""
    masks = block.masks
    operands = block.operands
    first_union_mask = load_unchecked(block.mask_offsets, len(block.mask_offsets) - 1)
    for union in range(len(block.operand_offsets) - 1):
        rows = broadcast_scalar(0, MASK_WORDS)
        start_pair = load_unchecked(block.operand_offsets, union) >> 1
        stop_pair = load_unchecked(block.operand_offsets, union + 1) >> 1
        for pair in range(start_pair, stop_pair):
            disable_unrolling()
            first_operand = load_vector(masks, load_unchecked(operands, 2 * pair), MASK_WORDS)
            second_operand = load_vector(masks, load_unchecked(operands, 2 * pair + 1), MASK_WORDS)
            rows |= first_operand | second_operand
        store_vector(masks, (first_union_mask + union) * MASK_WORDS, rows)


@inline
def transpose_bits(masks: Ints, offset: int) -> None:
    """Transpose the 8 x 8 bit matrix at each byte position of the eight masks from word `offset` on.

    The three steps swap the off-diagonal blocks of 4 x 4 bits, of 2 x 2 bits and of single bits.
    """
    _swap_bit_blocks(masks, offset, 4, 0x0F0F0F0F0F0F0F0F)
    _swap_bit_blocks(masks, offset, 2, 0x3333333333333333)
    _swap_bit_blocks(masks, offset, 1, 0x5555555555555555)


@inline
def _swap_bit_blocks(masks: Ints, offset: int, size: int, low_bits: int) -> None:
    for pair in range(4):
        index = offset + (pair + (pair & -size)) * MASK_WORDS
        upper = load_vector(masks, index, MASK_WORDS)
        lower = load_vector(masks, index + size * MASK_WORDS, MASK_WORDS)
        difference = ((upper >> size) ^ lower) & low_bits
        store_vector(masks, index, upper ^ (difference << size))
        store_vector(masks, index + size * MASK_WORDS, lower ^ difference)


@inline
def compute_sparse_masks(
    block: MaskBlock, indptr: Ints | Int32s, indices: Ints | Int32s, data: Floats, start_row: int, row_count: int
) -> None:
    """Compute every feature's masks for `row_count` rows of a CSR matrix, from `start_row` on.

    All rows start in the bin of zero, and each stored entry moves its row to another bin.
    """
    table = block.lookup_table
    masks = block.masks
    offsets = block.mask_offsets
    for word in range(load_unchecked(offsets, 0) * MASK_WORDS, load_unchecked(offsets, len(offsets) - 1) * MASK_WORDS):
        store_unchecked(masks, word, 0)
    for feature in range(len(table.columns)):
        zero_mask = load_unchecked(offsets, feature) + load_unchecked(table.zero_bins, feature) - MISSING_BIN_INDEX
        store_vector(masks, zero_mask * MASK_WORDS, broadcast_scalar(-1, MASK_WORDS))
    for row in range(row_count):
        start_entry = int(load_unchecked(indptr, start_row + row))
        stop_entry = int(load_unchecked(indptr, start_row + row + 1))
        while start_entry < stop_entry:
            # Collect the entries of the tested columns, without a branch.
            entry_count = 0
            for entry in range(start_entry, min(start_entry + BLOCK_ROWS, stop_entry)):
                entry_feature = load_unchecked(table.column_to_feature, load_unchecked(indices, entry))
                store_unchecked(block.bins, entry_count, entry_feature)
                store_unchecked(block.values, entry_count, load_unchecked(data, entry))
                entry_count += load_unchecked(block.bins, entry_count) >= 0
            _apply_row_entries(block, entry_count, row)
            start_entry += BLOCK_ROWS
    for feature in range(len(table.columns)):
        if load_unchecked(block.is_numeric, feature):
            missing_rows = load_vector(masks, load_unchecked(offsets, feature) * MASK_WORDS, MASK_WORDS)
            cumulative_rows = broadcast_scalar(0, MASK_WORDS)
            for mask in range(load_unchecked(offsets, feature) + 1, load_unchecked(offsets, feature + 1) - 1):
                cumulative_rows |= load_vector(masks, mask * MASK_WORDS, MASK_WORDS)
                missing_left_rows = missing_rows & ~load_unchecked(block.missing_goes_right, mask)
                store_vector(masks, mask * MASK_WORDS, cumulative_rows | missing_left_rows)


@inline
def _apply_row_entries(block: MaskBlock, entry_count: int, row: int) -> None:
    """Move `row` from the bin of zero to the bin of each entry.

    The entries' values are in `block.values`. Their features are in `block.bins`, which is overwritten with the masks.
    """
    table = block.lookup_table
    offsets = block.mask_offsets
    for entry in range(entry_count):
        feature = load_unchecked(block.bins, entry)
        value = load_unchecked(block.values, entry)
        first_threshold = load_unchecked(table.threshold_offsets, feature)
        span = load_unchecked(offsets, feature + 1) - load_unchecked(offsets, feature) - 2
        bin_index = 0
        # Few sparse columns have more than four thresholds, so the table's buckets would only add memory accesses.
        while span > 4:
            half = span >> 1
            is_above = load_unchecked(table.thresholds, first_threshold + bin_index + half - 1) < value
            bin_index += select_value(is_above, half, 0)
            span -= half
        bin_index += count_true_lanes(load_vector(table.thresholds, first_threshold + bin_index, 4) < value)
        value_mask = load_unchecked(offsets, feature) + select_value(value == value, bin_index - MISSING_BIN_INDEX, 0)
        store_unchecked(block.bins, BLOCK_ROWS + entry, value_mask)
        zero_mask = load_unchecked(offsets, feature) + load_unchecked(table.zero_bins, feature) - MISSING_BIN_INDEX
        store_unchecked(block.bins, entry, zero_mask)
    for entry in range(entry_count):
        _toggle_row(block.masks, load_unchecked(block.bins, entry), row)
        _toggle_row(block.masks, load_unchecked(block.bins, BLOCK_ROWS + entry), row)


@inline
def _toggle_row(masks: Ints, mask: int, row: int) -> None:
    """Flip the bit of `row`, which is bit `row // 64` of byte `row % 64`, in the mask with index `mask`."""
    word = mask * MASK_WORDS + ((row >> 3) & 7)
    store_unchecked(masks, word, load_unchecked(masks, word) ^ (1 << (8 * (row & 7) + (row >> 6))))
