"""A file of JSON lines, each of which holds the SHA-256 of the line before it.

A second file, the head, names the last line that is on the disk, which shows a cut tail. It is
written after that line's fsync, so a crash leaves it behind the log and never ahead.
"""

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fedstride.common.errors import FedstrideError
from fedstride.common.logs import log
from fedstride.common.storage import files, folder

type Fields = Mapping[str, object]
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Head(NamedTuple):
    """Where the last line lies, and its hash."""

    start: int = 0
    end: int = 0
    hash: str = "0" * 64
    key: str = "0" * 32
    """Of the last entry that had one."""

    def after(self, line: bytes) -> Head:
        return Head(self.end, self.end + len(line), hash_of(line), self.key)

    def opening(self) -> bytes:
        """How the next line must begin."""
        return b'{"previous":"%s",' % self.hash.encode()

    def is_followed_by(self, line: bytes) -> bool:
        return line.startswith(self.opening()) and line.endswith(b"}\n") and b"\0" not in line

    def is_torn(self, line: bytes) -> bool:
        """Whether a crash could have left this of the next line. A power cut may leave zeros."""
        written, opening = line.partition(b"\0")[0], self.opening()
        return b"\n" not in written and opening.startswith(written[: len(opening)])

    def encode(self) -> bytes:
        """Its length is fixed and below a disk's sector, so it can be overwritten in place."""
        body = f"{self.start:020} {self.end:020} {self.hash} {self.key}".encode()
        return b"%s %s\n" % (body, hash_of(body)[:16].encode())

    @classmethod
    def read(cls, path: Path) -> Head | None:
        """None if the file is missing or damaged."""
        try:
            start, end, hash_, key, _ = (content := path.read_bytes()).decode().split()
            head = cls(int(start), int(end), hash_, key)
        except FileNotFoundError, ValueError:
            return None
        return head if head.encode() == content else None


def hash_of(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def was_begun(path: Path, head_path: Path) -> bool:
    """Whether the folder has ever had a log. Its marker remembers one that is wholly gone."""
    try:
        folder.refuse_loss(head_path)
    except FedstrideError:
        return True
    return path.exists() or head_path.exists()


class Chain:
    """Appends to the log, from any thread or process. Between calls it holds no file open."""

    def __init__(self, path: Path, head_path: Path) -> None:
        self._path, self._head_path = path, head_path
        self._head = Head()
        self._seen: tuple[int, int] | None = None  # the log's inode and size, as this left them
        if not was_begun(path, head_path):
            files.write_file(head_path, Head().encode())
        with self._locked() as descriptor:
            if not self._head.end:
                self._write(descriptor, "start", {})
        self.sync(fully=True)
        files.sync(path.parent)
        folder.remember(head_path)

    def append(self, event: str, describe: Callable[[str], Fields], key: str = "") -> bool:
        """Add the entry that `describe` makes, given the last line's hash. Follow it with `sync`.

        An entry with a `key`, of 32 characters, is left out if the last one with a key had it too.
        Returns whether the entry was added.
        """
        with self._locked() as descriptor:
            if key == self._head.key:
                return False
            self._write(descriptor, event, describe(self._head.hash))
            self._head = self._head._replace(key=key or self._head.key)
            return True

    def sync(self, *, fully: bool = False) -> None:
        """Put the lines on the disk, then move the head. `fully` puts that on the disk too."""
        with self._locked() as descriptor:
            os.fsync(descriptor)
            with _opened(self._head_path, os.O_WRONLY) as head:
                size = os.write(head, self._head.encode())
                if fully:
                    os.ftruncate(head, size)
                    os.fsync(head)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        with _opened(self._path, os.O_WRONLY | os.O_APPEND) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                if _identify(descriptor) != self._seen:
                    self._recover(descriptor)
                yield descriptor
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor

    def _recover(self, descriptor: int) -> None:
        """Find the chain's end, reading only from the head on. Record whatever is wrong there."""
        recorded, rest, self._seen = Head.read(self._head_path), b"", None
        known, self._head = self._head, recorded or Head()
        with self._path.open("rb") as file:
            if not recorded:
                problem = f"{self._head_path.name} was missing or damaged"
            elif not (_holds(file, known) and _holds(file, recorded)):
                problem = "the log was deleted, cut or changed"
            else:
                while self._head.is_followed_by(rest := file.readline()):
                    self._head = self._head.after(rest)
                problem = "" if self._head.is_torn(rest) else "lines were added to the log"
            size = file.seek(0, os.SEEK_END)
            is_mid_line = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        if problem:
            log.warning("the audit log is broken, and will keep saying so: %s", problem)
            self._head = self._head._replace(end=size)
            self._write(descriptor, "break", {"problem": problem}, b"\n" * is_mid_line)
        elif rest:
            os.ftruncate(descriptor, self._head.end)
            self._write(descriptor, "torn", {"size": size - self._head.end})
        self._seen = _identify(descriptor)

    def _write(self, descriptor: int, event: str, fields: Fields, gap: bytes = b"") -> None:
        """Write a line, after the `gap` that ends a broken one."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        # The salt keeps anyone who holds hashes from testing guesses at the lines.
        entry = {"time": time, "event": event, **fields, "salt": secrets.token_hex(16)}
        line = self._head.opening() + _encode(entry).encode()[1:] + b"\n"
        unwritten = gap + line
        while unwritten:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        self._head = self._head._replace(end=self._head.end + len(gap)).after(line)
        self._seen = self._seen and (self._seen[0], self._head.end)


def _holds(file: BinaryIO, head: Head) -> bool:
    """Whether the head's line is in its place. The file is left just after it."""
    file.seek(head.start)
    return not head.end or hash_of(file.read(head.end - head.start)) == head.hash


def _identify(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_CREAT, 0o600)
    try:
        with files.naming(path):
            yield descriptor
    finally:
        os.close(descriptor)
