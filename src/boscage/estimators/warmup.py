"""Ahead-of-time compilation of the kernels that would otherwise be compiled on first use."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from pkgutil import iter_modules

from boscage.data.code_lookup import compile_lookup_kernels
from boscage.jit.cache import find_writable_directory, get_cache_directories
from boscage.jit.decorators import get_registered_names
from boscage.jit.precompile import compile_kernels
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.utils.optional_dependencies import MissingExtraError

# Each process needs about 400 MB. With more, the slowest module would still determine the total time.
_MAX_PROCESSES = 6


def compile_all_kernels() -> Path:
    """Compile every kernel and task into the cache, and return the cache directory."""
    directory = find_writable_directory()
    if directory is None:
        candidates = " or ".join(map(str, get_cache_directories()))
        raise ValueError(f"Cannot write to {candidates}. Set NUMBA_CACHE_DIR to a writable directory.")
    process_count = min(resolve_thread_count(None), _MAX_PROCESSES)
    names_by_module = [names for names in map(get_registered_names, _import_modules("boscage")) if names]
    with ProcessPoolExecutor(process_count, get_context("spawn")) as pool:
        list(pool.map(compile_kernels, names_by_module))
    compile_lookup_kernels()
    return directory


def _import_modules(module_name: str) -> Iterator[str]:
    """Import a module and, recursively, its submodules, and yield their names. Skip those that need a missing extra."""
    try:
        module = import_module(module_name)
    except MissingExtraError:
        return
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "boscage":
            raise
        return
    yield module_name
    for submodule in iter_modules(getattr(module, "__path__", []), f"{module_name}."):
        yield from _import_modules(submodule.name)
