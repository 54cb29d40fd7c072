"""Describe and validate the stages of a cascade, and compute a stage's scores."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, clone

from boscage.estimators.boosting.estimators import GradientBoostingClassifier
from boscage.estimators.meta.members import annotate_member_errors, get_estimator_tags
from boscage.estimators.meta.outputs import RESPONSE_METHODS, select_response_method
from boscage.estimators.validation import CALLABLE, NONE, Constraint, RealInterval, check_parameters
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Floats

_UNSAVED_PLACEHOLDER_SUFFIX = "not saved>"  # stored in model files

CLASSIFIER_CONSTRAINT = Constraint(
    "a classifier",
    lambda value: (
        hasattr(value, "get_params")
        and any(hasattr(value, method) for method in RESPONSE_METHODS)
        and not isinstance(value, type)
        and get_estimator_tags(value).estimator_type != "regressor"
    ),
)
_COLUMN_LIST = Constraint("a list of columns", lambda value: np.ndim(value) == 1 and len(value) > 0)
_UNSAVED_PLACEHOLDER = Constraint("a model file's placeholder for one", lambda value: is_unsaved_placeholder(value))
_STAGE_CONSTRAINTS = {
    "name": Constraint("a non-empty string", lambda value: isinstance(value, str) and bool(value)),
    "estimator": CLASSIFIER_CONSTRAINT,
    "columns": NONE | _COLUMN_LIST,
    "cost": NONE | RealInterval("[0, inf)"),
    "costly_columns": NONE | _COLUMN_LIST,
    "fetch": NONE | CALLABLE | _UNSAVED_PLACEHOLDER,
}


@register_serializable("CascadeStage")
@dataclass(eq=False, repr=False)
class Stage(BaseEstimator):
    """One stage of a `CascadeClassifier`. A pair `(name, estimator)` is equivalent to a stage with default settings.

    Parameters
    ----------
    name : str
        The name of the stage in the cascade's outputs and in `set_params`.
    estimator : classifier or pipeline
        The model that scores the rows that reach the stage.
    columns : list of names or positions, or None
        The columns that the estimator reads. None means all except the `costly_columns` of later stages.
    cost : float or None
        The cost of running the stage on one row, in any unit. It influences which stage clears a row, as far as the
        review load allows.
    costly_columns : list of names or None
        Columns that X may lack, and that no earlier stage reads.
    fetch : function or None
        Called with the rows that reach the stage whenever X lacks its `costly_columns`. It must return those columns,
        as a data frame or a dict of columns, for the same rows in the same order.
    """

    name: str
    estimator: Any
    _: KW_ONLY
    columns: Sequence[str | int] | None = None
    cost: float | None = None
    costly_columns: Sequence[str] | None = None
    fetch: Callable[[Any], Any] | None = None

    def __sklearn_clone__(self) -> Self:
        """Clone only the estimator. `fetch` is shared, because it may hold a connection that cannot be copied."""
        return replace(self, estimator=clone(self.estimator))


def is_unsaved_placeholder(value: Any) -> bool:
    """Return whether `value` is the string that a model file holds instead of a function."""
    return isinstance(value, str) and value.endswith(_UNSAVED_PLACEHOLDER_SUFFIX)


def create_default_stages() -> list[Stage]:
    small_booster = GradientBoostingClassifier(n_estimators=32, max_leaf_nodes=8, early_stopping=False)
    return [Stage("small", small_booster), Stage("full", GradientBoostingClassifier())]


def parse_stages(stages: Any) -> list[Stage]:
    """Validate the `stages` parameter, and return it as `Stage` objects."""
    if stages is None:
        return create_default_stages()
    requirement = "stages must be a non-empty list of (name, classifier) pairs or Stage objects"
    if not (isinstance(stages, list | tuple) and stages):
        raise ValueError(f"{requirement}; got {stages!r}.")
    for item in stages:
        if not (isinstance(item, Stage) or _is_pair(item)):
            raise ValueError(f"{requirement}; got the element {item!r}.")
    parsed_stages = [item if isinstance(item, Stage) else Stage(*item) for item in stages]
    for stage in parsed_stages:
        check_parameters(stage, _STAGE_CONSTRAINTS)
        if stage.fetch is not None and stage.costly_columns is None:
            raise ValueError(
                f"Stage {stage.name!r} has a fetch function, but costly_columns=None. Set costly_columns to the "
                "columns that fetch returns."
            )
    return parsed_stages


def parse_stages_or_empty(stages: Any) -> list[Stage]:
    """Return the parsed stages, or an empty list if the parameter is invalid, which only `fit` may reject."""
    try:
        return parse_stages(stages)
    except ValueError:
        return []


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2


def predict_positive_score(estimator: Any, stage_name: str, X: Any, positive_index: int) -> Floats:
    """Return each row's probability of the class at `positive_index`, or NaN if the estimator gives none."""
    method = select_response_method(estimator)
    with annotate_member_errors(estimator, stage_name, "predict"):
        output = getattr(estimator, method)(X)
        if method == "predict":
            output = np.ravel(output) == estimator.classes_[1]
        return convert_output_to_scores(output, method, positive_index)


def convert_output_to_scores(output: Any, method: str, positive_index: int) -> Floats:
    """Convert probabilities, margins or class indices to scores in [0, 1], or NaN where they are not finite.

    A margin from `decision_function` goes through the logistic function.
    """
    if method == "predict_proba":
        scores = np.asarray(output, np.float64)[:, positive_index]
    elif method == "decision_function":
        sign = 1 if positive_index == 1 else -1
        scores = expit(np.ravel(output).astype(np.float64) * sign)
    else:
        scores = np.asarray(output == positive_index, np.float64)
    # Adding 0 turns -0, whose sign bit would give it the lowest key of all, into 0.
    return np.where(np.isfinite(scores), scores.clip(0, 1) + 0.0, np.nan)
