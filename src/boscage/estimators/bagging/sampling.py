"""Draw the rows and columns of each bagging member. A draw depends only on the seed and the member's index.

The sampling *unit* is a group if there are groups, and otherwise a row. A row of weight 0 is never drawn.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from boscage.estimators.base import check_condition
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.jit.structs import Floats, Int32s, Ints
from boscage.training.cart.bootstrap import plan_weighted_draws

# Each member has three independent random streams.
_ROW_STREAM = 0
_COLUMN_STREAM = 1
_MEMBER_SEED_STREAM = 2

_thread_state = threading.local()


@register_serializable("BaggingRowSampler")
@dataclass(frozen=True, eq=False)
class BaggingRowSampler(SerializedFieldsMixin):
    """Draws `n_draws` of `n_units` rows or groups for each member."""

    n_units: int
    n_draws: int
    with_replacement: bool
    eligible_rows: Ints | None  # the rows with a positive weight; None means all rows
    row_units: Ints | None  # the group index of each eligible row; None without groups
    probabilities: Floats | None  # of each unit; None means uniform

    _serialized_fields: ClassVar[dict[str, str]] = {
        "n_units": "n_units",
        "n_draws": "n_draws",
        "replace": "with_replacement",
        "rows": "eligible_rows",
        "groups": "row_units",
        "chances": "probabilities",
    }

    @classmethod
    def from_parameters(
        cls,
        n_rows: int,
        max_samples: Any,
        with_replacement: bool,
        weights: Floats | None,
        groups: Int32s | None,
        sample_by_weight: bool,
    ) -> tuple[Self, Floats | None]:
        """Return a sampler, and the weights that multiply its draw counts.

        A bootstrap applies `weights` as a forest's does. With `sample_by_weight`, for members that accept no weights,
        the draws alone apply them.
        """
        eligible_rows = None if weights is None or weights.all() else np.flatnonzero(weights)
        selection = slice(None) if eligible_rows is None else eligible_rows
        if groups is None:
            row_units = None
            n_units = n_rows if eligible_rows is None else len(eligible_rows)
        else:
            row_units = np.unique(groups[selection], return_inverse=True)[1]
            n_units = int(row_units.max()) + 1
        n_draws = _resolve_sample_size(max_samples, n_units)
        if not with_replacement and n_draws > n_units:
            raise ValueError(
                f"max_samples={n_draws} must be <= the {n_units} {'rows' if groups is None else 'groups'} "
                "that can be drawn without replacement. Reduce max_samples, or set bootstrap=True."
            )
        probabilities = None
        if sample_by_weight and weights is not None and np.ptp(weights[selection]):
            check_condition(
                with_replacement and groups is None,
                "The estimator takes no sample_weight, so weights can only be applied by bootstrapping single rows. "
                "Set bootstrap=True and pass no groups, or choose an estimator that supports weights.",
            )
            probabilities = weights[selection] / weights.sum()
        elif with_replacement:
            n_draws, rates, weights = plan_weighted_draws(weights, groups, n_draws)
            probabilities = None if rates is None else rates / rates.sum()
        return cls(n_units, n_draws, bool(with_replacement), eligible_rows, row_units, probabilities), weights

    def draw_rows(self, seed: int, member_index: int) -> Ints:
        """Return a member's row indices in ascending order, each repeated as often as it was drawn."""
        rng = _reseed_thread_rng(seed, member_index, _ROW_STREAM)
        drawn_units = rng.choice(self.n_units, self.n_draws, self.with_replacement, self.probabilities)
        counts = np.bincount(drawn_units, minlength=self.n_units)
        if self.row_units is not None:
            counts = counts[self.row_units]
        return np.repeat(np.arange(len(counts)) if self.eligible_rows is None else self.eligible_rows, counts)


@dataclass(frozen=True)
class BaggingColumnSampler:
    """Draws `n_draws` of `n_columns` columns for each member."""

    n_columns: int
    n_draws: int
    with_replacement: bool

    @classmethod
    def from_parameters(cls, n_columns: int, max_features: Any, with_replacement: bool) -> Self:
        n_draws = _resolve_sample_size(max_features, n_columns)
        if n_draws > n_columns:
            raise ValueError(f"max_features must be <= n_features={n_columns}; got {n_draws}.")
        return cls(n_columns, n_draws, with_replacement)

    @property
    def uses_all_columns(self) -> bool:
        return self.n_draws == self.n_columns and not self.with_replacement

    @cached_property
    def _all_columns(self) -> Ints:
        """One array that all members share."""
        return np.arange(self.n_columns)

    def draw_columns(self, seed: int, member_index: int) -> Ints:
        """Return a member's column indices in ascending order, each repeated as often as it was drawn."""
        if self.uses_all_columns:
            return self._all_columns
        rng = _reseed_thread_rng(seed, member_index, _COLUMN_STREAM)
        return np.sort(rng.choice(self.n_columns, self.n_draws, self.with_replacement))


def draw_member_seed(seed: int, member_index: int) -> int:
    """Return the seed from which a member's `random_state` is set."""
    return int(_reseed_thread_rng(seed, member_index, _MEMBER_SEED_STREAM).randint(2**31 - 1))


def _reseed_thread_rng(seed: int, member_index: int, stream: int) -> np.random.RandomState:
    """Return the calling thread's generator, reseeded for one stream of one member.

    It is a `RandomState`, whose output is stable across NumPy versions, because a loaded model redraws its samples. It
    is reused, because constructing one takes longer than growing a small tree.
    """
    if not hasattr(_thread_state, "rng"):
        _thread_state.rng = np.random.RandomState()
    _thread_state.rng.seed([seed >> 32, seed & 0xFFFFFFFF, member_index, stream])
    return _thread_state.rng


def _resolve_sample_size(count_or_fraction: Any, total: int) -> int:
    """Return the size that an integer, a fraction of `total` (at least 1) or None (all of `total`) specifies."""
    if count_or_fraction is None:
        return total
    if isinstance(count_or_fraction, Integral):
        return int(count_or_fraction)
    return max(1, int(count_or_fraction * total))
