"""An update as a move from its global: its length, its share of the mean, and what stood still.

The rule on infinities is here too. A global may hold an infinity or a NaN, as an attention mask
does. What it holds stays, bit for bit; there is no move from it; and no update may add another.
`common.training.weights` has the same rule for torch.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedstride.common.errors import SharedError
from fedstride.common.storage.blobs import Bytes, shared_map
from fedstride.common.tensors.dtypes import Array, is_floating, narrow, widen
from fedstride.common.tensors.packing import ITEM_SIZES, Packing, Span

type Lengths = dict[str, float]
"""Euclidean lengths by role: of the trainable parameters, and of the floating buffers."""


@np.errstate(all="ignore")
def move_of(span: Span, start: Path, piece: Bytes) -> Array:
    """The move from the global at `start` to this piece of an update."""
    before, after = span.values(start), widen(piece, span.dtype)
    if not is_floating(span.dtype):
        return (after.astype(np.int64) - before.astype(np.int64)).astype(np.float64)
    return zero_at_infinities(after - before, before)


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


def finite(values: Array) -> Array:
    """Only the finite numbers."""
    selected: Array = values[np.isfinite(values)]
    return selected


def zero_at_infinities(values: Array, start: Array) -> Array:
    """`values`, with 0 wherever the global's numbers, `start`, are not finite."""
    return values if (is_finite := np.isfinite(start)).all() else np.where(is_finite, values, 0)


def is_unchanged(before: Array, after: Array) -> Array:
    """Where both hold the same number, the same infinity or a NaN."""
    same: Array = (before == after) | (np.isnan(before) & np.isnan(after))
    return same


def new_infinity(packing: Packing, span: Span, before: Array, after: Array) -> str | None:
    """Names the first tensor that holds an infinity or a NaN which the global did not."""
    if (allowed := np.isfinite(after) | is_unchanged(before, after)).all():
        return None
    first = int(allowed.argmin())
    kind = "NaN" if np.isnan(after[first]) else "an infinity"
    return f"tensor {packing.name_at(span, first)} holds {kind}"


def narrow_beside_infinities(values: Array, span: Span, start: Path) -> Bytes:
    """`narrow`, with the global's own bits where a value is not finite: a cast changes a NaN's."""
    if (is_finite := np.isfinite(values)).all():
        return narrow(values, span.dtype)
    bits = f"u{min(ITEM_SIZES[span.dtype], values.itemsize)}"
    result = np.frombuffer(narrow(values, span.dtype), bits)
    result[~is_finite] = np.frombuffer(span.read(start), bits)[~is_finite]
    return result.view(np.uint8).data


@np.errstate(all="ignore")
def weighted_mean(span: Span, start: Path, weighted: Sequence[tuple[Path, float]]) -> Bytes:
    """The mean of floating updates. An infinity stays unless every site has replaced it."""
    # Summing the moves, not the values, gives back exactly what no site changed, even -0.0.
    before = span.values(start)
    back, scratch = np.zeros_like(before), np.empty_like(before)
    for path, share in weighted:
        np.subtract(before, span.values(path), out=scratch)
        scratch *= share
        back += scratch
    mean = np.subtract(before, back, out=back)
    if (is_finite := np.isfinite(mean)).all():
        return narrow(mean, span.dtype)
    lost = ~is_finite
    mean[lost] = sum(span.values(path)[lost].astype("f8") * share for path, share in weighted)
    return narrow_beside_infinities(mean, span, start)


def require_moves(packing: Packing, start: Path, update: Iterable[Bytes]) -> None:
    """Refuses a buffer that left infinity: where only moves are aggregated, it would stay there."""
    for span, piece in packing.split(update):
        if span.role == "buffer" and is_floating(span.dtype):
            left = np.isfinite(widen(piece, span.dtype)) & ~np.isfinite(span.values(start))
            if left.any():
                name = packing.name_at(span, int(left.argmax()))
                raise SharedError(
                    f"The buffer {name} starts at infinity and then leaves it, which secure and "
                    "robust aggregation cannot follow. Give it a finite first value."
                )


def lengths(packing: Packing, start: Path | None, update: Iterable[Bytes]) -> Lengths:
    """The lengths of the move from `start` or, with none, of the finite numbers themselves."""
    squares: Lengths = {"trainable": 0.0, "buffer": 0.0}
    for span, piece in packing.split(update):
        if is_floating(span.dtype):
            values = move_of(span, start, piece) if start else finite(widen(piece, span.dtype))
            with np.errstate(over="ignore"):
                squares[span.role] += float(np.square(values, dtype="f8").sum())
    return {role: math.sqrt(square) for role, square in squares.items()}


def shrinkage(length: float, bound: float) -> float:
    """The factor that brings a move of this length within the bound."""
    return 1.0 if length <= bound else bound / length


def shares[Key](examples: Mapping[Key, float], most: float | None = None) -> dict[Key, float]:
    """Shares by examples, with none above `most`. If sites are too few for that, all are equal."""
    sizes = sorted(filter(None, examples.values()), reverse=True)
    capped, rest, cap = 0, sum(sizes), max(most or 1.0, 1 / len(sizes))
    for size in sizes[:-1]:
        if (1 - capped * cap) * size / rest <= cap:
            break
        capped, rest = capped + 1, rest - size
    return {key: min(cap, (1 - capped * cap) * size / rest) for key, size in examples.items()}


def find_unmoved(
    packing: Packing, start: Path, mean: Iterable[Bytes]
) -> Iterator[tuple[Span, Bytes, list[slice]]]:
    """Each block, its piece of the mean, and its bytes in tensors that are wholly as at `start`.

    A block waits while its last tensor may yet differ in a later one.
    """
    edges = np.unique([*packing.offsets, packing.size])  # an empty tensor has none of its own
    moved, before = np.zeros(len(edges) - 1, bool), np.frombuffer(shared_map(start), np.uint8)
    waiting: deque[tuple[Span, Bytes | None, int, int]] = deque()
    for span, piece in zip(packing.blocks, mean, strict=True):
        first, stop = map(int, edges.searchsorted([span.start + 1, span.stop]) - [1, 0])
        differs = before[span.start : span.stop] != np.frombuffer(piece, np.uint8)
        here = np.logical_or.reduceat(differs, (edges[first:stop] - span.start).clip(0))
        moved[first:stop] |= here
        waiting.append((span, piece if here.any() else None, first, stop))  # so memory is bounded
        while waiting and (moved[(stop := waiting[0][3]) - 1] or edges[stop] <= span.stop):
            ready, kept, first, _ = waiting.popleft()
            bounds = (edges[first : stop + 1] - ready.start).clip(0)
            unmoved = [slice(*bounds[i : i + 2]) for i in np.flatnonzero(~moved[first:stop])]
            yield ready, kept or ready.read(start), unmoved


def restore(piece: Bytes, mean: Bytes, unmoved: list[slice]) -> Bytes:
    """`piece`, with the mean's bytes in those places."""
    if piece is mean or not unmoved:
        return piece
    restored = bytearray(piece)
    for part in unmoved:
        restored[part] = mean[part]
    return memoryview(restored)
