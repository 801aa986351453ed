"""Follows a run as it goes."""
