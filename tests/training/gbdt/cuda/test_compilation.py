"""Compile every CUDA kernel to PTX, with the argument types that fits pass. This needs no GPU."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from support.cuda_cases import CASES

from boscage import GradientBoostingRegressor

pytest.importorskip("boscage.training.gbdt.cuda.backend", exc_type=ImportError)

from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda.typing.typeof import typeof
from support.host_cuda_device import HostDevice

from boscage.training.gbdt.cuda.backend import CudaBackend, estimate_device_bytes

COMPUTE_CAPABILITY = (9, 0)


class RecordingDevice(HostDevice):
    def __init__(self):
        self.signatures = {}

    def create_launcher(self, *launches):
        for kernel, arrays in launches:
            self.signatures[kernel] = tuple(map(typeof, arrays))


class BackendCreatedError(Exception):
    pass


def raise_backend_created(*_):
    raise BackendCreatedError


def test_every_kernel_compiles_without_fused_or_approximate_arithmetic(monkeypatch):
    device = RecordingDevice()
    monkeypatch.setattr(CudaBackend, "begin_iteration", raise_backend_created)
    with device.substitute_for_gpu():
        for fit_case in CASES.values():
            with pytest.raises(BackendCreatedError):
                fit_case(100, device="cuda", n_estimators=1)
    assert len({kernel.py_func.__name__ for kernel in device.signatures}) == 16

    # Compiling a device function asks the current device for its compute capability.
    current_device = SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: current_device)
    multiplications = set()
    for kernel, signature in device.signatures.items():
        # A launch uses link-time optimisation, which could fuse what the compiler did not.
        options = {"cc": COMPUTE_CAPABILITY, "output": "ltoir", "device": False, "abi": "numba"}
        code = ObjectCode.from_ltoir(cuda.compile(kernel.py_func, signature, **options)[0])
        linker = Linker(code, options=LinkerOptions(arch="sm_90", link_time_optimization=True, ptx=True))
        ptx = bytes(linker.link("ptx").code).decode()
        multiplications.update(re.findall(r"\b(?:mul|fma|mad|div|rcp)\.[\w.]*f(?:32|64)", ptx))
    assert multiplications == {"mul.rn.f64", "div.rn.f64", "rcp.rn.f64"}


def test_too_little_device_memory_is_reported_with_the_amount_needed():
    device = RecordingDevice()
    device.free_bytes = 10**6
    X = np.random.default_rng(0).normal(size=(20_000, 16))
    with device.substitute_for_gpu(), pytest.raises(MemoryError, match=r"needs about \d+ MB .* has 1 MB free"):
        GradientBoostingRegressor(n_estimators=1, device="cuda").fit(X, X[:, 0])


def test_memory_estimate_covers_the_row_arrays_and_histograms(monkeypatch):
    allocated_bytes, estimates = [], []

    class MeasuringDevice(RecordingDevice):
        def allocate_zeros(self, shape, dtype):
            return self.copy_to_device(np.zeros(shape, dtype))

        def copy_to_device(self, array):
            allocated_bytes.append(array.nbytes)
            return np.array(array)

    def record_estimate(*arguments):
        estimates.append(estimate_device_bytes(*arguments))
        return estimates[-1]

    monkeypatch.setattr("boscage.training.gbdt.cuda.backend.estimate_device_bytes", record_estimate)
    monkeypatch.setattr(CudaBackend, "begin_iteration", raise_backend_created)
    with MeasuringDevice().substitute_for_gpu(), pytest.raises(BackendCreatedError):
        CASES["vector_leaves"](20_000, device="cuda", n_estimators=1)
    assert estimates[0] == pytest.approx(sum(allocated_bytes), rel=0.05)
