"""Rounds to a target, for each algorithm on eleven tasks: `python -m benchmarks.convergence`."""
