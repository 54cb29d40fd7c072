"""Find and compute features of several columns, which a tree could approximate only with many splits.

A *numeric cross* is the weighted sum, the ratio or the product of two numeric columns. A *categorical cross* has one
category for each combination of some columns' values, such as a month, a day and an airport. A categorical cross of a
single numeric column lets each of its values have an independent effect.
"""

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from boscage.data.schema import Column, EncodedTable, Schema
from boscage.data.table import DenseTable, Table
from boscage.estimators.auto.candidate import FitContext, fit_importance_model
from boscage.estimators.auto.column_access import NUMERIC_COLUMN, create_unnamed_schema, gather_columns
from boscage.estimators.meta.folds import MemberDataset
from boscage.formats.category_pruning import ALL_CODES, CategoryReader, CodeMap, UsedCodes, iterate_categorical_columns
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.formats.type_checks import has_dtype_and_shape, has_valid_indices
from boscage.jit.structs import Floats, Floats2D, Ints

SUM, RATIO, PRODUCT = "sum", "ratio", "product"  # stored in model files

_MAX_PASSTHROUGH_COLUMNS = 256  # limited because the transformed table is dense
_MAX_DENSIFIED_ELEMENTS = 50_000_000  # rows times passthrough columns of a sparse table

_MAX_NUMERIC_SOURCE_COLUMNS = 10
_MAX_NUMERIC_CROSSES = 32
_NUMERIC_SEARCH_ROWS = 12_000
_MIN_CONTINUOUS_VALUES = 7  # distinct values that a column needs to enter a numeric cross

_MAX_CATEGORICAL_SOURCE_COLUMNS = 12
_MAX_CATEGORICAL_CROSSES = 8
_CATEGORICAL_SEARCH_ROWS = 250_000
_MAX_EXACT_VALUES = 256  # a numeric column with more distinct values is binned by quantiles
_QUANTILE_BIN_COUNT = 32
_MAX_KEY_COUNT = 2**22  # the product of the radixes of a cross
_PRIOR_ROW_COUNT = 10  # shrinks the mean residual of each key toward 0
_RESIDUAL_LEARNING_RATE = 0.7
_MIN_GAIN = 5.0  # as a multiple of the residuals' variance
_BEAM_WIDTH = 24


class NumericCross(NamedTuple):
    """`first + coefficient * second`, `first / second` or `first * second`. The field order is stored in files."""

    first_column: int
    second_column: int
    operation: str
    coefficient: float = 1.0

    @property
    def columns(self) -> list[int]:
        return [self.first_column, self.second_column]

    def compute_values(self, column_values: Floats2D) -> Floats:
        first, second = column_values
        with np.errstate(all="ignore"):
            if self.operation == SUM:
                return first + self.coefficient * second
            return first / second if self.operation == RATIO else first * second


class CategoricalCross(NamedTuple):
    """A categorical feature of several binned columns. The field order is stored in files.

    A row's *key* is the mixed-radix number whose digits are its bin indices. Its category is the index of that key in
    `keys`, or `len(keys)` for any other key.
    """

    columns: list[int]
    bin_edges: list[Floats]  # for each column
    keys: Ints  # sorted

    @property
    def output_column(self) -> Column:
        return Column(None, "category", tuple(range(len(self.keys) + 1)))

    def compute_values(self, column_values: Floats2D) -> Floats:
        bin_indices = [_assign_bins(values, edges) for values, edges in zip(column_values, self.bin_edges, strict=True)]
        row_keys = _combine_bins(bin_indices, self.bin_edges)
        codes = self.keys.searchsorted(row_keys)
        is_known = self.keys.take(codes, mode="clip") == row_keys
        return np.where(is_known, codes, len(self.keys)).astype(np.float64)

    def decode_keys(self) -> tuple[Ints, ...]:
        """Return each column's bin index in each of `keys`. The bin index of a category is its code."""
        return np.unravel_index(self.keys, list(map(_count_bins, self.bin_edges)))

    def replace_codes(self, code_maps: dict[int, CodeMap]) -> "CategoricalCross":
        """Return the same cross of columns that were pruned, but kept every category in `keys`."""
        bin_edges = list(self.bin_edges)
        bin_indices = list(self.decode_keys())
        for index, column in enumerate(self.columns):
            if code_map := code_maps.get(column):
                bin_edges[index] = np.arange(len(code_map.categories), dtype=np.float64)
                bin_indices[index] = code_map.new_codes[bin_indices[index]]
        return CategoricalCross(self.columns, bin_edges, _combine_bins(bin_indices, bin_edges))


@register_serializable("AutoCombinations")
@dataclass(frozen=True, eq=False)
class FeatureCrosses(SerializedFieldsMixin, CategoryReader):
    """A transform to a dense table: the passthrough columns, the numeric crosses, then the categorical crosses."""

    passthrough_columns: Ints
    numeric_crosses: list[NumericCross] = field(default_factory=list)
    categorical_crosses: list[CategoricalCross] = field(default_factory=list)

    _serialized_fields: ClassVar[dict[str, str]] = {
        "kept": "passthrough_columns",
        "pairs": "numeric_crosses",
        "crosses": "categorical_crosses",
    }

    def transform_schema(self, schema: Schema) -> Schema:
        columns = [schema.columns[index] for index in self.passthrough_columns]
        columns += [NUMERIC_COLUMN] * len(self.numeric_crosses)
        columns += [cross.output_column for cross in self.categorical_crosses]
        return create_unnamed_schema(columns)

    def transform_table(self, table: Table) -> Table:
        source_columns = self._source_columns
        if isinstance(table, DenseTable):
            source_table = table.select_subset(None, source_columns)
        else:
            source_table = DenseTable.from_matrix(gather_columns(table, source_columns).T)
        columns = [source_table.get_column(index) for index in source_columns.searchsorted(self.passthrough_columns)]
        for cross in self._crosses:
            column_values = gather_columns(source_table, source_columns.searchsorted(cross.columns))
            columns.append(cross.compute_values(column_values))
        return DenseTable.from_columns(columns)

    def transform(self, X: EncodedTable) -> EncodedTable:
        return EncodedTable(self.transform_schema(X.schema), self.transform_table(X.table))

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        columns = dict(iterate_categorical_columns(schema))
        for cross in self.categorical_crosses:
            yield cross.output_column, ALL_CODES
            for column, codes in zip(cross.columns, cross.decode_keys(), strict=True):
                if column in columns:
                    yield columns[column], codes

    def _replace_codes(self, code_maps: dict[int, CodeMap]) -> Self:
        return replace(self, categorical_crosses=[cross.replace_codes(code_maps) for cross in self.categorical_crosses])

    def is_valid(self, n_columns: int) -> bool:
        """Return whether the fields from a model file are consistent with each other and with `n_columns`."""
        return (
            has_dtype_and_shape(self.passthrough_columns, np.int64, None)
            and has_valid_indices(self._source_columns, n_columns)
            and all(cross.operation in (SUM, RATIO, PRODUCT) for cross in self.numeric_crosses)
            and all(
                has_dtype_and_shape(cross.keys, np.int64, None)
                and len(cross.keys) > 0
                and 0 < len(cross.columns) == len(cross.bin_edges)
                and all(has_dtype_and_shape(edges, np.float64, None) for edges in cross.bin_edges)
                for cross in self.categorical_crosses
            )
        )

    @property
    def _crosses(self) -> list[NumericCross | CategoricalCross]:
        return [*self.numeric_crosses, *self.categorical_crosses]

    @property
    def _source_columns(self) -> Ints:
        """The sorted indices of all input columns that the transform reads."""
        return np.unique(np.concatenate([self.passthrough_columns, *(cross.columns for cross in self._crosses)]))

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild the crosses, which a model file holds as plain tuples."""
        numeric_crosses = [
            NumericCross(int(first_column), int(second_column), operation, float(coefficient))
            for first_column, second_column, operation, coefficient in state["pairs"]
        ]
        categorical_crosses = [
            CategoricalCross(list(map(int, columns)), list(bin_edges), keys)
            for columns, bin_edges, keys in state["crosses"]
        ]
        return cls(state["kept"], numeric_crosses, categorical_crosses)


def select_passthrough_columns(context: FitContext, core_count: int) -> Ints:
    """Return the sorted indices of the most important columns; fewer if a long sparse table must be densified."""
    column_count = _MAX_PASSTHROUGH_COLUMNS
    if not isinstance(context.train_data.X.table, DenseTable):
        column_count = min(_MAX_DENSIFIED_ELEMENTS // context.n_rows + 16, column_count)
    return np.sort(context.rank_columns(core_count)[:column_count])


def find_numeric_crosses(context: FitContext, core_count: int) -> list[NumericCross]:
    """Return crosses of the most important continuous columns, by decreasing importance in a small booster."""
    data = context.sample_train_data(_NUMERIC_SEARCH_ROWS)
    ranked_columns = context.rank_columns(core_count)[:_MAX_PASSTHROUGH_COLUMNS]
    standard_deviations: dict[int, float] = {}
    for column, values in zip(ranked_columns.tolist(), gather_columns(data.X.table, ranked_columns), strict=True):
        values = values[np.abs(values) < 1e100]  # drops NaN, and values whose variance could overflow
        is_numeric = data.X.schema.columns[column].kind != "category"
        is_continuous = is_numeric and len(np.unique(values)) >= _MIN_CONTINUOUS_VALUES
        if is_continuous and values.std() > 0 and len(standard_deviations) < _MAX_NUMERIC_SOURCE_COLUMNS:
            standard_deviations[column] = float(values.std())
    crosses = []
    for first, second in combinations(standard_deviations, 2):
        scale_ratio = standard_deviations[first] / standard_deviations[second]
        # Columns of similar scale probably share a unit, so their plain difference is meaningful.
        difference_coefficient = -1.0 if 0.5 < scale_ratio < 2 else -scale_ratio
        crosses += [
            NumericCross(first, second, SUM, difference_coefficient),
            NumericCross(first, second, SUM, scale_ratio),
            NumericCross(first, second, RATIO),
            NumericCross(first, second, PRODUCT),
        ]
    if not crosses:
        return []
    crossed_data = replace(data, X=FeatureCrosses(ranked_columns, crosses).transform(data.X))
    parameters = context.get_small_booster_parameters()
    parameters |= {"learning_rate": 0.25, "colsample_bynode": 0.3, "max_bins": 64}
    importances = context.fit_booster(crossed_data, parameters, core_count).feature_importances_[len(ranked_columns) :]
    best_indices = np.argsort(-importances, kind="stable")[:_MAX_NUMERIC_CROSSES]
    return [crosses[index] for index in best_indices if importances[index] > 0]


def find_categorical_crosses(context: FitContext, core_count: int) -> list[CategoricalCross]:
    """Greedily select the crosses that best explain the residuals of the importance model and of earlier crosses.

    The search starts from all single columns and pairs. After each selection it keeps the `_BEAM_WIDTH` next best
    column sets, and adds each extension of the selected set by one column.
    """
    data = context.sample_train_data(_CATEGORICAL_SEARCH_ROWS)
    ranked_columns = context.rank_columns(core_count)[:_MAX_CATEGORICAL_SOURCE_COLUMNS]
    residuals = _compute_residuals(context.get_or_compute(fit_importance_model, core_count), data)
    bin_edges: dict[int, Floats] = {}
    bin_indices: dict[int, Ints] = {}
    for column, values in zip(ranked_columns.tolist(), gather_columns(data.X.table, ranked_columns), strict=True):
        bin_edges[column] = _fit_bin_edges(values, data.X.schema.columns[column])
        bin_indices[column] = _assign_bins(values, bin_edges[column])

    def compute_row_keys(columns: tuple[int, ...]) -> Ints:
        return _combine_bins([bin_indices[column] for column in columns], [bin_edges[column] for column in columns])

    def count_keys(columns: tuple[int, ...]) -> float:
        return float(np.prod([float(_count_bins(bin_edges[column])) for column in columns]))

    def extend_column_set(columns: tuple[int, ...]) -> set[tuple[int, ...]]:
        extensions = {tuple(sorted({*columns, column})) for column in bin_edges} - {columns}
        return {extension for extension in extensions if count_keys(extension) <= _MAX_KEY_COUNT}

    single_columns = extend_column_set(())
    column_sets = single_columns.union(*map(extend_column_set, single_columns))
    crosses: list[CategoricalCross] = []
    while column_sets and len(crosses) < _MAX_CATEGORICAL_CROSSES:
        gains = {columns: _compute_gain(compute_row_keys(columns), residuals) for columns in sorted(column_sets)}
        best_columns, *other_sets = sorted(gains, key=gains.__getitem__, reverse=True)
        if gains[best_columns] <= _MIN_GAIN * residuals.var(axis=1).mean():
            break
        row_keys = compute_row_keys(best_columns)
        key_counts = np.bincount(row_keys)
        best_edges = [bin_edges[column] for column in best_columns]
        crosses.append(CategoricalCross(list(best_columns), best_edges, np.flatnonzero(key_counts > 1)))
        for output_residuals in residuals:
            key_effects = np.bincount(row_keys, output_residuals) / (key_counts + _PRIOR_ROW_COUNT)
            output_residuals -= _RESIDUAL_LEARNING_RATE * key_effects[row_keys]
        column_sets = {*other_sets[:_BEAM_WIDTH], *extend_column_set(best_columns)}
        column_sets -= {tuple(cross.columns) for cross in crosses}
    return crosses


def _compute_residuals(model: Any, data: MemberDataset) -> Floats2D:
    """Return weighted, centered residuals of shape (outputs, rows), for the target or up to three frequent classes.

    Regression residuals are winsorized, because an outlier would be mistaken for an effect of its key.
    """
    if data.n_classes:
        class_count = 1 if data.n_classes == 2 else 3
        frequent_classes = np.argsort(-np.bincount(data.targets), kind="stable")[:class_count]
        residuals = (data.targets == frequent_classes[:, None]) - model.predict_proba(data.X).T[frequent_classes]
    else:
        errors = data.targets - model.predict(data.X)
        residuals = errors.clip(*np.quantile(errors, [0.001, 0.999]))[None]
    if data.weights is not None:
        residuals = residuals * data.weights
    return residuals - residuals.mean(axis=1, keepdims=True)


def _compute_gain(row_keys: Ints, residuals: Floats2D) -> float:
    """Sum each row's residual times the shrunken leave-one-out mean of its key. For noise, the expected value is 0."""
    shrinkage = 1 / (np.bincount(row_keys)[row_keys] + _PRIOR_ROW_COUNT)
    gain = 0.0
    for output_residuals in residuals:
        leave_one_out_sums = np.bincount(row_keys, output_residuals)[row_keys] - output_residuals
        gain += np.einsum("i,i,i->", leave_one_out_sums, output_residuals, shrinkage)
    return float(gain)


def _fit_bin_edges(values: Floats, column: Column) -> Floats:
    """Return one edge per category or distinct value or, above `_MAX_EXACT_VALUES` values, quantile edges."""
    if column.kind == "category":
        return np.arange(len(column.categories), dtype=np.float64)
    observed = values[~np.isnan(values)]
    unique_values = np.unique(observed)
    if len(unique_values) <= _MAX_EXACT_VALUES:
        return unique_values
    return np.unique(np.quantile(observed, np.arange(1, _QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT, method="lower"))


def _count_bins(edges: Floats) -> int:
    """Return the bin count: one bin up to each edge, one above the last edge, and one for missing values."""
    return len(edges) + 2


def _assign_bins(values: Floats, edges: Floats) -> Ints:
    """Return the number of edges below each value, or the last bin for NaN."""
    return np.where(np.isnan(values), _count_bins(edges) - 1, edges.searchsorted(values))


def _combine_bins(bin_indices: list[Ints], bin_edges: list[Floats]) -> Ints:
    """Return each row's mixed-radix key, with the first column as its most significant digit."""
    row_keys = bin_indices[0]
    for digits, edges in zip(bin_indices[1:], bin_edges[1:], strict=True):
        row_keys = row_keys * _count_bins(edges) + digits
    return row_keys
