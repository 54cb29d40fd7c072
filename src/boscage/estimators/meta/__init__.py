"""Shared infrastructure of meta-estimators: member handling, folds, scheduling and ensemble selection."""
