"""Named sums: float64 arrays that follow an update's tensors, and are added over the sites."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import TensorSpec

LARGEST = 2.0**62  # what a secure sum holds; a plain one has the same limit, so that both agree


class Sums:
    """The names and shapes of a round's sums. Their bytes lie end to end, in order of name."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.size = manifest, manifest.moving.size

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int]]) -> "Sums":
        specs = (TensorSpec((name,), "float64", (*shapes[name],), "buffer") for name in shapes)
        return cls(Manifest(tuple(specs)))

    def read(self, update: Iterable[Bytes], offset: int) -> bytes:
        """Their bytes, from an update whose tensors take `offset` bytes."""
        parts = []
        for piece in update if self.size else ():
            parts.append(piece[offset:])
            offset = max(0, offset - len(piece))
        return b"".join(parts)[: self.size]

    def named(self, data: Bytes) -> dict[str, Array]:
        parts, specs = self.manifest.moving.cut(memoryview(data)), self.manifest.by_name
        return {
            name: np.frombuffer(parts[name]).reshape(specs[name].shape).copy() for name in parts
        }

    def defect(self, data: Bytes) -> str | None:
        for name, values in self.named(data).items():
            if not (np.abs(values) <= LARGEST).all():
                return f"the sum {name} holds NaN, an infinity or a number beyond {LARGEST:.2g}"
        return None


NO_SUMS = Sums.of({})
