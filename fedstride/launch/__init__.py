"""Starts a federation's processes on this host."""
