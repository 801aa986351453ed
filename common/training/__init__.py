"""Tasks, batches and weights: the only torch in `common`."""
