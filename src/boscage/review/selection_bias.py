"""Detect that cleared rows were filtered out before they were queued.

The audit is a uniform sample of the queued rows. Misses are cleared rows, so it underestimates the miss rate by the
fraction of the cleared rows that never reached the queue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from boscage.review.enqueue import StageCounts

_SIGNIFICANCE_LEVEL = 1e-4
_MIN_CLEARED_ODDS_RATIO = 0.25  # relative to calibration; moderate drift stays above it


class BatchCounts(NamedTuple):
    row_count: int
    cleared_count: int


@dataclass(frozen=True)
class ClearedCounts:
    """The cleared rows of one model version, in its queued `batches` in order and in its `calibration`.

    `calibration` is empty for decisions that were made elsewhere.
    """

    batches: Sequence[BatchCounts]
    calibration: Sequence[StageCounts]

    def can_clear_rows(self) -> bool:
        return not self.calibration or any(stage.passed_count < stage.reached_count for stage in self.calibration)

    def has_cleared_row(self) -> bool:
        return any(batch.cleared_count for batch in self.batches)

    def has_filtered_batches(self) -> bool:
        """Return whether consecutive batches have implausibly many rows, none cleared, and others do not offset it."""
        longest_run = max(
            sum(batch.row_count for batch in batches) if is_uncleared else 0
            for is_uncleared, batches in groupby(self.batches, lambda batch: not batch.cleared_count)
        )
        run_probability = (1 - self._compute_min_cleared_fraction()) ** longest_run
        return len(self.batches) * run_probability < _SIGNIFICANCE_LEVEL and self._is_below_calibration(odds_ratio=1)

    def has_too_few_cleared_rows(self) -> bool:
        """Return whether the cleared fraction is so low that severe drift cannot be distinguished from filtering."""
        return self._is_below_calibration(_MIN_CLEARED_ODDS_RATIO)

    def _is_below_calibration(self, odds_ratio: float) -> bool:
        """Return whether the odds of being cleared are significantly below `odds_ratio` times those at calibration."""
        from scipy.special import bdtr  # slow to import, and not needed by the reviewers' commands

        fraction = self._compute_min_cleared_fraction()
        probability = odds_ratio * fraction / (odds_ratio * fraction + 1 - fraction)
        row_count, cleared_count = map(sum, zip(*self.batches, strict=True))
        return bool(bdtr(cleared_count, row_count, probability) < _SIGNIFICANCE_LEVEL)

    def _compute_min_cleared_fraction(self) -> float:
        """Return a lower confidence bound on the cleared fraction at calibration, or 0 if that is unknown."""
        from boscage.metrics.binomial import compute_binomial_upper_bound

        if not self.calibration:
            return 0.0
        row_count = self.calibration[0].reached_count
        uncleared_count = row_count - sum(stage.reached_count - stage.passed_count for stage in self.calibration)
        return 1 - compute_binomial_upper_bound(uncleared_count, row_count, 1 - _SIGNIFICANCE_LEVEL)


def lacks_cleared_rows(versions: Sequence[ClearedCounts]) -> bool:
    """Return whether the queued rows of `versions` hold too few cleared ones to bound the miss rate from above."""
    if not any(counts.has_cleared_row() for counts in versions):
        return any(counts.can_clear_rows() for counts in versions)
    return any(counts.has_filtered_batches() or counts.has_too_few_cleared_rows() for counts in versions)
