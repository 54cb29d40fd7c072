"""Compare CUDA fits with CPU fits bit for bit: in Numba's simulator, and on a GPU if there is one."""

import pytest
from numpy.testing import assert_array_equal
from support.cuda_cases import CASES, assert_same_model_on_cuda, make_frame
from support.processes import run_python_subprocess

import boscage
from boscage import GradientBoostingRegressor

pytest.importorskip("boscage.training.gbdt.cuda.backend", exc_type=ImportError)

import cupy


def count_gpus():
    try:
        return cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError:
        return 0


requires_gpu = pytest.mark.skipif(not count_gpus(), reason="needs a GPU")


def run_in_simulator(names, threads_per_block, n_rows, n_estimators, max_leaf_nodes):
    sizes = map(str, (threads_per_block, n_rows, n_estimators, max_leaf_nodes))
    # NumPy warns about the integer overflow that the hashes rely on.
    arguments = ["-W", "ignore::RuntimeWarning", "-m", "support.host_cuda_device", *sizes, *names]
    assert run_python_subprocess(arguments, NUMBA_ENABLE_CUDASIM="1") == list(names)


def test_simulated_fits_match_the_cpu():
    run_in_simulator(CASES, threads_per_block=1, n_rows=100, n_estimators=2, max_leaf_nodes=6)


def test_simulated_fit_matches_the_cpu_with_several_threads_in_a_block():
    run_in_simulator(["constrained_regressor"], threads_per_block=4, n_rows=80, n_estimators=1, max_leaf_nodes=4)


@requires_gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("n_rows", "max_leaf_nodes"), [(100, 6), (5_000, 63), (200_000, 255)])
def test_gpu_fit_matches_the_cpu(name, n_rows, max_leaf_nodes):
    assert_same_model_on_cuda(name, n_rows, n_estimators=10, max_leaf_nodes=max_leaf_nodes)


@requires_gpu
def test_gpu_fit_resumes_a_cpu_checkpoint(tmp_path):
    X, y = make_frame(2_000)
    model = GradientBoostingRegressor(n_estimators=10, random_state=0)
    expected = model.fit(X, y).predict(X)
    model.fit(X, y, callbacks=[lambda state: state.number == 4], checkpoint=tmp_path / "checkpoint")
    model.set_params(device="cuda").fit(X, y, checkpoint=tmp_path / "checkpoint").save(tmp_path / "model")
    assert_array_equal(boscage.load(tmp_path / "model").predict(X), expected)


def test_absent_gpu_is_reported():
    error, message = (ValueError, "cuda:99. does not exist") if count_gpus() else (RuntimeError, "needs an NVIDIA GPU")
    with pytest.raises(error, match=message):
        GradientBoostingRegressor(device="cuda:99").fit(*make_frame(100))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"device": "gpu"}, "device must be 'cpu', 'cuda' or 'cuda:N'"),
        ({"loss": lambda y, scores: scores - y}, "does not support a loss that is computed in Python"),
        ({"line_search": True}, "does not support line_search"),
    ],
)
def test_unsupported_parameter_is_rejected_by_name(parameters, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(**{"device": "cuda"} | parameters).fit(*make_frame(100))
