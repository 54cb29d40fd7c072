"""Gradient boosting on binned rows. Only a backend (see `backend`) reads or writes per-row arrays."""
