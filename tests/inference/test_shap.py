"""Tests of the SHAP kernels against reference Shapley values."""

import gc
import weakref
from dataclasses import replace
from fractions import Fraction
from math import comb

import numpy as np
import pytest
import scipy.sparse
from support.random_trees import generate_edge_case_rows, generate_random_trees, predict_reference
from support.reference_shap import compute_reference_shap

from boscage.data.table import DenseTable, SparseTable
from boscage.inference import shap
from boscage.parallel.thread_pool import ThreadPool
from boscage.trees.model import SPLIT_DTYPE, TreeEnsemble


def compute_shap(trees, rows, source_columns=None, n_jobs=1):
    source_columns = np.arange(trees.n_features) if source_columns is None else np.array(source_columns)
    table = (SparseTable if scipy.sparse.issparse(rows) else DenseTable).from_matrix(rows)
    explainer = shap.get_shap_explainer(trees, source_columns)
    out = np.zeros((table.n_rows, source_columns.max() + 1, trees.n_outputs))
    explainer.add_shap_values(table, out, explainer.columns, np.arange(trees.n_outputs), 1.0, n_jobs)
    return out, explainer.expected_values


def add_zeros(trees, seed=0):
    """Return a copy of `trees` in which many leaf weights and leaf values are 0."""
    rng = np.random.default_rng(seed)
    return replace(
        trees,
        leaf_weights=trees.leaf_weights * (rng.random(trees.n_leaves) < 0.5 + (np.arange(trees.n_leaves) == 0)),
        values=rng.normal(size=trees.values.shape) * (rng.random(trees.values.shape) < 0.3),
    )


SHAPES = {
    "default": {},
    "a tree for each output": {"n_outputs": 3},
    "vector leaves": {"n_outputs": 5, "leaf_size": 3, "has_value_rows": True},
    "more outputs than bits": {"n_outputs": 70, "leaf_size": 70, "leaf_counts": (9, 30)},
    "depth 150": {"leaf_counts": (151,), "is_chain": True},
    "only stumps": {"leaf_counts": (2, 2, 1)},
    "no splits": {"leaf_counts": (1, 1)},
    "no trees": {"leaf_counts": ()},
}


@pytest.mark.parametrize("transform_trees", [lambda trees: trees, add_zeros], ids=["dense", "zeros"])
@pytest.mark.parametrize("source_columns", [[0, 1, 2, 3, 4], [2, 0, 2, 1, 0]])
@pytest.mark.parametrize("shape", SHAPES)
def test_shap_values_match_reference(shape, source_columns, transform_trees):
    trees = transform_trees(generate_random_trees(1, n_features=5, **SHAPES[shape]))
    rows = generate_edge_case_rows(trees, 75)
    for actual, expected in zip(
        compute_shap(trees, rows, source_columns), compute_reference_shap(trees, rows, source_columns), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13 * np.abs(trees.values).max(initial=0))


@pytest.mark.parametrize("depth", [7, 8, 33, 60, 201])
def test_long_path_of_distinct_columns_matches_exact_fractions(depth):
    """Only the last leaf of the chain has a value. Each split sends 1/2 of the weight right, or 3/4 in long chains."""
    right_fraction = Fraction(1, 2) if depth < 100 else Fraction(3, 4)
    splits = np.zeros(depth, SPLIT_DTYPE)
    splits["feature"] = range(depth)
    splits["left"] = ~np.arange(depth)
    splits["right"] = [*range(1, depth), ~depth]
    weights = np.float32(
        [right_fraction**split_depth * (1 - right_fraction) for split_depth in range(depth)] + [right_fraction**depth]
    )
    trees = TreeEnsemble(
        n_outputs=1, categorical=[False] * depth, cut_starts=range(depth + 1), cuts=[0.5] * depth, set_starts=[0],
        set_codes=[], split_starts=[0, depth], splits=splits, missing_left=[True] * depth, log_gains=[0] * depth,
        leaf_weights=weights, values=np.eye(depth + 1)[:, -1:], value_rows=[], first_outputs=[0],
    )  # fmt: skip
    rows = np.ones((1, depth))
    # Column 0 sends the row left, which cancels the contributions of the columns that precede it in a permutation.
    rows[0, 0] = 0
    first_value = -sum(right_fraction ** (depth - known_count) for known_count in range(depth)) / depth
    other_value = sum(
        Fraction(comb(depth - 2, known_count), depth * comb(depth - 1, known_count))
        * right_fraction ** (depth - known_count - 1)
        * (1 - right_fraction)
        for known_count in range(depth - 1)
    )
    tolerance = 1e-12 if depth < 100 else 1e-6  # Powers of 3/4 are rounded in the float32 weights.
    np.testing.assert_allclose(
        compute_shap(trees, rows)[0].ravel(), [float(first_value)] + [float(other_value)] * (depth - 1), tolerance
    )


@pytest.mark.parametrize("n_features", [3, 60, 900])
def test_shap_values_are_additive_at_depth_1000(n_features):
    trees = generate_random_trees(2, leaf_counts=(1001, 300), n_features=n_features, threshold_count=3, is_chain=True)
    rng = np.random.default_rng(0)
    trees = replace(trees, values=rng.normal(size=(1301, 1)), leaf_weights=10 ** rng.uniform(-12, 12, 1301))
    rows = generate_edge_case_rows(trees, 20)
    values, expected_values = compute_shap(trees, rows)
    np.testing.assert_allclose(values.sum(axis=1) + expected_values, predict_reference(trees, rows), rtol=0, atol=1e-10)


def test_shap_values_are_independent_of_block_and_thread_count(monkeypatch):
    monkeypatch.setattr(shap, "resolve_thread_count", lambda n_jobs: n_jobs)
    monkeypatch.setattr(shap, "_MIN_WORK_FOR_THREADS", 0)
    monkeypatch.setattr(shap, "_WORK_PER_BATCH", 100)
    monkeypatch.setattr(shap, "_WORK_PER_DISPATCH", 1000)
    trees = generate_random_trees(3, leaf_counts=(40,) * 12, n_features=12, n_outputs=2)
    rows = generate_edge_case_rows(trees, 333)
    expected, expected_values = compute_shap(trees, rows)
    np.testing.assert_allclose(expected.sum(axis=1) + expected_values, predict_reference(trees, rows), atol=1e-8)
    for n_jobs, row_range in (2, slice(None)), (7, slice(None)), (3, slice(5, 22)), (1, slice(100, 101)), (1, slice(0)):
        np.testing.assert_array_equal(compute_shap(trees, rows[row_range], n_jobs=n_jobs)[0], expected[row_range])


def test_sparse_input_matches_dense_input():
    trees = generate_random_trees(4, n_features=300, threshold_count=3)
    rows = np.where(np.random.default_rng(0).random((50, 300)) < 0.2, generate_edge_case_rows(trees, 50), 0)
    np.testing.assert_array_equal(compute_shap(trees, scipy.sparse.csr_array(rows))[0], compute_shap(trees, rows)[0])


def test_shap_values_are_additive_with_invalid_leaf_weights():
    trees = generate_random_trees(5, leaf_counts=(20,))
    trees = replace(trees, leaf_weights=np.resize([np.nan, -1, np.inf, 2], 20))
    rows = generate_edge_case_rows(trees, 9)
    values, expected_values = compute_shap(trees, rows)
    np.testing.assert_allclose(values.sum(axis=1) + expected_values, predict_reference(trees, rows), atol=1e-8)


def test_explainer_cache_does_not_retain_trees():
    trees = generate_random_trees(6)
    compute_shap(trees, generate_edge_case_rows(trees, 1))
    reference = weakref.ref(trees)
    del trees
    gc.collect()
    assert reference() is None


def test_keyboard_interrupt_is_handled_between_batches(monkeypatch):
    monkeypatch.setattr(shap, "_WORK_PER_BATCH", 100)
    trees = generate_random_trees(7, leaf_counts=(200,) * 10)
    original_run = ThreadPool.run

    def run_and_interrupt(*arguments):
        original_run(*arguments)
        raise KeyboardInterrupt

    rows = generate_edge_case_rows(trees, 9)
    expected = compute_shap(trees, rows)[0]
    explainer = shap.get_shap_explainer(trees, np.arange(6))
    partial_values = np.zeros_like(expected)
    with monkeypatch.context() as patch:
        patch.setattr(ThreadPool, "run", run_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            explainer.add_shap_values(
                DenseTable.from_matrix(rows), partial_values, explainer.columns, np.arange(1), 1.0, 2
            )
    assert partial_values.any()
    assert not np.allclose(partial_values, expected)
    np.testing.assert_array_equal(compute_shap(trees, rows)[0], expected)
