"""Time a process's first fit and prediction with a cold and warm cache, relative to importing sklearn.ensemble."""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import print_header, print_row, time_call

import boscage

CASES = [("GradientBoostingClassifier", 500), ("GradientBoostingClassifier", 5000), ("RandomForestClassifier", 5000)]
SCRIPT_TEMPLATE = """
import numpy as np
from boscage import {class_name}
X = np.random.default_rng(0).normal(size=({n_rows}, 10))
{class_name}(random_state=0).fit(X, X[:, 0] > X[:, 1] ** 2).predict_proba(X)
"""


def time_script(script, **environment):
    """Return the seconds that a new interpreter takes to run `script`, with the extra variables in `environment`."""
    seconds, _ = time_call(subprocess.run, [sys.executable, "-c", script], env=os.environ | environment, check=True)
    return seconds


def main():
    compileall.compile_dir(Path(boscage.__file__).parent, quiet=1)  # write the bytecode, as `pip install` does
    print_header("Model", "Rows", "Unit, seconds", "First ever", "Later")
    for class_name, n_rows in CASES:
        script = SCRIPT_TEMPLATE.format(class_name=class_name, n_rows=n_rows)
        with tempfile.TemporaryDirectory() as cache_directory:
            cold_seconds = time_script(script, NUMBA_CACHE_DIR=cache_directory)
            warm_seconds = min(time_script(script, NUMBA_CACHE_DIR=cache_directory) for _ in range(2))
        import_seconds = min(time_script("import sklearn.ensemble") for _ in range(2))
        ratios = (f"{seconds / import_seconds:.1f}" for seconds in (cold_seconds, warm_seconds))
        print_row(f"`{class_name}`", f"{n_rows:,}", f"{import_seconds:.2f}", *ratios)


if __name__ == "__main__":
    main()
