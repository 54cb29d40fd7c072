"""The on-disk cache of compiled kernels.

Each file is named by a hash of everything that its code depends on, and is written atomically. Processes therefore
need no lock, and never load code built for another release, processor or setting. Read-only directories are still read.
"""

import hashlib
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

import llvmlite
import numba

from boscage.jit.numba_internals import get_configured_cache_directory, get_target_settings, get_user_cache_directory
from boscage.utils import atomic_write  # `_IMPORT_PATTERN` skips this form, so the module does not affect the hashes.

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_PATTERN = re.compile(rb"^from boscage((?:\.\w+){2,}) import", re.MULTILINE)
_POLL_INTERVAL_SECONDS = 0.02


def get_cache_directories() -> list[Path]:
    """Return the cache directories in search order. New entries are written to the first writable one."""
    if configured_directory := get_configured_cache_directory():
        return [Path(configured_directory, "boscage")]
    return [_PACKAGE_DIRECTORY / "__pycache__" / "kernels", Path(get_user_cache_directory())]


def find_writable_directory() -> Path | None:
    """Return the first writable cache directory, creating it if necessary, or None if there is none."""
    for directory in get_cache_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return None


class KernelCache:
    """The cache entries of one function. Unlike Numba's cache, it detects changes in the modules that are imported."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.compiler_thread: Thread | None = None  # While it is alive, a subprocess is compiling this function.

    def has_entry(self, signature: Any) -> bool:
        return any(map(os.path.exists, self._get_paths(signature)))

    def load_entry(self, signature: Any, deserialize: Callable[[bytes], Any]) -> Any:
        """Return the first readable entry for `signature`, or None. Wait for a subprocess that is compiling it."""
        while self.compiler_thread and self.compiler_thread.is_alive() and not self.has_entry(signature):
            time.sleep(_POLL_INTERVAL_SECONDS)
        for path in self._get_paths(signature):
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                return deserialize(path.read_bytes())
        _print_compile_notice()  # Numba compiles the function after every cache miss.
        return None

    def save_entry(self, signature: Any, serialize: Callable[[], bytes]) -> None:
        """Write the entry for `signature`, unless no directory is writable."""
        if self._function.__closure__:  # The file name does not cover the captured values.
            return
        if directory := find_writable_directory():
            path = directory / self._compute_file_name(signature)
            with suppress(OSError), atomic_write.write_atomically(path) as temporary_path:
                temporary_path.write_bytes(serialize())

    def _get_paths(self, signature: Any) -> list[Path]:
        file_name = self._compute_file_name(signature)
        return [directory / file_name for directory in get_cache_directories()]

    def _compute_file_name(self, signature: Any) -> str:
        """Return the function's name followed by a hash of its source, `signature`, the toolchain and the target."""
        code = self._function.__code__
        source = _compute_source_digest(Path(code.co_filename)), code.co_qualname, code.co_firstlineno, str(signature)
        toolchain = sys.implementation.cache_tag, os.name, numba.__version__, llvmlite.__version__
        digest = hashlib.sha256(repr((source, toolchain, get_target_settings())).encode()).hexdigest()
        return f"{code.co_name}-{digest[:24]}"


@cache
def _print_compile_notice() -> None:
    """Explain the delay once in each process, if standard error is a terminal."""
    if sys.stderr and sys.stderr.isatty():
        detail = (
            "is needed once" if find_writable_directory() else "no directory can keep the result: set NUMBA_CACHE_DIR"
        )
        print(f"Boscage is compiling for this machine. That takes some seconds, and {detail}.", file=sys.stderr)


@cache
def _compute_source_digest(path: Path) -> bytes:
    """Hash a source file and, recursively, the Boscage modules that it imports, because their code is inlined."""
    source = path.read_bytes()
    imported_paths = (
        _PACKAGE_DIRECTORY / f"{module.decode()[1:].replace('.', '/')}.py" for module in _IMPORT_PATTERN.findall(source)
    )
    imported_digests = b"".join(_compute_source_digest(imported) for imported in imported_paths if imported.is_file())
    return hashlib.sha256(source + imported_digests).digest()
