"""Check a prefit member's rows, and adapt its class labels to the class indices that an ensemble uses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.data.indexing import select_subset
from boscage.estimators.meta.training_overlap import reject_training_rows
from boscage.jit.structs import Bools


def require_held_out_rows(member: Any, name: str, X: Any, is_used: Bools) -> None:
    """Raise `ValueError` if the rows of `X` that train the meta-model, marked by `is_used`, also trained `member`."""
    explanation = (
        "The meta-model would overweight the members that overfit. Pass rows that no member was trained on, or pass "
        "unfitted members with cv=None to use out-of-fold predictions."
    )
    X = select_subset(X, None if is_used.all() else np.flatnonzero(is_used))
    reject_training_rows(member, X, f"member {name!r}", explanation)


def wrap_with_class_indices(member: Any, name: str, classes: NDArray[Any]) -> Any:
    """Return a view of `member` whose labels are indices into the sorted `classes`. A regressor is not wrapped."""
    if not len(classes) or not hasattr(member, "classes_"):
        return member
    unknown_classes = set(np.asarray(member.classes_).tolist()) - set(classes.tolist())
    if unknown_classes:
        raise ValueError(
            f"Member {name!r} has classes that y lacks: {list(unknown_classes)[:5]}. Pass rows of every class."
        )
    return _ClassIndexAdapter(member, classes)


class _ClassIndexAdapter:
    """Encodes the `classes_` and the `predict` output of a classifier as indices, and forwards all other attributes."""

    def __init__(self, member: Any, classes: NDArray[Any]) -> None:
        self._member = member
        self._encode_labels = classes.searchsorted
        self.classes_ = self._encode_labels(member.classes_)

    def predict(self, X: Any) -> NDArray[np.intp]:
        return self._encode_labels(self._member.predict(X))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(self._member, name)
