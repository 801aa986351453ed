"""The coordinator: it runs the rounds and keeps the run."""
