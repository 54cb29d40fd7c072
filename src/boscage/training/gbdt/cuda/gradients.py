"""One booster's labels, row sample and gradient pairs on the device."""

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.structs import Ints, Ints2D
from boscage.numerics.fixed_point import COUNT, NEG_GRADIENT
from boscage.objectives.derivatives import differentiate_softmax_loss
from boscage.training.gbdt.cuda import gradient_kernels as kernels
from boscage.training.gbdt.cuda.device import CudaDevice, DeviceArray, KernelLaunch
from boscage.training.gbdt.cuda.layout import MAX_CHANNELS
from boscage.training.gbdt.gradient_format import GradientFormat, GradientScales
from boscage.training.gbdt.params import BoosterParams, BoostingProblem, compute_min_hessian_ratio


class DeviceGradients:
    """`pairs` has shape (n_outputs, n_rows, 2). `tree_pairs` is that too, or its sketch for vector leaves."""

    def __init__(
        self,
        device: CudaDevice,
        problem: BoostingProblem,
        labels: LabelData,
        scores: DeviceArray,
        params: BoosterParams,
        gradient_format: GradientFormat,
    ) -> None:
        self._device = device
        self._objective = objective = problem.objective
        self._format = gradient_format
        self.targets = device.copy_to_device(labels.y)
        self.is_sampled = device.allocate_zeros(labels.n_rows, np.bool_)
        self.pairs = self.tree_pairs = device.allocate_zeros((objective.n_outputs, labels.n_rows, 2), np.int64)

        shape = 1 + objective.n_outputs, kernels.CONTROL_WORDS
        self._buffer = device.create_transfer_buffer(shape[0] * shape[1])
        self._control = self._buffer.host.reshape(shape)
        self._control_floats = self._control.view(np.float64)
        self._control[0, kernels.PAIR_COUNT_BITS] = gradient_format.count_bits
        self._control[0, kernels.HAS_WEIGHTS] = labels.weights is not None
        self._control_floats[0, kernels.MIN_HESSIAN_RATIO] = compute_min_hessian_ratio(params, objective)
        self._control_floats[0, kernels.SAMPLE_FRACTION] = params.subsample

        control = self._buffer.device.reshape(shape)
        weights = device.copy_to_device(np.ones(1) if labels.weights is None else labels.weights)
        row_derivatives = type(objective).row_derivatives
        is_softmax = row_derivatives is differentiate_softmax_loss
        normalizers = device.allocate_zeros((2, labels.n_rows if is_softmax else 1), np.float64)
        launches = [KernelLaunch(kernels.draw_row_sample, [control, weights, self.is_sampled])]
        if is_softmax:
            launches.append(KernelLaunch(kernels.compute_softmax_normalizers, [scores, normalizers]))
        arrays = [control, self.targets, weights, self.is_sampled, scores, normalizers, self.pairs]
        launches.append(KernelLaunch(kernels.create_gradient_kernel(row_derivatives), arrays))
        self._launch_gradients = device.create_launcher(*launches)

        if problem.has_vector_leaves:
            self.tree_pairs = device.allocate_zeros((2, labels.n_rows, 2), np.int64)
            self._sketch_buffer = device.create_transfer_buffer(kernels.SKETCH_OUTPUT_ORDER + objective.n_outputs)
            arrays = [self._sketch_buffer.device, self.pairs, self.tree_pairs]
            self._launch_sketch = device.create_launcher(KernelLaunch(kernels.sketch_gradients, arrays))

    @property
    def sums(self) -> Ints2D:
        """The sums over the sampled rows, by output and channel."""
        return self._control[1:, : NEG_GRADIENT + 1]

    def compute_pairs(self, sample_seed: int, scales: GradientScales) -> GradientScales:
        """Fill `is_sampled`, `pairs` and `sums`, and return their scales. The previous `scales` are tried first."""
        floats = self._control_floats
        self._control[0, kernels.SAMPLE_SEED] = sample_seed
        floats[1:, kernels.KERNEL_PARAMETER] = self._objective.kernel_parameters
        while True:
            self.sums[:] = 0
            floats[0, kernels.MAX_GRADIENT] = floats[0, kernels.MAX_HESSIAN] = 0
            floats[0, kernels.GRADIENT_SCALE], floats[0, kernels.HESSIAN_SCALE] = scales
            self._device.upload_words(self._buffer, self._control.size)
            self._launch_gradients()
            self._device.download_words(self._buffer, self._control.size)
            maxima = float(floats[0, kernels.MAX_GRADIENT]), float(floats[0, kernels.MAX_HESSIAN])
            correct_scales = self._format.compute_scales(*maxima)
            if correct_scales == scales:
                return scales
            scales = correct_scales

    def compute_sketch(self, output_order: Ints, shift: int) -> Ints:
        """Fill `tree_pairs`, and return its sums by channel."""
        control = self._sketch_buffer.host
        control[:MAX_CHANNELS] = 0
        control[COUNT] = self.sums[0, COUNT]
        control[kernels.SKETCH_SHIFT] = shift
        control[kernels.SKETCH_COUNT_BITS] = self._format.count_bits
        control[kernels.SKETCH_OUTPUT_ORDER :] = output_order
        self._device.upload_words(self._sketch_buffer, len(control))
        self._launch_sketch()
        self._device.download_words(self._sketch_buffer, MAX_CHANNELS)
        return control[:MAX_CHANNELS]
