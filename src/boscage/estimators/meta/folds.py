"""Hold the training data of members, and split its rows into cross-validation folds.

A *fold* is a pair of training rows and test rows. The *out-of-fold* prediction of a row is the mean over the folds that
test it. It is NaN if no fold does, as for the earliest rows under a forward-only splitter.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from boscage.data.duplicates import find_copy_groups
from boscage.data.indexing import encode_if_possible, select_subset
from boscage.data.schema import EncodedTable
from boscage.data.splitting import RowSplitter
from boscage.data.targets import encode_groups
from boscage.data.time_order import TimeOrder, resolve_time_order
from boscage.estimators.base import check_condition
from boscage.estimators.meta.executor import set_n_jobs
from boscage.estimators.meta.members import fit_member, get_group_keywords, get_time_keywords, index_fit_parameter
from boscage.estimators.validation import NONE, Constraint, IntegerRange
from boscage.jit.structs import Floats, Int32s, Ints

_DEFAULT_FOLD_COUNT = 5
_MIN_ELEMENTS_FOR_THREADS = 2**14

FOLD_COUNT_CONSTRAINT = NONE | IntegerRange(2)
CV_CONSTRAINT = (
    FOLD_COUNT_CONSTRAINT
    | Constraint("a splitter", lambda cv: hasattr(cv, "split") and not isinstance(cv, str | bytes | type))
    | Constraint(
        "a list of (train, test) rows", lambda cv: isinstance(cv, Iterable) and not isinstance(cv, str | bytes)
    )
)


class Fold(NamedTuple):
    """The indices of the training rows and the test rows of one fold."""

    train: Ints
    test: Ints


@dataclass(frozen=True)
class MemberDataset:
    """The arguments of a member's `fit`.

    `X` is None or in a form that `select_subset` accepts. For classification, `targets` holds class indices.
    """

    X: Any
    targets: NDArray[Any]
    n_classes: int = 0  # 0 for regression
    weights: Floats | None = None
    groups: Int32s | None = None
    params: dict[str, Any] = field(default_factory=dict)  # additional keyword arguments of `fit`
    times: Floats | None = None
    allows_time_inference: bool = True  # False if the user passed `times=False`
    copy_groups: Int32s | None = None  # equal for the copies of a row; members detect copies themselves

    @property
    def split_groups(self) -> Int32s | None:
        """The codes of the rows that a split must keep together: the user's groups, or else the copies."""
        return self.copy_groups if self.groups is None else self.groups

    @property
    def is_too_small_for_threads(self) -> bool:
        """Whether a fit spends most of its time in Python, so that concurrent fits would only contend for the GIL."""
        n_columns = self.X.table.n_columns if isinstance(self.X, EncodedTable) else math.prod(self.X.shape[1:])
        return len(self.targets) * n_columns < _MIN_ELEMENTS_FOR_THREADS

    def with_split_constraints(
        self, X: Any, times: Any, detects_copies: bool = True, infers_order: bool = True
    ) -> tuple["MemberDataset", TimeOrder]:
        """Return the dataset with its copies and its time order, from `X` and the argument `times` of `fit`.

        With `groups`, neither is inferred from `X`.
        """
        encoded = encode_if_possible(X) if self.groups is None and (detects_copies or infers_order) else None
        order = resolve_time_order(times, len(self.targets), encoded if infers_order else None)
        copies = find_copy_groups(encoded.table, self.targets, self.weights) if encoded and detects_copies else None
        return replace(self, times=order.times, allows_time_inference=times is None, copy_groups=copies), order

    def create_folds(self, cv: Any, X: Any, groups: Any, seed: int) -> list[Fold]:
        """Return `make_folds` of these rows. A splitter receives the user's `X` and `groups`, and not the copies."""
        groups = self.split_groups if FOLD_COUNT_CONSTRAINT.is_satisfied_by(cv) else groups
        return make_folds(cv, X, self.targets, bool(self.n_classes), groups, seed, self.weights, self.times)

    def select_rows(self, rows: Ints, columns: Ints | None = None) -> "MemberDataset":
        """Return the dataset restricted to `rows`, with `X` also restricted to `columns` unless that is None."""
        n_rows = len(self.targets)
        return replace(
            self,
            X=None if self.X is None else select_subset(self.X, rows, columns),
            targets=self.targets[rows],
            weights=index_fit_parameter(self.weights, rows, n_rows),
            groups=index_fit_parameter(self.groups, rows, n_rows),
            times=index_fit_parameter(self.times, rows, n_rows),
            copy_groups=index_fit_parameter(self.copy_groups, rows, n_rows),
            params={name: index_fit_parameter(value, rows, n_rows) for name, value in self.params.items()},
        )

    def fit_clone(self, base_estimator: Any, name: int | str, core_count: int) -> Any:
        """Return a clone of `base_estimator` fitted on this dataset. It receives groups and times if it uses them."""
        member = clone(base_estimator)
        set_n_jobs(member, core_count)
        group_params = {} if self.groups is None else dict.fromkeys(get_group_keywords(member), self.groups)
        params = group_params | self.get_time_arguments(member) | self.params
        return fit_member(member, name, self.X, self.targets, self.weights, **params)

    def get_time_arguments(self, estimator: Any) -> dict[str, Any]:
        """Return the keyword arguments that give the `fit` of `estimator` the time order, or disable its inference."""
        has_eval_set = any(name.endswith("eval_set") for name in self.params)
        if has_eval_set or (self.times is None and self.allows_time_inference):
            return {}
        return dict.fromkeys(get_time_keywords(estimator), False if self.times is None else self.times)


def make_folds(
    cv: Any,
    X: Any,
    targets: NDArray[Any],
    is_classification: bool,
    groups: Any = None,
    seed: int = 0,
    weights: Floats | None = None,
    times: Floats | None = None,
) -> list[Fold]:
    """Return the folds for `cv`: a number of shuffled folds (None means 5), a splitter, or (train, test) pairs.

    Only a splitter reads `X`. No fold trains on a row or a group that it tests, and no fold contains a row of weight 0.
    With `times`, a number gives folds that each test one period and train on the earlier ones, the latest first.
    """
    if not CV_CONSTRAINT.is_satisfied_by(cv):
        raise ValueError(f"cv must be {CV_CONSTRAINT.description}; got {cv!r}.")
    n_rows = len(targets)
    row_units = np.arange(n_rows, dtype=np.int32) if groups is None else encode_groups(groups, n_rows)
    has_weight = np.ones(n_rows, bool) if weights is None else weights > 0

    if FOLD_COUNT_CONSTRAINT.is_satisfied_by(cv):
        rows = np.flatnonzero(has_weight)
        strata = targets[rows] if is_classification else np.zeros(len(rows), np.int32)
        row_groups = None if groups is None else row_units[rows]
        splitter = RowSplitter(strata, seed, row_groups, index_fit_parameter(times, rows, n_rows))
        masks = splitter.create_folds(int(cv or _DEFAULT_FOLD_COUNT))
        if times is not None:
            masks = [mask for mask in reversed(masks) if mask.train.any() and mask.test.any()]
            check_condition(masks, "times leaves no later rows or groups to test on. Omit times, or groups.")
        elif len(masks) < 2:
            unit_name = "sample" if groups is None else "group"
            raise ValueError(f"Cross-validation requires at least two {unit_name}s; got only 1 {unit_name}.")
        return [Fold(rows.compress(train), rows.compress(test)) for train, test in masks]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")  # `_create_disjoint_fold` applies it
        splits = list(cv.split(X, targets, groups) if hasattr(cv, "split") else cv)
    folds = [
        _create_disjoint_fold(_parse_fold_rows(train, has_weight), _parse_fold_rows(test, has_weight), row_units)
        for train, test in splits
    ]
    folds = [fold for fold in folds if len(fold.test)]
    check_condition(folds, "cv yielded no fold with test rows. A generator is exhausted after one use, so pass a list.")
    return folds


def restrict_folds(folds: Sequence[Fold], is_kept: NDArray[np.bool_]) -> list[Fold]:
    """Reindex `folds` for the table of the rows where `is_kept`, and drop those left without training or test rows."""
    new_indices = np.cumsum(is_kept) - 1
    restricted = (Fold(new_indices[train[is_kept[train]]], new_indices[test[is_kept[test]]]) for train, test in folds)
    return [fold for fold in restricted if len(fold.train) and len(fold.test)]


def _parse_fold_rows(rows: Any, has_weight: NDArray[np.bool_]) -> Ints:
    """Return the indices of those of `rows` (indices or a boolean mask) that have a positive weight."""
    rows = np.asarray(rows)
    n_rows = len(has_weight)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows & has_weight)
    is_index_array = rows.ndim == 1 and (not len(rows) or rows.dtype.kind in "iu")
    if not (is_index_array and ((rows >= 0) & (rows < n_rows)).all()):
        raise ValueError(f"cv must yield row indices from 0 to {n_rows - 1}, or boolean masks of length {n_rows}.")
    rows = rows.astype(np.int64)
    return rows[has_weight[rows]]


def _create_disjoint_fold(train: Ints, test: Ints, row_units: NDArray[np.integer]) -> Fold:
    """Return a fold without the training rows whose group is also tested.

    A splitter that ignores groups, such as a forward-only one, may split a few groups across both sets. Raise
    `ValueError` if that affects more than half of the training rows.
    """
    check_condition(len(train), "cv yielded a fold with no rows to train on.")
    is_tested = np.zeros(len(row_units), bool)
    is_tested[test] = True
    check_condition(
        not is_tested[train].any(), "cv yielded a fold that trains on rows that it tests. The sets must be disjoint."
    )
    disjoint_train = train[~np.isin(row_units[train], row_units[test])]
    check_condition(
        2 * len(disjoint_train) >= len(train),
        "cv puts most groups on both sides of a fold. Use a number of folds or a group splitter, or omit groups.",
    )
    return Fold(disjoint_train, np.flatnonzero(is_tested))
