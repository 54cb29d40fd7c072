"""Run Python code in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import boscage

_PYTHON_PATH = os.pathsep.join(str(Path(file).parents[1]) for file in (boscage.__file__, __file__))
_TIMEOUT_SECONDS = 900  # only turns a hang into a failure


def run_python_subprocess(arguments, working_directory=None, **extra_environment):
    """Run a new interpreter that can import `boscage` and `support`, and return the lines of its standard output.

    The process must exit with status 0 and an empty stderr, because an `IndexError` in a compiled task is only printed.
    """
    command = [sys.executable, "-B", "-W", "ignore::DeprecationWarning", *arguments]
    environment = os.environ | {"PYTHONPATH": _PYTHON_PATH} | extra_environment
    process = subprocess.run(
        command, env=environment, cwd=working_directory, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
    )
    assert (process.returncode, process.stderr) == (0, ""), process.stdout
    return process.stdout.splitlines()
