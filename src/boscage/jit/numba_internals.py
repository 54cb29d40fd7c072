"""Every use of Numba's private or undocumented interfaces. The other modules use only its documented extension API.

Any Numba release may change these interfaces, so `pyproject.toml` caps the version, and
`tests/jit/test_numba_internals.py` checks that Numba still calls each override and hook.

The compilers here omit work that kernels do not need. By default, Numba optimizes each function twice and generates
its machine code, and repeats that for every function into which it is inlined. Here an inline function stays
unoptimized LLVM IR until it is linked into a kernel, which is optimized once.
"""

import pickle
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, config, serialize
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.misc.appdirs import user_cache_dir

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # `_nrt` is Numba's reference-counting runtime.
_SKIPPED_PASSES = {"with_lifting", "inline_closure_likes", "nopython_rewrites"}


# Compiler pipelines


class _KernelLibrary(JITCodeLibrary):
    """A code library that skips the per-function passes, and runs the module passes once."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _InlineLibrary(_KernelLibrary):
    """A code library that neither optimizes its IR nor generates machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    """Numba's nopython pipeline without `_SKIPPED_PASSES`, which emits code into a `library_class`."""

    library_class = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (pass_class, description)
            for pass_class, description in pipeline.passes
            if pass_class.name() not in _SKIPPED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _InlineCompiler(KernelCompiler):
    """A compiler that stops at LLVM IR, and registers that IR for compiled callers."""

    library_class = _InlineLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.flags.no_compile = True
        # Numba looks up a function's code by its entry point, for which any unique built-in method is sufficient.
        result = super().compile_extra(function)._replace(entry_point=object().__sizeof__)
        self.state.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


# Dispatchers, callbacks and caching


class CodeStore(Protocol):
    """Storage for the serialized machine code of one function."""

    def load_entry(self, signature: Any, deserialize: Callable[[bytes], Any]) -> Any:
        """Return the deserialized entry for `signature`, or None, in which case Numba compiles the function."""

    def save_entry(self, signature: Any, serialize: Callable[[], bytes]) -> None:
        """Store the result of `serialize()` as the entry for `signature`, if possible."""


class _CacheAdapter:
    """The cache interface that Numba calls, implemented with a `CodeStore`."""

    cache_path = None  # `Dispatcher.stats` reads this attribute.

    def __init__(self, store: CodeStore) -> None:
        self._store = store

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._store.load_entry(signature, lambda data: CompileResult._rebuild(context, *pickle.loads(data)))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # Such code contains addresses that are valid in only one process.
            self._store.save_entry(signature, lambda: serialize.dumps(result._reduce()))


def create_kernel_dispatcher(function: Callable[..., Any], store: CodeStore) -> Any:
    """Return a dispatcher that releases the GIL and caches its machine code in `store`."""
    dispatcher = _create_dispatcher(function, KernelCompiler, nogil=True)
    dispatcher._cache = _CacheAdapter(store)
    return dispatcher


def create_inline_dispatcher(function: Callable[..., Any]) -> Any:
    """Return a dispatcher that only compiled code can call, and that LLVM always inlines."""
    return _create_dispatcher(function, _InlineCompiler, no_cpython_wrapper=True, forceinline=True)


def _create_dispatcher(function: Callable[..., Any], compiler_class: type, **options: bool) -> Any:
    dispatcher = njit(function, pipeline_class=compiler_class, no_cfunc_wrapper=True, **_OPTIONS, **options)
    get_call_template = dispatcher.get_call_template

    def get_non_literal_call_template(argument_types: Any, keyword_types: Any) -> Any:
        return get_call_template([types.unliteral(argument_type) for argument_type in argument_types], keyword_types)

    # Numba would otherwise compile the function again for each constant that a caller passes.
    dispatcher.get_call_template = get_non_literal_call_template
    return dispatcher


def compile_signature(dispatcher: Any, argument_types: tuple[Any, ...]) -> None:
    """Compile, or load from the cache, one signature of `dispatcher` without calling it."""
    dispatcher.compile(argument_types)


def compile_callback(function: Callable[..., Any], signature: Any, store: CodeStore) -> Any:
    """Return a compiled C callback, like `numba.cfunc`, whose machine code is cached in `store`."""
    callback = CFunc(
        function,
        (signature.args, signature.return_type),
        locals={},
        options=dict(_OPTIONS),
        pipeline_class=KernelCompiler,
    )
    callback._cache = _CacheAdapter(store)
    callback.compile()
    return callback


# Configuration


def get_configured_cache_directory() -> str:
    """Return the value of NUMBA_CACHE_DIR, which is empty if it is not set."""
    return config.CACHE_DIR


def get_user_cache_directory() -> str:
    """Return the platform's per-user cache directory for Boscage, such as `~/.cache/boscage`."""
    return user_cache_dir("boscage", False)


def is_bounds_check_enabled() -> bool:
    return bool(config.BOUNDSCHECK)


def get_target_settings() -> tuple[Any, ...]:
    """Return the target triple, processor, processor features and settings on which the machine code depends."""
    return cpu_target.target_context.codegen().magic_tuple(), config.BOUNDSCHECK, config.OPT


def has_cpu_feature(context: Any, feature: str) -> bool:
    """Return whether the target of `context` supports an LLVM `feature` such as "avx2"."""
    _, _, features = context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


# Type inference


def register_operator_typing(function: Any, resolve_signature: Callable[[Sequence[Any]], Any]) -> None:
    """Type calls of the operator `function` with `resolve_signature(operand_types)`, which may return None."""

    @infer_global(function)
    class OperatorTemplate(AbstractTemplate):
        def generic(self, operand_types: Sequence[Any], _: Any) -> Any:
            return resolve_signature(operand_types)


def register_attribute_typing(type_class: type, resolve_type: Callable[[Any, str], Any]) -> None:
    """Type the attributes of `type_class` with `resolve_type(numba_type, name)`, which may return None."""

    @infer_getattr
    class GenericAttributeTemplate(AttributeTemplate):
        key = type_class

        def generic_resolve(self, numba_type: Any, name: str) -> Any:
            return resolve_type(numba_type, name)


def unify_scalar_types(context: Any, first_type: Any, second_type: Any) -> Any:
    """Return the type to which two scalar types are promoted. `context` is a typing context or a target context."""
    return getattr(context, "typing_context", context).unify_types(first_type, second_type)


def get_numpy_dtype(element_type: Any) -> Any:
    """Return the NumPy dtype of a Numba scalar or record type."""
    return element_type.dtype if isinstance(element_type, types.Record) else np.dtype(element_type.name)


# Code generation


def get_register_type(model_manager: Any, numba_type: Any) -> Any:
    """Return the LLVM type of a `numba_type` value in a register, for use while constructing a data model."""
    return model_manager.lookup(numba_type).get_value_type()


def get_memory_type(context: Any, numba_type: Any) -> Any:
    """Return the LLVM type of a `numba_type` value in memory. For a boolean, it is wider than in a register."""
    return context.get_data_type(numba_type)


def declare_function(builder: Any, function_type: Any, name: str) -> Any:
    """Return the external function `name` of the current module, declaring it if necessary."""
    return cgutils.get_or_insert_function(builder.module, function_type, name)


def emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    return context.cast(builder, value, source_type, target_type)


def emit_load(context: Any, builder: Any, numba_type: Any, pointer: Any) -> Any:
    """Emit a load that converts a value from its memory type to its register type."""
    return context.unpack_value(builder, numba_type, pointer)


def emit_store(context: Any, builder: Any, numba_type: Any, value: Any, pointer: Any) -> None:
    """Emit a store that converts `value` from its register type to its memory type."""
    context.pack_value(builder, numba_type, value, pointer)


def emit_raise(context: Any, builder: Any, exception_class: type[Exception], message: str) -> None:
    context.call_conv.return_user_exc(builder, exception_class, (message,))


def emit_array_data_and_size(context: Any, builder: Any, array_type: Any, array: Any) -> tuple[Any, Any]:
    """Emit the data pointer and the element count of `array`."""
    view = context.make_array(array_type)(context, builder, array)
    return view.data, view.nitems


def emit_array(context: Any, builder: Any, array_type: Any, data: Any, shape: list[Any]) -> Any:
    """Emit a C-contiguous array value from its `data` pointer and its `shape`.

    Numba's `populate_array` emits ten times as many instructions, which LLVM then has to optimize away.
    """
    item_size = context.get_abi_sizeof(get_memory_type(context, array_type.dtype))
    strides = [ir.IntType(64)(item_size)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    model = context.data_model_manager[array_type]
    array = context.get_constant_null(array_type)
    for member, value in ("data", data), ("itemsize", strides[-1]), ("nitems", reduce(builder.mul, shape)):
        array = builder.insert_value(array, value, model.get_field_position(member))
    for member, values in ("shape", shape), ("strides", strides):
        for axis, value in enumerate(values):
            array = builder.insert_value(array, value, [model.get_field_position(member), axis])
    return array
