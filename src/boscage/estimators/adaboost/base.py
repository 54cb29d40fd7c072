"""The reweighting loop that `AdaBoostClassifier` and `AdaBoostRegressor` share."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import count_rows
from boscage.data.schema import Schema
from boscage.data.targets import validate_sample_weight
from boscage.estimators.adaboost.fitters import AdaBoostMemberFitter, AdaBoostTreeFitter
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities
from boscage.estimators.forests.decision_tree import DecisionTree
from boscage.estimators.meta.base import HomogeneousEnsemble, can_share_bins
from boscage.estimators.meta.members import ESTIMATOR_CONSTRAINT, validate_loaded_member
from boscage.estimators.validation import BOOLEAN, NONE, IntegerRange, RealInterval, resolve_seed
from boscage.jit.structs import Floats
from boscage.parallel.progress import open_progress_bar
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.trees.model import TreeEnsemble
from boscage.utils.warnings import warn_caller

ADABOOST_CONSTRAINTS = {
    "estimator": NONE | ESTIMATOR_CONSTRAINT,
    "n_estimators": IntegerRange(1),
    "learning_rate": RealInterval("[1e-100, 1000]"),
    "verbose": BOOLEAN | IntegerRange(0),
}

# The floor on a row's weight, as a fraction of the total. It keeps the errors and the estimator weights finite.
_MIN_ROW_WEIGHT_FRACTION = 2.0**-52
_PERFECT_ESTIMATOR_WEIGHT = -math.log(_MIN_ROW_WEIGHT_FRACTION)
_MIN_ESTIMATOR_WEIGHT = 1e-9  # for a first member that is no better than chance
_ERROR_TOLERANCE = 1e-12  # relative; an error this close to that of random guessing counts as equal to it

# Maps a member's predictions and the row weights to each row's loss in [0, 1], and the odds against a random guess.
RowLossFunction = Callable[[NDArray[Any], Floats], tuple[Floats, float]]


@dataclass(eq=False, repr=False)
class AdaBoost(HomogeneousEnsemble):
    """An ensemble whose members are fitted in sequence, each with more weight on the rows with a high loss so far.

    estimator : estimator that takes `sample_weight`, or None
        The base estimator, which is cloned for each member. With a Boscage decision tree, X is binned only once.
    n_estimators : int
        The maximum number of members. The fit stops at a member with zero error, or at one that is no better than
        chance, which is discarded.
    learning_rate : float
        Multiplies each member's weight.
    n_jobs : int or None
        The maximum number of threads for binning and predicting with Boscage's decision trees. It never changes the
        result.
    verbose : bool
        Whether to show a progress bar.
    random_state : int, generator or None
        Seeds the members.

    estimators_ : list of estimators
        The fitted members, in training order.
    estimator_weights_ : array
        Each member's weight in the vote or the median.
    estimator_errors_ : array
        Each member's weighted training error: its misclassification rate or, for regression, its mean `loss`.
    feature_importances_ : array
        The mean of the members' importances, weighted by `estimator_weights_`.
    """

    estimator: Any = None
    _: KW_ONLY
    n_estimators: int = 50
    learning_rate: float = 1.0
    n_jobs: int | None = None
    verbose: bool | int = False
    random_state: Any = None

    estimator_weights_: Floats = field(init=False)
    estimator_errors_: Floats = field(init=False)
    _trees: TreeEnsemble | None = field(init=False)  # the members, if they are Boscage's decision trees
    _members: list[Any] = field(init=False)  # the members otherwise

    _serialized_fields: ClassVar[dict[str, str]] = {
        **HomogeneousEnsemble._serialized_fields,
        "_trees": "_trees",
        "_members": "_members",
        "estimator_weights_": "estimator_weights_",
        "estimator_errors_": "estimator_errors_",
    }

    @property
    def estimators_(self) -> list[Any]:
        schema = self._require_fitted_schema()
        trees = self._trees
        if trees is None:
            return self._members
        base_estimator = self.estimator_
        if not isinstance(base_estimator, DecisionTree):
            raise ValueError(
                "The fitted members are Boscage decision trees, but estimator is now a "
                f"{type(base_estimator).__name__}. Fit the model again."
            )
        attributes = self._get_member_attributes() | {"schema_": schema}
        return [
            base_estimator._copy_with(**attributes, trees_=trees.slice_trees(index, index + 1))
            for index in range(trees.n_trees)
        ]

    @property
    def feature_importances_(self) -> Floats:
        importances = [member.feature_importances_ for member in self.estimators_]
        return np.average(importances, axis=0, weights=self.estimator_weights_)

    def _get_capabilities(self) -> ModelCapabilities:
        # The members are clones of one estimator. `_members` is empty if they are Boscage's decision trees.
        has_importances = all(get_capabilities(member).has_feature_importances for member in self._members[:1])
        return replace(
            super()._get_capabilities(),
            member_count=len(self.estimator_weights_),
            has_staged_predictions=True,
            has_feature_importances=has_importances,
        )

    def _get_member_attributes(self) -> dict[str, Any]:
        """Return the fitted attributes of a decision tree member, other than `schema_` and `trees_`."""
        return {}

    def _get_leaf_size(self) -> int:
        """Return the number of values in a leaf of `_trees`."""
        return 1

    def _get_tree_n_jobs(self) -> int | None:
        return getattr(self.estimator, "n_jobs", None) if self.n_jobs is None else self.n_jobs

    def _create_fitter(
        self, base_estimator: Any, X: Any, y: NDArray[Any], user_weights: Floats | None
    ) -> AdaBoostTreeFitter | AdaBoostMemberFitter:
        seed = resolve_seed(self.random_state)
        if can_share_bins(base_estimator, X):
            base_tree = base_estimator._copy_with(n_jobs=self._get_tree_n_jobs())
            return AdaBoostTreeFitter(base_tree, X, y, user_weights, seed)
        resolve_thread_count(self.n_jobs)  # only to validate `n_jobs`
        return AdaBoostMemberFitter(base_estimator, X, y, seed)

    def _fit_members(
        self,
        base_estimator: Any,
        schema: Schema,
        X: Any,
        y: NDArray[Any],
        sample_weight: Any,
        compute_row_losses: RowLossFunction,
    ) -> None:
        """Run the boosting loop, and then set the fitted attributes."""
        user_weights = validate_sample_weight(sample_weight, count_rows(X))
        weights = np.ones(len(y)) if user_weights is None else user_weights
        fitter = self._create_fitter(base_estimator, X, y, user_weights)
        # The total stays constant, so that a member's regularisation has the same strength as in a standalone fit.
        total_weight = weights.sum()
        min_weights = np.where(weights > 0, _MIN_ROW_WEIGHT_FRACTION * total_weight, 0.0)

        members: list[Any] = []
        estimator_weights: list[float] = []
        errors: list[float] = []
        with open_progress_bar("Boosting", bool(self.verbose)) as update_progress:
            for index in range(self.n_estimators):
                member, predictions = fitter.fit(index, weights)
                losses, guess_odds = compute_row_losses(predictions, weights)
                error = float((losses * weights).sum() / weights.sum())
                is_uninformative = (1 - error) * guess_odds <= error * (1 + _ERROR_TOLERANCE)
                if is_uninformative and members:
                    break
                if is_uninformative:
                    warn_caller(
                        f"The first member is no better than chance (weighted error {error:.4g}), "
                        "so the fit stops with it as the only member."
                    )
                    estimator_weight = _MIN_ESTIMATOR_WEIGHT
                elif error == 0:  # a perfect member must outweigh all the others together
                    estimator_weight = sum(estimator_weights) + _PERFECT_ESTIMATOR_WEIGHT
                else:
                    estimator_weight = self.learning_rate * math.log((1 - error) * guess_odds / error)
                members.append(member)
                estimator_weights.append(estimator_weight)
                errors.append(error)
                update_progress(index + 1, self.n_estimators, f"error {error:.4f}")
                if is_uninformative or error == 0:
                    break
                # Subtract the largest loss, so that the exponential cannot overflow.
                shifted_losses = (losses - losses.max(where=weights > 0, initial=0)).clip(None, 0)
                weights = weights * np.exp(estimator_weight * shifted_losses)
                weights = np.maximum(weights * (total_weight / weights.sum()), min_weights)

        if isinstance(fitter, AdaBoostTreeFitter):
            self._trees = fitter.forest_builder.build_ensemble(members)
            self._members = []
        else:
            self._trees = None
            self._members = members
        self.estimator_weights_ = np.array(estimator_weights)
        self.estimator_errors_ = np.array(errors)
        self._store_input_schema(schema, X)

    def _validate_loaded_state(self) -> None:
        for member in self._members:
            validate_loaded_member(member, self.n_features_in_, self._get_class_count())
        trees = self._trees
        weights = self.estimator_weights_
        member_count = len(self._members) if trees is None else trees.n_trees
        if not member_count or weights.shape != (member_count,) or weights.dtype != np.float64:
            raise ValueError(
                "estimator_weights_ must hold one float64 for each of at least one member; "
                f"got shape {weights.shape} and dtype {weights.dtype} for {member_count} members."
            )
        if not np.isfinite(weights).all() or weights.min() <= 0:
            raise ValueError(
                f"estimator_weights_ must be finite and positive; got values from {weights.min()} to {weights.max()}."
            )
        if np.shape(self.estimator_errors_) != (member_count,):
            raise ValueError(
                f"estimator_errors_ must have shape ({member_count},); got {np.shape(self.estimator_errors_)}."
            )
        if trees is None:
            return
        if self._input_container_type != "encoded" or not np.array_equal(
            trees.categorical, self.schema_.categorical_mask
        ):
            raise ValueError(
                "_trees requires _input_container_type='encoded' and the same categorical mask as schema_; "
                f"got {self._input_container_type!r} and a mask of shape {trees.categorical.shape}."
            )
        if not trees.leaf_size == trees.n_outputs == self._get_leaf_size():
            raise ValueError(
                f"_trees must have leaf_size == n_outputs == {self._get_leaf_size()}; "
                f"got leaf_size={trees.leaf_size}, n_outputs={trees.n_outputs}."
            )
