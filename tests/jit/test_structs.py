"""Tests of structs that Python and compiled code access by reference."""

import copy
import gc

import numpy as np
import pytest

from boscage.jit import structs
from boscage.jit.decorators import kernel
from boscage.jit.structs import Floats, Ints2D, Struct, allocate_aligned_zeros


class Child(Struct):
    weights: Floats


class Parent(Struct):
    child: Child
    siblings: list[Child]
    counts: Ints2D
    total: float = 0.5
    call_count: int = 0
    is_done: bool = False


@kernel
def update_fields(parent):
    for weight in parent.child.weights:
        parent.total += weight
    parent.total += parent.siblings[1].weights[0]
    parent.counts[1, 2] += parent.counts.shape[1]
    parent.call_count += 1
    parent.is_done = True


def create_parent():
    siblings = [Child(weights=np.array([weight])) for weight in (10.0, 20.0)]
    return Parent(child=Child(weights=np.array([1.0, 2.0])), siblings=siblings, counts=np.zeros((2, 3), np.int64))


def test_fields_are_shared_between_python_and_compiled_code():
    parent = create_parent()
    gc.collect()
    update_fields(parent)
    assert (parent.total, parent.call_count, parent.is_done) == (23.5, 1, True)
    assert parent.counts.tolist() == [[0, 0, 0], [0, 0, 3]]
    parent.total = 0
    parent.child.weights = np.ones(5)
    update_fields(parent)
    assert (parent.total, parent.call_count) == (25, 2)


def test_deep_copy_has_independent_memory():
    parent = create_parent()
    duplicate = copy.deepcopy(parent)
    update_fields(duplicate)
    assert (duplicate.total, duplicate.counts.sum(), parent.total, parent.counts.sum()) == (23.5, 3, 0.5, 0)


@pytest.mark.parametrize("weights", [np.zeros(2, np.float32), np.zeros((2, 2)), np.zeros(4)[::2]])
def test_array_with_wrong_dtype_or_layout_raises_type_error(weights):
    with pytest.raises(TypeError, match=r"Child\.weights"):
        Child(weights=weights)


@pytest.mark.parametrize("fields", [{}, {"weights": np.zeros(1), "extra": 1}])
def test_missing_or_unexpected_field_raises_type_error(fields):
    with pytest.raises(TypeError, match="missing or unexpected fields"):
        Child(**fields)


@pytest.mark.parametrize("shape", [(1,), (3, 5), (1000,)])
def test_aligned_zeros_start_on_cache_line(shape):
    zeros = allocate_aligned_zeros(shape, np.int32)
    assert (zeros.shape, zeros.dtype, zeros.ctypes.data % 64, zeros.any()) == (shape, np.int32, 0, False)


def test_data_address_is_read_from_array_header():
    assert structs._get_data_address is structs._read_header_address


def test_data_address_falls_back_to_ctypes_if_header_layout_differs(monkeypatch):
    monkeypatch.setattr(structs, "_read_header_address", lambda array: 0)
    array = np.zeros(3)
    assert structs._select_address_reader()(array) == array.ctypes.data
