"""A short, seeded run of `support/fuzzer.py`, whose docstring describes longer runs."""

import json

import pytest
from support.processes import run_python_subprocess

pytest.importorskip("resource")


@pytest.mark.parametrize(
    "options", [["--cases", "400"], ["--cases", "300", "--converters"]], ids=["model_files", "converters"]
)
def test_mutated_file_is_rejected_or_usable(options):
    counts = json.loads(run_python_subprocess(["-m", "support.fuzzer", *options])[-1])
    assert counts["failed"] == 0
    # The mutations must pass the container's checks often enough, and must often be detected.
    assert 0.1 < counts["accepted"] / counts["cases"] < 0.9
