"""Finds the tensors that no site moved in a round, which the coordinator must not move either."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedstride.common.blobs import Bytes
from fedstride.common.packing import Packing, Span


def find_unmoved(
    packing: Packing, start: Path, mean: Iterable[Bytes]
) -> Iterator[tuple[Span, Bytes, list[slice]]]:
    """Each block, its piece of the mean, and its bytes in tensors that are wholly as at `start`.

    A block waits while its last tensor may yet differ in a later one.
    """
    edges, moved = [*packing.offsets, packing.size], set()
    waiting: deque[tuple[Span, Bytes | None, dict[int, slice]]] = deque()
    for span, piece in zip(packing.blocks, mean, strict=True):
        before, after = span.read(start), bytes(piece)
        parts = {
            index: slice(max(0, edges[index] - span.start), edges[index + 1] - span.start)
            for index in range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop))
        }
        moved |= {index for index, part in parts.items() if before[part] != after[part]}
        waiting.append((span, None if before == after else piece, parts))  # so memory is bounded
        while waiting and ((last := max(waiting[0][2])) in moved or edges[last + 1] <= span.stop):
            ready, kept, parts = waiting.popleft()
            unmoved = [part for index, part in parts.items() if index not in moved]
            yield ready, kept or ready.read(start), unmoved


def restore(piece: Bytes, mean: Bytes, unmoved: list[slice]) -> Bytes:
    """`piece`, with the mean's bytes in those places."""
    if piece is mean or not unmoved:
        return piece
    restored = bytearray(piece)
    for part in unmoved:
        restored[part] = mean[part]
    return memoryview(restored)
