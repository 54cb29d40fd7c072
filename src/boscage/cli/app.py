"""Register the commands with Typer.

A command is a function whose parameters are its options and whose docstring is its help text; `options` defines the
options that several commands share. A command imports its implementation only when it runs, so that `--help` is fast.
It reports a user error by raising ValueError with a one-line message.
"""

from typing import Annotated

import typer

from boscage.cli import signatures
from boscage.cli.commands import convert, report, review, serve, warmup
from boscage.cli.output import print_result

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

app.command("fit")(signatures.run_fit)
app.command("predict")(signatures.run_predict)
app.command("evaluate")(signatures.run_evaluate)
app.command("compare")(signatures.run_compare)
app.command("report")(report.run_report)
app.command("inspect")(signatures.run_inspect)
app.command("convert")(convert.run_convert)
app.command("demo")(signatures.run_demo)
app.command("serve")(serve.run_serve)
app.command("warmup")(warmup.run_warmup)
app.add_typer(review.app, name="review")


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Learn from a table and predict new rows, with ensembles of trees."""
    if version:
        from importlib import metadata

        print_result(f"boscage {metadata.version('boscage')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
