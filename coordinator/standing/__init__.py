"""A coordinator that stays up, and runs the jobs that are submitted to it."""
