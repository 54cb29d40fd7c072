"""Define the base class of all Boscage estimators, which provides the schema, serialization and scikit-learn tags."""

import inspect
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr
from sklearn.utils.metaestimators import available_if

from boscage.data.schema import Schema
from boscage.data.table import Table
from boscage.estimators.capabilities import ModelCapabilities, PredictionTask
from boscage.estimators.dask.dispatch import route_dask_input
from boscage.formats import model_file
from boscage.formats.category_pruning import ALL_CODES, CategoryReader, UsedCodes, iterate_categorical_columns
from boscage.formats.serialization import get_serializable_parameters
from boscage.formats.type_checks import validate_attribute_types

if TYPE_CHECKING:
    from boscage.estimators.dask.fit import ClusterFitRequest

_FIELD_PATTERN = re.compile(r"\w+(, \w+)* : ")  # the start of a docstring paragraph of parameters or attributes
_ATTRIBUTE_PATTERN = re.compile(r"\w+_\b")  # the start of such a paragraph if it documents fitted attributes


def _build_docstring(cls: type["TableEstimator"]) -> str:
    """Return the description of `cls`, followed by the parameters and fitted attributes of all classes in its MRO."""
    description = [text for text in cls._declared_docstring.split("\n\n") if not _FIELD_PATTERN.match(text)]
    parameters = ["Parameters", "----------"]
    attributes = ["Attributes", "----------"]
    for base in cls.__mro__:
        for text in filter(_FIELD_PATTERN.match, vars(base).get("_declared_docstring", "").split("\n\n")):
            (attributes if _ATTRIBUTE_PATTERN.match(text) else parameters).append(text)
    return "\n\n".join([*description, "\n".join(parameters), "\n".join(attributes)])


class TableEstimator(BaseEstimator, CategoryReader):
    """Base class of estimators that infer a column schema in `fit` and enforce it in prediction.

    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : array of str
        The column names of the training data. It is undefined if the columns had no names.
    schema_ : Schema
        The names, types and categories of the training columns, against which later input is matched.
    """

    # The class docstring as written, without inherited paragraphs. `__init_subclass__` sets it for each subclass.
    _declared_docstring: ClassVar[str] = inspect.cleandoc(__doc__ or "")
    _serialized_fields: ClassVar[dict[str, str]]  # model file key (frozen) to fitted attribute (free to rename)
    schema_: Schema

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Add Dask dispatch to a Boscage subclass, and gather its bases' parameters and attributes into its docstring.

        After its summary, each class documents only what it introduces: one paragraph of `name : values` entries for
        parameters, and a separate one of `name_ : type` entries for fitted attributes.
        """
        super().__init_subclass__(**kwargs)
        cls._declared_docstring = inspect.cleandoc(cls.__doc__ or "")
        if cls.__module__.startswith("boscage."):
            route_dask_input(cls)
            cls.__doc__ = _build_docstring(cls)

    @property
    def n_features_in_(self) -> int:
        return len(self._require_fitted_schema().columns)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        names = self._require_fitted_schema().names
        if not names:
            raise AttributeError("feature_names_in_ is undefined: the model was fitted on columns without names.")
        return np.array(names, dtype=object)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model atomically to a single file, which `boscage.load` reads."""
        self._require_fitted_schema()
        model_file.save(self, path)

    def report(
        self,
        X: Any,
        y: Any,
        path: str | PathLike[str] | None = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        title: str | None = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> Path:
        """Write an HTML page that describes the model and evaluates it on `X` and `y`, which should be held-out rows.

        Return the path of the page. The default `path` is report.html or, if that exists, report-2.html and so on.
        """
        self._require_fitted_schema()
        # Imported lazily, because the report package is a higher layer and is slow to import.
        from boscage.report.page import find_unused_report_path, write_report

        path = find_unused_report_path("report") if path is None else Path(path)
        write_report(self, X, y, path, sample_weight, groups, title, offset=offset, exposure=exposure)
        return path

    @available_if(lambda _: get_config()["display"] == "diagram")
    def _repr_html_(self) -> str:
        """Return the notebook representation: a model card if fitted, and otherwise scikit-learn's diagram."""
        from boscage.report.card import render_model_card

        return render_model_card(self) if "schema_" in vars(self) else estimator_html_repr(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        bundle = {"text/plain": repr(self)}
        if hasattr(self, "_repr_html_"):
            bundle["text/html"] = self._repr_html_()
        return bundle

    def _require_fitted_schema(self) -> Schema:
        """Return `schema_`, or raise `NotFittedError` if the estimator is not fitted."""
        if "schema_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.schema_

    def _get_capabilities(self) -> ModelCapabilities:
        """Return the capabilities of the fitted model. A subclass adds its own to those of its base class.

        The default describes a classifier or a regressor of one target that has no method but `predict`.
        """
        if isinstance(self, ClassifierMixin):
            classes_by_target = self._get_classes_by_target()
            return ModelCapabilities(
                task=PredictionTask.CLASSIFICATION,
                classes_by_target=classes_by_target,
                output_count=len(classes_by_target),
            )
        return ModelCapabilities(task=PredictionTask.REGRESSION)

    def _get_classes_by_target(self) -> list[NDArray[Any]]:
        """Return the class labels of each target of a classifier."""
        self._require_fitted_schema()
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _get_class_count(self) -> int:
        """Return the number of classes of a model of one target, or 0 if it is not a classifier."""
        return len(self.classes_) if isinstance(self, ClassifierMixin) else 0

    def _run_cluster_fit(self, request: "ClusterFitRequest") -> Any:
        """Fit on a Dask cluster, and return the fitted model. `self` is a copy of the user's model, and may change."""
        from boscage.estimators.dask.fit import fit_task_parallel  # imports Dask

        return fit_task_parallel(self, request)

    def _can_predict_empty_input(self) -> bool:
        """Return whether the prediction methods are known to accept an `X` of 0 rows."""
        return True

    def _is_warm_start(self) -> bool:
        """Return whether `fit` continues from an earlier fit."""
        return getattr(self, "warm_start", False) and "schema_" in vars(self)

    def _encode_input(self, X: Any) -> Table:
        """Encode `X` with the fitted schema."""
        return self._require_fitted_schema().encode(X, type(self).__name__)

    def _compute_feature_chunks(self, table: Table) -> Iterable[Table]:
        """Return the input features of the trees for consecutive row chunks of the encoded `table`."""
        return [table]

    def _encode_single_row(self, X: Any) -> ArrayLike | None:
        """Return the input features of the trees if `X` qualifies for the single-row fast path, and otherwise None."""
        return self._require_fitted_schema().encode_row(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        """Keep every category in a model file. A subclass that knows which ones it uses overrides this."""
        return [(column, ALL_CODES) for _, column in iterate_categorical_columns(schema)]

    def _to_state(self) -> dict[str, Any]:
        fitted = {key: getattr(self, attribute) for key, attribute in self._serialized_fields.items()}
        return {"parameters": get_serializable_parameters(self), "fitted": fitted}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        model = cls(**state["parameters"])
        for key, attribute in cls._serialized_fields.items():
            setattr(model, attribute, state["fitted"][key])
        validate_attribute_types(model)._validate_loaded_state()
        return model

    def _validate_loaded_state(self) -> None:
        """Raise `ValueError` if the attributes loaded from a file are inconsistent. Their types are already checked."""
        raise NotImplementedError


def check_condition(condition: Any, message: str) -> None:
    """Raise `ValueError(message)` if `condition` is false."""
    if not condition:
        raise ValueError(message)
