"""Restoring the boosters of one stage from a checkpoint, and recording their further iterations in it."""

import time
from collections.abc import Sequence
from typing import Self

from boscage.data.table import Table
from boscage.estimators.boosting.checkpoint import Checkpoint, CheckpointSegment, concatenate_segments
from boscage.estimators.boosting.early_stopping import EarlyStopping
from boscage.estimators.boosting.iterations import count_iterations, slice_iterations
from boscage.training.gbdt.booster import Booster
from boscage.trees.model import TreeEnsemble

_SECONDS_BETWEEN_SEGMENTS = 1.0


class CheckpointWriter:
    """As a context manager, it records all complete iterations on exit, also if an exception interrupts another."""

    def __init__(
        self, checkpoint: Checkpoint, stage: int, boosters: list[Booster], early_stopping: EarlyStopping | None
    ) -> None:
        self._checkpoint = checkpoint
        self._stage = stage
        self._boosters = boosters
        self._early_stopping = early_stopping
        self._recorded_trees: list[TreeEnsemble] = []  # of the first booster
        self._completed_iterations = 0
        self._recorded_iterations = 0
        self._recorded_losses = 0
        self._stall_flags: list[bool] = []  # after the last complete iteration
        self._next_segment_time = time.monotonic() + _SECONDS_BETWEEN_SEGMENTS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._add_segment()
        self._checkpoint.write()

    def restore_state(self, tables: Sequence[Table]) -> int:
        """Bring the boosters and early stopping to the end of the checkpoint. Return the number of its iterations."""
        losses: list[float] = []
        if segments := self._checkpoint.stages[self._stage]:
            trees_by_booster, stall_flags, losses = concatenate_segments(segments)
            iteration_count = count_iterations(trees_by_booster[0])
            has_all_boosters = len(trees_by_booster) == len(stall_flags) == len(self._boosters)
            if not has_all_boosters or len(losses) != (iteration_count + 1 if self._early_stopping else 0):
                raise ValueError(f"The checkpoint {self._checkpoint.path} is damaged. Delete it to start again.")
            for booster, trees, is_stalled in zip(self._boosters, trees_by_booster, stall_flags, strict=True):
                booster.is_stalled = is_stalled
                booster.backend.replay_trees(trees, tables)
            self._recorded_trees.append(trees_by_booster[0])
            self._completed_iterations = self._recorded_iterations = iteration_count
            self._recorded_losses = len(losses)
        if self._early_stopping:
            self._early_stopping.record_initial_loss(self._boosters, losses)
        return self._completed_iterations

    def end_iteration(self) -> None:
        self._completed_iterations += 1
        self._stall_flags = [booster.is_stalled for booster in self._boosters]

    def add_segment_if_due(self) -> None:
        """Call this after the callbacks, or a resumed fit would skip their call for the last iteration."""
        if time.monotonic() >= self._next_segment_time:
            self._add_segment()

    def get_trees(self) -> TreeEnsemble:
        """Return all trees of the first booster."""
        remaining = self._boosters[0].backend.extract_trees()
        if not self._recorded_trees:
            return remaining
        return TreeEnsemble.concatenate_ensembles([*self._recorded_trees, remaining])

    def _add_segment(self) -> None:
        new_iterations = self._completed_iterations - self._recorded_iterations
        if not (new_iterations and self._checkpoint.is_recording):
            return
        trees = [slice_iterations(booster.backend.extract_trees(), 0, new_iterations) for booster in self._boosters]
        losses = []
        if self._early_stopping:
            losses = self._early_stopping.losses[self._recorded_losses : self._completed_iterations + 1]
        self._recorded_trees.append(trees[0])
        self._recorded_iterations = self._completed_iterations
        self._recorded_losses += len(losses)
        self._next_segment_time = time.monotonic() + _SECONDS_BETWEEN_SEGMENTS
        self._checkpoint.add(self._stage, CheckpointSegment(trees, self._stall_flags, losses))
