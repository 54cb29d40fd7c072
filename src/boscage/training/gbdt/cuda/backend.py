"""The `TrainingBackend` for a CUDA device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from boscage.data.labels import LabelData
from boscage.data.table import Table
from boscage.jit.structs import Floats2D, Ints
from boscage.numerics.rng import derive_seed
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.gbdt.base_backend import BaseBackend, add_table_predictions
from boscage.training.gbdt.cuda.device import CudaDevice, open_cuda_device
from boscage.training.gbdt.cuda.gradients import DeviceGradients
from boscage.training.gbdt.cuda.matrix import DeviceMatrix, count_histogram_bins, count_row_bytes, upload_matrix
from boscage.training.gbdt.cuda.tree_finalizer import DeviceTreeFinalizer, choose_replica_count
from boscage.training.gbdt.cuda.tree_grower import DeviceTreeGrower, choose_pool_size
from boscage.training.gbdt.params import MAX_LEAVES, ROW_SAMPLE_STREAM, BoosterParams, BoostingProblem
from boscage.training.gbdt.vector_leaves import compute_sketch_scales, create_vector_leaves, draw_output_order
from boscage.training.tree_buffer import build_ensemble
from boscage.trees.model import TreeEnsemble


class CudaBackend(BaseBackend):
    """Backends that do not run concurrently may share `device` and `matrix`."""

    def __init__(
        self,
        device: CudaDevice,
        matrix: DeviceMatrix,
        problem: BoostingProblem,
        labels: LabelData,
        scores: Floats2D,
        params: BoosterParams,
    ) -> None:
        super().__init__(matrix.bin_mapper, problem, labels, params)
        count_bits = self._format.count_bits
        self._device = device
        self._seed = 0
        self._scores = device.copy_to_device(scores)
        self._driver = self._create_driver(has_costly_batches=True)
        self._gradients = DeviceGradients(device, problem, labels, self._scores, params, self._format)
        self._grower = DeviceTreeGrower(
            device, matrix, self._gradients, self._driver, self._create_column_sampler(), count_bits
        )
        self._finalizer = DeviceTreeFinalizer(
            device,
            matrix,
            self._gradients,
            self._scores,
            self._driver,
            self._buffer,
            self._fixed_weights,
            count_bits,
            None if problem.objective.get_leaf_renewal(0) is None else labels,
        )

    def begin_iteration(self, seed: int, max_leaves: int) -> None:
        self._seed = seed
        self._driver.max_leaves = max_leaves

    def compute_gradients(self) -> None:
        self._scales = self._gradients.compute_pairs(derive_seed(self._seed, ROW_SAMPLE_STREAM), self._scales)

    def add_trees(self) -> None:
        if self._problem.has_vector_leaves:
            self._add_vector_leaf_tree()
            return
        self._rescale_penalties(self._scales)
        gain_costs = self._estimate_category_gain_costs()
        for output, root_sums in enumerate(self._gradients.sums):
            gain_cost = 0.0 if gain_costs is None else gain_costs[output]
            self._grower.grow_tree(output, root_sums, derive_seed(self._seed, output), gain_cost)
            renewal = self._problem.objective.get_leaf_renewal(output)
            self._finalizer.add_tree(output, self._scales.value_unit, self._params, renewal)

    def add_trees_with_line_search(self) -> bool:
        raise AssertionError("`validate_device` rejects line_search on a GPU.")

    def get_scores(self, rows: Ints) -> Floats2D:
        return self._device.copy_to_host(self._scores.take(self._device.copy_to_device(rows), axis=1))

    def replay_trees(self, trees: TreeEnsemble, tables: Sequence[Table]) -> None:
        scores = self._device.copy_to_host(self._scores)
        add_table_predictions(trees, tables, scores, thread_count=1)
        self._scores[:] = self._device.copy_to_device(scores)

    def extract_trees(self) -> TreeEnsemble:
        self._device.synchronize()  # the last tree's upload must end before its buffer can be freed
        return build_ensemble(self._mapper, [self._buffer.extract_trees()], len(self._scores))

    def _get_gradient_pairs(self, rows: Ints) -> Ints:
        return self._device.copy_to_host(self._gradients.tree_pairs.take(self._device.copy_to_device(rows), axis=1))

    def _add_vector_leaf_tree(self) -> None:
        n_outputs = len(self._scores)
        sketch_scales, shift = compute_sketch_scales(self._scales, n_outputs)
        root_sums = self._gradients.compute_sketch(draw_output_order(self._seed, n_outputs), shift)
        self._rescale_penalties(sketch_scales)
        gain_costs = self._estimate_category_gain_costs()
        self._grower.grow_tree(0, root_sums, derive_seed(self._seed, 0), 0.0 if gain_costs is None else gain_costs[0])
        leaves = create_vector_leaves(self._driver.nodes, n_outputs, self._params, self._scales)
        self._finalizer.add_vector_leaf_tree(leaves)


@contextmanager
def open_cuda_backend_factory(
    device_index: int, bins: BinnedMatrix, problem: BoostingProblem, params: BoosterParams, booster_count: int
) -> Iterator[Callable[[LabelData, Floats2D, BoosterParams], CudaBackend]]:
    """Upload `bins`, if the device has room for them and for `booster_count` backends."""
    with open_cuda_device(device_index) as device:
        required_bytes = estimate_device_bytes(bins, problem, params, booster_count)
        if required_bytes > (free_bytes := device.get_free_bytes()):
            raise MemoryError(
                f'This fit needs about {required_bytes / 1e6:,.0f} MB on device="cuda:{device_index}", which has '
                f'{free_bytes / 1e6:,.0f} MB free. Use fewer rows or columns, or device="cpu".'
            )
        matrix = upload_matrix(device, bins, problem.monotone_constraints)
        yield lambda labels, scores, params: CudaBackend(device, matrix, problem, labels, scores, params)


def estimate_device_bytes(
    bins: BinnedMatrix, problem: BoostingProblem, params: BoosterParams, booster_count: int
) -> int:
    """Return an estimate of the device memory that a fit allocates."""
    n_outputs = problem.objective.n_outputs
    # A score and a gradient pair for each output; a target, two weights, two row indices and the sample mask.
    row_bytes = 24 * n_outputs + 33
    if n_outputs > 1:  # the softmax's normalisers, and a sketch
        row_bytes += 16 + 32 * problem.has_vector_leaves
    if problem.objective.get_leaf_renewal(0) is not None:  # a leaf, a residual and a weight
        row_bytes += 20
    histogram_bytes = 8 * problem.channel_count * count_histogram_bins(bins.bin_mapper)
    max_leaves = max(2, min(params.max_leaf_nodes or MAX_LEAVES, bins.n_rows // params.min_samples_leaf))
    booster_bytes = bins.n_rows * row_bytes + choose_pool_size(max_leaves, histogram_bytes) * histogram_bytes
    leaf_sum_words = 2 * n_outputs + 1 if problem.has_vector_leaves else 1
    booster_bytes += 2 * max_leaves * 8 * leaf_sum_words * (choose_replica_count(max_leaves) + 1)
    return bins.n_rows * count_row_bytes(bins.bin_mapper) + booster_count * booster_bytes
