"""A run from its first round to its published model: the state machine, and its files."""
