"""Training objectives: label checks, gradients, intercept, link and default metric."""
