"""Compare boosting on two single-thread Dask workers with xgboost.dask, lightgbm.dask and two local threads."""

import argparse
import threading
import time
from functools import partial
from itertools import pairwise

import dask.array
import numpy as np
import psutil
from distributed import Client, LocalCluster, wait
from measuring import print_header, print_row, time_call
from sklearn.metrics import log_loss

import boscage

N_COLUMNS = 28
N_TREES = 100
N_LEAVES = 63
N_PARTITIONS = 8
MEMORY_POLL_SECONDS = 0.02


def generate_rows(n_rows, seed):
    """Return a float32 array of `N_COLUMNS` features followed by the binary label."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, N_COLUMNS), np.float32)
    score = X[:, :8] @ np.linspace(1, 0.2, 8) + X[:, 8] * X[:, 9] + np.sin(2 * X[:, 10]) * X[:, 11] + np.abs(X[:, 12])
    return np.column_stack([X, score + 1.5 * rng.logistic(size=n_rows) > 0.8]).astype(np.float32)


def generate_distributed_data(n_rows):
    """Generate `X` and `y` on the workers, and return them as persisted Dask arrays."""
    shape = n_rows // N_PARTITIONS, N_COLUMNS + 1
    partitions = [dask.delayed(generate_rows)(shape[0], seed) for seed in range(N_PARTITIONS)]
    table = dask.array.concatenate([dask.array.from_delayed(partition, shape, np.float32) for partition in partitions])
    X, y = dask.persist(table[:, :-1].map_blocks(np.ascontiguousarray), table[:, -1].astype(np.int32))
    wait([X, y])
    return X, y


def create_booster(n_estimators=N_TREES):
    return boscage.GradientBoostingClassifier(
        n_estimators=n_estimators, learning_rate=0.1, max_leaf_nodes=N_LEAVES, early_stopping=False, random_state=0
    )


def fit_xgboost(client, X, y):
    """Fit XGBoost on the cluster, and return a function that predicts the probability of class 1."""
    import xgboost.dask

    parameters = {
        "objective": "binary:logistic",
        "eta": 0.1,
        "max_leaves": N_LEAVES,
        "max_depth": 0,
        "lambda": 0,
        "grow_policy": "lossguide",
        "max_bin": 255,
        "nthread": 1,
    }
    matrix = xgboost.dask.DaskQuantileDMatrix(client, X, y, max_bin=255)
    return xgboost.dask.train(client, parameters, matrix, N_TREES)["booster"].inplace_predict


def fit_lightgbm(client, X, y):
    """Fit LightGBM on the cluster, and return a function that predicts the probability of class 1."""
    import lightgbm

    model = lightgbm.DaskLGBMClassifier(n_estimators=N_TREES, num_leaves=N_LEAVES, verbose=-1, client=client)
    return model.fit(X, y).booster_.predict


def fit_boscage(model, X, y):
    """Fit `model` on Dask or NumPy arrays, and return a function that predicts the probability of class 1."""
    model.fit(X, y)
    return lambda rows: model.predict_proba(rows)[:, 1]


def measure_client_memory(call):
    """Return the peak increase in this process's resident memory during `call`, in MB. It also runs the scheduler."""
    process = psutil.Process()
    stop_event = threading.Event()
    rss_samples = [process.memory_info().rss]

    def poll_memory():
        while not stop_event.wait(MEMORY_POLL_SECONDS):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=poll_memory).start()
    call()
    stop_event.set()
    return (max(rss_samples) - rss_samples[0]) / 1e6


def get_worker_traffic(client):
    """Return one worker's round trips and bytes sent in the last fit, including the setup before the first tree."""
    time.sleep(0.5)  # workers send their events to the scheduler in batches
    _, event = client.get_events("boscage")[-1]
    return np.array([event["round_trips"], event["bytes"]])


def compute_mean_depth(trees):
    tree_depths = []
    for start, stop in pairwise(trees.split_starts):
        split_depths = np.ones(stop - start, int)
        for parent, split in enumerate(trees.splits[start:stop]):
            children = [child for child in (split["left"], split["right"]) if child >= 0]  # leaves are negative
            split_depths[children] = split_depths[parent] + 1
        tree_depths.append(split_depths.max())
    return np.mean(tree_depths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--only-boscage", action="store_true")
    options = parser.parse_args()
    test_rows = generate_rows(100_000, seed=N_PARTITIONS)
    model = create_booster()

    def benchmark_fit(label, fit_function, *args):
        seconds, predict = time_call(fit_function, *args)
        print_row(label, f"{seconds:.1f}", f"{log_loss(test_rows[:, -1], predict(test_rows[:, :-1])):.4f}")

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        small_data = generate_distributed_data(options.rows // 10)
        create_booster(2).fit(*small_data)  # load the kernels on the workers before timing
        X, y = generate_distributed_data(options.rows)
        small_megabytes = measure_client_memory(partial(create_booster(10).fit, *small_data))
        full_megabytes = measure_client_memory(partial(create_booster(10).fit, X, y))
        print_header("Fit", "Seconds", "Log loss")
        benchmark_fit("Boscage, two workers", fit_boscage, model, X, y)
        round_trips_per_tree, bytes_per_tree = get_worker_traffic(client) / N_TREES
        if not options.only_boscage:
            benchmark_fit("`xgboost.dask`", fit_xgboost, client, X, y)
            benchmark_fit("`lightgbm.dask`", fit_lightgbm, client, X, y)
        X, y = dask.compute(X, y)
    create_booster(2).fit(X[:100_000], y[:100_000])  # load the kernels in this process before timing
    benchmark_fit("Boscage, two local threads", fit_boscage, model, X, y)
    print(f"\nThe mean tree depth is {compute_mean_depth(model.trees_):.1f}.")
    print(f"Per tree, a worker makes {round_trips_per_tree:.1f} round trips and sends {bytes_per_tree / 1e6:.1f} MB.")
    print(f"Client memory grows by {small_megabytes:.0f} MB for a tenth of the rows, {full_megabytes:.0f} MB for all.")


if __name__ == "__main__":
    main()
