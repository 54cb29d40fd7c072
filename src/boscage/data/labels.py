"""The per-row data that objectives and metrics see: targets, weights, offsets, query groups and censoring."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from boscage.jit.structs import Bools, Floats, Int32s, Ints


@dataclass(frozen=True)
class LabelData:
    """Validated labels. The first axis of every array is the row, and None means that no row has the property."""

    y: NDArray[Any]  # float64 targets, or int32 class indices
    weights: Floats | None = None
    offsets: Floats | None = None  # added to the raw scores
    query_ids: Int32s | None = None  # rows with the same ID are ranked against each other
    is_censored: Bools | None = None  # True where y is only a lower bound

    @property
    def n_rows(self) -> int:
        return len(self.y)

    def get_offsets(self) -> Floats:
        """Return `offsets`, or zeros if there are none."""
        return np.zeros(self.n_rows) if self.offsets is None else self.offsets

    def get_weights(self) -> Floats:
        """Return `weights`, or ones if there are none."""
        return np.ones(self.n_rows) if self.weights is None else self.weights

    def select_rows(self, rows: Ints) -> Self:
        arrays = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(None if array is None else array[rows] for array in arrays))  # type: ignore[arg-type]
