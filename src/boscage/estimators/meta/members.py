"""Clone, configure and fit the members of meta-estimators.

A *base estimator* is the unfitted estimator that the user passes, and a *member* is a fitted clone of it. A member is
*native* if it is one of Boscage's tree models, which read encoded tables. Any other member is *foreign* and receives
`X` in the user's format. The members of a classifier are trained on class indices into the ensemble's `classes_`.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from boscage.data.indexing import align_columns, count_rows, get_container_type, infer_passthrough_schema
from boscage.data.schema import EncodedTable, Schema
from boscage.data.values import normalize_text
from boscage.estimators.base import TableEstimator
from boscage.estimators.validation import Constraint
from boscage.formats.category_pruning import ALL_CODES, UsedCodes, iterate_categorical_columns
from boscage.formats.serialization import is_serializable, register_serializable
from boscage.jit.structs import Floats, Ints

ESTIMATOR_CONSTRAINT = Constraint(
    "an estimator with fit and predict",
    lambda value: (
        not isinstance(value, type) and all(hasattr(value, name) for name in ("fit", "predict", "get_params"))
    ),
)


@register_serializable("BaggingOneClassMember")
class ConstantClassifier:
    """Predicts one class index. It replaces a member that cannot be fitted on a sample with a single class."""

    def __init__(self, class_index: int) -> None:
        self.classes_ = np.array([class_index], np.intp)

    def predict(self, X: Any, **params: Any) -> NDArray[np.intp]:
        return self.classes_.repeat(count_rows(X))

    def _to_state(self) -> int:
        return int(self.classes_[0])

    @classmethod
    def _from_state(cls, class_index: int) -> Self:
        return cls(int(class_index))


class MetaEstimator(MetaEstimatorMixin, TableEstimator):
    """Base class of estimators that match the columns of `X` by name and pass it on to members.

    With foreign members, only the column names in `schema_` are enforced, and the members validate the values.
    Serialized fields may contain members.
    """

    _input_container_type: str  # `get_container_type` of the X that the members received in `fit`
    _serialized_fields: ClassVar[dict[str, str]] = {"schema_": "schema_", "_input_kind": "_input_container_type"}

    def _get_base_estimators(self) -> list[Any]:
        """Return the base estimators that receive the columns of `X`."""
        raise NotImplementedError

    def _infer_input_schema(self, X: Any) -> tuple[Schema, Any]:
        """Return the schema, and `X` in a form that `select_subset` and the members accept.

        `X` is encoded once if all members are native and can share the encoding. Pass both results to
        `_store_input_schema` after the fit has succeeded.
        """
        estimators = self._get_base_estimators()
        if not all(map(is_native, estimators)):
            return infer_passthrough_schema(X)
        categorical_features = [getattr(estimator, "categorical_features", None) for estimator in estimators]
        if len(estimators) > 1 and any(features is not None for features in categorical_features):
            return infer_passthrough_schema(X)
        schema, table = Schema.infer_and_encode(X, categorical_features[0])
        return schema, EncodedTable(schema, table)

    def _store_input_schema(self, schema: Schema, X: Any) -> None:
        self.schema_ = schema
        self._input_container_type = get_container_type(X)

    def _align_input(self, X: Any) -> Any:
        """Return `X` with the column order and container type that the members received in `fit`."""
        return align_columns(X, self._require_fitted_schema(), self._input_container_type, type(self).__name__)

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        """Yield what it takes to pass X to foreign members as at fit. Boscage members report their own codes.

        The file readers normalize any text that is not a category, so unnormalized categories must remain.
        """
        if self._is_warm_start():
            yield from super()._find_used_codes(schema)
        if all(map(is_serializable, self._get_base_estimators())):
            return
        for _, column in iterate_categorical_columns(schema):
            is_unnormalized = [text != normalize_text(text) for text in map(str, column.categories)]
            yield column, ALL_CODES if column.is_pandas_categorical else np.flatnonzero(is_unnormalized)

    def _can_predict_empty_input(self) -> bool:
        return False  # members from other libraries reject 0 rows

    def __sklearn_tags__(self) -> Any:
        """Return tags with the input requirements of any member and the input capabilities common to all members."""
        tags = super().__sklearn_tags__()
        member_tags = [
            get_tags(estimator).input_tags
            for estimator in self._get_base_estimators()
            if hasattr(estimator, "__sklearn_tags__")
        ]
        requirements = {
            name: any(getattr(input_tags, name) for input_tags in member_tags) for name in ("positive_only", "pairwise")
        }
        capabilities = {
            name: bool(member_tags) and all(getattr(input_tags, name) for input_tags in member_tags)
            for name in ("allow_nan", "sparse", "string", "categorical")
        }
        tags.input_tags = replace(tags.input_tags, **requirements, **capabilities)
        return tags


def is_native(estimator: Any) -> bool:
    """Return whether `estimator` is a Boscage tree model. A subclass is not native, because its `fit` may read `X`."""
    return (
        is_serializable(estimator)
        and isinstance(estimator, TableEstimator)
        and not isinstance(estimator, MetaEstimator)
    )


def validate_loaded_member(member: Any, n_columns: int, n_classes: int) -> None:
    """Raise `ValueError` unless a member loaded from a file has `n_columns` columns and valid class indices.

    `n_classes` is 0 for regression. The estimators of other libraries are validated only when they predict.
    """
    if not hasattr(member, "predict"):
        raise ValueError(f"a member of type {type(member).__name__} has no predict method")
    if not isinstance(member, TableEstimator | ConstantClassifier):
        return
    n_features = getattr(member, "n_features_in_", n_columns)
    if n_features != n_columns:
        raise ValueError(f"a member has n_features_in_={n_features}, but receives {n_columns} columns")
    codes = np.asarray(getattr(member, "classes_", np.arange(0)))
    are_class_indices = codes.dtype.kind == "i" and codes.ndim == 1 and ((codes >= 0) & (codes < n_classes)).all()
    if not are_class_indices or bool(len(codes)) != bool(n_classes):
        raise ValueError(f"a member's classes_ are not indices into the ensemble's {n_classes} classes")


def get_estimator_tags(estimator: Any) -> Tags:
    """Return the scikit-learn tags of `estimator`, or the default tags if it is duck-typed and defines none."""
    return get_tags(estimator if hasattr(estimator, "__sklearn_tags__") else BaseEstimator())


def clone_with_seed(base_estimator: Any, seed: int, keep_existing_seeds: bool = False) -> Any:
    """Return a clone in which every `random_state`, at any depth, has a separate value derived from `seed`.

    With `keep_existing_seeds`, only those that are None are set.
    """
    random_states = find_parameters(base_estimator, "random_state")
    derived_seeds = (np.random.SeedSequence(seed).generate_state(len(random_states)) >> 1).tolist()  # 31 bits each
    overrides = {
        key: derived_seed
        for (key, random_state), derived_seed in zip(random_states.items(), derived_seeds, strict=True)
        if random_state is None or not keep_existing_seeds
    }
    return clone(base_estimator).set_params(**overrides) if overrides else clone(base_estimator)


def clone_with_encoded_class_weight(base_estimator: Any, classes: NDArray[Any]) -> Any:
    """Return a clone in which each `class_weight` keyed by labels is keyed by class indices, as the members expect."""
    label_to_code = {label: code for code, label in enumerate(classes.tolist())}
    overrides = {
        key: {label_to_code[label]: weight for label, weight in class_weight.items()}
        for key, class_weight in find_parameters(base_estimator, "class_weight").items()
        if isinstance(class_weight, Mapping) and class_weight.keys() <= label_to_code.keys()
    }
    return clone(base_estimator).set_params(**overrides) if overrides else clone(base_estimator)


def find_parameters(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters called `name` at any depth, outermost first, under the keys that `set_params` accepts."""
    matches = {key: value for key, value in estimator.get_params().items() if key.rpartition("__")[2] == name}
    return {key: matches[key] for key in sorted(matches, key=lambda key: (key.count("__"), key))}


def get_weight_keywords(estimator: Any) -> list[str]:
    """Return the keyword under which the `fit` of `estimator` accepts sample weights, as a list of length 0 or 1."""
    router = get_routing_for_object(estimator) if get_config()["enable_metadata_routing"] else None
    if isinstance(router, MetadataRouter):
        return list(router.consumes("fit", ["sample_weight"]))
    if not _is_pipeline(estimator):
        nested = [member for member in getattr(estimator, "named_estimators", {}).values() if member != "drop"]
        accepts_weights = has_fit_parameter(estimator, "sample_weight") and all(map(get_weight_keywords, nested))
        return ["sample_weight"] if accepts_weights else []
    # Weight only the last step: some transformers reject weights under settings that their signatures do not reveal.
    step_name, last_step = estimator.steps[-1]
    return [f"{step_name}__{keyword}" for keyword in get_weight_keywords(last_step)]


def get_group_keywords(estimator: Any) -> list[str]:
    """Return the keyword under which the `fit` of `estimator` accepts groups, or [] if it would not use them."""
    if is_routing_disabled(estimator, "groups"):
        return []
    if is_native(estimator):  # native estimators reject groups that would have no effect
        samples_groups = getattr(estimator, "bootstrap", False) and not getattr(estimator, "balanced_sampling", False)
        return ["groups"] if samples_groups or uses_group_splits(estimator) else []
    if has_fit_parameter(estimator, "groups") or uses_group_splits(estimator):
        return ["groups"]
    if get_config()["enable_metadata_routing"]:
        return list(get_routing_for_object(estimator).consumes("fit", ["groups"]))
    if not _is_pipeline(estimator):
        return []
    step_name, last_step = estimator.steps[-1]
    return [f"{step_name}__{keyword}" for keyword in get_group_keywords(last_step)]


def get_time_keywords(estimator: Any) -> list[str]:
    """Return the keyword under which the `fit` of `estimator` accepts times, or [] if it would not use them."""
    if _is_pipeline(estimator) and not get_config()["enable_metadata_routing"]:
        step_name, last_step = estimator.steps[-1]
        return [f"{step_name}__{keyword}" for keyword in get_time_keywords(last_step)]
    accepts_times = isinstance(estimator, TableEstimator) and has_fit_parameter(estimator, "times")
    makes_splits = uses_group_splits(estimator) if is_native(estimator) else not getattr(estimator, "prefit", False)
    return ["times"] if accepts_times and makes_splits and not is_routing_disabled(estimator, "times") else []


def uses_group_splits(estimator: Any) -> bool:
    """Return whether `estimator` uses groups to hold out rows, for its `cv` splitter or for early stopping."""
    splitter = getattr(estimator, "cv", None)
    if hasattr(splitter, "get_metadata_routing"):
        return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))
    early_stopping = getattr(estimator, "early_stopping", None)
    stops_automatically = early_stopping == "auto" and getattr(estimator, "n_estimators", None) == "auto"
    return (early_stopping is True or stops_automatically) and has_fit_parameter(estimator, "groups")


def is_routing_disabled(estimator: Any, argument_name: str) -> bool:
    """Return whether metadata routing is enabled and `set_fit_request` has set `argument_name` to False or an alias."""
    if not get_config()["enable_metadata_routing"]:
        return False
    requests = getattr(getattr(get_routing_for_object(estimator), "fit", None), "requests", {})
    return requests.get(argument_name) not in (None, True)


def index_fit_parameter(value: Any, rows: Ints, n_rows: int) -> Any:
    """Return `value[rows]` if the `fit` argument `value` has `n_rows` entries, and otherwise `value` unchanged."""
    is_sequence = isinstance(value, list) or len(getattr(value, "shape", ())) > 0
    return np.asarray(value)[rows] if is_sequence and len(value) == n_rows else value


def fit_member(member: Any, name: int | str, X: Any, y: Any, weights: Floats | None = None, **params: Any) -> Any:
    """Fit and return `member`, passing `weights` under the keyword that it accepts. Errors are labelled with `name`."""
    weight_keywords = [] if weights is None else get_weight_keywords(member)
    with annotate_member_errors(member, name, "fit"):
        if weights is not None and not weight_keywords:
            raise ValueError("its fit method takes no sample_weight. Choose an estimator that supports weights.")
        member.fit(X, y, **dict.fromkeys(weight_keywords, weights), **params)
    return member


@contextmanager
def annotate_member_errors(member: Any, name: int | str, action: str) -> Iterator[None]:
    """Add the member's `name` and the failed `action` to any exception raised in the block, preserving its type."""
    try:
        yield
    except Exception as error:
        prefix = f"Member {name!r} ({type(member).__name__}) failed to {action}"
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{prefix}: {error.args[0]}",)
        else:
            error.add_note(f"{prefix}.")
        raise


def _is_pipeline(estimator: Any) -> bool:
    """Test for a `Pipeline` without the slow import of its module, which is already loaded if an instance exists."""
    return isinstance(estimator, getattr(sys.modules.get("sklearn.pipeline"), "Pipeline", ()))
