"""The queue's interface to a `CascadeClassifier`: input columns, version hash, explanations and recalibration."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from boscage.data.indexing import IndexArray
from boscage.data.records import JsonScalar, build_model_input
from boscage.estimators.capabilities import get_capabilities
from boscage.review.cases import normalize_identifier
from boscage.review.enqueue import ModelVersion, RowExplainer, StageCounts
from boscage.review.input_table import NamedTable

_MAX_KEY_COLUMNS = 5


def check_fitted_cascade(model: Any) -> None:
    from boscage.estimators.cascade.estimator import CascadeClassifier  # slow to import

    if not isinstance(model, CascadeClassifier):
        raise ValueError(f"A review queue requires a CascadeClassifier; got a {type(model).__name__}.")
    model.summary()  # raises NotFittedError before fit


def select_input_columns(cascade: Any, table: NamedTable, extra_columns: Sequence[str]) -> list[str]:
    """Return the names of the columns of `table` to pass to `cascade`, without the costly columns that are absent.

    A cascade that was fitted without column names gets every column that is not in `extra_columns`.
    """
    if not cascade.schema_.names:
        return [name for name in table.column_names if name not in extra_columns]
    absent_columns = set(cascade.costly_columns_) - set(table.column_names)
    return [name for name in cascade.schema_.names if name not in absent_columns]


def create_model_version(
    cascade: Any, table: NamedTable, input_columns: Sequence[str], version: str | None
) -> ModelVersion:
    """Describe `cascade` for a batch of the rows in `table`. `version` defaults to a hash of the fitted state."""
    summary = cascade.summary()
    if version is None:
        # These inputs must not change. They survive saving and loading, and also exist for an unserializable cascade.
        hash_inputs = [
            cascade.schema_.names,
            cascade.seed_,
            cascade.thresholds_.tolist(),
            summary.curve.review_load,
            summary.miss_rate_bound,
        ]
        version = hashlib.blake2b(json.dumps(hash_inputs).encode(), digest_size=6).hexdigest()
    stages = [StageCounts(stage.name, stage.n_reached, stage.n_reached - stage.n_cleared) for stage in summary.stages]
    explain_rows = _create_row_explainer(cascade, table, input_columns)
    return ModelVersion(normalize_identifier(version, "A model version"), summary.miss_rate_bound, stages, explain_rows)


def recalibrate_copy(
    cascade: Any, cases: list[dict[str, JsonScalar]], is_positive: list[bool], group_column: str | None
) -> Any:
    """Return a copy of `cascade` that is calibrated on the values in `cases` and the labels in `is_positive`."""
    if group_column is None and cascade.summary().by_groups:
        raise ValueError(
            "This cascade was calibrated on groups. Pass groups (--group), the name of the queued column that holds "
            "each row's group."
        )
    schema = cascade.schema_
    if schema.names:
        incomplete_columns = {name for name in cascade.costly_columns_ if not all(name in case for case in cases)}
        schema = schema.drop_columns(incomplete_columns)
        columns = [_extract_column(cases, name) for name in schema.names or ()]
    else:
        # The model's columns are the last ones of each case, after those in `show`.
        column_count = len(schema.columns)
        if min(map(len, cases)) < column_count:
            raise ValueError(f"The cascade reads {column_count} columns, but some audit cases were queued with fewer.")
        rows = [list(case.values())[-column_count:] for case in cases]
        columns = [list(column) for column in zip(*rows, strict=True)]
    positive_index = _get_positive_class_index(cascade)
    y = cascade.classes_[np.where(is_positive, positive_index, 1 - positive_index)]
    groups = None if group_column is None else list(map(str, _extract_column(cases, group_column)))
    return copy.copy(cascade).recalibrate(build_model_input(columns, schema), y, groups=groups)


def _get_positive_class_index(cascade: Any) -> int:
    return cascade.classes_.tolist().index(cascade.pos_label_)


def _extract_column(cases: list[dict[str, JsonScalar]], name: str) -> list[JsonScalar]:
    try:
        return [case[name] for case in cases]
    except KeyError:
        raise ValueError(
            f"Some audit cases were queued without the column {name!r}. Pass since (--since) to use only the rows "
            "that were queued with it."
        ) from None


def _create_row_explainer(cascade: Any, table: NamedTable, input_columns: Sequence[str]) -> RowExplainer | None:
    """Return a function that computes the key columns' SHAP values for rows of `table`, or None if no stage can."""
    explaining_stage = _find_explaining_stage(cascade, input_columns)
    if explaining_stage is None:
        return None
    estimator, stage_columns = explaining_stage
    positive_label = estimator.classes_[_get_positive_class_index(cascade)]
    key_column_count = min(_MAX_KEY_COLUMNS, (len(stage_columns) + 1) // 2)

    def explain_rows(row_indices: IndexArray) -> list[dict[str, float]]:
        X = table.select_subset(row_indices, stage_columns)
        return [
            {
                column if isinstance(column, str) else stage_columns[column]: float(f"{shap_value:.4g}")
                for column, _, shap_value in contributions
            }
            for contributions in estimator.top_reasons(X, key_column_count, toward=positive_label)
        ]

    return explain_rows


def _find_explaining_stage(cascade: Any, input_columns: Sequence[str]) -> tuple[Any, Sequence[str]] | None:
    """Return the estimator and the columns of the last stage that has SHAP values and reads no costly column.

    That stage explains every case, so an explanation does not reveal which stage decided the row.
    """
    schema = cascade.schema_
    all_columns = schema.names or input_columns
    stages = cascade.stages or [None] * len(cascade.estimators_)
    for stage, estimator in reversed(list(zip(stages, cascade.estimators_, strict=False))):
        if not get_capabilities(estimator).has_shap_values:
            continue
        selection = (schema.names and estimator.schema_.names) or getattr(stage, "columns", None)
        if selection is None:
            stage_columns = all_columns
        else:
            stage_columns = [all_columns[schema.get_column_index(column)] for column in selection]
        if set(stage_columns).isdisjoint(cascade.costly_columns_):
            return estimator, stage_columns
    return None
