"""The noised mean of clipped moves, under differential privacy per site."""

import numpy as np

from fedstride.common.job.schema import Job
from fedstride.common.privacy import secure_random
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import moved
from fedstride.common.tensors.packing import Span
from fedstride.coordinator.aggregation.aggregator import Aggregator, Updates
from fedstride.coordinator.aggregation.masked import MaskedMean
from fedstride.coordinator.aggregation.robust import scales_within, sum_of_moves


class NoisedMean(Aggregator):
    """Divides the sum by a number that the job fixes. Under masks, each worker clips its own."""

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
