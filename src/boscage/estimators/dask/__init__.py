"""Fit, predict and score when `X` is a Dask collection."""
