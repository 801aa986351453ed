"""Where each tensor lies in a model's bytes."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from fedstride.common.storage.blobs import CHUNK, Bytes, rechunk
from fedstride.common.tensors.dtypes import Array, widen

type Role = Literal["trainable", "buffer", "frozen", "personal"]

# What safetensors can store, in bytes per element.
ITEM_SIZES = {
    **dict.fromkeys(("float64", "complex64", "int64", "uint64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"), 1),
}


class TensorSpec(NamedTuple):
    names: tuple[str, ...]
    """More than one when tied."""
    dtype: str
    shape: tuple[int, ...]
    role: Role

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    def __str__(self) -> str:
        tie = f", tied as {' = '.join(self.names)}" if len(self.names) > 1 else ""
        return f"{self.dtype} {list(self.shape)} ({self.role}{tie})"


class Span(NamedTuple):
    """Bytes that all hold one dtype and role, whichever tensors they belong to."""

    dtype: str
    role: Role
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self, path: Path) -> bytes:
        with path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.start)

    def values(self, path: Path) -> Array:
        return widen(self.read(path), self.dtype)

    @property
    def numbers(self) -> int:
        """How many numbers it holds. A complex one counts as two."""
        return self.size // (4 if self.dtype == "complex64" else ITEM_SIZES[self.dtype])


class Packing:
    """Tensors end to end, in the order given."""

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        self.tensors = list(tensors)
        sizes = [spec.size for spec in self.tensors]
        *self.offsets, self.size = itertools.accumulate(sizes, initial=0)
        kinds = itertools.groupby(self.tensors, lambda spec: (spec.dtype, spec.role))
        self.groups = [list(group) for _, group in kinds]
        self.spans: list[Span] = []
        start = 0
        for group in self.groups:
            stop = start + sum(spec.size for spec in group)
            self.spans.append(Span(group[0].dtype, group[0].role, start, stop))
            start = stop

    @cached_property
    def blocks(self) -> list[Span]:
        """The spans, cut where chunks end. One is small enough to stay in the processor's cache."""
        offsets = range(0, self.size, CHUNK)
        return [span for offset in offsets for span in self.spans_within(offset, offset + CHUNK)]

    @cached_property
    def wide(self) -> Packing:
        """The trainable tensors in float32 or wider, as algorithms keep their state."""
        return Packing(
            spec._replace(dtype="float32") if ITEM_SIZES[spec.dtype] < 4 else spec
            for spec in self.tensors
            if spec.role == "trainable"
        )

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.tensors if spec.role == "trainable")

    def spans_within(self, start: int, stop: int) -> Iterator[Span]:
        for span in self.spans:
            if max(span.start, start) < min(span.stop, stop):
                yield span._replace(start=max(span.start, start), stop=min(span.stop, stop))

    def split(self, pieces: Iterable[Bytes]) -> Iterator[tuple[Span, memoryview]]:
        """Each of the blocks, with its part of these bytes."""
        for index, chunk in enumerate(rechunk(pieces)):
            offset = index * CHUNK
            for span in self.spans_within(offset, offset + CHUNK):
                yield span, memoryview(chunk)[span.start - offset : span.stop - offset]

    def cut(self, data: memoryview) -> dict[str, Bytes]:
        """Each tensor's part of these bytes, by its first name."""
        placed = zip(self.tensors, self.offsets, strict=True)
        return {spec.name: data[offset : offset + spec.size] for spec, offset in placed}

    def name_at(self, span: Span, index: int) -> str:
        """The name of the tensor that holds the span's number at this `index`."""
        offset = span.start + index * span.size // span.numbers
        placed = zip(self.tensors, self.offsets, strict=True)
        return next(spec.name for spec, start in placed if offset < start + spec.size)
