"""Predict lazily and compute scikit-learn's `score`, partition by partition, so that no rows reach the client."""

import copy
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from sklearn.base import is_classifier

from boscage.data.indexing import count_rows
from boscage.data.targets import validate_numeric_target
from boscage.distributed.dask_internals import get_empty_frame, simplify_frame
from boscage.distributed.partitions import PartitionData, build_delayed_partitions, get_partition_lengths
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.dask.arguments import split_row_arguments
from boscage.jit.structs import Floats


@dataclass(frozen=True, eq=False)
class _PredictionRequest:
    """The part of a prediction call that all partitions share."""

    model: Any
    estimator_class: type
    method_name: str
    shared_arguments: dict[str, Any]
    empty_prediction: Any  # the result for 0 rows


class _ScoreStatistics(NamedTuple):
    """One partition's weighted sums. The arrays have one element per target."""

    total_weight: float
    means: Floats
    squared_deviations: Floats
    squared_errors: Floats


def predict_lazily(model: Any, estimator_class: type, method_name: str, X: Any, arguments: dict[str, Any]) -> Any:
    """Return a Dask array with the partitions of `X`, or a Dask data frame if `method_name` is "decide"."""
    model = _copy_for_partitions(model)
    row_arguments, shared_arguments = split_row_arguments(arguments)
    is_frame = hasattr(X, "iloc")
    empty_X = get_empty_frame(X) if is_frame else np.empty((0, *X.shape[1:]), X.dtype)
    empty_prediction = _predict_empty_input(model, estimator_class, method_name, empty_X, shared_arguments)
    request = _PredictionRequest(model, estimator_class, method_name, shared_arguments, empty_prediction)
    delayed_request = dask.delayed(request, traverse=False, pure=False)
    if method_name == "decide":
        frame = X if is_frame else X.to_dask_dataframe()
        return frame.map_partitions(_predict_frame, delayed_request, meta=empty_prediction, enforce_metadata=False)
    if is_frame and not row_arguments:
        # The simplified frame reads only the columns that it keeps. But Dask may also merge its partitions, and then
        # the predictions could not be assigned to the original frame.
        simplified_X = simplify_frame(X)
        if simplified_X.npartitions == X.npartitions:
            X = simplified_X
    array_name = f"{method_name}-{uuid.uuid4().hex}"
    partitions = build_delayed_partitions(X, row_arguments)
    trailing_shape = empty_prediction.shape[1:]  # each of these axes has a single chunk
    trailing_indices = (0,) * len(trailing_shape)
    tasks = {
        (array_name, index, *trailing_indices): (_predict_partition, partition.key, delayed_request.key)
        for index, partition in enumerate(partitions)
    }
    graph = HighLevelGraph.from_collections(array_name, tasks, dependencies=[*partitions, delayed_request])
    chunks = (get_partition_lengths(X), *((length,) for length in trailing_shape))
    return dask.array.Array(graph, array_name, chunks, meta=empty_prediction)


def score_by_partition(model: Any, X: Any, arguments: dict[str, Any]) -> float:
    """Return the accuracy of a classifier or the R2 of a regressor, from each partition's `_ScoreStatistics`."""
    delayed_model = dask.delayed(_copy_for_partitions(model), traverse=False, pure=False)
    compute_statistics = dask.delayed(_compute_score_statistics, pure=False)
    row_arguments, _ = split_row_arguments(arguments)
    tasks = [compute_statistics(delayed_model, partition) for partition in build_delayed_partitions(X, row_arguments)]
    statistics = [result for result in dask.compute(*tasks, optimize_graph=False) if result is not None]
    if not statistics:
        raise ValueError("score requires at least one row with a non-zero sample_weight; got none.")
    weights, means, squared_deviations, squared_errors = map(np.array, zip(*statistics, strict=True))
    mean = _compute_weighted_mean(means, weights)
    if is_classifier(model):
        return float(mean[0])
    total_sum_of_squares = squared_deviations.sum(axis=0) + weights @ (means - mean) ** 2
    residual_sum_of_squares = squared_errors.sum(axis=0)
    # As in scikit-learn, the R2 of a constant target is 1 if it is predicted exactly, and 0 otherwise.
    unexplained_fraction = np.where(residual_sum_of_squares > 0, 1.0, 0.0)
    np.divide(residual_sum_of_squares, total_sum_of_squares, out=unexplained_fraction, where=total_sum_of_squares > 0)
    return float(np.mean(1 - unexplained_fraction))


def _copy_for_partitions(model: Any) -> Any:
    """Return a shallow copy, which a later fit of `model` does not affect.

    Its `n_jobs` defaults to 1, since Dask already runs the partitions in parallel.
    """
    model._require_fitted_schema()
    model = copy.copy(model)
    model.n_jobs = getattr(model, "n_jobs", None) or 1
    return model


def _predict_empty_input(
    model: Any, estimator_class: type, method_name: str, empty_X: Any, shared_arguments: dict[str, Any]
) -> Any:
    """Return the prediction for 0 rows, which has the result's shape and dtype. This validates the columns early."""
    if method_name in ("decide", "shap_values") or model._can_predict_empty_input():
        prediction = _convert_to_pandas(getattr(estimator_class, method_name)(model, empty_X, **shared_arguments))
        if isinstance(prediction, list):
            raise ValueError(
                f"{method_name} returns a list for a multi-output model, which a Dask array cannot hold. Use predict."
            )
        return prediction
    model._align_input(empty_X)  # only validate, since members from other libraries reject 0 rows
    classes = get_capabilities(model).classes
    if method_name == "predict":
        return classes[:0]
    return np.empty((0,) if method_name == "decision_function" and len(classes) == 2 else (0, len(classes)))


def _predict_frame(X: Any, request: _PredictionRequest) -> Any:
    return _predict_partition({"X": X}, request)


def _predict_partition(partition: PartitionData, request: _PredictionRequest) -> Any:
    if not partition["X"].shape[0]:
        return request.empty_prediction
    method = getattr(request.estimator_class, request.method_name)
    prediction = _convert_to_pandas(method(request.model, **partition, **request.shared_arguments))
    if prediction.ndim != request.empty_prediction.ndim:
        raise ValueError(
            f"{request.method_name} returned ndim={prediction.ndim}; expected {request.empty_prediction.ndim}. Members "
            "from other libraries cannot predict several targets lazily. Use map_partitions."
        )
    return prediction


def _convert_to_pandas(prediction: Any) -> Any:
    """Convert a Polars frame to pandas, and return anything else unchanged."""
    return prediction.to_pandas() if hasattr(prediction, "to_pandas") else prediction


def _compute_score_statistics(model: Any, partition: PartitionData) -> _ScoreStatistics | None:
    """Return the statistics of `partition`, or None if it has no weight. For a classifier, the mean is the accuracy."""
    X = partition["X"]
    y = partition["y"]
    n_rows = count_rows(X)
    weights = validate_numeric_target(partition.get("sample_weight", np.ones(n_rows)), n_rows, "sample_weight")
    if not weights.any():
        return None
    if is_classifier(model):
        return _ScoreStatistics(weights.sum(), np.array([model.score(X, y, weights)]), np.zeros(1), np.zeros(1))
    targets = validate_numeric_target(y, n_rows, multi_output=True).reshape(n_rows, -1)
    means = _compute_weighted_mean(targets, weights)
    residuals = targets - model.predict(X).reshape(targets.shape)
    return _ScoreStatistics(weights.sum(), means, weights @ (targets - means) ** 2, weights @ residuals**2)


def _compute_weighted_mean(values: Any, weights: Any) -> Floats:
    """Average over axis 0, relative to the first row, so that a constant column gives its value exactly."""
    return values[0] + np.average(values - values[0], axis=0, weights=weights)
