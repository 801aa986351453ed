"""Updates on disk, where they wait for the round to close.

Nothing here is fsynced: a digest shows damage, and the worker can send its update again.
"""

from pathlib import Path

from fedstride.common import files
from fedstride.common.arrival import Arrival, Spares
from fedstride.common.blobs import CHUNK, Bytes
from fedstride.common.compression import Codec
from fedstride.common.fixed_point import FixedPoint
from fedstride.common.job import Recipe
from fedstride.common.packing import Packing
from fedstride.coordinator.inspection import Inspection
from fedstride.coordinator.run_state import RunState
from fedstride.coordinator.store import RunStore


class Defect(Exception):
    """The reason that an update is rejected."""


class Damaged(Exception):
    """Bytes kept from an earlier try do not match, so the update must be sent from its start."""


class Spool:
    def __init__(self, store: RunStore, state: RunState, packing: Packing, recipe: Recipe) -> None:
        codec = Codec.named(recipe.transport.compression, packing)
        self.fixed_point = FixedPoint.of(recipe.privacy, packing)
        packing = self.fixed_point.masked if self.fixed_point else packing
        self.update_size = codec.size if codec else packing.size
        self._folder, self._spares = files.make_folder(store.folder.spool), Spares()
        self._store, self._state, self._packing, self._codec = store, state, packing, codec

    def path(self, number: int, index: int) -> Path:
        return self._folder / f"{self._state.lineage}-{number}-{index}"

    def intake(self, number: int, index: int, afresh: bool) -> "Intake":
        path, start = self.path(number, index), self._store.path(self._state.model.head.blob)
        return Intake(path, self._packing, start, self._codec, self._spares, afresh=afresh)

    def recycle(self) -> None:
        self._spares.restock(self._folder.iterdir())

    def empty(self) -> None:
        self._spares = Spares()
        files.keep_only(self._folder, set())


class Intake:
    """One update on its way into the spool.

    A compressed one is spooled as it came and then expanded, so that all else sees tensors.
    """

    def __init__(
        self,
        path: Path,
        packing: Packing,
        start: Path,
        codec: Codec | None,
        spares: Spares,
        *,
        afresh: bool = False,
    ) -> None:
        self._path, self._start, self._codec = path, start, codec
        self._size = codec.size if codec else packing.size
        self.inspection = Inspection(packing, start)
        arriving = path.with_suffix(".difference") if codec else path
        if afresh:
            arriving.unlink(missing_ok=True)
        self.arrival = Arrival(arriving, self._size, spares, self._inspect_as_it_comes)

    def add(self, chunk: Bytes) -> None:
        room = self._size - self.arrival.tally.size
        if len(chunk) > room or not room:
            raise Defect(f"it has more bytes than the model's {self._size}")
        if len(chunk) != min(CHUNK, room):
            raise Defect(f"it has a chunk of {len(chunk)} bytes where {min(CHUNK, room)} belong")
        self._inspect_as_it_comes(chunk)
        self.arrival.add(chunk)

    def close(self, size: int, digest: str) -> None:
        self.arrival.settle()
        received = self.arrival.tally.blob()
        if not size == received.size == self._size:
            raise Defect(f"it has {received.size} bytes and claims {size}, not {self._size}")
        if received.digest != digest:
            self.arrival.path.unlink()
            raise (
                Damaged
                if self.arrival.resumed_at
                else Defect("its digest does not match its bytes")
            )
        if self._codec:
            with files.open_private(self._path, "wb") as file:
                for piece in self._codec.apply(self._start, self.arrival.path):
                    self.inspection.add(piece)
                    file.write(piece)
        if self.inspection.defect:
            raise Defect(self.inspection.defect)

    def _inspect_as_it_comes(self, chunk: Bytes) -> None:
        if not self._codec:
            self.inspection.add(chunk)
