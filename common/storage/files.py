"""Files that only their owner can read, and that a crash leaves either old or new."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from fedstride.common.errors import FedstrideError

_DIGEST_KEY, _DIGEST_PREFIX = b'"record_digest"', b'"record-sha256:'

in_background = ThreadPoolExecutor(2, "disk").submit
_flushing = ThreadPoolExecutor(8, "flush")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the path to an OSError, since a failed write or fsync does not name its file."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def open_private(path: Path, mode: str) -> Iterator[BinaryIO]:
    with naming(path), open(path, mode, opener=_private) as file:
        yield file  # type: ignore[misc]


def open_lock(path: Path) -> BinaryIO:
    """Opens a lock file. `open_private` would blame it for errors in all that the lock guards."""
    return open(path, "ab", opener=_private)


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def sync(*paths: Path) -> None:
    """Flush files, or folders' lists of names, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with naming(path):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_together(paths: Iterable[Path]) -> None:
    """Flush them all at once, so that the file system can share its waits among them."""
    list(_flushing.map(sync, paths))


class Flusher:
    """Flushes a file on another thread as it grows, so that the last flush has little left."""

    _EVERY = 8 << 20

    def __init__(self, path: Path) -> None:
        self._path, self._unflushed = path, 0
        self._flush: Future[None] | None = None

    def note(self, written: int) -> None:
        self._unflushed += written
        if self._unflushed >= self._EVERY and not (self._flush and not self._flush.done()):
            self.wait()
            self._unflushed, self._flush = 0, in_background(sync, self._path)

    def wait(self) -> None:
        if self._flush:
            self._flush.result()


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of `path`."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
    except BaseException:
        if draft.exists():
            draft.unlink()
        raise
    if durable:
        sync(path.parent)


def write_file(path: Path, content: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft, open_private(draft, "wb") as file:
        file.write(content)


def write_record(path: Path, record: BaseModel, *, durable: bool = True) -> None:
    """Writes JSON, whose last key is a digest of all the bytes before it."""
    body = record.model_dump_json(by_alias=True).encode().removesuffix(b"}")
    write_file(path, body + _digest_entry(body), durable=durable)


def read_record[Record: BaseModel](path: Path, kind: type[Record]) -> Record:
    """Reads a record, and refuses one that differs from its digest. Format 1 had no digests."""
    content = path.read_bytes()
    if _DIGEST_KEY in content or _DIGEST_PREFIX in content:  # one change cannot hide both
        body = content[: -len(_digest_entry(b""))]
        if content != body + _digest_entry(body):
            raise damaged(path)
        content = body + b"}"
    try:
        return kind.model_validate_json(content)
    except ValidationError:  # whose text would quote the file, and so perhaps a key
        raise damaged(path) from None


def damaged(path: Path) -> FedstrideError:
    return FedstrideError(f"{path} is damaged. Restore it from a backup.")


def _digest_entry(body: bytes) -> bytes:
    return b',%s:%s%s"}' % (_DIGEST_KEY, _DIGEST_PREFIX, hashlib.sha256(body).hexdigest().encode())


def version(path: Path) -> object:
    """Changes when the file is replaced."""
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def make_folder(path: Path) -> Path:
    if not path.is_dir():
        path.mkdir(0o700, parents=True, exist_ok=True)
        sync(path.parent)
    return path


def draft_of(folder: Path) -> Path:
    """Where a folder is filled, before it takes its name."""
    return folder.with_name(f".{folder.name}.draft")


def remove_folder(path: Path) -> None:
    """Removes a folder. It is renamed first, so that a crash leaves no part of it there."""
    removed = path.with_name(f".{path.name}.doomed")
    shutil.rmtree(removed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.replace(removed))


def keep_only(folder: Path, names: set[str]) -> None:
    """Deletes all other files. Freeing a large one is slow, so that part is done later."""
    for path in list(folder.iterdir()):
        if path.name not in names:
            with suppress(FileNotFoundError):
                file = path.open("rb")
                path.unlink()
                in_background(file.close)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Holds a lock file, after waiting for any other process or thread that holds it."""
    with open_lock(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may share the descriptor
