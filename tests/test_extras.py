"""Test that the base installation needs no optional dependency, and that import errors name the extra to install."""

import subprocess
import sys
import tomllib
from pathlib import Path

from boscage.utils.optional_dependencies import _MODULES_BY_EXTRA

# The arguments are the modules to block: importing a module whose entry in `sys.modules` is None raises ImportError.
IMPORT_SCRIPT = """
import sys
from importlib import import_module

sys.modules.update(dict.fromkeys(sys.argv[1:]))
from boscage import *
import boscage.cli, boscage.diagnostics, boscage.evaluation

for name in "distributed", "plots", "server.app":
    try:
        import_module(f"boscage.{name}")
    except ImportError as error:
        print(error)
"""


def test_public_api_imports_without_extras_and_optional_packages_name_their_extra():
    extra_modules = [name for names in _MODULES_BY_EXTRA.values() for name in names]
    command = [sys.executable, "-c", IMPORT_SCRIPT, "pandas", "pydantic", "starlette", *extra_modules]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [line.split()[-2] for line in process.stdout.splitlines()] == ["[dask]", "[report]", "[serve]"]


def test_extras_named_in_errors_install_the_missing_modules():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = {extra: " ".join(specifiers) for extra, specifiers in project["optional-dependencies"].items()}
    for extra, module_names in _MODULES_BY_EXTRA.items():
        assert all(name.replace("_", "-") in requirements[extra] for name in module_names)
        assert (extra in requirements["all"]) == (extra != "cuda")  # CUDA's packages are specific to the hardware
