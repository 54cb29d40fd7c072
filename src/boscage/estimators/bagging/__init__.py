"""Bagging of arbitrary base estimators."""
