"""Voting and stacking of heterogeneous estimators."""
