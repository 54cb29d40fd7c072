"""The random forest and extra trees estimators."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from boscage.data.table import Table
from boscage.estimators.forests.base import Forest
from boscage.estimators.forests.cart_base import CartClassifierMixin, CartRegressorMixin
from boscage.estimators.forests.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from boscage.estimators.forests.quantiles import (
    CALIBRATION_ROWS,
    PackedLeafSamples,
    QuantileCalibration,
    compute_calibrated_quantiles,
    fit_quantile_calibration,
    gather_leaf_samples,
    pack_leaf_samples,
    require_calibrated_coverage,
    truncate_calibration,
    unpack_leaf_samples,
    validate_quantile_state,
)
from boscage.estimators.meta.outputs import compute_out_of_bag_score
from boscage.estimators.tree_base import read_regression_targets
from boscage.estimators.validation import BOOLEAN, IntegerRange, RealInterval, StringOptions
from boscage.formats.serialization import register_serializable
from boscage.inference.predictor import predict_leaf_indices
from boscage.jit.structs import Bools2D, Floats, Floats2D, Int32s, Ints
from boscage.numerics.row_sampling import sample_rows
from boscage.training.cart.bootstrap import BootstrapSampler
from boscage.training.cart.params import TargetMatrix
from boscage.training.cart.tree_builder import BuildResult
from boscage.trees.model import TreeEnsemble

_LEAF_SAMPLES_PER_CHUNK = 2**21  # rows * trees
_OPEN_UNIT_INTERVAL = RealInterval("(0, 1)")
_EXTRA_TREES_CONSTRAINTS = {"n_thresholds": IntegerRange(1, 255)}


@dataclass(eq=False, repr=False, kw_only=True)
class ForestClassifier(CartClassifierMixin, Forest):
    """A forest for classification.

    criterion : "gini", or "entropy" (also called "log_loss")
        The impurity measure that the splits minimize: Gini impurity or Shannon entropy.
    voting : "soft" or "hard"
        Whether the trees' probabilities are averaged, or each tree has one vote.
    class_weight : dict, list of dicts for several targets, "balanced", "balanced_subsample" or None
        Multiplies the sample weights of each class. "balanced" gives all classes the same total weight.
        "balanced_subsample" balances the weights within each tree's bootstrap sample.
    balanced_sampling : bool
        Whether each tree draws as many rows from every class as the rarest class has.

    oob_decision_function_ : array
        Each training row's class probabilities from the trees that were not trained on it, or NaN if there are none. It
        requires `oob_score`.
    """

    criterion: str = "gini"
    max_features: int | float | str | None = "auto"
    voting: str = "soft"
    class_weight: Any = None
    balanced_sampling: bool = False

    oob_decision_function_: Floats = field(init=False)

    _tree_class = DecisionTreeClassifier
    _serialized_fields: ClassVar[dict[str, str]] = {**Forest._serialized_fields, "classes_": "classes_"}
    _constraints: ClassVar = Forest._constraints | {
        "voting": StringOptions("soft", "hard"),
        "balanced_sampling": BOOLEAN,
    }

    def _is_balanced_subsample(self) -> bool:
        return StringOptions("balanced_subsample").is_satisfied_by(self.class_weight)

    def _get_sampling_classes(self, targets: TargetMatrix, groups: Any) -> Int32s | None:
        if not self.balanced_sampling:
            return None
        if targets.n_targets != 1:
            raise ValueError(f"balanced_sampling=True requires one target; got {targets.n_targets}.")
        if groups is not None:
            raise ValueError("balanced_sampling=True requires groups=None.")
        return targets.classes[0]

    def _decode_targets(self, targets: TargetMatrix) -> NDArray[Any]:
        labels = np.concatenate(self._get_classes_by_target())[targets.classes.T]
        return labels if targets.n_targets > 1 else labels[:, 0]

    def _score_out_of_bag(self, predictions: Floats2D, targets: TargetMatrix, weights: Floats) -> float:
        stacked_predictions = self._stack_by_target(predictions)
        self.oob_decision_function_ = stacked_predictions if targets.n_targets > 1 else predictions
        codes = targets.classes.T - targets.class_offsets[:-1]
        return compute_out_of_bag_score(stacked_predictions, codes, weights, True)


@dataclass(eq=False, repr=False, kw_only=True)
class ForestRegressor(CartRegressorMixin, Forest):
    """A forest for regression, with one or more targets.

    criterion : "squared_error" or "poisson"
        The impurity measure that the splits minimize: squared error, or Poisson deviance for non-negative targets.

    oob_prediction_ : array
        Each training row's prediction from the trees that were not trained on it, or NaN if there are none. It requires
        `oob_score`.
    """

    criterion: str = "squared_error"
    max_features: int | float | str | None = "auto"

    oob_prediction_: Floats = field(init=False)
    _leaf_samples: PackedLeafSamples = field(init=False)
    _quantile_calibration: QuantileCalibration = field(init=False)
    _target_range: tuple[float, float] = field(init=False)  # of the leaf samples; quantiles are clipped to it

    _tree_class = DecisionTreeRegressor
    _serialized_fields: ClassVar[dict[str, str]] = {
        **Forest._serialized_fields,
        "_draws": "_leaf_samples",
        "_calibration": "_quantile_calibration",
        "_target_range": "_target_range",
    }

    def predict_quantiles(self, X: Any, quantiles: Any) -> Floats:
        """Return a conditional quantile of y for each row, or a column for each of a list. The columns never cross."""
        table = self._encode_input(X)
        quantile_array = np.atleast_1d(quantiles)
        if self.n_outputs_ != 1:
            raise ValueError(f"Quantiles require a forest with one output; got n_outputs_={self.n_outputs_}.")
        if quantile_array.ndim != 1 or not all(map(_OPEN_UNIT_INTERVAL.is_satisfied_by, quantile_array)):
            raise ValueError(f"quantiles must be a number or a list of numbers in (0, 1); got {quantiles!r}.")

        leaf_samples = unpack_leaf_samples(self.trees_, self._leaf_samples)
        predictions = np.empty((table.n_rows, len(quantile_array)))
        chunk_rows = 1 + _LEAF_SAMPLES_PER_CHUNK // self.trees_.n_trees
        for start in range(0, table.n_rows, chunk_rows):
            rows = np.arange(start, min(start + chunk_rows, table.n_rows))
            leaves = predict_leaf_indices(self.trees_, table.select_subset(rows, None), self.n_jobs)
            row_samples = gather_leaf_samples(self.trees_, leaf_samples, leaves)
            predictions[rows] = compute_calibrated_quantiles(row_samples, quantile_array, self._quantile_calibration)
        return np.clip(predictions if np.ndim(quantiles) else predictions[:, 0], *self._target_range)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Floats2D:
        """Return a lower and an upper limit for each row, which contain y with a probability of about `coverage`.

        The limits are calibrated on out-of-bag rows, so this requires `bootstrap=True`. `coverage` is at most 0.99.
        """
        self._require_fitted_schema()
        if not _OPEN_UNIT_INTERVAL.is_satisfied_by(coverage):
            raise ValueError(f"coverage must be a number in (0, 1); got {coverage!r}.")
        require_calibrated_coverage(self._quantile_calibration, coverage)
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])

    def cut(self, n_estimators: int) -> Self:
        forest = super().cut(n_estimators)
        leaf_samples = unpack_leaf_samples(self.trees_, self._leaf_samples)
        forest._leaf_samples = pack_leaf_samples(forest.trees_, leaf_samples[: forest.trees_.n_leaves])
        forest._quantile_calibration = truncate_calibration(self._quantile_calibration, len(self), n_estimators)
        return forest

    def _merge_forests(
        self, others: Sequence[Self], calibration_data: dict[str, Any], out_of_bag_mask: Bools2D
    ) -> None:
        leaf_samples = np.concatenate(
            [unpack_leaf_samples(forest.trees_, forest._leaf_samples) for forest in (self, *others)]
        )
        super()._merge_forests(others, calibration_data, out_of_bag_mask)
        table = self._encode_input(calibration_data["X"])
        y = read_regression_targets(calibration_data["y"], table.n_rows, multi_output=True).reshape(table.n_rows, -1)
        weights = calibration_data["sample_weight"]
        self._fit_quantile_state(self.trees_, leaf_samples, table, y[:, 0], weights, out_of_bag_mask)

    def _select_calibration_rows(self, targets: TargetMatrix, weights: Floats | None) -> Ints:
        return sample_rows(targets.values.shape[1], weights, CALIBRATION_ROWS)

    def _calibrate_new_trees(
        self,
        trees: TreeEnsemble,
        table: Table,
        targets: TargetMatrix,
        weights: Floats | None,
        calibration_rows: Ints,
        results: list[BuildResult],
        earlier_samplers: list[BootstrapSampler],
    ) -> None:
        """Calibrate the quantiles on each tree's out-of-bag `calibration_rows`, if `results` holds any new tree."""
        if not results:
            return
        earlier_samples = [unpack_leaf_samples(self.trees_, self._leaf_samples)] if self._is_warm_start() else []
        earlier_masks = [
            sampler.compute_row_counts(tree_index)[None, calibration_rows] == 0
            for tree_index, sampler in enumerate(earlier_samplers)
        ]
        self._fit_quantile_state(
            trees,
            leaf_samples=np.concatenate([*earlier_samples, *(result.leaf_samples for result in results)]),
            table=table.select_subset(calibration_rows, None),
            y=targets.values[0, calibration_rows],
            weights=np.ones(len(calibration_rows)) if weights is None else weights[calibration_rows],
            out_of_bag_mask=np.concatenate([*earlier_masks, *(result.out_of_bag_mask for result in results)]).T,
        )

    def _fit_quantile_state(
        self,
        trees: TreeEnsemble,
        leaf_samples: Floats,
        table: Table,
        y: Floats,
        weights: Floats,
        out_of_bag_mask: Bools2D,
    ) -> None:
        """Store `leaf_samples`, and calibrate the quantiles on the rows of `table`.

        `out_of_bag_mask` has shape (rows, n), and refers to the last n of `trees`.
        """
        if out_of_bag_mask.any():
            leaves = predict_leaf_indices(trees, table, self.n_jobs)
        else:  # the calibration will use no leaf sample
            leaves = np.zeros((1, trees.n_trees), np.int32)
        row_samples = gather_leaf_samples(trees, leaf_samples, leaves)[:, -out_of_bag_mask.shape[1] :]
        self._quantile_calibration = fit_quantile_calibration(row_samples, out_of_bag_mask, y, weights)
        self._leaf_samples = pack_leaf_samples(trees, leaf_samples)
        self._target_range = leaf_samples.min(), leaf_samples.max()

    def _decode_targets(self, targets: TargetMatrix) -> Floats:
        return self._decode_leaf_means(targets.values.T)

    def _score_out_of_bag(self, predictions: Floats2D, targets: TargetMatrix, weights: Floats) -> float:
        self.oob_prediction_ = self._decode_leaf_means(predictions)
        return compute_out_of_bag_score(self.oob_prediction_, self._decode_targets(targets), weights, False)

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        validate_quantile_state(self.trees_, self._leaf_samples, self._quantile_calibration, self._target_range)


@register_serializable("RandomForestClassifier")
class RandomForestClassifier(ForestClassifier):
    """Classification trees, each grown on a bootstrap sample with a random subset of the columns at each split."""


@register_serializable("RandomForestRegressor")
class RandomForestRegressor(ForestRegressor):
    """Regression trees, each grown on a bootstrap sample with a random subset of the columns at each split."""


@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTrees(Forest):
    """A forest that tries only a few random thresholds for each column.

    n_thresholds : int
        The number of thresholds to try for a column. Each lies just above the value of a random row of the node.
    """

    n_thresholds: int = 1


@register_serializable("ExtraTreesClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTreesClassifier(ForestClassifier, ExtraTrees):
    """Extremely randomised trees for classification."""

    bootstrap: bool = False

    _constraints: ClassVar = ForestClassifier._constraints | _EXTRA_TREES_CONSTRAINTS


@register_serializable("ExtraTreesRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTreesRegressor(ForestRegressor, ExtraTrees):
    """Extremely randomised trees for regression."""

    bootstrap: bool = False

    _constraints: ClassVar = ForestRegressor._constraints | _EXTRA_TREES_CONSTRAINTS
