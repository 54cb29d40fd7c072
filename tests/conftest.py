"""Configure every test: a fixed NumPy seed, passive OpenMP waiting and the default SIGINT handler."""

import os
import signal

import numpy as np
import pytest

# Tests run in parallel processes, where the other libraries' OpenMP threads would spin on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def seed_numpy():
    """Seed NumPy's global generator, from which an estimator with `random_state=None` draws its seed."""
    np.random.seed(0)  # noqa: NPY002


seed_numpy()  # for the models that are fitted on import
seeded_module = pytest.fixture(seed_numpy, name="seeded_module", autouse=True, scope="module")
seeded_test = pytest.fixture(seed_numpy, name="seeded_test", autouse=True)


@pytest.fixture(scope="session", autouse=True)
def _restore_sigint_handler():
    """Handle SIGINT even in a shell's background job, which ignores it. Otherwise the interrupt tests would hang."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def restore_registry():
    """Unregister the objectives that a test registers."""
    from boscage.objectives.regression import REGRESSION_OBJECTIVES

    original = dict(REGRESSION_OBJECTIVES)
    yield
    REGRESSION_OBJECTIVES.clear()
    REGRESSION_OBJECTIVES.update(original)
