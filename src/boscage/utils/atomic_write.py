"""Atomic file replacement: a concurrent reader, or one after a crash, sees the complete old or new content."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PERMISSION_BITS = 0o777
_OWNER_READ_WRITE = 0o600


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block exits without an exception.

    A symbolic link is followed. A device or a pipe cannot be replaced, so its own path is yielded.
    """
    output_path = Path(path)
    if output_path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Cannot write the file (the path is a directory)", str(output_path))
    if output_path.exists() and not output_path.is_file():
        yield output_path
        return
    target_path = Path(os.path.realpath(output_path))
    temporary_path = target_path.with_name(f".boscage-{secrets.token_hex(8)}.tmp")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        reason = "its directory does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise OSError(error.errno, f"Cannot write the file ({reason})", str(output_path)) from None
    try:
        # Restrict the mode before writing, so that other users can never read the content of a private file.
        with suppress(FileNotFoundError):
            temporary_path.chmod((target_path.stat().st_mode & _PERMISSION_BITS) | _OWNER_READ_WRITE)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target_path, temporary_path)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
