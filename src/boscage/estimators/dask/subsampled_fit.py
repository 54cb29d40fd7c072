"""Fit a forest on data that no worker can hold: each group of trees grows on its own sample of all partitions."""

import copy
import math
from dataclasses import replace
from operator import contains
from typing import Any

import numpy as np
from distributed import Client, Future
from sklearn.base import is_classifier

from boscage.data.indexing import count_rows
from boscage.data.provenance import Fingerprint, Provenance, select_fingerprint_rows
from boscage.data.schema import EncodedTable, Schema
from boscage.data.schema_merging import merge_schemas
from boscage.data.targets import encode_labels, validate_numeric_target
from boscage.distributed.partitions import (
    Partition,
    PartitionData,
    concatenate_partitions,
    select_partition_rows,
    wait_for_workers,
)
from boscage.distributed.warning_forwarding import RecordedWarnings, call_and_record_warnings, replay_warnings
from boscage.estimators.forests.quantiles import CALIBRATION_ROWS
from boscage.estimators.validation import check_parameters, resolve_seed
from boscage.jit.structs import Bools, Ints
from boscage.numerics.rng import derive_seed, hash_row_indices

_MIN_SAMPLE_COUNT = 8  # keeps several workers busy, without making the forest depend on the worker count
_MIN_ROW_COVERAGE = 2  # the expected number of samples that contain a row, if there are enough trees


def fit_forest_on_samples(
    client: Client,
    forest: Any,
    estimator_class: Any,
    partitions: list[Partition],
    arguments: dict[str, Any],
    sample_fraction: float,
    size_message: str,
) -> Any:
    """Fit sub-forests on samples that include each row with probability `sample_fraction`, and merge them.

    `size_message` explains why sampling is needed, and begins the warning or the error.
    """
    check_parameters(forest, forest._constraints)
    has_groups = client.submit(contains, partitions[0].future, "groups", pure=False).result()
    _reject_unsupported_options(forest, has_groups, size_message)
    tree_count = int(forest.n_estimators)
    seed = resolve_seed(forest.random_state)
    has_classes = is_classifier(forest)
    sample_count = min(max(math.ceil(_MIN_ROW_COVERAGE / sample_fraction), _MIN_SAMPLE_COUNT), tree_count)
    sample_seeds = [derive_seed(seed, index) for index in range(sample_count)]
    consequence = f"So each tree is grown on one of {sample_count} random samples of {sample_fraction:.1%} of the rows."
    replay_warnings([(f"{size_message} {consequence}", UserWarning)])

    def submit_sample(sample_seed: int, fraction: float) -> list[Future]:
        return [
            client.submit(
                _sample_partition, partition.future, partition.first_row, sample_seed, fraction, has_classes, pure=False
            )
            for partition in partitions
        ]

    schema_futures = [
        client.submit(_infer_schema, partition.future, forest.categorical_features, pure=False)
        for partition in partitions
    ]
    schema = merge_schemas(_gather_and_release(client, schema_futures))

    sub_forests: list[Any] = []
    recorded_warnings: RecordedWarnings = []
    while len(sub_forests) < sample_count:  # at most one sample per worker at a time
        remaining_indices = range(len(sub_forests), sample_count)
        fit_futures = []
        for index, (address, thread_count) in zip(remaining_indices, wait_for_workers(client).items(), strict=False):
            sub_forest = copy.copy(forest).set_params(
                n_estimators=len(range(index, tree_count, sample_count)),
                verbose=False,
                random_state=sample_seeds[index],
                n_jobs=forest.n_jobs or thread_count,
            )
            sample = submit_sample(sample_seeds[index], sample_fraction)
            call = _fit_sub_forest, sub_forest, estimator_class, schema, sample, arguments
            fit_futures.append(
                client.submit(call_and_record_warnings, *call, workers=address, allow_other_workers=True, pure=False)
            )
        for sub_forest, sub_forest_warnings in _gather_and_release(client, fit_futures):
            sub_forests.append(sub_forest)
            recorded_warnings += sub_forest_warnings
    replay_warnings(recorded_warnings)

    n_rows = sum(partition.n_rows for partition in partitions)
    calibration_futures = submit_sample(seed, CALIBRATION_ROWS / n_rows)
    calibration_data = concatenate_partitions(_gather_and_release(client, calibration_futures))
    row_indices = calibration_data["row_indices"]
    is_out_of_sample = np.column_stack(
        [~_compute_sample_mask(row_indices, sample_seed, sample_fraction) for sample_seed in sample_seeds]
    )
    is_out_of_bag = np.repeat(is_out_of_sample, list(map(len, sub_forests)), axis=1)  # shape (rows, trees)
    merged_forest = sub_forests[0]
    merged_forest._merge_forests(sub_forests[1:], calibration_data, is_out_of_bag)
    fingerprint = _compute_fingerprint(client, partitions, schema, n_rows)
    merged_forest.schema_ = Schema(schema.columns, Provenance(fingerprint))
    return merged_forest


def _reject_unsupported_options(forest: Any, has_groups: bool, size_message: str) -> None:
    """Raise ValueError for the options that need all rows on one worker."""
    is_used_by_option = {
        "groups": has_groups,
        "oob_score": forest.oob_score,
        "oob_importance": forest.oob_importance,
        "warm_start": forest.warm_start,
        "n_estimators='auto'": isinstance(forest.n_estimators, str),
    }
    used_options = [option for option, is_used in is_used_by_option.items() if is_used]
    if used_options:
        raise ValueError(f"{size_message} These options need all the rows on one worker: {', '.join(used_options)}.")


def _compute_fingerprint(client: Client, partitions: list[Partition], schema: Schema, n_rows: int) -> Fingerprint:
    """Return the fingerprint that a local fit on all `n_rows` rows would store."""
    futures = [
        client.submit(_extract_fingerprint_rows, partition.future, partition.first_row, n_rows, pure=False)
        for partition in partitions
    ]
    X = concatenate_partitions(_gather_and_release(client, futures))["X"]
    return replace(Fingerprint.from_table(schema.encode(X), schema.categorical_mask), n_rows=n_rows)


def _gather_and_release(client: Client, futures: list[Future]) -> list[Any]:
    try:
        return client.gather(futures)
    finally:
        client.cancel(futures)


def _compute_sample_mask(row_indices: Ints, seed: int, fraction: float) -> Bools:
    """Select each row with probability `fraction`, by a 63-bit hash of its global index."""
    return hash_row_indices(~seed, len(row_indices), row_indices) < fraction * 2.0**63


# The functions below run on the workers.


def _infer_schema(partition: PartitionData, categorical_features: Any) -> Schema:
    return Schema.infer_and_encode(partition["X"], categorical_features)[0]


def _extract_fingerprint_rows(partition: PartitionData, first_row: int, total_row_count: int) -> PartitionData:
    """Return the rows of this partition's `X` that belong to the fingerprint of the full table."""
    local_indices = select_fingerprint_rows(total_row_count) - first_row
    is_local = (local_indices >= 0) & (local_indices < count_rows(partition["X"]))
    return select_partition_rows({"X": partition["X"]}, local_indices[is_local])


def _sample_partition(
    partition: PartitionData, first_row: int, seed: int, fraction: float, has_classes: bool
) -> PartitionData:
    """Return the sampled rows, with their global indices under the key "row_indices".

    The first row of each class is kept even if it is not sampled, with weight 0, so that every sample has all classes.
    """
    n_rows = count_rows(partition["X"])
    row_indices = first_row + np.arange(n_rows)
    is_sampled = _compute_sample_mask(row_indices, seed, fraction)
    is_kept = is_sampled.copy()
    weights = validate_numeric_target(partition.get("sample_weight", np.ones(n_rows)), n_rows, "sample_weight")
    if has_classes:
        for labels in np.asarray(partition["y"]).reshape(n_rows, -1).T:
            class_codes = encode_labels(labels, n_rows)[1]
            is_kept[np.unique(class_codes, return_index=True)[1]] = True
    partition = partition | {"sample_weight": is_sampled * weights, "row_indices": row_indices}
    return select_partition_rows(partition, np.flatnonzero(is_kept))


def _fit_sub_forest(
    forest: Any,
    estimator_class: Any,
    schema: Schema,
    sampled_partitions: list[PartitionData],
    arguments: dict[str, Any],
) -> Any:
    """Fit a copy of `forest` on one sample, encoded with the `schema` of the full table."""
    sample = concatenate_partitions(sampled_partitions)
    del sample["row_indices"]
    sample["X"] = EncodedTable(schema, schema.encode(sample["X"]))
    forest = estimator_class.fit(copy.copy(forest), **(arguments | sample))
    forest._bootstrap_samplers = []  # they index the rows of the sample, not of the table
    return forest
