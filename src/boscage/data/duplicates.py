"""Detect copied rows, as a join or oversampling produces them, so that a split can keep them together.

Equal rows are not always copies. With a few low-cardinality columns they are independent observations, and new rows
will equal the training rows just as often. Equal rows count as copies only if a sample of the rows passes two tests:

- *Chance does not explain them.* Recombining the columns of two rows gives a plausible new row. The *chance rate* is
  how often that row is in the table. It is the maximum over many subsets of the columns, so it is not underestimated
  if some columns are correlated or redundant, as a product of the columns' collision probabilities would be.
- *Their targets are equal*, except for those that chance explains.

They also count as copies if most rows occur equally often and none less often, since chance gives varied counts.

The decision uses only counts over all workers, so it does not depend on how the rows are sharded.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.table import SparseTable, Table
from boscage.jit.structs import Bools, Floats, Int32s, Ints
from boscage.numerics.fixed_point import compute_exact_bincount
from boscage.numerics.rng import hash_row_indices
from boscage.parallel.collective import allgather_values, allreduce_min, allreduce_sum, get_global_row_indices

Hashes = NDArray[np.uint64]

_SAMPLE_ROWS = 2048  # divided equally among the classes, so that copies in a rare class are found
_MAX_COLUMN_BLOCKS = 64  # that are recombined separately
_CHUNK_ELEMENTS = 2**15  # hashed at a time, so that they stay in the CPU cache
_SAMPLE_SEED = 0x5A3B1E
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# With fewer repetitions than these, no split is affected. With fewer distinct rows, none could be held out.
_MIN_REPEATED_FRACTION = 0.02
_MIN_REPEATED_ROWS = 5  # distinct ones
_MIN_DISTINCT_ROWS = 30

_MAX_CHANCE_SHARE = 0.5  # the chance rate divided by the fraction of rows that are repeated
_MAX_UNEXPLAINED_CONFLICTS = 0.1  # the rate of unequal targets among equal rows, relative to that among random rows
_PRIOR_RECOMBINATIONS = 20  # shrinks a chance rate that is estimated from few rows
_MAX_UNIFORM_COUNT = 5  # a higher count that most rows share suggests a balanced design

# A *point mass*, such as a row of zeros, exceeds both limits. It recurs in new data, so its rows are not copies.
_POINT_MASS_FRACTION = 0.02  # of all rows
_POINT_MASS_RATIO = 10  # to the median count of a repeated row


def find_copy_keys(table: Table, targets: NDArray[Any], weights: Floats | None = None) -> Ints | None:
    """Return a non-negative key for each row that only its copies share, or None if the table has no copies.

    Integer `targets` are class indices. Rows of weight 0 do not affect the decision.
    """
    has_weight = np.ones(table.n_rows, bool) if weights is None else weights > 0
    row_hashes = _hash_columns(table, 0, table.n_columns)
    sorted_hashes = np.sort(row_hashes[has_weight])
    index_hashes = hash_row_indices(_SAMPLE_SEED, table.n_rows, get_global_row_indices())
    rows = _sample_rows(index_hashes, targets, has_weight)
    sample_hashes = _gather_rows(row_hashes[rows], index_hashes[rows])
    counts = _count_matches(sorted_hashes, sample_hashes)
    repeated_counts = counts[counts > 1][np.unique(sample_hashes[counts > 1], return_index=True)[1]]
    if len(repeated_counts) < _MIN_REPEATED_ROWS or len(np.unique(sample_hashes)) < _MIN_DISTINCT_ROWS:
        return None
    row_count = allreduce_sum(len(sorted_hashes))
    is_point_mass = counts > max(_POINT_MASS_FRACTION * row_count, _POINT_MASS_RATIO * np.median(repeated_counts))
    is_repeated = (counts > 1) & ~is_point_mass
    repeated_fraction = is_repeated[~is_point_mass].mean()
    if repeated_fraction < _MIN_REPEATED_FRACTION:
        return None

    target_hashes = _hash_values(targets, np.array([table.n_columns]))
    sample_targets = _gather_rows(target_hashes[rows], index_hashes[rows])
    equal_counts = _count_matches(np.sort((row_hashes + target_hashes)[has_weight]), sample_hashes + sample_targets)
    conflict_rate = ((counts - equal_counts)[is_repeated] / (counts[is_repeated] - 1)).mean()
    random_conflict_rate = (sample_targets != np.roll(sample_targets, 1)).mean()
    is_uniform = 1 < equal_counts.min() == np.median(equal_counts) <= _MAX_UNIFORM_COUNT
    min_chance_share = conflict_rate / (random_conflict_rate or 1) - _MAX_UNEXPLAINED_CONFLICTS
    if min_chance_share > _MAX_CHANCE_SHARE and not is_uniform:
        return None
    sample_table = table.select_subset(rows, None)
    block_hashes = _gather_rows(_hash_column_blocks(sample_table), index_hashes[rows])
    if _is_single_variable(sample_table, block_hashes):
        return None
    chance_share = _estimate_chance_rate(block_hashes[~is_point_mass], sorted_hashes) / repeated_fraction
    if not (is_uniform or min_chance_share <= chance_share <= _MAX_CHANCE_SHARE):
        return None
    is_independent = np.isin(row_hashes, sample_hashes[is_point_mass])
    return np.where(is_independent, index_hashes, (row_hashes >> np.uint64(1)).view(np.int64))


def find_copy_groups(table: Table, targets: NDArray[Any], weights: Floats | None = None) -> Int32s | None:
    """Return `find_copy_keys` as consecutive group codes, which are valid on one machine only."""
    keys = find_copy_keys(table, targets, weights)
    return None if keys is None else np.unique(keys, return_inverse=True)[1].astype(np.int32)


def _sample_rows(index_hashes: Ints, targets: NDArray[Any], has_weight: Bools) -> Ints:
    """Return this worker's part of a sample of about `_SAMPLE_ROWS` rows."""
    strata = targets if targets.dtype.kind == "i" else np.zeros(len(targets), np.int32)
    stratum_sizes = compute_exact_bincount(strata, has_weight.astype(float))
    rates = _SAMPLE_ROWS / len(stratum_sizes) / np.maximum(stratum_sizes, 1)
    return np.flatnonzero(has_weight & (index_hashes < (rates * 2.0**63)[strata]))


def _gather_rows(values: Hashes, sort_keys: Ints) -> Hashes:
    """Return the `values` of all workers, in the order of their `sort_keys`."""
    all_values, all_keys = map(np.concatenate, zip(*allgather_values((values, sort_keys)), strict=True))
    return all_values[all_keys.argsort()]


def _count_matches(sorted_hashes: Hashes, queries: Hashes) -> Ints:
    """Return how often each of `queries` occurs in the `sorted_hashes` of all workers."""
    return allreduce_sum(sorted_hashes.searchsorted(queries, "right") - sorted_hashes.searchsorted(queries))


def _is_single_variable(sample_table: Table, block_hashes: Hashes) -> bool:
    """Return whether equal rows are only equal values of one variable, which new rows will take too.

    That is so if one column varies, or if the columns are nested category codes, such as a product and its brand.
    """
    cardinalities = np.array([len(np.unique(hashes)) for hashes in block_hashes.T])
    if np.count_nonzero(cardinalities > 1) < 2:
        return True
    if sample_table.n_columns > _MAX_COLUMN_BLOCKS:
        return False
    is_nested = all(
        len(np.unique(block_hashes[:, coarse] + block_hashes[:, fine])) == cardinalities[fine]
        for coarse, fine in pairwise(cardinalities.argsort())
    )
    if isinstance(sample_table, SparseTable):
        values = sample_table.matrix.data
    else:
        values = sample_table.gather_values(None, slice(None))
    is_code = (values == np.floor(values)) & (np.abs(values) <= 2 * cardinalities.max())
    return bool(allreduce_min((is_code | np.isnan(values)).all())) and is_nested


def _estimate_chance_rate(block_hashes: Hashes, sorted_hashes: Hashes) -> float:
    """Return how often a row is in the table after some of its columns are replaced by those of another row.

    The replaced columns are each block with the blocks that it determines, as a postcode determines a city, and each
    prefix of the blocks, which can hold a whole one-hot encoding.
    """
    is_different = block_hashes != np.roll(block_hashes, 1, axis=0)
    is_determined_by = ~(is_different.T @ ~is_different)
    prefixes = block_hashes.cumsum(axis=1)
    replaced = np.hstack([block_hashes @ is_determined_by, prefixes[:, 1:-1]])
    kept = prefixes[:, -1:] - replaced
    replacements = np.roll(replaced, 1, axis=0)
    is_new = (replaced != replacements) & (kept != np.roll(kept, 1, axis=0))  # it differs from both source rows
    is_found = is_new & (_count_matches(sorted_hashes, kept + replacements) > 0)
    return float((is_found.sum(axis=0) / (is_new.sum(axis=0) + _PRIOR_RECOMBINATIONS)).max())


def _hash_column_blocks(table: Table) -> Hashes:
    boundaries = np.linspace(0, table.n_columns, min(table.n_columns, _MAX_COLUMN_BLOCKS) + 1).astype(int)
    return np.column_stack([_hash_columns(table, start, stop) for start, stop in pairwise(boundaries)])


def _hash_columns(table: Table, start: int, stop: int) -> Hashes:
    """Return each row's sum of the hashes of its values in the columns from `start` to `stop`."""
    hashes = np.zeros(table.n_rows, np.uint64)
    if isinstance(table, SparseTable):
        matrix = table.matrix if stop - start == table.n_columns else table.matrix[:, start:stop]
        sums = np.append(np.uint64(0), _hash_values(matrix.data, matrix.indices + start).cumsum())
        return np.diff(sums[matrix.indptr])
    chunk_rows = min(max(table.n_rows, 1), _CHUNK_ELEMENTS // 8)
    chunk_columns = _CHUNK_ELEMENTS // chunk_rows
    for first_row in range(0, table.n_rows, chunk_rows):
        rows = slice(first_row, first_row + chunk_rows)
        for first_column in range(start, stop, chunk_columns):
            columns = np.arange(first_column, min(first_column + chunk_columns, stop))
            values = np.array([table.get_column(column)[rows] for column in columns.tolist()], np.float64)
            hashes[rows] += _hash_values(values, columns[:, None]).sum(axis=0)
    return hashes


def _hash_values(values: NDArray[Any], columns: NDArray[np.integer]) -> Hashes:
    """Hash each value with its column index. The hash of 0 is 0, so a sparse table equals its dense copy."""
    floats = np.add(values, 0.0, dtype=np.float64)  # a copy without -0.0
    floats[np.isnan(floats)] = np.nan
    hashes = floats.view(np.uint64)
    for multiplier in (2 * columns.astype(np.uint64) + np.uint64(1)) * _MULTIPLIER, _MULTIPLIER:
        hashes ^= hashes >> np.uint64(32)
        hashes *= multiplier
    hashes ^= hashes >> np.uint64(29)
    return hashes
