"""The validation loss of each iteration, and the iteration at which to stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.structs import Ints
from boscage.metrics.base import Metric
from boscage.training.gbdt.booster import Booster


@dataclass
class EarlyStopping:
    """Evaluates one metric on the pooled validation rows of several boosters."""

    metric: Metric
    rows: list[Ints]  # by booster: the validation rows, which it scores but does not train on
    labels: LabelData  # of those rows, concatenated
    early_stopping_rounds: int | None  # None only records the losses
    tolerance: float
    losses: list[float] = field(default_factory=list)  # before the first iteration, and after each
    best_iteration: int = 0  # the number of iterations to keep
    _loss_offset: float = 0.0

    def record_initial_loss(self, boosters: Sequence[Booster], restored_losses: list[float]) -> None:
        """Record the initial loss, or continue from the `restored_losses` of a checkpoint."""
        self.record_loss(boosters)
        if restored_losses:
            # The metric of a custom loss is 0 at its first call, so it is shifted to continue the restored curve.
            if restored_losses[-1] != self.losses[0]:
                self._loss_offset = restored_losses[-1] - self.losses[0]
            self.losses = list(restored_losses)

    def record_loss(self, boosters: Sequence[Booster]) -> None:
        scores = [booster.backend.get_scores(rows) for booster, rows in zip(boosters, self.rows, strict=True)]
        with np.errstate(over="ignore", invalid="ignore"):  # a diverging fit gets an infinite loss
            loss = self.metric.evaluate_scores(self.labels, np.concatenate(scores, axis=1))
        self.losses.append(loss + self._loss_offset)

    def update_best_iteration(self, iteration_count: int) -> bool:
        """Compare the loss after `iteration_count` iterations with the best one. Return whether to stop."""
        if self.early_stopping_rounds is None:
            self.best_iteration = iteration_count
            return False
        best_loss = self.losses[self.best_iteration]
        scale = max(abs(self.losses[0]), abs(best_loss))  # the first loss is 0 for a custom loss
        if self.losses[iteration_count] < best_loss - self.tolerance * scale:
            self.best_iteration = iteration_count
        return iteration_count - self.best_iteration >= self.early_stopping_rounds
