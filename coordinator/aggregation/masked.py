"""The mean of masked updates, a block at a time."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedstride.common.privacy import masks
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.packing import Span
from fedstride.coordinator.aggregation.mean import Contribution, moved


class MaskedMean:
    def __init__(
        self,
        fixed: FixedPoint,
        updates: Sequence[Contribution],
        residue: Sequence[masks.Mask],
        start: Path,
    ) -> None:
        self._fixed, self._residue, self._start = fixed, residue, start
        self._paths = [update.path for update in updates]
        self._share = math.fsum(update.share for update in updates)  # below 1 after a dropout

    def block(self, span: Span) -> Bytes:
        return moved(span, self._start, self._move(span))

    def total(self, span: Span) -> Array:
        """The sum of the moves, where all weigh alike."""
        return np.multiply(self._move(span), len(self._paths), dtype="f8")

    def _move(self, span: Span) -> Array:
        words = self._fixed.words[span]
        total = words.values(self._paths[0]).copy()
        for path in self._paths[1:]:
            total += words.values(path)
        masks.apply(self._residue, words.start, total)
        return self._fixed.decode(span, total, self._share)
