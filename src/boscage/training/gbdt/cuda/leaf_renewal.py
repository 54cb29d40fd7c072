"""The quantile or Huber location of each leaf's residuals, which stay on the device.

The host runs the searches of `location_search`, with a segment for each index in `committed_nodes`. The kernels read
and write a *control table*: row 0 is a header, and row 1 + i belongs to segment i.
"""

from collections.abc import Callable

import numpy as np
from numba import cuda

from boscage.data.labels import LabelData
from boscage.jit.simd import bitcast_to_float64, bitcast_to_int64
from boscage.jit.structs import Bools, Bytes2D, Floats, Floats2D, Int32s, Ints, Ints2D
from boscage.numerics.location_search import (
    HIGHEST_DIGIT_SHIFT,
    RADIX,
    RADIX_BITS,
    convert_sort_keys,
    differentiate_huber_term,
    extract_digits,
    select_quantiles_by_radix,
    solve_huber_locations,
)
from boscage.numerics.segment_locations import round_weights_for_exact_sum
from boscage.objectives.base import LeafRenewal
from boscage.training.gbdt.cuda.compiler import device_function, device_kernel
from boscage.training.gbdt.cuda.device import CudaDevice, DeviceArray, KernelLaunch
from boscage.training.gbdt.cuda.gradients import DeviceGradients
from boscage.training.gbdt.cuda.layout import TREE_OUTPUT
from boscage.training.gbdt.cuda.tree_kernels import find_leaf
from boscage.training.gbdt.node_table import NONE

_DIGIT_SHIFT, _HUBER_DELTA = range(2)
# The device writes the last two. `_KEY` is the digits selected so far, or else a sort key or a location.
_KEY, _WEIGHT_SCALE, _FIRST_RESULT, _SECOND_RESULT = range(_CONTROL_WORDS := 4)
_INFINITY_KEY = int(np.float64(np.inf).view(np.int64))

_convert_sort_key = device_function(convert_sort_keys)
_extract_digit = device_function(extract_digits)


class DeviceLeafRenewer:
    def __init__(
        self,
        device: CudaDevice,
        labels: LabelData,
        gradients: DeviceGradients,
        scores: DeviceArray,
        bins: DeviceArray,
        tree: DeviceArray,
    ) -> None:
        self._device = device
        self._buffer = device.create_transfer_buffer(len(tree) * _CONTROL_WORDS)
        self._control = self._buffer.host.reshape(-1, _CONTROL_WORDS)
        self._digit_weights = device.allocate_zeros((len(tree), RADIX), np.float64)
        control = self._buffer.device.reshape(-1, _CONTROL_WORDS)
        leaves = device.allocate_zeros(labels.n_rows, np.int32)
        residuals = device.allocate_zeros(labels.n_rows, np.float64)
        weights = device.copy_to_device(round_weights_for_exact_sum(labels.get_weights()))
        self._launch_residuals = device.create_launcher(
            KernelLaunch(
                _compute_residuals, [tree, bins, gradients.is_sampled, gradients.targets, scores, leaves, residuals]
            )
        )
        rows = [control, leaves, residuals]
        self._launch_digits = device.create_launcher(KernelLaunch(_count_digits, [*rows, weights, self._digit_weights]))
        self._launch_next_keys = device.create_launcher(KernelLaunch(_find_next_keys, rows))
        self._launch_huber_sums = device.create_launcher(KernelLaunch(_sum_huber_derivatives, [*rows, weights]))

    def compute_locations(self, node_count: int, renewal: LeafRenewal) -> Floats:
        """Return the location of each node of the tree on the device. That of an internal node is 0."""
        self._launch_residuals()
        locations, total_weights = select_quantiles_by_radix(self, node_count, renewal.quantile)
        if not renewal.huber_delta:
            return locations
        self._control.view(np.float64)[0, _HUBER_DELTA] = renewal.huber_delta
        return solve_huber_locations(self._sum_huber_terms, locations, total_weights, renewal.huber_delta)

    def count_digits(self, selected_keys: Ints, shift: int) -> Floats2D:
        self._control[0, _DIGIT_SHIFT] = shift
        digit_weights = self._digit_weights[: len(selected_keys)]
        digit_weights.fill(0)
        self._run_kernel(self._launch_digits, selected_keys, initial_result=0)
        return self._device.copy_to_host(digit_weights)

    def find_next_values(self, values: Floats) -> Floats:
        results = self._run_kernel(self._launch_next_keys, convert_sort_keys(values.view(np.int64)), _INFINITY_KEY)
        return convert_sort_keys(results[:, 0]).view(np.float64)

    def _sum_huber_terms(self, locations: Floats, scales: Floats) -> Floats2D:
        self._control.view(np.float64)[1 : 1 + len(scales), _WEIGHT_SCALE] = scales
        return self._run_kernel(self._launch_huber_sums, locations.view(np.int64), initial_result=0).astype(np.float64)

    def _run_kernel(self, launch: Callable[[], None], keys: Ints, initial_result: int) -> Ints2D:
        """Return the two results of each segment."""
        table = self._control[: 1 + len(keys)]
        table[1:, _KEY] = keys
        table[1:, _FIRST_RESULT:] = initial_result
        self._device.upload_words(self._buffer, table.size)
        launch()
        self._device.download_words(self._buffer, table.size)
        return table[1:, _FIRST_RESULT:]


@device_kernel
def _compute_residuals(
    tree: Ints2D, bins: Bytes2D, is_sampled: Bools, targets: Floats, scores: Floats2D, leaves: Int32s, residuals: Floats
) -> None:
    for row in range(cuda.grid(1), len(leaves), cuda.gridsize(1)):
        leaves[row] = find_leaf(tree, bins, row) if is_sampled[row] else NONE
        residuals[row] = targets[row] - scores[tree[0, TREE_OUTPUT], row] + 0.0  # never -0.0


@device_kernel
def _count_digits(control: Ints2D, leaves: Int32s, residuals: Floats, weights: Floats, digit_weights: Floats2D) -> None:
    """The weights are rounded so that their floating-point sum is exact in any order."""
    shift = control[0, _DIGIT_SHIFT]
    for row in range(cuda.grid(1), len(leaves), cuda.gridsize(1)):
        leaf = leaves[row]
        if leaf != NONE:
            key = _convert_sort_key(bitcast_to_int64(residuals[row]))
            if shift == HIGHEST_DIGIT_SHIFT or (key ^ control[1 + leaf, _KEY]) >> (shift + RADIX_BITS) == 0:
                cuda.atomic.add(digit_weights[leaf], _extract_digit(key, shift), weights[row])


@device_kernel
def _find_next_keys(control: Ints2D, leaves: Int32s, residuals: Floats) -> None:
    for row in range(cuda.grid(1), len(leaves), cuda.gridsize(1)):
        if leaves[row] != NONE:
            segment = control[1 + leaves[row]]
            key = _convert_sort_key(bitcast_to_int64(residuals[row]))
            if key > segment[_KEY]:
                cuda.atomic.min(segment, _FIRST_RESULT, key)


@device_kernel
def _sum_huber_derivatives(control: Ints2D, leaves: Int32s, residuals: Floats, weights: Floats) -> None:
    delta = bitcast_to_float64(control[0, _HUBER_DELTA])
    for row in range(cuda.grid(1), len(leaves), cuda.gridsize(1)):
        if leaves[row] != NONE:
            segment = control[1 + leaves[row]]
            weight = weights[row] * bitcast_to_float64(segment[_WEIGHT_SCALE])
            location = bitcast_to_float64(segment[_KEY])
            neg_gradient, hessian = differentiate_huber_term(residuals[row], weight, location, delta)
            cuda.atomic.add(segment, _FIRST_RESULT, neg_gradient)
            cuda.atomic.add(segment, _SECOND_RESULT, hessian)
