"""Test the estimators that gather all rows on one worker and distribute trees, members or folds from there."""

import time

import numpy as np
import pytest
from distributed import get_task_stream
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from support.dask_data import make_numeric_regression, make_sorted_classification, save_to_bytes, to_dask

import boscage
from boscage.estimators.dask import fit

BOUNDARIES = 500, 500, 1200


@pytest.mark.parametrize(
    "model",
    [
        boscage.RandomForestClassifier(12, oob_score=True, random_state=0),
        boscage.ExtraTreesClassifier(12, random_state=0),
        boscage.DecisionTreeClassifier(random_state=0),
        boscage.AdaBoostClassifier(n_estimators=5, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_trees_match_local_fit(client, tmp_path, model):
    frame, labels = make_sorted_classification()
    local_model = clone(model).fit(frame, labels)
    assert save_to_bytes(
        clone(model).fit(to_dask(frame, *BOUNDARIES), to_dask(labels, *BOUNDARIES)), tmp_path
    ) == save_to_bytes(local_model, tmp_path)


def make_forest():
    return boscage.RandomForestClassifier(6, random_state=0)


def make_mixed_members():
    booster = boscage.GradientBoostingClassifier(n_estimators=5)
    return [("linear", LogisticRegression()), ("forest", make_forest()), ("booster", booster)]


@pytest.mark.parametrize(
    "model",
    [
        make_forest().set_params(n_estimators=60),  # a smaller forest would be fitted on one worker
        boscage.BaggingClassifier(n_estimators=6, random_state=0),
        boscage.BaggingClassifier(LinearSVC(dual=True, max_iter=10_000, C=0.01), 6, random_state=0),
        boscage.VotingClassifier(make_mixed_members(), voting="soft", random_state=0),
        boscage.StackingClassifier(
            [*make_mixed_members(), ("margins", LinearSVC(dual=True, C=0.01))], cv=2, random_state=0
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_jobs_run_on_several_workers_and_match_local_predictions(client, model):
    X, y = make_numeric_regression(1500)
    X = np.nan_to_num(X)
    y = y > 0
    with get_task_stream(client) as stream:
        cluster_model = clone(model).fit(to_dask(X, *BOUNDARIES), to_dask(y, *BOUNDARIES))
    assert len({task["worker"] for task in stream.data if "run_job" in task["key"]}) > 1
    assert np.array_equal(cluster_model.predict_proba(X), clone(model).fit(X, y).predict_proba(X))


def test_stacking_with_text_weights_and_groups_matches_local_fit(client):
    frame, _ = make_sorted_classification(600)
    y = frame["size"] + frame["shop"].str.len()
    weights = np.linspace(0, 2, 600)
    groups = np.arange(600) // 5
    forests = boscage.RandomForestRegressor(50, max_depth=3), boscage.ExtraTreesRegressor(50, max_depth=3)
    model = boscage.StackingRegressor(list(zip("ab", forests, strict=True)), cv=2, random_state=0)
    X, dask_y, dask_weights, dask_groups = (to_dask(values, 100, 100, 400) for values in (frame, y, weights, groups))
    cluster_model = clone(model).fit(X, dask_y, dask_weights, groups=dask_groups)
    assert np.array_equal(
        cluster_model.predict(X).compute(), model.fit(frame, y, weights, groups=groups).predict(frame)
    )


@pytest.fixture
def low_memory_limit(client, monkeypatch):
    """Make the client report a worker memory limit of 150 kB."""
    scheduler_info = {"workers": {"any": {"memory_limit": 150_000}}}
    monkeypatch.setattr(client, "scheduler_info", lambda n_workers: scheduler_info)
    monkeypatch.setattr(fit, "get_client", lambda: client)


@pytest.mark.usefixtures("low_memory_limit")
def test_oversized_forest_is_fitted_on_samples_of_all_partitions(tmp_path):
    frame, labels = make_sorted_classification()
    labels[0] = "rare"
    with pytest.warns(UserWarning, match="each tree is grown on one of .* random samples"):
        model = boscage.RandomForestClassifier(9, random_state=0).fit(
            to_dask(frame, *BOUNDARIES), to_dask(labels, *BOUNDARIES)
        )
    local_model = clone(model).fit(frame, labels)
    assert (model.n_estimators_, model.schema_, list(model.classes_)) == (
        9,
        local_model.schema_,
        list(local_model.classes_),
    )
    assert all(tree.tree_.weighted_n_node_samples[0] < len(frame) / 4 for tree in model)
    assert all({"low", "middle", "high"} <= set(tree.predict(frame)) for tree in model)  # the rows are sorted by class
    assert model.schema_.provenance == local_model.schema_.provenance
    assert model.score(*make_sorted_classification(seed=1)) > 0.6
    save_to_bytes(model, tmp_path)
    assert np.array_equal(boscage.load(tmp_path / "model.boscage").predict_proba(frame), model.predict_proba(frame))


@pytest.mark.usefixtures("low_memory_limit")
def test_sampled_regression_forest_has_quantiles_and_rejects_full_data_options():
    X, _ = make_numeric_regression()
    y = np.nan_to_num(X[:, 0]) + np.random.default_rng(5).normal(size=len(X))
    with pytest.warns(UserWarning, match="random samples"):
        model = boscage.RandomForestRegressor(60, random_state=0).fit(to_dask(X, *BOUNDARIES), to_dask(y, *BOUNDARIES))
    lower, upper = model.predict_interval(X, 0.8).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.8, abs=0.1)
    with pytest.raises(ValueError, match="need all the rows on one worker: oob_score"):
        model.set_params(oob_score=True).fit(to_dask(X, *BOUNDARIES), to_dask(y, *BOUNDARIES))
    with pytest.raises(ValueError, match="memory_limit allows a fit on at most"):
        boscage.BaggingClassifier(LogisticRegression()).fit(to_dask(X, *BOUNDARIES), to_dask(y > 0, *BOUNDARIES))


def make_tree_members():
    return [("forest", make_forest()), ("booster", boscage.GradientBoostingClassifier(n_estimators=3, random_state=0))]


@pytest.mark.parametrize(
    "model",
    [
        boscage.StackingClassifier(make_tree_members(), cv=2, random_state=0),
        boscage.CascadeClassifier(make_tree_members(), max_miss_rate=0.2, random_state=0),
        boscage.AutoEnsembleClassifier(cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_members_and_folds_run_on_several_workers_and_match_local_fit(client, model):
    frame, labels = make_sorted_classification(300)
    frame = frame[["size", "kind"]]
    y = labels != "low"
    with get_task_stream(client) as stream:
        cluster_model = clone(model).fit(to_dask(frame, 100), to_dask(y, 100))
    assert len({task["worker"] for task in stream.data if "run_job" in task["key"]}) > 1
    local_model = clone(model).fit(frame, y)
    assert vars(cluster_model).keys() == vars(local_model).keys()
    method = "decide" if hasattr(model, "decide") else "predict_proba"
    assert np.array_equal(
        getattr(cluster_model, method)(to_dask(frame, 100)).compute(), getattr(local_model, method)(frame)
    )


def test_data_loading_counts_toward_time_limit(client):
    X, y = make_numeric_regression(100)

    def load_slowly(block):
        time.sleep(1)
        return block

    slow_X = to_dask(X, 50).map_blocks(load_slowly, meta=X[:0])
    with pytest.raises(TimeoutError, match=r"time_limit=0\.9 "):
        boscage.AutoEnsembleRegressor(time_limit=0.9).fit(slow_X, y)
