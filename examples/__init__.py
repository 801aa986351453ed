"""The benchmarks import these tasks."""
