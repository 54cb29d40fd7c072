"""Hash estimators and data, so that a warm start can detect that they are unchanged."""

import hashlib
import pickle
from types import FunctionType, SimpleNamespace
from typing import Any


class _FingerprintPickler(pickle.Pickler):
    """A pickler whose output is only hashed, and never loaded."""

    def reducer_override(self, value: Any) -> Any:
        """Reduce code to its `id` where a name does not identify it: lambdas, locals and notebook definitions."""
        is_code = isinstance(value, FunctionType | type)
        if is_code and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return int, (id(value),)
        return NotImplemented


def compute_fingerprint(*values: Any) -> str | None:
    """Return the SHA-256 digest of the pickled `values`, or None if they cannot be pickled."""
    digest = hashlib.sha256()
    pickler = _FingerprintPickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True  # disables the memo, with which equal values would differ by object identity
    try:
        pickler.dump(values)
    except Exception:  # pickling may raise any exception, and the only consequence is that the member is refitted
        return None
    return digest.hexdigest()
