"""The base class of forests: fitting, warm starts, out-of-bag results and truncation."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from boscage.data.duplicates import find_copy_groups
from boscage.data.table import Table
from boscage.data.targets import encode_groups, validate_sample_weight
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.forests.out_of_bag import OutOfBagScorer
from boscage.estimators.forests.tree_sequence import TreeSequenceMixin
from boscage.estimators.tree_base import compute_binning_weights, get_category_counts
from boscage.estimators.validation import (
    AUTO,
    BOOLEAN,
    CALLABLE,
    FRACTION,
    NONE,
    IntegerRange,
    RealInterval,
    check_parameters,
    resolve_seed,
)
from boscage.jit.structs import Bools2D, Floats, Floats2D, Int32s, Ints
from boscage.parallel.progress import open_progress_bar
from boscage.parallel.thread_pool import resolve_thread_count
from boscage.training.cart.bootstrap import (
    BootstrapSampler,
    create_bootstrap_sampler,
    create_class_weight_sampler,
    create_copy_group_sampler,
    create_full_sampler,
)
from boscage.training.cart.forest_builder import ForestBuilder
from boscage.training.cart.params import TargetMatrix
from boscage.training.cart.tree_builder import BuildResult
from boscage.trees.model import TreeEnsemble
from boscage.utils.warnings import warn_caller

if TYPE_CHECKING:
    from boscage.estimators.dask.fit import ClusterFitRequest

# For n_estimators="auto":
_AUTO_MIN_TREES = 64
_AUTO_MAX_TREES = 2048
_AUTO_GROWTH_FACTOR = 1.4
# The excess error falls as 1 / n_trees, so the relative gain of the last doubling equals all that remains to gain.
_AUTO_MIN_RELATIVE_GAIN = 0.005

# These names are also keys in model files.
_OUT_OF_BAG_ATTRIBUTES = (
    "oob_score_",
    "oob_error_curve_",
    "oob_importances_",
    "oob_decision_function_",
    "oob_prediction_",
)

_ProgressCallback = Callable[[int, int, str], None]  # takes the completed count, the total count and a message


@dataclass(eq=False, repr=False)
class Forest(TreeSequenceMixin):
    """An ensemble of full-depth trees whose leaf values are averaged.

    n_estimators : int or "auto"
        The number of trees. "auto" adds trees until the out-of-bag error converges, up to 2,048.
    bootstrap : bool
        Whether each tree is grown on a separate sample of the rows, drawn with replacement.
    max_samples : int, float for a fraction of the rows, or None for the number of rows
        The number of rows that are drawn for each tree.
    colsample_bytree : float
        The fraction of the columns that a tree may use. `max_features` chooses among those.
    oob_score : bool, or function(y, predictions)
        Whether to set `oob_score_`, the out-of-bag predictions and `oob_error_curve_`.
    oob_importance : bool
        Whether to set `oob_importances_`, by permutation. It costs one prediction pass for each column.
    warm_start : bool
        Whether `fit` adds trees to the existing ones.
    verbose : bool
        Whether to show a progress bar.

    estimators_samples_ : list of arrays
        The row indices in each tree's bootstrap sample. A model file does not store them.
    oob_score_ : float
        The accuracy or R² of the out-of-bag predictions or, if `oob_score` is a function, its result. It requires
        `oob_score`.
    oob_error_curve_ : array
        The out-of-bag misclassification rate or mean squared error after each tree. It requires `oob_score`,
        `oob_importance` or `n_estimators="auto"`.
    oob_importances_ : array
        For each column, the mean increase in a tree's out-of-bag squared error (Brier score for classification) when
        the column is permuted. It requires `oob_importance`.
    seed_ : int
        The seed that the fit derived from `random_state`.
    """

    n_estimators: int | str = 100
    _: KW_ONLY
    bootstrap: bool = True
    max_samples: int | float | None = None
    colsample_bytree: float = 1.0
    oob_score: Any = False
    oob_importance: bool = False
    warm_start: bool = False
    verbose: bool | int = False

    seed_: int = field(init=False)
    oob_score_: Any = field(init=False)  # a float, or the result of the user's function
    oob_error_curve_: Floats = field(init=False)
    oob_importances_: Floats = field(init=False)
    _bootstrap_samplers: list[BootstrapSampler] = field(init=False)  # by tree; a model file does not store them
    _sampling_checksums: list[int] | None = field(init=False)  # of the targets and the sampler, if all trees share them

    _serialized_fields: ClassVar[dict[str, str]] = {
        "schema_": "schema_",
        "trees_": "trees_",
        "seed_": "seed_",
        "_sampling": "_sampling_checksums",
    }
    # About 2 / pi: the fraction of the variance of pure-noise category means that their best binary partition explains.
    _category_penalty: ClassVar = 0.64
    _constraints: ClassVar = TreeSequenceMixin._constraints | {
        "n_estimators": AUTO | IntegerRange(1),
        "bootstrap": BOOLEAN,
        "max_samples": NONE | IntegerRange(1, 2**31) | RealInterval("(0, 1000]"),
        "colsample_bytree": FRACTION,
        "oob_score": BOOLEAN | CALLABLE,
        "oob_importance": BOOLEAN,
        "warm_start": BOOLEAN,
        "verbose": BOOLEAN | IntegerRange(0),
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit the forest. With `groups`, the bootstrap draws entire groups, so out-of-bag scores are for new groups."""
        check_parameters(self, self._constraints | {"criterion": self._criterion_constraint})
        self._validate_bootstrap_options(groups)
        forest = copy.copy(self)  # so that a failed fit leaves `self` unchanged
        forest._clear_out_of_bag_results()
        forest._fit_in_place(X, y, sample_weight, groups)
        self.__dict__ = forest.__dict__
        return self

    def _fit_in_place(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        is_warm_start = self._is_warm_start()
        schema, table = self._read_training_table(X)
        if is_warm_start:
            self.trees_ = self._recode_fitted_trees(schema)
        targets, weights, attributes = self._read_targets(y, table.n_rows, sample_weight)
        params = self._resolve_cart_params(
            schema,
            targets,
            n_thresholds=getattr(self, "n_thresholds", 0),
            column_fraction=self.colsample_bytree,
            uses_hard_voting=getattr(self, "voting", "soft") == "hard",
        )
        seed = self.seed_ if is_warm_start else resolve_seed(self.random_state)
        thread_count = resolve_thread_count(self.n_jobs)
        user_weights = validate_sample_weight(sample_weight, table.n_rows)
        sampler, draw_weights = self._create_sampler(seed, table, targets, weights, user_weights, groups)
        checksums = [targets.compute_checksum(), sampler.compute_checksum()]
        has_same_sampling = not is_warm_start or checksums == self._sampling_checksums

        scorer = None
        if self.n_estimators == "auto" or self.oob_score or self.oob_importance:
            if not has_same_sampling:
                raise ValueError(
                    "With warm_start=True, out-of-bag results (oob_score, oob_importance, n_estimators='auto') need "
                    "the same rows and sampling as before."
                )
            # Class weights affect the trees, but not the definition of a score.
            scorer = OutOfBagScorer(table, targets, user_weights, sampler, self.n_jobs)

        binning_weights = compute_binning_weights(list(targets.classes), weights)
        binned_matrix = self._build_binned_matrix([table], get_category_counts(schema), binning_weights, thread_count)
        builder = ForestBuilder(binned_matrix, targets, params)
        calibration_rows = self._select_calibration_rows(targets, weights)
        results: list[BuildResult] = []

        def build_trees(tree_indices: range, update_progress: _ProgressCallback) -> TreeEnsemble:
            first_result = len(results)
            completed_count = tree_indices.start
            for result in builder.build_trees(sampler, tree_indices, draw_weights, thread_count, calibration_rows):
                results.append(result)
                completed_count += len(result.trees.split_counts)
                update_progress(completed_count, tree_indices.stop, "")
            return builder.build_ensemble([result.trees for result in results[first_result:]])

        trees = self._grow_forest(build_trees, scorer)
        earlier_tree_count = self.trees_.n_trees if is_warm_start else 0
        samplers_of_same_rows = [sampler] * earlier_tree_count if has_same_sampling else []
        self._calibrate_new_trees(trees, table, targets, weights, calibration_rows, results, samplers_of_same_rows)
        earlier_samplers = self._bootstrap_samplers if is_warm_start else []
        new_tree_count = trees.n_trees - earlier_tree_count
        self._bootstrap_samplers = earlier_samplers + [sampler] * new_tree_count
        self._sampling_checksums = checksums if has_same_sampling else None
        self.__dict__.update(attributes, schema_=schema, trees_=trees, seed_=seed)
        if scorer:
            self._set_out_of_bag_results(scorer, targets)

    def _create_sampler(
        self,
        seed: int,
        table: Table,
        targets: TargetMatrix,
        weights: Floats | None,
        user_weights: Floats | None,
        groups: Any,
    ) -> tuple[BootstrapSampler, Floats | None]:
        """Return the sampler of the trees' rows, and the weights that multiply its draw counts."""
        if not self.bootstrap:
            if weights is not None and getattr(self, "class_weight", None) is not None:
                return create_class_weight_sampler(seed, weights, user_weights)
            return create_full_sampler(seed, table.n_rows), weights
        classes = self._get_sampling_classes(targets, groups)
        if groups is None and classes is None:
            first_target = (targets.classes if len(targets.classes) else targets.values)[0]
            copy_groups = find_copy_groups(table, first_target, weights)
            if copy_groups is not None:
                return create_copy_group_sampler(seed, weights, self.max_samples, copy_groups)
        group_codes = None if groups is None else encode_groups(groups, table.n_rows)
        return create_bootstrap_sampler(seed, table.n_rows, weights, self.max_samples, group_codes, classes)

    def _grow_forest(
        self, build_trees: Callable[[range, _ProgressCallback], TreeEnsemble], scorer: OutOfBagScorer | None
    ) -> TreeEnsemble:
        """Return the earlier trees of a warm start, followed by as many new ones as `n_estimators` requires."""
        ensembles = [self.trees_] if self._is_warm_start() else []
        n_trees = sum(ensemble.n_trees for ensemble in ensembles)
        if not isinstance(self.n_estimators, str):
            if self.n_estimators < n_trees:
                raise ValueError(
                    f"With warm_start=True, n_estimators must be at least {n_trees}, the number of fitted trees; "
                    f"got {self.n_estimators}."
                )
            if self.n_estimators == n_trees:
                warn_caller("Warm-start fitting without increasing n_estimators fits no new tree.")
        if scorer and ensembles:
            scorer.add_trees(ensembles[0])
        with open_progress_bar("Growing", bool(self.verbose)) as update_progress:
            while True:
                next_count = _compute_next_tree_count(self.n_estimators, scorer.squared_errors if scorer else [])
                if next_count <= n_trees:
                    break
                ensembles.append(build_trees(range(n_trees, next_count), update_progress))
                n_trees = next_count
                if scorer:
                    scorer.add_trees(ensembles[-1])
        return TreeEnsemble.concatenate_ensembles(ensembles) if len(ensembles) > 1 else ensembles[0]

    def _validate_bootstrap_options(self, groups: Any) -> None:
        """Raise `ValueError` if `bootstrap` is False but an option that depends on it is used."""
        options = {
            "n_estimators='auto'": self.n_estimators == "auto",
            "groups": groups is not None,
            "max_samples": self.max_samples is not None,
            "oob_score": self.oob_score,
            "oob_importance": self.oob_importance,
            "balanced_sampling": getattr(self, "balanced_sampling", False),
        }
        for name, is_used in options.items():
            if is_used and not self.bootstrap:
                raise ValueError(f"{name} needs bootstrap=True; got bootstrap={self.bootstrap}.")

    def _set_out_of_bag_results(self, scorer: OutOfBagScorer, targets: TargetMatrix) -> None:
        self.oob_error_curve_ = np.array(scorer.errors)
        if self.oob_importance:
            self.oob_importances_ = scorer.compute_permutation_importances(self.trees_, self.seed_)
        if self.oob_score:
            predictions = scorer.compute_predictions()
            self.oob_score_ = self._score_out_of_bag(predictions, targets, scorer.weights)
            if callable(self.oob_score):
                is_scored = ~np.isnan(predictions[:, 0]) & (scorer.weights > 0)
                y_true = self._decode_targets(targets)[is_scored]
                self.oob_score_ = self.oob_score(y_true, self._decode_leaf_means(predictions[is_scored]))

    def _clear_out_of_bag_results(self) -> None:
        for name in _OUT_OF_BAG_ATTRIBUTES:
            self.__dict__.pop(name, None)

    @property
    def estimators_samples_(self) -> list[NDArray[np.intp]]:
        if self.n_estimators_ != len(self._bootstrap_samplers):
            raise AttributeError("estimators_samples_ is unavailable, because a model file does not store it.")
        return [
            np.repeat(np.arange(sampler.n_rows), sampler.compute_row_counts(tree_index).astype(int))
            for tree_index, sampler in enumerate(self._bootstrap_samplers)
        ]

    def cut(self, n_estimators: int) -> Self:
        """Return a smaller, faster forest of the first `n_estimators` trees.

        Of the out-of-bag results, it keeps only `oob_error_curve_`.
        """
        n_trees = self.n_estimators_
        if not IntegerRange(1, n_trees).is_satisfied_by(n_estimators):
            raise ValueError(f"n_estimators must be an integer from 1 to {n_trees}; got {n_estimators!r}.")
        forest = copy.copy(self)
        forest.n_estimators = n_estimators
        forest.trees_ = copy.deepcopy(self.trees_.slice_trees(0, n_estimators))
        has_all_samplers = len(self._bootstrap_samplers) == n_trees
        forest._bootstrap_samplers = self._bootstrap_samplers[:n_estimators] if has_all_samplers else []
        forest._clear_out_of_bag_results()
        if hasattr(self, "oob_error_curve_"):
            forest.oob_error_curve_ = self.oob_error_curve_[:n_estimators]
        return forest

    def _run_cluster_fit(self, request: "ClusterFitRequest") -> Any:
        from boscage.estimators.dask.fit import fit_task_parallel  # imports Dask
        from boscage.estimators.dask.subsampled_fit import fit_forest_on_samples

        return fit_task_parallel(self, request, fit_on_samples=fit_forest_on_samples)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(),
            member_count=self.n_estimators_,
            has_out_of_bag_score="oob_score_" in vars(self),
            has_out_of_bag_curve="oob_error_curve_" in vars(self),
        )

    def _merge_forests(
        self, others: Sequence[Self], calibration_data: dict[str, Any], out_of_bag_mask: Bools2D
    ) -> None:
        """Append the trees of `others`, which were fitted on other rows with the same columns and classes.

        `calibration_data` holds the arguments of `fit` for a few rows. `out_of_bag_mask` has shape (those rows, trees),
        and marks the trees that were not trained on each row.
        """
        self.trees_ = TreeEnsemble.concatenate_ensembles([forest.trees_ for forest in (self, *others)])
        self._sampling_checksums = None

    def _to_state(self) -> dict[str, Any]:
        results = {name: vars(self)[name] for name in _OUT_OF_BAG_ATTRIBUTES if name in vars(self)}
        return super()._to_state() | {"out_of_bag": results}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        forest = super()._from_state(state)
        results = state["out_of_bag"]
        forest.__dict__.update({name: results[name] for name in _OUT_OF_BAG_ATTRIBUTES if name in results})
        forest._bootstrap_samplers = []
        curve = getattr(forest, "oob_error_curve_", np.zeros(1))
        if curve.ndim != 1 or not len(curve):
            raise ValueError(f"oob_error_curve_ must be a non-empty 1-D array; got shape {curve.shape}.")
        return forest

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        if not IntegerRange(0, 2**63 - 1).is_satisfied_by(self.seed_):
            raise ValueError(f"seed_ must be an integer from 0 to 2**63 - 1; got {self.seed_!r}.")

    # The methods that differ between classifiers and regressors:

    def _get_sampling_classes(self, targets: TargetMatrix, groups: Any) -> Int32s | None:
        """Return each row's class if the bootstrap draws equally many rows from every class, otherwise None."""
        return None

    def _select_calibration_rows(self, targets: TargetMatrix, weights: Floats | None) -> Ints:
        """Return the rows on which to calibrate the quantiles."""
        return np.empty(0, np.int64)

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
        """Calibrate the quantiles of `trees`. At this point `trees_` holds only the earlier trees of a warm start.

        `earlier_samplers` has an entry for each of those, or is empty if they were grown on other rows.
        """

    def _decode_targets(self, targets: TargetMatrix) -> NDArray[Any]:
        """Return y in the format of the output of `predict`."""
        raise NotImplementedError

    def _score_out_of_bag(self, predictions: Floats2D, targets: TargetMatrix, weights: Floats) -> float:
        """Store the out-of-bag `predictions` in their public attribute, and return their default score."""
        raise NotImplementedError


def _compute_next_tree_count(n_estimators: int | str, errors: list[float]) -> int:
    """Return the next size of the forest. For "auto", `errors` holds the out-of-bag error after each tree so far."""
    if not isinstance(n_estimators, str):
        return n_estimators
    n_trees = len(errors)
    if n_trees < _AUTO_MIN_TREES:
        return _AUTO_MIN_TREES
    is_improving = errors[n_trees // 2 - 1] > (1 + _AUTO_MIN_RELATIVE_GAIN) * errors[-1]
    if not is_improving:
        return n_trees
    return min(2 * math.ceil(_AUTO_GROWTH_FACTOR / 2 * n_trees), _AUTO_MAX_TREES)  # rounded up to an even number
