"""Define the base class of voting and stacking, which validates, configures and calls named members.

Native members share one encoding of `X`, unless they set `categorical_features`. A *prefit* member is one that the user
has already fitted.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import TransformerMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from boscage.data.indexing import align_columns, count_rows, get_container_type, infer_passthrough_schema
from boscage.data.schema import EncodedTable, Schema
from boscage.data.targets import encode_groups, validate_numeric_target, validate_sample_weight
from boscage.data.time_order import TimeOrder
from boscage.estimators.base import check_condition
from boscage.estimators.capabilities import ModelCapabilities
from boscage.estimators.meta.base import NamedEstimatorsMixin
from boscage.estimators.meta.cross_fit import CrossFitSpec
from boscage.estimators.meta.executor import copy_with_n_jobs
from boscage.estimators.meta.folds import MemberDataset
from boscage.estimators.meta.members import (
    ESTIMATOR_CONSTRAINT,
    MetaEstimator,
    clone_with_encoded_class_weight,
    clone_with_seed,
    get_estimator_tags,
    is_native,
    is_routing_disabled,
)
from boscage.estimators.meta.outputs import compute_member_output
from boscage.estimators.stacking.prefit import wrap_with_class_indices
from boscage.estimators.tree_base import read_class_labels, require_two_classes
from boscage.estimators.validation import BOOLEAN, IntegerRange, check_parameters, resolve_seed
from boscage.jit.structs import Floats
from boscage.parallel.thread_limits import limit_threads


@dataclass(frozen=True)
class FitArguments:
    """The validated arguments of a voting or stacking ensemble's `fit`."""

    schema: Schema
    classes: NDArray[Any]  # empty for regression
    data: MemberDataset  # with X in the user's format
    encoded_table: EncodedTable | None  # the encoding of X that native members share, if any needs it
    member_params: dict[str, dict[str, Any]]  # additional keyword arguments of `fit`, by member name

    def with_split_constraints(self, times: Any, **options: bool) -> tuple["FitArguments", TimeOrder]:
        """Apply `MemberDataset.with_split_constraints` to `data`."""
        data, order = self.data.with_split_constraints(self.encoded_table or self.data.X, times, **options)
        return replace(self, data=data), order

    def create_cross_fit_spec(self, name: str, base_estimator: Any, **options: Any) -> CrossFitSpec:
        """Return the spec of one member, with the form of `X`, the weights and the parameters that it receives."""
        X = self.encoded_table if self.encoded_table and _can_share_encoding(base_estimator) else self.data.X
        weights = None if is_routing_disabled(base_estimator, "sample_weight") else self.data.weights
        data = replace(self.data, X=X, weights=weights, params=self.member_params[name])
        return CrossFitSpec(name, base_estimator, data, **options)


@dataclass(eq=False, repr=False)
class NamedEnsemble(TransformerMixin, NamedEstimatorsMixin):
    """Base class of ensembles of named, heterogeneous members.

    estimators : list of (name, estimator)
        Estimators or pipelines; "drop" excludes one. `set_params` accepts `name` and `name__parameter`.
    n_jobs : int or None
        The number of cores to use; None means all that are available to this process. It never changes the result.
    random_state : int, generator or None
        Seeds each member whose `random_state` is None, and a stack's folds. With None, the folds use a fixed seed.
    verbose : bool
        Whether to show a progress bar.

    estimators_ : list of estimators
        The fitted members, without the dropped ones.
    named_estimators_ : Bunch
        The fitted members by name. A dropped member has the value "drop".
    """

    estimators: Any
    n_jobs: int | None = field(default=None, kw_only=True)
    random_state: Any = field(default=None, kw_only=True)
    verbose: bool | int = field(default=0, kw_only=True)

    _members: dict[str, Any] = field(init=False)
    _classes: NDArray[Any] = field(init=False)  # empty for regression

    _serialized_fields: ClassVar[dict[str, str]] = {
        **MetaEstimator._serialized_fields,
        "_members": "_members",
        "_classes": "_classes",
    }
    _estimators_parameter_name = "estimators"
    __metadata_request__fit: ClassVar = {"sample_weight": True, "groups": True, "times": True}

    @property
    def named_estimators(self) -> Any:
        """The entries of the parameter `estimators` by name. It is available before `fit`."""
        return Bunch(**dict(self._get_named_estimators()))

    @property
    def estimators_(self) -> list[Any]:
        self._require_fitted_schema()
        return list(self._members.values())

    @property
    def named_estimators_(self) -> Any:
        self._require_fitted_schema()
        dropped = {name: "drop" for name, estimator in self._get_named_estimators() if _is_dropped(estimator)}
        return Bunch(**(dropped | self._members))

    def get_metadata_routing(self) -> Any:
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        for name, estimator in self._get_active_estimators().items():
            router.add(**{name: estimator}, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        return router

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), member_count=len(self._members), has_named_members=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _get_named_estimators(self) -> list[tuple[str, Any]]:
        items = self.estimators if isinstance(self.estimators, list | tuple) else []
        are_pairs = all(
            isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str) for item in items
        )
        return [(name, estimator) for name, estimator in items] if are_pairs else []

    def _get_active_estimators(self) -> dict[str, Any]:
        """Return the base estimators that are not "drop", by name."""
        return {name: estimator for name, estimator in self._get_named_estimators() if not _is_dropped(estimator)}

    def _get_base_estimators(self) -> list[Any]:
        return list(filter(ESTIMATOR_CONSTRAINT.is_satisfied_by, self._get_active_estimators().values()))

    def _is_prefit(self, estimator: Any) -> bool:
        return isinstance(estimator, FrozenEstimator)

    def _validate_estimators(self, allow_regressors: bool = False) -> None:
        """Validate `estimators` and `verbose`. With `allow_regressors`, a classifier may have regressors as members."""
        check_parameters(self, {"verbose": BOOLEAN | IntegerRange(0)})
        if not self._get_named_estimators():
            raise ValueError(f"{type(self).__name__}'s estimators must be a non-empty list of (name, estimator) pairs.")
        active_estimators = self._get_active_estimators()
        check_condition(active_estimators, "All estimators are dropped. At least one is required.")
        self._validate_estimator_names()
        for name, estimator in active_estimators.items():
            if not ESTIMATOR_CONSTRAINT.is_satisfied_by(estimator):
                raise ValueError(f"Member {name!r} must be {ESTIMATOR_CONSTRAINT.description}; got {estimator!r}.")
            if not (allow_regressors and is_classifier(self)):
                self._validate_estimator_type(estimator, f"Member {name!r}")

    def _validate_estimator_type(self, estimator: Any, display_name: str) -> None:
        """Raise `ValueError` if `estimator` is tagged as a regressor in a classifier, or vice versa."""
        expected, opposite = ("classifier", "regressor") if is_classifier(self) else ("regressor", "classifier")
        if get_estimator_tags(estimator).estimator_type == opposite:
            raise ValueError(f"{display_name} should be a {expected}, but is a {opposite}.")

    def _validate_fit_arguments(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, params: dict[str, Any]
    ) -> FitArguments:
        """Validate the arguments of `fit`, and encode `X` once if a member that has to be fitted can use that."""
        estimators = self._get_base_estimators()
        encoded_table = None
        if any(_can_share_encoding(estimator) and not self._is_prefit(estimator) for estimator in estimators):
            schema, table = Schema.infer_and_encode(X)
            encoded_table = EncodedTable(schema, table)
            X = align_columns(X, schema, get_container_type(X), "")
            if _has_pandas_categoricals(X) and not all(map(is_native, estimators)):
                # Only a passthrough schema marks the columns that prediction must convert to pandas categoricals for
                # foreign members. It compares equal to the encoding's schema, so native members still share that.
                schema, X = infer_passthrough_schema(X)
        else:
            schema, X = infer_passthrough_schema(X)
        n_rows = count_rows(X)
        targets: NDArray[Any]
        if is_classifier(self):
            classes, targets = read_class_labels(y, n_rows)
            require_two_classes(classes)
        else:
            classes = np.empty(0)
            targets = validate_numeric_target(y, n_rows)
        group_codes = None if groups is None else encode_groups(groups, n_rows)
        data = MemberDataset(X, targets, len(classes), validate_sample_weight(sample_weight, n_rows), group_codes)
        return FitArguments(schema, classes, data, encoded_table, self._route_fit_params(params))

    def _route_fit_params(self, params: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the keyword arguments of each member's `fit`, by member name.

        Without metadata routing, `name__argument` goes to the member `name`, and any other key goes to all members.
        """
        names = list(self._get_active_estimators())
        if params and get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params)
            return {name: dict(routed[name].fit) for name in names}
        shared = {key: value for key, value in params.items() if key.partition("__")[0] not in self.named_estimators}
        member_params = {}
        for name in names:
            prefix = f"{name}__"
            specific = {key.removeprefix(prefix): value for key, value in params.items() if key.startswith(prefix)}
            member_params[name] = shared | specific
        return member_params

    def _clone_estimators(self, estimators: Mapping[str, Any], classes: NDArray[Any]) -> dict[str, Any]:
        """Return clones with encoded class weights, and with seeds that depend on their names but not on each other."""
        clones = {name: clone_with_encoded_class_weight(estimator, classes) for name, estimator in estimators.items()}
        if self.random_state is None:
            return clones
        seed = resolve_seed(self.random_state)
        return {
            name: clone_with_seed(estimator, seed ^ zlib.crc32(name.encode()), keep_existing_seeds=True)
            for name, estimator in clones.items()
        }

    def _store_members(self, arguments: FitArguments, members: dict[str, Any]) -> None:
        self._store_input_schema(arguments.schema, arguments.data.X)
        self._members = members
        self._classes = arguments.classes

    def _iterate_member_outputs(self, X: Any, methods: Mapping[str, str | None]) -> Iterator[Floats]:
        """Yield the output of each member named in `methods`. Members run sequentially, each with all the cores."""
        schema = self._require_fitted_schema()
        inputs: dict[bool, Any] = {}  # keyed by whether X is encoded; each form is computed on first use
        for name, method in methods.items():
            member = copy_with_n_jobs(self._members[name], self.n_jobs)
            is_encoded = is_native(member) and member.schema_ == schema
            if is_encoded not in inputs:
                inputs[is_encoded] = EncodedTable(schema, self._encode_input(X)) if is_encoded else self._align_input(X)
            yield self._predict_member(member, name, inputs[is_encoded], self._classes, method)

    def _predict_member(self, member: Any, name: str, X: Any, classes: NDArray[Any], method: str | None) -> Floats:
        """Return `compute_member_output` for one member, limiting the threads of a foreign one to `n_jobs`."""
        if self._is_prefit(member):
            member = wrap_with_class_indices(member, name, classes)
        with nullcontext() if self.n_jobs is None or is_native(member) else limit_threads(self.n_jobs):
            return compute_member_output(member, name, X, len(classes), method)

    def _validate_input_features(self, input_features: Iterable[str] | None) -> Sequence[str]:
        """Return the input column names for `get_feature_names_out`. scikit-learn's checks match the messages."""
        names = self._require_fitted_schema().names
        n_columns = self.n_features_in_
        if input_features is None:
            return names or [f"x{column}" for column in range(n_columns)]
        input_names = tuple(input_features)
        check_condition(names in (None, input_names), "input_features is not equal to feature_names_in_.")
        if len(input_names) != n_columns:
            raise ValueError(
                f"input_features should have length equal to number of features ({n_columns}); got {len(input_names)}."
            )
        return input_names

    def _validate_loaded_state(self) -> None:
        members = self.estimators_
        check_condition(
            members and all(hasattr(member, "predict") for member in members),
            "estimators_ must be non-empty, and each member must have a predict method",
        )
        check_condition(
            all(hasattr(member, "schema_") for member in filter(is_native, members)), "a member is not fitted"
        )
        check_condition(
            self._input_container_type != "encoded", "the input type of a vote or a stack must not be 'encoded'"
        )
        check_condition(
            self._classes.ndim == 1 and is_classifier(self) == (len(self._classes) > 0),
            "the classes must be one-dimensional, and empty exactly if the model is a regressor",
        )


def _can_share_encoding(estimator: Any) -> bool:
    return is_native(estimator) and getattr(estimator, "categorical_features", None) is None


def _has_pandas_categoricals(X: Any) -> bool:
    return is_pandas_dataframe(X) and any(dtype.name == "category" for dtype in X.dtypes)


def _is_dropped(estimator: Any) -> bool:
    return isinstance(estimator, str) and estimator == "drop"
