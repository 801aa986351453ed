"""Aggregates that a few bad sites cannot drag far: median, trimmed mean, and a norm bound."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedstride.common.job.schema import AlgorithmSettings
from fedstride.common.storage.blobs import Bytes, read_chunks
from fedstride.common.tensors.deltas import lengths, move_of, shrinkage
from fedstride.common.tensors.dtypes import Array, is_floating
from fedstride.common.tensors.packing import Packing, Span
from fedstride.coordinator.aggregation.mean import Contribution, each_block, moved

TRIM = 0.2
SORTED_BYTES = 4 << 20  # of all updates together, on each thread


def robust_aggregate(
    packing: Packing, start: Path, updates: Sequence[Contribution], settings: AlgorithmSettings
) -> Iterator[Bytes]:
    """Only the mean uses the updates' shares, which rest on the sizes that sites claim."""
    paths, most = [update.path for update in updates], (len(updates) - 1) // 2
    scales = scales_within(settings.norm_bound, packing, start, paths)
    trimmed = min(most, math.ceil(round((settings.trim or TRIM) * len(updates), 9)))

    def combine(span: Span) -> Bytes:
        if not is_floating(span.dtype):  # any one site could set a maximum
            move = _middle(span, start, paths, [1.0] * len(paths), most)
        elif settings.aggregate == "mean":
            pairs = zip(updates, scales[span.role], strict=True)
            move = sum_of_moves(span, start, [Contribution(p, w * s) for (p, w), s in pairs])
        else:
            dropped = most if settings.aggregate == "median" else trimmed
            move = _middle(span, start, paths, scales[span.role], dropped)
        return moved(span, start, move)

    return each_block(combine, packing)


def scales_within(
    bound: float | str | None, packing: Packing, start: Path, paths: Sequence[Path]
) -> dict[str, list[float]]:
    """What shrinks each move to the bound. Buffers have other units, so they go by the median."""
    if bound is None or not paths:
        return dict.fromkeys(("trainable", "buffer"), [1.0] * len(paths))
    found, scales = [lengths(packing, start, read_chunks(path)) for path in paths], {}
    for role in found[0]:
        own = [each[role] for each in found]
        is_given = role == "trainable" and not isinstance(bound, str)
        limit = float(bound) if is_given else statistics.median_low(own)
        scales[role] = [shrinkage(length, limit) for length in own]
    return scales


def sum_of_moves(span: Span, start: Path, updates: Sequence[Contribution]) -> Array:
    total = np.zeros(span.numbers)
    for path, weight in updates:
        if weight:  # 0 for a move so long that it is infinite
            total += move_of(span, start, span.read(path)) * np.float64(weight)
    return total


@np.errstate(all="ignore")
def _middle(
    span: Span, start: Path, paths: Sequence[Path], scales: Sequence[float], dropped: int
) -> Array:
    """For each number, the mean of its moves but the `dropped` lowest and highest."""
    stretch, parts = max(64, SORTED_BYTES // len(paths) // 8 * 8), []
    for offset in range(span.start, span.stop, stretch):
        part = span._replace(start=offset, stop=min(offset + stretch, span.stop))
        pairs = zip(paths, scales, strict=True)
        moves = np.stack([move_of(part, start, part.read(path)) * s for path, s in pairs], axis=1)
        moves.sort(axis=1)
        parts.append(moves[:, dropped : len(paths) - dropped].mean(axis=1, dtype=np.float64))
    return np.concatenate(parts)
