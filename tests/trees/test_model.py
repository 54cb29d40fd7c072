"""Tests of slicing, concatenation, pickling and validation of `TreeEnsemble`."""

import copy
import pickle
from dataclasses import replace

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.random_trees import (
    generate_edge_case_rows,
    generate_random_trees,
    predict_reference,
    predict_reference_leaves,
)

from boscage.trees.model import ARRAY_DTYPES, TreeEnsemble
from boscage.trees.validation import validate_trees


@pytest.mark.parametrize("has_value_rows", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(0, 5), (0, 1), (2, 4), (4, 99), (3, 3), (4, 2), (-2, 5)])
def test_slice_preserves_leaves_and_values(has_value_rows, start, stop):
    trees = generate_random_trees(0, n_outputs=3, leaf_size=2, has_value_rows=has_value_rows)
    rows = generate_edge_case_rows(trees, 300)
    ensemble = trees.slice_trees(start, stop)
    validate_trees(ensemble)
    assert_array_equal(predict_reference_leaves(ensemble, rows), predict_reference_leaves(trees, rows)[:, start:stop])
    is_in_slice = np.isin(np.repeat(range(5), [1, 2, 5, 17, 63]), range(5)[start:stop])
    assert_array_equal(
        ensemble.values[ensemble.get_leaf_value_rows()], trees.values[trees.get_leaf_value_rows()][is_in_slice]
    )
    assert_array_equal(ensemble.first_outputs, trees.first_outputs[start:stop])


@pytest.mark.parametrize("has_value_rows", [(False, False, False), (True, False, True)])
def test_concatenation_with_different_thresholds_preserves_predictions(has_value_rows):
    ensembles = [
        generate_random_trees(seed, n_outputs=3, has_value_rows=is_indirect)
        for seed, is_indirect in enumerate(has_value_rows)
    ]
    ensembles.insert(1, generate_random_trees(9, leaf_counts=(), n_outputs=3))
    concatenated = TreeEnsemble.concatenate_ensembles(ensembles)
    validate_trees(concatenated)
    rows = generate_edge_case_rows(concatenated, 500)
    expected = 0.0
    for ensemble in ensembles:
        expected = predict_reference(ensemble, rows, expected)
    assert_array_equal(predict_reference(concatenated, rows), expected)
    assert_allclose(concatenated.sum_gains_by_feature(), sum(ensemble.sum_gains_by_feature() for ensemble in ensembles))


def test_concatenating_slices_restores_ensemble():
    trees = generate_random_trees(1)
    concatenated = TreeEnsemble.concatenate_ensembles(
        [trees.slice_trees(tree, tree + 1) for tree in range(trees.n_trees)]
    )
    for name in ARRAY_DTYPES:
        assert_array_equal(getattr(concatenated, name), getattr(trees, name))


@pytest.mark.parametrize("overrides", [{"n_outputs": 3}, {"n_features": 5}, {"category_count": 0}, {"leaf_size": 2}])
def test_concatenating_incompatible_ensembles_raises_value_error(overrides):
    with pytest.raises(ValueError, match="Cannot concatenate ensembles"):
        TreeEnsemble.concatenate_ensembles(
            [generate_random_trees(0, n_outputs=2), generate_random_trees(0, **{"n_outputs": 2} | overrides)]
        )


def test_gains_are_summed_by_feature():
    trees = generate_random_trees(2, leaf_counts=(3, 2), n_features=9)
    expected = [trees.gains[trees.splits["feature"] == feature].sum() for feature in range(9)]
    assert_allclose(trees.sum_gains_by_feature(), expected, rtol=1e-6)


def test_arrays_are_read_only_after_pickle_and_memory_map(tmp_path):
    trees = generate_random_trees(3, has_value_rows=True)
    joblib.dump(trees, tmp_path / "trees")
    for restored in trees, pickle.loads(pickle.dumps(trees)), joblib.load(tmp_path / "trees", mmap_mode="r"):
        for name in ARRAY_DTYPES:
            assert_array_equal(getattr(restored, name), getattr(trees, name), strict=True)
            assert not getattr(restored, name).flags.writeable


def test_cached_value_is_built_once_for_each_key():
    trees = generate_random_trees(3)
    value = trees.get_cached("first", lambda ensemble: [ensemble.n_trees])
    assert value == [5]
    assert trees.get_cached("first", lambda _: pytest.fail("The value was built again.")) is value
    assert trees.get_cached("second", lambda _: None) is None


@pytest.mark.parametrize(
    "copy_trees", [replace, copy.copy, copy.deepcopy, lambda trees: pickle.loads(pickle.dumps(trees))]
)
def test_copy_starts_with_empty_cache(copy_trees):
    trees = generate_random_trees(3)
    trees.get_cached("key", lambda _: "original")
    assert copy_trees(trees).get_cached("key", lambda _: "copy") == "copy"
    assert trees.get_cached("key", lambda _: "rebuilt") == "original"


def replace_element(trees, name, index, value):
    """Return a copy of `trees` with `value` at `index` of the array, or of the field of `splits`, called `name`."""
    if name in ARRAY_DTYPES:
        array = getattr(trees, name).copy()
        array[index] = value
        return replace(trees, **{name: array})
    splits = trees.splits.copy()
    splits[name][index] = value
    return replace(trees, splits=splits)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        *[(name, 3, value) for name in ("feature", "test", "left", "right") for value in (-(2**31), 2**31 - 1)],
        *[(name, index, 2**62) for name in ("cut_starts", "set_starts", "split_starts") for index in (0, 1, -1)],
        ("feature", 0, 6),
        ("cuts", 0, np.nan),
        ("cuts", 0, np.inf),
        ("set_codes", 0, -1),
        ("set_codes", slice(None), 1),
        ("values", 0, np.inf),
        ("value_rows", 0, 7),
        ("value_rows", 0, -1),
        ("first_outputs", 0, 2),
        ("first_outputs", 0, -1),
    ],
)
def test_validation_rejects_invalid_element(name, index, value):
    trees = generate_random_trees(4, n_outputs=3, leaf_size=2, has_value_rows=True)
    validate_trees(trees)
    with pytest.raises(ValueError, match="damaged"):
        validate_trees(replace_element(trees, name, index, value))


def test_validation_rejects_any_single_changed_child():
    trees = generate_random_trees(5, leaf_counts=(3, 1, 6))
    for side in "left", "right":
        for index, child in enumerate(trees.splits[side]):
            for other_child in set(range(-9, 9)) - {child}:
                with pytest.raises(ValueError, match="damaged"):
                    validate_trees(replace_element(trees, side, index, other_child))


@pytest.mark.parametrize("name", ARRAY_DTYPES)
@pytest.mark.parametrize("reshape", [lambda array: array[:-1], lambda array: array[:0], lambda array: array[None]])
def test_validation_rejects_wrong_array_shape(name, reshape):
    trees = generate_random_trees(6, has_value_rows=name == "value_rows")
    with pytest.raises(ValueError, match="damaged"):
        validate_trees(replace(trees, **{name: reshape(getattr(trees, name))}))
