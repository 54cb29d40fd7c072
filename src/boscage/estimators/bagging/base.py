"""Define the base class of the bagging classifier and regressor."""

import zlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import RegressorMixin
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from boscage.data.duplicates import find_copy_groups
from boscage.data.indexing import count_rows, encode_if_possible, iterate_row_chunks, select_subset
from boscage.data.schema import EncodedTable, Schema
from boscage.data.schema_merging import extend_training_schema
from boscage.estimators.bagging.fitting import BaggingData, BaggingMemberFitter, drop_identity_selection
from boscage.estimators.bagging.merged_trees import (
    build_bagged_additive_model,
    find_non_additive_reason,
    get_merged_trees,
)
from boscage.estimators.bagging.prediction import OutputFunction, evaluate_out_of_bag, predict_members
from boscage.estimators.bagging.sampling import BaggingColumnSampler, BaggingRowSampler
from boscage.estimators.base import check_condition
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.chunked_prediction import predict_in_chunks
from boscage.estimators.explain import AdditiveTreeModel
from boscage.estimators.forests.cart_base import BaseCart
from boscage.estimators.meta.base import HomogeneousEnsemble
from boscage.estimators.meta.members import (
    ESTIMATOR_CONSTRAINT,
    ConstantClassifier,
    annotate_member_errors,
    get_weight_keywords,
    is_native,
    validate_loaded_member,
)
from boscage.estimators.tree_base import TreeEstimator
from boscage.estimators.validation import BOOLEAN, FRACTION, NONE, IntegerRange, resolve_seed
from boscage.inference.predictor import OutputTransform
from boscage.jit.structs import Floats, Ints
from boscage.parallel.progress import open_progress_bar
from boscage.utils.warnings import warn_caller

PARAMETER_CONSTRAINTS = {
    "estimator": NONE | ESTIMATOR_CONSTRAINT,
    "n_estimators": IntegerRange(1),
    "max_samples": NONE | IntegerRange(1) | FRACTION,
    "max_features": IntegerRange(1) | FRACTION,
    "bootstrap": BOOLEAN,
    "bootstrap_features": BOOLEAN,
    "oob_score": BOOLEAN,
    "warm_start": BOOLEAN,
    "verbose": BOOLEAN | IntegerRange(0),
}

# One call of `fit`: the number of members that it added, their row sampler, and the CRC-32 of its targets.
_FitRecord = tuple[int, BaggingRowSampler, int]


@dataclass(eq=False, repr=False)
class Bagging(HomogeneousEnsemble):
    """Base class of ensembles whose members are fitted on random samples of the rows and columns.

    estimator : estimator, pipeline or None
        The base estimator from which each member is cloned. None means a fully grown Boscage decision tree.
    n_estimators : int
        The number of members.
    max_samples, max_features : int or float
        The number or the fraction of the rows (or groups) and of the columns that are drawn for each member.
    bootstrap, bootstrap_features : bool
        Whether rows and columns, respectively, are drawn with replacement.
    oob_score : bool
        Whether to compute `oob_score_` and the out-of-bag predictions.
    warm_start : bool
        Whether `fit` adds members to the existing ones.
    n_jobs : int or None
        The number of cores to use; None means all that are available to this process. It never changes the result.
    random_state : int, generator or None
        Seeds the samples and the members.
    verbose : bool
        Whether to show a progress bar.

    estimators_ : list of estimators
        The fitted members.
    estimators_features_ : list of arrays
        The column indices of each member.
    estimators_samples_ : list of arrays
        The row indices of each member, repeated as often as they were drawn. They are redrawn on each access.
    oob_score_ : float
        The accuracy or R² of the out-of-bag predictions. It requires `oob_score`.
    seed_ : int
        The seed that the fit derived from `random_state`.
    """

    estimator: Any = None
    n_estimators: int = 10
    _: KW_ONLY
    max_samples: float | None = None
    max_features: float = 1.0
    bootstrap: bool = True
    bootstrap_features: bool = False
    oob_score: bool = False
    warm_start: bool = False
    n_jobs: int | None = None
    random_state: Any = None
    verbose: bool | int = 0

    estimators_: list[Any] = field(init=False)
    estimators_features_: list[Ints] = field(init=False)
    seed_: int = field(init=False)
    _fit_history: list[_FitRecord] = field(init=False)
    _out_of_bag: dict[str, Floats | float] = field(init=False)  # the result of `evaluate_out_of_bag`, or empty

    _serialized_fields: ClassVar[dict[str, str]] = {
        **HomogeneousEnsemble._serialized_fields,
        "estimators_": "estimators_",
        "estimators_features_": "estimators_features_",
        "seed_": "seed_",
        "_fits": "_fit_history",
        "_out_of_bag": "_out_of_bag",
    }

    @property
    def estimators_samples_(self) -> list[Ints]:
        self._require_fitted_schema()
        samplers = _list_member_samplers(self._fit_history)
        return [sampler.draw_rows(self.seed_, member_index) for member_index, sampler in enumerate(samplers)]

    @property
    def oob_score_(self) -> float:
        return self._get_out_of_bag_result("score")

    def get_metadata_routing(self) -> Any:
        method_mapping = MethodMapping().add(caller="fit", callee="fit")
        for caller, callee in self._get_member_methods().items():
            method_mapping.add(caller=caller, callee=callee)
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self._get_base_estimator(), method_mapping=method_mapping)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(
            super()._get_capabilities(),
            member_count=len(self.estimators_),
            has_shap_values=find_non_additive_reason(self) is None,
            has_out_of_bag_score=bool(self._out_of_bag),
        )

    def _get_member_methods(self) -> dict[str, str]:
        """Return a mapping from each prediction method of the ensemble to the member method that it calls."""
        return {"predict": "predict"}

    def _route_params(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that the members receive when the ensemble's `method` is given `params`."""
        if not params or not get_config()["enable_metadata_routing"]:
            return params
        member_method = self._get_member_methods().get(method, method)
        return dict(process_routing(self, method, **params).estimator[member_method])

    def _prepare_training_input(self, X: Any) -> tuple[Schema, Any]:
        """Return the schema, which a warm start extends, and `X` in the form that the members accept."""
        if not self._is_warm_start():
            return self._infer_input_schema(X)
        member_input = self._align_input(X)
        if not isinstance(member_input, EncodedTable):
            return self.schema_, member_input
        schema, table = extend_training_schema(self.schema_, X, member_input.table)
        return schema, EncodedTable(schema, table)

    def _fit_ensemble(
        self, base_estimator: Any, schema: Schema, data: BaggingData, compute_output: OutputFunction
    ) -> None:
        """Fit members until there are `n_estimators`. The fitted attributes change only if every step succeeds."""
        seed = resolve_seed(self.random_state)
        members: list[Any] = []
        member_columns: list[Ints] = []
        fit_history: list[_FitRecord] = []
        if self._is_warm_start():
            self._validate_warm_start(data)
            seed = self.seed_
            members = list(self.estimators_)
            member_columns = list(self.estimators_features_)
            fit_history = list(self._fit_history)
            if schema is not self.schema_:
                members = [_recode_member(*pair, schema) for pair in zip(members, member_columns, strict=True)]

        fitter = self._create_member_fitter(base_estimator, data, len(schema.columns), seed)
        new_indices = range(len(members), self.n_estimators)
        target_checksum = zlib.crc32(data.targets.tobytes())
        fit_history.append((len(new_indices), fitter.row_sampler, target_checksum))
        if self.oob_score:
            check_condition(
                self.bootstrap or fitter.row_sampler.n_draws < fitter.row_sampler.n_units,
                "oob_score=True requires rows that are left out. Set bootstrap=True, or reduce max_samples.",
            )
            check_condition(
                all(checksum == target_checksum for _, _, checksum in fit_history),
                "oob_score=True after a warm start requires the same rows as before, in the same order. "
                "Set oob_score=False.",
            )

        with open_progress_bar("Bagging", bool(self.verbose)) as update_progress:
            for member, columns in fitter.fit_members(new_indices, self.n_jobs):
                members.append(member)
                member_columns.append(columns)
                update_progress(len(members), self.n_estimators, "")
        out_of_bag = {}
        if self.oob_score:
            sampled_members = list(zip(members, member_columns, _list_member_samplers(fit_history), strict=False))
            out_of_bag = evaluate_out_of_bag(fitter, sampled_members, compute_output, self.n_jobs)

        self._store_input_schema(schema, data.X)
        self.estimators_ = members
        self.estimators_features_ = member_columns
        self._fit_history = fit_history
        self._out_of_bag = out_of_bag
        self.seed_ = seed

    def _validate_warm_start(self, data: BaggingData) -> None:
        """Raise `ValueError` if the existing members cannot be extended, and warn if no member would be added."""
        n_members = len(self.estimators_)
        if self.n_estimators < n_members:
            raise ValueError(f"A warm start requires n_estimators of at least {n_members}; got {self.n_estimators}.")
        if isinstance(self, RegressorMixin):
            n_targets = data.targets[0].size
            n_fitted_targets = getattr(self.estimators_[0], "n_outputs_", n_targets)
            if n_targets != n_fitted_targets:
                raise ValueError(
                    f"A warm start requires as many targets in y as before ({n_fitted_targets}); got {n_targets}. "
                    "Set warm_start=False."
                )
        if self.n_estimators == n_members:
            warn_caller("Warm-start fitting without increasing n_estimators fits no new member.")

    def _create_member_fitter(
        self, base_estimator: Any, data: BaggingData, n_columns: int, seed: int
    ) -> BaggingMemberFitter:
        n_rows = len(data.targets)
        tags = get_tags(self)
        sample_by_weight = not get_weight_keywords(base_estimator)
        groups = data.groups
        can_draw_copies = self.bootstrap and not (sample_by_weight and data.weights is not None)
        if groups is None and can_draw_copies and not IntegerRange(1).is_satisfied_by(self.max_samples):
            encoded = encode_if_possible(data.X)
            first_target = data.targets.reshape(n_rows, -1)[:, 0]
            groups = find_copy_groups(encoded.table, first_target, data.weights) if encoded else None
        row_sampler, draw_weights = BaggingRowSampler.from_parameters(
            n_rows, self.max_samples, self.bootstrap, data.weights, groups, sample_by_weight
        )
        column_sampler = BaggingColumnSampler.from_parameters(n_columns, self.max_features, self.bootstrap_features)
        is_pairwise = tags.input_tags.pairwise
        if is_pairwise:
            if n_rows != n_columns:
                raise ValueError(f"A precomputed X must be a square matrix; got shape ({n_rows}, {n_columns}).")
            check_condition(
                column_sampler.uses_all_columns,
                "A precomputed X has no features to sample. Set max_features=1.0 and bootstrap_features=False.",
            )
        is_classifier = tags.estimator_type == "classifier"
        return BaggingMemberFitter(
            base_estimator, data, seed, row_sampler, draw_weights, column_sampler, is_classifier, is_pairwise
        )

    def _predict_mean(
        self, X: Any, compute_output: Callable[..., Floats], params: dict[str, Any], transform_output: OutputTransform
    ) -> NDArray[Any]:
        """Return `transform_output` of the members' mean output.

        With native members and no `params`, the result is the only allocation that grows with the number of rows.
        """
        n_columns = self.n_features_in_
        if params or self._input_container_type != "encoded":
            return transform_output(self._average_member_outputs(X, partial(compute_output, **params)))

        trees = get_merged_trees(self)
        if trees is not None:
            n_members = float(len(self.estimators_))
            outputs = 0 if trees.n_outputs == 1 and isinstance(self, RegressorMixin) else slice(None)
            base_score = -0.0  # the exact additive identity, which preserves the sign of a zero
            return predict_in_chunks(
                self, X, trees, base_score, lambda sums: transform_output(sums[:, outputs] / n_members), self.n_jobs
            )

        n_rows, chunks = iterate_row_chunks(X, n_columns)
        chunk_results = (transform_output(self._average_member_outputs(chunk, compute_output)) for chunk in chunks)
        first_result = next(chunk_results)
        result = np.empty((n_rows or len(first_result), *first_result.shape[1:]), first_result.dtype)
        start = 0
        for chunk_result in chain([first_result], chunk_results):
            result[start : start + len(chunk_result)] = chunk_result
            start += len(chunk_result)
        return result

    def _average_member_outputs(self, X: Any, compute_output: Callable[[Any, Any], Floats | None]) -> Floats:
        """Return the mean of `compute_output` over the members, excluding those for which it returns None."""
        X = self._align_input(X)

        def predict_member(member_index: int, core_count: int) -> Floats | None:
            member = self.estimators_[member_index]
            columns = drop_identity_selection(self.estimators_features_[member_index], self.n_features_in_)
            with annotate_member_errors(member, member_index, "predict"):
                return compute_output(member, select_subset(X, None, columns))

        total = np.zeros(())  # the first addition broadcasts this to a new array, and later ones are in place
        count = 0
        for output in predict_members(predict_member, self.estimators_, count_rows(X), self.n_jobs):
            if output is not None:
                total = np.add(total, output, out=total if count else None, dtype=np.float64)
                count += 1
        check_condition(count, "No member has scores, because every sample had a single class. Increase max_samples.")
        return total / count

    def _build_additive_model(self) -> AdditiveTreeModel:
        return build_bagged_additive_model(self)

    def _get_out_of_bag_result(self, key: str) -> Any:
        self._require_fitted_schema()
        if not self._out_of_bag:
            raise AttributeError("The model has no out-of-bag estimates. Fit it with oob_score=True.")
        return self._out_of_bag[key]

    def _to_state(self) -> dict[str, Any]:
        """Return the state, with None as the column list of a member that uses all columns, which may be a million."""
        state = super()._to_state()
        state["fitted"]["estimators_features_"] = [
            drop_identity_selection(columns, self.n_features_in_) for columns in self.estimators_features_
        ]
        return state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        fitted = state["fitted"]
        all_columns = np.arange(len(fitted["schema_"].columns))
        fitted["estimators_features_"] = [
            all_columns if columns is None else columns for columns in fitted["estimators_features_"]
        ]
        return super()._from_state(state)

    def _validate_loaded_state(self) -> None:
        members = self.estimators_
        recorded_count = sum(n_members for n_members, _, _ in self._fit_history)
        check_condition(
            0 < len(members) == len(self.estimators_features_) == recorded_count,
            "estimators_, estimators_features_ and the fit history must have the same positive number of members",
        )
        check_condition(IntegerRange(0, 2**63 - 1).is_satisfied_by(self.seed_), "seed_ is out of range [0, 2**63)")
        check_condition(
            len({member.n_outputs_ if isinstance(member, BaseCart) else 1 for member in filter(is_native, members)})
            <= 1,
            "the members differ in n_outputs_",
        )
        out_of_bag = self._out_of_bag
        check_condition(
            not out_of_bag or (np.ndim(out_of_bag["predictions"]) > 0 and np.ndim(out_of_bag["score"]) == 0),
            "the out-of-bag predictions must be an array, and their score a scalar",
        )
        for member, columns in zip(members, self.estimators_features_, strict=True):
            is_valid = columns.ndim == 1 and 0 <= columns.min() <= columns.max() < self.n_features_in_
            check_condition(is_valid, "a member's column is out of range in estimators_features_")
            validate_loaded_member(member, len(columns), self._get_class_count())


def _list_member_samplers(fit_history: list[_FitRecord]) -> list[BaggingRowSampler]:
    """Return the row sampler of each member."""
    return [sampler for n_members, sampler, _ in fit_history for _ in range(n_members)]


def _recode_member(member: Any, column_indices: Ints, schema: Schema) -> Any:
    """Return `member`, which reads `column_indices`, for the category codes of the extended `schema`."""
    if isinstance(member, ConstantClassifier):
        return member
    if not isinstance(member, TreeEstimator):
        raise ValueError(
            f"X has categories that the fitted {type(member).__name__} members lack, or that their file omitted. "
            "Set warm_start=False."
        )
    columns = tuple(
        replace(column, categories=schema.columns[index].categories)
        for column, index in zip(member.schema_.columns, column_indices.tolist(), strict=True)
    )
    return member._copy_with_schema(schema if columns == schema.columns else Schema(columns))
