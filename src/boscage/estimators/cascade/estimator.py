"""Define the public cascade classifier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.frozen import FrozenEstimator

from boscage.data.indexing import count_rows, infer_passthrough_schema
from boscage.data.targets import encode_groups, encode_known_labels, validate_sample_weight
from boscage.estimators.capabilities import ModelCapabilities, PredictionTask
from boscage.estimators.cascade.calibration import CalibrationSet, StageThresholds, calibrate_thresholds
from boscage.estimators.cascade.inference import CLEAR, REVIEW, RoutingResult, StageRouter, call_reviewer
from boscage.estimators.cascade.parameters import (
    parse_calibration_target,
    resolve_positive_index,
    validate_prefit_stages,
)
from boscage.estimators.cascade.sample_checks import require_held_out_rows, require_uniform_sample
from boscage.estimators.cascade.score_keys import CLEAR_ALL_KEY, convert_keys_to_scores
from boscage.estimators.cascade.stage import CLASSIFIER_CONSTRAINT, Stage, parse_stages, parse_stages_or_empty
from boscage.estimators.cascade.stage_inputs import StageBatch, StageColumns, fetch_training_columns
from boscage.estimators.cascade.summary import CascadeSummary
from boscage.estimators.cascade.threshold_path import ThresholdPath
from boscage.estimators.cascade.training import StageTrainer, drop_copies, score_prefit_stages, split_calibration_rows
from boscage.estimators.meta.base import NamedEstimatorsMixin
from boscage.estimators.meta.executor import copy_with_n_jobs
from boscage.estimators.meta.folds import MemberDataset
from boscage.estimators.meta.members import MetaEstimator
from boscage.estimators.tree_base import read_class_labels, require_two_classes
from boscage.estimators.validation import AUTO, IntegerRange, resolve_seed
from boscage.formats.serialization import register_serializable
from boscage.formats.type_checks import validate_attribute_types
from boscage.jit.structs import Floats, Ints

_NON_NEGATIVE_INT64 = IntegerRange(0, 2**63 - 1)


@register_serializable("CascadeClassifier")
@dataclass(eq=False, repr=False)
class CascadeClassifier(ClassifierMixin, NamedEstimatorsMixin):
    """Stages that clear the easy rows and send the rest to review, with a bound on the fraction of positives missed.

    The thresholds are calibrated on rows that the stages are not trained on. The bound assumes that future rows have
    the same distribution as those.

    stages : list of (name, classifier) or Stage, or None
        The stages, cheapest first. None means a small booster followed by a default one.
    max_miss_rate : float or None
        The maximum fraction of all positives that is cleared. `review_budget` or `thresholds` overrides the default.
    confidence : float
        The probability with which the bound on the miss rate holds.
    random_state : int, generator or None
        Seeds the calibration split, the folds, the stages and the order of tied scores.
    review_budget : float or None
        An alternative to `max_miss_rate`: the maximum fraction of the rows that goes to review.
    thresholds : float, list of floats or None
        An alternative to `max_miss_rate`: a stage clears a row if its probability of the negative class exceeds this.
    max_false_alarm_rate : float or None
        Lets the last stage flag rows without review, including at most this fraction of the negatives, at the same
        confidence.
    pos_label : label or None
        The class that must not be missed. None is accepted for 0 and 1, -1 and 1, or False and True.
    calibration_fraction : float or "auto"
        The fraction of the rows, or groups, to hold out for calibration. "auto" depends on the number of positives.
    train_on : "all" or "passed"
        Whether a later stage trains on all training rows, or on those that the earlier stages pass on out of fold.
    prefit : bool
        Whether the stages are already fitted. `fit` then calibrates on all its rows, which must be new to the stages.
    reviewer : function or None
        A function that `predict` calls with the rows to review, and that returns their labels.
    n_jobs : int or None
        The number of cores for the stages that the cascade fits; None means all that are available to this process.

    classes_ : array
        The two class labels, sorted.
    pos_label_ : label
        The positive class, resolved from `pos_label`.
    stage_names_ : list of str
        The names of the stages, in order.
    estimators_ : list of classifiers
        The fitted estimator of each stage.
    named_estimators_ : dict
        The fitted estimators by stage name.
    thresholds_ : array
        Each stage's threshold. The stage clears the scores below it, and some of the rows that tie with it.
    costly_columns_ : list of str
        The names of the columns that X may lack.
    seed_ : int
        The seed that the fit derived from `random_state`.
    time_column_ : str, int or None
        The sorted date column from which `fit` inferred a time order, if it did. Model files do not store it.
    """

    stages: Any = None
    max_miss_rate: float | None = 0.05
    confidence: float = 0.95
    random_state: Any = None
    _: KW_ONLY
    review_budget: float | None = None
    thresholds: Any = None
    max_false_alarm_rate: float | None = None
    pos_label: Any = None
    calibration_fraction: float | str = "auto"
    train_on: str = "all"
    prefit: bool = False
    reviewer: Callable[[Any], Any] | None = None
    n_jobs: int | None = None

    classes_: NDArray[Any] = field(init=False)
    estimators_: list[Any] = field(init=False)
    seed_: int = field(init=False)
    time_column_: str | int | None = field(init=False)
    _stage_columns: StageColumns = field(init=False)
    _threshold_keys: tuple[Ints, int] = field(init=False)  # `StageThresholds` as a plain tuple
    _summary_fields: dict[str, Any] = field(init=False)  # from `CascadeSummary.to_dict`

    _estimators_parameter_name = "stages"
    _serialized_fields: ClassVar[dict[str, str]] = {
        **MetaEstimator._serialized_fields,
        "classes_": "classes_",
        "estimators_": "estimators_",
        "seed_": "seed_",
        "_positive": "_positive_index",
        "_layout": "_stage_columns",
        "_corners": "_path_breakpoints",
        "_cuts": "_threshold_keys",
        "_summary": "_summary_fields",
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, times: Any = None) -> Self:
        """Hold out calibration rows, fit the stages on the others, and calibrate the thresholds.

        The held-out rows are random rows, entire groups with `groups`, and the latest rows with `times`. Rows that
        are sorted by a date column have its times, unless `times=False`. The copies of a row count once.
        `sample_weight` affects only the stages, except that a row of weight 0 is also excluded from calibration.
        """
        stages = parse_stages(self.stages)
        target = parse_calibration_target(self, len(stages))
        seed = resolve_seed(self.random_state)
        self._validate_estimator_names()
        if self.prefit:
            stages = validate_prefit_stages(self, stages, sample_weight, None if times is False else times)
        raw_input = fetch_training_columns(X, stages)
        is_passthrough = self.prefit or any(stage.costly_columns is not None for stage in stages)
        schema, X = infer_passthrough_schema(raw_input) if is_passthrough else self._infer_input_schema(raw_input)
        n_rows = count_rows(X)
        layout = StageColumns.from_stages(stages, schema, X)
        classes, class_indices = read_class_labels(y, n_rows)
        require_two_classes(classes)
        positive_index = resolve_positive_index(classes, self.pos_label, stages if self.prefit else [])
        groups = None if groups is None else encode_groups(groups, n_rows)
        data = MemberDataset(None, class_indices, 2, validate_sample_weight(sample_weight, n_rows), groups)
        data, time_order = data.with_split_constraints(X, times, infers_order=not self.prefit)
        batch = StageBatch.from_training_input(X, raw_input, schema, layout)
        if self.prefit:
            batch, data = drop_copies(batch, data)
            estimators, calibration_set, path = score_prefit_stages(stages, batch, data, positive_index, target, seed)
        else:
            fraction = None if AUTO.is_satisfied_by(self.calibration_fraction) else float(self.calibration_fraction)
            train_rows, calibration_rows = split_calibration_rows(data, positive_index, target, fraction, seed)
            for stage_index, stage in enumerate(stages):
                if isinstance(stage.estimator, FrozenEstimator):
                    stage_input = batch.select_rows(calibration_rows).select_stage_input(stage_index)
                    require_held_out_rows(stage.estimator, stage_input, f"stage {stage.name!r}")
            trainer = StageTrainer(
                batch.select_rows(train_rows),
                data.select_rows(train_rows),
                positive_index,
                target,
                trains_on_passed=self.train_on == "passed",
                n_jobs=self.n_jobs,
                seed=seed,
            )
            estimators, calibration_set, path = trainer.fit(
                stages, classes, *drop_copies(batch.select_rows(calibration_rows), data.select_rows(calibration_rows))
            )
        self._calibrate_thresholds(calibration_set, path, stages, classes.tolist()[positive_index])
        self._store_input_schema(schema, X)
        self.classes_ = classes
        self.estimators_ = estimators
        self.seed_ = seed
        self.time_column_ = time_order.column
        self._positive_index = positive_index
        self._stage_columns = layout
        self._path_breakpoints = path.breakpoints
        return self

    def recalibrate(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Select new thresholds on these rows alone, for the current parameters. The stages are not refitted.

        The rows must be a uniform sample of all rows, including cleared ones, that `fit` did not train on.
        Training rows, a sample that lacks the cleared rows, and too few positives raise an error and change nothing.
        """
        router = self._create_router()
        batch = self._read_batch(X)
        is_positive = encode_known_labels(y, self.classes_, batch.n_rows) == self._positive_index
        if not batch.n_rows:
            raise ValueError("X has no rows to calibrate on.")
        if groups is None and self.summary().by_groups:
            raise ValueError(
                "This cascade was calibrated on groups, and treating the rows as independent would invalidate its "
                "bound. Pass groups again."
            )
        groups = None if groups is None else encode_groups(groups, batch.n_rows)
        data = MemberDataset(None, is_positive.astype(np.int32), 2, groups=groups)
        batch, data = drop_copies(batch, data.with_split_constraints(X, times=False)[0])
        keys = router.compute_keys(batch, reject_training_rows=True)
        if not self.prefit:  # foreign stages, and stages that read a subset of the columns, have no fingerprint
            require_held_out_rows(self, X, "this cascade")
        calibration_set = CalibrationSet(keys, data.targets == 1, groups, self.seed_)
        require_uniform_sample(calibration_set, StageThresholds(*self._threshold_keys).clear_below, self.summary())
        path = ThresholdPath(self._path_breakpoints)
        self._calibrate_thresholds(calibration_set, path, router.stages, self.pos_label_)
        return self

    def decide(self, X: Any) -> Any:
        """Return a table of each row's `decision` ("clear", "review" or "flag"), its deciding `stage` and its `score`.

        The score is that stage's probability of the positive class, or NaN if it gave none. The table is a pandas frame
        with X's index if X is a pandas frame, and otherwise a Polars frame.
        """
        return self._route_rows(X).to_frame(X, self.stage_names_)

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the positive class for every row that is not cleared, except that a `reviewer` labels review rows."""
        decisions = self._route_rows(X).decisions
        class_indices = np.where(decisions == CLEAR, 1 - self._positive_index, self._positive_index)
        if self.reviewer is not None:
            rows = np.flatnonzero(decisions == REVIEW)
            if len(rows):
                class_indices[rows] = call_reviewer(self.reviewer, X, rows, self.classes_, self._positive_index)
        return self.classes_.take(class_indices)

    def decision_function(self, X: Any) -> Floats:
        """Return the log-odds by which each row's score exceeds the threshold of its deciding stage, for ranking rows.

        It is positive exactly for the rows that are not cleared. As in scikit-learn it refers to the second of
        `classes_`, so the sign is reversed if the positive class is the first. The reviewer is not called.
        """
        margins = self._route_rows(X).compute_margins(self.thresholds_)
        return margins if self._positive_index == 1 else -margins

    def summary(self) -> CascadeSummary:
        """Return the bound, the review load and each stage's counts on the calibration rows, as a printable object."""
        self._require_fitted_schema()
        return CascadeSummary.from_dict(self._summary_fields)

    def attach(
        self, *, fetch: Mapping[str, Callable[[Any], Any]] | None = None, reviewer: Callable[[Any], Any] | None = None
    ) -> Self:
        """Supply the functions that a model file cannot store: `fetch` functions by stage name, and the reviewer."""
        fetch = fetch or {}
        stages = parse_stages(self.stages)
        names = [stage.name for stage in stages if stage.costly_columns is not None]
        if not (isinstance(fetch, Mapping) and fetch.keys() <= set(names) and all(map(callable, fetch.values()))):
            raise ValueError(
                f"fetch must be a dict of functions whose keys are stages with costly_columns, {names}; got {fetch!r}."
            )
        if reviewer is not None and not callable(reviewer):
            raise ValueError(f"reviewer must be a function or None; got {reviewer!r}.")
        if fetch:
            self.stages = [replace(stage, fetch=fetch.get(stage.name, stage.fetch)) for stage in stages]
        self.reviewer = reviewer or self.reviewer
        return self

    @property
    def pos_label_(self) -> Any:
        self._require_fitted_schema()
        return self.classes_.tolist()[self._positive_index]

    @property
    def stage_names_(self) -> list[str]:
        self._require_fitted_schema()
        return [stage["name"] for stage in self._summary_fields["stages"]]

    @property
    def named_estimators_(self) -> dict[str, Any]:
        return dict(zip(self.stage_names_, self.estimators_, strict=True))

    @property
    def thresholds_(self) -> Floats:
        self._require_fitted_schema()
        clear_below, _ = self._threshold_keys
        return convert_keys_to_scores(clear_below)

    @property
    def costly_columns_(self) -> list[str]:
        columns = self._require_fitted_schema().columns
        return [str(columns[index].name) for indices in self._stage_columns.costly_columns for index in indices]

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(),
            task=PredictionTask.SCREENING,
            member_count=len(self.estimators_),
            has_named_members=True,
        )

    def _calibrate_thresholds(
        self, calibration_set: CalibrationSet, path: ThresholdPath, stages: Sequence[Stage], pos_label: Any
    ) -> None:
        """Set the thresholds and the summary for the current parameters. An error leaves both unchanged."""
        stage_costs = {stage.name: None if stage.cost is None else float(stage.cost) for stage in stages}
        target = parse_calibration_target(self, len(stages))
        thresholds, summary = calibrate_thresholds(calibration_set, path, target, stage_costs, pos_label)
        self._summary_fields = summary.to_dict()
        self._threshold_keys = thresholds.clear_below, thresholds.flag_above

    def _create_router(self) -> StageRouter:
        """Return a router for the fitted estimators, with the fetch functions and `n_jobs` that are currently set."""
        self._require_fitted_schema()
        stages_by_name = {stage.name: stage for stage in self.stages or () if isinstance(stage, Stage)}
        stages = [stages_by_name.get(name) or Stage(name, None) for name in self.stage_names_]
        estimators = self.estimators_
        if not self.prefit:
            estimators = [copy_with_n_jobs(estimator, self.n_jobs) for estimator in estimators]
        return StageRouter(stages, estimators, self._positive_index, self.seed_)

    def _read_batch(self, X: Any) -> StageBatch:
        schema = self._require_fitted_schema()
        return StageBatch.from_prediction_input(
            X, schema, self._stage_columns, self._input_container_type, type(self).__name__
        )

    def _route_rows(self, X: Any) -> RoutingResult:
        return self._create_router().decide(self._read_batch(X), StageThresholds(*self._threshold_keys))

    def _get_named_estimators(self) -> list[tuple[str, Any]]:
        if self.stages is None:
            return []
        return [(stage.name, stage.estimator) for stage in parse_stages_or_empty(self.stages)]

    def _build_estimator_list(self, replacements: dict[str, Any]) -> list[Any]:
        stages = parse_stages(self.stages)
        return [replace(stage, estimator=replacements.get(stage.name, stage.estimator)) for stage in stages]

    def _get_base_estimators(self) -> list[Any]:
        return [stage.estimator for stage in parse_stages_or_empty(self.stages)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.classifier_tags.poor_score = True  # it trades accuracy for a low miss rate
        return tags

    def _validate_loaded_state(self) -> None:
        n_stages = len(self.estimators_)
        if not (n_stages and all(map(CLASSIFIER_CONSTRAINT.is_satisfied_by, self.estimators_))):
            raise ValueError("estimators_ must be a non-empty list of classifiers")
        if not self._stage_columns.is_valid(self.schema_, n_stages):
            raise ValueError(f"_stage_columns must hold valid column indices for each of the {n_stages} stages")
        if not (self.classes_.shape == (2,) and IntegerRange(0, 1).is_satisfied_by(self._positive_index)):
            raise ValueError("classes_ must have 2 labels, and the positive class's index must be 0 or 1")
        clear_below, flag_above = self._threshold_keys
        if not (_NON_NEGATIVE_INT64.is_satisfied_by(self.seed_) and _NON_NEGATIVE_INT64.is_satisfied_by(flag_above)):
            raise ValueError("seed_ and the flag threshold's key must be integers in [0, 2**63)")
        breakpoints = self._path_breakpoints
        for keys in breakpoints, clear_below[None]:
            is_key_matrix = keys.dtype == np.int64 and keys.shape[1:] == (n_stages,)
            if not (is_key_matrix and 0 <= keys.min() <= keys.max() <= CLEAR_ALL_KEY):
                raise ValueError(f"the thresholds must be valid int64 score keys for each of the {n_stages} stages")
        if breakpoints[0].any() or (np.diff(breakpoints, axis=0) < 0).any():
            raise ValueError("the threshold path's breakpoints must start at 0 and never decrease")
        summary = self.summary()
        for component in summary, summary.review_load, summary.flagged, summary.curve, *summary.stages:
            if component is not None:
                validate_attribute_types(component)
        if not len({stage.name for stage in summary.stages}) == len(summary.stages) == n_stages:
            raise ValueError(f"the summary must describe {n_stages} stages with distinct names")
        self._create_router()  # raises if a constructor parameter that it reads is malformed
