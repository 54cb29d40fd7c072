"""Validation of deserialized attributes against the type annotations of their class.

The class then only has to check that its attributes are consistent with each other. An array must have the annotated
`dtype.kind` and at least one dimension; its item size and shape are left to the class.
"""

import inspect
from collections.abc import Callable
from functools import cache
from numbers import Integral, Real
from operator import call
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

TypePredicate = Callable[[Any], bool]

# The types that satisfy each scalar annotation, NumPy's scalars included.
_ACCEPTED_SCALAR_TYPES: dict[Any, Any] = {int: Integral, float: Real, bool: bool | np.bool_}


def validate_attribute_types(instance: Any) -> Any:
    """Return `instance`, or raise `ValueError` if one of its attributes does not match its annotation.

    The constructor parameters of an estimator are skipped, because they are validated when they are used.
    """
    attributes = instance._asdict() if hasattr(instance, "_asdict") else vars(instance)
    for name, has_expected_type in _get_attribute_predicates(instance.__class__):
        if name in attributes and not has_expected_type(attributes[name]):
            raise ValueError(
                f"{type(instance).__name__}.{name} does not match its type annotation; "
                f"got {type(attributes[name]).__name__}"
            )
    return instance


@cache
def _get_attribute_predicates(cls: type) -> list[tuple[str, TypePredicate]]:
    parameters = inspect.signature(cls).parameters if hasattr(cls, "get_params") else {}
    return [(name, _build_predicate(hint)) for name, hint in get_type_hints(cls).items() if name not in parameters]


def _build_predicate(hint: Any) -> TypePredicate:
    """Return a function that tests a value against `hint`. An unsupported hint, such as a `Literal`, accepts all."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is np.ndarray:
        (scalar_type,) = get_args(arguments[1])
        dtype_kind = np.dtype(scalar_type).kind if scalar_type is not Any else ""
        return lambda value: isinstance(value, np.ndarray) and value.ndim > 0 and dtype_kind in ("", value.dtype.kind)
    if origin in (Union, UnionType, list, tuple, dict):
        predicates = list(map(_build_predicate, arguments))
        if origin is list:
            return lambda value: isinstance(value, list) and all(map(predicates[0], value))
        if origin is dict:
            return lambda value: (
                isinstance(value, dict) and all(map(predicates[0], value)) and all(map(predicates[1], value.values()))
            )
        if origin is tuple:
            return lambda value: (
                isinstance(value, tuple) and len(value) == len(predicates) and all(map(call, predicates, value))
            )
        return lambda value: any(predicate(value) for predicate in predicates)
    if origin or hint is Any or not isinstance(hint, type):
        return lambda _: True
    return lambda value: isinstance(value, _ACCEPTED_SCALAR_TYPES.get(hint, hint))


def has_dtype_and_shape(value: Any, dtype: type, *shape: int | None) -> bool:
    """Return whether `value` is an array of this `dtype` and `shape`. A length of None matches any length."""
    if not (isinstance(value, np.ndarray) and value.dtype == dtype and value.ndim == len(shape)):
        return False
    return all(expected in (None, actual) for expected, actual in zip(shape, value.shape, strict=True))


def has_valid_indices(indices: NDArray[Any], upper_bound: int) -> bool:
    """Return whether all `indices` are in `[0, upper_bound)`."""
    return bool(((indices >= 0) & (indices < upper_bound)).all())
