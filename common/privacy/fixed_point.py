"""Moves as whole numbers, whose sum wraps around as masks need but can never overflow.

Each site sends its share of the mean move, and the shares add up to at most 1. So while every
move is within the range, so is the sum, and it fits a word with a bit to spare for rounding.
Named sums have no range that a job could state, so each number takes 128 bits, 64 after the point.
A coarse sum lies between -1 and 1, and takes a word.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedstride.common.job.schema import Privacy
from fedstride.common.privacy import masks
from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.deltas import lengths, move_of, shrinkage
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.packing import Packing, Span
from fedstride.common.tensors.sums import NO_SUMS, Sums

BUFFER_ROOM = 2**20  # counts and variances move much further than weights do
_COARSE_UNIT = 2.0**-30
_SIGN = np.int64(-(2**63))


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
        self.masked_size = size

    @classmethod
    def of(cls, privacy: Privacy, packing: Packing) -> FixedPoint | None:
        return cls(packing, privacy) if privacy.secure_aggregation else None

    def defect(self, start: Path, update: Iterable[Bytes]) -> str | None:
        """Say why an update cannot be encoded: it is not finite, or does not fit the range."""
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
        self,
        start: Path,
        update: Iterable[Bytes],
        share: float,
        own_masks: Sequence[masks.Mask],
        sums: Sums = NO_SUMS,
    ) -> Iterator[Bytes]:
        """A site's `share` of its move and its sums, masked. It may read `update` twice."""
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
            masks.apply(own_masks, words.start, whole)
            yield whole.view(np.uint8).data
        if sums.size:
            exact, coarse = sums.split(sums.read(update, self._packing.size))
            yield self._with_masks(_to_integer(exact * share), own_masks, sums)
            whole = np.rint(coarse.astype(float) * (share / _COARSE_UNIT)).astype("i4").view("u4")
            masks.apply(own_masks, self.masked_size + 2 * sums.exact_size, whole)
            yield whole.view(np.uint8).data

    def decode(self, span: Span, total: Array, share: float) -> Array:
        """The mean move of sites that together had this `share`."""
        words = self.words[span]
        move: Array = total.view(words.dtype[1:]).astype(f"f{total.itemsize}")
        move *= self._unit(span, words) / share
        return move

    def decode_sums(
        self, updates: Sequence[Path], residue: Sequence[masks.Mask], sums: Sums
    ) -> Array:
        """The total of the sums in these masked updates."""
        exact = Span("uint8", "buffer", self.masked_size, self.masked_size + 2 * sums.exact_size)
        total = sum(int.from_bytes(exact.read(path), "little") for path in updates)
        digits = self._with_masks(total + _bias(exact.size), residue, sums)
        low, high = (np.frombuffer(digits, np.int64) ^ _SIGN).reshape(-1, 2).T
        coarse = Span("uint32", "buffer", exact.stop, self.masked_size + 2 * sums.size)
        words = unmasked_total(coarse, updates, residue)
        return np.concatenate([high + low * 2.0**-64, words.view("i4") * _COARSE_UNIT])

    def _with_masks(self, number: int, added: Sequence[masks.Mask], sums: Sums) -> bytes:
        """Add the masks to one long integer, which wraps around at twice the exact sums' size."""
        size = 2 * sums.exact_size
        for key, sign in added if size else ():
            stream = np.zeros(size, np.uint8)
            masks.apply([masks.Mask(key, 1)], self.masked_size, stream)
            number += sign * int.from_bytes(stream.data, "little")
        return (number & ((1 << 8 * size) - 1)).to_bytes(size, "little")

    def _limit(self, span: Span) -> float:
        if span.role != "trainable":
            return self._range * BUFFER_ROOM
        return self._guarantee.clip if self._guarantee else self._range

    def _unit(self, span: Span, words: Span) -> float:
        return self._limit(span) / (2.0**30 if words.dtype == "uint32" else 2.0**62)


def unmasked_total(words: Span, updates: Sequence[Path], residue: Sequence[masks.Mask]) -> Array:
    """Add these words of the masked updates, and cancel the masks that are left."""
    total = words.values(updates[0]).copy()
    for path in updates[1:]:
        total += words.values(path)
    masks.apply(residue, words.start, total)
    return total


def _to_integer(values: Array) -> int:
    """One long integer, in which each value is two signed 64-bit digits: fraction, then whole."""
    whole = np.rint(values)
    whole += values - whole == 0.5  # a digit reaches -2**63, but not 2**63
    digits = np.stack([np.rint((values - whole) * 2.0**64), whole], axis=1).astype(np.int64) ^ _SIGN
    return int.from_bytes(digits.tobytes(), "little") - _bias(digits.nbytes)


def _bias(size: int) -> int:
    """What makes every signed digit of so many bytes an unsigned one."""
    return int.from_bytes(np.full(size // 8, _SIGN).tobytes(), "little")
