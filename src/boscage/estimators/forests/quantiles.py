"""Conditional quantiles from a regression forest (Meinshausen, 2006).

Each leaf stores the target of one random training row, its *leaf sample*. A row's quantiles are those of the samples of
its leaves. With few distinct neighbours they are too narrow, so each quantile is shifted by its error on out-of-bag
rows. A forest without such rows instead moves the quantile probabilities away from 0.5, by an amount that grows as a
row's samples come from fewer distinct neighbours. That is a heuristic, so such a forest predicts no intervals.
"""

import numpy as np
from numpy.typing import NDArray

from boscage.jit.structs import Bools2D, Floats, Floats2D, Int32s
from boscage.numerics.quantiles import rearrange_quantiles
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import ceil_divide

CALIBRATION_ROWS = 2000
_MIN_CALIBRATION_ROWS = 20
_LOWER_QUANTILES = np.array([0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.35])
_CALIBRATION_QUANTILES = np.concatenate([_LOWER_QUANTILES, [0.5], 1 - _LOWER_QUANTILES[::-1]])
_MAX_COVERAGE = 0.99  # between the outermost calibration quantiles
_MIN_TREES_AFTER_CUT = 20  # the range of fewer samples covers less than 90%
_MAX_UNCALIBRATED_TIE_FRACTION = 1 - 2**-53  # see `QuantileCalibration`
_TIE_FACTOR = 2  # the targets of neighbours tie more often than those of two arbitrary rows

# Both are plain tuples, because model files store them.
# A bit mask of the leaves whose sample differs from their value, and the samples of those leaves.
PackedLeafSamples = tuple[NDArray[np.uint8], Floats]
# The shift for each of `_CALIBRATION_QUANTILES`, and the *baseline tie fraction*: the fraction of tied pairs among a
# row's samples above which ties are attributed to repeated neighbours. It is 1 if the shifts are valid.
QuantileCalibration = tuple[Floats, float]


def pack_leaf_samples(trees: TreeEnsemble, leaf_samples: Floats) -> PackedLeafSamples:
    """Omit the samples that equal their leaf's value, as they do in the many leaves that hold one row."""
    differs = leaf_samples != trees.values[:, 0]
    return np.packbits(differs), leaf_samples[differs]


def unpack_leaf_samples(trees: TreeEnsemble, packed_samples: PackedLeafSamples) -> Floats:
    """Return the sample of every leaf of `trees`."""
    mask, differing_samples = packed_samples
    leaf_samples = trees.values[:, 0].copy()
    leaf_samples[np.unpackbits(mask, count=len(leaf_samples)).view(bool)] = differing_samples
    return leaf_samples


def gather_leaf_samples(trees: TreeEnsemble, leaf_samples: Floats, leaves: Int32s) -> Floats2D:
    """Return the samples of `leaves`, which has shape (rows, trees) and holds indices within each tree."""
    return leaf_samples[leaves + trees.leaf_offsets[:-1]]


def validate_quantile_state(
    trees: TreeEnsemble,
    packed_samples: PackedLeafSamples,
    calibration: QuantileCalibration,
    target_range: tuple[float, float],
) -> None:
    """Raise `ValueError` unless the quantile state from a model file is finite and consistent with `trees`."""
    mask, samples = packed_samples
    shifts, baseline_tie_fraction = calibration
    scalars = np.array([baseline_tie_fraction, *target_range])
    shapes = mask.shape, samples.shape, shifts.shape, scalars.shape
    expected_shapes = (
        (ceil_divide(trees.n_leaves, 8),),
        (int(np.unpackbits(mask).sum()),),
        _CALIBRATION_QUANTILES.shape,
        (3,),
    )
    if shapes != expected_shapes:
        raise ValueError(
            f"The leaf mask, samples, quantile shifts and scalars must have shapes {expected_shapes}; got {shapes}."
        )
    if not all(np.isfinite(array).all() for array in (samples, shifts, scalars)):
        raise ValueError("The leaf samples, quantile calibration and target range must be finite; got NaN or infinity.")


def fit_quantile_calibration(
    row_samples: Floats2D, out_of_bag_mask: Bools2D, y: Floats, weights: Floats
) -> QuantileCalibration:
    """Fit, for each calibration quantile q, the shift that puts a weighted fraction q of `y` below its prediction.

    `row_samples` and `out_of_bag_mask` have shape (rows, trees), and each row is predicted by its out-of-bag trees. If
    too few rows have any, the shifts are 0 and the baseline tie fraction is estimated from `y` instead.
    """
    sample_counts = out_of_bag_mask.sum(axis=1)
    is_usable = sample_counts > 0
    if is_usable.sum() < _MIN_CALIBRATION_ROWS:
        target_tie_fraction = float(_compute_tie_fractions(np.sort(y)[None])[0])
        baseline_tie_fraction = min(_TIE_FACTOR * target_tie_fraction, _MAX_UNCALIBRATED_TIE_FRACTION)
        return np.zeros(len(_CALIBRATION_QUANTILES)), baseline_tie_fraction

    sorted_samples = np.sort(np.where(out_of_bag_mask, row_samples, np.inf)[is_usable], axis=1)
    predictions = _interpolate_quantiles(sorted_samples, sample_counts[is_usable], _CALIBRATION_QUANTILES)
    residuals = y[is_usable, None] - predictions
    # Take a different weighted quantile of each column, for which `np.quantile` would need one call per column.
    order = residuals.argsort(axis=0)
    cumulative_weights = weights[is_usable][order].cumsum(axis=0)
    ranks = (cumulative_weights / cumulative_weights[-1] >= _CALIBRATION_QUANTILES).argmax(axis=0)
    columns = np.arange(len(_CALIBRATION_QUANTILES))
    return residuals[order[ranks, columns], columns], 1.0


def truncate_calibration(calibration: QuantileCalibration, n_trees: int, kept_tree_count: int) -> QuantileCalibration:
    """Return the calibration for `kept_tree_count` of `n_trees` trees, marked as invalid if those are too few.

    The shifts were fitted with each row's out-of-bag trees, about a third of all, and are too small for fewer.
    """
    shifts, baseline_tie_fraction = calibration
    if kept_tree_count >= min(n_trees / 3, _MIN_TREES_AFTER_CUT):
        return calibration
    return shifts, min(baseline_tie_fraction, _MAX_UNCALIBRATED_TIE_FRACTION)


def require_calibrated_coverage(calibration: QuantileCalibration, coverage: float) -> None:
    """Raise `ValueError` unless `calibration` supports an interval with `coverage`."""
    if calibration[1] != 1:
        raise ValueError(
            "predict_interval requires a calibration on out-of-bag rows, and this forest has none. Fit it with "
            f"bootstrap=True on at least {_MIN_CALIBRATION_ROWS} rows, and do not cut it to fewer than "
            f"{_MIN_TREES_AFTER_CUT} trees."
        )
    if coverage > _MAX_COVERAGE:
        raise ValueError(f"coverage must be at most {_MAX_COVERAGE}, the highest that is calibrated; got {coverage!r}.")


def compute_calibrated_quantiles(
    row_samples: Floats2D, quantiles: Floats, calibration: QuantileCalibration
) -> Floats2D:
    """Return non-crossing predictions of shape (rows, quantiles) from `row_samples`, of shape (rows, trees)."""
    shifts, baseline_tie_fraction = calibration
    n_rows, n_trees = row_samples.shape
    sorted_samples = np.sort(row_samples, axis=1)
    widened_quantiles = quantiles
    if baseline_tie_fraction < 1:  # with n equally likely neighbours, two samples coincide with probability 1 / n
        excess_ties = (_compute_tie_fractions(sorted_samples) - baseline_tie_fraction).clip(0)
        widened_quantiles = quantiles + (quantiles - 0.5) * excess_ties[:, None]
    predictions = _interpolate_quantiles(sorted_samples, np.full(n_rows, n_trees), widened_quantiles)
    return rearrange_quantiles(predictions + np.interp(quantiles, _CALIBRATION_QUANTILES, shifts), quantiles)


def _compute_tie_fractions(sorted_samples: Floats2D) -> Floats:
    """Return, for each row, the fraction of its pairs of samples that are equal."""
    indices = np.arange(1, sorted_samples.shape[1])
    is_new_value = sorted_samples[:, 1:] != sorted_samples[:, :-1]
    first_equal_indices = np.maximum.accumulate(indices * is_new_value, axis=1)
    return (indices - first_equal_indices).sum(axis=1) / max(indices.sum(), 1)


def _interpolate_quantiles(sorted_samples: Floats2D, sample_counts: NDArray[np.integer], quantiles: Floats) -> Floats2D:
    """Return the `quantiles` of the first `sample_counts` samples of each row.

    The k-th smallest of n samples is quantile k / (n + 1): the probability that a new sample falls below it.
    """
    positions = np.clip(quantiles * (sample_counts[:, None] + 1) - 1, 0, sample_counts[:, None] - 1)
    lower = np.take_along_axis(sorted_samples, np.floor(positions).astype(int), axis=1)
    upper = np.take_along_axis(sorted_samples, np.ceil(positions).astype(int), axis=1)
    return lower + (upper - lower) * (positions % 1)
