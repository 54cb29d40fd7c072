"""Tests of the kernel cache and the compile notice."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import boscage

PACKAGE_DIRECTORY = Path(boscage.__file__).parent


@pytest.fixture
def run_kernel(tmp_path):
    """Return a function that runs a kernel, which uses a constant from another module, in one process per argument.

    The function returns each process's result and its number of cache hits.
    """
    package = tmp_path / "boscage"
    for name in "jit", "utils":
        shutil.copytree(PACKAGE_DIRECTORY / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    (package / "jit/middle.py").write_text("from boscage.jit.bottom import NUMBER\n")
    (package / "jit/top.py").write_text(
        "from boscage.jit.decorators import kernel\n"
        "from boscage.jit.middle import NUMBER\n"
        "@kernel\n"
        "def scale_number(factor): return NUMBER * factor\n"
    )

    def run_processes(number, arguments=("1",), stderr=None, **variables):
        (package / "jit/bottom.py").write_text(f"NUMBER = {number}\n")
        script = "from boscage.jit.top import scale_number as f; print(f({}), len(f.stats.cache_hits))"
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")} | variables
        commands = [[sys.executable, "-B", "-c", script.format(argument)] for argument in arguments]
        processes = [
            subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=stderr)
            for command in commands
        ]
        return [word for process in processes for word in process.communicate()[0].split()]

    return run_processes


def test_cache_entry_is_invalidated_when_imported_module_changes(run_kernel):
    assert [run_kernel(number) for number in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_concurrent_processes_write_separate_cache_entries(run_kernel):
    assert run_kernel(3, ["2", "0.5", "1j"]) == ["6", "0", "1.5", "0", "3j", "0"]
    assert run_kernel(3, ["2", "0.5", "1j"]) == ["6", "1", "1.5", "1", "3j", "1"]


def test_corrupt_entry_and_changed_settings_cause_recompilation(run_kernel, tmp_path):
    run_kernel(1)
    (path,) = (tmp_path / "cache/boscage").iterdir()
    assert run_kernel(1, NUMBA_BOUNDSCHECK="1") == ["1", "0"]
    path.write_bytes(path.read_bytes()[:500])
    assert [run_kernel(1), run_kernel(1)] == [["1", "0"], ["1", "1"]]


def test_read_only_installation_uses_user_cache_directory(run_kernel, tmp_path):
    (tmp_path / "boscage/__pycache__").touch()  # Unlike permissions, a file at this path also blocks root.
    home_variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home")) | {"NUMBA_CACHE_DIR": ""}
    assert [run_kernel(1, **home_variables), run_kernel(1, **home_variables)] == [["1", "0"], ["1", "1"]]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_compile_notice_is_printed_once_on_terminal(run_kernel):
    reader, terminal = os.openpty()
    run_kernel(1, stderr=terminal)
    run_kernel(1, stderr=terminal)
    os.write(terminal, b"end")
    assert re.fullmatch(rb"Boscage is compiling[^\n]*needed once.\s*\n(end)?", os.read(reader, 1000))


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_compile_notice_reports_unwritable_cache(run_kernel):
    reader, terminal = os.openpty()
    run_kernel(1, stderr=terminal, NUMBA_CACHE_DIR=os.devnull)
    assert b"set NUMBA_CACHE_DIR" in os.read(reader, 1000)


def test_compiled_modules_use_only_imports_that_cache_tracks():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py")}
    compiled = {path: source for path, source in sources.items() if re.search(r"\n@(kernel|inline|task)", source)}
    assert compiled
    for path, source in compiled.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("boscage") for alias in node.names), path
            elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("boscage")):
                assert (node.level, node.col_offset) == (0, 0), path
                assert (PACKAGE_DIRECTORY.parent / f"{node.module.replace('.', '/')}.py").is_file(), path
