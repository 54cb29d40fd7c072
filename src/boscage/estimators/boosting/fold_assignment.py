"""Assign a booster's training rows to the folds of early stopping and target encoding."""

from typing import Any, NamedTuple

import numpy as np

from boscage.data.duplicates import find_copy_keys
from boscage.data.schema import EncodedTable, Schema
from boscage.data.splitting import RowSplitter
from boscage.data.targets import encode_groups
from boscage.data.time_order import has_explicit_times, resolve_time_order
from boscage.estimators.boosting.training_data import TrainingData
from boscage.jit.structs import Floats, Int32s
from boscage.parallel.collective import allreduce_max, allreduce_min


class SplitConstraints(NamedTuple):
    """The groups and the times of the training rows."""

    groups: Int32s | None = None
    times: Floats | None = None
    time_column: str | int | None = None  # from which `times` were inferred
    argument_name: str | None = None  # of an argument of `fit` that requests a split

    @classmethod
    def from_arguments(
        cls, schema: Schema, datasets: list[TrainingData], groups: Any, times: Any
    ) -> "SplitConstraints":
        """Validate `groups` and `times`. A time order is inferred only if there are no groups and no evaluation set."""
        table, labels, _ = datasets[0]
        group_codes = labels.query_ids if groups is None else encode_groups(groups, table.n_rows)
        infers_order = group_codes is None and len(datasets) == 1
        order = resolve_time_order(times, table.n_rows, EncodedTable(schema, table) if infers_order else None)
        name = "groups" if groups is not None else "times" if has_explicit_times(times) else None
        if group_codes is not None and order.times is not None:
            positions = RowSplitter(group_codes, 0, group_codes, order.times).compute_positions()
            if allreduce_min(positions.min(initial=1)) == allreduce_max(positions.max(initial=0)):
                return cls(group_codes, argument_name=name)  # all groups start at the same time
        return cls(group_codes, *order, name)

    def compute_positions(self, dataset: TrainingData, is_classification: bool, seed: int) -> Floats:
        """Return each row's position in [0, 1), whose intervals are the folds. Copies of a row have one position."""
        table, labels, _ = dataset
        strata = labels.y if is_classification else np.zeros(labels.n_rows, np.int32)
        is_random = self.groups is None and self.times is None
        copy_keys = find_copy_keys(table, labels.y, labels.weights) if is_random else None
        return RowSplitter(strata, seed, self.groups, self.times, copy_keys).compute_positions()

    def reject_unused_argument(self) -> None:
        """Raise `ValueError` if `groups` or `times` was passed. Call it for a fit that makes no split."""
        if name := self.argument_name:
            raise ValueError(f"{name} only affect the validation split, and this fit makes none. Omit {name}.")
