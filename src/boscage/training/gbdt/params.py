"""The typed inputs of a booster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boscage.data.labels import LabelData
from boscage.jit.structs import Ints
from boscage.numerics.fixed_point import NEG_GRADIENT
from boscage.objectives.base import Objective
from boscage.parallel.collective import allreduce_sum

MAX_LEAVES = 2**17
SKETCH_DIMENSIONS = 3  # see `vector_leaves`; with the hessian they fill two gradient pairs, and seven were no better
ROW_SAMPLE_STREAM, SKETCH_STREAM = -1, -2  # for `derive_seed` on an iteration's seed; its trees use 0, 1, ...
_MAX_DELTA_STEP = 4.0  # in log-odds or log-rate, after shrinkage


@dataclass(frozen=True, kw_only=True)
class BoosterParams:
    """Hyperparameters. Those without a comment are the estimator's parameters of the same name."""

    learning_rate: float
    max_leaf_nodes: int | None
    first_leaf_nodes: int | None  # the leaf limit of the first iteration; it grows to `max_leaf_nodes`
    max_depth: int | None
    min_samples_leaf: int
    subsample: float
    colsample_bytree: float
    colsample_bylevel: float
    colsample_bynode: float
    reg_alpha: float
    reg_lambda: float
    line_search: bool
    path_smoothing: float
    category_smoothing: float  # in rows; LightGBM's `cat_smooth`
    category_penalty: float  # the fraction of a categorical split's expected gain on noise that is subtracted
    rows_per_threshold: float | None


@dataclass(frozen=True, kw_only=True)
class BoostingProblem:
    """What all boosters of one `fit` share: those of the validation folds and that of the refit."""

    objective: Objective
    monotone_constraints: Ints  # by feature: -1, 0 or 1
    interaction_constraints: Sequence[Sequence[int]] | int  # see `create_column_sampler`
    has_vector_leaves: bool  # one tree per iteration for all outputs
    weight_unit: float  # the sample weight that counts as one row
    seed: int

    @property
    def channel_count(self) -> int:
        """The number of sums in a histogram bin: the count, the hessian, and one or more gradients."""
        return NEG_GRADIENT + (SKETCH_DIMENSIONS if self.has_vector_leaves else 1)


def compute_max_leaves(params: BoosterParams, labels: LabelData) -> int:
    """Return the largest leaf count that `params` and the number of weighted rows allow."""
    local_rows = labels.n_rows if labels.weights is None else np.count_nonzero(labels.weights)
    max_leaves = min(
        params.max_leaf_nodes or MAX_LEAVES,
        2 ** min(params.max_depth or 32, 32),
        allreduce_sum(int(local_rows)) // params.min_samples_leaf,
    )
    return max(2, max_leaves)


def compute_min_hessian_ratio(params: BoosterParams, objective: Objective) -> float:
    """Return the lower bound on hessian / |gradient| that keeps every leaf's step within `_MAX_DELTA_STEP`."""
    return 1 / (_MAX_DELTA_STEP / params.learning_rate) if objective.has_vanishing_hessian else 0.0
