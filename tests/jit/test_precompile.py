"""Tests of task compilation in a subprocess."""

import os
import subprocess
import sys

import pytest

TASK_MODULE = """
from boscage.jit.decorators import task
from boscage.jit.structs import Struct

class Counter(Struct):
    total: int = 0

@task
def add_index(counter: Counter, index: int, thread: int) -> None:
    counter.total += index
"""
SCRIPT = """
import sys
from boscage.jit.precompile import compile_in_subprocess
from boscage.parallel.thread_pool import create_serial_pool

sys.path.append("modules")
{setup_code}
from deferred_tasks import Counter, add_index
compile_in_subprocess(add_index)
counter = Counter()
create_serial_pool().run(add_index, counter, 10)
print(counter.total, add_index._callbacks[0].cache_hits)
"""


@pytest.mark.parametrize(
    ("setup_code", "is_cache_hit"),
    [("", True), ("sys.executable = 'absent'", False), ("sys.frozen = True", False)],
)
def test_task_is_compiled_by_subprocess_if_python_can_be_started(tmp_path, setup_code, is_cache_hit):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/deferred_tasks.py").write_text(TASK_MODULE)
    command = [sys.executable, "-c", SCRIPT.format(setup_code=setup_code)]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"45 {int(is_cache_hit)}\n", "")
