"""Assign integer codes to the strings of a long column in place, several times as fast as the frame libraries.

The same kernel interns an array of Python objects by identity, treating each object pointer as an 8-byte string.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.arrow_chunks import OFFSET32_LAYOUT, OFFSET64_LAYOUT, VIEW_LAYOUT, ArrowChunk, open_arrow_chunks
from boscage.jit.decorators import inline, kernel
from boscage.jit.intrinsics import disable_unrolling, load_from_address, load_unchecked, store_unchecked
from boscage.jit.simd import select_value
from boscage.jit.structs import Int32s, Ints, Struct

_MIN_KERNEL_ROWS = 20_000  # fewer rows do not amortize loading the kernel

# Beyond these limits, the caller falls back to the column's library.
_MAX_CATEGORIES = 4096
_MAX_PROBES = 64

_SLOTS_PER_KEY = 4  # the inverse of the maximum load factor
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_VIEW_HASH_MULTIPLIER = 0x9E3779B1

_POINTER_LAYOUT = VIEW_LAYOUT + 1  # the layout of a NumPy object array, in addition to Arrow's
_POINTER_BYTES = 8
_VIEW_BYTES = 16
_MAX_INLINE_BYTES = 12  # Arrow stores a string up to this length inside its view, which then identifies the string
_UNBOUNDED_ADDRESS = 2**62

_VIEW_CACHE_BITS = 12
_VIEW_CACHE_WORDS = 4  # per entry: the two words of a view, its code, and padding

# The words of a key: the first and the last eight bytes of a string, its length and its address.
_KEY_HEAD, _KEY_TAIL, _KEY_LENGTH, _KEY_ADDRESS, _KEY_WORDS = range(5)


class _Interner(Struct):
    """The hash table and the output of `_intern_chunk`."""

    slots: Int32s  # a linear-probing hash table of codes, with -1 in free slots
    keys: Ints  # `_KEY_WORDS` words per code
    view_cache: Ints  # a direct-mapped cache from the view of an inline string to its code
    n_categories: int = 0
    is_read_only: bool = False  # if True, `slots` and `keys` are not modified and unseen strings get `n_categories`
    codes: Int32s  # the code of each row, or -1 for a missing value
    n_rows: int = 0  # the number of rows that are already coded
    has_invalid_offset: bool = False


def is_long_column(column: Any) -> bool:
    """Return whether `column` has enough rows to use the interning kernel."""
    return len(column) >= _MIN_KERNEL_ROWS


def intern_objects(array: NDArray[np.object_]) -> tuple[list[Any], Int32s] | None:
    """Return the objects of `array` that are distinct by identity, and each row's index among them.

    Returns None if `array` is short or has too many distinct objects.
    """
    if not is_long_column(array):
        return None
    array = np.ascontiguousarray(array)
    chunk = ArrowChunk(_POINTER_LAYOUT, np.array([0, array.ctypes.data], np.int64), 0, len(array))
    interner = _intern_chunks([chunk], **_allocate_hash_table(_MAX_CATEGORIES))
    if not interner:
        return None
    addresses = interner.keys[_KEY_ADDRESS::_KEY_WORDS][: interner.n_categories]
    first_rows = (addresses - array.ctypes.data) // _POINTER_BYTES
    return array[first_rows].tolist(), interner.codes


def intern_strings(column: Any) -> tuple[list[str | None], Int32s] | None:
    """Return the distinct strings of `column` followed by None, and each row's index among them (-1 for null).

    Returns None if `column` is short, is not an Arrow stream of strings, or has too many distinct strings.
    """
    if not is_long_column(column):
        return None
    with open_arrow_chunks(column) as chunks:
        interner = _intern_chunks(chunks, **_allocate_hash_table(_MAX_CATEGORIES))
        if not interner:
            return None
        keys = interner.keys.reshape(-1, _KEY_WORDS)[: interner.n_categories].tolist()
        strings = [ctypes.string_at(key[_KEY_ADDRESS], key[_KEY_LENGTH]).decode() for key in keys]
        return [*strings, None], interner.codes


class Vocabulary:
    """A hash table of any number of distinct strings, which codes a column without creating Python objects."""

    def __init__(self, categories: Sequence[str]) -> None:
        text = "".join(categories)
        encoded = categories if text.isascii() else [string.encode(errors="surrogatepass") for string in categories]
        offsets = np.append(0, np.fromiter(map(len, encoded), np.int64, len(categories)).cumsum())
        self._bytes = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)  # the keys point into this buffer
        buffers = np.array([0, offsets.ctypes.data, self._bytes.ctypes.data], np.int64)
        chunk = ArrowChunk(OFFSET64_LAYOUT, buffers, 0, len(categories))
        self._interner = _intern_chunks([chunk], **_allocate_hash_table(len(categories)))

    def find_codes(self, column: Any) -> Int32s | None:
        """Return each row's category index: the number of categories for an unseen string, and -1 for null.

        Returns None if `column` is not an Arrow stream of strings, or if the probe limit is exceeded.
        """
        fitted = self._interner
        if not fitted:
            return None
        with open_arrow_chunks(column) as chunks:
            interner = _intern_chunks(
                chunks, slots=fitted.slots, keys=fitted.keys, n_categories=fitted.n_categories, is_read_only=True
            )
        return interner.codes if interner else None


def _allocate_hash_table(capacity: int) -> dict[str, Any]:
    """Return the `slots` and `keys` of an empty `_Interner` for `capacity` strings."""
    n_slots = 1 << (_SLOTS_PER_KEY * capacity - 1).bit_length()
    return {"slots": np.full(n_slots, -1, np.int32), "keys": np.empty(capacity * _KEY_WORDS, np.int64)}


def _intern_chunks(chunks: list[ArrowChunk] | None, **fields: Any) -> _Interner | None:
    """Code `chunks` with a new `_Interner` that has `fields`. Returns None if `chunks` is None or the table is full."""
    if chunks is None:
        return None
    view_cache = np.full(_VIEW_CACHE_WORDS << _VIEW_CACHE_BITS, -1, np.int64)
    codes = np.empty(sum(chunk.n_rows for chunk in chunks), np.int32)
    interner = _Interner(view_cache=view_cache, codes=codes, **fields)
    if all(_intern_chunk(interner, *chunk) for chunk in chunks):
        return interner
    if interner.has_invalid_offset:
        raise ValueError("A text column of X is damaged: a string lies outside its buffer. Reload the data.")
    return None


@kernel
def _intern_chunk(interner: _Interner, layout: int, buffers: Ints, first_row: int, n_rows: int) -> bool:
    """Append the codes of one `ArrowChunk` to `interner.codes`. Returns False at a full table or an invalid offset."""
    validity = load_unchecked(buffers, 0)
    output_offset = interner.n_rows - first_row
    # Eight bytes are always readable at a string of the view or pointer layout, but not at the end of a data buffer.
    end_address = _UNBOUNDED_ADDRESS
    if layout <= OFFSET64_LAYOUT:
        end_address = load_unchecked(buffers, 2) + _load_offset(layout, buffers, first_row + n_rows)
    row = first_row
    stop_row = first_row + n_rows
    while row < stop_row:
        if layout == VIEW_LAYOUT:
            row = _look_up_cached_views(interner, validity, load_unchecked(buffers, 1), row, stop_row, output_offset)
            if row == stop_row:
                break
        code = -1
        if _load_validity_bit(validity, row):
            address, length = _locate_string(layout, buffers, row)
            if length < 0 or length > end_address - address:
                interner.has_invalid_offset = True
                return False
            code = _find_or_insert(interner, address, length, end_address)
            if code < 0:
                return False
            if layout == VIEW_LAYOUT and length <= _MAX_INLINE_BYTES:
                low, high, cache_offset = _load_view(load_unchecked(buffers, 1), row)
                store_unchecked(interner.view_cache, cache_offset, low)
                store_unchecked(interner.view_cache, cache_offset + 1, high)
                store_unchecked(interner.view_cache, cache_offset + 2, code)
        store_unchecked(interner.codes, output_offset + row, code)
        row += 1
    interner.n_rows += n_rows
    return True


@inline
def _look_up_cached_views(
    interner: _Interner, validity: int, views: int, row: int, stop_row: int, output_offset: int
) -> int:
    """Code rows from `row` on while they are null or in `view_cache`. Returns the first other row, or `stop_row`."""
    cache = interner.view_cache
    codes = interner.codes
    while row < stop_row:
        low, high, offset = _load_view(views, row)
        validity_bit = _load_validity_bit(validity, row)
        # The multiplication avoids a branch on nulls.
        if validity_bit * ((load_unchecked(cache, offset) ^ low) | (load_unchecked(cache, offset + 1) ^ high)):
            break
        code = select_value(validity_bit != 0, load_unchecked(cache, offset + 2), -1)
        store_unchecked(codes, output_offset + row, code)
        row += 1
    return row


@inline
def _load_view(views: int, row: int) -> tuple[int, int, int]:
    """Return the two words of the view of `row`, and the offset of its entry in `view_cache`."""
    low = load_from_address(views + _VIEW_BYTES * row, np.int64)
    high = load_from_address(views + _VIEW_BYTES * row + 8, np.int64)
    view_hash = ((low ^ (low >> 32)) + (high ^ (high >> 32)) * _VIEW_HASH_MULTIPLIER) * _HASH_MULTIPLIER
    cache_index = (view_hash >> (64 - _VIEW_CACHE_BITS)) & ((1 << _VIEW_CACHE_BITS) - 1)
    return low, high, cache_index * _VIEW_CACHE_WORDS


@inline
def _load_validity_bit(validity: int, row: int) -> int:
    """Return 0 if `row` is null and otherwise 1. `validity` is the address of the bitmap, or 0 if there is none."""
    return ((load_from_address(validity + (row >> 3), np.uint8) >> (row & 7)) & 1) if validity else 1


@inline
def _load_offset(layout: int, buffers: Ints, row: int) -> int:
    offsets = load_unchecked(buffers, 1)
    return (
        load_from_address(offsets + 4 * row, np.int32)
        if layout == OFFSET32_LAYOUT
        else load_from_address(offsets + 8 * row, np.int64)
    )


@inline
def _locate_string(layout: int, buffers: Ints, row: int) -> tuple[int, int]:
    """Return the address and length of the string of `row`. The length is negative if an offset is invalid."""
    if layout == _POINTER_LAYOUT:
        return load_unchecked(buffers, 1) + _POINTER_BYTES * row, _POINTER_BYTES
    if layout == VIEW_LAYOUT:
        # A view is four int32 fields: the length, then either the inline bytes or a prefix, buffer index and offset.
        view = load_unchecked(buffers, 1) + _VIEW_BYTES * row
        length = int(load_from_address(view, np.int32))
        if length <= _MAX_INLINE_BYTES:
            return view + 4, length
        buffer_index = int(load_from_address(view + 8, np.int32))
        start = int(load_from_address(view + 12, np.int32))
        sizes = load_unchecked(buffers, len(buffers) - 1)  # the last buffer holds the sizes of `buffers[2:-1]`
        if (
            0 <= buffer_index < len(buffers) - 3
            and 0 <= start <= load_from_address(sizes + 8 * buffer_index, np.int64) - length
        ):
            return load_unchecked(buffers, 2 + buffer_index) + start, length
        return view, -1
    start = _load_offset(layout, buffers, row)
    stop = _load_offset(layout, buffers, row + 1)
    is_out_of_range = ((start | stop) >> 62) != 0  # an offset is negative or at least 2**62
    return load_unchecked(buffers, 2) + start, select_value(is_out_of_range, -1, stop - start)


@inline
def _find_or_insert(interner: _Interner, address: int, length: int, end_address: int) -> int:
    """Return the code of the string at `address`, inserting it if it is new, or -1 if the table is too full.

    No byte at or beyond `end_address` is read. For strings of up to 16 bytes, no branch depends on `length`.
    """
    head = 0
    tail = 0
    if address + 8 <= end_address:
        length_mask = select_value(length < 8, (1 << (8 * (length & 7))) - 1, -1)
        head = load_from_address(address, np.int64) & length_mask
        tail = load_from_address(address + max(length - 8, 0), np.int64) & length_mask
    else:
        for offset in range(length):
            disable_unrolling()
            head = head | (load_from_address(address + offset, np.uint8) << (8 * offset))
            tail = head
    string_hash = (head * _HASH_MULTIPLIER + length) ^ tail ^ (tail >> 29)
    for offset in range(8, length - 8, 8):
        disable_unrolling()
        word = load_from_address(address + offset, np.int64)
        string_hash = (string_hash ^ (string_hash >> 29)) * _HASH_MULTIPLIER + word
    keys = interner.keys
    first_slot = ((string_hash ^ (string_hash >> 32)) * _HASH_MULTIPLIER) >> 32
    for probe in range(_MAX_PROBES):
        slot = (first_slot + probe) & (len(interner.slots) - 1)
        code = int(load_unchecked(interner.slots, slot))
        if code < 0:
            return _insert_key(interner, slot, head, tail, length, address)
        key_offset = code * _KEY_WORDS
        key_difference = (
            (load_unchecked(keys, key_offset + _KEY_HEAD) ^ head)
            | (load_unchecked(keys, key_offset + _KEY_TAIL) ^ tail)
            | (load_unchecked(keys, key_offset + _KEY_LENGTH) ^ length)
        )
        if not key_difference:
            middle_difference = 0
            for offset in range(8, length - 8, 8):
                disable_unrolling()
                word = load_from_address(address + offset, np.int64)
                key_word = load_from_address(load_unchecked(keys, key_offset + _KEY_ADDRESS) + offset, np.int64)
                middle_difference |= word ^ key_word
            if not middle_difference:
                return code
    return -1


@inline
def _insert_key(interner: _Interner, slot: int, head: int, tail: int, length: int, address: int) -> int:
    """Return the next code and, unless the table is read-only, store its key. Returns -1 if `keys` is full."""
    code = interner.n_categories
    if interner.is_read_only:
        return code
    if code * _KEY_WORDS == len(interner.keys):
        return -1
    store_unchecked(interner.keys, code * _KEY_WORDS + _KEY_HEAD, head)
    store_unchecked(interner.keys, code * _KEY_WORDS + _KEY_TAIL, tail)
    store_unchecked(interner.keys, code * _KEY_WORDS + _KEY_LENGTH, length)
    store_unchecked(interner.keys, code * _KEY_WORDS + _KEY_ADDRESS, address)
    store_unchecked(interner.slots, slot, code)
    interner.n_categories += 1
    return code
