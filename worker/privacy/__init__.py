"""A site's policy and budget, DP-SGD, and its side of secure aggregation."""
