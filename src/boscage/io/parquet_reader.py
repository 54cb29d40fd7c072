"""Read a Parquet file, or a directory of them, as one table whose columns keep their stored types."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl

from boscage.io.format_reader import RawBatch, ReadOptions, TableFileError, check_column_count, reject_unused_options
from boscage.io.parquet_dataset import INDEX_COLUMN_NAMES, ParquetFragment, find_fragments, unify_schemas
from boscage.utils.formatting import format_count

_MAX_BATCH_ELEMENTS = 2**22


class ParquetReader:
    """A `FormatReader` for Parquet. The index column of pandas or Dask gets an empty name."""

    separator: str | None = None
    header_row = 0

    def __init__(self, path: Path, options: ReadOptions, expected_names: Collection[str]) -> None:
        reject_unused_options(
            "a Parquet file", encoding=options.encoding, sheet=options.sheet, header_row=options.header_row
        )
        self.sample_columns: list[pl.Series] = []
        self.notices: list[str] = []
        if path.is_dir():
            self._fragments, other_paths = find_fragments(path)
            if other_paths:
                file_count = format_count(len(other_paths), "file")
                self.notices.append(f"Left out {file_count} not in Parquet, such as {other_paths[0]}.")
        else:
            self._fragments = [ParquetFragment(path.resolve())]
        file_schemas = []
        for fragment in self._fragments:
            with _translate_read_errors(fragment):
                file_schemas.append(dict(fragment.scan_rows().collect_schema()))
        self._dtypes = unify_schemas(self._fragments, file_schemas) if path.is_dir() else file_schemas[0]
        if not self._dtypes:
            raise TableFileError("has no columns.")
        check_column_count(len(self._dtypes))
        self.header = ["" if name in INDEX_COLUMN_NAMES else name for name in self._dtypes]
        self._first_row = 1

    def iterate_batches(self, float_indices: Collection[int]) -> Iterator[RawBatch]:
        first_row = self._first_row
        batch_rows = max(_MAX_BATCH_ELEMENTS // len(self.header), 1)
        for fragment in self._fragments:
            with _translate_read_errors(fragment):
                for frame in fragment.scan_rows().collect_batches(chunk_size=batch_rows):
                    batch = RawBatch.from_frame(frame, first_row)
                    if fragment.relative_path:
                        batch = batch._replace(columns=list(fragment.cast_columns(frame, self._dtypes)))
                    yield batch
                    first_row += frame.height
        if first_row == self._first_row:  # a table without rows still yields one batch
            yield RawBatch.from_frame(pl.DataFrame(schema=self._dtypes), first_row)

    def iterate_partitions(self, max_elements: int) -> Iterator[tuple[range, ParquetReader]]:
        """Yield the row indices and the reader of one or more consecutive partitions, reading only metadata.

        A partition is within one file, and has at most `max_elements` values unless it is a single row.
        """
        max_rows = max(max_elements // len(self.header), 1)
        table_offset = 0
        for fragment in self._fragments:
            with _translate_read_errors(fragment):
                n_file_rows = fragment.scan_rows().select(pl.len()).collect().item()
            for file_offset in range(0, max(n_file_rows, 1), max_rows):
                n_rows = min(max_rows, n_file_rows - file_offset)
                reader = copy.copy(self)
                reader._fragments = [replace(fragment, row_offset=file_offset, n_rows=n_rows)]
                reader._first_row = table_offset + 1
                yield range(table_offset, table_offset + n_rows), reader
                table_offset += n_rows


@contextmanager
def _translate_read_errors(fragment: ParquetFragment) -> Iterator[None]:
    """Convert Polars and I/O errors to a TableFileError that names `fragment`."""
    try:
        yield
    except FileNotFoundError:
        raise TableFileError(
            f"is not found at {fragment.path}. On a cluster, every worker needs it at that path."
        ) from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        prefix = f"holds {fragment.relative_path}, which is" if fragment.relative_path else "is"
        raise TableFileError(f"{prefix} a damaged or incomplete Parquet file ({str(error).splitlines()[0]}).") from None
