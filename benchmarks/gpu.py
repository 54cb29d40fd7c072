"""Time boosting on one GPU against XGBoost's CUDA backend, and all libraries on the machine's CPU cores.

    python gpu.py [ROWSxCOLUMNS ...]

Each side fits 100 trees from a host float32 array, through `fit`, after a warm-up that compiles.
"""

import sys
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
import xgboost
from sklearn.metrics import log_loss

from boscage import GradientBoostingClassifier

SHAPES = ["100000x28", "1000000x28", "10000000x28", "1000000x200"]
TEST_ROWS = 100_000
REPETITIONS = 3
COMMON = {"n_estimators": 100, "learning_rate": 0.1}


def make_data(n_rows, n_columns):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows + TEST_ROWS, n_columns), dtype=np.float32)
    log_odds = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + np.abs(X[:, 3:9]).sum(axis=1) * np.sign(X[:, 9]) / 4
    y = (log_odds + rng.logistic(size=len(X)) > 0).astype(np.int32)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def create_models(max_depth):
    """Return the models for trees of 63 leaves, or of `max_depth` if that is not None."""
    max_leaves = 63 if max_depth is None else 2**max_depth
    boscage_model = partial(
        GradientBoostingClassifier, early_stopping=False, max_leaf_nodes=max_leaves, max_depth=max_depth, random_state=0
    )
    shape = {"max_depth": max_depth} if max_depth else {"max_depth": 0, "max_leaves": 63, "grow_policy": "lossguide"}
    models = {
        "Boscage GPU": boscage_model(device="cuda", **COMMON),
        "XGBoost GPU": xgboost.XGBClassifier(device="cuda", **shape, **COMMON),
        "Boscage CPU": boscage_model(**COMMON),
        "XGBoost CPU": xgboost.XGBClassifier(**shape, **COMMON),
    }
    if find_spec("lightgbm"):
        from lightgbm import LGBMClassifier

        models["LightGBM CPU"] = LGBMClassifier(num_leaves=max_leaves, max_depth=max_depth or -1, verbose=-1, **COMMON)
    return models


def measure_fit_seconds(model, X, y, repetitions):
    durations = []
    for _ in range(repetitions):
        start_time = time.perf_counter()
        model.fit(X, y)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


if __name__ == "__main__":
    for model in create_models(None).values():
        model.fit(*make_data(20_000, 28)[:2])
    print("| Table | Trees | Library | Seconds | Relative to Boscage GPU | Test log loss |\n|---|---|---|---|---|---|")
    for shape in sys.argv[1:] or SHAPES:
        X, y, X_test, y_test = make_data(*map(int, shape.split("x")))
        for max_depth in None, 6:
            seconds, probabilities = {}, {}
            for name, model in create_models(max_depth).items():
                is_quick = name.endswith("GPU") or X.size < 10**8
                seconds[name] = measure_fit_seconds(model, X, y, REPETITIONS if is_quick else 1)
                probabilities[name] = model.predict_proba(X_test)
                ratio = seconds[name] / seconds["Boscage GPU"]
                trees = f"depth {max_depth}" if max_depth else "63 leaves"
                loss = log_loss(y_test, probabilities[name])
                print(f"| {shape} | {trees} | {name} | {seconds[name]:.3f} | {ratio:.1f} | {loss:.4f} |", flush=True)
            assert np.array_equal(probabilities["Boscage GPU"], probabilities["Boscage CPU"])
