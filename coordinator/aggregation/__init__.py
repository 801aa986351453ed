"""Turns a round's spooled updates into the next global."""
