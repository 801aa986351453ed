"""Rounds to a target, for each algorithm on six tasks: `python -m benchmarks.convergence`."""
