"""Prediction and SHAP values for tree ensembles."""
