"""Validate a cascade's parameters, and derive its calibration target and positive class from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.estimators.cascade.calibration import DEFAULT_MISS_RATE, CalibrationTarget
from boscage.estimators.cascade.stage import Stage, is_unsaved_placeholder
from boscage.estimators.validation import (
    AUTO,
    BOOLEAN,
    CALLABLE,
    NONE,
    Constraint,
    RealInterval,
    StringOptions,
    check_parameters,
)
from boscage.jit.structs import Bools, Floats, Ints

_RATE = RealInterval("(0, 1)")
_PROBABILITY = RealInterval("[0, 1]")
_PARAMETER_CONSTRAINTS = {
    "max_miss_rate": _RATE | NONE,
    "confidence": _RATE,
    "review_budget": NONE | _RATE,
    "max_false_alarm_rate": NONE | _RATE,
    "calibration_fraction": AUTO | _RATE,
    "train_on": StringOptions("all", "passed"),
    "prefit": BOOLEAN,
    "reviewer": NONE | Constraint(CALLABLE.description, lambda value: callable(value) or is_unsaved_placeholder(value)),
}


def parse_calibration_target(model: Any, n_stages: int) -> CalibrationTarget:
    """Validate the parameters of `model` and return its target. Another target overrides the default miss rate."""
    per_stage_probabilities = Constraint(
        f"a list of {n_stages} probabilities, one for each stage",
        lambda values: np.shape(values) == (n_stages,) and all(map(_PROBABILITY.is_satisfied_by, values)),
    )
    check_parameters(model, _PARAMETER_CONSTRAINTS | {"thresholds": NONE | _PROBABILITY | per_stage_probabilities})
    max_miss_rate = model.max_miss_rate
    if max_miss_rate == DEFAULT_MISS_RATE and (model.review_budget is not None or model.thresholds is not None):
        max_miss_rate = None
    if sum(value is not None for value in (max_miss_rate, model.review_budget, model.thresholds)) != 1:
        raise ValueError(
            "Set exactly one of max_miss_rate, review_budget and thresholds, because each determines which rows are "
            f"cleared; got max_miss_rate={model.max_miss_rate}, review_budget={model.review_budget} and "
            f"thresholds={model.thresholds}."
        )
    return CalibrationTarget(
        max_miss_rate=_to_optional_float(max_miss_rate),
        review_budget=_to_optional_float(model.review_budget),
        thresholds=None if model.thresholds is None else np.full(n_stages, model.thresholds, np.float64),
        confidence=float(model.confidence),
        max_false_alarm_rate=_to_optional_float(model.max_false_alarm_rate),
    )


def _to_optional_float(value: Any) -> float | None:
    return None if value is None else float(value)


def resolve_positive_index(classes: NDArray[Any], pos_label: Any, prefit_stages: Sequence[Stage]) -> int:
    """Return the index of the positive class in `classes`, which must be two and match those of `prefit_stages`."""
    labels = classes.tolist()
    if len(labels) != 2:
        # scikit-learn's estimator checks match the first five words.
        raise ValueError(
            f"Only binary classification is supported, but y contains {len(labels):,} classes. Pass `y == label` for "
            "the class that must not be missed."
        )
    for stage in prefit_stages:
        stage_labels = np.asarray(stage.estimator.classes_).tolist()
        if stage_labels != labels:
            raise ValueError(f"Stage {stage.name!r} was fitted on the classes {stage_labels}, but y contains {labels}.")
    if pos_label is None:
        if labels not in ([0, 1], [-1, 1]):
            raise ValueError(
                f"y contains {labels[0]!r} and {labels[1]!r}. Set pos_label to the class that must not be missed."
            )
        return 1
    if pos_label not in labels:
        raise ValueError(f"pos_label is {pos_label!r}, but y contains {labels[0]!r} and {labels[1]!r}.")
    return int(labels.index(pos_label))


def validate_prefit_stages(model: Any, stages: Sequence[Stage], sample_weight: Any, times: Any) -> list[Stage]:
    """Validate a fit with `prefit=True`. Return the stages, with `columns` defaulting to those they were fitted on."""
    is_set_by_name = {
        "sample_weight": sample_weight is not None,
        "times": times is not None,
        "calibration_fraction": not AUTO.is_satisfied_by(model.calibration_fraction),
        "train_on": model.train_on != "all",
        "n_jobs": model.n_jobs is not None,
    }
    for name, is_set in is_set_by_name.items():
        if is_set:
            raise ValueError(
                f"{name} has no effect with prefit=True, which fits no stage and calibrates on every row. Omit {name}."
            )
    for stage in stages:
        if not hasattr(stage.estimator, "classes_"):
            raise ValueError(
                f"prefit=True, but stage {stage.name!r} is not fitted. Fit it first; sklearn.frozen.FrozenEstimator "
                "keeps it fitted when the cascade is cloned."
            )
    return [
        replace(stage, columns=getattr(stage.estimator, "feature_names_in_", None)) if stage.columns is None else stage
        for stage in stages
    ]


def estimate_miss_rate(
    target: CalibrationTarget, last_stage_keys: Ints | None = None, is_positive: Bools | None = None
) -> float:
    """Return the miss rate for which to plan the path. For a review budget, it is that of the last stage alone."""
    if target.review_budget is None or last_stage_keys is None:
        return target.max_miss_rate or DEFAULT_MISS_RATE
    is_missed = last_stage_keys[is_positive] < np.quantile(last_stage_keys, 1 - target.review_budget, method="lower")
    return float(np.clip(is_missed.mean(), 0.01, 0.99))


def resolve_stage_costs(stages: Sequence[Stage]) -> Floats:
    """Return each stage's cost, with 0 for None. If all are 0, assume that each costs ten times the previous one."""
    costs = np.array([stage.cost or 0 for stage in stages], np.float64)
    return costs if costs.any() else np.logspace(1 - len(stages), 0, len(stages))
