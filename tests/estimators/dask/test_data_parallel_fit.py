"""Test that data-parallel boosting produces the same model file as a local fit."""

import threading

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from support.dask_data import make_numeric_regression, make_sorted_classification, save_to_bytes, to_dask

from boscage import GradientBoostingClassifier, GradientBoostingRegressor
from boscage.training import bin_mapper

FIXED_PARAMS = {"n_estimators": 6, "learning_rate": 0.3, "early_stopping": False, "random_state": 0}


def assert_matches_local_fit(model, directory, X, y, boundaries=(700, 700, 1500, 1510), **row_arguments):
    local_model = clone(model).fit(X, y, **row_arguments)
    model.fit(
        to_dask(X, *boundaries),
        to_dask(y, *boundaries),
        **{name: to_dask(values, *boundaries) for name, values in row_arguments.items()},
    )
    assert save_to_bytes(model, directory) == save_to_bytes(local_model, directory)


@pytest.mark.parametrize("boundaries", [(), (1,), (1000, 2000), (5, 5, 900, 1700, 1701, 2999)])
def test_model_matches_local_fit_for_any_partitioning(client, tmp_path, boundaries):
    X, y = make_numeric_regression()
    model = GradientBoostingClassifier(**FIXED_PARAMS, subsample=0.6, colsample_bytree=0.7, colsample_bynode=0.7)
    assert_matches_local_fit(model, tmp_path, X, y > 0, boundaries)


@pytest.mark.parametrize(
    "parameters",
    [
        {"monotonic_cst": [1, 0, -1, 0, 0, 0], "reg_alpha": 0.5, "max_leaf_nodes": None, "min_samples_leaf": 5},
        {"loss": "absolute_error", "subsample": 0.5},
        {"loss": "quantile", "quantile": [0.1, 0.7], "n_estimators": 2},
        {"loss": "quantile", "quantile": 0.9, "n_estimators": 2, "early_stopping": True, "n_folds": 1},
        {"loss": "huber", "n_estimators": 3},
        {"loss": "poisson", "line_search": True, "n_estimators": 3},
        {"loss": lambda y, scores: np.tanh(scores - y), "n_estimators": 3},
    ],
    ids=lambda parameters: str(getattr(parameters.get("loss"), "__name__", parameters.get("loss"))),
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_each_loss_matches_local_fit(client, tmp_path, parameters, is_weighted):
    X, y = make_numeric_regression(2000)
    weights = np.random.default_rng(1).lognormal(sigma=3, size=len(y)) * (np.arange(len(y)) >= 700)
    y = np.round(np.abs(y) if parameters.get("loss") == "poisson" else y, 1)
    row_arguments = {"sample_weight": weights} if is_weighted else {}
    assert_matches_local_fit(GradientBoostingRegressor(**FIXED_PARAMS | parameters), tmp_path, X, y, **row_arguments)


def test_default_parameters_match_local_fit_on_sorted_mixed_data(client, tmp_path):
    frame, labels = make_sorted_classification()
    model = GradientBoostingClassifier(random_state=0, class_weight="balanced", learning_rate=0.5, n_folds=2)
    assert_matches_local_fit(model, tmp_path, frame, labels, sample_weight=1 + frame["size"].abs())
    assert len(model.derived_.source_columns)
    assert len(model.validation_loss_) > 2


def test_groups_and_exposure_match_local_fit(client, tmp_path):
    X, y = make_numeric_regression(2000)
    model = GradientBoostingRegressor(loss="poisson", n_estimators=4, n_folds=1, random_state=0)
    assert_matches_local_fit(
        model, tmp_path, X, y**2, groups=np.arange(2000) // 9 % 150, exposure=np.linspace(1, 2, 2000)
    )


def test_bin_sample_and_unsampled_indicator_column_match_local_fit(client, tmp_path, monkeypatch):
    monkeypatch.setattr(bin_mapper, "SAMPLE_ROWS", 50)
    X, y = make_numeric_regression()
    unsampled_rows = np.setdiff1d(np.arange(2000, 2030), bin_mapper.sample_rows(3000, None, 50))
    X[:, 5] = 0
    X[unsampled_rows, 5] = 1
    y[unsampled_rows] = 50
    model = GradientBoostingRegressor(**FIXED_PARAMS)
    assert_matches_local_fit(model, tmp_path, X, y)
    assert model.feature_importances_[5] > 0.5


@pytest.mark.parametrize("convert_input", [np.asarray, scipy.sparse.csr_array])
def test_one_hot_columns_constant_within_partitions_match_local_fit(client, tmp_path, convert_input):
    categories = np.arange(3000) // 100
    assert_matches_local_fit(
        GradientBoostingRegressor(**FIXED_PARAMS),
        tmp_path,
        convert_input(np.eye(30)[categories]),
        np.sin(categories),
        (100, 1500),
    )


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_multiclass_wide_sparse_data_matches_local_fit(client, tmp_path, strategy):
    X = scipy.sparse.random(2000, 1000, density=0.01, format="csr", random_state=0)
    model = GradientBoostingClassifier(
        **FIXED_PARAMS, min_samples_leaf=5, colsample_bynode=0.5, multi_strategy=strategy
    )
    labels = np.digitize(X @ np.sin(np.arange(1000)), [-0.5, 0, 0.5])
    weights = np.linspace(1, 2, 2000)
    assert_matches_local_fit(model.set_params(n_estimators=2), tmp_path, X, labels, (900,), sample_weight=weights)


def test_any_rank_count_matches_local_fit(client, tmp_path):
    client.cluster.scale(6)
    client.wait_for_workers(6)
    for rank_count in 4, 6:
        assert_matches_local_fit(
            GradientBoostingRegressor(**FIXED_PARAMS),
            tmp_path,
            *make_numeric_regression(),
            range(0, 3000, 3000 // rank_count),
        )


@pytest.mark.parametrize("convert_input", [np.asarray, lambda table: to_dask(table, 100)])
def test_eval_set_may_be_in_memory_or_distributed(client, tmp_path, convert_input):
    X, y = make_numeric_regression()
    eval_set = make_numeric_regression(300, seed=1)
    model = GradientBoostingRegressor(learning_rate=1.0, n_iter_no_change=2, random_state=0)
    local_model = clone(model).fit(X, y, eval_set=eval_set)
    model.fit(to_dask(X, 1000, 2000), to_dask(y, 1000, 2000), eval_set=tuple(map(convert_input, eval_set)))
    assert save_to_bytes(model, tmp_path) == save_to_bytes(local_model, tmp_path)


def test_y_may_be_in_memory_or_partitioned_differently(client, tmp_path):
    X, y = make_numeric_regression()
    expected = save_to_bytes(GradientBoostingRegressor(**FIXED_PARAMS).fit(X, y), tmp_path)
    for targets in y, list(y), to_dask(y, 2000), to_dask(y, 10, 20, 30):
        model = GradientBoostingRegressor(**FIXED_PARAMS).fit(to_dask(X, 1000).rechunk({1: 4}), targets)
        assert save_to_bytes(model, tmp_path) == expected
    with pytest.raises(ValueError, match="X has 3,000 rows, but y has 2,999"):
        model.fit(to_dask(X, 1000), y[1:])


def test_warm_start_continues_local_fit(client, tmp_path):
    X, y = make_numeric_regression()
    models = [
        GradientBoostingRegressor(**FIXED_PARAMS, warm_start=True).fit(X, y).set_params(n_estimators=9)
        for _ in range(2)
    ]
    assert save_to_bytes(models[0].fit(to_dask(X, 1000), to_dask(y, 1000)), tmp_path) == save_to_bytes(
        models[1].fit(X, y), tmp_path
    )


def test_callbacks_and_progress_bar_run_in_client(client, capsys):
    X, y = make_numeric_regression()
    calls = []

    def record_iteration(iteration):
        calls.append((iteration.number, threading.current_thread()))
        return iteration.number == 3

    model = GradientBoostingRegressor(**FIXED_PARAMS, verbose=True).fit(
        to_dask(X, 1000), to_dask(y, 1000), callbacks=[record_iteration]
    )
    assert calls == [(number, threading.current_thread()) for number in (1, 2, 3)]
    assert model.n_estimators_ == 3
    assert "3/6" in capsys.readouterr().err


def test_allreduce_count_scales_with_depth_not_leaf_count(client, wait_until):
    X, y = make_numeric_regression(20_000)

    def count_allreduces(n_estimators):
        initial_event_count = len(client.get_events("boscage"))
        model = GradientBoostingRegressor(
            **FIXED_PARAMS | {"n_estimators": n_estimators}, max_leaf_nodes=200, max_depth=12
        )
        model.fit(to_dask(X, 10_000), to_dask(y, 10_000))
        wait_until(lambda: len(client.get_events("boscage")) == initial_event_count + 2)
        assert model.trees_.n_leaves == 200 * n_estimators
        return client.get_events("boscage")[-1][1]["round_trips"]

    assert (count_allreduces(5) - count_allreduces(1)) / 4 <= 2 * 12


def test_concurrent_fits_share_single_threaded_workers(client, tmp_path):
    X, y = make_numeric_regression()
    models = [GradientBoostingRegressor(**FIXED_PARAMS, max_depth=depth) for depth in (3, 5)]
    threads = [
        threading.Thread(target=model.fit, args=(to_dask(X, 1000, 2000), to_dask(y, 1000, 2000))) for model in models
    ]
    for thread in threads:
        thread.start()
    for thread, model in zip(threads, models, strict=True):
        thread.join()
        assert save_to_bytes(model, tmp_path) == save_to_bytes(clone(model).fit(X, y), tmp_path)
