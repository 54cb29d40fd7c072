"""Implement `boscage inspect`: print a saved model's properties and input columns."""

from __future__ import annotations

from typing import Any

from boscage.cli.commands.evaluate import print_scores, scores_to_json
from boscage.cli.output import format_file_size, print_json, print_result, print_table
from boscage.estimators.capabilities import PredictionTask, get_capabilities
from boscage.utils.formatting import format_count, format_list, format_number

_MAX_PRINTED_COLUMNS = 40
_RUNTIME_PARAMETERS = ("n_jobs", "verbose")  # they do not affect the fitted model
_TASK_NAMES = {
    PredictionTask.CLASSIFICATION: "classification",
    PredictionTask.REGRESSION: "regression",
    PredictionTask.SCREENING: "classification",
}


def inspect_model(model: Any, byte_count: int, as_json: bool) -> None:
    """Print a description of `model`, whose file has `byte_count` bytes."""
    provenance = model.schema_.provenance
    capabilities = get_capabilities(model)
    parameters = model.get_params(deep=False)
    description = {
        "estimator": type(model).__name__,
        "task": _TASK_NAMES[capabilities.task],
        "target": provenance.roles.target,
        "classes": model.classes_ if capabilities.has_classes else None,
        **{role: getattr(provenance.roles, role) for role in ("ids", "weight", "group", "time")},
        "rows": provenance.fingerprint and provenance.fingerprint.n_rows,
        "trees": model.trees_.n_trees if capabilities.has_trees else None,
        "members": list(model.named_estimators_) if capabilities.has_named_members else [],
        "converted_from": capabilities.source_library,
        "size_bytes": byte_count,
        "parameters": {name: value for name, value in parameters.items() if name not in _RUNTIME_PARAMETERS},
        "columns": _describe_columns(model),
    }
    holdout_row_count = provenance.held_out_row_count
    if as_json:
        holdout = {"rows": holdout_row_count, "scores": scores_to_json(provenance.held_out_scores)}
        print_json(description | {"held_out": holdout if holdout_row_count else None} | get_validation_summary(model))
        return
    _print_properties(description, getattr(type(model).__init__, "__kwdefaults__", None) or {})
    _print_columns(description["columns"])
    if holdout_row_count:
        print_result()
        print_scores(provenance.held_out_scores, f"At fit, on {format_count(holdout_row_count, 'held-out row')}")
    print_validation_summary(model)


def get_validation_summary(model: Any) -> dict[str, Any]:
    """Return a cascade's calibration summary or an automatic ensemble's leaderboard, and `{}` for other models."""
    capabilities = get_capabilities(model)
    if capabilities.has_decisions:
        return {"cascade": model.summary().to_dict()}
    return {"leaderboard": model.leaderboard_.to_dicts()} if capabilities.has_leaderboard else {}


def print_validation_summary(model: Any) -> None:
    """Print a cascade's calibration summary or an automatic ensemble's leaderboard."""
    capabilities = get_capabilities(model)
    if capabilities.has_decisions:
        for line in ["", *repr(model.summary()).splitlines()]:
            print_result(line)
    elif capabilities.has_leaderboard:
        rows = [
            [row["member"], format_number(row["score"]), f"{row['weight']:.0%}", f"{row['seconds']:.1f} s"]
            for row in model.leaderboard_.iter_rows(named=True)
        ]
        header = ["member", "cross-validated loss", "weight", "time"]
        print_result()
        print_table([header, *rows, ["ensemble", format_number(model.validation_loss_), "", ""]])


def _describe_columns(model: Any) -> list[dict[str, Any]]:
    importances = model.feature_importances_ if get_capabilities(model).has_feature_importances else None
    return [
        {
            "name": column.name or f"column {index + 1}",
            "kind": column.kind,
            "categories": len(column.categories) or None,
            "importance": None if importances is None else float(importances[index]),
        }
        for index, column in enumerate(model.schema_.columns)
    ]


def _print_properties(description: dict[str, Any], default_parameters: dict[str, Any]) -> None:
    """Print the non-empty entries of `description`, with only the parameters that differ from their defaults."""
    changed_parameters = [
        f"{name}={value!r}"
        for name, value in description["parameters"].items()
        if value is not None
        and name not in ("estimators", "stages")
        and repr(value) != repr(default_parameters.get(name))
    ]
    properties = {
        "Model": description["estimator"],
        "Converted from": description["converted_from"],
        "Task": description["task"] + (f" of {description['target']}" if description["target"] else ""),
        "Classes": None if description["classes"] is None else format_list(list(description["classes"])),
        "ID": format_list(description["ids"]),
        **{role.capitalize(): description[role] for role in ("weight", "group", "time")},
        "Fitted on": description["rows"] and format_count(description["rows"], "row"),
        "Trees": description["trees"] and f"{description['trees']:,}",
        "Members": format_list(description["members"]),
        "Parameters": ", ".join(changed_parameters),
        "Size": format_file_size(description["size_bytes"]),
    }
    print_table([[f"{name}:", text] for name, text in properties.items() if text], left_aligned_count=2)


def _print_columns(columns: list[dict[str, Any]]) -> None:
    """Print the `_MAX_PRINTED_COLUMNS` most important columns."""
    has_importances = columns[0]["importance"] is not None
    table = [[format_count(len(columns), "column"), "kind", "importance" if has_importances else ""]]
    for column in sorted(columns, key=lambda column: -(column["importance"] or 0))[:_MAX_PRINTED_COLUMNS]:
        kind = column["kind"] + (f" ({column['categories']:,})" if column["categories"] else "")
        table.append([f"  {column['name']}", kind, f"{column['importance']:.1%}" if has_importances else ""])
    print_result()
    print_table(table, left_aligned_count=2)
    if len(columns) > _MAX_PRINTED_COLUMNS:
        print_result(f"  and {len(columns) - _MAX_PRINTED_COLUMNS:,} more, which --json lists")
