"""Predict from a user's `X`, in row chunks, for a model that consists of a single `TreeEnsemble`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import iterate_row_chunks
from boscage.estimators.base import TableEstimator
from boscage.inference.predictor import OutputTransform, predict_into, predict_row
from boscage.jit.structs import Floats
from boscage.trees.model import TreeEnsemble


def predict_in_chunks(
    model: TableEstimator,
    X: Any,
    trees: TreeEnsemble,
    base_score: Floats | float,
    transform_output: OutputTransform,
    n_jobs: int | None,
) -> NDArray[Any]:
    """Return `transform_output` of `base_score` plus the sum of each row's leaf values.

    The result is the only allocation that grows with the number of rows.
    """
    row = model._encode_single_row(X)
    if row is not None:
        return transform_output(predict_row(trees, row, base_score))
    n_rows, chunks = iterate_row_chunks(X, max(trees.n_features, model.n_features_in_))
    result = transform_output(np.empty((0, trees.n_outputs)))  # determines the dtype and the trailing shape
    start = 0
    for chunk in chunks:
        table = model._encode_input(chunk)
        if start == 0:
            result = np.empty((n_rows or table.n_rows, *result.shape[1:]), result.dtype)
        for features in model._compute_feature_chunks(table):
            stop = start + features.n_rows
            predict_into(result[start:stop], trees, features, base_score, transform_output, n_jobs)
            start = stop
            del features
        del table  # release this chunk before the next one is encoded
    return result
