"""Define the loss that an automatic ensemble minimizes, as booster parameters and as a metric for any candidate."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from boscage.jit.structs import Floats
from boscage.metrics.base import PointwiseMetric
from boscage.metrics.losses import HuberLoss
from boscage.objectives.base import Objective
from boscage.objectives.links import LOG_LINK
from boscage.objectives.regression import HuberObjective


@dataclass(frozen=True)
class SelectionMetric:
    """The loss by which candidates are tuned, ranked and weighted."""

    booster_parameters: dict[str, Any]  # the constructor parameters that give a booster this loss
    loss: PointwiseMetric
    has_log_link: bool = False
    target_scale: float = 1.0  # candidates are fitted on y / target_scale
    loss_scale: float = 1.0  # converts `loss` of the scaled targets to the units of y

    @classmethod
    def for_regression(
        cls, objective: Objective, booster_parameters: dict[str, Any], scaled_targets: Floats, target_scale: float
    ) -> Self:
        """Build the metric of a regression `objective`. `scaled_targets` is y divided by `target_scale`."""
        loss: PointwiseMetric
        if isinstance(objective, HuberObjective):
            # All candidates share one delta: a quantile of the non-zero deviations from the median.
            deviations = np.abs(scaled_targets - np.median(scaled_targets))
            deviations = deviations[deviations > 0]
            loss = HuberLoss(float(np.quantile(deviations, objective.quantile)) if len(deviations) else 1.0)
        else:
            loss = cast(PointwiseMetric, objective.create_default_metric())
        loss_scale = target_scale**loss.homogeneity_degree
        return cls(booster_parameters, loss, objective.link == LOG_LINK, target_scale, loss_scale)
