"""A parser for the subset of Universal Binary JSON that XGBoost writes."""

import struct
from typing import Any

import numpy as np

_NUMBER_FORMATS = {b"i": ">b", b"U": ">B", b"I": ">h", b"l": ">i", b"L": ">q", b"d": ">f", b"D": ">d"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def parse_document(content: bytes) -> Any:
    """Return the first value in `content`. A typed numeric array becomes a NumPy array."""
    return _UbjsonParser(content).parse_value()


class _UbjsonParser:
    """A recursive-descent parser, in which each `parse` method advances the offset past what it returns."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._offset = 0

    def parse_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker in _NUMBER_FORMATS:
            number_format = _NUMBER_FORMATS[marker]
            return struct.unpack(number_format, self._read_bytes(struct.calcsize(number_format)))[0]
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self._parse_string()
        if marker == b"[":
            return self._parse_array()
        if marker != b"{":
            raise ValueError(f"unknown UBJSON type marker {marker!r} at offset {self._offset - 1}")
        members = {}
        while not self._consume_marker(b"}"):
            key = self._parse_string()
            members[key] = self.parse_value()
        return members

    def _parse_array(self) -> Any:
        """Parse an array, which may begin with `$` and an element type, and with `#` and a length."""
        dtype = np.dtype(_NUMBER_FORMATS[self._read_bytes(1)]) if self._consume_marker(b"$") else None
        if not self._consume_marker(b"#"):
            items = []
            while not self._consume_marker(b"]"):
                items.append(self.parse_value())
            return items
        length = self._parse_length()
        if dtype is None:
            return [self.parse_value() for _ in range(length)]
        return np.frombuffer(self._read_bytes(length * dtype.itemsize), dtype)

    def _parse_string(self) -> str:
        return self._read_bytes(self._parse_length()).decode()

    def _parse_length(self) -> int:
        length = self.parse_value()
        if not isinstance(length, int) or length < 0:
            raise ValueError(f"the UBJSON length before offset {self._offset} must be a non-negative integer")
        return length

    def _consume_marker(self, marker: bytes) -> bool:
        """Advance past `marker` if it is the next byte, and return whether it was."""
        if not self._content.startswith(marker, self._offset):
            return False
        self._offset += 1
        return True

    def _read_bytes(self, size: int) -> bytes:
        start = self._offset
        self._offset += size
        if self._offset > len(self._content):
            raise ValueError("the file is truncated")
        return self._content[start : self._offset]
