"""Select the reader for a model object or a model file."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from boscage.formats.converters import lightgbm, ubjson, xgboost
from boscage.formats.converters.intermediate import ConversionError, ImportedModel

_HEADER_SIZE = 64  # bytes read to detect the format
_UTF8_BOM = b"\xef\xbb\xbf"
_SUPPORTED_FORMATS_HINT = "Boscage reads the output of save_model: LightGBM's text, and XGBoost's JSON or UBJSON."
_ERRORS_BY_MAGIC_BYTES = {
    b"\x80": "is a pickle, which can run code. If you trust it, load it in Python and call boscage.convert on it",
    b"binf": "is in XGBoost's old binary format. Load it with XGBoost 2 or earlier, and save it as .json",
    b"PK": "is a ZIP archive, possibly a Boscage model file, which boscage.load reads",
}


def read_model(model: Any, like: Any, missing: float | None) -> ImportedModel:
    """Return the intermediate representation of `model`. The arguments are those of `boscage.convert`."""
    with np.errstate(all="ignore"):  # a file may contain any number, and the result is validated later
        imported = _read_file(Path(model), like, missing) if is_path(model) else _read_object(model, like, missing)
    if missing is not None and imported.library != "XGBoost":
        raise ConversionError(
            f"missing applies only to XGBoost; got missing={missing!r} for a {imported.library} model. Omit it."
        )
    return imported


def is_path(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def _read_object(model: Any, like: Any, missing: float | None) -> ImportedModel:
    if _is_library_instance(model, "lightgbm", "Booster"):
        return lightgbm.read_booster(model, like)
    if _is_library_instance(model, "xgboost", "Booster"):
        return xgboost.read_booster(model, like, missing)
    if _is_library_instance(model, "lightgbm", "LGBMModel"):
        check_is_fitted(model)
        return lightgbm.read_estimator(model, like)
    if _is_library_instance(model, "xgboost", "XGBModel"):
        check_is_fitted(model)
        return xgboost.read_estimator(model, like, missing)
    from boscage.formats.converters import scikit_learn  # imported lazily, because `sklearn.ensemble` is slow to import

    if isinstance(model, scikit_learn.SUPPORTED_CLASSES):
        check_is_fitted(model)
        return scikit_learn.read_estimator(model, like)
    raise TypeError(
        f"Cannot convert {type(model).__name__} from {type(model).__module__.partition('.')[0]}. Pass a fitted model "
        "of LightGBM or XGBoost or the path of its file, or scikit-learn's decision tree, forest or gradient boosting."
    )


def _is_library_instance(model: Any, module_name: str, class_name: str) -> bool:
    """Test the class of `model` without importing `module_name`: a module that is not imported has no instances."""
    return isinstance(model, getattr(sys.modules.get(module_name), class_name, ()))


def _read_file(path: Path, like: Any, missing: float | None) -> ImportedModel:
    """Read a LightGBM or XGBoost file, whose format is detected from its first bytes."""
    with path.open("rb") as file:
        raw_header = file.read(_HEADER_SIZE)
        header = raw_header.removeprefix(_UTF8_BOM).lstrip()
        if not header.startswith((b"tree\n", b"tree\r", b"{")):
            reasons = (reason for magic, reason in _ERRORS_BY_MAGIC_BYTES.items() if header.startswith(magic))
            raise ConversionError(f"{path} {next(reasons, 'is not a model')}. {_SUPPORTED_FORMATS_HINT}")
        content = raw_header + file.read()
    if header.startswith(b"tree"):
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()  # also normalizes the line endings
        return lightgbm.read_text(text.lstrip(), like)
    is_ubjson = header[1:2].isalpha()  # in UBJSON, a type marker follows the opening brace
    document = ubjson.parse_document(content) if is_ubjson else json.loads(content)
    if "learner" not in document.get("Model", document):
        raise ConversionError(
            f"{path} contains no XGBoost model; it may be the output of dump_model. {_SUPPORTED_FORMATS_HINT}"
        )
    return xgboost.read_document(document, like, missing)
