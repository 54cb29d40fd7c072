"""Metrics for early stopping, model selection and evaluation, and confidence intervals for them."""

from boscage.metrics import aggregate, losses  # noqa: F401  # their classes register themselves in `base.METRICS`
