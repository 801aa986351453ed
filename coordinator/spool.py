"""Updates on disk, where they wait for the round to close.

Nothing here is fsynced: a digest shows damage, and the worker can send its update again.
"""

from pathlib import Path

from fedstride.common import files
from fedstride.common.blobs import CHUNK, read_chunks
from fedstride.coordinator.inspection import Inspection


class Defect(Exception):
    """The reason that an update is rejected."""


class Damaged(Exception):
    """Bytes kept from an earlier try do not match, so the update must be sent from its start."""


class Intake:
    """One update on its way into the spool. It resumes after the last whole chunk there."""

    def __init__(self, path: Path, size: int, inspection: Inspection) -> None:
        self._path, self._size, self._inspection = path, size, inspection
        with files.open_private(path, "ab") as file:
            held = file.tell()
            self.resumed_at = size if held >= size else held - held % CHUNK
            file.truncate(self.resumed_at)
        for chunk in read_chunks(path):
            inspection.add(chunk)

    def add(self, chunk: bytes) -> None:
        room = self._size - self._inspection.tally.size
        if len(chunk) > room or not room:
            raise Defect(f"it has more bytes than the model's {self._size}")
        if len(chunk) != min(CHUNK, room):
            raise Defect(f"it has a chunk of {len(chunk)} bytes where {min(CHUNK, room)} belong")
        self._inspection.add(chunk)
        with files.open_private(self._path, "ab") as file:
            file.write(chunk)

    def close(self, size: int, digest: str) -> None:
        received = self._inspection.tally.blob()
        if not size == received.size == self._size:
            raise Defect(f"it has {received.size} bytes and claims {size}, not {self._size}")
        if received.digest != digest:
            self._path.unlink()
            raise Damaged if self.resumed_at else Defect("its digest does not match its bytes")
        if self._inspection.defect:
            raise Defect(self._inspection.defect)
