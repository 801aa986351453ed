"""Bytes named by their length and digest, and the chunks in which they move."""

import mmap
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal
from weakref import WeakValueDictionary

import xxhash

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files
from fedstride.proto import federation_pb2 as pb

CHUNK = 1 << 20
DIGEST = re.compile("[0-9a-f]{32}")
type Bytes = bytes | memoryview
type Flush = Literal["now", "later", "never"]
"""When a new file must be on the disk. With "later", the caller flushes it and its folder."""
_maps: WeakValueDictionary[Path, memoryview] = WeakValueDictionary()


@dataclass(frozen=True)
class Blob:
    size: int
    digest: str

    def __post_init__(self) -> None:
        if not DIGEST.fullmatch(self.digest):  # it becomes a file name
            raise FedstrideError(f"{self.digest!r:.50} is not a digest.")

    @classmethod
    def of(cls, pieces: Iterable[Bytes]) -> Blob:
        hasher = Hasher()
        for piece in pieces:
            hasher.add(piece)
        return hasher.blob()

    @classmethod
    def from_proto(cls, message: pb.Blob) -> Blob:
        return cls(message.size, message.digest)

    @classmethod
    def if_named(cls, message: pb.Blob) -> Blob | None:
        return cls.from_proto(message) if message.digest else None

    def to_proto(self) -> pb.Blob:
        return pb.Blob(size=self.size, digest=self.digest)

    def is_at(self, path: Path) -> bool:
        return path.is_file() and Blob.of([map_file(path)]) == self


class Hasher:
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


def rechunk(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """The same bytes in chunks of exactly CHUNK, but for the last."""
    return (group[0] if len(group) == 1 else b"".join(group) for group in regroup(pieces))


def regroup(pieces: Iterable[Bytes]) -> Iterator[list[memoryview]]:
    """The pieces of each of those chunks, with no copy."""
    held: list[memoryview] = []
    room = CHUNK
    for piece in (memoryview(each) for each in pieces):
        while len(piece) >= room:
            yield [*held, piece[:room]]
            held, piece, room = [], piece[room:], CHUNK
        held += [piece] if piece else []
        room -= len(piece)
    if room < CHUNK:
        yield held


class Draft:
    """A file that is written piece by piece. `blob` is known once `drafting` has ended."""

    blob: Blob

    def __init__(self, file: BinaryIO, path: Path, flusher: files.Flusher | None) -> None:
        self._file, self._path, self._flusher = file, path, flusher
        self.hasher = Hasher()

    def add(self, piece: Bytes) -> None:
        self.hasher.add(piece)
        with files.naming(self._path):
            written = self._file.write(piece)
        if self._flusher:
            self._flusher.note(written)


@contextmanager
def drafting(folder: Path, prefix: str = "", *, flush: Flush = "now") -> Iterator[Draft]:
    """Yields a draft, whose file is then named `prefix` and its digest."""
    path = folder / f"draft-{secrets.token_hex(8)}"
    flusher = None if flush == "never" else files.Flusher(path)
    try:
        with files.open_private(path, "wb") as file:
            yield (draft := Draft(file, path, flusher))
        if flusher:
            flusher.wait()
        draft.blob = draft.hasher.blob()
        named = folder / (prefix + draft.blob.digest)
        if is_flushed := flush == "now" or named.exists():  # which may be on the disk already
            files.sync(path)
        path.replace(named)
    finally:
        path.unlink(missing_ok=True)
    if is_flushed:
        files.sync(folder)


def save(folder: Path, pieces: Iterable[Bytes], prefix: str = "", *, flush: Flush = "now") -> Blob:
    with drafting(folder, prefix, flush=flush) as draft:
        for piece in pieces:
            draft.add(piece)
    return draft.blob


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


def shared_map(path: Path) -> memoryview:
    """One mapping of a blob for all who read it at once. Keep it for as long as you do."""
    if (data := _maps.get(path)) is None:
        data = _maps[path] = map_file(path)
    return data
