"""Thread pools, thread limits and the collective operations of distributed fits."""
