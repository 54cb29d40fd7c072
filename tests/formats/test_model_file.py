"""Round trips through the model file format, and the rejection of damaged or malformed files."""

import io
import pickle
import sys
import time
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from support.model_files import Container, read_manifest_and_arrays, to_npy_bytes, write_raw_model_file
from support.random_trees import generate_random_trees

from boscage.data.schema import Schema
from boscage.formats.model_file import ModelFileError, load, save
from boscage.formats.serialization import MAX_NESTING_DEPTH, register_serializable
from boscage.trees.model import ARRAY_DTYPES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.boscage"


def save_and_load(value, path):
    save(Container(value), path)
    return load(path).content


def make_nested_list(depth):
    return [make_nested_list(depth - 1)] if depth else None


def make_manifest(encoded):
    """Return the manifest of a `Container` whose content has the JSON form `encoded`."""
    return {"version": 2, "content": {"model": ["TestContainer", {"dict": [["content", encoded]]}]}}


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 0, -(2**70), 1.0, 0.1 + 0.2, -0.0, 5e-324, np.inf, -np.inf, np.nan),
        *("", 'x:"y", größe\n\0', "\ud800", "inf"),
        *([], (), {}, [1, (2.0, [None])], {"tuple": [1]}, {1: 2.0, "1": 3, None: 4, (1, "a"): 5, 2.5: 6, False: 7}),
        *(
            np.float32(0.1),
            np.float64("nan"),
            np.uint64(2**64 - 1),
            np.True_,
            np.str_("a"),
            np.datetime64("2020-02-29"),
        ),
        {np.int64(1): np.float16(2)},
        make_nested_list(MAX_NESTING_DEPTH - 2),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_python_value_round_trips_with_its_type(value, path):
    assert repr(save_and_load(value, path)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        *(np.arange(6).astype(dtype) for dtype in ("?", "i1", "u8", ">i4", "f2", "f8", "M8[ns]", "m8[D]", "S3", "U9")),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(9)[::-2],
        np.empty((0, 3)),
        np.array(2.5),
        np.array(["größe", ""], np.dtypes.StringDType()),
        np.array([["a", True], [1, 1.0], [np.inf, None]], object),
        np.array([], object),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
@pytest.mark.parametrize("max_packed_bytes", [8, 1000])
def test_array_round_trips_with_its_dtype_and_shape(array, max_packed_bytes, path, monkeypatch):
    monkeypatch.setattr("boscage.formats.archive._MAX_PACKED_ARRAY_BYTES", max_packed_bytes)
    loaded = save_and_load(array, path)
    assert_array_equal(loaded, array, strict=True)
    assert repr(loaded.tolist()) == repr(array.tolist())
    assert loaded.flags.writeable


@pytest.mark.parametrize("sizes", [(), (1,), (2,), (5, 1, 30), (128,), (129,)])
def test_nested_trees_schemas_and_models_round_trip(sizes, path, monkeypatch):
    monkeypatch.setattr("boscage.formats.serialization._MIN_DOWNCAST_SIZE", 1)
    trees = generate_random_trees(0, sizes, n_outputs=3, leaf_size=2, has_value_rows=True)
    schema, _ = Schema.infer_and_encode(pd.DataFrame({"w[kg]": [1.0, 2.0], "größe": ["a", "b"]}))
    loaded_schema, container = save_and_load((schema, Container([trees])), path)
    assert loaded_schema.to_json() == schema.to_json()
    for name in "n_outputs", *ARRAY_DTYPES:
        assert_array_equal(getattr(container.content[0], name), getattr(trees, name), strict=True)


def test_shared_wide_schema_is_stored_once_at_one_byte_per_column(path):
    schema, _ = Schema.infer_and_encode(scipy.sparse.eye_array(3, 100_000))
    loaded = save_and_load([Container(schema) for _ in range(9)], path)
    assert loaded[0].content == schema
    assert all(container.content is loaded[0].content for container in loaded)
    assert path.stat().st_size < 102_000


@pytest.mark.parametrize(
    "packed",
    [
        *([[0, dtype, [1]]] for dtype in ("O", "U0", "V8", "i4,i4", "what", None)),
        *([[0, "u1", shape]] for shape in ([9], [10**30], [-2], [1] * 99, [0.5], "x")),
        *([], [[0, "<f8", [1]], [1, "u1", [1]]], [[0, "u1"]], 7),
    ],
    ids=lambda packed: str(packed)[:30],
)
def test_packed_array_with_invalid_dtype_or_extent_is_rejected(packed, path):
    write_raw_model_file(path, make_manifest({"array": 0}) | {"packed": packed}, packed=bytes(8))
    with pytest.raises(ModelFileError, match="not a valid model file"):
        load(path)


def test_saved_bytes_do_not_depend_on_the_clock(path, monkeypatch):
    save(Container(generate_random_trees(1)), path)
    expected = path.read_bytes()
    monkeypatch.setattr(time, "time", lambda: 2e9)
    save(load(path), path)
    assert path.read_bytes() == expected


def test_file_matches_documented_layout_and_opens_in_numpy(path):
    saved_arrays = [np.arange(3), np.arange(10**5), np.eye(2, dtype=np.float32)]
    save(Container(saved_arrays), path)
    manifest, arrays = read_manifest_and_arrays(path)
    assert manifest == make_manifest([{"array": 0}, {"array": 1}, {"array": 2}])
    for array, expected in zip(arrays, saved_arrays, strict=True):
        assert_array_equal(array, expected, strict=True)
    write_raw_model_file(path, make_manifest({"array": 0}), [to_npy_bytes([4, 5])])
    assert load(path).content.tolist() == [4, 5]


def test_every_truncation_and_altered_byte_is_rejected(path):
    save(Container(np.arange(3)), path)
    original = path.read_bytes()
    altered = [
        original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :] for offset in range(len(original))
    ]
    for content in [original + b"\n", *altered, *(original[:length] for length in range(len(original)))]:
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"model\.boscage is (damaged|not a Boscage model file)"):
            load(path)


def test_other_file_format_is_reported_as_not_a_model_file(path):
    other_zip = io.BytesIO()
    np.savez(other_zip, np.arange(3))
    for content in b"", b"a,b\n1,2\n", pickle.dumps({"a": 1}), other_zip.getvalue():
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match="not a Boscage model file"):
            load(path)


def test_newer_format_version_requests_an_upgrade(path):
    write_raw_model_file(path, {"version": 3, "anything": "else"})
    with pytest.raises(ModelFileError, match=r"format 3.*Upgrade"):
        load(path)


def test_stored_class_name_is_never_imported(path):
    write_raw_model_file(path, make_manifest({"model": ["colorsys.rgb_to_hls", None]}))
    modules_before = set(sys.modules)
    with pytest.raises(ModelFileError, match=r"colorsys.*does not define"):
        load(path)
    assert "colorsys" not in set(sys.modules) - modules_before


@pytest.mark.parametrize(
    "manifest",
    [
        *("", "[1", "[" * 100_000, [], {"version": "1"}, {"version": 0}, {"version": 1, "content": 3}),
        *({"version": 1, "content": {"model": ["TestContainer", state]}} for state in (None, [], {"dict": []})),
        *map(make_manifest, [{}, {"code": 1}, {"array": 1}, {"scalar": 0}, {"float": "x"}, {"dict": [[[], 1]]}]),
        *map(
            make_manifest,
            [
                {"objects": [[10**12], [1]]},
                {"schema": 0},
                {"schema": "x"},
                {"trees": {"dict": []}},
                make_nested_list(MAX_NESTING_DEPTH),
            ],
        ),
        make_manifest([{"array": 0}, {"array": 0}]),
    ],
    ids=lambda manifest: str(manifest)[-40:],
)
def test_malformed_manifest_with_valid_checksum_is_rejected(manifest, path):
    write_raw_model_file(path, manifest, [to_npy_bytes([1, 2])])
    with pytest.raises(ModelFileError, match="not a valid model file"):
        load(path)


def test_pickled_oversized_or_compressed_array_is_rejected_without_allocation(path):
    oversized_header = io.BytesIO()
    npy.write_array_header_1_0(oversized_header, {"descr": "<f8", "fortran_order": False, "shape": (10**8,)})
    cases = [
        (to_npy_bytes(np.array([print], object)), zipfile.ZIP_STORED),
        (oversized_header.getvalue() + bytes(8), zipfile.ZIP_STORED),
        (to_npy_bytes(np.arange(3)).replace(b"}", b"("), zipfile.ZIP_STORED),
        (to_npy_bytes(np.zeros(10**6)), zipfile.ZIP_DEFLATED),
    ]
    for array, compression in cases:
        write_raw_model_file(path, make_manifest({"array": 0}), [array], compression)
        tracemalloc.start()
        with pytest.raises(ModelFileError, match="not a valid model file"):
            load(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 10**6


@pytest.mark.parametrize("corrupt_splits", [lambda splits: splits * 0, lambda splits: splits + 0.0, np.ravel])
def test_corrupt_splits_are_rejected_on_load(corrupt_splits, path):
    save(Container(generate_random_trees(2)), path)
    manifest, arrays = read_manifest_and_arrays(path)
    write_raw_model_file(
        path, manifest, [to_npy_bytes(corrupt_splits(array) if array.shape[1:] == (4,) else array) for array in arrays]
    )
    with pytest.raises(ModelFileError, match="not a valid model file"):
        load(path)


def test_unserializable_value_is_named_and_existing_file_is_preserved(path):
    class Subclass(Container):
        pass

    trees = generate_random_trees(3)
    circular_list = []
    circular_list.append(circular_list)
    path.write_text("old")
    for model, error, message in [
        (Subclass(1), TypeError, "Subclass: it is a subclass of TestContainer"),
        (Container([Subclass(1)]), TypeError, r"Container\['content'\]\[0\]: it is a subclass of TestContainer"),
        (Container({"loss": lambda: 0}), TypeError, r"\['loss'\]: it is of type function"),
        (Container(np.array([{1}])), TypeError, "of type set"),
        ([1], TypeError, "of type list"),
        (Container(circular_list), ValueError, "circular reference"),
        (Container(make_nested_list(MAX_NESTING_DEPTH - 1)), ValueError, "nested more than"),
        (Container(replace(trees, values=trees.values * np.nan)), ValueError, "NaN or infinity"),
    ]:
        with pytest.raises(error, match=message):
            save(model, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_duplicate_stored_name_is_rejected():
    with pytest.raises(ValueError, match="already registered"):
        register_serializable("TestContainer")(dict)
