"""Convert an encoded table to a numeric matrix with values near 0, for the candidates that are not trees.

Each feature of `FeatureEncoder` is a function of `(value - offset) / scale` for one column:

SCALED             robustly standardized, and soft-clipped beyond `clip_sigmas` standard deviations
PIECEWISE_LINEAR   0 below an interval, 1 above it and linear within it; a weighted sum of these is a linear spline
ONE_HOT            1 if the column holds one specific category
MISSING_INDICATOR  1 if the value is missing

Each feature is then centered and weighted. A missing value gives a scaled or piecewise linear feature its mean.

A wide table of mostly zeros, such as word counts, has too many columns for that, and most carry a little signal.
`SparseFeatureEncoder` keeps them all.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from boscage.data.schema import Column, EncodedTable, Schema
from boscage.data.table import SparseTable, Table
from boscage.estimators.auto.column_access import gather_columns, iterate_table_chunks
from boscage.formats.category_pruning import CategoryReader, CodeMap, UsedCodes
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.formats.type_checks import has_dtype_and_shape, has_valid_indices
from boscage.jit.structs import Floats, Floats2D, Ints

SCALED, PIECEWISE_LINEAR, ONE_HOT, MISSING_INDICATOR = range(4)  # stored in model files
MAX_ENCODED_FEATURES = 512
ENCODING_CHUNK_ROWS = 2048

_MAX_ONE_HOT_CATEGORIES = 48
_MAX_SPARSE_DENSITY = 0.1
_SPARSE_CLIP_THRESHOLD = 3.0  # as a multiple of the median non-zero magnitude
_MAX_MAGNITUDE = 1e150  # its square fits in a float64
_NORMAL_IQR = 1.35  # the interquartile range of the standard normal distribution

FeatureSpec = tuple[int, float, float]  # feature type, offset, scale


@register_serializable("AutoInputs")
@dataclass(frozen=True, eq=False)
class FeatureEncoder(SerializedFieldsMixin, CategoryReader):
    """A fitted mapping from columns to dense features. Each array has one element per feature."""

    source_columns: Ints
    feature_types: Ints
    offsets: Floats
    scales: Floats
    means: Floats
    weights: Floats

    _serialized_fields: ClassVar[dict[str, str]] = {
        "columns": "source_columns",
        "kinds": "feature_types",
        "lows": "offsets",
        "widths": "scales",
        "means": "means",
        "weights": "weights",
    }

    @classmethod
    def from_table(
        cls, X: EncodedTable, column_indices: Ints, column_weights: Floats, segment_count: int, clip_sigmas: float
    ) -> Self:
        """Fit features for `column_indices` in order, until there are at least `MAX_ENCODED_FEATURES`.

        `column_weights` has one element per column of `X`. A numeric column gets up to `segment_count` piecewise linear
        features.
        """
        features: list[tuple[int, int, float, float]] = []
        for column_index, values in zip(column_indices, gather_columns(X.table, column_indices), strict=True):
            if len(features) < MAX_ENCODED_FEATURES:
                specs = _fit_feature_specs(values, X.schema.columns[column_index], segment_count)
                features += [(column_index, *spec) for spec in specs]
        if not features:  # the solvers need at least one feature
            features = [(0, MISSING_INDICATOR, 0.0, 1.0)]
        source_columns, feature_types, offsets, scales = map(np.array, zip(*features, strict=True))
        source_columns = source_columns.astype(np.int64)
        feature_types = feature_types.astype(np.int64)
        # Soft clipping starts at magnitude 1, so divide by `clip_sigmas` before it and multiply after it.
        clip_factors = np.where(feature_types == SCALED, clip_sigmas, 1)
        encoder = cls(
            source_columns,
            feature_types,
            offsets,
            scales=scales * clip_factors,
            means=np.zeros(len(offsets)),
            weights=column_weights[source_columns] * clip_factors,
        )
        values = encoder._compute_uncentered_features(X.table)
        non_missing_counts = (~np.isnan(values)).sum(axis=1)
        return replace(encoder, means=np.nansum(values, axis=1) / np.maximum(non_missing_counts, 1))

    @property
    def feature_count(self) -> int:
        return len(self.source_columns)

    def transform(self, table: Table, dtype: type = np.float32) -> NDArray[Any]:
        """Return a C-contiguous matrix of shape (rows, features)."""
        matrices: list[NDArray[Any]] = []
        for chunk in iterate_table_chunks(table, ENCODING_CHUNK_ROWS):
            values = self._compute_uncentered_features(chunk)
            values -= self.means[:, None]
            values *= self.weights[:, None]
            values[np.isnan(values)] = 0
            matrices.append(np.ascontiguousarray(values.T, dtype))
        return np.concatenate(matrices)

    def _compute_uncentered_features(self, table: Table) -> Floats2D:
        """Return shape (features, rows). Scaled and piecewise linear features are NaN for a missing value."""
        unique_columns, inverse_indices = np.unique(self.source_columns, return_inverse=True)
        values = gather_columns(table, unique_columns).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)[inverse_indices]
        with np.errstate(over="ignore"):
            values -= self.offsets[:, None]
            values /= self.scales[:, None]
        for feature_type, function in (
            (SCALED, _soft_clip),
            (PIECEWISE_LINEAR, _clip_to_unit_interval),
            (ONE_HOT, _is_zero),
            (MISSING_INDICATOR, np.isnan),
        ):
            has_type = self.feature_types == feature_type
            values[has_type] = function(values[has_type])
        return values

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        for feature in np.flatnonzero(self.feature_types == ONE_HOT):
            yield schema.columns[self.source_columns[feature]], self.offsets[[feature]].astype(np.int64)

    def _replace_codes(self, code_maps: dict[int, CodeMap]) -> Self:
        offsets = self.offsets.copy()
        for column, code_map in code_maps.items():
            is_one_hot = (self.feature_types == ONE_HOT) & (self.source_columns == column)
            offsets[is_one_hot] = code_map.new_codes[offsets[is_one_hot].astype(np.int64)]
        return replace(self, offsets=offsets)

    def is_valid(self, n_columns: int) -> bool:
        """Return whether the arrays from a model file are consistent with each other and with `n_columns`."""
        feature_count = self.feature_count
        integer_arrays = self.source_columns, self.feature_types
        float_arrays = self.offsets, self.scales, self.means, self.weights
        return bool(
            all(has_dtype_and_shape(array, np.int64, feature_count) for array in integer_arrays)
            and all(has_dtype_and_shape(array, np.float64, feature_count) for array in float_arrays)
            and all(np.isfinite(array).all() for array in float_arrays)
            and has_valid_indices(self.source_columns, n_columns)
            and np.isin(self.feature_types, [SCALED, PIECEWISE_LINEAR, ONE_HOT, MISSING_INDICATOR]).all()
            and (self.scales > 0).all()
        )


@register_serializable("AutoSparseInputs")
@dataclass(frozen=True, eq=False)
class SparseFeatureEncoder(SerializedFieldsMixin):
    """One sparse feature per column: the value divided by a common `scale`, soft-clipped. Missing values count as 0."""

    feature_count: int
    scale: float

    _serialized_fields: ClassVar[dict[str, str]] = {"width": "feature_count", "unit": "scale"}

    @classmethod
    def from_table(cls, X: EncodedTable) -> Self | None:
        """Return an encoder if `X` is wide, numeric and mostly zeros, in any storage format, and otherwise None."""
        table = X.table
        if table.n_columns <= MAX_ENCODED_FEATURES or X.schema.categorical_mask.any():
            return None
        magnitudes = np.abs(_to_finite_sparse_matrix(table).data)
        is_sparse = 0 < len(magnitudes) < _MAX_SPARSE_DENSITY * table.n_rows * table.n_columns
        return cls(table.n_columns, float(np.median(magnitudes))) if is_sparse else None

    def transform(self, table: Table, dtype: type = np.float32) -> Any:
        """Return a sparse matrix of shape (rows, features)."""
        matrix = _to_finite_sparse_matrix(table)
        with np.errstate(over="ignore"):
            matrix.data = _SPARSE_CLIP_THRESHOLD * _soft_clip(matrix.data / self.scale / _SPARSE_CLIP_THRESHOLD)
        return matrix.astype(dtype)

    def is_valid(self, n_columns: int) -> bool:
        return self.feature_count == n_columns and 0 < self.scale < np.inf


def _to_finite_sparse_matrix(table: Table) -> Any:
    """Copy `table` into a sparse matrix, with missing values dropped and magnitudes clipped to `_MAX_MAGNITUDE`."""
    if isinstance(table, SparseTable):
        matrix = table.matrix.copy()
    else:
        column_indices = np.arange(table.n_columns)
        chunks = iterate_table_chunks(table, ENCODING_CHUNK_ROWS // 8)
        blocks = [scipy.sparse.csr_array(gather_columns(chunk, column_indices).T) for chunk in chunks]
        matrix = scipy.sparse.vstack(blocks, "csr")
    matrix.data = np.nan_to_num(matrix.data).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    matrix.eliminate_zeros()
    return matrix


def _fit_feature_specs(values: Floats, column: Column, segment_count: int) -> list[FeatureSpec]:
    """Return the features of one column. A constant column gets at most a missing indicator."""
    observed = values[~np.isnan(values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    specs = [(MISSING_INDICATOR, 0.0, 1.0)] if 0 < len(observed) < len(values) else []
    if not len(observed) or not np.ptp(observed):
        return specs
    if column.kind == "category":
        counts = np.bincount(observed.astype(np.intp))
        frequent_codes = np.argsort(-counts, kind="stable")[:_MAX_ONE_HOT_CATEGORIES]
        return specs + [(ONE_HOT, float(code), 1.0) for code in frequent_codes if counts[code] > 1]
    is_binary = ((observed == observed.min()) | (observed == observed.max())).all()
    if is_binary:
        return [*specs, (PIECEWISE_LINEAR, observed.min(), np.ptp(observed))]
    low, lower_quartile, median, upper_quartile, high = np.quantile(observed, [0.002, 0.25, 0.5, 0.75, 0.998])
    robust_sigma = ((upper_quartile - lower_quartile) / _NORMAL_IQR + observed.clip(low, high).std()) / 2
    specs.append((SCALED, median, robust_sigma or np.ptp(observed)))
    knots = np.unique(np.quantile(observed, np.linspace(0.002, 0.998, segment_count + 1)))
    if len(knots) > 2:
        specs += [(PIECEWISE_LINEAR, start, stop - start) for start, stop in pairwise(knots)]
    return specs


def _soft_clip(values: Floats2D) -> Floats2D:
    """Leave values in [-1, 1] unchanged, and map larger magnitudes smoothly into (1, 2]."""
    magnitudes = np.abs(values)
    return np.where(magnitudes > 1, np.copysign(2 - 1 / np.maximum(magnitudes, 1), values), values)


def _clip_to_unit_interval(values: Floats2D) -> Floats2D:
    return values.clip(0, 1)


def _is_zero(values: Floats2D) -> NDArray[np.bool_]:
    return values == 0
