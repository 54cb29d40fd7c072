"""Readers for the models of LightGBM, XGBoost and scikit-learn, which import neither LightGBM nor XGBoost."""
