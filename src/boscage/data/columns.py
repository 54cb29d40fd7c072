"""Describe one column of a schema, and encode its values as numbers.

A categorical column with n categories encodes to 0 .. n - 1 in the sorted order of the categories, to n for a category
that was not seen at fit, and to NaN for a missing value.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.code_lookup import check_codes, look_up_codes
from boscage.data.string_columns import open_string_column
from boscage.data.string_interning import Vocabulary
from boscage.data.values import (
    Category,
    ColumnKind,
    ColumnValues,
    FactorizedValues,
    NumericValues,
    UnreadableColumnError,
    get_scalar_kind,
    scalar_to_seconds,
    to_numeric_category,
    to_text_category,
)

NUMERIC_KINDS = frozenset({"number", "boolean", "empty"})
_CATEGORIZABLE_KINDS = NUMERIC_KINDS | {"category"}
_KIND_DESCRIPTIONS = {"number": "numbers", "boolean": "booleans", "datetime": "dates", "duration": "durations"}
_MAX_EXACT_FLOAT32_INTEGER = 2**24


@dataclass(unsafe_hash=True)  # never mutated, but a frozen dataclass takes five times as long to construct
class Column:
    """The name, kind and categories of a fitted column.

    `name` is None if columns are matched by position. `categories` are sorted, and either all strings or all numbers.
    `is_pandas_categorical` records that a third-party member estimator received the column with that dtype at fit.
    `time_zone` is the zone of a datetime column at fit, or None for UTC. It affects only calendar features.
    `is_pruned` records that a model file omitted unused categories, which therefore encode as unseen.
    """

    name: str | None
    kind: ColumnKind
    categories: tuple[Category, ...] = ()
    is_pandas_categorical: bool = field(default=False, compare=False, repr=False)
    time_zone: str | None = field(default=None, repr=False)
    is_pruned: bool = field(default=False, compare=False, repr=False)

    @property
    def is_text(self) -> bool:
        return self.kind == "category" and isinstance(self.categories[0], str)

    @classmethod
    def infer_and_encode(cls, name: str | None, values: ColumnValues, categorical: bool) -> tuple[Column, NDArray[Any]]:
        """Infer a column from its training `values`, and return it with the encoded values.

        `categorical` is True if the user selected the column as categorical. It must then be read with `factorize`.
        """
        if isinstance(values, FactorizedValues):
            kinds = values.get_kinds()
            if kinds and (
                values.is_declared_categorical
                or kinds == {"category"}
                or (categorical and kinds <= _CATEGORIZABLE_KINDS)
            ):
                categories = _canonicalize_categories(values, as_text=not kinds <= NUMERIC_KINDS)
                # Unlike a set, a dict preserves the order, which is often sorted already.
                unique_categories = [category for category in dict.fromkeys(categories) if category is not None]
                column = cls(name, "category", tuple(sorted(unique_categories)))
                return column, look_up_codes(column._encode_categories(categories), values.codes)
            values = values.to_numeric()
        if _is_all_missing(values):
            return cls(name, "empty"), values.array
        if categorical:
            raise UnreadableColumnError(
                f"holds {_KIND_DESCRIPTIONS[values.kind]}, which cannot be categories. "
                "Remove it from categorical_features."
            )
        return cls(name, values.kind), values.array

    def encode(self, values: ColumnValues) -> NDArray[Any]:
        """Encode `values` as at fit. Raises UnreadableColumnError if their kind is incompatible with this column's."""
        if self.kind == "category" and isinstance(values, FactorizedValues):
            self._check_category_kinds(values)
            categories = _canonicalize_categories(values, self.is_text)
            return look_up_codes(self._encode_categories(categories), values.codes)
        numeric = values.to_numeric() if isinstance(values, FactorizedValues) else values
        if numeric.kind == self.kind or {numeric.kind, self.kind} <= NUMERIC_KINDS or _is_all_missing(numeric):
            return numeric.array
        raise self._create_kind_mismatch_error(_KIND_DESCRIPTIONS[numeric.kind])

    def encode_strings(self, native_column: Any) -> NDArray[Any] | None:
        """Return the result of `encode` for a column of a `FrameAdapter`, without factorizing it.

        Returns None if this fast path does not apply. It requires strings both here and in `native_column`.
        """
        if not self.is_text:
            return None
        string_column = open_string_column(native_column)
        if string_column is None:
            return None
        if isinstance(string_column.strings, list):
            encoded = self._encode_categories(string_column.strings)
        else:
            codes = self._vocabulary.find_codes(string_column.strings)
            if codes is None:
                return None
            encoded = look_up_codes(_append_nan(np.arange(len(self.categories) + 1, dtype=self._code_dtype)), codes)
        if string_column.codes is None:
            return encoded
        check_codes(string_column.codes, len(encoded))
        return look_up_codes(_append_nan(encoded), string_column.codes)

    def encode_scalar(self, value: Any) -> float | None:
        """Return the result of `encode` for a single value, or None if only `encode` can decide."""
        kind = get_scalar_kind(value)
        if kind == "empty" or (kind and value != value):
            return math.nan
        if self.kind == "category":
            has_category_kind = kind == "category" if self.is_text else kind in NUMERIC_KINDS
            if has_category_kind:
                category = to_text_category(value) if kind == "category" else to_numeric_category(value)
                return self._code_by_category.get(category, len(self.categories))
        elif self.kind in NUMERIC_KINDS and kind in NUMERIC_KINDS:
            return float(value)
        elif kind == self.kind:
            return scalar_to_seconds(value)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit the cached lookup tables.
        return Column, (
            self.name,
            self.kind,
            self.categories,
            self.is_pandas_categorical,
            self.time_zone,
            self.is_pruned,
        )

    @cached_property
    def _code_by_category(self) -> dict[Category | None, float]:
        return {None: math.nan} | dict(zip(self.categories, itertools.count()))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.categories)  # type: ignore[arg-type]

    @property
    def _code_dtype(self) -> type[np.floating]:
        return np.float32 if len(self.categories) <= _MAX_EXACT_FLOAT32_INTEGER else np.float64

    def _encode_categories(self, categories: list[Category | None]) -> NDArray[Any]:
        codes = map(self._code_by_category.get, categories, itertools.repeat(len(self.categories)))
        return np.fromiter(codes, self._code_dtype, len(categories))

    def _check_category_kinds(self, values: FactorizedValues) -> None:
        """Reject non-numeric `values` for numeric categories, and numeric `values` for string categories."""
        kinds = values.get_kinds()
        if not self.is_text and not kinds <= NUMERIC_KINDS:
            example = values.find_example(next(iter(kinds - NUMERIC_KINDS)))
            raise self._create_kind_mismatch_error(f"values such as {example!r}")
        if self.is_text and kinds and kinds <= NUMERIC_KINDS:
            # Numbers cannot identify strings, since 123 may have been "00123". The exception is a categorical dtype
            # that mixed both at fit, such as 1, 2, "3+".
            is_unused = self.is_pruned and len(self.categories) == 1
            if values.is_declared_categorical and (
                is_unused or self._code_by_category.keys() >= set(_canonicalize_categories(values, as_text=True))
            ):
                return
            raise self._create_kind_mismatch_error("numbers" if "number" in kinds else "booleans")

    def _create_kind_mismatch_error(self, actual: str) -> UnreadableColumnError:
        expected = "text" if self.is_text else _KIND_DESCRIPTIONS.get(self.kind, "numbers")
        return UnreadableColumnError(f"holds {actual}, but held {expected} at fit. Convert it to {expected}.")


def _append_nan(table: NDArray[Any]) -> NDArray[Any]:
    """Extend a lookup table so that the code -1 maps to NaN."""
    return np.concatenate([table, [np.nan]], dtype=table.dtype)


def _is_all_missing(values: NumericValues) -> bool:
    array = values.array
    return not len(array) or bool(array.dtype.kind == "f" and np.isnan(array[0]) and np.isnan(array).all())


def _canonicalize_categories(values: FactorizedValues, as_text: bool) -> list[Category | None]:
    """Return `values.unique_values` as built-in strings or numbers. The result may contain duplicates."""
    if set(map(type, values.unique_values)) <= {str if as_text else int, type(None)}:
        return values.unique_values
    to_category = to_text_category if as_text else to_numeric_category
    return [None if value is None else to_category(value) for value in values.unique_values]
