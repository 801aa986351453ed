"""The default aggregator: the weighted mean of floating tensors, and the maximum of the others."""

import numpy as np

from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import narrow_beside_infinities
from fedstride.common.tensors.dtypes import is_floating, narrow
from fedstride.common.tensors.packing import Span
from fedstride.coordinator.aggregation.aggregator import Aggregator


class Mean(Aggregator):
    shows_updates = True

    def block(self, span: Span) -> Bytes:
        return self._mean(span) if is_floating(span.dtype) else self._maximum(span)

    @np.errstate(all="ignore")
    def _mean(self, span: Span) -> Bytes:
        # Summing the moves, not the values, gives back exactly what no site changed, even -0.0.
        before = span.values(self.start)
        back, scratch = np.zeros_like(before), np.empty_like(before)
        for path, share in self.contributions:
            np.subtract(before, span.values(path), out=scratch)
            scratch *= share
            back += scratch
        mean = np.subtract(before, back, out=back)
        if not (finite := np.isfinite(mean)).all():
            # A move from an infinity means nothing: it stays, unless every site has replaced it.
            mean[~finite] = sum(
                span.values(path)[~finite].astype(np.float64) * share
                for path, share in self.contributions
            )
        return narrow_beside_infinities(mean, span, self.start)

    def _maximum(self, span: Span) -> Bytes:
        largest = span.values(self.paths[0]).copy()
        for path in self.paths[1:]:
            np.maximum(largest, span.values(path), out=largest)
        return narrow(largest, span.dtype)
