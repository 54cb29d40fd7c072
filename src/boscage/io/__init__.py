"""Reading and writing of table files. Every ValueError names the file, the location and the fix."""

from boscage.io.format_reader import ReadOptions
from boscage.io.row_filter import EmptyRowPolicy
from boscage.io.table_reader import RowBatch, TableReader, resolve_model_columns
from boscage.io.table_writer import check_output_format, write_table

__all__ = [
    "EmptyRowPolicy",
    "ReadOptions",
    "RowBatch",
    "TableReader",
    "check_output_format",
    "resolve_model_columns",
    "write_table",
]
