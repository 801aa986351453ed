"""The default aggregator: the weighted mean of floating tensors, and the maximum of the others."""

from functools import reduce

import numpy as np

from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import weighted_mean
from fedstride.common.tensors.dtypes import is_floating, narrow
from fedstride.common.tensors.packing import Span
from fedstride.coordinator.aggregation.aggregator import Aggregator


class Mean(Aggregator):
    shows_updates = True

    def block(self, span: Span) -> Bytes:
        if is_floating(span.dtype):
            return weighted_mean(span, self.start, self.contributions)
        return narrow(reduce(np.maximum, map(span.values, self.paths)), span.dtype)
