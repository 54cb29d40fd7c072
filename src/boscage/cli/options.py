"""Define and validate the arguments and options that commands share.

Like every module that `app` imports, this one must import no numerical library at module level. Typer derives an
option's name from its parameter or dataclass field unless the name is explicit, so those names are public.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import boscage
from boscage.cli.lazy_imports import import_scikit_learn

if TYPE_CHECKING:
    from boscage.io import ReadOptions


class DecimalMark(StrEnum):
    """The values of `--decimal`."""

    POINT = "."
    COMMA = ","


def _limit_polars_threads(jobs: int | None) -> int | None:
    """Apply `--jobs` to Polars, which reads POLARS_MAX_THREADS once, on import, and has no other thread limit."""
    if jobs and "polars" not in sys.modules:
        os.environ["POLARS_MAX_THREADS"] = str(jobs)
    return jobs


def create_option_factory(help_section: str) -> Callable[..., Any]:
    """Return a variant of `typer.Option` whose options `--help` lists under the heading `help_section`."""
    return functools.partial(typer.Option, rich_help_panel=help_section)


_create_read_option = create_option_factory("Reading the file")
_create_column_flag = create_option_factory("Columns")
_create_column_option = functools.partial(_create_column_flag, metavar="COLUMN")

DataFileArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="A CSV, TSV, Parquet or xlsx file, or a directory of Parquet files.")
]
ModelFileArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model.")]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask cluster, whose workers read the Parquet files.")
]
JobsOption = Annotated[
    int | None, typer.Option(min=1, help="Threads to use.", show_default="all cores", callback=_limit_polars_threads)
]
TableOutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="OUT", help="A .csv, .tsv, .parquet or .xlsx file.", show_default="stdout"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
TrustedOption = Annotated[
    list[str] | None,
    typer.Option(metavar="TYPE", help="A class or function that the model file may hold. Repeatable."),
]
IdsOption = Annotated[
    list[str] | None, _create_column_option("--id", help="Names the rows, and is copied to predictions. Repeatable.")
]
EncodingOption = Annotated[
    str | None, _create_read_option(metavar="NAME", help="Such as cp1252.", show_default="UTF-8")
]
WeightOption = Annotated[str | None, _create_column_option(help="How much each row counts.")]
OffsetOption = Annotated[str | None, _create_column_option(help="Added to each row's raw score.")]
ExposureOption = Annotated[str | None, _create_column_option(help="Multiplies each row's rate, such as years insured.")]
GroupOption = Annotated[
    str | None, _create_column_option(help="Marks rows that belong together, such as one customer's.")
]


@dataclass(frozen=True)
class ReadFlags:
    """The options that describe the format of an input table."""

    missing: Annotated[
        list[str] | None, _create_read_option(metavar="TEXT", help="A cell that means a missing value. Repeatable.")
    ] = None
    decimal: Annotated[
        DecimalMark | None, _create_read_option(help="The decimal mark, where the file leaves doubt.")
    ] = None
    date_format: Annotated[
        str | None, _create_read_option(metavar="FORMAT", help="How dates are written, as in %d/%m/%Y.")
    ] = None
    encoding: EncodingOption = None
    sheet: Annotated[str | None, _create_read_option(metavar="NAME", help="The workbook's sheet.")] = None
    header_row: Annotated[
        int | None, _create_read_option(min=1, max=1000, metavar="N", help="The row that names the columns.")
    ] = None

    def to_read_options(self) -> "ReadOptions":
        """Validate the flags and convert them to the options of `TableReader`."""
        from boscage.io import ReadOptions

        if self.date_format and "%" not in self.date_format:
            raise typer.BadParameter(f"--date-format takes codes such as %d/%m/%Y, not {self.date_format!r}.")
        missing_markers = tuple(self.missing or ())
        decimal = self.decimal.value if self.decimal else None
        return ReadOptions(missing_markers, decimal, self.date_format, self.encoding, self.sheet, self.header_row)


@dataclass(frozen=True)
class TrainingColumnOptions:
    """The options of `fit` and `compare` that assign roles and types to columns."""

    target: Annotated[str, _create_column_option(help="What to predict.")]
    ids: IdsOption = None
    ignore: Annotated[list[str] | None, _create_column_option(help="Leave it out. Repeatable.")] = None
    weight: WeightOption = None
    offset: OffsetOption = None
    exposure: ExposureOption = None
    group: GroupOption = None
    time: Annotated[
        str | None, _create_column_option(help="When each row happened, so that scores are of later rows.")
    ] = None
    shuffle: Annotated[
        bool, _create_column_flag("--shuffle", help="Split at random, even if a date column is sorted.")
    ] = False
    text: Annotated[list[str] | None, _create_column_option(help="Take it as categories, as written. Repeatable.")] = (
        None
    )
    number: Annotated[list[str] | None, _create_column_option(help="Take it as numbers, even 007. Repeatable.")] = None
    merge_case: Annotated[
        bool, _create_column_flag("--merge-case", help="Take labels such as Yes and yes for one class.")
    ] = False


@dataclass(frozen=True)
class EvaluationColumnOptions:
    """The options of `evaluate` and `report` that override the column roles stored in the model."""

    target: Annotated[str | None, _create_column_option(help="The true answers.", show_default="as at fit")] = None
    weight: WeightOption = None
    offset: OffsetOption = None
    exposure: ExposureOption = None
    group: GroupOption = None
    ids: Annotated[
        list[str] | None, _create_column_option("--id", help="Not one of the model's, if those have no names.")
    ] = None


@dataclass(frozen=True)
class PredictOptions:
    """The options that control the output of `predict`."""

    output: TableOutputOption = None
    ids: IdsOption = None
    offset: OffsetOption = None
    exposure: ExposureOption = None
    keep_empty_rows: Annotated[
        bool | None,
        typer.Option(
            "--keep-empty-rows/--skip-empty-rows",
            help="Whether a row with nothing in it gets a prediction.",
            show_default="if it can be a case",
        ),
    ] = None
    explain: Annotated[bool, typer.Option("--explain", help="Add each row's top reasons.")] = False
    reason_count: Annotated[
        int | None,
        typer.Option("--reasons", min=1, max=100, metavar="N", help="How many reasons to add.", show_default="3"),
    ] = None
    as_json: Annotated[bool, typer.Option("--json", help="Print a summary as JSON. Needs -o.")] = False


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let `command` take a dataclass of options, such as `ReadFlags`, as one parameter.

    The wrapper's signature, which Typer reads, has the fields of each dataclass instead of that parameter.
    """
    group_classes: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            group_classes[name] = parameter.annotation
            parameters += inspect.signature(group_classes[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        groups = {
            name: group_class(**{field.name: options.pop(field.name) for field in fields(group_class)})
            for name, group_class in group_classes.items()
        }
        command(**options, **groups)

    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def load_model(path: Path, trusted: list[str] | None = None, jobs: int | None = None) -> Any:
    """Load a fitted estimator and set its `n_jobs` to `jobs`, whatever value it was fitted with."""
    import_scikit_learn()
    try:
        model = boscage.load(path, trusted or ())
    except boscage.UntrustedTypesError as error:
        raise ValueError(
            f"{path} holds types with which a crafted file could run code. If you trust whoever wrote it, pass "
            + " ".join(f"--trusted {name}" for name in [*(trusted or ()), *error.names])
        ) from None
    if not hasattr(model, "schema_"):
        raise ValueError(f"{path} is a checkpoint, or another part of a model. Give a file that a model's save wrote.")
    return model.set_params(n_jobs=jobs) if "n_jobs" in model.get_params(deep=False) else model


def validate_output_path(output: Path | None, *input_paths: Path) -> None:
    """Raise ValueError if `output` is not writable or would alter one of `input_paths`. None is standard output.

    Commands call this first, so that they fail before the work and not after it.
    """
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"{output} is a directory. Give -o the name of a file.")
    real_path = Path(os.path.realpath(output))
    if real_path.is_file() and any(path.exists() and real_path.samefile(path) for path in input_paths):
        raise ValueError(f"The output {output} would replace an input. Give -o another name.")
    if output.suffix.lower() == ".parquet" and any(path.resolve() in output.resolve().parents for path in input_paths):
        raise ValueError(f"The output {output} would become part of the input directory. Give -o another path.")
    is_device = output.exists() and not output.is_file()
    if not is_device and not (real_path.parent.is_dir() and os.access(real_path.parent, os.W_OK)):
        raise ValueError(f"Cannot write {output}: its directory does not exist or is read-only. Give -o another path.")
