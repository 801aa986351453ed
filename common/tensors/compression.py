"""One model as a small difference from another: block-wise quantisation with error feedback.

A difference follows the model's packing, span by span within each chunk. A buffer's span is
its exact new bytes. A trainable span is one float32 scale for each block of 128 numbers, then
a signed code for each number: new = old - code * scale. What the codes miss is the residual,
which the sender adds to its next difference, so nothing is lost, only delayed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from fedstride.common.storage.blobs import Blob, Bytes, read_chunks
from fedstride.common.tensors.deltas import find_unmoved, is_unchanged
from fedstride.common.tensors.dtypes import Array, narrow, widen
from fedstride.common.tensors.packing import Packing, Span

BLOCK = 128
BITS = {"int8": 8, "int4": 4}


class Codec:
    def __init__(self, packing: Packing, bits: int) -> None:
        self.bits, self._packing = bits, packing
        self.size = sum(map(self._encoded_size, packing.blocks))

    @classmethod
    def named(cls, compression: str, packing: Packing) -> Codec | None:
        return cls(packing, BITS[compression]) if compression in BITS else None

    def encode(
        self,
        old: Path,
        new: Iterable[Bytes],
        residual: Path | None,
        save: Callable[[Iterable[Bytes]], Blob],
    ) -> tuple[list[Bytes], Blob]:
        """The difference, and the next residual, which is streamed to `save`."""
        difference: list[Bytes] = []

        def residuals() -> Iterator[Bytes]:
            pieces = (piece for _, piece in self._packing.split(new))
            with residual.open("rb") if residual else nullcontext() as file:
                for span, after, still in find_unmoved(self._packing, old, pieces):
                    if span.role != "trainable":
                        difference.append(bytes(after))
                        continue
                    pending = np.frombuffer(file.read(4 * span.numbers), "f4") if file else 0.0
                    held, width = np.zeros(span.numbers, "f4"), span.size // span.numbers
                    for part in still:  # a frozen tensor's residual waits until it moves again
                        held[part.start // width : part.stop // width] = 1
                    held *= pending
                    encoded, missed = self._encode(span, span.read(old), after, pending - held)
                    difference.append(encoded)
                    yield narrow(missed + held, "float32")

        return difference, save(residuals())

    def apply(self, old: Path, difference: Path) -> Iterator[Bytes]:
        """The new model: the same bits on every host."""
        with difference.open("rb") as file:
            for span, before in self._packing.split(read_chunks(old)):
                encoded = file.read(self._encoded_size(span))
                yield self._decode(span, before, encoded) if span.role == "trainable" else encoded

    def _encoded_size(self, span: Span) -> int:
        if span.role != "trainable":
            return span.size
        return _blocks(span) * (4 + BLOCK * self.bits // 8)

    @np.errstate(all="ignore")
    def _encode(
        self, span: Span, old: Bytes, new: Bytes, pending: Array | float
    ) -> tuple[bytes, Array]:
        before, after = widen(old, span.dtype), widen(new, span.dtype)
        padded = np.zeros(_blocks(span) * BLOCK, np.float32)
        wanted = padded[: len(before)]
        np.add(_drop(before, after), pending, out=wanted, casting="same_kind")
        blocks, top = padded.reshape(-1, BLOCK), 2 ** (self.bits - 1) - 1
        # A NaN or an infinity reaches the scale, where the receiver will find it.
        scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(top)
        ratios = blocks / np.maximum(scales, np.finfo(np.float32).tiny)
        codes = np.rint(ratios, out=ratios).astype(np.int8)
        if self.bits == 4:
            codes = (codes[:, : BLOCK // 2] << 4) | (codes[:, BLOCK // 2 :] & 15)
        encoded = scales.tobytes() + codes.tobytes()
        received = widen(self._decode(span, old, encoded), span.dtype)
        return encoded, (wanted - _drop(before, received)).astype(np.float32, copy=False)

    @np.errstate(all="ignore")
    def _decode(self, span: Span, old: Bytes, encoded: bytes) -> memoryview:
        blocks, before = _blocks(span), widen(old, span.dtype)
        scales = np.frombuffer(encoded, np.float32, blocks).reshape(-1, 1)
        codes = np.frombuffer(encoded, np.int8, offset=4 * blocks).reshape(blocks, -1)
        if self.bits == 4:
            codes = np.hstack([codes >> 4, codes << 4 >> 4])
        return narrow(before - (codes * scales).ravel()[: len(before)], span.dtype)


def _drop(before: Array, after: Array) -> Array:
    """before - after, and 0 where both hold the same infinity or a NaN."""
    drop: Array = before - after
    if not np.isfinite(drop).all():
        drop[is_unchanged(before, after)] = 0
    return drop


def _blocks(span: Span) -> int:
    return math.ceil(span.numbers / BLOCK)
