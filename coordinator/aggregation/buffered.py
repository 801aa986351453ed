"""The aggregator of asynchronous rounds: each update is a move from the global it started from."""

from functools import reduce

import numpy as np

from fedstride.common.job.schema import Job
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import move_of, moved
from fedstride.common.tensors.dtypes import Array, is_floating, narrow
from fedstride.common.tensors.packing import Span
from fedstride.common.tensors.sums import Sums
from fedstride.coordinator.aggregation.aggregator import Aggregator, Updates


class Buffered(Aggregator):
    """The shares need not add up to 1. Statistics such as BatchNorm's move towards each update."""

    def __init__(self, job: Job, updates: Updates) -> None:
        super().__init__(job, updates)
        self._parts = list(zip(self.contributions, updates.origins, strict=True))

    def block(self, span: Span) -> Bytes:
        if not is_floating(span.dtype):
            return narrow(
                reduce(np.maximum, map(span.values, [self.start, *self.paths])), span.dtype
            )
        total, weight = np.zeros(span.numbers), sum(each.share for each in self.contributions)
        for (path, share), origin in self._parts:
            if span.role == "trainable":
                total += share * move_of(span, origin.start, span.read(path))
            else:
                total += share / max(1.0, weight) * move_of(span, self.start, span.read(path))
        return moved(span, self.start, total)

    def add_sums(self, sums: Sums) -> Array:
        parts = (
            share * origin.has_current_arrays * self.sums_in(path, sums)
            for (path, share), origin in self._parts
        )
        return np.asarray(sum(parts))
