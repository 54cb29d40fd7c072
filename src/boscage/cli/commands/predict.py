"""Implement `boscage predict`: stream the file in batches and write one output row per input row."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from boscage.cli.labelled_data import (
    find_numeric_columns,
    get_available_schema,
    read_offset_arguments,
    resolve_offset_columns,
)
from boscage.cli.options import PredictOptions
from boscage.cli.output import print_json, print_notice, print_notices
from boscage.cli.prediction_columns import compute_output_columns
from boscage.cli.unseen_categories import UnseenCategoryCounts
from boscage.data.schema import Schema
from boscage.estimators.capabilities import get_capabilities
from boscage.io import EmptyRowPolicy, ReadOptions, TableReader, write_table
from boscage.parallel.progress import open_progress_bar
from boscage.utils.formatting import format_count

_MAX_OUTPUT_CHUNK_ELEMENTS = 2**22  # rows times columns
_COLUMNS_PER_REASON = 3  # the feature's name, value and contribution
_DEFAULT_REASON_COUNT = 3


@dataclass(frozen=True, eq=False)
class _BatchPredictor:
    """Convert the rows of a reader to output tables, in this process or on a worker."""

    model: Any
    schema: Schema
    id_columns: list[str]  # copied from the input to the output
    empty_row_policy: EmptyRowPolicy
    reason_count: int
    offset_columns: dict[str, str]  # by argument of `predict`

    def iterate_tables(self, reader: TableReader, unseen_counts: UnseenCategoryCounts) -> Generator[pl.DataFrame]:
        """Yield the output in chunks, and update `unseen_counts`. An empty batch yields a table without rows."""
        capabilities = get_capabilities(self.model)
        class_count = sum(map(len, capabilities.classes_by_target))
        column_count = _COLUMNS_PER_REASON * self.reason_count + max(class_count, capabilities.output_count)
        chunk_rows = _MAX_OUTPUT_CHUNK_ELEMENTS // column_count
        excluded_columns = [*self.id_columns, *self.offset_columns.values()]
        numeric_columns = find_numeric_columns(reader, self.schema, excluded_columns)
        for batch in reader.iterate_batches(numeric_columns, self.empty_row_policy):
            X = batch.read_model_columns(self.schema, excluded_columns)
            offset_arguments = read_offset_arguments(batch, self.offset_columns)
            id_series = list(map(batch.read_raw_column, self.id_columns))
            unseen_counts.update(UnseenCategoryCounts.from_frame(X, self.schema))
            for start in range(0, max(X.height, 1), chunk_rows):
                chunk_arguments = {
                    name: values[start : start + chunk_rows] for name, values in offset_arguments.items()
                }
                outputs = compute_output_columns(
                    self.model, X.slice(start, chunk_rows), self.reason_count, **chunk_arguments
                )
                ids = [
                    series.slice(start, chunk_rows).alias(_get_unique_name(series.name, outputs))
                    for series in id_series
                ]
                yield pl.DataFrame(ids + outputs)

    def predict_fragment(self, reader: TableReader) -> tuple[list[pl.DataFrame], UnseenCategoryCounts]:
        unseen_counts = UnseenCategoryCounts()
        return list(self.iterate_tables(reader, unseen_counts)), unseen_counts


def predict_file(
    model: Any, path: Path, read_options: ReadOptions, options: PredictOptions, scheduler_address: str | None
) -> None:
    """Write the predictions of `model` for the file at `path`, on a cluster if `scheduler_address` is set."""
    provenance = model.schema_.provenance
    reader = TableReader(path, read_options, model.schema_.names or (), provenance.dialect)
    schema = get_available_schema(model, reader)
    absent_ids = [] if options.ids else [name for name in provenance.roles.ids if not reader.has_column(name)]
    default_ids = [name for name in provenance.roles.ids if name not in absent_ids]
    id_columns = list(dict.fromkeys(reader.split_column_names(options.ids) or default_ids))
    empty_row_policy = _select_empty_row_policy(options.keep_empty_rows, reader, schema)
    reason_count = options.reason_count or (_DEFAULT_REASON_COUNT if options.explain else 0)
    offset_columns = resolve_offset_columns(model, reader, options, is_exposure_required=False)
    predictor = _BatchPredictor(model, schema, id_columns, empty_row_policy, reason_count, offset_columns)

    unseen_counts = UnseenCategoryCounts()
    if scheduler_address is None:
        tables = predictor.iterate_tables(reader, unseen_counts)
    else:
        tables = _iterate_tables_on_cluster(scheduler_address, predictor, reader, unseen_counts)
    summary: dict[str, Any] = {"rows": 0}

    def track_progress() -> Iterator[pl.DataFrame]:
        show_progress = bool(options.output) and sys.stderr.isatty()
        with open_progress_bar("Predicting", show_progress) as update_progress, closing(tables):
            for table_count, table in enumerate(tables, start=1):
                summary["rows"] += table.height
                summary["columns"] = table.columns
                yield table
                update_progress(table_count, None, format_count(summary["rows"], "row"))

    write_table(track_progress(), options.output)
    notices = [
        *reader.notices,
        *(f"The file has no ID column {name} to copy." for name in absent_ids),
        *unseen_counts.format_notices(),
    ]
    if "exposure" in get_capabilities(model).offset_arguments and "exposure" not in offset_columns:
        notices.append("The predictions are rates, for an exposure of 1. For totals, pass --exposure.")
    if reader.n_skipped_rows and not id_columns and options.keep_empty_rows is None:
        notices.append("To paste the predictions beside the file's rows, pass --keep-empty-rows.")
    print_notices(notices)
    if options.as_json:
        print_json(summary | {"remarks": notices, "saved": options.output})
    elif options.output:
        print_notice(f"Wrote {format_count(summary['rows'], 'row')} to {options.output}")


def _iterate_tables_on_cluster(
    address: str, predictor: _BatchPredictor, reader: TableReader, unseen_counts: UnseenCategoryCounts
) -> Generator[pl.DataFrame]:
    """Yield the rows of `predictor.iterate_tables` in the same order, computed by the workers at `address`."""
    from boscage.cli.scheduler import connect_to_scheduler, map_in_order, split_into_fragments

    fragment_readers = [fragment_reader for _, fragment_reader in split_into_fragments(reader)]
    with connect_to_scheduler(address) as client:
        for tables, fragment_counts in map_in_order(client, predictor.predict_fragment, fragment_readers):
            unseen_counts.update(fragment_counts)
            yield from tables


def _select_empty_row_policy(keep_empty_rows: bool | None, reader: TableReader, schema: Schema) -> EmptyRowPolicy:
    if keep_empty_rows is not None:
        return EmptyRowPolicy.KEEP_ALL if keep_empty_rows else EmptyRowPolicy.SKIP_ALL
    # If the file has extra columns, such as an ID, a real record would have a value in one of them.
    has_extra_columns = len(reader.column_names) != len(schema.columns)
    return EmptyRowPolicy.SKIP_ALL if has_extra_columns else EmptyRowPolicy.KEEP_INTERIOR


def _get_unique_name(name: str, output_columns: list[pl.Series]) -> str:
    """Return the output name of the ID column `name`, with a prefix if it collides with one of `output_columns`."""
    return f"input_{name}" if any(column.name == name for column in output_columns) else name
