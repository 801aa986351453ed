"""The last update, kept so that sending it again never means training it again."""

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from fedstride.common.storage import files
from fedstride.common.storage.blobs import Blob, Bytes, map_file
from fedstride.proto import federation_pb2 as pb

WORTH_SAVING = 2.0  # seconds of training; less is quicker to repeat after a crash than to write
_PAID = "paid-"


class Payload(NamedTuple):
    update: pb.Update
    tensors: Iterable[Bytes]
    """Their bytes and then the sums', which can be read again. An empty list if there are none."""


class Upload(NamedTuple):
    first: pb.UploadPart
    tensors: Iterable[Bytes] = ()


class Outbox:
    """Keeps an update under a key: the digest of what its making depended on.

    One that has cost privacy is kept apart, and only the next such update replaces it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = files.make_folder(folder)
        self._held: dict[str, Payload] = {}

    def find(self, key: str) -> Payload | None:
        return self._held.get(key) or self._read(key)

    def put(self, key: str, payload: Payload, seconds: float) -> None:
        self._held = {key: payload}
        if seconds >= WORTH_SAVING:
            self._write(key, payload)

    def clear(self) -> None:
        """Forget the update, unless it was paid for."""
        self._held = {}
        files.keep_only(self._folder, {path.name for path in self._folder.glob(f"{_PAID}*")})

    def find_paid(self, pattern: str) -> Payload | None:
        """Find an update that was paid for. In the `pattern` of its key, * matches anything."""
        return self._read(_PAID + pattern)

    def find_paid_in_format_1(self, round_id: pb.RoundId, size: int) -> Payload | None:
        """Format 1 gave a paid update no mark, so it is known by its round. None if compressed."""
        if not (found := self._read("[0-9a-f]*")) or sum(map(len, found.tensors)) != size:
            return None
        place = attrgetter("run", "lineage", "round")
        return found if place(found.update.round_id) == place(round_id) else None

    def put_paid(self, key: str, payload: Payload) -> None:
        self._held = {}
        files.keep_only(self._folder, set())
        self._write(_PAID + key, payload)
        files.sync(*self._folder.iterdir(), self._folder)

    def _read(self, pattern: str) -> Payload | None:
        for report in self._folder.glob(f"{pattern}.*.report"):
            tensors = report.with_suffix(".tensors")
            pieces: list[Bytes] = (
                [report.read_bytes(), map_file(tensors)] if tensors.exists() else []
            )
            if pieces and Blob.of(pieces).digest == report.name.split(".")[1]:
                update = pb.Update.FromString(report.read_bytes())
                return Payload(update, pieces[1:] if update.examples and not update.defect else [])
        return None

    def _write(self, key: str, payload: Payload) -> None:
        report = payload.update.SerializeToString()
        name = f"{key}.{Blob.of([report, *payload.tensors]).digest}"  # which shows damage
        for suffix, pieces in ((".tensors", payload.tensors), (".report", [report])):
            with files.open_private(self._folder / (name + suffix), "wb") as file:
                file.writelines(pieces)
