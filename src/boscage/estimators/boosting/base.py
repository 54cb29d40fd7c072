"""What the gradient boosting classifier and regressor share: the steps of a fit, and raw scores."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boscage.data.labels import LabelData
from boscage.data.schema import EncodedTable, Schema
from boscage.data.schema_merging import add_unseen_categories, update_fingerprint
from boscage.data.table import Table
from boscage.estimators.boosting.callbacks import Callback, validate_callbacks
from boscage.estimators.boosting.checkpoint import Checkpoint, compute_fit_fingerprint
from boscage.estimators.boosting.config import BoostingConfig, validate_config
from boscage.estimators.boosting.defaults import (
    FitConditions,
    ProblemSize,
    RefitSchedule,
    choose_refit_schedule,
    compute_weight_unit,
    measure_problem_size,
    resolve_config,
)
from boscage.estimators.boosting.eval_set_refit import concatenate_datasets
from boscage.estimators.boosting.eval_set_scale import check_eval_set_scale
from boscage.estimators.boosting.feature_engineering import (
    DerivedFeatures,
    derive_features,
    extend_interaction_constraints,
    find_derivable_columns,
)
from boscage.estimators.boosting.fold_assignment import SplitConstraints
from boscage.estimators.boosting.iterations import count_iterations, slice_iterations
from boscage.estimators.boosting.parameters import MULTI_OUTPUT_TREE, BoostingParameters
from boscage.estimators.boosting.training_data import TrainingData, unpack_eval_set
from boscage.estimators.boosting.training_loop import TrainingLoop, TrainingResult
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.chunked_prediction import predict_in_chunks
from boscage.estimators.explain import AdditiveTreeModel, TreeComponent
from boscage.estimators.tree_base import compute_binning_weights, get_category_counts
from boscage.estimators.validation import (
    IntegerRange,
    parse_interaction_constraints,
    parse_monotonic_constraints,
    resolve_seed,
)
from boscage.formats.category_pruning import CodeMap, UsedCodes
from boscage.inference.predictor import OutputTransform, add_predictions, predict
from boscage.jit.structs import Floats, Floats2D
from boscage.numerics.fixed_point import compute_exact_sum
from boscage.objectives.base import Objective
from boscage.parallel.collective import is_distributed
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.training.bin_thresholds import BinLimit
from boscage.training.binned_matrix import BinnedMatrix
from boscage.training.gbdt.backend import PRECOMPILED_TASKS, open_backend_factory, validate_device
from boscage.training.gbdt.params import BoostingProblem
from boscage.trees.model import TreeEnsemble

if TYPE_CHECKING:
    from boscage.estimators.dask.fit import ClusterFitRequest

_MAX_LEAF_VALUE = 1e300  # so that no sum of leaf values overflows
_EMPTY = np.empty(0)


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoosting(BoostingParameters):
    """Gradient-boosted trees.

    n_estimators_ : int
        The number of rounds in the model.
    n_iter_ : int
        The same as `n_estimators_`.
    settings_ : dict
        The resolved value of each boosting parameter, including those left at "auto". After a refit, `learning_rate`
        and `n_estimators` are those of the refit.
    validation_loss_ : array
        The validation loss before the first round and after each round; empty if the fit had no validation rows. Its
        rounds are those of the validation stage, not of the refit.
    baseline_ : array
        The initial raw score of each output, to which the leaf values are added.
    derived_ : DerivedFeatures
        The target encodings and calendar features that the trees use in addition to the columns.
    seed_ : int
        The seed that the fit derived from `random_state`.
    time_column_ : str, int or None
        The sorted date column from which `fit` inferred a time order, if it did. Model files do not store it.
    """

    derived_: DerivedFeatures = field(init=False)
    baseline_: Floats = field(init=False)
    settings_: dict[str, Any] = field(init=False)
    validation_loss_: Floats = field(init=False)
    seed_: int = field(init=False)
    time_column_: str | int | None = field(init=False)

    _precompiled_tasks: ClassVar = PRECOMPILED_TASKS

    _serialized_fields: ClassVar[dict[str, str]] = {
        "schema_": "schema_",
        "derived_": "derived_",
        "trees_": "trees_",
        "baseline_": "baseline_",
        "settings_": "settings_",
        "validation_loss_": "validation_loss_",
        "seed_": "seed_",
    }

    @property
    def n_estimators_(self) -> int:
        self._require_fitted_schema()
        return count_iterations(self.trees_)

    @property
    def n_iter_(self) -> int:
        return self.n_estimators_

    def _run_cluster_fit(self, request: "ClusterFitRequest") -> Any:
        from boscage.estimators.dask.data_parallel_fit import fit_data_parallel  # imports Dask

        return fit_data_parallel(self, request)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(),
            has_staged_predictions=True,
            has_validation_curve=len(self.validation_loss_) > 1,
        )

    def _fit(
        self,
        schema: Schema,
        objective: Objective,
        datasets: list[TrainingData],
        groups: Any,
        times: Any,
        callbacks: Sequence[Callback],
        checkpoint_path: Any,
    ) -> None:
        """Fit on `datasets`: the training data, and optionally an evaluation set. If this raises, nothing is stored."""
        validate_callbacks(callbacks)
        for dataset in datasets:
            objective.validate_labels(dataset.labels)
        labels = datasets[0].labels
        eval_labels = datasets[1].labels if len(datasets) > 1 else None
        is_warm_start = self._is_warm_start()
        first_iteration = self.n_estimators_ if is_warm_start else 0
        intercept = objective.fit_intercept(labels)  # this also sets the objective's scale, which a warm start needs
        if is_warm_start:
            intercept = self.baseline_
        checkpoint = self._open_checkpoint(checkpoint_path)

        # Resolve the parameters.
        weight_unit = compute_weight_unit(labels)
        size = measure_problem_size(labels, len(schema.columns), objective, weight_unit)
        previous_rate = self.settings_["learning_rate"] if is_warm_start else None
        constraints = SplitConstraints.from_arguments(schema, datasets, groups, times)
        conditions = FitConditions(
            size,
            objective,
            weight_unit,
            has_eval_set=eval_labels is not None,
            is_split_requested=constraints.argument_name is not None,
            has_time_order=constraints.times is not None,
            previous_learning_rate=previous_rate,
        )
        config = self._resolve_config(conditions, first_iteration)

        # Assign the rows to folds.
        validates_on_folds = config.early_stopping and eval_labels is None
        needs_folds = validates_on_folds or bool(self._find_derivable_columns(schema, config)[0])
        if not needs_folds:
            constraints.reject_unused_argument()

        def compute_positions(dataset: TrainingData, constraints: SplitConstraints) -> Floats:
            is_classification = bool(objective.n_classes)
            return constraints.compute_positions(dataset, is_classification, checkpoint.seed) if needs_folds else _EMPTY

        fold_positions = compute_positions(datasets[0], constraints)
        open_loop = partial(self._open_training_loop, schema, conditions, config, checkpoint, callbacks)
        with open_loop(datasets, intercept, fold_positions) as (loop, derived):
            if checkpoint.path:
                description = [self._describe_loss(), *_describe_fit(config, loop.problem, eval_labels)]
                row_arrays = [labels.y, labels.weights, labels.query_ids, labels.is_censored]
                row_arrays += [*loop.initial_scores[:, : labels.n_rows], fold_positions if needs_folds else None]
                checkpoint.verify_fingerprint(compute_fit_fingerprint(description, datasets[0].table, row_arrays))
            if validates_on_folds:
                result = loop.validate_on_folds(config, fold_positions, conditions.has_time_order)
            else:
                result = loop.train(config, eval_labels)
                if config.early_stopping and not (is_warm_start or datasets[1].is_internal):
                    check_eval_set_scale(schema, datasets[0].table, datasets[1].table, result.validation_losses)
            calibration_shift = self._compute_calibration_shift(loop, result, intercept, eval_labels)
            if config.refit and eval_labels is None:
                result = loop.refit(result, self._choose_refit_schedule(size, result, config.validation_fraction))

        fitted_rows = datasets[0]
        if config.refit and eval_labels is not None:  # its rows need new features and bins
            all_rows = concatenate_datasets(*datasets)
            schedule = self._choose_refit_schedule(size, result, eval_labels.n_rows / all_rows.labels.n_rows)
            fold_positions = np.append(fold_positions, compute_positions(datasets[1], SplitConstraints()))
            refit_intercept = objective.fit_intercept(all_rows.labels)
            with open_loop([all_rows], refit_intercept, fold_positions) as (loop, refit_derived):
                result = loop.refit(result, schedule)
            if result.config.refit:  # otherwise `loop.refit` kept the validation stage
                intercept, derived, fitted_rows = refit_intercept, refit_derived, all_rows
                schema = update_fingerprint(schema, all_rows.table)
        _check_for_divergence(result)

        trees = result.trees
        if config.corrects_intercept:
            intercept = intercept + calibration_shift
            intercept += objective.compute_intercept_correction(
                fitted_rows.labels,
                lambda: predict(trees, derived.append_to(fitted_rows.table), intercept, self.n_jobs).T,
            )
        if is_warm_start:
            trees = TreeEnsemble.concatenate_ensembles([self._recode_fitted_trees(schema), trees])
        self.trees_ = trees
        self.schema_ = schema
        self.derived_ = derived
        self.baseline_ = intercept
        self.seed_ = checkpoint.seed
        self.time_column_ = constraints.time_column if needs_folds else None
        self.settings_ = result.config.to_settings()
        self.validation_loss_ = np.array(result.validation_losses)

    def _compute_calibration_shift(
        self, loop: TrainingLoop, result: TrainingResult, intercept: Floats, eval_labels: LabelData | None
    ) -> Floats:
        """Return what to add to `intercept`, according to the rows that `result` was validated on."""
        rows = result.held_out_rows
        labels = eval_labels if rows is None else loop.labels.select_rows(rows)
        if labels is None or not (result.config.early_stopping and result.config.corrects_intercept):
            return np.zeros_like(intercept)
        return loop.problem.objective.compute_calibration_shift(
            labels, lambda: predict(result.trees, loop.tables[-1].select_subset(rows, None), intercept, self.n_jobs).T
        )

    @contextmanager
    def _open_training_loop(
        self,
        schema: Schema,
        conditions: FitConditions,
        config: BoostingConfig,
        checkpoint: Checkpoint,
        callbacks: Sequence[Callback],
        datasets: list[TrainingData],
        intercept: Floats,
        fold_positions: Floats,
    ) -> Iterator[tuple[TrainingLoop, DerivedFeatures]]:
        """Derive features, bin `datasets`, and yield a loop that trains on the first of them."""
        objective = conditions.objective
        labels = datasets[0].labels
        monotone = parse_monotonic_constraints(self.monotonic_cst, schema)
        interactions = parse_interaction_constraints(self.interaction_cst, schema)
        columns = self._find_derivable_columns(schema, config)
        derived, tables = derive_features(schema, columns, objective, datasets, fold_positions)
        thread_count = resolve_thread_count(self.n_jobs)
        bins = self._bin_tables(schema, derived, tables, labels, config, conditions, thread_count)
        problem = BoostingProblem(
            objective=objective,
            monotone_constraints=np.pad(monotone, (0, len(derived.source_columns))),
            interaction_constraints=extend_interaction_constraints(interactions, derived.source_columns, len(monotone)),
            has_vector_leaves=config.multi_strategy == MULTI_OUTPUT_TREE and objective.n_outputs > 1,
            weight_unit=conditions.weight_unit,
            seed=checkpoint.seed,
        )
        scores = np.empty((objective.n_outputs, bins.n_rows))
        self._fill_initial_scores(scores, schema, datasets, intercept)
        with open_backend_factory(self.device, bins, problem, config, config.n_folds, thread_count) as create_backend:
            loop = TrainingLoop(
                create_backend=create_backend,
                problem=problem,
                labels=labels,
                tables=tables,
                initial_scores=scores,
                first_iteration=self.n_estimators_ if self._is_warm_start() else 0,
                checkpoint=checkpoint,
                callbacks=callbacks,
            )
            yield loop, derived

    def _find_derivable_columns(self, schema: Schema, config: BoostingConfig) -> tuple[list[int], list[int]]:
        is_monotone = parse_monotonic_constraints(self.monotonic_cst, schema) != 0
        return find_derivable_columns(schema, is_monotone) if config.derive_features else ([], [])

    def _read_training_rows(self, X: Any, eval_set: Any) -> tuple[Schema, Table]:
        """Return the schema and the encoding of `X`. The schema also covers an `eval_set` that a refit trains on."""
        schema, table = self._read_training_table(X)
        if eval_set is None or isinstance(self.refit, str) or not self.refit or isinstance(X, EncodedTable):
            return schema, table
        if is_distributed():
            raise ValueError("On a cluster, refit=True cannot use an eval_set. Add its rows to X, and pass times.")
        eval_X = unpack_eval_set(eval_set)[0]
        extended_schema = add_unseen_categories(schema, eval_X, schema.encode(eval_X, "the training table"))
        return extended_schema, table if extended_schema is schema else extended_schema.encode(X)

    def _open_checkpoint(self, checkpoint: Any) -> Checkpoint:
        if isinstance(checkpoint, Checkpoint):  # in a distributed fit, the client has opened it
            return checkpoint
        if self._is_warm_start():
            return Checkpoint.open(checkpoint, self.seed_, is_seed_fixed=True)
        return Checkpoint.open(checkpoint, resolve_seed(self.random_state), isinstance(self.random_state, Integral))

    def _get_multi_strategy(self) -> str | None:
        """Return the requested `multi_strategy`, or None if the estimator has no such parameter."""
        return None

    def _describe_loss(self) -> list[Any]:
        """Return the parameters of the loss that its class does not determine, for a checkpoint's fingerprint."""
        return []

    def _resolve_config(self, conditions: FitConditions, first_iteration: int) -> BoostingConfig:
        if self._is_warm_start() and len(self.derived_.source_columns):
            raise ValueError(
                "A warm start cannot add to a model with derived features. Set warm_start=True at the first fit."
            )
        config = resolve_config(self, self._get_multi_strategy(), conditions)
        if isinstance(self.n_estimators, str):  # "auto" is the number of rounds that this fit adds
            config = replace(config, n_estimators=first_iteration + config.n_estimators)
        validate_config(config, self, conditions.has_eval_set, first_iteration)
        validate_device(self.device, conditions.objective, config)
        return config

    def _choose_refit_schedule(self, size: ProblemSize, validation: TrainingResult, fraction: float) -> RefitSchedule:
        return choose_refit_schedule(
            size,
            validation.config.learning_rate,
            validation.iteration_count,
            validation_fraction=fraction,
            is_rate_fixed=not isinstance(self.learning_rate, str),
            max_iterations=math.inf if isinstance(self.n_estimators, str) else self.n_estimators,
        )

    def _bin_tables(
        self,
        schema: Schema,
        derived: DerivedFeatures,
        tables: list[Table],
        labels: LabelData,
        config: BoostingConfig,
        conditions: FitConditions,
        thread_count: int,
    ) -> BinnedMatrix:
        weights = labels.weights
        if config.has_balanced_bins and conditions.objective.n_classes:
            weights = compute_binning_weights([labels.y], weights)
        category_counts = np.append(get_category_counts(schema), np.full(len(derived.source_columns), -1))
        limit = BinLimit(config.max_bins, has_adaptive_bin_count=conditions.size.is_wide)
        return self._build_binned_matrix(tables, category_counts, weights, thread_count, limit)

    def _fill_initial_scores(
        self, scores: Floats2D, schema: Schema, datasets: list[TrainingData], intercept: Floats
    ) -> None:
        """Set `scores` to the offsets plus the intercept or, for a warm start, plus the fitted model's raw scores."""
        start = 0
        for table, labels, _ in datasets:
            dataset_scores = scores[:, start : start + table.n_rows]
            if self._is_warm_start():
                dataset_scores[:] = predict(self._recode_fitted_trees(schema), table, self.baseline_, self.n_jobs).T
            else:
                dataset_scores[:] = intercept[:, None]
            dataset_scores += 0 if labels.offsets is None else labels.offsets
            start += table.n_rows

    def _predict_transformed(self, X: Any, transform: OutputTransform) -> NDArray[Any]:
        """Return `transform` of the raw scores of X, which have shape (n_rows, n_outputs)."""
        self._require_fitted_schema()
        return predict_in_chunks(self, X, self.trees_, self.baseline_, transform, self.n_jobs)

    def _iterate_staged_scores(self, table: Table) -> Iterator[Floats2D]:
        scores = np.tile(self.baseline_, (table.n_rows, 1))
        table = self.derived_.append_to(table)
        for iteration in range(self.n_estimators_):
            add_predictions(slice_iterations(self.trees_, iteration, iteration + 1), table, scores, self.n_jobs)
            yield scores.copy()

    def _compute_feature_chunks(self, table: Table) -> list[Table]:
        return [self.derived_.append_to(table)]

    def _encode_single_row(self, X: Any) -> ArrayLike | None:
        row = self.schema_.encode_row(X)
        return None if row is None else self.derived_.extend_row(row)

    def _build_additive_model(self) -> AdditiveTreeModel:
        component = TreeComponent(self.trees_, self._get_source_columns(), self.derived_.append_to)
        return AdditiveTreeModel([component], self.baseline_)

    def _copy_with_schema(self, schema: Schema) -> Self:
        model = super()._copy_with_schema(schema)
        model.derived_ = self.derived_.replace_codes(self._find_old_codes(schema))
        return model

    def _get_source_columns(self) -> NDArray[np.int64]:
        return np.append(super()._get_source_columns(), self.derived_.source_columns)

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        yield from super()._find_used_codes(schema)
        for column, codes in self.derived_.clear_unused_features(self.trees_).find_encoded_codes().items():
            yield schema.columns[column], codes

    def _replace_codes(self, code_maps: dict[int, CodeMap]) -> Self:
        model = copy(self)
        old_codes = {column: code_map.old_codes for column, code_map in code_maps.items()}
        model.derived_ = self.derived_.clear_unused_features(self.trees_).replace_codes(old_codes)
        return model

    def _validate_loaded_state(self) -> None:
        if not self.derived_.is_valid_for(self.schema_):
            raise ValueError("derived_ does not match the columns of schema_")
        if self.validation_loss_.ndim != 1 or not self.settings_["learning_rate"] > 0:
            raise ValueError("validation_loss_ must be 1-D, and settings_['learning_rate'] must be positive")
        super()._validate_loaded_state()
        expected_shape = (self.trees_.n_outputs,)
        is_float_vector = self.baseline_.dtype == np.float64 and self.baseline_.shape == expected_shape
        if not (is_float_vector and np.isfinite(self.baseline_).all()):
            raise ValueError(f"baseline_ must hold finite float64 values, with shape {expected_shape}")
        if not IntegerRange(0, 2**63 - 1).is_satisfied_by(self.seed_):
            raise ValueError("seed_ must be an integer in [0, 2**63)")


def _describe_fit(config: BoostingConfig, problem: BoostingProblem, eval_labels: LabelData | None) -> list[Any]:
    """Return everything but the training rows that a checkpoint must have in common with the fit that resumes it."""
    return [
        config.to_settings() | {"verbose": 0},
        problem.seed,
        type(problem.objective).__name__,
        problem.monotone_constraints,
        problem.interaction_constraints,
        None if eval_labels is None else compute_exact_sum(eval_labels.y.astype(np.float64)),
    ]


def _check_for_divergence(result: TrainingResult) -> None:
    max_value = np.abs(result.trees.values).max(initial=0)
    if not max_value < _MAX_LEAF_VALUE:  # also true for NaN
        config = result.config
        raise ValueError(
            f"Training diverged: the largest absolute leaf value is {max_value:g}. Reduce "
            f"learning_rate={config.learning_rate}, reg_alpha={config.reg_alpha} or reg_lambda={config.reg_lambda}."
        )
