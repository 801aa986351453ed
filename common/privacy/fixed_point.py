"""Moves as whole numbers, whose sum wraps around as masks need but can never overflow.

Each site sends its share of the mean move, and the shares add up to at most 1. So while every
move is within the range, so is the sum, and it fits a word with a bit to spare for rounding.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedstride.common.job.schema import Privacy
from fedstride.common.privacy import masks
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import lengths, move_of, shrinkage
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.packing import Packing, Span, TensorSpec

BUFFER_ROOM = 2**20  # counts and variances move much further than weights do


class FixedPoint:
    def __init__(self, packing: Packing, privacy: Privacy) -> None:
        self._packing, self._range, self._guarantee = packing, privacy.range, privacy.per_site
        self.words: dict[Span, Span] = {}
        """Where each of the packing's blocks lies in a masked update."""
        size = 0
        for span in packing.blocks:
            bits = 32 if span.role == "trainable" and span.dtype != "float64" else 64
            start, size = size, size + span.numbers * bits // 8
            self.words[span] = Span(f"uint{bits}", span.role, start, size)
        self.masked = Packing([TensorSpec(("masked",), "uint8", (size,), "buffer")])

    @classmethod
    def of(cls, privacy: Privacy, packing: Packing) -> "FixedPoint | None":
        return cls(packing, privacy) if privacy.secure_aggregation else None

    def defect(self, start: Path, update: Iterable[Bytes]) -> str | None:
        """What the coordinator's inspection would find, or what would not fit the range."""
        for span, piece in self._packing.split(update):
            move = move_of(span, start, piece)
            limit = np.finfo(move.dtype).max if self._guarantee else self._limit(span)
            if not (-limit <= move.min() and move.max() <= limit):
                first = int((np.abs(move) <= limit).argmin())
                name = self._packing.name_at(span, first)
                if np.isfinite(move[first]):
                    return f"tensor {name} moved by over {limit:g}; raise privacy.range"
                return f"tensor {name} holds {'NaN' if np.isnan(move[first]) else 'an infinity'}"
        return None

    def encode(
        self, start: Path, update: Iterable[Bytes], share: float, hiding: Sequence[masks.Mask]
    ) -> Iterator[Bytes]:
        """Under differential privacy `update` is read twice, since it is clipped first."""
        if self._guarantee:
            length = lengths(self._packing, start, update)["trainable"]
            share *= shrinkage(length, self._guarantee.clip * (1 - 2**-22))  # float32's rounding
        for span, piece in self._packing.split(update):
            move, words = move_of(span, start, piece), self.words[span]
            scaled = move if words.dtype == "uint32" else move.astype(np.float64)
            scaled *= share / self._unit(span, words)
            if not self._guarantee:  # or else towards 0, so that no move outgrows its clip
                np.rint(scaled, out=scaled)
            whole = scaled.astype(words.dtype[1:]).view(words.dtype)
            masks.apply(hiding, words.start, whole)
            yield whole.view(np.uint8).data

    def decode(self, span: Span, total: Array, share: float) -> Array:
        """The mean move of sites that together had this `share`."""
        words = self.words[span]
        move: Array = total.view(words.dtype[1:]).astype(f"f{total.itemsize}")
        move *= self._unit(span, words) / share
        return move

    def _limit(self, span: Span) -> float:
        if span.role != "trainable":
            return self._range * BUFFER_ROOM
        return self._guarantee.clip if self._guarantee else self._range

    def _unit(self, span: Span, words: Span) -> float:
        return self._limit(span) / (2.0**30 if words.dtype == "uint32" else 2.0**62)
