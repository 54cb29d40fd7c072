"""Test the in-process transport, in a separate module because Dask defers clean-up to the process's last worker."""

import distributed
from sklearn.base import clone
from support.dask_cluster import start_cluster
from support.dask_data import make_sorted_classification, save_to_bytes, to_dask

import boscage

SMALL_MODEL_PARAMS = {"n_estimators": 3, "random_state": 0}


def test_multithreaded_in_process_workers_match_local_fit(tmp_path, monkeypatch):
    # Without a preset address, Dask probes for the host's external IP address.
    monkeypatch.setattr("distributed.comm.inproc.global_manager._ip", "127.0.0.1")
    frame, labels = make_sorted_classification()
    options = {"worker_dashboard_address": "127.0.0.1:0", "processes": False, "host": None}
    with start_cluster(n_workers=2, threads_per_worker=2, **options) as cluster, distributed.Client(cluster):
        assert cluster.scheduler_address.startswith("inproc://")
        for model in (
            boscage.GradientBoostingClassifier(**SMALL_MODEL_PARAMS),
            boscage.ExtraTreesClassifier(12, random_state=0),
        ):
            expected = save_to_bytes(clone(model).fit(frame, labels), tmp_path)
            assert save_to_bytes(model.fit(to_dask(frame, 900), to_dask(labels, 900)), tmp_path) == expected
