"""Define the interface between the model search and the candidates of the portfolio.

A candidate's *learner* maps a `FitContext` (one fold, or all rows for a refit) and a `FitRequest` to a `FitResult`. On
a fold it may use the test rows to choose its *tuned value*: the one hyperparameter that it tunes, such as the amount of
boosting. A refit has no test rows, and receives the mean tuned value of the folds. Learners that need a ranking of the
columns take it from the *importance model*, a small booster fitted on the context's training rows.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from boscage.data.schema import EncodedTable
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.boosting.defaults import WIDE_COLUMNS
from boscage.estimators.boosting.estimators import GradientBoostingClassifier, GradientBoostingRegressor
from boscage.estimators.boosting.feature_engineering import find_derivable_columns
from boscage.estimators.meta.ensemble_selection import compute_mean_loss
from boscage.estimators.meta.folds import MemberDataset
from boscage.jit.structs import Floats, Ints

CachedValue = TypeVar("CachedValue")

_IMPORTANCE_MODEL_ELEMENTS = 2_000_000  # rows times columns


class FitRequest(NamedTuple):
    """The arguments of one call of a learner, other than the data. The last three apply to refits only."""

    candidate_name: str  # the key in the portfolio
    core_count: int
    is_past_deadline: Callable[[], bool]
    tuned_value: float | None = None  # the mean over the folds
    row_ratio: float = 1.0  # the refit's training rows divided by a fold's
    uses_fold_schedule: bool = False  # to save time, use a fold's learning rate or tree count


class FitResult(NamedTuple):
    model: Any  # has `predict_encoded(X, core_count)`; None if a refit ran out of time
    tuned_value: float = 0.0


@dataclass(frozen=True, eq=False)
class FitContext:
    """The data of one fold or of the refit, and a cache that all candidates share.

    The classes in the training rows are renumbered from 0. `class_indices` maps each to its index in the ensemble.
    """

    train_data: MemberDataset
    test_data: MemberDataset | None
    class_indices: Ints
    metric: SelectionMetric
    seed: int
    _cache: dict[Any, Any] = field(default_factory=dict)
    _cache_locks: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def from_datasets(
        cls, train_data: MemberDataset, test_data: MemberDataset | None, metric: SelectionMetric, seed: int
    ) -> Self:
        """Build a context and renumber its classes. Every class of `test_data` must occur in `train_data`."""
        if not train_data.n_classes:
            return cls(train_data, test_data, np.empty(0, np.int64), metric, seed)
        class_indices = np.flatnonzero(np.bincount(train_data.targets))

        def renumber_classes(data: MemberDataset) -> MemberDataset:
            return replace(data, targets=class_indices.searchsorted(data.targets), n_classes=len(class_indices))

        test_data = None if test_data is None else renumber_classes(test_data)
        return cls(renumber_classes(train_data), test_data, class_indices, metric, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cache, because locks cannot be pickled."""
        return FitContext, (self.train_data, self.test_data, self.class_indices, self.metric, self.seed)

    @property
    def n_rows(self) -> int:
        return len(self.train_data.targets)

    @property
    def n_outputs(self) -> int:
        return count_outputs(self.train_data.n_classes)

    def sample_train_data(self, row_count: float) -> MemberDataset:
        """Return about `row_count` training rows, or all of them if there are no more."""
        if row_count >= self.n_rows:
            return self.train_data
        rows = sample_row_indices(np.arange(self.n_rows), self.train_data, row_count, self.seed)
        return self.train_data.select_rows(rows)

    def compute_test_loss(self, predictions: Floats) -> float:
        assert self.test_data is not None
        return compute_mean_loss(predictions, self.test_data.targets, self.metric.loss, self.test_data.weights)

    def get_or_compute(self, function: Callable[["FitContext", int], CachedValue], core_count: int) -> CachedValue:
        """Return `function(self, core_count)`, computed once for all candidates and threads."""
        with self._cache_locks.setdefault(function, threading.Lock()):
            if function not in self._cache:
                self._cache[function] = function(self, core_count)
            return self._cache[function]

    def get_feature_importances(self, core_count: int) -> Floats:
        return self.get_or_compute(fit_importance_model, core_count).feature_importances_

    def rank_columns(self, core_count: int) -> Ints:
        """Return the column indices in order of decreasing importance."""
        return np.argsort(-self.get_feature_importances(core_count), kind="stable")

    def fit_booster(
        self, data: MemberDataset, parameters: dict[str, Any], core_count: int, **fit_arguments: Any
    ) -> Any:
        """Fit a booster on `data`. `parameters` override the context's seed and loss.

        If the booster uses target encoding, it receives `data.groups`, so that a group stays in one encoding fold.
        """
        booster_class: Any = GradientBoostingClassifier if data.n_classes else GradientBoostingRegressor
        parameters = {"random_state": self.seed} | self.metric.booster_parameters | parameters
        booster = booster_class(**parameters, n_jobs=core_count)
        if data.groups is not None and np.ptp(data.groups) and _has_high_cardinality_column(data.X):
            fit_arguments["groups"] = data.groups
        return booster.fit(data.X, data.targets, data.weights, times=False, **fit_arguments)

    def get_small_booster_parameters(self) -> dict[str, Any]:
        """Return the parameters of a cheap booster for ranking columns."""
        iteration_count = max(60 // max(self.n_outputs // 2, 1), 6)
        return {"n_estimators": iteration_count, "learning_rate": 0.2, "max_leaf_nodes": 24, "colsample_bynode": 0.5}


class Candidate(NamedTuple):
    """One entry of the portfolio."""

    learner: Callable[[FitContext, FitRequest], FitResult]
    keeps_fold_models: bool = False  # for learners whose averaged fold models beat a single refit


def fit_importance_model(context: FitContext, core_count: int) -> Any:
    """Fit the small booster that ranks the columns, on a sample of the training rows."""
    row_count = np.clip(_IMPORTANCE_MODEL_ELEMENTS / context.train_data.X.table.n_columns, 5_000, 100_000)
    parameters = context.get_small_booster_parameters()
    if is_wide(context.train_data):
        parameters["max_bins"] = 16
    return context.fit_booster(context.sample_train_data(row_count), parameters, core_count)


def is_wide(data: MemberDataset) -> bool:
    """Return whether the table has at least `WIDE_COLUMNS` columns.

    Of the tree candidates, only the default booster then reads every column, which makes it by far the slowest.
    """
    return bool(data.X.table.n_columns >= WIDE_COLUMNS)


def count_outputs(n_classes: int) -> int:
    """Return the number of raw scores per row: one per class if there are more than two, and otherwise one."""
    return n_classes if n_classes > 2 else 1


def sample_row_indices(rows: Ints, data: MemberDataset, row_count: float, seed: int) -> Ints:
    """Return a random subset of about `row_count` of `rows`, in their original order.

    The subset has at least one row of each stratum: each class or, in regression, the targets above 0 and the others.
    """
    if row_count >= len(rows):
        return rows
    permutation = np.random.default_rng(seed).permutation(len(rows))
    strata = data.targets[rows] if data.n_classes else (data.targets[rows] > 0).astype(np.intp)
    first_of_stratum = np.full(strata.max() + 1, -1)
    first_of_stratum[strata[permutation[::-1]]] = permutation[::-1]  # the last write to an index wins
    return rows[np.union1d(permutation[: int(row_count)], first_of_stratum[first_of_stratum >= 0])]


def _has_high_cardinality_column(X: EncodedTable) -> bool:
    return bool(find_derivable_columns(X.schema, np.zeros(len(X.schema.columns), bool))[0])
