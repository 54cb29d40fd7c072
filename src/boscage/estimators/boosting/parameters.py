"""The parameters that the gradient boosting classifier and regressor share."""

from dataclasses import dataclass
from typing import Any

from boscage.estimators.boosting.parameter_hints import ParameterHintMixin
from boscage.estimators.tree_base import TREE_CONSTRAINTS, TreeEstimator
from boscage.estimators.validation import AUTO, BOOLEAN, DEVICE, FRACTION, NONE, IntegerRange, RealInterval
from boscage.training.gbdt.params import MAX_LEAVES

ONE_OUTPUT_PER_TREE = "one_output_per_tree"
MULTI_OUTPUT_TREE = "multi_output_tree"

PARAMETER_CONSTRAINTS = TREE_CONSTRAINTS | {
    "n_estimators": AUTO | IntegerRange(1),
    "learning_rate": AUTO | RealInterval("(0, inf)"),
    "max_leaf_nodes": AUTO | NONE | IntegerRange(2, MAX_LEAVES),
    "max_depth": NONE | IntegerRange(1),
    "min_samples_leaf": AUTO | IntegerRange(1),
    "max_bins": AUTO | TREE_CONSTRAINTS["max_bins"],
    "subsample": FRACTION,
    "colsample_bytree": FRACTION,
    "colsample_bylevel": FRACTION,
    "colsample_bynode": AUTO | FRACTION,
    "rows_per_threshold": AUTO | NONE | RealInterval("(0, inf)"),
    "reg_alpha": RealInterval("[0, inf)"),
    "reg_lambda": AUTO | RealInterval("[0, inf)"),
    "path_smoothing": AUTO | RealInterval("[0, inf)"),
    "line_search": BOOLEAN,
    "derive_features": AUTO | BOOLEAN,
    "early_stopping": AUTO | BOOLEAN,
    "validation_fraction": AUTO | RealInterval("(0, 1)"),
    "n_folds": AUTO | IntegerRange(1, 100),
    "refit": AUTO | BOOLEAN,
    "n_iter_no_change": AUTO | IntegerRange(1),
    "tol": RealInterval("[0, inf)"),
    "warm_start": BOOLEAN,
    "verbose": BOOLEAN | IntegerRange(0),
    "device": DEVICE,
}


@dataclass(eq=False, repr=False, kw_only=True)
class BoostingParameters(ParameterHintMixin, TreeEstimator):
    """Gradient-boosted trees.

    n_estimators : int or "auto"
        The number of rounds, or with early stopping the maximum. A round may add a tree for each class or quantile.
    learning_rate : float or "auto"
        The factor by which each tree's leaf values are shrunk. With a given rate and `early_stopping=False`, every
        other "auto" takes a conventional value: 100 rounds of 31 leaves, 20 rows per leaf, and no random thresholds,
        column sampling, smoothing or derived features.
    max_leaf_nodes, max_depth, min_samples_leaf : int
        Limits on a tree, which grows best first. The first two may be None, and the first and last "auto".
    subsample, colsample_bytree, colsample_bylevel, colsample_bynode : float
        The fraction of the rows for each round, and of the remaining columns for each tree, level and node.
    rows_per_threshold : float, None or "auto"
        A node evaluates 1 + (sum of hessians) / `rows_per_threshold` random thresholds of each column. None evaluates
        all thresholds.
    reg_alpha, reg_lambda : float
        The L1 and L2 penalties on a leaf's value. The second may be "auto".
    path_smoothing : float or "auto"
        Shrinks each node's value toward its parent's, which gets the weight of this many rows.
    line_search : bool
        Whether each tree is scaled by the step size that minimises the loss, before the learning rate is applied.
    derive_features : bool or "auto"
        Whether to target-encode columns of many categories, and to add calendar features of dates.
    early_stopping : bool or "auto"
        Whether to stop adding rounds when the validation loss no longer improves. "auto" stops early unless
        `n_estimators` is given or `warm_start` set, and always with an eval set, groups or a given `n_iter_no_change`.
    validation_fraction, n_folds, refit : float, int, bool or "auto"
        Without an eval set: the fraction of the rows in a validation fold, the number of such folds, and whether to
        refit on all rows afterwards. With an eval set, `refit=True` refits on its rows too.
    n_iter_no_change, tol : int or "auto", float
        Stop after `n_iter_no_change` rounds that lower the best loss by less than `tol` times the initial loss.
    interaction_cst : list of lists of columns, "pairwise", "no_interactions" or None
        The columns that may share a path from a root to a leaf.
    warm_start : bool
        Whether `fit` adds rounds to the fitted model: up to `n_estimators`, or as many as "auto" gives a new model.
    device : "cpu", "cuda" or "cuda:N"
        Where `fit` grows the trees. It never changes the result, and a fitted model needs no GPU.
    verbose : bool
        Whether to show a progress bar on standard error.
    """

    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    max_leaf_nodes: int | str | None = "auto"
    max_depth: int | None = None
    min_samples_leaf: int | str = "auto"
    max_bins: Any = "auto"
    subsample: float = 1.0
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float | str = "auto"
    rows_per_threshold: float | str | None = "auto"
    reg_alpha: float = 0.0
    reg_lambda: float | str = "auto"
    path_smoothing: float | str = "auto"
    line_search: bool = False
    derive_features: bool | str = "auto"
    early_stopping: bool | str = "auto"
    validation_fraction: float | str = "auto"
    n_folds: int | str = "auto"
    refit: bool | str = "auto"
    n_iter_no_change: int | str = "auto"
    tol: float = 1e-7
    interaction_cst: Any = None
    warm_start: bool = False
    device: str = "cpu"
    verbose: bool | int = False
