"""Test the properties of holdouts and folds on random tables."""

import functools
import threading
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from boscage.data.duplicates import find_copy_keys
from boscage.data.schema import Column, EncodedTable, Schema
from boscage.data.splitting import RowSplitter, create_validation_splits, draw_independent_positions
from boscage.data.table import DenseTable
from boscage.data.time_order import resolve_time_order
from boscage.parallel.collective import current_communicator
from boscage.parallel.parallel_for import map_in_parallel

ROW_COUNT = 600

pytestmark = pytest.mark.parametrize("seed", range(5))
with_and_without_groups = pytest.mark.parametrize("has_groups", [False, True])
with_and_without_times = pytest.mark.parametrize("has_times", [False, True])


def create_splitter(seed, has_groups=False, has_times=False):
    """Return a splitter with imbalanced strata, one of which has two units, gaps in the group codes, and tied times."""
    rng = np.random.default_rng(seed)
    strata = np.r_[3, 3, rng.choice(3, ROW_COUNT - 2, p=[0.7, 0.25, 0.05])].astype(np.int32)
    groups = 3 * np.r_[0, 1, rng.integers(150, size=ROW_COUNT - 2)].astype(np.int32)
    times = rng.integers(100, size=ROW_COUNT).astype(float)
    return RowSplitter(strata, seed, groups if has_groups else None, times if has_times else None)


def reduce_by_unit(splitter, values, reduce):
    return np.array([reduce(values[splitter.row_units == unit]) for unit in range(splitter.row_units.max() + 1)])


@with_and_without_groups
@pytest.mark.parametrize("fold_count", [2, 5, 1000])
def test_folds_partition_rows_and_train_on_every_stratum(seed, has_groups, fold_count):
    splitter = create_splitter(seed, has_groups)
    folds = splitter.create_folds(fold_count)
    assert len(folds) == min(fold_count, len(set(splitter.row_units)))
    assert_array_equal(sum(fold.test for fold in folds), 1)
    assert np.ptp([len(set(splitter.row_units[fold.test])) for fold in folds]) <= 1
    for train, test in folds:
        assert_array_equal(train, ~test)
        assert set(splitter.strata[train]) == {0, 1, 2, 3}


def test_folds_and_holdout_are_stratified(seed):
    splitter = create_splitter(seed)
    fold_counts = [np.bincount(splitter.strata[fold.test], minlength=4) for fold in splitter.create_folds(5)]
    assert np.ptp(fold_counts, axis=0).max() <= 1
    holdout_counts = np.bincount(splitter.strata[splitter.create_holdout(0.3).test], minlength=4)
    assert holdout_counts == pytest.approx(0.3 * np.bincount(splitter.strata), abs=2)


def test_group_splits_are_balanced_within_largest_group(seed):
    splitter = replace(create_splitter(seed, has_groups=True), strata=np.zeros(ROW_COUNT, np.int32))
    max_group_size = int(np.bincount(splitter.groups).max())
    assert np.ptp([fold.test.sum() for fold in splitter.create_folds(5)]) <= max_group_size
    assert splitter.create_holdout(0.3).test.sum() == pytest.approx(0.3 * ROW_COUNT, abs=max_group_size)


@with_and_without_times
def test_no_split_divides_a_group(seed, has_times):
    splitter = create_splitter(seed, True, has_times)
    for masks in [splitter.create_holdout(0.3), *splitter.create_folds(4)]:
        assert not (masks.train & masks.test).any()
        for mask in masks:
            assert not set(splitter.groups[mask]) & set(splitter.groups[~mask])


@with_and_without_groups
def test_time_splits_test_only_units_that_start_after_all_training_units(seed, has_groups):
    splitter = create_splitter(seed, has_groups, has_times=True)
    start_times = reduce_by_unit(splitter, splitter.times, np.min)[splitter.row_units]
    folds = splitter.create_folds(4)
    for train, test in [splitter.create_holdout(0.3), *folds]:
        assert start_times[train].max() < start_times[test].min()
    assert_array_equal(folds[0].train + sum(fold.test for fold in folds), 1)


def test_unit_positions_are_stratified_by_highest_stratum_of_group(seed):
    splitter = create_splitter(seed, has_groups=True)
    unit_strata = reduce_by_unit(splitter, splitter.strata, np.max)
    counts = np.bincount(unit_strata, splitter.compute_unit_positions() < 0.5)
    assert counts == pytest.approx(np.bincount(unit_strata) / 2, abs=2)


@with_and_without_groups
def test_unit_positions_descend_with_latest_time(seed, has_groups):
    splitter = create_splitter(seed, has_groups, has_times=True)
    end_times = reduce_by_unit(splitter, splitter.times, np.max)
    positions = splitter.compute_unit_positions()
    assert_array_equal(np.sign(positions[:, None] - positions), np.sign(end_times - end_times[:, None]))


@dataclass
class ThreadCommunicator:
    """A communicator among threads, which exchange their values through `shared_values`."""

    rank: int
    global_row_indices: np.ndarray
    shared_values: list
    barrier: threading.Barrier

    def allreduce(self, value, merge):
        self.shared_values[self.rank] = value
        self.barrier.wait()
        result = functools.reduce(merge, self.shared_values)
        self.barrier.wait()
        return result


@with_and_without_groups
@with_and_without_times
def test_positions_and_validation_rows_are_independent_of_sharding(seed, has_groups, has_times):
    splitter = create_splitter(seed, has_groups, has_times)
    shards = [np.sort(rows) for rows in np.split(splitter.strata.argsort(), [1, 250])]
    shared_values = [None] * len(shards)
    barrier = threading.Barrier(len(shards), timeout=60)

    def split_shard(rank):
        rows = shards[rank]
        current_communicator.set(ThreadCommunicator(rank, rows, shared_values, barrier))
        groups, times = (None if values is None else values[rows] for values in (splitter.groups, splitter.times))
        positions = RowSplitter(splitter.strata[rows], seed, groups, times).compute_positions()
        return positions, [split.test for split in create_validation_splits(positions, None, 0.2, 3, False)]

    expected_positions = splitter.compute_positions()
    expected_masks = np.array(
        [split.test for split in create_validation_splits(expected_positions, None, 0.2, 3, False)]
    )
    results = map_in_parallel(split_shard, range(len(shards)), len(shards), caller_participates=False)
    for rows, (positions, masks) in zip(shards, results, strict=True):
        assert_array_equal(positions, expected_positions[rows])
        assert_array_equal(masks, expected_masks[:, rows])


def test_copies_and_time_order_are_independent_of_sharding(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT // 2, 3)).repeat(2, axis=0)
    X[:, 0].sort()
    y = (X[:, 1] > 1).astype(np.int32)
    schema = Schema((Column("date", "datetime"), Column("a", "number"), Column("b", "number")))
    shards = [np.sort(rows) for rows in np.split(rng.permutation(ROW_COUNT), [1, 250])]
    shared_values = [None] * len(shards)
    barrier = threading.Barrier(len(shards), timeout=60)

    def split_rows(rows):
        table = DenseTable.from_matrix(X[rows])
        assert resolve_time_order(None, len(rows), EncodedTable(schema, table)).column == "date"
        return RowSplitter(y[rows], seed, copy_keys=find_copy_keys(table, y[rows])).compute_positions()

    def split_shard(rank):
        current_communicator.set(ThreadCommunicator(rank, shards[rank], shared_values, barrier))
        return split_rows(shards[rank])

    expected_positions = split_rows(np.arange(ROW_COUNT))
    assert_array_equal(expected_positions[::2], expected_positions[1::2])
    results = map_in_parallel(split_shard, range(len(shards)), len(shards), caller_participates=False)
    for rows, positions in zip(shards, results, strict=True):
        assert_array_equal(positions, expected_positions[rows])


def test_forward_validation_splits_train_on_earlier_rows_only(seed):
    splitter = create_splitter(seed, has_times=True)
    splits = create_validation_splits(splitter.compute_positions(), None, 0.25, 4, is_forward=True)
    assert len(splits) == 3
    assert all(splitter.times[train].max() < splitter.times[test].min() for train, test in splits)


def test_independent_positions_are_uniform_and_depend_only_on_key(seed):
    keys = np.arange(-5000, 5000)
    positions = draw_independent_positions(seed, keys)
    assert np.histogram(positions, 5, (0, 1))[0] == pytest.approx(2000, abs=200)
    assert_array_equal(draw_independent_positions(seed, keys[::-7].copy()), positions[::-7])
