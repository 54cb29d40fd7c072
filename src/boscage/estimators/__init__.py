"""Estimators with the scikit-learn interface, which validate arguments, run training and hold fitted attributes."""
