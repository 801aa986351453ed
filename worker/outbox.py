"""The last update, kept so that sending it again never means training it again."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fedstride.common import files
from fedstride.common.blobs import Blob, Bytes, map_file
from fedstride.proto import federation_pb2 as pb

WORTH_SAVING = 2.0  # seconds of training; less is quicker to repeat after a crash than to write


class Parcel(NamedTuple):
    update: pb.Update
    tensors: Iterable[Bytes]
    """They can be read again and again. An empty list if there are none."""


class Outbox:
    """An update is found by the digest of all that its making depended on."""

    def __init__(self, folder: Path) -> None:
        self._folder = files.make_folder(folder)
        self._held: dict[str, Parcel] = {}

    def find(self, key: str) -> Parcel | None:
        if key in self._held:
            return self._held[key]
        for report in self._folder.glob(f"{key}.*.report"):
            tensors = report.with_suffix(".tensors")
            pieces: list[Bytes] = (
                [report.read_bytes(), map_file(tensors)] if tensors.exists() else []
            )
            if pieces and Blob.of(pieces).digest == report.name.split(".")[1]:
                return Parcel(pb.Update.FromString(report.read_bytes()), pieces[1:])
        return None

    def clear(self) -> None:
        self._held = {}
        files.keep_only(self._folder, set())

    def put(self, key: str, parcel: Parcel, seconds: float, *, durable: bool) -> None:
        self._held = {key: parcel}
        if durable or seconds >= WORTH_SAVING:  # the digest in its name shows damage
            report = parcel.update.SerializeToString()
            name = f"{key}.{Blob.of([report, *parcel.tensors]).digest}"
            for suffix, pieces in ((".tensors", parcel.tensors), (".report", [report])):
                with files.open_private(self._folder / (name + suffix), "wb") as file:
                    file.writelines(pieces)
        if durable:
            files.sync(*self._folder.iterdir(), self._folder)
