"""Measure how the latency of the review queue's operations scales with the number of cases.

    python benchmarks/review_queue.py [--cases 1000 1000000] [--directory DIRECTORY]

Each operation is a transaction that waits for the disk, so use a directory on the type of disk used in production.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
from measuring import print_header, print_row, time_call

from boscage import ReviewQueue

N_COLUMNS = 6
N_REVIEWS = 300
REVIEWER = "a"


def time_enqueue(queue, n_cases):
    """Add `n_cases` random cases to `queue`, and return the seconds that `add_decisions` takes."""
    rng = np.random.default_rng(0)
    decisions = pl.DataFrame({"decision": "review", "stage": "full", "score": rng.random(n_cases)})
    X = rng.normal(size=(n_cases, N_COLUMNS)).round(3)
    seconds, _ = time_call(queue.add_decisions, decisions, X, np.arange(n_cases), version="v1")
    return seconds


def time_review(queue):
    """Review one case, and return the seconds that `next_case`, `record` and `backlog` take."""
    lease_seconds, case = time_call(queue.next_case, REVIEWER)
    record_seconds, _ = time_call(queue.record, case.id, False, REVIEWER)
    backlog_seconds, _ = time_call(queue.backlog)
    return lease_seconds, record_seconds, backlog_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, nargs="+", default=[1000, 1_000_000], help=f"{N_REVIEWS} or more")
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        queues = {n_cases: ReviewQueue(Path(directory, str(n_cases)), random_state=0) for n_cases in options.cases}
        enqueue_times = {n_cases: time_enqueue(queue, n_cases) for n_cases, queue in queues.items()}
        review_times = defaultdict(list)
        for _ in range(N_REVIEWS):  # interleave the queues, so that a period of system noise affects all of them
            for n_cases, queue in queues.items():
                review_times[n_cases].append(time_review(queue))

        print_header(
            "Cases", "next case (ms)", "verdict (ms)", "backlog (ms)", "next, ratio", "queuing (s)", "file (MB)"
        )
        median_milliseconds = {n_cases: 1000 * np.median(times, axis=0) for n_cases, times in review_times.items()}
        for n_cases, medians in median_milliseconds.items():
            lease_ratio = medians[0] / median_milliseconds[options.cases[0]][0]
            file_megabytes = queues[n_cases].path.stat().st_size / 1e6
            values = (*medians, lease_ratio, enqueue_times[n_cases])
            print_row(f"{n_cases:,}", *(f"{value:.2f}" for value in values), f"{file_megabytes:.1f}")


if __name__ == "__main__":
    main()
