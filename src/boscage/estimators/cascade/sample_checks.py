"""Reject calibration rows that cannot support the miss rate bound: training rows, and rows selected by their decision.

Cleared rows are usually not labelled, so a labelled sample tends to lack some or all of them, and with them the misses.
Drift also changes the cleared fraction, and recalibration must accept it. The two differ at the current thresholds:
drift leaves the density of the scores continuous there, and selection by decision makes it discontinuous.
"""

import math
from typing import Any

import numpy as np
from scipy.special import bdtr, logit

from boscage.estimators.cascade.calibration import CalibrationSet
from boscage.estimators.cascade.score_keys import HASH_MASK, UNSCORED_KEY, convert_keys_to_scores
from boscage.estimators.cascade.summary import CascadeSummary
from boscage.estimators.cascade.threshold_path import route_rows
from boscage.estimators.meta.training_overlap import reject_training_rows
from boscage.jit.structs import Floats, Ints

_SIGNIFICANCE_LEVEL = 1e-4
_TIE_SIGNIFICANCE_LEVEL = 1e-6  # lower, because the test of ties is exact and has no other safety margin
_MIN_DENSITY_RATIO = 0.5  # of the density below the thresholds to its extrapolation from above; allows for curvature


def require_held_out_rows(model: Any, X: Any, model_description: str) -> None:
    """Raise `ValueError` if `model`, a stage or a cascade, recognizes the rows of `X` as its training rows."""
    explanation = (
        "A model misses fewer positives among its training rows than among new rows, so the miss rate bound would not "
        "hold. Calibrate on rows that no stage was trained on."
    )
    reject_training_rows(model, X, model_description, explanation)


def require_uniform_sample(calibration_set: CalibrationSet, clear_below: Ints, summary: CascadeSummary) -> None:
    """Raise `ValueError` if the rows, or their positives, lack those that the current thresholds `clear_below` clear.

    `summary` describes the calibration that selected these thresholds.
    """
    keys, is_positive = calibration_set.keys, calibration_set.is_positive
    _, is_cleared = route_rows(keys, clear_below)
    cleared_count, missed_count = is_cleared.sum(), is_cleared[is_positive].sum()
    cleared_fraction = sum(stage.n_cleared for stage in summary.stages) / summary.n_rows
    has_few_cleared_rows = _is_significantly_low(cleared_count, len(keys), cleared_fraction)
    has_few_misses = missed_count < summary.miss_rate * is_positive.sum()
    if has_few_cleared_rows and (not cleared_count or _is_discontinuous(keys, clear_below)):
        finding = f"{cleared_count:,} of these {len(keys):,} rows, against {cleared_fraction:.1%}"
    elif has_few_misses and _is_discontinuous(keys[is_positive], clear_below):
        finding = f"{missed_count:,} of these {is_positive.sum():,} positives, against {summary.miss_rate:.1%}"
    else:
        return
    raise ValueError(
        f"The cascade clears {finding} at calibration, so the sample appears to be selected or labelled by its "
        "decisions. Such a sample lacks the misses, and a calibration on it would exceed the miss rate bound. Pass a "
        "uniform sample of all rows, in which the cleared rows also have verified labels."
    )


def _is_discontinuous(keys: Ints, clear_below: Ints) -> bool:
    """Return whether significantly fewer rows lie just below the thresholds than just above them."""
    return _has_density_gap(_compute_margins(keys, clear_below)) or _has_few_cleared_ties(keys, clear_below)


def _has_few_cleared_ties(keys: Ints, clear_below: Ints) -> bool:
    """Return whether a stage clears significantly too few of the distinct rows whose score equals its threshold.

    This tests discrete scores. Ties are broken by a uniform hash, so no drift changes the expected cleared fraction.
    """
    for stage_index, threshold in enumerate(clear_below.tolist()):
        is_cleared_elsewhere = np.delete(keys < clear_below, stage_index, axis=1).any(axis=1)
        stage_keys = keys[~is_cleared_elsewhere, stage_index]
        tied_keys = np.unique(stage_keys[(stage_keys & ~HASH_MASK) == (threshold & ~HASH_MASK)])
        p_value = bdtr((tied_keys < threshold).sum(), len(tied_keys), (threshold & HASH_MASK) / HASH_MASK)
        if p_value < _TIE_SIGNIFICANCE_LEVEL:
            return True
    return False


def _compute_margins(keys: Ints, clear_below: Ints) -> Floats:
    """Return each row's minimum over the stages of its score's log-odds minus the threshold's; negative if cleared."""
    with np.errstate(invalid="ignore"):  # a score and a threshold that are both 0 or both 1 give NaN
        margins = logit(convert_keys_to_scores(keys)) - logit(convert_keys_to_scores(clear_below))
    return np.where((keys == UNSCORED_KEY) | np.isnan(margins), np.inf, margins).min(axis=1)


def _has_density_gap(margins: Floats) -> bool:
    """Return whether the density of `margins` is significantly lower just below 0 than the density above 0 implies.

    Only distinct values count, so that duplicate rows and discrete scores add no evidence.
    """
    margins = np.unique(margins[np.isfinite(margins) & (margins != 0)])
    positive_margins = margins[margins > 0]
    if not len(positive_margins):
        return False
    # The margins are counted in intervals of equal width, which narrow as the sample grows so that curvature vanishes.
    width = positive_margins[min(len(positive_margins) // 4, 3 * math.isqrt(len(positive_margins)))]
    (below_count, above_count, next_count), _ = np.histogram(margins, width * np.arange(-1, 3))
    # A density that decreases towards 0 is extrapolated geometrically, and any other as a constant.
    expected_ratio = _MIN_DENSITY_RATIO * above_count / max(above_count, next_count, 1)
    return _is_significantly_low(below_count, below_count + above_count, expected_ratio / (1 + expected_ratio))


def _is_significantly_low(success_count: Any, trial_count: Any, probability: float) -> bool:
    return bool(bdtr(success_count, trial_count, probability) < _SIGNIFICANCE_LEVEL)
