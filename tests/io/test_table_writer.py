"""Test the output formats, atomicity and formula escaping of `write_table`."""

import csv
import datetime as dt
import gzip

import openpyxl
import polars as pl
import pytest

from boscage.io import write_table

FORMULAS = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", " =1", "{=1}"]
NON_FORMULAS = ["-5", "-1.5e-07", "a=b", "https://example.org"]
FRAME = pl.DataFrame({"=label": FORMULAS + NON_FORMULAS, "^.*$": -0.5})
OUTPUT_NAMES = ["out.csv", "out.tsv.gz", "out.parquet", "out.xlsx"]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize(("name", "opener", "separator"), [("out.csv", open, ","), ("out.TSV.gz", gzip.open, "\t")])
def test_formulas_are_escaped_in_delimited_text(tmp_path, name, opener, separator, dtype):
    frame = FRAME.cast({"=label": dtype})
    write_table([frame[:3], frame[3:]], tmp_path / name)
    with opener(tmp_path / name, "rt", newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["'=label", "^.*$"]
    assert rows == [[text, "-0.5"] for text in [*("'" + text for text in FORMULAS[:-1]), FORMULAS[-1], *NON_FORMULAS]]


def test_formulas_are_stored_as_strings_in_workbook(tmp_path):
    write_table([FRAME[:3], FRAME[3:]], tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert list(sheet.values) == [tuple(FRAME.columns), *FRAME.rows()]
    assert {(cell.data_type, cell.hyperlink) for cell in sheet["A"]} == {("s", None)}


def test_workbook_preserves_digits_and_types_and_enforces_row_limit(tmp_path):
    timestamp = dt.datetime(2024, 1, 31, 12)
    frame = pl.DataFrame(
        {"id": [2**60 + 1], "flag": [True], "time": [timestamp], "null": [None], "inf": [float("inf")]}
    )
    write_table(frame, tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert list(sheet.values)[1] == (str(2**60 + 1), True, timestamp, None, "inf")
    with pytest.raises(ValueError, match="at most 1,048,575 rows"):
        write_table(pl.DataFrame({"n": range(2**20)}), tmp_path / "out.xlsx")


def test_parquet_output_preserves_batches_in_order(tmp_path):
    write_table(FRAME.iter_slices(1), tmp_path / "out [1].parquet")
    assert pl.read_parquet((tmp_path / "out [1].parquet").read_bytes()).equals(FRAME)


@pytest.mark.parametrize("name", [None, *OUTPUT_NAMES])
def test_failure_after_first_batch_leaves_no_output(tmp_path, capsys, name):
    def generate_batches():
        yield FRAME
        raise ValueError("second batch failed")

    with pytest.raises(ValueError, match="second batch failed"):
        write_table(generate_batches(), tmp_path / name if name else None)
    assert list(tmp_path.iterdir()) == []
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("name", "text"), [("out.csv", "a;=1+1"), ("out.csv", "a\t@b"), ("out.tsv", "a,=1+1")])
def test_formula_after_another_separator_is_quoted(tmp_path, name, text):
    write_table(pl.DataFrame({"id": [text]}), tmp_path / name)
    assert (tmp_path / name).read_text().splitlines() == ["id", f'"{text}"']
