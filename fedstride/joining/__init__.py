"""A user's own training loop as a worker."""
