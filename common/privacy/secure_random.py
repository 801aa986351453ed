"""Random numbers that privacy rests on. They come from the system, and never from a seed."""

import os

import numpy as np

from fedstride.common.tensors.dtypes import Array


def uniform(count: int) -> Array:
    """Uniform numbers, strictly between 0 and 1."""
    whole = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return (whole + 0.5) / 2.0**52


def normal(count: int) -> Array:
    """Gaussian noise in float64, so that rounding to the model's dtype hides which floats occur."""
    from scipy.special import ndtri  # of the privacy extra

    values: Array = ndtri(uniform(count))
    return values


def sample(count: int, rate: float) -> list[int]:
    """Poisson sampling: each number below `count` is in it by a toss of its own."""
    if rate >= 1:
        return list(range(count))
    chosen: list[int] = []
    last = -1.0
    while last < count:  # by the gaps between those chosen, so a large `count` costs no more
        gaps = np.floor(np.log(uniform(int(count * rate) + 16)) / np.log1p(-rate)) + 1
        places = last + gaps.cumsum()
        chosen += places[places < count].astype(int).tolist()
        last = places[-1]
    return chosen
