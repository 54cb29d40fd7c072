"""The binned table on the device."""

from typing import NamedTuple

import numpy as np

from boscage.jit.structs import Ints
from boscage.training.bin_mapper import BinMapper
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.gbdt.cuda.device import CudaDevice, DeviceArray
from boscage.training.gbdt.cuda.layout import (
    BIN_COUNT,
    FEATURE_INDEX,
    FEATURE_WORDS,
    FEATURES_PER_WORD,
    HISTOGRAM_OFFSET,
    IS_CATEGORICAL,
    MONOTONE_CONSTRAINT,
)
from boscage.utils.offsets import compute_offsets, round_up


class DeviceMatrix(NamedTuple):
    """Holds the non-constant features, dense and row-major. A feature's *position* is its index among those."""

    bin_mapper: BinMapper
    position_features: Ints  # on the host, like the next
    feature_positions: Ints
    bins: DeviceArray  # uint8 by row and position, padded to whole words
    features: DeviceArray  # the feature table of `layout`


def count_histogram_bins(mapper: BinMapper) -> int:
    return max(1, int(mapper.bin_counts[mapper.is_non_constant].sum()))


def count_row_bytes(mapper: BinMapper) -> int:
    return round_up(max(1, int(mapper.is_non_constant.sum())), FEATURES_PER_WORD)


def upload_matrix(device: CudaDevice, matrix: BinnedMatrix, monotone_constraints: Ints) -> DeviceMatrix:
    """Upload one feature at a time, so that the device needs no second copy of the table."""
    mapper = matrix.bin_mapper
    position_features = np.flatnonzero(mapper.is_non_constant)
    bins = device.allocate_zeros((matrix.n_rows, count_row_bytes(mapper)), np.uint8)
    for position, feature in enumerate(position_features.tolist()):
        if matrix.dense_column_indices[feature] >= 0:
            column = matrix.dense_columns[matrix.dense_column_indices[feature]]
        else:
            entries = slice(*matrix.entry_offsets[feature : feature + 2])
            column = np.full(matrix.n_rows, matrix.default_bins[feature], np.uint8)
            column[matrix.entry_rows[entries]] = matrix.entry_bins[entries]
        bins[:, position] = device.copy_to_device(column)
    table = np.empty((len(position_features), FEATURE_WORDS), np.int64)
    table[:, FEATURE_INDEX] = position_features
    table[:, BIN_COUNT] = mapper.bin_counts[position_features]
    table[:, HISTOGRAM_OFFSET] = compute_offsets(table[:, BIN_COUNT])[:-1]
    table[:, IS_CATEGORICAL] = mapper.categorical[position_features]
    table[:, MONOTONE_CONSTRAINT] = monotone_constraints[position_features]
    feature_positions = np.cumsum(mapper.is_non_constant, dtype=np.int64) - 1
    return DeviceMatrix(mapper, position_features, feature_positions, bins, device.copy_to_device(table))
