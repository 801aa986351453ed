"""A state folder: private, marked with its format, and used by one process at a time."""

import fcntl
import hashlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedstride.common.errors import FedstrideError
from fedstride.common.storage import files

FORMAT = 2
MARKER = "fedstride.json"
_LOCK_SECONDS = 1.5  # a process that was just killed may not have let go yet


class _Prefix(BaseModel):
    """The first bytes of a file that only grows. A record needs none: it has its own digest."""

    size: int
    digest: str

    @classmethod
    def of(cls, content: bytes) -> _Prefix:
        return cls(size=len(content), digest=hashlib.sha256(content).hexdigest())


class Marker(BaseModel):
    role: Literal["coordinator", "worker"]
    format: int
    holds: dict[str, _Prefix] = {}
    """The files that cannot be rebuilt, from when each was first written."""


class _AnyRecord(BaseModel):
    pass


def remember(path: Path, content: bytes = b"") -> None:
    """Note in the marker beside it that a file must stay, and must begin with `content`."""
    if (beside := path.with_name(MARKER)).exists():
        marker = files.read_record(beside, Marker)
        if marker.holds.get(path.name) != (start := _Prefix.of(content)):
            marker.holds[path.name] = start
            files.write_record(beside, marker)


def forget(path: Path) -> None:
    """Undo `remember`, for a file whose content has moved to another."""
    marker = files.read_record(beside := path.with_name(MARKER), Marker)
    if marker.holds.pop(path.name, None):
        files.write_record(beside, marker)


def refuse_loss(path: Path) -> None:
    """Raise if a file that `remember` has noted is gone, or has lost what it began with."""
    beside = path.with_name(MARKER)
    if beside.exists() and (start := files.read_record(beside, Marker).holds.get(path.name)):
        if not path.exists():
            raise _missing(path)
        if not start.size:  # opening a database would release this process's locks on it
            return
        with path.open("rb") as file:
            if _Prefix.of(file.read(start.size)) != start:
                raise files.damaged(path)


def _missing(path: Path) -> FedstrideError:
    return FedstrideError(f"{path} is missing, and cannot be rebuilt. Restore it from a backup.")


class StateFolder:
    """Subclasses name their files, as attributes."""

    def __init__(self, path: Path, role: Literal["coordinator", "worker"]) -> None:
        self.path = path
        self._expected = Marker(role=role, format=FORMAT)
        self._marker = path / MARKER

    def irreplaceable(self) -> dict[Path, bool]:
        """The files that cannot be rebuilt, and whether other files show that each was written."""
        raise NotImplementedError

    def exists(self) -> bool:
        if not self._marker.exists():
            return False
        found = files.read_record(self._marker, Marker)
        if found.role != self._expected.role:
            raise FedstrideError(
                f"{self.path} is a {found.role}'s state folder, not a {self._expected.role}'s."
            )
        if found.format > FORMAT:
            raise FedstrideError(
                f"{self.path} has format {found.format}, and this fedstride reads up to format "
                f"{FORMAT}. Upgrade fedstride."
            )
        return True

    def require(self) -> None:
        if not self.exists():
            raise FedstrideError(
                f"{self.path} is not a {self._expected.role}'s state folder: it has no {MARKER}."
            )

    def create(self) -> None:
        """Make the folder, or check the one that is there."""
        if self.exists():
            self.check()
            return
        files.make_folder(self.path)
        with self.editing():
            if self.exists():
                return
            for ours in vars(self).values():
                if isinstance(ours, Path) and ours != self.path and ours.exists():
                    raise FedstrideError(
                        f"{ours} is not fedstride's, and would be overwritten, or else "
                        f"{self._marker} is missing. Choose another state folder, or restore that "
                        "file from a backup."
                    )
            self.path.chmod(0o700)
            files.write_record(self._marker, self._expected)

    def format(self) -> int:
        return files.read_record(self._marker, Marker).format

    def check(self) -> None:
        """Raise if a file that cannot be rebuilt is missing or damaged."""
        lists_nothing = self.format() == 1
        for path, was_written in self.irreplaceable().items():
            refuse_loss(path)
            if lists_nothing and was_written and not path.exists():
                raise _missing(path)
            if path.suffix == ".json" and path.exists():
                files.read_record(path, _AnyRecord)

    def editing(self) -> AbstractContextManager[None]:
        """Locks out other short changes, which commands make beside the folder's own process."""
        return files.exclusively(self.path / "edit.lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for this process, and moves it to the present format."""
        # Unlike flock, lockf does not pass to DataLoader processes, which can outlive a kill.
        with files.open_lock(self.path / "lock") as file:
            give_up = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(file.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > give_up:
                    raise FedstrideError(
                        f"{self.path} is in use by another process. Stop that one, or choose "
                        "another state folder."
                    )
                time.sleep(0.05)
            self.check()
            with self.editing():
                marker = files.read_record(self._marker, Marker)
                held = {
                    path.name: _Prefix.of(b"") for path in self.irreplaceable() if path.exists()
                }
                present = Marker(role=marker.role, format=FORMAT, holds=held | marker.holds)
                if present != marker:
                    files.write_record(self._marker, present)
            yield

    def in_use(self) -> bool:
        """Whether another process holds it. In that process itself, this would release the lock."""
        if not (self.path / "lock").exists():
            return False
        with (self.path / "lock").open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    return True
