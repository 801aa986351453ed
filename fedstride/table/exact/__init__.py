"""Regressions on the sites' tables that equal the same regressions on their pooled rows."""
