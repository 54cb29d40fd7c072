"""The container of a model file: an uncompressed ZIP archive of a JSON manifest and indexed arrays, with a checksum.

A ZIP entry costs more than a small array does, so small arrays are *packed*: concatenated in a single entry, whose
layout the manifest describes. ZIP's CRCs do not cover its headers, so the archive comment, which ends the file, holds
the SHA-256 of all preceding bytes. Every format version keeps the manifest and this checksum, so that an old release
can distinguish a newer file from a damaged one.
"""

import hashlib
import io
import json
import os
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from boscage.utils.atomic_write import write_atomically

FIXED_SIZE_DTYPE_KINDS = "biufcmMSU"  # the values of `dtype.kind` whose elements contain no pointers

_MANIFEST_ENTRY = "boscage.json"
_PACKED_ENTRY = "packed.bin"
_MAX_PACKED_ARRAY_BYTES = 2**18
_CHECKSUM_LENGTH = 64  # hexadecimal digits

# Offsets in the local file header of a ZIP entry.
_LENGTHS_OFFSET = 26  # two uint16 values: the lengths of the name and of the extra field
_NAME_OFFSET = 30
_UNIX_CREATE_SYSTEM = 3


class ModelFileError(ValueError):
    """A file is not a model file, is damaged, or needs a newer Boscage."""


def write_archive(path: str | os.PathLike[str], manifest: dict[str, Any], arrays: Sequence[NDArray[Any]]) -> None:
    """Write `manifest` and `arrays` to `path` atomically. The manifest refers to each array by its index."""
    packed_arrays = {index: array for index, array in enumerate(arrays) if array.nbytes <= _MAX_PACKED_ARRAY_BYTES}
    packed_layout = [(index, array.dtype.str, array.shape) for index, array in packed_arrays.items()]
    manifest_json = json.dumps(manifest | {"packed": packed_layout}, allow_nan=False, separators=(",", ":"))
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        writer = _ChecksumWriter(file)
        with zipfile.ZipFile(cast(BinaryIO, writer), "w") as archive:
            archive.writestr(create_zip_entry(_MANIFEST_ENTRY), manifest_json)
            archive.writestr(
                create_zip_entry(_PACKED_ENTRY), b"".join([array.tobytes() for array in packed_arrays.values()])
            )
            for index in sorted(range(len(arrays)) - packed_arrays.keys()):
                array = np.ascontiguousarray(arrays[index])
                with archive.open(create_zip_entry(_format_entry_name(index)), "w", force_zip64=True) as entry:
                    npy.write_array_header_1_0(entry, npy.header_data_from_array_1_0(array))
                    entry.write(array.reshape(-1).view(np.uint8).data)
            archive.comment = bytes(_CHECKSUM_LENGTH)
        writer.write_checksum()


class _ChecksumWriter:
    """A file wrapper that hashes the bytes that it forwards.

    Each write is deferred until the next one, because the final write ends with the placeholder for the checksum.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self._deferred = b""

    def write(self, data: bytes, /) -> int:
        self._hash.update(self._deferred)
        self._file.write(self._deferred)
        self._deferred = data
        return len(data)

    def flush(self) -> None:
        pass

    def write_checksum(self) -> None:
        """Write the deferred bytes, with the checksum substituted for the placeholder."""
        tail = self._deferred[:-_CHECKSUM_LENGTH]
        self._hash.update(tail)
        self._file.write(tail + self._hash.hexdigest().encode())


def read_verified_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return the content of `path`, or raise `ModelFileError` unless it is a model file with a correct checksum."""
    with Path(path).open("rb") as file:
        header = file.peek(1)[: _NAME_OFFSET + len(_MANIFEST_ENTRY)]
        if not header.startswith(b"PK") or not _MANIFEST_ENTRY.encode().startswith(header[_NAME_OFFSET:]):
            raise ModelFileError(f"{path} is not a Boscage model file. Pass a file written by a model's save method.")
        content = file.read(os.fstat(file.fileno()).st_size or -1)  # without a size, `read` copies everything twice
    if content[-_CHECKSUM_LENGTH:] != hashlib.sha256(memoryview(content)[:-_CHECKSUM_LENGTH]).hexdigest().encode():
        raise ModelFileError(
            f"{path} is damaged: its checksum does not match, so it was truncated or modified after it was saved. "
            "Copy or save it again."
        )
    return content


class ArchiveReader:
    """A reader of untrusted archives: anyone can compute a valid checksum.

    Compressed and overlapping entries are rejected and each array can be read only once, so a small file cannot
    exhaust memory.
    """

    def __init__(self, content: bytes) -> None:
        self._stream = io.BytesIO(content)
        self._content = memoryview(content)
        entries = zipfile.ZipFile(self._stream).infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise ValueError("a ZIP entry is compressed")
        if sum(entry.compress_size for entry in entries) > len(content):
            raise ValueError(f"the total size of the ZIP entries exceeds the file size of {len(content)} bytes")
        self._unread_entries = {entry.filename: entry for entry in entries}
        self._packed_arrays: dict[int, NDArray[Any]] = {}

    def read_manifest(self) -> Any:
        return json.loads(bytes(self._consume_entry(_MANIFEST_ENTRY)))

    def locate_packed_arrays(self, packed_layout: Any) -> None:
        """Create a view of each packed array from `packed_layout`, the manifest's list of `(index, dtype, shape)`."""
        remaining = self._consume_entry(_PACKED_ENTRY)
        for index, dtype_name, shape in packed_layout:
            array = _view_as_array(remaining, np.dtype(str(dtype_name)), shape)
            self._packed_arrays[index] = array
            remaining = remaining[array.nbytes :]

    def read_array(self, index: int) -> NDArray[Any]:
        """Return a writable copy of array `index`. A second call with the same index raises `ValueError`."""
        if index in self._packed_arrays:
            return self._packed_arrays.pop(index).copy()
        entry = self._consume_entry(_format_entry_name(index))
        entry_offset = self._stream.tell()
        npy.read_magic(self._stream)
        shape, is_fortran_order, dtype = npy.read_array_header_1_0(self._stream)
        if is_fortran_order:
            raise ValueError(f"array {index} must be in C order; got Fortran order")
        data = entry[self._stream.tell() - entry_offset :]
        array = _view_as_array(data, dtype, shape)
        if array.nbytes != len(data):
            raise ValueError(f"array {index} must have {array.nbytes} bytes according to its header; got {len(data)}")
        return array.copy()

    def _consume_entry(self, name: str) -> memoryview:
        """Return a view of the data of entry `name`, and position the stream at its start.

        `zipfile` would copy the data, and verify a CRC that the checksum makes redundant.
        """
        if name not in self._unread_entries:
            raise ValueError(f"the ZIP entry {name} is missing or is referenced twice")
        entry = self._unread_entries.pop(name)
        name_length, extra_length = struct.unpack_from("<HH", self._content, entry.header_offset + _LENGTHS_OFFSET)
        data_offset = self._stream.seek(entry.header_offset + _NAME_OFFSET + name_length + extra_length)
        return self._content[data_offset : data_offset + entry.compress_size]


def _view_as_array(buffer: memoryview, dtype: np.dtype[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Return a view of the first bytes of `buffer`. NumPy's reader would allocate whatever size a header declares."""
    if dtype.kind not in FIXED_SIZE_DTYPE_KINDS or not dtype.itemsize:
        raise ValueError(f"an array has the unsupported dtype {dtype}")
    return np.ndarray(shape, dtype, buffer)


def _format_entry_name(array_index: int) -> str:
    return f"arrays/{array_index:d}.npy"


def create_zip_entry(name: str) -> zipfile.ZipInfo:
    """Return entry metadata that is independent of the time and the platform, so that equal models give equal bytes."""
    entry = zipfile.ZipInfo(name)  # the default date is 1980-01-01
    entry.create_system = _UNIX_CREATE_SYSTEM
    entry.external_attr = 0o644 << 16  # the high 16 bits hold the Unix file mode
    return entry
