"""Merge the schemas, categories and classes that were inferred from separate sets of rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.columns import NUMERIC_KINDS, Column
from boscage.data.indexing import align_columns
from boscage.data.provenance import Fingerprint
from boscage.data.schema import Schema
from boscage.data.table import DenseTable, Table
from boscage.data.values import Category
from boscage.parallel.collective import allgather_values, is_distributed


def merge_schemas(schemas: Sequence[Schema]) -> Schema:
    """Merge the `schemas` of the partitions of X, column by column."""
    if len({(schema.names, len(schema.columns)) for schema in schemas}) > 1:
        raise ValueError("The partitions of X do not all have the same columns, in the same order.")
    merged_columns = [
        merge_columns(columns, f"Column {columns[0].name or index!r}")
        for index, columns in enumerate(zip(*(schema.columns for schema in schemas), strict=True))
    ]
    return Schema(tuple(merged_columns))


def merge_columns(columns: Sequence[Column], display_name: str) -> Column:
    """Merge the per-partition descriptions of one column, which error messages call `display_name`."""
    non_empty = [column for column in columns if column.kind != "empty"] or columns[:1]
    kinds = {"text" if column.is_text else column.kind for column in non_empty}
    if len(kinds) > 1 and not kinds <= NUMERIC_KINDS:
        raise ValueError(
            f"{display_name} has several types in its partitions ({', '.join(sorted(kinds))}). Convert it to one type."
        )
    categories = set().union(*(column.categories for column in non_empty))
    time_zones = {column.time_zone for column in non_empty}
    return Column(
        non_empty[0].name,
        "number" if len(kinds) > 1 else non_empty[0].kind,
        tuple(sorted(categories)),
        time_zone=time_zones.pop() if len(time_zones) == 1 else None,
    )


def add_unseen_categories(schema: Schema, X: Any, table: Table) -> Schema:
    """Return `schema` with the categories of X that it lacks, or `schema` itself if there are none.

    `table` is X encoded with `schema`. In a distributed fit, X is one partition, and all ranks get the same result.
    """
    categories_by_index: dict[int, tuple[Category, ...]] = {}
    indices = [
        index
        for index in np.flatnonzero(schema.categorical_mask).tolist()
        if isinstance(table, DenseTable) and (table.get_column(index) == len(schema.columns[index].categories)).any()
    ]
    if indices:
        inferred_schema, _ = Schema.infer_and_encode(align_columns(X, schema, "", ""), schema.categorical_mask)
        categories_by_index = {index: inferred_schema.columns[index].categories for index in indices}
    columns = list(schema.columns)
    for partition in allgather_values(categories_by_index):
        for index, categories in partition.items():
            if categories and isinstance(categories[0], str) == columns[index].is_text:
                merged_categories = tuple(sorted({*columns[index].categories, *categories}))
                columns[index] = replace(columns[index], categories=merged_categories)
    return schema if tuple(columns) == schema.columns else replace(schema, columns=tuple(columns))


def update_fingerprint(schema: Schema, table: Table) -> Schema:
    """Return `schema` with the fingerprint of the training rows `table`, or of all workers' rows."""
    compute_fingerprint = Fingerprint.from_distributed_table if is_distributed() else Fingerprint.from_table
    fingerprint = compute_fingerprint(table, schema.categorical_mask)
    return replace(schema, provenance=replace(schema.provenance, fingerprint=fingerprint))


def extend_training_schema(schema: Schema, X: Any, table: Table) -> tuple[Schema, Table]:
    """Return `schema` with the new categories of X, and X encoded with it. `table` is X encoded with `schema`."""
    extended_schema = add_unseen_categories(schema, X, table)
    if extended_schema is schema:
        return schema, table
    table = extended_schema.encode(X)
    return update_fingerprint(extended_schema, table), table  # the earlier one hashes codes that have changed


def merge_classes(partition_classes: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return the sorted union of the class labels of all partitions."""
    if len({isinstance(classes[0], str) for classes in partition_classes}) > 1:
        raise ValueError("y holds text in some partitions and numbers in others. Convert it to one type.")
    return np.unique(np.concatenate(partition_classes))
