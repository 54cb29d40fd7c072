"""Choose how many folds and rows a fit uses, so that a large table or a short time limit stays tractable."""

import math

import numpy as np

from boscage.data.table import SparseTable
from boscage.estimators.auto.candidate import count_outputs, sample_row_indices
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.meta.folds import Fold, MemberDataset

# Fractions of the time limit.
FOLD_START_CUTOFF = 0.6  # no fold starts later
MAX_FOLD_FIT_FRACTION = 0.35  # the allowance of one candidate on one fold
FIT_STOP_CUTOFF = 0.95  # all fitting stops

# Further folds are skipped once the test rows reach all three counts.
_MIN_TEST_ELEMENTS = 12_000  # rows times outputs; enough to estimate a dozen ensemble weights
_MIN_MINORITY_TEST_ROWS = 600  # of the rarer class in binary classification
_MIN_TEST_ROWS = 2_000

_MIN_FOLD_ROWS = 2_000  # neither side of a fold is subsampled below this
_MAX_TRAIN_ROWS = 500_000
_ELEMENTS_PER_CORE_SECOND = 100_000  # rows times columns times outputs, per core and second of the time limit
_ROW_COST_EXPONENT = 1.3  # above 1, because more rows also need more boosting iterations
_FULL_REFIT_COST_FACTOR = 3.0  # of a refit at the default learning rate, relative to one at the folds' rate
_MIN_REFIT_ROW_RATIO = 1.2  # a refit at the folds' learning rate must have this many times a fold's rows


def plan_folds(
    folds: list[Fold],
    data: MemberDataset,
    metric: SelectionMetric,
    use_all_folds: bool,
    core_seconds: float,
    seed: int,
) -> list[Fold]:
    """Return the folds that can be both fitted and scored, subsampled to a budget of `core_seconds`."""
    table = data.X.table
    effective_column_count: float = table.n_columns
    if isinstance(table, SparseTable):
        # Boosting a sparse table is cheap, but some candidates densify a few hundred of its columns.
        effective_column_count = min(table.n_columns, 100 + table.matrix.nnz / table.n_rows)
    element_budget = _ELEMENTS_PER_CORE_SECOND * core_seconds
    row_budget = element_budget / max(effective_column_count, 10) / count_outputs(data.n_classes)
    max_train_rows = min(max(row_budget, _MIN_FOLD_ROWS), _MAX_TRAIN_ROWS)
    max_test_rows = max(max_train_rows / 5, _MIN_FOLD_ROWS)

    planned_folds: list[Fold] = []
    test_targets: list[np.ndarray] = []
    for train_rows, test_rows in folds:
        train_targets = data.targets[train_rows]
        if data.n_classes:
            # Every candidate assigns the same probability to a class that is absent from its training rows.
            test_rows = test_rows[np.isin(data.targets[test_rows], train_targets)]
            is_trainable = np.ptp(train_targets) > 0
        else:
            is_trainable = train_targets.any() or not metric.has_log_link
        if not (is_trainable and len(test_rows)):
            continue
        fold = Fold(
            sample_row_indices(train_rows, data, max_train_rows, seed),
            sample_row_indices(test_rows, data, max_test_rows, seed),
        )
        planned_folds.append(fold)
        test_targets.append(data.targets[fold.test])
        if not use_all_folds and _has_enough_test_rows(np.concatenate(test_targets), data.n_classes):
            break
    if not planned_folds:
        raise ValueError(
            "No fold of cv can be both fitted and scored: y has too few rows of each class, or too few targets "
            "above 0. Add rows, or change cv."
        )
    return planned_folds


def _has_enough_test_rows(test_targets: np.ndarray, n_classes: int) -> bool:
    if n_classes == 2 and np.bincount(test_targets, minlength=2).min() < _MIN_MINORITY_TEST_ROWS:
        return False
    row_count = len(test_targets)
    return row_count * count_outputs(n_classes) >= _MIN_TEST_ELEMENTS and row_count >= _MIN_TEST_ROWS


def plan_refit(
    row_count: int, fold_row_count: float, relative_budget: float, large_fold_model_count: int
) -> tuple[int, bool]:
    """Return the refit's row count, or 0 to skip it, and whether it must use the folds' learning rate.

    `relative_budget` is the available time as a multiple of one fold's fit time. Unless a full refit fits in it, two or
    more fold models that were trained on most rows (`large_fold_model_count`) take the place of the refit.
    """
    if relative_budget >= _FULL_REFIT_COST_FACTOR * (row_count / fold_row_count) ** _ROW_COST_EXPONENT:
        return row_count, False
    max_row_ratio = max(relative_budget, 0) ** (1 / _ROW_COST_EXPONENT)
    refit_row_count = min(math.floor(fold_row_count * max_row_ratio), row_count)
    if refit_row_count > _MIN_REFIT_ROW_RATIO * fold_row_count and large_fold_model_count < 2:
        return refit_row_count, True
    return 0, True
