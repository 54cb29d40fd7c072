"""Compute exact binomial bounds on a rate from n independent trials.

If a threshold is the (k+1)-th lowest of n positives' scores, the fraction of all positives strictly below it exceeds
`rate` with probability at most BinomCDF(k; n, rate), for any distribution of the scores.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betaincinv

from boscage.jit.structs import Bools, Int32s
from boscage.utils.formatting import format_percent

_MAX_TRIALS = 2**31


@dataclass(frozen=True)
class ProportionInterval:
    """An observed proportion and a two-sided confidence interval for it. The field names are public and stored."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{format_percent(self.value)} ({format_percent(self.low)} to {format_percent(self.high)})"


def compute_max_errors(trial_count: int, rate: float, confidence: float) -> int:
    """Return the largest k with BinomCDF(k; trial_count, rate) <= 1 - confidence, or -1 if there is none."""
    return bisect_left(range(trial_count), True, key=lambda k: bdtr(k, trial_count, rate) > 1 - confidence) - 1


def compute_min_trials(rate: float, confidence: float, error_count: int = 0) -> int:
    """Return the smallest n with BinomCDF(error_count; n, rate) <= 1 - confidence."""
    return bisect_left(
        range(_MAX_TRIALS), True, lo=error_count + 1, key=lambda n: bdtr(error_count, n, rate) <= 1 - confidence
    )


def compute_binomial_upper_bound(error_count: float, trial_count: float, confidence: float) -> float:
    """Return the one-sided Clopper-Pearson upper bound on the rate. The counts may be fractional."""
    if error_count < trial_count:
        return float(betaincinv(error_count + 1, trial_count - error_count, confidence))
    return 1.0


def estimate_proportion(indicators: Bools, groups: Int32s | None, confidence: float) -> ProportionInterval:
    """Return the mean of `indicators` with its two-sided Clopper-Pearson interval.

    Rows of one group are correlated. With `groups`, the interval therefore uses an effective sample size: the number of
    independent rows whose mean would have the observed cluster-robust variance.
    """
    proportion = float(indicators.mean())
    sample_size = float(len(indicators))
    if groups is not None:
        variance = float(np.square(np.bincount(groups, indicators - proportion)).sum()) / sample_size**2
        row_variance = proportion * (1 - proportion)
        sample_size = min(sample_size, row_variance / variance) if variance else len(np.unique(groups))
    one_sided_confidence = (1 + confidence) / 2
    true_count = proportion * sample_size
    return ProportionInterval(
        proportion,
        low=1 - compute_binomial_upper_bound(sample_size - true_count, sample_size, one_sided_confidence),
        high=compute_binomial_upper_bound(true_count, sample_size, one_sided_confidence),
    )


def validate_trial_count(
    trial_count: int, rate: float, confidence: float, parameter_name: str, unit_name: str, count_explanation: str = ""
) -> None:
    """Raise `ValueError` if `trial_count` trials cannot bound a rate by `rate`, even with no error among them.

    The message calls the rate `parameter_name` and the trials `unit_name`. `count_explanation` follows the count.
    """
    min_trials = compute_min_trials(rate, confidence)
    if trial_count >= min_trials:
        return
    message = (
        f"{parameter_name}={rate:g} at confidence={confidence:g} requires at least {min_trials:,} {unit_name} for "
        f"calibration, but there are {trial_count:,}{count_explanation}."
    )
    # Round up, so that the suggested value passes this check.
    min_rate = math.ceil(compute_binomial_upper_bound(0, trial_count, confidence) * 10_000) / 10_000
    if min_rate < 1:
        raise ValueError(
            f"{message} The lowest attainable bound is {min_rate:.2%}: set {parameter_name}={min_rate:g}, lower "
            "confidence, or add data."
        )
    raise ValueError(f"{message} No bound below 100% is attainable. Add data.")
