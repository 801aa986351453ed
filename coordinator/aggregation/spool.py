"""Receives and inspects updates, and keeps them on disk until their round closes.

Nothing here is fsynced: a digest shows damage, and the worker can send its update again.
"""

import math
from pathlib import Path

import numpy as np

from fedstride.common.job.schema import Recipe
from fedstride.common.privacy.fixed_point import FixedPoint
from fedstride.common.scoring.tally import word_count
from fedstride.common.storage import files
from fedstride.common.storage.blobs import CHUNK, Blob, Bytes, shared_map
from fedstride.common.storage.partial_file import PartialFile, SpareFiles
from fedstride.common.tensors.compression import Codec
from fedstride.common.tensors.deltas import Lengths, finite, new_infinity
from fedstride.common.tensors.dtypes import is_floating, widen
from fedstride.common.tensors.packing import Packing, Span, TensorSpec
from fedstride.common.tensors.sums import NO_SUMS, Sums
from fedstride.coordinator.rounds.round import Round
from fedstride.coordinator.run.state import RunState
from fedstride.coordinator.run.store import RunStore


class Defect(Exception):
    """The reason that an update is rejected."""


class Damaged(Exception):
    """Bytes kept from an earlier try do not match, so the update must be sent from its start."""


class Spool:
    def __init__(
        self, store: RunStore, state: RunState, packing: Packing, recipe: Recipe, sums: Sums
    ) -> None:
        codec = Codec.named(recipe.transport.compression, packing)
        self.fixed_point = FixedPoint.of(recipe.privacy, packing)
        if self.fixed_point:  # nothing in a masked update can be inspected
            size, sums = self.fixed_point.masked_size + 2 * sums.size, NO_SUMS
            packing = _opaque(size)
        self._sums, self.update_size = sums, (codec or packing).size + sums.size
        self._folder, self._spares = files.make_folder(store.folder.spool), SpareFiles()
        self._store, self._state, self._packing, self._codec = store, state, packing, codec

    def path(self, number: int, index: int) -> Path:
        return self._folder / f"{self._state.lineage}-{number}-{index}"

    def writer(self, round_: Round, name: str, index: int, afresh: bool) -> SpoolWriter:
        """For the site's update, its own model, or else its masked tally."""
        path = self.path(round_.number, index)
        start = self._store.path(self._state.model.head.blob)
        if given := round_.given.get(name):
            path = self.path(given.round_id.round, index)
            start = self._store.path(Blob.from_proto(given.start))
        if round_.is_own:
            return SpoolWriter(path, self._packing, start, None, self._spares, afresh=afresh)
        if not round_.trains:  # it is small, and the last pass's may lie here
            words = _opaque(8 * word_count(round_.accepted[name].tally.layout))
            return SpoolWriter(path, words, start, None, self._spares, afresh=True)
        return SpoolWriter(
            path, self._packing, start, self._codec, self._spares, self._sums, afresh=afresh
        )

    def recycle(self) -> None:
        self._spares.restock(self._folder.iterdir())

    def empty(self) -> None:
        self._spares = SpareFiles()
        files.keep_only(self._folder, set())


def _opaque(size: int) -> Packing:
    return Packing([TensorSpec(("masked",), "uint8", (size,), "buffer")])


class SpoolWriter:
    """One update on its way into the spool.

    A compressed one is spooled as it came and then expanded, so that all else sees tensors.
    """

    def __init__(
        self,
        path: Path,
        packing: Packing,
        start: Path,
        codec: Codec | None,
        spares: SpareFiles,
        sums: Sums = NO_SUMS,
        *,
        afresh: bool = False,
    ) -> None:
        self._path, self._start, self._codec = path, start, codec
        self._sums, self._size = sums, (codec or packing).size + sums.size
        self.inspection = Inspection(packing, start)
        arriving = path.with_suffix(".difference") if codec else path
        if afresh:
            arriving.unlink(missing_ok=True)
        self.incoming = PartialFile(arriving, self._size, spares, self._inspect_as_it_comes)

    def add(self, chunk: Bytes) -> None:
        room = self._size - self.incoming.hasher.size
        if len(chunk) > room or not room:
            raise Defect(f"it has more bytes than the model's {self._size}")
        if len(chunk) != min(CHUNK, room):
            raise Defect(f"it has a chunk of {len(chunk)} bytes where {min(CHUNK, room)} belong")
        self._inspect_as_it_comes(chunk)
        self.incoming.add(chunk)

    def close(self, size: int, digest: str) -> None:
        self.incoming.settle()
        received = self.incoming.hasher.blob()
        if not size == received.size == self._size:
            raise Defect(f"it has {received.size} bytes and claims {size}, not {self._size}")
        if received.digest != digest:
            self.incoming.path.unlink()
            if self.incoming.resumed_at:
                raise Damaged
            raise Defect("its digest does not match its bytes")
        place = Span("float64", "buffer", size - self._sums.size, size)
        sums = place.read(self.incoming.path) if place.size else b""
        if self._codec:
            with files.open_private(self._path, "wb") as file:
                for piece in self._codec.apply(self._start, self.incoming.path):
                    self.inspection.add(piece)
                    file.write(piece)
                file.write(sums)
        if defect := self.inspection.defect or self._sums.defect(sums):
            raise Defect(defect)

    def _inspect_as_it_comes(self, chunk: Bytes) -> None:
        if not self._codec:
            self.inspection.add(chunk)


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
                    self.defect = new_infinity(self._packing, span, held, values)
                    square = np.square(finite(move), dtype="f8").sum()
                self._squares[span.role] += float(square)
