"""Validate estimator parameters, and parse those that refer to columns or classes."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from boscage.data.schema import Schema
from boscage.jit.structs import Floats, Int32s, Ints
from boscage.numerics.fixed_point import compute_exact_bincount

_SEED_LIMIT = 2**63  # exclusive


@dataclass(frozen=True)
class Constraint:
    """The set of valid values of a parameter. `a | b` is the union of two constraints.

    `description` completes the sentence "The parameter must be ..." in error messages.
    """

    description: str
    is_satisfied_by: Callable[[Any], bool]

    def __or__(self, other: "Constraint") -> "Constraint":
        return Constraint(
            f"{self.description} or {other.description}",
            lambda value: self.is_satisfied_by(value) or other.is_satisfied_by(value),
        )


class IntegerRange(Constraint):
    """Integers from `minimum` to `maximum`, both inclusive. Booleans are rejected."""

    def __init__(self, minimum: int, maximum: float = math.inf) -> None:
        description = f"an integer from {minimum} to {maximum:,}" if maximum < math.inf else f"an integer >= {minimum}"
        super().__init__(description, lambda value: _is_number(value, Integral) and minimum <= value <= maximum)


class RealInterval(Constraint):
    """Real numbers in `interval`, which is written in mathematical notation such as "(0, 1]". Booleans are rejected."""

    def __init__(self, interval: str) -> None:
        low, high = map(float, interval[1:-1].split(","))
        closed_bounds = [bound for bound, bracket in ((low, interval[0]), (high, interval[-1])) if bracket in "[]"]
        super().__init__(
            f"a number in {interval}",
            lambda value: _is_number(value, Real) and (low < value < high or value in closed_bounds),
        )


class StringOptions(Constraint):
    """Any one of the strings in `options`."""

    def __init__(self, *options: str) -> None:
        super().__init__(" or ".join(map(repr, options)), lambda value: isinstance(value, str) and value in options)


AUTO = StringOptions("auto")
NONE = Constraint("None", lambda value: value is None)
BOOLEAN = Constraint("True or False", lambda value: isinstance(value, bool | np.bool_))
CALLABLE = Constraint("a function", callable)
DEVICE = Constraint(
    "'cpu', 'cuda' or 'cuda:N'",
    lambda value: isinstance(value, str) and bool(re.fullmatch("cpu|cuda(:[0-9]+)?", value)),
)
FRACTION = RealInterval("(0, 1]")
_CLASS_WEIGHT = RealInterval("[0, 1e20]")


def check_parameters(estimator: Any, constraints: Mapping[str, Constraint]) -> None:
    """Raise `ValueError` for the first parameter of `estimator` that violates its entry in `constraints`."""
    for name, constraint in constraints.items():
        value = getattr(estimator, name)
        if not constraint.is_satisfied_by(value):
            raise ValueError(f"{type(estimator).__name__}'s {name} must be {constraint.description}; got {value!r}.")


def resolve_seed(random_state: Any) -> int:
    """Return a seed in [0, 2**63): `random_state` itself if it is an integer, and otherwise a draw from it."""
    if _is_number(random_state, Integral) and 0 <= random_state < _SEED_LIMIT:
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(_SEED_LIMIT))
    if not isinstance(random_state, np.random.RandomState | None):
        raise ValueError(
            f"random_state must be None, an integer in [0, 2**63) or a NumPy random generator; got {random_state!r}."
        )
    return int(check_random_state(random_state).randint(_SEED_LIMIT, dtype=np.int64))


def parse_monotonic_constraints(monotonic_cst: Any, schema: Schema) -> Ints:
    """Return the direction (-1, 0 or 1) of each column, from None, a sequence or a mapping keyed by column."""
    directions = np.zeros(len(schema.columns), np.int64)
    if monotonic_cst is None:
        return directions
    is_mapping = isinstance(monotonic_cst, Mapping)
    if not is_mapping and np.shape(monotonic_cst) != directions.shape:
        raise ValueError(
            f"monotonic_cst must be a dict keyed by column or a list of {len(directions)} directions; "
            f"got a {type(monotonic_cst).__name__} of shape {np.shape(monotonic_cst)}."
        )
    for column, direction in monotonic_cst.items() if is_mapping else enumerate(monotonic_cst):
        column_index = schema.get_column_index(column)
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst for column {column!r} must be -1, 0 or 1; got {direction!r}.")
        if direction and schema.columns[column_index].kind == "category":
            raise ValueError(f"Column {column!r} is categorical, so it has no order. Remove it from monotonic_cst.")
        directions[column_index] = direction
    return directions


def parse_interaction_constraints(interaction_cst: Any, schema: Schema) -> list[list[int]] | int:
    """Return the groups of column indices that may interact, or the maximum interaction size (0 means unlimited)."""
    max_interaction_sizes = {None: 0, "no_interactions": 1, "pairwise": 2}
    if isinstance(interaction_cst, str | None) and interaction_cst in max_interaction_sizes:
        return max_interaction_sizes[interaction_cst]
    is_group_list = isinstance(interaction_cst, list | tuple) and all(
        isinstance(group, Iterable) and not isinstance(group, str) for group in interaction_cst
    )
    if not is_group_list:
        raise ValueError(
            f"interaction_cst must be 'pairwise', 'no_interactions' or lists of columns; got {interaction_cst!r}."
        )
    return [[schema.get_column_index(column) for column in group] for group in interaction_cst]


def compute_class_weights(
    class_weight: Any, classes: np.ndarray, class_codes: Int32s, sample_weights: Floats | None
) -> Floats:
    """Return the weight of each of `classes`. "balanced" equalizes the total sample weight of the classes."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = compute_exact_bincount(class_codes, sample_weights, len(classes))
        return np.divide(totals.sum() / np.count_nonzero(totals), totals, out=np.zeros(len(totals)), where=totals > 0)
    if not isinstance(class_weight, Mapping) or not all(map(_CLASS_WEIGHT.is_satisfied_by, class_weight.values())):
        raise ValueError(
            f"class_weight must be 'balanced' or a dict that maps labels to {_CLASS_WEIGHT.description}; "
            f"got {class_weight!r}."
        )
    labels = classes.tolist()
    # A cross-validation fold may lack a class, so an unknown key is an error only if some class also has no key.
    unknown_labels = class_weight.keys() - labels
    if unknown_labels and labels - class_weight.keys():
        raise ValueError(
            f"class_weight has the key {unknown_labels.pop()!r}, which is not among the classes {labels[:20]}."
        )
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)
