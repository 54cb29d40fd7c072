"""Implement `boscage evaluate`, and format scores for the other commands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from boscage.cli.labelled_data import LabelledData, read_labelled_data
from boscage.cli.options import EvaluationColumnOptions
from boscage.cli.output import print_json, print_notices, print_result, print_table
from boscage.estimators.capabilities import get_capabilities
from boscage.evaluation import METRIC_DISPLAY_NAMES, Evaluation, Score, evaluate
from boscage.io import ReadOptions
from boscage.utils.formatting import format_count, format_number

Scores = Mapping[str, Sequence[float | None]]  # by metric name, the values in the order of `Score._fields`


def evaluate_file(
    model: Any, path: Path, read_options: ReadOptions, column_options: EvaluationColumnOptions, as_json: bool
) -> None:
    """Print the scores of `model` on the file at `path`. Warn if a cascade's miss rate is clearly above its bound."""
    data = read_labelled_data(model, path, read_options, column_options)
    evaluation = evaluate(model, data.X, data.y, data.weights, data.groups, **data.offset_arguments)
    scores = evaluation.scores
    warnings = [evaluation.caution] if evaluation.caution else []
    cascade_summary = model.summary() if get_capabilities(model).has_decisions else None
    if cascade_summary and "miss_rate" in scores and scores["miss_rate"].low > cascade_summary.miss_rate_bound:
        warnings.append("The miss rate is above the promised one. These rows differ from the calibration rows.")
    print_notices(data.notices, warnings)
    positive_index = evaluation.positive_class_index
    positive_label = None if positive_index is None else model.classes_.tolist()[positive_index]
    if as_json:
        result: dict[str, Any] = {
            "target": data.roles.target,
            "positive": positive_label,
            "rows": len(data),
            "rows_without_target": data.unlabelled_row_count,
            "scores": scores_to_json(scores),
        }
        if cascade_summary:
            result["miss_rate_bound"] = cascade_summary.miss_rate_bound
        result |= {"training_share": evaluation.training_row_fraction, "remarks": data.notices, "warnings": warnings}
        print_json(result)
        return
    print_scores(scores, f"On {format_count(len(data), 'row')}")
    if positive_label is not None:
        print_result(f"Positive class: {positive_label}")
    if cascade_summary:
        print_result(f"Promised miss rate: at most {format_number(cascade_summary.miss_rate_bound)}")


def evaluate_on_holdout(model: Any, data: LabelledData) -> Evaluation:
    """Evaluate `model` on rows that were held out from its fit, without the check for training rows."""
    return evaluate(
        model, data.X, data.y, data.weights, data.split_groups, **data.offset_arguments, may_be_training_rows=False
    )


def print_scores(scores: Scores, heading: str) -> None:
    """Print a table of each metric's value, confidence interval and baseline."""
    rows = [[heading, "model", "95% interval", "baseline"]]
    for name, score in scores.items():
        value, low, high, baseline = map(format_number, score)
        interval = "?" if low == "?" else f"{low} to {high}"
        rows.append([f"  {METRIC_DISPLAY_NAMES.get(name, name)}", value, interval, baseline])
    print_table(rows)


def scores_to_json(scores: Scores) -> dict[str, Any]:
    return {name: dict(zip(Score._fields, score, strict=True)) for name, score in scores.items()}
