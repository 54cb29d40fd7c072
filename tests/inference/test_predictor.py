"""Tests of the inference engines against the reference prediction."""

import gc
import multiprocessing
import os
import pickle
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from support.random_trees import (
    convert_sklearn_trees,
    generate_edge_case_rows,
    generate_random_trees,
    predict_reference,
    predict_reference_leaves,
)

from boscage.data.table import DenseTable, SparseTable
from boscage.inference import predictor
from boscage.inference.bitsliced_plan import BitslicedPlan
from boscage.inference.engine_selection import InferenceEngine
from boscage.inference.hybrid import HybridPlan, compute_weight_fractions, select_top_splits
from boscage.inference.predictor import add_predictions, predict, predict_leaf_indices, predict_row
from boscage.inference.traversal_plan import TraversalPlan
from boscage.numerics.bin_lookup import build_bin_lookup_table
from boscage.parallel import parallel_for
from boscage.trees.model import SPLIT_DTYPE
from boscage.trees.validation import validate_trees

MODELS = {
    "mixed": {},
    "numeric": {"category_count": 0},
    "single leaves": {"leaf_counts": (1, 1, 1, 1, 1)},
    "one stump": {"leaf_counts": (2,)},
    "every size": {"leaf_counts": (*range(1, 35), 64, 65, 128, 129, 255, 256)},
    "two-byte leaf codes": {
        "leaf_counts": (257, 3, 512, 513, 2048),
        "n_outputs": 5,
        "leaf_size": 5,
        "has_value_rows": True,
    },
    "chains": {"leaf_counts": (256, 40, 3, 9), "is_chain": True},
    "more trees than cursors": {"leaf_counts": (3, 1) * 150, "category_count": 0},
    "thousands of thresholds": {"leaf_counts": (200,) * 12, "n_features": 2, "threshold_count": 3000},
    "few thresholds": {"leaf_counts": (12,) * 70, "n_features": 19, "threshold_count": 4, "category_count": 3},
    "large sets": {"leaf_counts": (100,) * 8, "n_features": 3, "category_count": 700},
    "large codes": {"category_count": 2**31},
    "unused columns": {"leaf_counts": (4,) * 6, "n_features": 1500, "threshold_count": 3},
    "a tree for each class": {"leaf_counts": (9,) * 23, "n_outputs": 5},
    "vector leaves": {"n_outputs": 11, "leaf_size": 11, "has_value_rows": True},
    "overlapping outputs": {"leaf_counts": (6,) * 15, "n_outputs": 7, "leaf_size": 5},
}


def assert_same_bits(actual, expected):
    assert_array_equal(actual, expected, strict=True)
    assert_array_equal(np.signbit(actual), np.signbit(expected))


def create_hybrid_plan(trees, top_leaf_count=256):
    return HybridPlan(
        trees, TraversalPlan(trees), select_top_splits(trees, compute_weight_fractions(trees), top_leaf_count)
    )


def create_tables(rows):
    return DenseTable.from_matrix(rows), SparseTable.from_matrix(scipy.sparse.csr_array(rows))


@pytest.mark.parametrize("create_plan", [TraversalPlan, BitslicedPlan, create_hybrid_plan])
@pytest.mark.parametrize("name", MODELS)
def test_engine_is_bit_identical_to_reference(name, create_plan):
    for seed, missing_fraction in enumerate([0.05, 0.0]):
        trees = generate_random_trees(seed, **MODELS[name])
        rows = generate_edge_case_rows(trees, 600, seed, missing_fraction)
        rows[np.random.default_rng(seed).random(rows.shape) < 0.2] = 0
        expected = predict_reference(trees, rows, 0.1)
        engine = InferenceEngine(create_plan(trees), row_cost=1)
        for row_count in 600, 1, 65, 513:
            for table in create_tables(rows[:row_count]):
                out = np.full((row_count, trees.n_outputs), 0.1)
                engine.run(table, out, 1)
                assert_same_bits(out, expected[:row_count])


@pytest.mark.parametrize("name", MODELS)
def test_predict_row_is_bit_identical_to_reference(name):
    for seed, missing_fraction in enumerate([0.05, 0.0]):
        trees = generate_random_trees(seed, **MODELS[name])
        rows = generate_edge_case_rows(trees, 100, seed, missing_fraction)
        assert_same_bits(np.vstack([predict_row(trees, row, 0.1) for row in rows]), predict_reference(trees, rows, 0.1))


@pytest.mark.parametrize("threshold_count", [*range(1, 18), 30, 31, 32, *range(252, 258), 511, 70_000])
def test_bitsliced_engine_distinguishes_adjacent_thresholds(threshold_count):
    splits = np.array([(0, threshold_index, ~0, ~1) for threshold_index in range(threshold_count)], SPLIT_DTYPE)
    stumps = replace(
        generate_random_trees(0, (2,), n_features=1),
        cuts=np.arange(threshold_count),
        cut_starts=[0, threshold_count],
        splits=splits,
        split_starts=np.arange(threshold_count + 1),
        missing_left=np.arange(threshold_count) % 3 == 0,
        values=np.tile([[0.0], [1.0]], (threshold_count, 1)),
        first_outputs=np.zeros(threshold_count),
    )
    values = np.append(np.linspace(-1, threshold_count, 1000).round(), np.nan)
    out = np.zeros((len(values), 1))
    InferenceEngine(BitslicedPlan(stumps), row_cost=1).run(DenseTable.from_matrix(values[:, None]), out, 1)
    assert_array_equal(
        out[:, 0], np.nan_to_num(values.clip(0, threshold_count), nan=np.count_nonzero(~stumps.missing_left))
    )


@pytest.mark.parametrize("leaf_counts", [(), (1,), (257, 5, 5, 5), (2049, 5, 5, 5), (3000, 1), (20,) * 9])
@pytest.mark.parametrize("row_count", [0, 1, 1100])
def test_predictions_and_leaf_indices_match_reference_for_any_size(leaf_counts, row_count):
    trees = generate_random_trees(1, leaf_counts, n_outputs=2)
    rows = generate_edge_case_rows(trees, row_count)
    base_scores = np.array([-0.0, 3.5])
    for table in create_tables(rows):
        assert_same_bits(predict(trees, table, base_scores, None), predict_reference(trees, rows, base_scores))
        assert_array_equal(predict_leaf_indices(trees, table, None), predict_reference_leaves(trees, rows), strict=True)


@pytest.mark.parametrize("weights", [None, 0, np.nan, np.inf, -1])
@pytest.mark.parametrize("shape", [{}, {"is_chain": True}, {"n_features": 2000, "threshold_count": 2}])
def test_hybrid_engine_matches_reference(weights, shape, monkeypatch):
    monkeypatch.setattr("boscage.inference.hybrid._MAX_RETAINED_BLOCKS", 2)
    monkeypatch.setattr("boscage.inference.traversal_plan._SPLITS_PER_GROUP", 600)
    trees = generate_random_trees(11, (900, 1, 256, 257, 2), n_outputs=2, has_value_rows=True, **shape)
    if weights is not None:
        trees = replace(trees, leaf_weights=np.full(trees.n_leaves, weights))
    rows = generate_edge_case_rows(trees, 1300)
    expected = predict_reference(trees, rows)
    for table in create_tables(rows):
        for top_leaf_count in 256, 600:
            out = np.zeros((1300, 2))
            InferenceEngine(create_hybrid_plan(trees, top_leaf_count), row_cost=1).run(table, out, 1)
            assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("leaf_counts", "expected_plan"),
    [((30,) * 50, BitslicedPlan), ((600,) * 8, BitslicedPlan), ((3000,) * 4, HybridPlan)],
)
def test_traversal_is_used_until_faster_plan_is_amortized(leaf_counts, expected_plan):
    trees = generate_random_trees(1, leaf_counts, category_count=0)
    rows = generate_edge_case_rows(trees, 500)
    plans = [type(predictor._select_engine(trees, DenseTable.from_matrix(rows)).plan) for _ in range(50)]
    assert (plans[0], plans[-1]) == (TraversalPlan, expected_plan)
    assert_array_equal(
        predict_leaf_indices(trees, DenseTable.from_matrix(rows), 1), predict_reference_leaves(trees, rows)
    )
    assert_same_bits(predict(trees, DenseTable.from_matrix(rows), np.zeros(1), 1), predict_reference(trees, rows))


@pytest.mark.parametrize("last_diagonal_value", [1.0, 0.0, 0.5])
def test_one_hot_leaves_match_reference(last_diagonal_value):
    trees = generate_random_trees(3, (40,) * 5, n_outputs=12, leaf_size=10)
    values = np.vstack([np.eye(10), trees.values[:5]])
    values[9, 9] = last_diagonal_value
    trees = replace(trees, values=values, value_rows=np.arange(200) % 15)
    rows = generate_edge_case_rows(trees, 50)
    assert_same_bits(predict(trees, DenseTable.from_matrix(rows), np.zeros(12), 1), predict_reference(trees, rows))


def test_sum_of_negative_zeros_is_negative_zero():
    trees = generate_random_trees(2)
    trees = replace(trees, values=np.full_like(trees.values, -0.0))
    assert np.signbit(
        predict(trees, DenseTable.from_matrix(generate_edge_case_rows(trees, 600)), np.array([-0.0]), 1)
    ).all()


@pytest.mark.parametrize("row_count", [2, 600])
def test_values_of_every_dtype_are_compared_as_float64(row_count):
    rng = np.random.default_rng(3)
    columns = [
        rng.normal(size=600).astype(np.float32),
        rng.normal(size=1200)[::-2],
        rng.integers(256, size=600).astype(np.uint8),
        rng.integers(2**24, 2**24 + 9, 600).astype(np.int32),
        rng.integers(2**53 - 9, 2**53 + 9, 600),
    ]
    rows = np.column_stack([column.astype(np.float64) for column in columns])
    thresholds = [np.unique([column, np.nextafter(column, 0)])[:8] for column in rows[:4].T]
    trees = generate_random_trees(3, (30,) * 8, n_features=5, category_count=0, threshold_count=1)
    splits = trees.splits.copy()
    splits["test"] = rng.integers(3, size=len(splits))
    trees = replace(
        trees, splits=splits, cuts=np.concatenate(thresholds), cut_starts=np.cumsum([0, *map(len, thresholds)])
    )
    table = DenseTable.from_columns([column[:row_count] for column in columns])
    assert_same_bits(predict(trees, table, np.zeros(1), 1), predict_reference(trees, rows[:row_count]))


@pytest.mark.parametrize("max_leaf_nodes", [40, None])
def test_converted_sklearn_forest_matches_predict_proba(max_leaf_nodes):
    rng = np.random.default_rng(4)
    rows = np.where(rng.random((1500, 5)) < 0.1, np.nan, rng.normal(size=(1500, 5))).astype(np.float32)
    forest = RandomForestClassifier(5, max_leaf_nodes=max_leaf_nodes, random_state=0)
    forest.fit(rows, rng.integers(3, size=1500))
    trees = convert_sklearn_trees(forest.estimators_)
    validate_trees(trees)
    assert_allclose(predict(trees, DenseTable.from_matrix(rows), np.zeros(3), 1) / 5, forest.predict_proba(rows))


@pytest.mark.parametrize("order", ["C", "F"])
def test_adding_consecutive_slices_matches_full_ensemble(order):
    trees = generate_random_trees(5, (12,) * 9, n_outputs=3)
    rows = generate_edge_case_rows(trees, 600)
    out = np.ones((600, 3), order=order)
    for start, stop in (0, 1), (1, 1), (1, 8), (8, 9):
        add_predictions(trees.slice_trees(start, stop), DenseTable.from_matrix(rows), out, 1)
    assert_same_bits(out, predict_reference(trees, rows, 1.0))


def test_mismatched_shapes_raise_value_error():
    trees = generate_random_trees(0)
    table = DenseTable.from_matrix(np.zeros((3, 6)))
    with pytest.raises(ValueError, match="6 columns, but the table has 5"):
        predict(trees, DenseTable.from_matrix(np.zeros((3, 5))), np.zeros(1), 1)
    for out in np.zeros((2, 1)), np.zeros(3), np.zeros((3, 1), np.float32):
        with pytest.raises(ValueError, match="out must be"):
            add_predictions(trees, table, out, 1)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7])
@pytest.mark.parametrize("leaf_counts", [(300, 4), (300,) * 4, (2100,) * 4, (20,) * 6])
def test_predictions_are_independent_of_thread_count(monkeypatch, leaf_counts, thread_count):
    monkeypatch.setattr(parallel_for, "_MIN_COST_PER_THREAD", 1)
    monkeypatch.setattr(parallel_for, "resolve_thread_count", lambda n_jobs: n_jobs)
    trees = generate_random_trees(6, leaf_counts)
    rows = generate_edge_case_rows(trees, 5000)
    for table in create_tables(rows):
        assert_same_bits(predict(trees, table, np.zeros(1), thread_count), predict_reference(trees, rows))
        assert_array_equal(predict_leaf_indices(trees, table, thread_count), predict_reference_leaves(trees, rows))


def test_keyboard_interrupt_stops_all_threads(monkeypatch):
    monkeypatch.setattr(parallel_for, "resolve_thread_count", lambda n_jobs: n_jobs)
    trees = generate_random_trees(6, (300,))
    interrupted = threading.Event()
    chunks = []

    def add_rows(*arguments):
        chunks.append(arguments)
        if threading.get_ident() == threading.main_thread().ident:
            interrupted.set()
            raise KeyboardInterrupt
        interrupted.wait()
        time.sleep(0.05)

    monkeypatch.setattr(InferenceEngine, "add_rows", add_rows)
    with pytest.raises(KeyboardInterrupt):
        predict(trees, DenseTable.from_matrix(np.zeros((100_000, 6))), np.zeros(1), 3)
    assert len(chunks) <= 3


def test_worker_thread_exception_propagates_to_caller(monkeypatch):
    monkeypatch.setattr(parallel_for, "resolve_thread_count", lambda n_jobs: n_jobs)
    caller_id = threading.get_ident()
    has_failed = threading.Event()

    def process_rows(start, stop):
        if threading.get_ident() != caller_id:
            has_failed.set()
            raise IndexError("worker failed")
        has_failed.wait()

    with pytest.raises(IndexError, match="worker failed"):
        parallel_for.run_row_chunks(process_rows, 1000, 10**5, 1, 100, 2)


def test_caller_processes_all_chunks_if_threads_never_start(monkeypatch):
    monkeypatch.setattr(parallel_for, "resolve_thread_count", lambda n_jobs: n_jobs)
    monkeypatch.setattr(parallel_for, "start_new_thread", lambda function, arguments: None)
    rows = []
    parallel_for.run_row_chunks(lambda start, stop: rows.extend(range(start, stop)), 1000, 10**5, 7, 100, 3)
    assert rows == list(range(1000))


@pytest.mark.parametrize("sign", [1, -1, [1, -1] * 100])
def test_symlog_bounds_search_width_of_skewed_thresholds(sign):
    thresholds = np.sort(sign * np.exp(2 * scipy.stats.norm.ppf(np.linspace(0.1, 0.995, 200))))
    assert build_bin_lookup_table(1, np.array([0]), np.array([0, 200]), thresholds).search_widths[0] <= 8


def test_predict_is_thread_safe():
    trees = generate_random_trees(7, (30,) * 20)
    rows = generate_edge_case_rows(trees, 3000)
    expected = predict_reference(trees, rows)
    batches = [slice(start, start + (2, 2000)[start % 2]) for start in range(200)]
    with ThreadPoolExecutor(8) as executor:
        results = executor.map(
            lambda batch: predict(trees, DenseTable.from_matrix(rows[batch]), np.zeros(1), 1), batches
        )
    for batch, result in zip(batches, results, strict=True):
        assert_same_bits(result, expected[batch])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_process_matches_parent_predictions(monkeypatch):
    monkeypatch.setattr(parallel_for, "_MIN_COST_PER_THREAD", 1)
    trees = generate_random_trees(8)
    arguments = trees, DenseTable.from_matrix(generate_edge_case_rows(trees, 5000)), np.zeros(1), 2
    expected = predict(*arguments)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same_bits(predict(*arguments), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_prediction_cache_is_not_pickled_and_does_not_retain_trees():
    trees = generate_random_trees(9)
    original_pickle = pickle.dumps(trees)
    reference = weakref.ref(trees)
    predict(trees, DenseTable.from_matrix(generate_edge_case_rows(trees, 600)), np.zeros(1), 1)
    assert pickle.dumps(trees) == original_pickle
    del trees
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("leaf_counts", [(20,) * 8, (400,)])
def test_wide_sparse_table_is_not_densified(leaf_counts):
    narrow = generate_random_trees(10, leaf_counts, n_features=10, category_count=0)
    rows = np.where(np.random.default_rng(0).random((4000, 10)) < 0.3, generate_edge_case_rows(narrow, 4000), 0)
    splits = narrow.splits.copy()
    splits["feature"] *= 10_000
    counts = np.zeros(100_000, int)
    counts[::10_000] = np.diff(narrow.cut_starts)
    wide = replace(narrow, splits=splits, categorical=np.zeros(100_000), cut_starts=np.cumsum([0, *counts]))
    matrix = scipy.sparse.csr_array(rows)
    table = SparseTable.from_matrix(
        scipy.sparse.csr_array((matrix.data, matrix.indices * 10_000, matrix.indptr), (4000, 100_000))
    )
    assert_same_bits(predict(wide, table, np.zeros(1), 1), predict_reference(narrow, rows))
    tracemalloc.start()
    predict(replace(wide), table, np.zeros(1), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
