"""Generate datasets of many shapes, with other generators than those on which the training code was tuned.

Each generator returns `n_rows` training rows and as many test rows. `n_classes=0` selects regression.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from datasets import TrainTestSplit
from scipy import sparse
from sklearn.datasets import make_classification, make_friedman1
from sklearn.feature_extraction.text import TfidfTransformer

CATEGORICAL_PREFIX = "one_of_"


def split_in_half(X, y, is_classification):
    middle = len(y) // 2
    return TrainTestSplit(X[:middle], X[middle:], y[:middle], y[middle:], is_classification)


def make_numeric_split(n_rows, n_columns, n_classes):
    if not n_classes:
        return split_in_half(*make_friedman1(2 * n_rows, n_columns, noise=1, random_state=1), is_classification=False)
    parameters = {"n_informative": 12, "n_redundant": 4, "n_classes": n_classes, "class_sep": 1.5, "random_state": 1}
    return split_in_half(*make_classification(2 * n_rows, n_columns, flip_y=0.05, **parameters), is_classification=True)


def make_mixed_split(n_rows, n_classes, cardinalities=(3, 12, 60, 200)):
    """Generate eight log-normal columns, two of them rounded, and a categorical column for each of `cardinalities`."""
    rng = np.random.default_rng(2)
    values = rng.lognormal(size=(2 * n_rows, 8))
    values[:, 6:] = values[:, 6:].round()
    y = np.log(values[:, :3]).sum(axis=1) * (values[:, 3] > 0.5) + rng.normal(size=2 * n_rows)
    frame = pd.DataFrame(values).add_prefix("number_")
    for n_categories in cardinalities:
        codes = rng.permutation(2 * n_rows) % n_categories
        y += rng.normal(size=n_categories)[codes]
        categories = [f"level {code}" for code in range(n_categories)]
        frame[f"{CATEGORICAL_PREFIX}{n_categories}"] = pd.Categorical.from_codes(codes, categories)
    return split_in_half(frame, (y > np.median(y)).astype(int) if n_classes else y, n_classes > 0)


def make_text_split(n_rows, vocabulary_size, n_classes, document_length=80):
    """Generate the tf-idf matrix of documents whose word frequencies follow Zipf's law."""
    rng = np.random.default_rng(3)
    frequencies = 1 / np.arange(5, vocabulary_size + 5)
    words = rng.choice(vocabulary_size, (2 * n_rows, document_length), p=frequencies / frequencies.sum())
    coefficients = rng.normal(size=vocabulary_size)
    is_informative = (rng.random(vocabulary_size) < 0.1) & (np.arange(vocabulary_size) < 2000)
    y = (coefficients * is_informative)[words].sum(axis=1)
    counts = sparse.coo_matrix((np.ones(words.size), (np.arange(words.size) // document_length, words.ravel())))
    X = TfidfTransformer().fit_transform(counts.tocsr())[:, rng.permutation(counts.shape[1])].sorted_indices()
    return split_in_half(X, (y > np.median(y)).astype(int) if n_classes else y, n_classes > 0)


def get_categorical_columns(split):
    return [name for name in getattr(split.X, "columns", []) if name.startswith(CATEGORICAL_PREFIX)]


def to_pandas(X):
    return X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("number_")


def to_polars(X):
    return pl.from_pandas(to_pandas(X))


GENERATORS_BY_SHAPE = {
    "small": partial(make_numeric_split, 200, 20, 2),
    "small regression": partial(make_numeric_split, 200, 10, 0),
    "small mixed": partial(make_mixed_split, 200, 2, (3, 12)),
    "small text": partial(make_text_split, 200, 2000, 2),
    "medium": partial(make_numeric_split, 5000, 20, 2),
    "large": partial(make_numeric_split, 100_000, 20, 2),
    "large regression": partial(make_numeric_split, 50_000, 10, 0),
    "large mixed": partial(make_mixed_split, 100_000, 2),
    "wide": partial(make_numeric_split, 1000, 5000, 2),
    "100 classes": partial(make_numeric_split, 10_000, 20, 100),
    "100,000 categories": partial(make_mixed_split, 150_000, 2, (12, 100_000)),
    "text": partial(make_text_split, 10_000, 50_000, 2),
}
FRAME_CONVERTERS = {"pandas": to_pandas, "Polars": to_polars}


def make_split(shape, interface, row_multiplier=1):
    """Generate the dataset named `shape`, as data frames if `interface` is "pandas" or "Polars"."""
    generator = GENERATORS_BY_SHAPE[shape]
    n_rows, *other_arguments = generator.args
    split = generator.func(row_multiplier * n_rows, *other_arguments)
    if interface not in FRAME_CONVERTERS:
        return split
    to_frame = FRAME_CONVERTERS[interface]
    return replace(split, X=to_frame(split.X), X_test=to_frame(split.X_test))
