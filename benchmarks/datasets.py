"""Provide the benchmark datasets: synthetic data, Fashion-MNIST, and Parquet files with a `target` column."""

import argparse
import gzip
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
DATA_OPTION_HELP = "a directory of Parquet files and the datasets.json that describes them"


@dataclass
class TrainTestSplit:
    """The training rows (`X`, `y`) and the test rows of one dataset. Class labels are integers from 0."""

    X: Any
    X_test: Any
    y: np.ndarray
    y_test: np.ndarray
    is_classification: bool

    @property
    def estimator_suffix(self):
        return "Classifier" if self.is_classification else "Regressor"

    @property
    def shape_label(self):
        classes = f", {self.y.max() + 1} classes" if self.is_classification else ""
        return f"{self.X.shape[0]:,} x {self.X.shape[1]}{classes}"


def create_estimator(library, family, split, *args, **parameters):
    """Create the classifier or regressor of `family`, such as "RandomForest", that suits the target of `split`."""
    return getattr(library, family + split.estimator_suffix)(*args, **parameters)


def make_synthetic_split(n_rows, n_columns=28, n_classes=2, n_test_rows=50_000):
    """Generate standard normal columns, of which the first 15 are informative. `n_classes=0` selects regression."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows + n_test_rows, n_columns), dtype=np.float32)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + abs(X[:, 3]) + 0.5 * X[:, 4:14].sum(axis=1) * (X[:, 14] > 0)
    y = y + rng.logistic(size=len(X))
    if n_classes:
        y = np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    return TrainTestSplit(X[:n_rows], X[n_rows:], y[:n_rows], y[n_rows:], is_classification=n_classes > 0)


def load_fashion_mnist(n_rows=10_000):
    """Load the first `n_rows` images of the training file for training, and its last 10,000 for testing."""

    def read_idx_file(name, header_size):
        content = gzip.decompress((FASHION_MNIST_DIRECTORY / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    X = read_idx_file("train-images-idx3-ubyte.gz", 16).reshape(-1, 28 * 28)
    y = read_idx_file("train-labels-idx1-ubyte.gz", 8).astype(int)
    return TrainTestSplit(
        X[:n_rows].astype(np.float32), X[-10_000:].astype(np.float32), y[:n_rows], y[-10_000:], is_classification=True
    )


def read_manifest(data_directory):
    """Return the entries of `datasets.json`, each with the keys `name`, `file`, `task`, `rows` and `categorical`."""
    return json.loads((data_directory / "datasets.json").read_text())


def load_parquet_split(data_directory, entry, seed=0):
    """Load the dataset that the manifest entry `entry` describes, and hold out a random quarter of its rows."""
    X = pd.read_parquet(data_directory / entry["file"])
    y = X.pop("target").to_numpy()
    is_classification = entry["task"] != "regression"
    y = np.unique(y, return_inverse=True)[1] if is_classification else y.astype(float)
    X = X.astype(dict.fromkeys(entry["categorical"], "category"))
    X.columns = [f"f{index}" for index in range(X.shape[1])]  # some baseline libraries reject the original names
    arrays = train_test_split(X, y, random_state=seed, stratify=y if is_classification else None)
    return TrainTestSplit(*arrays, is_classification)


def select_datasets(description, builtin_factories):
    """Parse `--data` and `--only` from the command line, and return a lazy iterator of (name, dataset) pairs.

    `builtin_factories` maps a name to a function that creates the dataset. Fashion-MNIST is skipped if it is not
    installed.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help=DATA_OPTION_HELP)
    parser.add_argument("--only", nargs="*", help="dataset names")
    options = parser.parse_args()
    factories = {
        name: factory
        for name, factory in builtin_factories.items()
        if FASHION_MNIST_DIRECTORY.exists() or "fashion" not in name
    }
    if options.data:
        for entry in read_manifest(options.data):
            factories[entry["name"]] = partial(load_parquet_split, options.data, entry)
    return ((name, factory()) for name, factory in factories.items() if not options.only or name in options.only)
