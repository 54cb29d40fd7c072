"""Test schema inference, encoding and serialization for every supported input type."""

import datetime as dt
import json
import multiprocessing
import pickle
import subprocess
import sys
from decimal import Decimal

import narwhals
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from boscage.data.schema import Schema
from boscage.data.table import SparseTable

NAN = np.nan
SECONDS_PER_DAY = 86_400
TIMESTAMP = dt.datetime(2024, 2, 29, 12, 30, 15, 123000)
BEFORE_EPOCH = dt.datetime(1969, 12, 31, 23, 59, 58, 500000)

# name: (values, kind, encoded values)
COLUMNS = {
    "float": ([1.5, None, -np.inf], "number", [1.5, NAN, -np.inf]),
    "int": ([2**24 + 1, None, -3], "number", [2**24 + 1, NAN, -3]),
    "decimal": ([Decimal("0.35"), None, Decimal("-1.15")], "number", [0.35, NAN, -1.15]),
    "bool": ([True, False, True], "boolean", [1, 0, 1]),
    "nullable bool": ([True, None, False], "boolean", [1, NAN, 0]),
    "text": (["größe", None, "Zoo"], "category", [1, NAN, 0]),
    "digits": (["9", "10", "09"], "category", [2, 1, 0]),
    "date": (
        [dt.date(1970, 1, 3), None, dt.date(1969, 12, 31)],
        "datetime",
        [2 * SECONDS_PER_DAY, NAN, -SECONDS_PER_DAY],
    ),
    "datetime": ([TIMESTAMP, None, BEFORE_EPOCH], "datetime", [1709209815.123, NAN, -1.5]),
    "duration": ([dt.timedelta(days=1), None, dt.timedelta(seconds=-0.25)], "duration", [SECONDS_PER_DAY, NAN, -0.25]),
    "time": ([dt.time(1, 0, 1), None, dt.time(0, 0, 0, 500000)], "duration", [3601, NAN, 0.5]),
    "all missing": ([None, None, None], "empty", [NAN, NAN, NAN]),
}
FRAME_FACTORIES = {
    "polars": pl.DataFrame,
    "narwhals": lambda columns: narwhals.from_native(pl.DataFrame(columns)),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow chunks": lambda columns: pa.concat_tables([pa.table(columns)[:2], pa.table(columns)[2:]]),
    "arrow views": lambda columns: pl.DataFrame(columns).to_arrow(compat_level=pl.CompatLevel.newest()),
    "pandas": pd.DataFrame,
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas nullable": np.errstate(invalid="ignore")(lambda columns: pd.DataFrame(columns).convert_dtypes()),
    "pandas arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
}
CATEGORICAL_FACTORIES = {
    "pandas": lambda values, categories: pd.DataFrame({"c": pd.Categorical(values, categories=categories)}),
    "enum": lambda values, categories: pl.DataFrame({"c": pl.Series(values, dtype=pl.Enum(categories))}),
    "categorical": lambda values, categories: pl.DataFrame({"c": categories + values}).cast(pl.Categorical)[
        len(categories) :
    ],
    "dictionary": lambda values, categories: pa.table(
        pd.DataFrame({"c": pd.Categorical(values, categories=categories)})
    ),
    "dictionaries": lambda values, categories: pa.table(
        {
            "c": pa.chunked_array(
                [pa.array(chunk, pa.string()).dictionary_encode() for chunk in (values[:1], values[1:])]
            )
        }
    ),
}
parametrize_libraries = pytest.mark.parametrize("make_frame", FRAME_FACTORIES.values(), ids=FRAME_FACTORIES)
parametrize_repeats = pytest.mark.parametrize("repeats", [1, 300])


def get_values(table):
    """Return the values of a dense `table` as a (columns, rows) array."""
    return table.gather_values(None, slice(None))


@parametrize_libraries
@parametrize_repeats
def test_schema_and_values_are_independent_of_library(make_frame, repeats):
    frame = make_frame({name: values * repeats for name, (values, _, _) in COLUMNS.items()})
    expected = [encoded * repeats for _, _, encoded in COLUMNS.values()]
    schema, table = Schema.infer_and_encode(frame)
    assert [(column.name, column.kind) for column in schema.columns] == [
        (name, kind) for name, (_, kind, _) in COLUMNS.items()
    ]
    assert_array_equal(get_values(table), expected)

    reversed_schema, _ = Schema.infer_and_encode(pl.DataFrame({name: COLUMNS[name][0] for name in reversed(COLUMNS)}))
    assert_array_equal(get_values(reversed_schema.encode(frame)), expected[::-1])


@parametrize_libraries
@pytest.mark.parametrize("rows", [slice(0, 1), slice(1, 2), slice(0, 0)], ids=["one row", "all missing", "no rows"])
def test_row_encoding_is_independent_of_other_rows(make_frame, rows):
    schema, table = Schema.infer_and_encode(make_frame({name: values for name, (values, _, _) in COLUMNS.items()}))
    subset = make_frame({name: values[rows] for name, (values, _, _) in COLUMNS.items()})
    assert_array_equal(get_values(schema.encode(subset)), get_values(table)[:, rows])


@pytest.mark.parametrize("container", [list, lambda rows: np.array(rows, dtype=object)])
def test_object_rows_are_typed_per_column(container):
    rows = container([list(row) for row in zip(*(values for values, _, _ in COLUMNS.values()), strict=True)])
    schema, table = Schema.infer_and_encode(rows)
    assert schema.names is None
    assert_array_equal(get_values(table), [encoded for _, _, encoded in COLUMNS.values()])


@pytest.mark.parametrize("dtype", ["U", "S", "T"])
def test_string_array_yields_numeric_and_categorical_columns(dtype):
    schema, table = Schema.infer_and_encode(np.array([["1.5", "x"], ["10", "007"]], dtype=dtype))
    assert_array_equal(get_values(table), [[1.5, 10], [1, 0]])
    assert_array_equal(get_values(schema.encode(np.array([["2", "007"]], dtype=dtype))), [[2], [0]])


def test_masked_values_are_missing_and_structured_arrays_have_names():
    masked = np.ma.masked_equal([[1, 7], [-9, 5], [3, -9]], -9)
    assert_array_equal(get_values(Schema.infer_and_encode(masked, [1])[1]), [[1, NAN, 3], [1, 0, NAN]])
    schema, table = Schema.infer_and_encode(np.array([(1.5, "b"), (2.5, "a")], dtype=[("x", "f8"), ("c", "U1")]))
    assert schema.names == ("x", "c")
    assert_array_equal(get_values(table), [[1.5, 2.5], [1, 0]])


def test_every_missing_sentinel_encodes_to_nan():
    frame = pd.DataFrame({"c": ["a", None, NAN, pd.NA, pd.NaT, np.float32("nan"), ""]}, dtype=object)
    assert_array_equal(get_values(Schema.infer_and_encode(frame)[1]), [[1, NAN, NAN, NAN, NAN, NAN, 0]])


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("time_zone", [None, "UTC", "Asia/Kolkata"])
def test_timestamp_encoding_is_independent_of_unit_time_zone_and_library(unit, time_zone):
    milliseconds = np.random.default_rng(0).integers(-(10**12), 2 * 10**12, size=200)
    expected = [[total // 1000 + total % 1000 / 1000 for total in milliseconds.tolist()]]
    table = pa.table({"t": pa.array(milliseconds, pa.timestamp("ms", time_zone)).cast(pa.timestamp(unit, time_zone))})
    objects = [[timestamp] for timestamp in pl.from_arrow(table)["t"].to_list()]
    for frame in table, table.to_pandas(), table.to_pandas().astype(object), pl.from_arrow(table), objects:
        assert_array_equal(get_values(Schema.infer_and_encode(frame)[1]), expected)


@parametrize_repeats
@pytest.mark.parametrize("make_frame", CATEGORICAL_FACTORIES.values(), ids=CATEGORICAL_FACTORIES)
def test_codes_ignore_declared_order_and_unused_categories(make_frame, repeats):
    unused = [f"unused {index}" for index in range(100)]
    schema, table = Schema.infer_and_encode(make_frame(["m", "z", None, "a"] * repeats, ["z", *unused, "m", "a"]))
    assert schema.columns[0].categories == ("a", "m", "z")
    assert_array_equal(get_values(table), [[1, 2, NAN, 0] * repeats])
    new_frame = make_frame(["z", "new", None, "m"] * repeats, ["m", "new", "z"])
    assert_array_equal(get_values(schema.encode(new_frame)), [[2, 3, NAN, 1] * repeats])
    assert_array_equal(get_values(schema.encode(make_frame([None] * 2 * repeats, ["m"]))), [[NAN] * 2 * repeats])


@parametrize_libraries
def test_high_cardinality_codes_are_sorted_ranks(make_frame):
    strings = [f"id{number}" for number in np.random.default_rng(0).integers(0, 3000, size=4000)]
    _, table = Schema.infer_and_encode(make_frame({"c": strings}))
    assert_array_equal(get_values(table)[0], np.unique(strings, return_inverse=True)[1])


@parametrize_libraries
@parametrize_repeats
@pytest.mark.parametrize("categorical_features", [["zip"], [1], [False, True], np.array([False, True])], ids=str)
def test_categorical_features_makes_numeric_columns_categorical(make_frame, categorical_features, repeats):
    schema, table = Schema.infer_and_encode(
        make_frame({"x": [1, 2, 3] * repeats, "zip": [10, None, 9] * repeats}), categorical_features
    )
    assert schema.categorical_mask.tolist() == [False, True]
    assert_array_equal(get_values(table), [[1, 2, 3] * repeats, [1, NAN, 0] * repeats])
    assert_array_equal(get_values(schema.encode(np.array([[0, 10.0], [0, 9.5], [0, NAN]])))[1], [1, 2, NAN])


@pytest.mark.parametrize("library", ["polars", "arrow", "pandas objects", "pandas arrow"])
def test_large_integer_categories_remain_distinct(library):
    schema, table = Schema.infer_and_encode(FRAME_FACTORIES[library]({"id": [2**60 + 1, None, 2**60]}), ["id"])
    assert schema.columns[0].categories == (2**60, 2**60 + 1)
    assert_array_equal(get_values(table), [[1, NAN, 0]])


def test_pandas_extension_dtypes_are_encoded():
    frame = pd.DataFrame(
        {
            "band": pd.cut([7, 1], [0, 5, 10]),
            "month": pd.period_range("1970-01", periods=2, freq="M"),
            "sparse": pd.arrays.SparseArray([0, 4]),
            "size": pd.Categorical([40, 8]),
            "rooms": pd.Categorical([2, "3+"]),
        }
    )
    schema, table = Schema.infer_and_encode(frame)
    assert_array_equal(get_values(table), [[1, 0], [0, 31 * SECONDS_PER_DAY], [0, 4], [1, 0], [0, 1]])
    assert_array_equal(get_values(schema.encode(frame[:1])), get_values(table)[:, :1])
    assert_array_equal(get_values(schema.encode(frame.astype({"size": float}))), get_values(table))


@pytest.mark.parametrize("repeats", [2, 600])
def test_polars_int128_is_encoded_and_nested_types_are_rejected(repeats):
    frame = pl.DataFrame({"n": pl.Series([2**100, None] * repeats, dtype=pl.Int128)})
    assert_array_equal(get_values(Schema.infer_and_encode(frame)[1]), [[2.0**100, NAN] * repeats])
    for nested in pl.Series([{"a": 1}] * repeats), pl.Series([[1, 2]] * repeats, dtype=pl.Array(pl.Int8, 2)):
        with pytest.raises(TypeError, match="Column 'n' holds values of type"):
            Schema.infer_and_encode(pl.DataFrame({"n": nested}))


@pytest.mark.parametrize("repeats", [1, 600])
def test_numeric_pandas_frame_is_matched_by_name_at_any_length(repeats):
    frame = pd.DataFrame({"a": [2**24 + 1] * repeats, "b": np.float32(0.5)})
    schema, table = Schema.infer_and_encode(frame)
    for equivalent_frame in frame, frame[["b", "a"]]:
        assert_array_equal(get_values(schema.encode(equivalent_frame)), get_values(table))
    with pytest.raises(TypeError, match="Column 'b' holds dates"):
        schema.encode(frame.assign(b=TIMESTAMP))


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("n_rows", [1, 3, 200])
@pytest.mark.parametrize("extra_value", [np.float32(0.1), np.int64(2**24 + 1), np.True_, np.uint8(200), None])
def test_wide_frame_fast_path_preserves_values(library, n_rows, extra_value):
    matrix = np.random.default_rng(0).normal(size=(n_rows, 70)).astype(np.float32)
    columns = {f"x{index}": column for index, column in enumerate(matrix.T)}
    schema, _ = Schema.infer_and_encode(pl.DataFrame(columns | {"extra": np.ones(n_rows)}))
    extra_column = [None] * n_rows if extra_value is None else np.full(n_rows, extra_value)
    frame = FRAME_FACTORIES[library](columns | {"extra": extra_column})
    expected = np.column_stack([matrix, np.full(n_rows, NAN if extra_value is None else float(extra_value))])
    for equivalent_frame in frame, frame[list(frame.columns)[::-1]]:
        assert_array_equal(get_values(schema.encode(equivalent_frame)).T, expected)
        if n_rows == 1:
            assert np.array_equal(np.ravel(schema.encode_row(equivalent_frame)), expected[0], equal_nan=True)


def test_pandas_frame_is_read_without_iter_column_arrays(monkeypatch):
    frame = pd.DataFrame({name: values for name, (values, _, _) in COLUMNS.items()})
    monkeypatch.delattr(pd.DataFrame, "_iter_column_arrays")
    assert_array_equal(get_values(Schema.infer_and_encode(frame)[1]), [encoded for _, _, encoded in COLUMNS.values()])


def test_numeric_input_is_not_copied():
    matrix = np.arange(12.0).reshape(4, 3)
    matrix.flags.writeable = False
    column = matrix[:, 0].copy()
    assert np.shares_memory(Schema.infer_and_encode(matrix)[1].get_column(0), matrix)
    for frame in pd.DataFrame({"x": column}, copy=False), pl.DataFrame({"x": column}), pa.table({"x": column}):
        assert np.shares_memory(Schema.infer_and_encode(frame)[1].get_column(0), column)


def test_sparse_input_remains_sparse_and_matches_dense():
    dense = np.array([[0, NAN], [2, 0]])
    schema, table = Schema.infer_and_encode(scipy.sparse.csc_matrix(dense))
    assert isinstance(table, SparseTable)
    assert_array_equal(table.matrix.toarray(), get_values(schema.encode(dense)).T)


def test_column_that_was_empty_at_fit_accepts_any_type():
    schema, _ = Schema.infer_and_encode(pd.DataFrame({"note": [NAN, NAN], "x": [1, 2]}))
    assert_array_equal(get_values(schema.encode(pl.DataFrame({"note": ["late"], "x": [5]}))), [[NAN], [5]])


def test_columns_match_by_position_unless_schema_and_input_have_names():
    named, _ = Schema.infer_and_encode(pd.DataFrame({"b": [1], 7: [2]}))
    unnamed, _ = Schema.infer_and_encode(pd.DataFrame([[1, 2]]))
    assert (named.names, unnamed.names) == (("b", "7"), None)
    assert_array_equal(get_values(named.encode(pd.DataFrame({7: [5], "b": [6]}))), [[6], [5]])
    assert_array_equal(get_values(named.encode([[5, 6]])), [[5], [6]])
    assert_array_equal(get_values(unnamed.encode(pl.DataFrame({"z": [5], "a": [6]}))), [[5], [6]])
    assert [named.get_column_index("7"), unnamed.get_column_index(np.int64(1))] == [1, 1]


TRAINING_COLUMNS = {"age": [30], "city": ["Oslo"], "seen": [TIMESTAMP], "zip": [150]}


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pl.DataFrame(TRAINING_COLUMNS).drop("city"), "now missing:\n- city\n"),
        (pl.DataFrame(TRAINING_COLUMNS).rename({"age": "Age"}), "unseen at fit time:\n- Age\n.*missing:\n- age\n"),
        (pl.DataFrame(TRAINING_COLUMNS | {"id": [1]}), "unseen at fit time:\n- id\nAdd, rename or drop"),
        (pd.DataFrame(TRAINING_COLUMNS)[[*TRAINING_COLUMNS, "age"]], "2 columns named 'age'"),
        (pl.DataFrame(TRAINING_COLUMNS | {"age": ["old"]}), "Column 'age' holds text such as 'old'"),
        (pl.DataFrame(TRAINING_COLUMNS | {"age": [TIMESTAMP]}), "Column 'age' holds dates, but held numbers"),
        (pl.DataFrame(TRAINING_COLUMNS | {"city": [1]}), "Column 'city' holds numbers, but held text"),
        (pl.DataFrame(TRAINING_COLUMNS | {"city": [TIMESTAMP]}), "Column 'city' holds dates, but held text"),
        (pl.DataFrame(TRAINING_COLUMNS | {"seen": [1]}), "Column 'seen' holds numbers, but held dates"),
        (
            pl.DataFrame(TRAINING_COLUMNS | {"zip": ["150"]}),
            "Column 'zip' holds values such as '150', but held numbers",
        ),
        (np.ones((1, 3)), "X has 3 features, but Model is expecting 4 features as input"),
        (scipy.sparse.eye_array(4), "X is sparse"),
    ],
)
def test_schema_mismatch_raises_descriptive_error(X, message):
    schema, _ = Schema.infer_and_encode(pl.DataFrame(TRAINING_COLUMNS), ["zip"])
    with pytest.raises(ValueError, match=message):
        schema.encode(X, "Model")


@pytest.mark.parametrize(
    ("X", "categorical_features", "message"),
    [
        (np.ones(3), None, r"Reshape your data: pass X.reshape\(1, -1\) for one row of 3 columns"),
        ([1.5, "a"], None, r"pass \[X\] for one row"),
        (pd.Series({"a": 1}), None, "to_dict"),
        (pl.Series([1]), None, "numpy.asarray"),
        ([{"a": 1}], None, "list of dicts"),
        (np.ones((2, 2, 2)), None, "shape"),
        ("claims.csv", None, "got str"),
        (np.ones((0, 3)), None, "0 sample"),
        (pl.DataFrame(), None, "0 feature"),
        ([[1, 2], [3]], None, "differ in length"),
        (np.ones((2, 2), complex), None, "Complex"),
        (scipy.sparse.eye_array(2, dtype=complex), None, "Complex"),
        (pl.LazyFrame({"x": [1]}), None, "Collect"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), None, "2 columns named 'a'"),
        (pd.DataFrame({"kg": [1.5, "?"]}), None, "Column 'kg' mixes values such as '\\?' and 1.5"),
        (pd.DataFrame({"tags": [["a"]]}), None, "Column 'tags' holds values of type list"),
        (pl.DataFrame({"tags": [["a"]]}), None, "Column 'tags' holds values of type"),
        (pa.table({"tags": [{"a": 1}]}), None, "Column 'tags' holds values of type struct"),
        (scipy.sparse.eye_array(2), [0], "sparse matrix cannot have categorical_features"),
        (pl.DataFrame(TRAINING_COLUMNS), ["seen"], "Column 'seen' holds dates"),
        (pl.DataFrame(TRAINING_COLUMNS), ["Zip"], "no column named 'Zip'"),
        (pl.DataFrame(TRAINING_COLUMNS), "zip", "must be a list"),
        (pl.DataFrame(TRAINING_COLUMNS), [True], "1 entries for 4 columns"),
        (np.ones((2, 2)), ["a"], "no column names"),
        (np.ones((2, 2)), [2], "from 0 to 1"),
    ],
)
def test_invalid_training_input_raises_descriptive_error(X, categorical_features, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Schema.infer_and_encode(X, categorical_features)


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda schema: pickle.loads(pickle.dumps(schema)),
        lambda schema: Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False))),
    ],
)
def test_serialization_round_trip_preserves_encoding(round_trip):
    columns = {name: values for name, (values, _, _) in COLUMNS.items()}
    frame = pl.DataFrame(columns | {name: [-(2**60) - 1, 0, 3] for name in ["w[kg]", "a,b", 'x:"y"', "a b", ""]})
    schema, table = Schema.infer_and_encode(frame, ["float", "a,b", "nullable bool"])
    assert round_trip(schema) == schema
    assert_array_equal(get_values(round_trip(schema).encode(frame)), get_values(table))


@pytest.mark.parametrize(
    "columns",
    [
        None,
        [],
        "ab",
        [7],
        [{"name": "a"}],
        [{"name": 1, "kind": "number"}],
        [{"name": "a", "kind": ["number"]}],
        [{"name": "a", "kind": "number", "text": ["x"]}],
        [{"name": "a", "kind": "category"}],
        [{"name": "a", "kind": "category", "text": []}],
        [{"name": "a", "kind": "category", "text": ["x", 1]}],
        [{"name": "a", "kind": "category", "text": ["y", "x"]}],
        [{"name": "a", "kind": "category", "numbers": ["1", "1.0"]}],
        [{"name": "a", "kind": "category", "numbers": ["nan"]}],
        [{"name": "a", "kind": "category", "numbers": ["one"]}],
        [{"name": "a", "kind": "number"}, {"name": "a", "kind": "number"}],
        [{"name": "a", "kind": "number"}, {"name": None, "kind": "number"}],
        [{"unnamed": "..", "kind": "number"}, {"name": "a", "kind": "number"}],
        *([{"names": names, "kind": "number"}] for names in ([], ["a", "a"], ["a", None], "ab")),
        *([{"unnamed": dots, "kind": "number"}] for dots in ("", 10**12)),
        [{"names": ["a", "b"], "kind": "category"}],
    ],
)
def test_malformed_schema_json_is_rejected(columns):
    with pytest.raises(ValueError, match="schema"):
        Schema.from_json({"columns": columns})


def test_array_input_imports_no_frame_library():
    script = (
        "import sys; from boscage.data import schema, targets;"
        "schema.Schema.infer_and_encode([[1, 'a']]); targets.encode_labels(['a'], 1);"
        "assert not {'pandas', 'pyarrow', 'polars'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_polars_frame_is_encoded_in_forked_process():
    frame = pl.DataFrame({name: values * 40_000 for name, (values, _, _) in COLUMNS.items()})
    frame = frame.with_columns(categorical=pl.col("text").cast(pl.Categorical))
    frame = pl.concat([frame, frame], rechunk=False)
    expected = get_values(Schema.infer_and_encode(frame, ["int"])[1])
    wide_frame = pl.DataFrame(np.arange(700.0).reshape(10, 70))

    def check_encoding():
        schema, table = Schema.infer_and_encode(frame, ["int"])
        assert_array_equal([get_values(table), get_values(schema.encode(frame))], [expected, expected])
        assert_array_equal(
            get_values(Schema.infer_and_encode(wide_frame)[0].encode(wide_frame)).T.ravel(), np.arange(700)
        )

    check_encoding()
    child = multiprocessing.get_context("fork").Process(target=check_encoding)
    child.start()
    child.join(timeout=20)
    child.kill()
    assert child.exitcode == 0


def test_dict_of_columns_is_rejected():
    schema, _ = Schema.infer_and_encode(pl.DataFrame(TRAINING_COLUMNS))
    with pytest.raises(ValueError, match="dict of columns"):
        schema.encode(TRAINING_COLUMNS)
