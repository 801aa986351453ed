"""A short random projection of a round's move, by which it is compared with earlier ones."""

import numpy as np

from fedstride.common.tensors.dtypes import Array

WIDTH = 1021  # a prime, so that it falls in with no layer's shape; cosines are off by about 0.03


class Projection:
    """Adds a move's numbers into WIDTH totals, with the same random signs in every round."""

    def __init__(self) -> None:
        self.totals, self._random = np.zeros(WIDTH), np.random.RandomState(0)

    def add(self, block: Array) -> None:
        count, left = divmod(len(block), WIDTH)
        signs = (2 * self._random.randint(2, size=count + 1) - 1).astype(block.dtype)
        # Not a matrix product, whose bits would depend on the number of threads.
        self.totals += np.einsum("i,ij", signs[:count], block[: count * WIDTH].reshape(-1, WIDTH))
        self.totals[(self._random.randint(WIDTH) + np.arange(left)) % WIDTH] += (
            signs[count] * block[count * WIDTH :]
        )


def lengths(moves: Array) -> Array:
    found: Array = np.sqrt(np.einsum("...i,...i", moves, moves))
    return found


@np.errstate(all="ignore")
def cosines(move: Array, others: Array) -> Array:
    """Of the move's angle with each row of `others`, or 0 where there is no angle."""
    found: Array = np.einsum("i,ji", move, others) / (lengths(move) * lengths(others))
    found[~np.isfinite(found)] = 0
    return found
