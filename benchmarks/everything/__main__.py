"""Time every estimator's fit, predict, save and load against the fastest baseline, lowest speed-up first."""

import argparse
import compileall
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from measuring import print_header, print_row

import boscage
from boscage.estimators.warmup import compile_all_kernels
from everything.models import MODEL_FACTORIES
from everything.operations import CLI_MODEL_NAMES, time_operations
from everything.synthetic_data import make_split

ALL_FAMILIES = list(MODEL_FACTORIES)
FAST_FAMILIES = [family for family in ALL_FAMILIES if family != "AutoEnsemble"]  # its baseline would take minutes
MAIN_FAMILIES = ["RandomForest", "GradientBoosting"]
# Each case is (dataset shape, interface, estimator families).
CASES = [
    ("small", "NumPy", ALL_FAMILIES),
    ("small regression", "pandas", ALL_FAMILIES),
    ("small mixed", "Polars", ALL_FAMILIES),
    ("small text", "sparse", FAST_FAMILIES),
    ("large", "NumPy", FAST_FAMILIES),
    ("large regression", "Polars", FAST_FAMILIES),
    ("large mixed", "pandas", FAST_FAMILIES),
    ("large mixed", "Polars", MAIN_FAMILIES),
    ("wide", "NumPy", FAST_FAMILIES),
    ("wide", "pandas", MAIN_FAMILIES),
    ("wide", "Polars", ["RandomForest"]),
    ("100 classes", "NumPy", FAST_FAMILIES),
    ("100,000 categories", "pandas", FAST_FAMILIES),
    ("100,000 categories", "Polars", ["RandomForest"]),
    ("text", "sparse", FAST_FAMILIES),
    ("small", "GridSearchCV", list(CLI_MODEL_NAMES)),
    ("medium", "NumPy", ["AutoEnsemble"]),
    ("medium", "GridSearchCV", MAIN_FAMILIES),
    ("small", "command", MAIN_FAMILIES),
    ("large mixed", "command", ["GradientBoosting"]),
    ("wide", "command", ["GradientBoosting"]),
    ("100 classes", "command", ["GradientBoosting"]),
    ("100,000 categories", "command", ["GradientBoosting"]),
]


class BenchmarkResult(NamedTuple):
    """The timing of one operation. Results sort by `speedup`, the fastest baseline's time divided by Boscage's."""

    speedup: float
    family: str
    operation: str
    shape: str
    interface: str
    details: tuple[str, ...]  # formatted: both times, the baseline's name and both losses

    @property
    def table_columns(self):
        return self.family, self.operation, self.shape, self.interface, *self.details


def run_case(shape, interface, families, skip_baselines):
    """Yield a `BenchmarkResult` for each operation of each family that supports the dataset."""
    split = make_split(shape, interface)
    for family in families:
        models = MODEL_FACTORIES[family](split)
        if not models:
            continue
        if skip_baselines:
            models = {"Boscage": models["Boscage"]}
        with tempfile.TemporaryDirectory() as directory:
            for operation, times, losses in time_operations(interface, models, split, Path(directory)):
                baseline = min(set(times) - {"Boscage"}, key=times.get, default="Boscage")
                loss_text = f"{losses['Boscage']:.3g}, {losses[baseline]:.3g}" if losses else ""
                details = f"{times['Boscage'] * 1e3:,.2f}", f"{times[baseline] * 1e3:,.2f}", baseline, loss_text
                yield BenchmarkResult(times[baseline] / times["Boscage"], family, operation, shape, interface, details)


def format_speedup_summary(speedups):
    return f"{geometric_mean(speedups):.1f} ({min(speedups):.2f})" if speedups else "-"


def print_grouped_summary(results, field):
    """Print the geometric mean and minimum speed-up of each operation, for each value of `field` and overall."""
    operations = list(dict.fromkeys(result.operation for result in results))
    groups = {}
    for result in results:
        groups.setdefault(getattr(result, field), []).append(result)
    groups["all"] = results
    print()
    print_header(field.capitalize(), *operations)
    for value, group in groups.items():
        speedups = ([result.speedup for result in group if result.operation == name] for name in operations)
        print_row(value, *map(format_speedup_summary, speedups))


def main():
    shapes = list(dict.fromkeys(shape for shape, _, _ in CASES))
    interfaces = list(dict.fromkeys(interface for _, interface, _ in CASES))
    parser = argparse.ArgumentParser(prog="python -m everything", description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=shapes)
    parser.add_argument("--interfaces", nargs="*", choices=interfaces)
    parser.add_argument("--families", nargs="*", choices=ALL_FAMILIES, default=ALL_FAMILIES)
    parser.add_argument("--ours", dest="skip_baselines", action="store_true", help="time only Boscage")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    compileall.compile_dir(Path(boscage.__file__).parent, quiet=1)  # write the bytecode, as `pip install` does
    compile_all_kernels()

    results = []
    for shape, interface, families in CASES:
        families = [family for family in families if family in options.families]
        if families and shape in (options.shapes or shapes) and interface in (options.interfaces or interfaces):
            for result in run_case(shape, interface, families, options.skip_baselines):
                results.append(result)
                print(f"{result.speedup:7.2f}", *result.table_columns, sep=" | ", file=sys.stderr)

    print_header("Ratio", "Estimator", "Job", "Shape", "Interface", "Boscage, ms", "Peer, ms", "Peer", "Loss of each")
    for result in sorted(results):
        print_row(f"{result.speedup:.2f}", *result.table_columns)
    for field in "family", "shape", "interface":
        print_grouped_summary(results, field)
    speedups = [result.speedup for result in results]
    slower_count = sum(speedup < 1 for speedup in speedups)
    print(f"\nGeometric mean of {len(speedups)}: {geometric_mean(speedups):.2f}. Under 1: {slower_count}.")


if __name__ == "__main__":
    main()
