"""Serialization of foreign objects: scikit-learn's estimators and splitters, and estimators that follow its API.

Each foreign object is stored as a separate skops file, its *payload*. A Boscage model inside it, such as the last step
of a pipeline, is extracted and stored in the native format, so that it is validated like any other model. A `Nested`
placeholder replaces it in the payload.
"""

import io
import json
import pickle
import zipfile
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from narwhals.dependencies import is_pandas_index
from numpy.lib import format as npy

from boscage.formats.allowlist import is_allowlisted, validate_foreign_indices
from boscage.formats.archive import ArchiveReader, create_zip_entry
from boscage.utils.optional_dependencies import require_extra

_SKOPS_SCHEMA_ENTRY = "schema.json"
_nested_models: ContextVar[list[Any]] = ContextVar("nested_models")


class Nested:
    """A placeholder for a nested model. skops calls `Nested(index)` while loading, which returns the model itself.

    Model files contain the qualified name of this class, so it must not be renamed or moved.
    """

    index: int

    def __new__(cls, index: int) -> Any:
        return _nested_models.get()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Nested, (self.index,)

    @classmethod
    def create_placeholder(cls, index: int) -> "Nested":
        placeholder = object.__new__(cls)
        placeholder.index = index
        return placeholder


def is_foreign(value: Any) -> bool:
    """Return whether `value` implements the estimator API or is an instance of a scikit-learn class."""
    is_estimator = hasattr(value, "get_params") and not isinstance(value, type)
    return is_estimator or type(value).__module__.startswith("sklearn.")


def serialize_foreign(value: Any, native_classes: tuple[type, ...], key_path: str) -> tuple[bytes, list[Any]]:
    """Return the skops payload of `value`, and the instances of `native_classes` that were extracted from it.

    `key_path` identifies `value` in the error message.
    """
    skops = _import_skops()
    try:
        stripped_value, nested_models = _extract_nested_models(value, native_classes)
        content = _make_reproducible(skops.dumps(stripped_value))
        SkopsPayload(content).load(nested_models)  # skops writes some objects that it cannot read back
    except Exception as error:
        raise TypeError(
            f"Cannot save {key_path}: this {type(value).__name__} contains an object that a model file cannot store "
            f"({error}). Define functions and classes at module level, or use pickle or joblib instead."
        ) from error
    return content, nested_models


class SkopsPayload:
    """A skops file from an untrusted source.

    Nothing in it is imported or built until `load`, which may be called only if the user trusts every name in
    `unlisted_types`: the types that are not on the allowlist.
    """

    def __init__(self, content: bytes) -> None:
        ArchiveReader(content)  # rejects compressed and overlapping entries
        archive = zipfile.ZipFile(io.BytesIO(content))
        loaders_and_types: set[tuple[str, str]] = set()

        def inspect_node(node: dict[str, Any]) -> dict[str, Any]:
            loader = node.get("__loader__")
            if isinstance(loader, str):
                loaders_and_types.add((loader, f"{node['__module__']}.{node['__class__']}"))
            if loader == "TreeNode":
                _validate_tree_node_array(node["content"], archive)
            return node

        json.loads(archive.read(_SKOPS_SCHEMA_ENTRY), object_hook=inspect_node)
        self._content = content
        self._untrusted_types = set(_import_skops().get_untrusted_types(data=content))
        rejected_types = {
            type_name
            for loader, type_name in loaders_and_types
            if not is_allowlisted(loader, type_name, type_name not in self._untrusted_types)
        }
        inspected_types = {type_name for _, type_name in loaders_and_types}
        self.unlisted_types = rejected_types | (self._untrusted_types - inspected_types)

    def load(self, nested_models: list[Any]) -> Any:
        """Build and validate the object, substituting `nested_models` for its placeholders."""
        token = _nested_models.set(nested_models)
        try:
            value = _import_skops().loads(self._content, trusted=list(self._untrusted_types))
        finally:
            _nested_models.reset(token)
        if not is_foreign(value):
            raise ValueError(f"a skops payload must contain an estimator; got {type(value).__name__}")
        validate_foreign_indices(value, already_validated=nested_models)
        return value


def _validate_tree_node_array(tree_state: dict[str, Any], archive: zipfile.ZipFile) -> None:
    """Raise `ValueError` unless the `nodes` of a scikit-learn `Tree` are a 1-D array.

    `Tree.__setstate__` reads their length before it checks their number of dimensions. An `__id__` is rejected too,
    because skops could resolve it to a different object.
    """
    nodes = tree_state["content"]["nodes"]
    node_types = tree_state["__loader__"], nodes["__loader__"], nodes["__class__"], nodes["type"]
    if node_types == ("DictNode", "NdArrayNode", "ndarray", "numpy") and "__id__" not in tree_state | nodes:
        file = archive.open(nodes["file"])
        npy.read_magic(file)
        shape, _, _ = npy.read_array_header_1_0(file)
        if len(shape) == 1:
            return
    raise ValueError("the nodes of a scikit-learn tree must be a 1-D array")


def resolve_trusted_names(trusted: Iterable[Any]) -> set[str]:
    """Return the qualified names of the classes, functions and names in `trusted`."""
    if isinstance(trusted, str) or not isinstance(trusted, Iterable):
        raise TypeError(f"trusted must be a list of classes, functions or their qualified names; got {trusted!r}.")
    return {item if isinstance(item, str) else f"{item.__module__}.{item.__name__}" for item in trusted}


def _import_skops() -> Any:
    require_extra("skops", "Saving or loading a model with scikit-learn members")
    import skops.io

    return skops.io


def _extract_nested_models(value: Any, native_classes: tuple[type, ...]) -> tuple[Any, list[Any]]:
    """Return a copy of `value` with a placeholder for each instance of `native_classes`, and those instances.

    Pickle only performs the copy: its bytes never leave this function.
    """
    nested_models: list[Any] = []
    replacements: list[Any] = []

    class ExtractingPickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            if isinstance(item, native_classes):
                if not any(item is model for model in nested_models):
                    nested_models.append(item)
                model_index = [id(model) for model in nested_models].index(id(item))
                replacements.append(Nested.create_placeholder(model_index))
            elif is_pandas_index(item):  # often the columns of a ColumnTransformer; skops cannot read an Index back
                replacements.append(item.tolist())
            else:
                return None
            return str(len(replacements) - 1)

    class ReplacingUnpickler(pickle.Unpickler):
        def persistent_load(self, replacement_index: str) -> Any:
            return replacements[int(replacement_index)]

    stream = io.BytesIO()
    ExtractingPickler(stream).dump(value)
    stream.seek(0)
    return ReplacingUnpickler(stream).load(), nested_models


def _make_reproducible(content: bytes) -> bytes:
    """Rewrite a skops file without timestamps, and with sequential numbers for the memory addresses in its names."""
    object_ids: dict[int, int] = {}
    entry_names: dict[str, str] = {}

    def renumber_node(node: dict[str, Any]) -> dict[str, Any]:
        loader = node.get("__loader__")
        if isinstance(loader, str):
            address = node.pop("__id__", None)
            if loader == "ObjectNode":
                node["__id__"] = object_ids.setdefault(address, len(object_ids) + 1)
            if "file" in node:
                node["file"] = entry_names.setdefault(node["file"], str(len(entry_names)))
        return node

    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as target:
        skops_schema = json.loads(source.read(_SKOPS_SCHEMA_ENTRY), object_hook=renumber_node)
        target.writestr(create_zip_entry(_SKOPS_SCHEMA_ENTRY), json.dumps(skops_schema, separators=(",", ":")))
        for old_name, new_name in entry_names.items():
            target.writestr(create_zip_entry(new_name), source.read(old_name))
    return output.getvalue()
