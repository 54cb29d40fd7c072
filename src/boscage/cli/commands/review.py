"""Implement the `boscage review` subcommands, which operate on a cascade's review queue."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from boscage.cli.options import (
    DataFileArgument,
    EncodingOption,
    JobsOption,
    JsonOption,
    ModelFileArgument,
    ReadFlags,
    TableOutputOption,
    TrustedOption,
    expand_option_groups,
    load_model,
    validate_output_path,
)
from boscage.cli.output import print_json, print_notice, print_result
from boscage.utils.formatting import format_count

if TYPE_CHECKING:
    from boscage.review.queue import ReviewQueue

app = typer.Typer(help="Queue a cascade's cases for people, take their verdicts, and watch the miss rate.")

CaseIdArgument = Annotated[str, typer.Argument(metavar="ID", help="The case's ID.")]
VerdictArgument = Annotated[str, typer.Argument(metavar="VERDICT", help="positive or negative.")]
QueueOption = Annotated[Path, typer.Option("--queue", metavar="FILE", help="The review queue.")]
ReviewerOption = Annotated[str, typer.Option(metavar="NAME", help="Who is reviewing.")]
NoteOption = Annotated[str, typer.Option("--note", metavar="TEXT", help="Kept with the verdict.")]
SinceOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only rows queued from this date or time on, in UTC.")
]
UntilOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only rows queued before this date or time, in UTC.")
]
AuditRateOption = Annotated[
    float | None,
    typer.Option(metavar="FRACTION", help="The share of all rows that a new queue audits.", show_default="0.02"),
]


@app.command("add")
@expand_option_groups
def enqueue_rows(
    model_path: ModelFileArgument,
    data_path: DataFileArgument,
    queue_path: QueueOption,
    id_column: Annotated[
        str | None,
        typer.Option("--id", metavar="COLUMN", help="Tells rows apart.", show_default="that of fit, or the row number"),
    ] = None,
    display_columns: Annotated[
        list[str] | None, typer.Option("--show", metavar="COLUMN", help="Show reviewers this column too. Repeatable.")
    ] = None,
    audit_rate: AuditRateOption = None,
    version: Annotated[str | None, typer.Option(metavar="NAME", help="The model's.", show_default="its hash")] = None,
    jobs: JobsOption = None,
    trusted: TrustedOption = None,
    as_json: JsonOption = False,
    *,
    read_flags: ReadFlags,
) -> None:
    """Decide all of a file's rows, and queue those to review and the audit sample."""
    from boscage.cli.commands.review_io import read_review_batch
    from boscage.review.queue import ReviewQueue

    cascade = load_cascade(model_path, trusted, jobs)
    read_options = read_flags.to_read_options()
    X, ids, extra_columns = read_review_batch(cascade, data_path, read_options, id_column, display_columns or [])
    queue = ReviewQueue(queue_path, audit_rate=audit_rate)
    result = queue.add(cascade, X, ids, show=extra_columns, version=version)
    if as_json:
        print_json(asdict(result) | {"backlog": queue.backlog()})
        return
    duplicate_count = result.rows - result.new_rows
    suffix = f", of which {duplicate_count:,} had been seen before" if duplicate_count > 0 else ""
    print_result(f"Added {format_count(result.new_cases, 'case')} from {format_count(result.rows, 'row')}{suffix}.")
    _print_backlog(queue)


@app.command("next")
def show_next_case(
    queue_path: QueueOption,
    reviewer: ReviewerOption,
    restore: Annotated[bool, typer.Option("--restore", help="Be offered the cases that you skipped again.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the case that you hold, or else take the next one."""
    from boscage.cli.commands.review_io import print_case

    queue = _open_existing_queue(queue_path)
    if restore:
        queue.restore_skipped(reviewer)
    case = queue.next_case(reviewer)
    if as_json:
        print_json({"case": case and asdict(case), "backlog": queue.backlog()})
        return
    if case:
        print_case(case)
    else:
        print_result("No case is waiting for you.")
        if skipped_count := queue.skipped(reviewer):
            print_result(f"You skipped {format_count(skipped_count, 'case')}, which --restore offers you again.")
    _print_backlog(queue)


@app.command("record")
def record_verdict(
    case_id: CaseIdArgument,
    verdict: VerdictArgument,
    queue_path: QueueOption,
    reviewer: ReviewerOption,
    note: NoteOption = "",
) -> None:
    """Give a case its verdict, and see what the cascade made of it."""
    record = _open_existing_queue(queue_path).record(case_id, verdict, reviewer, note)
    score = "no score" if record.score is None else f"score {record.score:.3g}"
    print_result(
        f"Case {record.id} is {record.verdict}. Stage {record.stage} had said {record.decision}, with {score}."
    )


@app.command("correct")
def correct_verdict(
    case_id: CaseIdArgument,
    verdict: VerdictArgument,
    queue_path: QueueOption,
    reviewer: ReviewerOption,
    note: NoteOption = "",
) -> None:
    """Replace a verdict. The old one stays in the history."""
    record = _open_existing_queue(queue_path).correct(case_id, verdict, reviewer, note)
    print_result(f"Case {record.id} is now {record.verdict}.")


@app.command("skip")
def skip_case(case_id: CaseIdArgument, queue_path: QueueOption, reviewer: ReviewerOption) -> None:
    """Leave a case that you hold to the others."""
    _open_existing_queue(queue_path).skip(case_id, reviewer)
    print_result(f"Skipped case {case_id}.")


@app.command("undo")
def reopen_case(case_id: CaseIdArgument, queue_path: QueueOption, reviewer: ReviewerOption) -> None:
    """Withdraw your verdict or skip, and hold the case again."""
    case = _open_existing_queue(queue_path).undo(case_id, reviewer)
    print_result(f"Case {case.id} is open again, and you hold it.")


@app.command("sheet")
def export_cases(
    queue_path: QueueOption,
    reviewer: ReviewerOption,
    output: TableOutputOption = None,
    count: Annotated[int, typer.Option(min=1, help="How many cases to take.")] = 100,
    hold_hours: Annotated[float, typer.Option(help="How long they stay yours.")] = 24,
) -> None:
    """Take the next cases as a spreadsheet with a verdict column to fill in."""
    queue = _open_existing_queue(queue_path)
    validate_output_path(output, queue_path)
    case_count = queue.export_cases(output, reviewer, count, hold_hours)
    print_notice(f"{reviewer} holds {format_count(case_count, 'case')}.")


@app.command("import")
def import_verdicts(
    verdicts_path: Annotated[Path, typer.Argument(metavar="FILE", help="A table with the columns id and verdict.")],
    queue_path: QueueOption,
    reviewer: Annotated[str | None, typer.Option(metavar="NAME", help="For lines that name nobody.")] = None,
    correct: Annotated[bool, typer.Option("--correct", help="Let the file replace verdicts.")] = False,
    encoding: EncodingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take all the verdicts in a file, or none if a line is wrong."""
    counts = asdict(_open_existing_queue(queue_path).import_verdicts(verdicts_path, reviewer, correct, encoding))
    if as_json:
        print_json(counts)
    else:
        print_result(", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))


@app.command("export")
def export_verdicts(
    queue_path: QueueOption,
    output: TableOutputOption = None,
    history: Annotated[bool, typer.Option("--history", help="Include corrected and withdrawn verdicts.")] = False,
) -> None:
    """Write the verdicts, with who gave them and when."""
    queue = _open_existing_queue(queue_path)
    validate_output_path(output, queue_path)
    queue.export_verdicts(output, history)


@app.command("status")
def show_status(
    queue_path: QueueOption,
    since: SinceOption = None,
    until: UntilOption = None,
    confidence: Annotated[float, typer.Option(help="Of the interval and the test for drift.")] = 0.95,
    as_json: JsonOption = False,
) -> None:
    """Report the backlog and, for each model version, the audited miss rate and the drift of its stages."""
    from boscage.cli.commands.review_io import print_audit_report

    queue = _open_existing_queue(queue_path)
    reports = {
        version: queue.monitor(version=version, since=since, until=until, confidence=confidence)
        for version in queue.versions()
    }
    if as_json:
        versions = {version: asdict(report) for version, report in reports.items()}
        print_json({"backlog": queue.backlog(), "audit_rate": queue.audit_rate, "versions": versions})
        return
    _print_backlog(queue)
    for version, report in reports.items():
        if report.rows:
            print_audit_report(version, report)


@app.command("recalibrate")
def recalibrate_cascade(
    model_path: ModelFileArgument,
    queue_path: QueueOption,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="Where to save the new model.")],
    since: SinceOption = None,
    until: UntilOption = None,
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="Tells which rows belong together.")] = None,
    trusted: TrustedOption = None,
) -> None:
    """Calibrate a cascade again on the audit sample alone, and save it as a new model."""
    validate_output_path(output, model_path, queue_path)
    cascade = load_cascade(model_path, trusted)
    group = group or cascade.schema_.provenance.roles.group
    recalibrated = _open_existing_queue(queue_path).recalibrate(cascade, since=since, until=until, groups=group)
    recalibrated.save(output)
    print_result(str(recalibrated.summary()))
    print_result(f"Saved {output}")


def load_cascade(path: Path, trusted: list[str] | None, jobs: int | None = None) -> Any:
    """Load a model as `load_model` does, and raise ValueError unless it is a cascade."""
    from boscage.estimators.capabilities import get_capabilities  # imports NumPy, which --help does not need

    model = load_model(path, trusted, jobs)
    if not get_capabilities(model).has_decisions:
        raise ValueError(f"{path} holds a {type(model).__name__}, and a queue needs a cascade: fit --model cascade.")
    return model


def _open_existing_queue(path: Path) -> "ReviewQueue":
    from boscage.review.queue import ReviewQueue

    if not path.exists():
        raise ValueError(f"There is no queue {path}. Check the name, or make it with `boscage review add`.")
    return ReviewQueue(path)


def _print_backlog(queue: "ReviewQueue") -> None:
    print_result(f"Backlog: {format_count(queue.backlog(), 'case')}")
