"""Training data for the converter tests, and test rows on and next to a model's thresholds."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads any value up to this magnitude as 0
EDGE_CASE_VALUES = [0.0, -0.0, ZERO_THRESHOLD, -ZERO_THRESHOLD, 1e-36, -1e-36, np.nan]
EDGE_CASE_CODES = [*range(-2, 14), -0.5, 0.5, 2.7, 3 - 1e-12, 40, 2**24, 2**31, 1e20, np.inf, -np.inf, np.nan]


def make_numeric_matrix(n_rows=600, seed=0):
    """Return `X` and `y`. Column 0 is complete, 1 has missing values, 2 has many zeros and 3 holds category codes."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(n_rows, 3)), rng.integers(0, 12, n_rows)])
    X[rng.random(n_rows) < 0.3, 2] = 0
    y = X[:, 0] + np.sin(2 * X[:, 1]) + np.where(X[:, 2], X[:, 2], 2) + 2 * (X[:, 3] % 3 == 0)
    X[(X[:, 1] > 0.5) & (rng.random(n_rows) < 0.5), 1] = np.nan
    X[rng.random(n_rows) < 0.05, 3] = np.nan
    return X, y + rng.normal(0, 0.2, n_rows)


def make_categorical_frame(n_rows=600, seed=0):
    """Return `X` and `y`, with unordered, ordered and integer categoricals, and a space in one column name."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "unit price": rng.normal(size=n_rows),
            "shop": pd.Categorical(rng.choice([*"dcbaef", None], n_rows), [*"dxcbaef"]),
            "count": rng.integers(0, 9, n_rows),
            "grade": pd.Categorical(rng.choice(["low", "mid", "high"], n_rows), ["low", "mid", "high"], ordered=True),
            "zone": pd.Categorical(rng.choice([30, 10, 20, 2], n_rows), [30, 10, 20, 2]),
        }
    )
    y = X["unit price"] + X["shop"].cat.codes % 3 + X["grade"].cat.codes + 2 * (X["zone"].cat.codes % 2)
    return X, y.to_numpy() + X["count"].to_numpy() / 4


def replace_categories_with_codes(frame):
    return frame.apply(lambda column: column.cat.codes if column.dtype == "category" else column)


def bin_by_quantile(y, n_classes):
    return np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))


def sample_near_thresholds(thresholds_by_column, extra_values=EDGE_CASE_VALUES, n_rows=3000):
    """Sample rows of boundary values, of which 20% are replaced by `extra_values`.

    The boundary values are each threshold, its float32 neighbours, the midpoints between those, and the float64
    neighbours of all of these.
    """
    rng = np.random.default_rng(0)
    columns = []
    for thresholds in thresholds_by_column:
        exact = np.array([0.0, *thresholds]).clip(-1e30, 1e30)
        rounded = exact.astype(np.float32)
        neighbours = np.array([np.nextafter(rounded, -np.inf), np.nextafter(rounded, np.inf)], np.float64)
        points = np.concatenate([exact, rounded, *neighbours, *(neighbours + rounded) / 2])
        points = np.concatenate([points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)])
        columns.append(np.where(rng.random(n_rows) < 0.2, rng.choice(extra_values, n_rows), rng.choice(points, n_rows)))
    return np.column_stack(columns)


def assert_close(actual, expected, tolerance=1e-12):
    """Assert equal shapes, and errors of at most `tolerance` times the largest expected magnitude."""
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_predictions(converted, model, X, tolerance=1e-12):
    if hasattr(model, "predict_proba"):
        assert_close(converted.predict_proba(X), model.predict_proba(X), tolerance)
        assert converted.predict(X).tolist() == model.predict(X).tolist()
    else:
        assert_close(converted.predict(X), model.predict(X), tolerance)


def compute_contributions(converted, X):
    """Return the SHAP values followed by the expected value, like `pred_contrib`: `(rows, outputs, columns + 1)`."""
    values = np.atleast_3d(converted.shap_values(X)).transpose(0, 2, 1)
    return np.dstack([values, np.broadcast_to(converted.expected_value_, values.shape[:2])])
