"""Run an exported model in ONNX Runtime, as docs/onnx.md describes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import boscage

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def to_input_tensor(column, onnx_type):
    """Convert a pandas column to an array of shape `(rows, 1)`, with dates and durations in seconds."""
    if onnx_type == "tensor(string)":
        return column.to_numpy(object)[:, None]
    if column.dtype.kind in "Mm":
        column = (column - pd.Timestamp(0) if column.dtype.kind == "M" else column).dt.total_seconds()
    return column.astype(float).to_numpy()[:, None]


def run_onnx_model(onnx_model, X):
    """Validate `onnx_model`, and return its outputs for an array or a data frame."""
    onnx.checker.check_model(onnx_model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
    if isinstance(X, np.ndarray):
        return session.run(None, {"X": X})
    return session.run(None, {spec.name: to_input_tensor(X[spec.name], spec.type) for spec in session.get_inputs()})


def assert_onnx_matches_model(model, X):
    """Compare the export with `model` to float32 precision. Labels are compared only where no classes are tied."""
    predictions, *probabilities = run_onnx_model(boscage.to_onnx(model), X)
    expected_predictions = model.predict(X)
    assert predictions.shape == expected_predictions.shape
    if not probabilities:
        assert_allclose(predictions, expected_predictions, rtol=0, atol=1e-6 * np.abs(expected_predictions).max())
        return
    expected_probabilities = model.predict_proba(X)
    if not isinstance(expected_probabilities, list):
        expected_probabilities = [expected_probabilities]
    has_unique_maximum = np.ones(len(X), bool)
    for actual, expected in zip(probabilities, expected_probabilities, strict=True):
        assert_allclose(actual, expected, rtol=0, atol=2e-6)
        has_unique_maximum &= np.sum(expected > expected.max(axis=1, keepdims=True) - 1e-5, axis=1) == 1
    assert has_unique_maximum.any()
    assert_array_equal(predictions[has_unique_maximum], expected_predictions[has_unique_maximum])
