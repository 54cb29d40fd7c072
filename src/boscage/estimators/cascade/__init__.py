"""Cascades: cheap stages clear the easy rows, with a statistical bound on the fraction of positives missed."""
