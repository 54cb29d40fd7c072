"""Test the validation and encoding of labels, numeric targets, weights and groups."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import DataConversionWarning

from boscage.data.targets import (
    encode_groups,
    encode_known_labels,
    encode_labels,
    validate_numeric_target,
    validate_sample_weight,
)

CONTAINER_FACTORIES = {
    "list": list,
    "array": np.array,
    "objects": lambda values: np.array(values, dtype=object),
    "pandas": pd.Series,
    "nullable": lambda values: pd.array(values),
    "categorical": pd.Categorical,
    "polars": pl.Series,
    "arrow": pa.array,
    "dictionary": lambda values: pa.chunked_array([values]).dictionary_encode(),
}
parametrize_containers = pytest.mark.parametrize(
    "make_container", CONTAINER_FACTORIES.values(), ids=CONTAINER_FACTORIES
)


@parametrize_containers
@pytest.mark.parametrize("repeats", [1, 300])
@pytest.mark.parametrize(
    "labels", [[2, 0, 1], [40, -5, 3], [2**62, 0, -(2**62)], ["c", "a", "b"], [True, False], [1.0, 0.0]]
)
def test_classes_are_sorted_and_preserve_label_type(make_container, labels, repeats):
    y = labels * repeats
    classes, codes = encode_labels(make_container(y), len(y))
    assert classes.tolist() == sorted(labels)
    assert [(type(label), label) for label in classes[codes].tolist()] == [(type(label), label) for label in y]
    assert codes.dtype == np.int32
    assert_array_equal(encode_known_labels(make_container(labels[:1]), classes, 1), [len(labels) - 1])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u8", "f4"])
def test_label_encoding_matches_numpy_unique(dtype):
    low = 0 if dtype.startswith("u") else -128
    y = np.random.default_rng(0).integers(low, 128, size=400).astype(dtype)
    classes, codes = encode_labels(y, len(y))
    expected_classes, expected_codes = np.unique(y, return_inverse=True)
    assert_array_equal(classes, expected_classes, strict=True)
    assert_array_equal(codes, expected_codes)


@parametrize_containers
@pytest.mark.parametrize("values", [["a", None], [1, None], [True, None], [1.0, np.nan]])
@pytest.mark.parametrize("encode", [encode_labels, encode_groups])
def test_missing_label_or_group_error_reports_row(make_container, values, encode):
    with pytest.raises(ValueError, match="missing value, in row 1"):
        encode(make_container(values), 2)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0.5, 1], "continuous"),
        ([np.inf, 1], "continuous"),
        (["a", 1], "Unknown label type"),
        ([{}, {}], "Unknown label type"),
        (np.array(["2020", "2021"], dtype="M8[Y]"), "Unknown label type"),
        (None, "requires y to be passed"),
        (np.ones((2, 2)), "2 columns"),
        ([1, 2, 3], "X has 2 rows, y 3"),
    ],
)
def test_invalid_labels_raise_descriptive_error(y, message):
    with pytest.raises(ValueError, match=message):
        encode_labels(y, 2)


def test_unseen_label_error_reports_label():
    with pytest.raises(ValueError, match="label 'c'"):
        encode_known_labels(["a", "c"], np.array(["a", "b"]), 2)


@pytest.mark.parametrize("y", [np.array([[3], [1]]), pl.DataFrame({"y": [3, 1]})])
def test_column_vector_is_flattened_unless_multi_output(y):
    with pytest.warns(DataConversionWarning):
        assert encode_labels(y, 2)[1].tolist() == [1, 0]
    with pytest.warns(DataConversionWarning):
        assert validate_numeric_target(y, 2).tolist() == [3, 1]
    assert validate_numeric_target(y, 2, multi_output=True).tolist() == [[3], [1]]


@parametrize_containers
def test_numeric_targets_are_float64(make_container):
    assert_array_equal(
        validate_numeric_target(make_container([3, -(2**40)]), 2), np.array([3.0, -(2.0**40)]), strict=True
    )


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, None], "offset contains NaN, a missing value, in row 1"),
        ([-np.inf, 1], "offset contains infinity in row 0"),
        (pl.Series(["low", "high"]), "offset holds text"),
        ([dt.date(2020, 1, 1)] * 2, "offset holds dates"),
    ],
)
def test_invalid_numeric_targets_raise_descriptive_error(y, message):
    with pytest.raises(ValueError, match=message):
        validate_numeric_target(y, 2, "offset")


def test_sample_weight_is_copied_and_scalar_is_broadcast():
    sample_weight = np.array([0.0, 2.0])
    validate_sample_weight(sample_weight, 2)[:] = 7
    assert sample_weight.tolist() == [0, 2]
    assert validate_sample_weight(3, 2).tolist() == [3, 3]
    assert validate_sample_weight(None, 2) is None


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "negative"),
        ([0, 0], "zero"),
        ([0, 5e-324], "below"),
        ([1, np.nan], "NaN"),
        ([1e308, 1e308], "more than"),
        ([7e29, 7e29], "more than"),
        ([1], "inconsistent"),
    ],
)
def test_invalid_weights_raise_descriptive_error(weights, message):
    with pytest.raises(ValueError, match=message):
        validate_sample_weight(weights, 2)


@parametrize_containers
@pytest.mark.parametrize(
    "pair", [("b", "a"), (2**60 + 1, 2**60), (0.5, 0.25), (dt.date(2021, 1, 1), dt.date(2020, 1, 1))]
)
def test_group_codes_follow_sorted_order(make_container, pair):
    assert encode_groups(make_container([*pair, pair[0]]), 3).tolist() == [1, 0, 1]
