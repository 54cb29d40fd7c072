"""Measure a boosting fit's peak memory, scaling with the row count, and time under CPU contention. Linux only."""

import multiprocessing
import subprocess
import sys
from functools import partial

from boosting_fit import create_boosters
from datasets import make_synthetic_split
from measuring import measure_time_and_memory, print_header, print_row, time_call

SCALING_CASES = [
    ("LightGBM", 1_000_000),
    ("XGBoost", 1_000_000),
    ("Boscage", 100_000),
    ("Boscage", 1_000_000),
    ("Boscage", 10_000_000),
]
CONTENTION_REPEATS = 3


def measure_fit(library, n_rows):
    """Return the seconds and the peak added megabytes of one fit, after a small fit has loaded the library's code."""
    split = make_synthetic_split(n_rows)
    model = create_boosters(split)[library]
    model.fit(split.X[:5000], split.y[:5000])
    return measure_time_and_memory(partial(model.fit, split.X, split.y))


def benchmark_scaling():
    """Measure each case in a new process, so that the cases do not affect each other's memory use."""
    print_header("Library", "Rows", "Seconds", "Memory added, MB")
    for library, n_rows in SCALING_CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, megabytes = pool.apply(measure_fit, (library, n_rows))
        print_row(library, f"{n_rows:,}", f"{seconds:.3g}", f"{megabytes:.0f}")


def measure_mean_fit_time(split, n_jobs):
    model = create_boosters(split, n_jobs)["Boscage"]
    return sum(time_call(model.fit, split.X, split.y)[0] for _ in range(CONTENTION_REPEATS)) / CONTENTION_REPEATS


def benchmark_cpu_contention():
    """Time fits with 1, 2 and 8 threads while another process occupies one core."""
    print_header("Rows, one core busy", "1 thread, s", "2 threads / 1", "8 threads / 1")
    busy_process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for n_rows in 5_000, 50_000, 300_000:
            split = make_synthetic_split(n_rows)
            times = {n_jobs: measure_mean_fit_time(split, n_jobs) for n_jobs in (1, 2, 8)}
            print_row(f"{n_rows:,}", f"{times[1]:.3g}", f"{times[2] / times[1]:.2f}", f"{times[8] / times[1]:.2f}")
    finally:
        busy_process.kill()


def main():
    benchmark_scaling()
    print()
    benchmark_cpu_contention()


if __name__ == "__main__":
    main()
