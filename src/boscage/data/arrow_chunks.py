"""Access the buffers of a string column without copying them.

Polars, PyArrow and pandas all export columns through Arrow's C stream interface. Its structs (`ArrowArrayStream`,
`ArrowSchema` and `ArrowArray`) are read here as arrays of 64-bit words.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Memory layouts of Arrow's `string`, `large_string` and `string_view` types.
OFFSET32_LAYOUT = 0
OFFSET64_LAYOUT = 1
VIEW_LAYOUT = 2
_LAYOUT_BY_FORMAT = {b"u": OFFSET32_LAYOUT, b"U": OFFSET64_LAYOUT, b"vu": VIEW_LAYOUT}

# Word indices of the struct fields.
_STREAM_GET_SCHEMA = 0
_STREAM_GET_NEXT = 1
_SCHEMA_FORMAT = 0
_SCHEMA_RELEASE = 7
_ARRAY_LENGTH = 0
_ARRAY_OFFSET = 2
_ARRAY_N_BUFFERS = 3
_ARRAY_BUFFERS = 5
_ARRAY_RELEASE = 8

_StructWords = ctypes.c_int64 * 10  # large enough for an ArrowSchema or an ArrowArray
_StreamCallback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)  # returns 0 on success
_ReleaseCallback = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ArrowChunk(NamedTuple):
    """One array of a chunked string column.

    `buffers` holds the buffer addresses. The first is that of the validity bitmap, or 0 if no row is null.
    """

    layout: int
    buffers: NDArray[np.int64]
    first_row: int
    n_rows: int


@contextmanager
def open_arrow_chunks(column: Any) -> Iterator[list[ArrowChunk] | None]:
    """Yield the non-empty chunks of `column`, or None if it does not export an Arrow stream of strings.

    The buffer addresses are valid only inside the context.
    """
    with ExitStack() as release_stack:
        yield _fetch_chunks(column, release_stack) if hasattr(column, "__arrow_c_stream__") else None


def _fetch_chunks(column: Any, release_stack: ExitStack) -> list[ArrowChunk] | None:
    """Consume the stream of `column`, and push the release callback of every struct onto `release_stack`."""
    if hasattr(column, "validate"):  # PyArrow checks that the first and the last offset are within the buffer
        column.validate()
    capsule = column.__arrow_c_stream__()
    release_stack.callback(id, capsule)  # the reference keeps the stream open until every struct is released
    stream = _get_capsule_pointer(capsule, b"arrow_array_stream")
    stream_callbacks = (ctypes.c_int64 * 2).from_address(stream)
    get_schema = _StreamCallback(stream_callbacks[_STREAM_GET_SCHEMA])
    get_next = _StreamCallback(stream_callbacks[_STREAM_GET_NEXT])

    schema = _StructWords()
    if get_schema(stream, schema) != 0:
        return None
    release_stack.callback(_ReleaseCallback(schema[_SCHEMA_RELEASE]), schema)
    layout = _LAYOUT_BY_FORMAT.get(ctypes.string_at(schema[_SCHEMA_FORMAT]))
    if layout is None:
        return None

    chunks = []
    while True:
        array = _StructWords()
        if get_next(stream, array) != 0 or not array[_ARRAY_RELEASE]:  # a null callback marks the end of the stream
            break
        release_stack.callback(_ReleaseCallback(array[_ARRAY_RELEASE]), array)
        if array[_ARRAY_LENGTH]:
            buffers = np.array((ctypes.c_int64 * array[_ARRAY_N_BUFFERS]).from_address(array[_ARRAY_BUFFERS]), np.int64)
            chunks.append(ArrowChunk(layout, buffers, array[_ARRAY_OFFSET], array[_ARRAY_LENGTH]))
    return chunks if sum(chunk.n_rows for chunk in chunks) == len(column) else None
