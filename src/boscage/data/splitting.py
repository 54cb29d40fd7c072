"""Divide rows into holdouts and cross-validation folds that respect strata, groups and time order.

A *unit* is what a split keeps whole: a group if there are groups, and otherwise a row. A row's *position* in [0, 1) is
about the smallest fraction of the rows at which it is held out, so a holdout is an interval of positions.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from boscage.jit.structs import Bools, Floats, Int32s, Ints
from boscage.numerics.fixed_point import compute_exact_bincount
from boscage.numerics.rng import hash_row_indices
from boscage.parallel.collective import (
    allgather_values,
    allreduce_max,
    allreduce_min,
    allreduce_sum,
    get_global_row_indices,
)
from boscage.utils.offsets import ceil_divide

_BUCKETS_PER_ROW = 8
_MAX_BUCKETS = 2**20  # over all strata
_HASH_BITS = 63  # row hashes are non-negative int64 values
_UNIFORM_BITS = 40  # the high bits of a hash that form its uniform variate


class SplitMasks(NamedTuple):
    """Boolean masks of the training rows and the test rows of one split."""

    train: Bools
    test: Bools


@dataclass(frozen=True)
class RowSplitter:
    """The constraints on the splits of a table, with one element per row in each array.

    In a data-parallel fit, only `compute_positions` and `create_holdout` may be called. They give the same result
    however the rows are sharded.
    """

    strata: Int32s  # class indices, or zeros for regression
    seed: int
    groups: Int32s | None = None  # non-negative codes, which may have gaps
    times: Floats | None = None
    copy_keys: Ints | None = None  # from `find_copy_keys`; used only by `compute_positions`, without groups and times

    @cached_property
    def row_units(self) -> Ints:
        """Each row's unit, numbered from 0 without gaps."""
        return np.arange(len(self.strata)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    def compute_positions(self) -> Floats:
        """Return each row's position: by descending time, or else random, and stratified unless there are groups.

        The rows of a group have the same position, and a group has the time of its earliest row.
        """
        if self.groups is None:
            if self.times is None:
                return _draw_stratified(self.seed, self.strata, self.copy_keys)
            return _rank_times(self.times)
        group_sizes = compute_exact_bincount(self.groups, None)
        if self.times is not None:
            start_times = np.full(len(group_sizes), np.inf)
            np.minimum.at(start_times, self.groups, self.times)
            return _rank_times(allreduce_min(start_times)[self.groups])
        order = np.argsort(hash_row_indices(self.seed, len(group_sizes), np.empty(0, np.int64)))
        group_positions = np.empty(len(group_sizes))
        group_positions[order] = (np.cumsum(group_sizes[order]) - group_sizes[order] / 2) / group_sizes.sum()
        return group_positions[self.groups]

    def compute_unit_positions(self) -> Floats:
        """Return each unit's position, for a holdout in which units are counted instead of rows.

        A group is in the highest stratum of its rows, and has the time of its latest row.
        """
        unit_values = np.full(self.row_units.max() + 1, -np.inf)
        np.maximum.at(unit_values, self.row_units, self.strata.astype(float) if self.times is None else self.times)
        if self.times is None:
            return _draw_stratified(self.seed, unit_values.astype(np.int32))
        return _rank_times(unit_values[self.row_units])[np.unique(self.row_units, return_index=True)[1]]

    def create_holdout(self, fraction: float) -> SplitMasks:
        """Return a split that tests about `fraction` of the rows: the latest ones if there are times."""
        is_tested = self.compute_positions() < fraction
        return SplitMasks(~is_tested, is_tested)

    def create_folds(self, fold_count: int) -> list[SplitMasks]:
        """Return `fold_count` folds, or one per unit if there are fewer units, that together test each row once.

        The units are shuffled, sorted by their rarest stratum and by descending size, and assigned round-robin, so a
        stratum with two units is in every training set. With times, each fold instead tests one of `fold_count + 1`
        periods and trains on the earlier ones. Tied times can then leave either side empty.
        """
        if self.times is not None:
            periods = fold_count - (self.compute_positions() * (fold_count + 1)).astype(int)
            return [SplitMasks(periods < period, periods == period) for period in range(1, fold_count + 1)]
        unit_sizes = np.bincount(self.row_units)
        stratum_ranks = np.bincount(self.strata).argsort(kind="stable").argsort()
        rarest_ranks = np.full(len(unit_sizes), len(stratum_ranks))
        np.minimum.at(rarest_ranks, self.row_units, stratum_ranks[self.strata])
        order = np.random.default_rng(self.seed).permutation(len(unit_sizes))
        order = order[np.lexsort((-unit_sizes[order], rarest_ranks[order]))]
        fold_count = min(fold_count, len(order))
        row_folds = order.argsort()[self.row_units] % fold_count
        return [SplitMasks(row_folds != fold, row_folds == fold) for fold in range(fold_count)]


def create_validation_splits(
    positions: Floats, weights: Floats | None, fraction: float, n_folds: int, is_forward: bool
) -> list[SplitMasks]:
    """Return up to `n_folds` splits that test an interval of `positions` of width `fraction`, with weight on each side.

    If `is_forward`, a split trains only on the higher positions, which are the earlier rows.
    """
    weighted_positions = positions if weights is None else positions[weights > 0]
    min_position = allreduce_min(weighted_positions.min(initial=1))
    weighted_count = allreduce_sum(len(weighted_positions))
    if min_position >= allreduce_max(weighted_positions.max(initial=0)):
        raise ValueError("There are too few rows or groups for a validation split. Set early_stopping=False.")
    fold_indices = (positions / fraction).astype(int)
    fold_sizes = compute_exact_bincount((weighted_positions / fraction).astype(int), None)
    excluded_counts = fold_sizes.cumsum() if is_forward else fold_sizes
    splits = [
        SplitMasks(fold_indices > fold if is_forward else fold_indices != fold, fold_indices == fold)
        for fold, size in enumerate(fold_sizes[:n_folds])
        if size and excluded_counts[fold] < weighted_count
    ]
    return splits or [SplitMasks(positions > min_position, positions <= min_position)]


def draw_independent_positions(seed: int, unit_keys: Ints) -> Floats:
    """Return unstratified positions that depend only on each row's key, for shards that cannot communicate."""
    return hash_row_indices(seed, len(unit_keys), unit_keys) / 2.0**_HASH_BITS


def _rank_times(times: Floats) -> Floats:
    """Return the fraction of all workers' rows that are later than each row, counting half of its ties."""
    all_times = np.sort(np.concatenate(allgather_values(times)))
    return 1 - (all_times.searchsorted(times) + all_times.searchsorted(times, "right")) / (2 * len(all_times))


def _draw_stratified(seed: int, strata: Int32s, keys: Ints | None = None) -> Floats:
    """Return random positions that are evenly spaced within each stratum, and there equal for equal `keys`."""
    if compute_exact_bincount(strata, None).max() == 1:  # singleton strata would put every row at 0.5
        strata = np.zeros_like(strata)

    # Rank the rows of each stratum by their hashes. Workers cannot sort jointly, but they can sum hash histograms.
    n_strata = int(allreduce_max(strata.max())) + 1
    n_buckets = ceil_divide(min(_BUCKETS_PER_ROW * allreduce_sum(len(strata)), _MAX_BUCKETS), n_strata)
    keys = get_global_row_indices() if keys is None else keys
    hashes = hash_row_indices(seed, len(strata), keys) >> (_HASH_BITS - _UNIFORM_BITS)
    bucket_fractions, buckets = np.modf(hashes * (n_buckets / 2**_UNIFORM_BITS))
    del hashes
    flat_buckets = strata.astype(np.int64) * n_buckets + buckets.astype(np.int64)
    counts = allreduce_sum(np.bincount(flat_buckets, minlength=n_strata * n_buckets)).reshape(n_strata, n_buckets)
    cumulative_counts = counts.cumsum(axis=1)
    bucket_sizes = counts.take(flat_buckets)
    offsets_from_end = np.where(bucket_sizes == 1, 0.5, bucket_sizes * (1 - bucket_fractions))
    return (cumulative_counts.take(flat_buckets) - offsets_from_end) / cumulative_counts[strata, -1]
