"""Draw the sample of rows on which each tree of a forest is grown.

A fully grown tree has pure leaves, whose values no row weight can change. Weights therefore take effect through the
draws: a row is drawn in proportion to its weight, up to a limit that leaves every row out of bag for some trees. The
weight above that limit multiplies the row's draw count.
"""

import zlib
from typing import NamedTuple

import numpy as np

from boscage.jit.decorators import kernel
from boscage.jit.structs import Floats, Int32s, Ints, Struct
from boscage.numerics.rng import derive_seed, draw_bernoulli, draw_integer
from boscage.utils.offsets import compute_offsets

_EMPTY = np.empty(0, np.int32)
_NO_PROBABILITIES = np.empty(0)
_MAX_EXPECTED_DRAWS = 2.0  # of one unit in one sample; it is then out of bag for exp(-2) = 14% of the trees
_MAX_UNDERSAMPLING = 2.0


class WeightedDraws(NamedTuple):
    """A bootstrap in which each row's expected draw count, times its draw weight, is proportional to its weight."""

    draw_count: int
    relative_rates: Floats | None  # by unit: its probability divided by the largest; None means uniform
    draw_weights: Floats | None  # by row: the weight of one draw


def plan_weighted_draws(weights: Floats | None, groups: Int32s | None, draw_count: int) -> WeightedDraws:
    """Distribute at most `draw_count` draws over the rows of non-zero weight, or over their `groups`.

    The weight of a group is the mean of its non-zero row weights. Draws in excess of a unit's limit are dropped.
    """
    if weights is None:
        return WeightedDraws(draw_count, None, None)
    rows = np.flatnonzero(weights)
    unit_weights = weights[rows]
    row_units = np.arange(len(rows))
    if groups is not None:
        row_units = np.unique(groups[rows], return_inverse=True)[1]
        unit_weights = np.bincount(row_units, unit_weights) / np.bincount(row_units)
    if not np.ptp(unit_weights):
        return WeightedDraws(draw_count, None, weights)

    weight_per_draw = unit_weights.sum() / draw_count
    max_weight = _MAX_EXPECTED_DRAWS * max(weight_per_draw, unit_weights.mean())
    # The limit weakens the heavy units, so compensate by drawing the light ones less often.
    undersampling = min(unit_weights.sum() / np.minimum(unit_weights, max_weight).sum(), _MAX_UNDERSAMPLING)
    capped_weights = np.minimum(unit_weights, undersampling * max_weight)
    draw_weights = np.zeros(len(weights))
    draw_weights[rows] = weights[rows] / capped_weights[row_units] * unit_weights.mean()
    capped_draw_count = max(1, round(capped_weights.sum() / (undersampling * weight_per_draw)))
    return WeightedDraws(capped_draw_count, capped_weights / capped_weights.max(), draw_weights)


class BootstrapSampler(Struct):
    """Draws each tree's sample with replacement from every stratum, as a function of `seed` and the tree's index.

    The sampling units are rows, or groups of rows if `groups` is not empty.
    """

    seed: int
    n_rows: int
    draws_per_stratum: int  # 0 means no bootstrap: a sample holds each row once, unless `keep_probabilities` omits it
    stratum_offsets: Ints  # into `stratum_units`
    stratum_units: Int32s
    groups: Int32s  # by row, or empty
    relative_rates: Floats  # of each of `stratum_units` (see `WeightedDraws`), or empty for uniform draws
    keep_probabilities: Floats  # by row, or empty to keep every row

    def compute_row_counts(self, tree_index: int) -> Floats:
        """Return how many times each row occurs in the sample of tree `tree_index`."""
        row_counts = np.empty(self.n_rows)
        draw_row_counts(self, tree_index, row_counts, np.empty(self.n_rows))
        return row_counts

    def compute_checksum(self) -> int:
        """Return a checksum of everything but `seed` that determines the samples. Model files store it."""
        sizes = np.array([self.n_rows, self.draws_per_stratum, *self.stratum_offsets])
        arrays = sizes, self.stratum_units, self.groups, self.relative_rates, self.keep_probabilities
        return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def create_full_sampler(seed: int, n_rows: int, keep_probabilities: Floats = _NO_PROBABILITIES) -> BootstrapSampler:
    """Return a sampler that gives every tree every row once, or with the row's entry in `keep_probabilities`."""
    return BootstrapSampler(
        seed=seed,
        n_rows=n_rows,
        draws_per_stratum=0,
        stratum_offsets=np.zeros(1, np.int64),
        stratum_units=_EMPTY,
        groups=_EMPTY,
        relative_rates=_NO_PROBABILITIES,
        keep_probabilities=keep_probabilities,
    )


def create_class_weight_sampler(
    seed: int, weights: Floats, user_weights: Floats | None
) -> tuple[BootstrapSampler, Floats]:
    """Return a sampler without replacement that undersamples the classes of low weight, and each row's draw weight.

    `weights` is the product of `user_weights` and the class weights. A row whose class weight is below the mean is kept
    with a probability proportional to it.
    """
    class_weights = weights if user_weights is None else weights / np.where(user_weights, user_weights, 1)
    mean_class_weight = np.average(class_weights, weights=user_weights)
    keep_probabilities = np.where(weights, np.minimum(class_weights / mean_class_weight, 1), 1)
    return create_full_sampler(seed, len(weights), keep_probabilities), weights / keep_probabilities


def create_bootstrap_sampler(
    seed: int,
    n_rows: int,
    weights: Floats | None,
    max_samples: float | None,
    groups: Int32s | None,
    classes: Int32s | None,
) -> tuple[BootstrapSampler, Floats | None]:
    """Return a sampler over the rows of non-zero weight, or over their `groups`, and the weight of each row's draws.

    `max_samples` is a total count if it is an integer, and otherwise a fraction of the smallest stratum. With
    `classes`, each class is a stratum, so every class is drawn as often as the rarest, and uniformly.
    """
    rows = np.arange(n_rows) if weights is None else np.flatnonzero(weights)
    if classes is not None:
        strata = [rows[classes[rows] == class_index] for class_index in np.unique(classes[rows])]
    else:
        strata = [rows if groups is None else np.unique(groups[rows])]
    stratum_sizes = [len(stratum) for stratum in strata]
    if isinstance(max_samples, int | np.integer):
        draws_per_stratum = int(max_samples // len(strata))
    else:
        draws_per_stratum = round((max_samples or 1) * min(stratum_sizes))
    draws = WeightedDraws(max(1, draws_per_stratum), None, weights)
    if classes is None:
        draws = plan_weighted_draws(weights, groups, draws.draw_count)
    sampler = BootstrapSampler(
        seed=seed,
        n_rows=n_rows,
        draws_per_stratum=draws.draw_count,
        stratum_offsets=compute_offsets(np.array(stratum_sizes)),
        stratum_units=np.concatenate(strata).astype(np.int32),
        groups=_EMPTY if groups is None else groups,
        relative_rates=_NO_PROBABILITIES if draws.relative_rates is None else draws.relative_rates,
        keep_probabilities=_NO_PROBABILITIES,
    )
    return sampler, draws.draw_weights


def create_copy_group_sampler(
    seed: int, weights: Floats | None, max_samples: float | None, copy_groups: Int32s
) -> tuple[BootstrapSampler, Floats | None]:
    """Return a sampler that draws the copies of a row as one row with their total weight, and the draw weights.

    No copy of an out-of-bag row is then in the sample.
    """
    row_weights = np.ones(len(copy_groups)) if weights is None else weights
    copy_counts = np.bincount(copy_groups, row_weights > 0).clip(1)[copy_groups]
    sampler, draw_weights = create_bootstrap_sampler(
        seed, len(copy_groups), row_weights * copy_counts, max_samples, copy_groups, None
    )
    return sampler, None if draw_weights is None else draw_weights / copy_counts


@kernel
def draw_row_counts(sampler: BootstrapSampler, tree_index: int, row_counts: Floats, scratch: Floats) -> None:
    """Write how many times each row occurs in the tree's sample. `scratch` must be as long as `row_counts`."""
    rates = sampler.relative_rates
    unit_counts = scratch if len(sampler.groups) else row_counts
    for index in range(len(unit_counts)):
        unit_counts[index] = sampler.draws_per_stratum == 0
    for stratum in range(len(sampler.stratum_offsets) - 1):
        start, stop = sampler.stratum_offsets[stratum], sampler.stratum_offsets[stratum + 1]
        seed = derive_seed(derive_seed(~sampler.seed, tree_index), stratum)
        attempt = 0
        remaining_draws = sampler.draws_per_stratum
        while remaining_draws:  # rejection sampling; the limit on the rates bounds the expected number of attempts
            index = start + draw_integer(seed, attempt, stop - start)
            is_accepted = not len(rates) or draw_bernoulli(~seed, attempt, rates[index])
            unit_counts[sampler.stratum_units[index]] += is_accepted
            remaining_draws -= is_accepted
            attempt += 1
    for row in range(len(sampler.groups)):
        row_counts[row] = scratch[sampler.groups[row]]
    for row in range(len(sampler.keep_probabilities)):
        row_counts[row] *= draw_bernoulli(derive_seed(~sampler.seed, tree_index), row, sampler.keep_probabilities[row])
