"""How many numbers the sketches of `stride-plus` take, which both of its halves must agree on."""

import math
from collections.abc import Iterable

SKETCH = "sketch"
"""The name of the sum that sites send, and of the array that brings its mean back."""
RANK = 16
HEAD = 3
"""A layer's first numbers: a 1 if it is sketched, a 1 if it has an alignment, and that."""
TRAFFIC = 0.14
"""The most that a sketch adds to a plain update's bytes, unless it has at most SMALL numbers."""
SMALL = 512


def largest_rank(width: int) -> int:
    return min(RANK, width // 2)


def sketch_size(width: int, rank: int) -> int:
    """The numbers in the sketch of a layer whose inputs are `width` numbers wide."""
    return HEAD + (width + rank) * rank if rank else 0


def room_for_sketches(shapes: Iterable[tuple[int, ...]], update_bytes: int) -> int:
    """The numbers that all layers share. The coordinator cannot tell which tensors are layers."""
    widths = [math.prod(shape[1:]) + 1 for shape in shapes if len(shape) > 1]
    wanted = sum(sketch_size(width, largest_rank(width)) for width in widths)
    return min(wanted, max(SMALL, int(TRAFFIC * update_bytes / 2)))
