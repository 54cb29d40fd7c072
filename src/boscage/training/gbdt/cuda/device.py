"""Memory, transfers and kernel launches on one GPU. Other modules use only NumPy's interface on its arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np
from numba import cuda
from numpy.typing import DTypeLike, NDArray

from boscage.jit.structs import Ints
from boscage.training.gbdt.cuda.layout import MAX_BLOCK_THREADS

DeviceArray = Any

_BLOCKS_PER_MULTIPROCESSOR = 6  # as many as fit with a histogram's 32 kB of shared memory
_MIN_BLOCKS = 128  # Numba warns about a smaller grid


class KernelLaunch(NamedTuple):
    """Every kernel loops over its work, so it gives the same result for any grid and any power-of-two block size."""

    kernel: Any
    arrays: Sequence[DeviceArray]


class TransferBuffer(NamedTuple):
    """An int64 array in page-locked host memory, and its copy on the device."""

    host: Ints
    device: DeviceArray


class CudaDevice:
    """The current device. All its work is ordered on one stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        multiprocessor_count = cupy.cuda.Device().attributes["MultiProcessorCount"]
        self.block_count = max(_BLOCKS_PER_MULTIPROCESSOR * multiprocessor_count, _MIN_BLOCKS)

    def get_free_bytes(self) -> int:
        return int(cupy.cuda.Device().mem_info[0])

    def allocate_zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        return cupy.zeros(shape, dtype)

    def copy_to_device(self, array: NDArray[Any]) -> DeviceArray:
        return cupy.asarray(array, order="C", blocking=True)

    def copy_to_host(self, array: DeviceArray) -> NDArray[Any]:
        return array.get(self._stream)

    def create_transfer_buffer(self, word_count: int) -> TransferBuffer:
        return TransferBuffer(cupyx.zeros_pinned(word_count, np.int64), cupy.zeros(word_count, np.int64))

    def upload_words(self, buffer: TransferBuffer, word_count: int) -> None:
        """Start copying the first words to the device. The host must not write them before the next download."""
        buffer.device.data.copy_from_host_async(buffer.host.ctypes.data, 8 * word_count, self._stream)

    def download_words(self, buffer: TransferBuffer, word_count: int) -> None:
        """Copy the first words to the host, once all earlier work is complete."""
        buffer.device.data.copy_to_host_async(buffer.host.ctypes.data, 8 * word_count, self._stream)
        self._stream.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def create_launcher(self, *launches: KernelLaunch) -> Callable[[], None]:
        """Return a function that starts `launches` in order.

        Launching one kernel from Python takes longer than most run, so later calls replay a CUDA graph. The first call
        cannot be captured, because it may have to compile and load the kernels.
        """
        stream = self._stream
        configuration = self.block_count, MAX_BLOCK_THREADS, cuda.external_stream(stream.ptr)
        calls = [
            (kernel[configuration], [cuda.as_cuda_array(array, sync=False) for array in arrays])
            for kernel, arrays in launches
        ]
        graph = None

        def launch_directly() -> None:
            for configured_kernel, arguments in calls:
                configured_kernel(*arguments)

        def launch_kernels() -> None:
            nonlocal graph
            if graph is not None:
                graph.launch(stream)
                return
            launch_directly()
            stream.begin_capture()
            try:
                launch_directly()
            finally:
                captured_graph = stream.end_capture()
            graph = captured_graph

        return launch_kernels


@contextmanager
def open_cuda_device(index: int) -> Iterator[CudaDevice]:
    """Make GPU `index` current, with a stream and a memory pool of its own, so that a fit returns all its memory."""
    try:
        device_count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(f'device="cuda" needs an NVIDIA GPU and its driver, but CUDA reports: {error}') from error
    if index >= device_count:
        raise ValueError(f'device="cuda:{index}" does not exist; this machine has {device_count} GPUs.')
    with (
        cupy.cuda.Device(index),
        cupy.cuda.Stream(non_blocking=True) as stream,
        cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc),
    ):
        try:
            yield CudaDevice(stream)
        finally:
            stream.synchronize()
