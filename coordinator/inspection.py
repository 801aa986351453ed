"""Follows an update's chunks as they come, before they can touch the sum."""

import math
from pathlib import Path

import numpy as np

from fedstride.common.blobs import Bytes, shared_map
from fedstride.common.moves import Lengths
from fedstride.common.numbers import Array, is_floating, widen
from fedstride.common.packing import Packing, Span


class Inspection:
    """Measures the update's move, and finds a NaN or an infinity that the global does not hold."""

    def __init__(self, packing: Packing, start: Path) -> None:
        self.defect: str | None = None
        self._packing, self._start, self._offset = packing, shared_map(start), 0
        self._squares: Lengths = {"trainable": 0.0, "buffer": 0.0}

    @property
    def move(self) -> Lengths:
        return {role: math.sqrt(square) for role, square in self._squares.items()}

    @np.errstate(all="ignore")
    def add(self, chunk: Bytes) -> None:
        offset, self._offset = self._offset, self._offset + len(chunk)
        for span in self._packing.spans_within(offset, self._offset):
            if is_floating(span.dtype) and not self.defect:
                piece = memoryview(chunk)[span.start - offset : span.stop - offset]
                values = widen(piece, span.dtype)
                held = widen(self._start[span.start : span.stop], span.dtype)
                move = values - held
                # Not BLAS's product, which starts threads and differs between processors.
                if not math.isfinite(square := np.einsum("i,i", move, move)):
                    self.defect = self._new_infinity(span, values, held)
                    square = np.square(move[np.isfinite(move)], dtype="f8").sum()
                self._squares[span.role] += float(square)

    def _new_infinity(self, span: Span, values: Array, held: Array) -> str | None:
        allowed = np.isfinite(values) | (values == held) | (np.isnan(values) & np.isnan(held))
        if allowed.all():
            return None
        first = int(allowed.argmin())
        name = self._packing.name_at(span, first)
        return f"tensor {name} holds {'NaN' if np.isnan(values[first]) else 'an infinity'}"
