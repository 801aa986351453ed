"""The aggregators of private jobs: the mean of masked updates, and the mean with noise."""

import math

import numpy as np

from fedstride.common.job.schema import Job
from fedstride.common.privacy import secure_random
from fedstride.common.privacy.fixed_point import FixedPoint, unmasked_total
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import moved
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.packing import Span
from fedstride.common.tensors.sums import Sums
from fedstride.coordinator.aggregation.aggregator import Aggregator, Updates
from fedstride.coordinator.aggregation.robust import scales_within, sum_of_moves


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
        total = unmasked_total(self._fixed.words[span], self.paths, self._residue)
        return self._fixed.decode(span, total, self._share)


class NoisedMean(Aggregator):
    """The clipped moves and noise, over a fixed count. Under masks, each worker clips its own."""

    def __init__(self, job: Job, updates: Updates, deviation: float) -> None:
        super().__init__(job, updates)
        assert job.privacy.per_site
        self._deviation, is_masked = deviation, job.privacy.secure_aggregation and self.paths
        self._masked = MaskedMean(job, updates) if is_masked else None
        scales = scales_within(None if is_masked else job.privacy.per_site.clip, updates)
        self._clipped = list(zip(self.paths, scales["trainable"], strict=True))

    def block(self, span: Span) -> Bytes:
        if span.role != "trainable":
            return span.read(self.start)
        if self._masked:  # all weigh alike
            total = np.multiply(self._masked.move(span), len(self.paths), dtype="f8")
        else:
            total = sum_of_moves(span, self.start, self._clipped)
        total += self._deviation * secure_random.normal(span.numbers)
        return moved(span, self.start, total / self.job.workers.chosen)
