"""The bins in which each column's log-odds are counted.

A key is a column number (high 32 bits) and a float32's rank among all float32 values (low 32
bits), so keys sort by column and then by value. An edge is the first key of a bin. The first grid
is arithmetic, and a finer one is the first with more edges.
"""

import functools
import zlib
from typing import Self

import numpy as np

from fedstride.common.tensors.dtypes import Array

MAX_COLUMNS = 4096
MAX_ADDED_EDGES = 2**16 + 2**14
_FIRST_BINS = 2**16
_FIRST_BINS_PER_COLUMN = 8192
_OCTAVE = 1 << 23  # the step in a float32's bits that doubles it
_FINE_OCTAVES = 5  # up to ±31; the 16 octaves after them share the bins of one
_ONE = 0x3F800000  # the bits of 1.0
_SIGN = 0x80000000


class Grid:
    def __init__(self, columns: int, added: Array) -> None:
        self.columns = columns
        self.added = added
        """The edges beyond those of the first grid, in order."""
        self.bins = columns * _first_bins(columns) + len(added)

    @classmethod
    def read(cls, data: bytes, columns: int) -> Self:
        """The grid that `encode` gave, or the first for no bytes. Raises ValueError otherwise."""
        if columns > MAX_COLUMNS:
            raise ValueError(f"a grid holds at most {MAX_COLUMNS} classes")
        if len(data) % 8 or len(data) > 8 * MAX_ADDED_EDGES:
            raise ValueError("the grid has a wrong length")
        added = np.frombuffer(data, "<i8").astype(np.int64)
        grid = cls(columns, added)
        inside = ((added >= 0) & (added < columns << 32)).all()
        if data and not (inside and np.diff(added).min(initial=1) > 0 and grid.widths.min() > 0):
            raise ValueError("the grid's edges do not fit the outputs")
        return grid

    def encode(self) -> bytes:
        return self.added.astype("<i8").tobytes()

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.encode())

    @functools.cached_property
    def edges(self) -> Array:
        first = first_edges(self.columns)
        return np.sort(np.concatenate([first, self.added])) if len(self.added) else first

    @functools.cached_property
    def widths(self) -> Array:
        """How many float32 values each bin holds."""
        return np.diff(self.edges, append=self.columns << 32)

    def bins_of(self, values: Array) -> Array:
        """The bin of each float32 in `values`, which has a row for each column."""
        columns = np.arange(self.columns, dtype=np.int32)[:, None]
        each = _first_bins(self.columns)
        bins = _first_bin(values, each)
        bins += columns * each
        if len(self.added):
            keys = _ranks(values) + (columns.astype(np.int64) << 32)
            bins += np.searchsorted(self.added, keys, "right")
        return bins


def _first_bins(columns: int) -> int:
    return min(_FIRST_BINS_PER_COLUMN, _FIRST_BINS // columns // 2 * 2)


def _first_bin(values: Array, bins: int) -> Array:
    """Bins that are even in the bits of 1 + |value|, which grow like its logarithm."""
    half = bins // 2
    size = np.abs(values)
    size += np.float32(1)
    steps: Array = size.view(np.int32)
    steps -= _ONE
    coarse = steps >> 4
    coarse += _FINE_OCTAVES * _OCTAVE * 15 // 16
    np.minimum(steps, coarse, out=steps)
    steps //= (_FINE_OCTAVES + 1) * _OCTAVE // half
    np.minimum(steps, half - 1, out=steps)
    steps ^= -(values < 0).view(np.int8)  # -1 - steps for negative values
    steps += half
    return steps


def _ranks(values: Array) -> Array:
    """Each float32's place in their order. Both zeros have the same."""
    bits = values.view(np.int32).astype(np.int64)
    return np.where(bits < 0, -(bits & (_SIGN - 1)), bits) + _SIGN


@functools.lru_cache(maxsize=4)
def first_edges(columns: int) -> Array:
    """The first grid's edges, found by bisection so that they agree with its rounding."""
    bins = _first_bins(columns)
    wanted = np.arange(1, bins)
    low, high = (np.full(bins - 1, end) for end in _ranks(np.array([-1e9, 1e9], np.float32)))
    for _ in range(32):
        middle = (low + high) // 2
        sizes = np.abs(middle - _SIGN).astype(np.int32).view(np.float32)
        reached = _first_bin(np.where(middle < _SIGN, -sizes, sizes), bins) >= wanted
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    edges: Array = (np.arange(columns, dtype=np.int64)[:, None] << 32) + np.append(0, high)
    return edges.ravel()
