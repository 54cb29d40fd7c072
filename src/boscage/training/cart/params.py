"""The inputs of the CART learner: its parameters and its targets."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

from boscage.jit.structs import Floats2D, Int32s2D, Ints


@dataclass(frozen=True, kw_only=True)
class CartParams:
    """An estimator's tree parameters, with fractions of the rows and features resolved to counts."""

    impurity: int  # a constant of `criteria`
    n_thresholds: int  # random thresholds to try per feature, or 0 for all
    max_depth: int | None
    max_leaves: int | None
    min_split_rows: int
    min_leaf_rows: int
    min_leaf_weight_fraction: float  # of the tree's total weight
    min_impurity_decrease: float
    ccp_alpha: float
    features_per_tree: int
    features_per_node: int
    max_search_rows: int | None  # a larger node is split on a sample of its rows
    monotone_constraints: Ints  # by feature: -1, 0 or 1
    uses_hard_voting: bool
    balances_each_sample: bool  # whether the classes get equal total weight within each tree's sample
    category_penalty: float  # the multiple of its expected gain on noise that is deducted from a categorical split


class TargetMatrix(NamedTuple):
    """The training targets, with shape (targets, rows): `values` for regression or `classes`; the other is empty.

    The classes of all targets are numbered consecutively. Those of target t start at `class_offsets[t]`.
    """

    values: Floats2D
    classes: Int32s2D
    class_offsets: Ints

    @property
    def n_targets(self) -> int:
        return len(self.values) + len(self.classes)

    @property
    def leaf_size(self) -> int:
        """The number of values in a leaf: one for each regression target, or for each class."""
        return len(self.values) or int(self.class_offsets[-1])

    def compute_checksum(self) -> int:
        """Return a checksum of the targets. Model files store it."""
        return zlib.crc32(self.values.tobytes() + self.classes.tobytes())
