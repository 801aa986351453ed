"""Aggregators that a few bad sites cannot drag far: a norm bound, a trimmed mean and a median."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedstride.common.job.schema import Job
from fedstride.common.storage.blobs import Bytes, read_chunks
from fedstride.common.tensors.deltas import lengths, move_of, moved, shrinkage
from fedstride.common.tensors.dtypes import Array, is_floating
from fedstride.common.tensors.packing import Span
from fedstride.common.tensors.sums import Sums
from fedstride.coordinator.aggregation.aggregator import Aggregator, Updates

TRIM = 0.2
SORTED_BYTES = 4 << 20  # of all updates together, on each thread


class Robust(Aggregator):
    """Shrinks each move to algorithm.norm_bound, if there is one, and then takes their mean.

    A subclass overrides `move` to combine them in another way.
    """

    def __init__(self, job: Job, updates: Updates) -> None:
        super().__init__(job, updates)
        self.scales = scales_within(job.algorithm.norm_bound, updates)

    def move(self, span: Span) -> Array:
        """The aggregate's move from the global, for a span of floating numbers."""
        pairs = zip(self.contributions, self.scales[span.role], strict=True)
        return sum_of_moves(span, self.start, [(path, share * x) for (path, share), x in pairs])

    def block(self, span: Span) -> Bytes:
        if is_floating(span.dtype):
            return moved(span, self.start, self.move(span))
        # Any one site could set a counter's maximum, so it takes the median.
        return moved(span, self.start, self.middle(span, [1.0] * len(self.paths), len(self.paths)))

    def add_sums(self, sums: Sums) -> Array:
        """The plain mean of the sums, each shrunk to the median length. All of them are coarse."""
        own = [math.sqrt(np.square(self.sums_in(path, sums)).sum()) for path in self.paths]
        limit, pairs = statistics.median_low(own), zip(self.paths, own, strict=True)
        parts = (shrinkage(length, limit) * self.sums_in(path, sums) for path, length in pairs)
        return np.asarray(sum(parts) / len(self.paths))

    @np.errstate(all="ignore")
    def middle(self, span: Span, scales: Sequence[float], dropped: int) -> Array:
        """For each number, the mean of its moves but up to `dropped` at each end."""
        count, parts = len(self.paths), []
        stretch, dropped = max(64, SORTED_BYTES // count // 8 * 8), min(dropped, (count - 1) // 2)
        for offset in range(span.start, span.stop, stretch):
            part = span._replace(start=offset, stop=min(offset + stretch, span.stop))
            pairs = zip(self.paths, scales, strict=True)
            moves = np.stack([move_of(part, self.start, part.read(p)) * x for p, x in pairs], 1)
            moves.sort(axis=1)
            parts.append(moves[:, dropped : count - dropped].mean(axis=1, dtype=np.float64))
        return np.concatenate(parts)


class TrimmedMean(Robust):
    """Ignores the shares, which rest on the sizes that sites claim."""

    def move(self, span: Span) -> Array:
        dropped = math.ceil(round((self.job.algorithm.trim or TRIM) * len(self.paths), 9))
        return self.middle(span, self.scales[span.role], dropped)


class Median(Robust):
    def move(self, span: Span) -> Array:
        return self.middle(span, self.scales[span.role], dropped=len(self.paths))


ROBUST: dict[str, type[Robust]] = {"mean": Robust, "median": Median, "trimmed-mean": TrimmedMean}
"""By the value of algorithm.aggregate."""


def scales_within(bound: float | str | None, updates: Updates) -> dict[str, list[float]]:
    """What shrinks each move to the bound. Buffers have other units, so they go by the median."""
    packing, start, contributions, *_ = updates
    if bound is None or not contributions:
        return dict.fromkeys(("trainable", "buffer"), [1.0] * len(contributions))
    found, scales = [lengths(packing, start, read_chunks(each.path)) for each in contributions], {}
    for role in found[0]:
        own = [each[role] for each in found]
        is_given = role == "trainable" and not isinstance(bound, str)
        limit = float(bound) if is_given else statistics.median_low(own)
        scales[role] = [shrinkage(length, limit) for length in own]
    return scales


def sum_of_moves(span: Span, start: Path, weighted: Sequence[tuple[Path, float]]) -> Array:
    total = np.zeros(span.numbers)
    for path, weight in weighted:
        if weight:  # 0 for a move so long that it is infinite
            total += move_of(span, start, span.read(path)) * np.float64(weight)
    return total
