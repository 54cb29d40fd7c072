"""The gradient boosting estimators. `base.GradientBoosting._fit` is the outline of a fit."""
