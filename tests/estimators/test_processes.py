"""Test that results are reproducible across thread counts, forks, interrupts and CPU types."""

import itertools
import os
import textwrap

import pytest
from support.processes import run_python_subprocess
from support.training_data import compute_model_digests, make_boosting_regressor, make_numeric_data

from boscage.parallel import thread_pool
from boscage.parallel.thread_pool import AdaptiveThreadLimit

SCRIPT_PRELUDE = """
from support.training_data import *
import boscage.parallel.thread_pool
boscage.parallel.thread_pool.count_usable_cores = lambda: 8
"""


def run_script(script, working_directory=None, **extra_environment):
    """Run `script` after `SCRIPT_PRELUDE` in a new interpreter, and return its output split at whitespace."""
    arguments = ["-c", SCRIPT_PRELUDE + textwrap.dedent(script)]
    return " ".join(run_python_subprocess(arguments, working_directory, **extra_environment)).split()


@pytest.mark.parametrize("n_rows", [150, 9_000, 70_000])
def test_results_are_bit_identical_for_any_thread_count(monkeypatch, n_rows):
    monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: 8)
    monkeypatch.setattr("boscage.training.gbdt.backend._MIN_ELEMENTS_FOR_THREADS", 0)
    # Otherwise the adaptive limit would deactivate the threads that exceed the real core count.
    monkeypatch.setattr(AdaptiveThreadLimit, "record_cpu_utilization", lambda *_: None)
    expected = compute_model_digests(n_rows, n_jobs=1)
    for n_jobs in (2, 3, 7) if n_rows < 70_000 else (3,):
        assert compute_model_digests(n_rows, n_jobs) == expected


def test_results_are_bit_identical_when_thread_count_changes_during_fit(monkeypatch):
    monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: 8)
    expected = compute_model_digests(5_000, n_jobs=1)
    call_counter = itertools.count()
    monkeypatch.setattr(
        AdaptiveThreadLimit, "update_thread_count", lambda self: 1 + next(call_counter) % self._max_thread_count
    )
    assert compute_model_digests(5_000, n_jobs=3) == expected


def test_concurrent_first_fits_in_new_process_are_bit_identical():
    expected = compute_model_digests(300, n_jobs=1)
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import nullcontext
        from boscage.jit.decorators import TaskFunction
        if hasattr(TaskFunction.address, "lock"):  # `cached_property` has a lock only up to Python 3.11
            TaskFunction.address.lock = nullcontext()
        with ThreadPoolExecutor(4) as executor:
            for digests in executor.map(compute_model_digests, [300] * 4, [1, 2, 1, 2]):
                print(*digests)
    """
    assert run_script(script) == expected * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_after_or_during_fit_is_bit_identical():
    script = """
        import os
        def fit_in_child():
            child_pid = os.fork()
            if child_pid == 0:
                print(*compute_model_digests(5_000, n_jobs=2), flush=True)
                os._exit(0)
            os.waitpid(child_pid, 0)
        print(*compute_model_digests(5_000, n_jobs=2), flush=True)
        fit_in_child()
        model = make_boosting_regressor(n_estimators=1, n_jobs=2)
        model.fit(*make_numeric_data(), callbacks=[lambda _: fit_in_child()])
    """
    assert run_script(script) == compute_model_digests(5_000, n_jobs=1) * 3


def test_sigint_stops_fit_and_its_threads_and_keeps_previous_model():
    script = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X, y = make_numeric_data(5_000)
        model = make_boosting_regressor(n_jobs=2).fit(X, y)
        expected = model.predict(X)
        def start_timer(iteration):
            if iteration.number == 1:
                timer.start()
        for delay in np.linspace(0, 0.02, 20):
            timer = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
            try:
                model.set_params(n_estimators=10**9).fit(X, -y, callbacks=[start_timer])
            except KeyboardInterrupt:
                timer.join()
                print(threading.active_count(), np.array_equal(model.predict(X), expected))
    """
    assert run_script(script) == ["1", "True"] * 20


def test_results_are_bit_identical_without_simd_extensions():
    """The environment variables are those of `run.py bounds`, so that both share one set of cached kernels."""
    script = "print(*compute_model_digests(5_000, n_jobs=2))"
    digests = run_script(script, NUMBA_CPU_NAME="generic", NUMBA_BOUNDSCHECK="1")
    assert digests == compute_model_digests(5_000, n_jobs=1)


def test_predict_works_without_cached_kernels_or_writable_cache_directory(tmp_path):
    (tmp_path / "home").touch()  # permissions do not restrict root, but no directory can be created under a file
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    X, y = make_numeric_data()
    model = make_boosting_regressor().fit(X, y)
    model.save(tmp_path / "model")
    script = "print(boscage.load('model').predict(make_numeric_data()[0][:1])[0])"
    assert run_script(script, tmp_path, **environment) == [str(model.predict(X)[0])]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "model"]
