"""Bytes named by their length and digest, and the chunks in which they move."""

import mmap
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import xxhash

from fedstride.common import files
from fedstride.common.errors import FedstrideError
from fedstride.proto import federation_pb2 as pb

CHUNK = 1 << 20
DIGEST = re.compile("[0-9a-f]{32}")
Bytes: TypeAlias = bytes | memoryview


@dataclass(frozen=True)
class Blob:
    size: int
    digest: str

    def __post_init__(self) -> None:
        if not DIGEST.fullmatch(self.digest):  # it becomes a file name
            raise FedstrideError(f"{self.digest!r:.50} is not a digest.")

    @classmethod
    def of(cls, pieces: Iterable[Bytes]) -> "Blob":
        tally = Tally()
        for piece in pieces:
            tally.add(piece)
        return tally.blob()

    @classmethod
    def from_proto(cls, message: pb.Blob) -> "Blob":
        return cls(message.size, message.digest)

    def to_proto(self) -> pb.Blob:
        return pb.Blob(size=self.size, digest=self.digest)

    def is_at(self, path: Path) -> bool:
        return path.is_file() and Blob.of([map_file(path)]) == self


class Tally:
    """The length and digest of a stream so far.

    The digest shows damage; TLS is what stops tampering. That allows a hash as fast as memory.
    """

    def __init__(self) -> None:
        self.size = 0
        self._hash = xxhash.xxh3_128()

    def add(self, piece: Bytes) -> None:
        self.size += len(piece)
        self._hash.update(piece)

    def blob(self) -> Blob:
        return Blob(self.size, self._hash.hexdigest())


def rechunk(pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """The same bytes in chunks of exactly CHUNK, but for the last."""
    return map(b"".join, regroup(pieces))


def regroup(pieces: Iterable[Bytes]) -> Iterator[list[memoryview]]:
    """The pieces of each of those chunks, with no copy."""
    held: list[memoryview] = []
    room = CHUNK
    for piece in (memoryview(each) for each in pieces):
        while len(piece) >= room:
            yield [*held, piece[:room]]
            held, piece, room = [], piece[room:], CHUNK
        held.append(piece)
        room -= len(piece)
    if room < CHUNK:
        yield held


def save(folder: Path, pieces: Iterable[Bytes], prefix: str = "") -> Blob:
    """Writes a file named `prefix` and its digest, durably."""
    tally, draft = Tally(), folder / "draft"
    try:
        with files.open_private(draft, "wb") as file:
            flusher = files.Flusher(draft)
            for piece in pieces:
                tally.add(piece)
                flusher.note(file.write(piece))
        flusher.wait()
        files.sync(draft)
        draft.replace(folder / (prefix + tally.blob().digest))
    finally:
        draft.unlink(missing_ok=True)
    files.sync(folder)
    return tally.blob()


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def map_file(path: Path) -> memoryview:
    """The file as memory, with no copy. Writes to it never reach the file."""
    if not path.stat().st_size:  # mmap refuses empty files
        return memoryview(bytearray())
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
