"""The training stages of a fit: boosting with an optional evaluation set, validation on folds, and the refit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from boscage.data.labels import LabelData
from boscage.data.splitting import create_validation_splits
from boscage.data.table import Table
from boscage.estimators.boosting.callbacks import Callback, Round, is_stop_request
from boscage.estimators.boosting.checkpoint import Checkpoint
from boscage.estimators.boosting.checkpoint_writer import CheckpointWriter
from boscage.estimators.boosting.config import BoostingConfig
from boscage.estimators.boosting.defaults import RefitSchedule
from boscage.estimators.boosting.early_stopping import EarlyStopping
from boscage.estimators.boosting.iterations import count_iterations, slice_iterations
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.parallel.progress import open_progress_bar
from boscage.training.gbdt.backend import BackendFactory
from boscage.training.gbdt.booster import Booster
from boscage.training.gbdt.params import BoostingProblem
from boscage.trees.model import TreeEnsemble

# A refit is discarded if it gains less than this ratio of what a validation stage of this many iterations gained.
_MIN_REFIT_GAIN_RATIO = 0.25
_MIN_COMPARABLE_ITERATIONS = 10


class TrainingResult(NamedTuple):
    trees: TreeEnsemble
    config: BoostingConfig  # with which the trees were grown
    validation_losses: list[float]  # before the first iteration, and after each
    was_stopped_by_callback: bool
    held_out_rows: Ints | None = None  # the training rows that `trees` were validated on, after `validate_on_folds`

    @property
    def iteration_count(self) -> int:
        return count_iterations(self.trees)

    @property
    def cumulative_learning_rate(self) -> float:
        return float(self.iteration_count * self.config.learning_rate)

    @property
    def total_gain(self) -> float:
        """An approximation of the reduction of the training loss, up to a constant factor."""
        return float(self.trees.gains.sum() * self.config.learning_rate)


@dataclass(kw_only=True)
class TrainingLoop:
    create_backend: BackendFactory
    problem: BoostingProblem
    labels: LabelData  # of the training rows
    tables: list[Table]  # the training table, and that of the evaluation set if there is one
    initial_scores: Floats2D  # of the rows of all `tables`; `train` overwrites them
    first_iteration: int  # above 0 for a warm start
    checkpoint: Checkpoint
    callbacks: Sequence[Callback]

    def train(self, config: BoostingConfig, eval_labels: LabelData | None, is_refit: bool = False) -> TrainingResult:
        """Boost on all training rows, and validate on the evaluation set if there is one."""
        early_stopping = None
        if eval_labels is not None:
            eval_rows = self.labels.n_rows + np.arange(eval_labels.n_rows)
            early_stopping = self._create_early_stopping(config, [eval_rows], eval_labels)
        booster = self._create_booster(config, self.labels, self.initial_scores)
        return self._run_stage("Boosting", [booster], config, early_stopping, is_refit)

    def validate_on_folds(self, config: BoostingConfig, fold_positions: Floats, is_forward: bool) -> TrainingResult:
        """Train one booster without each fold, in lockstep. Return the first one's trees, up to the best iteration."""
        folds = create_validation_splits(
            fold_positions, self.labels.weights, config.validation_fraction, config.n_folds, is_forward
        )
        fold_rows = [np.flatnonzero(fold.test) for fold in folds]
        validation_labels = self.labels.select_rows(np.concatenate(fold_rows))
        early_stopping = self._create_early_stopping(config, fold_rows, validation_labels)
        boosters = []
        for fold in folds:
            labels = replace(self.labels, weights=np.where(fold.train, self.labels.get_weights(), 0.0))
            boosters.append(self._create_booster(config, labels, self.initial_scores.copy()))
        result = self._run_stage("Validating", boosters, config, early_stopping, is_refit=False)
        return result._replace(held_out_rows=fold_rows[0])

    def refit(self, validation: TrainingResult, schedule: RefitSchedule) -> TrainingResult:
        """Train on all rows after `validation`. If a callback stops either stage, keep the one that went further."""
        without_refit = validation._replace(config=replace(validation.config, refit=False))
        if validation.was_stopped_by_callback:
            return without_refit
        config = replace(validation.config, learning_rate=schedule.learning_rate, n_estimators=schedule.n_estimators)
        result = self.train(config, eval_labels=None, is_refit=True)
        if result.was_stopped_by_callback and result.cumulative_learning_rate < validation.cumulative_learning_rate:
            return without_refit
        # In an exactly balanced design, no single split of a pure interaction has a gain, except within a fold.
        is_comparable = validation.iteration_count >= _MIN_COMPARABLE_ITERATIONS
        if is_comparable and result.total_gain < _MIN_REFIT_GAIN_RATIO * validation.total_gain:
            return without_refit
        return result._replace(validation_losses=validation.validation_losses)

    def _create_booster(self, config: BoostingConfig, labels: LabelData, scores: Floats2D) -> Booster:
        return Booster(self.create_backend(labels, scores, config), self.problem, config, labels)

    def _create_early_stopping(self, config: BoostingConfig, rows: list[Ints], labels: LabelData) -> EarlyStopping:
        rounds = config.n_iter_no_change if config.early_stopping else None
        return EarlyStopping(self.problem.objective.create_default_metric(), rows, labels, rounds, config.tol)

    def _run_stage(
        self,
        title: str,
        boosters: list[Booster],
        config: BoostingConfig,
        early_stopping: EarlyStopping | None,
        is_refit: bool,
    ) -> TrainingResult:
        """Run the iterations of one stage. Those restored from the checkpoint only update the best iteration."""
        writer = CheckpointWriter(self.checkpoint, int(is_refit), boosters, early_stopping)
        restored_count = writer.restore_state(self.tables)
        count = 0
        was_stopped = False
        with open_progress_bar(title, bool(config.verbose)) as show_progress, writer:
            for count, iteration in enumerate(range(self.first_iteration, config.n_estimators), 1):
                if count > restored_count:
                    for booster in boosters:
                        booster.train_one_iteration(iteration)
                    loss = None
                    if early_stopping:
                        early_stopping.record_loss(boosters)
                        loss = early_stopping.losses[count]
                    writer.end_iteration()
                    if config.verbose:
                        show_progress(iteration + 1, config.n_estimators, "" if loss is None else f"loss {loss:.5g}")
                    if self.callbacks:
                        state = Round(iteration + 1, config.n_estimators, loss, is_refit)
                        was_stopped = is_stop_request([callback(state) for callback in self.callbacks])
                    if not was_stopped:
                        writer.add_segment_if_due()
                has_converged = early_stopping is not None and early_stopping.update_best_iteration(count)
                if was_stopped or has_converged:
                    break
        trees = slice_iterations(writer.get_trees(), 0, early_stopping.best_iteration if early_stopping else count)
        return TrainingResult(trees, config, early_stopping.losses if early_stopping else [], was_stopped)
