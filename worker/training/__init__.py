"""Turns an assignment into an update."""
