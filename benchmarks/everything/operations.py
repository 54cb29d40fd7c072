"""Time the operations of a set of models through the Python API, in a grid search or on the command line."""

import os
import pickle
import subprocess
import sys
from functools import partial

import joblib
import polars as pl
from measuring import compute_loss, get_predict_method, measure_min_times
from sklearn.metrics import root_mean_squared_error, zero_one_loss
from sklearn.model_selection import GridSearchCV

import boscage
from everything.synthetic_data import get_categorical_columns, to_polars

BASELINE_FIT_SCRIPT = """
import pickle, joblib, pandas as pd
from sklearn.model_selection import train_test_split
X = pd.read_csv("train.csv", dtype={dtypes}, engine="pyarrow")
y = X.pop("y")
model = pickle.load(open("{name}.unfitted", "rb"))
X, X_test, y, y_test = train_test_split(X, y, test_size=min(20_000, len(y) // 5), random_state=0)
print(model.fit(X, y).score(X_test, y_test))
joblib.dump(model, "{name}.model")
"""
BASELINE_PREDICT_SCRIPT = """
import joblib, pandas as pd
X = pd.read_csv("new.csv", dtype={dtypes}, engine="pyarrow")
model = joblib.load("{name}.model")
if hasattr(model, "predict_proba"):
    probabilities = model.predict_proba(X)
    output = pd.DataFrame(probabilities).assign(prediction=probabilities.argmax(axis=1))
else:
    output = pd.DataFrame({{"prediction": model.predict(X).ravel()}})
output.to_csv("{name}.csv", index=False)
"""
# The value of `boscage fit --model` for each estimator family.
CLI_MODEL_NAMES = {
    "DecisionTree": "tree",
    "RandomForest": "forest",
    "ExtraTrees": "extra-trees",
    "Bagging": "bagging",
    "AdaBoost": "adaboost",
    "GradientBoosting": "boosting",
}


def time_operations(interface, models, split, directory):
    """Return an iterator of (operation name, seconds by library, test loss by library or an empty dict)."""
    if interface == "GridSearchCV":
        return time_grid_search(models, split)
    if interface == "command":
        return time_command_line(models, split, directory)
    return time_python_api(models, split, directory)


def time_in_process(calls, budget_seconds=0.3):
    """Return each call's minimum time in up to 30 runs.

    joblib's threading backend saves scikit-learn's bagging the cost of starting worker processes.
    """
    with joblib.parallel_config("threading"):
        return measure_min_times(calls, repeats=30, budget_seconds=budget_seconds)[0]


def compute_prediction_error(split, predictions):
    """Return the error rate for classification, otherwise the root mean squared error."""
    metric = zero_one_loss if split.is_classification else root_mean_squared_error
    return metric(split.y_test, predictions)


def compute_test_loss(model, split):
    """Return the test loss, or for a cascade, which has no `predict_proba`, the fraction of rows sent to review."""
    if split.is_classification and not hasattr(model, "predict_proba"):
        return model.predict(split.X_test).mean()
    return compute_loss(model, split.X_test, split.y_test)


def dump_atomically(model, path):
    """Write `model` with joblib as durably as `save` does: sync a temporary file to disk, then rename it to `path`."""
    temporary_path = path.with_suffix(".new")
    with temporary_path.open("wb") as file:
        joblib.dump(model, file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def time_python_api(models, split, directory):
    """Time `fit`, prediction, saving and loading. The baselines are saved with joblib."""
    fit_calls = {name: partial(model.fit, split.X, split.y) for name, model in models.items()}
    fit_times = time_in_process(fit_calls, budget_seconds=1)
    yield "fit", fit_times, {name: compute_test_loss(model, split) for name, model in models.items()}

    predict_calls = {name: partial(get_predict_method(model), split.X_test) for name, model in models.items()}
    yield "predict", time_in_process(predict_calls), {}

    save_calls = {name: partial(dump_atomically, model, directory / name) for name, model in models.items()}
    save_calls["Boscage"] = partial(models["Boscage"].save, directory / "Boscage")
    yield "save", time_in_process(save_calls), {}

    load_calls = {name: partial(joblib.load, directory / name) for name in models}
    load_calls["Boscage"] = partial(boscage.load, directory / "Boscage")
    yield "load", time_in_process(load_calls), {}


def time_grid_search(models, split):
    """Time a search over four values of `random_state`, which every model has. The worker processes start only once."""
    searches = {
        name: GridSearchCV(model, {"random_state": range(4)}, cv=3, n_jobs=-1)
        for name, model in models.items()
        if name != "CatBoost"  # its estimators cannot be cloned
    }
    for search in searches.values():
        if "n_jobs" in search.estimator.get_params():
            search.estimator.set_params(n_jobs=None)  # use each library's default thread count in a worker
    fit_calls = {name: partial(search.fit, split.X, split.y) for name, search in searches.items()}
    times, _ = measure_min_times(fit_calls, repeats=3, budget_seconds=8)
    yield "fit", times, {name: compute_test_loss(search.best_estimator_, split) for name, search in searches.items()}


def time_command_line(models, split, directory):
    """Time fitting and predicting on CSV files, including process start.

    The baselines' scripts read with pandas and PyArrow, and score held-out rows as `boscage fit` does.
    """
    to_polars(split.X).with_columns(y=split.y).write_csv(directory / "train.csv", float_precision=5)
    to_polars(split.X_test).write_csv(directory / "new.csv", float_precision=5)
    dtypes = dict.fromkeys(get_categorical_columns(split), "category")
    if any(set(split.X_test[name]) - set(split.X[name]) for name in dtypes):
        models.pop("XGBoost", None)  # it rejects categories that are not in the training file
    fit_commands = {}
    predict_commands = {}
    for name, model in models.items():
        (directory / f"{name}.unfitted").write_bytes(pickle.dumps(model))
        fit_commands[name] = ["-c", BASELINE_FIT_SCRIPT.format(name=name, dtypes=dtypes)]
        predict_commands[name] = ["-c", BASELINE_PREDICT_SCRIPT.format(name=name, dtypes=dtypes)]
    fit_commands["Boscage"] = ["-m", "boscage", "fit", "train.csv", *build_fit_options(models["Boscage"], split)]
    predict_commands["Boscage"] = ["-m", "boscage", "predict", "train.boscage", "new.csv", "-o", "Boscage.csv"]
    fit_times = time_python_commands(fit_commands, directory)
    predict_times = time_python_commands(predict_commands, directory)
    predictions = {name: pl.read_csv(directory / f"{name}.csv")["prediction"] for name in models}
    yield "fit", fit_times, {name: compute_prediction_error(split, predictions[name]) for name in models}
    yield "predict", predict_times, {}


def time_python_commands(commands, directory):
    """Return the minimum time of a new interpreter in `directory` for each argument list in `commands`."""
    calls = {
        name: partial(subprocess.run, [sys.executable, *arguments], cwd=directory, check=True, capture_output=True)
        for name, arguments in commands.items()
    }
    return measure_min_times(calls, repeats=2, budget_seconds=3)[0]


def build_fit_options(model, split):
    """Return the options of `boscage fit` that reproduce `model`, except for `n_jobs` and `random_state`."""
    model_name = CLI_MODEL_NAMES[type(model).__name__.removesuffix(split.estimator_suffix)]
    task = "classification" if split.is_classification else "regression"
    defaults = type(model)().get_params()
    overrides = [
        f"--set={name}={value}"
        for name, value in model.get_params(deep=False).items()
        if value != defaults[name] and name not in ("n_jobs", "random_state")
    ]
    return ["--target=y", "--no-refit", f"--model={model_name}", f"--task={task}", *overrides]
