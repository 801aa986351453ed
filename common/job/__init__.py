"""A job: its schema, how it is read, and how it travels."""
