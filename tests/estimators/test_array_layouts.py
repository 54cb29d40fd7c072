"""Test that no input array makes a kernel access memory out of bounds.

Every input must give the same result as a contiguous array, or raise `ValueError`. `run.py bounds` runs this module
with bounds checking enabled. Guard pages detect the out-of-bounds reads that bounds checking cannot.
"""

from contextlib import suppress
from functools import partial
from inspect import signature

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyRegressor
from support.estimator_registry import (
    clone_with_parameters,
    fit_clone,
    make_target,
    parametrize_estimators,
    predict_scores,
)
from support.guard_pages import copy_with_guard_pages
from support.training_data import make_boosting_regressor, make_numeric_data

import boscage

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

# Small integers, which every dtype represents exactly. The row count is not a multiple of any SIMD width.
X, Y = make_numeric_data(203, 5)
X = np.clip(np.round(4 * X) + 2, 0, 20)
X_LARGE = np.tile(X, (6, 1))  # enough rows to select each inference engine that supports the model
LARGE_ROW_COUNT = 20_011  # enough rows for kernels to read strings and category codes
SPARSE_ARRAY_NAMES = "indices", "indptr", "data"
TRAINED_BY_SOURCE = "The source library reads the training data."

# Exclude the variants that run the same input kernels on the same table as those with the squared error.
parametrize_distinct_readers = partial(
    parametrize_estimators,
    **dict.fromkeys(
        ["absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie", "early_stopping"],
        "It reads its input with the same kernels as the squared-error estimator.",
    ),
)


def make_unaligned(array):
    buffer = copy_with_guard_pages(np.frombuffer(array.tobytes() + b"\0", np.uint8))
    return buffer[:-1].view(array.dtype).reshape(array.shape)


def make_read_only(array):
    copy = copy_with_guard_pages(array)
    copy.flags.writeable = False
    return copy


def make_record_field(array):
    """Return `array` as a field of packed records, so that its strides are not multiples of its item size."""
    records = np.zeros(array.shape, [("padding", "u1"), ("value", array.dtype)])
    records["value"] = array
    return copy_with_guard_pages(records)["value"]


def make_unsorted_duplicates(X):
    """Return a CSR matrix that stores each value as two duplicate halves, in descending column order."""
    n_rows, n_columns = X.shape
    data = np.tile(X[:, ::-1] / 2, 2).ravel()
    indices = np.tile(np.arange(n_columns)[::-1], 2 * n_rows)
    indptr = 2 * n_columns * np.arange(n_rows + 1)
    return scipy.sparse.csr_array((data, indices, indptr), X.shape)


def make_sparse(X, sparse_format="csr", **transforms):
    """Return `X` as a sparse matrix, with `transforms` applied to its `indices`, `indptr` and `data` arrays by name.

    An array without a transform gets guard pages. SciPy does not validate arrays that are assigned to a matrix.
    """
    matrix = scipy.sparse.csr_array(X).asformat(sparse_format)
    for name in SPARSE_ARRAY_NAMES:
        transform = transforms.get(name, copy_with_guard_pages)
        setattr(matrix, name, transform(getattr(matrix, name)))
    return matrix


def create_cast(dtype):
    return lambda array: copy_with_guard_pages(array.astype(dtype))


def create_replacement(index, value):
    """Return a function that copies an array with `value` at `index`."""
    return lambda array: copy_with_guard_pages(np.where(np.arange(len(array)) == index % len(array), value, array))


LAYOUT_CONVERTERS = {
    "guard page after": copy_with_guard_pages,
    "guard page before": partial(copy_with_guard_pages, align_to_end=False),
    "reversed": lambda array: np.flip(copy_with_guard_pages(np.flip(array))),
    "reversed, guard page before": lambda array: np.flip(copy_with_guard_pages(np.flip(array), align_to_end=False)),
    "Fortran": lambda array: copy_with_guard_pages(array.T).T,
    "strided": lambda array: copy_with_guard_pages(array.repeat(3, axis=0))[2::3],
    "record field": make_record_field,
    "unaligned": make_unaligned,
    "read-only": make_read_only,
    "masked": lambda array: np.ma.array(copy_with_guard_pages(array), mask=False),
    "byte-swapped": lambda array: copy_with_guard_pages(array.astype(array.dtype.newbyteorder())),
}
DTYPES = "u1", "i1", ">i2", "i4", "i8", "u8", "f2", "f4", "longdouble"
TABLE_CONVERTERS = {
    **LAYOUT_CONVERTERS,
    **{str(np.dtype(dtype)): create_cast(dtype) for dtype in DTYPES},
    **{name: lambda X, name=name: scipy.sparse.csr_matrix(X).asformat(name) for name in ("csc", "coo", "bsr", "lil")},
    "np.matrix": np.matrix,
    "objects": lambda X: X.astype(object),
    "csr": make_sparse,
    "unsorted duplicates": make_unsorted_duplicates,
    "64-bit indices": partial(make_sparse, indices=create_cast("i8"), indptr=create_cast("i8")),
    "mixed indices": partial(make_sparse, indices=create_cast("i2"), indptr=create_cast(">i8"), data=create_cast("f4")),
    "reversed sparse arrays": partial(make_sparse, **dict.fromkeys(SPARSE_ARRAY_NAMES, LAYOUT_CONVERTERS["reversed"])),
    "unused trailing entries": partial(
        make_sparse, indices=lambda indices: np.r_[indices, 10**9], data=lambda data: np.r_[data, 1]
    ),
}
# Keyword arguments with which `make_sparse` returns an invalid matrix.
SPARSE_CORRUPTIONS = [
    *({"indices": create_replacement(index, value)} for index in (0, -1) for value in (-1, 2**31 - 1, -(2**31))),
    {"indices": lambda indices: create_replacement(-1, 2**32)(indices.astype("i8"))},
    {"indices": lambda indices: create_replacement(-1, indices.max() + 1)(indices)},
    *({"indptr": create_replacement(index, value)} for index in (0, 7, -1) for value in (-1, 10**9)),
    {"indptr": create_replacement(-1, 0)},
    *({name: lambda array: copy_with_guard_pages(array[:-1])} for name in SPARSE_ARRAY_NAMES),
    *({name: lambda array: array[None]} for name in SPARSE_ARRAY_NAMES),
]


def iterate_corrupt_matrices(sparse_formats=("csr", "csc")):
    for corruption in SPARSE_CORRUPTIONS:
        for sparse_format in sparse_formats:
            yield make_sparse(X + 1, sparse_format, **corruption)


def collect_outputs(model, convert_table):
    """Return the flattened predictions for three batch sizes, followed by SHAP values if `model` supports them."""
    outputs = [predict_scores(model, convert_table(rows)) for rows in (X[:1], X[:2], X_LARGE)]
    if hasattr(model, "expected_value_"):
        outputs.append(model.shap_values(convert_table(X[:11])))
    return np.concatenate(outputs, axis=None)


@parametrize_distinct_readers(xgboost="It treats an absent sparse entry as missing.")
def test_predictions_are_independent_of_table_format(model):
    model = fit_clone(model, X, Y)
    expected = collect_outputs(model, np.array)
    for name, convert_table in TABLE_CONVERTERS.items():
        assert_allclose(collect_outputs(model, convert_table), expected, rtol=1e-9, err_msg=name)


@parametrize_distinct_readers(
    converted=TRAINED_BY_SOURCE, auto="Its members are tested here, and it reads its input as stacking does."
)
def test_fit_is_independent_of_table_format(model):
    model = clone_with_parameters(model, n_estimators=2)
    expected = predict_scores(fit_clone(model, X, Y), X)
    for name, convert_table in TABLE_CONVERTERS.items():
        assert_array_equal(predict_scores(fit_clone(model, convert_table(X), Y), X), expected, err_msg=name)


@parametrize_distinct_readers(converted=TRAINED_BY_SOURCE)
def test_fit_is_independent_of_target_and_weight_layout(model):
    model = clone_with_parameters(model, n_estimators=2)
    y = make_target(model, Y)
    weights = 1.0 + X[:, 4]
    expected = predict_scores(clone_with_parameters(model).fit(X, y, weights), X)
    for name in "reversed", "record field", "read-only", "byte-swapped", "masked":
        convert_layout = LAYOUT_CONVERTERS[name]
        fitted_model = clone_with_parameters(model).fit(X, convert_layout(y), convert_layout(weights))
        assert_array_equal(predict_scores(fitted_model, X), expected)


@parametrize_distinct_readers()
def test_predict_accepts_broadcast_and_empty_tables(model):
    model = fit_clone(model, X, Y)
    for values in X[0], X[:, :1], X[0, 0]:
        X_broadcast = np.broadcast_to(copy_with_guard_pages(np.asarray(values)), X.shape)
        assert_allclose(predict_scores(model, X_broadcast), predict_scores(model, X_broadcast.copy()), rtol=1e-9)
    for X_empty in copy_with_guard_pages(X[:0]), scipy.sparse.csr_array((0, 5)):
        assert predict_scores(model, X_empty).shape == predict_scores(model, X)[:0].shape


@parametrize_estimators(converted=TRAINED_BY_SOURCE)
@pytest.mark.filterwarnings("ignore:The first member is no better than chance")
def test_fit_on_degenerate_table_succeeds_or_raises_value_error(model):
    tables = X[:0], X[:1], X[:2], X[:3, :1], X[:9, :0], np.full((40, 2), np.nan), scipy.sparse.csr_array((40, 2))
    for table in tables:
        try:
            fitted_model = fit_clone(model, table, np.arange(table.shape[0]) % 2 > 0)
        except ValueError:
            assert table.shape[0] < 40
        else:
            assert not np.isnan(predict_scores(fitted_model, table)).any()


@parametrize_distinct_readers(converted=TRAINED_BY_SOURCE)
def test_fit_rejects_corrupt_sparse_matrix(model):
    for matrix in iterate_corrupt_matrices(["csr"]):
        with pytest.raises(ValueError, match="damaged"):
            fit_clone(model, matrix, Y)


def test_corrupt_sparse_matrix_is_rejected_before_slicing_for_third_party_members():
    model = boscage.BaggingRegressor(DummyRegressor(), 2, max_features=3).fit(make_sparse(X), Y)
    for matrix in iterate_corrupt_matrices():
        for method in model.predict, partial(clone_with_parameters(model).fit, y=Y):
            with pytest.raises(ValueError, match="damaged"):
                method(matrix)


@parametrize_distinct_readers()
def test_predict_rejects_corrupt_sparse_matrix(model):
    model = fit_clone(model, X, Y)
    methods = [model.predict, model.shap_values] if hasattr(model, "expected_value_") else [model.predict]
    coo_matrix = scipy.sparse.coo_array(X)
    coo_matrix.row[-1] = len(X)
    for matrix in coo_matrix, *iterate_corrupt_matrices():
        for method in methods:
            with pytest.raises(ValueError, match="damaged"):
                method(matrix)


@parametrize_estimators(converted=TRAINED_BY_SOURCE)
def test_fit_rejects_arguments_with_mismatched_length(model):
    y = make_target(model, Y)
    for length in 0, 1, len(X) - 1, len(X) + 1:
        resized = np.resize(y, length)
        invalid_arguments = [
            {"y": resized},
            {"sample_weight": resized + 1},
            {"groups": np.arange(length)},
            {"times": resized},
            {"offset": resized},
            {"eval_set": (X, resized)},
            {"eval_set": (X, y, resized + 1)},
            {"eval_set": (X, y), "offset": y, "eval_offset": resized},
            {"eval_set": (X[:, 1:], y)},
        ]
        for arguments in invalid_arguments:
            if arguments.keys() <= signature(model.fit).parameters.keys():
                with pytest.raises(ValueError, match=r"samples|features|groups"):
                    clone_with_parameters(model).fit(X, **({"y": y} | arguments))


@parametrize_distinct_readers("tree", "forest", "extra", "bagging", "adaboost", "boosting")
def test_fit_rejects_parameters_that_refer_to_nonexistent_columns(model):
    invalid_values = {
        "monotonic_cst": [[1] * 4, [1] * 6, {5: 1}, {-1: 1}, [2] * 5, [[1] * 5]],
        "categorical_features": [[5], [-1], [True] * 6],
        "interaction_cst": [[[0, 5]], [[-1]]],
    }
    for name, values in invalid_values.items():
        if not any(key.endswith(name) for key in model.get_params()):
            continue
        for value in values:
            with pytest.raises(ValueError, match=f"{name}|column"):
                fit_clone(model, X, Y, **{name: value})


@parametrize_distinct_readers()
def test_predict_rejects_mismatched_column_count(model):
    model = fit_clone(model, X, Y)
    for rows in X[:1, :4], X[:, :4], np.c_[X, X], scipy.sparse.csr_array(X[:, :4]), scipy.sparse.csr_array(np.c_[X, X]):
        with pytest.raises(ValueError, match="features"):
            model.predict(rows)


@parametrize_distinct_readers("forest", "extra", "bagging", "boosting", "stacking")
def test_warm_start_accepts_new_rows_and_categories_and_rejects_new_columns(model):
    def make_frame(n_rows, n_categories):
        shops = (np.arange(n_rows) % n_categories).astype(str)
        return pd.DataFrame({"shop": shops, "size": np.resize(X[:, 0], n_rows)})

    model = fit_clone(model, make_frame(203, 3), Y, warm_start=True, n_estimators=2)
    for n_estimators, n_rows, n_categories in (3, 9, 9), (4, 1500, 700), (5, 40, 1):
        if hasattr(model, "n_estimators"):
            model.set_params(n_estimators=n_estimators)
        model.fit(make_frame(n_rows, n_categories), make_target(model, np.resize(Y, n_rows)))
        assert np.isfinite(predict_scores(model, make_frame(1500, 900))).all()
    if hasattr(model, "n_estimators"):  # stacking refits from scratch instead
        for rows, y in (X, make_target(model, Y)), (make_frame(203, 3), np.c_[Y > 0, Y > 1]):
            with pytest.raises(ValueError, match=r"features|\by\b|target|output"):
                model.set_params(n_estimators=9).fit(rows, y)


@pytest.mark.parametrize("extreme_value", [np.nan, np.inf, -np.inf, 1e308, -1, 0, 5e-324])
def test_custom_loss_with_extreme_derivatives_gives_finite_model_or_value_error(extreme_value):
    def compute_derivatives(derivative_index, y, scores):
        derivatives = [scores - y, np.ones(len(y))]  # gradients and hessians
        derivatives[derivative_index][::2] = extreme_value
        return tuple(map(LAYOUT_CONVERTERS["reversed"], derivatives))

    for derivative_index in 0, 1:
        model = make_boosting_regressor(loss=partial(compute_derivatives, derivative_index), n_estimators=3)
        with suppress(ValueError), np.errstate(all="ignore"):
            assert np.isfinite(model.fit(X, Y).predict(X)).all()


def make_guarded_strings(strings, arrow_type, n_rows=LARGE_ROW_COUNT):
    """Return an Arrow array that repeats `strings` and ends with the last one. Each buffer ends at a guard page."""
    array = pa.array([strings[row * 7 % len(strings)] for row in range(n_rows - 1)] + strings[-1:], arrow_type)
    buffers = [
        buffer and pa.py_buffer(copy_with_guard_pages(np.frombuffer(buffer, np.uint8))) for buffer in array.buffers()
    ]
    return pa.Array.from_buffers(arrow_type, n_rows, buffers)


def iterate_frames(column):
    """Yield Arrow, Polars and pandas tables that contain the Arrow array `column`."""
    table = pa.table({"x": column})
    yield table
    yield pl.from_arrow(table, rechunk=False)
    if column.type != pa.string_view():
        yield table.to_pandas(types_mapper=pd.ArrowDtype)
        yield pd.DataFrame({"x": pd.arrays.ArrowStringArray(column)})


@pytest.mark.parametrize("arrow_type", [pa.string(), pa.large_string(), pa.string_view()], ids=str)
@pytest.mark.parametrize("last_string", ["", "z", "seven 7", "eight 88", "thirteen 1313", "a string of 24 letters.."])
def test_strings_at_buffer_end_are_read_from_full_sliced_and_chunked_arrays(arrow_type, last_string):
    strings = ["a", None, "twelve 12121", "größe", "seventeen 1717171", last_string]
    model = boscage.DecisionTreeRegressor().fit(pd.DataFrame({"x": strings}), np.arange(6.0))
    array = make_guarded_strings(strings, arrow_type, LARGE_ROW_COUNT + 11)
    for column in array, array[11:], pa.chunked_array([array[-3:], array[:0], array[5:], array[-1:]]):
        expected = np.array([strings.index(string) for string in column.to_pylist()])
        for frame in iterate_frames(column):
            assert_array_equal(model.predict(frame), expected)


@pytest.mark.parametrize(
    ("arrow_type", "int32_index", "value"),
    [
        *((pa.string(), 50, value) for value in (-1, 0, 2**31 - 1)),
        # A view has four int32 fields: length, prefix, buffer index and offset.
        *((pa.string_view(), 4 * 50 + field, value) for field in (0, 2, 3) for value in (-1, 2**31 - 1)),
    ],
    ids=str,
)
def test_out_of_bounds_string_offsets_are_rejected(arrow_type, int32_index, value):
    """The column has `LARGE_ROW_COUNT` rows, because Arrow itself reads shorter ones."""
    array = make_guarded_strings(["a string of 24 letters.."], arrow_type)
    np.frombuffer(array.buffers()[1], np.int32)[int32_index] = value
    for frame in pa.table({"x": array}), pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(array)}):
        with pytest.raises(ValueError, match="damaged"):
            boscage.DecisionTreeRegressor().fit(frame, np.arange(LARGE_ROW_COUNT) % 2)


@pytest.mark.parametrize("n_rows", [2, 100, LARGE_ROW_COUNT])
@pytest.mark.parametrize("code", [-2, -128, 40, 41, 127])
def test_out_of_range_category_code_is_rejected(code, n_rows):
    categories = list(map(str, range(40)))
    codes = np.r_[np.arange(n_rows - 1) % 40, code].astype(np.int8)
    model = boscage.DecisionTreeRegressor().fit(pd.DataFrame({"x": categories}), np.arange(40))
    for frame in (
        pd.DataFrame({"x": pd.Categorical.from_codes(codes, categories, validate=False)}),
        pa.table({"x": pa.DictionaryArray.from_arrays(codes, categories, safe=False)}),
    ):
        for method in model.predict, partial(boscage.DecisionTreeRegressor().fit, y=np.arange(n_rows)):
            with pytest.raises(ValueError, match="damaged"):
                method(frame)
