"""The globals, site state and updates on a worker's disk."""
