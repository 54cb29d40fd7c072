"""Represent a fitted member of an automatic ensemble: a candidate's refit, or the mean of its fold models."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from boscage.data.schema import EncodedTable, Schema
from boscage.estimators.auto.column_access import append_calendar_features
from boscage.estimators.auto.network import DenseNetwork
from boscage.estimators.auto.tree_learners import FittedTreeModel
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.formats.type_checks import has_dtype_and_shape, has_valid_indices
from boscage.jit.structs import Floats, Ints
from boscage.parallel.thread_limits import limit_threads

# A model, and the ensemble's index of each class in its training rows.
MemberPart = tuple[FittedTreeModel | DenseNetwork, Ints]


@register_serializable("AutoMember")
@dataclass(frozen=True, eq=False)
class AveragedMember(SerializedFieldsMixin):
    """The mean of the predictions of `models`. Its class labels are indices into the ensemble's `classes_`.

    `prediction_floor` keeps every loss finite: it is added to each probability before renormalization or, under a log
    link, is the smallest prediction. Regression predictions are then multiplied by `target_scale`.

    `schema` is not stored. The ensemble sets it after fitting or loading, and calls `validate_loaded_state`, which
    needs the ensemble's columns.
    """

    models: list[MemberPart] = field(repr=False)
    n_classes: int
    prediction_floor: float | None = field(repr=False)
    target_scale: float = field(default=1.0, repr=False)
    schema: Schema | None = field(default=None, repr=False)

    _serialized_fields: ClassVar[dict[str, str]] = {
        "parts": "models",
        "n_classes": "n_classes",
        "floor": "prediction_floor",
        "unit": "target_scale",
    }

    def predict_encoded(self, X: EncodedTable, core_count: int) -> Floats:
        """Return probabilities or regression predictions. `X` must already include its calendar features."""
        mean = np.zeros((X.table.n_rows, self.n_classes) if self.n_classes else X.table.n_rows)
        for model, class_indices in self.models:
            output_indices = class_indices if len(class_indices) < self.n_classes else slice(None)
            mean[..., output_indices] += model.predict_encoded(X, core_count)
        mean /= len(self.models)
        floor = self.prediction_floor
        if not self.n_classes:
            return (mean if floor is None else np.maximum(mean, floor)) * self.target_scale
        if floor is None:
            return mean
        return (mean + floor) / (1 + self.n_classes * floor)

    @property
    def classes_(self) -> Ints:
        return np.arange(self.n_classes)

    def predict_proba(self, X: Any) -> Floats:
        """Return the class probabilities or, in regression, the predictions."""
        assert self.schema is not None
        encoded = EncodedTable(self.schema, self.schema.encode(X, type(self).__name__))
        with limit_threads(None) as core_count:
            return self.predict_encoded(append_calendar_features(encoded), core_count)

    def predict(self, X: Any) -> Floats:
        return self.predict_proba(X).argmax(axis=1) if self.n_classes else self.predict_proba(X)

    def validate_loaded_state(self, schema: Schema, n_classes: int) -> None:
        """Raise `ValueError` unless the member is consistent with the ensemble's `schema` and `n_classes`."""
        floor = self.prediction_floor
        if not self.models:
            raise ValueError("a member must have at least one model")
        if not (floor is None or (isinstance(floor, float) and 0 <= floor < np.inf)):
            raise ValueError("a member's floor must be None or a finite non-negative float")
        if self.n_classes != n_classes:
            raise ValueError(f"a member's n_classes must equal the ensemble's, {n_classes}")
        if not 0 < self.target_scale < np.inf:
            raise ValueError(f"a member's unit must be positive and finite; got {self.target_scale}")
        for model, class_indices in self.models:
            if not (
                has_dtype_and_shape(class_indices, np.int64, None)
                and has_valid_indices(class_indices, n_classes)
                and (np.diff(class_indices) > 0).all()
                and bool(len(class_indices)) == bool(n_classes)
            ):
                raise ValueError(
                    f"a member's class indices must be increasing int64 values below n_classes={n_classes}, and may "
                    "be empty only in regression"
                )
            model.validate_loaded_state(schema, len(class_indices))

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return super()._from_state({"unit": 1.0} | state)  # the earliest files of format 1 have no "unit"
