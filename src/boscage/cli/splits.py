"""Split labelled rows into training and test sets on which a model can be fitted and scored."""

from dataclasses import replace

import numpy as np

from boscage.cli.labelled_data import LabelledData
from boscage.cli.task_type import TaskType
from boscage.data.duplicates import find_copy_groups
from boscage.data.indexing import encode_if_possible
from boscage.data.splitting import RowSplitter, SplitMasks
from boscage.data.targets import encode_labels
from boscage.data.time_order import resolve_time_order
from boscage.jit.structs import Int32s


def infer_split_constraints(data: LabelledData, infers_order: bool) -> LabelledData:
    """Return `data` with its copies and the times of a sorted date column, each with a notice."""
    encoded = encode_if_possible(data.X) if data.roles.group is None else None
    if encoded is None:
        return data
    notices = list(data.notices)
    times, column = data.times, None
    if times is None and infers_order:
        times, column = resolve_time_order(None, len(data), encoded)
        if column is not None:
            notices.append(
                f"The rows are sorted by {column}, so they are in time order: validation and scores use later rows "
                "(--shuffle overrides)."
            )
    targets = _get_strata(data) if data.task is TaskType.CLASSIFICATION else data.y.to_numpy()
    copy_groups = find_copy_groups(encoded.table, targets, data.weights)
    if copy_groups is not None:
        notices.append("The file has duplicate rows. Every split keeps the copies of a row together.")
    sorted_column = None if column is None else str(column)
    return replace(data, times=times, sorted_column=sorted_column, copy_groups=copy_groups, notices=tuple(notices))


def create_holdout_split(data: LabelledData, test_fraction: float, seed: int) -> SplitMasks | None:
    """Return a split that tests about `test_fraction` of the rows, or None if that split is unusable."""
    splitter = _create_splitter(data, seed)
    return _restrict_split(data, splitter.strata, splitter.create_holdout(test_fraction))


def create_cv_splits(data: LabelledData, n_folds: int, seed: int) -> list[SplitMasks]:
    """Return the usable ones of `n_folds` cross-validation splits, which are forward-only if `data` has times."""
    splitter = _create_splitter(data, seed)
    return list(filter(None, (_restrict_split(data, splitter.strata, fold) for fold in splitter.create_folds(n_folds))))


def _create_splitter(data: LabelledData, seed: int) -> RowSplitter:
    return RowSplitter(_get_strata(data), seed, data.split_groups, data.times)


def _get_strata(data: LabelledData) -> Int32s:
    is_classification = data.task is TaskType.CLASSIFICATION
    return encode_labels(data.y, len(data))[1] if is_classification else np.zeros(len(data), np.int32)


def _restrict_split(data: LabelledData, class_codes: Int32s, split: SplitMasks) -> SplitMasks | None:
    """Return `split` without the test rows whose class is absent from training, since those cannot be scored.

    Only rows with a positive weight count. Return None if either side is empty, or a classifier has one class.
    """
    has_weight = True if data.weights is None else data.weights > 0
    is_class_in_train = np.bincount(class_codes[split.train & has_weight], minlength=class_codes.max() + 1) > 0
    test = split.test & is_class_in_train[class_codes]
    min_class_count = 2 if data.task is TaskType.CLASSIFICATION else 1
    if is_class_in_train.sum() < min_class_count or not (test & has_weight).any():
        return None
    return SplitMasks(split.train, test)
