"""Benchmark every estimator's fit, predict, save and load through each interface, against the fastest baseline."""
