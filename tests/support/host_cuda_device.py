"""Stand-ins for `CudaDevice` with NumPy arrays. As a script, this runs cases in Numba's CUDA simulator."""

import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
from support.cuda_cases import assert_same_model_on_cuda

from boscage.training.gbdt.cuda.device import TransferBuffer


class HostDevice:
    block_count = 2
    free_bytes = 2**40

    def get_free_bytes(self):
        return self.free_bytes

    def allocate_zeros(self, shape, dtype):
        return np.zeros(shape, dtype)

    def copy_to_device(self, array):
        return np.array(array, order="C")

    copy_to_host = copy_to_device

    def create_transfer_buffer(self, word_count):
        return TransferBuffer(np.zeros(word_count, np.int64), np.zeros(word_count, np.int64))

    def upload_words(self, buffer, word_count):
        buffer.device[:word_count] = buffer.host[:word_count]

    def download_words(self, buffer, word_count):
        buffer.host[:word_count] = buffer.device[:word_count]

    def synchronize(self):
        pass

    def substitute_for_gpu(self):
        return patch("boscage.training.gbdt.cuda.backend.open_cuda_device", lambda _: nullcontext(self))


class SimulatedDevice(HostDevice):
    """Needs `NUMBA_ENABLE_CUDASIM=1`. Each thread of a block is a Python thread."""

    def __init__(self, threads_per_block):
        self.threads_per_block = threads_per_block

    def create_launcher(self, *launches):
        def launch_kernels():
            for kernel, arrays in launches:
                kernel[self.block_count, self.threads_per_block](*arrays)

        return launch_kernels


if __name__ == "__main__":
    threads_per_block, n_rows, n_estimators, max_leaf_nodes = map(int, sys.argv[1:5])
    with SimulatedDevice(threads_per_block).substitute_for_gpu():
        for name in sys.argv[5:]:
            assert_same_model_on_cuda(name, n_rows, n_estimators=n_estimators, max_leaf_nodes=max_leaf_nodes)
            print(name, flush=True)
