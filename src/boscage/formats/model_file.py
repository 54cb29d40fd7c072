"""Save a model to a single file, and load it without running or importing untrusted code."""

import os
import struct
import tokenize
import zipfile
from collections.abc import Iterable
from typing import Any

from boscage.formats.archive import ArchiveReader, ModelFileError, read_verified_bytes, write_archive
from boscage.formats.category_pruning import prune_categories
from boscage.formats.foreign import SkopsPayload, resolve_trusted_names
from boscage.formats.serialization import (
    StateDecoder,
    StateEncoder,
    UnknownClassError,
    create_serialization_error,
    is_serializable,
    iterate_payload_indices,
)

__all__ = ["FORMAT_VERSION", "ModelFileError", "UntrustedTypesError", "load", "save"]

FORMAT_VERSION = 2

# The exceptions that malformed input causes in the ZIP, JSON and NumPy header parsers and in a model's `_from_state`.
_MALFORMED_INPUT_ERRORS = (
    *(zipfile.BadZipFile, struct.error, EOFError, RuntimeError, SyntaxError, tokenize.TokenError),
    *(ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError),
)


class UntrustedTypesError(ModelFileError):
    """A file contains types that the caller must list in `trusted`. The attribute `names` holds their names."""

    names: list[str]


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`, without the categories that it does not use.

    Equal models give equal bytes, and a failure leaves an existing file unchanged.
    """
    class_name = type(model).__name__
    if not is_serializable(model):
        raise create_serialization_error(model, class_name)
    model = prune_categories(model)
    encoder = StateEncoder(prune_categories)
    manifest = {"version": FORMAT_VERSION, "content": encoder.encode(model, (class_name,))}
    # The provenance is stored once for the whole file, not with the schema of each member.
    provenance = model.schema_.provenance.to_json() if hasattr(model, "schema_") else None
    if provenance:
        manifest["origin"] = provenance
    write_archive(path, manifest, encoder.arrays)


def load(path: str | os.PathLike[str], trusted: Iterable[Any] = ()) -> Any:
    """Read a model that `model.save` wrote. A damaged file, a newer one or any other format raises `ModelFileError`.

    `trusted` lists the classes and functions, or their qualified names, that members from other libraries may contain
    in addition to those on Boscage's allowlist. Pass it only for a file that you would trust as code.
    """
    trusted_types = resolve_trusted_names(trusted)
    content = read_verified_bytes(path)
    try:
        archive = ArchiveReader(content)
        manifest = archive.read_manifest()
        match manifest:
            case {"version": int(version)} if version > FORMAT_VERSION:
                incompatibility = f"is in format {version}, and this release reads formats up to {FORMAT_VERSION}"
            case {"version": 1 | 2, "content": {"model": _}}:
                return _decode_model(archive, manifest, trusted_types, path)
            case _:
                raise ValueError("the manifest must contain a format version and a model")
    except UnknownClassError as error:
        incompatibility = f"contains the class {error.args[0]!r}, which this release does not define"
    except UntrustedTypesError:
        raise
    except _MALFORMED_INPUT_ERRORS as error:
        raise ModelFileError(f"{path} is not a valid model file ({type(error).__name__}: {error}).") from error
    raise ModelFileError(f"{path} {incompatibility}. Upgrade Boscage to load it.")


def _decode_model(
    archive: ArchiveReader, manifest: dict[str, Any], trusted_types: set[str], path: str | os.PathLike[str]
) -> Any:
    """Build the model of a manifest. The types in all skops payloads are checked before any is built."""
    if "packed" in manifest:
        archive.locate_packed_arrays(manifest["packed"])
    payloads = {
        index: SkopsPayload(archive.read_array(index).tobytes())
        for index in iterate_payload_indices(manifest["content"])
    }
    untrusted_types = {name for payload in payloads.values() for name in payload.unlisted_types} - trusted_types
    if untrusted_types:
        raise _create_untrusted_types_error(path, sorted(untrusted_types))
    decoder = StateDecoder(archive.read_array, lambda index, nested_models: payloads.pop(index).load(nested_models))
    model = decoder.decode(manifest["content"])
    if "origin" in manifest:
        model.schema_.provenance.update_from_json(manifest["origin"])
    return model


def _create_untrusted_types_error(path: str | os.PathLike[str], type_names: list[str]) -> UntrustedTypesError:
    error = UntrustedTypesError(
        f"{path} holds types that Boscage cannot check, with which a crafted file could run code or crash Python. "
        f"If you trust the author of the file, load it with trusted={type_names}."
    )
    error.names = type_names
    return error
