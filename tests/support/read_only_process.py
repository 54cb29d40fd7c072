"""Fit every estimator in a process that cannot write files, then fork and fit them again in the child.

The child and then the parent each print a line of JSON: a digest of each model's predictions, and the paths of the
rejected writes. File permissions do not restrict root, so an audit hook rejects the writes instead.
"""

import json
import os
import sys
from importlib import import_module

rejected_paths = []


def reject_writes(event, arguments):
    """Raise `PermissionError` for an audit event that creates a directory or opens a path for writing."""
    is_write = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if is_write and not isinstance(arguments[0], int) and arguments[0] != os.devnull:
        rejected_paths.append(str(arguments[0]))
        raise PermissionError(arguments[0])


def main():
    sys.addaudithook(reject_writes)  # before the imports, so that their writes are rejected too
    registry = import_module("support.estimator_registry")
    training_data = import_module("support.training_data")
    import_module("boscage.parallel.thread_pool").count_usable_cores = lambda: 8
    X, y = training_data.make_numeric_data(100)
    models = {name: registry.fit_clone(model, X, y, n_jobs=2) for name, model in registry.ALL_ESTIMATORS.items()}
    if hasattr(os, "fork") and os.fork():
        os.wait()
    else:
        for name, model in registry.ALL_ESTIMATORS.items():
            if not isinstance(model, registry.ConversionAdapter):  # the other libraries' OpenMP hangs after a fork
                models[name] = registry.fit_clone(model, X, y, n_jobs=2)
    X_large = X.repeat(100, axis=0)
    digests = {
        name: training_data.compute_digest([registry.predict_scores(model, X_large)]) for name, model in models.items()
    }
    print(json.dumps({"digests": digests, "rejected_paths": rejected_paths}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
