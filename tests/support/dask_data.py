"""Generate seeded data sets, and split them into Dask partitions."""

from itertools import pairwise

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd


def make_numeric_regression(n_rows=3000, n_columns=6, seed=0):
    """Return an array with 5% missing values, and a noisy non-linear target."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    y = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + 0.3 * rng.normal(size=n_rows)
    X[rng.random(X.shape) < 0.05] = np.nan
    return X, y


def make_sorted_classification(n_rows=2400, seed=0):
    """Return a mixed-type frame and three-class labels, sorted by class.

    One category, one class and all values of the column "sparse" occur only in the last rows.
    """
    rng = np.random.default_rng(seed)
    shop = rng.integers(80, size=n_rows)
    size = rng.normal(size=n_rows)
    score = np.sin(shop) + size + 0.5 * rng.normal(size=n_rows)
    order = score.argsort()
    frame = pd.DataFrame(
        {
            "shop": [f"s{number}" for number in shop[order]],
            "size": size[order],
            "kind": np.where(np.arange(n_rows) > n_rows - 60, "late", rng.choice(["a", "b"], n_rows)),
            "sparse": np.where(np.arange(n_rows) > n_rows - 200, rng.random(n_rows), np.nan),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=n_rows), "D"),
        }
    )
    return frame, pd.Series(np.array(["low", "middle", "high"])[np.digitize(score[order], [0, 2])])


def to_dask(table, *boundaries):
    """Return `table` as a Dask collection split at the row indices `boundaries`. A repeat gives an empty partition."""
    offsets = [0, *boundaries, table.shape[0]]
    if not hasattr(table, "iloc"):
        return dask.array.from_array(table, (tuple(np.diff(offsets).tolist()), *table.shape[1:]), asarray=False)
    return dask.dataframe.from_map(lambda rows: table.iloc[slice(*rows)], list(pairwise(offsets)), meta=table.iloc[:0])


def save_to_bytes(model, directory):
    """Save `model` as model.boscage in `directory`, and return the file's contents."""
    model.save(directory / "model.boscage")
    return (directory / "model.boscage").read_bytes()
