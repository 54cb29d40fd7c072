"""Read the input of `boscage review add`, and print cases and audit reports."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import polars as pl

from boscage.cli.labelled_data import find_numeric_columns, get_available_schema
from boscage.cli.output import print_notices, print_result
from boscage.cli.unseen_categories import UnseenCategoryCounts
from boscage.data.records import format_scalar
from boscage.io import ReadOptions, TableReader
from boscage.review.audit import Monitoring
from boscage.review.cases import Case
from boscage.utils.formatting import format_count


def read_review_batch(
    cascade: Any, path: Path, read_options: ReadOptions, id_column: str | None, display_columns: list[str]
) -> tuple[pl.DataFrame, pl.Series | None, list[str]]:
    """Return the features followed by the extra columns to display, the IDs, and the names of those extra columns.

    `id_column` defaults to the ID column of the fit. The group column of the fit is added to `display_columns`, since
    recalibration needs it.
    """
    provenance = cascade.schema_.provenance
    roles = provenance.roles
    reader = TableReader(path, read_options, cascade.schema_.names or (), provenance.dialect)
    notices = []
    if not id_column and len(roles.ids) == 1 and reader.has_column(roles.ids[0]):
        id_column = roles.ids[0]
    if roles.group and reader.has_column(roles.group):
        display_columns = [*display_columns, roles.group]
    elif roles.group:
        notices.append(f"The file has no group column {roles.group}, so its rows cannot serve a recalibration.")
    schema = get_available_schema(cascade, reader)
    excluded_columns = [name for name in (id_column, *display_columns) if name]
    batch = reader.read_all_rows(find_numeric_columns(reader, schema, excluded_columns))
    X = batch.read_model_columns(schema, excluded_columns)
    ids = batch.read_raw_column(id_column) if id_column else None
    feature_names = set(map(reader.resolve_column_name, X.columns))
    display_names = dict.fromkeys(map(reader.resolve_column_name, display_columns))
    extra_columns = [name for name in display_names if name not in feature_names]
    print_notices([*reader.notices, *notices, *UnseenCategoryCounts.from_frame(X, schema).format_notices()])
    return X.hstack(list(map(batch.read_raw_column, extra_columns))), ids, extra_columns


def print_case(case: Case) -> None:
    """Print the values of `case`, with an asterisk before its key columns."""
    print_result(f"Case {case.id}")
    name_width = max(map(len, case.values))
    for name, value in case.values.items():
        marker = "*" if name in case.key_columns else " "
        print_result(f"{marker} {name:{name_width}}  {format_scalar(value) or ''}".rstrip())
    if case.key_columns:
        print_result("* weighs most with the model")


def print_audit_report(version: str, report: Monitoring) -> None:
    """Print the audited miss rate and the pass rate of each stage for one model version."""
    print_result(f"Model {version}: {format_count(report.rows, 'row')}, {report.audit_cases:,} audited")
    print_result(f"  Audited positives: {report.caught:,} caught, {report.missed:,} missed")
    if report.unanswered:
        cleared_count = report.unanswered_cleared
        print_result(f"  Unanswered: {report.unanswered:,}, of which {cleared_count:,} cleared ones count as missed")
    if report.overturned:
        print_result(f"  Cleared cases changed from positive to negative: {report.overturned:,}")
    if report.lacks_cleared_rows:
        print_result("  Too few rows were cleared to measure misses. Queue all rows, not only those to review.")
    qualifier = "at most " if report.unanswered else ""
    miss_rate = "unknown" if report.miss_rate is None else f"{qualifier}{report.miss_rate:.1%}"
    low, high = report.interval
    print_result(f"  Miss rate: {miss_rate} ({100 * report.confidence:g}% interval {low:.1%} to {high:.1%})")
    if report.max_miss_rate is not None:
        print_result(f"  Promise of at most {report.max_miss_rate:.1%}: {report.promise}")
    for stage in report.stages:
        drift_suffix = ": DRIFT" if stage.drifted else ""
        print_result(
            f"  Stage {stage.stage} passed {stage.pass_rate:.1%} of {stage.reached:,}, "
            f"and {stage.calibrated_pass_rate:.1%} at calibration{drift_suffix}"
        )
