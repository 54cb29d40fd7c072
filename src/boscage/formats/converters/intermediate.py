"""The intermediate representation that every reader produces, in which all numeric splits compare with `<=`.

The converters use these terms:

code           The integer by which the source library's trees identify a category.
categories     The values of a categorical column, in the order of their codes.
missing range  A closed interval of values that the source library treats as missing.
code bounds    For a categorical column whose codes are split like numbers: the largest number below all codes, and
               then, for each code but the last, the largest number that every split routes like that code.
link           The name of the function that maps the sum of the trees to the prediction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from boscage.jit.structs import Bools, Floats, Floats2D, Ints

Library: TypeAlias = Literal["LightGBM", "XGBoost", "scikit-learn"]
Link: TypeAlias = Literal["identity", "log", "logit", "softmax", "softplus", "sorted", "sqrt", "step"]

MAX_COLUMNS = 10_000_000
MAX_OUTPUTS = 100_000

_FLOAT32_OVERFLOW = 2.0**128  # rounding to float32 treats infinity as this power of two


class ConversionError(ValueError):
    """The model cannot be represented, or its file cannot be read."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportedTree:
    """One tree, as arrays indexed by node.

    The root is node 0, and a leaf has a negative left child. Unreachable nodes are allowed.
    """

    left_children: Ints
    right_children: Ints
    features: Ints
    thresholds: Floats  # a row goes left if its float64 value is at most the threshold
    missing_left: Bools
    gains: Floats
    weights: Floats
    values: Floats2D
    category_sets: dict[int, Ints] = field(default_factory=dict)  # the codes that go left, by categorical split node
    first_output: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportedModel:
    """A model that predicts `inverse_link(slope * (baseline + sum of the trees) / n_averaged)`."""

    library: Library
    n_columns: int
    feature_names: Sequence[str] | None
    categories: dict[int, list[Any]] = field(default_factory=dict)  # by column index
    code_bounds: dict[int, Floats] = field(default_factory=dict)  # by column index
    missing_range: tuple[float, float] = (np.inf, -np.inf)  # empty by default
    missing_range_columns: Sequence[int] = ()
    trees: list[ImportedTree]
    baseline: Floats
    n_averaged: int = 1
    slope: float = 1.0
    link: Link = "identity"
    classes: NDArray[Any] | list[NDArray[Any]] | None = None  # a list if there are several targets
    positive_at_zero: bool = False  # whether a score of exactly 0 predicts the second of two classes


def widen_float32_thresholds(thresholds: NDArray[np.floating]) -> Floats:
    """Return, for each threshold, the largest float64 `x` for which `float32(x) <= threshold`."""
    with np.errstate(over="ignore"):
        lower = thresholds.astype(np.float32)
        lower = np.where(lower > thresholds, np.nextafter(lower, -np.inf), lower)
        upper = np.nextafter(lower, np.inf)
        midpoints = np.clip(np.array([lower, upper], np.float64), -_FLOAT32_OVERFLOW, _FLOAT32_OVERFLOW).mean(axis=0)
        widened = np.where(midpoints.astype(np.float32) == lower, midpoints, np.nextafter(midpoints, -np.inf))
    return np.where(lower == np.inf, np.inf, widened)


def decode_bitset(words: NDArray[np.uint32]) -> Ints:
    """Return the indices of the set bits in `words`."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def check_convertible(condition: Any, description: str) -> None:
    """Raise `ConversionError` with the message "Cannot convert {description}." unless `condition` is true."""
    if not condition:
        raise ConversionError(f"Cannot convert {description}.")
