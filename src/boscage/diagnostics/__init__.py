"""Compute tables that show why an ensemble helps. Each is a Polars frame that `boscage.plots` can draw."""

from boscage.diagnostics.decomposition import bias_variance
from boscage.diagnostics.members import contributions, diversity, error_by_members
from boscage.diagnostics.permutation import importances

__all__ = ["bias_variance", "contributions", "diversity", "error_by_members", "importances"]
