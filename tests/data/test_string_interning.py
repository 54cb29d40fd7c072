"""Test the string interning and code lookup kernels on every memory layout."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from boscage.data import code_lookup, string_columns, string_interning
from boscage.data.schema import Schema
from boscage.data.string_interning import Vocabulary, intern_objects, intern_strings

# Strings that differ in one byte, at every index for every length, and strings that differ only in length.
STRINGS = [
    *("x" * index + "y" + "x" * (length - index - 1) for length in range(1, 42) for index in range(length)),
    *(letter * length for letter in "\0é" for length in range(20)),
    None,
]
COLUMN_FACTORIES = {
    "Polars": lambda values: pl.Series(values, dtype=pl.String),
    "int32 offsets": lambda values: pa.chunked_array([values], pa.string()),
    "int64 offsets": lambda values: pa.chunked_array([values], pa.large_string()),
    "views": lambda values: pa.chunked_array([values], pa.string_view()),
}


@pytest.fixture(autouse=True)
def force_kernel_path(monkeypatch):
    monkeypatch.setattr(string_interning, "_MIN_KERNEL_ROWS", 1)
    monkeypatch.setattr(code_lookup, "_MIN_KERNEL_ROWS", 1)


def sample_strings(n_rows, seed=0):
    return [STRINGS[index] for index in np.random.default_rng(seed).integers(len(STRINGS), size=n_rows)]


@pytest.mark.parametrize("layout", COLUMN_FACTORIES)
def test_sliced_chunks_round_trip_with_unique_categories(layout):
    value_lists = [sample_strings(4000), [None] * 20, [""] * 9, ["a"] * 3, [*sample_strings(50, 1), "y", "", "xy", "y"]]
    chunks = [COLUMN_FACTORIES[layout](values)[3:] for values in value_lists]
    column = pl.concat(chunks, rechunk=False) if layout == "Polars" else pa.chunked_array(chunks)
    categories, codes = intern_strings(column)
    assert [categories[code] for code in codes] == [value for values in value_lists for value in values[3:]]
    assert len(set(categories)) == len(categories) == len(set(codes))


@pytest.mark.parametrize("layout", COLUMN_FACTORIES)
@pytest.mark.parametrize("categories", [[""], STRINGS[:-1:2], [*map(str, range(9000)), "\ud800", "éé", "y"]], ids=len)
def test_vocabulary_returns_category_index_per_row(layout, categories):
    categories = list(dict.fromkeys(categories))
    values = [*sample_strings(3000), *map(str, range(0, 12000, 7))]
    index_by_string = {None: -1} | {category: index for index, category in enumerate(categories)}
    codes = Vocabulary(categories).find_codes(COLUMN_FACTORIES[layout](values)[5:])
    assert codes.tolist() == [index_by_string.get(value, len(categories)) for value in values[5:]]


def test_arrow_buffers_are_released():
    allocated_before = pa.total_allocated_bytes()
    assert intern_strings(pa.chunked_array([sample_strings(500)]))
    assert intern_strings(pa.chunked_array([list(map(str, range(5000)))])) is None
    assert intern_strings(pa.chunked_array([range(50)])) is None
    assert pa.total_allocated_bytes() == allocated_before


def test_objects_are_interned_by_identity():
    array = np.array(sample_strings(6000), object)[::-2]
    objects, codes = intern_objects(array)
    assert all(objects[code] is value for code, value in zip(codes, array, strict=True))
    assert len(objects) == len(set(map(id, array)))


@pytest.mark.parametrize(
    "values", [sample_strings(3000), [f"n{index % 5000}" for index in range(6000)], ["".join("ab")] * 600]
)
@pytest.mark.parametrize(("min_kernel_rows", "max_distinct_objects"), [(1, 0), (1, 1000), (10**4, 0)])
def test_string_encoding_is_independent_of_library_and_cardinality(
    values, min_kernel_rows, max_distinct_objects, monkeypatch
):
    if pd.__version__.startswith("2."):  # in pandas 2, `factorize` truncates a string at a NUL
        values = [value and value.replace("\0", "0") for value in values]
    monkeypatch.setattr(string_interning, "_MIN_KERNEL_ROWS", min_kernel_rows)
    monkeypatch.setattr(string_columns, "_MAX_DISTINCT_OBJECTS", max_distinct_objects)
    schema = Schema.infer_and_encode(pd.DataFrame({"x": values[:400]}))[0]
    expected = [schema.encode_row({"x": value})[0] for value in values]
    copies = [value and value.encode().decode() for value in values]
    frames = [pd.DataFrame({"x": copies}, dtype=dtype) for dtype in (object, "str", "string[python]", "category")]
    frames += [frames[0].astype("category"), frames[0].astype(pd.ArrowDtype(pa.string())), frames[0].to_numpy()]
    polars_dtypes = pl.String, pl.Categorical, pl.Enum(["unused", *set(values) - {None}])
    for frame in (
        *frames,
        *(pl.DataFrame({"x": values}, {"x": dtype}) for dtype in polars_dtypes),
        pa.table({"x": values}),
    ):
        assert_array_equal(schema.encode(frame).get_column(0), expected)


def test_out_of_range_code_is_rejected():
    column = pd.Categorical.from_codes([0, 1, 5], ["a", "b"], validate=False)
    with pytest.raises(ValueError, match="codes must be from -1 to 1; got codes from 0 to 5"):
        Schema.infer_and_encode(pd.DataFrame({"x": column}))
    with pytest.raises(ValueError, match="codes must be from -1 to 1; got codes from 0 to 5"):
        Schema.infer_and_encode([["a"]])[0].encode(pd.DataFrame({"x": column}))


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pa.table, pd.DataFrame, partial(pd.DataFrame, dtype=object)])
def test_long_numeric_column_is_rejected_for_string_categories(make_frame, monkeypatch):
    monkeypatch.setattr(string_columns, "_MAX_DISTINCT_OBJECTS", 0)
    with pytest.raises(ValueError, match="holds numbers, but held text"):
        Schema.infer_and_encode([["1"]])[0].encode(make_frame({"x": [1] * 600}))
