"""Named sums: arrays that follow an update's tensors, and are added over the sites.

They are in float64, but for coarse ones, which are in float16 and hold numbers from -1 to 1.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from fedstride.common.storage.blobs import Bytes
from fedstride.common.tensors.dtypes import Array
from fedstride.common.tensors.manifest import Manifest
from fedstride.common.tensors.packing import TensorSpec

LARGEST = 2.0**62  # what a secure sum holds; a plain one has the same limit, so that both agree


class Sums:
    """The names and shapes of a round's sums. Their bytes lie end to end, the exact ones first."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.size = manifest, manifest.moving.size
        self.exact_size = sum(each.size for each in manifest.tensors if each.dtype == "float64")

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int]], coarse: Collection[str] = ()) -> Sums:
        specs = (
            TensorSpec((name,), "float16" if name in coarse else "float64", (*shape,), "buffer")
            for name, shape in shapes.items()
        )
        return cls(Manifest(tuple(specs)))

    def read(self, update: Iterable[Bytes], offset: int) -> bytes:
        """Their bytes, from an update whose tensors take `offset` bytes."""
        parts = []
        for piece in update if self.size else ():
            parts.append(piece[offset:])
            offset = max(0, offset - len(piece))
        return b"".join(parts)[: self.size]

    def split(self, data: Bytes) -> tuple[Array, Array]:
        """The exact numbers in these bytes, and the coarse ones."""
        exact, coarse = data[: self.exact_size], data[self.exact_size :]
        return np.frombuffer(exact, np.float64), np.frombuffer(coarse, np.float16)

    def values(self, data: Bytes) -> Array:
        """All the numbers in these bytes, flat, in float64."""
        return np.concatenate(self.split(data))

    def named(self, values: Array) -> dict[str, Array]:
        specs = self.manifest.moving.tensors
        parts = np.split(values, np.cumsum([np.prod(spec.shape) for spec in specs], dtype=int))
        return {
            spec.name: part.reshape(spec.shape) for spec, part in zip(specs, parts, strict=False)
        }

    def defect(self, data: Bytes) -> str | None:
        for name, values in self.named(self.values(data)).items():
            limit = LARGEST if self.manifest.by_name[name].dtype == "float64" else 1
            if not (np.abs(values) <= limit).all():
                return f"the sum {name} holds NaN, an infinity or a number beyond {limit:.2g}"
        return None


NO_SUMS = Sums.of({})
