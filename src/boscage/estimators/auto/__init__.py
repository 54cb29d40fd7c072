"""The automatic ensemble: a fixed portfolio of candidate models, cross-validated and combined."""
