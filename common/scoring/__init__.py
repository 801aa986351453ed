"""Pooled scores: the values that all sites' examples together give, from tallies that add up."""
