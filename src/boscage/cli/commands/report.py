"""Implement `boscage report`: write the HTML report of a saved model."""

from pathlib import Path
from typing import Annotated

import typer

from boscage.cli.options import (
    DataFileArgument,
    EvaluationColumnOptions,
    JobsOption,
    JsonOption,
    ModelFileArgument,
    ReadFlags,
    TrustedOption,
    expand_option_groups,
    load_model,
    validate_output_path,
)
from boscage.cli.output import print_json, print_notices, print_result
from boscage.utils.optional_dependencies import require_extra


@expand_option_groups
def run_report(
    model_path: ModelFileArgument,
    data_path: DataFileArgument,
    *,
    column_options: EvaluationColumnOptions,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PAGE", help="The HTML file.", show_default="MODEL-report.html"),
    ] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="The page's heading.")] = None,
    jobs: JobsOption = None,
    trusted: TrustedOption = None,
    as_json: JsonOption = False,
    read_flags: ReadFlags,
) -> None:
    """Write one HTML page on a saved model: its scores on rows with known answers, its errors and its main columns."""
    require_extra("report", "A report")

    from boscage.cli.commands.evaluate import scores_to_json
    from boscage.cli.labelled_data import read_labelled_data
    from boscage.report.page import find_unused_report_path, write_report

    output = output or find_unused_report_path(f"{model_path.stem}-report")
    validate_output_path(output, model_path, data_path)
    model = load_model(model_path, trusted, jobs)
    data = read_labelled_data(model, data_path, read_flags.to_read_options(), column_options)
    print_notices(data.notices)
    title = title or f"{model_path.name} on {data_path.name}"
    evaluation, warnings = write_report(
        model, data.X, data.y, output, data.weights, data.groups, title, data.notices, **data.offset_arguments
    )
    print_notices(warnings=warnings)
    if as_json:
        result = {
            "rows": len(data),
            "scores": scores_to_json(evaluation.scores),
            "training_share": evaluation.training_row_fraction,
            "remarks": data.notices,
            "warnings": warnings,
            "saved": output,
        }
        print_json(result)
    else:
        print_result(f"Saved {output}")
