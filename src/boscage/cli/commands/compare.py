"""Implement `boscage compare`: cross-validate several model types on the same folds and rank them."""

from __future__ import annotations

import difflib
import math
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from boscage.cli import splits
from boscage.cli.commands.evaluate import evaluate_on_holdout
from boscage.cli.estimator_factory import EstimatorSpec
from boscage.cli.labelled_data import LabelledData
from boscage.cli.output import format_file_size, print_json, print_notice, print_result, print_table
from boscage.cli.task_type import TaskType
from boscage.cli.training_file import TrainingFile
from boscage.data.splitting import SplitMasks
from boscage.evaluation import METRIC_DISPLAY_NAMES
from boscage.utils.formatting import format_count, format_number

# The first metric that any model reports determines the ranking.
_DISPLAYED_METRICS = {
    TaskType.CLASSIFICATION: ("log_loss", "accuracy", "roc_auc"),
    TaskType.REGRESSION: ("rmse", "mae", "r2", "deviance", "pinball_loss"),
}


def compare_estimators(training_file: TrainingFile, specs: list[EstimatorSpec], fold_count: int, as_json: bool) -> None:
    """Cross-validate each of `specs` and print the results, best first. A failed fit only causes a warning."""
    data = training_file.data
    specs = _drop_unsupported_parameters(specs, data.task)
    folds = splits.create_cv_splits(data, fold_count, specs[0].seed)
    if len(folds) < 2:
        raise ValueError("There are too few rows, groups or times to cross-validate. Add rows, or lower --folds.")
    summary = training_file.report_summary(as_json)
    results = []
    failures = {}
    for number, spec in enumerate(specs, start=1):
        print_notice(f"Cross-validating {spec.model_type} ({number} of {len(specs)})")
        try:
            results.append(_cross_validate(data, spec, folds))
        except ValueError as error:
            failures[spec.model_type.value] = str(error)
            print_notice(f"Warning: {spec.model_type} is left out. {error}")
    if not results:
        raise ValueError("None of the models could be fitted.")
    metrics = [name for name in _DISPLAYED_METRICS[data.task] if any(name in result["scores"] for result in results)]
    results.sort(key=lambda result: result["scores"].get(metrics[0], {"mean": math.inf})["mean"])
    baseline = {name: score for result in results for name, score in result.pop("baseline").items()}
    if as_json:
        print_json(summary | {"folds": len(folds), "models": results, "baseline": baseline, "failures": failures})
    else:
        print_result(f"Mean and standard deviation over {format_count(len(folds), 'fold')}")
        _print_ranking(results, baseline, metrics)


def _drop_unsupported_parameters(specs: list[EstimatorSpec], task: TaskType) -> list[EstimatorSpec]:
    """Keep each `--set` parameter only for the estimators that have it. Raise ValueError if none has."""
    names_by_spec = [set(spec.get_parameter_names(task)) for spec in specs]
    all_names = set().union(*names_by_spec)
    for name in specs[0].parameters:
        if name not in all_names:
            close_matches = difflib.get_close_matches(name, sorted(all_names), 1)
            hint = f" There is {close_matches[0]}." if close_matches else ""
            raise ValueError(f"None of the models has a parameter {name!r}.{hint}")
    return [
        replace(spec, parameters={name: value for name, value in spec.parameters.items() if name in valid_names})
        for spec, valid_names in zip(specs, names_by_spec, strict=True)
    ]


def _cross_validate(data: LabelledData, spec: EstimatorSpec, folds: list[SplitMasks]) -> dict[str, Any]:
    """Return the scores, baseline scores, median fit time and file size (of the last fold's model) for `spec`."""
    fit_durations = []
    fold_scores = []
    for fold in folds:
        train_data = data.select_rows(fold.train)
        test_data = data.select_rows(fold.test)
        start_time = time.perf_counter()
        model = spec.fit_estimator(train_data)
        fit_durations.append(time.perf_counter() - start_time)
        fold_scores.append(evaluate_on_holdout(model, test_data).scores)
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model")
        model.save(model_path)
        byte_count = model_path.stat().st_size
    model_scores = {}
    baseline_scores = {}
    for name in METRIC_DISPLAY_NAMES:
        metric_scores = [scores[name] for scores in fold_scores if name in scores]
        if metric_scores:
            model_scores[name] = _summarize_folds([score.value for score in metric_scores])
            baseline_scores[name] = _summarize_folds([score.baseline for score in metric_scores])
    return {
        "model": spec.model_type.value,
        "scores": model_scores,
        "baseline": baseline_scores,
        "fit_seconds": statistics.median_low(fit_durations),  # the first fit also loads compiled code
        "size_bytes": byte_count,
    }


def _summarize_folds(values: list[float]) -> dict[str, Any]:
    standard_deviation = statistics.stdev(values) if len(values) > 1 else math.nan
    return {"mean": statistics.fmean(values), "spread": standard_deviation, "folds": values}


def _print_ranking(results: list[dict[str, Any]], baseline: dict[str, Any], metrics: list[str]) -> None:
    metric_headings = [heading for name in metrics for heading in (METRIC_DISPLAY_NAMES[name], "spread")]
    table = [["model", *metric_headings, "fit time", "size"]]
    for result in results:
        fit_time = f"{result['fit_seconds']:,.2f} s"
        file_size = format_file_size(result["size_bytes"])
        table.append([result["model"], *_format_scores(result["scores"], metrics), fit_time, file_size])
    table.append(["baseline", *_format_scores(baseline, metrics), "", ""])
    print_table(table)


def _format_scores(scores: dict[str, Any], metrics: list[str]) -> list[str]:
    """Format the mean and standard deviation of each of `metrics`, as empty strings if `scores` lacks it."""
    return [
        format_number(scores[name][key]) if name in scores else "" for name in metrics for key in ("mean", "spread")
    ]
