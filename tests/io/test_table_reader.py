"""Test dialect detection, type inference and batching of `TableReader` for CSV, Parquet and Excel files."""

import csv
import datetime as dt
import gzip
import io
import os
import random
import threading
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from boscage.data.schema import Schema
from boscage.io import EmptyRowPolicy, ReadOptions, TableReader, csv_reader, parquet_reader, series

CLEAN_CSV = """\
amount,city,zip,opened,member
1650.5,Zürich,00123,2024-01-31,true
,New York,99100,2023-06-08,false
-3,,00123,,
"""
EXPECTED = {
    "amount": [1650.5, None, -3.0],
    "city": ["Zürich", "New York", None],
    "zip": ["00123", "99100", "00123"],
    "opened": [dt.datetime(2024, 1, 31), dt.datetime(2023, 6, 8), None],
    "member": [True, False, None],
}


def replace_dates(first, second):
    return CLEAN_CSV.replace("2024-01-31", first).replace("2023-06-08", second)


EQUIVALENT_FILES = {
    "clean": CLEAN_CSV,
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "blank lines": "\n" + CLEAN_CSV.replace("true\n", "true\n\n  \n") + "\n\n",
    "empty rows below": CLEAN_CSV + ",,,,\n,,,,\n",
    "empty row between": CLEAN_CSV.replace("true\n", "true\n,,,,\n"),
    "title": "Claims, 2024; final\n\n" + CLEAN_CSV,
    "padded title": "Claims 2024,,,,\n,,,,\n" + CLEAN_CSV,
    "export details": "sep=;\nExported;2024-02-01\nBy;finance\n" + CLEAN_CSV.replace(",", ";").replace(".", ","),
    "gzip": gzip.compress(CLEAN_CSV.encode(), mtime=0),
    "thousands commas": CLEAN_CSV.replace("1650.5", '"1,650.5"'),
    "thousands points": CLEAN_CSV.replace(",", ";").replace("1650.5", "1.650,5"),
    "thousands spaces": CLEAN_CSV.replace(",", ";").replace("1650.5", "1\u202f650,5"),
    "minus sign": CLEAN_CSV.replace("\n-3", "\n\N{MINUS SIGN}3"),
    "spaces before quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN_CSV.splitlines()),
    "spaces around quotes": "".join('"' + line.replace(",", '" , "') + '" \n' for line in CLEAN_CSV.splitlines()),
    "spaces after quotes": CLEAN_CSV.replace("New York", '"New York" '),
    "double spacing": CLEAN_CSV.replace("\n", "\r\n\r\n"),
    "separators after the data": CLEAN_CSV.replace("e\n", "e,\n"),
    "dotted dates and decimal commas": replace_dates("31.01.2024", "08.06.2023")
    .replace(",", ";")
    .replace("0.5", "0,5"),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "row index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN_CSV.splitlines())),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines()),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "no-break space": CLEAN_CSV.replace(" ", "\xa0"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "NA": CLEAN_CSV.replace("\n,", "\nNA,").replace(",,00123,,", ",NA,00123,NULL,n/a"),
    "boolean case": CLEAN_CSV.replace("true", "TRUE").replace("false", "False"),
    "exponent": CLEAN_CSV.replace("1650.5", "1.6505E+03"),
    "day first": replace_dates("31/01/2024", "08/06/2023"),
    "month first": replace_dates("1/31/2024", "6/8/2023"),
    "dotted dates": replace_dates("31.01.2024", "08.06.2023"),
    "month names": replace_dates("31 Jan 2024", "8 June 2023"),
    "offsets": replace_dates("2024-01-31T02:00:00+02:00", "2023-06-08 00:00:00.000Z"),
    "times of day": replace_dates("1/31/2024 12:00 AM", "6/8/2023 0:00"),
}


@pytest.fixture
def open_reader(tmp_path):
    """Provide a function that writes text, bytes or a frame (as Parquet) to a file, and opens it."""

    def write_and_open(content, expected_names=(), training_dialect=None, **options):
        path = tmp_path / "table [1].csv"
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return TableReader(path, ReadOptions(**options), expected_names, training_dialect)

    return write_and_open


def read_with_schema(reader, schema):
    return reader.read_all_rows().read_model_columns(schema)


def infer_schema(columns, categorical_features=None):
    return Schema.infer_and_encode(pl.DataFrame(columns), categorical_features)[0]


def build_csv(*values):
    """Return semicolon-separated text whose column `x` holds `values`."""
    return "x;y\n" + "".join(f"{value};0\n" for value in values)


@pytest.fixture(params=["python", "query engine"])
def series_backend(request, monkeypatch):
    """Run a test with both the Python path for short series and the Polars path for long series."""
    if request.param == "query engine":
        monkeypatch.setattr(series, "_MAX_PYTHON_ROWS", 0)


@pytest.mark.usefixtures("series_backend")
@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_file_variants_read_as_same_table(open_reader, content):
    assert open_reader(content).read_frame().to_dict(as_series=False) == EXPECTED
    assert read_with_schema(open_reader(content), infer_schema(EXPECTED)).to_dict(as_series=False) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN_CSV.replace("city", ""), "no name for column 2"),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12], "incomplete gzip"),
        (b"PK\x03\x04 and no more", "not a workbook"),
        ("," * 10_000 + "x\n", "10,001 columns, but the limit is 10,000"),
        ("x" * 2**23, "more than 4 MiB"),
        ("name,n\na,1\nb,2.5\nTotal,3.5\n", "ends with a row of totals, row 4"),
        (CLEAN_CSV.replace("New York", "New York, NY"), "6 fields in row 3"),
        (CLEAN_CSV + "12.5,Osl", "2 fields in row 5"),
        (CLEAN_CSV + "\n12.5", "1 fields in row 6"),
        (CLEAN_CSV.replace("New York", '"New York'), "unclosed quote in row 3"),
        (CLEAN_CSV.encode("cp1252"), r"UTF-8 text \(see line 2\). Pass its --encoding"),
        (CLEAN_CSV.encode("utf-16"), "UTF-8 text"),
        (CLEAN_CSV.encode("utf-16-le").replace(b"\xfc", b"u"), "UTF-8 text"),
        (b"PAR1 and no more", "damaged or incomplete Parquet"),
        (CLEAN_CSV.replace("zip", "city"), "2 columns named 'city'"),
        (
            build_csv(1, 2, 3, 4, "five"),
            "row 6, column 'x': 'five' is not a plain number.*--missing 'five'.*--text 'x'",
        ),
        (build_csv(*["?"] * 50, *range(30)), r"row 2, column 'x': '\?' is not a plain number"),
        (build_csv(*(f"${n}" for n in range(30))), "without units"),
        ('x,y\n"1,250",0\n', "may show decimals or thousands"),
        (build_csv("1.250", "950"), "may show decimals or thousands"),
        (build_csv("1,5", "2,5", "1.250"), "'1.250' may show decimals or thousands"),
        ('x,y\n"1,5",0\n', "--decimal ','"),
        (build_csv("01/01/2024", "01/02/2024"), "row 3, column 'x': '01/02/2024' may have the day or the month first"),
        (build_csv("31/01/24"), "--date-format"),
        (build_csv("2024-02-28", "2024-02-30"), "'2024-02-30' is not a date"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_or_ambiguous_file_raises_descriptive_error(open_reader, content, message):
    with pytest.raises(ValueError, match=message):
        open_reader(content).read_frame()


@pytest.mark.usefixtures("series_backend")
@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["1.250", "950"], {"decimal_separator": "."}, [1.25, 950]),
        (["1,250", "950"], {"decimal_separator": ","}, [1.25, 950]),
        (["1.250", "950"], {"decimal_separator": ","}, [1250, 950]),
        (["?", "-999", "2"], {"missing_markers": ("?", "-999")}, [None, None, 2]),
        (["01/02/2024"], {"date_format": "%m/%d/%Y"}, [dt.datetime(2024, 1, 2)]),
        (["31/01/24"], {"date_format": "%d/%m/%y"}, [dt.datetime(2024, 1, 31)]),
        (["01/02/2024 13:05"], {"date_format": "%d/%m/%Y"}, [dt.datetime(2024, 2, 1, 13, 5)]),
        (["2024-01-02"], {"date_format": "%d/%m/%Y"}, [dt.datetime(2024, 1, 2)]),
        (["20240102"], {"date_format": "%Y%m%d"}, [dt.datetime(2024, 1, 2)]),
        (["01022024"], {"date_format": "%d%m%Y"}, [dt.datetime(2024, 2, 1)]),
        ([*["9007199254740993"] * 4, "lost"], {}, [*["9007199254740993"] * 4, "lost"]),
        (["9:30", "noon"], {}, ["9:30", "noon"]),
        (["9:30", "36:00:01.5"], {}, [dt.timedelta(minutes=570), dt.timedelta(hours=36, seconds=1.5)]),
        (["NA", "EU", ""], {}, ["NA", "EU", None]),
        (["NA", "YES", "NO"], {}, [None, "YES", "NO"]),
        (["None", "Gravel"], {}, ["None", "Gravel"]),
        (["36 months", "60 months"], {}, ["36 months", "60 months"]),
        (["9007199254740993", "9007199254740992"], {}, ["9007199254740993", "9007199254740992"]),
        (["0", "0.5", "007.5", "-inf"], {}, [0, 0.5, 7.5, -np.inf]),
        (["", "NA"], {}, [None, None]),
        (["007", "NA", "N/A", "1e3"], {}, ["007", None, None, "1e3"]),
        (["-1", "2500000000000000000"], {}, [-1, 2.5e18]),
        (["0/1", "1-5", "1.2.3"], {}, ["0/1", "1-5", "1.2.3"]),
        ([" True", "NA", "FALSE"], {}, [True, None, False]),
    ],
)
def test_type_inference_returns_expected_values(open_reader, values, options, expected):
    assert open_reader(build_csv(*values), **options).read_frame()["x"].to_list() == expected


def test_type_inference_uses_rows_beyond_sample(open_reader):
    assert open_reader(build_csv(*range(5000), "0.5")).read_frame()["x"][-1] == 0.5
    assert open_reader(build_csv(*range(5000), "007")).read_frame()["x"][-1] == "007"
    with pytest.raises(ValueError, match="row 5002"):
        open_reader(build_csv(*range(5000), "lots")).read_frame()


@pytest.mark.parametrize("name", ["*", "^x.*$", "w[kg]", "größe"])
def test_column_name_is_not_interpreted_as_pattern(open_reader, name):
    frame = open_reader(f"xy,{name}\n" + "1,a\n2,\n" * 300).read_frame()
    assert Schema.infer_and_encode(frame)[0].names == ("xy", name)
    assert frame.row(0) == (1, "a")


def test_as_text_and_schema_override_type_inference(open_reader):
    batch = open_reader(build_csv(1, "NA", "3+")).read_all_rows()
    assert batch.infer_column("X", as_text=True).to_list() == ["1", "NA", "3+"]
    assert read_with_schema(open_reader(build_csv("007", "010")), infer_schema({"x": [0.5]}))["x"].to_list() == [7, 10]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_option_is_applied(open_reader, encoding):
    assert open_reader(CLEAN_CSV.encode(encoding), encoding=encoding).read_frame().to_dict(as_series=False) == EXPECTED


def test_skipped_rows_and_columns_produce_notices(open_reader):
    reader = open_reader("Claims\n,a,b\n0,1,2\n,,\n1,NA,NA\n\n")
    assert reader.read_frame().rows() == [(1, 2), (None, None)]
    assert [notice.split(";")[0] for notice in reader.notices] == [
        "Took row 2 for the header",
        "Left out the column without a name, which labels the rows.",
        "Skipped 2 empty rows.",
    ]


def test_expected_names_select_header_but_never_data_row(open_reader):
    assert open_reader("Fraud\nExported,today\nx,y,fraud\n1,2,no\n", ["fraud"]).column_names == ["x", "y", "fraud"]
    assert open_reader("Exported,today\nx,y\n1,2\n", ["x", "y"]).column_names == ["x", "y"]
    assert open_reader("x,y,fraud\na,b,yes\n", ["yes"]).column_names == ["x", "y", "fraud"]
    assert open_reader("Exported,today\nx,y\n1,2\n", header_row=2).read_frame().to_dicts() == [{"x": 1, "y": 2}]


def test_category_named_total_is_not_totals_row(open_reader):
    assert open_reader("loss,n\nPartial,1\nNone,2\nTotal,7\n").read_frame()["n"].to_list() == [1, 2, 7]


def test_quote_inside_unquoted_field_is_literal(open_reader):
    assert open_reader('n,item\n1,5" disk\n2,3" nail\n').read_frame()["item"].to_list() == ['5" disk', '3" nail']


@pytest.mark.usefixtures("series_backend")
def test_schema_determines_parsing_of_new_rows(open_reader):
    schema = infer_schema(
        {"Zip": ["99100", "x"], "note": [" padded", "NA"], "id": [2**60 + 1, 5], "n": [0.5, 1]}, ["id"]
    )
    reader = open_reader(f"extra,extra,N,ID,note,zip \n?,1,007,{2**60 + 1},padded,99100\n?,2,1,5,NA,NA\n")
    assert read_with_schema(reader, schema).rows() == [
        ("99100", " padded", 2**60 + 1, 7),
        (None, "NA", 5, 1),
    ]


@pytest.mark.parametrize("rows", ["", "NA,,,,,\n"])
def test_all_missing_column_is_valid_for_every_kind(open_reader, rows):
    schema = infer_schema(EXPECTED | {"duration": [dt.timedelta(1)] * 3})
    frame = read_with_schema(open_reader(",".join(schema.names) + "\n" + rows), schema)
    values = schema.encode(frame).gather_values(None, slice(None))
    assert_array_equal(values, np.full((6, len(rows.splitlines())), np.nan))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("city", "town"), "no column 'city'"),
        (CLEAN_CSV.replace("-3", "many"), "row 4, column 'amount'"),
        (CLEAN_CSV.replace("true", "maybe"), "neither true nor false"),
        (replace_dates("45322", "45085"), "'45322' is not a date"),
    ],
)
def test_rows_incompatible_with_schema_are_rejected(open_reader, content, message):
    with pytest.raises(ValueError, match=message):
        read_with_schema(open_reader(content), infer_schema(EXPECTED))


def test_one_column_does_not_match_two_names_differing_in_case(open_reader):
    with pytest.raises(ValueError, match="no column 'A'"):
        read_with_schema(open_reader("a,b\n1,2\n"), infer_schema({"a": [1], "A": [2]}))


def test_unnamed_schema_matches_by_position_and_requires_header(open_reader):
    schema, _ = Schema.infer_and_encode(np.ones((1, 2)))
    assert read_with_schema(open_reader("b,a\n1,2\n"), schema).rows() == [(1, 2)]
    for content in "1.5,2\n3,4\n", "a,b,c\n1,2,3\n":
        with pytest.raises(ValueError, match="must have a header and just its 2 columns"):
            read_with_schema(open_reader(content), schema)


def test_parquet_preserves_types_and_drops_pandas_index(open_reader):
    content = pd.DataFrame({"n": ["1", " 2", "3"], "zip": [7, 8, 9]}, index=[5, 3, 9]).to_parquet()
    assert open_reader(content).read_frame().rows() == [("1", 7), (" 2", 8), ("3", 9)]
    schema = infer_schema({"n": [0.5], "zip": ["7"]})
    assert read_with_schema(open_reader(content), schema).rows() == [(1, "7"), (2, "8"), (3, "9")]
    padded_schema = infer_schema({"zip": ["007"]})
    with pytest.raises(ValueError, match="holds numbers, but held text"):
        padded_schema.encode(read_with_schema(open_reader(content), padded_schema))


def test_csv_module_output_round_trips(open_reader):
    rng = random.Random(0)
    rows = [["".join(["x", *rng.choices('ab,;"\n é', k=rng.randrange(6)), "x"]) for _ in "abc"] for _ in range(200)]
    rows[5][2] = None
    text = io.StringIO()
    csv.writer(text).writerows([["a", "b;c", "d"], *rows])
    assert [list(row) for row in open_reader(text.getvalue()).read_frame().rows()] == rows


def read_batches(reader, schema):
    numeric_columns = [column.name for column in schema.columns if column.kind == "number"]
    return [batch.read_model_columns(schema) for batch in reader.iterate_batches(numeric_columns)]


@pytest.mark.parametrize("block_bytes", [1, 300, 2**24])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_parsed_values_are_independent_of_block_size(open_reader, monkeypatch, block_bytes, compress):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", block_bytes)
    ambiguous_row = '01/02/2024,1.5,"a,\nb",1\n'
    content = "Title\nday,n,note,flag\n" + ambiguous_row * 30 + '\n03/04/2024,NA,007,TRUE\n05/31/2024,"1,250.5",NA,0\n'
    schema = infer_schema({"day": [dt.date.min], "n": [0.5], "note": ["007"], "flag": [True]})
    batches = read_batches(open_reader(compress(content.encode())), schema)
    assert (len(batches) > 1) == (block_bytes < 1000)
    assert pl.concat(batches).rows() == [
        *[(dt.datetime(2024, 1, 2), 1.5, "a,\nb", True)] * 30,
        (dt.datetime(2024, 3, 4), None, "007", True),
        (dt.datetime(2024, 5, 31), 1250.5, None, False),
    ]


@pytest.mark.parametrize("block_bytes", [1, 2**24])
@pytest.mark.parametrize(
    ("last_lines", "message"),
    [
        (b"13/01/2024,1\n01/13/2024,1\n", "is not a date like the others"),
        (b"01/02/2024,1\n", "row 32, column 'day': '01/02/2024' may have the day or the month first"),
        (b"01/01/2024,many\n", "row 32, column 'n'"),
        (b"01/01/2024\n", "1 fields in row 32"),
        (b"01/01/2024,\xff\n", "line 32"),
    ],
)
def test_errors_are_independent_of_block_size(open_reader, monkeypatch, block_bytes, last_lines, message):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(csv_reader, "_DETECTION_BYTES", 50)
    with pytest.raises(ValueError, match=message):
        read_batches(
            open_reader(b"day,n\n" + b"01/01/2024,1\n" * 30 + last_lines),
            infer_schema({"day": [dt.date.min], "n": [0.5]}),
        )


def test_single_column_file_may_have_decimal_commas(open_reader):
    assert open_reader("x\n1,5\n2\n", ["x"]).read_frame()["x"].to_list() == [1.5, 2]


def test_parquet_categoricals_parse_as_numbers_and_dates_do_not(open_reader):
    reader = open_reader(pl.DataFrame({"c": pl.Series(["7"], dtype=pl.Categorical), "time": [dt.date.min]}))
    assert read_with_schema(reader, infer_schema({"c": [0.5]})).rows() == [(7,)]
    with pytest.raises(ValueError, match="holds Date, but numbers are needed"):
        read_with_schema(reader, infer_schema({"time": [0.5]}))


@pytest.mark.parametrize("block_bytes", [1, 9, 2**24])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("lines", "interior_values"),
    [
        (["x,y", ",", "1,1", ",", ",", "", "NA,NA", " , ", "2,2", ",", ""], [None, 1, None, None, None, None, 2]),
        (["x,y", "1,1", "", "", "2,2", ""], [1, 2]),
        (["x", "", "1", "", '""', "NA", "2", "", ""], [None, 1, None, None, None, 2]),
    ],
)
def test_empty_row_policy_is_independent_of_block_size(
    open_reader, monkeypatch, block_bytes, line_end, lines, interior_values
):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", block_bytes)
    all_values = [int(line[0]) if line[:1].isdigit() else None for line in lines[1:]]
    non_empty_values = [value for value, line in zip(all_values, lines[1:], strict=True) if line.strip(', "')]
    for policy, expected in (
        (EmptyRowPolicy.SKIP_ALL, non_empty_values),
        (EmptyRowPolicy.KEEP_INTERIOR, interior_values),
        (EmptyRowPolicy.KEEP_ALL, all_values),
    ):
        reader = open_reader(line_end.join([*lines, ""]), ["x"])
        batches = [
            batch.read_model_columns(infer_schema({"x": [0.5]})) for batch in reader.iterate_batches(["x"], policy)
        ]
        assert pl.concat(batches)["x"].to_list() == expected
        assert reader.n_skipped_rows == len(all_values) - len(expected)


def test_missing_marker_beyond_sample_is_null_in_float_column(open_reader):
    batch = open_reader("x,y\n" + "0.5,1\n" * 2000 + "NA,1\n").read_all_rows(inferred_columns=["x", "y"])
    assert batch.infer_column("x").tail(2).to_list() == [0.5, None]


def test_training_dialect_resolves_ambiguity_but_does_not_override_file(open_reader):
    training_reader = open_reader("day;n\n31/01/2024;0,5\n?;?\n", missing_markers=("?",))
    schema, _ = Schema.infer_and_encode(training_reader.read_frame())
    dialect = training_reader.dialect
    ambiguous_reader = open_reader("DAY;N\n01/02/2024;1,250\n?;?\n", training_dialect=dialect)
    assert read_with_schema(ambiguous_reader, schema).rows() == [(dt.datetime(2024, 2, 1), 1.25), (None, None)]
    conflicting_reader = open_reader("day;n\n01/02/2024;1.250\n01/31/2024;0.5\n", training_dialect=dialect)
    assert read_with_schema(conflicting_reader, schema).row(0) == (dt.datetime(2024, 1, 2), 1.25)


def test_parquet_is_batched_and_applies_missing_markers(open_reader, monkeypatch):
    monkeypatch.setattr(parquet_reader, "_MAX_BATCH_ELEMENTS", 20)
    frame = pl.DataFrame({"n": range(50), "c": ["?", "a"] * 25})
    batches = read_batches(open_reader(frame, missing_markers=("?", "3")), infer_schema({"n": [0.5], "c": ["a"]}))
    assert len(batches) == 5
    assert pl.concat(batches).rows() == [(None if n == 3 else n, "a" if n % 2 else None) for n in range(50)]
    assert open_reader(frame.clear()).read_frame().shape == (0, 2)


@pytest.mark.skipif(os.name == "nt", reason="requires a named pipe")
def test_named_pipe_reads_as_regular_file(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[CLEAN_CSV.encode()], daemon=True).start()
    assert TableReader(pipe, ReadOptions()).read_frame().to_dict(as_series=False) == EXPECTED


def build_workbook(**sheets):
    """Return the bytes of a workbook that has one sheet per keyword, with the rows in its value."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()


def test_workbook_reads_as_equivalent_csv(open_reader):
    rows = [["Claims"], [], *([None, *row] for row in [list(EXPECTED), *zip(*EXPECTED.values(), strict=True)])]
    content = build_workbook(notes=[["Read me"]], data=rows)
    for reader in open_reader(content, ["amount"], header_row=3), open_reader(content, ["amount"]):
        assert read_with_schema(reader, infer_schema(EXPECTED)).to_dict(as_series=False) == EXPECTED
    assert open_reader(content, sheet="Data").read_frame().to_dict(as_series=False) == EXPECTED
    with pytest.raises(ValueError, match=r"no sheet 'other'\. Give --sheet one of 'notes', 'data'"):
        open_reader(content, sheet="other")


def test_workbook_preserves_digits_and_reports_error_cells(open_reader):
    values = [0.12345678901234, 1e-12, "NA", "#DIV/0!", "1,5", 1.125]
    reader = open_reader(
        build_workbook(data=[["x", "time"], *([value, dt.time(14, 5)] for value in values)]), decimal_separator=","
    )
    assert reader.read_frame()["x"].to_list() == [0.12345678901234, 1e-12, None, None, 1.5, 1.125]
    assert reader.read_frame()["time"][0] == dt.timedelta(hours=14, minutes=5)
    assert "1 cell with an error such as #N/A as missing, the first in row 5" in reader.notices[0]


def test_workbook_distinguishes_dates_times_and_durations(open_reader):
    dates = [dt.datetime(2024, 1, 31), dt.datetime(1900, 1, 1), dt.datetime(2024, 1, 31, 13, 30)]
    times = [dt.time(0), dt.time(9, 5, 30), "NA"]
    durations = [dt.timedelta(0), dt.timedelta(hours=27, minutes=5), dt.timedelta(days=70)]
    frame = open_reader(
        build_workbook(data=[["day", "time", "duration"], *zip(dates, times, durations, strict=True)])
    ).read_frame()
    assert frame["day"].to_list() == dates
    assert frame["time"].to_list() == [dt.timedelta(0), dt.timedelta(hours=9, minutes=5, seconds=30), None]
    assert frame["duration"].to_list() == durations
