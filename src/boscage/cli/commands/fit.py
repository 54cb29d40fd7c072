"""Implement `boscage fit`: summarize the data, score a model on held-out rows, refit on all rows and save."""

from __future__ import annotations

import math
import sys
from typing import Any, Protocol

import polars as pl

from boscage.cli import splits
from boscage.cli.commands.evaluate import evaluate_on_holdout, print_scores, scores_to_json
from boscage.cli.commands.inspect import get_validation_summary, print_validation_summary
from boscage.cli.estimator_factory import EstimatorSpec, FitOptions, ModelType
from boscage.cli.labelled_data import LabelledData
from boscage.cli.output import print_json, print_notice, print_result
from boscage.cli.task_type import TaskType
from boscage.cli.training_file import TrainingFile
from boscage.data.provenance import ColumnRoles
from boscage.estimators.capabilities import get_capabilities
from boscage.evaluation import Evaluation
from boscage.utils.formatting import format_count

MIN_ROWS_FOR_HOLDOUT = 20
NO_HOLDOUT_NOTICE = "There are too few rows, groups or times to hold some out for a score."

_DEFAULT_HOLDOUT_FRACTION = 0.2
_MAX_DEFAULT_HOLDOUT_ROWS = 20_000
# From this row count the default holdout is at most 5% of the rows, so a refit doubles the time for almost no gain.
_MIN_ROWS_TO_SKIP_REFIT = 400_000
_MAX_HOLDOUT_FRACTION_TO_SKIP_REFIT = 0.06
_MIN_ROWS_FOR_PROGRESS = 50_000


class Trainer(Protocol):
    """Fit and evaluate estimators, in this process or on a cluster."""

    def fit_model(self, data: LabelledData, spec: EstimatorSpec) -> Any:
        """Return a model fitted on all rows."""

    def fit_and_evaluate(
        self, data: LabelledData, spec: EstimatorSpec, holdout_fraction: float
    ) -> tuple[Any, Evaluation | None]:
        """Return a model fitted without the held-out rows and its scores on them, which are None if there are none."""


class LocalTrainer:
    """A `Trainer` for rows in this process's memory."""

    def fit_model(self, data: LabelledData, spec: EstimatorSpec) -> Any:
        if sys.stderr.isatty() or len(data) >= _MIN_ROWS_FOR_PROGRESS or spec.model_type is ModelType.AUTO:
            print_notice(f"Fitting {spec.model_type} on {format_count(len(data), 'row')}")
        return spec.fit_estimator(data, show_progress=True)

    def fit_and_evaluate(
        self, data: LabelledData, spec: EstimatorSpec, holdout_fraction: float
    ) -> tuple[Any, Evaluation | None]:
        has_enough_rows = len(data) >= MIN_ROWS_FOR_HOLDOUT
        split = splits.create_holdout_split(data, holdout_fraction, spec.seed) if has_enough_rows else None
        if split is None:
            print_notice(NO_HOLDOUT_NOTICE)
            return None, None
        unscored_row_count = int((~split.train & ~split.test).sum())
        if unscored_row_count:
            unscored_rows = format_count(unscored_row_count, "held-out row")
            print_notice(f"The score leaves out {unscored_rows} of classes that the other rows lack.")
        model = self.fit_model(data.select_rows(split.train), spec)
        return model, evaluate_on_holdout(model, data.select_rows(split.test))


def fit_and_save(training_file: TrainingFile, options: FitOptions, trainer: Trainer) -> None:
    """Score a model on a holdout set, refit it on all rows if needed, save it and print the results."""
    data = training_file.data
    spec = options.spec
    spec.build_estimator(data)  # reject invalid parameters before anything is printed
    summary = training_file.report_summary(options.as_json)

    holdout_fraction = options.holdout_fraction
    if holdout_fraction is None:
        holdout_fraction = _get_default_holdout_fraction(spec.model_type, training_file.row_count)
    model: Any
    model, evaluation = trainer.fit_and_evaluate(data, spec, holdout_fraction) if holdout_fraction else (None, None)
    if evaluation and not options.as_json:
        _print_holdout_scores(evaluation)
    needs_refit = not evaluation or _should_refit(model, evaluation, training_file, options)
    if needs_refit:
        model = trainer.fit_model(data, spec)
    _record_provenance(model, data, evaluation)
    model.save(options.output)

    if options.as_json:
        summary |= {
            "estimator": type(model).__name__,
            "held_out": evaluation and {"rows": evaluation.n_rows, "scores": scores_to_json(evaluation.scores)},
            "fitted_on_all_rows": needs_refit,
        }
        print_json(summary | get_validation_summary(model) | {"saved": options.output})
    else:
        print_validation_summary(model)
        suffix = "" if needs_refit else ", fitted without the held-out rows (--refit adds them)"
        print_result(f"Saved {options.output}{suffix}")


def fit_demo_model() -> None:
    """Fit the default model on scikit-learn's breast cancer data and print its holdout scores."""
    from sklearn.datasets import load_breast_cancer

    dataset = load_breast_cancer()
    X = pl.DataFrame(dataset.data, schema=dataset.feature_names.tolist())
    y = pl.Series("target", dataset.target_names[dataset.target])
    data = LabelledData(X, y, TaskType.CLASSIFICATION, ColumnRoles("diagnosis"))
    print_result("Breast Cancer Wisconsin (Diagnostic), as bundled with scikit-learn")
    TrainingFile(data, is_task_inferred=False).report_summary(as_json=False)
    _, evaluation = LocalTrainer().fit_and_evaluate(data, EstimatorSpec(), _DEFAULT_HOLDOUT_FRACTION)
    if evaluation:
        _print_holdout_scores(evaluation)
    print_result("For your own table: boscage fit FILE --target COLUMN")


def _get_default_holdout_fraction(model_type: ModelType, row_count: int) -> float:
    if model_type in (ModelType.AUTO, ModelType.CASCADE):  # these validate themselves during the fit
        return 0
    return min(_DEFAULT_HOLDOUT_FRACTION, _MAX_DEFAULT_HOLDOUT_ROWS / row_count)


def _should_refit(model: Any, evaluation: Evaluation, training_file: TrainingFile, options: FitOptions) -> bool:
    """Return whether to replace `model`, which was fitted without the held-out rows, with a fit on all rows."""
    if options.refit is not None:
        return options.refit
    data = training_file.data
    row_count = training_file.row_count
    if row_count < _MIN_ROWS_TO_SKIP_REFIT or options.holdout_fraction is not None or data.times is not None:
        return True
    # A rare class can fall entirely into the holdout set, and large groups can inflate that set.
    lacks_class = get_capabilities(model).has_classes and len(model.classes_) != data.y.n_unique()
    return lacks_class or evaluation.n_rows > _MAX_HOLDOUT_FRACTION_TO_SKIP_REFIT * row_count


def _record_provenance(model: Any, data: LabelledData, evaluation: Evaluation | None) -> None:
    """Store the column roles, the file dialect and the holdout scores in `model`, for later commands."""
    provenance = model.schema_.provenance
    provenance.roles = data.roles
    provenance.dialect = data.dialect
    if evaluation:
        provenance.held_out_row_count = evaluation.n_rows
        for name, score in evaluation.scores.items():
            provenance.held_out_scores[name] = [value if math.isfinite(value) else None for value in score]


def _print_holdout_scores(evaluation: Evaluation) -> None:
    print_scores(evaluation.scores, f"On {format_count(evaluation.n_rows, 'held-out row')}")
