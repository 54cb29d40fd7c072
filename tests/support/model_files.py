"""An independent reader and writer for the layout in docs/model-file.md, and a class that stores any value."""

import hashlib
import io
import json
import zipfile

import numpy as np

from boscage.formats.serialization import register_serializable

CHECKSUM_LENGTH = 64


@register_serializable("TestContainer")
class Container:
    """A minimal serializable class, whose state is an arbitrary value."""

    def __init__(self, content):
        self.content = content

    def _to_state(self):
        return {"content": self.content}

    @classmethod
    def _from_state(cls, state):
        return cls(state["content"])


def write_raw_model_file(path, manifest, npy_entries=(), compression=zipfile.ZIP_STORED, packed=None):
    """Write a model file with a valid checksum and arbitrary content. `manifest` is a JSON value or its text."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        archive.writestr("boscage.json", manifest if isinstance(manifest, str) else json.dumps(manifest))
        if packed is not None:
            archive.writestr("packed.bin", packed)
        for index, entry in enumerate(npy_entries):
            archive.writestr(f"arrays/{index}.npy", entry)
        archive.comment = bytes(CHECKSUM_LENGTH)
    body = stream.getvalue()[:-CHECKSUM_LENGTH]
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


def read_manifest_and_arrays(source):
    """Return the manifest of a model file without its "packed" key, and all of its arrays in index order."""
    with np.load(source) as archive:
        manifest = json.loads(archive["boscage.json"])
        arrays = {
            int(name.removeprefix("arrays/")): archive[name] for name in archive.files if name.startswith("arrays/")
        }
        packed = io.BytesIO(archive["packed.bin"] if "packed" in manifest else b"")
    for index, dtype, shape in manifest.pop("packed", []):
        arrays[index] = np.zeros(shape, dtype)
        packed.readinto(arrays[index].reshape(-1).view(np.uint8))
    return manifest, [arrays[index] for index in range(len(arrays))]


def to_npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()
