"""The ONNX counterparts of `Schema`, `InputTransform` and `DerivedFeatures`, which map inputs to tree features."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from boscage.data.columns import Column
from boscage.data.schema import Schema
from boscage.data.time_zones import load_offset_table
from boscage.estimators.boosting.feature_engineering import DerivedFeatures
from boscage.export.graph import ML_DOMAIN, GraphBuilder
from boscage.formats.converters.input_transform import InputTransform
from boscage.jit.structs import Floats, Ints
from boscage.trees.model import TreeEnsemble

_MATRIX_INPUT_NAME = "X"
# ONNX strings have no missing value. These are the strings to which ONNX Runtime converts None, NaN and pd.NA.
_MISSING_STRINGS = ("", "None", "nan", "<NA>")
_CODE_LIMIT = 2**31  # above every valid category code

_SECONDS_PER_DAY = 86_400
_DAYS_PER_WEEK = 7
_DAYS_PER_400_YEARS = 146_097  # the period of the Gregorian calendar
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0
_MAX_ABS_SECONDS = 1e15  # a timestamp of this magnitude or more has missing calendar features


class NumericInput(NamedTuple):
    """One column of a float64 tensor of shape `(rows, n_columns)`."""

    tensor: str
    n_columns: int = 1
    column_index: int = 0

    def extract_column(self, graph: GraphBuilder) -> str:
        """Return the column as a tensor of shape `(rows, 1)`."""
        return self.tensor if self.n_columns == 1 else graph.select_columns(self.tensor, [self.column_index])


class CategoricalInput(NamedTuple):
    """An int64 tensor of shape `(rows, 1)` that indexes `codes`. The index `len(codes)` means a missing value."""

    tensor: str
    codes: Ints


FeatureInput: TypeAlias = NumericInput | CategoricalInput


def create_input_graph(schema: Schema, uses_matrix_input: bool) -> tuple[GraphBuilder, list[FeatureInput]]:
    """Return a new graph with either one matrix input or one input per column, and the encoded columns."""
    n_columns = len(schema.columns)
    names = [column.name or f"x{index}" for index, column in enumerate(schema.columns)]
    if len(set(names)) != n_columns:
        raise ValueError("Cannot export a column whose name is empty. Rename it, and fit again.")
    graph = GraphBuilder([_MATRIX_INPUT_NAME] if uses_matrix_input else names)
    matrix = ""
    if uses_matrix_input:
        matrix = graph.add_cast(graph.add_input(_MATRIX_INPUT_NAME, np.float32, n_columns), np.float64)
    features: list[FeatureInput] = []
    for index, (name, column) in enumerate(zip(names, schema.columns, strict=True)):
        codes = np.arange(len(column.categories) + 1)  # the last code is for unseen categories
        if column.is_text:
            features.append(CategoricalInput(_encode_strings(graph, graph.add_input(name, object, 1), column), codes))
            continue
        if uses_matrix_input:
            values = NumericInput(matrix, n_columns, index)
        else:
            values = NumericInput(graph.add_input(name, np.float64, 1))
        if column.kind == "category":
            categories = np.array(column.categories, np.float64)
            if tuple(categories.tolist()) != column.categories:
                raise ValueError(
                    f"Cannot export column {name!r}: float64 cannot represent its categories exactly. "
                    "Convert them to strings."
                )
            features.append(CategoricalInput(_encode_numbers(graph, values.extract_column(graph), categories), codes))
        else:
            features.append(values)
    return graph, features


def _encode_strings(graph: GraphBuilder, strings: str, column: Column) -> str:
    """Return each string's index in `column.categories`, followed by one index for unseen and one for missing."""
    unseen_index = len(column.categories)
    indices_by_string = dict.fromkeys(_MISSING_STRINGS, unseen_index + 1)
    indices_by_string |= {str(category): index for index, category in enumerate(column.categories)}
    return graph.add_node(
        "LabelEncoder",
        strings,
        domain=ML_DOMAIN,
        keys_strings=[string.encode() for string in indices_by_string],
        values_int64s=np.array(list(indices_by_string.values())),
        default_int64=unseen_index,
    )


def _encode_numbers(graph: GraphBuilder, values: str, sorted_categories: Floats) -> str:
    """Return each value's index in `sorted_categories`, followed by one index for unseen values and one for NaN."""
    unseen_index = len(sorted_categories)
    indices = graph.add_binary_search(sorted_categories, values)
    is_found = graph.add_node("Equal", graph.add_node("Gather", sorted_categories, indices), values)
    is_not_nan = graph.add_node("Equal", values, values)
    fallback_indices = graph.add_node("Where", is_not_nan, unseen_index, unseen_index + 1)
    return graph.add_node("Where", is_found, indices, fallback_indices)


def apply_input_transform(
    graph: GraphBuilder, features: Sequence[FeatureInput], transform: InputTransform, trees: TreeEnsemble
) -> list[FeatureInput]:
    """Return `features` after the operations of `InputTransform.transform_values`."""
    used_codes = np.union1d(trees.set_codes, [0]).astype(np.int64)
    transformed = list(features)
    masked_tensors: dict[str, str] = {}  # a matrix is masked once for all of its columns
    for index, feature in enumerate(features):
        if not isinstance(feature, NumericInput):
            continue
        if transform.has_missing_range[index]:
            if feature.tensor not in masked_tensors:
                masked_tensors[feature.tensor] = _mask_range(graph, feature.tensor, *transform.missing_range)
            feature = feature._replace(tensor=masked_tensors[feature.tensor])
            transformed[index] = feature
        if transform.has_raw_codes[index]:
            raw_codes = _round_to_codes(graph, feature.extract_column(graph), transform.library)
            indices = _encode_numbers(graph, raw_codes, used_codes.astype(np.float64))
            transformed[index] = CategoricalInput(indices, np.append(used_codes, _CODE_LIMIT))
    return transformed


def _mask_range(graph: GraphBuilder, values: str, minimum: float, maximum: float) -> str:
    """Return `values` with NaN for those in `[minimum, maximum]`."""
    is_at_least_minimum = graph.add_node("LessOrEqual", minimum, values)
    is_at_most_maximum = graph.add_node("LessOrEqual", values, maximum)
    return graph.add_node("Where", graph.add_node("And", is_at_least_minimum, is_at_most_maximum), np.nan, values)


def _round_to_codes(graph: GraphBuilder, values: str, library: str) -> str:
    """Truncate the values that `library` accepts as category codes. The others match no code without truncation."""
    if library == "XGBoost":
        values = graph.add_cast(graph.add_cast(values, np.float32), np.float64)
        is_above_minimum = graph.add_node("GreaterOrEqual", values, 0.0)
    else:
        is_above_minimum = graph.add_node("Greater", values, -1.0)
    is_code = graph.add_node("And", is_above_minimum, graph.add_node("Less", values, float(_CODE_LIMIT)))
    return graph.add_node("Where", is_code, graph.add_cast(graph.add_cast(values, np.int64), np.float64), values)


def append_derived_features(
    graph: GraphBuilder, features: Sequence[FeatureInput], derived: DerivedFeatures
) -> list[FeatureInput]:
    """Return `features`, followed by the target encodings and the calendar features of `derived`."""
    extended = list(features)
    for column, encoding_table in derived.target_encodings.items():
        encodings = graph.add_node("Flatten", graph.add_node("Gather", encoding_table, features[column].tensor))
        n_encodings = encoding_table.shape[1]
        extended += [NumericInput(encodings, n_encodings, index) for index in range(n_encodings)]
    for column in derived.date_columns:
        timestamps = features[column]
        assert isinstance(timestamps, NumericInput)
        seconds = timestamps.extract_column(graph)
        extended += map(NumericInput, _add_calendar_features(graph, seconds, derived.time_zones.get(column)))
    return extended


def _add_calendar_features(graph: GraphBuilder, seconds: str, time_zone: str | None) -> list[str]:
    """Return the second of the day and the days of the week, month and year, all from 0, for Unix timestamps."""
    is_valid = graph.add_node("Less", graph.add_node("Abs", seconds), _MAX_ABS_SECONDS)
    seconds = graph.add_node("Where", is_valid, seconds, 0.0)
    if time_zone is not None:
        starts, offsets = load_offset_table(time_zone)
        offset = graph.add_node("Gather", offsets, graph.add_binary_search(starts, seconds))
        seconds = graph.add_node("Add", seconds, offset)
    # `Floor` is unavailable for float64, and `Cast` rounds negative values up.
    truncated_seconds = graph.add_cast(seconds, np.int64)
    was_rounded_up = graph.add_node("Less", seconds, graph.add_cast(truncated_seconds, np.float64))
    floored_seconds = graph.add_node("Sub", truncated_seconds, graph.add_cast(was_rounded_up, np.int64))
    midnight = graph.add_node("Sub", floored_seconds, graph.add_node("Mod", floored_seconds, _SECONDS_PER_DAY))
    days = graph.add_node("Div", midnight, _SECONDS_PER_DAY)
    weekday = graph.add_node("Mod", graph.add_node("Add", days, _EPOCH_WEEKDAY), _DAYS_PER_WEEK)
    second_of_day = graph.add_node("Sub", seconds, graph.add_cast(midnight, np.float64))
    calendar_features = [second_of_day, graph.add_cast(weekday, np.float64)]
    day_of_cycle = graph.add_cast(graph.add_node("Mod", days, _DAYS_PER_400_YEARS), np.float64)
    for dtype in "datetime64[M]", "datetime64[Y]":
        first_days = np.arange("1970", "2370", dtype=dtype).astype("datetime64[D]").astype(np.float64)
        first_day = graph.add_node("Gather", first_days, graph.add_binary_search(first_days, day_of_cycle))
        calendar_features.append(graph.add_node("Sub", day_of_cycle, first_day))
    return [graph.add_node("Where", is_valid, feature, np.nan) for feature in calendar_features]
