"""Aggregates the spooled updates, a block at a time and in a fixed order."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedstride.common.storage.blobs import CHUNK, Bytes
from fedstride.common.tensors.dtypes import Array, is_floating, narrow
from fedstride.common.tensors.packing import ITEM_SIZES, Packing, Span


class Contribution(NamedTuple):
    path: Path
    share: float


def aggregate(packing: Packing, start: Path, shares: Sequence[Contribution]) -> Iterator[Bytes]:
    """For each block: the weighted mean of floating tensors, and the maximum of the others."""

    def combine(span: Span) -> Bytes:
        return _mean(span, start, shares) if is_floating(span.dtype) else _maximum(span, shares)

    return each_block(combine, packing)


def each_block(combine: Callable[[Span], Bytes], packing: Packing) -> Iterator[Bytes]:
    """`map`, on threads that stay only a few blocks ahead of the reader."""
    if packing.size <= CHUNK:
        yield from map(combine, packing.blocks)
        return
    threads = min(os.cpu_count() or 1, 4)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Bytes]] = deque()
        for span in packing.blocks:
            pending.append(pool.submit(combine, span))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@np.errstate(all="ignore")
def _mean(span: Span, start: Path, shares: Sequence[Contribution]) -> Bytes:
    # Summing the moves, not the values, gives back exactly what no site changed, even -0.0.
    before = span.values(start)
    back, scratch = np.zeros_like(before), np.empty_like(before)
    for path, share in shares:
        np.subtract(before, span.values(path), out=scratch)
        scratch *= share
        back += scratch
    mean = np.subtract(before, back, out=back)
    if not (finite := np.isfinite(mean)).all():
        # A move from an infinity means nothing: it stays, unless every site has replaced it.
        mean[~finite] = sum(
            span.values(path)[~finite].astype(np.float64) * share for path, share in shares
        )
    return narrow_beside_infinities(mean, span, start)


def moved(span: Span, start: Path, move: Array) -> Bytes:
    """The global after this move. A flag that any site raised is raised."""
    before = span.values(start)
    if span.dtype == "bool":
        return narrow(before + move > 1e-11, span.dtype)
    if not is_floating(span.dtype):
        return narrow(before + np.rint(move).astype(np.int64).astype(before.dtype), span.dtype)
    with np.errstate(all="ignore"):
        back = np.subtract(0, move, out=move)  # so that no move leaves -0.0 as it is
        after = np.subtract(before, back, out=back).astype(before.dtype, copy=False)
    return narrow_beside_infinities(after, span, start)


def narrow_beside_infinities(values: Array, span: Span, start: Path) -> Bytes:
    """Where a value is not finite, the global's own bits stay: rounding would not keep a NaN's."""
    if (finite := np.isfinite(values)).all():
        return narrow(values, span.dtype)
    bits = f"u{min(ITEM_SIZES[span.dtype], values.itemsize)}"
    result = np.frombuffer(narrow(values, span.dtype), bits)
    result[~finite] = np.frombuffer(span.read(start), bits)[~finite]
    return result.view(np.uint8).data


def _maximum(span: Span, updates: Sequence[Contribution]) -> Bytes:
    largest = span.values(updates[0].path).copy()
    for update in updates[1:]:
        np.maximum(largest, span.values(update.path), out=largest)
    return narrow(largest, span.dtype)
