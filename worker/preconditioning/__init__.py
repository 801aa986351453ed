"""Preconditions each layer's gradient by a sketch of the whole federation's inputs to it."""
