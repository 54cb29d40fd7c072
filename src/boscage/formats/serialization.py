"""Encode a model's state as JSON and arrays, and decode it.

None, booleans, integers, finite floats, strings and lists map directly to JSON. Any other value becomes a JSON object
with a single key, its tag: `{"tuple": [1, 2]}`. An array is replaced by its index in the archive, and a schema that
several members share is written once.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from boscage.data.schema import Schema
from boscage.formats.archive import FIXED_SIZE_DTYPE_KINDS
from boscage.formats.foreign import is_foreign, serialize_foreign
from boscage.formats.type_checks import validate_attribute_types
from boscage.trees.model import ARRAY_DTYPES, SPLIT_DTYPE, TreeEnsemble
from boscage.trees.validation import validate_trees

ClassT = TypeVar("ClassT", bound=type)
PayloadLoader = Callable[[int, list[Any]], Any]  # takes the array index of a skops payload and its nested models
KeyPath = tuple[Any, ...]  # the model's class name, then one key per nesting level, with `...` for a level without one

MAX_NESTING_DEPTH = 100

_JSON_SCALAR_TYPES = frozenset({type(None), bool, int, str})  # excludes float, since JSON has no NaN or infinity
_MIN_DOWNCAST_SIZE = 2**13  # elements
_SPLIT_FIELD_COUNT = 4  # the int32 fields of `SPLIT_DTYPE`
_MAX_KEY_PATH_LENGTH = 60  # characters shown of a key path that exceeds `MAX_NESTING_DEPTH`
_NOT_SAVED_SUFFIX = "not saved>"  # stored in model files, where it marks a parameter that was omitted

# The module that registers each stored class name, which is imported when a file first refers to that name. A file
# supplies only the key, so it cannot cause the import of any other module.
_MODULES_BY_STORED_NAME = {
    "AdaBoostClassifier": "boscage.estimators.adaboost.estimators",
    "AdaBoostRegressor": "boscage.estimators.adaboost.estimators",
    "AutoCombinations": "boscage.estimators.auto.feature_crosses",
    "AutoEnsembleClassifier": "boscage.estimators.auto.estimators",
    "AutoEnsembleRegressor": "boscage.estimators.auto.estimators",
    "AutoInputs": "boscage.estimators.auto.preprocessing",
    "AutoMember": "boscage.estimators.auto.member",
    "AutoNetwork": "boscage.estimators.auto.network",
    "AutoSparseInputs": "boscage.estimators.auto.preprocessing",
    "AutoTreeModel": "boscage.estimators.auto.tree_learners",
    "BaggingClassifier": "boscage.estimators.bagging.estimators",
    "BaggingOneClassMember": "boscage.estimators.meta.members",
    "BaggingRegressor": "boscage.estimators.bagging.estimators",
    "BaggingRowSampler": "boscage.estimators.bagging.sampling",
    "BoostingCheckpoint": "boscage.estimators.boosting.checkpoint",
    "CascadeClassifier": "boscage.estimators.cascade.estimator",
    "CascadeLayout": "boscage.estimators.cascade.stage_inputs",
    "CascadeStage": "boscage.estimators.cascade.stage",
    "ConvertedClassifier": "boscage.estimators.converted",
    "ConvertedRegressor": "boscage.estimators.converted",
    "DecisionTreeClassifier": "boscage.estimators.forests.decision_tree",
    "DecisionTreeRegressor": "boscage.estimators.forests.decision_tree",
    "DerivedFeatures": "boscage.estimators.boosting.feature_engineering",
    "ExtraTreesClassifier": "boscage.estimators.forests.estimators",
    "ExtraTreesRegressor": "boscage.estimators.forests.estimators",
    "GradientBoostingClassifier": "boscage.estimators.boosting.estimators",
    "GradientBoostingRegressor": "boscage.estimators.boosting.estimators",
    "RandomForestClassifier": "boscage.estimators.forests.estimators",
    "RandomForestRegressor": "boscage.estimators.forests.estimators",
    "Recoding": "boscage.formats.converters.input_transform",
    "StackingBlend": "boscage.estimators.stacking.blender",
    "StackingClassifier": "boscage.estimators.stacking.estimators",
    "StackingRegressor": "boscage.estimators.stacking.estimators",
    "VotingClassifier": "boscage.estimators.stacking.voting",
    "VotingRegressor": "boscage.estimators.stacking.voting",
}

# Model file key (frozen) to field of `TreeEnsemble` (free to rename), in the order in which the keys are written.
_TREE_FIELDS_BY_KEY = {
    "n_outputs": "n_outputs",
    "categorical": "categorical",
    "cut_starts": "cut_starts",
    "cuts": "cuts",
    "set_starts": "set_starts",
    "set_codes": "set_codes",
    "split_starts": "split_starts",
    "splits": "splits",
    "missing_left": "missing_left",
    "log_gains": "log_gains",
    "leaf_weights": "leaf_weights",
    "values": "values",
    "value_rows": "value_rows",
    "first_outputs": "first_outputs",
}
# The dtype of each array of the trees, by key. The split records are stored as the rows of an int32 matrix.
_TREE_DTYPES_BY_KEY = {
    key: np.int32 if key == "splits" else ARRAY_DTYPES[field]
    for key, field in _TREE_FIELDS_BY_KEY.items()
    if field in ARRAY_DTYPES
}

_classes_by_stored_name: dict[str, Any] = {}
_stored_names_by_class: dict[type, str] = {}


class UnknownClassError(Exception):
    """A file refers to a class name that this release does not register."""


class SerializedFieldsMixin:
    """`_to_state` and `_from_state` for a class whose constructor takes its serialized attributes as keywords."""

    _serialized_fields: ClassVar[dict[str, str]]  # model file key (frozen) to attribute (free to rename)

    def _to_state(self) -> dict[str, Any]:
        return {key: getattr(self, attribute) for key, attribute in self._serialized_fields.items()}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{attribute: state[key] for key, attribute in cls._serialized_fields.items()})


def register_serializable(name: str) -> Callable[[ClassT], ClassT]:
    """Return a decorator that registers a class with `_to_state(self)` and the class method `_from_state(cls, state)`.

    Model files contain `name`, so it must never change. Add it to `_MODULES_BY_STORED_NAME` as well. `_from_state`
    receives untrusted input and must validate it.
    """

    def register_class(cls: ClassT) -> ClassT:
        # The classes are compared by `repr`, because reloading a module registers new objects under the same names.
        if name in _classes_by_stored_name and repr(_classes_by_stored_name[name]) != repr(cls):
            raise ValueError(f"name={name!r} is already registered for {_classes_by_stored_name[name]}.")
        _classes_by_stored_name[name] = cls
        _stored_names_by_class[cls] = name
        return cls

    return register_class


def _resolve_class(stored_name: str) -> Any:
    """Return the class that is registered as `stored_name`, importing its module if necessary."""
    if stored_name not in _classes_by_stored_name and stored_name in _MODULES_BY_STORED_NAME:
        import_module(_MODULES_BY_STORED_NAME[stored_name])
    if stored_name not in _classes_by_stored_name:
        raise UnknownClassError(stored_name)
    return _classes_by_stored_name[stored_name]


def is_serializable(value: Any) -> bool:
    """Return whether the exact class of `value` is registered. A subclass would be loaded as its base class."""
    return type(value) in _stored_names_by_class


def is_fitted_serializable(value: Any) -> bool:
    """Return whether `value` is stored through `_to_state`, unlike an unfitted estimator or an unregistered type."""
    return is_serializable(value) and not _is_unfitted(value)


def get_serializable_parameters(model: Any) -> dict[str, Any]:
    """Return the constructor parameters of `model`, each in a form that a model file can store."""
    return {name: _convert_parameter(getattr(model, name)) for name in _get_parameter_names(model.__class__)}


@cache
def _get_parameter_names(cls: type) -> list[str]:
    """Return the keys of `get_params(deep=False)`, which would inspect the signature on every call.

    `device` is left out: it never changes a model, and the machine that loads the file may have no GPU.
    """
    return sorted(inspect.signature(cls).parameters.keys() - {"device"})


def _convert_parameter(value: Any) -> Any:
    """Return the form in which the parameter `value` is stored.

    Prediction never needs a callable parameter, so it is replaced by a placeholder string, which `fit` rejects.
    """
    if type(value) in _JSON_SCALAR_TYPES or is_serializable(value) or is_foreign(value):
        return value
    if callable(value):
        return f"<function {getattr(value, '__name__', '')}, {_NOT_SAVED_SUFFIX}"
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, list | tuple):
        items = map(_convert_parameter, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, range) or hasattr(value, "to_list"):
        return list(value)
    return value


class StateEncoder:
    """An encoder for the values of one file, which collects the arrays that its JSON refers to in `arrays`.

    `prepare_model` is applied to each Boscage model that is nested in a foreign object.
    """

    def __init__(self, prepare_model: Callable[[Any], Any]) -> None:
        self._prepare_model = prepare_model
        self.arrays: list[NDArray[Any]] = []
        # `id(schema)` to `(index, schema)`. The reference keeps the id from being reused.
        self._schemas: dict[int, tuple[int, Schema]] = {}

    def encode(self, value: Any, key_path: KeyPath) -> Any:
        """Return the JSON form of `value`. `key_path` locates it for error messages and tracks the nesting depth."""
        if len(key_path) > MAX_NESTING_DEPTH + 1:
            raise ValueError(
                f"Cannot save {_format_key_path(key_path)[:_MAX_KEY_PATH_LENGTH]}...: it contains a circular "
                f"reference, or is nested more than {MAX_NESTING_DEPTH} levels deep."
            )
        if type(value) in _JSON_SCALAR_TYPES:
            return value
        inner_path = (*key_path, ...)
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in FIXED_SIZE_DTYPE_KINDS:
                self.arrays.append(np.asarray(value))
                return {"array" if isinstance(value, np.ndarray) else "scalar": len(self.arrays) - 1}
            case np.ndarray() if value.dtype.kind in "OT":
                tag = "objects" if value.dtype.kind == "O" else "strings"
                return {tag: [value.shape, self.encode(value.ravel().tolist(), inner_path)]}
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case int() | float() | str():
                return value
            case list() | tuple():
                items = [self.encode(item, (*key_path, index)) for index, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
            case dict():
                pairs = [
                    [self.encode(key, inner_path), self.encode(item, (*key_path, key))] for key, item in value.items()
                ]
                return {"dict": pairs}
            case Schema() if id(value) in self._schemas:
                return {"schema": self._schemas[id(value)][0]}
            case Schema():
                self._schemas[id(value)] = len(self._schemas), value
                return {"schema": value.to_json()}
            case TreeEnsemble():
                return {"trees": self.encode(_serialize_trees(value), inner_path)}
            case _ if is_serializable(value) and _is_unfitted(value):
                parameters = self.encode(get_serializable_parameters(value), inner_path)
                return {"unfitted": [_stored_names_by_class[type(value)], parameters]}
            case _ if is_serializable(value):
                return {"model": [_stored_names_by_class[type(value)], self.encode(value._to_state(), inner_path)]}
            case _ if is_foreign(value) and not isinstance(value, tuple(_stored_names_by_class)):
                native_classes = tuple(_stored_names_by_class)
                payload, nested_models = serialize_foreign(value, native_classes, _format_key_path(key_path))
                nested_models = list(map(self._prepare_model, nested_models))
                self.arrays.append(np.frombuffer(payload, np.uint8))
                return {"foreign": [len(self.arrays) - 1, self.encode(nested_models, inner_path)]}
        raise create_serialization_error(value, _format_key_path(key_path))


def _format_key_path(key_path: KeyPath) -> str:
    return key_path[0] + "".join(f"[{key!r}]" for key in key_path[1:] if key is not ...)


def _is_unfitted(model: Any) -> bool:
    return hasattr(model, "get_params") and not any(name.endswith("_") for name in vars(model))


def create_serialization_error(value: Any, key_path: str) -> TypeError:
    """Return the error for a `value` at `key_path` whose type a model file cannot store."""
    base_names = [_stored_names_by_class[base] for base in type(value).__mro__ if base in _stored_names_by_class]
    description = f"a subclass of {base_names[0]}" if base_names else f"of type {type(value).__name__}"
    return TypeError(
        f"Cannot save {key_path}: it is {description}, which a model file cannot store. Use pickle or joblib instead."
    )


class StateDecoder:
    """A decoder for the values of one file, whose JSON is untrusted."""

    def __init__(self, read_array: Callable[[int], NDArray[Any]], load_payload: PayloadLoader) -> None:
        self._read_array = read_array
        self._load_payload = load_payload
        self._schemas: dict[int, Schema] = {}

    def decode(self, encoded: Any, depth: int = 0) -> Any:
        """Return the value that `StateEncoder.encode` turned into `encoded`."""
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"the manifest is nested more than {MAX_NESTING_DEPTH} levels deep")
        if type(encoded) is list:
            return [self.decode(item, depth + 1) for item in encoded]
        if type(encoded) is not dict:
            return encoded
        depth += 1
        match next(iter(encoded.items())) if len(encoded) == 1 else None:
            case "array", int(index):
                return self._read_array(index)
            case "dict", list(pairs):
                return {self.decode(key, depth): self.decode(item, depth) for key, item in pairs}
            case "scalar", int(index):
                return self._read_array(index).reshape(())[()]
            case "objects" | "strings" as tag, [list(shape), list(items)]:
                objects = np.fromiter(self.decode(items, depth), object, len(items)).reshape(shape)
                return objects if tag == "objects" else objects.astype(np.dtypes.StringDType())
            case "float", str(text):
                return float(text)
            case "tuple", list(items):
                return tuple(self.decode(item, depth) for item in items)
            case "schema", int(index):
                return self._schemas[index]
            case "schema", description:
                return self._schemas.setdefault(len(self._schemas), Schema.from_json(description))
            case "trees", state:
                return _deserialize_trees(self.decode(state, depth))
            case "foreign", [int(index), list(nested_models)]:
                return self._load_payload(index, self.decode(nested_models, depth))
            case "model", [str(stored_name), state]:
                return validate_attribute_types(_resolve_class(stored_name)._from_state(self.decode(state, depth)))
            case "unfitted", [str(stored_name), parameters] if hasattr(_resolve_class(stored_name), "get_params"):
                return _resolve_class(stored_name)(**self.decode(parameters, depth))
        raise ValueError("the manifest contains an object with an unknown tag or a malformed value")


def iterate_payload_indices(encoded: Any) -> Iterator[int]:
    """Yield the index of each array that `encoded` refers to as a skops payload."""
    pending = [encoded]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict and "schema" not in node:
            pending += node.values()
            if "foreign" in node:
                yield node["foreign"][0]


def _serialize_trees(trees: TreeEnsemble) -> dict[str, Any]:
    """Return the fields of `trees` by model file key.

    Large integer arrays are downcast to the smallest dtype that holds their values, which makes the file of a forest
    one third smaller.
    """
    validate_trees(trees)  # a file that cannot be loaded must not replace one that can
    state = {key: getattr(trees, field) for key, field in _TREE_FIELDS_BY_KEY.items()}
    state["splits"] = state["splits"].view(np.int32).reshape(-1, _SPLIT_FIELD_COUNT)
    for key in _TREE_DTYPES_BY_KEY:
        array = state[key]
        if array.size >= _MIN_DOWNCAST_SIZE and array.dtype.kind == "i":
            # `~maximum` is negative, which selects a signed dtype, and needs as many bits as the maximum does.
            state[key] = array.astype(np.min_scalar_type(min(array.min(), ~array.max())), copy=False)
    return state


def _deserialize_trees(state: dict[str, Any]) -> TreeEnsemble:
    """Build and validate the trees from an untrusted result of `_serialize_trees`. Modifies `state`."""
    for key, dtype in _TREE_DTYPES_BY_KEY.items():
        state[key] = state[key].astype(dtype, casting="safe", copy=False)
    state["splits"] = state["splits"].view(SPLIT_DTYPE).squeeze(axis=1)
    trees = TreeEnsemble(**{_TREE_FIELDS_BY_KEY[key]: value for key, value in state.items()})
    validate_trees(trees)
    return trees
