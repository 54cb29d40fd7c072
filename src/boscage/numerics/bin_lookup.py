"""Exact lookup of a value's bin among a feature's thresholds, in a few instructions.

feature   An index among the columns that the table covers.
bin       The number of the feature's thresholds below the value, so `value <= thresholds[j]` is equivalent to
          `bin <= j`. The bin of NaN is `MISSING_BIN_INDEX`.
bucket    One of many equal-width intervals that span the thresholds. The bucket index is monotonic in the value
          despite rounding, so only the thresholds in the value's bucket have to be compared with it. One vector
          comparison usually covers them. Where thresholds are dense, a binary search runs first.
symlog    A transform that spreads the thresholds of a skewed feature before they are bucketed. It is linear within a
          *linear range* on each side of a *center*, and logarithmic beyond. It needs only the bit pattern of a float,
          which has that shape.
"""

import numpy as np

from boscage.jit.decorators import inline
from boscage.jit.intrinsics import load_unchecked, store_unchecked
from boscage.jit.simd import (
    bitcast_to_float64,
    bitcast_to_int64,
    count_true_lanes,
    load_vector,
    select_max,
    select_min,
    select_value,
)
from boscage.jit.structs import Floats, Int32s, Ints, Struct
from boscage.utils.offsets import compute_offsets, compute_segment_ids

MISSING_BIN_INDEX = -1
_BUCKETS_PER_THRESHOLD = 2
_LANES = 4  # The number of thresholds in one vector comparison.
# Shifting a float's bits right by `_LOG_SHIFT` and setting the exponent of 1.0 gives an approximate, scaled logarithm.
_LOG_SHIFT = 12
_BITS_OF_ONE = 0x3FF << 52
# Each candidate is a center and the end of a linear range, as quantiles of the thresholds.
_SYMLOG_CANDIDATES = (0.0, 0.03), (0.5, 0.65), (1.0, 0.97)


class BinLookupTable(Struct):
    """The buckets and thresholds of several features."""

    column_to_feature: Int32s  # -1 for a column that the table does not cover.

    # These arrays are indexed by feature.
    columns: Ints
    centers: Floats
    linear_ranges: Floats  # 0 if the feature has no symlog transform.
    lower_bounds: Floats  # The start of the first bucket, after the transform.
    scales: Floats  # The reciprocal of the bucket width.
    search_widths: Ints  # A power of two, at least `_LANES` and at least the number of thresholds in any bucket.
    zero_bins: Ints  # The bin of the value 0.
    threshold_offsets: Ints
    bucket_offsets: Ints

    bucket_first_bins: Int32s  # The number of thresholds in earlier buckets. A feature's first entry is for NaN.
    thresholds: Floats  # Each feature's thresholds are followed by `search_widths[feature]` infinities.


def build_bin_lookup_table(
    column_count: int, columns: Ints, threshold_offsets: Ints, thresholds: Floats
) -> BinLookupTable:
    """Build the table for `columns`, among which `threshold_offsets` divides `thresholds`.

    Each column's thresholds must be sorted, and may repeat.
    """
    feature_count = len(columns)
    threshold_counts = np.diff(threshold_offsets)
    features = compute_segment_ids(threshold_offsets)
    # Each feature has two extra buckets: one for NaN, and one for values from its largest threshold upward.
    bucket_counts = threshold_counts * _BUCKETS_PER_THRESHOLD + 2
    bucket_offsets = compute_offsets(bucket_counts)
    centers, linear_ranges = _select_symlog_parameters(threshold_offsets, thresholds, bucket_offsets)
    keys = _transform_thresholds(thresholds, centers[features], linear_ranges[features])
    lower_bounds, scales, bucket_sizes, search_widths = _assign_buckets(keys, features, bucket_offsets)

    # The search for NaN starts one element before the feature's first threshold.
    padded_offsets = 1 + compute_offsets(threshold_counts + search_widths)
    padded_thresholds = np.full(padded_offsets[-1], np.inf)
    padded_thresholds[np.arange(len(thresholds)) + (padded_offsets - threshold_offsets)[features]] = thresholds
    bucket_first_bins = compute_offsets(bucket_sizes)[:-1] - np.repeat(threshold_offsets[:-1], bucket_counts)
    bucket_first_bins[bucket_offsets[:-1]] = MISSING_BIN_INDEX
    column_to_feature = np.full(column_count, -1, np.int32)
    column_to_feature[columns] = np.arange(feature_count)
    return BinLookupTable(
        column_to_feature=column_to_feature,
        columns=columns,
        centers=centers,
        linear_ranges=linear_ranges,
        lower_bounds=lower_bounds,
        scales=scales,
        search_widths=search_widths,
        zero_bins=np.bincount(features[thresholds < 0], minlength=feature_count),
        threshold_offsets=padded_offsets,
        bucket_offsets=bucket_offsets,
        bucket_first_bins=bucket_first_bins.astype(np.int32),
        thresholds=padded_thresholds,
    )


def _assign_buckets(keys: Floats, features: Ints, bucket_offsets: Ints) -> tuple[Floats, Floats, Ints, Ints]:
    """Bucket the transformed thresholds `keys`, which belong to `features`.

    Return each feature's lower bound and scale, each bucket's number of thresholds, and each feature's search width.
    """
    max_buckets = np.diff(bucket_offsets) - 2
    is_finite = np.isfinite(keys)
    lower_bounds = np.full(len(max_buckets), np.inf)
    upper_bounds = np.full(len(max_buckets), -np.inf)
    np.minimum.at(lower_bounds, features[is_finite], keys[is_finite])
    np.maximum.at(upper_bounds, features[is_finite], keys[is_finite])
    with np.errstate(all="ignore"):
        scales = max_buckets / (upper_bounds - lower_bounds)
        scales[~np.isfinite(scales)] = 0
        positions = (keys - lower_bounds[features]) * scales[features]
        buckets = np.fmin(np.fmax(positions, 0), max_buckets[features]).astype(np.int64)
    bucket_sizes = np.bincount(buckets + bucket_offsets[features] + 1, minlength=bucket_offsets[-1])
    max_bucket_sizes = np.maximum.reduceat(bucket_sizes, bucket_offsets[:-1])
    search_widths = 2 ** np.ceil(np.log2(np.maximum(max_bucket_sizes, _LANES))).astype(np.int64)
    return lower_bounds, scales, bucket_sizes, search_widths


def _select_symlog_parameters(
    threshold_offsets: Ints, thresholds: Floats, bucket_offsets: Ints
) -> tuple[Floats, Floats]:
    """Return, for each feature, the candidate center and linear range that minimize the search width."""
    features = compute_segment_ids(threshold_offsets)
    threshold_counts = np.diff(threshold_offsets)
    best_parameters = np.zeros((2, len(threshold_counts)))
    *_, best_widths = _assign_buckets(thresholds, features, bucket_offsets)
    for quantiles in _SYMLOG_CANDIDATES:
        if best_widths.max(initial=0) <= _LANES:
            break
        indices = threshold_offsets[:-1] + np.outer(quantiles, threshold_counts - 1).astype(np.int64)
        centers, range_ends = thresholds.take(indices, mode="clip")
        with np.errstate(all="ignore"):
            linear_ranges = np.nan_to_num(np.abs(range_ends - centers), posinf=0)
        keys = _transform_thresholds(thresholds, centers[features], linear_ranges[features])
        *_, search_widths = _assign_buckets(keys, features, bucket_offsets)
        best_parameters = np.where(search_widths < best_widths, [centers, linear_ranges], best_parameters)
        best_widths = np.minimum(search_widths, best_widths)
    return best_parameters[0], best_parameters[1]


def _transform_thresholds(thresholds: Floats, centers: Floats, linear_ranges: Floats) -> Floats:
    """Apply the symlog transform with NumPy. The result is bit-identical to that of `_apply_symlog`."""
    if not linear_ranges.any():
        return thresholds
    with np.errstate(all="ignore"):
        bits = np.array([np.abs(thresholds - centers) + linear_ranges, linear_ranges]).view(np.int64)
        log_distances, log_ranges = ((bits >> _LOG_SHIFT) | _BITS_OF_ONE).view(np.float64)
        keys = np.where(thresholds < centers, log_ranges - log_distances, log_distances - log_ranges)
        return np.where((linear_ranges > 0) & np.isfinite(thresholds), keys, thresholds)


@inline
def _apply_symlog(value: float, center: float, linear_range: float) -> float:
    """Apply the symlog transform. Every step is monotonic in `value`. Infinities and NaN are returned unchanged."""
    distance_bits = bitcast_to_int64(abs(value - center) + linear_range)
    log_distance = bitcast_to_float64((distance_bits >> _LOG_SHIFT) | _BITS_OF_ONE)
    log_range = bitcast_to_float64((bitcast_to_int64(linear_range) >> _LOG_SHIFT) | _BITS_OF_ONE)
    magnitude = log_distance - log_range
    return select_value(abs(value) < np.inf, select_value(value < center, -magnitude, magnitude), value)


@inline
def _compute_bucket(key: float, lower_bound: float, scale: float, max_bucket: float) -> np.int32:
    """Return the bucket of `key`, clipped to `[0, max_bucket]`, or -1 for NaN."""
    bucket = select_min(select_max((key - lower_bound) * scale, 0.0), max_bucket)
    return np.int32(select_value(key == key, bucket, -1.0))


@inline
def find_bins(table: BinLookupTable, feature: int, values: Floats, count: int, bins: Int32s) -> None:
    """Write the bins of `values[:count]` to `bins`.

    Each stage is a separate loop, because short loops let the processor overlap the work on more values.
    """
    lower_bound = load_unchecked(table.lower_bounds, feature)
    scale = load_unchecked(table.scales, feature)
    first_threshold = load_unchecked(table.threshold_offsets, feature)
    first_bucket = load_unchecked(table.bucket_offsets, feature) + 1
    max_bucket = float(load_unchecked(table.bucket_offsets, feature + 1) - first_bucket - 1)
    center = load_unchecked(table.centers, feature)
    linear_range = load_unchecked(table.linear_ranges, feature)
    if linear_range:
        for row in range(count):
            key = _apply_symlog(load_unchecked(values, row), center, linear_range)
            store_unchecked(bins, row, _compute_bucket(key, lower_bound, scale, max_bucket))
    else:
        for row in range(count):
            store_unchecked(bins, row, _compute_bucket(load_unchecked(values, row), lower_bound, scale, max_bucket))
    step = load_unchecked(table.search_widths, feature) >> 1
    if step < _LANES:
        for row in range(count):
            first_bin = load_unchecked(table.bucket_first_bins, first_bucket + load_unchecked(bins, row))
            candidates = load_vector(table.thresholds, first_threshold + first_bin, _LANES)
            store_unchecked(bins, row, first_bin + count_true_lanes(candidates < load_unchecked(values, row)))
        return
    for row in range(count):
        store_unchecked(bins, row, load_unchecked(table.bucket_first_bins, first_bucket + load_unchecked(bins, row)))
    while step >= _LANES:
        for row in range(count):
            first_bin = load_unchecked(bins, row)
            threshold = load_unchecked(table.thresholds, first_threshold + first_bin + step - 1)
            store_unchecked(bins, row, first_bin + step * (threshold < load_unchecked(values, row)))
        step >>= 1
    for row in range(count):
        first_bin = load_unchecked(bins, row)
        candidates = load_vector(table.thresholds, first_threshold + first_bin, _LANES)
        store_unchecked(bins, row, first_bin + count_true_lanes(candidates < load_unchecked(values, row)))
