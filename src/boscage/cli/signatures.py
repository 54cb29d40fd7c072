"""Declare the commands whose modules in `commands` import numerical libraries, and import those modules lazily."""

from pathlib import Path
from typing import Annotated

import typer

from boscage.cli.estimator_factory import (
    EstimatorSpec,
    FitOptions,
    ModelType,
    ModelTypeOptions,
    parse_parameter_assignments,
)
from boscage.cli.options import (
    DataFileArgument,
    EvaluationColumnOptions,
    JobsOption,
    JsonOption,
    ModelFileArgument,
    PredictOptions,
    ReadFlags,
    SchedulerOption,
    TrainingColumnOptions,
    TrustedOption,
    expand_option_groups,
    load_model,
    validate_output_path,
)
from boscage.cli.task_type import TaskType

_MODEL_TYPE_NAMES = ", ".join(ModelType)

TaskOption = Annotated[
    TaskType | None,
    typer.Option("--task", metavar="TASK", help="classification or regression.", show_default="inferred"),
]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Decides every random choice.")]
AssignmentsOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An estimator parameter. Repeatable.")
]


@expand_option_groups
def run_fit(
    data_path: DataFileArgument,
    *,
    column_options: TrainingColumnOptions,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="MODEL", help="Where to save.", show_default="FILE.boscage")
    ] = None,
    model_type: Annotated[
        ModelType, typer.Option("--model", metavar="KIND", help=f"One of {_MODEL_TYPE_NAMES}.")
    ] = ModelType.BOOSTING,
    task: TaskOption = None,
    assignments: AssignmentsOption = None,
    holdout: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=0.5,
            metavar="FRACTION",
            help="The rows to score on; 0 for none.",
            show_default="0.2, up to 20,000",
        ),
    ] = None,
    refit: Annotated[
        bool | None,
        typer.Option(help="After scoring, fit again on all rows.", show_default="below 400,000 rows"),
    ] = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
    model_type_options: ModelTypeOptions,
    read_flags: ReadFlags,
) -> None:
    """Check a table, fit a model, score it on held-out rows and save it."""
    parameters = parse_parameter_assignments(assignments or [])
    spec = EstimatorSpec(model_type, seed, jobs, parameters).with_options(model_type_options)
    task = task or _get_implied_task(column_options, [spec])
    file_name = (data_path.resolve() if data_path.is_dir() else data_path).name
    output = output or Path(f"{Path(file_name.removesuffix('.gz')).stem}.boscage")
    validate_output_path(output, data_path)
    fit_options = FitOptions(spec, holdout, refit, output, as_json)
    if scheduler is not None:
        if column_options.offset or column_options.exposure:
            raise typer.BadParameter("--offset and --exposure are not supported with --scheduler.")
        from boscage.cli.commands.fit_distributed import fit_on_scheduler

        fit_on_scheduler(scheduler, data_path, read_flags.to_read_options(), column_options, task, fit_options)
        return

    from boscage.cli.training_file import read_training_file

    training_file = read_training_file(data_path, read_flags.to_read_options(), column_options, task)

    # This import comes second because read_training_file imports scikit-learn faster, with `lazy_imports`.
    from boscage.cli.commands.fit import LocalTrainer, fit_and_save

    fit_and_save(training_file, fit_options, LocalTrainer())


@expand_option_groups
def run_predict(
    model_path: ModelFileArgument,
    data_path: DataFileArgument,
    *,
    predict_options: PredictOptions,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    trusted: TrustedOption = None,
    read_flags: ReadFlags,
) -> None:
    """Write a prediction for each row, in order. The file may be larger than memory."""
    if predict_options.as_json and not predict_options.output:
        raise typer.BadParameter("--json takes standard output, so the predictions need -o.")
    validate_output_path(predict_options.output, model_path, data_path)

    from boscage.cli.commands.predict import predict_file
    from boscage.io import check_output_format

    check_output_format(predict_options.output)
    if scheduler is not None:
        jobs = jobs or 1  # Dask already runs the fragments in parallel
    model = load_model(model_path, trusted, jobs)
    predict_file(model, data_path, read_flags.to_read_options(), predict_options, scheduler)


@expand_option_groups
def run_evaluate(
    model_path: ModelFileArgument,
    data_path: DataFileArgument,
    *,
    column_options: EvaluationColumnOptions,
    jobs: JobsOption = None,
    trusted: TrustedOption = None,
    as_json: JsonOption = False,
    read_flags: ReadFlags,
) -> None:
    """Score a saved model on rows whose answers are known, with intervals and against a trivial baseline."""
    from boscage.cli.commands.evaluate import evaluate_file

    model = load_model(model_path, trusted, jobs)
    evaluate_file(model, data_path, read_flags.to_read_options(), column_options, as_json)


@expand_option_groups
def run_compare(
    data_path: DataFileArgument,
    *,
    column_options: TrainingColumnOptions,
    model_types: Annotated[
        list[ModelType] | None,
        typer.Option(
            "--model", metavar="KIND", help="A kind to compare. Repeatable.", show_default="all but auto and cascade"
        ),
    ] = None,
    fold_count: Annotated[
        int, typer.Option("--folds", min=2, max=100, metavar="N", help="Folds of the cross-validation.")
    ] = 5,
    task: TaskOption = None,
    assignments: AssignmentsOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    as_json: JsonOption = False,
    read_flags: ReadFlags,
) -> None:
    """Cross-validate the kinds of model side by side: score, spread, time and size."""
    if not model_types:
        model_types = [model_type for model_type in ModelType if model_type not in (ModelType.AUTO, ModelType.CASCADE)]
    if ModelType.CASCADE in model_types:
        raise typer.BadParameter("A cascade decides rather than predicts, so it has no score to compare. Use fit.")
    specs = [
        EstimatorSpec(model_type, seed, jobs, parse_parameter_assignments(assignments or []))
        for model_type in dict.fromkeys(model_types)
    ]
    task = task or _get_implied_task(column_options, specs)

    from boscage.cli.training_file import read_training_file

    training_file = read_training_file(data_path, read_flags.to_read_options(), column_options, task)

    from boscage.cli.commands.compare import compare_estimators

    compare_estimators(training_file, specs, fold_count, as_json)


def run_inspect(model_path: ModelFileArgument, trusted: TrustedOption = None, as_json: JsonOption = False) -> None:
    """Show what a saved model is, what it needs, and which columns matter most to it."""
    from boscage.cli.commands.inspect import inspect_model

    inspect_model(load_model(model_path, trusted), model_path.stat().st_size, as_json)


def run_demo() -> None:
    """Fit and score a model on the breast cancer data that comes with scikit-learn. Saves nothing."""
    from boscage.cli.commands.fit import fit_demo_model

    fit_demo_model()


def _get_implied_task(column_options: TrainingColumnOptions, specs: list[EstimatorSpec]) -> TaskType | None:
    """Return regression if an option applies only to it, and otherwise None."""
    is_regression = column_options.offset or column_options.exposure or any(spec.has_regression_loss for spec in specs)
    return TaskType.REGRESSION if is_regression else None
