"""The worker's connections to its coordinator."""
