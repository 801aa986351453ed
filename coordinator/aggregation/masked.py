"""The mean of masked updates, under secure aggregation."""

import math

from fedstride.common.job.schema import Job
from fedstride.common.privacy import masks
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import moved
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.packing import Span
from fedstride.common.tensors.sums import Sums
from fedstride.coordinator.aggregation.aggregator import Aggregator, Updates


class MaskedMean(Aggregator):
    def __init__(self, job: Job, updates: Updates) -> None:
        super().__init__(job, updates)
        self._fixed, self._residue = FixedPoint(updates.packing, job.privacy), updates.residue
        self._share = math.fsum(each.share for each in self.contributions)  # less after a dropout

    def block(self, span: Span) -> Bytes:
        return moved(span, self.start, self.move(span))

    def add_sums(self, sums: Sums) -> Array:
        return self._fixed.decode_sums(self.paths, self._residue, sums) / self._share

    def move(self, span: Span) -> Array:
        words = self._fixed.words[span]
        total = words.values(self.paths[0]).copy()
        for path in self.paths[1:]:
            total += words.values(path)
        masks.apply(self._residue, words.start, total)
        return self._fixed.decode(span, total, self._share)
