"""Checks for the optional dependencies that the package extras install."""

from importlib.util import find_spec

_MODULES_BY_EXTRA = {
    "cuda": ("cupy", "numba_cuda"),
    "dask": ("dask", "distributed"),
    "excel": ("fastexcel", "pyarrow", "xlsxwriter"),
    "onnx": ("onnx",),
    "report": ("jinja2", "matplotlib"),
    "serve": ("fastapi", "uvicorn"),
    "skops": ("skops",),
}


class MissingExtraError(ImportError):
    """A feature requires a package extra that is not installed."""


def require_extra(extra: str, feature_name: str) -> None:
    """Raise `MissingExtraError` unless every module of `extra` is installed.

    Call this before importing those modules. `feature_name` is the subject of the error message.
    """
    missing_modules = [name for name in _MODULES_BY_EXTRA[extra] if find_spec(name) is None]
    if missing_modules:
        raise MissingExtraError(
            f"{feature_name} needs {', '.join(missing_modules)}. Install Boscage with its [{extra}] extra."
        )
