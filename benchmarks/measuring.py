"""Measure time, memory and test loss, and print the results as Markdown tables."""

import time
from pathlib import Path

import numpy as np
from sklearn import metrics


def time_call(function, *args, **kwargs):
    """Return the wall time of one call in seconds, and the call's result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_min_times(calls, repeats=3, budget_seconds=6.0):
    """Return the minimum wall time in seconds and the last result of each call, as two dicts keyed like `calls`.

    The calls are interleaved, so that a period of system noise affects all of them. Each runs up to `repeats` times,
    but is not repeated once its total time has reached `budget_seconds`.
    """
    times = {name: [] for name in calls}
    results = {}
    for _ in range(repeats):
        for name, call in calls.items():
            if sum(times[name]) < budget_seconds:
                seconds, results[name] = time_call(call)
                times[name].append(seconds)
    return {name: min(samples) for name, samples in times.items()}, results


def measure_time_and_memory(call):
    """Return the wall time of one call in seconds, and its peak increase in resident memory in MiB. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident set size
    initial_megabytes = _read_status_megabytes("VmRSS")
    seconds, _ = time_call(call)
    return seconds, _read_status_megabytes("VmHWM") - initial_megabytes


def _read_status_megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def get_predict_method(model):
    """Return `model.predict_proba` if it exists, otherwise `model.predict`."""
    return getattr(model, "predict_proba", model.predict)


def compute_loss(model, X, y):
    """Return the log loss if `model` has `predict_proba`, otherwise the root mean squared error."""
    if not hasattr(model, "predict_proba"):
        return metrics.root_mean_squared_error(y, model.predict(X))
    probabilities = np.asarray(model.predict_proba(X), float)
    normalized = probabilities / probabilities.sum(axis=1, keepdims=True)
    return metrics.log_loss(y, normalized, labels=range(probabilities.shape[1]))


def print_header(*titles):
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*values):
    print("| " + " | ".join(map(str, values)) + " |", flush=True)
