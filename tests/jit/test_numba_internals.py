"""Tests that fail if a Numba release stops calling an override or a hook on which Boscage relies."""

import ast
import ctypes
from pathlib import Path

import numba
import numpy as np
import pytest
from numba import types
from numba.core.compiler import Compiler
from numba.core.errors import NumbaError

import boscage.jit
from boscage.jit import numba_internals
from boscage.jit.intrinsics import count_trailing_zeros
from boscage.jit.numba_internals import (
    KernelCompiler,
    compile_callback,
    compile_signature,
    create_inline_dispatcher,
    create_kernel_dispatcher,
    get_target_settings,
)
from boscage.jit.simd import broadcast_scalar, extract_lane
from boscage.jit.structs import Struct

DOCUMENTED_IMPORTS = {
    "llvmlite": {"binding", "ir"},
    "numba": {"from_dtype", "njit", "types"},
    "numba.extending": {
        "NativeValue",
        "intrinsic",
        "lower_builtin",
        "lower_getattr_generic",
        "lower_setattr_generic",
        "models",
        "register_model",
        "unbox",
    },
}
OVERRIDES = [
    (cls, name)
    for cls in vars(numba_internals).values()
    if isinstance(cls, type) and cls.__module__ == numba_internals.__name__
    if cls.__mro__[-2].__module__.startswith("numba.")
    for name, member in vars(cls).items()
    if callable(member) and not isinstance(member, type)
]


class MemoryStore:
    """A `CodeStore` in memory, so that no test depends on the content of the disk cache."""

    def __init__(self):
        self.entries = {}

    def load_entry(self, signature, deserialize):
        return deserialize(self.entries[signature]) if signature in self.entries else None

    def save_entry(self, signature, serialize):
        self.entries[signature] = serialize()


class Accumulator(Struct):
    total: int = 0


def increment(value):
    return value + 1


def compile_and_call_nested_functions():
    inline_increment = create_inline_dispatcher(increment)
    dispatcher = create_kernel_dispatcher(lambda value: inline_increment(value) * 2, MemoryStore())
    assert dispatcher(20) == 42


def test_overrides_are_discovered():
    assert {name for _, name in OVERRIDES} >= {"compile_extra", "define_pipelines", "_finalize_final_module"}


@pytest.mark.parametrize(("cls", "name"), OVERRIDES)
def test_numba_calls_override(cls, name, monkeypatch):
    assert hasattr(cls.__base__, name)
    override = vars(cls)[name]
    receiver_classes = set()

    def record_call(self, *args, **kwargs):
        receiver_classes.add(type(self))
        return override(self, *args, **kwargs)

    monkeypatch.setattr(cls, name, record_call)
    compile_and_call_nested_functions()
    assert cls in receiver_classes


def test_skipped_passes_are_in_default_pipeline(monkeypatch):
    define_pipelines = Compiler.define_pipelines
    pass_names = set()

    def record_passes(self):
        pipelines = define_pipelines(self)
        pass_names.update(pass_class.name() for pass_class, _ in pipelines[0].passes)
        return pipelines

    monkeypatch.setattr(Compiler, "define_pipelines", record_passes)
    compile_and_call_nested_functions()
    assert pass_names >= numba_internals._SKIPPED_PASSES


def test_call_template_hook_prevents_specialization_on_constants():
    inline_increment = create_inline_dispatcher(increment)
    dispatcher = create_kernel_dispatcher(lambda: inline_increment(1) + inline_increment(2), MemoryStore())
    assert dispatcher() == 5
    assert inline_increment.signatures == [(types.int64,)]


def test_dispatcher_saves_and_loads_through_cache_hook(monkeypatch):
    store = MemoryStore()
    compile_signature(create_kernel_dispatcher(increment, store), (types.int64,))
    assert list(store.entries) == [(types.int64,)]
    monkeypatch.setattr(KernelCompiler, "compile_extra", lambda *_: pytest.fail("The cached kernel was compiled."))
    dispatcher = create_kernel_dispatcher(increment, store)
    assert dispatcher(1) == 2
    assert len(dispatcher.stats.cache_hits) == 1


def test_callback_saves_and_loads_through_cache_hook():
    store = MemoryStore()
    callbacks = [compile_callback(increment, types.int64(types.int64), store) for _ in range(2)]
    assert [callback.cache_hits for callback in callbacks] == [0, 1]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    assert [prototype(callback.address)(1) for callback in callbacks] == [2, 2]


def test_reference_counting_runtime_is_disabled():
    with pytest.raises((NumbaError, RuntimeError), match="NRT"):
        create_kernel_dispatcher(lambda: np.zeros(3).sum(), MemoryStore())()


def test_numba_calls_operator_typing_hook():
    dispatcher = create_kernel_dispatcher(lambda value: extract_lane(broadcast_scalar(value, 4) * 2, 3), MemoryStore())
    assert dispatcher(21) == 42


def test_numba_calls_argument_and_attribute_typing_hooks():
    def add_one(accumulator):
        accumulator.total += 1

    accumulator = Accumulator(total=41)
    assert numba.typeof(accumulator) is Accumulator._numba_type_
    create_kernel_dispatcher(add_one, MemoryStore())(accumulator)
    assert accumulator.total == 42


def test_target_settings_contain_triple_processor_and_features():
    (triple, processor, features), *_ = get_target_settings()
    assert triple
    assert processor
    assert all(feature[0] in "+-" for feature in features.split(",") if feature)


def test_count_trailing_zeros_returns_index_of_lowest_set_bit():
    dispatcher = create_kernel_dispatcher(lambda bits: count_trailing_zeros(bits), MemoryStore())
    assert [dispatcher(bits) for bits in (1, 12, -(2**63), 0)] == [0, 2, 63, 64]


def test_other_jit_modules_import_only_documented_names():
    for path in Path(boscage.jit.__file__).parent.glob("*.py"):
        if path.name == "numba_internals.py":
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("numba", "llvmlite")):
                assert {alias.name for alias in node.names} <= DOCUMENTED_IMPORTS.get(node.module, set()), path
