"""Test reading a directory of Parquet files as one table."""

from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from boscage.io import ReadOptions, TableReader

FIT_OPTIONS = ("--target", "fraud", "--set", "n_estimators=3")


def write_parquet_directory(frames_by_path):
    """Write each frame to its path under rows/, and return a reader of that directory."""
    for name, frame in frames_by_path.items():
        Path("rows", name).parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame(frame).write_parquet(Path("rows", name))
    return TableReader(Path("rows"), ReadOptions())


def test_directory_matches_single_file_in_fit_and_predict(run_command, claims):
    claims.write_parquet("claims.parquet")
    write_parquet_directory(
        {"part.2.parquet": claims[:100], "part.10.parquet": claims[100:, ::-1], "_tmp/0.parquet": claims}
    )
    Path("rows/_SUCCESS").touch()
    Path("rows/notes.csv").write_text("a,b")
    run_command("fit", "claims.parquet", *FIT_OPTIONS)
    assert "Left out 1 file not in Parquet, such as notes.csv." in run_command("fit", "rows/", *FIT_OPTIONS).err
    assert Path("rows.boscage").read_bytes() == Path("claims.boscage").read_bytes()
    assert (
        run_command("predict", "rows.boscage", "rows").out
        == run_command("predict", "rows.boscage", "claims.parquet").out
    )
    assert (
        "part of the input directory"
        in run_command("predict", "rows.boscage", "rows", "-o", "rows/p.parquet", status=1).err
    )


def test_hive_partition_directories_become_columns(claims):
    directories = ["year=9/zip=007", "year=10/zip=12", "year=__HIVE_DEFAULT_PARTITION__/zip=a%2Fb"]
    table = write_parquet_directory(
        {f"{directory}/0": {"x": [index]} for index, directory in enumerate(directories)}
    ).read_frame()
    assert_frame_equal(table, pl.DataFrame({"x": [0, 1, 2], "year": [9, 10, None], "zip": ["007", "12", "a/b"]}))


def test_compatible_file_schemas_are_unified(claims):
    Path("rows").mkdir()
    pd.DataFrame({"^x$": [1], "note": [float("nan")]}, index=["label"]).to_parquet("rows/0.parquet")
    table = write_parquet_directory({"1.parquet": {"^x$": [0.5], "note": ["a"]}}).read_frame()
    assert table.to_dict(as_series=False) == {"^x$": [1.0, 0.5], "note": [None, "a"]}


@pytest.mark.parametrize(
    ("second_frame", "error_message"),
    [
        ({"x": [1], "y": [1]}, "has the column 'y' in b.parquet but not in a.parquet"),
        ({"x": ["1"]}, "holds the column 'x' as Int64 in a.parquet and String in b.parquet"),
    ],
)
def test_conflicting_file_schemas_are_rejected(claims, second_frame, error_message):
    with pytest.raises(ValueError, match=error_message):
        write_parquet_directory({"a.parquet": {"x": [1]}, "b.parquet": second_frame})


@pytest.mark.parametrize("log_path", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_table_formats_with_deleted_rows_are_rejected(claims, log_path):
    Path("rows", log_path).parent.mkdir(parents=True)
    Path("rows", log_path).touch()
    with pytest.raises(ValueError, match="keep deleted rows"):
        write_parquet_directory({"data/a.parquet": claims})


def test_empty_directory_and_corrupt_file_are_reported(run_command, claims):
    Path("rows").mkdir()
    assert "no Parquet file" in run_command("fit", "rows", *FIT_OPTIONS, status=1).err
    write_parquet_directory({"a.parquet": claims})
    Path("rows/b.parquet").write_bytes(Path("rows/a.parquet").read_bytes()[:-20])
    assert "holds b.parquet, which is a damaged" in run_command("fit", "rows", *FIT_OPTIONS, status=1).err
