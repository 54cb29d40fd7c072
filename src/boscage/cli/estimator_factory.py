"""Build and fit the estimator that a command's options describe."""

import ast
import difflib
import re
import sys
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import boscage
from boscage.cli.options import create_option_factory
from boscage.cli.task_type import TaskType

if TYPE_CHECKING:
    from boscage.cli.labelled_data import LabelledData


class ModelType(StrEnum):
    """The values of `--model`."""

    BOOSTING = "boosting"
    FOREST = "forest"
    EXTRA_TREES = "extra-trees"
    TREE = "tree"
    BAGGING = "bagging"
    ADABOOST = "adaboost"
    VOTING = "voting"
    STACKING = "stacking"
    AUTO = "auto"
    CASCADE = "cascade"


_CLASS_NAME_PREFIXES = {
    ModelType.BOOSTING: "GradientBoosting",
    ModelType.FOREST: "RandomForest",
    ModelType.EXTRA_TREES: "ExtraTrees",
    ModelType.TREE: "DecisionTree",
    ModelType.BAGGING: "Bagging",
    ModelType.ADABOOST: "AdaBoost",
    ModelType.VOTING: "Voting",
    ModelType.STACKING: "Stacking",
    ModelType.AUTO: "AutoEnsemble",
    ModelType.CASCADE: "Cascade",
}
# The members of voting and stacking ensembles, by name.
_DEFAULT_MEMBERS = {"boosting": ModelType.BOOSTING, "forest": ModelType.FOREST, "extra_trees": ModelType.EXTRA_TREES}
_MEMBER_PARAMETERS = ("estimator", "final_estimator")  # --set takes a model type as their value
_MODEL_TYPES_TAKING_GROUPS = (ModelType.VOTING, ModelType.STACKING, ModelType.AUTO, ModelType.CASCADE)
_KEYWORD_LITERALS = {"true": True, "false": False, "none": None, "null": None}

_create_auto_option = create_option_factory("With --model auto")
_create_cascade_option = create_option_factory("With --model cascade")


@dataclass(frozen=True)
class ModelTypeOptions:
    """The options that apply to one model type only. Each field is named after the estimator parameter that it sets."""

    time_limit: Annotated[float | None, _create_auto_option(metavar="SECONDS", help="How long the fit may take.")] = (
        None
    )
    pos_label: Annotated[
        str | None, _create_cascade_option("--positive", metavar="LABEL", help="The class that must not be missed.")
    ] = None
    max_miss_rate: Annotated[
        float | None,
        _create_cascade_option(metavar="FRACTION", help="The most positives that may be cleared.", show_default="0.05"),
    ] = None
    confidence: Annotated[
        float | None, _create_cascade_option(metavar="FRACTION", help="How sure that promise is.", show_default="0.95")
    ] = None
    review_budget: Annotated[
        float | None,
        _create_cascade_option(metavar="FRACTION", help="In place of a miss rate, the rows that people can review."),
    ] = None
    max_false_alarm_rate: Annotated[
        float | None,
        _create_cascade_option(metavar="FRACTION", help="Flag rows without review, and at most these negatives."),
    ] = None


@dataclass(frozen=True)
class EstimatorSpec:
    """A model type and its parameters. The task of the data selects the classifier or the regressor."""

    model_type: ModelType = ModelType.BOOSTING
    seed: int = 0
    n_jobs: int | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    def with_options(self, options: ModelTypeOptions) -> "EstimatorSpec":
        """Return a copy with `options` added to `parameters`, rejecting those that conflict or do not apply."""
        option_values = {name: value for name, value in asdict(options).items() if value is not None}
        for name in option_values:
            required_type = ModelType.AUTO if name == "time_limit" else ModelType.CASCADE
            if self.model_type is not required_type:
                raise typer.BadParameter(f"{_get_option_name(name)} is for --model {required_type}.")
            if name in self.parameters:
                raise typer.BadParameter(f"{_get_option_name(name)} and --set {name} set the same parameter.")
        if {"max_miss_rate", "review_budget"} <= option_values.keys():
            raise typer.BadParameter("--max-miss-rate and --review-budget both decide what is cleared. Give one.")
        return replace(self, parameters=self.parameters | option_values)

    @property
    def has_regression_loss(self) -> bool:
        return self.model_type is ModelType.BOOSTING and self.parameters.get("loss", "log_loss") != "log_loss"

    def get_parameter_names(self, task: TaskType) -> list[str]:
        """Return the sorted names that `--set` accepts, including those of nested estimators."""
        return sorted(self._create_default_estimator(task).get_params())

    def build_estimator(self, data: "LabelledData", show_progress: bool = False) -> Any:
        """Return an unfitted estimator for `data`. Raise ValueError for an unknown name in `parameters`."""
        for name in data.offset_arguments:
            if not (self.model_type is ModelType.BOOSTING and data.task is TaskType.REGRESSION):
                raise ValueError(f"--{name} needs --model boosting and --task regression.")
        model = self._create_default_estimator(data.task)
        valid_names = self.get_parameter_names(data.task)
        for name in self.parameters:
            if name in valid_names:
                continue
            prefix = name.partition("__")[0]
            if prefix in _MEMBER_PARAMETERS and prefix in valid_names and prefix not in self.parameters:
                raise ValueError(f"{name} needs a kind of model too, as in --set {prefix}=tree.")
            top_level_names = [valid_name for valid_name in valid_names if "__" not in valid_name]
            suggestions = difflib.get_close_matches(name, valid_names) or top_level_names
            raise ValueError(f"{type(model).__name__} has no parameter {name!r}. It has {', '.join(suggestions)}.")
        member_types = self._get_member_types()
        parameters: dict[str, Any] = (
            {"verbose": show_progress and sys.stderr.isatty()} if "verbose" in valid_names else {}
        )
        if "exposure" in data.offset_arguments:
            parameters["loss"] = "poisson"  # the default loss has no log link
        parameters |= {name: value for name, value in self.parameters.items() if name not in member_types}
        if self.model_type is ModelType.CASCADE:
            parameters["pos_label"] = _resolve_positive_label(data, parameters.get("pos_label"))
        return model.set_params(**parameters)

    def fit_estimator(
        self, data: "LabelledData", show_progress: bool = False, dask_data: "LabelledData | None" = None
    ) -> Any:
        """Build an estimator for `data` and fit it.

        If `data` is only a sample, the estimator is fitted on `dask_data`, which holds all rows in Dask collections.
        """
        from boscage.estimators.meta.members import get_group_keywords, get_time_keywords

        model = self.build_estimator(data, show_progress)
        if dask_data is not None:
            data = dask_data
        times = False if data.times is None else data.times  # the command has already looked for a sorted column
        fit_parameters: dict[str, Any] = dict.fromkeys(get_time_keywords(model), times)
        if data.groups is not None and (self.model_type in _MODEL_TYPES_TAKING_GROUPS or get_group_keywords(model)):
            fit_parameters["groups"] = data.groups
        try:
            model.fit(data.X, data.y, data.weights, **fit_parameters, **data.offset_arguments)
        except (ValueError, TimeoutError) as error:
            raise ValueError(_replace_parameters_with_options(str(error))) from error
        return model

    def _get_member_types(self) -> dict[str, ModelType]:
        """Return the entries of `parameters` that select a member by its model type."""
        values = {name: self.parameters.get(name) for name in _MEMBER_PARAMETERS}
        return {name: ModelType(value) for name, value in values.items() if value in list(ModelType)}

    def _create_default_estimator(self, task: TaskType) -> Any:
        """Create the estimator with its seed, `n_jobs` and members, but none of the other `parameters`."""
        is_classification = task is TaskType.CLASSIFICATION
        if self.model_type is ModelType.CASCADE and not is_classification:
            raise ValueError("A cascade needs a target of two classes, but this one holds quantities.")
        arguments: dict[str, Any] = {}
        if self.model_type in (ModelType.VOTING, ModelType.STACKING):
            arguments["estimators"] = [
                (name, _get_estimator_class(member_type, task)()) for name, member_type in _DEFAULT_MEMBERS.items()
            ]
        if self.model_type is ModelType.VOTING and is_classification:
            arguments["voting"] = "soft"
        model = _get_estimator_class(self.model_type, task)(**arguments, random_state=self.seed, n_jobs=self.n_jobs)
        members = {
            name: EstimatorSpec(member_type, self.seed)._create_default_estimator(task)
            for name, member_type in self._get_member_types().items()
            if name in model.get_params(deep=False)
        }
        return model.set_params(**members)


@dataclass(frozen=True)
class FitOptions:
    """The options of `boscage fit` that apply once the table has been read. None selects the default."""

    spec: EstimatorSpec
    holdout_fraction: float | None
    refit: bool | None
    output: Path
    as_json: bool


def parse_parameter_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse the NAME=VALUE pairs of `--set`. A value is a Python literal, one of `_KEYWORD_LITERALS`, or a string."""
    parameters = {}
    for assignment in assignments:
        name, separator, value = (part.strip() for part in assignment.partition("="))
        if not (name and separator and value):
            raise ValueError(f"--set takes NAME=VALUE, such as learning_rate=0.05, not {assignment!r}.")
        try:
            parameters[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError):
            parameters[name] = _KEYWORD_LITERALS.get(value.lower(), value)
    return parameters


def _get_estimator_class(model_type: ModelType, task: TaskType) -> Any:
    suffix = "Classifier" if task is TaskType.CLASSIFICATION else "Regressor"
    return getattr(boscage, _CLASS_NAME_PREFIXES[model_type] + suffix)


def _resolve_positive_label(data: "LabelledData", requested_label: Any) -> Any:
    """Return the label in `data.y` that `requested_label` names, ignoring letter case if there is no exact match."""
    labels = data.y.unique().sort().to_list()
    if len(labels) != 2:
        raise ValueError(f"A cascade needs a target of two classes, but {data.roles.target!r} has {len(labels):,}.")
    if requested_label is None and labels in ([0, 1], [-1, 1]):
        return labels[1]
    matches = [label for label in labels if str(label) == str(requested_label) or label == requested_label]
    if not matches:
        matches = [label for label in labels if str(label).casefold() == str(requested_label).strip().casefold()]
    if requested_label is None or len(matches) != 1:
        raise ValueError(f"Pass --positive with the class that must not be missed, {labels[0]!r} or {labels[1]!r}.")
    return matches[0]


def _get_option_name(parameter_name: str) -> str:
    return "--positive" if parameter_name == "pos_label" else f"--{parameter_name.replace('_', '-')}"


def _replace_parameters_with_options(message: str) -> str:
    """Rewrite an estimator's error message for the command line: `time_limit=5` becomes `--time-limit 5`."""
    names = "|".join(asdict(ModelTypeOptions()))
    return re.sub(rf"\b({names})\b(=?)", lambda match: _get_option_name(match[1]) + (" " if match[2] else ""), message)
