"""Represent the values of one column independently of the library that supplied them.

`NumericValues` holds one number per row. `FactorizedValues` holds one code per row, which indexes a list of Python
objects. Every non-numeric column is factorized, so that Python code runs once per distinct value and not once per row.
"""

from __future__ import annotations

import datetime as dt
import itertools
import numbers
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from narwhals.dependencies import get_pandas
from numpy.typing import NDArray

from boscage.data.code_lookup import check_codes, find_row_per_code, look_up_codes
from boscage.data.string_interning import intern_objects

# An "empty" column has only missing values. Datetimes and durations are encoded as seconds.
ColumnKind: TypeAlias = Literal["number", "boolean", "datetime", "duration", "category", "empty"]
Category: TypeAlias = str | int | float

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_ONE_SECOND = dt.timedelta(seconds=1)
_KIND_BY_BASE_TYPE: tuple[tuple[Any, ColumnKind], ...] = (
    (str | bytes, "category"),
    (bool | np.bool_, "boolean"),
    (dt.date | np.datetime64, "datetime"),
    (dt.timedelta | dt.time | np.timedelta64, "duration"),  # precedes "number": np.timedelta64 is an integer subclass
    (numbers.Real | Decimal, "number"),
)
_MAX_CATEGORIES_PER_ROW = 16  # with more, sorting the codes is faster than a table with one element per category


class UnreadableColumnError(TypeError):
    """A column cannot be encoded. The message omits its subject; the caller prepends the name of the column."""


class NumericValues(NamedTuple):
    """A column with one number per row, and NaN for a missing value."""

    kind: ColumnKind
    array: NDArray[Any]


class FactorizedValues(NamedTuple):
    """A column whose row i has the value `unique_values[codes[i]]`.

    None in `unique_values` denotes a missing value; every other element occurs in some row. `is_declared_categorical`
    is True if the column has a categorical dtype, regardless of the types of its values.
    """

    unique_values: list[Any]
    codes: NDArray[np.integer]
    is_declared_categorical: bool = False

    def get_kinds(self) -> set[ColumnKind | None]:
        """Return the kinds of the non-missing values, with None for unsupported types."""
        return {_get_type_kind(value_type) for value_type in set(map(type, self.unique_values))} - {"empty"}

    def find_example(self, kind: ColumnKind | None) -> Any:
        """Return the first value of `kind`, for an error message."""
        return next(value for value in self.unique_values if get_scalar_kind(value) == kind)

    def to_numeric(self) -> NumericValues:
        """Convert the values to float64. Raises UnreadableColumnError for strings and for mixed kinds."""
        kinds = self.get_kinds()
        if None in kinds:
            raise create_unsupported_type_error(type(self.find_example(None)).__name__)
        if kinds == {"number", "boolean"}:
            kinds = {"number"}
        if len(kinds) > 1:
            first, second = sorted(repr(self.find_example(kind)) for kind in kinds)[:2]
            raise UnreadableColumnError(
                f"mixes values such as {first} and {second}. Convert them to one type, with None for a missing value."
            )
        if kinds == {"category"}:
            raise UnreadableColumnError(
                f"holds text such as {self.find_example('category')!r} where numbers or dates are expected. "
                "Convert it, with None for a missing value."
            )
        kind = kinds.pop() if kinds else "empty"
        convert = scalar_to_seconds if kind in ("datetime", "duration") else float
        number_per_code = np.array(
            [np.nan if value is None else convert(value) for value in self.unique_values], dtype=np.float64
        )
        return NumericValues(kind or "empty", number_per_code[self.codes])


ColumnValues: TypeAlias = NumericValues | FactorizedValues


def create_unsupported_type_error(type_name: object) -> UnreadableColumnError:
    # scikit-learn's estimator checks match the wording of the second sentence.
    return UnreadableColumnError(
        f"holds values of type {type_name}. Each value of the argument must be a string, a number, a boolean or a "
        "date: convert the column or drop it."
    )


def read_array(array: NDArray[Any], factorize: bool) -> ColumnValues:
    """Read a 1-D array. If `factorize` is True, numbers are also factorized, which preserves every digit."""
    if isinstance(array, np.ma.MaskedArray):
        return _read_masked_array(array, factorize)
    dtype_kind = array.dtype.kind
    if dtype_kind in "biuf":
        if factorize:
            return _factorize_numbers(array)
        return NumericValues("boolean" if dtype_kind == "b" else "number", array)
    if dtype_kind in "Mm":
        return NumericValues("datetime" if dtype_kind == "M" else "duration", _array_to_seconds(array))
    if dtype_kind == "c":
        raise ValueError("Complex data not supported. Pass the real and imaginary parts as separate columns.")
    if dtype_kind == "V":
        raise create_unsupported_type_error(array.dtype)
    if not factorize and dtype_kind in "UST":
        with suppress(ValueError):  # NumPy converts the numbers of a mixed table to strings
            return NumericValues("number", array.astype(np.float64))
    if dtype_kind == "O" and len(array) and type(array[0]) not in (int, float) and (interned := intern_objects(array)):
        distinct_objects, object_codes = interned
        unique_values, value_codes, _ = factorize_objects(distinct_objects)  # merges equal objects
        return FactorizedValues(unique_values, look_up_codes(value_codes.astype(np.int32), object_codes))
    objects = array.tolist()
    if not factorize and len(objects) and type(objects[0]) in (int, float) and set(map(type, objects)) <= {int, float}:
        return NumericValues("number", array.astype(np.float64))
    return factorize_objects(objects)


def factorize_objects(objects: list[Any]) -> FactorizedValues:
    """Factorize hashable `objects` in order of first occurrence."""
    code_by_value: defaultdict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        codes = np.fromiter(map(code_by_value.__getitem__, objects), dtype=np.intp, count=len(objects))
    except TypeError:
        unhashable_type = next((type(value) for value in objects if get_scalar_kind(value) is None), object)
        raise create_unsupported_type_error(unhashable_type.__name__) from None
    return FactorizedValues(_replace_missing_with_none(list(code_by_value)), codes)


def compact_categories(
    codes: NDArray[np.integer],
    n_categories: int,
    fetch_categories: Callable[[NDArray[np.integer]], list[Any]],
    is_declared_categorical: bool = False,
) -> FactorizedValues:
    """Renumber a library's `codes`, where -1 is missing, so that only the categories that occur remain.

    `fetch_categories` receives the sorted codes that occur and returns their values. For a short column, the cost is
    independent of `n_categories`.
    """
    if len(codes) * _MAX_CATEGORIES_PER_ROW < n_categories:
        check_codes(codes, n_categories)
        used_codes = np.unique(codes[codes >= 0])
        new_codes = np.where(codes < 0, -1, np.searchsorted(used_codes, codes))
    else:
        used_codes = np.flatnonzero(find_row_per_code(codes, n_categories) >= 0)
        new_codes = codes
        if len(used_codes) < n_categories:
            code_mapping = np.full(n_categories + 1, -1, np.int32)
            code_mapping[used_codes] = np.arange(len(used_codes))
            new_codes = look_up_codes(code_mapping, codes)
    categories = _replace_missing_with_none(fetch_categories(used_codes))
    return FactorizedValues([*categories, None], new_codes, is_declared_categorical)


def to_numeric_category(value: Any) -> int | float:
    """Return the canonical form of a numeric category: 3, 3.0 and Decimal(3) all give 3, and True gives 1."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return int(value) if float(value).is_integer() else float(value)


def to_text_category(value: Any) -> str:
    """Return the canonical form of a category in a column of strings."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return str.__str__(value)  # for a member of a string enum, this is its value and not its name
    return str(to_numeric_category(value) if get_scalar_kind(value) == "number" else value)


def normalize_text(text: str) -> str:
    """Compose accents (NFC), replace no-break spaces, and strip surrounding whitespace."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def get_scalar_kind(value: Any) -> ColumnKind | None:
    """Return the kind of `value`, or None if its type is unsupported."""
    value_type: type = type(value)
    return _get_type_kind(value_type)


def scalar_to_seconds(value: Any) -> float:
    """Convert a date or datetime to seconds since the epoch, and a time or duration to seconds. Naive means UTC."""
    if hasattr(value, "to_numpy"):  # for pandas scalars, this keeps nanoseconds and converts to UTC
        value = value.to_numpy()
    if isinstance(value, np.generic):
        return _array_to_seconds(np.array([value]))[0]
    if isinstance(value, dt.time):
        value = dt.datetime.combine(_EPOCH, value)
    elif type(value) is dt.date:
        value = dt.datetime.combine(value, dt.time())
    if isinstance(value, dt.datetime):
        value = value.replace(tzinfo=value.tzinfo or dt.UTC) - _EPOCH
    seconds, remainder = divmod(value, _ONE_SECOND)
    return seconds + remainder / _ONE_SECOND


def _array_to_seconds(times: NDArray[Any]) -> NDArray[np.float64]:
    """Convert a datetime64 or timedelta64 array to seconds.

    The integer and fractional parts are converted separately, so the rounding is independent of the unit. The
    fractional part of NaT is NaN.
    """
    seconds = times.astype(f"{times.dtype.kind}8[s]")
    return seconds.view(np.int64) + (times - seconds) / np.timedelta64(1, "s")


def _factorize_numbers(array: NDArray[Any]) -> FactorizedValues:
    """Factorize a numeric array in ascending order. Integers in a narrow range need no sort."""
    if array.dtype.kind in "biu" and len(array) > 1:
        low = int(array.min())
        high = int(array.max())
        if high - low < len(array) and high < 2**63:
            python_type = bool if array.dtype.kind == "b" else int
            codes = np.subtract(array, low, dtype=np.int64, casting="unsafe")
            return compact_categories(codes, high - low + 1, lambda used: (used + low).astype(python_type).tolist())
    unique_values = np.unique(array)
    return FactorizedValues(_replace_missing_with_none(unique_values.tolist()), np.searchsorted(unique_values, array))


def _read_masked_array(array: np.ma.MaskedArray[Any, Any], factorize: bool) -> ColumnValues:
    """Read a 1-D masked array, treating masked elements as missing."""
    is_valid = ~np.ma.getmaskarray(array)
    valid_values = read_array(array.data[is_valid], factorize)
    if isinstance(valid_values, NumericValues):
        filled = np.full(len(array), np.nan)
        filled[is_valid] = valid_values.array
        return NumericValues(valid_values.kind, filled)
    codes = np.full(len(array), -1)
    codes[is_valid] = valid_values.codes
    return FactorizedValues([*valid_values.unique_values, None], codes)


def _replace_missing_with_none(values: list[Any]) -> list[Any]:
    """Replace `pandas.NA`, NaN and NaT with None. The last two are detected by comparing unequal to themselves."""
    if set(map(type, values)) <= {str, int, type(None)}:
        return values
    return [
        None if kind == "empty" or (kind and value != value) else value
        for value, kind in zip(values, map(get_scalar_kind, values), strict=True)
    ]


@lru_cache(maxsize=64)
def _get_type_kind(value_type: type) -> ColumnKind | None:
    pd = get_pandas()
    if value_type is type(None) or (pd and value_type is type(pd.NA)):
        return "empty"
    return next((kind for base_type, kind in _KIND_BY_BASE_TYPE if issubclass(value_type, base_type)), None)
