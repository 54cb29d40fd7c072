"""Structs that Python builds and compiled code accesses by reference.

    class Counter(Struct):
        values: Floats
        total: float

A kernel receives a `Struct` as one pointer, whatever its number of fields. It can read array and struct fields, and
read and write scalar fields. Python sees the same fields, and may also replace an array between two kernel calls.

The memory is a sequence of 64-bit words. A scalar or a nested struct takes one word. An array takes one word for its
address, followed by one for the length of each axis.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, dataclass_transform, get_origin, get_type_hints

import numpy as np
from numba import from_dtype, types
from numba.extending import NativeValue, lower_getattr_generic, lower_setattr_generic, models, register_model, unbox
from numpy.typing import NDArray

from boscage.jit.intrinsics import BYTE_POINTER, I64
from boscage.jit.numba_internals import (
    emit_array,
    emit_cast,
    emit_load,
    emit_store,
    get_memory_type,
    get_numpy_dtype,
    register_attribute_typing,
)

_CACHE_LINE_BYTES = 64
_WORD_BYTES = 8
_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


def create_array_type(dtype: Any, ndim: int = 1) -> Any:
    """Return the Numba type of a C-contiguous array."""
    return types.Array(from_dtype(np.dtype(dtype)), ndim, "C")


Bools = Annotated[NDArray[np.bool_], create_array_type(np.bool_)]
Bytes = Annotated[NDArray[np.uint8], create_array_type(np.uint8)]
Indices = Annotated[NDArray[np.uint32], create_array_type(np.uint32)]
Int32s = Annotated[NDArray[np.int32], create_array_type(np.int32)]
Ints = Annotated[NDArray[np.int64], create_array_type(np.int64)]
Floats = Annotated[NDArray[np.float64], create_array_type(np.float64)]
Bools2D = Annotated[NDArray[np.bool_], create_array_type(np.bool_, 2)]
Bytes2D = Annotated[NDArray[np.uint8], create_array_type(np.uint8, 2)]
Indices2D = Annotated[NDArray[np.uint32], create_array_type(np.uint32, 2)]
Int32s2D = Annotated[NDArray[np.int32], create_array_type(np.int32, 2)]
Ints2D = Annotated[NDArray[np.int64], create_array_type(np.int64, 2)]
Floats2D = Annotated[NDArray[np.float64], create_array_type(np.float64, 2)]


def allocate_aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return an array of zeros that starts on a cache line, so that no aligned vector access spans two lines."""
    element_count = math.prod(map(int, shape)) if isinstance(shape, tuple) else int(shape)
    buffer = np.zeros(element_count * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -_get_data_address(buffer) % _CACHE_LINE_BYTES)


def _read_header_address(array: NDArray[Any]) -> int:
    """Return the data pointer of `array`, which in NumPy's C API is the first field after `PyObject_HEAD`."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


def _read_ctypes_address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _select_address_reader() -> Callable[[NDArray[Any]], int]:
    """Return `_read_header_address` if it agrees with `ndarray.ctypes.data`, and otherwise `_read_ctypes_address`.

    Reading the header is five times faster, which saves up to a tenth of a small fit.
    """
    probe = np.zeros(2)[1:]
    if sys.implementation.name == "cpython" and _read_header_address(probe) == _read_ctypes_address(probe):
        return _read_header_address
    return _read_ctypes_address


_get_data_address = _select_address_reader()


def get_numba_type(hint: Any) -> Any:
    """Return the Numba type for a scalar type, a `Struct` subclass or an array alias, and None for any other `hint`."""
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    return _SCALAR_TYPES.get(hint, getattr(hint, "_numba_type_", None))


class StructType(types.Type):
    """The Numba type of a `Struct` subclass. `fields` maps each field name to its word offset and its Numba type."""

    def __init__(self, name: str, fields: dict[str, tuple[int, Any]]) -> None:
        self.fields = fields
        super().__init__(name)


class _ScalarField:
    """The descriptor of an `int`, `float` or `bool` field, whose value is stored only in the struct's memory."""

    def __init__(self, offset: int, python_type: type) -> None:
        self.offset = offset
        self.python_type = python_type
        self.view_name = "_floats" if python_type is float else "_words"

    def __get__(self, struct: "Struct", _: type) -> Any:
        return self.python_type(struct.__dict__[self.view_name][self.offset])

    def __set__(self, struct: "Struct", value: Any) -> None:
        struct.__dict__[self.view_name][self.offset] = bool(value) if self.python_type is bool else value


class _ReferenceField:
    """The descriptor of an array or struct field.

    It has no `__get__`, so Python reads the object directly from the instance dictionary, which also keeps it alive.
    """

    def __init__(self, name: str, offset: int, numba_type: Any) -> None:
        self.name = name
        self.offset = offset
        self.numba_type = numba_type
        self.dtype = None if isinstance(numba_type, StructType) else get_numpy_dtype(numba_type.dtype)

    def __set__(self, struct: "Struct", value: Any) -> None:
        words = struct._words
        offset = self.offset
        if self.dtype is None and value._numba_type_ is self.numba_type:
            words[offset] = value.address
        elif value.dtype == self.dtype and value.ndim == self.numba_type.ndim and value.flags.c_contiguous:
            words[offset] = _get_data_address(value)
            for length in value.shape:
                offset += 1
                words[offset] = length
        else:
            raise TypeError(
                f"{type(struct).__name__}.{self.name} must be {self.numba_type}; got an array with "
                f"dtype={value.dtype}, ndim={value.ndim} and c_contiguous={value.flags.c_contiguous}."
            )
        struct.__dict__[self.name] = value


class _ListField:
    """The descriptor of a list of structs, which compiled code sees as an array of their addresses."""

    def __init__(self, name: str, offset: int) -> None:
        self.name = name
        self.addresses = _ReferenceField(f"_{name}", offset, create_array_type(np.int64))

    def __set__(self, struct: "Struct", items: list["Struct"]) -> None:
        self.addresses.__set__(struct, np.array([item.address for item in items], np.int64))
        struct.__dict__[self.name] = items


@dataclass_transform(kw_only_default=True)
class Struct:
    """The base class of structs, whose annotations declare their fields.

    A field is an `int`, a `float`, a `bool`, a struct, a list of structs, or an array alias such as `Floats`.
    """

    _numba_type_: ClassVar[StructType]  # Numba reads this attribute to type an argument.
    _defaults: ClassVar[dict[str, Any]]
    _buffer_type: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        """Lay out the annotated fields, and install a descriptor for each."""
        hints = {name: hint for name, hint in get_type_hints(cls, include_extras=True).items() if name[0] != "_"}
        if "address" in hints:
            raise TypeError(f"{cls.__name__} cannot have a field named 'address', which is the struct's own address.")
        cls._defaults = {name: cls.__dict__[name] for name in hints if name in cls.__dict__}
        fields = {}
        offset = 0
        for name, hint in hints.items():
            if hint in _SCALAR_TYPES:
                field_type = _SCALAR_TYPES[hint]
                setattr(cls, name, _ScalarField(offset, hint))
            elif get_origin(hint) is list:
                field_type = types.Array(hint.__args__[0]._numba_type_, 1, "C")
                setattr(cls, name, _ListField(name, offset))
            else:
                field_type = get_numba_type(hint)
                setattr(cls, name, _ReferenceField(name, offset, field_type))
            fields[name] = offset, field_type
            offset += 1 + getattr(field_type, "ndim", 0)
        cls._numba_type_ = StructType(f"{cls.__module__}.{cls.__qualname__}", fields)
        # One cache line of padding prevents false sharing between structs.
        cls._buffer_type = ctypes.c_int64 * (offset + _CACHE_LINE_BYTES // _WORD_BYTES)

    def __init__(self, **values: Any) -> None:
        values = self._defaults | values
        if values.keys() != self._numba_type_.fields.keys():
            mismatched_names = values.keys() ^ self._numba_type_.fields.keys()
            raise TypeError(f"{type(self).__name__} has missing or unexpected fields: {sorted(mismatched_names)}.")
        buffer = self._buffer_type()
        byte_view = memoryview(buffer).cast("B")
        self._words = byte_view.cast("q")
        self._floats = byte_view.cast("d")
        self.address = ctypes.addressof(buffer)
        for name, value in values.items():
            setattr(self, name, value)

    def __reduce__(self) -> Any:
        """Copy and pickle through the constructor, because the addresses in the buffer are not valid for a copy."""
        return _rebuild_struct, (type(self), {name: getattr(self, name) for name in self._numba_type_.fields})


def _rebuild_struct(cls: type[Struct], values: dict[str, Any]) -> Struct:
    return cls(**values)


register_model(StructType)(models.OpaqueModel)


@unbox(StructType)
def _unbox_struct(_: StructType, struct: Any, unbox_context: Any) -> Any:
    """Emit the conversion of a Python `Struct` to a pointer to its buffer."""
    address = unbox_context.pyapi.object_getattr_string(struct, "address")
    pointer = unbox_context.pyapi.long_as_voidptr(address)
    unbox_context.pyapi.decref(address)
    return NativeValue(pointer)


def _get_field_type(struct_type: StructType, name: str) -> Any:
    return struct_type.fields[name][1] if name in struct_type.fields else None


register_attribute_typing(StructType, _get_field_type)


def _emit_word_pointer(builder: Any, struct: Any, offset: int, llvm_type: Any) -> Any:
    """Emit a pointer to a value of `llvm_type` in word `offset` of `struct`."""
    return builder.bitcast(builder.gep(struct, [I64(_WORD_BYTES * offset)]), llvm_type.as_pointer())


@lower_getattr_generic(StructType)
def _emit_field_load(context: Any, builder: Any, struct_type: StructType, struct: Any, name: str) -> Any:
    """Emit `struct.<name>`."""
    offset, field_type = struct_type.fields[name]
    if field_type in _SCALAR_TYPES.values():
        pointer = _emit_word_pointer(builder, struct, offset, get_memory_type(context, field_type))
        return emit_load(context, builder, field_type, pointer)

    def load_invariant(word_index: int, llvm_type: Any) -> Any:
        # Compiled code cannot replace a reference field, so LLVM may hoist these loads out of loops.
        value = builder.load(_emit_word_pointer(builder, struct, offset + word_index, llvm_type))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(field_type, StructType):
        return load_invariant(0, BYTE_POINTER)
    shape = [load_invariant(1 + axis, I64) for axis in range(field_type.ndim)]
    data = load_invariant(0, get_memory_type(context, field_type.dtype).as_pointer())
    return emit_array(context, builder, field_type, data, shape)


@lower_setattr_generic(StructType)
def _emit_field_store(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    """Emit `struct.<name> = value` for a scalar field."""
    offset, field_type = signature.args[0].fields[name]
    if field_type not in _SCALAR_TYPES.values():
        raise TypeError(f"Compiled code can assign only scalar fields; the field {name!r} has type {field_type}.")
    value = emit_cast(context, builder, args[1], signature.args[1], field_type)
    pointer = _emit_word_pointer(builder, args[0], offset, get_memory_type(context, field_type))
    emit_store(context, builder, field_type, value, pointer)
