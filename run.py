"""Run Boscage from a checkout with only Python installed: `python run.py test`, `bounds`, `lint`, or a command: `demo`.

The script maintains a virtual environment in `.venv`, and reinstalls into it whenever `pyproject.toml` has changed.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
SCRIPTS_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
PYTEST_COMMAND = ["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile"]
BOUNDS_TEST_PATHS = [
    "tests/training/test_binning.py",
    "tests/training/gbdt/test_tree_growth.py",
    "tests/numerics",
    "tests/trees",
    "tests/inference",
    "tests/formats",
    "tests/jit/test_bounds.py",
    "tests/data/test_string_interning.py",
    "tests/estimators/forests/test_decision_tree.py",
    "tests/estimators/boosting/test_losses.py",
    "tests/estimators/test_array_layouts.py",
    "tests/estimators/test_parameter_limits.py",
]
CHECK_COMMANDS = {
    "test": [PYTEST_COMMAND],
    "bounds": [[*PYTEST_COMMAND, *BOUNDS_TEST_PATHS]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["lint-imports"], ["mypy"]],
}
EXTRA_BY_CHECK = {"test": "test", "bounds": "test", "lint": "lint"}


def run_program(program, *arguments, working_directory=None):
    """Run a program from the virtual environment. If it fails, exit with its status."""
    exit_status = subprocess.run([SCRIPTS_DIRECTORY / program, *arguments], cwd=working_directory).returncode
    if exit_status:
        sys.exit(exit_status)


def install_package(extra):
    """Install the checkout with `extra`, or with none, unless that was done with the current `pyproject.toml`."""
    stamp_path = VENV_DIRECTORY / f"installed-{extra or 'base'}"
    pyproject_content = (ROOT / "pyproject.toml").read_bytes()
    if stamp_path.exists() and stamp_path.read_bytes() == pyproject_content:
        return
    print(f"Installing into {VENV_DIRECTORY}", file=sys.stderr)
    venv.create(VENV_DIRECTORY, with_pip=True)
    requirement = f".[{extra}]" if extra else "."
    run_program("pip", "install", "-q", "--disable-pip-version-check", "-e", requirement, working_directory=ROOT)
    stamp_path.write_bytes(pyproject_content)


def main():
    command, *arguments = sys.argv[1:] or ["--help"]
    extra = EXTRA_BY_CHECK.get(command)
    install_package(extra)
    if command not in CHECK_COMMANDS:
        run_program("boscage", command, *arguments)
        return
    if command == "bounds":  # the generic CPU has no vector extensions, so this also tests the portable code paths
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CPU_NAME="generic")
    if extra == "test":
        run_program("boscage", "warmup")  # otherwise each pytest worker would compile the same kernels
    for check_command in CHECK_COMMANDS[command]:
        run_program(*check_command, *arguments, working_directory=ROOT)


if __name__ == "__main__":
    main()
