"""Tests that `run.py bounds` checks every type of array access in a kernel, except `load_from_address`."""

import sys

import numba
import numpy as np
import pytest

from boscage.jit.decorators import inline, kernel, task
from boscage.jit.intrinsics import atomic_add, load_unchecked, offset_pointer, store_unchecked
from boscage.jit.simd import broadcast_scalar, load_vector, store_vector
from boscage.jit.structs import Ints, Struct
from boscage.parallel.thread_pool import create_serial_pool

pytestmark = pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="only under NUMBA_BOUNDSCHECK=1")


class AccessArgs(Struct):
    values: Ints
    access_type: int
    last_index: int  # The highest index that is accessed.


@inline
def _access_array(args):
    if args.access_type == 0:
        args.values[0] = args.values[args.last_index]
    elif args.access_type == 1:
        store_unchecked(args.values, 0, load_unchecked(args.values, args.last_index))
    elif args.access_type == 2:
        store_unchecked(offset_pointer(args.values, 2), args.last_index - 2, 0)
    elif args.access_type == 3:
        store_vector(args.values, 0, load_vector(args.values, args.last_index - 3, 4))
    elif args.access_type == 4:
        store_vector(args.values[1:], args.last_index - 4, broadcast_scalar(0, 4))
    else:
        atomic_add(args.values, args.last_index, 1)


@kernel
def access_in_kernel(args):
    _access_array(args)


@task
def access_in_task(args: AccessArgs, index: int, thread: int) -> None:
    _access_array(args)


@pytest.mark.parametrize("access_type", range(6))
def test_out_of_bounds_access_raises_in_kernel_and_is_reported_from_task(access_type, monkeypatch):
    exception_types = []
    values = np.zeros(9, np.int64)[:8]
    monkeypatch.setattr(sys, "unraisablehook", lambda report: exception_types.append(report.exc_type))
    in_bounds, out_of_bounds = (
        AccessArgs(values=values, access_type=access_type, last_index=last_index) for last_index in (7, 8)
    )
    access_in_kernel(in_bounds)
    with pytest.raises(IndexError):
        access_in_kernel(out_of_bounds)
    for args in in_bounds, out_of_bounds:
        create_serial_pool().run(access_in_task, args, 1)
    assert exception_types == [IndexError]
