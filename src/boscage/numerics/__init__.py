"""Numerical building blocks shared by training and inference."""
