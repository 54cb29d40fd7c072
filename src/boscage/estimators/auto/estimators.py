"""Define the automatic ensemble's public classifier and regressor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin

from boscage.data.labels import LabelData
from boscage.data.schema import EncodedTable
from boscage.data.table import DenseTable, Table
from boscage.data.targets import encode_groups, validate_sample_weight
from boscage.data.time_order import has_explicit_times
from boscage.estimators.auto.budget import plan_folds
from boscage.estimators.auto.column_access import append_calendar_features
from boscage.estimators.auto.deadline import Deadline
from boscage.estimators.auto.dense_learners import solver_warning_filter
from boscage.estimators.auto.member import AveragedMember
from boscage.estimators.auto.portfolio import BASELINE_CANDIDATE, build_portfolio
from boscage.estimators.auto.search import ModelSearch, SearchResult
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.boosting.estimators import GradientBoostingRegressor
from boscage.estimators.capabilities import ModelCapabilities, get_loss_quantiles
from boscage.estimators.meta.ensemble_selection import compute_target_scale
from boscage.estimators.meta.folds import CV_CONSTRAINT, FOLD_COUNT_CONSTRAINT, MemberDataset, restrict_folds
from boscage.estimators.meta.members import MetaEstimator
from boscage.estimators.tree_base import read_class_labels, read_regression_targets, require_two_classes
from boscage.estimators.validation import (
    AUTO,
    BOOLEAN,
    NONE,
    IntegerRange,
    RealInterval,
    StringOptions,
    check_parameters,
    resolve_seed,
)
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Floats, Floats2D
from boscage.metrics.losses import LogLoss
from boscage.objectives.regression import create_regression_objective
from boscage.parallel.progress import open_progress_bar
from boscage.parallel.thread_limits import limit_threads
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.utils.warnings import warn_caller

if TYPE_CHECKING:
    from boscage.estimators.dask.fit import ClusterFitRequest

if TYPE_CHECKING:
    import polars as pl

_PARAMETER_CONSTRAINTS = {
    "time_limit": NONE | RealInterval("(0, inf]"),
    "cv": CV_CONSTRAINT,
    "verbose": AUTO | BOOLEAN | IntegerRange(0),
}
_REGRESSION_CONSTRAINTS = {
    "loss": StringOptions("squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"),
    "quantile": NONE | RealInterval("(0, 1)"),
    "power": NONE | RealInterval("[1, 2]"),
}
_LEADERBOARD_SCHEMA = {"member": str, "score": float, "weight": float, "seconds": float, "folds": int, "refitted": bool}
_COMPILATION_HINT = "The first fit after installation also compiles kernels, which takes about 30 seconds."


@dataclass(eq=False, repr=False, kw_only=True)
class AutoEnsemble(MetaEstimator):
    """A fixed portfolio of models, cross-validated and combined.

    time_limit : float or None
        The maximum duration of `fit` in seconds. To meet it, `fit` uses fewer folds, members and rows, so the result
        depends on the machine.
    cv : int, splitter, list of (train, test) rows or None
        The cross-validation folds. None splits the rows into five folds, and on a large table uses only as many as are
        needed to select the weights.
    categorical_features : list of names or positions, mask or None
        Numeric columns to treat as categorical. Text and category columns are always categorical.
    n_jobs : int or None
        The maximum number of cores to use; None means all that are available to this process.
    random_state : int, generator or None
        Seeds the folds and the members. Without `time_limit`, the same seed gives the same model on any number of
        cores.
    verbose : bool or "auto"
        Whether to show a progress bar on standard error; "auto" shows it in a terminal or a notebook.

    leaderboard_ : Polars frame
        One row for each member of the portfolio, best first. `score` is the member's out-of-fold loss.
    named_estimators_ : dict
        The fitted members of the ensemble by name.
    weights_ : array
        The weight of each member, in the order of `named_estimators_`.
    validation_loss_ : float
        The ensemble's out-of-fold loss. It is slightly optimistic, because the weights are selected on the same rows.
    time_column_ : str, int or None
        The sorted date column from which `fit` inferred a time order, if it did. Model files do not store it.
    """

    time_limit: float | None = None
    cv: Any = None
    categorical_features: Any = None
    n_jobs: int | None = None
    random_state: Any = 0
    verbose: bool | int | str = "auto"

    named_estimators_: dict[str, AveragedMember] = field(init=False)
    validation_loss_: float = field(init=False)
    time_column_: str | int | None = field(init=False)
    _leaderboard: dict[str, list[Any]] = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {
        **MetaEstimator._serialized_fields,
        "named_estimators_": "named_estimators_",
        "validation_loss_": "validation_loss_",
        "_board": "_leaderboard",
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, times: Any = None) -> Self:
        """Cross-validate, weight and refit the members.

        No fold trains on one of the `groups` that it tests, or on a copy of a test row. With `times`, each fold trains
        on earlier rows only. Rows that are sorted by a date column have its times, unless `times=False`.
        """
        check_parameters(self, _PARAMETER_CONSTRAINTS)
        has_default_folds = FOLD_COUNT_CONSTRAINT.is_satisfied_by(self.cv)
        if has_explicit_times(times) and not has_default_folds:
            raise ValueError("times only affect the folds, and cv already defines them. Omit one of the two.")
        # A cluster fit sets `_elapsed_seconds` to the time that it took to gather the rows.
        deadline = Deadline(self.time_limit, self.__dict__.pop("_elapsed_seconds", 0.0))
        seed = resolve_seed(self.random_state)
        core_count = resolve_thread_count(self.n_jobs)
        fitted_attributes: dict[str, Any] = {}  # assigned only on success, so a failed fit leaves the model unchanged

        def run_search(publish_result: Callable[[SearchResult], None]) -> None:
            schema, encoded = self._infer_input_schema(X)
            row_weights = validate_sample_weight(sample_weight, encoded.table.n_rows)
            data, metric, target_attributes = self._read_targets(encoded, y, row_weights)
            data = replace(data, groups=None if groups is None else encode_groups(groups, len(data.targets)))
            data, time_order = data.with_split_constraints(encoded, times, has_default_folds, has_default_folds)
            fitted_attributes.update(
                target_attributes, schema_=schema, time_column_=time_order.column, _input_container_type="encoded"
            )
            folds = data.create_folds(self.cv, X, groups, seed)
            data = replace(data, X=append_calendar_features(encoded, data))
            if row_weights is not None:
                # Only the ratios of the weights matter, and a row of weight 0 is dropped.
                data = replace(data, weights=row_weights / row_weights[row_weights > 0].mean())
                if not row_weights.all():
                    data = data.select_rows(np.flatnonzero(row_weights))
                    folds = restrict_folds(folds, row_weights > 0)
            use_all_folds = self.cv is not None
            folds = plan_folds(folds, data, metric, use_all_folds, deadline.time_limit * core_count, seed)
            candidates = build_portfolio(data, metric)
            search = ModelSearch(data, metric, candidates, seed, core_count, deadline, publish_result, report_progress)
            search.run(folds)

        with (
            limit_threads(core_count),
            solver_warning_filter.apply_temporarily(),
            open_progress_bar("Fitting", self._is_progress_enabled()) as report_progress,
        ):
            result = deadline.run_with_timeout(run_search)
        if result is None:
            raise TimeoutError(
                f"No member could finish within time_limit={self.time_limit:g} seconds. Increase time_limit, or use "
                f"fewer rows. {_COMPILATION_HINT}"
            )
        self.__dict__.update(fitted_attributes)
        self.named_estimators_, self._leaderboard, self.validation_loss_ = result
        self._assign_member_schemas()
        fold_counts = dict(zip(self._leaderboard["member"], self._leaderboard["folds"], strict=True))
        if fold_counts.get(BASELINE_CANDIDATE) == 0:
            warn_caller(
                f"No booster could finish within time_limit={self.time_limit:g} seconds, so the model may be "
                f"inaccurate. Increase time_limit. {_COMPILATION_HINT}"
            )
        return self

    @property
    def leaderboard_(self) -> "pl.DataFrame":
        import polars as pl

        self._require_fitted_schema()
        return pl.DataFrame(self._leaderboard, schema=_LEADERBOARD_SCHEMA)

    @property
    def weights_(self) -> Floats:
        self._require_fitted_schema()
        weights = dict(zip(self._leaderboard["member"], self._leaderboard["weight"], strict=True))
        return np.array([weights[name] for name in self.named_estimators_])

    def _run_cluster_fit(self, request: "ClusterFitRequest") -> Any:
        from boscage.estimators.dask.fit import fit_task_parallel  # imports Dask

        if AUTO.is_satisfied_by(self.verbose):
            self.verbose = self._is_progress_enabled()  # it depends on the client's terminal
        return fit_task_parallel(self, request, has_time_limit=True)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(),
            member_count=len(self.named_estimators_),
            has_named_members=True,
            has_leaderboard=True,
        )

    def _average_predictions(self, X: Any) -> Floats:
        """Return the weighted mean of the members' probabilities or regression predictions."""
        X = append_calendar_features(self._align_input(X))
        with limit_threads(self.n_jobs) as core_count:
            predictions = (member.predict_encoded(X, core_count) for member in self.named_estimators_.values())
            return sum(map(np.multiply, self.weights_, predictions))  # type: ignore[return-value]

    def _assign_member_schemas(self) -> None:
        """Give each member the ensemble's schema, so that it can predict from raw input by itself."""
        members = self.named_estimators_.items()
        self.named_estimators_ = {name: replace(member, schema=self.schema_) for name, member in members}

    def _is_progress_enabled(self) -> bool:
        if not AUTO.is_satisfied_by(self.verbose):
            return bool(self.verbose)
        from rich.console import Console

        console = Console(stderr=True)
        return console.is_terminal or console.is_jupyter

    def _get_base_estimators(self) -> list[Any]:
        return [GradientBoostingRegressor(categorical_features=self.categorical_features)]

    def _read_targets(
        self, X: EncodedTable, y: Any, weights: Floats | None
    ) -> tuple[MemberDataset, SelectionMetric, dict[str, Any]]:
        """Return the dataset, the selection metric, and the attributes to set once the fit has succeeded."""
        raise NotImplementedError

    def _to_state(self) -> dict[str, Any]:
        """Replace a splitter or explicit folds by a placeholder that `fit` rejects: a splitter would need `trusted`."""
        state = super()._to_state()
        if not isinstance(self.cv, Integral | str | None):
            state["parameters"]["cv"] = f"<{type(self.cv).__name__}, not saved>"
        return state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        model = super()._from_state(state)
        model._assign_member_schemas()
        return model

    def _validate_loaded_state(self) -> None:
        if self._input_container_type != "encoded":
            raise ValueError("_input_container_type must be 'encoded'")
        row_count = len(self._leaderboard["member"])
        for name, value_type in _LEADERBOARD_SCHEMA.items():
            values = self._leaderboard[name]
            if name == "score":  # None for a member that completed no fold
                values = [0.0 if value is None else value for value in values]
            if [type(value) for value in values] != [value_type] * row_count:
                raise ValueError(f"leaderboard column {name!r} must have {row_count} {value_type.__name__} values")
        weights = self.weights_
        if not ((weights > 0).all() and np.isclose(weights.sum(), 1)):
            raise ValueError(f"weights_ must be positive and sum to 1; got {weights}")
        empty_table: Table = DenseTable.from_matrix(np.empty((0, len(self.schema_.columns))))
        member_schema = append_calendar_features(EncodedTable(self.schema_, empty_table)).schema
        for member in self.named_estimators_.values():
            member.validate_loaded_state(member_schema, self._get_class_count())


@register_serializable("AutoEnsembleClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class AutoEnsembleClassifier(ClassifierMixin, AutoEnsemble):
    """Boosters, forests, linear and kernel models and neural networks, combined for the lowest log loss.

    classes_ : array
        The class labels, sorted.
    """

    classes_: NDArray[Any] = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {**AutoEnsemble._serialized_fields, "classes_": "classes_"}

    def predict_proba(self, X: Any) -> Floats2D:
        """Return each class's probability, in the order of `classes_`."""
        return self._average_predictions(X)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row."""
        class_indices = self._average_predictions(X).argmax(axis=1)
        return self.classes_.take(class_indices)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), has_probabilities=True)

    def _read_targets(
        self, X: EncodedTable, y: Any, weights: Floats | None
    ) -> tuple[MemberDataset, SelectionMetric, dict[str, Any]]:
        classes, class_indices = read_class_labels(y, X.table.n_rows)
        require_two_classes(classes if weights is None else classes[np.unique(class_indices[weights > 0])])
        metric = SelectionMetric({"loss": "log_loss"}, LogLoss())
        return MemberDataset(X, class_indices, len(classes), weights), metric, {"classes_": classes}

    def _validate_loaded_state(self) -> None:
        if self.classes_.ndim != 1 or len(self.classes_) < 2:
            raise ValueError(f"classes_ must be a vector of at least 2 labels; got shape {self.classes_.shape}")
        super()._validate_loaded_state()


@register_serializable("AutoEnsembleRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class AutoEnsembleRegressor(RegressorMixin, AutoEnsemble):
    """Boosters, forests, linear and kernel models and neural networks, combined for the lowest loss.

    loss : "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma" or "tweedie"
        The loss that the boosters minimize, and by which all members are scored and weighted.
    quantile : float or None
        For "quantile", the quantile to predict (0.5 if None). For "huber", the fraction of the residuals that are
        penalized quadratically (0.9 if None).
    power : float or None
        For "tweedie", the variance power from 1 (Poisson) to 2 (gamma); 1.5 if None.
    """

    loss: str = "squared_error"
    quantile: float | None = None
    power: float | None = None

    def predict(self, X: Any) -> Floats:
        """Return the weighted mean of the members' predictions."""
        return self._average_predictions(X)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), quantiles=get_loss_quantiles(self.loss, self.quantile))

    def _read_targets(
        self, X: EncodedTable, y: Any, weights: Floats | None
    ) -> tuple[MemberDataset, SelectionMetric, dict[str, Any]]:
        check_parameters(self, _REGRESSION_CONSTRAINTS)
        objective = create_regression_objective(self.loss, quantile=self.quantile, power=self.power)
        targets = read_regression_targets(y, X.table.n_rows)
        objective.validate_labels(LabelData(targets))
        weighted_rows = slice(None) if weights is None else weights > 0
        # Always rescale, because some members amplify rounding differences that depend on the scale of y.
        target_scale = compute_target_scale(targets[weighted_rows], min_unscaled_magnitude=np.inf)
        with np.errstate(over="ignore"):  # only a row of weight 0 can overflow
            targets = targets / target_scale
        booster_parameters: dict[str, Any] = {"loss": self.loss, "quantile": self.quantile, "power": self.power}
        metric = SelectionMetric.for_regression(objective, booster_parameters, targets[weighted_rows], target_scale)
        return MemberDataset(X, targets, 0, weights), metric, {}
