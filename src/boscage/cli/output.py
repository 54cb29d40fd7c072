"""Print results and notices. Names and labels come from users' files, so control characters are escaped."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

_MAX_PRINTED_NOTICES = 20


def print_result(line: str = "") -> None:
    """Print a line to standard output."""
    _print_escaped(line, sys.stdout)


def print_notice(line: str) -> None:
    """Print a notice, warning or error to standard error."""
    _print_escaped(line, sys.stderr)


def print_notices(notices: Iterable[str] = (), warnings: Iterable[str] = ()) -> None:
    """Print at most `_MAX_PRINTED_NOTICES` of each, since thousands of columns may each produce one."""
    for lines in list(notices), [f"Warning: {warning}" for warning in warnings]:
        for line in lines[:_MAX_PRINTED_NOTICES]:
            print_notice(line)
        if len(lines) > _MAX_PRINTED_NOTICES:
            print_notice(f"And {len(lines) - _MAX_PRINTED_NOTICES:,} more.")


def print_json(result: dict[str, Any]) -> None:
    """Print `result` to standard output as one JSON object."""
    print(json.dumps(_to_json_value(result), indent=2), flush=True)


def print_table(rows: Sequence[Sequence[str]], left_aligned_count: int = 1) -> None:
    """Print `rows` with the first `left_aligned_count` columns left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded_values = (
            value.ljust(widths[index]) if index < left_aligned_count else value.rjust(widths[index])
            for index, value in enumerate(row)
        )
        print_result("   ".join(padded_values).rstrip())


def format_file_size(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{math.ceil(byte_count / 1e3)} kB"


def _print_escaped(line: str, stream: TextIO) -> None:
    """Print `line`, escaping the characters that are not printable or that `stream` cannot encode."""
    printable_line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    encoding = stream.encoding or "utf-8"  # a StringIO has no encoding
    print(printable_line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _to_json_value(value: Any) -> Any:
    """Convert NumPy values to built-in types, and NaN and infinity, which JSON lacks, to None."""
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
