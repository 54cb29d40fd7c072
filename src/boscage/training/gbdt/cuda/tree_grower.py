"""Growing one tree on the device: the buffers, and the round trip for each batch of nodes."""

from typing import Any

import numpy as np

from boscage.jit.structs import Ints
from boscage.training.gbdt.column_sampler import ColumnSampler
from boscage.training.gbdt.cuda.batch_planner import BatchPlanner, plan_next_batch, plan_root
from boscage.training.gbdt.cuda.device import CudaDevice, KernelLaunch
from boscage.training.gbdt.cuda.gradients import DeviceGradients
from boscage.training.gbdt.cuda.histogram_kernels import build_histograms, clear_histograms, partition_rows
from boscage.training.gbdt.cuda.layout import COUNT_BITS, FEATURE_MASK, FIRST_PAIR, HEADER_WORDS, RESULT_HISTOGRAM
from boscage.training.gbdt.cuda.matrix import DeviceMatrix, count_histogram_bins
from boscage.training.gbdt.cuda.split_kernels import evaluate_splits, export_best_histograms
from boscage.training.gbdt.driver import BestFirstDriver
from boscage.training.gbdt.histogram_pool import create_histogram_pool
from boscage.training.split_finder import create_split_search_state
from boscage.training.threshold_scan import CHANNEL_STRIDE
from boscage.utils.offsets import ceil_divide

_MAX_POOL_BYTES = 2**29  # a node whose histogram is evicted is only slower
_MAX_BATCH_ENTRIES = 512


def choose_pool_size(max_leaves: int, histogram_bytes: int) -> int:
    return max(2, min(max_leaves + 2, _MAX_POOL_BYTES // histogram_bytes))


class DeviceTreeGrower:
    def __init__(
        self,
        device: CudaDevice,
        matrix: DeviceMatrix,
        gradients: DeviceGradients,
        driver: BestFirstDriver,
        column_sampler: ColumnSampler,
        count_bits: int,
    ) -> None:
        mapper = matrix.bin_mapper
        channel_count = driver.nodes.sums.shape[1]
        node_capacity = len(driver.nodes.parent)
        row_count = len(gradients.is_sampled)
        bin_count = count_histogram_bins(mapper)
        pool_size = choose_pool_size(driver.max_leaves, 8 * channel_count * bin_count)
        capacity = min(pool_size // 2 * 2, _MAX_BATCH_ENTRIES)  # every entry may need a pool histogram
        self._device = device
        self._entry_words = FEATURE_MASK + ceil_divide(len(matrix.position_features), 64)
        self._entries_offset = HEADER_WORDS + 2 * capacity
        self._result_words = RESULT_HISTOGRAM + channel_count * CHANNEL_STRIDE
        self._batch = device.create_transfer_buffer(self._entries_offset + capacity * self._entry_words)
        self._results = device.create_transfer_buffer(capacity * self._result_words)

        header, partition_tile_stops, histogram_tile_stops, entries = self._split_batch(self._batch.host, capacity)
        header[COUNT_BITS] = count_bits
        bin_words = matrix.bins.view(np.int64)
        self._planner = BatchPlanner(
            driver=driver,
            column_sampler=column_sampler,
            histogram_pool=create_histogram_pool(pool_size, node_capacity),
            search=create_split_search_state(driver.split_params, channel_count, mapper),
            bin_mapper=mapper,
            position_features=matrix.position_features,
            feature_positions=matrix.feature_positions,
            labelled_row_count=row_count,
            target_tile_count=max(1, device.block_count // (bin_words.shape[1] * (channel_count // 2))),
            row_starts=np.empty(node_capacity, np.int64),
            entry_nodes=np.empty(capacity, np.int64),
            feature_mask=np.empty(len(mapper.is_non_constant), bool),
            header=header,
            partition_tile_stops=partition_tile_stops,
            histogram_tile_stops=histogram_tile_stops,
            entries=entries,
            results=self._results.host.reshape(capacity, -1),
        )

        header, partition_tile_stops, histogram_tile_stops, entries = self._split_batch(self._batch.device, capacity)
        rows = device.allocate_zeros((2, row_count), np.int32)
        histograms = device.allocate_zeros((pool_size, channel_count, bin_count), np.int64)
        features = matrix.features
        feature_positions = device.copy_to_device(matrix.feature_positions)
        results = self._results.device.reshape(capacity, -1)
        self._launch_batch = device.create_launcher(
            KernelLaunch(
                partition_rows, [header, partition_tile_stops, entries, matrix.bins, gradients.is_sampled, rows]
            ),
            KernelLaunch(clear_histograms, [header, entries, histograms.reshape(pool_size, -1)]),
            KernelLaunch(
                build_histograms,
                [header, histogram_tile_stops, entries, features, bin_words, gradients.tree_pairs, rows, histograms],
            ),
            KernelLaunch(evaluate_splits, [header, entries, features, histograms]),
            KernelLaunch(export_best_histograms, [header, entries, features, feature_positions, histograms, results]),
        )

    def grow_tree(self, first_pair: int, root_sums: Ints, seed: int, category_gain_cost: float) -> None:
        """Grow a tree on `tree_pairs[first_pair:]`, into the driver's nodes."""
        planner = self._planner
        planner.header[FIRST_PAIR] = first_pair
        planner.search.category_gain_cost = category_gain_cost
        entry_count = plan_root(planner, root_sums, seed)
        while entry_count:
            self._device.upload_words(self._batch, self._entries_offset + entry_count * self._entry_words)
            self._launch_batch()
            self._device.download_words(self._results, entry_count * self._result_words)
            entry_count = plan_next_batch(planner)
        if planner.has_gain_mismatch:
            raise RuntimeError('The GPU and the CPU computed different gains for one split. Use device="cpu".')

    def _split_batch(self, words: Any, capacity: int) -> tuple[Any, Any, Any, Any]:
        """Return views of the header, the two arrays of tile stops, and the entries."""
        tile_stops = words[HEADER_WORDS : self._entries_offset].reshape(2, capacity)
        return words[:HEADER_WORDS], tile_stops[0], tile_stops[1], words[self._entries_offset :].reshape(capacity, -1)
