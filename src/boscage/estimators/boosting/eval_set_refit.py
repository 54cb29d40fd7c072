"""Add the rows of an evaluation set to the training data, for `refit=True`."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import scipy.sparse

from boscage.data.labels import LabelData
from boscage.data.table import DenseTable, SparseTable, Table
from boscage.estimators.boosting.training_data import TrainingData


def concatenate_datasets(first: TrainingData, second: TrainingData) -> TrainingData:
    """Return the rows of `first`, followed by those of `second`."""
    labels = [first.labels, second.labels]
    if any(part.weights is not None for part in labels):
        labels = [replace(part, weights=part.get_weights()) for part in labels]
    arrays: dict[str, Any] = {
        field.name: np.concatenate([getattr(part, field.name) for part in labels])
        for field in fields(LabelData)
        if getattr(labels[0], field.name) is not None
    }
    return TrainingData(_concatenate_tables(first.table, second.table), LabelData(**arrays))


def _concatenate_tables(first: Table, second: Table) -> Table:
    if isinstance(first, DenseTable) and isinstance(second, DenseTable):
        column_pairs = ((first.get_column(index), second.get_column(index)) for index in range(first.n_columns))
        return DenseTable.from_columns([np.concatenate(pair) for pair in column_pairs])
    matrices = [
        table.matrix if isinstance(table, SparseTable) else table.gather_values(None, slice(None)).T
        for table in (first, second)
    ]
    return SparseTable.from_matrix(scipy.sparse.vstack([scipy.sparse.csr_array(matrix) for matrix in matrices]))
