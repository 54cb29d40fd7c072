"""The report page: one HTML file with embedded images, no scripts and no network requests."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

import boscage
from boscage.diagnostics.model_adapter import EvaluationSet
from boscage.estimators.boosting.training_data import read_offsets
from boscage.estimators.capabilities import get_capabilities
from boscage.evaluation import Evaluation, evaluate
from boscage.objectives.links import LOG_LINK, REGRESSION_LINKS, Link
from boscage.report.figures import use_report_style
from boscage.report.model_sections import build_features_section, build_members_section, build_training_section
from boscage.report.model_summary import describe_model
from boscage.report.performance_sections import build_errors_section, build_metric_cards, build_scores_section
from boscage.report.risk_bound_section import build_risk_bound_card, build_risk_bound_section, check_risk_bound
from boscage.utils.atomic_write import write_atomically


def write_report(
    model: Any,
    X: Any,
    y: Any,
    path: str | PathLike[str],
    sample_weight: Any = None,
    groups: Any = None,
    title: str | None = None,
    notices: Sequence[str] = (),
    offset: Any = None,
    exposure: Any = None,
) -> tuple[Evaluation, list[str]]:
    """Evaluate `model` on `X` and `y`, and write the report to `path` atomically.

    `notices` are sentences about the data, for the footer. Return the evaluation and the warnings in the page's header.
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    # Open the output first, so that an unwritable path fails before the expensive work.
    with write_atomically(path) as temporary_path, use_report_style():
        evaluation_set = EvaluationSet.from_model(model, X, y, sample_weight)
        evaluation = evaluate(model, evaluation_set.X, y, sample_weight, groups, offset=offset, exposure=exposure)
        metric_cards = build_metric_cards(evaluation)
        warnings = [evaluation.caution] if evaluation.caution else []
        risk_bound_section = None
        if get_capabilities(model).has_decisions:
            summary = model.summary()
            bound_check = check_risk_bound(summary, evaluation, groups)
            metric_cards.insert(0, build_risk_bound_card(summary))
            if bound_check.is_violated:
                warnings.append(bound_check.message)
            risk_bound_section = build_risk_bound_section(summary, evaluation, bound_check)
        elif offset is not None or exposure is not None:
            evaluation_set = _remove_offsets(evaluation_set, REGRESSION_LINKS[model.link_], offset, exposure)
            notices = [*notices, "All sections but the scores show the target at an offset of 0 and an exposure of 1."]
        else:
            predictions = evaluation.predictions.reshape(evaluation.n_rows, -1).astype(float, copy=False)
            evaluation_set = replace(evaluation_set, precomputed_predictions=predictions)
        sections = [
            risk_bound_section,
            build_scores_section(
                evaluation_set, evaluation, is_weighted=sample_weight is not None, has_groups=groups is not None
            ),
            build_errors_section(evaluation_set),
            build_members_section(evaluation_set),
            build_features_section(evaluation_set),
            build_training_section(evaluation_set),
        ]

        class_name = type(model).__name__
        overview = describe_model(model)
        if title:
            overview.insert(0, class_name)
        environment = Environment(loader=PackageLoader("boscage.report"), autoescape=True, undefined=StrictUndefined)
        html = environment.get_template("page.html").render(
            title=title or class_name,
            overview=overview,
            warnings=warnings,
            metric_cards=metric_cards,
            sections=[section for section in sections if section is not None],
            notices=notices,
            version=boscage.__version__,
        )
        temporary_path.write_text(html, "utf-8", "backslashreplace")
    return evaluation, warnings


def _remove_offsets(evaluation_set: EvaluationSet, link: Link, offset: Any, exposure: Any) -> EvaluationSet:
    """Return the equivalent set without offsets. With a log link, its targets are rates, weighted by their exposure."""
    targets = evaluation_set.targets
    offsets = read_offsets(offset, exposure, len(targets), link)
    assert offsets is not None
    if link != LOG_LINK:
        return replace(evaluation_set, targets=targets - offsets)
    exposures = np.exp(offsets)
    return replace(evaluation_set, targets=targets / exposures, weights=evaluation_set.weights * exposures)


def find_unused_report_path(stem: str) -> Path:
    """Return the first of `stem.html`, `stem-2.html`, ... that does not exist, so that no file is overwritten."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (Path(f"{candidate}.html") for candidate in stems)
    return next(path for path in paths if not path.exists())
