"""The tree ensemble model, which stores any number of trees in a few flat arrays.

cut     A threshold of a numeric feature. A row goes left if its value is at most the threshold.
set     The category codes that go left at a split. Every other code goes right.
split   A feature, a test and two children. The test is the index of a threshold within the feature, or of a set. A
        non-negative child is a later split of the same tree, whose root is split 0. A negative child is `~leaf`.
leaf    A row of `values`, whose `leaf_size` numbers are added to the outputs from the tree's first output on.

An array named `*_starts` holds the offsets that divide another array into segments: segment `i` is
`starts[i]:starts[i + 1]`. The field names are also the keys in model files, so they must not change.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from boscage.utils.offsets import compute_offsets, compute_segment_ids, gather_segments

Value = TypeVar("Value")

SPLIT_DTYPE = np.dtype([("feature", np.int32), ("test", np.int32), ("left", np.int32), ("right", np.int32)])

ARRAY_DTYPES: dict[str, Any] = {
    "categorical": np.bool_,
    "cut_starts": np.int64,
    "cuts": np.float64,
    "set_starts": np.int64,
    "set_codes": np.int32,
    "split_starts": np.int64,
    "splits": SPLIT_DTYPE,
    "missing_left": np.bool_,
    "log_gains": np.float32,
    "leaf_weights": np.float32,
    "values": np.float64,
    "value_rows": np.int32,
    "first_outputs": np.int32,
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TreeEnsemble:
    """An immutable sequence of trees.

    Kernels do not check its indices, so trees from an external source must pass `validation.validate_trees`.
    """

    n_outputs: int
    categorical: NDArray[np.bool_]  # Indexed by feature.
    cut_starts: NDArray[np.int64]
    cuts: NDArray[np.float64]  # Strictly ascending within a feature. Some may be unused.
    set_starts: NDArray[np.int64]
    set_codes: NDArray[np.int32]  # Strictly ascending within a set.
    split_starts: NDArray[np.int64]  # A tree has one more leaf than it has splits.
    splits: NDArray[np.void]
    missing_left: NDArray[np.bool_]  # Indexed by split.
    log_gains: NDArray[np.float32]  # Indexed by split. The gain itself can exceed the range of float32.
    leaf_weights: NDArray[np.float32]
    values: NDArray[np.float64]
    value_rows: NDArray[np.int32]  # Each leaf's row of `values`, which leaves can share. If empty, leaf i has row i.
    first_outputs: NDArray[np.int32]  # Indexed by tree.

    def __post_init__(self) -> None:
        """Convert each array to an aligned, C-contiguous, read-only array of its declared dtype."""
        for name, dtype in ARRAY_DTYPES.items():
            array = np.asarray(getattr(self, name), dtype, "C")
            array = array.view() if array.flags.aligned else array.copy()
            array.setflags(write=False)
            vars(self)[name] = array
        vars(self)["n_outputs"] = int(self.n_outputs)
        # The cache is not a field, so neither `__getstate__` nor `dataclasses.replace` copies it.
        vars(self)["_cache"] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("n_outputs", *ARRAY_DTYPES)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __repr__(self) -> str:
        return f"<TreeEnsemble: {self.n_trees} trees, {self.n_leaves} leaves, {self.n_features} features>"

    @property
    def n_trees(self) -> int:
        return len(self.first_outputs)

    @property
    def n_features(self) -> int:
        return len(self.categorical)

    @property
    def n_leaves(self) -> int:
        return len(self.splits) + self.n_trees

    @property
    def leaf_size(self) -> int:
        return self.values.shape[1]

    @property
    def leaf_offsets(self) -> NDArray[np.int64]:
        return self.split_starts + np.arange(self.n_trees + 1)

    @property
    def gains(self) -> NDArray[np.float64]:
        return np.exp(self.log_gains, dtype=np.float64)

    def get_cached(self, key: Hashable, build: Callable[[TreeEnsemble], Value]) -> Value:
        """Return the value cached under `key`, storing `build(self)` there on first use.

        Pickles and copies start with an empty cache. Concurrent threads may each call `build`, but all receive the
        same value. A value that refers to the ensemble delays its release until the next garbage collection.
        """
        cache = self.__dict__["_cache"]
        if key not in cache:
            cache.setdefault(key, build(self))
        return cache[key]

    def get_leaf_value_rows(self) -> NDArray[np.int32]:
        """Return each leaf's row of `values`, also if `value_rows` is empty."""
        return self.value_rows if len(self.value_rows) else np.arange(self.n_leaves, dtype=np.int32)

    def sum_gains_by_feature(self) -> NDArray[np.float64]:
        return np.bincount(self.splits["feature"], self.gains, self.n_features).astype(np.float64)

    def find_category_codes(self) -> dict[int, NDArray[np.int64]]:
        """Return the sorted codes that occur in the sets of each categorical feature that has a split."""
        features = self._compute_set_code_features()
        return {
            feature: np.flatnonzero(np.bincount(self.set_codes[features == feature]))
            for feature in np.flatnonzero(np.bincount(features + 1)[1:]).tolist()
        }

    def replace_category_codes(self, new_codes_by_feature: Mapping[int, NDArray[np.int64]]) -> TreeEnsemble:
        """Return the trees with each code `c` of a feature replaced by `new_codes[c]`, which must keep their order."""
        features = self._compute_set_code_features()
        set_codes = self.set_codes.copy()
        for feature, new_codes in new_codes_by_feature.items():
            has_feature = features == feature
            set_codes[has_feature] = new_codes[set_codes[has_feature]]
        return replace(self, set_codes=set_codes)

    def _compute_set_code_features(self) -> NDArray[np.int32]:
        """Return the feature of each element of `set_codes`, or -1 if no split uses its set.

        Training never shares a set between features.
        """
        splits = self.splits[self.categorical[self.splits["feature"]]]
        set_features = np.full(len(self.set_starts) - 1, -1, np.int32)
        set_features[splits["test"]] = splits["feature"]
        return set_features.repeat(np.diff(self.set_starts))

    def expand_category_codes(self, old_codes_by_feature: Mapping[int, NDArray[np.int64]]) -> TreeEnsemble:
        """Return trees that route each code `c` of a feature as these trees route `old_codes[c]`."""
        splits = self.splits[self.categorical[self.splits["feature"]]]
        sets = np.split(self.set_codes, self.set_starts[1:-1])
        for set_index, feature in dict(zip(splits["test"].tolist(), splits["feature"].tolist(), strict=True)).items():
            if feature in old_codes_by_feature:
                is_member = np.isin(old_codes_by_feature[feature], sets[set_index])
                sets[set_index] = np.flatnonzero(is_member).astype(np.int32)
        set_starts = compute_offsets(np.array([len(codes) for codes in sets]))[: len(self.set_starts)]
        return replace(self, set_starts=set_starts, set_codes=np.concatenate(sets))

    def slice_trees(self, start: int, stop: int) -> TreeEnsemble:
        """Return the trees `[start:stop]` with only the sets and values that they use. Other arrays are shared."""
        start, stop, _ = slice(start, stop).indices(self.n_trees)
        stop = max(start, stop)
        first_split, stop_split = self.split_starts[start], self.split_starts[stop]
        split_range = slice(first_split, stop_split)
        leaf_range = slice(first_split + start, stop_split + stop)
        values = self.values[leaf_range]
        value_rows: NDArray[np.integer] = self.value_rows
        if len(value_rows):
            used_rows, value_rows = np.unique(value_rows[leaf_range], return_inverse=True)
            values = self.values[used_rows]
        splits = self.splits[split_range]
        set_offsets, set_codes = self.set_starts, self.set_codes
        if len(set_offsets) > 1:
            splits = splits.copy()
            is_categorical = self.categorical[splits["feature"]]
            used_sets, splits["test"][is_categorical] = np.unique(splits["test"][is_categorical], return_inverse=True)
            set_offsets, code_indices = gather_segments(set_offsets, used_sets)
            set_codes = set_codes[code_indices]
        return replace(
            self,
            set_starts=set_offsets,
            set_codes=set_codes,
            split_starts=self.split_starts[start : stop + 1] - first_split,
            splits=splits,
            missing_left=self.missing_left[split_range],
            log_gains=self.log_gains[split_range],
            leaf_weights=self.leaf_weights[leaf_range],
            values=values,
            value_rows=value_rows.astype(np.int32),
            first_outputs=self.first_outputs[start:stop],
        )

    @classmethod
    def concatenate_ensembles(cls, ensembles: Sequence[TreeEnsemble]) -> TreeEnsemble:
        """Return the trees of all `ensembles`, in order. The ensembles may have different thresholds."""
        schemas = {(trees.n_outputs, trees.categorical.tobytes()) for trees in ensembles}
        if len(schemas) != 1:
            raise ValueError(
                "Cannot concatenate ensembles: they must have exactly one combination of n_outputs and categorical; "
                f"got {len(schemas)}."
            )
        ensembles = [trees for trees in ensembles if trees.n_trees] or ensembles[:1]
        leaf_sizes = {trees.leaf_size for trees in ensembles}
        if len(leaf_sizes) != 1:
            raise ValueError(f"Cannot concatenate ensembles: leaf_size must be equal; got {sorted(leaf_sizes)}.")
        threshold_offsets, thresholds, index_maps = _merge_thresholds(ensembles)
        splits = np.concatenate([trees.splits for trees in ensembles])
        value_rows: list[NDArray[np.int32]] = []
        split_count = set_count = value_row_count = 0
        for trees, index_map in zip(ensembles, index_maps, strict=True):
            tests = splits["test"][split_count : split_count + len(trees.splits)]
            is_categorical = trees.categorical[trees.splits["feature"]]
            numeric_features = trees.splits["feature"][~is_categorical]
            old_indices = trees.cut_starts[numeric_features] + tests[~is_categorical]
            tests[~is_categorical] = index_map[old_indices] - threshold_offsets[numeric_features]
            tests[is_categorical] += set_count
            value_rows.append(trees.get_leaf_value_rows() + value_row_count)
            split_count += len(trees.splits)
            set_count += len(trees.set_starts) - 1
            value_row_count += len(trees.values)
        has_value_rows = any(len(trees.value_rows) for trees in ensembles)
        unchanged_fields = ("set_codes", "missing_left", "log_gains", "leaf_weights", "values", "first_outputs")
        return cls(
            n_outputs=ensembles[0].n_outputs,
            categorical=ensembles[0].categorical,
            cut_starts=threshold_offsets,
            cuts=thresholds,
            set_starts=compute_offsets(np.concatenate([np.diff(trees.set_starts) for trees in ensembles])),
            split_starts=compute_offsets(np.concatenate([np.diff(trees.split_starts) for trees in ensembles])),
            splits=splits,
            value_rows=np.concatenate(value_rows) if has_value_rows else np.empty(0, np.int32),
            **{name: np.concatenate([getattr(trees, name) for trees in ensembles]) for name in unchanged_fields},
        )


def _merge_thresholds(
    ensembles: Sequence[TreeEnsemble],
) -> tuple[NDArray[np.int64], NDArray[np.float64], list[NDArray[np.int64]]]:
    """Return the offsets and values of the union of all thresholds, and each ensemble's indices into that union."""
    first = ensembles[0]
    if all(
        np.array_equal(trees.cut_starts, first.cut_starts) and np.array_equal(trees.cuts, first.cuts)
        for trees in ensembles
    ):
        return first.cut_starts, first.cuts, [np.arange(len(first.cuts))] * len(ensembles)
    unique_values, ranks = np.unique(np.concatenate([trees.cuts for trees in ensembles]), return_inverse=True)
    features = np.concatenate([compute_segment_ids(trees.cut_starts) for trees in ensembles])
    # The keys sort by feature, then by threshold.
    keys, merged_indices = np.unique(features * len(unique_values) + ranks, return_inverse=True)
    offsets = np.searchsorted(keys, np.arange(first.n_features + 1) * len(unique_values))
    index_maps = np.split(merged_indices, np.cumsum([len(trees.cuts) for trees in ensembles[:-1]]))
    return offsets, unique_values[keys % len(unique_values)], index_maps
