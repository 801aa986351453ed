"""Makes the next global from the spooled updates, a block at a time and in a fixed order."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedstride.common.manifest import ITEM_SIZES, Packing, Span
from fedstride.common.numbers import Array, is_floating, narrow, widen

BLOCK = 1 << 20  # bytes: small enough that a sum stays in the processor's cache


class Contribution(NamedTuple):
    path: Path
    examples: int


def aggregate(
    packing: Packing, start: Path, updates: Sequence[Contribution]
) -> Iterator[memoryview]:
    """The weighted mean of floating tensors, and the maximum of the others."""
    total = sum(update.examples for update in updates)
    shares = [update.examples / total for update in updates]
    descriptors: list[int] = []
    try:
        for path in (start, *(update.path for update in updates)):
            descriptors.append(os.open(path, os.O_RDONLY))

        def combine(span: Span) -> memoryview:
            block = _Block(span, descriptors[0], descriptors[1:])
            return _mean(block, shares) if is_floating(span.dtype) else _maximum(block)

        offsets = range(0, packing.size, BLOCK)
        spans = [
            span for offset in offsets for span in packing.spans_within(offset, offset + BLOCK)
        ]
        yield from _ahead(combine, spans) if len(offsets) > 1 else map(combine, spans)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _ahead(combine: Callable[[Span], memoryview], spans: list[Span]) -> Iterator[memoryview]:
    """`map`, on threads that stay only a few blocks ahead of the reader."""
    threads = min(os.cpu_count() or 1, 4)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[memoryview]] = deque()
        for span in spans:
            pending.append(pool.submit(combine, span))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Block:
    """One span of the global and of each update."""

    def __init__(self, span: Span, start: int, updates: Sequence[int]) -> None:
        self.dtype = span.dtype
        self._span, self._updates = span, updates
        self.start = self._read(start)

    def updates(self) -> Iterator[Array]:
        return (widen(self._read(update), self.dtype) for update in self._updates)

    def _read(self, descriptor: int) -> bytes:
        return os.pread(descriptor, self._span.stop - self._span.start, self._span.start)


@np.errstate(all="ignore")
def _mean(block: _Block, shares: Sequence[float]) -> memoryview:
    # Summing the moves, not the values, gives back exactly what no site changed, even -0.0.
    start = widen(block.start, block.dtype)
    back, scratch = np.zeros_like(start), np.empty_like(start)
    for values, share in zip(block.updates(), shares, strict=True):
        np.subtract(start, values, out=scratch)
        scratch *= share
        back += scratch
    mean = np.subtract(start, back, out=back)
    if np.isfinite(mean).all():
        return narrow(mean, block.dtype)
    return _mean_beside_infinities(block, shares, mean)


def _mean_beside_infinities(block: _Block, shares: Sequence[float], mean: Array) -> memoryview:
    """A move from an infinity means nothing: it stays, unless every site has replaced it."""
    where = np.flatnonzero(~np.isfinite(mean))
    total = np.zeros(len(where))
    for values, share in zip(block.updates(), shares, strict=True):
        total += values[where].astype(np.float64) * share
    mean[where] = total
    # Copied as bits, since rounding would not keep a NaN's.
    bits = f"u{min(ITEM_SIZES[block.dtype], mean.itemsize)}"
    result = np.frombuffer(narrow(mean, block.dtype), bits)
    kept = ~np.isfinite(mean)
    result[kept] = np.frombuffer(block.start, bits)[kept]
    return result.view(np.uint8).data


def _maximum(block: _Block) -> memoryview:
    updates = block.updates()
    largest = next(updates).copy()
    for values in updates:
        np.maximum(largest, values, out=largest)
    return narrow(largest, block.dtype)
